//! Describes, as data, how a model writes its reasoning, its answer and its tool calls.
//!
//! The parser, the grammars and the writer of earlier calls all follow this one description. Its strings are
//! [`markup`](super::markup), and may have slots.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};

use super::formats::{FALLBACK, HARMONY_END, HARMONY_MESSAGE};
use super::landmarks::Landmarks;
use super::markup::KEY;

/// The markup of one model's replies.
#[derive(Debug)]
pub struct ChatSyntax {
    pub reasoning: Option<ReasoningTags>,
    /// What may stand before the text for the user. The first is that of a final answer.
    pub(crate) answer_starts: Vec<String>,
    /// What stands between that text and the end token.
    pub(crate) answer_end: String,
    /// The error is the reason why the format could not be derived.
    pub(crate) tool_calls: Result<Arc<ToolCallFormat>, &'static str>,
    /// A control token that ends a turn of calls, in the place of the usual end token.
    pub(crate) end_of_calls: Option<String>,
}

/// The markup around reasoning.
#[derive(Clone, Debug, PartialEq)]
pub struct ReasoningTags {
    pub open: String,
    pub close: String,
}

/// One way to write tool calls.
#[derive(Debug)]
pub struct ToolCallFormat {
    pub origin: Origin,
    pub(crate) spelling: CallSpelling,
    pub(super) landmarks: Landmarks,
}

/// Where a format comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// The calls that the template renders.
    Derived,
    /// A format that is known by some text in the template, which renders no calls.
    BuiltIn,
    /// GPT-OSS's format, in which reasoning, answers and calls are all messages with a header.
    Harmony,
    /// The engine's own choice, for a template that knows nothing of tools.
    Fallback,
}

/// The exact text that a model was trained to write around its calls. Grammars enforce it, while the parser also
/// accepts variations.
#[derive(Clone, Debug, Default)]
#[cfg_attr(not(feature = "grammar"), expect(dead_code, reason = "only grammars follow the order of keys"))]
pub(crate) struct CallSpelling {
    pub before_calls: String,
    /// A call up to its arguments. It has the tool's name.
    pub head: String,
    pub arguments: Arguments,
    /// A call after its arguments.
    pub tail: String,
    /// It is `None` if a turn holds only one call.
    pub between_calls: Option<String>,
    pub after_calls: String,
    /// A whole call with no arguments, if that is not just the head and the tail.
    pub empty_call: Option<String>,
    /// Whether arguments come in alphabetical order, and not in the schema's.
    pub sorts_arguments: bool,
    /// The same for the members of objects inside them.
    pub sorts_members: bool,
}

#[derive(Clone, Debug, Default)]
pub(crate) enum Arguments {
    /// One JSON object.
    #[default]
    Json,
    /// Each key and its value, with markup around them.
    Pairs(Box<PairSpelling>),
}

#[derive(Clone, Debug)]
pub(crate) struct PairSpelling {
    /// Around a string, which is written as it is. It is `None` if strings are quoted and escaped like other values.
    pub raw_string: Option<Delimiters>,
    /// Around a string that has characters of the markup, if the template guards those, as with CDATA.
    pub guarded_string: Option<Delimiters>,
    /// Whether the text of values has XML's entities for `&`, `<`, `>` and quotes.
    pub has_entities: bool,
    /// Around any other value.
    pub value: Delimiters,
    pub separator: String,
    /// How an argument that is a list is written, with all that it holds.
    pub lists: Notation,
    /// How an argument that is an object is written, with all that it holds.
    pub objects: Notation,
}

/// The markup on both sides of a value. `open` has the key. White space next to the value is not part of it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Delimiters {
    pub open: String,
    pub close: String,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Notation {
    Json,
    /// Brackets and braces as in JSON, with other quotes.
    Literal(LiteralStyle),
    /// Members are written like arguments, and so are the items of a list, each under the key `item`.
    Tags {
        item: String,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct LiteralStyle {
    /// On both sides of a string.
    pub quote: String,
    pub quotes_keys: bool,
    /// After each comma and colon.
    pub space: String,
}

impl Default for ChatSyntax {
    /// The syntax of a model that writes plain text, and is told how to call tools.
    fn default() -> Self {
        Self {
            reasoning: None,
            answer_starts: Vec::new(),
            answer_end: String::new(),
            tool_calls: Ok(Arc::clone(&FALLBACK)),
            end_of_calls: None,
        }
    }
}

impl ChatSyntax {
    /// The format of calls, or the error for a request that has tools.
    pub fn tool_call_format(&self) -> Result<&Arc<ToolCallFormat>> {
        self.tool_calls.as_ref().map_err(|reason| {
            let remedy = "send no tools, or use another chat template";
            Error::argument(
                "tools",
                format!(
                    "the format of tool calls cannot be derived from the chat template: {reason}; {remedy}"
                ),
            )
        })
    }

    /// Where the format of calls comes from and an example of it, or else why there is none.
    pub fn describe_tool_calls(&self) -> String {
        let format = match &self.tool_calls {
            Ok(format) => format,
            Err(reason) => return format!("not derivable from the template: {reason}"),
        };
        let origin = match format.origin {
            Origin::Derived => "derived from the template",
            Origin::BuiltIn | Origin::Harmony => "built in",
            Origin::Fallback => "described in the prompt",
        };
        format!("{origin}: {}", format.example())
    }

    /// The markup that ends a model's reasoning, if it reasons.
    pub fn end_of_reasoning(&self) -> Option<&str> {
        if self.is_harmony() {
            return Some(&self.answer_end);
        }
        self.reasoning.as_ref().map(|tags| tags.close.as_str())
    }

    /// An example of reasoning, if the model has markup for that.
    pub fn describe_reasoning(&self) -> Option<String> {
        if self.is_harmony() {
            return Some(format!("<|channel|>analysis{HARMONY_MESSAGE}REASONING{HARMONY_END}"));
        }
        self.reasoning.as_ref().map(|tags| format!("{} REASONING {}", tags.open.trim_start(), tags.close))
    }

    pub(crate) fn is_harmony(&self) -> bool {
        self.tool_calls.as_ref().is_ok_and(|format| format.origin == Origin::Harmony)
    }

    /// All the markup of a reply. A control token that occurs in it must reach the parser.
    pub(crate) fn all_markup(&self) -> Vec<&str> {
        let mut markup = vec![&self.answer_end];
        markup.extend(&self.answer_starts);
        if let Some(tags) = &self.reasoning {
            markup.extend([&tags.open, &tags.close]);
        }
        if let Ok(format) = &self.tool_calls {
            let spelling = &format.spelling;
            markup.extend([&spelling.before_calls, &spelling.head, &spelling.tail, &spelling.after_calls]);
            markup.extend(spelling.between_calls.iter().chain(&spelling.empty_call));
            if let Arguments::Pairs(pairs) = &spelling.arguments {
                for delimiters in pairs.raw_string.iter().chain(&pairs.guarded_string).chain([&pairs.value]) {
                    markup.extend([&delimiters.open, &delimiters.close]);
                }
                markup.push(&pairs.separator);
                markup.extend(pairs.literal_style().map(|style| &style.quote));
            }
        }
        markup.into_iter().map(String::as_str).collect()
    }
}

impl ReasoningTags {
    pub(super) fn new(open: &str, close: &str) -> Self {
        Self { open: open.trim_end().into(), close: close.trim().into() }
    }

    /// Whether `text` ends inside reasoning.
    pub(super) fn is_left_open_by(&self, text: &str) -> bool {
        text.rfind(self.open.trim_start()) > text.rfind(&self.close)
    }
}

impl ToolCallFormat {
    pub(super) fn new(origin: Origin, spelling: CallSpelling) -> Self {
        Self { origin, landmarks: Landmarks::new(&spelling), spelling }
    }

    pub(crate) fn has_json_arguments(&self) -> bool {
        matches!(self.spelling.arguments, Arguments::Json)
    }

    /// Whether one turn can hold several calls.
    pub(crate) fn allows_parallel_calls(&self) -> bool {
        self.spelling.between_calls.is_some()
    }
}

impl PairSpelling {
    /// Whether the markup tells a string from other values. If not, only the tool's schema can.
    pub fn marks_strings(&self) -> bool {
        self.raw_string.as_ref().is_none_or(|string| string.open.trim() != self.value.open.trim())
    }

    pub(super) fn literal_style(&self) -> Option<&LiteralStyle> {
        [&self.lists, &self.objects].into_iter().find_map(|notation| match notation {
            Notation::Literal(style) => Some(style),
            _ => None,
        })
    }
}

impl Delimiters {
    pub(super) fn new(open: &str, close: &str) -> Self {
        Self { open: open.into(), close: close.into() }
    }

    pub fn for_key(&self, key: &str) -> Self {
        Self { open: self.open.replace(KEY, key), close: self.close.replace(KEY, key) }
    }

    /// `close` without the padding before it, unless white space is all that ends a value.
    pub fn closing_text(&self) -> &str {
        if self.close.trim().is_empty() { &self.close } else { self.close.trim_start() }
    }

    /// The white space between a value and its [`closing_text`](Self::closing_text).
    pub fn closing_padding(&self) -> &str {
        &self.close[..self.close.len() - self.closing_text().len()]
    }
}

impl LiteralStyle {
    pub(super) fn python() -> Self {
        Self { quote: "'".into(), quotes_keys: true, space: " ".into() }
    }

    /// Whether strings have backslash escapes. Between quotes that are tags, they are written as they are.
    pub fn has_escapes(&self) -> bool {
        self.quote == "'" || self.quote == "\""
    }
}
