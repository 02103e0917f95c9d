//! The reasoning parser and the tool parser, on text in each model family's own format.

mod round_trip;
pub(super) mod samples;
mod sections;

use hanzo_engine::{TextMessages, Tool};
use hanzo_engine_text::ChatRenderer;
use hanzo_engine_text::chat_template::ChatTemplate;
use hanzo_engine_text::tool_parser::{Origin, OutputParser, Vocabulary};
use serde_json::{Map, Value, json};

use self::samples::{
    BUILT_IN, DERIVED, GEMMA, GLM, HARMONY, HERMES, LLAMA, MISTRAL, MISTRAL_LIST, PYTHON, QWEN_XML,
};

#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
}

impl Reply {
    fn of(mut parser: OutputParser, pieces: &[impl AsRef<str>]) -> Self {
        let mut reply = Self::default();
        for (index, piece) in pieces.iter().enumerate() {
            let delta = parser.push(piece.as_ref(), index + 1 == pieces.len());
            reply.reasoning.extend(delta.reasoning_content);
            reply.content.extend(delta.content);
            for call in delta.tool_calls {
                reply.calls.extend(call.name.map(|name| (name, String::new())));
                reply.calls[call.index].1 += &call.arguments;
            }
        }
        reply
    }

    fn parsed_calls(&self) -> Vec<(String, Value)> {
        let parse = |json: &String| serde_json::from_str(json).unwrap_or_else(|_| json.as_str().into());
        self.calls.iter().map(|(name, arguments)| (name.clone(), parse(arguments))).collect()
    }
}

pub(super) fn renderer(template: &str) -> ChatRenderer {
    let vocabulary = Vocabulary { tokenizer: None, end_tokens: &["<|im_end|>".into()] };
    ChatRenderer::new(Ok(ChatTemplate::new(template).unwrap()), Map::new(), vocabulary)
}

pub(super) fn book() -> Tool {
    let room = json!({"type": "string"});
    let properties =
        json!({"room": room, "guests": {"type": "integer"}, "extras": {"$ref": "#/$defs/extras"}});
    let extras = json!({"type": "array", "items": {"enum": ["cot", "view"]}, "maxItems": 2});
    Tool::new("book").with_parameters(json!({"type": "object", "properties": properties, "required": ["room", "guests"], "$defs": {"extras": extras}}))
}

pub(super) const ARGUMENTS: &str = r#"{"room": "00750", "guests": 12}"#;

/// Parses `text` whole, a character at a time, and cut in two at every place. They must all agree.
#[track_caller]
fn parse(template: &str, prompt: &str, text: &str) -> Reply {
    let syntax = renderer(&format!("{template}{{# <think> #}}")).syntax;
    let chat = TextMessages { tools: vec![book()], ..TextMessages::new() };
    let run = |pieces: Vec<&str>| Reply::of(OutputParser::new(&syntax, &chat, prompt).unwrap(), &pieces);
    let whole = run(vec![text]);
    assert_eq!(run(text.split("").collect()), whole, "a character at a time: {text:?}");
    for (first, second) in text.char_indices().map(|(at, _)| text.split_at(at)) {
        assert_eq!(run(vec![first, second]), whole, "{first:?} then {second:?}");
    }
    whole
}

fn reply(reasoning: &str, content: &str, calls: &[&str]) -> Reply {
    let calls = calls.iter().map(|&arguments| ("book".into(), arguments.into())).collect();
    Reply { reasoning: reasoning.into(), content: content.into(), calls }
}

#[test]
fn a_format_is_built_in_only_if_its_template_renders_no_calls() {
    let origin = |template: String| renderer(&template).syntax.tool_call_format().map(|format| format.origin);
    for sample in DERIVED {
        assert_eq!(
            origin(sample.template() + "{# <tool_call> #}").unwrap(),
            Origin::Derived,
            "{}",
            sample.call
        );
    }
    for sample in BUILT_IN {
        let expected = if sample == HARMONY { Origin::Harmony } else { Origin::BuiltIn };
        assert_eq!(origin(sample.template()).unwrap(), expected, "{}", sample.call);
    }
}

#[test]
fn every_format_gives_the_same_call_however_it_is_laid_out() {
    for sample in samples::all().filter(|&sample| sample != HARMONY) {
        let (template, call) = (&sample.template(), sample.text);
        let arguments = if sample == GEMMA { r#"{"guests": 12, "room": "00750"}"# } else { ARGUMENTS };
        for (text, expected) in [
            (call.into(), reply("", "", &[arguments])),
            (call.replace(">\n", ">").replace("\n<", "<"), reply("", "", &[arguments])),
            (format!("One moment.\n\n{call}\n"), reply("", "One moment.", &[arguments])),
            (format!("{call}\n{call} Done."), reply("", "Done.", &[arguments; 2])),
            (format!("<think>\nhmm\n</think>\n\n{call}"), reply("hmm", "", &[arguments])),
        ] {
            assert_eq!(parse(template, "", &text), expected, "{text}");
        }
        // Only a tag can announce a call inside reasoning.
        if call.contains('<') || call.starts_with('[') {
            assert_eq!(parse(template, "<think>\n", &format!("hmm\n{call}")), reply("hmm", "", &[arguments]));
        }
    }
}

#[test]
fn the_variants_that_models_write_are_understood() {
    let one = reply("", "", &[r#"{"a": "}\""}"#]);
    for (sample, text) in [
        (HERMES, r#"<tool_call>{"arguments": {"a": "}\""}, "name": "book"}</tool_call>"#),
        (HERMES, r#"<tool_call>{"name": "book", "arguments": "{\"a\": \"}\\\"\"}"}"#),
        (MISTRAL_LIST, r#"[TOOL_CALLS] [{"name": "book", "arguments": {"a": "}\""}, "id": "a1b2c3d4e"}]"#),
        (MISTRAL, r#"[TOOL_CALLS]book[CALL_ID]a1b2c3d4e[ARGS]{"a": "}\""}"#),
        (LLAMA, r#"{"type": "function", "name": "book", "parameters": {"a": "}\""}}"#),
        (MISTRAL, r#"[TOOL_CALLS]book{"a": "}\""}"#),
        (PYTHON, r#"<|tool_call_start|>[book(a="}\"")]<|tool_call_end|>"#),
        (HARMONY, r#" to=functions.book<|channel|>commentary json<|message|>{"a": "}\""}"#),
    ] {
        assert_eq!(parse(&sample.template(), "", text), one);
    }
    let list = r#"[TOOL_CALLS][{"name": "book", "arguments": {}}, {"name": "book"}]"#;
    assert_eq!(parse(&MISTRAL_LIST.template(), "", list), reply("", "", &["{}", "{}"]));
    assert_eq!(parse(&GLM.template(), "", "<tool_call>book</tool_call>"), reply("", "", &["{}"]));
}

#[test]
fn tagged_arguments_take_their_types_from_the_schema() {
    for (key, text, value) in [
        ("room", "00750", json!("00750")),
        ("room", "12", json!("12")),
        ("room", "  a \"b\"\n\n<c>\n", json!("  a \"b\"\n\n<c>\n")),
        ("room", "a</parameter>b", json!("a</parameter>b")),
        ("guests", "12", json!(12)),
        ("guests", "a dozen", json!("a dozen")),
        ("extras", r#"["cot"]"#, json!(["cot"])),
        ("unlisted", "True", json!(true)),
    ] {
        let call = format!(
            "<function=book><parameter={key}>\n{text}\n</parameter><parameter=last>\nx\n</parameter></function>"
        );
        let arguments: Value =
            serde_json::from_str(&parse(&QWEN_XML.template(), "", &call).calls[0].1).unwrap();
        assert_eq!(arguments, json!({key: value, "last": "x"}));
    }
}

#[test]
fn what_only_looks_like_a_call_stays_text() {
    for (format, text) in [
        (HERMES, "Write <tool_call> to call a tool, or <tool_ if a < b.  "),
        (HERMES, "<thinking is fun"),
        (HERMES, "It ends with <tool_call>{\"na"),
        (LLAMA, r#"{"name": "Ada", "parameters": 3} and {"a": {}} fn f() { }"#),
    ] {
        assert_eq!(parse(&format.template(), "", text), reply("", text, &[]));
    }
}

#[test]
fn arguments_are_streamed_and_a_cut_call_keeps_what_there_is() {
    for sample in [HERMES, QWEN_XML, PYTHON] {
        assert_eq!(
            parse(&sample.template(), "", &sample.text[..sample.text.find("50").unwrap()]),
            reply("", "", &[r#"{"room": "007"#])
        );
    }
}

#[test]
fn reasoning_is_apart_from_the_answer_whoever_opens_it() {
    let template = &HERMES.template();
    assert_eq!(parse(template, "assistant\n<think>\n", "hmm</think>Nine"), reply("hmm", "Nine", &[]));
    assert_eq!(
        parse(template, "", "\n<think> a\n\nb </think>\n\nNine </think>"),
        reply("a\n\nb", "Nine </think>", &[])
    );
    assert_eq!(parse(template, "", "<think>never ends</thi"), reply("never ends</thi", "", &[]));
    assert_eq!(
        parse(template, "<think>\n\n</think>\n\n", "<think> is a tag"),
        reply("", "<think> is a tag", &[])
    );
}

#[test]
fn harmony_channels_become_reasoning_content_and_calls() {
    let thought = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant";
    assert_eq!(
        parse(&HARMONY.template(), "", &format!("{thought}<|channel|>final<|message|>Nine")),
        reply("hmm", "Nine", &[])
    );
    let text = format!(
        "{thought}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{}",
        HARMONY.text
    );
    assert_eq!(parse(&HARMONY.template(), "", &text), reply("hmm", "One moment.", &[ARGUMENTS]));
}
