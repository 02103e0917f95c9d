//! Copies KV blocks and recurrent states between the model's cache and the disk prefix cache's folder.
//!
//! The scheduler decides what to copy. A failure here only costs a cache hit, and never fails a request.

use std::time::SystemTime;

use hanzo_engine_backend::with_device_stream;
use hanzo_engine_core::batch::{CacheEntries, CacheSizes};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::DiskCache;
use hanzo_engine_scheduler::PrefixStore;

use crate::ModelRunner;

pub struct DiskPrefixCache {
    pub(super) files: DiskCache,
    model_digest: Digest,
    /// Whether the last read or write failed, so that a full disk is reported once and not for every block.
    is_failing: bool,
}

impl DiskPrefixCache {
    /// `model_digest` stands for all that keys and values depend on, other than a request's tokens, media and adapters.
    pub fn new(files: DiskCache, model_digest: Digest) -> Self {
        Self { files, model_digest, is_failing: false }
    }
}

impl ModelRunner {
    /// `None` if there is no disk prefix cache.
    pub(crate) fn disk_cache_model_digest(&self) -> Option<&Digest> {
        self.disk_cache.as_ref().map(|disk_cache| &disk_cache.model_digest)
    }

    /// Runs `work` if there is a disk prefix cache. An error or a panic is logged, and gives `None`.
    fn with_disk_cache<T>(&mut self, work: impl FnOnce(&mut Self, &mut DiskCache) -> Result<T>) -> Option<T> {
        let mut disk_cache = self.disk_cache.take()?;
        let result = catch_panic(Error::Internal, || {
            with_device_stream(self.backends.uses_gpu, || work(self, &mut disk_cache.files))
        });
        if let Err(error) = &result
            && !disk_cache.is_failing
        {
            tracing::warn!(target: "hanzo_engine", "the prefix cache's folder is not being used: {error}");
        }
        disk_cache.is_failing = result.is_err();
        self.disk_cache = Some(disk_cache);
        result.ok()
    }
}

impl PrefixStore for ModelRunner {
    fn touch(&mut self, key: &Digest, last_used: SystemTime) -> bool {
        self.disk_cache.as_ref().is_some_and(|disk_cache| disk_cache.files.touch(key, last_used))
    }

    fn save(&mut self, key: &Digest, entries: &CacheEntries, last_used: SystemTime) {
        self.with_disk_cache(|runner, files| {
            let mut bytes = vec![0; runner.cache.byte_size(entries)];
            runner.cache.transfer(entries, &mut bytes, |layer, id, bytes| layer.read_entry(id, bytes))?;
            files.write(key, &bytes, last_used)
        });
    }

    fn restore(&mut self, key: &Digest, entries: &CacheEntries, cache_sizes: CacheSizes) -> bool {
        let is_restored = self.with_disk_cache(|runner, files| {
            let mut bytes = vec![0; runner.cache.byte_size(entries)];
            if !files.read(key, &mut bytes) {
                return Ok(false);
            }
            runner.grow_cache(cache_sizes)?;
            // A draft head's rows are not saved, so that the files are the same with a head and without.
            if let Some(head) = &mut runner.draft_head {
                for &block in &entries.blocks {
                    head.forget_rows(block, 0);
                }
            }
            runner.cache.transfer(entries, &mut bytes, |layer, id, bytes| layer.write_entry(id, bytes))?;
            Ok(true)
        });
        is_restored.unwrap_or(false)
    }
}
