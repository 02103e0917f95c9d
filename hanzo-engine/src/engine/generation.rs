//! One answer while it runs: from each row of logits to a piece of output, until it ends.

use std::sync::Arc;
use std::time::Instant;

use flume::Sender;

use super::Output;
use crate::sample::Sampler;
use crate::speculate::Decoding;
use crate::step::{Outline, SequenceId};
use crate::{Delta, FinishReason, Result, TokenLogprobs, Usage};

/// What one step adds to one of a request's answers.
#[derive(Default)]
pub(crate) struct Piece {
    pub index: usize,
    pub token: Option<u32>,
    pub delta: Delta,
    pub logprobs: Option<TokenLogprobs>,
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    pub end: Option<(FinishReason, Usage)>,
    pub stop_sequence: Option<String>,
}

pub(crate) struct Generation {
    index: usize,
    sampler: Sampler,
    pub(super) outline: Arc<Outline>,
    output: Output,
    prompt_tokens: usize,
    /// The prompt's logprobs, while they are wanted and have not been sent.
    prompt_logprobs: Option<Vec<TokenLogprobs>>,
    submitted: Instant,
    first_token: Option<Instant>,
    pieces: Sender<Result<Piece>>,
}

impl Generation {
    /// Dropping the receiver of `pieces` cancels the generation.
    pub fn new(
        index: usize,
        sampler: Sampler,
        outline: Arc<Outline>,
        output: Output,
        pieces: Sender<Result<Piece>>,
    ) -> Self {
        let (prompt_tokens, prompt_logprobs) =
            (sampler.tokens().len(), sampler.scores_prompt().then(Vec::new));
        Self {
            index,
            sampler,
            outline,
            output,
            prompt_tokens,
            prompt_logprobs,
            submitted: Instant::now(),
            first_token: None,
            pieces,
        }
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.sampler.tokens()[..self.prompt_tokens]
    }

    pub(super) fn scores_prompt(&self) -> bool {
        self.sampler.scores_prompt()
    }

    /// `None` until the first token, which should not wait for any guessing.
    pub(super) fn decoding(&self, id: SequenceId) -> Option<Decoding<'_>> {
        let generated = self.sampler.tokens().len() - self.prompt_tokens;
        (generated > 0).then(|| Decoding {
            id,
            sampler: &self.sampler,
            remaining: self.output.max_tokens - generated,
        })
    }

    pub(super) fn needs_only_best(&self, count: usize) -> bool {
        self.sampler.needs_only_best(count)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.pieces.is_disconnected()
    }

    pub(super) fn send(&self, piece: Result<Piece>) {
        let _ = self.pieces.send(piece);
    }

    /// Takes the logits that follow `position`, as a sampler does. There is a piece if that is the last known token.
    pub(super) fn step(
        &mut self,
        position: usize,
        (logits, tokens): (&mut [f32], &[u32]),
        cached_tokens: usize,
    ) -> Result<Option<Piece>> {
        if let Some(&next) = self.sampler.tokens().get(position + 1) {
            self.sampler.show(logits, position);
            let scored = self.output.describe(next, self.sampler.score(logits, next)?);
            self.prompt_logprobs.get_or_insert_default().push(scored);
            return Ok(None);
        }
        let mut piece =
            Piece { index: self.index, prompt_logprobs: self.prompt_logprobs.take(), ..Piece::default() };
        let first_token = *self.first_token.get_or_insert_with(Instant::now);
        if self.output.max_tokens > 0 && !self.sampler.is_finished() {
            let (token, scores) = self.sampler.sample(logits, tokens)?;
            (piece.token, piece.logprobs) =
                (Some(token), scores.map(|scores| self.output.describe(token, scores)));
        }
        let total_tokens = self.sampler.tokens().len();
        let completion_tokens = total_tokens - self.prompt_tokens;
        let reason;
        (piece.delta, reason) = self.output.push(piece.token, completion_tokens, self.sampler.is_finished());
        piece.stop_sequence = self.output.stopped_by().map(String::from);
        piece.end = reason.map(|reason| {
            let usage = Usage {
                prompt_tokens: self.prompt_tokens,
                cached_tokens,
                completion_tokens,
                total_tokens,
                time_to_first_token: first_token - self.submitted,
                decode_time: first_token.elapsed(),
            };
            tracing::debug!(target: "hanzo_engine", %reason, ?usage, "request ended");
            (reason, usage)
        });
        Ok(Some(piece))
    }
}
