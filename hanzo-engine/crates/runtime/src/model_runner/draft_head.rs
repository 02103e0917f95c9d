//! Runs the model's [draft head](DraftHead), and keeps the hidden states that it has yet to read.
//!
//! The head's row at a position is made from the model's state there and the *next* token, so the head is a step behind
//! the model. A step of the model only notes its states. The head reads them when it is asked for a draft token, or when
//! enough have gathered.
//!
//! The head's KV cache is indexed by the model's block tables, so a prefix cache hit brings its rows too. A block may
//! lack them: it came from disk, or the head was not worth running then. The head leaves such blocks out of its
//! context, which can only make its draft tokens worse.
//!
//! A head that attends to the model's KV cache has none of its own, and needs only the latest state.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_backend::with_device_stream;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::{Batch, ScheduledSequence, SequenceId};
use hanzo_engine_layers::kv_cache::ModelCache;
use hanzo_engine_layers::{DraftHead, DraftOutput, ForwardContext};
use hanzo_engine_scheduler::{RunningSequence, Scheduler};
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::ModelRunner;

/// While a sequence decodes without the head, its states are read in batches of this many.
const CATCH_UP_ROWS: usize = 64;

pub struct DraftHeadRunner {
    head: Box<dyn DraftHead>,
    pub(super) cache: ModelCache,
    has_own_cache: bool,
    /// For each block, how many of its first rows the head has computed.
    computed_rows: Vec<usize>,
    sequences: HashMap<SequenceId, UnreadStates>,
    /// Whether the next step is to give the states of its prompt tokens too, and not only those of its outputs.
    pub(super) reads_prompts: bool,
}

/// The model's states at consecutive positions of one sequence. The last ones may be those of rejected draft tokens.
#[derive(Default)]
struct UnreadStates {
    start: usize,
    rows: Vec<Vec<f32>>,
    /// The head's own state after its latest draft token.
    drafted: Vec<f32>,
}

impl UnreadStates {
    fn positions(&self) -> Range<usize> {
        self.start..self.start + self.rows.len()
    }
}

/// A batch for the head, with the state that comes before each of its tokens.
#[derive(Default)]
struct HeadBatch {
    batch: Batch,
    states: Vec<f32>,
}

/// The logits of one more draft token for some sequences.
#[derive(Default)]
pub(crate) struct DraftLogits {
    pub sequences: Vec<SequenceId>,
    /// A row for each of `sequences`.
    pub logits: Vec<f32>,
    /// How many tokens the drafter computed for them.
    pub num_computed_tokens: usize,
}

impl DraftHeadRunner {
    /// `cache` is for the head's [own layers](DraftHead::cache_specs).
    pub fn new(head: Box<dyn DraftHead>, cache: ModelCache) -> Self {
        Self {
            has_own_cache: !head.cache_specs().is_empty(),
            head,
            cache,
            computed_rows: Vec::new(),
            sequences: HashMap::new(),
            reads_prompts: false,
        }
    }

    /// Notes a step of the model. `states` has a row for each token if it [reads prompts](Self::reads_prompts), and
    /// otherwise for each output.
    pub(super) fn record(&mut self, batch: &Batch, states: &[f32]) {
        let num_rows = if self.reads_prompts { batch.tokens.len() } else { batch.output_rows().len() };
        let mut rows = states.chunks_exact((states.len() / num_rows.max(1)).max(1));
        for sequence in &batch.sequences {
            for position in sequence.positions() {
                self.forget_rows(sequence.block_table[position / KV_BLOCK_SIZE], position % KV_BLOCK_SIZE);
            }
            if !self.has_own_cache {
                self.sequences.remove(&sequence.id);
            }
            let positions =
                if self.reads_prompts { sequence.positions() } else { sequence.output_positions() };
            for (position, state) in positions.zip(&mut rows) {
                if !sequence.metadata.is_pooled {
                    self.record_state(sequence, position, state);
                }
            }
        }
    }

    fn record_state(&mut self, sequence: &ScheduledSequence, position: usize, state: &[f32]) {
        let block = sequence.block_table[position / KV_BLOCK_SIZE];
        let can_start_here =
            !self.has_own_cache || self.computed_rows[block as usize] == position % KV_BLOCK_SIZE;
        let unread = self.sequences.entry(sequence.id).or_default();
        let is_continuation =
            !unread.rows.is_empty() && (unread.start..=unread.positions().end).contains(&position);
        if is_continuation {
            unread.rows.truncate(position - unread.start);
        } else {
            unread.start = position;
            unread.rows.clear();
        }
        // A block's rows are computed in order, so after a gap the head waits for the next block.
        if is_continuation || can_start_here {
            unread.rows.push(state.to_vec());
        }
    }

    /// Notes that the model has written `block` from row `offset` on, so the head's rows there are of other tokens.
    pub(super) fn forget_rows(&mut self, block: u32, offset: usize) {
        let block = block as usize;
        if self.computed_rows.len() <= block {
            self.computed_rows.resize(block + 1, 0);
        }
        self.computed_rows[block] = self.computed_rows[block].min(offset);
    }

    /// Whether the head has the state that a sequence of `num_tokens` sampled its newest token from.
    fn can_draft(&self, id: SequenceId, num_tokens: usize) -> bool {
        self.sequences.get(&id).is_some_and(|unread| unread.positions().contains(&(num_tokens - 2)))
    }

    /// Adds to `next` the unread states of a sequence that are before position `end`.
    fn schedule_unread(
        &mut self,
        sequence: &RunningSequence,
        end: usize,
        num_outputs: usize,
        next: &mut HeadBatch,
    ) {
        let Some(unread) = self.sequences.get_mut(&sequence.id) else { return };
        let positions = unread.start..end;
        next.states.extend(unread.rows.drain(..positions.len()).flatten());
        unread.start = end;
        next.batch.tokens.extend(&sequence.tokens[positions.start + 1..=end]);
        next.batch.sequences.push(self.scheduled(sequence, positions.start, positions.clone(), num_outputs));
        for position in positions {
            let block = sequence.block_table[position / KV_BLOCK_SIZE];
            if let Some(rows) = self.computed_rows.get_mut(block as usize) {
                *rows = position % KV_BLOCK_SIZE + 1;
            }
        }
    }

    /// Adds to `next` the row that gives a decoding sequence's next draft token.
    fn schedule_draft(&mut self, sequence: &RunningSequence, next: &mut HeadBatch) {
        let newest = sequence.tokens.len() - 1;
        let Some(&token) = sequence.draft_tokens.back() else {
            return self.schedule_unread(sequence, newest, 1, next);
        };
        let Some(unread) = self.sequences.get(&sequence.id) else { return };
        let position = newest + sequence.draft_tokens.len() - 1;
        next.states.extend(&unread.drafted);
        next.batch.tokens.push(token);
        next.batch.sequences.push(self.scheduled(sequence, newest, position..position + 1, 1));
    }

    /// The same, for a head that attends to the model's cache.
    fn schedule_draft_in_place(&self, sequence: &RunningSequence, next: &mut HeadBatch) {
        let Some(unread) = self.sequences.get(&sequence.id) else { return };
        let newest = sequence.tokens.len() - 1;
        let (token, state) = match sequence.draft_tokens.back() {
            Some(&token) => (token, &unread.drafted),
            None => (sequence.tokens[newest], &unread.rows[newest - 1 - unread.start]),
        };
        next.states.extend(state);
        next.batch.tokens.push(token);
        next.batch.sequences.push(ScheduledSequence {
            id: sequence.id,
            start: newest,
            len: 1,
            preceding_tokens: Vec::new(),
            block_table: sequence.block_table.to_vec(),
            window_block_table: sequence.window_block_table.to_vec(),
            uses_long_rope: sequence.uses_long_rope,
            num_outputs: 1,
            metadata: Arc::default(),
        });
    }

    /// The head's rows at `positions`, in a context without the incomplete blocks that end before `first_unread`.
    fn scheduled(
        &self,
        sequence: &RunningSequence,
        first_unread: usize,
        positions: Range<usize>,
        num_outputs: usize,
    ) -> ScheduledSequence {
        let (earlier, later) = sequence.block_table.split_at(first_unread / KV_BLOCK_SIZE);
        let is_complete = |block: &&u32| self.computed_rows.get(**block as usize) == Some(&KV_BLOCK_SIZE);
        let block_table: Vec<u32> = earlier.iter().filter(is_complete).chain(later).copied().collect();
        let num_skipped = sequence.block_table.len() - block_table.len();
        ScheduledSequence {
            id: sequence.id,
            start: positions.start - num_skipped * KV_BLOCK_SIZE,
            len: positions.len(),
            preceding_tokens: Vec::new(),
            block_table,
            window_block_table: Vec::new(),
            uses_long_rope: sequence.uses_long_rope,
            num_outputs,
            metadata: Arc::default(),
        }
    }
}

impl ModelRunner {
    pub fn set_draft_head(&mut self, head: Option<DraftHeadRunner>) {
        self.draft_head = head;
    }

    /// `None` if there is no draft head.
    pub fn draft_head_cache(&self) -> Option<&ModelCache> {
        self.draft_head.as_ref().map(|head| &head.cache)
    }

    /// Says whether the head is to read the prompt tokens of the next step. Returns whether it will.
    pub(crate) fn let_draft_head_read_prompts(&mut self, is_wanted: bool) -> bool {
        let Some(head) = &mut self.draft_head else { return false };
        head.reads_prompts = is_wanted && head.has_own_cache;
        head.reads_prompts
    }

    /// Whether there is a head that can draft for a decoding sequence of `num_tokens`.
    pub(crate) fn can_draft_with_head(&self, id: SequenceId, num_tokens: usize) -> bool {
        self.draft_head.as_ref().is_some_and(|head| head.can_draft(id, num_tokens))
    }

    /// Has the head read the states of prompts, and with `includes_outputs` those that have gathered while decoding.
    pub(crate) fn catch_up_draft_head(
        &mut self,
        scheduler: &Scheduler,
        includes_outputs: bool,
    ) -> Result<()> {
        let Some(head) = self.draft_head.as_mut().filter(|head| head.has_own_cache) else { return Ok(()) };
        let mut next = HeadBatch::default();
        for sequence in scheduler.running_sequences() {
            let Some(unread) = head.sequences.get(&sequence.id) else { continue };
            // The state before the newest token is left for the first draft token.
            let last = sequence.tokens.len().saturating_sub(2);
            let Range { start, end } = unread.positions();
            let is_due = end <= last || includes_outputs && end - start >= CATCH_UP_ROWS;
            if is_due && start < end.min(last) {
                head.schedule_unread(&sequence, end.min(last), 0, &mut next);
            }
        }
        self.run_draft_head(&next, scheduler).map(drop)
    }

    /// Runs the head for one more draft token of each sequence, for which it [must be able to](Self::can_draft_with_head).
    pub(crate) fn draft_with_head(
        &mut self,
        ids: &[SequenceId],
        scheduler: &Scheduler,
    ) -> Result<DraftLogits> {
        let Some(head) = &mut self.draft_head else { return Ok(DraftLogits::default()) };
        let mut next = HeadBatch::default();
        for sequence in scheduler.running_sequences().filter(|sequence| ids.contains(&sequence.id)) {
            if head.has_own_cache {
                head.schedule_draft(&sequence, &mut next);
            } else {
                head.schedule_draft_in_place(&sequence, &mut next);
            }
        }
        Ok(DraftLogits {
            logits: self.run_draft_head(&next, scheduler)?,
            sequences: next.batch.sequences.iter().map(|sequence| sequence.id).collect(),
            num_computed_tokens: next.batch.tokens.len(),
        })
    }

    /// Returns the logits of the batch's outputs, and keeps the head's state after each.
    fn run_draft_head(&mut self, next: &HeadBatch, scheduler: &Scheduler) -> Result<Vec<f32>> {
        let HeadBatch { batch, states } = next;
        let Some(head) = self.draft_head.as_mut().filter(|_| !batch.tokens.is_empty()) else {
            return Ok(Vec::new());
        };
        let width = states.len() / batch.tokens.len();
        let output: DraftOutput = with_device_stream(self.backends.uses_gpu, || {
            head.cache.grow(scheduler.cache_allocated(), || {})?;
            let cache = if head.has_own_cache { &mut head.cache } else { &mut self.cache };
            let mut context = ForwardContext::new(&self.backends, batch, cache, Vec::new());
            let states = self.backends.main.upload(states.clone(), width);
            head.head.forward(&self.model, states, &mut context)
        })?;
        for (sequence, state) in batch.sequences.iter().zip(output.states.chunks_exact(width)) {
            head.sequences.entry(sequence.id).or_default().drafted = state.to_vec();
        }
        Ok(output.logits)
    }

    /// Drops the states of a sequence that has ended.
    pub(crate) fn remove_from_draft_head(&mut self, id: SequenceId) {
        if let Some(head) = &mut self.draft_head {
            head.sequences.remove(&id);
        }
    }
}
