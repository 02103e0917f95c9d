//! The scheduler: continuous batching with chunked prefill, prefix caching and preemption by recomputation.
//!
//! A sequence starts in `waiting`. It is admitted to `running` when the cache has room for all of its tokens, so a prompt
//! is never abandoned half computed to make room for itself. From then on it takes one more block at a time as it
//! generates. When there is none, the youngest running sequence is preempted: it frees its blocks and goes back to
//! `waiting`. Freed blocks stay in the prefix cache until they are evicted, so it often has little to recompute.
//!
//! [`policy`] chooses whom to admit and divides the token budget. [`spec_decode`] adds draft tokens.

mod policy;
mod spec_decode;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use hanzo_engine_core::batch::{Batch, CacheSizes, PromptMetadata, RequestId, ScheduledSequence, SequenceId};
use hanzo_engine_core::multimodal::Digest;
pub use spec_decode::RunningSequence;

use crate::SchedulerConfig;
use crate::kv_cache::{KvCacheManager, PrefixStore};
use crate::sequence::Sequence;

/// Decides which tokens of which sequences run in each step.
pub struct Scheduler {
    config: SchedulerConfig,
    kv_cache: KvCacheManager,
    /// Sequences that hold blocks, in order of admission.
    running: Vec<Sequence>,
    /// A queue for each request, of its sequences that hold no blocks. No queue is empty.
    waiting: BTreeMap<RequestId, VecDeque<Sequence>>,
    /// Sequences, running or waiting, that are neither admitted nor scheduled for the moment. They keep their blocks.
    paused: BTreeSet<SequenceId>,
    num_preemptions: u64,
}

/// The life of a sequence, and the steps.
impl Scheduler {
    /// A scheduler with no sequences and an empty cache.
    pub fn new(config: SchedulerConfig) -> Self {
        Self {
            config,
            kv_cache: KvCacheManager::new(config),
            running: Vec::new(),
            waiting: BTreeMap::new(),
            paused: BTreeSet::new(),
            num_preemptions: 0,
        }
    }

    /// Queues a prompt, which must not be empty.
    ///
    /// Only its last token gets an output, unless `needs_all_outputs`, as for prompt logprobs and mean pooling.
    pub fn add_sequence(
        &mut self,
        request: RequestId,
        id: SequenceId,
        tokens: Vec<u32>,
        metadata: Arc<PromptMetadata>,
        needs_all_outputs: bool,
    ) {
        let sequence = Sequence {
            id,
            request,
            first_output_position: if needs_all_outputs { 0 } else { tokens.len() - 1 },
            branch_points: self.kv_cache.likely_branch_points(tokens.len(), &metadata),
            tokens,
            metadata,
            ..Sequence::default()
        };
        self.waiting.entry(request).or_default().push_back(sequence);
    }

    /// Chooses the next step's batch, and allocates its blocks. The batch may be dropped without being committed.
    ///
    /// The batch is empty only if every request is paused or awaits a [disk lookup](Self::restore_from_disk), or if a
    /// sequence is [too large](Self::oversized_sequence).
    pub fn schedule(&mut self) -> Batch {
        self.allocate_for_running();
        let token_budget = self.token_budget();
        while self.admit_next(token_budget) {}
        let num_scheduled_tokens = self.divide_token_budget(token_budget);
        self.build_batch(&num_scheduled_tokens)
    }

    /// Gives each running sequence room for its new tokens, and preempts the youngest whenever there is none.
    fn allocate_for_running(&mut self) {
        let mut index = 0;
        while let Some(sequence) = self.running.get_mut(index) {
            if !sequence.uses_long_rope && self.config.needs_long_rope(sequence.tokens.len()) {
                // All of its keys were rotated for a short context, so all must be recomputed.
                self.preempt(index);
            } else if self.kv_cache.allocate_slots(sequence, 0).is_ok() {
                index += 1;
            } else {
                self.preempt(self.running.len() - 1);
            }
        }
    }

    /// Frees the blocks of `running[index]`, and puts it at the front of its request's waiting queue.
    fn preempt(&mut self, index: usize) {
        let mut sequence = self.running.remove(index);
        self.kv_cache.free(&mut sequence);
        self.waiting.entry(sequence.request).or_default().push_front(sequence);
        self.num_preemptions += 1;
    }

    /// Moves the policy's next sequence from `waiting` to `running`, and returns whether it did.
    ///
    /// If that sequence does not fit in the cache, no other is admitted in its place, or a long prompt could starve.
    fn admit_next(&mut self, token_budget: usize) -> bool {
        let Some(next) = self.next_to_admit(token_budget) else { return false };
        if next.awaits_disk_lookup() {
            return false;
        }
        let request = next.request;
        if self.is_full() {
            self.preempt(self.sequence_to_displace());
        }

        let queue = self.waiting.get_mut(&request).expect("the next sequence is waiting");
        let Some(sequence) = queue.pop_front_if(|sequence| self.kv_cache.admit(sequence).is_ok()) else {
            return false;
        };
        if queue.is_empty() {
            self.waiting.remove(&request);
        }
        self.running.push(sequence);
        true
    }

    /// The batch in which `running[i]` computes `num_scheduled_tokens[i]` tokens.
    fn build_batch(&mut self, num_scheduled_tokens: &[usize]) -> Batch {
        let mut batch = Batch::default();
        for (sequence, &len) in self.running.iter_mut().zip(num_scheduled_tokens) {
            if len == 0 {
                continue;
            }
            let start = sequence.num_computed_tokens;
            let end = start + len;
            if self.config.is_recurrent {
                batch.state_segments.extend(self.kv_cache.plan_state_segments(sequence, start..end));
            }
            batch.tokens.extend(sequence.tokens_from(start).take(len));
            batch.sequences.push(ScheduledSequence {
                id: sequence.id,
                start,
                len,
                preceding_tokens: sequence.tokens_preceding(start),
                block_table: sequence.block_table.clone(),
                window_block_table: sequence.window_block_table.clone(),
                uses_long_rope: sequence.uses_long_rope,
                num_outputs: end.saturating_sub(sequence.first_output_position).min(len),
                metadata: Arc::clone(&sequence.metadata),
            });
        }
        batch.cache_sizes = self.kv_cache.num_created();
        batch
    }

    /// Records that `batch`, the latest from [`schedule`](Self::schedule), was executed.
    ///
    /// Its draft tokens do not count as computed until [`append_token`](Self::append_token) accepts them.
    pub fn commit(&mut self, batch: &Batch) {
        // The batch lists its sequences in the order of `running`, so one pass finds them all.
        let mut running = self.running.iter_mut();
        for scheduled in &batch.sequences {
            let Some(sequence) = running.find(|sequence| sequence.id == scheduled.id) else { return };
            let num_computed_tokens = scheduled.positions().end - sequence.draft_tokens.len();
            sequence.state_slots.commit(num_computed_tokens);
            self.kv_cache.advance(sequence, num_computed_tokens);
        }
    }

    /// Appends a sampled token to a running sequence, and returns whether it equals the next draft token.
    ///
    /// If so, the draft token is accepted: the last step has computed it already, and the next row of logits is valid.
    /// Otherwise all the remaining draft tokens are rejected.
    pub fn append_token(&mut self, id: SequenceId, token: u32) -> bool {
        let Some(sequence) = find_mut(&mut self.running, id) else { return false };
        let is_accepted = sequence.draft_tokens.pop_front() == Some(token);
        if is_accepted {
            sequence.tokens.push(token);
            self.kv_cache.advance(sequence, sequence.tokens.len());
            self.kv_cache.advance_draft_state(sequence);
        } else {
            self.kv_cache.discard_draft_tokens(sequence);
            sequence.tokens.push(token);
        }
        is_accepted
    }

    /// Removes a sequence that has finished or was aborted. Its full blocks stay in the prefix cache.
    pub fn remove(&mut self, id: SequenceId) {
        self.paused.remove(&id);
        if let Some(index) = self.running.iter().position(|sequence| sequence.id == id) {
            let mut sequence = self.running.remove(index);
            self.kv_cache.free(&mut sequence);
        } else {
            self.waiting.retain(|_, queue| {
                queue.retain(|sequence| sequence.id != id);
                !queue.is_empty()
            });
        }
    }

    /// Leaves a sequence out of the batches while it waits for something, such as an encoder's output or a token
    /// bitmask. It keeps its blocks, and loses its draft tokens.
    pub fn pause(&mut self, id: SequenceId) {
        self.paused.insert(id);
        if let Some(sequence) = find_mut(&mut self.running, id) {
            self.kv_cache.discard_draft_tokens(sequence);
        }
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&mut self, id: SequenceId) {
        self.paused.remove(&id);
    }
}

/// The disk prefix cache.
impl Scheduler {
    /// Lets the sequence that was last added to `request` use the disk prefix cache.
    ///
    /// `model_digest` stands for all that its keys and values depend on, other than the prompt and its adapters.
    pub fn enable_disk_cache(&mut self, request: RequestId, model_digest: &Digest) {
        if let Some(sequence) = self.waiting.get_mut(&request).and_then(VecDeque::back_mut) {
            sequence.block_hashes = self.kv_cache.hash_prompt(sequence, model_digest);
        }
    }

    /// Loads what `store` has for the sequence that is next to be admitted. Call it before each `schedule`.
    pub fn restore_from_disk(&mut self, store: &mut impl PrefixStore) {
        let Some(next) = self.next_to_admit(self.token_budget()) else { return };
        let request = next.request;
        if let Some(sequence) = self.waiting.get_mut(&request).and_then(VecDeque::front_mut) {
            self.kv_cache.restore_from_disk(sequence, store);
        }
    }

    /// Saves the prompt blocks that running sequences have computed, or found in memory. Call it after each `commit`.
    pub fn save_to_disk(&mut self, store: &mut impl PrefixStore) {
        for sequence in &mut self.running {
            self.kv_cache.save_to_disk(sequence, store);
        }
    }
}

/// The cache's capacity, which the engine lowers when memory runs out.
impl Scheduler {
    /// The most blocks and slots that the cache may have.
    pub fn capacity(&self) -> CacheSizes {
        self.kv_cache.capacity()
    }

    /// Changes the capacity. If the cache has already grown beyond it, every running sequence is preempted.
    pub fn set_capacity(&mut self, capacity: CacheSizes) {
        let allocated = self.cache_allocated();
        let must_shrink = allocated.zip_with(capacity, usize::min) != allocated;
        if must_shrink {
            for index in (0..self.running.len()).rev() {
                self.preempt(index);
            }
        }
        self.kv_cache.set_capacity(capacity);
    }

    /// The sequence that the latest `schedule` could not admit although nothing else was running. There is one only
    /// after the capacity has been lowered.
    pub fn oversized_sequence(&self) -> Option<SequenceId> {
        if !self.running.is_empty() {
            return None;
        }
        let next = self.next_to_admit(self.token_budget())?;
        (!next.awaits_disk_lookup()).then_some(next.id)
    }
}

/// Statistics and other queries.
impl Scheduler {
    /// How many sequences hold blocks.
    pub fn num_running(&self) -> usize {
        self.running.len()
    }

    /// How many sequences are queued, the preempted ones included.
    pub fn num_waiting(&self) -> usize {
        self.waiting.values().map(VecDeque::len).sum()
    }

    /// How many times a running sequence has been sent back to wait.
    pub fn num_preemptions(&self) -> u64 {
        self.num_preemptions
    }

    /// How many of a running sequence's prompt tokens came from the prefix cache.
    pub fn num_cached_tokens(&self, id: SequenceId) -> usize {
        let sequence = self.running.iter().find(|sequence| sequence.id == id);
        sequence.and_then(|sequence| sequence.num_cached_tokens).unwrap_or(0)
    }

    /// The blocks and slots that running sequences hold.
    pub fn cache_used(&self) -> CacheSizes {
        self.kv_cache.num_used_by_either_model()
    }

    /// The blocks and slots that exist: used, cached or free.
    pub fn cache_allocated(&self) -> CacheSizes {
        self.kv_cache.num_created_by_either_model()
    }

    /// The encoder cache's keys for the images and audio that running sequences still need.
    pub fn encoder_keys_in_use(&self) -> impl Iterator<Item = Digest> {
        self.running.iter().flat_map(|sequence| {
            let metadata = &sequence.metadata;
            let uncomputed = sequence.num_computed_tokens..sequence.tokens.len();
            metadata.items_needed_by(uncomputed).map(|(_, item)| metadata.encoder_cache_key(item))
        })
    }

    /// Checks every pool's reference counts against the blocks that the running sequences hold.
    #[cfg(test)]
    pub(crate) fn audit(&self) {
        self.kv_cache.audit(&self.running);
    }

    #[cfg(test)]
    pub(crate) fn nth_running(&self, index: usize) -> Option<SequenceId> {
        self.running.get(index).map(|sequence| sequence.id)
    }
}

fn find_mut(sequences: &mut [Sequence], id: SequenceId) -> Option<&mut Sequence> {
    sequences.iter_mut().find(|sequence| sequence.id == id)
}
