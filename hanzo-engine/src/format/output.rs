//! A file that appears whole or not at all.

use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::{Error, Result};

/// It is written beside its destination, and is deleted if it is dropped unfinished.
pub(crate) struct Output {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    pub len: u64,
}

impl Output {
    pub fn create(path: &Path) -> Result<Self> {
        if path.exists() && !path.is_file() {
            return Err(Error::write(path)(std::io::Error::other("it is not a regular file")));
        }
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        // The usual permissions, less the umask, in the place of a temporary file's.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder
            .prefix(".hanzo-engine-")
            .suffix(".partial")
            .tempfile_in(folder)
            .map_err(Error::write(path))?;
        Ok(Self { path: path.into(), file: BufWriter::new(file), len: 0 })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).map_err(Error::write(&self.path))
    }

    pub fn align(&mut self, multiple: u64) -> Result<()> {
        self.write(&vec![0; (self.len.next_multiple_of(multiple) - self.len) as usize])
    }

    /// Replaces its first bytes with `header`, and puts it in its place.
    pub fn finish(mut self, header: &[u8]) -> Result<()> {
        let place = || {
            self.file.seek(SeekFrom::Start(0))?;
            self.file.write_all(header)?;
            let file = self.file.into_inner()?;
            file.as_file().sync_all()?;
            file.persist(&self.path).map(drop).map_err(|error| error.error)
        };
        place().map_err(Error::write(&self.path))
    }
}
