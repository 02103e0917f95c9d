//! The tools that the engine runs itself.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use hanzo_engine::{
    BlockingModel, Choice, FinishReason, RequestBuilder, TextMessageRole as Role, Tool, ToolCallResponse,
    ToolChoice, Toolbox,
};
use serde_json::{Value, json};

use super::support::{Tiny, assert_fails, builder, bytes, scripted};

#[derive(serde::Deserialize)]
struct Pair {
    a: i32,
    b: i32,
}

fn adding_toolbox() -> Toolbox {
    Toolbox::new().with_callback(Tool::new("add"), |Pair { a, b }| Ok((a + b).to_string()))
}

pub fn call(name: &str, arguments: Value) -> String {
    format!(r#"<tool_call>{{"name": "{name}", "arguments": {arguments}}}</tool_call>"#)
}

/// A chat in which the model says each of these in turn.
pub fn chat_that_says(turns: &[&str]) -> RequestBuilder {
    let script = Vec::from_iter(turns.iter().flat_map(|turn| [bytes(turn), vec![Tiny::END]].concat()));
    scripted(RequestBuilder::new().add_message(Role::User, "hello"), &script)
}

/// Each byte is a token, so the usual context has no room for long results.
pub fn model_with_long_context() -> BlockingModel {
    builder(&Tiny::named("llama").with("max_position_embeddings", 4096).folder()).build_blocking().unwrap()
}

pub fn answer(model: &BlockingModel, request: RequestBuilder) -> Choice {
    model.send_chat_request(request).unwrap().choices.remove(0)
}

fn outputs(choice: &Choice) -> Vec<(&str, bool)> {
    choice.message.tool_runs.iter().map(|run| (&*run.output, run.is_error)).collect()
}

#[test]
fn the_model_is_given_each_result_and_the_caller_one_answer() {
    let model =
        builder(&Tiny::named("llama").folder()).with_toolbox(adding_toolbox()).build_blocking().unwrap();
    let first = format!(
        "Adding.{}{}",
        call("add", json!({"a": 1000, "b": 234})),
        call("add", json!({"a": 5, "b": 6}))
    );
    let turns = [&first[..], &call("add", json!({"a": 1234, "b": 11})), "It is 1245."];
    let seen = Arc::new(Mutex::new(Vec::new()));
    let context = Arc::clone(&seen);
    let request =
        chat_that_says(&turns).add_logits_processor(Arc::new(move |_: &mut [f32], tokens: &[u32]| {
            *context.lock().unwrap() = tokens.to_vec();
            Ok(())
        }));
    let response = model.send_chat_request(request).unwrap();
    let choice = &response.choices[0];
    assert_eq!(outputs(choice), [("1234", false), ("11", false), ("1245", false)]);
    assert_eq!(choice.message.content.as_deref(), Some("Adding.\n\nIt is 1245."));
    assert_eq!((choice.finish_reason, &choice.message.tool_calls), (FinishReason::Stop, &None));
    assert_eq!(response.usage.completion_tokens, turns.concat().len() + turns.len());
    assert!(response.usage.cached_tokens > response.usage.prompt_tokens / 3, "{:?}", response.usage);
    let prompt = model.detokenize(&seen.lock().unwrap(), false).unwrap();
    assert!(
        ["1234", "11", "1245"].iter().all(|text| prompt.contains(&format!("<tool_response>\n{text}\n"))),
        "{prompt}"
    );
}

#[test]
fn whatever_goes_wrong_is_told_to_the_model() {
    let (_release, held) = flume::bounded::<()>(0);
    let toolbox = adding_toolbox()
        .with_callback(Tool::new("fail"), |_: Value| Err("the shelf is empty".into()))
        .with_callback(Tool::new("panic"), |_: Value| panic!("on purpose"))
        .with_callback(Tool::new("long"), |_: Value| Ok("é".repeat(100_000)));
    let late = Toolbox::new()
        .with_callback(Tool::new("wait"), move |_: Value| Ok(held.recv().map(|()| "".into())?));
    let model = model_with_long_context();
    for (toolbox, name, words) in [
        (&toolbox, "fail", "Error: the shelf is empty"),
        (&toolbox, "panic", "it panicked: on purpose"),
        (&toolbox, "add", "missing field `a`"),
        (&toolbox, "divide", "there is no tool `divide`; there are add, fail"),
        (&toolbox, "long", "é\n[The rest was cut"),
        (&late.with_timeout(Duration::from_millis(20)), "wait", "no answer within 0.02 s"),
    ] {
        let choice =
            answer(&model, chat_that_says(&[&call(name, json!({})), "Sorry."]).with_toolbox(toolbox.clone()));
        let [(output, is_error)] = outputs(&choice)[..] else { panic!("{choice:?}") };
        assert!(output.contains(words) && is_error == (name != "long"), "{output}");
        assert_eq!(choice.message.content.as_deref(), Some("Sorry."));
    }
}

#[test]
fn a_vetoed_call_does_not_run() {
    let ran = Arc::new(Mutex::new(Vec::new()));
    let record = Arc::clone(&ran);
    let toolbox = Toolbox::new()
        .with_callback(Tool::new("erase"), move |file: Value| {
            record.lock().unwrap().push(file);
            Ok("erased".into())
        })
        .with_approval(|call| {
            if call.function.arguments.contains("diary") { Err("not that".into()) } else { Ok(()) }
        });
    let calls = ["diary", "scrap"].map(|file| call("erase", json!({"file": file}))).concat();
    let choice = answer(&Tiny::model(), chat_that_says(&[&calls, "Done."]).with_toolbox(toolbox));
    assert_eq!(outputs(&choice), [("Error: the call was refused: not that", true), ("erased", false)]);
    assert_eq!(*ran.lock().unwrap(), [json!({"file": "scrap"})]);
}

#[test]
fn rounds_and_tokens_are_limited() {
    let model = Tiny::model();
    let again = call("add", json!({"a": 1, "b": 1}));
    let request = || chat_that_says(&[&again[..]; 5]).with_toolbox(adding_toolbox());
    assert_eq!(outputs(&answer(&model, request().with_toolbox(Toolbox::new().with_max_rounds(2)))).len(), 2);
    let choice = answer(&model, request().set_sampler_max_len(again.len() + 6));
    assert_eq!((outputs(&choice).len(), choice.token_ids.len()), (1, again.len() + 6));
    assert_eq!(choice.finish_reason, FinishReason::Length);
    assert!(outputs(&answer(&model, request().set_tool_choice(ToolChoice::None))).is_empty());
    assert_fails(
        model.send_chat_request(request().set_sampler_n_choices(2)),
        "must be 1 when the engine runs tools",
    );
}

#[test]
fn a_call_to_one_of_the_callers_tools_ends_the_answer() {
    let turns = [&call("add", json!({"a": 1, "b": 2}))[..], &call("ring", json!({"times": 3}))];
    let choice = answer(
        &Tiny::model(),
        chat_that_says(&turns).with_toolbox(adding_toolbox()).set_tools(vec![Tool::new("ring")]),
    );
    assert_eq!((outputs(&choice), choice.finish_reason), (vec![("3", false)], FinishReason::ToolCalls));
    let calls = choice.message.tool_calls.unwrap();
    assert_eq!(calls, [ToolCallResponse::new(&calls[0].id, "ring", r#"{"times":3}"#)]);
}

#[test]
fn a_tool_may_use_the_same_model() {
    let model = Tiny::model();
    let inner = model.clone();
    let toolbox = Toolbox::new().with_callback(Tool::new("ask"), move |_: Value| {
        Ok(answer(&inner, chat_that_says(&["Nine."])).message.content.unwrap())
    });
    let choice = answer(&model, chat_that_says(&[&call("ask", json!({})), "So."]).with_toolbox(toolbox));
    assert_eq!(outputs(&choice), [("Nine.", false)]);
}

#[test]
fn dropping_the_stream_ends_the_loop_while_a_tool_runs() {
    let (started, has_started) = flume::unbounded();
    let (_release, held) = flume::bounded::<()>(0);
    let (alive, is_alive) = flume::bounded::<()>(0);
    let toolbox = Toolbox::new()
        .with_callback(Tool::new("wait"), move |_: Value| {
            Ok(started.send(()).map(|()| format!("{:?}", held.recv()))?)
        })
        .with_approval(move |_| Ok(_ = alive.is_full()))
        .with_timeout(Duration::MAX);
    let stream = Tiny::model()
        .stream_chat_request(chat_that_says(&[&call("wait", json!({})), "So."]).with_toolbox(toolbox));
    has_started.recv().unwrap();
    drop(stream);
    assert_eq!(is_alive.recv_timeout(Duration::from_secs(60)), Err(flume::RecvTimeoutError::Disconnected));
}

#[cfg(feature = "mcp")]
#[test]
fn a_wrong_mcp_config_says_what_is_wrong() {
    let server = |entry: Value| json!({"mcpServers": {"files": entry}}).to_string();
    for (text, words) in [
        ("{".into(), "JSON is damaged"),
        ("{}".into(), "must have `mcpServers` or `servers`"),
        (server(json!({})), "in the server `files`: it must have either a `command`"),
        (server(json!({"command": "a", "args": "b"})), "args: invalid type"),
        (server(json!({"type": "sse", "url": "http://localhost"})), "transport `sse` is not supported"),
        (server(json!({"command": "${HANZO_NOT_SET}"})), "HANZO_NOT_SET is not set"),
        (server(json!({"command": "hanzo-absent-program"})), "cannot start `hanzo-absent-program`"),
    ] {
        assert_fails(text.parse().and_then(|config| Toolbox::new().with_mcp_client_blocking(config)), words);
    }
}

#[cfg(feature = "openai")]
#[test]
fn the_store_keeps_the_responses_that_were_used_last() {
    use futures_util::StreamExt;
    use hanzo_engine::openai::{Event, ResponseStore, ResponsesRequest, parse};

    let model = pollster::block_on(builder(&Tiny::named("llama").folder()).build()).unwrap();
    let respond = |store: &ResponseStore| {
        let request: ResponsesRequest =
            parse(br#"{"input": "a", "max_output_tokens": 1, "temperature": 0}"#).unwrap();
        let events: Vec<_> =
            pollster::block_on(async { request.send(&model, "m", store).await.unwrap().collect().await });
        let Some(Ok(Event::Json(json))) = events.last() else { panic!("{events:?}") };
        (serde_json::from_str::<Value>(json).unwrap()["id"].as_str().unwrap().to_owned(), json.len())
    };
    let store = ResponseStore::new(respond(&ResponseStore::new(0)).1 * 3);
    let first = respond(&store).0;
    let second = respond(&store).0;
    store.get(&first).unwrap();
    let third = respond(&store).0;
    assert_eq!([first, second, third].map(|id| store.get(&id).is_ok()), [true, false, true]);
}
