//! Compiles the grammar of a request into a [`GrammarMatcher`].

use std::sync::{Arc, OnceLock};

use hanzo_engine_core::{Constraint, Error, Result, cancel};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::TokTrie;

use super::compiler::{Compiler, RuleOrigin, grammar_error, on_deep_stack};
use super::compose::{ReplyGrammar, constraint_grammar, tool_error};
use super::cost::{Budget, MAX_WORK};
use super::matcher::{GrammarMatcher, SchemaLoading};
use super::memory::RequestMemory;
use super::parser::BoundedParser;
use super::{ChatContext, needs_grammar};
use crate::Tokenizer;

/// Tool schemas that take more work than this together are compiled lazily, since one grammar could not hold
/// them all.
const MAX_EAGER_WORK: usize = MAX_WORK / 10;

/// Compiles grammars for one model's vocabulary.
pub struct GrammarFactory {
    tokenizer: Tokenizer,
    vocab_size: usize,
    end_tokens: Arc<[u32]>,
    /// The control tokens that mark reasoning and tool calls. Grammars match them by their text.
    markup_tokens: Vec<u32>,
    /// Built for the first grammar, since indexing the vocabulary takes a moment.
    compiler: OnceLock<Result<Arc<Compiler>>>,
}

impl GrammarFactory {
    pub fn new(tokenizer: Tokenizer, vocab_size: usize, end_tokens: &[u32], markup_tokens: &[u32]) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < vocab_size).collect();
        Self {
            tokenizer,
            vocab_size,
            end_tokens,
            markup_tokens: markup_tokens.into(),
            compiler: OnceLock::new(),
        }
    }

    /// The matcher for a request, or `None` if it has nothing to enforce. A raw completion has no `context`.
    pub fn matcher_for(
        &self,
        constraint: &Constraint,
        context: Option<ChatContext>,
    ) -> Result<Option<GrammarMatcher>> {
        if !needs_grammar(constraint, context) {
            return Ok(None);
        }
        let continues_message = context.is_some_and(|context| context.chat.continue_final_message);
        if continues_message && *constraint != Constraint::None {
            let reason = "a message cannot be continued under a grammar or a response format";
            return Err(Error::argument("continue_final_message", reason));
        }
        on_deep_stack(|| self.compile(constraint, context)).map(Some)
    }

    fn compile(&self, constraint: &Constraint, context: Option<ChatContext>) -> Result<GrammarMatcher> {
        let answer = constraint_grammar(constraint, &mut Budget::default()).map_err(grammar_error)?;
        let origin = rule_origin(constraint, answer.as_ref());
        let memory = RequestMemory::default();
        let start = |grammar| self.start_matcher(grammar, origin, &memory);
        let Some(context) = context else {
            return start(answer.unwrap_or_else(|| TopLevelGrammar::from_regex("")));
        };

        let compiler = self.compiler()?;
        let mut reply = ReplyGrammar::new(context, answer.clone(), origin, compiler, &memory)?;
        let schema_work: usize = reply.tools.iter().map(|tool| tool.work).sum();
        if schema_work <= MAX_EAGER_WORK
            && let Ok(matcher) = start(reply.with_schemas(|_| true))
        {
            return Ok(matcher.tracking_tool_calls(reply, SchemaLoading::Eager));
        }

        // The whole is too large, or did not compile. Compiling its parts alone shows which is at fault, if any is.
        if let Some(answer) = answer {
            start(answer)?;
        }
        check_tool_schemas(&mut reply, compiler)?;
        let matcher = start(reply.with_schemas(|_| false))?;
        Ok(matcher.tracking_tool_calls(reply, SchemaLoading::Lazy { loaded: Vec::new() }))
    }

    fn start_matcher(
        &self,
        grammar: TopLevelGrammar,
        origin: RuleOrigin,
        memory: &RequestMemory,
    ) -> Result<GrammarMatcher> {
        cancel::check()?;
        let compiler = self.compiler()?;
        let parser = compiler.token_parser(grammar, origin).map_err(grammar_error)?;
        let parser = BoundedParser::new(parser, origin, memory)?;
        GrammarMatcher::new(parser, Arc::clone(compiler), Arc::clone(&self.end_tokens))
    }

    fn compiler(&self) -> Result<&Arc<Compiler>> {
        let compiler = self.compiler.get_or_init(|| {
            let vocabulary = (0..self.vocab_size as u32).map(|token| self.bytes_in_grammars(token)).collect();
            Compiler::new(vocabulary).map(Arc::new)
        });
        compiler.as_ref().map_err(Error::clone)
    }

    /// A token as grammars see it. A special token starts with a marker byte, so that no text matches it.
    fn bytes_in_grammars(&self, token: u32) -> Vec<u8> {
        let is_hidden = self.tokenizer.is_control(token) && !self.markup_tokens.contains(&token);
        let mut bytes = Vec::new();
        if is_hidden || self.end_tokens.contains(&token) {
            bytes.push(TokTrie::SPECIAL_TOKEN_MARKER);
        }
        bytes.extend_from_slice(self.tokenizer.token_bytes(token));
        bytes
    }
}

fn rule_origin(constraint: &Constraint, grammar: Option<&TopLevelGrammar>) -> RuleOrigin {
    let has_lark =
        grammar.is_some_and(|grammar| grammar.grammars.iter().any(|part| part.lark_grammar.is_some()));
    match constraint {
        Constraint::Gbnf(_) => RuleOrigin::ClientGbnf,
        // llguidance writes a regular expression as a Lark grammar of one terminal.
        Constraint::Regex(_) => RuleOrigin::Generated,
        _ if has_lark => RuleOrigin::ClientLark,
        _ => RuleOrigin::Generated,
    }
}

/// Compiles each tool's schema alone. One that fails is an error for a strict tool, and is dropped for any other.
fn check_tool_schemas(reply: &mut ReplyGrammar, compiler: &Compiler) -> Result<()> {
    for index in 0..reply.tools.len() {
        cancel::check()?;
        let Some(grammar) = reply.arguments_grammar(index) else { continue };
        if let Err(reason) = compiler.build(grammar) {
            let tool = &mut reply.tools[index];
            if tool.is_strict {
                return Err(tool_error(&tool.name, &reason));
            }
            tool.argument_rules = None;
        }
    }
    Ok(())
}
