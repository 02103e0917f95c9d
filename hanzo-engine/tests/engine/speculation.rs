//! Speculative decoding changes the speed and nothing else.

mod time_budget;

use hanzo_engine::{BlockingModel, CompletionRequest, Speculation, TextModelBuilder};
use hanzo_engine_cpu::DType;

use super::support::{Recording, Tiny, assert_fails, builder, byte_vocabulary, logits, reference_tokens};

/// Tokens and logprobs for six requests, greedy and sampled, over prompts that repeat themselves. They are sent
/// `batch_size` at a time.
pub(super) fn outputs(model: &BlockingModel, batch_size: usize) -> Vec<(Vec<u32>, Vec<f32>)> {
    let requests = (0..6).map(|index| {
        let request = CompletionRequest::from_tokens(reference_tokens(9 + index).repeat(3))
            .set_sampler_seed(index as u64);
        let request =
            request.set_sampler_temperature([0.0, 0.3, 1.0][index % 3]).set_sampler_ignore_eos(true);
        let request = request.set_sampler_max_len(150).return_logprobs(true);
        match index {
            3 => request.set_sampler_frequency_penalty(0.1),
            #[cfg(feature = "grammar")]
            4 => request.set_constraint(hanzo_engine::Constraint::Regex("(ab[cd])+".into())),
            _ => request,
        }
    });
    let requests: Vec<_> = requests.collect();
    let mut outputs = Vec::new();
    for batch in requests.chunks(batch_size) {
        for response in model.send_completion_batch(batch.to_vec()) {
            let choice = response.unwrap().choices.remove(0);
            let logprobs = choice.logprobs.unwrap().iter().map(|entry| entry.chosen.logprob).collect();
            outputs.push((choice.token_ids, logprobs));
        }
    }
    outputs
}

/// Loads a model that proposes draft tokens whatever they cost. On a tiny model they would never pay.
pub(super) fn always_speculating(mut builder: TextModelBuilder) -> BlockingModel {
    builder.config.overrides.ignore_speculation_cost = true;
    builder.build_blocking().unwrap()
}

#[test]
fn the_output_has_the_same_bits_with_any_kind_of_speculation() {
    let folder = Tiny::named("llama").folder();
    let unrelated = Tiny::named("qwen2").folder();
    let expected = outputs(&builder(&folder).with_speculation(Speculation::Off).build_blocking().unwrap(), 1);
    let twin = builder(&folder).with_draft_model(folder.path().display());
    for (builder, least_accepted, is_cramped) in [
        (builder(&folder).with_speculation(Speculation::Ngram), 0.03, false),
        (twin.clone().with_speculative_gamma(4), 0.6, false),
        (twin.with_max_cache_bytes(2 * 200 * 512), 0.3, true),
        (builder(&folder).with_draft_model(unrelated.path().display()), 0.0, false),
    ] {
        assert!(outputs(&builder.clone().build_blocking().unwrap(), 1) == expected);
        let model = always_speculating(builder);
        for batch_size in [1, 6] {
            assert!(outputs(&model, batch_size) == expected);
        }
        let stats = model.stats();
        assert_eq!(stats.preemptions > 0, is_cramped, "{stats:?}");
        assert!(stats.accepted_guesses < stats.guessed_tokens, "{stats:?}");
        assert!(stats.accepted_guesses as f64 >= least_accepted * stats.generated_tokens as f64, "{stats:?}");
    }
}

#[test]
fn a_rejected_draft_token_never_reaches_the_prefix_cache() {
    let folder = Tiny::named("llama").folder();
    let model = always_speculating(builder(&folder));
    let cold = builder(&folder).with_prefix_cache_n(None).build_blocking().unwrap();
    let mut tokens = reference_tokens(7).repeat(20);
    for position in (30..tokens.len()).step_by(11) {
        tokens[position] = position as u32;
    }
    model.send_completion_request(Recording::default().request(&tokens, 15)).unwrap();
    let stats = model.stats();
    assert!(stats.accepted_guesses > 20 && stats.guessed_tokens > stats.accepted_guesses + 20, "{stats:?}");
    assert!(logits(&model, &tokens) == logits(&cold, &tokens));
    // All but the last, partial block came from the cache.
    assert_eq!(model.stats().computed_tokens - stats.computed_tokens, tokens.len() as u64 % 16);
}

#[test]
fn the_models_own_distribution_is_kept_when_an_unrelated_model_drafts() {
    const DRAWS: usize = 4000;
    let folder = Tiny::named("llama").folder();
    let unrelated = Tiny::named("qwen2").folder();
    let model = always_speculating(builder(&folder).with_draft_model(unrelated.path().display()));
    // Four tokens are allowed, so that the draft model is often right and often wrong.
    let allowed = CompletionRequest::from_tokens([9])
        .set_sampler_temperature(2.0)
        .set_sampler_topp(1.0)
        .set_sampler_max_len(3);
    let allowed = allowed.set_sampler_logits_bias((4..263).map(|token| (token, f32::NEG_INFINITY)).collect());
    let mut counts = [[0.0; 4]; 4];
    for response in
        model.send_completion_batch((0..DRAWS).map(|seed| allowed.clone().set_sampler_seed(seed as u64)))
    {
        let tokens = response.unwrap().choices.remove(0).token_ids;
        counts[tokens[0] as usize][tokens[1] as usize] += 1.0;
    }
    let stats = model.stats();
    assert!((DRAWS / 4..DRAWS * 9 / 10).contains(&(stats.accepted_guesses as usize)), "{stats:?}");
    let mut chi_squared = 0.0;
    for (first, counts) in (0..).zip(counts) {
        let weights: Vec<f32> =
            logits(&model, &[9, first])[..4].iter().map(|logit| (logit / 2.0).exp()).collect();
        for (count, weight) in counts.iter().zip(&weights) {
            let expected = counts.iter().sum::<f32>() * weight / weights.iter().sum::<f32>();
            chi_squared += (count - expected).powi(2) / expected;
        }
    }
    // Twelve degrees of freedom pass this one time in a thousand.
    assert!(chi_squared < 32.9, "{chi_squared}");
}

#[test]
fn a_draft_that_cannot_be_used_is_refused() {
    let tiny = Tiny::named("llama");
    let mut vocabulary = byte_vocabulary();
    vocabulary["tokens"].as_array_mut().unwrap().swap(70, 71);
    let folder = tiny.folder();
    let other = tiny
        .gguf(DType::F16)
        .unwrap()
        .with("tokenizer.ggml.tokens", vocabulary["tokens"].take())
        .save(&folder, "other.gguf");
    let with_draft = builder(&folder).with_draft_model(other.display());
    assert_fails(with_draft.clone().build_blocking(), "their token 70 differs");
    assert_fails(with_draft.with_speculation(Speculation::Off).build_blocking(), "`draft_model`");
    assert_fails(builder(&folder).with_speculative_gamma(0).build_blocking(), "`gamma`");
}
