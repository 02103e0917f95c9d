//! Moves entries between a model's cache and the folder that keeps them across restarts.

use std::time::SystemTime;

use serde_json::Value;

use super::placement::Placement;
use super::{Options, Runner};
use crate::backend::{Kernels, session};
use crate::error::contain;
use crate::format::{Archive, Identity, Tensors};
use crate::picture::Digest;
use crate::schedule::Shelf;
use crate::step::{EntrySet, Shares};
use crate::weights::Precision;
use crate::{Error, Result};

const DEFAULT_BYTES: u64 = 8 << 30;

/// Raise this with any change to the numbers that a model puts in its cache: to its mathematics, to how its files are
/// read, to a quantizer or to a kernel. What earlier revisions saved is then computed again, and evicted in its turn.
pub(super) const NUMERICS_REVISION: u32 = 2;

pub(super) struct Saving {
    pub archive: Archive,
    /// Stands for all that the cache's contents depend on, but for a request's tokens, images and adapters.
    model: Digest,
    /// So that a full disk is reported once, and not for every page.
    is_failing: bool,
}

impl Saving {
    pub fn open(
        options: &Options,
        mut identity: Identity,
        kernels: Kernels,
        placement: &Placement,
    ) -> Result<Option<Self>> {
        let Some(folder) = &options.prefix_cache_dir else { return Ok(None) };
        let mut archive = Archive::open(folder, options.prefix_cache_dir_bytes.unwrap_or(DEFAULT_BYTES))?;
        // The keys of the first revision do not name it.
        if options.numerics_revision > 1 {
            identity.note(format_args!("numerics revision {}", options.numerics_revision));
        }
        identity.note(kernels.name());
        placement.devices.iter().for_each(|device| identity.note(device));
        placement.gpus.iter().for_each(|(_, gpu)| identity.note(&gpu.name));
        Ok(Some(Self { model: identity.digest(&mut archive)?, archive, is_failing: false }))
    }
}

/// Adds a model's config, and how its weights are kept.
pub(super) fn identify(
    identity: &mut Identity,
    config: &Value,
    tensors: &Tensors,
    precision: &Precision,
    options: &Options,
) -> Result<()> {
    identity.note(config);
    identity.note(format_args!("{:?} {:?}", precision.dtype, precision.cache(options.cache_type)));
    for (name, tensor) in tensors {
        tensor
            .dtype
            .iter()
            .for_each(|&stored| identity.note(precision.matrix(name, stored, tensor.columns())));
        precision.topology.device_by_name(name).inspect(|device| identity.note(device));
    }
    options.imatrix.iter().chain(&options.calibration_file).try_for_each(|path| identity.add_file(path))
}

impl Runner {
    /// `None` unless its contexts are saved.
    pub fn saved_as(&self) -> Option<&Digest> {
        self.saving.as_ref().map(|saving| &saving.model)
    }

    /// A request does not fail for want of its saved context.
    fn shelve(&mut self, work: impl FnOnce(&mut Self, &mut Archive) -> Result<bool>) -> bool {
        let Some(mut saving) = self.saving.take() else { return false };
        let outcome =
            contain(Error::Internal, || session(self.backends.uses_gpu, || work(self, &mut saving.archive)));
        if let (Err(error), false) = (&outcome, saving.is_failing) {
            tracing::warn!(target: "hanzo_engine", "the prefix cache's folder is not being used: {error}");
        }
        saving.is_failing = outcome.is_err();
        self.saving = Some(saving);
        outcome.unwrap_or(false)
    }
}

impl Shelf for Runner {
    fn touch(&mut self, key: &Digest, used: SystemTime) -> bool {
        self.saving.as_ref().is_some_and(|saving| saving.archive.touch(key, used))
    }

    fn save(&mut self, key: &Digest, entries: &EntrySet, used: SystemTime) {
        self.shelve(|Self { cache, .. }, archive| {
            let mut bytes = vec![0; cache.bytes_of(entries)];
            cache.transfer(entries, &mut bytes, |store, number, own| store.read_entry(number, own))?;
            archive.write(key, &bytes, used).map(|()| true)
        });
    }

    fn restore(&mut self, key: &Digest, entries: &EntrySet, counts: Shares) -> bool {
        self.shelve(|runner, archive| {
            let mut bytes = vec![0; runner.cache.bytes_of(entries)];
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
