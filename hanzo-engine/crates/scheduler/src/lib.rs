//! Continuous batching, on integers alone.
//!
//! A sequence has a count of tokens known and a count computed. Each step spends a budget closing the
//! gaps, so decoding, chunked prefill, prefix hits and recovery from preemption are all one case.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod fairness;
mod guesses;
mod pages;
mod pool;
mod saved;
mod sequence;
#[cfg(test)]
mod tests;
mod trail;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use hanzo_engine_core::batch::{Batch, CacheSizes, PromptMetadata, RequestId, ScheduledSequence, SequenceId};
use hanzo_engine_core::multimodal::Digest;
use hanzo_engine_types::KV_BLOCK_SIZE;
pub use saved::PrefixStore;
use sequence::{Pools, Sequence};

#[derive(Clone, Copy, Debug)]
pub struct SchedulerConfig {
    pub max_num_seqs: usize,
    /// The most prompt tokens in a step, unless the last of them see each other. Each decoding sequence gets its one token besides.
    pub prefill_chunk: usize,
    /// The same for a step that decoding sequences have to wait for.
    pub mixed_prefill_chunk: usize,
    /// No sequence may need more than this by itself.
    pub capacity: CacheSizes,
    /// Idle entries are evicted, before the cache grows, while there are more than this.
    pub max_cached: CacheSizes,
    /// An idle entry is also evicted once this many later sequences have ended. Zero turns prefix caching off.
    pub max_cached_sequences: usize,
    /// Prefixes are shared in whole blocks of this many.
    pub prefix_match_blocks: usize,
    /// That of the layers that give their old pages back, and the most of those pages that a sequence needs at once.
    pub sliding_window: Option<usize>,
    pub max_window_blocks_per_seq: usize,
    pub is_recurrent: bool,
    pub has_recurrent_draft: bool,
    /// A sequence that grows beyond this many tokens is computed again, with the model's rope for long ones.
    pub long_rope_threshold: usize,
}

pub struct Scheduler {
    pools: Pools,
    /// In the order in which they started.
    running: Vec<Sequence>,
    /// Each request's sequences, in the order in which they will start. No queue is empty.
    waiting: BTreeMap<RequestId, VecDeque<Sequence>>,
    /// These keep what they hold, but neither start nor join a step.
    paused: BTreeSet<SequenceId>,
    preemptions: u64,
}

impl Scheduler {
    pub fn new(limits: SchedulerConfig) -> Self {
        Self {
            pools: Pools::new(limits),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            paused: BTreeSet::new(),
            preemptions: 0,
        }
    }

    /// The logits of its last token are needed, or with `scored` those of every token.
    pub fn add_sequence(
        &mut self,
        request: RequestId,
        id: SequenceId,
        tokens: Vec<u32>,
        outline: Arc<PromptMetadata>,
        scored: bool,
    ) {
        let wanted_from = if scored { 0 } else { tokens.len() - 1 };
        let sequence =
            Sequence::new(request, id, tokens, outline, wanted_from, self.pools.limits.prefix_match_blocks);
        self.waiting.entry(request).or_default().push_back(sequence);
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.paused.remove(&id);
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => self.running.remove(index).release(&mut self.pools),
            None => self.waiting.retain(|_, queue| {
                queue.retain(|sequence| sequence.id != id);
                !queue.is_empty()
            }),
        }
    }

    /// Leaves a sequence out of the steps until it is resumed, while something that it needs is made. Its guesses are dropped.
    pub fn pause(&mut self, id: SequenceId) {
        self.paused.insert(id);
        if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) {
            sequence.drop_guesses(&mut self.pools);
        }
    }

    pub fn resume(&mut self, id: SequenceId) {
        self.paused.remove(&id);
    }

    /// How many of a running sequence's prompt tokens came from the prefix cache.
    pub fn num_cached_tokens(&self, id: SequenceId) -> usize {
        self.running
            .iter()
            .find(|sequence| sequence.id == id)
            .and_then(|sequence| sequence.cached)
            .unwrap_or(0)
    }

    /// The numbers of running and waiting sequences.
    pub fn sequences(&self) -> (usize, usize) {
        (self.running.len(), self.waiting.values().map(VecDeque::len).sum())
    }

    /// How many times a running sequence has been sent back to wait.
    pub fn num_preemptions(&self) -> u64 {
        self.preemptions
    }

    /// The keys of the tiles that running sequences have yet to look at.
    pub fn encoder_keys_in_use(&self) -> impl Iterator<Item = Digest> {
        self.running.iter().flat_map(|Sequence { outline, computed, tokens, .. }| {
            outline
                .items_needed_by(*computed..tokens.len())
                .map(move |(_, tile)| outline.encoder_cache_key(tile))
        })
    }

    pub fn capacity(&self) -> CacheSizes {
        self.pools.limits.capacity
    }

    /// Changes how many entries the cache may have. If it has more already, every running sequence is preempted.
    pub fn set_capacity(&mut self, capacity: CacheSizes) {
        let (_, created) = self.entries();
        if created.zip_with(capacity, usize::min) != created {
            while !self.running.is_empty() {
                self.preempt(self.running.len() - 1);
            }
        }
        self.pools.set_capacity(capacity);
    }

    /// The sequence that the latest plan could not start although it had the whole cache. There is one only after
    /// the capacity has been lowered.
    pub fn too_large(&self) -> Option<SequenceId> {
        if !self.running.is_empty() {
            return None;
        }
        self.next_to_start(self.budget()).filter(|next| next.is_looked_up()).map(|next| next.id)
    }

    /// The numbers of entries that sequences hold, and that have been allocated.
    pub fn entries(&self) -> (CacheSizes, CacheSizes) {
        let Pools { pages, window_pages, states, draft_states, .. } = &self.pools;
        let held = CacheSizes {
            blocks: pages.pool.held(),
            window_blocks: window_pages.held(),
            state_slots: states.held().max(draft_states.held()),
        };
        (
            held,
            CacheSizes { state_slots: states.created().max(draft_states.created()), ..self.pools.created() },
        )
    }

    /// Gives a running sequence its next token. Returns whether that was guessed, and so is computed already.
    pub fn append_token(&mut self, id: SequenceId, token: u32) -> bool {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) else { return false };
        let was_guessed = sequence.guesses.pop_front() == Some(token);
        if !was_guessed {
            sequence.drop_guesses(&mut self.pools);
        }
        sequence.tokens.push(token);
        if was_guessed {
            sequence.advance_to(sequence.tokens.len(), &mut self.pools);
            sequence.draft_trail.advance(sequence.tokens.len(), &mut self.pools.draft_states);
        }
        was_guessed
    }

    /// The next step. If it is empty, each request has a paused sequence or one that is yet to be looked up on disk,
    /// or one is [too large](Self::too_large).
    pub fn schedule(&mut self) -> Batch {
        self.make_room();
        let (limits, budget) = (self.pools.limits, self.budget());
        while self.admit(budget) {}
        let lens = self.divide(budget);
        let mut step = Batch::default();
        for (sequence, len) in self.running.iter_mut().zip(lens) {
            let start = sequence.computed;
            if len > 0 && limits.is_recurrent {
                let (known, states) = (start + len - sequence.guesses.len(), &mut self.pools.states);
                // They are left over from a plan that was never run.
                sequence.trail.drop_stops(start..sequence.tokens.len(), states);
                for mark in sequence.marks.iter().map(|mark| mark * KV_BLOCK_SIZE) {
                    if limits.max_cached_sequences > 0 && start < mark && mark < known {
                        sequence.trail.stop_at(mark, states);
                    }
                }
                step.state_segments.extend(sequence.trail.legs(start..start + len, known));
            }
            if len > 0 {
                step.tokens.extend(sequence.tokens[start..].iter().chain(&sequence.guesses).take(len));
                step.sequences.push(ScheduledSequence {
                    id: sequence.id,
                    start,
                    len,
                    block_table: sequence.pages.clone(),
                    window_block_table: sequence.window_pages.clone(),
                    uses_long_rope: sequence.is_long,
                    num_outputs: (start + len).saturating_sub(sequence.wanted_from).min(len),
                    metadata: Arc::clone(&sequence.outline),
                });
            }
        }
        Batch { cache_sizes: self.pools.created(), ..step }
    }

    /// Records that `step`, the latest plan, was computed.
    pub fn commit(&mut self, step: &Batch) {
        let mut running = self.running.iter_mut();
        for span in &step.sequences {
            let Some(sequence) = running.find(|sequence| sequence.id == span.id) else { return };
            let known = span.start + span.len - sequence.guesses.len();
            sequence.trail.commit(known);
            sequence.advance_to(known, &mut self.pools);
        }
    }

    /// Gives each running sequence room for its new token. When there is none, the youngest goes back to
    /// waiting, and later recomputes whatever the prefix cache has lost.
    fn make_room(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if !sequence.is_long && sequence.tokens.len() > self.pools.limits.long_rope_threshold {
                self.preempt(index);
            } else if sequence.reserve(0, &mut self.pools).is_some() {
                index += 1;
            } else {
                self.preempt(self.running.len() - 1);
            }
        }
    }

    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        sequence.release(&mut self.pools);
        self.waiting.entry(sequence.request).or_default().push_front(sequence);
        self.preemptions += 1;
    }
}
