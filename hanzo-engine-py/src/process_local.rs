//! A value that can be closed, and that belongs to the process that made it.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::errors::{ClosedError, catch_panic};

/// A forked child has none of the engine's threads, and a lock that one of them held stays locked. So in a child the
/// value is never used, and never dropped.
pub(crate) struct ProcessLocal<T> {
    /// The id of the process that made the value.
    process: u32,
    /// `None` once it is closed.
    value: Mutex<Option<T>>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Mutex::new(Some(value)) }
    }

    /// Runs `work` on the value. Call this without the GIL, since it may wait for another thread's call.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> PyResult<R>) -> PyResult<R> {
        if self.process != std::process::id() {
            return Err(ClosedError::new_err(
                "a runner cannot be used across a fork; make one in this process, or use the `spawn` start method",
            ));
        }
        let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        let value = value.as_mut().ok_or_else(|| ClosedError::new_err("the runner is closed"))?;
        catch_panic(|| work(value))
    }

    /// Drops the value, outside the lock. Later calls of [`with`](Self::with) raise `ClosedError`.
    pub fn close(&self) {
        if self.process == std::process::id() {
            let value = self.value.lock().unwrap_or_else(PoisonError::into_inner).take();
            drop(value);
        }
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(self.value.get_mut().unwrap_or_else(PoisonError::into_inner).take());
        }
    }
}
