//! Which tokens may come next, as llguidance works it out.

use std::sync::{Arc, OnceLock};

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use super::{Reply, compose, is_needed, schema};
use crate::error::contain;
use crate::text::Tokenizer;
use crate::{Constraint, Error, Result};

/// llguidance's compiler recurses once for each rule that a chain of rules names. This is enough for the
/// longest chain that fits in the largest grammar, and takes no memory until it is used.
const COMPILER_STACK_BYTES: usize = 512 << 20;

/// Compiles grammars for one model.
pub(crate) struct Grammars {
    tokenizer: Tokenizer,
    vocab_size: usize,
    end_tokens: Arc<[u32]>,
    /// Control tokens that are markup, and that grammars therefore see as their text.
    markup_tokens: Vec<u32>,
    /// Indexing the vocabulary takes a moment, so it waits for the first grammar.
    factory: OnceLock<Result<ParserFactory>>,
}

/// One generation's place in its grammar.
pub(crate) struct Guide {
    matcher: Matcher,
    /// One more entry than there are tokens. The last says whether the text may end here.
    allowed: SimpleVob,
    vocab_size: usize,
    end_tokens: Arc<[u32]>,
}

impl Grammars {
    pub fn new(tokenizer: Tokenizer, vocab_size: usize, end_tokens: &[u32], markup_tokens: &[u32]) -> Self {
        let end_tokens = end_tokens.iter().copied().filter(|&token| (token as usize) < vocab_size).collect();
        Self {
            tokenizer,
            vocab_size,
            end_tokens,
            markup_tokens: markup_tokens.into(),
            factory: OnceLock::new(),
        }
    }

    /// The guide for a request, if it needs one. `reply` is `None` for a raw completion.
    pub fn guide(&self, constraint: &Constraint, reply: Option<Reply>) -> Result<Option<Guide>> {
        if !is_needed(constraint, reply) {
            return Ok(None);
        }
        std::thread::scope(|scope| {
            let compiler =
                std::thread::Builder::new().name("hanzo-grammar".into()).stack_size(COMPILER_STACK_BYTES);
            let compiler =
                compiler.spawn_scoped(scope, || contain(Error::Internal, || self.compile(constraint, reply)));
            let compiler =
                compiler.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
            compiler
                .join()
                .unwrap_or_else(|_| Err(Error::Internal("the grammar compiler stopped".into())))
                .map(Some)
        })
    }

    fn compile(&self, constraint: &Constraint, reply: Option<Reply>) -> Result<Guide> {
        let answer = compose::answer(constraint).map_err(|reason| Error::argument("grammar", reason))?;
        let Some(reply) = reply else {
            return self.start(answer.unwrap_or_else(|| TopLevelGrammar::from_regex("")));
        };
        let grammar = reply.grammar(answer.clone()).map_err(|reason| Error::argument("tools", reason))?;
        self.start(grammar).map_err(|error| {
            // Compiled apart, the parts show which of them is at fault.
            let in_tool = reply.tools().find_map(|tool| {
                let alone = self.start(TopLevelGrammar::from_json_schema(schema::of_arguments(tool).ok()?));
                let Err(Error::InvalidArgument { reason, .. }) = alone else { return None };
                Some(Error::argument("tools", format!("in the tool `{}`: {reason}", tool.name)))
            });
            answer.and_then(|answer| self.start(answer).err()).or(in_tool).unwrap_or(error)
        })
    }

    fn start(&self, grammar: TopLevelGrammar) -> Result<Guide> {
        let factory = self.factory.get_or_init(|| self.index_vocabulary()).as_ref().map_err(Error::clone)?;
        let mut matcher = Matcher::new(Ok(factory.create_parser(grammar).map_err(invalid)?));
        let allowed = matcher.compute_mask_or_eos().map_err(invalid)?;
        Ok(Guide { matcher, allowed, vocab_size: self.vocab_size, end_tokens: Arc::clone(&self.end_tokens) })
    }

    fn index_vocabulary(&self) -> Result<ParserFactory> {
        let word = |token| {
            let hidden = self.tokenizer.is_control(token) && !self.markup_tokens.contains(&token);
            let marker: &[u8] = if hidden || self.end_tokens.contains(&token) {
                &[TokTrie::SPECIAL_TOKEN_MARKER]
            } else {
                &[]
            };
            [marker, self.tokenizer.bytes(token)].concat()
        };
        // A model may have several end tokens or none, so the grammar gets one of its own.
        let end = self.vocab_size as u32;
        let words: Vec<_> = (0..end).map(word).chain([b"\xff<end of grammar>".to_vec()]).collect();
        let vocabulary: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&TokRxInfo::new(end + 1, end), &words)));
        let mut factory =
            ParserFactory::new_simple(&vocabulary).map_err(|error| Error::Internal(error.to_string()))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl Guide {
    /// A copy that goes its own way, and shares the compiled grammar.
    pub fn fork(&self) -> Self {
        let (allowed, end_tokens) = (self.allowed.clone(), Arc::clone(&self.end_tokens));
        Self { matcher: self.matcher.clone(), allowed, end_tokens, ..*self }
    }

    /// Forbids the tokens that cannot come next. The model's end tokens are among them unless it `may_end`.
    pub fn restrict(&self, logits: &mut [f32], may_end: bool) {
        let may_end = may_end && self.allowed.get(self.vocab_size);
        let ends: Vec<_> = self
            .end_tokens
            .iter()
            .filter(|_| may_end)
            .map(|&token| (token, logits[token as usize]))
            .collect();
        for (logits, &bits) in logits.chunks_mut(32).zip(self.allowed.as_slice()) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if bits >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        ends.into_iter().for_each(|(token, logit)| logits[token as usize] = logit);
    }

    pub fn advance(&mut self, token: u32) -> Result<()> {
        if self.end_tokens.contains(&token) {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(invalid)?;
        self.allowed = self.matcher.compute_mask_or_eos().map_err(invalid)?;
        Ok(())
    }

    /// Whether no more text can follow.
    pub fn is_finished(&self) -> bool {
        self.allowed.first_bit_set().is_none_or(|first| first >= self.vocab_size)
    }
}

fn invalid(error: impl std::fmt::Display) -> Error {
    Error::argument("grammar", format!("{:.600}", error.to_string().trim()))
}
