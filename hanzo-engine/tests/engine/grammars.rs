//! Constrained output from a model whose weights are noise, so that only the grammar can make it valid.

mod gbnf;
mod masks;
mod memory;

use std::sync::Arc;

use hanzo_engine::{
    BlockingModel, Choice, CompletionRequest, Constraint, FinishReason, RequestBuilder, TextMessageRole,
    Tool, ToolChoice,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::support::{Tiny, assert_fails, bytes, scripted};
use super::tool_parser::book;
use super::tool_parser::samples::{self, HARMONY, HERMES, QWEN_XML, Sample};

fn ask() -> RequestBuilder {
    RequestBuilder::new()
        .add_message(TextMessageRole::User, "hello")
        .set_sampler_max_len(600)
        .set_sampler_seed(3)
}

/// Tilts the model towards the characters that close things, the earlier ones more.
fn preferring(request: RequestBuilder, characters: &str) -> RequestBuilder {
    let tokens = [vec![Tiny::END], bytes(characters)].concat();
    request.set_sampler_logits_bias(
        tokens.into_iter().rev().zip(2u8..).map(|(token, rank)| (token, 10.0 * f32::from(rank))).collect(),
    )
}

fn answer(model: &BlockingModel, request: RequestBuilder) -> Choice {
    model.send_chat_request(request).unwrap().choices.remove(0)
}

fn json_answer(model: &BlockingModel, request: RequestBuilder, schema: Value) -> Value {
    let choice = answer(model, request.set_constraint(Constraint::JsonSchema(schema)));
    assert_eq!(choice.finish_reason, FinishReason::Stop, "{choice:?}");
    serde_json::from_str(&choice.message.content.unwrap()).unwrap()
}

fn object(properties: Value) -> Value {
    let required: Vec<_> = properties.as_object().unwrap().keys().collect();
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

fn model_with(sample: Sample) -> BlockingModel {
    Tiny::with_template(&sample.template())
}

#[test]
fn each_kind_of_grammar_holds_chats_and_completions() {
    let model = Tiny::model();
    let lark = "start: \"é\" DIGIT~3\nDIGIT: /[0-9]/";
    let listed =
        json!({"grammars": [{"lark_grammar": "start: @code"}, {"name": "code", "lark_grammar": lark}]});
    for constraint in
        [Constraint::Regex("é[0-9]{3}".into()), Constraint::Lark(lark.into()), Constraint::Llguidance(listed)]
    {
        let chat = answer(&model, ask().set_constraint(constraint.clone()));
        let raw = model
            .send_completion_request(
                CompletionRequest::new("a").set_constraint(constraint).set_sampler_n_choices(3),
            )
            .unwrap();
        let texts = raw.choices.into_iter().map(|choice| (choice.text, choice.finish_reason));
        for (text, reason) in texts.chain([(chat.message.content.unwrap(), chat.finish_reason)]) {
            let digits = text.strip_prefix('é').unwrap();
            assert!(
                digits.len() == 3 && digits.parse::<u32>().is_ok() && reason == FinishReason::Stop,
                "{text}"
            );
        }
    }
}

#[test]
fn the_model_may_end_only_where_the_grammar_can() {
    let model = Tiny::model();
    let request = preferring(ask(), "").set_constraint(Constraint::Regex("a{3,9}".into()));
    assert_eq!(answer(&model, request.clone()).message.content.unwrap(), "aaa");
    assert_eq!(answer(&model, request.set_sampler_ignore_eos(true)).message.content.unwrap(), "a".repeat(9));
    assert_eq!(
        answer(&model, ask().set_constraint(Constraint::Regex(String::new()))).message.content.unwrap(),
        ""
    );
}

#[test]
fn a_rust_type_with_nested_and_recursive_parts_is_generated() {
    #[derive(Debug, Deserialize, schemars::JsonSchema)]
    struct Route {
        #[schemars(length(min = 2))]
        stops: Vec<Stop>,
        detour: Option<Box<Route>>,
    }
    #[derive(Debug, Deserialize, schemars::JsonSchema)]
    struct Stop {
        platform: u8,
        fare: f32,
        delay: i64,
    }
    let model = Tiny::model();
    let route: Route = model.generate_structured(preferring(ask(), "n]},\"7")).unwrap();
    assert!(route.stops.len() == 2 && route.detour.is_none());
    assert_eq!((route.stops[1].platform, route.stops[1].fare, route.stops[1].delay), (7, 7.0, 7));
    assert_fails(model.generate_structured::<Route>(ask().set_sampler_max_len(3)), "ended with `length`");
}

#[test]
fn a_cycle_with_no_way_out_is_refused_before_any_token() {
    let model = Tiny::model();
    let reference = json!({"$ref": "#/$defs/knot"});
    for definition in [
        reference.clone(),
        object(json!({"next": reference})),
        json!({"anyOf": [reference]}),
        json!({"type": "array", "items": reference, "minItems": 1}),
    ] {
        let schema = json!({"$defs": {"knot": definition}, "$ref": "#/$defs/knot"});
        assert_fails(
            model.stream_chat_request(ask().set_constraint(Constraint::JsonSchema(schema))),
            "`#/$defs/knot`",
        );
    }
    let tree = object(json!({"branches": {"type": "array", "items": {"$ref": "#"}}}));
    assert_eq!(json_answer(&model, preferring(ask(), "]"), tree), json!({"branches": []}));
}

#[test]
fn a_model_that_prefers_white_space_still_finishes() {
    let model = Tiny::model();
    for characters in ["\n", " ", "\n \t", "\t\r\n"] {
        let request = preferring(ask(), characters).set_sampler_max_len(200);
        assert!(
            json_answer(&model, request, object(json!({"open": {"type": "boolean"}})))["open"].is_boolean()
        );
    }
}

#[test]
fn reasoning_is_free_and_the_answer_is_not() {
    let schema = object(json!({"legs": {"type": "integer", "minimum": 0, "maximum": 99}}));
    for (template, thought) in [
        (HERMES.template_ending("<think>\n"), "four, {surely}?</think>"),
        (HERMES.template() + "{# </think> #}", "<think>four, {surely}?</think>"),
        (HARMONY.template(), "<|channel|>analysis<|message|>four, {surely}?<|end|>"),
    ] {
        let model = Tiny::with_template(&template);
        let script = std::sync::Mutex::new(thought.bytes());
        let request = ask().add_logits_processor(Arc::new(move |logits: &mut [f32], _: &[u32]| {
            if let Some(byte) = script.lock().unwrap().next() {
                logits[byte as usize] = 1000.0;
            }
            Ok(())
        }));
        let message = answer(&model, request.set_constraint(Constraint::JsonSchema(schema.clone()))).message;
        assert_eq!(message.reasoning_content.unwrap(), "four, {surely}?");
        assert!(serde_json::from_str::<Value>(&message.content.unwrap()).unwrap()["legs"].is_u64());
    }
}

#[test]
fn every_format_can_be_enforced_and_allows_what_its_model_writes() {
    let small = object(
        json!({"floor": {"type": "integer", "minimum": 1, "maximum": 9}, "way": {"enum": ["up", "down"]}}),
    );
    let tools = vec![book(), Tool::new("lift").with_parameters(small)];
    for sample in samples::all() {
        let written = sample.text;
        let model = model_with(sample);
        let request = ask().set_tools(tools.clone());
        for choice in [ToolChoice::Required, ToolChoice::Named("book".into())] {
            let script = [bytes(written), vec![Tiny::END]].concat();
            let choice = answer(&model, scripted(request.clone().set_tool_choice(choice), &script));
            let arguments = &choice.message.tool_calls.expect(written)[0].function.arguments;
            assert_eq!(
                serde_json::from_str::<Value>(arguments).unwrap(),
                json!({"room": "00750", "guests": 12})
            );
        }
        // Harmony may think first, which noise would never finish.
        let request = request.set_sampler_logits_bias([(u32::from(b'a'), -50.0)].into());
        let choice = answer(
            &model,
            request.set_deterministic_sampler().set_tool_choice(ToolChoice::Named("lift".into())),
        );
        let calls = choice.message.tool_calls.expect(sample.text);
        let reason = choice.finish_reason;
        let arguments: Value = serde_json::from_str(&calls[0].function.arguments).unwrap();
        assert!(
            calls.len() == 1 && calls[0].function.name == "lift" && reason == FinishReason::ToolCalls,
            "{written}"
        );
        assert!(
            arguments["floor"].is_u64() && ["up", "down"].contains(&arguments["way"].as_str().unwrap()),
            "{arguments}"
        );
    }
}

#[test]
fn every_format_holds_the_input_of_a_tool_to_its_grammar() {
    let grammar = Constraint::Lark(r#"start: "<\"" /[0-9]{3}/ "\\\n" /[a-c]/~2"#.into());
    let request = ask()
        .set_tools(vec![book(), Tool::new("write").with_text_input(grammar)])
        .set_tool_choice(ToolChoice::Named("write".into()))
        // Harmony may think first, which noise would never finish.
        .set_sampler_logits_bias([(u32::from(b'a'), -50.0)].into());
    let shape = regex_automata::meta::Regex::new("^<\"[0-9]{3}\\\\\n[a-c]{2}$").unwrap();
    for sample in samples::all() {
        let calls = answer(&model_with(sample), request.clone()).message.tool_calls.expect(sample.text);
        let arguments: Value = serde_json::from_str(&calls[0].function.arguments).unwrap();
        assert!(shape.is_match(arguments["input"].as_str().unwrap()), "{}: {arguments}", sample.text);
    }
}

#[test]
fn a_strict_tool_binds_only_once_a_call_is_opened() {
    let model = model_with(HERMES);
    let request = ask().set_tools(vec![book().with_strict(true)]);
    let say = |text: &str| {
        model.send_chat_request(scripted(request.clone(), &[bytes(text), vec![Tiny::END]].concat()))
    };
    assert_eq!(say("No need <at> all.").unwrap().choices[0].finish_reason, FinishReason::Stop);
    assert_eq!(
        say(&format!("One moment. {}", HERMES.text)).unwrap().choices[0].finish_reason,
        FinishReason::ToolCalls
    );
    assert_fails(say(&HERMES.text.replace("12", "true")), "the grammar must leave");
}

#[test]
fn ninety_tools_of_real_sizes_are_accepted() {
    let mut tools: Vec<_> = (0..87).map(|index| Tool { name: format!("book_{index}"), ..book() }).collect();
    let long = object(json!({"note": object(json!({"text": {"type": "string", "maxLength": 50_000}}))}));
    let pattern = object(json!({"code": {"type": "string", "pattern": "[A-Z]{2}"}}));
    tools.extend(
        [("empty", json!({"type": "object", "properties": {}})), ("long", long), ("pattern", pattern)]
            .map(|(name, schema)| Tool::new(name).with_parameters(schema)),
    );
    for sample in [HERMES, QWEN_XML] {
        let request = preferring(ask(), "e}").set_tools(tools.clone()).set_tool_choice(ToolChoice::Required);
        let call = answer(&model_with(sample), request).message.tool_calls.unwrap().remove(0).function;
        assert_eq!(
            (call.name.as_str(), call.arguments.replace(char::is_whitespace, "")),
            ("empty", "{}".into())
        );
    }
    let odd =
        Tool::new("odd").with_parameters(object(json!({"set": {"type": "array", "uniqueItems": true}})));
    let model = model_with(HERMES);
    let request = ask().set_tool_choice(ToolChoice::Required);
    assert!(model.stream_chat_request(request.clone().set_tools(vec![book(), odd.clone()])).is_ok());
    for words in ["the tool `odd`", "uniqueItems"] {
        assert_fails(
            model.stream_chat_request(request.clone().set_tools(vec![book(), odd.clone().with_strict(true)])),
            words,
        );
    }
}

#[test]
fn a_broken_or_huge_grammar_is_an_error_and_never_a_crash() {
    let model = Tiny::model();
    let send = |constraint| model.send_chat_request(ask().set_sampler_max_len(2).set_constraint(constraint));
    for constraint in [
        Constraint::Regex("(".into()),
        Constraint::Regex("a?".repeat(20_000)),
        Constraint::JsonSchema(
            json!({"properties": Value::from_iter((0..8000).map(|key| (key.to_string(), true)))}),
        ),
        Constraint::Regex("(".repeat(50_000)),
        Constraint::Regex("a".repeat(300_000)),
        Constraint::Lark("start: missing".into()),
        Constraint::Lark(format!("start: {}", "(".repeat(50_000))),
        Constraint::Lark("start: start".into()),
        Constraint::JsonSchema(json!({"type": "walrus"})),
        Constraint::JsonSchema(json!({"$ref": "#/nowhere"})),
        Constraint::JsonSchema(json!({"type": "integer", "minimum": 2, "maximum": 1})),
        Constraint::JsonSchema(json!(7)),
        Constraint::Llguidance(json!({"grammars": []})),
    ] {
        assert_fails(send(constraint), "invalid `grammar`");
    }
    let chain = |name: &str| {
        (0..14_000).map(|index| format!("{name}{index}: {name}{}\n", index + 1)).collect::<String>()
    };
    for name in ["r", "T"] {
        let outcome = send(Constraint::Lark(format!("start: {name}0\n{}{name}14000: \"x\"", chain(name))));
        assert_eq!(outcome.unwrap().choices[0].message.content.as_deref(), Some("x"));
    }
}
