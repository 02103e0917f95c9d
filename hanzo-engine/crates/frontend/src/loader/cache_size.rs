//! Divides the cache's memory among KV blocks, sliding-window blocks and state slots, and fits the context to that.

use hanzo_engine_core::batch::CacheSizes;
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Device, Error, Result};
use hanzo_engine_runtime::ModelRunner;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::placement::Placement;
use crate::config::EngineConfig;

/// A running sequence needs one state slot, and another to go on from a checkpoint.
const MIN_STATE_SLOTS: usize = 2;
/// Beyond the two that it needs, a sequence's slots hold draft tokens' states and checkpoints.
const MAX_STATE_SLOTS_PER_SEQUENCE: usize = 12;
/// Unless a context is asked for, it is shortened so that this many long sequences can have their windows.
const WINDOWS_AT_ONCE: usize = 4;
/// Unless the prefix cache is capped by count, checkpoints and window blocks have room for this many finished sequences
/// at their largest. The rest of the memory goes to KV blocks.
const FINISHED_SEQUENCES: usize = 16;

/// What the longest sequence needs by itself.
#[derive(Clone, Copy)]
pub(super) struct LongestSequence {
    pub context_length: usize,
    pub window_blocks: usize,
}

impl LongestSequence {
    /// `longest_step` is the most tokens that one sequence computes in a step.
    pub fn new(context_length: usize, sliding_window: Option<usize>, longest_step: usize) -> Self {
        // Neither end of a window is on the edge of a block, and it moves a block at a time.
        let window_blocks = sliding_window.map_or(0, |window| (window + longest_step) / KV_BLOCK_SIZE + 3);
        Self { context_length, window_blocks: window_blocks.min(context_length.div_ceil(KV_BLOCK_SIZE)) }
    }
}

/// The most entries that the cache may have: as many as were asked for, or as the fullest device has room for.
pub(super) fn cache_capacity(
    config: &EngineConfig,
    placement: &Placement,
    runner: &ModelRunner,
    draft: Option<&ModelRunner>,
    longest: LongestSequence,
) -> Result<CacheSizes> {
    // A slot mapping numbers positions with 32 bits.
    let addressable = u32::MAX as usize / KV_BLOCK_SIZE;
    let mut capacity =
        CacheSizes { blocks: addressable, window_blocks: addressable, state_slots: addressable };
    let drafter_cache = draft.map(ModelRunner::cache).or(runner.draft_head_cache());
    for cache in drafter_cache.into_iter().chain([runner.cache()]) {
        capacity = capacity.zip_with(cache.capacity, usize::min);
    }

    // Each layer's device, with the bytes that an entry takes in that layer.
    let mut layers: Vec<_> = placement.devices.iter().zip(&runner.cache().entry_bytes).collect();
    if let Some(cache) = drafter_cache {
        layers.extend(cache.entry_bytes.iter().map(|bytes| (&placement.main_device, bytes)));
    }
    let all_entry_bytes = runner.entry_bytes_with_draft(draft);
    for &(device, free_bytes) in &placement.cache_bytes {
        let on_device = layers.iter().filter(|(layer_device, _)| **layer_device == device);
        let entry_bytes = CacheSizes::sum(on_device.map(|(_, bytes)| **bytes));
        let Some(asked_bytes) = config.cache.max_bytes else {
            capacity = capacity.zip_with(divide(free_bytes, entry_bytes, longest, config), usize::min);
            continue;
        };
        let asked = divide(asked_bytes, all_entry_bytes, longest, config);
        let needed_bytes = asked.total_bytes(entry_bytes);
        if device != Device::Cpu && needed_bytes > free_bytes {
            let most = ByteSize((asked_bytes as f64 * (free_bytes as f64 / needed_bytes as f64)) as u64);
            return Err(Error::OutOfMemory(format!(
                "{device} has room for a cache of {most}; ask for no more"
            )));
        }
        capacity = capacity.zip_with(asked, usize::min);
    }
    Ok(capacity)
}

/// How many entries of each kind fit in `memory`. There is no limit to a kind whose entries take nothing.
fn divide(
    memory: u64,
    entry_bytes: CacheSizes,
    longest: LongestSequence,
    config: &EngineConfig,
) -> CacheSizes {
    let fitting = |memory: usize, entry_bytes: usize| memory.checked_div(entry_bytes).unwrap_or(usize::MAX);
    let memory = usize::try_from(memory).unwrap_or(usize::MAX);
    let finished =
        config.cache.max_cached_sequences.filter(|&cap| cap != usize::MAX).unwrap_or(FINISHED_SEQUENCES);
    let sequences = config.scheduling.max_num_seqs.saturating_add(finished);

    let mut state_slots = usize::MAX;
    if entry_bytes.state_slots > 0 {
        let most = sequences.saturating_mul(MAX_STATE_SLOTS_PER_SEQUENCE);
        state_slots = fitting(memory / 2, entry_bytes.state_slots).clamp(MIN_STATE_SLOTS, most);
    }
    let left = memory.saturating_sub(state_slots.saturating_mul(entry_bytes.state_slots));

    let mut window_blocks = usize::MAX;
    if entry_bytes.window_blocks > 0 {
        let whole_context = longest.context_length.div_ceil(KV_BLOCK_SIZE).saturating_mul(entry_bytes.blocks);
        let windows = if config.scheduling.context_length.is_some() { 1 } else { WINDOWS_AT_ONCE };
        let least = longest.window_blocks * windows;
        let most = longest.window_blocks.saturating_mul(sequences).saturating_mul(2);
        let spare = fitting(left.saturating_sub(whole_context), entry_bytes.window_blocks);
        // A short sequence has as many of one kind of block as of the other.
        let pairs = fitting(left, entry_bytes.blocks + entry_bytes.window_blocks);
        window_blocks = spare.min(most).max(least).min(pairs);
    }
    let blocks = fitting(left - window_blocks * entry_bytes.window_blocks, entry_bytes.blocks);
    CacheSizes { blocks, window_blocks, state_slots }
}

/// The context length that the cache allows. One sequence must fit by itself, or preemption could never make room for it.
pub(super) fn fit_context(
    config: &EngineConfig,
    capacity: CacheSizes,
    entry_bytes: CacheSizes,
    longest: LongestSequence,
) -> Result<usize> {
    let window_fits = entry_bytes.window_blocks == 0 || capacity.window_blocks >= longest.window_blocks;
    let states_fit = entry_bytes.state_slots == 0 || capacity.state_slots >= MIN_STATE_SLOTS;
    let blocks = if window_fits { capacity.blocks } else { capacity.blocks.min(capacity.window_blocks) };
    let tokens = if states_fit { blocks * KV_BLOCK_SIZE } else { 0 };
    let wanted = longest.context_length;
    if wanted <= tokens {
        return Ok(wanted);
    }
    let size = ByteSize(config.cache.max_bytes.unwrap_or(capacity.total_bytes(entry_bytes)));
    let shortfall = format!("a cache of {size} holds {tokens} tokens, not a context of {wanted}");
    if config.scheduling.context_length.is_some() || tokens == 0 {
        return Err(Error::OutOfMemory(format!(
            "{shortfall}; ask for a shorter context or allow a larger cache"
        )));
    }
    config.reporter.warn(format_args!("{shortfall}, so the context is shortened"));
    Ok(tokens)
}
