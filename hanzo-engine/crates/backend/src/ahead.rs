//! Lets a rank spend its wait for the others on reading the weights that it will need next.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::Matrices;

/// Little enough that a sum which has arrived is not kept waiting.
const BYTES_AT_ONCE: usize = 64 << 10;
/// More would push the first of them out of the processor's cache.
const MAX_BYTES: usize = 4 << 20;

type Opener = Option<Weak<dyn Matrices>>;

/// The first matrices of each divided block. Blocks run in the order in which they were loaded, and if not, only time is lost.
#[derive(Default)]
pub struct Prefetcher(Mutex<Vec<Opener>>);

impl Prefetcher {
    /// Returns the number of the block that will follow this one.
    pub fn begin_block(&self) -> usize {
        let mut all = self.all();
        all.push(None);
        all.len()
    }

    /// Is given all matrices as they are loaded.
    pub fn register(&self, matrices: &Arc<dyn Matrices>) {
        if let Some(opener @ None) = self.all().last_mut() {
            *opener = Some(Arc::downgrade(matrices));
        }
    }

    /// Each call of the result reads a little further.
    pub fn prefetch_chunks(&self, block: usize) -> impl FnMut() + use<> {
        let matrices = self.all().get(block).and_then(|opener| opener.as_ref()?.upgrade());
        let mut starts = (0..MAX_BYTES).step_by(BYTES_AT_ONCE);
        move || {
            if let Some((matrices, start)) = matrices.as_ref().zip(starts.next()) {
                matrices.prefetch(start..start + BYTES_AT_ONCE);
            }
        }
    }

    fn all(&self) -> MutexGuard<'_, Vec<Opener>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
