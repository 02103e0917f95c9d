//! Several choices, prompt logprobs, truncation, and sharing models by name.

mod failures;
mod fairness;

use std::sync::Arc;

use futures::FutureExt;
use futures::executor::block_on;
use hanzo_engine::{
    CompletionRequest, FinishReason, ModelRegistry, RequestBuilder, Response, TextMessageRole as Role,
};

use super::support::{Tiny, assert_fails, builder, logits, reference_tokens};

#[test]
fn several_choices_differ_unless_greedy_and_the_first_is_the_lone_one() {
    let model = Tiny::model();
    let request =
        CompletionRequest::new("abc").set_sampler_max_len(9).set_sampler_ignore_eos(true).set_sampler_seed(1);
    let ids = |request| {
        let choices = model.send_completion_request(request).unwrap().choices;
        Vec::from_iter(choices.into_iter().map(|choice| choice.token_ids))
    };
    let three = ids(request.clone().set_sampler_n_choices(3));
    assert!(three[0] == ids(request.clone())[0] && three[0] != three[1] && three[1] != three[2]);
    let greedy = request.set_deterministic_sampler();
    assert_eq!(
        ids(greedy.clone().set_sampler_n_choices(2)),
        [ids(greedy.clone()), ids(greedy.clone())].concat()
    );
    let usage = model.send_completion_request(greedy.set_sampler_n_choices(3)).unwrap().usage;
    assert_eq!((usage.prompt_tokens, usage.completion_tokens, usage.total_tokens), (3, 27, 30));
}

#[test]
fn a_prompt_is_scored_as_it_would_have_been_generated() {
    let folder = Tiny::named("llama").folder();
    let tokens = reference_tokens(60);
    let model = builder(&folder).with_prefill_chunk(13).build_blocking().unwrap();
    let expected = (1..60).map(|len| {
        let logits = logits(&model, &tokens[..len]);
        logits[tokens[len] as usize] - logits.iter().map(|logit| logit.exp()).sum::<f32>().ln()
    });
    let expected: Vec<_> = expected.collect();
    let request =
        CompletionRequest::from_tokens(&*tokens).return_prompt_logprobs(true).set_sampler_max_len(0);
    let response = model.send_completion_request(request).unwrap();
    assert_eq!(
        (response.usage.completion_tokens, response.choices[0].finish_reason),
        (0, FinishReason::Length)
    );
    let scores = response.prompt_logprobs.unwrap();
    assert_eq!(Vec::from_iter(scores.iter().map(|entry| entry.chosen.token)), tokens[1..]);
    assert!(
        scores.iter().zip(expected).all(|(entry, expected)| (entry.chosen.logprob - expected).abs() < 1e-4)
    );
}

#[test]
fn a_prompt_is_scored_once_for_all_its_choices() {
    let request = CompletionRequest::from_tokens(reference_tokens(321))
        .return_prompt_logprobs(true)
        .set_sampler_max_len(1);
    let alone = Tiny::model().send_completion_request(request.clone()).unwrap().prompt_logprobs;
    assert_eq!(alone.as_ref().map(Vec::len), Some(320));

    let model = Tiny::model();
    let chunks = Vec::from_iter(model.stream_completion_request(request.set_sampler_n_choices(8)).unwrap());
    assert_eq!(chunks.len(), 8);
    for chunk in chunks {
        assert!(matches!(chunk, Response::CompletionChunk(chunk) if chunk.prompt_logprobs == alone));
    }
    // Each later choice computes only the last token, for its logits.
    assert_eq!(model.stats().computed_tokens, 321 + 7);
}

#[test]
fn truncation_keeps_the_instructions_and_the_latest_turns() {
    let template = "{% for m in messages %}{{ m.content }}{% endfor %}";
    let model = builder(&Tiny::named("llama").folder())
        .with_chat_template(template)
        .with_context_length(40)
        .build_blocking()
        .unwrap();
    let prompt = |chat: RequestBuilder| {
        let stream =
            block_on((*model).stream_chat_request(chat.with_truncate_sequence(true).set_sampler_max_len(10)))
                .unwrap();
        model.detokenize(stream.prompt_token_ids(), false).unwrap()
    };
    let turn = |chat: RequestBuilder, n| {
        chat.add_message(Role::User, format!("ask {n}.")).add_message(Role::Assistant, "answer")
    };
    let chat = (1..=9)
        .fold(RequestBuilder::new().add_message(Role::System, "rule:"), turn)
        .add_message(Role::User, "last");
    assert_fails(model.send_chat_request(chat.clone()), "the prompt is too long: it has 117 tokens");
    assert_eq!(prompt(chat), "rule:ask 9.answerlast");
    let long = format!("<{}>", "x".repeat(100));
    assert_eq!(prompt(RequestBuilder::new().add_message(Role::User, long)), format!("<{}>", "x".repeat(28)));
}

#[test]
fn a_registry_finds_models_and_unloading_waits_for_their_requests() {
    let (models, found) =
        (ModelRegistry::new(), |models: &ModelRegistry, name| models.get(name).map(|(name, _)| name));
    models.insert("first", Tiny::model().into()).unwrap();
    assert_eq!(found(&models, "anything").unwrap(), "first");
    assert_fails(block_on(models.unload("anything")), "use one of first");
    models.insert("second", Tiny::model().into()).unwrap();
    assert_fails(models.insert("second", Tiny::model().into()), "loaded already");
    assert_eq!(["default", "second"].map(|name| found(&models, name).unwrap()), ["first", "second"]);
    assert_fails(found(&models, "anything"), "use one of first, second");

    let request = CompletionRequest::new("a").set_sampler_max_len(50).set_sampler_ignore_eos(true);
    let stream = block_on(models.get("first").unwrap().1.stream_completion_request(request)).unwrap();
    let mut unloading = Box::pin(models.unload("first"));
    assert!((&mut unloading).now_or_never().is_none());
    assert_eq!(found(&models, "default").unwrap(), "second");
    assert_eq!(block_on(stream.into_completion_response()).unwrap().usage.completion_tokens, 50);
    assert_eq!(block_on(unloading).unwrap(), "first");
}

#[test]
fn a_request_that_is_dropped_while_queued_or_in_prefill_stops_within_a_step() {
    let model = builder(&Tiny::named("llama").folder())
        .with_speculation(hanzo_engine::Speculation::Off)
        .with_max_num_seqs(2)
        .with_prefill_chunk(10)
        .build_blocking()
        .unwrap();
    // The first request's hook holds the engine at the end of each step.
    let (arrive, arrivals) = flume::unbounded();
    let (proceed, permits) = flume::unbounded();
    let pace = CompletionRequest::new("a").set_sampler_max_len(5).set_sampler_ignore_eos(true);
    let pace = pace.add_logits_processor(Arc::new(move |_: &mut [f32], _: &[u32]| {
        Ok(arrive.send(()).map(|()| permits.recv())??)
    }));
    let paced = model.stream_completion_request(pace).unwrap();
    arrivals.recv().unwrap();
    let others = [(); 2].map(|()| {
        model.stream_completion_request(CompletionRequest::from_tokens(reference_tokens(500))).unwrap()
    });
    proceed.send(()).unwrap();
    arrivals.recv().unwrap();
    assert_eq!((model.stats().running, model.stats().waiting), (2, 1));
    drop(others);
    for _ in 0..4 {
        proceed.send(()).unwrap();
    }
    assert_eq!(paced.filter(|item| item.text().is_ok()).count(), 5);
    let stats = model.stats();
    assert_eq!(
        (stats.computed_tokens, stats.generated_tokens, stats.running, stats.cache_used_bytes),
        (15, 5, 0, 0)
    );
}
