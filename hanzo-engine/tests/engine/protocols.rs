//! OpenAI's and Anthropic's JSON, from the request to the prompt and the events.

use std::path::Path;

use futures::executor::block_on;
use futures::{FutureExt, StreamExt};
use hanzo_engine::anthropic::MessagesRequest;
use hanzo_engine::openai::{
    ApiError, ChatRequest, ClassifyRequest, EmbeddingsRequest, Event, Reply, RerankRequest, ResponseStore,
    ResponsesRequest, TextRequest, memory_needed, parse,
};
use hanzo_engine::{BlockingModel, Constraint, ModelBuilder};
use hanzo_engine_text::chat_template::source_for_tekken;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::support::{Tiny, builder, expected, items};

const GENERATING_ROUTES: [&str; 4] = ["chat", "completions", "responses", "messages"];

/// Parses `base` with `fields` added.
fn request<T: DeserializeOwned>(mut base: Value, fields: &Value) -> Result<T, ApiError> {
    base.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    parse(base.to_string().as_bytes())
}

/// A small body that both the chat and the Messages routes take.
fn hello() -> Value {
    json!({"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4})
}

/// Sends a small request with `fields` added, to one of the [`GENERATING_ROUTES`].
fn start(model: &BlockingModel, route: &str, fields: &Value) -> Result<Reply, ApiError> {
    match route {
        "chat" => block_on(request::<ChatRequest>(hello(), fields)?.send(model, "tiny")),
        "messages" => block_on(request::<MessagesRequest>(hello(), fields)?.send(model, "tiny")),
        "completions" => {
            let request: TextRequest = request(json!({"prompt": "hello", "max_tokens": 4}), fields)?;
            block_on(request.send(model, "tiny"))
        }
        _ => {
            let request: ResponsesRequest = request(json!({"input": "hello", "max_tokens": 4}), fields)?;
            block_on(request.send(model, "tiny", &ResponseStore::default()))
        }
    }
}

fn event_json(event: Result<Event, ApiError>) -> Option<Value> {
    let (Event::Json(json) | Event::Named { json, .. }) = event.unwrap() else { return None };
    serde_json::from_str(&json).ok()
}

fn documents(reply: Reply) -> Vec<Value> {
    block_on(reply.collect::<Vec<_>>()).into_iter().filter_map(event_json).collect()
}

fn whole_response(model: &BlockingModel, route: &str, fields: Value) -> Value {
    documents(start(model, route, &fields).unwrap()).remove(0)
}

fn chat_prompt(model: &BlockingModel, fields: &Value) -> String {
    model.apply_chat_template(request::<ChatRequest>(hello(), fields).unwrap().to_chat().unwrap()).unwrap()
}

fn messages_prompt(model: &BlockingModel, fields: &Value) -> String {
    model
        .apply_chat_template(request::<MessagesRequest>(hello(), fields).unwrap().to_chat().unwrap())
        .unwrap()
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, ApiError>, param: &str, words: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("`{param}` was accepted"));
    assert_eq!((error.status(), error.param()), (400, Some(param)), "{error}");
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn other_servers_fields_are_refused_with_our_spelling_unless_they_change_nothing() {
    let model = Tiny::model();
    for route in GENERATING_ROUTES {
        for (name, value, ours) in [
            ("json_schema", json!({}), "`response_format`"),
            ("guided_choice", json!(["a", "b"]), "`grammar`"),
            ("structured_outputs", json!({"regex": "a"}), "`grammar`"),
            ("repeat_penalty", json!(1.1), "`repetition_penalty`"),
            ("n_predict", json!(3), "`max_tokens`"),
            ("mirostat", json!(2), "`top_p`"),
            ("truncate_prompt_tokens", json!(-1), "`truncate_sequence`"),
        ] {
            assert_refused(start(&model, route, &json!({name: value})), name, ours);
        }
        let harmless = json!({
            "repeat_penalty": 1.0, "mirostat": 0, "mirostat_tau": 5, "guided_json": null, "bad_words": [],
            "skip_special_tokens": true, "cache_prompt": true, "user": "a", "n": 1,
        });
        assert!(start(&model, route, &harmless).is_ok(), "{route}");
        assert_refused(start(&model, route, &json!({"top_p": "all"})), "top_p", "invalid type");
    }
    assert_refused(start(&model, "responses", &json!({"n": 2})), "n", "one answer");
    assert_refused(
        start(&model, "messages", &json!({"enable_thinking": false})),
        "enable_thinking",
        "`thinking`",
    );
    assert_refused(start(&model, "completions", &json!({"n_predict": -1})), "n_predict", "`max_tokens`");
    assert!(start(&model, "chat", &json!({"n_predict": -1})).is_ok());
}

#[test]
fn every_neutral_value_of_a_foreign_field_is_json() {
    for json in hanzo_engine_protocol::all_neutral_values() {
        assert!(serde_json::from_str::<Value>(json).is_ok(), "{json}");
    }
}

#[test]
fn the_fields_of_the_sdks_that_would_change_the_output_are_refused() {
    let model = Tiny::model();
    let moderation = json!({"model": "omni-moderation-latest"});
    for (route, name, value, advice) in [
        ("chat", "moderation", moderation.clone(), "/v1/classify"),
        ("responses", "moderation", moderation, "/v1/classify"),
        ("messages", "compaction", json!({"type": "summarize"}), "shorten `messages`"),
        ("messages", "thread", json!({"type": "continue", "previous_message_id": "a"}), "the whole chat"),
        ("messages", "resumption", json!({"type": "enabled", "token": "a"}), "continued"),
    ] {
        assert_refused(start(&model, route, &json!({name: value})), name, advice);
    }
    let prewarm = json!({"prompt_cache_options": {"prewarm": true}});
    assert_refused(start(&model, "responses", &prewarm), "prompt_cache_options.prewarm", "cached");
    assert!(start(&model, "responses", &json!({"prompt_cache_options": {"ttl": "30m"}})).is_ok());
    let harmless = json!({"thread": {"type": "create"}, "resumption": {"type": "enabled"}, "speed": "fast"});
    assert!(start(&model, "messages", &harmless).is_ok());
}

#[test]
fn sampling_options_are_read_from_the_json_that_clients_send() {
    let params =
        |fields: Value| request::<ChatRequest>(hello(), &fields).unwrap().to_chat().unwrap().sampling;
    let given = params(json!({
        "top_k": -1, "seed": -1, "stop": ["a", ""], "logit_bias": {"7": -100, "8": 1.5}, "presence_penalty": 0.5,
        "grammar": {"type": "regex", "value": "a+"}, "adapters": [], "stop_strings": ["b"], "prompt_logits_observer": 1,
    }));
    assert_eq!((given.top_k, given.seed, given.presence_penalty), (Some(0), Some(u64::MAX), 0.5));
    assert_eq!(given.stop_strings, ["a"]);
    assert_eq!(given.logit_bias, [(7, f32::NEG_INFINITY), (8, 1.5)].into());
    assert_eq!(given.constraint, Constraint::Regex("a+".into()));
    assert_eq!(given.adapters, Some(Vec::new()));
    assert_eq!(params(json!({"stop": "a"})).stop_strings, ["a"]);

    let nulls = params(json!({"stop": null, "grammar": null, "ignore_eos": null, "min_tokens": null}));
    assert_eq!(format!("{nulls:?}"), format!("{:?}", params(json!({}))));

    let with_default_adapter = |fields: Value| {
        let request: ChatRequest = request(hello(), &fields).unwrap();
        request.with_default_adapter("a").to_chat().unwrap().sampling.adapters.unwrap()
    };
    assert_eq!(with_default_adapter(json!({"adapters": null})), ["a"]);
    assert_eq!(with_default_adapter(json!({"adapters": ["b"]})), ["b"]);
}

#[test]
fn a_bad_sampling_option_is_named_on_every_route() {
    let model = Tiny::model();
    for route in GENERATING_ROUTES {
        for (fields, param, reason) in [
            (json!({"temperature": 2.5}), "temperature", "between 0 and 2"),
            (json!({"top_k": -2}), "top_k", "between -1 and 2147483647"),
            (json!({"seed": 1e21}), "seed", "an integer between"),
            (json!({"stop": [1]}), "stop", "a string or a list of strings"),
            (json!({"stop_token_ids": [1, "a"]}), "stop_token_ids[1]", "invalid type"),
            (json!({"logit_bias": {"owl": 1}}), "logit_bias", "`owl` is not a token id"),
            (json!({"logit_bias": {"1": 101}}), "logit_bias", "between -100 and 100"),
            (json!({"grammar": {"type": "ebnf", "value": "a"}}), "grammar.type", "unknown variant"),
            (json!({"grammar": 1}), "grammar", "a string of GBNF"),
            (json!({"grammar": "root ::= a"}), "grammar", "`a` is not defined"),
            (json!({"thinking_budget_tokens": -2}), "thinking_budget_tokens", "-1 for no limit"),
            (json!({"grammar": {"type": "regex"}}), "grammar.value", "it is required"),
        ] {
            assert_refused(start(&model, route, &fields), param, reason);
        }
    }
}

#[test]
fn the_schema_of_each_generating_route_has_the_sampling_options() {
    let options = schemars::schema_for!(hanzo_engine_core::request::SamplingParams).to_value();
    let options = options["properties"].as_object().unwrap();
    assert!(options.contains_key("stop") && options.contains_key("grammar"));
    assert!(!options.contains_key("stop_strings") && !options.contains_key("logits_processors"));
    for (schema, required) in [
        (schemars::schema_for!(ChatRequest), json!(["messages"])),
        (schemars::schema_for!(TextRequest), json!(["prompt"])),
        (schemars::schema_for!(ResponsesRequest), Value::Null),
        (schemars::schema_for!(MessagesRequest), json!(["messages"])),
    ] {
        let schema = schema.to_value();
        for (name, option) in options {
            assert_eq!(schema["properties"][name], *option, "{name}");
        }
        assert_eq!(schema["required"], required);
        assert!(schema["description"].as_str().unwrap().starts_with("The body of"));
    }
}

#[cfg(feature = "audio")]
#[test]
fn the_text_of_a_form_is_compared_with_neutral_values_by_its_meaning() {
    let transcribe = |name: &str, text: &str| {
        let parts = [("file".to_owned(), Vec::new()), (name.to_owned(), text.into())];
        hanzo_engine::openai::AudioTranscriptionRequest::from_form(parts)?.to_request()
    };
    for (name, text) in [("stream", "False"), ("top_p", "1.0"), ("vad", "0"), ("chunking_strategy", "auto")] {
        assert!(transcribe(name, text).is_ok(), "{name}");
    }
    assert_refused(transcribe("stream", "true"), "stream", "whole");
    assert_refused(transcribe("top_p", "nan"), "top_p", "`temperature`");
    assert_refused(
        transcribe("chunking_strategy[type]", "server_vad"),
        "chunking_strategy",
        "voice detector",
    );
    assert_eq!(transcribe("seed", "-1").unwrap().seed, u64::MAX);
    assert_refused(transcribe("seed", "one"), "seed", "invalid type");
}

#[test]
fn a_bad_body_is_named_by_its_path() {
    let chat = |body: &str| parse::<ChatRequest>(body.as_bytes());
    assert_refused(chat("{}"), "messages", "it is required");
    assert_refused(chat(r#"{"messages": [{"content": "a"}]}"#), "messages[0].role", "it is required");
    assert_refused(chat(r#"{"messages": [{"role": "owl"}]}"#), "messages[0].role", "unknown variant");
    assert_refused(chat(r#"{"messages": ["#), "messages", "not valid JSON");
    assert_refused(chat(r#"{"temperature": 1e999}"#), "temperature", "out of range");
}

#[test]
fn a_system_message_is_cleared_at_the_next_user_message_if_it_asks() {
    let model = Tiny::with_template("{% for m in messages %}{{ m.content }}{% endfor %}");
    let message = |role: &str, text: &str| json!({"role": role, "content": text});
    let note = |text: &str| json!({"role": "system", "content": text, "clear_at": "next_user_message"});
    let messages =
        [message("user", "a"), note("X"), message("assistant", "b"), message("user", "c"), note("Y")];
    let prompt = messages_prompt(&model, &json!({"messages": messages}));
    assert!(!prompt.contains('X') && prompt.contains('Y'), "{prompt}");
}

#[test]
fn a_response_can_be_shown_only_the_reasoning_of_its_own_turn() {
    let model =
        Tiny::with_template("{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}");
    let input = json!([
        {"role": "user", "content": "a"},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "XYZ"}]},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]);
    let prompt_tokens = |context: &str| {
        let response =
            whole_response(&model, "responses", json!({"input": input, "reasoning": {"context": context}}));
        response["usage"]["input_tokens"].clone()
    };
    assert_eq!(prompt_tokens("all_turns"), model.tokenize("aXYZbc", false).unwrap().len());
    assert_eq!(prompt_tokens("current_turn"), model.tokenize("abc", false).unwrap().len());
}

#[test]
fn min_tokens_and_stop_token_ids_decide_where_an_answer_ends() {
    let model = Tiny::model();
    let ends_after = |min_tokens: usize| {
        let fields = json!({"logit_bias": {"97": 100}, "stop_token_ids": [97], "min_tokens": min_tokens});
        let response = whole_response(&model, "chat", fields);
        assert_eq!(response["choices"][0]["finish_reason"], "stop");
        response["usage"]["completion_tokens"].as_u64().unwrap()
    };
    assert_eq!(ends_after(2), ends_after(0) + 2);
}

#[test]
fn the_schema_of_a_json_object_format_is_kept() {
    let schema = json!({"type": "object", "required": ["a"]});
    let fields = json!({"response_format": {"type": "json_object", "schema": schema}});
    let chat = request::<ChatRequest>(hello(), &fields).unwrap().to_chat().unwrap();
    assert_eq!(chat.sampling.constraint, Constraint::JsonSchema(schema));
}

#[test]
fn a_last_message_is_continued_as_in_transformers() {
    for case in items(&expected("prompts")["continued"]) {
        let model = Tiny::with_template(case["template"].as_str().unwrap());
        let messages = json!({"messages": case["messages"]});
        assert_eq!(messages_prompt(&model, &messages), case["prompt"]);
        assert!(chat_prompt(&model, &messages).ends_with("</s><assistant>"));
        let fields = json!({"messages": case["messages"], "continue_final_message": true, "add_generation_prompt": false});
        assert_eq!(chat_prompt(&model, &fields), case["prompt"]);
    }
    let model = Tiny::model();
    let name = "continue_final_message";
    assert_refused(start(&model, "chat", &json!({name: true})), name, "of the assistant");
    assert_refused(
        start(&model, "chat", &json!({"add_generation_prompt": false})),
        "add_generation_prompt",
        name,
    );
}

#[test]
fn tekken_models_are_shown_tools_as_in_mistral_common() {
    let expected = expected("prompts");
    for case in items(&expected["tekken"]) {
        let file = json!({"config": {"version": case["version"]}}).to_string();
        let model = Tiny::with_template(&source_for_tekken(Path::new("tekken.json"), &file).unwrap());
        assert_eq!(chat_prompt(&model, &expected["chat"]), case["prompt"], "{}", case["version"]);
    }
}

#[test]
fn old_thinking_is_cleared_as_asked() {
    let model =
        Tiny::with_template("{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}");
    let user = json!({"role": "user", "content": "?"});
    let thought =
        |text: &str| json!({"role": "assistant", "content": [{"type": "thinking", "thinking": text}]});
    let messages = json!([user, thought("A"), user, thought("B"), user, thought("C"), user]);
    let with_edit = |edit: Value| json!({"messages": messages, "context_management": {"edits": [edit]}});
    for (keep, prompt) in [
        (json!("all"), "?A?B?C?"),
        (json!({"type": "thinking_turns", "value": 2}), "??B?C?"),
        (Value::Null, "???C?"),
    ] {
        let fields = with_edit(json!({"type": "clear_thinking_20251015", "keep": keep}));
        assert_eq!(messages_prompt(&model, &fields), prompt);
    }
    let compact = with_edit(json!({"type": "compact_20260112"}));
    assert_refused(start(&model, "messages", &compact), "context_management.edits[0].type", "shorten");
}

#[test]
fn half_of_a_surrogate_pair_is_a_replacement_character() {
    let model = Tiny::with_template(
        "{# <tool_call> #}{{ tools }}{% for m in messages %}{{ m.content }}{% for call in m.tool_calls %}\
         {{ call.function.arguments | tojson }}{% endfor %}{% endfor %}",
    );
    let body = br#"{"messages": [{"role": "user", "content": "a\ud83d"},
        {"role": "assistant", "function_call": {"name": "f", "arguments": "{\"b\": \"\\ude00\"}"}}]}"#;
    let prompt = model.apply_chat_template(parse::<ChatRequest>(body).unwrap().to_chat().unwrap()).unwrap();
    assert!(prompt.ends_with("a\u{fffd}{\"b\": \"\u{fffd}\"}"), "{prompt}");
}

#[test]
fn a_prompt_that_is_too_long_says_so_as_each_client_expects() {
    let model = Tiny::model();
    let long = "a".repeat(model.context_length());
    let chat = json!({"messages": [{"role": "user", "content": long}]});
    for (route, fields) in [
        ("chat", chat.clone()),
        ("messages", chat),
        ("completions", json!({"prompt": long})),
        ("responses", json!({"input": long})),
    ] {
        let error = start(&model, route, &fields).unwrap_err();
        assert_eq!((error.status(), error.code()), (400, Some("context_length_exceeded")));
        assert!(error.to_string().contains("prompt is too long"), "{error}");
        assert!(route == "messages" || error.to_string().contains("This model's maximum context length is"));
    }
    let events = documents(start(&model, "responses", &json!({"input": long, "stream": true})).unwrap());
    let (first, last) = (&events[0], events.last().unwrap());
    assert_eq!([&first["type"], &last["type"]], ["response.created", "response.failed"]);
    assert_eq!(last["response"]["error"]["code"], "context_length_exceeded");
}

#[test]
fn a_silent_stream_has_heartbeats_in_its_own_api() {
    let model = builder(&Tiny::named("llama").folder()).build_blocking().unwrap();
    for (route, heartbeat) in [("responses", "response.in_progress"), ("messages", "ping")] {
        // A request whose logits processor waits holds up the engine, and so all others.
        let (gate, held) = flume::bounded::<()>(0);
        let waits = move |_: &mut [f32], _: &[u32]| {
            while held.recv().is_ok() {}
            Ok(())
        };
        let blocker =
            hanzo_engine::CompletionRequest::new("a").add_logits_processor(std::sync::Arc::new(waits));
        let _blocker = model.stream_completion_request(blocker.set_sampler_max_len(1)).unwrap();
        gate.send(()).unwrap();

        let mut reply = start(&model, route, &json!({"stream": true})).unwrap();
        let mut events = Vec::new();
        while let Some(event) = reply.next().now_or_never() {
            events.extend(event_json(event.unwrap()));
        }
        assert!(reply.request_heartbeat());
        events.extend(event_json(reply.next().now_or_never().unwrap().unwrap()));
        assert_eq!(events.last().unwrap()["type"], heartbeat);
        assert!(reply.next().now_or_never().is_none());
        drop(gate);
        events.extend(documents(reply));
        assert!(
            route == "messages" || events.iter().zip(0..).all(|(event, at)| event["sequence_number"] == at)
        );
    }
    assert!(!start(&model, "chat", &json!({"stream": true})).unwrap().request_heartbeat());
}

#[test]
fn what_a_request_names_in_the_store_counts_towards_its_memory() {
    let (model, store) = (Tiny::model(), ResponseStore::default());
    let fields = json!({"max_tokens": 4, "logit_bias": {"97": 100}});
    let first: ResponsesRequest = request(json!({"input": "a".repeat(100)}), &fields).unwrap();
    let first = documents(block_on(first.send(&model, "tiny", &store)).unwrap()).remove(0);
    let needed =
        |body: Value| request::<ResponsesRequest>(body, &fields).unwrap().stored_memory_needed(&store);
    let reference = json!({"type": "item_reference", "id": first["output"][0]["id"]});
    let item = memory_needed(first["output"][0].to_string().as_bytes()).unwrap();
    assert_eq!(needed(json!({"input": vec![reference; 50]})), 50 * item);
    assert!(needed(json!({"previous_response_id": first["id"]})) > item + 100);
    assert_eq!(needed(json!({"input": "a"})), 0);
}

fn pooling_model(name: &str) -> BlockingModel {
    let folder = Tiny::of("readers", name).folder();
    ModelBuilder::new(folder.path().display()).with_threads(1).with_force_cpu().build_blocking().unwrap()
}

#[test]
fn token_ids_are_embedded_only_if_they_are_said_to_be_the_models() {
    let model = pooling_model("bert-mean");
    let embed = |fields: Value| {
        let request: EmbeddingsRequest = request(json!({"input": "a"}), &fields)?;
        block_on(request.send(&model, "tiny")).map(|response| json!(response)["data"].take())
    };
    let ids = model.tokenize("a", true).unwrap();
    for input in [json!(ids), json!([ids])] {
        assert_refused(embed(json!({"input": input})), "input", "`check_embedding_ctx_length=False`");
        assert_eq!(
            embed(json!({"input": input, "model_token_ids": true})).unwrap(),
            embed(json!({})).unwrap()
        );
    }
    assert_refused(embed(json!({"input": "a ".repeat(5000)})), "input", "truncate_sequence");
    assert_refused(embed(json!({"input_type": "query"})), "input_type", "`prompt_name`");
    assert_refused(embed(json!({"embedding_types": ["int8"]})), "embedding_types", "floats");
    assert!(embed(json!({"embedding_types": ["float"]})).is_ok());
}

#[test]
fn a_long_document_is_cut_to_be_ranked() {
    let model = pooling_model("bert-reranker");
    let rerank = |document: &str, fields: Value| {
        let request: RerankRequest = request(json!({"query": "a", "documents": [document]}), &fields)?;
        block_on(request.send(&model, "tiny")).map(|response| json!(response))
    };
    let long = "b c d ".repeat(5000);
    let usage = &rerank(&long, json!({})).unwrap()["usage"];
    assert_eq!([&usage["prompt_tokens"], &usage["truncated_inputs"]], [model.context_length(), 1]);
    assert_refused(rerank(&long, json!({"truncate_sequence": false})), "documents", "truncate_sequence");

    let tokens = model.tokenize("b c", false).unwrap().len();
    let cut = rerank(&long, json!({"max_tokens_per_doc": tokens})).unwrap();
    assert_eq!(cut["results"], rerank("b c", json!({})).unwrap()["results"]);
    assert_eq!(cut["usage"]["truncated_inputs"], 1);

    assert_refused(rerank("b", json!({"top_k": 1})), "top_k", "`top_n`");
    let raw: ClassifyRequest = request(json!({"input": "a"}), &json!({"use_activation": false})).unwrap();
    assert_refused(block_on(raw.send(&model, "tiny")), "use_activation", "raw");
}
