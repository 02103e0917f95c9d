//! One choice of a chat or a completion while it runs: each row of logits becomes a chunk of output, until it ends.
//!
//! A chunk is made in two stages, [`Generation::sample`] and [`Generation::finish_chunk`]. Between them a grammar, if
//! there is one, must accept the token, since only then is it known whether the grammar has finished.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use flume::Sender;
use hanzo_engine_core::batch::{PromptMetadata, SequenceId};
use hanzo_engine_core::request::SamplingParams;
use hanzo_engine_core::{Delta, FinishReason, Result, TokenLogprobs, Usage};
use hanzo_engine_sampler::Sampler;
use hanzo_engine_types::{LogitEdits, TopK};

use super::OutputProcessor;
use super::bitmasks::BitmaskThread;
use crate::spec_decode::DecodingSequence;

/// What one sampled token adds to one of a request's choices.
#[derive(Default)]
pub struct GenerationChunk {
    /// Which choice this belongs to.
    pub index: usize,
    pub token: Option<u32>,
    pub delta: Delta,
    pub logprobs: Option<TokenLogprobs>,
    /// Only in a choice's first chunk.
    pub prompt_logprobs: Option<Vec<TokenLogprobs>>,
    /// Only in a choice's last chunk.
    pub end: Option<(FinishReason, Usage)>,
    /// The stop string that ended the choice, if one did.
    pub stop_sequence: Option<String>,
}

/// What the choices of one request share.
pub struct SequenceGroup {
    /// Present if the request wants prompt logprobs. The first choice computes them, and the others wait for it.
    prompt_logprobs: Option<OnceLock<Vec<TokenLogprobs>>>,
    pub(super) bitmask_thread: BitmaskThread,
}

impl SequenceGroup {
    pub fn new(params: &SamplingParams) -> Self {
        Self {
            prompt_logprobs: params.prompt_logprobs.then(OnceLock::new),
            bitmask_thread: BitmaskThread::new(params.mask_permits.clone()),
        }
    }
}

/// The model's output for one token.
pub(super) enum RowValues<'a> {
    /// Logits, or a hidden state.
    Whole(&'a mut [f32]),
    TopK(&'a TopK),
}

impl<'a> RowValues<'a> {
    /// The values, for a sequence that did not agree to get only the top k.
    pub fn whole(self) -> &'a [f32] {
        match self {
            Self::Whole(values) => values,
            Self::TopK(_) => unreachable!("the top k is selected only if every sequence agrees"),
        }
    }
}

pub struct Generation {
    /// Which of the request's choices this is.
    index: usize,
    pub(super) sampler: Sampler,
    pub(super) group: Arc<SequenceGroup>,
    pub(super) metadata: Arc<PromptMetadata>,
    output_processor: OutputProcessor,
    num_prompt_tokens: usize,
    num_cached_tokens: usize,
    /// The prompt's logprobs so far, while this choice is computing them.
    prompt_logprobs: Option<Vec<TokenLogprobs>>,
    /// What has been sampled and not yet sent.
    pending_chunk: GenerationChunk,
    submitted_at: Instant,
    first_token_at: Option<Instant>,
    chunks: Sender<Result<GenerationChunk>>,
}

impl Generation {
    /// `sampler` holds the prompt. Dropping the receiver of `chunks` cancels the generation.
    pub fn new(
        index: usize,
        sampler: Sampler,
        metadata: Arc<PromptMetadata>,
        output_processor: OutputProcessor,
        group: Arc<SequenceGroup>,
        chunks: Sender<Result<GenerationChunk>>,
    ) -> Self {
        Self {
            index,
            num_prompt_tokens: sampler.tokens().len(),
            num_cached_tokens: 0,
            prompt_logprobs: sampler.wants_prompt_logprobs().then(Vec::new),
            sampler,
            group,
            metadata,
            output_processor,
            pending_chunk: GenerationChunk::default(),
            submitted_at: Instant::now(),
            first_token_at: None,
            chunks,
        }
    }

    pub(super) fn prompt(&self) -> &[u32] {
        &self.sampler.tokens()[..self.num_prompt_tokens]
    }

    fn num_output_tokens(&self) -> usize {
        self.sampler.tokens().len() - self.num_prompt_tokens
    }

    /// Records the logprob of the prompt token after `position`, from the logits at `position`.
    pub(super) fn add_prompt_logprob(&mut self, position: usize, logits: &[f32]) -> Result<()> {
        self.sampler.observe_prompt_logits(logits, position);
        let token = self.sampler.tokens()[position + 1];
        let logprobs = self.output_processor.with_token_bytes(token, self.sampler.logprobs(logits, token)?);
        self.prompt_logprobs.get_or_insert_default().push(logprobs);
        Ok(())
    }

    /// Whether this choice must wait for the first choice to compute the prompt's logprobs.
    pub(super) fn awaits_prompt_logprobs(&self) -> bool {
        self.index > 0 && self.group.prompt_logprobs.as_ref().is_some_and(|shared| shared.get().is_none())
    }

    /// Gives the other choices whatever prompt logprobs this one has, which ends their wait.
    pub(super) fn share_prompt_logprobs(&mut self) {
        if let Some(logprobs) = self.prompt_logprobs.take()
            && let Some(shared) = &self.group.prompt_logprobs
        {
            shared.get_or_init(|| logprobs);
        }
    }

    /// As [`Sampler::edits_for_top_k`].
    pub(super) fn edits_for_top_k(&self, num_rows: usize, vocab_size: usize) -> Option<LogitEdits> {
        // A thinking budget may force a token that is not among the highest, and whose logprob is then needed.
        if self.sampler.wants_logprobs() && self.output_processor.has_thinking_budget() {
            return None;
        }
        self.sampler.edits_for_top_k(num_rows, vocab_size)
    }

    /// Samples the next token into the pending chunk.
    ///
    /// It samples nothing if `max_tokens` is zero or the grammar has finished.
    pub(super) fn sample(&mut self, row: RowValues, num_cached_tokens: usize) -> Result<()> {
        if self.first_token_at.is_none() {
            self.first_token_at = Some(Instant::now());
            self.num_cached_tokens = num_cached_tokens;
            self.share_prompt_logprobs();
            self.pending_chunk.prompt_logprobs =
                self.group.prompt_logprobs.as_ref().and_then(OnceLock::get).cloned();
        }
        if self.output_processor.max_tokens > 0 && !self.sampler.is_finished() {
            if !self.sampler.has_forced_tokens() {
                self.sampler.force(self.output_processor.tokens_to_force());
            }
            let (token, logprobs) = match row {
                RowValues::Whole(logits) => self.sampler.sample(logits)?,
                RowValues::TopK(top_k) => self.sampler.sample_top_k(top_k)?,
            };
            self.pending_chunk.token = Some(token);
            self.pending_chunk.logprobs =
                logprobs.map(|logprobs| self.output_processor.with_token_bytes(token, logprobs));
        }
        Ok(())
    }

    /// The token of the pending chunk.
    pub(super) fn sampled_token(&self) -> Option<u32> {
        self.pending_chunk.token
    }

    /// Takes the pending chunk, and adds its text and whether the choice ends with it.
    pub(super) fn finish_chunk(&mut self) -> GenerationChunk {
        let mut chunk = std::mem::take(&mut self.pending_chunk);
        let (delta, finish_reason) =
            self.output_processor.push(chunk.token, self.num_output_tokens(), self.sampler.is_finished());
        chunk.index = self.index;
        chunk.delta = delta;
        chunk.stop_sequence = self.output_processor.stopped_by().map(String::from);
        if let Some(reason) = finish_reason {
            let usage = self.usage();
            tracing::debug!(target: "hanzo_engine", %reason, ?usage, "request ended");
            chunk.end = Some((reason, usage));
        }
        chunk
    }

    fn usage(&self) -> Usage {
        let first_token_at = self.first_token_at.unwrap_or(self.submitted_at);
        let mut usage = Usage::default();
        usage.prompt_tokens = self.num_prompt_tokens;
        usage.cached_tokens = self.num_cached_tokens;
        usage.completion_tokens = self.num_output_tokens();
        usage.total_tokens = self.sampler.tokens().len();
        usage.time_to_first_token = first_token_at - self.submitted_at;
        usage.decode_time = first_token_at.elapsed();
        usage
    }

    /// What the proposer of draft tokens needs. `None` before the first token, which should not wait for drafting.
    pub(super) fn as_decoding(&self, id: SequenceId) -> Option<DecodingSequence<'_>> {
        let num_output_tokens = self.num_output_tokens();
        (num_output_tokens > 0).then(|| DecodingSequence {
            id,
            sampler: &self.sampler,
            remaining_tokens: self.output_processor.max_tokens - num_output_tokens,
        })
    }

    /// Whether it may ever get a draft token. Its first token and its last are never drafted.
    pub(super) fn can_use_draft_tokens(&self) -> bool {
        self.output_processor.max_tokens > 2
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.chunks.is_disconnected()
    }

    pub(super) fn send(&self, chunk: Result<GenerationChunk>) {
        let _ = self.chunks.send(chunk);
    }
}
