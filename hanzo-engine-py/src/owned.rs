//! A value that can be closed, and that belongs to the process that made it.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;

use crate::errors::{ClosedError, contain};

/// A forked child has none of the engine's threads, and its locks may be stuck. So there the value is
/// never used, and never dropped.
pub(crate) struct ProcessLocal<T> {
    process: u32,
    value: Mutex<Option<T>>,
}

impl<T> ProcessLocal<T> {
    pub fn new(value: T) -> Self {
        Self { process: std::process::id(), value: Mutex::new(Some(value)) }
    }

    /// Call it without the GIL, since another thread may have the value.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> PyResult<R>) -> PyResult<R> {
        if self.process != std::process::id() {
            return Err(ClosedError::new_err(
                "a runner cannot be used across a fork; make one in this process, or use the `spawn` start method",
            ));
        }
        let mut value = self.value.lock().unwrap_or_else(PoisonError::into_inner);
        contain(|| work(value.as_mut().ok_or_else(|| ClosedError::new_err("the runner is closed"))?))
    }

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
