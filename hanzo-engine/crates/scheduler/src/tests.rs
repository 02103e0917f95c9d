//! Seeded workloads against a fake cache, in which each position and each state holds a hash of all the tokens up to it.

use std::collections::HashMap;
use std::time::SystemTime;

use hanzo_engine_core::batch::CacheEntries;
use hanzo_engine_core::random::{Random, splitmix64};

use crate::*;

fn limits(capacity: usize, cached_sequences: usize, prefill_chunk: usize) -> SchedulerConfig {
    SchedulerConfig {
        max_num_seqs: 4,
        prefill_chunk,
        mixed_prefill_chunk: prefill_chunk.div_ceil(2),
        capacity: CacheSizes { blocks: capacity, ..CacheSizes::default() },
        max_cached: CacheSizes { blocks: 1000, window_blocks: 1000, state_slots: 1000 },
        max_cached_sequences: cached_sequences,
        prefix_match_blocks: 1,
        sliding_window: None,
        max_window_blocks_per_seq: 0,
        is_recurrent: false,
        has_recurrent_draft: false,
        long_rope_threshold: usize::MAX,
    }
}

fn scheduler(capacity: usize, cached_sequences: usize, prefill_chunk: usize) -> Scheduler {
    Scheduler::new(limits(capacity, cached_sequences, prefill_chunk))
}

/// Pages by their number and place, then the same for window pages, then states by their slot.
#[derive(Default)]
struct FakeCache([HashMap<(u32, usize), u64>; 2], HashMap<u32, u64>);

impl FakeCache {
    /// Checks that all that the step reads is what its sequences wrote, or could have.
    fn run(&mut self, step: &Batch, window: Option<usize>, history: impl Fn(SequenceId) -> Vec<u32>) {
        let (mut given, mut legs) = (&step.tokens[..], step.state_segments.iter());
        for span in &step.sequences {
            let tokens = [&history(span.id)[..span.start], given.split_off(..span.len).unwrap()].concat();
            let next = |hash: &mut u64, &token: &u32| {
                Some(std::mem::replace(hash, splitmix64(*hash ^ u64::from(token))))
            };
            let hashes = Vec::from_iter(tokens.iter().chain([&0]).scan(u64::from(span.uses_long_rope), next));
            let first_seen = window.map_or(usize::MAX, |window| (span.start + 1).saturating_sub(window));
            let tables = [
                (&span.block_table, 0, step.cache_sizes.blocks),
                (&span.window_block_table, first_seen, step.cache_sizes.window_blocks),
            ];
            for (cache, (pages, first, count)) in self.0.iter_mut().zip(tables) {
                for position in first..tokens.len() {
                    let place = (pages[position / KV_BLOCK_SIZE], position % KV_BLOCK_SIZE);
                    cache.extend((position >= span.start).then_some((place, hashes[position + 1])));
                    assert!(cache[&place] == hashes[position + 1] && (place.0 as usize) < count);
                }
            }
            let mut position = span.start;
            while let Some(leg) = (position < tokens.len()).then(|| legs.next()).flatten() {
                assert_eq!(leg.from.map(|slot| self.1[&slot]), (position > 0).then_some(hashes[position]));
                assert!(leg.len > 0 && (leg.to as usize) < step.cache_sizes.state_slots);
                position += leg.len;
                self.1.insert(leg.to, hashes[position]);
            }
            assert!(step.state_segments.is_empty() || position == tokens.len());
        }
    }
}

fn audit(Scheduler { pools, running, .. }: &Scheduler) {
    pools.pages.pool.audit(running.iter().flat_map(|each| each.pages.clone()));
    pools.window_pages.audit(running.iter().flat_map(|each| each.window_pages[each.slid..].to_vec()));
    pools.states.audit(running.iter().flat_map(|each| each.trail.slots()));
    pools.draft_states.audit(running.iter().flat_map(|each| each.draft_trail.slots()));
}

/// Any mix of windows, recurrent layers and a rope for long sequences, often with no more room than one sequence needs.
fn random_limits(random: &mut Random) -> SchedulerConfig {
    let mut limits =
        limits(8 + random.below(12), [0, 1, 3, usize::MAX][random.below(4)], 1 + random.below(40));
    limits.sliding_window = (random.below(2) == 0).then(|| 1 + random.below(50));
    limits.max_window_blocks_per_seq = limits
        .sliding_window
        .map_or(0, |window| ((window + limits.prefill_chunk + 3) / KV_BLOCK_SIZE + 3).min(8));
    (limits.capacity.window_blocks, limits.capacity.state_slots) =
        (limits.max_window_blocks_per_seq + random.below(12), 2 + random.below(14));
    (limits.is_recurrent, limits.has_recurrent_draft) = (random.below(2) == 0, random.below(2) == 0);
    SchedulerConfig {
        prefix_match_blocks: 1 + random.below(4) / 3,
        long_rope_threshold: 30 + random.below(300),
        ..limits
    }
}

/// Runs a prompt to its first token, and returns how much of it was cached.
fn prefill(scheduler: &mut Scheduler, tokens: Vec<u32>) -> usize {
    scheduler.add_sequence(0, 0, tokens, Arc::default(), false);
    let step = scheduler.schedule();
    scheduler.commit(&step);
    let cached = scheduler.num_cached_tokens(0);
    scheduler.remove(0);
    cached
}

#[test]
fn every_sequence_finishes_and_reads_only_its_own_history() {
    let (mut preemptions, mut hits, mut accepted) = (0, [0; 2], 0);
    let (mut pauses, mut shrinks) = (0, 0);
    for seed in 0..600 {
        let mut random = Random::new(&format!("schedule {seed}"));
        let limits = random_limits(&mut random);
        let (mut scheduler, [mut cache, mut drafts]) = (Scheduler::new(limits), <[FakeCache; 2]>::default());
        let mut live = HashMap::<SequenceId, (Vec<u32>, usize)>::new();
        for round in 0.. {
            assert!(round < 20_000, "seed {seed} does not finish");
            if round < 120 && random.below(5) == 0 {
                let (len, fork) = (1 + random.below(70), random.below(90));
                let tokens: Vec<u32> =
                    (0..len).map(|at| if at < fork { 7 } else { random.below(3) as u32 }).collect();
                // Sequences that come at about the same time are one request.
                scheduler.add_sequence(
                    round / (1 + seed % 3 * 15),
                    round,
                    tokens.clone(),
                    Arc::default(),
                    false,
                );
                live.insert(round, (tokens, len + 1 + random.below(55)));
            }
            let cancelled = random.below(120) as u64;
            if random.below(4) == 0 && live.remove(&cancelled).is_some() {
                scheduler.remove(cancelled);
            }

            for id in Vec::from_iter(scheduler.decoding()) {
                let (mut history, target) = live[&id].clone();
                let uses_draft = random.below(2) == 0;
                for _ in 0..random.below(4).min(target - history.len() - 1) {
                    let draft = scheduler.schedule_draft(uses_draft.then_some(id).into_iter(), 30);
                    drafts.run(&draft, None, |_| history.clone());
                    scheduler.commit_draft(&draft);
                    history.push(7 - (random.below(4) / 3) as u32);
                    let is_ready = !uses_draft || draft.sequences.iter().any(|span| span.num_outputs > 0);
                    if !(is_ready && scheduler.add_draft_token(id, history[history.len() - 1])) {
                        break;
                    }
                }
            }

            if random.below(100) == 0 {
                let least =
                    CacheSizes { blocks: 8, window_blocks: limits.max_window_blocks_per_seq, state_slots: 2 };
                let created = scheduler.entries().1;
                scheduler.set_capacity(if random.below(2) == 0 { least } else { limits.capacity });
                shrinks += usize::from(scheduler.entries().1 != created);
            }
            let paused = scheduler.running.get(random.below(30)).map(|sequence| sequence.id);
            if let Some(id) = paused {
                scheduler.pause(id);
                pauses += 1;
            }

            let earlier_preemptions = scheduler.num_preemptions();
            let step = scheduler.schedule();
            // A plan is dropped when one of its images fails.
            let step = if random.below(10) == 0 { scheduler.schedule() } else { step };
            preemptions += scheduler.num_preemptions() - earlier_preemptions;
            assert!(paused.is_some() || step.sequences.is_empty() == live.is_empty(), "seed {seed}");
            assert!(step.sequences.iter().all(|span| Some(span.id) != paused), "seed {seed}");
            assert_eq!(scheduler.too_large(), None, "seed {seed}");
            if let Some(id) = paused {
                scheduler.resume(id);
            }
            assert!(
                step.sequences.len() <= 4
                    && step.tokens.len() <= limits.prefill_chunk + 4 * step.sequences.len()
            );
            assert_eq!(step.state_segments.is_empty(), !limits.is_recurrent || step.sequences.is_empty());
            cache.run(&step, limits.sliding_window, |id| live[&id].0.clone());
            let mut given = &step.tokens[..];
            scheduler.commit(&step);
            for span in &step.sequences {
                let (tokens, target) = live.get_mut(&span.id).unwrap();
                assert!(
                    given
                        .split_off(..span.len)
                        .unwrap()
                        .iter()
                        .zip(&tokens[span.start..])
                        .all(|(given, known)| given == known)
                );
                assert_eq!(span.num_outputs, (span.start + span.len + 1).saturating_sub(tokens.len()));
                for _ in 0..span.num_outputs {
                    assert_eq!(span.uses_long_rope, tokens.len() > limits.long_rope_threshold);
                    tokens.push(7);
                    if !scheduler.append_token(span.id, 7) {
                        break;
                    }
                    accepted += 1;
                }
                if tokens.len() == *target {
                    hits[usize::from(limits.is_recurrent && limits.sliding_window.is_some())] +=
                        scheduler.num_cached_tokens(span.id);
                    scheduler.remove(span.id);
                    live.remove(&span.id);
                }
            }
            audit(&scheduler);
            if round > 120 && live.is_empty() {
                break;
            }
        }
    }
    assert!(
        preemptions > 100 && hits.iter().all(|&hits| hits > 1000) && accepted > 1000,
        "{preemptions}, {hits:?} and {accepted} prove too little"
    );
    assert!(pauses > 1000 && shrinks > 50, "{pauses} pauses and {shrinks} shrinks prove too little");
}

#[test]
fn a_long_prompt_does_not_stall_a_decoding_sequence() {
    let mut scheduler = scheduler(100, 1, 8);
    scheduler.add_sequence(0, 0, vec![1, 2], Arc::default(), false);
    scheduler.add_sequence(1, 1, vec![3; 500], Arc::default(), false);
    for round in 0..10 {
        let step = scheduler.schedule();
        let lens: Vec<_> = step.sequences.iter().map(|span| span.len).collect();
        assert_eq!(lens, if round == 0 { [2, 6] } else { [1, 4] });
        scheduler.commit(&step);
        scheduler.append_token(0, 9);
    }
    scheduler.remove(0);
    assert_eq!(scheduler.schedule().tokens.len(), 8);
}

/// Runs one step, in which every sequence that has logits draws a 9. Returns each span's sequence and length.
fn advance(scheduler: &mut Scheduler) -> Vec<(SequenceId, usize)> {
    let step = scheduler.schedule();
    scheduler.commit(&step);
    for span in step.sequences.iter().filter(|span| span.num_outputs > 0) {
        scheduler.append_token(span.id, 9);
    }
    audit(scheduler);
    step.sequences.iter().map(|span| (span.id, span.len)).collect()
}

#[test]
fn a_short_prompt_shares_the_next_step_with_long_ones_which_keep_their_order() {
    let mut scheduler = scheduler(2000, 1, 64);
    scheduler.add_sequence(0, 0, vec![1; 8000], Arc::default(), false);
    scheduler.add_sequence(1, 1, vec![2; 7000], Arc::default(), false);
    assert_eq!(advance(&mut scheduler), [(0, 64)]);
    scheduler.add_sequence(2, 2, vec![3; 100], Arc::default(), false);
    scheduler.add_sequence(3, 3, vec![4; 2], Arc::default(), false);
    assert_eq!(advance(&mut scheduler), [(0, 32), (2, 30), (3, 2)]);
    assert_eq!(advance(&mut scheduler), [(0, 16), (2, 16), (3, 1)]);
}

#[test]
fn a_request_takes_a_place_from_one_that_has_many_and_not_from_one_that_has_one() {
    let mut scheduler = scheduler(100, 1, 64);
    (0..128).for_each(|id| scheduler.add_sequence(0, id, vec![1, 2], Arc::default(), false));
    assert_eq!(advance(&mut scheduler), [(0, 2), (1, 2), (2, 2), (3, 2)]);
    scheduler.add_sequence(1, 200, vec![3, 4], Arc::default(), false);
    assert_eq!(advance(&mut scheduler), [(0, 1), (1, 1), (2, 1), (200, 2)]);
    (2..5).for_each(|request| {
        scheduler.add_sequence(request, 200 + request, vec![5, 6], Arc::default(), false)
    });
    assert_eq!(advance(&mut scheduler), [(0, 1), (200, 1), (202, 2), (203, 2)]);
    assert_eq!(scheduler.num_preemptions(), 3);
    // The next place goes to the request that has none, and the one after it to a sequence that gave its place up.
    scheduler.remove(200);
    assert_eq!(advance(&mut scheduler), [(0, 1), (202, 1), (203, 1), (204, 2)]);
    scheduler.remove(202);
    assert_eq!(advance(&mut scheduler), [(0, 1), (203, 1), (204, 1), (1, 4)]);
}

#[test]
fn a_prefix_that_requests_share_is_computed_once() {
    let mut scheduler = scheduler(1000, 1, 64);
    scheduler.add_sequence(0, 0, [vec![1; 320], vec![2; 1000]].concat(), Arc::default(), false);
    scheduler.add_sequence(1, 1, [vec![1; 320], vec![3; 5]].concat(), Arc::default(), false);
    for _ in 0..5 {
        assert_eq!(advance(&mut scheduler), [(0, 64)]);
    }
    assert_eq!(advance(&mut scheduler), [(0, 59), (1, 5)]);
}

#[test]
fn a_long_prompt_outlasts_short_ones_in_a_full_cache_but_not_for_ever() {
    let cached_after = |short_prompts: u32| {
        let mut limits = limits(10_000, usize::MAX, 2000);
        limits.max_cached.blocks = 80;
        let mut scheduler = Scheduler::new(limits);
        prefill(&mut scheduler, vec![0; 1071]);
        (1..=short_prompts).for_each(|prompt| _ = prefill(&mut scheduler, vec![prompt; 33]));
        assert!(scheduler.pools.created().blocks <= 80 + 3);
        prefill(&mut scheduler, vec![0; 1071])
    };
    assert_eq!([40, 400].map(cached_after), [1056, 0]);
}

#[test]
fn a_prompt_that_came_back_outlasts_a_later_one_that_did_not() {
    let mut scheduler = scheduler(25, usize::MAX, 1000);
    for prompt in [1, 1, 2, 3] {
        prefill(&mut scheduler, vec![prompt; 161]);
    }
    assert_eq!(prefill(&mut scheduler, vec![1; 161]), 160);
    assert!(prefill(&mut scheduler, vec![2; 161]) < 160);
}

#[test]
fn prefixes_are_shared_in_whole_blocks() {
    let mut scheduler = Scheduler::new(SchedulerConfig { prefix_match_blocks: 4, ..limits(100, 1, 1000) });
    assert_eq!([120, 120].map(|len| prefill(&mut scheduler, vec![1; len])), [0, 64]);
}

#[test]
fn old_prefixes_are_reused_before_the_cache_grows() {
    let mut scheduler = scheduler(10_000, 3, 1000);
    for prompt in 0..100 {
        assert_eq!(prefill(&mut scheduler, vec![prompt; 33]), 0);
    }
    assert!(scheduler.pools.created().blocks <= 4 * 3);
    assert_eq!(prefill(&mut scheduler, vec![97; 33]), 32);
    assert_eq!(prefill(&mut scheduler, vec![99; 32]), 16);
    assert_eq!(prefill(&mut scheduler, vec![5; 33]), 0);
}

#[test]
fn a_step_never_ends_among_tokens_that_see_each_other() {
    let mut scheduler = scheduler(100, 1, 8);
    let outline = PromptMetadata { bidirectional_spans: vec![5..30, 38..41], ..PromptMetadata::default() };
    scheduler.add_sequence(0, 0, vec![3; 50], Arc::new(outline), false);
    let mut parts = Vec::new();
    for _ in 0..4 {
        let step = scheduler.schedule();
        parts.push(Vec::from_iter(
            step.attention_spans(false).iter().map(|part| (part.len, part.lookahead > 0)),
        ));
        scheduler.commit(&step);
    }
    assert_eq!(
        parts,
        [&[(5, false), (25, true)][..], &[(8, false)], &[(3, true), (5, false)], &[(4, false)]]
    );
}

fn recurrent_scheduler(states: usize) -> Scheduler {
    let mut limits = SchedulerConfig { is_recurrent: true, ..limits(1000, usize::MAX, 2000) };
    limits.capacity.state_slots = states;
    Scheduler::new(limits)
}

#[test]
fn a_snapshot_is_kept_where_two_prompts_parted() {
    let mut scheduler = recurrent_scheduler(100);
    let cached = [2, 3, 4].map(|ending| prefill(&mut scheduler, [vec![1; 64], vec![ending; 100]].concat()));
    assert_eq!(cached, [0, 0, 64]);
}

#[test]
fn a_long_prompts_snapshot_outlasts_those_of_short_ones() {
    let mut scheduler = recurrent_scheduler(6);
    prefill(&mut scheduler, vec![0; 1071]);
    (1..=20).for_each(|prompt| _ = prefill(&mut scheduler, vec![prompt; 33]));
    assert_eq!(prefill(&mut scheduler, vec![0; 1071]), 1040);
}

#[test]
fn an_answer_keeps_only_its_latest_snapshot() {
    let mut scheduler = recurrent_scheduler(100);
    scheduler.add_sequence(0, 0, vec![1, 2], Arc::default(), false);
    (0..200).for_each(|_| _ = advance(&mut scheduler));
    scheduler.remove(0);
    assert!(scheduler.pools.created().state_slots <= 3);
    assert_eq!(prefill(&mut scheduler, [vec![1, 2], vec![9; 200]].concat()), 192);
}

#[test]
fn the_draft_model_does_not_compute_a_cached_prefix_again() {
    let mut scheduler = scheduler(100, 1, 1000);
    let drafted_from = [0, 1].map(|id| {
        scheduler.add_sequence(id, id, vec![1; 100], Arc::default(), false);
        advance(&mut scheduler);
        let draft = scheduler.schedule_draft([id].into_iter(), 1000);
        scheduler.commit_draft(&draft);
        scheduler.remove(id);
        draft.sequences[0].start
    });
    assert_eq!(drafted_from, [0, 96]);
}

/// A prompt whose first four tokens are an image.
fn with_image(digest: u8) -> Arc<PromptMetadata> {
    let tile = hanzo_engine_core::multimodal::MultimodalItem {
        rows: 2,
        columns: 2,
        digest: [digest; 32],
        ..Default::default()
    };
    Arc::new(PromptMetadata { multimodal_items: vec![(0, Arc::new(tile))], ..PromptMetadata::default() })
}

#[test]
fn a_prompt_does_not_wait_for_one_with_the_same_tokens_and_another_image() {
    let mut scheduler = scheduler(1000, 1, 64);
    scheduler.add_sequence(0, 0, vec![1; 1000], with_image(1), false);
    scheduler.add_sequence(1, 1, vec![1; 20], with_image(2), false);
    assert_eq!(advance(&mut scheduler), [(0, 44), (1, 20)]);
}

/// A shelf that has nothing, and remembers what it was given.
#[derive(Default)]
struct SavedKeys(BTreeSet<Digest>);

impl PrefixStore for SavedKeys {
    fn touch(&mut self, _: &Digest, _: SystemTime) -> bool {
        false
    }

    fn save(&mut self, key: &Digest, _: &CacheEntries, _: SystemTime) {
        self.0.insert(*key);
    }

    fn restore(&mut self, _: &Digest, _: &CacheEntries, _: CacheSizes) -> bool {
        false
    }
}

#[test]
fn only_long_prompts_are_saved_and_their_keys_tell_images_and_ropes_apart() {
    let keys = |len: usize, image: u8| {
        let mut scheduler =
            Scheduler::new(SchedulerConfig { long_rope_threshold: 400, ..limits(100, 1, 1000) });
        let mut shelf = SavedKeys::default();
        scheduler.add_sequence(0, 0, vec![1; len], with_image(image), false);
        scheduler.link(0, &[0; 32]);
        scheduler.restore(&mut shelf);
        advance(&mut scheduler);
        scheduler.save(&mut shelf);
        shelf.0
    };
    let usual = keys(300, 1);
    assert_eq!([keys(256, 1).len(), usual.len()], [0, 18]);
    assert!(usual.is_subset(&keys(400, 1)));
    assert!(usual.is_disjoint(&keys(401, 1)) && usual.is_disjoint(&keys(300, 2)));
}
