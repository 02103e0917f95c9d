//! Moves entries between a model's cache and the folder that keeps them across restarts.

use std::time::SystemTime;

use hanzo_engine_backend::session;
use hanzo_engine_core::batch::{CacheEntries, CacheSizes};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::DiskCache;
use hanzo_engine_scheduler::PrefixStore;

use crate::ModelRunner;

pub struct DiskPrefixCache {
    pub(super) archive: DiskCache,
    /// Stands for all that the cache's contents depend on, but for a request's tokens, images and adapters.
    model: Digest,
    /// So that a full disk is reported once, and not for every page.
    is_failing: bool,
}

impl DiskPrefixCache {
    /// `model` stands for all that the cache's contents depend on, but for a request's tokens, images and adapters.
    pub fn new(archive: DiskCache, model: Digest) -> Self {
        Self { archive, model, is_failing: false }
    }
}

impl ModelRunner {
    /// `None` unless its contexts are saved.
    pub fn disk_cache_model_digest(&self) -> Option<&Digest> {
        self.disk_cache.as_ref().map(|saving| &saving.model)
    }

    /// A request does not fail for want of its saved context.
    fn shelve(&mut self, work: impl FnOnce(&mut Self, &mut DiskCache) -> Result<bool>) -> bool {
        let Some(mut saving) = self.disk_cache.take() else { return false };
        let outcome = catch_panic(Error::Internal, || {
            session(self.backends.uses_gpu, || work(self, &mut saving.archive))
        });
        if let (Err(error), false) = (&outcome, saving.is_failing) {
            tracing::warn!(target: "hanzo_engine", "the prefix cache's folder is not being used: {error}");
        }
        saving.is_failing = outcome.is_err();
        self.disk_cache = Some(saving);
        outcome.unwrap_or(false)
    }
}

impl PrefixStore for ModelRunner {
    fn touch(&mut self, key: &Digest, used: SystemTime) -> bool {
        self.disk_cache.as_ref().is_some_and(|saving| saving.archive.touch(key, used))
    }

    fn save(&mut self, key: &Digest, entries: &CacheEntries, used: SystemTime) {
        self.shelve(|Self { cache, .. }, archive| {
            let mut bytes = vec![0; cache.byte_size(entries)];
            cache.transfer(entries, &mut bytes, |store, number, own| store.read_entry(number, own))?;
            archive.write(key, &bytes, used).map(|()| true)
        });
    }

    fn restore(&mut self, key: &Digest, entries: &CacheEntries, counts: CacheSizes) -> bool {
        self.shelve(|runner, archive| {
            let mut bytes = vec![0; runner.cache.byte_size(entries)];
            if !archive.read(key, &mut bytes) {
                return Ok(false);
            }
            runner.grow_cache(counts)?;
            runner
                .cache
                .transfer(entries, &mut bytes, |store, number, own| store.write_entry(number, own))?;
            Ok(true)
        })
    }
}
