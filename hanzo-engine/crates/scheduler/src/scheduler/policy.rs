//! The scheduling policy: which waiting sequence is admitted next, and how a step's token budget is divided.
//!
//! Both are fair between requests, not between sequences: one request's many choices or long prompt must not keep
//! another's first token waiting. Within a request, sequences are admitted in order.

use std::collections::{BTreeMap, VecDeque};

use hanzo_engine_core::batch::RequestId;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::Scheduler;
use crate::sequence::Sequence;

/// What one request has running.
#[derive(Clone, Copy, Default)]
struct RequestLoad {
    num_running: usize,
    /// Prompt tokens that its running sequences have yet to compute.
    num_prefill_tokens: usize,
}

impl Scheduler {
    /// The most prompt tokens in the next step.
    pub(super) fn token_budget(&self) -> usize {
        let is_any_decoding = self.decoding().next().is_some();
        if is_any_decoding { self.config.mixed_prefill_chunk } else { self.config.prefill_chunk }
    }

    pub(super) fn is_full(&self) -> bool {
        self.running.len() >= self.config.max_num_seqs
    }

    /// The first waiting sequence of the request that has the fewest running, and among equals the oldest request.
    ///
    /// A request is passed over while its running prompts would fill a step by themselves. When `max_num_seqs` are
    /// running, only a request with none of them qualifies, and only if another request has one to spare.
    pub(super) fn next_to_admit(&self, token_budget: usize) -> Option<&Sequence> {
        if self.waiting.is_empty() {
            return None;
        }
        let loads = self.request_loads();
        if self.is_full() && loads.values().all(|load| load.num_running == 1) {
            return None;
        }

        let mut best = None;
        // To replace `best`, a request must have fewer running sequences than this.
        let mut running_limit = if self.is_full() { 1 } else { usize::MAX };
        for candidate in self.waiting.values().filter_map(VecDeque::front) {
            let load = loads.get(&candidate.request).copied().unwrap_or_default();
            if load.num_running < running_limit
                && load.num_prefill_tokens < token_budget
                && !self.paused.contains(&candidate.id)
                && !self.running.iter().any(|running| self.is_computing_prefix_of(running, candidate))
            {
                best = Some(candidate);
                running_limit = load.num_running;
            }
            if running_limit == 0 {
                break;
            }
        }
        best
    }

    /// The index in `running` of the sequence that gives up its place when `max_num_seqs` are running: the youngest of
    /// the request that has the most.
    pub(super) fn sequence_to_displace(&self) -> usize {
        let loads = self.request_loads();
        (0..self.running.len())
            .max_by_key(|&index| loads[&self.running[index].request].num_running)
            .expect("a full scheduler has running sequences")
    }

    fn request_loads(&self) -> BTreeMap<RequestId, RequestLoad> {
        let mut loads = BTreeMap::<RequestId, RequestLoad>::new();
        for sequence in &self.running {
            let load = loads.entry(sequence.request).or_default();
            load.num_running += 1;
            if sequence.is_prefilling() {
                load.num_prefill_tokens += sequence.num_uncomputed_tokens();
            }
        }
        loads
    }

    /// Whether the next block that `running` completes is one that `waiting` could then take from the prefix cache.
    /// If so `waiting` is held back, so that a prefix shared by simultaneous requests is computed once.
    fn is_computing_prefix_of(&self, running: &Sequence, waiting: &Sequence) -> bool {
        let hit_granularity = self.config.prefix_match_blocks * KV_BLOCK_SIZE;
        let end = (running.num_computed_tokens + 1).next_multiple_of(hit_granularity);
        self.config.is_prefix_caching_enabled()
            && end <= waiting.first_output_position
            && running.uses_long_rope == self.config.needs_long_rope(waiting.tokens.len())
            && running.tokens.get(..end) == Some(&waiting.tokens[..end])
            && running.metadata.item_digests(0..end).eq(waiting.metadata.item_digests(0..end))
            && running.metadata.adapter_ids().eq(waiting.metadata.adapter_ids())
    }

    /// How many tokens each running sequence computes in the next step, in the order of `running`.
    ///
    /// A decoding sequence gets its newest token and its draft tokens, outside the budget. The oldest prompt gets the
    /// budget, except that up to half is reserved for short prompts: those with at most half as many tokens left. What
    /// the oldest does not take goes to the others, shortest first. Prompts of similar length thus finish one after
    /// another, which gives the earliest first tokens, and a short prompt never waits for a long one.
    pub(super) fn divide_token_budget(&self, token_budget: usize) -> Vec<usize> {
        let mut num_scheduled_tokens = vec![0; self.running.len()];
        let mut prefills = Vec::new();
        for (index, sequence) in self.running.iter().enumerate() {
            if self.paused.contains(&sequence.id) {
                continue;
            }
            if sequence.is_decoding() {
                num_scheduled_tokens[index] = 1 + sequence.draft_tokens.len();
            } else if sequence.is_prefilling() {
                prefills.push((index, sequence));
            }
        }
        let Some((&mut (oldest_index, oldest), others)) = prefills.split_first_mut() else {
            return num_scheduled_tokens;
        };

        let short_prompt_tokens: usize = others
            .iter()
            .map(|(_, sequence)| sequence.num_uncomputed_tokens())
            .filter(|&num_tokens| 2 * num_tokens <= oldest.num_uncomputed_tokens())
            .sum();
        let reserved = short_prompt_tokens.min(token_budget / 2);
        let oldest_chunk = oldest.next_chunk_len(token_budget - reserved);
        num_scheduled_tokens[oldest_index] = oldest_chunk;

        // The reserve holds even if a bidirectional span took the oldest prompt beyond its share.
        let mut remaining_budget = token_budget.saturating_sub(oldest_chunk).max(reserved);
        others.sort_by_key(|(_, sequence)| sequence.num_uncomputed_tokens());
        for &(index, sequence) in &*others {
            if remaining_budget == 0 {
                break;
            }
            let chunk = sequence.next_chunk_len(remaining_budget);
            num_scheduled_tokens[index] = chunk;
            remaining_budget = remaining_budget.saturating_sub(chunk);
        }
        num_scheduled_tokens
    }
}
