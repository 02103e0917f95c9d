//! Watches the files whose bytes a loaded model reads in place.
//!
//! Such a file can go wrong in two ways. Another process may write into it, after which reading the map gives other
//! weights, or SIGBUS. And it may have been damaged before it was loaded, which a start does not wait to find out.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use flume::{Receiver, RecvTimeoutError, Sender};
use hanzo_engine_core::{Error, Result};

use crate::StoredTensor;
use crate::file::ModelFile;

/// Checksums are verified only once no step has begun for this long, so that requests have all the cores.
const IDLE_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct WeightFileWatcher {
    files: Vec<Arc<ModelFile>>,
    shared: Arc<Shared>,
    /// Dropping it ends the thread that verifies checksums.
    _stop: Option<Sender<()>>,
}

#[derive(Default)]
struct Shared {
    /// Set by each step, and cleared by the thread that verifies checksums.
    is_busy: AtomicBool,
    /// The first fault that was found. A model does not recover from one.
    fault: OnceLock<Error>,
}

impl WeightFileWatcher {
    /// Starts to watch the files of `tensors`, which must have been loaded.
    pub fn watch<'a>(tensors: impl IntoIterator<Item = &'a StoredTensor>) -> Self {
        let mut files = crate::tensor::files_of(tensors);
        let with_checksums = Vec::from_iter(files.iter().filter(|file| file.has_checksums()).cloned());
        files.retain(|file| file.is_mapped());

        let shared = Arc::new(Shared { is_busy: true.into(), fault: OnceLock::new() });
        let (stop, stopped) = flume::bounded(0);
        if !with_checksums.is_empty() {
            let shared = Arc::clone(&shared);
            let verify = move || shared.verify_when_idle(&with_checksums, &stopped);
            // A process that cannot start a thread can still run the model.
            let _ = std::thread::Builder::new().name("hanzo-verify".into()).spawn(verify);
        }
        Self { files, shared, _stop: Some(stop) }
    }

    /// Fails if a file has changed or is damaged. It costs one `fstat` for each file that is read in place.
    pub fn check_before_step(&self) -> Result<()> {
        self.shared.is_busy.store(true, Ordering::Relaxed);
        self.check_health()
    }

    /// The same outside a step, so that it does not put off the verifying of checksums.
    pub fn check_health(&self) -> Result<()> {
        if let Some(fault) = self.shared.fault.get() {
            return Err(fault.clone());
        }
        let outcome = self.files.iter().try_for_each(|file| file.check_unchanged());
        outcome.map_err(|fault| self.shared.fault.get_or_init(|| fault).clone())
    }
}

impl Shared {
    fn verify_when_idle(&self, files: &[Arc<ModelFile>], stopped: &Receiver<()>) {
        let wait_until_idle = || {
            while self.is_busy.swap(false, Ordering::Relaxed) {
                if stopped.recv_timeout(IDLE_AFTER) == Err(RecvTimeoutError::Disconnected) {
                    break;
                }
            }
            if stopped.is_disconnected() {
                Err(Error::Internal("the model was dropped".into()))
            } else {
                Ok(())
            }
        };
        for file in files {
            // A file that is not read in place may be replaced freely, and that is no damage to the model.
            if let Err(fault @ Error::InvalidFile { .. }) = file.verify(&wait_until_idle)
                && file.check_unchanged().is_ok()
            {
                self.fault.get_or_init(|| fault);
                return;
            }
        }
    }
}
