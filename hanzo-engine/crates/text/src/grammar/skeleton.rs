//! Writes the Lark for the markup of a reply: around its reasoning, its answer and its tool calls.

use hanzo_engine_core::{Tool, ToolChoice};

use super::arguments::required_names;
use super::lark::{ANY_TEXT, LarkWriter, quoted, spelt};
use super::{ChatContext, arguments};
use crate::tool_parser::markup::{self, NAME, SLOTS};
use crate::tool_parser::{HARMONY_END, ToolCallFormat};

/// The calls in one reply. A small model that must call a tool can go on doing so for ever.
const MAX_CALLS: usize = 32;
/// The white space allowed after reasoning. No model is trained to leave more.
const AFTER_REASONING: &str = r"/[ \n]{1,4}/?";
/// The white space allowed before the first call, which the prompt may have already.
const BEFORE_CALLS: &str = r"/[ \n]{1,2}/?";
/// The name of the rule for the arguments of a tool whose schema is not enforced.
pub(super) const ANY_ARGUMENTS: &str = "any_arguments";

/// The name of the rule for the arguments of the tool at `index`.
pub(super) fn arguments_rule(index: usize) -> String {
    format!("arguments_{index}")
}

/// Lark for a whole reply. It refers to the answer's grammar by name, and to each tool's [`arguments_rule`].
pub(super) fn write(
    context: ChatContext,
    format: &ToolCallFormat,
    tools: &[&Tool],
    answer_name: Option<&str>,
) -> String {
    let mut lark = LarkWriter::new("rule");
    let mut alternatives = Vec::new();
    let answer_start = with_optional_space(context.parser.pending_answer_start());
    if let Some(name) = answer_name {
        alternatives.push(format!("{answer_start} @{name}"));
    }
    if !tools.is_empty() {
        let any_arguments = arguments::any(format, &mut lark);
        lark.define(ANY_ARGUMENTS, &any_arguments);
        let calls = CallWriter::new(context, format, tools, &mut lark);
        let is_free = answer_name.is_none() && !context.chat.requires_tool_call();
        // Any text is allowed, but once a call is opened it must be well formed.
        if is_free && let Some(from_trigger) = calls.after_any_text(&mut lark) {
            return format!("start: {ANY_TEXT} | {from_trigger}\n{}", lark.source);
        }
        alternatives.push(calls.all());
        if is_free {
            // No markup announces a call, so only the answer's own start tells the two apart.
            let between =
                format.spelling.between_calls.as_deref().filter(|between| !between.trim().is_empty());
            let then_calls = between.map(|between| format!("| {} {}", lark.until(between), calls.all()));
            alternatives.push(format!("{answer_start} ({ANY_TEXT} {})", then_calls.unwrap_or_default()));
        }
    }
    let reasoning = write_reasoning(context, &mut lark);
    format!("start: {reasoning} ({})\n{}", alternatives.join(" | "), lark.source)
}

/// Lark for markup that starts a part of a reply. The prompt may have the white space before it already.
fn with_optional_space(markup: &str) -> String {
    match markup::leading_space(markup) {
        "" => spelt(markup),
        space => format!("{}? {}", quoted(space), spelt(markup.trim_start())),
    }
}

/// Lark for the reasoning that may come first, which is free text.
fn write_reasoning(context: ChatContext, lark: &mut LarkWriter) -> String {
    if context.parser.syntax().is_harmony() {
        let header = quoted("<|channel|>analysis<|message|>");
        let next_message = quoted("<|start|>assistant");
        return format!("({header} {} {next_message})?", lark.until(HARMONY_END));
    }
    let Some((tags, is_open)) = context.parser.pending_reasoning() else { return String::new() };
    let rest = lark.until(&tags.close);
    if is_open {
        return format!("{rest} {AFTER_REASONING}");
    }
    format!("(({} {rest} | {}) {AFTER_REASONING})?", with_optional_space(&tags.open), quoted(&tags.close))
}

/// The texts that can stand just before the last mention of a call's name, none of them empty, and the text after it.
pub(super) fn around_name(format: &ToolCallFormat) -> (Vec<String>, &str) {
    let spelling = &format.spelling;
    let (before, after) = spelling.head.rsplit_once(NAME).unwrap_or_default();
    let starts = [&spelling.before_calls].into_iter().chain(&spelling.between_calls);
    let befores = starts.map(|start| after_last_slot(&format!("{start}{before}")).trim_start().to_owned());
    (befores.filter(|before| !before.is_empty()).collect(), after)
}

fn after_last_slot(markup: &str) -> &str {
    markup.rsplit(SLOTS).next().unwrap_or_default()
}

/// Writes the tool calls of a reply.
struct CallWriter<'a> {
    format: &'a ToolCallFormat,
    tools: &'a [&'a Tool],
    /// The markup of the first call up to its name.
    opening: String,
    /// The rule for one call, from its name on.
    call: String,
    /// Lark for all that follows the first call.
    after_first: String,
}

impl<'a> CallWriter<'a> {
    fn new(
        context: ChatContext,
        format: &'a ToolCallFormat,
        tools: &'a [&'a Tool],
        lark: &mut LarkWriter,
    ) -> Self {
        let spelling = &format.spelling;
        let (before_name, from_name) = spelling.head.split_at(spelling.head.find(NAME).unwrap_or(0));
        let call = write_call(format, tools, from_name, lark);

        let allows_more =
            !context.chat.single_tool_call && !matches!(context.chat.tool_choice, ToolChoice::Named(_));
        let more_calls = match &spelling.between_calls {
            Some(between) if allows_more => {
                format!("({} {call})~0..{}", spelt(&format!("{between}{before_name}")), MAX_CALLS - 1)
            }
            _ => String::new(),
        };
        let after_first = format!("{more_calls} {}", spelt(&spelling.after_calls));
        Self { format, tools, opening: format!("{}{before_name}", spelling.before_calls), call, after_first }
    }

    fn all(&self) -> String {
        format!("{BEFORE_CALLS} {} {} {}", spelt(self.opening.trim_start()), self.call, self.after_first)
    }

    /// Lark for any text and then calls. It is `None` if no markup comes before a call's name.
    fn after_any_text(&self, lark: &mut LarkWriter) -> Option<String> {
        let head = &self.format.spelling.head;
        let (before, after) = head.rsplit_once(NAME)?;
        // A name that comes twice is first the recipient of a message, which could as well be the user.
        if before.contains(NAME) {
            let trigger = Some(after_last_slot(before)).filter(|trigger| !trigger.is_empty())?;
            let call = write_call(self.format, self.tools, &format!("{NAME}{after}"), lark);
            return Some(format!("{} {call} {}", lark.until(trigger), self.after_first));
        }
        let opening = self.opening.trim_start();
        let (trigger, rest) = opening.split_at(opening.find(SLOTS).unwrap_or(opening.len()));
        let calls = format!("{} {} {}", spelt(rest), self.call, self.after_first);
        (!trigger.is_empty()).then(|| format!("{} {calls}", lark.until(trigger)))
    }
}

/// Adds a rule for a call of any of `tools`, from the part `head` of its markup on, and returns its name.
fn write_call(format: &ToolCallFormat, tools: &[&Tool], head: &str, lark: &mut LarkWriter) -> String {
    let mut alternatives = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        let write = |markup: &str| {
            let named = |markup: &str| spelt(&markup.replace(NAME, &tool.name));
            match markup::without_id(markup) {
                Some(shorter) => format!("({} | {})", named(markup), named(&shorter)),
                None => named(markup),
            }
        };
        alternatives.push(format!(
            "{} {} {}",
            write(head),
            arguments_rule(index),
            write(&format.spelling.tail)
        ));

        let skipped_head = format.spelling.head.strip_suffix(head).unwrap_or_default();
        let empty_call = format.spelling.empty_call.as_ref().and_then(|call| call.strip_prefix(skipped_head));
        let needs_arguments =
            tool.parameters.as_ref().is_some_and(|schema| required_names(schema).next().is_some());
        if let Some(empty_call) = empty_call.filter(|_| !needs_arguments && tool.input_grammar.is_none()) {
            alternatives.push(write(empty_call));
        }
    }
    lark.rule(&alternatives.join(" | "))
}
