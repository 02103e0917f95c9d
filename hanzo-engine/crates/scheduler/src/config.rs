//! The scheduler's limits, and what it needs to know of the model.

use hanzo_engine_core::batch::CacheSizes;

/// The loader derives this from the user's options, the model's layers and the free memory.
#[derive(Clone, Copy, Debug)]
pub struct SchedulerConfig {
    /// The most sequences that run at once.
    pub max_num_seqs: usize,
    /// The token budget of a step in which no sequence is decoding.
    ///
    /// The budget counts only prompt tokens. A chunk passes it when it would otherwise end inside a bidirectional span.
    pub prefill_chunk: usize,
    /// The token budget of a step that decoding sequences have to wait for. Their own tokens are not counted.
    pub mixed_prefill_chunk: usize,
    /// The size of each pool. Any one sequence must fit in it.
    pub capacity: CacheSizes,
    /// While a pool has more evictable blocks than this, it evicts one instead of growing.
    pub max_cached: CacheSizes,
    /// A cached block is also evicted, instead of growing its pool, once more than this many sequences have ended since
    /// its last use. Zero turns prefix caching off.
    pub max_cached_sequences: usize,
    /// A prefix cache hit is a multiple of this many blocks.
    pub prefix_match_blocks: usize,
    /// The window, in tokens, of the layers that free their old blocks. `None` if the model has no such layer.
    pub sliding_window: Option<usize>,
    /// The most sliding-window blocks that one sequence needs at once.
    pub max_window_blocks_per_seq: usize,
    /// Whether the model has recurrent layers, which need state slots.
    pub is_recurrent: bool,
    /// Whether there is a draft model with recurrent layers.
    pub has_recurrent_draft: bool,
    /// A sequence that grows beyond this many tokens is recomputed with the model's long-context RoPE (LongRoPE).
    pub long_rope_threshold: usize,
}

impl SchedulerConfig {
    pub(crate) fn is_prefix_caching_enabled(&self) -> bool {
        self.max_cached_sequences > 0
    }

    /// Whether some layer keeps too little to resume from any block, so that a prefix cache hit needs a checkpoint.
    pub(crate) fn needs_checkpoints(&self) -> bool {
        self.is_recurrent || self.sliding_window.is_some()
    }

    pub(crate) fn needs_long_rope(&self, num_tokens: usize) -> bool {
        num_tokens > self.long_rope_threshold
    }

    /// The longest valid length of a prefix cache hit, in blocks, that is at most `num_blocks`.
    pub(crate) fn round_down_to_hit(&self, num_blocks: usize) -> usize {
        num_blocks - num_blocks % self.prefix_match_blocks
    }

    /// All the valid lengths of a prefix cache hit, in blocks, that are at most `num_blocks`, longest first.
    pub(crate) fn hit_lengths(&self, num_blocks: usize) -> impl Iterator<Item = usize> + use<> {
        (0..=self.round_down_to_hit(num_blocks)).rev().step_by(self.prefix_match_blocks)
    }
}
