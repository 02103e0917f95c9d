//! A folder of checksummed entries with a size limit, which evicts the least recently used. The disk prefix cache
//! keeps its KV blocks in one.
//!
//! An entry is a file named for its key. It has `HZPC`, the version as a little-endian `u32`, a BLAKE3 hash of its
//! contents keyed by that key, and the contents. Its modification time says when it was last used.
//!
//! Processes may share a folder. A writer first locks the ledger, a file that holds the entries' total size as a
//! little-endian `u64`. The total may be too high, which only makes the next writer list the folder sooner.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};

const SIGNATURE: [u8; 8] = *b"HZPC\x01\0\0\0";
const HEADER_BYTES: usize = SIGNATURE.len() + size_of::<Digest>();
const EXTENSION: &str = ".hzpc";
const LEDGER: &str = ".hzpc-ledger";
/// An entry is written under this name and then renamed, so that no reader sees a part of it.
const INCOMING: &str = ".hzpc-incoming";
/// A process that holds the ledger for longer than this is taken to be suspended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

pub struct DiskCache {
    folder: PathBuf,
    max_bytes: u64,
    /// Whether the last wait for the ledger timed out. If so the next does not wait, so that a suspended process
    /// stalls this one only once.
    is_locked_out: bool,
}

impl DiskCache {
    /// Creates the folder if need be, checks that it can be written, and evicts down to `max_bytes`.
    pub fn open(folder: &Path, max_bytes: u64) -> Result<Self> {
        fs::create_dir_all(folder).map_err(Error::write(folder))?;
        tempfile::tempfile_in(folder).map_err(Error::write(folder))?;
        let canonical = folder.canonicalize().map_err(Error::io(folder))?;
        let mut cache = Self { folder: canonical, max_bytes, is_locked_out: false };
        // A busy ledger or a full disk must not fail the load. Each write tries the ledger again, and reports failure.
        let ledger = cache.lock_ledger();
        let total = cache.evict_down_to(max_bytes).map_err(Error::write(folder))?;
        if let Ok(mut ledger) = ledger {
            let _ = ledger.set_total(total);
        }
        Ok(cache)
    }

    /// Records that an entry was used, and returns whether it exists.
    pub fn touch(&self, key: &Digest, last_used: SystemTime) -> bool {
        let file = File::options().write(true).open(self.entry_path(key));
        file.and_then(|file| file.set_modified(last_used)).is_ok()
    }

    /// Fills `contents` from an entry, and returns whether it could. A damaged entry, or one of another length, is deleted.
    pub fn read(&self, key: &Digest, contents: &mut [u8]) -> bool {
        let path = self.entry_path(key);
        let Ok(mut file) = File::open(&path) else { return false };
        let mut header = [0; HEADER_BYTES];
        let is_intact = file.read_exact(&mut header).is_ok()
            && file.read_exact(contents).is_ok()
            && header[..] == entry_header(key, contents);
        if !is_intact {
            let _ = fs::remove_file(&path);
        }
        is_intact
    }

    /// Adds or replaces an entry. One that is larger than the whole cache is skipped.
    pub fn write(&mut self, key: &Digest, contents: &[u8], last_used: SystemTime) -> Result<()> {
        let entry_bytes = (HEADER_BYTES + contents.len()) as u64;
        let Some(max_other_bytes) = self.max_bytes.checked_sub(entry_bytes) else { return Ok(()) };
        let path = self.entry_path(key);
        let header = entry_header(key, contents);

        let ledger_path = self.folder.join(LEDGER);
        let mut ledger = self.lock_ledger().map_err(Error::write(&ledger_path))?;
        let replaced_bytes = remove_counting_bytes(&path).unwrap_or(0);
        let other_bytes = match ledger.total().and_then(|total| total.checked_sub(replaced_bytes)) {
            Some(total) if total <= max_other_bytes => total,
            // A tenth more than needed is evicted, so that the folder is seldom listed.
            _ => self
                .evict_down_to(max_other_bytes - max_other_bytes / 10)
                .map_err(Error::write(&self.folder))?,
        };
        ledger.set_total(other_bytes + entry_bytes).map_err(Error::write(&ledger_path))?;

        let incoming = self.folder.join(INCOMING);
        // A process that was killed may have left this file.
        let _ = fs::remove_file(&incoming);
        let outcome = write_private_file(&incoming, &header, contents, last_used)
            .and_then(|()| fs::rename(&incoming, &path));
        if outcome.is_err() {
            let _ = fs::remove_file(&incoming);
        }
        outcome.map_err(Error::write(&path))
    }

    fn lock_ledger(&mut self) -> io::Result<Ledger> {
        let timeout = if self.is_locked_out { Duration::ZERO } else { LOCK_TIMEOUT };
        let ledger = Ledger::lock(&self.folder.join(LEDGER), timeout)?;
        self.is_locked_out = ledger.is_none();
        ledger.ok_or_else(|| io::Error::new(io::ErrorKind::TimedOut, "another process keeps it locked"))
    }

    fn entry_path(&self, key: &Digest) -> PathBuf {
        self.folder.join(format!("{}{EXTENSION}", blake3::Hash::from_bytes(*key)))
    }

    /// Evicts the least recently used entries, and returns the size of those that are left.
    /// Other files in the folder are neither counted nor deleted.
    fn evict_down_to(&self, target_bytes: u64) -> io::Result<u64> {
        let mut entries: Vec<_> =
            self.folder.read_dir()?.flatten().filter_map(EntryFile::from_listing).collect();
        entries.sort();
        let mut total: u64 = entries.iter().map(|entry| entry.bytes).sum();
        for entry in entries {
            if total <= target_bytes {
                break;
            }
            match fs::remove_file(entry.path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => total -= entry.bytes,
            }
        }
        Ok(total)
    }
}

/// An entry as the folder lists it. The least recently used sorts first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct EntryFile {
    last_used: SystemTime,
    bytes: u64,
    path: PathBuf,
}

impl EntryFile {
    /// `None` for a file that is not named like an entry.
    fn from_listing(file: fs::DirEntry) -> Option<Self> {
        blake3::Hash::from_hex(file.file_name().to_str()?.strip_suffix(EXTENSION)?).ok()?;
        let metadata = file.metadata().ok()?;
        Some(Self { last_used: metadata.modified().ok()?, bytes: metadata.len(), path: file.path() })
    }
}

/// The folder's ledger, locked until this is dropped.
struct Ledger(File);

impl Ledger {
    /// `None` if another process still holds the lock after `timeout`.
    fn lock(path: &Path, timeout: Duration) -> io::Result<Option<Self>> {
        let file = Self::open_or_create(path)?;
        let deadline = Instant::now() + timeout;
        // Any other error means that the file system has no locks, and then the total is only approximate.
        while let Err(TryLockError::WouldBlock) = file.try_lock() {
            if Instant::now() >= deadline {
                return Ok(None);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(Some(Self(file)))
    }

    fn open_or_create(path: &Path) -> io::Result<File> {
        match File::create_new(path) {
            Ok(file) => {
                // Every user who may add to the folder must be able to update its total.
                #[cfg(unix)]
                let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o666));
                Ok(file)
            }
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                if !path.symlink_metadata()?.is_file() {
                    return Err(io::Error::other("it is not a regular file"));
                }
                File::options().read(true).write(true).open(path)
            }
            Err(error) => Err(error),
        }
    }

    /// `None` if no process has written the total yet.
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

fn entry_header(key: &Digest, contents: &[u8]) -> Vec<u8> {
    [&SIGNATURE[..], blake3::keyed_hash(key, contents).as_bytes()].concat()
}

fn remove_counting_bytes(path: &Path) -> io::Result<u64> {
    let bytes = path.metadata()?.len();
    fs::remove_file(path)?;
    Ok(bytes)
}

/// Only the owner may read the file, because a prompt can be recovered from its KV cache.
fn write_private_file(path: &Path, header: &[u8], contents: &[u8], modified: SystemTime) -> io::Result<()> {
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let mut file = options.write(true).create_new(true).open(path)?;
    file.write_all(header)?;
    file.write_all(contents)?;
    file.set_modified(modified)
}
