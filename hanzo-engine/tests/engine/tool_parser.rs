//! The reasoning parser and the tool parser, on text in each model family's own format.

use hanzo_engine::{RequestBuilder, Tool};
use hanzo_engine_text::tool_parser::{ChatSyntax, OutputParser, ReasoningTags, ToolCallFormat};
use serde_json::{Value, json};

#[derive(Debug, Default, PartialEq)]
struct Reply {
    reasoning: String,
    content: String,
    calls: Vec<(String, String)>,
}

pub(super) fn book() -> Tool {
    let room = json!({"type": "string"});
    let properties =
        json!({"room": room, "guests": {"type": "integer"}, "extras": {"$ref": "#/$defs/extras"}});
    let extras = json!({"type": "array", "items": {"enum": ["cot", "view"]}, "maxItems": 2});
    Tool::new("book").with_parameters(json!({"type": "object", "properties": properties, "required": ["room", "guests"], "$defs": {"extras": extras}}))
}

/// A call of [`book`] in one format.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct SampleCall {
    /// Text by which a chat template is known to use the format.
    pub template_signs: &'static str,
    /// The call as the format's models write it.
    pub text: &'static str,
}

pub(super) const HERMES: SampleCall = SampleCall {
    template_signs: "<tool_call>",
    text: "<tool_call>\n{\"name\": \"book\", \"arguments\": {\"room\": \"00750\", \"guests\": 12}}\n</tool_call>",
};
pub(super) const QWEN_XML: SampleCall = SampleCall {
    template_signs: "<tool_call><function=<parameter=",
    text: "<tool_call>\n<function=book>\n<parameter=room>\n00750\n</parameter>\n<parameter=guests>\n12\n</parameter>\n</function>\n</tool_call>",
};
const LLAMA: SampleCall = SampleCall {
    template_signs: "<|start_header_id|>ipython\"parameters\": ",
    text: r#"{"name": "book", "parameters": {"room": "00750", "guests": 12}}"#,
};
pub(super) const HARMONY: SampleCall = SampleCall {
    template_signs: "<|channel|><|message|><|call|>",
    text: r#"<|channel|>commentary to=functions.book <|constrain|>json<|message|>{"room": "00750", "guests": 12}"#,
};
/// One call in every format.
pub(super) const SAMPLE_CALLS: [SampleCall; 15] = [
    HERMES,
    QWEN_XML,
    SampleCall {
        template_signs: "</arg_key>\n<arg_value>",
        text: "<tool_call>book\n<arg_key>room</arg_key>\n<arg_value>00750</arg_value>\n<arg_key>guests</arg_key>\n<arg_value>12</arg_value>\n</tool_call>",
    },
    SampleCall {
        template_signs: "<arg_key>",
        text: "<tool_call>book<arg_key>room</arg_key><arg_value>00750</arg_value><arg_key>guests</arg_key><arg_value>12</arg_value></tool_call>",
    },
    SampleCall {
        template_signs: "[TOOL_CALLS][ARGS]",
        text: r#"[TOOL_CALLS]book[ARGS]{"room": "00750", "guests": 12}"#,
    },
    SampleCall {
        template_signs: "[TOOL_CALLS]",
        text: r#"[TOOL_CALLS][{"name": "book", "arguments": {"room": "00750", "guests": 12}}]"#,
    },
    SampleCall {
        template_signs: "<｜tool▁sep｜>```json",
        text: "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>book\n```json\n{\"room\": \"00750\", \"guests\": 12}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    },
    SampleCall {
        template_signs: "<｜tool▁sep｜>",
        text: r#"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>book<｜tool▁sep｜>{"room": "00750", "guests": 12}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"#,
    },
    SampleCall {
        template_signs: "｜DSML｜function_calls>",
        text: "<｜DSML｜function_calls>\n<｜DSML｜invoke name=\"book\">\n<｜DSML｜parameter name=\"room\" string=\"true\">00750</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"guests\" string=\"false\">12</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    },
    SampleCall {
        template_signs: "｜DSML｜tool_calls>",
        text: "<｜DSML｜tool_calls>\n<｜DSML｜invoke name=\"book\">\n<｜DSML｜parameter name=\"room\" string=\"true\">00750</｜DSML｜parameter>\n\
         <｜DSML｜parameter name=\"guests\" string=\"false\">12</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
    },
    LLAMA,
    HARMONY,
    SampleCall {
        template_signs: "<|tool_calls_section_begin|><|tool_call_argument_begin|>",
        text: "<|tool_calls_section_begin|><|tool_call_begin|>functions.book:0<|tool_call_argument_begin|>\
         {\"room\": \"00750\", \"guests\": 12}<|tool_call_end|><|tool_calls_section_end|>",
    },
    SampleCall {
        template_signs: "<|start_of_role|><|tool_call|>",
        text: r#"<|tool_call|>[{"name": "book", "arguments": {"room": "00750", "guests": 12}}]"#,
    },
    SampleCall {
        template_signs: "<|tool|><|/tool|>",
        text: r#"<|tool_call|>[{"name": "book", "arguments": {"room": "00750", "guests": 12}}]<|/tool_call|>"#,
    },
];
const ARGUMENTS: &str = r#"{"room": "00750", "guests": 12}"#;

/// Parses `text` whole, a character at a time, and cut in two at every place. They must all agree.
#[track_caller]
fn parse(template_signs: &str, prompt: &str, text: &str) -> Reply {
    let syntax = ChatSyntax {
        reasoning: ReasoningTags::detect("<think>", |_| false),
        tool_calls: ToolCallFormat::detect(template_signs).unwrap(),
    };
    let run = |pieces: Vec<&str>| {
        let mut parser =
            OutputParser::new(syntax, &RequestBuilder::new().set_tools(vec![book()]).input, prompt);
        let mut reply = Reply::default();
        for (index, piece) in pieces.iter().enumerate() {
            let delta = parser.push(piece, index + 1 == pieces.len());
            reply.reasoning.extend(delta.reasoning_content);
            reply.content.extend(delta.content);
            for call in delta.tool_calls {
                reply.calls.extend(call.name.map(|name| (name, String::new())));
                reply.calls[call.index].1 += &call.arguments;
            }
        }
        reply
    };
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
fn every_format_gives_the_same_call_however_it_is_laid_out() {
    assert_eq!(SAMPLE_CALLS.len(), hanzo_engine_text::tool_parser::TOOL_CALL_FORMATS.len());
    for SampleCall { template_signs, text: call } in
        SAMPLE_CALLS.into_iter().filter(|&sample| sample != HARMONY)
    {
        assert_eq!(parse(template_signs, "", call), reply("", "", &[ARGUMENTS]));
        assert_eq!(parse(template_signs, "", &call.replace('\n', "")), reply("", "", &[ARGUMENTS]));
        assert_eq!(
            parse(template_signs, "", &format!("One moment.\n\n{call}\n")),
            reply("", "One moment.", &[ARGUMENTS])
        );
        assert_eq!(
            parse(template_signs, "", &format!("{call}\n{call}{call} Done.")),
            reply("", "Done.", &[ARGUMENTS; 3])
        );
        assert_eq!(
            parse(template_signs, "", &format!("<think>\nhmm\n</think>\n\n{call}")),
            reply("hmm", "", &[ARGUMENTS])
        );
        if template_signs != LLAMA.template_signs {
            assert_eq!(
                parse(template_signs, "<think>\n", &format!("hmm\n{call}")),
                reply("hmm", "", &[ARGUMENTS])
            );
        }
    }
}

#[test]
fn the_variants_that_models_write_are_understood() {
    let one = reply("", "", &[r#"{"a": "}\""}"#]);
    for (template_signs, text) in [
        (HERMES.template_signs, r#"<tool_call>{"arguments": {"a": "}\""}, "name": "book"}</tool_call>"#),
        (HERMES.template_signs, r#"<tool_call>{"name": "book", "arguments": "{\"a\": \"}\\\"\"}"}"#),
        ("[TOOL_CALLS]", r#"[TOOL_CALLS] [{"name": "book", "arguments": {"a": "}\""}, "id": "a1b2c3d4e"}]"#),
        ("[TOOL_CALLS][ARGS]", r#"[TOOL_CALLS]book[CALL_ID]a1b2c3d4e[ARGS]{"a": "}\""}"#),
        (
            LLAMA.template_signs,
            r#"<|python_tag|>{"type": "function", "name": "book", "parameters": {"a": "}\""}}"#,
        ),
        (HARMONY.template_signs, r#" to=functions.book<|channel|>commentary json<|message|>{"a": "}\""}"#),
    ] {
        assert_eq!(parse(template_signs, "", text), one);
    }
    let list = r#"[TOOL_CALLS][{"name": "book", "arguments": {}}, {"name": "book"}]"#;
    assert_eq!(parse("[TOOL_CALLS]", "", list), reply("", "", &["{}", "{}"]));
    assert_eq!(parse("<arg_key>", "", "<tool_call>book</tool_call>"), reply("", "", &["{}"]));
}

#[test]
fn tagged_arguments_take_their_types_from_the_schema() {
    for (key, text, value) in [
        ("room", "00750", json!("00750")),
        ("room", "12", json!("12")),
        ("room", "  a \"b\"\n\n<c>\n", json!("  a \"b\"\n\n<c>\n")),
        ("guests", "12", json!(12)),
        ("guests", "a dozen", json!("a dozen")),
        ("extras", r#"["cot"]"#, json!(["cot"])),
        ("unlisted", "True", json!(true)),
    ] {
        let call = format!(
            "<function=book><parameter={key}>\n{text}\n</parameter><parameter=last>\nx\n</parameter></function>"
        );
        let arguments: Value =
            serde_json::from_str(&parse(QWEN_XML.template_signs, "", &call).calls[0].1).unwrap();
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
        assert_eq!(parse(format.template_signs, "", text), reply("", text, &[]));
    }
}

#[test]
fn arguments_are_streamed_and_a_cut_call_keeps_what_there_is() {
    for SampleCall { template_signs, text: call } in [HERMES, QWEN_XML] {
        assert_eq!(
            parse(template_signs, "", &call[..call.find("50").unwrap()]),
            reply("", "", &[r#"{"room": "007"#])
        );
    }
}

#[test]
fn reasoning_is_apart_from_the_answer_whoever_opens_it() {
    let template_signs = HERMES.template_signs;
    assert_eq!(parse(template_signs, "assistant\n<think>\n", "hmm</think>Nine"), reply("hmm", "Nine", &[]));
    assert_eq!(
        parse(template_signs, "", "\n<think> a\n\nb </think>\n\nNine </think>"),
        reply("a\n\nb", "Nine </think>", &[])
    );
    assert_eq!(parse(template_signs, "", "<think>never ends</thi"), reply("never ends</thi", "", &[]));
    assert_eq!(
        parse(template_signs, "<think>\n\n</think>\n\n", "<think> is a tag"),
        reply("", "<think> is a tag", &[])
    );
}

#[test]
fn harmony_channels_become_reasoning_content_and_calls() {
    let thought = "<|channel|>analysis<|message|>hmm<|end|><|start|>assistant";
    assert_eq!(
        parse(HARMONY.template_signs, "", &format!("{thought}<|channel|>final<|message|>Nine")),
        reply("hmm", "Nine", &[])
    );
    let text = format!(
        "{thought}<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant{}",
        HARMONY.text
    );
    assert_eq!(parse(HARMONY.template_signs, "", &text), reply("hmm", "One moment.", &[ARGUMENTS]));
}
