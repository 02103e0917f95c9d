//! From logits to a token.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod candidates;

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};

use candidates::{Candidate, Peaks, above, best, cover};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::random::splitmix64;
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Isa;
use hanzo_engine_text::grammar::GrammarMatcher;

const DEFAULT_TEMPERATURE: f64 = 0.7;
const DEFAULT_TOP_P: f64 = 0.9;
const DEFAULT_TOP_K: usize = 50;
/// Below this, sampling cannot be told from taking the best token, and dividing by it overflows.
const MIN_TEMPERATURE: f64 = 1e-6;
/// [`Gumbel`] noise spans less than this, so a token that far behind can never be drawn.
const NOISE_RANGE: f32 = 27.0;

/// One request's sampling, with what its penalties remember.
pub struct Sampler {
    options: SamplingParams,
    isa: Isa,
    seed: u64,
    tokens: Vec<u32>,
    prompt_len: usize,
    seen: HashSet<u32>,
    times_generated: HashMap<u32, u32>,
    grammar: Option<GrammarMatcher>,
}

/// A token's logprob, and the likeliest tokens with theirs.
pub struct Logprobs {
    pub logprob: f32,
    pub top: Vec<(u32, f32)>,
}

impl Sampler {
    pub fn new(options: SamplingParams, isa: Isa, prompt: Vec<u32>) -> Self {
        let seed = options.seed.unwrap_or_else(|| RandomState::new().hash_one(0));
        let seen = prompt.iter().copied().collect();
        let prompt_len = prompt.len();
        let times_generated = HashMap::new();
        Self { options, isa, seed, tokens: prompt, prompt_len, seen, times_generated, grammar: None }
    }

    pub fn with_grammar(self, guide: Option<GrammarMatcher>) -> Self {
        Self { grammar: guide, ..self }
    }

    /// Takes the guide out, so that its next mask can be computed on another thread.
    pub fn take_grammar(&mut self) -> Option<GrammarMatcher> {
        self.grammar.take()
    }

    pub fn return_grammar(&mut self, guide: GrammarMatcher) {
        self.grammar = Some(guide);
    }

    /// The prompt and the output so far.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn wants_prompt_logprobs(&self) -> bool {
        self.options.prompt_logprobs
    }

    /// Whether a grammar allows no more tokens.
    pub fn is_finished(&self) -> bool {
        self.grammar.as_ref().is_some_and(GrammarMatcher::is_finished)
    }

    /// Whether it draws the same token from only the best `count` logits.
    pub fn needs_only_top_k(&self, count: usize) -> bool {
        let options = &self.options;
        let is_greedy = options.temperature.is_some_and(|temperature| temperature < MIN_TEMPERATURE);
        options.top_logprobs.is_none()
            && !options.prompt_logprobs
            && !self.changes_logits()
            && (is_greedy || (1..count).contains(&options.top_k.unwrap_or(DEFAULT_TOP_K)))
    }

    fn changes_logits(&self) -> bool {
        let options = &self.options;
        options.repetition_penalty.is_some_and(|penalty| penalty != 1.0)
            || options.frequency_penalty != 0.0
            || options.presence_penalty != 0.0
            || !options.logit_bias.is_empty()
            || !options.logits_processors.is_empty()
            || self.grammar.is_some()
            || self.is_below_min_tokens(0)
    }

    /// Whether the output is still too short to end, `ahead` tokens from now.
    fn is_below_min_tokens(&self, ahead: usize) -> bool {
        self.tokens.len() + ahead - self.prompt_len < self.options.min_tokens
    }

    fn forbid_early_stop(&self, logits: &mut [f32], ahead: usize) {
        if !self.is_below_min_tokens(ahead) {
            return;
        }
        for &token in &self.options.stop_token_ids {
            if let Some(logit) = logits.get_mut(token as usize) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    /// Draws the next token and adds it to the history. `logits` is used as scratch space.
    ///
    /// Any guide must then be [taken](Self::take_guide), advanced by that token and given back.
    ///
    /// If the logits are only the best ones, `tokens` has the token of each, in order. Otherwise it is empty.
    pub fn sample(&mut self, logits: &mut [f32], tokens: &[u32]) -> Result<(u32, Option<Logprobs>)> {
        let mut max = self.largest(logits)?;
        let unchanged = self.options.top_logprobs.map(|_| logits.to_vec());
        if self.changes_logits() {
            self.penalize(logits);
            self.process(logits)?;
            self.forbid_early_stop(logits, 0);
            if let Some(guide) = &self.grammar {
                guide.apply_token_bitmask(logits, !self.options.ignore_eos);
            }
            max = self.isa.checked_max(logits);
        }
        let reason = "biases, penalties, processors and the grammar must leave a finite logit, and none that is NaN or infinite";
        let (token, _) =
            self.draw(logits, max, tokens, 0).ok_or_else(|| Error::argument("logit_bias", reason))?;
        self.tokens.push(token);
        self.seen.insert(token);
        *self.times_generated.entry(token).or_default() += 1;
        Ok((token, unchanged.map(|logits| self.logprobs(&logits, token)).transpose()?))
    }

    /// What these logits of a draft model's would draw `ahead` tokens from now, and by what lead. It is
    /// the same draw as the real one will be, so similar logits give the same token.
    pub fn sample_draft(&self, logits: &mut [f32], ahead: usize) -> Option<(u32, f64)> {
        self.penalize(logits);
        self.forbid_early_stop(logits, ahead);
        if let Some(guide) = self.grammar.as_ref().filter(|_| ahead == 0) {
            guide.apply_token_bitmask(logits, !self.options.ignore_eos);
        }
        self.draw(logits, self.isa.checked_max(logits), &[], ahead)
    }

    /// Shows any observer the logits that follow a `position` of the prompt.
    pub fn observe_prompt_logits(&self, logits: &[f32], position: usize) {
        self.options.prompt_logits_observer.iter().for_each(|observer| observer.0(position, logits));
    }

    pub fn logprobs(&self, logits: &[f32], token: u32) -> Result<Logprobs> {
        let max = self.largest(logits)?;
        let log_total = self.isa.sum_exp(logits, max, 1.0).ln();
        let logprob = |logit: f32| logit - max - log_total;
        let top = best(logits, self.options.top_logprobs.unwrap_or(0), f32::MIN).into_iter();
        Ok(Logprobs {
            logprob: logprob(logits[token as usize]),
            top: top.map(|top| (top.token, logprob(top.logit))).collect(),
        })
    }

    fn largest(&self, logits: &[f32]) -> Result<f32> {
        let damaged =
            || Error::InvalidModel("its logits are not numbers, so some weights are damaged".into());
        Some(self.isa.checked_max(logits)).filter(|max| max.is_finite()).ok_or_else(damaged)
    }

    fn penalize(&self, logits: &mut [f32]) {
        let options = &self.options;
        if let Some(penalty) = options.repetition_penalty.filter(|&penalty| penalty != 1.0) {
            for &token in &self.seen {
                let logit = &mut logits[token as usize];
                *logit = if *logit > 0.0 { *logit / penalty } else { *logit * penalty };
            }
        }
        if options.frequency_penalty != 0.0 || options.presence_penalty != 0.0 {
            for (&token, &times) in &self.times_generated {
                logits[token as usize] -= times as f32 * options.frequency_penalty + options.presence_penalty;
            }
        }
        for (&token, bias) in &options.logit_bias {
            logits[token as usize] += bias;
        }
    }

    fn process(&self, logits: &mut [f32]) -> Result<()> {
        self.options.logits_processors.iter().try_for_each(|processor| {
            catch_panic(Error::LogitsProcessor, || {
                processor
                    .apply(logits, &self.tokens)
                    .map_err(|error| Error::LogitsProcessor(error.to_string()))
            })
        })
    }

    /// Adds Gumbel noise to each candidate and takes the best, which samples their softmax. The noise
    /// depends only on the seed, the position and the token, never on what else was computed.
    ///
    /// Returns the token and its lead over the runner-up, unless no logit is usable.
    fn draw(&self, logits: &[f32], max: f32, tokens: &[u32], ahead: usize) -> Option<(u32, f64)> {
        if !max.is_finite() {
            return None;
        }
        let temperature = self.options.temperature.unwrap_or(DEFAULT_TEMPERATURE);
        let key = splitmix64(splitmix64(self.seed).wrapping_add((self.tokens.len() + ahead) as u64));
        let is_greedy = temperature < MIN_TEMPERATURE;
        let candidates = if is_greedy {
            best(logits, 2, max - NOISE_RANGE)
        } else {
            self.candidates(logits, max, temperature as f32)
        };
        let (mut winner, mut scores) = (None, [f64::NEG_INFINITY; 2]);
        for Candidate { token, logit } in candidates {
            let token = tokens.get(token as usize).copied().unwrap_or(token);
            let behind = f64::from(logit - max);
            let noise = Gumbel::new(key, token);
            let score = match is_greedy {
                true => behind,
                false if behind / temperature + noise.ceiling() < scores[1] => continue,
                false => behind / temperature + noise.value(),
            };
            if score > scores[0] {
                (winner, scores) = (Some(token), [score, scores[0]]);
            } else {
                scores[1] = scores[1].max(score);
            }
        }
        Some((winner?, scores[0] - scores[1]))
    }

    /// What is left by top-k, top-p and min-p, applied in that order as in transformers.
    fn candidates(&self, logits: &[f32], max: f32, temperature: f32) -> Vec<Candidate> {
        let top_k =
            Some(self.options.top_k.unwrap_or(DEFAULT_TOP_K)).filter(|k| (1..logits.len()).contains(k));
        let top_p = self.options.top_p.unwrap_or(DEFAULT_TOP_P) as f32;
        // Weights are probabilities relative to the best token's.
        let weight = |candidate: &Candidate| ((candidate.logit - max) / temperature).exp();
        let logit_for = |weight: f32| max + temperature * weight.ln().clamp(-NOISE_RANGE, 0.0);
        let floor = logit_for(self.options.min_p.unwrap_or(0.0) as f32);

        let (mut kept, total) = match top_k {
            None if top_p >= 1.0 => return above(logits, floor),
            Some(k) => {
                let kept = best(logits, k, logit_for(0.0));
                let total = kept.iter().map(weight).sum();
                (kept, total)
            }
            None => {
                // Lower the bar until what clears it covers top-p, so that the long tail is never gathered.
                let total = self.isa.sum_exp(logits, max, 1.0 / temperature);
                let (peaks, mut bar, mut kept) = (Peaks::of(logits), 1.0, Vec::new());
                while logit_for(bar) > floor && kept.iter().map(weight).sum::<f32>() <= top_p * total
                    || kept.is_empty()
                {
                    bar /= 8.0;
                    kept = peaks.above(logit_for(bar));
                }
                (kept, total)
            }
        };
        if top_p < 1.0 {
            cover(&mut kept, top_p * total, weight);
        }
        kept.retain(|candidate| candidate.logit >= floor);
        kept
    }
}

/// One token's noise, held as uniform random bits.
struct Gumbel(u32);

impl Gumbel {
    fn new(key: u64, token: u32) -> Self {
        Self((splitmix64(key ^ u64::from(token)) >> 32) as u32)
    }

    fn value(&self) -> f64 {
        let uniform = (f64::from(self.0) + 0.5) / (1u64 << 32) as f64;
        -(-uniform.ln()).ln()
    }

    /// A bound on the value that needs no logarithm, as `−ln u ≥ 1 − u`.
    fn ceiling(&self) -> f64 {
        f64::from(self.0.leading_ones() + 1) * std::f64::consts::LN_2
    }
}
