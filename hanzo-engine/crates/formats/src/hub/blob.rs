//! Downloads one file into the cache. Processes share the download, it resumes where it stopped, and it is verified.
//!
//! As in Python's client, the bytes are in `blobs/ETAG`, each snapshot links to them, and `.locks/` has a lock for each.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hanzo_engine_core::Error;
use reqwest::{Method, StatusCode, Url};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::INCOMPLETE_SUFFIX;
use super::client::{Client, HubError, RetryPolicy, header};
use super::progress::Progress;
use super::{RepoRevision, is_safe_name};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
const HASH_CHUNK_BYTES: usize = 1 << 20;
const SHA256_HEX_DIGITS: usize = 64;
const SHA1_HEX_DIGITS: usize = 40;

/// One file of one commit, as the Hub describes it.
pub(super) struct Blob<'a> {
    client: &'a Client,
    policy: RetryPolicy,
    /// The file's path in the repository.
    name: &'a str,
    url: Url,
    /// The SHA-256 of a large file, or the Git object id of a small one. Other servers' tags are not checksums.
    etag: String,
    size: Option<u64>,
}

impl<'a> Blob<'a> {
    /// Asks the Hub for the file's ETag and size.
    pub fn describe(
        client: &'a Client,
        url: Url,
        name: &'a str,
        policy: RetryPolicy,
    ) -> Result<Self, HubError> {
        let response = client.with_retries(policy, || client.send(&Method::HEAD, &url, 0, policy))?;
        let etag = header(&response, "x-linked-etag")
            .or_else(|| header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|etag| is_safe_name(etag))
            .ok_or_else(|| HubError::transient(format!("the Hub gives no ETag for {name}")))?;
        let size = match header(&response, "x-linked-size") {
            // The length of a redirect is not that of the file.
            None if response.status().is_success() => header(&response, "content-length"),
            linked_size => linked_size,
        };
        let size = size.and_then(|size| size.parse().ok());
        Ok(Self { client, policy, name, url, etag, size })
    }

    /// Makes `pointer`, the file's path in a snapshot, link to its bytes, which are downloaded if need be.
    ///
    /// With `verify`, bytes that are cached already are checked, and replaced if they are wrong.
    pub fn store(&self, revision: &RepoRevision, pointer: &Path, verify: bool) -> Result<(), HubError> {
        let _lock = self.lock(revision)?;
        let is_usable =
            |path: &Path| -> Result<bool, Error> { Ok(path.exists() && (!verify || self.is_intact(path)?)) };
        if is_usable(pointer)? {
            return Ok(());
        }
        let blob = revision.folder().join("blobs").join(&self.etag);
        if !is_usable(&blob)? {
            let again = if pointer.exists() { " again, as the cached copy is damaged" } else { "" };
            self.client.reporter.info(format_args!("downloading {}/{}{again}", revision.id, self.name));
            let partial = blob.with_file_name(format!("{}{INCOMPLETE_SUFFIX}", self.etag));
            self.download(&partial)?;
            fs::rename(&partial, &blob).map_err(Error::write(&blob))?;
        }
        Ok(self.link(&blob, pointer).map_err(Error::write(pointer))?)
    }

    /// Waits for any other process that is fetching the same bytes. Closing the returned file releases the lock.
    fn lock(&self, revision: &RepoRevision) -> Result<File, Error> {
        let path = revision
            .cache_root
            .join(".locks")
            .join(revision.repo.folder_name())
            .join(format!("{}.lock", self.etag));
        let file = open_to_write(&path)?;
        // Where the file system has no locks, racing processes write the same bytes to the same offsets.
        let is_held_elsewhere = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_held_elsewhere() {
            self.client.reporter.info(format_args!("waiting for another process to download {}", self.name));
            while is_held_elsewhere() {
                self.client.sleep(LOCK_POLL_INTERVAL)?;
            }
        }
        Ok(file)
    }

    /// Downloads what the file at `partial` lacks, and verifies the whole.
    fn download(&self, partial: &Path) -> Result<(), HubError> {
        let mut file = open_to_write(partial)?;
        let progress = Progress::new(&self.client.reporter, self.name, self.size);
        let mut longest_len = file.metadata().map_err(Error::io(partial))?.len();
        self.client.with_retries(self.policy, || {
            // A connection that breaks after making progress does not count as a retry.
            while let Err(error) = self.append_rest(&mut file, partial, &progress) {
                let len = file.metadata().map_err(Error::io(partial))?.len();
                if len <= longest_len || !matches!(error, HubError::Transient { retry_after: None, .. }) {
                    return Err(error);
                }
                longest_len = len;
            }
            if !self.is_intact(partial)? {
                file.set_len(0).map_err(Error::write(partial))?;
                return Err(HubError::transient(format!("{} does not match its checksum", self.name)));
            }
            Ok(file.sync_all().map_err(Error::write(partial))?)
        })
    }

    /// Sends one request for the bytes that `file` lacks, and appends what arrives.
    fn append_rest(&self, file: &mut File, path: &Path, progress: &Progress) -> Result<(), HubError> {
        let file_len = file.seek(SeekFrom::End(0)).map_err(Error::io(path))?;
        let mut offset = match self.size {
            Some(size) if file_len >= size => return Ok(()),
            Some(_) => file_len,
            // With no size, a finished file cannot be told from a partial one.
            None => 0,
        };
        let mut response = self.client.send(&Method::GET, &self.url, offset, self.policy)?;
        // A server that ignores the range sends the whole file.
        if response.status() != StatusCode::PARTIAL_CONTENT && file_len > 0 {
            offset = 0;
            file.set_len(0).and_then(|()| file.rewind()).map_err(Error::write(path))?;
        }
        progress.set(offset);
        while let Some(chunk) = self.client.with_timeout(self.policy, response.chunk())? {
            file.write_all(&chunk).map_err(Error::write(path))?;
            offset += chunk.len() as u64;
            progress.set(offset);
            if self.size.is_some_and(|size| offset > size) {
                break;
            }
        }
        match self.size {
            Some(size) if offset < size => {
                Err(HubError::transient(format!("{} arrived with {offset} of its {size} bytes", self.name)))
            }
            _ => Ok(()),
        }
    }

    /// Whether the file at `path` has the size and the checksum that the Hub states.
    fn is_intact(&self, path: &Path) -> Result<bool, Error> {
        let mut file = File::open(path).map_err(Error::io(path))?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        if self.size.is_some_and(|size| size != len) {
            return Ok(false);
        }
        let Some(mut hasher) = self.etag_hasher(len) else { return Ok(true) };
        let mut chunk = vec![0; HASH_CHUNK_BYTES];
        while let read @ 1.. = file.read(&mut chunk).map_err(Error::io(path))? {
            self.client.reporter.check_cancelled()?;
            hasher.update(&chunk[..read]);
        }
        let digest: String = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digest.eq_ignore_ascii_case(&self.etag))
    }

    /// The hasher whose digest of a file of `len` bytes is its ETag, or `None` if the ETag is not a checksum.
    fn etag_hasher(&self, len: u64) -> Option<Context> {
        if !self.etag.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return None;
        }
        match self.etag.len() {
            SHA256_HEX_DIGITS => Some(Context::new(&SHA256)),
            SHA1_HEX_DIGITS => {
                let mut git_object = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                git_object.update(format!("blob {len}\0").as_bytes());
                Some(git_object)
            }
            _ => None,
        }
    }

    /// Links `pointer` to `blob`. The link is relative, so that the cache can be moved. Where links cannot be made, the blob itself is moved.
    fn link(&self, blob: &Path, pointer: &Path) -> io::Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        create_parent(pointer)?;
        if pointer.symlink_metadata().is_ok() {
            fs::remove_file(pointer)?;
        }
        // The pointer is at `snapshots/COMMIT/NAME`.
        let repo_folder: PathBuf = std::iter::repeat_n("..", 1 + self.name.split('/').count()).collect();
        let linked = symlink(repo_folder.join("blobs").join(&self.etag), pointer);
        // Wine says that it made a link when it did not, and Windows may refuse to follow one on a network share.
        if linked.is_ok() && pointer.exists() { Ok(()) } else { fs::rename(blob, pointer) }
    }
}

/// Opens a file for writing without truncating it. The file and its folder are created if need be.
fn open_to_write(path: &Path) -> Result<File, Error> {
    create_parent(path)
        .and_then(|()| File::options().write(true).create(true).truncate(false).open(path))
        .map_err(Error::write(path))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
