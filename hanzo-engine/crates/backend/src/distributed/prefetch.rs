//! Prefetches the next block's weights into the CPU's cache while a rank waits for an all-reduce.
//!
//! A *block* here is a sharded attention or feed-forward block. Blocks are assumed to run in the order in which they
//! were loaded. If they do not, the wrong weights are prefetched, which only wastes time.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::Matrices;

/// Small enough that an all-reduce which has finished is not kept waiting.
const CHUNK_BYTES: usize = 64 << 10;
/// Prefetching more than this would push the first chunks out of the cache again.
const MAX_BYTES: usize = 4 << 20;

/// The first matrices that a block loaded, once it has loaded any.
type FirstMatrices = Option<Weak<dyn Matrices>>;

/// Remembers which weights each sharded block reads first.
#[derive(Default)]
pub struct Prefetcher {
    blocks: Mutex<Vec<FirstMatrices>>,
}

impl Prefetcher {
    /// Notes that a block is about to be loaded. Returns the index that the block after it will have.
    pub fn begin_block(&self) -> usize {
        let mut blocks = self.blocks();
        blocks.push(None);
        blocks.len()
    }

    /// Must be called with all matrices as they are loaded. Only the first of each block are remembered.
    pub fn register(&self, matrices: &Arc<dyn Matrices>) {
        if let Some(first) = self.blocks().last_mut() {
            first.get_or_insert_with(|| Arc::downgrade(matrices));
        }
    }

    /// Returns a function that prefetches one more chunk of `block`'s weights each time it is called.
    pub(super) fn prefetch_chunks(&self, block: usize) -> impl FnMut() + use<> {
        let matrices = self.blocks().get(block).and_then(|first| first.as_ref()?.upgrade());
        let mut offsets = (0..MAX_BYTES).step_by(CHUNK_BYTES);
        move || {
            if let Some(matrices) = &matrices
                && let Some(offset) = offsets.next()
            {
                matrices.prefetch(offset..offset + CHUNK_BYTES);
            }
        }
    }

    fn blocks(&self) -> MutexGuard<'_, Vec<FirstMatrices>> {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
