//! Turns an answer's tokens into what the caller sees, and decides where it ends.

use hanzo_engine_core::{Delta, FinishReason, Logprob, TokenLogprobs};
use hanzo_engine_sampler::Logprobs;
use hanzo_engine_text::tool_parser::OutputParser;
use hanzo_engine_text::{Detokenizer, Tokenizer};

#[derive(Clone)]
pub struct OutputProcessor {
    pub tokenizer: Tokenizer,
    pub stops: StopStrings,
    /// `None` for a raw completion.
    pub parser: Option<OutputParser>,
    /// The control tokens that are not left out of the text.
    pub markup_tokens: Vec<u32>,
    pub end_tokens: Vec<u32>,
    pub min_tokens: usize,
    pub max_tokens: usize,
    /// Whether the output begins a text of its own, as an answer does, rather than going on with the prompt's.
    pub starts_text: bool,
}

/// A request's stop strings, each in the stream of text that it applies to.
#[derive(Clone)]
pub struct StopStrings {
    /// All of the output, before it is parsed.
    raw: Detokenizer,
    /// A chat's answer, without its reasoning and its tool calls.
    answer: Detokenizer,
}

impl StopStrings {
    pub fn new(strings: Vec<String>, parser: Option<&OutputParser>) -> Self {
        // The tag that closes the reasoning never reaches the answer, so a stop string that has it means the raw text.
        let applies_to_raw = |stop: &String| match parser {
            Some(parser) => parser.pending_reasoning().is_some_and(|(tags, _)| stop.contains(tags.close)),
            None => true,
        };
        let (raw, answer) = strings.into_iter().partition(applies_to_raw);
        Self { raw: Detokenizer::new(raw), answer: Detokenizer::new(answer) }
    }
}

impl OutputProcessor {
    /// The stop string that ended the output.
    pub(super) fn stopped_by(&self) -> Option<&str> {
        self.stops.answer.stopped_by().or(self.stops.raw.stopped_by())
    }

    /// Adds the `count`th token. Returns what can now be shown, and why the output has ended if it has.
    pub(super) fn push(
        &mut self,
        token: Option<u32>,
        count: usize,
        grammar_finished: bool,
    ) -> (Delta, Option<FinishReason>) {
        let is_end = token.is_some_and(|token| self.end_tokens.contains(&token));
        let may_stop = count > self.min_tokens;
        let mut text = match token {
            Some(token) if !is_end => self.decode(token, may_stop),
            _ => String::new(),
        };
        let mut stopped = is_end || grammar_finished || self.stops.raw.stopped_by().is_some();
        let is_last = stopped || count >= self.max_tokens;
        if is_last {
            text += &self.stops.raw.finish();
        }

        let mut delta = Delta::default();
        if let Some(parser) = &mut self.parser {
            delta = parser.push(&text, is_last);
            let answer = &mut self.stops.answer;
            let mut content = answer.push(delta.content.take().unwrap_or_default().as_bytes(), may_stop);
            // A call ends the text before it, so what was held back there cannot become a stop string.
            if is_last || parser.is_done() || !delta.tool_calls.is_empty() {
                content += &answer.finish();
            }
            delta.content = Some(content).filter(|content| !content.is_empty());
            stopped |= answer.stopped_by().is_some();
            if parser.is_done() || (stopped && parser.has_tool_calls()) {
                return (delta, Some(FinishReason::ToolCalls));
            }
        } else {
            delta.content = Some(text);
        }
        let reason = if stopped { Some(FinishReason::Stop) } else { is_last.then_some(FinishReason::Length) };
        (delta, reason)
    }

    /// The raw text that `token` makes certain.
    fn decode(&mut self, token: u32, may_stop: bool) -> String {
        if self.tokenizer.is_control(token) && !self.markup_tokens.contains(&token) {
            return String::new();
        }
        let mut bytes = self.tokenizer.bytes(token);
        if std::mem::take(&mut self.starts_text) {
            bytes = self.tokenizer.strip_prefix_space(bytes);
        }
        self.stops.raw.push(bytes, may_stop)
    }

    pub(super) fn describe(&self, token: u32, Logprobs { logprob, top }: Logprobs) -> TokenLogprobs {
        let describe = |(token, logprob)| Logprob::new(token, logprob, self.tokenizer.bytes(token).to_vec());
        TokenLogprobs::new(describe((token, logprob)), top.into_iter().map(describe).collect())
    }
}
