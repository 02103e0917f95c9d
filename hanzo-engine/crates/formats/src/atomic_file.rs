//! Writes a file so that it appears whole or not at all.

use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hanzo_engine_core::{Error, Result};
use tempfile::{NamedTempFile, TempDir};

const TEMPORARY_PREFIX: &str = ".hanzo-engine-";
/// How long a writer that has been cancelled is given to close its file, where its folder cannot be deleted until then.
const WRITER_TIMEOUT: Duration = Duration::from_secs(3);

/// A file that is written beside its destination and then renamed. Dropping it unfinished deletes it.
pub struct AtomicFile {
    destination: PathBuf,
    file: BufWriter<NamedTempFile>,
    /// The number of bytes written so far.
    pub(crate) len: u64,
    /// While this is set, everything that is written is hashed too.
    pub(crate) hasher: Option<blake3::Hasher>,
}

impl AtomicFile {
    pub fn create(destination: &Path) -> Result<Self> {
        check_replaceable(destination)?;
        let mut builder = tempfile::Builder::new();
        // A temporary file is private by default. This one gets the usual permissions, less the umask.
        #[cfg(unix)]
        builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
        let file = builder
            .prefix(TEMPORARY_PREFIX)
            .suffix(".partial")
            .tempfile_in(parent_folder(destination))
            .map_err(Error::write(destination))?;
        Ok(Self { destination: destination.into(), file: BufWriter::new(file), len: 0, hasher: None })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
        self.file.write_all(bytes).map_err(Error::write(&self.destination))
    }

    /// Pads the file with zeros to a multiple of `alignment` bytes.
    pub(crate) fn align(&mut self, alignment: u64) -> Result<()> {
        let padding = self.len.next_multiple_of(alignment) - self.len;
        self.write(&vec![0; padding as usize])
    }

    /// Overwrites the first bytes with `header`, syncs the file and moves it to its destination.
    pub fn finish(mut self, header: &[u8]) -> Result<()> {
        let commit = || -> io::Result<()> {
            self.file.rewind()?;
            self.file.write_all(header)?;
            let file = self.file.into_inner()?;
            file.as_file().sync_all()?;
            file.persist(&self.destination)?;
            Ok(())
        };
        commit().map_err(Error::write(&self.destination))
    }
}

/// A hidden folder beside a file that another thread is to write.
///
/// Dropping it deletes the unfinished file at once. The writer would do so only on reaching its next tensor, and a
/// process that has been interrupted does not last that long.
pub struct StagingDir(TempDir);

impl StagingDir {
    pub fn beside(destination: &Path) -> Result<Self> {
        check_replaceable(destination)?;
        let folder = tempfile::Builder::new()
            .prefix(TEMPORARY_PREFIX)
            .tempdir_in(parent_folder(destination))
            .map_err(Error::write(destination))?;
        Ok(Self(folder))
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
        if let Err(mut error) = write(&staged) {
            // The user knows the file only by its destination.
            if let Error::Write { path, .. } = &mut error
                && *path == staged
            {
                *path = destination.into();
            }
            return Err(error);
        }
        std::fs::rename(staged, destination).map_err(Error::write(destination))
    }
}

impl Drop for StagingDir {
    fn drop(&mut self) {
        // On Windows's network shares and FAT disks, a deleted file stays in its folder for as long as it is open.
        let deadline = Instant::now() + WRITER_TIMEOUT;
        while std::fs::remove_dir_all(self.path())
            .is_err_and(|error| error.kind() == io::ErrorKind::DirectoryNotEmpty)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// The folder that holds `path`, which is `.` for a bare file name.
pub(crate) fn parent_folder(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn check_replaceable(path: &Path) -> Result<()> {
    if path.exists() && !path.is_file() {
        return Err(Error::write(path)(io::Error::other("it is not a regular file")));
    }
    Ok(())
}
