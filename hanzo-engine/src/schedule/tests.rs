//! Seeded workloads against a fake cache, in which each slot holds a hash of all the tokens up to it.

use std::collections::HashMap;

use super::*;
use crate::sample::mix;
use crate::tests::Random;

fn scheduler(capacity: usize, cached_sequences: usize, prefill_chunk: usize) -> Scheduler {
    let pages = PageLimits { capacity, pages_per_block: 1, cached_sequences, cached_pages: 1000 };
    Scheduler::new(Limits { sequences: 4, prefill_chunk, shared_chunk: prefill_chunk.div_ceil(2), pages })
}

/// Runs a prompt to its first token, and returns how much of it was cached.
fn prefill(scheduler: &mut Scheduler, tokens: Vec<u32>) -> usize {
    scheduler.add(0, tokens, Arc::default(), false);
    let step = scheduler.plan();
    scheduler.commit(&step);
    let cached = scheduler.cached_tokens(0);
    scheduler.remove(0);
    cached
}

#[test]
fn every_sequence_finishes_and_reads_only_its_own_history() {
    let (mut preemptions, mut hits) = (0, 0);
    for seed in 0..200 {
        let mut random = Random::new(&format!("schedule {seed}"));
        let mut scheduler = scheduler(8 + random.below(12), random.below(4), 1 + random.below(40));
        let (mut cache, mut live) = (HashMap::new(), HashMap::<SequenceId, (Vec<u32>, usize)>::new());
        for round in 0.. {
            assert!(round < 20_000, "seed {seed} does not finish");
            if round < 120 && random.below(5) == 0 {
                let (len, fork) = (1 + random.below(70), random.below(90));
                let tokens: Vec<u32> =
                    (0..len).map(|at| if at < fork { 7 } else { random.below(3) as u32 }).collect();
                scheduler.add(round, tokens.clone(), Arc::default(), false);
                live.insert(round, (tokens, len + 1 + random.below(55)));
            }
            let cancelled = random.below(120) as u64;
            if random.below(4) == 0 && live.remove(&cancelled).is_some() {
                scheduler.remove(cancelled);
            }

            let waiting = scheduler.waiting.len();
            let step = scheduler.plan();
            preemptions += usize::from(scheduler.waiting.len() > waiting);
            assert_eq!(step.spans.is_empty(), live.is_empty());
            assert!(
                step.spans.len() <= 4
                    && step.tokens.len() <= scheduler.limits.prefill_chunk + step.spans.len()
            );
            scheduler.commit(&step);
            let mut given = step.tokens.iter();
            for span in &step.spans {
                let (tokens, target) = live.get_mut(&span.sequence).unwrap();
                let mut hash = 0;
                for (position, token) in tokens[..span.start + span.len].iter().enumerate() {
                    hash = mix(hash ^ u64::from(*token));
                    let slot = (span.pages[position / PAGE_TOKENS], position % PAGE_TOKENS);
                    if position >= span.start {
                        assert_eq!(given.next(), Some(token));
                        cache.insert(slot, hash);
                    }
                    assert!(cache[&slot] == hash && (slot.0 as usize) < step.page_count, "seed {seed}");
                }
                assert_eq!(span.outputs, usize::from(span.start + span.len == tokens.len()));
                if span.outputs == 1 {
                    tokens.push(7);
                    scheduler.append(span.sequence, 7);
                }
                if tokens.len() == *target {
                    hits += scheduler.cached_tokens(span.sequence);
                    scheduler.remove(span.sequence);
                    live.remove(&span.sequence);
                }
            }
            scheduler
                .pool
                .audit(&scheduler.running.iter().flat_map(|each| each.pages.clone()).collect::<Vec<_>>());
            if round > 120 && live.is_empty() {
                break;
            }
        }
    }
    assert!(preemptions > 100 && hits > 1000, "{preemptions} preemptions and {hits} hits prove too little");
}

#[test]
fn a_long_prompt_does_not_stall_a_decoding_sequence() {
    let mut scheduler = scheduler(100, 1, 8);
    scheduler.add(0, vec![1, 2], Arc::default(), false);
    scheduler.add(1, vec![3; 500], Arc::default(), false);
    for round in 0..10 {
        let step = scheduler.plan();
        let lens: Vec<_> = step.spans.iter().map(|span| span.len).collect();
        assert_eq!(lens, if round == 0 { [2, 6] } else { [1, 4] });
        scheduler.commit(&step);
        scheduler.append(0, 9);
    }
    scheduler.remove(0);
    assert_eq!(scheduler.plan().tokens.len(), 8);
}

#[test]
fn old_prefixes_are_reused_before_the_cache_grows() {
    let mut scheduler = scheduler(10_000, 3, 1000);
    for prompt in 0..100 {
        assert_eq!(prefill(&mut scheduler, vec![prompt; 33]), 0);
    }
    assert!(scheduler.pool.created() <= 4 * 3);
    assert_eq!(prefill(&mut scheduler, vec![97; 33]), 32);
    assert_eq!(prefill(&mut scheduler, vec![99; 32]), 16);
    assert_eq!(prefill(&mut scheduler, vec![5; 33]), 0);
}

#[test]
fn a_step_never_ends_among_tokens_that_see_each_other() {
    let mut scheduler = scheduler(100, 1, 8);
    let outline = Outline { together: vec![5..30, 38..41], ..Outline::default() };
    scheduler.add(0, vec![3; 50], Arc::new(outline), false);
    let mut parts = Vec::new();
    for _ in 0..4 {
        let step = scheduler.plan();
        parts.push(Vec::from_iter(step.attention_spans().iter().map(|part| (part.len, part.ahead > 0))));
        scheduler.commit(&step);
    }
    assert_eq!(
        parts,
        [&[(5, false), (25, true)][..], &[(8, false)], &[(3, true), (5, false)], &[(4, false)]]
    );
}
