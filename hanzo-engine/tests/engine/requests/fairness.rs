//! One request cannot keep another waiting. Waits are counted in steps.

use std::sync::Arc;

use flume::Sender;
use hanzo_engine::{BlockingModel, CompletionRequest, ModelStats, Request};

use crate::support::{Tiny, builder, reference_tokens};

/// Holds the engine, so that the requests that follow all arrive before one step, until the result is dropped.
fn hold(model: &BlockingModel) -> Sender<()> {
    let (release, released) = flume::bounded(0);
    model.between_steps(move |_| _ = released.recv()).unwrap();
    release
}

/// Sends the model's stats each time that the request samples a token.
fn watched<Input>(
    model: &BlockingModel,
    request: Request<Input>,
) -> (Request<Input>, flume::Receiver<ModelStats>) {
    let model = model.clone();
    let (sender, stats) = flume::unbounded();
    let request = request.set_sampler_ignore_eos(true).add_logits_processor(Arc::new(
        move |_: &mut [f32], _: &[u32]| {
            let _ = sender.send(model.stats());
            Ok(())
        },
    ));
    (request, stats)
}

#[test]
fn a_short_request_is_in_the_first_step_behind_a_long_prompt_or_many_choices() {
    let folder = Tiny::named("llama").folder();
    for ahead in [
        CompletionRequest::from_tokens(reference_tokens(900)),
        CompletionRequest::new("abc").set_sampler_n_choices(128).set_sampler_ignore_eos(true),
    ] {
        let model = builder(&folder).build_blocking().unwrap();
        let (short, stats) = watched(&model, CompletionRequest::new("hi").set_sampler_max_len(1));
        let held = hold(&model);
        let _streams = [ahead, short].map(|request| model.stream_completion_request(request).unwrap());
        drop(held);
        // Stats are published before a step is computed.
        assert_eq!(stats.recv().unwrap().computed_tokens, 0);
    }
}

#[cfg(feature = "grammar")]
#[test]
fn a_stream_goes_on_while_another_waits_for_its_token_bitmask_and_neither_changes() {
    let model = crate::speculation::always_speculating(builder(&Tiny::named("llama").folder()));
    let plain = CompletionRequest::new("abc")
        .set_sampler_seed(1)
        .set_sampler_ignore_eos(true)
        .set_sampler_max_len(40);
    let mut constrained = CompletionRequest::new("abcabd".repeat(4))
        .set_sampler_seed(2)
        .set_constraint(hanzo_engine::Constraint::Regex("(ab[cd]){12}".into()));
    let tokens_of = |request| model.send_completion_request(request).unwrap().choices.remove(0).token_ids;
    let expected = [tokens_of(plain.clone()), tokens_of(constrained.clone())];

    let (permit, permits) = flume::unbounded();
    constrained.sampling.mask_permits = Some(permits);
    let held = hold(&model);
    let [constrained, plain_stream] = [constrained, plain.clone()]
        .map(|request| futures::executor::block_on((*model).stream_completion_request(request)).unwrap());
    drop(held);
    let gather = |stream: hanzo_engine::Stream| {
        futures::executor::block_on(stream.into_completion_response()).unwrap().choices.remove(0).token_ids
    };
    assert_eq!(gather(plain_stream), expected[0]);
    // The constrained request has not got beyond its first token bitmask, and new requests are still served.
    assert_eq!(model.stats().running, 1);
    assert_eq!(tokens_of(plain), expected[0]);
    assert_eq!(model.stats().running, 1);
    drop(permit);
    assert_eq!(gather(constrained), expected[1]);
}

#[cfg(feature = "vision")]
#[test]
fn a_stream_has_a_step_before_each_encoder_layer_and_the_image_gives_the_same_logits() {
    use hanzo_engine::{RequestBuilder, Speculation, TextMessageRole, VisionMessages};

    use crate::support::{Recording, scripted};
    use crate::vision::{load, noise, run, vision_builder};

    let tiny = Tiny::of("vision", "idefics3");
    let layers = tiny.config["vision_config"]["num_hidden_layers"].as_u64().unwrap() as usize;
    let model = vision_builder(&tiny.folder()).with_speculation(Speculation::Off).build_blocking().unwrap();
    let chat = VisionMessages::new().add_image_message(TextMessageRole::User, "What?", [noise(90, 70)]);
    let (stream, stats) = watched(&model, CompletionRequest::new("abc").set_sampler_max_len(200));
    let recording = Recording::default();
    let question = scripted(recording.of(RequestBuilder::from(chat.clone())), &[1, 2]);

    let held = hold(&model);
    let streams =
        [model.stream_completion_request(stream).unwrap(), model.stream_chat_request(question).unwrap()];
    drop(held);
    assert!(streams.into_iter().flatten().all(|item| item.text().is_ok()));
    assert!(recording.rows() == run(&load("idefics3"), chat, &[1, 2]).0);

    let items_at_each_token = Vec::from_iter(stats.try_iter().map(|stats| stats.encoded_tiles));
    assert!(model.stats().encoded_tiles > 2 && layers > 1);
    for item in 0..model.stats().encoded_tiles {
        let tokens = items_at_each_token.iter().filter(|&&encoded| encoded == item).count();
        assert!(tokens > layers, "{tokens} tokens while item {item} was encoded");
    }
}
