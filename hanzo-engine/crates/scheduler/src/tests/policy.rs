//! Admission and the division of the token budget.

use std::sync::Arc;

use hanzo_engine_core::batch::PromptMetadata;

use super::{add_text, new_scheduler, run_step, with_image};

#[test]
fn a_long_prompt_does_not_stall_a_decoding_sequence() {
    let mut scheduler = new_scheduler(100, 1, 8);
    add_text(&mut scheduler, 0, 0, vec![1, 2]);
    add_text(&mut scheduler, 1, 1, vec![3; 500]);
    for round in 0..10 {
        let batch = scheduler.schedule();
        let lens: Vec<_> = batch.sequences.iter().map(|sequence| sequence.len).collect();
        assert_eq!(lens, if round == 0 { [2, 6] } else { [1, 4] });
        scheduler.commit(&batch);
        scheduler.append_token(0, 9);
    }
    scheduler.remove(0);
    assert_eq!(scheduler.schedule().tokens.len(), 8);
}

#[test]
fn a_short_prompt_shares_the_next_step_with_long_ones_which_keep_their_order() {
    let mut scheduler = new_scheduler(2000, 1, 64);
    add_text(&mut scheduler, 0, 0, vec![1; 8000]);
    add_text(&mut scheduler, 1, 1, vec![2; 7000]);
    assert_eq!(run_step(&mut scheduler), [(0, 64)]);
    add_text(&mut scheduler, 2, 2, vec![3; 100]);
    add_text(&mut scheduler, 3, 3, vec![4; 2]);
    assert_eq!(run_step(&mut scheduler), [(0, 32), (2, 30), (3, 2)]);
    assert_eq!(run_step(&mut scheduler), [(0, 16), (2, 16), (3, 1)]);
}

#[test]
fn a_request_takes_a_place_from_one_that_has_many_and_not_from_one_that_has_one() {
    let mut scheduler = new_scheduler(100, 1, 64);
    for id in 0..128 {
        add_text(&mut scheduler, 0, id, vec![1, 2]);
    }
    assert_eq!(run_step(&mut scheduler), [(0, 2), (1, 2), (2, 2), (3, 2)]);
    add_text(&mut scheduler, 1, 200, vec![3, 4]);
    assert_eq!(run_step(&mut scheduler), [(0, 1), (1, 1), (2, 1), (200, 2)]);
    for request in 2..5 {
        add_text(&mut scheduler, request, 200 + request, vec![5, 6]);
    }
    assert_eq!(run_step(&mut scheduler), [(0, 1), (200, 1), (202, 2), (203, 2)]);
    assert_eq!(scheduler.num_preemptions(), 3);
    // The next place goes to the request that has none, and the one after it to a sequence that gave its place up.
    scheduler.remove(200);
    assert_eq!(run_step(&mut scheduler), [(0, 1), (202, 1), (203, 1), (204, 2)]);
    scheduler.remove(202);
    assert_eq!(run_step(&mut scheduler), [(0, 1), (203, 1), (204, 1), (1, 4)]);
}

#[test]
fn a_prefix_that_requests_share_is_computed_once() {
    let mut scheduler = new_scheduler(1000, 1, 64);
    add_text(&mut scheduler, 0, 0, [vec![1; 320], vec![2; 1000]].concat());
    add_text(&mut scheduler, 1, 1, [vec![1; 320], vec![3; 5]].concat());
    for _ in 0..5 {
        assert_eq!(run_step(&mut scheduler), [(0, 64)]);
    }
    assert_eq!(run_step(&mut scheduler), [(0, 59), (1, 5)]);
}

#[test]
fn a_chunk_never_ends_inside_a_bidirectional_span() {
    let mut scheduler = new_scheduler(100, 1, 8);
    let metadata = PromptMetadata { bidirectional_spans: vec![5..30, 38..41], ..PromptMetadata::default() };
    scheduler.add_sequence(0, 0, vec![3; 50], Arc::new(metadata), false);
    let mut spans = Vec::new();
    for _ in 0..4 {
        let batch = scheduler.schedule();
        spans.push(Vec::from_iter(
            batch.attention_spans(false).iter().map(|span| (span.len, span.lookahead > 0)),
        ));
        scheduler.commit(&batch);
    }
    assert_eq!(
        spans,
        [&[(5, false), (25, true)][..], &[(8, false)], &[(3, true), (5, false)], &[(4, false)]]
    );
}

#[test]
fn a_prompt_does_not_wait_for_one_with_the_same_tokens_and_another_image() {
    let mut scheduler = new_scheduler(1000, 1, 64);
    scheduler.add_sequence(0, 0, vec![1; 1000], with_image(1), false);
    scheduler.add_sequence(1, 1, vec![1; 20], with_image(2), false);
    assert_eq!(run_step(&mut scheduler), [(0, 44), (1, 20)]);
}
