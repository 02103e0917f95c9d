//! Verifies the checksums that a file's format records.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use hanzo_engine_core::{Error, Result};

use super::verified;
use crate::model_file::ModelFile;

const CHUNK_BYTES: usize = 1 << 20;

/// The hash that a range of a file had when it was written.
#[derive(Debug)]
pub(crate) struct Checksum {
    /// What the range holds, as an error names it: "the tensor `x`".
    pub subject: String,
    pub range: Range<u64>,
    pub hash: blake3::Hash,
}

impl Checksum {
    /// Hashes the range. `before_read` is called before each chunk, and may block or fail.
    ///
    /// No map is used, so a file that shrinks meanwhile gives an error and not SIGBUS.
    pub fn verify(&self, file: &ModelFile, before_read: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut hasher = blake3::Hasher::new();
        let mut chunk = Vec::new();
        for offset in self.range.clone().step_by(CHUNK_BYTES) {
            before_read()?;
            chunk.resize((self.range.end - offset).min(CHUNK_BYTES as u64) as usize, 0);
            file.read_exact_at(offset, &mut chunk)?;
            hasher.update(&chunk);
        }
        if hasher.finalize() != self.hash {
            let subject = &self.subject;
            let reason = format!(
                "{subject} does not match its checksum, so the file is damaged; get or write it again"
            );
            return Err(Error::file(&file.path, reason));
        }
        Ok(())
    }
}

/// Verifies all of a file's checksums on up to `threads` threads, and updates the [record](verified) of the file.
///
/// If several do not match, the error names the first in the file.
pub(crate) fn verify_file(
    file: &ModelFile,
    threads: usize,
    before_read: &(dyn Fn() -> Result<()> + Sync),
) -> Result<()> {
    let next_index = AtomicUsize::new(0);
    let failures = Mutex::new(Vec::new());
    let work = || {
        loop {
            let index = next_index.fetch_add(1, Ordering::Relaxed);
            let Some(checksum) = file.checksums.get(index) else { return };
            if let Err(error) = checksum.verify(file, before_read) {
                failures.lock().unwrap_or_else(PoisonError::into_inner).push((index, error));
                // Every earlier checksum has been taken already, and the later ones no longer matter.
                next_index.store(file.checksums.len(), Ordering::Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads.min(file.checksums.len()) {
            // If a thread cannot start, the others do its work.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });

    let failures = failures.into_inner().unwrap_or_else(PoisonError::into_inner);
    let Some((_, error)) = failures.into_iter().min_by_key(|(index, _)| *index) else {
        verified::insert(file);
        return Ok(());
    };
    if matches!(error, Error::InvalidFile { .. }) {
        verified::remove(file);
    }
    Err(error)
}
