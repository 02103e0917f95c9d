//! The sampling options of a request: their one definition, their limits and their builder methods.
//!
//! [`SamplingParams`] is both what the sampler reads and what clients send. The chat, completions, Responses and
//! Messages routes deserialize it from the top level of a request's JSON, Python's keywords arrive the same way, and
//! the OpenAPI page shows its schema, with its fields' doc comments as descriptions. To add an option:
//!
//! 1. Here, add a field, a rule in [`SamplingParams::validate`] if it has limits, and a builder method.
//! 2. Use it, usually in the sampler.
//! 3. Declare its type in the Python package's `_sampling.py`. A test fails until you do.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;

use super::{PromptLogitsObserver, sampling_json};
use crate::{Constraint, Error, LogitsProcessor, Result};

const MAX_CHOICES: usize = 128;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 1000;

// The doc comments are written for HTTP clients, so they give the ranges that the protocols allow. Those of
// `validate`, which apply to Rust callers, are wider.
#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[serde(default)]
pub struct SamplingParams {
    /// The most tokens in each answer.
    pub max_tokens: Option<usize>,
    /// The fewest tokens in each answer: until then, the model cannot end it.
    pub min_tokens: usize,
    /// Divides the logits. From 0, which is greedy decoding, to 2.
    pub temperature: Option<f64>,
    /// Keep the fewest likeliest tokens whose probabilities add up to this.
    pub top_p: Option<f64>,
    /// Keep this many of the likeliest tokens. 0 or -1 keeps all.
    #[serde(deserialize_with = "sampling_json::top_k")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<i64>"))]
    pub top_k: Option<usize>,
    /// Drop the tokens whose probability is under this fraction of the likeliest token's.
    pub min_p: Option<f64>,
    /// Subtracted from a token's logit for each time that it was generated. From -2 to 2.
    pub frequency_penalty: f32,
    /// Subtracted from a token's logit if it was generated at all. From -2 to 2.
    pub presence_penalty: f32,
    /// Discourages the tokens of the prompt and the output. Above 0; 1 changes nothing.
    pub repetition_penalty: Option<f32>,
    /// From token ids to biases between -100 and 100. -100 forbids a token.
    #[serde(deserialize_with = "sampling_json::logit_bias")]
    pub logit_bias: HashMap<u32, f32>,
    /// Makes the output repeatable on one machine.
    #[serde(deserialize_with = "sampling_json::deserialize_seed")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<i128>"))]
    pub seed: Option<u64>,
    /// Strings that end the answer, and are left out of it.
    #[serde(rename = "stop", deserialize_with = "sampling_json::stop_strings")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<sampling_json::Stop>"))]
    pub stop_strings: Vec<String>,
    /// Tokens that end the answer, as the model's own end tokens do.
    pub stop_token_ids: Vec<u32>,
    /// Go on past the model's end tokens.
    pub ignore_eos: bool,
    /// A form that the output must have. A string is GBNF, as in llama.cpp. It cannot be given with `response_format`.
    #[serde(rename = "grammar", deserialize_with = "sampling_json::grammar")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<sampling_json::GrammarField>"))]
    pub constraint: Constraint,
    /// The most tokens of reasoning in a chat's answer. The reasoning is then closed, and the answer follows. -1 is no limit.
    #[serde(deserialize_with = "sampling_json::token_budget")]
    #[cfg_attr(feature = "schema", schemars(with = "Option<i64>"))]
    pub thinking_budget_tokens: Option<usize>,
    /// Drop the start of a prompt that is too long, instead of refusing it.
    pub truncate_sequence: bool,
    /// The loaded adapters to use, in the place of the model's default. An empty list is the model with none.
    pub adapters: Option<Vec<String>>,

    // Each route has its own spelling of the next three, or lacks them.
    /// The number of choices to generate. `None` is one.
    #[serde(skip)]
    pub n: Option<usize>,
    /// How many alternatives to return beside each token's logprob. `None` if no logprobs are wanted.
    #[serde(skip)]
    pub top_logprobs: Option<usize>,
    /// Whether to return the logprobs of the prompt's tokens.
    #[serde(skip)]
    pub prompt_logprobs: bool,

    // Only Rust code can set the rest.
    #[serde(skip)]
    pub logits_processors: Vec<Arc<dyn LogitsProcessor>>,
    #[serde(skip)]
    pub prompt_logits_observer: Option<PromptLogitsObserver>,
    /// Lets a test stand in for a slow grammar: the request's mask thread takes one permit before each token bitmask.
    #[serde(skip)]
    pub mask_permits: Option<flume::Receiver<()>>,
}

impl SamplingParams {
    /// Fills in the options that are not set from `defaults`, which come from the model's generation config.
    pub fn with_defaults(self, defaults: &Self) -> Self {
        Self {
            temperature: self.temperature.or(defaults.temperature),
            top_k: self.top_k.or(defaults.top_k),
            top_p: self.top_p.or(defaults.top_p),
            min_p: self.min_p.or(defaults.min_p),
            repetition_penalty: self.repetition_penalty.or(defaults.repetition_penalty),
            ..self
        }
    }

    /// The options for the sampler of one of the request's `n` choices.
    ///
    /// Each choice has its own seed. The first keeps the request's, so it samples what it would alone, and only the
    /// first scores the prompt. The constraint is left out, since it has been compiled by then.
    pub fn for_choice(&self, index: usize) -> Self {
        let seed = self.seed.map(|seed| seed.wrapping_add((index as u64) << 40));
        let prompt_logprobs = self.prompt_logprobs && index == 0;
        Self { seed, prompt_logprobs, constraint: Constraint::None, ..self.clone() }
    }

    /// Checks each option's limits. An error names the option as OpenAI's API does.
    pub fn validate(&self, vocab_size: usize) -> Result<()> {
        let invalid = |name: &'static str, rule: &str| Err(Error::argument(name, rule));
        let is_out_of_vocab = |token: &u32| *token as usize >= vocab_size;

        if self.temperature.is_some_and(|temperature| !(0.0..=1e6).contains(&temperature)) {
            return invalid("temperature", "it must be between 0 and 1,000,000");
        }
        for (name, probability) in [("top_p", self.top_p), ("min_p", self.min_p)] {
            if probability.is_some_and(|probability| !(0.0..=1.0).contains(&probability)) {
                return invalid(name, "it must be between 0 and 1");
            }
        }
        if self.repetition_penalty.is_some_and(|penalty| !penalty.is_normal() || penalty < 0.0) {
            return invalid("repetition_penalty", "it must be a finite number above 0");
        }
        if !self.frequency_penalty.is_finite() {
            return invalid("frequency_penalty", "it must be a finite number");
        }
        if !self.presence_penalty.is_finite() {
            return invalid("presence_penalty", "it must be a finite number");
        }
        if self.logit_bias.keys().any(is_out_of_vocab) {
            return invalid("logit_bias", &format!("token ids must be below {vocab_size}"));
        }
        if self.logit_bias.values().any(|&bias| bias.is_nan() || bias == f32::INFINITY) {
            return invalid("logit_bias", "each bias must be finite, or negative infinity");
        }
        if self.max_tokens.is_some_and(|max_tokens| self.min_tokens > max_tokens) {
            return invalid("min_tokens", "it must be at most `max_tokens`");
        }
        if self.n.is_some_and(|n| !(1..=MAX_CHOICES).contains(&n)) {
            return invalid("n", &format!("it must be between 1 and {MAX_CHOICES}"));
        }
        if self.stop_token_ids.iter().any(is_out_of_vocab) {
            return invalid("stop", &format!("token ids must be below {vocab_size}"));
        }
        let has_bad_stop =
            self.stop_strings.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_BYTES);
        if has_bad_stop || self.stop_strings.len() > MAX_STOP_STRINGS {
            let rule = format!("give at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes");
            return invalid("stop", &rule);
        }
        if self.top_logprobs.is_some_and(|count| count > MAX_TOP_LOGPROBS) {
            return invalid("top_logprobs", &format!("it must be at most {MAX_TOP_LOGPROBS}"));
        }
        Ok(())
    }
}

/// The public builder methods for [`SamplingParams`], for a type that keeps them in a field named `sampling`.
///
/// That type is `Request`. It also holds a toolbox, so it is defined in a later crate, and Rust lets only that crate
/// give it methods. This macro keeps each method in the file that defines its option.
#[macro_export]
macro_rules! sampling_builder_methods {
    () => {
        /// Names the adapters to use, in the place of the model's default or its gate's choice.
        ///
        /// An empty list, or `base`, is the model without adapters.
        pub fn set_adapters(mut self, names: Vec<String>) -> Self {
            self.sampling.adapters = Some(names);
            self
        }

        /// Divides the logits. Zero always takes the likeliest token.
        pub fn set_sampler_temperature(mut self, temperature: f64) -> Self {
            self.sampling.temperature = Some(temperature);
            self
        }

        /// Decodes greedily, always taking the likeliest token: a temperature of zero.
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
        pub fn set_sampler_logits_bias(mut self, bias: std::collections::HashMap<u32, f32>) -> Self {
            self.sampling.logit_bias = bias;
            self
        }

        /// Seeds the sampler: on one machine, the same request and seed give the same output.
        pub fn set_sampler_seed(mut self, seed: u64) -> Self {
            self.sampling.seed = Some(seed);
            self
        }

        /// The most tokens to generate. By default the context is the only limit.
        pub fn set_sampler_max_len(mut self, tokens: usize) -> Self {
            self.sampling.max_tokens = Some(tokens);
            self
        }

        /// The fewest tokens to generate. Until then end tokens and stop tokens cannot be sampled, and stop strings
        /// are ordinary text. A grammar that is complete, or the end of the context, still ends the output.
        pub fn set_sampler_min_len(mut self, tokens: usize) -> Self {
            self.sampling.min_tokens = tokens;
            self
        }

        /// The most tokens of reasoning in a chat's answer. At the budget the reasoning is closed, and the answer follows.
        ///
        /// A character or a tag that the model has begun is finished first. A model that does not reason is unaffected.
        pub fn set_thinking_budget_tokens(mut self, tokens: usize) -> Self {
            self.sampling.thinking_budget_tokens = Some(tokens);
            self
        }

        /// Generates up to 128 answers to the one input.
        pub fn set_sampler_n_choices(mut self, n: usize) -> Self {
            self.sampling.n = Some(n);
            self
        }

        /// Holds the output to a grammar. It can still be cut short by the token limit.
        pub fn set_constraint(mut self, constraint: $crate::Constraint) -> Self {
            self.sampling.constraint = constraint;
            self
        }

        /// Shortens a prompt that does not fit in the context, instead of refusing it.
        ///
        /// A chat loses its oldest exchanges and keeps its instructions. If that is not enough, and for a raw
        /// prompt, tokens are cut from the start, unless there are images. That leaves room for the token
        /// limit, up to half of the context, or for a quarter of it if there is no limit.
        pub fn with_truncate_sequence(mut self, truncate: bool) -> Self {
            self.sampling.truncate_sequence = truncate;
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

        /// Lets `processor` change the logits before each token is sampled. Processors run in the order added.
        pub fn add_logits_processor(
            mut self,
            processor: std::sync::Arc<dyn $crate::LogitsProcessor>,
        ) -> Self {
            self.sampling.logits_processors.push(processor);
            self
        }
    };
}
