//! The KV cache manager: gives sequences their blocks, and shares computed prefixes between them.
//!
//! It deals only in block ids. The tensors that those ids index belong to the model runner.
//!
//! A model has up to three kinds of layer, and each kind has a [`BlockPool`] of its own:
//!
//! | Layers | A sequence holds | To resume after a prefix, it needs |
//! |---|---|---|
//! | Full attention | `block_table`: a block for every `KV_BLOCK_SIZE` tokens | All the prefix's blocks |
//! | Sliding window | `window_block_table`: only the blocks in the window | The blocks in the window at that point |
//! | Recurrent | `state_slots`: one state | A copy of the state at exactly that point |
//!
//! Every full block of the first kind is cached. What the other two kinds need to resume is a *checkpoint*. Keeping one
//! for every block would undo their saving in memory, so checkpoints are kept only near a sequence's end and at its *branch
//! points*, where a later prompt is likely to diverge from it. A cache hit is the longest cached prefix that has one.
//!
//! A sequence goes through [`admit`](KvCacheManager::admit), then [`allocate_slots`](KvCacheManager::allocate_slots)
//! before each step and [`advance`](KvCacheManager::advance) after it, and lastly [`free`](KvCacheManager::free).

mod block_pool;
mod disk;
mod prefix_cache;
mod state_slots;

use std::ops::Range;

use block_pool::{BlockPool, OutOfBlocks, PoolConfig};
pub(crate) use disk::BlockHashes;
pub use disk::PrefixStore;
use hanzo_engine_core::batch::{CacheSizes, PromptMetadata};
use hanzo_engine_types::{KV_BLOCK_SIZE, StateSegment};
pub(crate) use prefix_cache::PrefixId;
use prefix_cache::{BlockContents, PrefixCache};
use state_slots::StatePool;
pub(crate) use state_slots::StateSlots;

use crate::SchedulerConfig;
use crate::sequence::Sequence;

/// A chat template may render this many of a prompt's last tokens, its generation prompt, differently in the next turn.
const GENERATION_PROMPT_TOKENS: usize = 16;
/// For each block that a sequence has, its cached blocks outlast this many blocks of other work.
const RETENTION_PER_BLOCK: usize = 4;

pub(crate) struct KvCacheManager {
    config: SchedulerConfig,
    /// The blocks of the full-attention layers.
    prefix_cache: PrefixCache,
    /// The blocks of the sliding-window layers, each keyed by the prefix that ends with it.
    window_pool: BlockPool<PrefixId>,
    state_pool: StatePool,
    draft_state_pool: StatePool,
}

/// What the sliding-window and recurrent layers need to resume after a prefix. Empty for a model that has neither.
#[derive(Default)]
struct Checkpoint {
    window_blocks: Vec<u32>,
    state_slot: Option<u32>,
}

/// The cached prefix that a sequence can start from.
struct CacheHit {
    blocks: Vec<u32>,
    /// `prefix_ids[n]` identifies the first `n` of `blocks`.
    prefix_ids: Vec<PrefixId>,
    checkpoint: Checkpoint,
    /// How many blocks matched. The hit is shorter if there is no checkpoint at the end of the match.
    num_matched_blocks: usize,
}

impl KvCacheManager {
    pub fn new(config: SchedulerConfig) -> Self {
        let SchedulerConfig { capacity, max_cached, max_cached_sequences, .. } = config;
        let pool =
            |capacity, max_cached_blocks| PoolConfig { capacity, max_cached_blocks, max_cached_sequences };
        Self {
            config,
            prefix_cache: PrefixCache::new(pool(capacity.blocks, max_cached.blocks)),
            window_pool: BlockPool::new(pool(capacity.window_blocks, max_cached.window_blocks)),
            state_pool: BlockPool::new(pool(capacity.state_slots, max_cached.state_slots)),
            draft_state_pool: BlockPool::new(pool(capacity.state_slots, max_cached.state_slots)),
        }
    }

    /// A new prompt's branch points: the end of its system prompt, and the start of its generation prompt.
    pub fn likely_branch_points(&self, num_tokens: usize, metadata: &PromptMetadata) -> Vec<usize> {
        [metadata.preamble_len, num_tokens.saturating_sub(GENERATION_PROMPT_TOKENS)]
            .map(|position| self.config.round_down_to_hit(position / KV_BLOCK_SIZE))
            .to_vec()
    }

    /// Gives a waiting sequence its cached prefix, and blocks for the rest of its tokens. On failure it holds nothing.
    pub fn admit(&mut self, sequence: &mut Sequence) -> Result<(), OutOfBlocks> {
        sequence.uses_long_rope = self.config.needs_long_rope(sequence.tokens.len());
        let hit = self.get_computed_blocks(sequence);
        if !self.has_room_for(sequence, &hit) {
            return Err(OutOfBlocks);
        }
        self.acquire_hit(sequence, hit);
        self.allocate_slots(sequence, 0).inspect_err(|_| self.free(sequence))
    }

    /// The longest prefix of `sequence` that is cached for every kind of layer. It takes no references.
    fn get_computed_blocks(&self, sequence: &Sequence) -> CacheHit {
        let mut matched = self.prefix_cache.find_longest_match(sequence, sequence.uses_long_rope);
        let num_matched_blocks = matched.blocks.len();
        let (num_blocks, checkpoint) = self
            .config
            .hit_lengths(num_matched_blocks)
            .find_map(|len| Some((len, self.find_checkpoint(&matched.prefix_ids[..=len])?)))
            .unwrap_or_default();
        matched.blocks.truncate(num_blocks);
        matched.prefix_ids.truncate(num_blocks + 1);
        CacheHit { blocks: matched.blocks, prefix_ids: matched.prefix_ids, checkpoint, num_matched_blocks }
    }

    /// The checkpoint at the last of `prefix_ids`, if all of it is cached.
    fn find_checkpoint(&self, prefix_ids: &[PrefixId]) -> Option<Checkpoint> {
        let num_blocks = prefix_ids.len() - 1;
        let mut checkpoint = Checkpoint::default();
        if self.config.is_recurrent && num_blocks > 0 {
            checkpoint.state_slot = Some(self.state_pool.get_cached_block(&prefix_ids[num_blocks])?);
        }
        for prefix_id in self.window_keys(prefix_ids) {
            checkpoint.window_blocks.push(self.window_pool.get_cached_block(prefix_id)?);
        }
        Some(checkpoint)
    }

    /// The keys of the window blocks in a checkpoint at the last of `prefix_ids`.
    fn window_keys<'a>(&self, prefix_ids: &'a [PrefixId]) -> &'a [PrefixId] {
        let num_blocks = prefix_ids.len() - 1;
        // Block `n` is keyed by the prefix of `n + 1` blocks.
        &prefix_ids[self.first_block_in_window(num_blocks) + 1..]
    }

    /// The first window block that the token after `num_blocks` full blocks attends to. With no sliding window it is
    /// `num_blocks`, so that no earlier window block is needed.
    fn first_block_in_window(&self, num_blocks: usize) -> usize {
        match self.config.sliding_window {
            Some(window) => (num_blocks * KV_BLOCK_SIZE + 1).saturating_sub(window) / KV_BLOCK_SIZE,
            None => num_blocks,
        }
    }

    /// Whether every pool can take `sequence` to the end of its known tokens, starting from `hit`.
    fn has_room_for(&self, sequence: &Sequence, hit: &CacheHit) -> bool {
        let num_blocks = sequence.tokens.len().div_ceil(KV_BLOCK_SIZE);
        if !self.prefix_cache.pool.has_room(&hit.blocks, num_blocks) {
            return false;
        }
        if self.config.sliding_window.is_some() {
            let num_skipped = self.first_block_in_window(hit.blocks.len());
            let num_window_blocks = (num_blocks - num_skipped).min(self.config.max_window_blocks_per_seq);
            if !self.window_pool.has_room(&hit.checkpoint.window_blocks, num_window_blocks) {
                return false;
            }
        }
        // A checkpoint is only read, so the sequence needs one more slot to write to.
        let checkpoint_slots = hit.checkpoint.state_slot.as_slice();
        !self.config.is_recurrent || self.state_pool.has_room(checkpoint_slots, checkpoint_slots.len() + 1)
    }

    /// Takes a reference to everything in `hit`, and sets `sequence` to resume from its end.
    fn acquire_hit(&mut self, sequence: &mut Sequence, hit: CacheHit) {
        let CacheHit { blocks, prefix_ids, checkpoint, num_matched_blocks } = hit;
        let num_blocks = blocks.len();
        sequence.num_computed_tokens = num_blocks * KV_BLOCK_SIZE;
        sequence.num_cached_tokens.get_or_insert(sequence.num_computed_tokens);
        sequence.prefix_ids = prefix_ids;
        // Prompts have branched at both of these points already, so more are likely to.
        sequence.branch_points.extend([num_blocks, self.config.round_down_to_hit(num_matched_blocks)]);

        for &block in &blocks {
            self.prefix_cache.pool.acquire(block);
        }
        sequence.block_table = blocks;

        if self.config.sliding_window.is_some() {
            sequence.num_freed_window_blocks = self.first_block_in_window(num_blocks);
            // The entries before the window are placeholders, which are never read.
            sequence.window_block_table = vec![0; sequence.num_freed_window_blocks];
            for block in checkpoint.window_blocks {
                self.window_pool.acquire(block);
                sequence.window_block_table.push(block);
            }
        }

        if let Some(slot) = checkpoint.state_slot {
            self.state_pool.acquire(slot);
            self.state_pool.raise_retention(slot, retention(sequence));
        }
        sequence.state_slots = StateSlots::starting_from(checkpoint.state_slot);

        // A recurrent draft model keeps no checkpoints, so it starts over.
        sequence.num_draft_computed_tokens = if self.config.has_recurrent_draft {
            0
        } else {
            self.prefix_cache.num_draft_computed(&sequence.block_table) * KV_BLOCK_SIZE
        };
    }

    /// Allocates room for the sequence's tokens, its draft tokens and `num_lookahead_tokens` more.
    ///
    /// Sliding-window layers get room for only one step's worth of a prompt. On failure the sequence keeps what it got.
    pub fn allocate_slots(
        &mut self,
        sequence: &mut Sequence,
        num_lookahead_tokens: usize,
    ) -> Result<(), OutOfBlocks> {
        let num_extra_tokens = sequence.draft_tokens.len() + num_lookahead_tokens;
        while sequence.block_table.len() * KV_BLOCK_SIZE < sequence.tokens.len() + num_extra_tokens {
            sequence.block_table.push(self.prefix_cache.allocate()?);
        }
        if self.config.sliding_window.is_some() {
            let chunk_end = sequence.num_computed_tokens + sequence.next_chunk_len(self.config.prefill_chunk);
            let chunk_end = chunk_end.min(sequence.tokens.len());
            while sequence.window_block_table.len() * KV_BLOCK_SIZE < chunk_end + num_extra_tokens {
                sequence.window_block_table.push(self.window_pool.allocate()?);
            }
        }
        if self.config.is_recurrent {
            sequence.state_slots.allocate_next(&mut self.state_pool)?;
        }
        Ok(())
    }

    /// The state segments of a step that computes `positions`, with a checkpoint at each branch point that it passes.
    pub fn plan_state_segments(
        &mut self,
        sequence: &mut Sequence,
        positions: Range<usize>,
    ) -> Vec<StateSegment> {
        // A batch that was scheduled and never run may have left slots for checkpoints.
        sequence.state_slots.free_pending(positions.start..sequence.tokens.len(), &mut self.state_pool);

        let known_end = positions.end - sequence.draft_tokens.len();
        if self.config.is_prefix_caching_enabled() {
            for branch_point in &sequence.branch_points {
                let position = branch_point * KV_BLOCK_SIZE;
                if positions.start < position && position < known_end {
                    // With no slot to spare, the step runs without this checkpoint.
                    let _ = sequence.state_slots.allocate_at(position, &mut self.state_pool);
                }
            }
        }
        sequence.state_slots.segments(positions, known_end)
    }

    /// Records that the sequence is computed up to `num_computed_tokens`, and caches what that completes.
    pub fn advance(&mut self, sequence: &mut Sequence, num_computed_tokens: usize) {
        let newly_full = sequence.num_computed_tokens / KV_BLOCK_SIZE..num_computed_tokens / KV_BLOCK_SIZE;
        sequence.num_computed_tokens = num_computed_tokens;
        sequence.first_output_position = sequence.first_output_position.max(num_computed_tokens);
        self.cache_full_blocks(sequence, newly_full);
        self.free_blocks_outside_window(sequence);
        self.cache_state_checkpoints(sequence);
    }

    fn cache_full_blocks(&mut self, sequence: &mut Sequence, indices: Range<usize>) {
        for index in indices {
            let prefix_id = self.prefix_cache.cache_full_block(
                sequence.block_table[index],
                sequence.prefix_ids[index],
                BlockContents::new(sequence, index),
            );
            if let Some(&window_block) = sequence.window_block_table.get(index) {
                self.window_pool.cache_block(window_block, prefix_id);
            }
            sequence.prefix_ids.push(prefix_id);
        }
    }

    /// Frees the window blocks that no later token attends to. Only those in a branch point's checkpoint stay cached.
    fn free_blocks_outside_window(&mut self, sequence: &mut Sequence) {
        let first_needed = self.first_block_in_window(sequence.num_computed_tokens / KV_BLOCK_SIZE);
        while sequence.num_freed_window_blocks < first_needed.min(sequence.window_block_table.len()) {
            let index = sequence.num_freed_window_blocks;
            self.window_pool.free_with_retention(sequence.window_block_table[index], retention(sequence));
            let is_in_checkpoint = sequence
                .branch_points
                .iter()
                .any(|&point| (self.first_block_in_window(point)..point).contains(&index));
            if !is_in_checkpoint {
                self.window_pool.evict(&sequence.prefix_ids[index + 1]);
            }
            sequence.num_freed_window_blocks += 1;
        }
    }

    /// Moves the recurrent state up to `num_computed_tokens`, and caches each state on the way at which a hit may end.
    fn cache_state_checkpoints(&mut self, sequence: &mut Sequence) {
        let hit_granularity = self.config.prefix_match_blocks * KV_BLOCK_SIZE;
        while let Some((position, slot)) =
            sequence.state_slots.advance(sequence.num_computed_tokens, &mut self.state_pool)
        {
            let num_blocks = position / KV_BLOCK_SIZE;
            let prefix_id = sequence.prefix_ids[num_blocks];
            if !position.is_multiple_of(hit_granularity) || !self.state_pool.cache_block(slot, prefix_id) {
                continue;
            }
            self.state_pool.raise_retention(slot, retention(sequence));
            // Away from its branch points, a sequence keeps only its latest checkpoint.
            if !sequence.branch_points.contains(&num_blocks)
                && let Some(previous) = sequence.rolling_checkpoint.replace(prefix_id)
            {
                self.state_pool.evict(&previous);
            }
        }
    }

    /// Drops all of the sequence's references. Its cached blocks become evictable, unless another sequence shares them.
    pub fn free(&mut self, sequence: &mut Sequence) {
        let num_draft_computed = sequence.num_draft_computed_tokens.min(sequence.num_computed_tokens);
        self.prefix_cache.mark_draft_computed(&sequence.block_table[..num_draft_computed / KV_BLOCK_SIZE]);

        // In reverse, so that a prefix is evicted from its tail.
        let retention = retention(sequence);
        for block in sequence.block_table.drain(..).rev() {
            self.prefix_cache.pool.free_with_retention(block, retention);
        }
        for block in sequence.window_block_table.drain(..).skip(sequence.num_freed_window_blocks).rev() {
            self.window_pool.free_with_retention(block, retention);
        }
        sequence.state_slots.free_all(&mut self.state_pool);
        sequence.draft_state_slots.free_all(&mut self.draft_state_pool);
        sequence.draft_tokens.clear();

        let num_cached_tokens = sequence.num_cached_tokens.unwrap_or(0);
        let blocks_computed =
            sequence.num_computed_tokens.saturating_sub(num_cached_tokens).div_ceil(KV_BLOCK_SIZE);
        self.prefix_cache.pool.record_sequence_end(blocks_computed);
        self.window_pool.record_sequence_end(blocks_computed);
        self.state_pool.record_sequence_end(blocks_computed);
        self.draft_state_pool.record_sequence_end(blocks_computed);
    }
}

/// How long a sequence's blocks stay cached, beyond plain LRU.
///
/// A longer prompt costs more to recompute. The part that was a cache hit counts twice, since a prefix that has come
/// back once is likely to come back again.
fn retention(sequence: &Sequence) -> u64 {
    let num_tokens = sequence.tokens.len() + sequence.num_cached_tokens.unwrap_or(0);
    (RETENTION_PER_BLOCK * num_tokens / KV_BLOCK_SIZE) as u64
}

/// Speculative decoding.
impl KvCacheManager {
    /// Allocates room for one more draft token. It gets a state slot of its own, since it may be rejected.
    pub fn allocate_draft_token(&mut self, sequence: &mut Sequence) -> Result<(), OutOfBlocks> {
        self.allocate_slots(sequence, 1)?;
        if self.config.is_recurrent {
            let position = sequence.num_tokens_with_drafts() + 1;
            sequence.state_slots.allocate_at(position, &mut self.state_pool)?;
        }
        Ok(())
    }

    /// Allocates room for the draft model to compute `sequence` up to position `end`. Returns whether it can run.
    pub fn allocate_for_draft_model(&mut self, sequence: &mut Sequence, end: usize) -> bool {
        if self.allocate_slots(sequence, 0).is_err() {
            return false;
        }
        if !self.config.has_recurrent_draft {
            return true;
        }
        // A recurrent model cannot compute a token twice, and needs a separate state after each draft token.
        let num_computed = sequence.num_draft_computed_tokens;
        let repeats_a_token = end <= num_computed;
        let skips_a_state = !sequence.draft_tokens.is_empty() && end != num_computed + 1;
        if repeats_a_token || skips_a_state {
            return false;
        }
        if end <= sequence.tokens.len() {
            sequence.draft_state_slots.allocate_next(&mut self.draft_state_pool).is_ok()
        } else {
            sequence.draft_state_slots.allocate_at(end, &mut self.draft_state_pool).is_ok()
        }
    }

    /// Moves the draft model's recurrent state on to its next one, unless that follows an unverified draft token.
    pub fn advance_draft_state(&mut self, sequence: &mut Sequence) {
        sequence.draft_state_slots.advance(sequence.tokens.len(), &mut self.draft_state_pool);
    }

    /// Drops the sequence's draft tokens, and both models' states after them. Their blocks are kept, to be overwritten.
    pub fn discard_draft_tokens(&mut self, sequence: &mut Sequence) {
        let speculative = sequence.tokens.len() + 1..usize::MAX;
        sequence.state_slots.free_pending(speculative.clone(), &mut self.state_pool);
        sequence.draft_state_slots.free_pending(speculative, &mut self.draft_state_pool);
        sequence.draft_tokens.clear();
        sequence.num_draft_computed_tokens = sequence.num_draft_computed_tokens.min(sequence.tokens.len());
    }
}

/// The pools' sizes.
impl KvCacheManager {
    pub fn capacity(&self) -> CacheSizes {
        self.config.capacity
    }

    /// No sequence may hold a block beyond the new capacity.
    pub fn set_capacity(&mut self, capacity: CacheSizes) {
        self.config.capacity = capacity;
        self.prefix_cache.pool.set_capacity(capacity.blocks);
        self.window_pool.set_capacity(capacity.window_blocks);
        self.state_pool.set_capacity(capacity.state_slots);
        self.draft_state_pool.set_capacity(capacity.state_slots);
    }

    /// The size that the target model's cache must have.
    pub fn num_created(&self) -> CacheSizes {
        CacheSizes {
            blocks: self.prefix_cache.pool.num_created(),
            window_blocks: self.window_pool.num_created(),
            state_slots: self.state_pool.num_created(),
        }
    }

    /// The size that the draft model's cache must have.
    pub fn num_created_for_draft_model(&self) -> CacheSizes {
        CacheSizes { state_slots: self.draft_state_pool.num_created(), ..self.num_created() }
    }

    pub fn num_created_by_either_model(&self) -> CacheSizes {
        self.num_created().zip_with(self.num_created_for_draft_model(), usize::max)
    }

    pub fn num_used_by_either_model(&self) -> CacheSizes {
        CacheSizes {
            blocks: self.prefix_cache.pool.num_used(),
            window_blocks: self.window_pool.num_used(),
            state_slots: self.state_pool.num_used().max(self.draft_state_pool.num_used()),
        }
    }

    #[cfg(test)]
    pub fn audit(&self, running: &[Sequence]) {
        let sequences = || running.iter();
        self.prefix_cache.pool.audit(sequences().flat_map(|sequence| &sequence.block_table).copied());
        self.window_pool.audit(
            sequences()
                .flat_map(|sequence| &sequence.window_block_table[sequence.num_freed_window_blocks..])
                .copied(),
        );
        self.state_pool.audit(sequences().flat_map(|sequence| sequence.state_slots.references()));
        self.draft_state_pool.audit(sequences().flat_map(|sequence| sequence.draft_state_slots.references()));
    }
}
