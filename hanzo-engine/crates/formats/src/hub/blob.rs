//! Brings one file into the cache: once among all processes, from where an earlier try stopped, and checked.
//!
//! As in Python's client, the bytes lie in `blobs/ETAG`, each snapshot links to them, and `.locks/` has a lock for each.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hanzo_engine_core::Error;
use reqwest::{Method, StatusCode, Url};
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::cache::INCOMPLETE_SUFFIX;
use super::client::{Client, Failure, Patience, header};
use super::progress::Progress;
use super::{CacheEntry, is_plain_name};

const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(100);
const HASH_CHUNK_BYTES: usize = 1 << 20;

/// One file of one commit, as the Hub describes it.
pub(super) struct Blob<'a> {
    client: &'a Client,
    patience: Patience,
    /// The file's path in the repository.
    name: &'a str,
    url: Url,
    /// The SHA-256 of a large file, or the Git object id of a small one. Other servers' tags are not checksums.
    etag: String,
    size: Option<u64>,
}

impl<'a> Blob<'a> {
    pub fn describe(
        client: &'a Client,
        url: Url,
        name: &'a str,
        patience: Patience,
    ) -> Result<Self, Failure> {
        let response = client.retrying(patience, || client.send(&Method::HEAD, &url, 0, patience))?;
        let etag = header(&response, "x-linked-etag")
            .or_else(|| header(&response, "etag"))
            .map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned())
            .filter(|etag| is_plain_name(etag))
            .ok_or_else(|| Failure::transient(format!("the Hub gives no ETag for {name}")))?;
        let own_length = || header(&response, "content-length").filter(|_| response.status().is_success());
        let size = header(&response, "x-linked-size").or_else(own_length).and_then(|size| size.parse().ok());
        Ok(Self { client, patience, name, url, etag, size })
    }

    /// Makes `pointer`, the file's path in a snapshot, lead to its bytes. With `verify`, bytes that are there already
    /// are checked, and replaced if they are wrong.
    pub fn store(&self, entry: &CacheEntry, pointer: &Path, verify: bool) -> Result<(), Failure> {
        let _lock = self.lock(entry)?;
        let is_usable =
            |path: &Path| -> Result<bool, Error> { Ok(path.exists() && (!verify || self.matches(path)?)) };
        if is_usable(pointer)? {
            return Ok(());
        }
        let blob = entry.folder().join("blobs").join(&self.etag);
        if !is_usable(&blob)? {
            let state = if pointer.exists() { " again, as the cached copy is damaged" } else { "" };
            self.client.monitor.info(format_args!("downloading {}/{}{state}", entry.id, self.name));
            let partial = blob.with_file_name(format!("{}{INCOMPLETE_SUFFIX}", self.etag));
            self.download(&partial)?;
            fs::rename(&partial, &blob).map_err(Error::write(&blob))?;
        }
        Ok(self.link(&blob, pointer).map_err(Error::write(pointer))?)
    }

    /// Waits for any other process that is fetching the same bytes. The lock ends with the file, or with its process.
    fn lock(&self, entry: &CacheEntry) -> Result<File, Error> {
        let path =
            entry.root.join(".locks").join(entry.repo.folder_name()).join(format!("{}.lock", self.etag));
        let file = open_to_write(&path)?;
        // Where the file system has no locks, racing processes write the same bytes to the same offsets.
        let is_taken = || matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        if is_taken() {
            self.client.monitor.info(format_args!("waiting for another process to download {}", self.name));
            while is_taken() {
                self.client.sleep(LOCK_POLL_INTERVAL)?;
            }
        }
        Ok(file)
    }

    /// Completes the file at `partial`, and checks it.
    fn download(&self, partial: &Path) -> Result<(), Failure> {
        let mut file = open_to_write(partial)?;
        let progress = Progress::new(&self.client.monitor, self.name, self.size);
        let mut furthest = file.metadata().map_err(Error::io(partial))?.len();
        self.client.retrying(self.patience, || {
            // A connection that breaks after it has brought something new costs no retry.
            while let Err(failure) = self.append_rest(&mut file, partial, &progress) {
                let len = file.metadata().map_err(Error::io(partial))?.len();
                if len <= furthest || !matches!(failure, Failure::Transient { retry_after: None, .. }) {
                    return Err(failure);
                }
                furthest = len;
            }
            if !self.matches(partial)? {
                file.set_len(0).map_err(Error::write(partial))?;
                return Err(Failure::transient(format!("{} does not match its checksum", self.name)));
            }
            Ok(file.sync_all().map_err(Error::write(partial))?)
        })
    }

    /// Sends one request for what `file` lacks.
    fn append_rest(&self, file: &mut File, path: &Path, progress: &Progress) -> Result<(), Failure> {
        let file_len = file.seek(SeekFrom::End(0)).map_err(Error::io(path))?;
        let mut offset = match self.size {
            Some(size) if file_len >= size => return Ok(()),
            Some(_) => file_len,
            // With no size, a finished file cannot be told from a partial one.
            None => 0,
        };
        let mut response = self.client.send(&Method::GET, &self.url, offset, self.patience)?;
        if response.status() != StatusCode::PARTIAL_CONTENT && file_len > 0 {
            offset = 0;
            file.set_len(0).and_then(|()| file.rewind()).map_err(Error::write(path))?;
        }
        progress.set(offset);
        while let Some(chunk) = self.client.within(self.patience, response.chunk())? {
            file.write_all(&chunk).map_err(Error::write(path))?;
            offset += chunk.len() as u64;
            progress.set(offset);
            if self.size.is_some_and(|size| offset > size) {
                break;
            }
        }
        match self.size {
            Some(size) if offset < size => {
                Err(Failure::transient(format!("{} arrived with {offset} of its {size} bytes", self.name)))
            }
            _ => Ok(()),
        }
    }

    /// Whether the file at `path` has the size and the checksum that the Hub states.
    fn matches(&self, path: &Path) -> Result<bool, Error> {
        let mut file = File::open(path).map_err(Error::io(path))?;
        let len = file.metadata().map_err(Error::io(path))?.len();
        if self.size.is_some_and(|size| size != len) {
            return Ok(false);
        }
        let is_hex = self.etag.bytes().all(|byte| byte.is_ascii_hexdigit());
        let mut hasher = match self.etag.len() {
            64 if is_hex => Context::new(&SHA256),
            40 if is_hex => {
                let mut git_object = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                git_object.update(format!("blob {len}\0").as_bytes());
                git_object
            }
            _ => return Ok(true),
        };
        let mut chunk = vec![0; HASH_CHUNK_BYTES];
        while let read @ 1.. = file.read(&mut chunk).map_err(Error::io(path))? {
            self.client.monitor.check_cancelled()?;
            hasher.update(&chunk[..read]);
        }
        let digest: String = hasher.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(digest.eq_ignore_ascii_case(&self.etag))
    }

    /// The link is relative, so that the cache can be moved. Where links cannot be made, the blob itself is moved.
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
        let up: PathBuf = std::iter::repeat_n("..", 1 + self.name.split('/').count()).collect();
        symlink(up.join("blobs").join(&self.etag), pointer).or_else(|_| fs::rename(blob, pointer))
    }
}

/// Opens a file, which is made if there is none, and keeps its contents.
fn open_to_write(path: &Path) -> Result<File, Error> {
    create_parent(path)
        .and_then(|()| File::options().write(true).create(true).truncate(false).open(path))
        .map_err(Error::write(path))
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
