//! Sampling from only the highest logits of a row, which saves copying the vocabulary from a GPU.
//!
//! Before the step, the sampler describes its penalties, biases and grammar as [`LogitEdits`]. The GPU applies those and
//! selects the top k of the result. The draw among those is the same as among the whole row.

use std::collections::HashMap;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_types::{LogitEdits, TOP_K, TokenEdit, TopK};

use crate::{Logprobs, Sampler};

impl Sampler {
    /// The edits for each of the next `num_rows` rows of `vocab_size` logits, or `None` if the top k would not do.
    pub fn edits_for_top_k(&self, num_rows: usize, vocab_size: usize) -> Option<LogitEdits> {
        let params = &self.params;
        let needs_whole_rows = params.prompt_logprobs
            || !params.logits_processors.is_empty()
            || !(self.is_greedy() || (1..TOP_K).contains(&self.top_k()))
            || params.top_logprobs.is_some_and(|count| count > TOP_K)
            // A forced token need not be among the highest.
            || (self.wants_logprobs() && self.has_forced_tokens())
            // The edits of a draft token's row depend on the tokens before it.
            || (num_rows > 1 && self.modifies_logits());
        if needs_whole_rows {
            return None;
        }
        Some(LogitEdits {
            repetition_penalty: self.repetition_penalty().unwrap_or(1.0),
            tokens: self.token_edits(),
            bitmask: self
                .grammar
                .as_ref()
                .map(|grammar| grammar.token_bitmask(vocab_size, !params.ignore_eos)),
        })
    }

    /// Whether each token is to come with its logprobs.
    pub fn wants_logprobs(&self) -> bool {
        self.params.top_logprobs.is_some()
    }

    /// As [`sample`](Self::sample), from the top k of a row that had [these edits](Self::edits_for_top_k).
    pub fn sample_top_k(&mut self, top_k: &TopK) -> Result<(u32, Option<Logprobs>)> {
        let (token_ids, logits): (Vec<_>, Vec<_>) =
            top_k.edited.iter().map(|top| (top.token, top.logit)).unzip();
        let incomplete = || Error::Internal("the highest logits were not enough to sample from".into());
        let token = match self.forced_tokens.pop_front() {
            Some(token) => token,
            None => self.draw(&logits, logits[0], &token_ids, 0).ok_or_else(incomplete)?.token,
        };
        self.record(token);
        let Some(count) = self.params.top_logprobs else { return Ok((token, None)) };
        let (raw, log_sum_exp) = top_k.raw.as_ref().ok_or_else(incomplete)?;
        let sampled = top_k.edited.iter().find(|top| top.token == token).ok_or_else(incomplete)?;
        let top = raw.iter().take(count).map(|top| (top.token, top.logit - log_sum_exp)).collect();
        Ok((token, Some(Logprobs { logprob: sampled.raw_logit - log_sum_exp, top })))
    }

    /// The penalties, the biases and `min_tokens`, as one edit for each token that they touch.
    fn token_edits(&self) -> Vec<TokenEdit> {
        let params = &self.params;
        let has_repetition_penalty = self.repetition_penalty().is_some();
        let mut biases = HashMap::<u32, f32>::new();
        if has_repetition_penalty {
            biases.extend(self.seen_tokens.iter().map(|&token| (token, 0.0)));
        }
        if self.has_count_penalties() {
            for (&token, &count) in &self.output_counts {
                biases.insert(token, -(count as f32 * params.frequency_penalty + params.presence_penalty));
            }
        }
        for (&token, bias) in &params.logit_bias {
            *biases.entry(token).or_default() += bias;
        }
        if self.is_below_min_tokens(0) {
            biases.extend(params.stop_token_ids.iter().map(|&token| (token, f32::NEG_INFINITY)));
        }
        let is_repeated = |token| has_repetition_penalty && self.seen_tokens.contains(&token);
        biases
            .into_iter()
            .map(|(token, bias)| TokenEdit { token, is_repeated: is_repeated(token), bias })
            .collect()
    }
}
