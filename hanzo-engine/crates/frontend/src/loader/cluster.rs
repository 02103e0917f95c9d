//! Loads a model across a cluster, by tensor parallelism or by pipeline parallelism.
//!
//! Every rank goes through the same stages of loading. On the way they check that they have one model, take their
//! shards, and settle on the cache that the smallest of them has room for.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use hanzo_engine_backend::distributed::{Cluster, ProcessGroup, Split};
use hanzo_engine_backend::{Rank, gpu};
use hanzo_engine_core::batch::CacheSizes;
use hanzo_engine_core::{Device, Error, Result, machine};
use hanzo_engine_formats::ModelFingerprint;
use hanzo_engine_layers::weights::WeightBytes;
use hanzo_engine_runtime::model_runner::{Followers, report_failure};

use super::{
    ConfiguredModel, ModelFiles, ReadyModel, choose_kernels, disk_cache, download, load_language_model,
};
use crate::config::{EngineConfig, SpeculationConfig};

/// A rank that has joined its cluster, and has loaded nothing.
pub(super) struct JoinedRank {
    /// The process's config, with this rank's own device and threads.
    config: EngineConfig,
    group: Arc<ProcessGroup>,
    split: Split,
    nccl_devices: Option<Range<usize>>,
}

/// Loads the shard of rank 0, and starts any other ranks of this process.
pub(super) fn lead(config: &EngineConfig, cluster: &Cluster) -> Result<ReadyModel> {
    if !cluster.is_leader() {
        return Err(Error::argument("cluster", "only rank 0 builds the model, and the others follow it"));
    }
    if cluster.local_ranks() > 1 {
        download(config)?;
    }
    let mut ranks = join(config, cluster)?.into_iter();
    let Some(leader) = ranks.next().filter(|leader| leader.group.world_size > 1) else {
        return load_language_model(ModelFiles::resolve(config)?, config, choose_kernels(config)?, None);
    };
    let mut followers = Followers { group: Arc::clone(&leader.group), threads: Vec::new() };
    let mut model = report_failure(&leader.group, || {
        for mut rank in ranks {
            rank.config.reporter.caller = None;
            let builder = thread::Builder::new().name("hanzo-rank".into()).stack_size(machine::STACK_BYTES);
            // The leader hears of any failure through the group.
            let thread = builder.spawn(move || drop(rank.follow()));
            followers
                .threads
                .push(thread.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?);
        }
        leader.load_shard()
    })?;
    model.runner.lead(followers);
    Ok(model)
}

/// Computes this process's shard until the leader drops the model.
pub(crate) fn follow(config: &EngineConfig) -> Result<()> {
    config.validate()?;
    let Some(cluster) = config.devices.cluster.as_ref().filter(|cluster| !cluster.is_leader()) else {
        return Err(Error::argument("cluster", "only its ranks other than 0 can follow"));
    };
    join(config, cluster)?.into_iter().try_for_each(JoinedRank::follow)
}

/// Joins the cluster, and gives each of this process's ranks its own device or threads.
fn join(config: &EngineConfig, cluster: &Cluster) -> Result<Vec<JoinedRank>> {
    let local_ranks = cluster.local_ranks();
    let first_device = match config.devices.device {
        Device::Auto if local_ranks > 1 => {
            gpu::choose(config.devices.thread_count(), &config.reporter).unwrap_or(Device::Cpu)
        }
        device => device,
    };
    let nccl_devices = match first_device {
        Device::Cuda(first) if local_ranks > 1 && gpu::nccl_version().is_some() => {
            Some(first..first.saturating_add(local_ranks))
        }
        _ => None,
    };
    // Without NCCL, each all-reduce among GPUs goes through the host.
    let all_reduce_is_slow = local_ranks > 1 && first_device != Device::Cpu && nccl_devices.is_none();
    let split = cluster.split.unwrap_or(if all_reduce_is_slow { Split::Layers } else { Split::Tensor });
    let nccl_devices = nccl_devices.filter(|_| split == Split::Tensor);

    let mut ranks = Vec::new();
    for (index, group) in cluster.connect(&config.reporter)?.into_iter().enumerate() {
        let mut rank_config = config.clone();
        if local_ranks > 1 {
            rank_config.devices.threads = Some((config.devices.thread_count() / local_ranks).max(1));
            rank_config.devices.device = match first_device {
                Device::Cuda(first) => Device::Cuda(first.saturating_add(index)),
                Device::Wgpu(first) => Device::Wgpu(first.saturating_add(index)),
                shared => shared,
            };
            rank_config.devices.gpu_layers = nccl_devices.as_ref().map(|_| usize::MAX);
            if first_device == Device::Cpu {
                let available = config.overrides.available_memory.or_else(machine::available_memory);
                rank_config.overrides.available_memory = available.map(|bytes| bytes / local_ranks as u64);
            }
        }
        ranks.push(JoinedRank {
            config: rank_config,
            group: Arc::new(group),
            split,
            nccl_devices: nccl_devices.clone(),
        });
    }
    Ok(ranks)
}

impl JoinedRank {
    fn load_shard(&self) -> Result<ReadyModel> {
        let config = &self.config;
        load_language_model(ModelFiles::resolve(config)?, config, choose_kernels(config)?, Some(self))
    }

    fn follow(mut self) -> Result<()> {
        // Only the leader proposes draft tokens.
        self.config.speculation = SpeculationConfig::OFF;
        let outcome = report_failure(&self.group, || {
            let mut runner = self.load_shard()?.runner;
            runner.follow(&self.group)
        });
        if self.group.has_shut_down() { Ok(()) } else { outcome }
    }

    /// Checks the model against the other ranks', and cuts `bytes` down to this rank's shard.
    pub fn take_shard(
        &self,
        model: &ConfiguredModel,
        config: &EngineConfig,
        bytes: &mut WeightBytes,
    ) -> Result<Arc<Rank>> {
        if model.setup.pooler.is_some() {
            return Err(Error::argument("cluster", "only a model that generates text can be divided"));
        }
        self.check_ranks_agree(model, config)?;

        let num_layers = bytes.layers.len();
        let ProcessGroup { rank, world_size, .. } = *self.group;
        let (layers, shards_per_layer) = match self.split {
            Split::Layers if num_layers < world_size => {
                return Err(Error::argument(
                    "split",
                    format!("{world_size} ranks cannot share {num_layers} layers"),
                ));
            }
            Split::Layers => (num_layers * rank / world_size..num_layers * (rank + 1) / world_size, 1),
            _ => (0..num_layers, world_size as u64),
        };
        for bytes_by_layer in [&mut bytes.layers, &mut bytes.mappable, &mut bytes.mappable_dense] {
            for (layer, bytes) in bytes_by_layer.iter_mut().enumerate() {
                *bytes = if layers.contains(&layer) { *bytes / shards_per_layer } else { 0 };
            }
        }
        Ok(Arc::new(Rank {
            group: Arc::clone(&self.group),
            split: self.split,
            layers,
            nccl_devices: self.nccl_devices.clone(),
            replicated_blocks: 0.into(),
            prefetcher: Default::default(),
        }))
    }

    fn check_ranks_agree(&self, model: &ConfiguredModel, config: &EngineConfig) -> Result<()> {
        const SUBJECTS: [&str; 3] = ["model's files", "config or quantization", "split"];
        let mut settings = ModelFingerprint::default();
        disk_cache::add_settings(
            &mut settings,
            &model.model_config,
            &model.tensors,
            &model.precision,
            config,
        )?;
        let facts =
            [model.fingerprint.sampled_digest()?, settings.sampled_digest()?, format!("{:?}", self.split)];
        let all_facts = self.group.all_gather(&facts)?;
        for (rank, facts) in all_facts.iter().enumerate() {
            if let Some(index) = (0..SUBJECTS.len()).find(|&index| facts[index] != all_facts[0][index]) {
                let subject = SUBJECTS[index];
                return Err(Error::Cluster(format!(
                    "ranks 0 and {rank} differ in the {subject}; give every rank the same model and options"
                )));
            }
        }
        Ok(())
    }
}

/// The entries that every rank has room for, and the memory that an entry takes in all of them together.
pub(super) fn agree_on_cache(
    group: &ProcessGroup,
    capacity: CacheSizes,
    entry_bytes: CacheSizes,
) -> Result<(CacheSizes, CacheSizes)> {
    let all = group.all_gather(&(capacity, entry_bytes))?;
    let least = all.iter().fold(capacity, |least, (theirs, _)| least.zip_with(*theirs, usize::min));
    Ok((least, CacheSizes::sum(all.into_iter().map(|(_, bytes)| bytes))))
}
