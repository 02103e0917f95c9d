//! Continuous batching, on integers alone.
//!
//! A sequence has a count of tokens known and a count computed. Each step spends a budget closing the
//! gaps, so decoding, chunked prefill, prefix hits and recovery from preemption are all one case.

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

use hanzo_engine_kernels::PAGE_TOKENS;
pub(crate) use saved::Shelf;
use sequence::{Pools, Sequence};

use crate::picture::Digest;
use crate::step::{Outline, RequestId, SequenceId, Shares, Span, Step};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub sequences: usize,
    /// The most prompt tokens in a step, unless the last of them see each other. Each decoding sequence gets its one token besides.
    pub prefill_chunk: usize,
    /// The same for a step that decoding sequences have to wait for.
    pub shared_chunk: usize,
    /// No sequence may need more than this by itself.
    pub capacity: Shares,
    /// Idle entries are evicted, before the cache grows, while there are more than this.
    pub cached: Shares,
    /// An idle entry is also evicted once this many later sequences have ended. Zero turns prefix caching off.
    pub cached_sequences: usize,
    /// Prefixes are shared in whole blocks of this many.
    pub pages_per_block: usize,
    /// That of the layers that give their old pages back, and the most of those pages that a sequence needs at once.
    pub window: Option<usize>,
    pub window_pages: usize,
    pub is_recurrent: bool,
    pub has_recurrent_draft: bool,
    /// A sequence that grows beyond this many tokens is computed again, with the model's rope for long ones.
    pub long_after: usize,
}

pub(crate) struct Scheduler {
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
    pub fn new(limits: Limits) -> Self {
        Self {
            pools: Pools::new(limits),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            paused: BTreeSet::new(),
            preemptions: 0,
        }
    }

    /// The logits of its last token are needed, or with `scored` those of every token.
    pub fn add(
        &mut self,
        request: RequestId,
        id: SequenceId,
        tokens: Vec<u32>,
        outline: Arc<Outline>,
        scored: bool,
    ) {
        let wanted_from = if scored { 0 } else { tokens.len() - 1 };
        let sequence =
            Sequence::new(request, id, tokens, outline, wanted_from, self.pools.limits.pages_per_block);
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
    pub fn cached_tokens(&self, id: SequenceId) -> usize {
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
    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    /// The keys of the tiles that running sequences have yet to look at.
    pub fn tiles_in_use(&self) -> impl Iterator<Item = Digest> {
        self.running.iter().flat_map(|Sequence { outline, computed, tokens, .. }| {
            outline.tiles_for(*computed..tokens.len()).map(move |(_, tile)| outline.tile_key(tile))
        })
    }

    pub fn capacity(&self) -> Shares {
        self.pools.limits.capacity
    }

    /// Changes how many entries the cache may have. If it has more already, every running sequence is preempted.
    pub fn set_capacity(&mut self, capacity: Shares) {
        let (_, created) = self.entries();
        if created.combine(capacity, usize::min) != created {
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
    pub fn entries(&self) -> (Shares, Shares) {
        let Pools { pages, window_pages, states, draft_states, .. } = &self.pools;
        let held = Shares {
            pages: pages.pool.held(),
            window_pages: window_pages.held(),
            states: states.held().max(draft_states.held()),
        };
        (held, Shares { states: states.created().max(draft_states.created()), ..self.pools.created() })
    }

    /// Gives a running sequence its next token. Returns whether that was guessed, and so is computed already.
    pub fn append(&mut self, id: SequenceId, token: u32) -> bool {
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
    pub fn plan(&mut self) -> Step {
        self.make_room();
        let (limits, budget) = (self.pools.limits, self.budget());
        while self.admit(budget) {}
        let lens = self.divide(budget);
        let mut step = Step::default();
        for (sequence, len) in self.running.iter_mut().zip(lens) {
            let start = sequence.computed;
            if len > 0 && limits.is_recurrent {
                let (known, states) = (start + len - sequence.guesses.len(), &mut self.pools.states);
                // They are left over from a plan that was never run.
                sequence.trail.drop_stops(start..sequence.tokens.len(), states);
                for mark in sequence.marks.iter().map(|mark| mark * PAGE_TOKENS) {
                    if limits.cached_sequences > 0 && start < mark && mark < known {
                        sequence.trail.stop_at(mark, states);
                    }
                }
                step.legs.extend(sequence.trail.legs(start..start + len, known));
            }
            if len > 0 {
                step.tokens.extend(sequence.tokens[start..].iter().chain(&sequence.guesses).take(len));
                step.spans.push(Span {
                    sequence: sequence.id,
                    start,
                    len,
                    pages: sequence.pages.clone(),
                    window_pages: sequence.window_pages.clone(),
                    is_long: sequence.is_long,
                    outputs: (start + len).saturating_sub(sequence.wanted_from).min(len),
                    outline: Arc::clone(&sequence.outline),
                });
            }
        }
        Step { counts: self.pools.created(), ..step }
    }

    /// Records that `step`, the latest plan, was computed.
    pub fn commit(&mut self, step: &Step) {
        let mut running = self.running.iter_mut();
        for span in &step.spans {
            let Some(sequence) = running.find(|sequence| sequence.id == span.sequence) else { return };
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
            if !sequence.is_long && sequence.tokens.len() > self.pools.limits.long_after {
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
