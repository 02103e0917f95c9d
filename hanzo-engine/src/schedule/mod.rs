//! Continuous batching, on integers alone.
//!
//! A sequence has a count of tokens known and a count computed. Each step spends a budget closing the
//! gaps, so decoding, chunked prefill, prefix hits and recovery from preemption are all one case.

mod guesses;
mod pages;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;

use hanzo_engine_kernels::PAGE_TOKENS;
pub(crate) use pages::PageLimits;
use pages::{Contents, PagePool, PrefixId};

use crate::step::{Outline, SequenceId, Span, Step};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub sequences: usize,
    /// The most prompt tokens in a step, unless the last of them see each other. Each decoding sequence gets its one token besides.
    pub prefill_chunk: usize,
    /// The same for a step that decoding sequences have to wait for.
    pub shared_chunk: usize,
    /// No sequence may need more pages than the capacity.
    pub pages: PageLimits,
}

#[derive(Default)]
struct Sequence {
    id: SequenceId,
    tokens: Vec<u32>,
    outline: Arc<Outline>,
    computed: usize,
    pages: Vec<u32>,
    /// What its whole computed pages hold.
    prefix: PrefixId,
    /// How many tokens were already computed when it was first admitted.
    cached: Option<usize>,
    /// The first position whose logits are still needed.
    wanted_from: usize,
    guesses: VecDeque<u32>,
    /// How many of its tokens and guesses the draft model has computed.
    drafted: usize,
}

impl Sequence {
    fn contents(&self, page: usize) -> Contents {
        let tiles = self.outline.tiles_in(page * PAGE_TOKENS..(page + 1) * PAGE_TOKENS);
        Contents {
            tokens: self.tokens.as_chunks().0[page],
            tiles: tiles.map(|(start, tile)| (*start, tile.digest)).collect(),
        }
    }

    fn advance_to(&mut self, computed: usize, pool: &mut PagePool) {
        for index in self.computed / PAGE_TOKENS..computed / PAGE_TOKENS {
            self.prefix = pool.publish(self.pages[index], self.prefix, self.contents(index));
        }
        (self.computed, self.wanted_from) = (computed, self.wanted_from.max(computed));
    }

    fn release(&mut self, pool: &mut PagePool) {
        pool.mark_drafted(&self.pages[..self.drafted.min(self.computed) / PAGE_TOKENS]);
        pool.release(std::mem::take(&mut self.pages));
        self.guesses.clear();
    }
}

pub(crate) struct Scheduler {
    limits: Limits,
    pool: PagePool,
    /// Oldest first, in both.
    running: Vec<Sequence>,
    waiting: VecDeque<Sequence>,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self { limits, pool: PagePool::new(limits.pages), running: Vec::new(), waiting: VecDeque::new() }
    }

    /// The logits of its last token are needed, or with `scored` those of every token.
    pub fn add(&mut self, id: SequenceId, tokens: Vec<u32>, outline: Arc<Outline>, scored: bool) {
        let wanted_from = if scored { 0 } else { tokens.len() - 1 };
        self.waiting.push_back(Sequence { id, tokens, outline, wanted_from, ..Sequence::default() });
    }

    pub fn remove(&mut self, id: SequenceId) {
        match self.running.iter().position(|sequence| sequence.id == id) {
            Some(index) => self.running.remove(index).release(&mut self.pool),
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

    /// The numbers of pages that sequences hold, and that have been allocated.
    pub fn pages(&self) -> (usize, usize) {
        (self.limits.pages.capacity - self.pool.available(), self.pool.created())
    }

    /// Gives a running sequence its next token. Returns whether that was guessed, and so is computed already.
    pub fn append(&mut self, id: SequenceId, token: u32) -> bool {
        let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) else { return false };
        let was_guessed = sequence.guesses.pop_front() == Some(token);
        if !was_guessed {
            sequence.guesses.clear();
            sequence.drafted = sequence.drafted.min(sequence.tokens.len());
        }
        sequence.tokens.push(token);
        if was_guessed {
            sequence.advance_to(sequence.tokens.len(), &mut self.pool);
        }
        was_guessed
    }

    /// The next step. It is empty only if there is no sequence.
    pub fn plan(&mut self) -> Step {
        self.extend_pages();
        let is_shared = self.decoding().next().is_some();
        let mut budget = if is_shared { self.limits.shared_chunk } else { self.limits.prefill_chunk };
        let (mut step, mut index) = (Step::default(), 0);
        while index < self.running.len() || (budget > 0 && self.admit()) {
            let sequence = &self.running[index];
            let (start, gap) = (sequence.computed, sequence.tokens.len() - sequence.computed);
            let len = match (gap, budget) {
                (1, _) => 1 + sequence.guesses.len(),
                (_, 0) => 0,
                _ => sequence.outline.next_break(start + gap.min(budget)) - start,
            };
            if gap > 1 {
                budget = budget.saturating_sub(len);
            }
            if len > 0 {
                step.tokens.extend(sequence.tokens[start..].iter().chain(&sequence.guesses).take(len));
                step.spans.push(Span {
                    sequence: sequence.id,
                    start,
                    len,
                    pages: sequence.pages.clone(),
                    outputs: (start + len).saturating_sub(sequence.wanted_from).min(len),
                    outline: Arc::clone(&sequence.outline),
                });
            }
            index += 1;
        }
        Step { page_count: self.pool.created(), ..step }
    }

    /// Records that `step`, the latest plan, was computed.
    pub fn commit(&mut self, step: &Step) {
        let mut running = self.running.iter_mut();
        for span in &step.spans {
            let Some(sequence) = running.find(|sequence| sequence.id == span.sequence) else { return };
            sequence.advance_to(span.start + span.len - sequence.guesses.len(), &mut self.pool);
        }
    }

    /// Gives each running sequence room for its new token. When there is none, the youngest goes back to
    /// waiting, and later recomputes whatever the prefix cache has lost.
    fn extend_pages(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if sequence.pages.len() * PAGE_TOKENS >= sequence.tokens.len() {
                index += 1;
            } else if let Some(page) = self.pool.allocate() {
                sequence.pages.push(page);
            } else if let Some(mut youngest) = self.running.pop() {
                youngest.release(&mut self.pool);
                self.waiting.push_front(youngest);
            }
        }
    }

    /// Starts the oldest waiting sequence, if all its known tokens fit.
    fn admit(&mut self) -> bool {
        let Some(sequence) = self.waiting.front_mut().filter(|_| self.running.len() < self.limits.sequences)
        else {
            return false;
        };
        // A token whose logits are needed must be computed.
        let reusable = (0..sequence.wanted_from / PAGE_TOKENS).map(|page| sequence.contents(page));
        let needed = sequence.tokens.len().div_ceil(PAGE_TOKENS);
        let Some((pages, computed, prefix)) = self.pool.admit(reusable, needed) else { return false };
        (sequence.pages, sequence.computed, sequence.prefix) = (pages, computed * PAGE_TOKENS, prefix);
        sequence.drafted = self.pool.count_drafted(&sequence.pages) * PAGE_TOKENS;
        sequence.cached.get_or_insert(sequence.computed);
        self.running.extend(self.waiting.pop_front());
        true
    }
}
