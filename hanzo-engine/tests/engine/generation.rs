//! Streams, stops, batches, cancellation and failures, on scripted output.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hanzo_engine::{
    BlockingModel, CompletionRequest, FinishReason, Request, RequestBuilder, Response, StopTokens,
    TextMessageRole, Tool,
};

use super::support::{Tiny, assert_fails, builder, bytes, bytes_allocated_by, reference_tokens, scripted};

fn chat() -> RequestBuilder {
    RequestBuilder::new().add_message(TextMessageRole::User, "hello")
}

/// The streamed chunks and the finish reason, once they are seen to agree with the whole answer.
fn stream(model: &BlockingModel, request: RequestBuilder, script: &[u32]) -> (Vec<String>, FinishReason) {
    let items: Vec<_> = model.stream_chat_request(scripted(request.clone(), script)).unwrap().collect();
    let chunks: Vec<_> = items.iter().map(|item| item.text().unwrap().to_owned()).collect();
    let Some(Response::Chunk(last)) = items.last() else { panic!("the stream ends with {:?}", items.last()) };
    let whole = model.send_chat_request(scripted(request, script)).unwrap();
    assert_eq!(whole.choices[0].message.content, Some(chunks.concat()));
    assert_eq!(last.choices[0].finish_reason, Some(whole.choices[0].finish_reason));
    assert_eq!(last.usage.unwrap().total_tokens, whole.usage.total_tokens);
    (chunks, whole.choices[0].finish_reason)
}

#[test]
fn a_character_is_streamed_only_when_whole() {
    let model = Tiny::model();
    let owl = bytes("🦉");
    assert_eq!(stream(&model, chat(), &owl).0, ["", "", "", "🦉"]);
    assert_eq!(
        stream(&model, chat(), &owl[..2]),
        (vec![String::new(), "\u{fffd}".into()], FinishReason::Length)
    );
}

#[test]
fn a_stop_string_never_leaks_and_held_text_is_not_lost() {
    let model = Tiny::model();
    let request = chat().set_sampler_stop_toks(StopTokens::Seqs(vec!["#END".into()]));
    for (script, text) in
        [(bytes("go #END x"), "go "), ([bytes("go #E"), vec![Tiny::END, 97]].concat(), "go #E")]
    {
        let (chunks, reason) = stream(&model, request.clone(), &script);
        assert_eq!((chunks.concat().as_str(), reason), (text, FinishReason::Stop));
    }
}

#[test]
fn stop_strings_apply_to_the_answer_and_not_to_the_reasoning() {
    let model = Tiny::with_template("{{ messages[0].content }}<think>\n");
    let script = bytes("Hm. Peru.\nYes.</think>\n\nLima. It is\nby the sea");
    for (stop, answer) in [(".", "Lima"), ("\n", "Lima. It is"), ("</think>", "")] {
        let request = chat().set_sampler_stop_toks(StopTokens::Seqs(vec![stop.into()]));
        let choice = model.send_chat_request(scripted(request, &script)).unwrap().choices.remove(0);
        assert_eq!(choice.message.reasoning_content.as_deref(), Some("Hm. Peru.\nYes."));
        assert_eq!(choice.message.content.as_deref(), Some(answer));
        assert_eq!((choice.finish_reason, choice.stop_sequence.as_deref()), (FinishReason::Stop, Some(stop)));
    }
}

#[test]
fn nothing_stops_an_output_that_is_below_its_minimum_length() {
    let model = Tiny::model();
    // The model would rather end, then write the stop token `b`, then write `a`.
    let eager_to_end = chat()
        .set_deterministic_sampler()
        .set_sampler_logits_bias([(Tiny::END, 300.0), (98, 200.0), (97, 100.0)].into())
        .set_sampler_stop_toks(StopTokens::Ids(vec![98]));
    for min_len in [0, 1, 20] {
        let response = model.send_chat_request(eager_to_end.clone().set_sampler_min_len(min_len)).unwrap();
        assert_eq!(response.choices[0].token_ids, [vec![97; min_len], vec![Tiny::END]].concat());
    }

    let request = chat().set_sampler_stop_toks(StopTokens::Seqs(vec!["##".into()]));
    for (min_len, text) in [(2, "a"), (3, "a##b"), (5, "a##b"), (6, "a##b##c")] {
        let (chunks, _) = stream(&model, request.clone().set_sampler_min_len(min_len), &bytes("a##b##c"));
        assert_eq!(chunks.concat(), text, "with a minimum of {min_len}");
    }
    assert_fails(
        model.send_chat_request(chat().set_sampler_min_len(3).set_sampler_max_len(2)),
        "`min_tokens`",
    );
}

#[test]
fn stop_tokens_end_the_output_and_end_tokens_can_be_ignored() {
    let model = Tiny::model();
    let script = [97, Tiny::PLAN, Tiny::END, 98, 99, 100];
    let text = |request| stream(&model, request, &script).0.concat();
    assert_eq!(text(chat()), "a<plan>");
    assert_eq!(text(chat().set_sampler_ignore_eos(true)), "a<plan>bcd");
    assert_eq!(
        text(chat().set_sampler_ignore_eos(true).set_sampler_stop_toks(StopTokens::Ids(vec![99]))),
        "a<plan>b"
    );
}

#[test]
fn the_context_limits_the_prompt_and_the_output() {
    let model = builder(&Tiny::named("llama").folder()).with_context_length(40).build_blocking().unwrap();
    let send = |len| {
        model.send_completion_request(
            CompletionRequest::from_tokens(vec![7; len]).set_sampler_ignore_eos(true),
        )
    };
    let response = send(33).unwrap();
    assert_eq!(
        (response.usage.completion_tokens, response.choices[0].finish_reason),
        (7, FinishReason::Length)
    );
    assert_fails(send(40), "the prompt is too long: it has 40 tokens");
    // Tokenizing stops before the end of these.
    let long = "a ".repeat(50_000);
    assert_fails(model.send_completion_request(long.as_str()), "it has over");
    assert_fails(model.chat(long), "it has over");
    assert_fails(
        model.send_completion_request("a".repeat(50 << 20)),
        "the prompt is too long: it has over 65536 tokens",
    );
}

#[test]
fn a_chat_that_cannot_be_tokenized_is_refused_before_it_is_rendered() {
    let model = Tiny::model();
    let huge = "a".repeat(9 << 20);
    let short = || RequestBuilder::new().add_message(TextMessageRole::User, "a");
    let in_many_messages =
        (0..9).fold(short(), |chat, _| chat.add_message(TextMessageRole::User, &huge[..1 << 20]));
    assert_fails(model.send_chat_request(in_many_messages.clone()), "the prompt is too long: it has over");

    let in_a_tool = short().set_tools(vec![Tool::new("tool").with_description(&huge)]);
    let in_a_variable = short().set_template_variable("documents", vec![huge]);
    for chat in [in_many_messages.clone(), in_a_tool, in_a_variable] {
        let (outcome, bytes) = bytes_allocated_by(|| model.apply_chat_template(chat));
        assert_fails(outcome, "over 8 MiB of text");
        assert!(bytes < 1 << 20, "{bytes}");
    }

    // Truncation still drops such old turns.
    let recent = in_many_messages.add_message(TextMessageRole::User, "a").with_truncate_sequence(true);
    assert!(model.send_chat_request(recent.set_sampler_max_len(1)).unwrap().usage.prompt_tokens < 100);
}

#[test]
fn a_repeated_prefix_is_reported_as_cached() {
    let folder = Tiny::named("llama").folder();
    for (sequences, cached) in [(Some(16), 96), (None, 0)] {
        let model = builder(&folder).with_prefix_cache_n(sequences).build_blocking().unwrap();
        let cached_tokens = [100, 120].map(|len| {
            let request = CompletionRequest::from_tokens(reference_tokens(len)).set_sampler_max_len(1);
            model.send_completion_request(request).unwrap().usage.cached_tokens
        });
        assert_eq!(cached_tokens, [0, cached]);
    }
}

#[test]
fn many_short_requests_evict_a_long_prompt_only_under_a_cap() {
    let folder = Tiny::named("llama").folder();
    for (builder, cached) in [(builder(&folder), 496), (builder(&folder).with_prefix_cache_n(Some(4)), 0)] {
        let model = builder.build_blocking().unwrap();
        let cached_tokens = |tokens: Vec<u32>| {
            let request = CompletionRequest::from_tokens(tokens).set_sampler_max_len(1);
            model.send_completion_request(request).unwrap().usage.cached_tokens
        };
        cached_tokens(reference_tokens(500));
        for token in 0..40 {
            cached_tokens(vec![token; 33]);
        }
        assert_eq!(cached_tokens(reference_tokens(500)), cached);
    }
}

#[test]
fn one_failure_in_a_batch_leaves_the_others_whole_and_in_order() {
    let failing = |panics: bool| {
        CompletionRequest::new("a").add_logits_processor(Arc::new(move |_: &mut [f32], _: &[u32]| {
            assert!(!panics, "a bug in the hook");
            Err("the hook gave up".into())
        }))
    };
    let says = |text| scripted(CompletionRequest::new("a"), &bytes(text));
    let requests =
        [says("first"), failing(true), CompletionRequest::from_tokens([263]), failing(false), says("last")];
    let [first, panicked, invalid, refused, last] =
        Tiny::model().send_completion_batch(requests).try_into().unwrap();
    assert_eq!([first, last].map(|response| response.unwrap().choices.remove(0).text), ["first", "last"]);
    assert_fails(panicked, "a bug in the hook");
    assert_fails(invalid, "263");
    assert_fails(refused, "the hook gave up");
}

#[test]
fn dropping_a_stream_cancels_its_request() {
    let model = builder(&Tiny::named("llama").folder()).with_max_num_seqs(1).build_blocking().unwrap();
    let steps = Arc::new(AtomicUsize::new(0));
    let (proceed, permits) = flume::unbounded();
    let counter = Arc::clone(&steps);
    let request = chat().set_sampler_ignore_eos(true).add_logits_processor(Arc::new(
        move |_: &mut [f32], _: &[u32]| {
            counter.fetch_add(1, Ordering::Relaxed);
            let _ = permits.recv();
            Ok(())
        },
    ));
    let mut stream = model.stream_chat_request(request).unwrap();
    proceed.send(()).unwrap();
    stream.next().unwrap();
    drop((stream, proceed));
    model.send_chat_request(chat().set_sampler_max_len(1)).unwrap();
    assert!(steps.load(Ordering::Relaxed) <= 2);
}

#[test]
fn options_out_of_range_are_refused_by_name() {
    let model = Tiny::model();
    for (request, name) in [
        (chat().set_sampler_temperature(-1.0), "temperature"),
        (chat().set_sampler_temperature(f64::NAN), "temperature"),
        (chat().set_sampler_topp(1.5), "top_p"),
        (chat().set_sampler_minp(-0.1), "min_p"),
        (chat().set_sampler_repetition_penalty(0.0), "repetition_penalty"),
        (chat().set_sampler_frequency_penalty(f32::INFINITY), "frequency_penalty"),
        (chat().set_sampler_logits_bias([(263, 1.0)].into()), "logit_bias"),
        (chat().set_sampler_logits_bias((0..263).map(|id| (id, f32::NEG_INFINITY)).collect()), "logit_bias"),
        (chat().set_sampler_n_choices(0), "n"),
        (chat().set_sampler_stop_toks(StopTokens::Seqs(vec![String::new()])), "stop"),
        (Request::default(), "messages"),
    ] {
        assert_fails(model.send_chat_request(request), &format!("`{name}`"));
    }
    assert_fails(model.send_completion_request(""), "`prompt`");
}
