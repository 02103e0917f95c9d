//! A file that appears whole or not at all.

use std::io::{BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use hanzo_engine_core::{Error, Result};
use tempfile::{NamedTempFile, TempDir};

/// It is written beside its destination, and is deleted if it is dropped unfinished.
pub struct AtomicFile {
    path: PathBuf,
    file: BufWriter<NamedTempFile>,
    pub len: u64,
    /// If there is one, it is given all that is written.
    pub(super) hasher: Option<blake3::Hasher>,
}

impl AtomicFile {
    pub fn create(path: &Path) -> Result<Self> {
        let folder = folder_for(path)?;
        let mut builder = tempfile::Builder::new();
        // The usual permissions, less the umask, in the place of a temporary file's.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder
            .prefix(".hanzo-engine-")
            .suffix(".partial")
            .tempfile_in(folder)
            .map_err(Error::write(path))?;
        Ok(Self { path: path.into(), file: BufWriter::new(file), len: 0, hasher: None })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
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

/// A hidden folder beside a file that another thread is to write.
///
/// Dropping it deletes the unfinished file at once. The writer would do so only on reaching its next tensor, and a
/// process that has been interrupted does not last that long.
pub struct StagingDir(TempDir);

impl StagingDir {
    pub fn beside(destination: &Path) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix(".hanzo-engine-").tempdir_in(folder_for(destination)?);
        folder.map(Self).map_err(Error::write(destination))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Has `write` make the file in the staging `folder`, and then moves it to its destination.
    pub fn write_then_move(
        folder: &Path,
        destination: &Path,
        write: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<()> {
        let staged = folder.join(destination.file_name().unwrap_or_default());
        write(&staged).map_err(|mut error| {
            if let Error::Write { path, .. } = &mut error
                && *path == staged
            {
                *path = destination.into();
            }
            error
        })?;
        std::fs::rename(staged, destination).map_err(Error::write(destination))
    }
}

/// The folder of a file that may be created or replaced.
fn folder_for(path: &Path) -> Result<&Path> {
    if path.exists() && !path.is_file() {
        return Err(Error::write(path)(std::io::Error::other("it is not a regular file")));
    }
    Ok(path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new(".")))
}
