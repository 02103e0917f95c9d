//! The sampler against distributions worked out from the definitions.

use hanzo_engine::CompletionRequest;
use hanzo_engine_backend::select_top_k;
use hanzo_engine_cpu::Isa;
use hanzo_engine_sampler::{Logprobs, Sampler};
use hanzo_engine_types::TopKRequest;

use super::support::Recording;

const PROBABILITIES: [f32; 5] = [0.1, 0.4, 0.05, 0.25, 0.2];

fn unfiltered() -> CompletionRequest {
    CompletionRequest::new("").set_sampler_temperature(1.0).set_sampler_topk(0).set_sampler_topp(1.0)
}

#[test]
fn tokens_are_drawn_in_proportion_to_what_the_filters_leave() {
    const DRAWS: usize = 20_000;
    for (request, weights) in [
        (unfiltered(), PROBABILITIES),
        (unfiltered().set_sampler_temperature(0.5), PROBABILITIES.map(|p| p * p)),
        (unfiltered().set_sampler_temperature(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (unfiltered().set_sampler_topk(2), [0.0, 0.4, 0.0, 0.25, 0.0]),
        (unfiltered().set_sampler_topp(0.7), [0.0, 0.4, 0.0, 0.25, 0.2]),
        (unfiltered().set_sampler_topp(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        (unfiltered().set_sampler_topk(3).set_sampler_topp(0.7), [0.0, 0.4, 0.0, 0.25, 0.0]),
        (unfiltered().set_sampler_minp(0.2), [0.1, 0.4, 0.0, 0.25, 0.2]),
        (unfiltered().set_sampler_topk(4).set_sampler_minp(0.3), [0.0, 0.4, 0.0, 0.25, 0.2]),
        // At the default temperature of 0.7 the best three come to 0.91, which is past the default top-p.
        (CompletionRequest::new(""), [0.0, 0.4, 0.0, 0.25, 0.2].map(|p: f32| p.powf(1.0 / 0.7))),
        (
            unfiltered().set_sampler_logits_bias([(1, f32::NEG_INFINITY), (2, 2f32.ln())].into()),
            [0.1, 0.0, 0.1, 0.25, 0.2],
        ),
    ] {
        let mut sampler = Sampler::new(request.set_sampler_seed(5).sampling, Isa::best(), Vec::new());
        let mut counts = [0.0; 5];
        for _ in 0..DRAWS {
            counts[sampler.sample(&mut PROBABILITIES.map(f32::ln)).unwrap().0 as usize] += 1.0;
        }
        for (count, weight) in counts.iter().zip(weights) {
            let expected = DRAWS as f32 * weight / weights.iter().sum::<f32>();
            assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{counts:?} for {weights:?}");
        }
    }
}

#[test]
fn a_wide_nucleus_is_drawn_from_whole_and_in_proportion() {
    const DRAWS: usize = 50_000;
    // The harmonic series to 1,000 comes to 7.485, and passes 70% of that at its 106th term.
    const NUCLEUS: usize = 106;
    let rank = |token: usize| token * 337 % 1000 + 1;
    let logits = Vec::from_iter((0..1000).map(|token| -(rank(token) as f32).ln()));
    let request = unfiltered().set_sampler_topp(0.7).set_sampler_seed(5);
    let mut sampler = Sampler::new(request.sampling, Isa::best(), Vec::new());
    let mut counts = [0.0; 1000];
    for _ in 0..DRAWS {
        counts[rank(sampler.sample(&mut logits.clone()).unwrap().0 as usize) - 1] += 1.0;
    }
    let total: f32 = (1..=NUCLEUS).map(|rank| 1.0 / rank as f32).sum();
    for (rank, count) in (1..).zip(counts) {
        let expected = if rank <= NUCLEUS { DRAWS as f32 / rank as f32 / total } else { 0.0 };
        assert!((count - expected).abs() <= 4.0 * expected.sqrt(), "{count} of rank {rank}, not {expected}");
    }
}

#[test]
fn a_seed_fixes_the_draws() {
    let draws = |request: CompletionRequest| {
        let mut sampler = Sampler::new(request.sampling, Isa::best(), Vec::new());
        [(); 64].map(|()| sampler.sample(&mut [0.0; 100]).unwrap().0)
    };
    assert_eq!(draws(unfiltered().set_sampler_seed(1)), draws(unfiltered().set_sampler_seed(1)));
    assert_ne!(draws(unfiltered().set_sampler_seed(1)), draws(unfiltered().set_sampler_seed(2)));
    assert_ne!(draws(unfiltered()), draws(unfiltered()));
}

#[test]
fn penalties_count_what_they_should_and_logprobs_ignore_them() {
    let recording = Recording::default();
    let request = unfiltered()
        .set_deterministic_sampler()
        .set_sampler_topn_logprobs(2)
        .set_sampler_repetition_penalty(2.0);
    let request = recording.of(request.set_sampler_frequency_penalty(0.5).set_sampler_presence_penalty(0.25));
    let mut sampler = Sampler::new(request.sampling, Isa::best(), vec![0, 1]);
    let logits = [2.0f32, -1.0, 8.0, 0.0];
    let samples = [(); 3].map(|()| sampler.sample(&mut { logits }).unwrap());
    assert_eq!(recording.rows(), [[1.0, -2.0, 8.0, 0.0], [1.0, -2.0, 3.25, 0.0], [1.0, -2.0, 2.75, 0.0]]);

    let Logprobs { logprob: chosen, top } = samples[2].1.as_ref().unwrap();
    let log_total = logits.map(f32::exp).iter().sum::<f32>().ln();
    assert!((chosen - (8.0 - log_total)).abs() < 1e-5 && (top[1].1 - (2.0 - log_total)).abs() < 1e-5);
    assert_eq!([top[0].0, top[1].0], [2, 0]);
}

#[test]
fn the_top_k_logits_give_the_same_draws_as_all_of_them_whenever_the_sampler_says_so() {
    let rank = |token: u32| token * 337 % 1000;
    let logit = |token: u32| -(rank(token) as f32) / 100.0;
    let logits = Vec::from_iter((0..1000).map(logit));
    let usual = || CompletionRequest::new("").set_sampler_seed(5);
    for (request, top_k_suffices) in [
        (usual(), true),
        (usual().set_sampler_topk(63).set_sampler_topp(1.0), true),
        (usual().set_sampler_topk(0).set_deterministic_sampler(), true),
        (usual().set_sampler_topk(0), false),
        (usual().set_sampler_topk(65), false),
        (usual().return_prompt_logprobs(true), false),
        (usual().set_sampler_topn_logprobs(64), true),
        (usual().set_sampler_topn_logprobs(65), false),
        (
            usual()
                .set_sampler_presence_penalty(1.0)
                .set_sampler_frequency_penalty(0.5)
                .return_logprobs(true),
            true,
        ),
        (usual().set_sampler_repetition_penalty(9.0).set_sampler_logits_bias([(999, 7.0)].into()), true),
        (usual().set_sampler_min_len(50), true),
    ] {
        let mut params = request.sampling.clone();
        params.stop_token_ids = vec![0];
        let [mut whole, mut partial] = [(); 2].map(|()| Sampler::new(params.clone(), Isa::best(), vec![273]));
        assert_eq!(partial.edits_for_top_k(1, 1000).is_some(), top_k_suffices, "{request:?}");
        if top_k_suffices {
            for _ in 0..100 {
                let rows = vec![partial.edits_for_top_k(1, 1000).unwrap()];
                let top_k = select_top_k(&logits, &TopKRequest { rows, needs_logprobs: true }).remove(0);
                let samples =
                    [whole.sample(&mut logits.clone()).unwrap(), partial.sample_top_k(&top_k).unwrap()];
                let [expected, actual] = samples.map(|(_, logprobs)| {
                    let values =
                        |Logprobs { logprob, top }| top.into_iter().map(|(_, value)| value).chain([logprob]);
                    Vec::from_iter(logprobs.into_iter().flat_map(values))
                });
                assert!(
                    actual.len() == expected.len()
                        && actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4)
                );
            }
            assert_eq!(whole.tokens(), partial.tokens(), "{request:?}");
        }
    }
}

#[test]
fn each_penalty_changes_the_draw_when_it_is_the_only_option() {
    let greedy = || CompletionRequest::new("").set_deterministic_sampler();
    for (request, expected) in [
        (greedy(), [0, 0, 0]),
        (greedy().set_sampler_repetition_penalty(2.0), [0, 1, 0]),
        (greedy().set_sampler_presence_penalty(1.5), [0, 1, 0]),
        (greedy().set_sampler_frequency_penalty(0.6), [0, 0, 1]),
    ] {
        let mut sampler = Sampler::new(request.sampling, Isa::best(), Vec::new());
        assert_eq!([(); 3].map(|()| sampler.sample(&mut [3.0, 2.0, -5.0]).unwrap().0), expected);
    }
}

#[test]
fn a_draft_token_from_the_same_logits_is_the_token_that_is_drawn_later() {
    let mut sampler = Sampler::new(unfiltered().set_sampler_seed(5).sampling, Isa::best(), Vec::new());
    let draft_tokens =
        [0, 1, 2, 3].map(|num_drafted| sampler.sample_draft(&mut [0.0; 100], num_drafted).unwrap().token);
    assert_eq!(draft_tokens, [(); 4].map(|()| sampler.sample(&mut [0.0; 100]).unwrap().0));
}
