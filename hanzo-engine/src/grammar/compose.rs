//! Builds the grammar of a whole reply: free reasoning, then a constrained answer or tool calls.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::Value;

use super::{Reply, schema};
use crate::text::reply::{Body, HARMONY_END, Tags, types_of};
use crate::{Constraint, Tool, ToolChoice};

const MAX_TOOLS_BYTES: usize = 4 << 20;
/// A small model that must call a tool can go on doing so for ever.
const MAX_CALLS: usize = 32;
const ANY_TEXT: &str = "/(?s:.*)/";
/// Longer than any gap that a model is trained to leave around its reasoning.
const GAP: &str = r"/[ \n]{1,4}/?";

/// The grammar of a constraint.
pub(super) fn answer(constraint: &Constraint) -> Result<Option<TopLevelGrammar>, String> {
    let grammar = match constraint {
        Constraint::None => return Ok(None),
        Constraint::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
        Constraint::Lark(source) => TopLevelGrammar::from_lark(source.clone()),
        Constraint::JsonSchema(json) => TopLevelGrammar::from_json_schema(schema::prepared(json, false)?),
        Constraint::Llguidance(json) => {
            serde_json::from_value(json.clone()).map_err(|error| error.to_string())?
        }
    };
    if grammar.grammars.is_empty() {
        return Err("it has no grammars".into());
    }
    let schemas = grammar.grammars.iter().flat_map(|each| &each.json_schema).map(Value::to_string);
    let text: String =
        schemas.chain(grammar.grammars.iter().flat_map(|each| each.lark_grammar.clone())).collect();
    schema::check_size(&text).map(|()| Some(grammar))
}

impl<'a> Reply<'a> {
    /// The tools that may be called.
    pub(super) fn tools(self) -> impl Iterator<Item = &'a Tool> {
        self.chat.offered_tools().iter().filter(move |tool| match &self.chat.tool_choice {
            ToolChoice::Named(name) => tool.name == *name,
            _ => true,
        })
    }

    pub(super) fn grammar(self, answer: Option<TopLevelGrammar>) -> Result<TopLevelGrammar, String> {
        let mut lark = Lark::default();
        let (mut parts, max_tokens) =
            answer.filter(|_| !self.chat.must_call()).map(|all| (all.grammars, all.max_tokens)).unzip();
        let mut choices = Vec::new();
        if let Some(root) = parts.as_mut().and_then(|parts| parts.first_mut()) {
            let channel = if self.dialect.is_harmony() { "<|channel|>final<|message|>" } else { "" };
            choices.push(format!(
                "{} @{}",
                quoted(channel),
                root.name.get_or_insert_with(|| "hanzo_answer".into())
            ));
        }
        let start = if self.tools().next().is_none() {
            self.after_reasoning(&choices, &mut lark)
        } else {
            let (opening, calls) = self.calls(&mut lark)?;
            if choices.is_empty() && !self.chat.must_call() {
                // Any text will do, but once a call is opened it is held to its schema.
                format!("{ANY_TEXT} | {} {calls}", lark.until(&opening))
            } else {
                choices.push(format!("{} {calls}", quoted(&opening)));
                self.after_reasoning(&choices, &mut lark)
            }
        };
        let lark_grammar = Some(format!("start: {start}\n{}", lark.source));
        let root = GrammarWithLexer { lark_grammar, ..GrammarWithLexer::default() };
        let grammars = [vec![root], parts.unwrap_or_default()].concat();
        Ok(TopLevelGrammar { grammars, max_tokens: max_tokens.flatten() })
    }

    fn after_reasoning(self, choices: &[String], lark: &mut Lark) -> String {
        let reasoning = match self.thinking {
            _ if self.dialect.is_harmony() => {
                let (open, next) = (quoted("<|channel|>analysis<|message|>"), quoted("<|start|>assistant"));
                format!("({open} {} {next})?", lark.until(HARMONY_END))
            }
            Some((tags, true)) => format!("{} {GAP}", lark.until(tags.close)),
            Some((tags, false)) => format!("({} {} {GAP})?", quoted(tags.open), lark.until(tags.close)),
            None => String::new(),
        };
        format!("{reasoning} ({})", choices.join(" | "))
    }

    /// The text that opens the calls, and the grammar of the rest of them.
    fn calls(self, lark: &mut Lark) -> Result<(String, String), String> {
        let format = self.dialect.calls;
        let [start, before_name, before_arguments, after_arguments, between, end] = format.spelling;
        let mut choices = Vec::new();
        for tool in self.tools() {
            let schema = schema::of_arguments(tool)?;
            let arguments = match &format.body {
                Body::Tagged(tags) => lark.tagged_arguments(tool, &schema, tags),
                _ => lark.json(&schema),
            };
            choices.push(format!("{} {arguments}", quoted(&format!("{}{before_arguments}", tool.name))));
            if lark.source.len() > MAX_TOOLS_BYTES {
                return Err(format!("their grammar is over the limit of {} MiB", MAX_TOOLS_BYTES >> 20));
            }
        }
        let call = lark.rule("", &format!("({}) {}", choices.join(" | "), quoted(after_arguments)));
        let several = format.allows_several()
            && !self.chat.one_call_only
            && !matches!(self.chat.tool_choice, ToolChoice::Named(_));
        let more = if several {
            format!("({} {call})~0..{}", quoted(&format!("{between}{before_name}")), MAX_CALLS - 1)
        } else {
            String::new()
        };
        Ok((format!("{start}{before_name}"), format!("{call} {more} {}", quoted(end))))
    }
}

/// The rules of a Lark grammar as they are written.
#[derive(Default)]
struct Lark {
    source: String,
    rules: usize,
}

impl Lark {
    /// Adds a rule, and returns its name.
    fn rule(&mut self, options: &str, body: &str) -> String {
        self.rules += 1;
        self.source += &format!("rule_{}{options}: {body}\n", self.rules);
        format!("rule_{}", self.rules)
    }

    /// Any text, up to and with the first `end`.
    fn until(&mut self, end: &str) -> String {
        self.rule("[lazy]", &format!("{ANY_TEXT} {}", quoted(end)))
    }

    fn json(&mut self, schema: &Value) -> String {
        self.rule("", &format!("%json {schema}"))
    }

    /// Strings are written bare, so of their schema only a list of choices can be enforced.
    fn tagged_arguments(&mut self, tool: &Tool, schema: &Value, tags: &Tags) -> String {
        let padding = if tags.padded { tags.newline } else { "" };
        let end = format!("{padding}{}", tags.value_end);
        let mut sequence = String::new();
        for (name, parameter) in schema["properties"].as_object().into_iter().flatten() {
            let is_string = types_of(tool, parameter, 0).contains(&"string");
            let choices: Vec<_> =
                parameter["enum"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
            let value = match (is_string, choices.is_empty()) {
                (true, true) => self.until(tags.value_end),
                (true, false) => format!(
                    "({})",
                    Vec::from_iter(choices.iter().map(|choice| quoted(&format!("{choice}{end}"))))
                        .join(" | ")
                ),
                (false, _) => format!("{} {}", self.json(&schema::of_parameter(schema, name)), quoted(&end)),
            };
            let key = [tags.key, name, tags.key_end, tags.value[usize::from(!is_string)], padding].concat();
            let required =
                schema["required"].as_array().is_some_and(|names| names.iter().any(|each| each == name));
            sequence += &format!(
                "({} {value} {}){} ",
                quoted(&key),
                quoted(tags.newline),
                if required { "" } else { "?" }
            );
            if self.source.len() > MAX_TOOLS_BYTES {
                break;
            }
        }
        sequence
    }
}

/// A Lark literal, or nothing for no text.
fn quoted(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
