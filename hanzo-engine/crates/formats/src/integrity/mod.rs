//! Keeps a loaded model from answering with weights that are damaged or have changed.
//!
//! A weight file can go wrong in two ways.
//!
//! **It was damaged before it was loaded.** UQFF files have a checksum for each tensor, and loading does not wait for
//! them. Instead the first step verifies them, on all cores, unless the file is on [record](verified) as verified or
//! written on this machine. A file on record could still have decayed, so a background thread verifies it again while
//! the model is idle.
//!
//! **Another process writes to it while the model reads it in place.** The engine compares the file's length and
//! modification time around each step. A step that reads past the end of a truncated file gets zeros instead of
//! SIGBUS, through a [`GuardedMap`]. Most files are read in place only until their weights have been repacked. Such a file
//! is checked once more after its last read, and then forgotten.

mod checksum;
mod guarded_map;
pub(crate) mod verified;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Once, OnceLock, PoisonError};
use std::time::Duration;

pub(crate) use checksum::{Checksum, verify_file};
use flume::{Receiver, RecvTimeoutError, Sender};
pub(crate) use guarded_map::GuardedMap;
use hanzo_engine_core::{Error, Result, machine};

use crate::StoredTensor;
use crate::model_file::ModelFile;
use crate::tensor::distinct_files;

/// The background thread works only once no step has begun for this long, so that requests have all the cores.
const IDLE_AFTER: Duration = Duration::from_secs(1);

/// Watches the files of one loaded model.
pub struct WeightFileWatcher {
    /// The files that the model reads in place. Weights that have been copied do not depend on their file.
    mapped_files: Mutex<Vec<Arc<ModelFile>>>,
    /// The files with checksums that the first step must verify.
    unverified_files: Vec<Arc<ModelFile>>,
    first_step: Once,
    state: Arc<State>,
    /// Dropping this ends the background thread.
    _stop: Sender<()>,
}

/// What a watcher shares with its background thread.
struct State {
    /// Set by each step, and cleared by the background thread.
    is_busy: AtomicBool,
    /// The first fault that was found. A model does not recover from one.
    fault: OnceLock<Error>,
}

impl WeightFileWatcher {
    /// Starts to watch the files of `tensors`, which must have been loaded.
    pub fn watch<'a>(tensors: impl IntoIterator<Item = &'a StoredTensor>) -> Self {
        let files = distinct_files(tensors);
        let with_checksums: Vec<_> =
            files.iter().filter(|file| !file.checksums.is_empty()).cloned().collect();
        let unverified_files =
            with_checksums.iter().filter(|file| !verified::contains(file)).cloned().collect();
        let mapped_files = Mutex::new(files.into_iter().filter(|file| file.was_read_in_place()).collect());

        let state = Arc::new(State { is_busy: AtomicBool::new(true), fault: OnceLock::new() });
        let (stop, stopped) = flume::bounded(0);
        if !with_checksums.is_empty() {
            let state = Arc::clone(&state);
            let verify = move || state.verify(&with_checksums, 1, &|| state.wait_until_idle(&stopped));
            // A process that cannot start a thread can still run the model.
            let _ = std::thread::Builder::new().name("hanzo-verify".into()).spawn(verify);
        }
        let watcher = Self { mapped_files, unverified_files, first_step: Once::new(), state, _stop: stop };
        // This forgets the files that only the load read. A fault is kept, and fails the first step.
        let _ = watcher.check_health();
        watcher
    }

    /// Fails if a file has changed or is damaged.
    ///
    /// The first call verifies the files that are not on record. Later ones cost an `fstat` for each mapped file.
    pub fn check_before_step(&self) -> Result<()> {
        self.state.is_busy.store(true, Ordering::Relaxed);
        self.first_step.call_once(|| {
            self.state.verify(&self.unverified_files, machine::usable_cores(), &|| {
                self.state.is_busy.store(true, Ordering::Relaxed);
                Ok(())
            });
        });
        self.check_health()
    }

    /// Fails if a file has changed or has been found damaged. It never waits for a step, and does not count as activity.
    pub fn check_health(&self) -> Result<()> {
        self.mapped_files.lock().unwrap_or_else(PoisonError::into_inner).retain(|file| {
            // Asked first, so that the check of a file that is forgotten comes after its last read.
            let is_still_read = file.is_read_in_place();
            if let Err(fault) = file.check_unchanged() {
                self.state.fault.get_or_init(|| fault);
            }
            is_still_read
        });
        self.state.fault.get().cloned().map_or(Ok(()), Err)
    }
}

impl State {
    /// Verifies `files`, and keeps the first mismatch as the model's fault.
    fn verify(
        &self,
        files: &[Arc<ModelFile>],
        threads: usize,
        before_read: &(dyn Fn() -> Result<()> + Sync),
    ) {
        for file in files {
            // A mismatch in a file that has changed since loading says nothing of the weights that were loaded.
            if let Err(mismatch @ Error::InvalidFile { .. }) = verify_file(file, threads, before_read)
                && file.check_unchanged().is_ok()
            {
                self.fault.get_or_init(|| mismatch);
                return;
            }
        }
    }

    /// Blocks until no step has begun for [`IDLE_AFTER`]. Fails if the watcher has been dropped.
    fn wait_until_idle(&self, stopped: &Receiver<()>) -> Result<()> {
        while self.is_busy.swap(false, Ordering::Relaxed) {
            if stopped.recv_timeout(IDLE_AFTER) == Err(RecvTimeoutError::Disconnected) {
                break;
            }
        }
        if stopped.is_disconnected() {
            return Err(Error::Internal("the model was dropped".into()));
        }
        Ok(())
    }
}
