//! Which sequence starts next, and how a step's budget of prompt tokens is divided.
//!
//! Both are fair between requests, not between sequences: one request's many choices or long prompt must not keep
//! another's first token waiting. Within a request, sequences start in order.

use std::collections::BTreeMap;

use hanzo_engine_core::batch::RequestId;
use hanzo_engine_types::KV_BLOCK_SIZE;

use crate::{Scheduler, Sequence};

/// What one request has running.
#[derive(Clone, Copy, Default)]
struct Load {
    sequences: usize,
    /// Prompt tokens that are still to be computed.
    backlog: usize,
}

impl Scheduler {
    /// The most prompt tokens in the next step.
    pub(super) fn budget(&self) -> usize {
        let limits = &self.pools.limits;
        if self.decoding().next().is_some() { limits.mixed_prefill_chunk } else { limits.prefill_chunk }
    }

    fn loads(&self) -> BTreeMap<RequestId, Load> {
        let mut loads = BTreeMap::<_, Load>::new();
        for sequence in &self.running {
            let load = loads.entry(sequence.request).or_default();
            load.sequences += 1;
            if sequence.gap() > 1 {
                load.backlog += sequence.gap();
            }
        }
        loads
    }

    fn is_full(&self) -> bool {
        self.running.len() >= self.pools.limits.max_num_seqs
    }

    /// The first waiting sequence of the request that has the fewest running, and of those the oldest.
    ///
    /// A request is passed over while its running prompts would fill a step by themselves. When every place is taken,
    /// only a request that has none may start, and only if another has more than one.
    pub(super) fn next_to_start(&self, budget: usize) -> Option<&Sequence> {
        if self.waiting.is_empty() {
            return None;
        }
        let loads = self.loads();
        if self.is_full() && loads.values().all(|load| load.sequences == 1) {
            return None;
        }
        let mut best = None;
        // A request qualifies if it has fewer running sequences than this.
        let mut bar = if self.is_full() { 1 } else { usize::MAX };
        for sequence in self.waiting.values().filter_map(|queue| queue.front()) {
            let load = loads.get(&sequence.request).copied().unwrap_or_default();
            if load.sequences < bar
                && load.backlog < budget
                && !self.paused.contains(&sequence.id)
                && !self.running.iter().any(|running| self.is_computing_prefix_of(running, sequence))
            {
                best = Some(sequence);
                bar = load.sequences;
            }
            if bar == 0 {
                break;
            }
        }
        best
    }

    /// Whether the next block that `running` computes is one that `waiting` could then take from the prefix cache.
    fn is_computing_prefix_of(&self, running: &Sequence, waiting: &Sequence) -> bool {
        let limits = &self.pools.limits;
        let end = (running.computed + 1).next_multiple_of(limits.prefix_match_blocks * KV_BLOCK_SIZE);
        let tiles = |sequence: &Sequence| {
            Vec::from_iter(
                sequence.outline.items_needed_by(0..end).map(|(start, tile)| (*start, tile.digest)),
            )
        };
        let adapters =
            |sequence: &Sequence| Vec::from_iter(sequence.outline.adapters.iter().map(|each| each.id));
        limits.max_cached_sequences > 0
            && end <= waiting.wanted_from
            && running.is_long == (waiting.tokens.len() > limits.long_rope_threshold)
            && running.tokens.get(..end) == Some(&waiting.tokens[..end])
            && tiles(running) == tiles(waiting)
            && adapters(running) == adapters(waiting)
    }

    /// Starts the sequence that is next, if all its known tokens fit. If they do not, no other starts in its place.
    pub(super) fn admit(&mut self, budget: usize) -> bool {
        let Some(next) = self.next_to_start(budget).filter(|next| next.is_looked_up()) else { return false };
        let request = next.request;
        if self.is_full() {
            // The youngest sequence of the request that has the most gives up its place.
            let loads = self.loads();
            let most =
                (0..self.running.len()).max_by_key(|&index| loads[&self.running[index].request].sequences);
            self.preempt(most.expect("a full scheduler has running sequences"));
        }
        let queue = self.waiting.get_mut(&request).expect("the next sequence is waiting");
        let Some(sequence) = queue.pop_front_if(|sequence| sequence.start(&mut self.pools).is_some()) else {
            return false;
        };
        if queue.is_empty() {
            self.waiting.remove(&request);
        }
        self.running.push(sequence);
        true
    }

    /// How many tokens each running sequence computes in the next step.
    ///
    /// A decoding sequence has its token and its guesses. The oldest prompt has the budget, except that prompts of at most
    /// half its remaining length share up to half of it, shortest first. Prompts of a like length thus finish one after
    /// another, which gives the earliest first tokens, and a short one never waits for a long one.
    pub(super) fn divide(&self, budget: usize) -> Vec<usize> {
        let mut lens = vec![0; self.running.len()];
        let mut prompts = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            match sequence.gap() {
                _ if self.paused.contains(&sequence.id) => {}
                0 => {}
                1 => lens[index] = 1 + sequence.guesses.len(),
                _ => prompts.push(index),
            }
        }
        let Some((&mut oldest, others)) = prompts.split_first_mut() else { return lens };
        let gap = |index: usize| self.running[index].gap();
        let chunk = |index: usize, most: usize| {
            let Sequence { outline, computed, .. } = &self.running[index];
            outline.next_chunk_boundary(computed + gap(index).min(most)) - computed
        };
        others.sort_by_key(|&index| gap(index));
        let short_gaps = others.iter().map(|&index| gap(index)).filter(|&other| 2 * other <= gap(oldest));
        let reserved = short_gaps.sum::<usize>().min(budget / 2);
        lens[oldest] = chunk(oldest, budget - reserved);
        let mut left = budget.saturating_sub(lens[oldest]).max(reserved);
        for &index in others.iter() {
            if left > 0 {
                lens[index] = chunk(index, left);
                left = left.saturating_sub(lens[index]);
            }
        }
        lens
    }
}
