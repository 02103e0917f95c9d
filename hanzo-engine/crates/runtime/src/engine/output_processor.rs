//! Turns a choice's tokens into what the caller sees, and decides where it ends.
//!
//! Each token is detokenized into raw text. For a chat, the parser then splits that into reasoning, content and tool calls.
//! Text that could still become a stop string is held back until that is decided.

use hanzo_engine_core::{Delta, FinishReason, Logprob, TokenLogprobs};
use hanzo_engine_sampler::Logprobs;
use hanzo_engine_text::tool_parser::OutputParser;
use hanzo_engine_text::{Detokenizer, Tokenizer};

use super::ThinkingBudget;

#[derive(Clone)]
pub struct OutputProcessor {
    pub tokenizer: Tokenizer,
    pub stop_strings: StopStrings,
    /// `None` for a raw completion.
    pub parser: Option<OutputParser>,
    pub thinking_budget: Option<ThinkingBudget>,
    /// Special tokens that are kept in the raw text, because the parser reads them.
    pub kept_special_tokens: Vec<u32>,
    /// Tokens that end the output, and add no text.
    pub end_tokens: Vec<u32>,
    pub min_tokens: usize,
    pub max_tokens: usize,
    /// Whether the output is a new text, as a chat's reply is, so that a tokenizer's prefix space is stripped from it.
    pub strips_prefix_space: bool,
}

/// A request's stop strings, each in the stream of text that it applies to.
#[derive(Clone)]
pub struct StopStrings {
    /// Matched against all of the output, before it is parsed.
    raw: Detokenizer,
    /// Matched against a chat's content, without its reasoning and its tool calls.
    content: Detokenizer,
}

impl StopStrings {
    pub fn new(strings: Vec<String>, parser: Option<&OutputParser>) -> Self {
        // The tag that closes the reasoning never reaches the content, so a stop string that has it applies to the raw text.
        let applies_to_raw = |stop: &String| match parser {
            Some(parser) => parser.pending_reasoning().is_some_and(|(tags, _)| stop.contains(&tags.close)),
            None => true,
        };
        let (raw, content) = strings.into_iter().partition(applies_to_raw);
        Self { raw: Detokenizer::new(raw), content: Detokenizer::new(content) }
    }
}

impl OutputProcessor {
    /// The stop string that ended the output.
    pub(super) fn stopped_by(&self) -> Option<&str> {
        self.stop_strings.content.stopped_by().or(self.stop_strings.raw.stopped_by())
    }

    /// Called before the model chooses each token. If its reasoning has used its budget, returns the tokens that close it.
    pub(super) fn tokens_to_force(&mut self) -> &[u32] {
        match (&mut self.thinking_budget, &self.parser) {
            (Some(budget), Some(parser)) => {
                budget.before_token(parser, self.stop_strings.raw.is_inside_character())
            }
            _ => &[],
        }
    }

    pub(super) fn has_thinking_budget(&self) -> bool {
        self.thinking_budget.is_some()
    }

    /// Adds a token, with which the output has `num_output_tokens`. Returns what can now be shown, and the reason if the
    /// output has ended.
    pub(super) fn push(
        &mut self,
        token: Option<u32>,
        num_output_tokens: usize,
        is_grammar_finished: bool,
    ) -> (Delta, Option<FinishReason>) {
        let is_end_token = token.is_some_and(|token| self.end_tokens.contains(&token));
        let may_stop = num_output_tokens > self.min_tokens;
        let mut text = match token {
            Some(token) if !is_end_token => self.detokenize(token, may_stop),
            _ => String::new(),
        };

        let finish_reason =
            if is_end_token || is_grammar_finished || self.stop_strings.raw.stopped_by().is_some() {
                Some(FinishReason::Stop)
            } else if num_output_tokens >= self.max_tokens {
                Some(FinishReason::Length)
            } else {
                None
            };
        if finish_reason.is_some() {
            text += &self.stop_strings.raw.finish();
        }
        self.parse(text, may_stop, finish_reason)
    }

    /// Splits raw text into a delta. A tool call, or a stop string in the content, may change `finish_reason`.
    fn parse(
        &mut self,
        text: String,
        may_stop: bool,
        mut finish_reason: Option<FinishReason>,
    ) -> (Delta, Option<FinishReason>) {
        let Some(parser) = &mut self.parser else {
            let mut delta = Delta::default();
            delta.content = Some(text);
            return (delta, finish_reason);
        };
        let is_last = finish_reason.is_some();
        let mut delta = parser.push(&text, is_last);

        let parsed_content = delta.content.take().unwrap_or_default();
        let mut content = self.stop_strings.content.push(parsed_content.as_bytes(), may_stop);
        // A tool call ends the content before it, so what was held back there can no longer become a stop string.
        if is_last || parser.is_done() || !delta.tool_calls.is_empty() {
            content += &self.stop_strings.content.finish();
        }
        if !content.is_empty() {
            delta.content = Some(content);
        }

        if self.stop_strings.content.stopped_by().is_some() {
            finish_reason = Some(FinishReason::Stop);
        }
        if parser.is_done() || (finish_reason == Some(FinishReason::Stop) && parser.has_tool_calls()) {
            finish_reason = Some(FinishReason::ToolCalls);
        }
        (delta, finish_reason)
    }

    /// The raw text that `token` completes: whole characters that cannot be the start of a stop string.
    fn detokenize(&mut self, token: u32, may_stop: bool) -> String {
        if self.tokenizer.is_control(token) && !self.kept_special_tokens.contains(&token) {
            return String::new();
        }
        let mut bytes = self.tokenizer.token_bytes(token);
        if std::mem::take(&mut self.strips_prefix_space) {
            bytes = self.tokenizer.strip_prefix_space(bytes);
        }
        self.stop_strings.raw.push(bytes, may_stop)
    }

    /// The public form of `token`'s logprobs, in which each token comes with its bytes.
    pub(super) fn with_token_bytes(&self, token: u32, logprobs: Logprobs) -> TokenLogprobs {
        let entry = |token, logprob| Logprob::new(token, logprob, self.tokenizer.token_bytes(token).to_vec());
        let top = logprobs.top.into_iter().map(|(token, logprob)| entry(token, logprob)).collect();
        TokenLogprobs::new(entry(token, logprobs.logprob), top)
    }
}
