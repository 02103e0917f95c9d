//! Continuous batching, on integers alone.
//!
//! A sequence has a count of tokens known and a count computed. Each step spends a budget closing the
//! gaps, so decoding, chunked prefill, prefix hits and recovery from preemption are all one case.

mod guesses;
mod pages;
mod pool;
mod saved;
mod sequence;
#[cfg(test)]
mod tests;
mod trail;

use std::collections::VecDeque;
use std::sync::Arc;

use hanzo_engine_kernels::PAGE_TOKENS;
pub(crate) use saved::Shelf;
use sequence::{Pools, Sequence};

use crate::step::{Outline, SequenceId, Shares, Span, Step};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub sequences: usize,
    /// The most prompt tokens in a step, unless the last of them see each other. Each decoding sequence gets its one token besides.
    pub prefill_chunk: usize,
    /// The same for a step that decoding sequences have to wait for.
    pub shared_chunk: usize,
    /// No sequence may need more than this by itself.
    pub capacity: Shares,
    /// Idle entries are reused, before the cache grows, once there are more than this.
    pub cached: Shares,
    /// The same, once this many later sequences have ended. Zero turns prefix caching off.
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
    /// Oldest first, in both.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self { pools: Pools::new(limits), running: Vec::new(), waiting: VecDeque::new() }
    }

    /// The logits of its last token are needed, or with `scored` those of every token.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<u32>, outline: Arc<Outline>, scored: bool) {
        let wanted_from = if scored { 0 } else { tokens.len() - 1 };
        self.waiting.push_back(Sequence::new(
            id,
            tokens,
            outline,
            wanted_from,
            self.pools.limits.pages_per_block,
        ));
    }

    pub fn remove(&mut self, id: SequenceId) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => self.running.remove(index).release(&mut self.pools),
            None => self.waiting.retain(|sequence| sequence.id != id),
        }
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
        (self.running.len(), self.waiting.len())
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

    /// The next step. It is empty only if there is no sequence.
    pub fn plan(&mut self) -> Step {
        self.make_room();
        let (limits, is_shared) = (self.pools.limits, self.decoding().next().is_some());
        let mut budget = if is_shared { limits.shared_chunk } else { limits.prefill_chunk };
        let (mut step, mut index) = (Step::default(), 0);
        while index < self.running.len() || (budget > 0 && self.admit()) {
            let sequence = &mut self.running[index];
            let (start, gap) = (sequence.computed, sequence.tokens.len() - sequence.computed);
            let len = match (gap, budget) {
                (1, _) => 1 + sequence.guesses.len(),
                (_, 0) => 0,
                _ => sequence.outline.next_break(start + gap.min(budget)) - start,
            };
            if gap > 1 {
                budget = budget.saturating_sub(len);
            }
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
            index += 1;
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
        self.waiting.push_front(sequence);
    }

    /// Starts the oldest waiting sequence, if all its known tokens fit.
    fn admit(&mut self) -> bool {
        let has_place = self.running.len() < self.pools.limits.sequences;
        let started =
            self.waiting.pop_front_if(|sequence| has_place && sequence.start(&mut self.pools).is_some());
        started.map(|sequence| self.running.push(sequence)).is_some()
    }
}
