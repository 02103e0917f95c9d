//! Builds the grammar of a whole reply: free reasoning, then a constrained answer or tool calls.
//!
//! The reply is written in Lark. Its *skeleton* has the reasoning tags and the markup of tool calls. The skeleton
//! refers to the answer's grammar by name, and to a rule `arguments_N` for each tool, so that tools' schemas can be
//! added or left out without writing it again.

use std::sync::Arc;

use hanzo_engine_core::{Constraint, Error, Result, Tool, ToolChoice, cancel};
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};

use super::compiler::{Compiler, RuleOrigin};
use super::cost::{Budget, MAX_WORK};
use super::lark::LarkWriter;
use super::memory::RequestMemory;
use super::schema::{Schema, Strictness};
use super::skeleton::{self, ANY_ARGUMENTS, arguments_rule};
use super::tool_input::{InputMatcher, Unescaper};
use super::{ChatContext, arguments, cost, enforces_tool_schemas, gbnf, lark};
use crate::tool_parser::{FALLBACK, ToolCallFormat};

/// The limit on the Lark of all the tools' schemas together.
const MAX_TOOLS_BYTES: usize = 4 << 20;
/// The limit on the work of all the tools' schemas. It is above one grammar's, since they can be compiled lazily.
const MAX_TOOLS_WORK: usize = 10 * MAX_WORK;
/// How many tools may have a grammar for their text input. Each of those keeps a parser of its own.
const MAX_INPUT_GRAMMARS: usize = 128;

/// The grammar of a constraint, checked against `budget`. It is `None` for [`Constraint::None`].
pub(super) fn constraint_grammar(
    constraint: &Constraint,
    budget: &mut Budget,
) -> Result<Option<TopLevelGrammar>, String> {
    let mut grammar = match constraint {
        Constraint::None => return Ok(None),
        Constraint::Regex(pattern) => TopLevelGrammar::from_regex(pattern),
        Constraint::Lark(source) => TopLevelGrammar::from_lark(source.clone()),
        Constraint::Gbnf(source) => TopLevelGrammar::from_lark(gbnf::to_lark(source)?),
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
            *source = lark::prepare(source, budget)?;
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

/// An error that blames one of the request's tools.
pub(super) fn tool_error(name: &str, reason: &str) -> Error {
    Error::argument("tools", format!("in the tool `{name}`: {reason}"))
}

/// The parts of a reply's grammar.
pub(super) struct ReplyGrammar {
    /// The Lark of the reply, without the rules for the tools' arguments.
    skeleton: String,
    /// The grammar of the answer, to which the skeleton refers.
    answer: Option<TopLevelGrammar>,
    format: Arc<ToolCallFormat>,
    pub origin: RuleOrigin,
    /// The tools that may be called.
    pub tools: Vec<ToolGrammar>,
}

pub(super) struct ToolGrammar {
    pub name: String,
    pub is_strict: bool,
    /// Lark that defines the tool's [`arguments_rule`]. Without it, any arguments are allowed.
    pub argument_rules: Option<String>,
    /// The estimated work of compiling `argument_rules`.
    pub work: usize,
    /// A matcher at the start of the tool's input, if that is text with a grammar.
    pub input: Option<InputMatcher>,
}

impl ReplyGrammar {
    pub fn new(
        context: ChatContext,
        answer: Option<TopLevelGrammar>,
        origin: RuleOrigin,
        compiler: &Compiler,
        memory: &RequestMemory,
    ) -> Result<Self> {
        let mut answer = if context.chat.requires_tool_call() { None } else { answer };
        let answer_name = answer
            .as_mut()
            .map(|answer| answer.grammars[0].name.get_or_insert_with(|| "hanzo_answer".into()).as_str());
        let tools = callable_tools(context);
        // A reply with no tools needs no format, and its template may have none.
        let format =
            if tools.is_empty() { &*FALLBACK } else { context.parser.syntax().tool_call_format()? };
        let skeleton = skeleton::write(context, format, &tools, answer_name);

        let mut builder = ToolGrammarBuilder {
            format,
            compiler,
            memory,
            enforces_schemas: answer.is_some() || enforces_tool_schemas(context.chat),
            unescaper: None,
            input_budget: Budget::default(),
            total_bytes: 0,
            total_work: 0,
        };
        let tools = builder.build_all(&tools)?;
        Ok(Self { skeleton, answer, format: Arc::clone(format), origin, tools })
    }

    /// The whole grammar, with the schemas of only those tools whose index `is_included`.
    pub fn with_schemas(&self, is_included: impl Fn(usize) -> bool) -> TopLevelGrammar {
        let mut source = self.skeleton.clone();
        for (index, tool) in self.tools.iter().enumerate() {
            match &tool.argument_rules {
                Some(rules) if is_included(index) || tool.input.is_some() => source += rules,
                _ => source += &format!("{}: {ANY_ARGUMENTS}\n", arguments_rule(index)),
            }
        }
        let reply = GrammarWithLexer { lark_grammar: Some(source), ..GrammarWithLexer::default() };
        let mut grammar =
            self.answer.clone().unwrap_or(TopLevelGrammar { grammars: Vec::new(), max_tokens: None });
        grammar.grammars.insert(0, reply);
        grammar
    }

    /// The grammar of one tool's arguments alone, if they have one.
    pub fn arguments_grammar(&self, index: usize) -> Option<TopLevelGrammar> {
        let rules = self.tools[index].argument_rules.as_ref()?;
        Some(TopLevelGrammar::from_lark(format!("start: {}\n{rules}", arguments_rule(index))))
    }

    /// The index of the tool that the last call in `output` names. Text that only looks like a call counts too.
    pub fn last_named_tool(&self, output: &[u8]) -> Option<usize> {
        let (befores, after_name) = skeleton::around_name(&self.format);
        let after_name = after_name.as_bytes().first();
        let tool_named_by = |call: &[u8]| {
            let is_named = |&index: &usize| match call.strip_prefix(self.tools[index].name.as_bytes()) {
                Some(rest) => after_name.is_none() || rest.first() == after_name,
                None => false,
            };
            // In a format that puts nothing after a name, one name can be the start of another.
            (0..self.tools.len()).filter(is_named).max_by_key(|&index| self.tools[index].name.len())
        };
        // In a format that puts nothing before a name, the first call starts the output.
        let may_start_name = |&start: &usize| {
            start == 0 || befores.iter().any(|before| output[..start].ends_with(before.as_bytes()))
        };
        (0..output.len()).rev().filter(may_start_name).find_map(|start| tool_named_by(&output[start..]))
    }
}

fn callable_tools(context: ChatContext<'_>) -> Vec<&Tool> {
    let offered = context.chat.offered_tools().iter();
    match &context.chat.tool_choice {
        ToolChoice::Named(name) => offered.filter(|tool| tool.name == *name).collect(),
        _ => offered.collect(),
    }
}

/// Builds the grammars of a request's tools, within the limits that they share.
struct ToolGrammarBuilder<'a> {
    format: &'a ToolCallFormat,
    compiler: &'a Compiler,
    memory: &'a RequestMemory,
    enforces_schemas: bool,
    /// Built for the first tool that takes text, and shared by the others.
    unescaper: Option<Arc<Unescaper>>,
    /// One budget for the grammars of all text inputs.
    input_budget: Budget,
    total_bytes: usize,
    total_work: usize,
}

impl ToolGrammarBuilder<'_> {
    fn build_all(&mut self, tools: &[&Tool]) -> Result<Vec<ToolGrammar>> {
        if tools.iter().filter(|tool| tool.input_grammar.is_some()).count() > MAX_INPUT_GRAMMARS {
            return Err(Error::argument("tools", format!("at most {MAX_INPUT_GRAMMARS} can have a grammar")));
        }
        tools.iter().enumerate().map(|(index, tool)| self.build(index, tool)).collect()
    }

    fn build(&mut self, index: usize, tool: &Tool) -> Result<ToolGrammar> {
        cancel::check()?;
        let mut grammar = ToolGrammar {
            name: tool.name.clone(),
            is_strict: tool.strict,
            argument_rules: None,
            work: 0,
            input: None,
        };
        let mut lark = LarkWriter::new(arguments_rule(index));
        let mut budget = Budget::default();
        let rule_body = if let Some(constraint) = &tool.input_grammar {
            grammar.input = self.input_matcher(tool, constraint)?;
            Some(arguments::text_input(self.format, self.compiler.extra_tokens, &mut lark))
        } else if self.enforces_schemas {
            self.schema_rule(tool, &mut lark, &mut budget)?
        } else {
            None
        };
        self.total_bytes += lark.source.len();
        self.total_work += budget.spent.min(MAX_WORK);

        if let Some(rule_body) = rule_body {
            lark.define(&arguments_rule(index), &rule_body);
            grammar.argument_rules = Some(lark.source);
            grammar.work = budget.spent;
        }
        Ok(grammar)
    }

    fn input_matcher(&mut self, tool: &Tool, constraint: &Constraint) -> Result<Option<InputMatcher>> {
        let grammar = constraint_grammar(constraint, &mut self.input_budget)
            .map_err(|reason| tool_error(&tool.name, &reason))?;
        let Some(grammar) = grammar else { return Ok(None) };
        let unescaper = self.unescaper.get_or_insert_with(|| Arc::new(Unescaper::new(self.format)));
        InputMatcher::new(&tool.name, grammar, Arc::clone(unescaper), self.compiler, self.memory).map(Some)
    }

    /// The body of the rule for a tool's schema. A tool that is not strict is never refused for its schema: if that
    /// cannot be compiled, it gets no rule, and takes any arguments.
    fn schema_rule(&self, tool: &Tool, lark: &mut LarkWriter, budget: &mut Budget) -> Result<Option<String>> {
        let rule = if self.total_bytes > MAX_TOOLS_BYTES || self.total_work > MAX_TOOLS_WORK {
            Err(format!("the tools' grammar is over the limit of {} MiB", MAX_TOOLS_BYTES >> 20))
        } else {
            arguments::matching_schema(tool, self.format, lark, budget)
        };
        match rule {
            Ok(rule) => Ok(Some(rule)),
            Err(reason) if tool.strict => Err(tool_error(&tool.name, &reason)),
            Err(_) => Ok(None),
        }
    }
}
