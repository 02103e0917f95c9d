//! A folder of checksummed entries, in which those used longest ago make way for new ones.
//!
//! An entry is a file named for its key. It has `HZPC`, the version as a little-endian `u32`, a BLAKE3 hash of its
//! contents keyed by that key, and the contents. Its modification time says when it was last used. Processes may share a folder.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::picture::Digest;
use crate::{Error, Result};

const SIGNATURE: [u8; 8] = *b"HZPC\x01\0\0\0";
const HEADER_BYTES: usize = SIGNATURE.len() + size_of::<Digest>();
const EXTENSION: &str = "hzpc";

pub(crate) struct Archive {
    folder: PathBuf,
    limit: u64,
    /// As of the last count, with what this process has written since.
    bytes: u64,
}

impl Archive {
    pub fn open(folder: &Path, limit: u64) -> Result<Self> {
        fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .map_err(Error::write(folder))?;
        let mut archive = Self { folder: folder.canonicalize().map_err(Error::io(folder))?, limit, bytes: 0 };
        archive.shrink_to(limit).map_err(Error::write(folder))?;
        Ok(archive)
    }

    /// Records that an entry was used, and returns whether it is there.
    pub fn touch(&self, key: &Digest, used: SystemTime) -> bool {
        File::options().write(true).open(self.path(key)).and_then(|file| file.set_modified(used)).is_ok()
    }

    /// Fills `contents`. An entry of another length, or one that is damaged, is deleted instead.
    pub fn read(&self, key: &Digest, contents: &mut [u8]) -> bool {
        let Ok(mut file) = File::open(self.path(key)) else { return false };
        let mut header = [0; HEADER_BYTES];
        let is_sound = file.read_exact(&mut header).and_then(|()| file.read_exact(contents)).is_ok()
            && header[..] == header_of(key, contents);
        if !is_sound {
            let _ = fs::remove_file(self.path(key));
        }
        is_sound
    }

    /// An entry that is larger than the whole folder may be is left out.
    pub fn write(&mut self, key: &Digest, contents: &[u8], used: SystemTime) -> Result<()> {
        let (path, len) = (self.path(key), (HEADER_BYTES + contents.len()) as u64);
        let Some(room) = self.limit.checked_sub(len) else { return Ok(()) };
        if self.bytes > room {
            // A tenth more, so that the folder is seldom listed.
            self.shrink_to(room - room / 10).map_err(Error::write(&self.folder))?;
        }
        let mut options = File::options();
        // A prompt can be worked out from its cache.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let written = options.write(true).create(true).truncate(true).open(&path).and_then(|mut file| {
            file.write_all(&header_of(key, contents))?;
            file.write_all(contents)?;
            file.set_modified(used)
        });
        self.bytes += len;
        written.inspect_err(|_| _ = fs::remove_file(&path)).map_err(Error::write(&path))
    }

    fn path(&self, key: &Digest) -> PathBuf {
        self.folder.join(format!("{}.{EXTENSION}", blake3::Hash::from_bytes(*key)))
    }

    /// Other files in the folder are neither counted nor deleted.
    fn shrink_to(&mut self, bytes: u64) -> io::Result<()> {
        let describe = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            let key = path.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
            blake3::Hash::from_hex(key).ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let mut entries = Vec::from_iter(self.folder.read_dir()?.flatten().filter_map(describe));
        entries.sort();
        self.bytes = entries.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in entries {
            if self.bytes <= bytes {
                break;
            }
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => self.bytes -= len,
            }
        }
        Ok(())
    }
}

fn header_of(key: &Digest, contents: &[u8]) -> Vec<u8> {
    [&SIGNATURE[..], blake3::keyed_hash(key, contents).as_bytes()].concat()
}
