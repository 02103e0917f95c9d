//! Finds out that work has failed, and lets a model go on afterwards.
//!
//! A launch never reports an error. If a kernel cannot run, as when its output could not be allocated, CubeCL
//! marks the buffers that it might have written, and skips every later kernel that reads one. A download of a
//! marked buffer fails. So a failure spreads to the caches, and through PTX, which CubeCL cannot analyse, to
//! the weights. A skipped kernel has changed nothing, so those marks can be removed once the step has failed.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::launch::{arg, cubes, units};
use crate::{Error, Gpu};

/// A buffer that lives as long as the model.
pub(crate) type Persistent = Arc<Handle>;

/// The persistent buffers of one model.
#[derive(Clone, Default)]
pub(crate) struct PersistentBuffers(Arc<Mutex<Vec<Weak<Handle>>>>);

impl PersistentBuffers {
    pub fn add(&self, buffer: Handle) -> Persistent {
        let buffer = Arc::new(buffer);
        let mut buffers = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Forgetting the dropped ones only when the list is full keeps loading linear.
        if buffers.len() == buffers.capacity() {
            buffers.retain(|buffer| buffer.strong_count() > 0);
        }
        buffers.push(Arc::downgrade(&buffer));
        buffer
    }

    fn alive(&self) -> Vec<Persistent> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Gpu {
    /// Fails if a kernel that was to write to a cache has been skipped. It does not wait for the GPU.
    pub fn check_for_failures(&self) -> Result<(), Error> {
        Ok(self.client.check(self.persistent.alive().iter().map(Arc::as_ref))?)
    }

    /// Removes the marks that a failure has left on the weights and the caches. The caller must drop the
    /// sequences whose step failed, as their entries in the caches were not written.
    pub fn forget_failures(&self) {
        for buffer in self.persistent.alive() {
            if self.client.check([&*buffer]).is_err() {
                // SAFETY: the kernel writes only if its last argument is not zero.
                unsafe {
                    pretend_to_write::launch_unchecked(&self.client, cubes(1), units(1), arg(&buffer), 0)
                };
            }
        }
    }
}

/// CubeCL removes a buffer's mark when a kernel that may write to it, and does not read it, has run.
#[cube(launch_unchecked)]
fn pretend_to_write(buffer: &mut [u32], value: u32) {
    if value != 0 {
        buffer[0] = value;
    }
}
