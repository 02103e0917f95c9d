//! A model-based test: seeded random workloads against a simulated cache.
//!
//! In that cache, each KV slot and each recurrent state holds a hash of all the tokens up to it. So a block that is wrongly
//! shared, evicted or overwritten shows as a wrong hash in the first batch that reads it.

use std::collections::HashMap;

use hanzo_engine_core::batch::{Batch, CacheSizes, ScheduledSequence, SequenceId};
use hanzo_engine_core::random::{Random, splitmix64};
use hanzo_engine_types::{KV_BLOCK_SIZE, StateSegment};

use super::{add_text, test_config};
use crate::{Scheduler, SchedulerConfig};

/// The token that the simulated model always samples. Prompts start with a run of it, so that they share prefixes.
const SAMPLED_TOKEN: u32 = 7;
/// New sequences arrive until this round. Each has the number of its round as its id.
const ARRIVAL_ROUNDS: u64 = 120;

/// One kind of layer's KV cache, by block id and offset.
#[derive(Default)]
struct FakeBlocks(HashMap<(u32, usize), u64>);

impl FakeBlocks {
    /// Writes the positions from `start` on, and checks every position from `first_read` on.
    fn run(
        &mut self,
        block_table: &[u32],
        num_blocks: usize,
        first_read: usize,
        start: usize,
        hashes: &[u64],
    ) {
        for position in first_read..hashes.len() - 1 {
            let block = block_table[position / KV_BLOCK_SIZE];
            let slot = (block, position % KV_BLOCK_SIZE);
            if position >= start {
                self.0.insert(slot, hashes[position + 1]);
            }
            assert_eq!(self.0[&slot], hashes[position + 1]);
            assert!((block as usize) < num_blocks);
        }
    }
}

#[derive(Default)]
struct FakeCache {
    blocks: FakeBlocks,
    window_blocks: FakeBlocks,
    states: HashMap<u32, u64>,
}

impl FakeCache {
    /// Executes a batch, and checks that all it reads is what its own sequences' `history` would have written.
    fn run(
        &mut self,
        batch: &Batch,
        sliding_window: Option<usize>,
        history: impl Fn(SequenceId) -> Vec<u32>,
    ) {
        let sizes = batch.cache_sizes;
        let mut segments = batch.state_segments.iter();
        for (first_row, sequence) in batch.sequences_with_first_rows() {
            let start = sequence.start;
            let tokens =
                [&history(sequence.id)[..start], &batch.tokens[first_row..][..sequence.len]].concat();
            // `hashes[n]` stands for the first `n` tokens.
            let mut hashes = vec![u64::from(sequence.uses_long_rope)];
            for (position, &token) in tokens.iter().enumerate() {
                hashes.push(splitmix64(hashes[position] ^ u64::from(token)));
            }

            self.blocks.run(&sequence.block_table, sizes.blocks, 0, start, &hashes);
            if let Some(window) = sliding_window {
                let first_read = (start + 1).saturating_sub(window);
                self.window_blocks.run(
                    &sequence.window_block_table,
                    sizes.window_blocks,
                    first_read,
                    start,
                    &hashes,
                );
            }
            if !batch.state_segments.is_empty() {
                self.run_segments(sequence, &mut segments, sizes.state_slots, &hashes);
            }
        }
    }

    /// Takes the segments of one sequence, which must cover its tokens exactly.
    fn run_segments<'a>(
        &mut self,
        sequence: &ScheduledSequence,
        segments: &mut impl Iterator<Item = &'a StateSegment>,
        num_slots: usize,
        hashes: &[u64],
    ) {
        let mut position = sequence.start;
        while position < sequence.positions().end {
            let segment = segments.next().unwrap();
            assert_eq!(
                segment.from.map(|slot| self.states[&slot]),
                (position > 0).then_some(hashes[position])
            );
            assert!(segment.len > 0 && (segment.to as usize) < num_slots);
            position += segment.len;
            self.states.insert(segment.to, hashes[position]);
        }
        assert_eq!(position, sequence.positions().end);
    }
}

/// Any mix of sliding windows, recurrent layers and LongRoPE, often with no more room than one sequence needs.
fn random_config(random: &mut Random) -> SchedulerConfig {
    let num_blocks = 8 + random.below(12);
    let max_cached_sequences = [0, 1, 3, usize::MAX][random.below(4)];
    let prefill_chunk = 1 + random.below(40);
    let mut config = test_config(num_blocks, max_cached_sequences, prefill_chunk);
    if random.below(2) == 0 {
        let window = 1 + random.below(50);
        config.sliding_window = Some(window);
        config.max_window_blocks_per_seq = ((window + prefill_chunk + 3) / KV_BLOCK_SIZE + 3).min(8);
    }
    config.capacity.window_blocks = config.max_window_blocks_per_seq + random.below(12);
    config.capacity.state_slots = 2 + random.below(14);
    config.is_recurrent = random.below(2) == 0;
    config.has_recurrent_draft = random.below(2) == 0;
    config.prefix_match_blocks = 1 + random.below(4) / 3;
    config.long_rope_threshold = 30 + random.below(300);
    config
}

/// How often the workloads did what the test is meant to cover.
#[derive(Debug, Default)]
struct Coverage {
    preemptions: u64,
    /// For models that have both a sliding window and recurrent layers.
    hybrid_cached_tokens: usize,
    other_cached_tokens: usize,
    accepted_draft_tokens: usize,
    pauses: usize,
    shrinks: usize,
}

#[derive(Clone)]
struct LiveSequence {
    tokens: Vec<u32>,
    final_len: usize,
}

/// Plays the engine's part for one workload.
struct Simulation<'a> {
    seed: u64,
    random: Random,
    config: SchedulerConfig,
    scheduler: Scheduler,
    cache: FakeCache,
    draft_cache: FakeCache,
    live: HashMap<SequenceId, LiveSequence>,
    coverage: &'a mut Coverage,
}

impl<'a> Simulation<'a> {
    fn new(seed: u64, coverage: &'a mut Coverage) -> Self {
        let mut random = Random::new(&format!("schedule {seed}"));
        let config = random_config(&mut random);
        Self {
            seed,
            random,
            config,
            scheduler: Scheduler::new(config),
            cache: FakeCache::default(),
            draft_cache: FakeCache::default(),
            live: HashMap::new(),
            coverage,
        }
    }

    fn run(&mut self) {
        for round in 0..20_000 {
            if round < ARRIVAL_ROUNDS && self.one_in(5) {
                self.add_sequence(round);
            }
            self.sometimes_abort();
            for id in Vec::from_iter(self.scheduler.decoding()) {
                self.add_draft_tokens(id);
            }
            if self.one_in(100) {
                self.change_capacity();
            }
            let batch = self.schedule();
            self.execute(&batch);
            self.scheduler.audit();
            if round > ARRIVAL_ROUNDS && self.live.is_empty() {
                return;
            }
        }
        panic!("seed {} does not finish", self.seed);
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.random.below(odds) == 0
    }

    fn add_sequence(&mut self, round: u64) {
        let len = 1 + self.random.below(70);
        let shared_len = self.random.below(90);
        let mut tokens = vec![SAMPLED_TOKEN; shared_len.min(len)];
        tokens.resize_with(len, || self.random.below(3) as u32);
        // Sequences that arrive at about the same time are one request.
        let request = round / (1 + self.seed % 3 * 15);
        add_text(&mut self.scheduler, request, round, tokens.clone());
        self.live.insert(round, LiveSequence { tokens, final_len: len + 1 + self.random.below(55) });
    }

    fn sometimes_abort(&mut self) {
        let id = self.random.below(ARRIVAL_ROUNDS as usize) as SequenceId;
        if self.one_in(4) && self.live.remove(&id).is_some() {
            self.scheduler.remove(id);
        }
    }

    /// Proposes up to three tokens, with or without the draft model. A quarter of them are wrong.
    fn add_draft_tokens(&mut self, id: SequenceId) {
        let LiveSequence { mut tokens, final_len } = self.live[&id].clone();
        let uses_draft_model = self.one_in(2);
        for _ in 0..self.random.below(4).min(final_len - tokens.len() - 1) {
            let batch = self.scheduler.schedule_draft(uses_draft_model.then_some(id), 30);
            self.draft_cache.run(&batch, None, |_| tokens.clone());
            self.scheduler.commit_draft(&batch);

            let token = if self.random.below(4) == 3 { SAMPLED_TOKEN - 1 } else { SAMPLED_TOKEN };
            tokens.push(token);
            let has_token =
                !uses_draft_model || batch.sequences.iter().any(|sequence| sequence.num_outputs > 0);
            if !has_token || !self.scheduler.add_draft_token(id, token) {
                break;
            }
        }
    }

    /// Lowers the capacity to what one sequence needs, or restores it.
    fn change_capacity(&mut self) {
        let least =
            CacheSizes { blocks: 8, window_blocks: self.config.max_window_blocks_per_seq, state_slots: 2 };
        let capacity = if self.one_in(2) { least } else { self.config.capacity };
        let allocated = self.scheduler.cache_allocated();
        self.scheduler.set_capacity(capacity);
        self.coverage.shrinks += usize::from(self.scheduler.cache_allocated() != allocated);
    }

    /// Schedules a batch, sometimes with one sequence paused, and checks its shape.
    fn schedule(&mut self) -> Batch {
        let paused = self.scheduler.nth_running(self.random.below(30));
        if let Some(id) = paused {
            self.scheduler.pause(id);
            self.coverage.pauses += 1;
        }
        let earlier_preemptions = self.scheduler.num_preemptions();
        let mut batch = self.scheduler.schedule();
        // The engine drops a batch and schedules again when it has an image to encode first.
        if self.one_in(10) {
            batch = self.scheduler.schedule();
        }
        self.coverage.preemptions += self.scheduler.num_preemptions() - earlier_preemptions;

        let seed = self.seed;
        let num_sequences = batch.sequences.len();
        assert!(paused.is_some() || batch.sequences.is_empty() == self.live.is_empty(), "seed {seed}");
        assert!(batch.sequences.iter().all(|sequence| Some(sequence.id) != paused), "seed {seed}");
        assert_eq!(self.scheduler.oversized_sequence(), None, "seed {seed}");
        assert!(num_sequences <= self.config.max_num_seqs, "seed {seed}");
        assert!(batch.tokens.len() <= self.config.prefill_chunk + 4 * num_sequences, "seed {seed}");
        assert_eq!(batch.state_segments.is_empty(), !self.config.is_recurrent || num_sequences == 0);

        if let Some(id) = paused {
            self.scheduler.resume(id);
        }
        batch
    }

    /// Runs a batch against the cache, samples its tokens, and removes the sequences that finish.
    fn execute(&mut self, batch: &Batch) {
        self.cache.run(batch, self.config.sliding_window, |id| self.live[&id].tokens.clone());
        self.scheduler.commit(batch);
        for (first_row, sequence) in batch.sequences_with_first_rows() {
            let LiveSequence { tokens, final_len } = self.live.get_mut(&sequence.id).unwrap();
            let scheduled_tokens = &batch.tokens[first_row..][..sequence.len];
            assert!(
                scheduled_tokens
                    .iter()
                    .zip(&tokens[sequence.start..])
                    .all(|(scheduled, known)| scheduled == known)
            );
            assert_eq!(sequence.num_outputs, (sequence.positions().end + 1).saturating_sub(tokens.len()));

            for _ in 0..sequence.num_outputs {
                assert_eq!(sequence.uses_long_rope, tokens.len() > self.config.long_rope_threshold);
                tokens.push(SAMPLED_TOKEN);
                if !self.scheduler.append_token(sequence.id, SAMPLED_TOKEN) {
                    break;
                }
                self.coverage.accepted_draft_tokens += 1;
            }
            if tokens.len() == *final_len {
                self.finish(sequence.id);
            }
        }
    }

    fn finish(&mut self, id: SequenceId) {
        let num_cached_tokens = self.scheduler.num_cached_tokens(id);
        if self.config.is_recurrent && self.config.sliding_window.is_some() {
            self.coverage.hybrid_cached_tokens += num_cached_tokens;
        } else {
            self.coverage.other_cached_tokens += num_cached_tokens;
        }
        self.scheduler.remove(id);
        self.live.remove(&id);
    }
}

#[test]
fn every_sequence_finishes_and_reads_only_its_own_history() {
    let mut coverage = Coverage::default();
    for seed in 0..600 {
        Simulation::new(seed, &mut coverage).run();
    }
    assert!(
        coverage.preemptions > 100
            && coverage.hybrid_cached_tokens > 1000
            && coverage.other_cached_tokens > 1000
            && coverage.accepted_draft_tokens > 1000
            && coverage.pauses > 1000
            && coverage.shrinks > 50,
        "the workloads prove too little: {coverage:?}"
    );
}
