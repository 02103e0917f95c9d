//! Limits the tokens that a model spends on reasoning, by writing the markup that closes it in the model's place.

use hanzo_engine_core::Result;
use hanzo_engine_text::Tokenizer;
use hanzo_engine_text::tool_parser::OutputParser;

/// How many tokens past its budget a model may take to finish a tag, or the start of a call, that it has begun.
const MAX_TOKENS_TO_FINISH_MARKUP: usize = 64;

#[derive(Clone)]
pub struct ThinkingBudget {
    max_tokens: usize,
    num_reasoning_tokens: usize,
    /// The markup that ends the reasoning, after which the model chooses between an answer and a call.
    close: Vec<u32>,
    /// The same, and then the start of an answer. It is for a model that has begun to reason again.
    close_and_answer: Vec<u32>,
    has_closed: bool,
}

impl ThinkingBudget {
    /// `parser` is at the start of the reply. The result is `None` for a model that does not reason.
    pub fn new(max_tokens: usize, parser: &OutputParser, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let Some(close) = parser.syntax().end_of_reasoning() else { return Ok(None) };
        Ok(Some(Self {
            max_tokens,
            num_reasoning_tokens: 0,
            close: tokenizer.encode(close, false)?,
            close_and_answer: tokenizer.encode(&[close, parser.pending_answer_start()].concat(), false)?,
            has_closed: false,
        }))
    }

    /// Accounts for the token that the model is about to choose. Returns the tokens that must come instead, if any.
    pub(super) fn before_token(&mut self, parser: &OutputParser, is_inside_character: bool) -> &[u32] {
        if !parser.is_reasoning() {
            return &[];
        }
        let allowance = if parser.is_inside_markup() { MAX_TOKENS_TO_FINISH_MARKUP } else { 0 };
        if is_inside_character || self.num_reasoning_tokens < self.max_tokens.saturating_add(allowance) {
            self.num_reasoning_tokens += 1;
            return &[];
        }
        if std::mem::replace(&mut self.has_closed, true) { &self.close_and_answer } else { &self.close }
    }
}
