//! One request while it runs: from each row of logits to a piece of output, until it ends.

use std::time::Instant;

use flume::{Receiver, Sender};
use hanzo_engine_kernels::Isa;

use crate::request::Sampling;
use crate::runner::TextSetup;
use crate::sample::{Sample, Sampler};
use crate::text::{TextStream, Tokenizer};
use crate::{FinishReason, Logprob, Result, TokenLogprobs, Usage};

/// What one generated token adds.
pub(crate) struct Piece {
    pub token: u32,
    pub text: String,
    pub logprobs: Option<TokenLogprobs>,
    pub end: Option<(FinishReason, Usage)>,
}

pub(crate) struct Generation {
    sampler: Sampler,
    tokenizer: Tokenizer,
    text: TextStream,
    end_tokens: Vec<u32>,
    max_tokens: usize,
    /// Whether the output begins a text of its own, as an answer does, rather than going on with the prompt's.
    starts_text: bool,
    prompt_tokens: usize,
    submitted: Instant,
    first_token: Option<Instant>,
    output: Sender<Result<Piece>>,
}

impl Generation {
    /// `sampling` must be valid, with its `max_tokens` set. Dropping the receiver cancels the generation.
    pub fn new(
        prompt: Vec<u32>,
        mut sampling: Sampling,
        starts_text: bool,
        setup: &TextSetup,
        isa: Isa,
    ) -> (Self, Receiver<Result<Piece>>) {
        let (output, pieces) = flume::unbounded();
        let mut end_tokens = std::mem::take(&mut sampling.stop_tokens);
        end_tokens.extend(setup.end_tokens.iter().filter(|_| !sampling.ignore_eos));
        let generation = Self {
            tokenizer: setup.tokenizer.clone(),
            text: TextStream::new(std::mem::take(&mut sampling.stop_strings)),
            end_tokens,
            max_tokens: sampling.max_tokens.unwrap_or(1),
            starts_text,
            prompt_tokens: prompt.len(),
            submitted: Instant::now(),
            first_token: None,
            sampler: Sampler::new(sampling, isa, prompt),
            output,
        };
        (generation, pieces)
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.sampler.tokens()[..self.prompt_tokens]
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.output.is_disconnected()
    }

    pub(super) fn send(&self, piece: Result<Piece>) {
        let _ = self.output.send(piece);
    }

    pub(super) fn next_piece(
        &mut self,
        logits: &mut [f32],
        cached_tokens: impl FnOnce() -> usize,
    ) -> Result<Piece> {
        let Sample { token, logprobs } = self.sampler.sample(logits)?;
        let first_token = *self.first_token.get_or_insert_with(Instant::now);
        let is_end = self.end_tokens.contains(&token);
        let mut text = String::new();
        if !is_end && !self.tokenizer.is_control(token) {
            let bytes = self.tokenizer.bytes(token);
            text = self.text.push(if std::mem::take(&mut self.starts_text) {
                self.tokenizer.without_added_space(bytes)
            } else {
                bytes
            });
        }

        let total_tokens = self.sampler.tokens().len();
        let completion_tokens = total_tokens - self.prompt_tokens;
        let reason = match is_end || self.text.stopped() {
            true => Some(FinishReason::Stop),
            false => (completion_tokens >= self.max_tokens).then_some(FinishReason::Length),
        };
        let end = reason.map(|reason| {
            text += &self.text.finish();
            let usage = Usage {
                prompt_tokens: self.prompt_tokens,
                cached_tokens: cached_tokens(),
                completion_tokens,
                total_tokens,
                time_to_first_token: first_token - self.submitted,
                decode_time: first_token.elapsed(),
            };
            tracing::debug!(target: "hanzo_engine", %reason, ?usage, "request ended");
            (reason, usage)
        });

        let describe =
            |(token, logprob)| Logprob { token, logprob, bytes: self.tokenizer.bytes(token).to_vec() };
        let logprobs = logprobs.map(|(logprob, top)| TokenLogprobs {
            chosen: describe((token, logprob)),
            top: top.into_iter().map(describe).collect(),
        });
        Ok(Piece { token, text, logprobs, end })
    }
}
