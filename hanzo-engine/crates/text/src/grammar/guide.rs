//! Which tokens may come next, as llguidance works it out.

use std::sync::{Arc, OnceLock};

use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Constraint, Error, Result, cancel};
use llguidance::Matcher;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{SimpleVob, TokTrie};

use super::compiler::{Compiler, Rules, check_mask_work, on_deep_stack, reason};
use super::compose::{ReplyGrammar, in_tool};
use super::cost::{Budget, MAX_WORK};
use super::input::InputMatcher;
use super::{ChatContext, compose, is_needed};
use crate::Tokenizer;

/// If the tools' schemas are more work than this, each is compiled only once the model has named its tool.
/// One grammar could not hold them all.
const MAX_EAGER_WORK: usize = MAX_WORK / 10;
/// More than the bytes from the opening of a call to the start of its first argument.
const RECENT_BYTES: usize = 512;

/// Compiles grammars for one model.
pub struct GrammarFactory {
    tokenizer: Tokenizer,
    vocab_size: usize,
    end_tokens: Arc<[u32]>,
    /// Control tokens that are markup, and that grammars therefore see as their text.
    markup_tokens: Vec<u32>,
    /// Indexing the vocabulary takes a moment, so it waits for the first grammar.
    compiler: OnceLock<Result<Arc<Compiler>>>,
}

/// One generation's place in its grammar.
#[derive(Clone)]
pub struct GrammarMatcher {
    matcher: Matcher,
    rules: Rules,
    /// The model's tokens, then the extra ones. The first of those says whether the text may end here.
    token_bitmask: SimpleVob,
    vocab_size: usize,
    end_tokens: Arc<[u32]>,
    compiler: Arc<Compiler>,
    /// Only if what is enforced depends on which tool is named.
    calls: Option<Calls>,
}

#[derive(Clone)]
struct Calls {
    grammar: Arc<ReplyGrammar>,
    /// The end of the output so far.
    recent: Vec<u8>,
    /// All that the matcher has taken, to bring a new one to the same place.
    tokens: Vec<u32>,
    /// The tools whose schemas the matcher holds, unless it holds them all.
    compiled: Option<Vec<usize>>,
    /// While the model writes the input of a tool that has a grammar for it.
    input: Option<InputMatcher>,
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

    /// The guide for a request, if it needs one. `reply` is `None` for a raw completion.
    pub fn matcher_for(
        &self,
        constraint: &Constraint,
        reply: Option<ChatContext>,
    ) -> Result<Option<GrammarMatcher>> {
        if !is_needed(constraint, reply) {
            return Ok(None);
        }
        if *constraint != Constraint::None && reply.is_some_and(|reply| reply.chat.continue_final_message) {
            let reason = "a message cannot be continued under a grammar or a response format";
            return Err(Error::argument("continue_final_message", reason));
        }
        on_deep_stack(|| self.compile(constraint, reply)).map(Some)
    }

    fn compile(&self, constraint: &Constraint, reply: Option<ChatContext>) -> Result<GrammarMatcher> {
        let answer = compose::of_constraint(constraint, &mut Budget::default()).map_err(invalid)?;
        let has_lark =
            answer.iter().flat_map(|answer| &answer.grammars).any(|part| part.lark_grammar.is_some());
        let rules = if has_lark && !matches!(constraint, Constraint::Regex(_)) {
            Rules::Lark
        } else {
            Rules::Generated
        };
        let Some(reply) = reply else {
            return self.start(answer.unwrap_or_else(|| TopLevelGrammar::from_regex("")), rules);
        };

        let compiler = self.compiler()?;
        let mut grammar = ReplyGrammar::new(reply, answer.clone(), rules, compiler)?;
        if grammar.tools.iter().map(|tool| tool.work).sum::<usize>() <= MAX_EAGER_WORK
            && let Ok(guide) = self.start(grammar.with_schemas(|_| true), rules)
        {
            let has_inputs = grammar.tools.iter().any(|tool| tool.input.is_some());
            return Ok(GrammarMatcher { calls: has_inputs.then(|| Calls::new(grammar, None)), ..guide });
        }

        // Compiled apart, the parts show which of them is at fault, if any is.
        if let Some(answer) = answer {
            self.start(answer, rules)?;
        }
        for index in 0..grammar.tools.len() {
            cancel::check()?;
            if let Some(Err(reason)) = grammar.arguments_alone(index).map(|alone| compiler.build(alone)) {
                let tool = &mut grammar.tools[index];
                if tool.is_strict {
                    return Err(in_tool(&tool.name, &reason));
                }
                tool.arguments = None;
            }
        }
        let guide = self.start(grammar.with_schemas(|_| false), rules)?;
        Ok(GrammarMatcher { calls: Some(Calls::new(grammar, Some(Vec::new()))), ..guide })
    }

    fn start(&self, grammar: TopLevelGrammar, rules: Rules) -> Result<GrammarMatcher> {
        cancel::check()?;
        let compiler = Arc::clone(self.compiler()?);
        let mut guide = GrammarMatcher {
            matcher: Matcher::new(Ok(compiler.parser(grammar, rules).map_err(invalid)?)),
            rules,
            token_bitmask: SimpleVob::new(),
            vocab_size: self.vocab_size,
            end_tokens: Arc::clone(&self.end_tokens),
            compiler,
            calls: None,
        };
        guide.compute_mask()?;
        Ok(guide)
    }

    fn compiler(&self) -> Result<&Arc<Compiler>> {
        self.compiler.get_or_init(|| self.index_vocabulary().map(Arc::new)).as_ref().map_err(Error::clone)
    }

    fn index_vocabulary(&self) -> Result<Compiler> {
        let word = |token| {
            let hidden = self.tokenizer.is_control(token) && !self.markup_tokens.contains(&token);
            let marker: &[u8] = if hidden || self.end_tokens.contains(&token) {
                &[TokTrie::SPECIAL_TOKEN_MARKER]
            } else {
                &[]
            };
            [marker, self.tokenizer.bytes(token)].concat()
        };
        Compiler::new((0..self.vocab_size as u32).map(word).collect())
    }
}

impl Calls {
    fn new(grammar: ReplyGrammar, compiled: Option<Vec<usize>>) -> Self {
        Self { grammar: Arc::new(grammar), recent: Vec::new(), tokens: Vec::new(), compiled, input: None }
    }

    fn push(&mut self, token: u32, compiler: &Compiler) -> Result<()> {
        let bytes = compiler.trie().token(token);
        self.tokens.push(token);
        self.recent.extend(bytes);
        self.recent.drain(..self.recent.len().saturating_sub(RECENT_BYTES));
        if let Some(input) = &mut self.input {
            catch_panic(invalid, || input.advance(bytes, compiler).map_err(invalid))?;
        }
        self.input.take_if(|input| input.has_ended());
        Ok(())
    }

    /// If a tool has just been named whose schema the matcher lacks, a matcher that has it, at the same place.
    fn matcher_with_named_tool(&mut self, compiler: &Compiler) -> Result<Option<Matcher>> {
        let Some(compiled) = &mut self.compiled else { return Ok(None) };
        let (grammar, tokens) = (&self.grammar, &self.tokens);
        let Some(named) = grammar.last_named(&self.recent).filter(|named| !compiled.contains(named)) else {
            return Ok(None);
        };
        let tool = &grammar.tools[named];
        // The schemas of earlier calls are kept while there is room, since an argument can look like a new call.
        if compiled.iter().map(|&earlier| grammar.tools[earlier].work).sum::<usize>() + tool.work
            > MAX_WORK / 4
        {
            compiled.clear();
        }
        compiled.push(named);
        let matcher = on_deep_stack(|| {
            let parser =
                compiler.parser(grammar.with_schemas(|tool| compiled.contains(&tool)), grammar.rules);
            let mut matcher = Matcher::new(Ok(parser.map_err(|reason| in_tool(&tool.name, &reason))?));
            matcher.consume_tokens(tokens).map_err(invalid)?;
            Ok(matcher)
        });
        if tool.is_strict { matcher.map(Some) } else { Ok(matcher.ok()) }
    }
}

impl GrammarMatcher {
    /// A copy that goes its own way, and shares the compiled grammar.
    pub fn fork(&self) -> Self {
        self.clone()
    }

    /// Forbids the tokens that cannot come next. The model's end tokens are among them unless it `may_end`.
    pub fn apply_token_bitmask(&self, logits: &mut [f32], may_end: bool) {
        let may_end = may_end && self.token_bitmask.get(self.vocab_size);
        let ends: Vec<_> = self
            .end_tokens
            .iter()
            .filter(|_| may_end)
            .map(|&token| (token, logits[token as usize]))
            .collect();
        for (logits, &bits) in logits.chunks_mut(32).zip(self.token_bitmask.as_slice()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        ends.into_iter().for_each(|(token, logit)| logits[token as usize] = logit);
    }

    pub fn accept_token(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(invalid)?;
        if let Some(calls) = &mut self.calls {
            calls.push(token, &self.compiler)?;
            if let Some(matcher) = calls.matcher_with_named_tool(&self.compiler)? {
                self.matcher = matcher;
            }
        }
        self.compute_mask()
    }

    fn compute_mask(&mut self) -> Result<()> {
        self.token_bitmask = self.matcher.compute_mask_or_eos().map_err(invalid)?;
        if self.rules == Rules::Lark {
            check_mask_work(self.matcher.last_step_stats().map_err(invalid)?).map_err(invalid)?;
        }
        let Some(calls) = &mut self.calls else { return Ok(()) };
        let input_start = self.compiler.extra.input_start;
        if self.token_bitmask.is_allowed(input_start)
            && let Some(tool) = calls.grammar.last_named(&calls.recent)
            && let Some(input) = &calls.grammar.tools[tool].input
        {
            calls.input = Some(input.clone());
            calls.tokens.push(input_start);
            self.matcher.consume_token(input_start).map_err(invalid)?;
            self.token_bitmask = self.matcher.compute_mask_or_eos().map_err(invalid)?;
        }
        if let Some(input) = &mut calls.input {
            self.token_bitmask.and(&catch_panic(invalid, || input.mask(&self.compiler).map_err(invalid))?);
        }
        Ok(())
    }

    /// Whether no more text can follow.
    pub fn is_finished(&self) -> bool {
        self.token_bitmask.first_bit_set().is_none_or(|first| first >= self.vocab_size)
    }
}

impl std::fmt::Debug for GrammarMatcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Guide").field("allowed_tokens", &self.token_bitmask.num_set()).finish_non_exhaustive()
    }
}

fn invalid(error: impl std::fmt::Display) -> Error {
    Error::argument("grammar", reason(error))
}
