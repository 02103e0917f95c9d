//! Counts the memory of llguidance's lexers against two limits: one for each request, and one for the process.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hanzo_engine_core::{Error, Result};

/// The limit for all the lexers of one request, over all of its choices and tools.
const MAX_REQUEST_BYTES: usize = 32 << 20;
/// The limit for all the lexers in the process.
const MAX_PROCESS_BYTES: usize = 64 << 20;
/// The part of the process's limit that only small requests may use, so that costly grammars cannot lock them out.
const RESERVED_BYTES: usize = 16 << 20;
const SMALL_REQUEST_BYTES: usize = 1 << 20;

static PROCESS_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes that one request's lexers take together. Clones share the count.
#[derive(Clone, Default)]
pub(super) struct RequestMemory(Arc<AtomicUsize>);

/// The bytes charged for one lexer, which are released when this is dropped.
pub(super) struct MemoryLease {
    request: RequestMemory,
    bytes: AtomicUsize,
}

impl RequestMemory {
    pub fn bytes(&self) -> usize {
        self.0.load(Ordering::Relaxed)
    }

    /// Fails if the request, which has just grown, or the process is over its limit.
    pub fn check_limits(&self) -> Result<()> {
        if self.bytes() > MAX_REQUEST_BYTES {
            let reason = format!(
                "following it takes over {} MiB; simplify it, or remove its large counted repeats and `maxLength`s",
                MAX_REQUEST_BYTES >> 20
            );
            return Err(Error::argument("grammar", reason));
        }
        let is_small = self.bytes() <= SMALL_REQUEST_BYTES;
        let process_limit = if is_small { MAX_PROCESS_BYTES } else { MAX_PROCESS_BYTES - RESERVED_BYTES };
        if PROCESS_BYTES.load(Ordering::Relaxed) > process_limit {
            let reason = "other requests' grammars have taken the memory for them; try again";
            return Err(Error::OutOfMemory(reason.into()));
        }
        Ok(())
    }
}

impl MemoryLease {
    pub fn new(request: &RequestMemory) -> Self {
        Self { request: request.clone(), bytes: AtomicUsize::new(0) }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Raises the charge to `bytes`, and returns the increase. It never fails, since the memory is already in use.
    pub fn grow_to(&self, bytes: usize) -> usize {
        let growth = bytes.saturating_sub(self.bytes.fetch_max(bytes, Ordering::Relaxed));
        self.request.0.fetch_add(growth, Ordering::Relaxed);
        PROCESS_BYTES.fetch_add(growth, Ordering::Relaxed);
        growth
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        self.request.0.fetch_sub(self.bytes(), Ordering::Relaxed);
        PROCESS_BYTES.fetch_sub(self.bytes(), Ordering::Relaxed);
    }
}
