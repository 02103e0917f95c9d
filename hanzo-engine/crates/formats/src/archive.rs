//! A folder of checksummed entries, in which those used longest ago make way for new ones.
//!
//! An entry is a file named for its key. It has `HZPC`, the version as a little-endian `u32`, a BLAKE3 hash of its
//! contents keyed by that key, and the contents. Its modification time says when it was last used.
//!
//! Processes may share a folder. Whoever adds to it first locks the ledger, a file that holds the entries' total size
//! as a little-endian `u64`. The total may be too high, which only makes the next writer list the folder sooner.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};

const SIGNATURE: [u8; 8] = *b"HZPC\x01\0\0\0";
const HEADER_BYTES: usize = SIGNATURE.len() + size_of::<Digest>();
const EXTENSION: &str = "hzpc";
const LEDGER: &str = ".hzpc-ledger";
/// An entry is written under this name and then renamed, so that no reader sees a part of it.
const INCOMING: &str = ".hzpc-incoming";
/// A process that holds the ledger for longer than this is taken to be suspended.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub struct DiskCache {
    folder: PathBuf,
    limit: u64,
    /// Whether the last wait for the ledger was in vain, so that a suspended process stalls this one only once.
    is_locked_out: bool,
}

/// The folder's ledger, locked until this is dropped.
struct Ledger(File);

impl Ledger {
    /// `None` if no process has written it yet.
    fn total(&mut self) -> Option<u64> {
        let mut bytes = [0; size_of::<u64>()];
        self.0.read_exact(&mut bytes).ok()?;
        Some(u64::from_le_bytes(bytes))
    }

    fn set_total(&mut self, total: u64) -> io::Result<()> {
        self.0.rewind()?;
        self.0.write_all(&total.to_le_bytes())
    }
}

impl DiskCache {
    pub fn open(folder: &Path, limit: u64) -> Result<Self> {
        fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .map_err(Error::write(folder))?;
        let canonical = folder.canonicalize().map_err(Error::io(folder))?;
        let mut archive = Self { folder: canonical, limit, is_locked_out: false };
        // A busy ledger or a full disk must not fail the load. Each write tries the ledger again, and reports its failure.
        let ledger = archive.lock_ledger();
        let total = archive.shrink_to(limit).map_err(Error::write(folder))?;
        let _ = ledger.and_then(|mut ledger| ledger.set_total(total));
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

    /// Adds or replaces an entry. One that is larger than the whole folder may be is left out.
    pub fn write(&mut self, key: &Digest, contents: &[u8], used: SystemTime) -> Result<()> {
        let (path, len) = (self.path(key), (HEADER_BYTES + contents.len()) as u64);
        let Some(room) = self.limit.checked_sub(len) else { return Ok(()) };
        let header = header_of(key, contents);
        let mut ledger = self.lock_ledger().map_err(Error::write(&self.folder.join(LEDGER)))?;
        let replaced =
            path.metadata().and_then(|old| fs::remove_file(&path).map(|()| old.len())).unwrap_or(0);
        let total = match ledger.total().and_then(|total| total.checked_sub(replaced)) {
            Some(total) if total <= room => total,
            // A tenth more is freed, so that the folder is seldom listed.
            _ => self.shrink_to(room - room / 10).map_err(Error::write(&self.folder))?,
        };
        ledger.set_total(total + len).map_err(Error::write(&self.folder.join(LEDGER)))?;

        let incoming = self.folder.join(INCOMING);
        // A process that was killed may have left one.
        let _ = fs::remove_file(&incoming);
        let mut options = File::options();
        // A prompt can be worked out from its cache.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let written = options.write(true).create_new(true).open(&incoming).and_then(|mut file| {
            file.write_all(&header)?;
            file.write_all(contents)?;
            file.set_modified(used)
        });
        let renamed = written.and_then(|()| fs::rename(&incoming, &path));
        renamed.inspect_err(|_| _ = fs::remove_file(&incoming)).map_err(Error::write(&path))
    }

    fn lock_ledger(&mut self) -> io::Result<Ledger> {
        let file = self.open_ledger()?;
        let deadline = Instant::now() + if self.is_locked_out { Duration::ZERO } else { LOCK_PATIENCE };
        // Any other error means that the file system has no locks, and then the total is only approximate.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if Instant::now() >= deadline {
                self.is_locked_out = true;
                return Err(io::Error::new(io::ErrorKind::TimedOut, "another process keeps it locked"));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        self.is_locked_out = false;
        Ok(Ledger(file))
    }

    fn open_ledger(&self) -> io::Result<File> {
        let path = self.folder.join(LEDGER);
        match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if !path.symlink_metadata()?.is_file() {
                    return Err(io::Error::other("it is not a regular file"));
                }
                File::options().read(true).write(true).open(&path)
            }
            created => {
                let file = created?;
                // Every user who may add to the folder must be able to keep its total.
                #[cfg(unix)]
                let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
                Ok(file)
            }
        }
    }

    fn path(&self, key: &Digest) -> PathBuf {
        self.folder.join(format!("{}.{EXTENSION}", blake3::Hash::from_bytes(*key)))
    }

    /// Returns the size of the entries that are left. Other files in the folder are neither counted nor deleted.
    fn shrink_to(&self, bytes: u64) -> io::Result<u64> {
        let describe = |entry: fs::DirEntry| {
            let (path, metadata) = (entry.path(), entry.metadata().ok()?);
            let key = path.file_name()?.to_str()?.strip_suffix(EXTENSION)?.strip_suffix('.')?;
            blake3::Hash::from_hex(key).ok()?;
            Some((metadata.modified().ok()?, metadata.len(), path))
        };
        let mut entries = Vec::from_iter(self.folder.read_dir()?.flatten().filter_map(describe));
        entries.sort();
        let mut total: u64 = entries.iter().map(|(_, len, _)| len).sum();
        for (_, len, path) in entries {
            if total <= bytes {
                break;
            }
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => total -= len,
            }
        }
        Ok(total)
    }
}

fn header_of(key: &Digest, contents: &[u8]) -> Vec<u8> {
    [&SIGNATURE[..], blake3::keyed_hash(key, contents).as_bytes()].concat()
}
