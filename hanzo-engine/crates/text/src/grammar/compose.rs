//! Builds the grammar of a whole reply: free reasoning, then a constrained answer or tool calls.

use std::sync::Arc;

use hanzo_engine_core::{Constraint, Error, Result, Tool, ToolChoice, cancel};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};

use super::compiler::{Compiler, Rules};
use super::cost::{Budget, MAX_WORK};
use super::input::{Decoder, InputMatcher};
use super::rules::{ANY_TEXT, Lark, quoted};
use super::schema::{Schema, Strictness};
use super::{ChatContext, arguments, cost, lark};
use crate::tool_parser::{CallBody, HARMONY_END, ToolCallFormat};

const MAX_TOOLS_BYTES: usize = 4 << 20;
/// For the schemas of all the tools, which are compiled one at a time if they are many.
const MAX_TOOLS_WORK: usize = 10 * MAX_WORK;
/// Each keeps a parser of its own.
const MAX_INPUT_GRAMMARS: usize = 128;
/// A small model that must call a tool can go on doing so for ever.
const MAX_CALLS: usize = 32;
/// Longer than any gap that a model is trained to leave around its reasoning.
const GAP: &str = r"/[ \n]{1,4}/?";
/// The rule for the arguments of a tool that is not held to its schema.
const ANY_ARGUMENTS: &str = "any_arguments";

/// The grammar of a constraint, once its cost is known to be within bounds.
pub(super) fn of_constraint(
    constraint: &Constraint,
    budget: &mut Budget,
) -> Result<Option<TopLevelGrammar>, String> {
    let mut grammar = match constraint {
        Constraint::None => return Ok(None),
        Constraint::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
        Constraint::Lark(source) => TopLevelGrammar::from_lark(source.clone()),
        Constraint::JsonSchema(json) => TopLevelGrammar::from_json_schema(json.clone()),
        Constraint::Llguidance(json) => {
            cost::check_size(json.to_string().len())?;
            serde_json::from_value(json.clone()).map_err(|error| error.to_string())?
        }
        _ => return Err("this kind of constraint is not supported".into()),
    };
    if grammar.grammars.is_empty() {
        return Err("it has no grammars".into());
    }
    for part in &mut grammar.grammars {
        if let Some(source) = &mut part.lark_grammar {
            *source = lark::prepared(source, budget)?;
        }
        if let Some(json) = &mut part.json_schema {
            let schema = Schema::new(json, Strictness::Strict, budget)?;
            *json = match constraint {
                Constraint::JsonSchema(_) => schema.into_json(),
                _ => schema.into_json_with_free_whitespace(),
            };
        }
    }
    Ok(Some(grammar))
}

/// The grammar of a reply, in which the schema of each tool can be left out.
pub(super) struct ReplyGrammar {
    /// Lark with no rules for the tools' arguments.
    frame: String,
    /// The grammar of the answer, to which the frame refers.
    answer: Option<TopLevelGrammar>,
    format: &'static ToolCallFormat,
    pub rules: Rules,
    pub tools: Vec<ToolGrammar>,
}

pub(super) struct ToolGrammar {
    pub name: String,
    pub is_strict: bool,
    /// Lark that defines the tool's [`arguments_rule`]. Without it, any arguments will do.
    pub arguments: Option<String>,
    /// The estimated work of compiling that.
    pub work: usize,
    /// The start of the tool's input, if that is text with a grammar.
    pub input: Option<InputMatcher>,
}

fn arguments_rule(tool: usize) -> String {
    format!("arguments_{tool}")
}

pub(super) fn in_tool(name: &str, reason: &str) -> Error {
    Error::argument("tools", format!("in the tool `{name}`: {reason}"))
}

impl ReplyGrammar {
    pub fn new(
        reply: ChatContext,
        answer: Option<TopLevelGrammar>,
        rules: Rules,
        compiler: &Compiler,
    ) -> Result<Self> {
        let mut answer = answer.filter(|_| !reply.chat.requires_tool_call());
        let answer_name = answer
            .as_mut()
            .map(|answer| answer.grammars[0].name.get_or_insert_with(|| "hanzo_answer".into()));
        let frame = reply.frame(answer_name.map(|name| name.as_str()));
        let tools = reply.tool_grammars(answer.is_some() || super::enforces_schemas(reply.chat), compiler)?;
        Ok(Self { frame, answer, format: reply.syntax.tool_calls, rules, tools })
    }

    /// The grammar in which only the tools with these indexes are held to their schemas.
    pub fn with_schemas(&self, is_included: impl Fn(usize) -> bool) -> TopLevelGrammar {
        let mut source = self.frame.clone();
        for (index, tool) in self.tools.iter().enumerate() {
            match &tool.arguments {
                Some(rules) if is_included(index) || tool.input.is_some() => source += rules,
                _ => source += &format!("{}: {ANY_ARGUMENTS}\n", arguments_rule(index)),
            }
        }
        let mut grammar =
            self.answer.clone().unwrap_or(TopLevelGrammar { grammars: Vec::new(), max_tokens: None });
        grammar
            .grammars
            .insert(0, GrammarWithLexer { lark_grammar: Some(source), ..GrammarWithLexer::default() });
        grammar
    }

    /// The grammar of one tool's arguments, if they have one.
    pub fn arguments_alone(&self, tool: usize) -> Option<TopLevelGrammar> {
        let rules = self.tools[tool].arguments.as_ref()?;
        Some(TopLevelGrammar::from_lark(format!("start: {}\n{rules}", arguments_rule(tool))))
    }

    /// The tool whose call has just been opened at the end of `text`, or seems to have been.
    pub fn last_named(&self, text: &[u8]) -> Option<usize> {
        let [_, before_name, before_arguments, ..] = self.format.spelling.map(str::as_bytes);
        let opened = text.windows(before_name.len()).rposition(|window| window == before_name)?;
        let call = &text[opened + before_name.len()..];
        let name_end = &before_arguments[..before_arguments.len().min(1)];
        let is_named = |&tool: &usize| {
            call.strip_prefix(self.tools[tool].name.as_bytes()).is_some_and(|rest| rest.starts_with(name_end))
        };
        (0..self.tools.len()).filter(is_named).max_by_key(|&tool| self.tools[tool].name.len())
    }
}

impl<'a> ChatContext<'a> {
    /// The tools that may be called.
    fn tools(self) -> impl Iterator<Item = &'a Tool> {
        self.chat.offered_tools().iter().filter(move |tool| match &self.chat.tool_choice {
            ToolChoice::Named(name) => tool.name == *name,
            _ => true,
        })
    }

    /// A tool that is not strict is never refused for its schema: what cannot be compiled allows any arguments.
    fn tool_grammars(self, enforces_schemas: bool, compiler: &Compiler) -> Result<Vec<ToolGrammar>> {
        if self.tools().filter(|tool| tool.input_grammar.is_some()).count() > MAX_INPUT_GRAMMARS {
            return Err(Error::argument("tools", format!("at most {MAX_INPUT_GRAMMARS} can have a grammar")));
        }
        let body = &self.syntax.tool_calls.body;
        let mut decoder = None;
        let mut input_budget = Budget::default();
        let (mut total_bytes, mut total_work) = (0, 0);
        let mut grammars = Vec::new();
        for (index, tool) in self.tools().enumerate() {
            cancel::check()?;
            let mut lark = Lark::new(arguments_rule(index));
            let mut budget = Budget::default();
            let mut input = None;
            let arguments = if let Some(constraint) = &tool.input_grammar {
                let decoder = Arc::clone(decoder.get_or_insert_with(|| Arc::new(decoder_for(body))));
                input = of_constraint(constraint, &mut input_budget)
                    .and_then(|grammar| {
                        grammar.map(|own| InputMatcher::new(own, decoder, compiler)).transpose()
                    })
                    .map_err(|reason| in_tool(&tool.name, &reason))?;
                Some(arguments::text(body, compiler.extra, &mut lark))
            } else if enforces_schemas {
                let arguments = if total_bytes > MAX_TOOLS_BYTES || total_work > MAX_TOOLS_WORK {
                    Err(format!("the tools' grammar is over the limit of {} MiB", MAX_TOOLS_BYTES >> 20))
                } else {
                    arguments::of_schema(tool, body, &mut lark, &mut budget)
                };
                match arguments {
                    Err(reason) if tool.strict => return Err(in_tool(&tool.name, &reason)),
                    arguments => arguments.ok(),
                }
            } else {
                None
            };
            total_bytes += lark.source.len();
            total_work += budget.spent.min(MAX_WORK);
            let work = if arguments.is_some() { budget.spent } else { 0 };
            let arguments = arguments.map(|body| {
                lark.define(&arguments_rule(index), &body);
                lark.source
            });
            grammars.push(ToolGrammar {
                name: tool.name.clone(),
                is_strict: tool.strict,
                arguments,
                work,
                input,
            });
        }
        Ok(grammars)
    }

    /// `answer` is the name of the answer's grammar.
    fn frame(self, answer: Option<&str>) -> String {
        let mut lark = Lark::new("rule");
        let mut choices = Vec::new();
        if let Some(name) = answer {
            let channel = if self.syntax.is_harmony() { "<|channel|>final<|message|>" } else { "" };
            choices.push(format!("{} @{name}", quoted(channel)));
        }
        let start = if self.tools().next().is_none() {
            self.after_reasoning(&choices, &mut lark)
        } else {
            let (opening, calls) = self.calls(&mut lark);
            if choices.is_empty() && !self.chat.requires_tool_call() {
                // Any text will do, but once a call is opened it is held to its schema.
                format!("{ANY_TEXT} | {} {calls}", lark.until(&opening))
            } else {
                choices.push(format!("{} {calls}", quoted(&opening)));
                self.after_reasoning(&choices, &mut lark)
            }
        };
        format!("start: {start}\n{}", lark.source)
    }

    fn after_reasoning(self, choices: &[String], lark: &mut Lark) -> String {
        let reasoning = match self.reasoning {
            _ if self.syntax.is_harmony() => {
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
    fn calls(self, lark: &mut Lark) -> (String, String) {
        let format = self.syntax.tool_calls;
        let [start, before_name, before_arguments, after_arguments, between, end] = format.spelling;
        let any_arguments = arguments::any(&format.body, lark);
        lark.define(ANY_ARGUMENTS, &any_arguments);
        let choice = |(index, tool): (usize, &Tool)| {
            format!("{} {}", quoted(&format!("{}{before_arguments}", tool.name)), arguments_rule(index))
        };
        let choices: Vec<_> = self.tools().enumerate().map(choice).collect();
        let call = lark.rule("", &format!("({}) {}", choices.join(" | "), quoted(after_arguments)));
        let several = format.allows_parallel_calls()
            && !self.chat.single_tool_call
            && !matches!(self.chat.tool_choice, ToolChoice::Named(_));
        let more = if several {
            format!("({} {call})~0..{}", quoted(&format!("{between}{before_name}")), MAX_CALLS - 1)
        } else {
            String::new()
        };
        (format!("{start}{before_name}"), format!("{call} {more} {}", quoted(end)))
    }
}

fn decoder_for(body: &CallBody) -> Decoder {
    match body {
        CallBody::Tagged(tags) => Decoder::until(tags.value_end, arguments::padding(tags)),
        _ => Decoder::json_string(),
    }
}
