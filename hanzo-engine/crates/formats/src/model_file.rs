//! An open file of a model, which hands out memory maps and notices when it is written to.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use hanzo_engine_core::{Error, Result};
use memmap2::{Mmap, MmapOptions};

use crate::integrity::{Checksum, GuardedMap};

pub(crate) const TRUNCATED: &str = "the file is cut short, perhaps by an interrupted download; get it again";
const CHANGED: &str = "the file was changed while the model was using it; load the model again. \
                       To replace such a file, write the new one beside it and rename that";
const UNREADABLE: &str = "part of the file could not be read while the model was using it; check its disk and load the model again";

#[derive(Debug)]
pub(crate) struct ModelFile {
    pub path: PathBuf,
    /// The length when the file was opened.
    pub len: u64,
    /// The checksums that the file's format records, in the order of the file.
    pub checksums: Vec<Checksum>,
    /// The modification time when the file was opened.
    modified: Option<SystemTime>,
    file: File,
    /// Made by the first call of [`Self::map_whole`].
    whole_map: OnceLock<Result<GuardedMap>>,
}

impl ModelFile {
    pub fn open(path: &Path) -> Result<Self> {
        // The type is checked before opening, because opening a pipe would block for ever.
        if !path.metadata().map_err(Error::io(path))?.is_file() {
            return Err(Error::file(path, "it is not a regular file"));
        }
        let file = File::open(path).map_err(Error::io(path))?;
        let metadata = file.metadata().map_err(Error::io(path))?;
        Ok(Self {
            path: path.into(),
            len: metadata.len(),
            checksums: Vec::new(),
            modified: metadata.modified().ok(),
            file,
            whole_map: OnceLock::new(),
        })
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    /// Fails if the file has been written since it was opened, or a page of its map could not be read.
    /// Renaming or deleting the file changes nothing.
    pub fn check_unchanged(&self) -> Result<()> {
        // A failed `fstat` is ignored: a network file system can fail to answer for a moment.
        if let Ok(current) = self.metadata()
            && (current.len() != self.len || current.modified().ok() != self.modified)
        {
            return Err(Error::file(&self.path, CHANGED));
        }
        if matches!(self.whole_map.get(), Some(Ok(guarded)) if guarded.has_faulted()) {
            return Err(Error::file(&self.path, UNREADABLE));
        }
        Ok(())
    }

    /// Whether any weight has been given the map of the whole file.
    pub fn was_read_in_place(&self) -> bool {
        self.whole_map.get().is_some()
    }

    /// Whether a loaded weight still reads from the map of the whole file.
    pub fn is_read_in_place(&self) -> bool {
        matches!(self.whole_map.get(), Some(Ok(guarded)) if Arc::strong_count(guarded.map()) > 1)
    }

    /// Maps the whole file. All weights that stay in the file share this map, since a process may have only so many.
    pub fn map_whole(&self) -> Result<Arc<Mmap>> {
        match self.whole_map.get_or_init(|| self.map(0, self.len as usize).map(GuardedMap::new)) {
            Ok(guarded) => Ok(Arc::clone(guarded.map())),
            Err(error) => Err(error.clone()),
        }
    }

    /// Maps part of the file. Its pages stop counting against the process when the map is dropped.
    pub fn map(&self, offset: u64, len: usize) -> Result<Mmap> {
        self.check_unchanged()?;
        if offset.saturating_add(len as u64) > self.len {
            return Err(Error::file(&self.path, TRUNCATED));
        }
        // SAFETY: the range lies inside the file, as checked above. As with any file mapping, no other process may
        // write to the file while the map lives, which nothing here can enforce. For the one map that outlives
        // loading, the `integrity` module turns such a write into an error.
        unsafe { MmapOptions::new().offset(offset).len(len).map(&self.file) }.map_err(Error::io(&self.path))
    }

    pub fn read_to_end(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.len as usize);
        self.file.read_to_end(&mut bytes).map_err(Error::io(&self.path))?;
        Ok(bytes)
    }

    /// Fills `buffer` from `offset` without a map. Several threads may call this at once.
    pub fn read_exact_at(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        read_exact_at(&self.file, offset, buffer).map_err(Error::io(&self.path))
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, buffer, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
    use std::os::windows::fs::FileExt;

    let mut filled = 0;
    while filled < buffer.len() {
        match file.seek_read(&mut buffer[filled..], offset + filled as u64)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            len => filled += len,
        }
    }
    Ok(())
}
