//! The sampler of hanzo-engine: from a row of logits to a token. An internal crate with no stable API.
//!
//! [`Sampler::sample`] goes through these stages:
//!
//! 1. Repetition, frequency and presence penalties, and `logit_bias`.
//! 2. The request's logits processors.
//! 3. `min_tokens`, which masks the stop tokens, and a grammar's token bitmask.
//! 4. Temperature, top-k, top-p and min-p, in transformers' order.
//! 5. The draw.
//!
//! Logprobs come from the raw logits, before stage 1. A [forced](Sampler::force) token skips all the stages.
//!
//! A GPU runs stages 1 and 3 itself and returns only the highest logits, which the `top_k` module takes from there.
//!
//! The draw is by the Gumbel-max trick: it adds noise to each candidate's logit and takes the largest, which samples their
//! softmax. The noise is a hash of the seed, the position and the token, so there is no generator state. A seeded request
//! therefore gives the same tokens whatever is batched with it, and a draft model can make the same draw ahead of time.

mod candidates;
mod gumbel;
mod top_k;

use std::collections::{HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use candidates::{Candidate, ColumnMaxima};
use gumbel::{NOISE_RANGE, PositionNoise};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Isa;
use hanzo_engine_text::grammar::GrammarMatcher;

const DEFAULT_TEMPERATURE: f64 = 0.7;
const DEFAULT_TOP_P: f64 = 0.9;
const DEFAULT_TOP_K: usize = 50;
/// Below this temperature, sampling is greedy: the two cannot be told apart, and dividing by it overflows.
const MIN_TEMPERATURE: f64 = 1e-6;

/// Samples the tokens of one sequence, and keeps the history that its penalties need.
pub struct Sampler {
    params: SamplingParams,
    /// The instruction set for reductions over the vocabulary.
    isa: Isa,
    seed: u64,
    /// The prompt and the output so far.
    tokens: Vec<u32>,
    prompt_len: usize,
    /// The distinct tokens of the prompt and the output, for the repetition penalty.
    seen_tokens: HashSet<u32>,
    /// How often each token is in the output, for the frequency and presence penalties.
    output_counts: HashMap<u32, u32>,
    grammar: Option<GrammarMatcher>,
    /// The tokens that come next, whatever the logits.
    forced_tokens: VecDeque<u32>,
}

/// The log probabilities at one position.
pub struct Logprobs {
    /// For the token that was sampled, or that the prompt has there.
    pub logprob: f32,
    /// The `top_logprobs` likeliest tokens with their logprobs, likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// The outcome of a draw.
pub struct Draw {
    /// The token that had the highest score.
    pub token: u32,
    /// By how much its score beat the runner-up's. The larger this is, the less a change in the logits matters.
    pub margin: f64,
}

impl Sampler {
    /// Without a seed in `params`, it takes a random one.
    pub fn new(params: SamplingParams, isa: Isa, prompt: Vec<u32>) -> Self {
        Self {
            seed: params.seed.unwrap_or_else(|| RandomState::new().hash_one(0)),
            params,
            isa,
            prompt_len: prompt.len(),
            seen_tokens: prompt.iter().copied().collect(),
            tokens: prompt,
            output_counts: HashMap::new(),
            grammar: None,
            forced_tokens: VecDeque::new(),
        }
    }

    /// Constrains the output to a grammar.
    pub fn with_grammar(self, grammar: Option<GrammarMatcher>) -> Self {
        Self { grammar, ..self }
    }

    /// Samples the next token and adds it to the history. `logits` is overwritten.
    ///
    /// Before the next call, any grammar must be [taken](Self::take_grammar), made to accept the token, and returned.
    pub fn sample(&mut self, logits: &mut [f32]) -> Result<(u32, Option<Logprobs>)> {
        let max = self.max_of_raw_logits(logits)?;
        let raw_logits = self.params.top_logprobs.is_some().then(|| logits.to_vec());
        let token = match self.forced_tokens.pop_front() {
            Some(token) => token,
            None => self.choose_token(logits, max)?,
        };
        self.record(token);
        let logprobs = raw_logits.map(|logits| self.logprobs(&logits, token)).transpose()?;
        Ok((token, logprobs))
    }

    /// Adds a sampled token to the history.
    fn record(&mut self, token: u32) {
        self.tokens.push(token);
        self.seen_tokens.insert(token);
        *self.output_counts.entry(token).or_default() += 1;
    }

    /// Goes through the stages. `max` is the largest of the raw logits.
    fn choose_token(&self, logits: &mut [f32], mut max: f32) -> Result<u32> {
        if self.modifies_logits() {
            self.apply_penalties_and_bias(logits);
            self.apply_logits_processors(logits)?;
            self.apply_min_tokens(logits, 0);
            self.apply_grammar(logits);
            max = self.isa.checked_max(logits);
        }
        let reason = "biases, penalties, processors and the grammar must leave a finite logit, \
                      and none that is NaN or infinite";
        let draw = self.draw(logits, max, &[], 0).ok_or_else(|| Error::argument("logit_bias", reason))?;
        Ok(draw.token)
    }

    /// Makes these the next tokens, whatever the logits. Any grammar must allow them.
    pub fn force(&mut self, tokens: &[u32]) {
        self.forced_tokens.extend(tokens);
    }

    /// Whether the next token has been [forced](Self::force).
    pub fn has_forced_tokens(&self) -> bool {
        !self.forced_tokens.is_empty()
    }

    /// Samples from a draft model's logits for the token after `num_drafted` draft tokens. The history is unchanged.
    ///
    /// It uses the noise that [`sample`](Self::sample) will use at that position, so similar logits give the same token.
    pub fn sample_draft(&self, logits: &mut [f32], num_drafted: usize) -> Option<Draw> {
        self.apply_penalties_and_bias(logits);
        self.apply_min_tokens(logits, num_drafted);
        // The grammar's bitmask is only for the very next token.
        if num_drafted == 0 {
            self.apply_grammar(logits);
        }
        self.draw(logits, self.isa.checked_max(logits), &[], num_drafted)
    }

    /// The logprobs of `token` and of the likeliest tokens, from raw logits.
    pub fn logprobs(&self, logits: &[f32], token: u32) -> Result<Logprobs> {
        let max = self.max_of_raw_logits(logits)?;
        let log_sum_exp = self.isa.sum_exp(logits, max, 1.0).ln();
        let logprob = |logit: f32| logit - max - log_sum_exp;
        let top = candidates::top_k(logits, self.params.top_logprobs.unwrap_or(0), f32::MIN);
        Ok(Logprobs {
            logprob: logprob(logits[token as usize]),
            top: top.into_iter().map(|candidate| (candidate.token, logprob(candidate.logit))).collect(),
        })
    }

    /// Passes the logits at a `position` of the prompt to the request's observer, if it has one.
    pub fn observe_prompt_logits(&self, logits: &[f32], position: usize) {
        if let Some(observer) = &self.params.prompt_logits_observer {
            observer.0(position, logits);
        }
    }

    /// Takes the grammar out, so that its next token bitmask can be computed on another thread.
    pub fn take_grammar(&mut self) -> Option<GrammarMatcher> {
        self.grammar.take()
    }

    /// Undoes [`take_grammar`](Self::take_grammar).
    pub fn return_grammar(&mut self, grammar: GrammarMatcher) {
        self.grammar = Some(grammar);
    }

    /// The prompt and the output so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Whether the request needs logits for every token of its prompt.
    pub fn wants_prompt_logprobs(&self) -> bool {
        self.params.prompt_logprobs
    }

    /// Whether there is a grammar, and it allows no more tokens.
    pub fn is_finished(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarMatcher::is_finished)
    }

    fn temperature(&self) -> f64 {
        self.params.temperature.unwrap_or(DEFAULT_TEMPERATURE)
    }

    fn is_greedy(&self) -> bool {
        self.temperature() < MIN_TEMPERATURE
    }

    /// Zero means no limit.
    fn top_k(&self) -> usize {
        self.params.top_k.unwrap_or(DEFAULT_TOP_K)
    }

    fn max_of_raw_logits(&self, logits: &[f32]) -> Result<f32> {
        let max = self.isa.checked_max(logits);
        if !max.is_finite() {
            return Err(Error::InvalidModel(
                "its logits are not numbers, so some weights are damaged".into(),
            ));
        }
        Ok(max)
    }
}

/// The stages that change logits.
impl Sampler {
    fn modifies_logits(&self) -> bool {
        self.repetition_penalty().is_some()
            || self.has_count_penalties()
            || !self.params.logit_bias.is_empty()
            || !self.params.logits_processors.is_empty()
            || self.grammar.is_some()
            || self.is_below_min_tokens(0)
    }

    fn repetition_penalty(&self) -> Option<f32> {
        self.params.repetition_penalty.filter(|&penalty| penalty != 1.0)
    }

    fn has_count_penalties(&self) -> bool {
        self.params.frequency_penalty != 0.0 || self.params.presence_penalty != 0.0
    }

    /// Whether the output, with `num_drafted` more tokens, is still too short to end.
    fn is_below_min_tokens(&self, num_drafted: usize) -> bool {
        self.tokens.len() + num_drafted - self.prompt_len < self.params.min_tokens
    }

    fn apply_penalties_and_bias(&self, logits: &mut [f32]) {
        let params = &self.params;
        if let Some(penalty) = self.repetition_penalty() {
            for &token in &self.seen_tokens {
                let logit = &mut logits[token as usize];
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
        }
        if self.has_count_penalties() {
            for (&token, &count) in &self.output_counts {
                logits[token as usize] -= count as f32 * params.frequency_penalty + params.presence_penalty;
            }
        }
        for (&token, bias) in &params.logit_bias {
            logits[token as usize] += bias;
        }
    }

    fn apply_logits_processors(&self, logits: &mut [f32]) -> Result<()> {
        for processor in &self.params.logits_processors {
            catch_panic(Error::LogitsProcessor, || {
                let result = processor.apply(logits, &self.tokens);
                result.map_err(|error| Error::LogitsProcessor(error.to_string()))
            })?;
        }
        Ok(())
    }

    fn apply_min_tokens(&self, logits: &mut [f32], num_drafted: usize) {
        if !self.is_below_min_tokens(num_drafted) {
            return;
        }
        for &token in &self.params.stop_token_ids {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    fn apply_grammar(&self, logits: &mut [f32]) {
        if let Some(grammar) = &self.grammar {
            grammar.apply_token_bitmask(logits, !self.params.ignore_eos);
        }
    }
}

/// Truncation and the draw.
impl Sampler {
    /// Draws the token after `num_drafted` draft tokens. `max` is the largest logit, and if it is not finite there is none.
    ///
    /// `token_ids` has the token of each logit, or is empty if `logits` is a whole row.
    fn draw(&self, logits: &[f32], max: f32, token_ids: &[u32], num_drafted: usize) -> Option<Draw> {
        if !max.is_finite() {
            return None;
        }
        let temperature = self.temperature();
        let is_greedy = self.is_greedy();
        let candidates = if is_greedy {
            // The runner-up is needed only for the margin.
            candidates::top_k(logits, 2, max - NOISE_RANGE)
        } else {
            self.truncate(logits, max, temperature as f32)
        };

        let position_noise = PositionNoise::new(self.seed, self.tokens.len() + num_drafted);
        let mut best_token = None;
        let mut best_score = f64::NEG_INFINITY;
        let mut second_score = f64::NEG_INFINITY;
        for candidate in candidates {
            let token = token_ids.get(candidate.token as usize).copied().unwrap_or(candidate.token);
            let mut score = f64::from(candidate.logit - max);
            if !is_greedy {
                let noise = position_noise.for_token(token);
                score /= temperature;
                // Most candidates are out of the running, which the bound shows without a logarithm.
                if score + noise.upper_bound() < second_score {
                    continue;
                }
                score += noise.value();
            }
            if score > best_score {
                second_score = best_score;
                best_score = score;
                best_token = Some(token);
            } else {
                second_score = second_score.max(score);
            }
        }
        Some(Draw { token: best_token?, margin: best_score - second_score })
    }

    /// The candidates that top-k, top-p and min-p leave.
    fn truncate(&self, logits: &[f32], max: f32, temperature: f32) -> Vec<Candidate> {
        let top_k = self.top_k();
        let top_p = self.params.top_p.unwrap_or(DEFAULT_TOP_P) as f32;
        // A weight is a probability divided by that of the likeliest token.
        let weight = |candidate: &Candidate| ((candidate.logit - max) / temperature).exp();
        let sum_of_weights = |candidates: &[Candidate]| candidates.iter().map(weight).sum::<f32>();
        // No threshold is set further down than the noise can reach.
        let logit_with_weight = |weight: f32| max + temperature * weight.ln().clamp(-NOISE_RANGE, 0.0);
        let min_p_logit = logit_with_weight(self.params.min_p.unwrap_or(0.0) as f32);

        let mut kept;
        let total_weight;
        if (1..logits.len()).contains(&top_k) {
            kept = candidates::top_k(logits, top_k, logit_with_weight(0.0));
            total_weight = sum_of_weights(&kept);
        } else if top_p >= 1.0 {
            return candidates::at_least(logits, min_p_logit);
        } else {
            // Lower a threshold until the tokens above it cover top-p, so that the long tail is never gathered.
            total_weight = self.isa.sum_exp(logits, max, 1.0 / temperature);
            kept = Vec::new();
            let maxima = ColumnMaxima::new(logits);
            let mut min_weight = 1.0;
            while kept.is_empty()
                || (logit_with_weight(min_weight) > min_p_logit
                    && sum_of_weights(&kept) <= top_p * total_weight)
            {
                min_weight /= 8.0;
                kept = maxima.at_least(logit_with_weight(min_weight));
            }
        }
        if top_p < 1.0 {
            candidates::keep_nucleus(&mut kept, top_p * total_weight, weight);
        }
        kept.retain(|candidate| candidate.logit >= min_p_logit);
        kept
    }
}
