//! The fifth stage of loading: settles the context length, the size of the cache and the scheduler's budgets.

use std::sync::atomic::Ordering;

use hanzo_engine_core::batch::{CacheSizes, MAX_BIDIRECTIONAL_TOKENS};
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Device, Error, Result};
use hanzo_engine_runtime::{ModelRunner, SpeculativeConfig};
use hanzo_engine_scheduler::SchedulerConfig;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::cache_size::{LongestSequence, cache_capacity, fit_context};
use super::placement::Placement;
use super::weights::LoadedModel;
use super::{ModelSetup, cluster};
use crate::Speculation;
use crate::config::EngineConfig;

/// Larger steps are no faster, and make running streams and cancellations wait longer.
const CPU_PREFILL_CHUNK: usize = 144;
/// Each expert sees only a few of a step's tokens, and must be read for them.
const CPU_MOE_PREFILL_CHUNK: usize = 432;
/// Nothing streams from a pooling model, and those are small, so their steps are larger.
const CPU_POOLING_CHUNK: usize = 288;
/// While answers stream, a step takes this many prompt tokens for each thread: the fewest that keep it busy.
const MIXED_CHUNK_PER_THREAD: usize = 16;
const GPU_PREFILL_CHUNK: usize = 512;
const TENSOR_CORE_PREFILL_CHUNK: usize = 2048;

const DEFAULT_DRAFT_TOKENS: usize = 16;
/// Each draft token takes a copy of a recurrent model's state.
const RECURRENT_DRAFT_TOKENS: usize = 4;

/// Finished sequences' blocks, and their state checkpoints, may always take this much before they are evicted.
const IDLE_CACHE_BYTES: usize = 1 << 30;

/// A model that is ready for its engine to start.
pub(crate) struct ReadyModel {
    pub runner: ModelRunner,
    pub speculative: Option<SpeculativeConfig>,
    pub scheduler: SchedulerConfig,
    pub setup: ModelSetup,
    pub context_length: usize,
    pub threads: usize,
    /// The device of each layer.
    pub devices: Vec<Device>,
    pub isa: hanzo_engine_cpu::Isa,
}

impl LoadedModel {
    pub fn size_cache(self, config: &EngineConfig) -> Result<ReadyModel> {
        let Self { mut runner, mut draft, setup, placement, started } = self;
        let prefill_chunk =
            config.scheduling.prefill_chunk.unwrap_or_else(|| default_prefill_chunk(&runner, &placement));
        let is_recurrent = runner.cache().is_recurrent;
        let has_recurrent_draft = draft.as_ref().is_some_and(|draft| draft.cache().is_recurrent);
        let default_draft_tokens =
            if is_recurrent || has_recurrent_draft { RECURRENT_DRAFT_TOKENS } else { DEFAULT_DRAFT_TOKENS };
        let max_draft_tokens = config.speculation.max_draft_tokens.unwrap_or(default_draft_tokens);

        let wanted_context = wanted_context_length(config, &runner, &setup)?;
        let image_tokens = if setup.multimodal.image.is_some() { MAX_BIDIRECTIONAL_TOKENS } else { 0 };
        let longest_step = prefill_chunk.min(wanted_context) + max_draft_tokens + image_tokens;
        let longest = LongestSequence::new(wanted_context, runner.cache().sliding_window, longest_step);

        let local_entry_bytes = runner.entry_bytes_with_draft(draft.as_ref());
        let mut capacity = cache_capacity(config, &placement, &runner, draft.as_ref(), longest)?;
        let mut entry_bytes = local_entry_bytes;
        if let Some(rank) = &placement.backends.rank {
            (capacity, entry_bytes) = cluster::agree_on_cache(&rank.group, capacity, entry_bytes)?;
            if let blocks @ 1.. = rank.replicated_blocks.load(Ordering::Relaxed) {
                config.reporter.warn(format_args!(
                    "{blocks} blocks cannot be divided among {} ranks, so each has them whole; a split by layers would not",
                    rank.group.world_size
                ));
            }
        }
        let context_length = fit_context(config, capacity, entry_bytes, longest)?;
        runner.set_cache_capacity(capacity);
        if let Some(draft) = &mut draft {
            draft.set_cache_capacity(capacity);
        }

        let scheduler = SchedulerConfig {
            max_num_seqs: config.scheduling.max_num_seqs,
            prefill_chunk,
            mixed_prefill_chunk: mixed_prefill_chunk(config, &placement, prefill_chunk),
            capacity,
            max_cached: max_cached(config, capacity, local_entry_bytes),
            // Where tokens see those after them, texts that start alike have nothing to share.
            max_cached_sequences: if runner.is_bidirectional() {
                0
            } else {
                config.cache.max_cached_sequences.unwrap_or(usize::MAX)
            },
            prefix_match_blocks: config.cache.block_size.map_or(1, |tokens| tokens / KV_BLOCK_SIZE),
            sliding_window: runner.cache().sliding_window,
            max_window_blocks_per_seq: longest.window_blocks,
            is_recurrent,
            has_recurrent_draft,
            long_rope_threshold: runner.model().long_rope_threshold,
        };
        let speculates = runner.generates() && config.speculation.method != Speculation::Off;
        let speculative = speculates.then_some(SpeculativeConfig {
            max_draft_tokens,
            draft_model: draft,
            ignore_cost: config.overrides.ignore_speculation_cost,
            observer: config.overrides.drafter_observer.clone(),
        });
        config.reporter.info(format_args!(
            "loaded {} ({}, {}) in {:.1} s: context {context_length}, {placement}",
            config.source.locator.model,
            setup.info.architecture,
            ByteSize(placement.weight_bytes),
            started.elapsed().as_secs_f32(),
        ));
        Ok(ReadyModel {
            runner,
            speculative,
            scheduler,
            setup,
            context_length,
            threads: placement.threads,
            isa: placement.kernels.isa(),
            devices: placement.devices,
        })
    }
}

/// The context length before the cache's size is taken into account.
fn wanted_context_length(config: &EngineConfig, runner: &ModelRunner, setup: &ModelSetup) -> Result<usize> {
    let trained = runner.model().context_length;
    let pooler_limit = setup.pooler.as_ref().and_then(|pooler| pooler.max_length);
    match config.scheduling.context_length {
        Some(asked) if asked > trained => Err(Error::argument(
            "context_length",
            format!("the model's own is {trained}, and it cannot be longer"),
        )),
        Some(asked) => Ok(asked),
        None => Ok(pooler_limit.map_or(trained, |limit| limit.clamp(1, trained))),
    }
}

fn default_prefill_chunk(runner: &ModelRunner, placement: &Placement) -> usize {
    if !placement.devices.contains(&Device::Cpu) {
        let has_tensor_cores = placement.gpus.iter().all(|(_, gpu)| gpu.has_tensor_cores);
        if has_tensor_cores { TENSOR_CORE_PREFILL_CHUNK } else { GPU_PREFILL_CHUNK }
    } else if runner.model().backbone.has_experts() {
        CPU_MOE_PREFILL_CHUNK
    } else if runner.generates() {
        CPU_PREFILL_CHUNK
    } else {
        CPU_POOLING_CHUNK
    }
}

/// The prompt tokens in a step that also decodes.
fn mixed_prefill_chunk(config: &EngineConfig, placement: &Placement, prefill_chunk: usize) -> usize {
    if config.scheduling.prefill_chunk.is_none() && placement.devices.contains(&Device::Cpu) {
        return prefill_chunk.min(MIXED_CHUNK_PER_THREAD * placement.threads);
    }
    prefill_chunk
}

/// How many entries finished sequences may keep before the oldest are evicted.
fn max_cached(config: &EngineConfig, capacity: CacheSizes, entry_bytes: CacheSizes) -> CacheSizes {
    // A cache whose size the user chose is all theirs to fill. Otherwise idle prefixes leave most of the memory free.
    if config.cache.max_bytes.is_some() {
        return capacity;
    }
    let blocks = IDLE_CACHE_BYTES / (entry_bytes.blocks + entry_bytes.window_blocks).max(1);
    let state_slots = IDLE_CACHE_BYTES / entry_bytes.state_slots.max(1);
    let least = CacheSizes { blocks, window_blocks: blocks, state_slots };
    least.zip_with(capacity, |least, all| least.max(all / 4))
}
