//! The formats that cannot be derived from a template.
//!
//! Most belong to templates that list tools but never render a call. Harmony's template does render calls, but its
//! models order a header's fields in other ways, and the template shows only one of them.

use std::sync::{Arc, LazyLock};

use super::markup::{INDEX, KEY, NAME};
use super::syntax::{
    Arguments, CallSpelling, ChatSyntax, Delimiters, LiteralStyle, Notation, Origin, PairSpelling,
    ReasoningTags, ToolCallFormat,
};

pub(super) const HARMONY_MESSAGE: &str = "<|message|>";
pub(crate) const HARMONY_END: &str = "<|end|>";
/// What makes a Harmony message a call, wherever it is in the header.
pub(super) const HARMONY_RECIPIENT: &str = "to=functions.";

/// The tags of models whose templates never render reasoning.
const REASONING_TAGS: [(&str, &str); 3] =
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<seed:think>", "</seed:think>")];

/// The format that the engine teaches a model whose template knows nothing of tools.
pub(crate) static FALLBACK: LazyLock<Arc<ToolCallFormat>> =
    LazyLock::new(|| Arc::new(ToolCallFormat::new(Origin::Fallback, hermes())));

/// The syntax of GPT-OSS, if `template` is of that kind.
pub(super) fn harmony(template: &str) -> Option<ChatSyntax> {
    if !["<|channel|>", HARMONY_MESSAGE, "<|call|>"].iter().all(|sign| template.contains(sign)) {
        return None;
    }
    let head = format!("<|channel|>commentary {HARMONY_RECIPIENT}{NAME} <|constrain|>json{HARMONY_MESSAGE}");
    let mut format = ToolCallFormat::new(Origin::Harmony, CallSpelling { head, ..CallSpelling::default() });
    format.landmarks.open_only_with(format!("{HARMONY_RECIPIENT}{NAME}"));
    Some(ChatSyntax {
        answer_starts: vec![format!("<|channel|>final{HARMONY_MESSAGE}")],
        answer_end: format!("{HARMONY_END}<|start|>assistant"),
        tool_calls: Ok(Arc::new(format)),
        ..ChatSyntax::default()
    })
}

/// The format of a template that renders no calls, if it has the signs of a known one.
pub(super) fn built_in(template: &str) -> Option<ToolCallFormat> {
    let has = |sign| template.contains(sign);
    let spelling = if has("<tool_call>") && !has("<function=") && !has("<arg_key>") {
        hermes()
    } else if has("<|tool_calls_section_begin|>") {
        kimi()
    } else if has("<|start_of_role|>") && has("<|tool_call|>") {
        // Granite 3.
        json_list("<|tool_call|>[", "]")
    } else if has("<|tool|>") && has("<|/tool|>") {
        // Phi 4 Mini.
        json_list("<|tool_call|>[", "]<|/tool_call|>")
    } else if has("<|tool_list_start|>") || has("List of tools: [") {
        lfm()
    } else {
        return None;
    };
    Some(ToolCallFormat::new(Origin::BuiltIn, spelling))
}

/// The well-known tags that a template names, or else those that the vocabulary has a token for.
pub(super) fn reasoning_tags(template: &str, has_token: impl Fn(&str) -> bool) -> Option<ReasoningTags> {
    let named =
        REASONING_TAGS.iter().find(|(open, close)| template.contains(open) || template.contains(close));
    let (open, close) = named.or_else(|| REASONING_TAGS.iter().find(|(_, close)| has_token(close)))?;
    Some(ReasoningTags::new(open, close))
}

fn hermes() -> CallSpelling {
    CallSpelling {
        head: format!("<tool_call>\n{{\"name\": \"{NAME}\", \"arguments\": "),
        tail: "}\n</tool_call>".into(),
        between_calls: Some("\n".into()),
        ..CallSpelling::default()
    }
}

fn kimi() -> CallSpelling {
    CallSpelling {
        before_calls: "<|tool_calls_section_begin|>".into(),
        head: format!("<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>"),
        tail: "<|tool_call_end|>".into(),
        between_calls: Some(String::new()),
        after_calls: "<|tool_calls_section_end|>".into(),
        ..CallSpelling::default()
    }
}

fn json_list(before_calls: &str, after_calls: &str) -> CallSpelling {
    CallSpelling {
        before_calls: before_calls.into(),
        head: format!("{{\"name\": \"{NAME}\", \"arguments\": "),
        tail: "}".into(),
        between_calls: Some(", ".into()),
        after_calls: after_calls.into(),
        ..CallSpelling::default()
    }
}

/// LFM 2 writes a list of Python calls.
fn lfm() -> CallSpelling {
    let pairs = PairSpelling {
        raw_string: None,
        guarded_string: None,
        has_entities: false,
        value: Delimiters::new(&format!("{KEY}="), ""),
        separator: ", ".into(),
        lists: Notation::Literal(LiteralStyle::python()),
        objects: Notation::Literal(LiteralStyle::python()),
    };
    CallSpelling {
        before_calls: "<|tool_call_start|>[".into(),
        head: format!("{NAME}("),
        arguments: Arguments::Pairs(Box::new(pairs)),
        tail: ")".into(),
        between_calls: Some(", ".into()),
        after_calls: "]<|tool_call_end|>".into(),
        ..CallSpelling::default()
    }
}
