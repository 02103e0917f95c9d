//! What is asked of a model.

mod messages;
mod sampling;

use std::collections::HashMap;
use std::sync::Arc;

pub use messages::{TextMessageRole, TextMessages};
pub(crate) use sampling::Sampling;
pub use sampling::{LogitsProcessor, StopTokens};

/// A chat with options: `RequestBuilder::new().add_message(..).set_sampler_temperature(0.2)`.
pub type RequestBuilder = Request<TextMessages>;

/// A raw prompt with options: `CompletionRequest::new("Once upon a time").set_sampler_max_len(50)`.
pub type CompletionRequest = Request<Prompt>;

/// An input and the options for continuing it. Use it as [`RequestBuilder`] or [`CompletionRequest`].
///
/// Sampling options that are not set come from the model's generation config, and failing that are a
/// temperature of 0.7, a top-p of 0.9 and a top-k of 50. Values are checked when the request is sent.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Request<Input> {
    pub(crate) input: Input,
    pub(crate) sampling: Sampling,
}

/// Text or token ids for the model to continue, with no chat template.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Prompt {
    /// Control tokens in the text are parsed, and a start token is added if the tokenizer has one.
    Text(String),
    /// Used exactly as given.
    Tokens(Vec<u32>),
}

impl RequestBuilder {
    /// A chat with no messages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// See [`TextMessages::add_message`].
    pub fn add_message(self, role: TextMessageRole, text: impl ToString) -> Self {
        Self { input: self.input.add_message(role, text), ..self }
    }

    /// See [`TextMessages::enable_thinking`].
    pub fn enable_thinking(self, enable: bool) -> Self {
        Self { input: self.input.enable_thinking(enable), ..self }
    }

    /// See [`TextMessages::parse_control_tokens`].
    pub fn parse_control_tokens(self, parse: bool) -> Self {
        Self { input: self.input.parse_control_tokens(parse), ..self }
    }
}

impl From<TextMessages> for RequestBuilder {
    fn from(input: TextMessages) -> Self {
        Self { input, sampling: Sampling::default() }
    }
}

impl CompletionRequest {
    /// Continues a text.
    pub fn new(text: impl ToString) -> Self {
        Self { input: Prompt::Text(text.to_string()), sampling: Sampling::default() }
    }

    /// Continues token ids.
    pub fn from_tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self { input: Prompt::Tokens(tokens.into()), sampling: Sampling::default() }
    }
}

impl From<&str> for CompletionRequest {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl From<String> for CompletionRequest {
    fn from(text: String) -> Self {
        Self::new(text)
    }
}

impl<Input> Request<Input> {
    /// Divides the logits. Zero always takes the likeliest token.
    pub fn set_sampler_temperature(mut self, temperature: f64) -> Self {
        self.sampling.temperature = Some(temperature);
        self
    }

    /// Always takes the likeliest token: a temperature of zero.
    pub fn set_deterministic_sampler(self) -> Self {
        self.set_sampler_temperature(0.0)
    }

    /// Keeps only the `k` likeliest tokens. Zero keeps all.
    pub fn set_sampler_topk(mut self, k: usize) -> Self {
        self.sampling.top_k = Some(k);
        self
    }

    /// Keeps the fewest likeliest tokens whose probabilities add up to `p`. One keeps all.
    pub fn set_sampler_topp(mut self, p: f64) -> Self {
        self.sampling.top_p = Some(p);
        self
    }

    /// Drops tokens less than `p` times as likely as the likeliest. Zero keeps all.
    pub fn set_sampler_minp(mut self, p: f64) -> Self {
        self.sampling.min_p = Some(p);
        self
    }

    /// Scales down the logit of each token that is in the prompt or the output. One changes nothing.
    pub fn set_sampler_repetition_penalty(mut self, penalty: f32) -> Self {
        self.sampling.repetition_penalty = Some(penalty);
        self
    }

    /// Subtracted from a token's logit once for each time that it was generated.
    pub fn set_sampler_frequency_penalty(mut self, penalty: f32) -> Self {
        self.sampling.frequency_penalty = penalty;
        self
    }

    /// Subtracted from a token's logit if it was generated at all.
    pub fn set_sampler_presence_penalty(mut self, penalty: f32) -> Self {
        self.sampling.presence_penalty = penalty;
        self
    }

    /// Added to the logits of these token ids. Negative infinity forbids a token.
    pub fn set_sampler_logits_bias(mut self, bias: HashMap<u32, f32>) -> Self {
        self.sampling.logit_bias = bias;
        self
    }

    /// Fixes the random draws: on one machine, the same request and seed give the same output.
    pub fn set_sampler_seed(mut self, seed: u64) -> Self {
        self.sampling.seed = Some(seed);
        self
    }

    /// The most tokens to generate. By default the context is the only limit.
    pub fn set_sampler_max_len(mut self, tokens: usize) -> Self {
        self.sampling.max_tokens = Some(tokens);
        self
    }

    /// Ends the output before any of these strings or tokens. Call it twice to give both.
    pub fn set_sampler_stop_toks(mut self, stop: StopTokens) -> Self {
        match stop {
            StopTokens::Seqs(strings) => self.sampling.stop_strings = strings,
            StopTokens::Ids(tokens) => self.sampling.stop_tokens = tokens,
        }
        self
    }

    /// Goes on past the model's end-of-sequence tokens.
    pub fn set_sampler_ignore_eos(mut self, ignore: bool) -> Self {
        self.sampling.ignore_eos = ignore;
        self
    }

    /// Returns the logprob of each generated token.
    pub fn return_logprobs(mut self, wanted: bool) -> Self {
        self.sampling.top_logprobs = wanted.then(|| self.sampling.top_logprobs.unwrap_or(0));
        self
    }

    /// Returns logprobs, with those of the `n` likeliest tokens at each position.
    pub fn set_sampler_topn_logprobs(mut self, n: usize) -> Self {
        self.sampling.top_logprobs = Some(n);
        self
    }

    /// Lets `processor` change the logits before each token is drawn. Processors run in the order added.
    pub fn add_logits_processor(mut self, processor: Arc<dyn LogitsProcessor>) -> Self {
        self.sampling.processors.push(processor);
        self
    }
}
