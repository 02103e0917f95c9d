//! Sampling options and their limits.

use std::collections::HashMap;
use std::sync::Arc;

use crate::{Constraint, Error, Result};

const MAX_CHOICES: usize = 128;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 1000;

/// A hook that changes the logits before each token is drawn. Closures of the same shape implement it.
///
/// It runs after penalties and biases and before temperature, on the engine's thread: it should be
/// quick, and must not wait for the same model.
pub trait LogitsProcessor: Send + Sync {
    /// Changes `logits`, which has an entry for each token id. `tokens` is the prompt and the output so far.
    ///
    /// # Errors
    /// An error, or a panic, fails this request and no other.
    fn apply(
        &self,
        logits: &mut [f32],
        tokens: &[u32],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>>;
}

impl<F> LogitsProcessor for F
where
    F: Fn(&mut [f32], &[u32]) -> Result<(), Box<dyn std::error::Error + Send + Sync>> + Send + Sync,
{
    fn apply(
        &self,
        logits: &mut [f32],
        tokens: &[u32],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        self(logits, tokens)
    }
}

impl std::fmt::Debug for dyn LogitsProcessor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("LogitsProcessor")
    }
}

#[derive(Clone, Debug, Default)]
pub struct SamplingParams {
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f32>,
    pub frequency_penalty: f32,
    pub presence_penalty: f32,
    pub logit_bias: HashMap<u32, f32>,
    pub seed: Option<u64>,
    pub min_tokens: usize,
    pub max_tokens: Option<usize>,
    pub stop_strings: Vec<String>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    /// `None` if no logprobs are wanted.
    pub top_logprobs: Option<usize>,
    pub prompt_logprobs: bool,
    pub n: Option<usize>,
    pub constraint: Constraint,
    pub truncate_sequence: bool,
    pub logits_processors: Vec<Arc<dyn LogitsProcessor>>,
    pub prompt_logits_observer: Option<PromptLogitsObserver>,
    /// `None` leaves the choice to the model.
    pub adapters: Option<Vec<String>>,
    /// Stands in for a slow grammar: the request's mask thread takes one of these before each mask.
    pub mask_permits: Option<flume::Receiver<()>>,
}

type ObserverFn = dyn Fn(usize, &[f32]) + Send + Sync;

/// Is given each position of a prompt that is scored, and the logits that follow it.
#[derive(Clone)]
pub struct PromptLogitsObserver(pub Arc<ObserverFn>);

impl std::fmt::Debug for PromptLogitsObserver {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Observer")
    }
}

impl SamplingParams {
    /// Fills in what a model's generation config can say.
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

    /// Each answer has its own draws, and the first has those that it would have alone. Only the first scores the prompt.
    pub fn for_choice(&self, index: usize) -> Self {
        let seed = self.seed.map(|seed| seed.wrapping_add((index as u64) << 40));
        let prompt_logprobs = self.prompt_logprobs && index == 0;
        Self { seed, prompt_logprobs, constraint: Constraint::None, ..self.clone() }
    }

    pub fn validate(&self, vocab_size: usize) -> Result<()> {
        let require =
            |holds: bool, name, rule: &str| if holds { Ok(()) } else { Err(Error::argument(name, rule)) };
        let share = |p: Option<f64>| p.is_none_or(|p| (0.0..=1.0).contains(&p));
        let known = |token: &u32| (*token as usize) < vocab_size;
        let token_rule = format!("token ids must be below {vocab_size}");

        let temperature = self.temperature.is_none_or(|t| (0.0..=1e6).contains(&t));
        require(temperature, "temperature", "it must be between 0 and 1,000,000")?;
        require(share(self.top_p), "top_p", "it must be between 0 and 1")?;
        require(share(self.min_p), "min_p", "it must be between 0 and 1")?;
        let repetition = self.repetition_penalty.is_none_or(|penalty| penalty.is_normal() && penalty > 0.0);
        require(repetition, "repetition_penalty", "it must be a finite number above 0")?;
        require(self.frequency_penalty.is_finite(), "frequency_penalty", "it must be a finite number")?;
        require(self.presence_penalty.is_finite(), "presence_penalty", "it must be a finite number")?;
        require(self.logit_bias.keys().all(known), "logit_bias", &token_rule)?;
        let biases = self.logit_bias.values().all(|&bias| bias < f32::INFINITY);
        require(biases, "logit_bias", "each bias must be finite, or negative infinity")?;
        let is_reachable = self.max_tokens.is_none_or(|max_tokens| self.min_tokens <= max_tokens);
        require(is_reachable, "min_tokens", "it must be at most `max_tokens`")?;
        let choices = (1..=MAX_CHOICES).contains(&self.n.unwrap_or(1));
        require(choices, "n", &format!("it must be between 1 and {MAX_CHOICES}"))?;
        require(self.stop_token_ids.iter().all(known), "stop", &token_rule)?;
        let stops = self.stop_strings.len() <= MAX_STOP_STRINGS
            && self.stop_strings.iter().all(|stop| (1..=MAX_STOP_BYTES).contains(&stop.len()));
        require(
            stops,
            "stop",
            &format!("give at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_BYTES} bytes"),
        )?;
        let top_logprobs = self.top_logprobs.unwrap_or(0) <= MAX_TOP_LOGPROBS;
        require(top_logprobs, "top_logprobs", &format!("it must be at most {MAX_TOP_LOGPROBS}"))
    }
}
