//! Describes, as data, how a model writes its reasoning and its tool calls.

use super::formats::{HARMONY, TOOL_CALL_FORMATS};

/// The markup of one model's replies.
#[derive(Clone, Copy, Debug)]
pub struct ChatSyntax {
    pub reasoning: Option<ReasoningTags>,
    pub tool_calls: &'static ToolCallFormat,
}

/// The tags around reasoning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
}

const REASONING_TAGS: [ReasoningTags; 3] = [
    ReasoningTags { open: "<think>", close: "</think>" },
    ReasoningTags { open: "[THINK]", close: "[/THINK]" },
    ReasoningTags { open: "<seed:think>", close: "</seed:think>" },
];

/// One way to write tool calls.
#[derive(Debug, PartialEq)]
pub struct ToolCallFormat {
    /// A chat template that holds all of these texts uses this format.
    pub(super) template_signs: &'static [&'static str],
    /// The text by which the parser tells a call from prose.
    pub(crate) opener: &'static str,
    pub(crate) body: CallBody,
    /// Markup that carries no information. The parser drops it wherever it is.
    pub(super) wrappers: &'static [&'static str],
    pub(crate) spelling: CallSpelling,
}

/// The exact text that a model was trained to write around its calls. Grammars enforce it, while the parser also
/// accepts variations.
#[derive(Debug, PartialEq)]
pub(crate) struct CallSpelling {
    pub before_calls: &'static str,
    pub before_name: &'static str,
    pub before_arguments: &'static str,
    pub after_arguments: &'static str,
    pub between_calls: &'static str,
    pub after_calls: &'static str,
}

/// What follows a format's opener.
#[derive(Debug, PartialEq)]
pub(crate) enum CallBody {
    /// A JSON object with the name and the arguments, or a list of such objects.
    Object,
    /// The name, some punctuation, and a JSON object of the arguments.
    NameThenJson,
    /// The name, and then each argument between tags.
    Tagged(ArgumentTags),
}

/// The markup of one argument: `key_start`, its name, `key_end`, a start of the value, the value, `value_end`.
#[derive(Debug, PartialEq)]
pub(crate) struct ArgumentTags {
    pub key_start: &'static str,
    pub key_end: &'static str,
    /// The start of a string value, which is written without quotes.
    pub string_start: &'static str,
    /// The start of any other value, which is written as JSON.
    pub json_start: &'static str,
    pub value_end: &'static str,
    /// Written after each argument.
    pub newline: &'static str,
    /// Whether `newline` is also written on both sides of a value.
    pub padded: bool,
    /// Written after the last argument.
    pub call_end: &'static str,
}

impl ChatSyntax {
    /// Whether this is GPT-OSS's format, in which reasoning, answers and calls are all messages with a header.
    pub(crate) fn is_harmony(&self) -> bool {
        *self.tool_calls == HARMONY
    }

    /// Whether a control token with this text is part of the markup, and so must reach the parser.
    pub(crate) fn is_markup_token(&self, token: &str) -> bool {
        let format = self.tool_calls;
        let mut markup = [&format.spelling.parts(), format.wrappers].concat();
        if let Some(tags) = self.reasoning {
            markup.extend([tags.open, tags.close]);
        }
        if let CallBody::Tagged(tags) = &format.body {
            markup.extend([tags.key_start, tags.key_end, tags.string_start, tags.value_end]);
        }
        markup.iter().any(|text| text.contains(token))
    }
}

impl ReasoningTags {
    /// The tags that a chat template names, or else those that the vocabulary has a token for.
    pub fn detect(template: &str, has_token: impl Fn(&str) -> bool) -> Option<Self> {
        let is_in_template = |tags: &Self| template.contains(tags.open) || template.contains(tags.close);
        let from_template = REASONING_TAGS.into_iter().find(is_in_template);
        from_template.or_else(|| REASONING_TAGS.into_iter().find(|tags| has_token(tags.close)))
    }

    /// Whether `text` ends inside reasoning.
    pub(super) fn is_left_open_by(&self, text: &str) -> bool {
        text.rfind(self.open) > text.rfind(self.close)
    }
}

impl ToolCallFormat {
    /// The format that a chat template uses, if it is a known one.
    pub fn detect(template: &str) -> Option<&'static Self> {
        TOOL_CALL_FORMATS
            .into_iter()
            .find(|format| format.template_signs.iter().all(|sign| template.contains(sign)))
    }

    /// Whether calls are bare JSON. Prose can open one by chance, so only a known tool's name makes it a call.
    pub(super) fn is_bare(&self) -> bool {
        self.opener == "{"
    }

    /// Whether one turn can hold several calls.
    pub(crate) fn allows_parallel_calls(&self) -> bool {
        !self.is_bare() && *self != HARMONY
    }
}

impl CallSpelling {
    /// The fields, in the order of their declaration.
    pub fn parts(&self) -> [&'static str; 6] {
        [
            self.before_calls,
            self.before_name,
            self.before_arguments,
            self.after_arguments,
            self.between_calls,
            self.after_calls,
        ]
    }
}

impl ArgumentTags {
    /// The text on each side of a value that is not part of it.
    pub fn padding(&self) -> &'static str {
        if self.padded { self.newline } else { "" }
    }
}
