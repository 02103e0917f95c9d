//! One sequence: its tokens, how far it has been computed, and the cache blocks that it holds.

use std::collections::VecDeque;
use std::sync::Arc;

use hanzo_engine_core::batch::{MAX_PRECEDING_TOKENS, PromptMetadata, RequestId, SequenceId};

use crate::kv_cache::{BlockHashes, PrefixId, StateSlots};

#[derive(Default)]
pub(crate) struct Sequence {
    pub id: SequenceId,
    /// The request that this is one choice, or one input, of.
    pub request: RequestId,
    pub metadata: Arc<PromptMetadata>,

    /// The prompt and the output so far.
    pub tokens: Vec<u32>,
    /// Leading tokens whose keys and values are in the cache.
    pub num_computed_tokens: usize,
    /// Prompt tokens that the prefix cache supplied on first admission. `None` until then.
    pub num_cached_tokens: Option<usize>,
    /// The first position whose logits are still needed. The prefix cache cannot supply that token or any later one.
    pub first_output_position: usize,
    pub uses_long_rope: bool,

    /// Speculative tokens that follow `tokens`, and that the next step verifies.
    pub draft_tokens: VecDeque<u32>,
    /// Leading tokens and draft tokens that the draft model has computed.
    pub num_draft_computed_tokens: usize,

    /// Blocks of the full-attention layers, in order of position. The draft model uses the same numbers in its own cache.
    pub block_table: Vec<u32>,
    /// Blocks of the sliding-window layers, in order of position. Freed blocks keep their place in the table.
    pub window_block_table: Vec<u32>,
    /// Leading blocks of `window_block_table` already freed, because they left the sliding window.
    pub num_freed_window_blocks: usize,
    /// Slots of the recurrent layers.
    pub state_slots: StateSlots,
    /// Slots of the draft model's recurrent layers.
    pub draft_state_slots: StateSlots,

    /// `prefix_ids[n]` identifies the first `n` blocks, for each `n` up to the number of full computed blocks.
    pub prefix_ids: Vec<PrefixId>,
    /// Positions, in blocks, where a later prompt is likely to branch off, and so where checkpoints are kept.
    pub branch_points: Vec<usize>,
    /// The latest state checkpoint that is not at a branch point. The next such checkpoint replaces it.
    pub rolling_checkpoint: Option<PrefixId>,
    /// The prompt's keys in the disk prefix cache, until all of the prompt has been saved.
    pub block_hashes: Option<BlockHashes>,
}

impl Sequence {
    pub fn num_uncomputed_tokens(&self) -> usize {
        self.tokens.len() - self.num_computed_tokens
    }

    pub fn num_tokens_with_drafts(&self) -> usize {
        self.tokens.len() + self.draft_tokens.len()
    }

    /// Whether only the newest token is left to compute.
    pub fn is_decoding(&self) -> bool {
        self.num_uncomputed_tokens() == 1
    }

    pub fn is_prefilling(&self) -> bool {
        self.num_uncomputed_tokens() > 1
    }

    /// The tokens from position `start` on, followed by the draft tokens.
    pub fn tokens_from(&self, start: usize) -> impl Iterator<Item = u32> {
        self.tokens.iter().chain(&self.draft_tokens).skip(start).copied()
    }

    /// The few tokens before `position` that a batch carries.
    pub fn tokens_preceding(&self, position: usize) -> Vec<u32> {
        let count = position.min(MAX_PRECEDING_TOKENS);
        self.tokens_from(position - count).take(count).collect()
    }

    /// The length of the next prefill chunk: at most `token_budget`, unless that would split a bidirectional span.
    pub fn next_chunk_len(&self, token_budget: usize) -> usize {
        let end = self.num_computed_tokens + self.num_uncomputed_tokens().min(token_budget);
        self.metadata.next_chunk_boundary(end) - self.num_computed_tokens
    }

    /// Whether the disk prefix cache has yet to be asked for this prompt. The sequence is not admitted until it has been.
    pub fn awaits_disk_lookup(&self) -> bool {
        self.block_hashes.as_ref().is_some_and(|hashes| !hashes.is_looked_up)
    }
}
