//! One answer while it runs: from each row of logits to a piece of output, until it ends.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use flume::Sender;
use hanzo_engine_core::batch::{PromptMetadata, SequenceId};
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Delta, FinishReason, Result, TokenLogprobs, Usage};
use hanzo_engine_sampler::Sampler;

use super::OutputProcessor;
use super::masks::MaskThread;
use crate::spec_decode::Decoding;

/// What one step adds to one of a request's answers.
#[derive(Default)]
pub struct GenerationChunk {
    pub index: usize,
    pub token: Option<u32>,
    pub delta: Delta,
    pub logprobs: Option<TokenLogprobs>,
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    pub end: Option<(FinishReason, Usage)>,
    pub stop_sequence: Option<String>,
}

/// What the choices of one request share.
pub struct SequenceGroup {
    /// Present if the request wants them. The first choice computes them, and the others wait for that.
    prompt_logprobs: Option<OnceLock<Vec<TokenLogprobs>>>,
    pub(super) mask_thread: MaskThread,
}

impl SequenceGroup {
    pub fn new(sampling: &SamplingParams) -> Self {
        Self {
            prompt_logprobs: sampling.prompt_logprobs.then(OnceLock::new),
            mask_thread: MaskThread { tasks: OnceLock::new(), permits: sampling.mask_permits.clone() },
        }
    }
}

pub struct Generation {
    index: usize,
    pub(super) sampler: Sampler,
    pub(super) siblings: Arc<SequenceGroup>,
    pub(super) outline: Arc<PromptMetadata>,
    output: OutputProcessor,
    prompt_tokens: usize,
    cached_tokens: usize,
    /// The prompt's logprobs, while this choice is computing them.
    prompt_logprobs: Option<Vec<TokenLogprobs>>,
    /// What has been drawn, until its piece is finished.
    drawn: GenerationChunk,
    submitted: Instant,
    first_token: Option<Instant>,
    pieces: Sender<Result<GenerationChunk>>,
}

impl Generation {
    /// Dropping the receiver of `pieces` cancels the generation.
    pub fn new(
        index: usize,
        sampler: Sampler,
        outline: Arc<PromptMetadata>,
        output: OutputProcessor,
        siblings: Arc<SequenceGroup>,
        pieces: Sender<Result<GenerationChunk>>,
    ) -> Self {
        let (prompt_tokens, prompt_logprobs) =
            (sampler.tokens().len(), sampler.wants_prompt_logprobs().then(Vec::new));
        Self {
            index,
            sampler,
            outline,
            output,
            siblings,
            prompt_tokens,
            cached_tokens: 0,
            prompt_logprobs,
            drawn: GenerationChunk::default(),
            submitted: Instant::now(),
            first_token: None,
            pieces,
        }
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.sampler.tokens()[..self.prompt_tokens]
    }

    pub(super) fn scores_prompt(&self) -> bool {
        self.sampler.wants_prompt_logprobs()
    }

    /// Whether it must wait for the first choice to score the prompt.
    pub(super) fn awaits_prompt_logprobs(&self) -> bool {
        self.index > 0 && self.siblings.prompt_logprobs.as_ref().is_some_and(|shared| shared.get().is_none())
    }

    /// Gives the other choices whatever it has scored of the prompt, which ends their wait.
    pub(super) fn share_prompt_logprobs(&mut self) {
        if let Some((scores, shared)) =
            self.prompt_logprobs.take().zip(self.siblings.prompt_logprobs.as_ref())
        {
            shared.get_or_init(|| scores);
        }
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
        self.sampler.needs_only_top_k(count)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.pieces.is_disconnected()
    }

    pub(super) fn send(&self, piece: Result<GenerationChunk>) {
        let _ = self.pieces.send(piece);
    }

    /// Takes the logits that follow `position`, as a sampler does. Returns whether that is the last known token, in which
    /// case any guide must be advanced, and then the piece [finished](Self::finish_piece).
    pub(super) fn draw(
        &mut self,
        position: usize,
        (logits, tokens): (&mut [f32], &[u32]),
        cached_tokens: usize,
    ) -> Result<bool> {
        if let Some(&next) = self.sampler.tokens().get(position + 1) {
            self.sampler.observe_prompt_logits(logits, position);
            let scored = self.output.describe(next, self.sampler.logprobs(logits, next)?);
            self.prompt_logprobs.get_or_insert_default().push(scored);
            return Ok(false);
        }
        if self.first_token.is_none() {
            self.first_token = Some(Instant::now());
            self.cached_tokens = cached_tokens;
            self.share_prompt_logprobs();
            self.drawn.prompt_logprobs =
                self.siblings.prompt_logprobs.as_ref().and_then(OnceLock::get).cloned();
        }
        if self.output.max_tokens > 0 && !self.sampler.is_finished() {
            let (token, scores) = self.sampler.sample(logits, tokens)?;
            self.drawn.token = Some(token);
            self.drawn.logprobs = scores.map(|scores| self.output.describe(token, scores));
        }
        Ok(true)
    }

    /// The token of the piece that is not finished yet.
    pub(super) fn drawn_token(&self) -> Option<u32> {
        self.drawn.token
    }

    /// Adds the text of what was drawn, and says whether the answer ends with it.
    pub(super) fn finish_piece(&mut self) -> GenerationChunk {
        let drawn = std::mem::take(&mut self.drawn);
        let first_token = self.first_token.unwrap_or(self.submitted);
        let total_tokens = self.sampler.tokens().len();
        let completion_tokens = total_tokens - self.prompt_tokens;
        let (delta, reason) = self.output.push(drawn.token, completion_tokens, self.sampler.is_finished());
        let end = reason.map(|reason| {
            let mut usage = Usage::default();
            usage.prompt_tokens = self.prompt_tokens;
            usage.cached_tokens = self.cached_tokens;
            usage.completion_tokens = completion_tokens;
            usage.total_tokens = total_tokens;
            usage.time_to_first_token = first_token - self.submitted;
            usage.decode_time = first_token.elapsed();
            tracing::debug!(target: "hanzo_engine", %reason, ?usage, "request ended");
            (reason, usage)
        });
        let stop_sequence = self.output.stopped_by().map(String::from);
        GenerationChunk { index: self.index, delta, end, stop_sequence, ..drawn }
    }
}
