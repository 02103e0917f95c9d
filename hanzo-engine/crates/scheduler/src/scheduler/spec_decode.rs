//! The scheduler's part in speculative decoding: draft tokens, and the draft model's own batches.
//!
//! Draft tokens follow a decoding sequence's newest token through one step, and are then accepted or rejected. They use
//! only blocks that are free or evictable, and never cause a preemption.
//!
//! A draft model has its own KV cache, indexed by the target model's block tables. It runs only when it is asked for a
//! draft token, so it may first have to catch up on tokens that it has not seen.

use std::collections::VecDeque;
use std::sync::Arc;

use hanzo_engine_core::batch::{Batch, ScheduledSequence, SequenceId};

use super::{Scheduler, find_mut};

/// A sequence that holds blocks, as a draft head sees it.
pub struct RunningSequence<'a> {
    /// The id that it was added with.
    pub id: SequenceId,
    /// The prompt and the output so far.
    pub tokens: &'a [u32],
    /// The tokens that have been proposed to follow them.
    pub draft_tokens: &'a VecDeque<u32>,
    /// The blocks of the full-attention layers.
    pub block_table: &'a [u32],
    /// The blocks of the sliding-window layers, if they have their own.
    pub window_block_table: &'a [u32],
    /// Whether it is long enough for LongRoPE's long-context factors.
    pub uses_long_rope: bool,
}

impl Scheduler {
    /// The sequences that hold blocks, in order of admission.
    pub fn running_sequences(&self) -> impl Iterator<Item = RunningSequence<'_>> {
        self.running.iter().map(|sequence| RunningSequence {
            id: sequence.id,
            tokens: &sequence.tokens,
            draft_tokens: &sequence.draft_tokens,
            block_table: &sequence.block_table,
            window_block_table: &sequence.window_block_table,
            uses_long_rope: sequence.uses_long_rope,
        })
    }

    /// The running sequences that have only their newest token to compute, and are not paused.
    pub fn decoding(&self) -> impl Iterator<Item = SequenceId> {
        self.running
            .iter()
            .filter(|sequence| sequence.is_decoding() && !self.paused.contains(&sequence.id))
            .map(|sequence| sequence.id)
    }

    /// How many draft tokens are waiting to be verified.
    pub fn num_draft_tokens(&self) -> usize {
        self.running.iter().map(|sequence| sequence.draft_tokens.len()).sum()
    }

    /// Adds a draft token to a decoding sequence's next step. Returns false if the cache has no room for it, or if it
    /// would take the sequence across the LongRoPE threshold.
    pub fn add_draft_token(&mut self, id: SequenceId, token: u32) -> bool {
        let Some(sequence) = find_mut(&mut self.running, id) else { return false };
        let changes_rope =
            !sequence.uses_long_rope && self.config.needs_long_rope(sequence.num_tokens_with_drafts() + 1);
        if changes_rope || self.kv_cache.allocate_draft_token(sequence).is_err() {
            return false;
        }
        sequence.draft_tokens.push_back(token);
        true
    }

    /// A batch for the draft model, which computes each of these sequences up to its last token or draft token.
    ///
    /// Each sequence gets one token, and beyond that they share `catch_up_budget`. A sequence that does not reach its end
    /// has no output, and one that the draft model cannot run is left out.
    pub fn schedule_draft(
        &mut self,
        ids: impl IntoIterator<Item = SequenceId>,
        mut catch_up_budget: usize,
    ) -> Batch {
        let mut batch = Batch::default();
        for id in ids {
            let Some(sequence) = find_mut(&mut self.running, id) else { continue };
            let num_tokens = sequence.num_tokens_with_drafts();
            // The last token's logits are needed, even if it has been computed before.
            let start = sequence.num_draft_computed_tokens.min(num_tokens - 1);
            let len = (num_tokens - start).min(catch_up_budget + 1);
            let end = start + len;
            if !self.kv_cache.allocate_for_draft_model(sequence, end) {
                continue;
            }
            catch_up_budget -= len - 1;

            batch.state_segments.extend(sequence.draft_state_slots.segments(start..end, end));
            batch.tokens.extend(sequence.tokens_from(start).take(len));
            batch.sequences.push(ScheduledSequence {
                id,
                start,
                len,
                preceding_tokens: sequence.tokens_preceding(start),
                block_table: sequence.block_table.clone(),
                window_block_table: Vec::new(),
                uses_long_rope: sequence.uses_long_rope,
                num_outputs: usize::from(end == num_tokens),
                metadata: Arc::default(),
            });
        }
        batch.cache_sizes = self.kv_cache.num_created_for_draft_model();
        batch
    }

    /// Records that the draft model executed `batch`, the latest from [`schedule_draft`](Self::schedule_draft).
    pub fn commit_draft(&mut self, batch: &Batch) {
        for scheduled in &batch.sequences {
            let Some(sequence) = find_mut(&mut self.running, scheduled.id) else { continue };
            let end = scheduled.positions().end;
            sequence.num_draft_computed_tokens = end;
            sequence.draft_state_slots.commit(end);
            self.kv_cache.advance_draft_state(sequence);
        }
    }
}
