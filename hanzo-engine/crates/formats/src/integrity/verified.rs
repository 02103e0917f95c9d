//! The record of the files whose checksums are known to match, so that each file is waited for only once.
//!
//! The record is the folder `~/.cache/hanzo-engine/verified`, with an empty marker for each file. A marker is named for
//! the file's checksums, length, modification time and inode. So it survives a rename, but not a copy or a write.
//!
//! Errors are ignored here: without a marker, a file is only verified again.

use std::fs;
use std::path::PathBuf;

use crate::model_file::ModelFile;
use crate::user_dirs;

/// Smaller files get no marker, since verifying them takes no noticeable time.
const MIN_FILE_BYTES: u64 = 16 << 20;

pub(crate) fn contains(file: &ModelFile) -> bool {
    marker_path(file).is_some_and(|marker| marker.exists())
}

pub(crate) fn insert(file: &ModelFile) {
    if let Some(marker) = marker_path(file) {
        let _ = fs::create_dir_all(folder()).and_then(|()| fs::write(marker, ""));
    }
}

pub(crate) fn remove(file: &ModelFile) {
    if let Some(marker) = marker_path(file) {
        let _ = fs::remove_file(marker);
    }
}

fn folder() -> PathBuf {
    user_dirs::cache_home().join("hanzo-engine").join("verified")
}

/// `None` for a file that gets no marker: it is small, has no checksums, or has changed since it was opened.
fn marker_path(file: &ModelFile) -> Option<PathBuf> {
    if file.len < MIN_FILE_BYTES || file.checksums.is_empty() {
        return None;
    }
    let metadata = file.metadata().ok()?;
    file.check_unchanged().ok()?;
    #[cfg(unix)]
    let identity = {
        use std::os::unix::fs::MetadataExt;
        (metadata.dev(), metadata.ino())
    };
    #[cfg(not(unix))]
    let identity = metadata.created().ok()?;

    let mut hasher = blake3::Hasher::new();
    hasher.update(format!("{:?}", (identity, metadata.len(), metadata.modified().ok()?)).as_bytes());
    for checksum in &file.checksums {
        hasher.update(checksum.hash.as_bytes());
    }
    Some(folder().join(hasher.finalize().to_string()))
}
