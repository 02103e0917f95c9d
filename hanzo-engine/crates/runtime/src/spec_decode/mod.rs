//! Speculative decoding: proposes draft tokens, which the target model verifies all in one step.
//!
//! Draft tokens come from [prompt lookup](prompt_lookup), which is free, or from a draft model.
//!
//! There is no rejection sampling. The target model samples as it always does, and a draft token is accepted only if it is
//! that very token, so the output is the same with speculation and without. The sampler's noise depends only on the
//! seed, the position and the token, so a draft model with similar logits samples the same token at any temperature.
//!
//! The number of draft tokens adapts at each step. The proposer [estimates] each token's probability of
//! acceptance and its cost in time, and stops at the first token that would not pay.

mod estimates;
mod prompt_lookup;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use estimates::{AcceptanceRate, CostModel};
use hanzo_engine_core::batch::{Batch, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_sampler::Sampler;
use hanzo_engine_scheduler::Scheduler;
use prompt_lookup::PromptLookup;

use crate::ModelRunner;

/// Prompt lookup with at least this acceptance rate is preferred to the draft model, since it costs nothing.
const CONFIDENT_LOOKUP_RATE: f64 = 0.8;
/// The acceptance rate that is first assumed for the draft model.
const DRAFT_MODEL_PRIOR: f64 = 0.7;
/// The same, for a token whose score leads the runner-up's by under 1, under 2, under 3, and more.
const PRIORS_BY_MARGIN: [f64; 4] = [0.35, 0.55, 0.75, 0.95];
/// A draft model that has stopped paying for a sequence is tried again after this many steps.
const RETRY_DRAFT_MODEL_AFTER: usize = 48;
/// The most tokens that the draft model catches up on in one step.
const CATCH_UP_BUDGET: usize = 512;

pub struct SpeculativeConfig {
    /// The most draft tokens for one sequence in one step.
    pub max_draft_tokens: usize,
    /// Without one, only prompt lookup is used.
    pub draft_model: Option<ModelRunner>,
    /// Proposes tokens whether or not they pay, so that tests do not depend on timing.
    pub ignore_cost: bool,
}

/// A sequence that may be given draft tokens.
#[derive(Clone, Copy)]
pub(crate) struct DecodingSequence<'a> {
    pub id: SequenceId,
    pub sampler: &'a Sampler,
    /// How many more tokens it may generate.
    pub remaining_tokens: usize,
}

/// A sequence for which the draft model is to propose one more token.
#[derive(Clone, Copy)]
struct Drafting<'a> {
    sequence: DecodingSequence<'a>,
    /// The probability that all its draft tokens so far are accepted.
    probability: f64,
}

pub(crate) struct Proposer {
    max_draft_tokens: usize,
    draft_model: Option<ModelRunner>,
    target_vocab_size: usize,
    costs: CostModel,
    histories: HashMap<SequenceId, DraftHistory>,
}

impl Proposer {
    pub fn new(config: SpeculativeConfig, target_vocab_size: usize) -> Self {
        Self {
            max_draft_tokens: config.max_draft_tokens,
            draft_model: config.draft_model,
            target_vocab_size,
            costs: CostModel::new(config.ignore_cost),
            histories: HashMap::new(),
        }
    }

    /// Gives the scheduler draft tokens for the next step.
    pub fn propose(&mut self, decoding: &[DecodingSequence], scheduler: &mut Scheduler) {
        let verify_threshold = self.costs.break_even_to_verify();
        let draft_threshold = self.costs.break_even_to_draft();
        let mut drafting = Vec::new();
        for &sequence in decoding {
            let tokens = sequence.sampler.tokens();
            let max_tokens = self.max_draft_tokens_for(sequence);
            let history = self.histories.entry(sequence.id).or_insert_with(DraftHistory::new);
            history.update(tokens);

            if self.draft_model.is_some()
                && max_tokens > 0
                && history.prefers_draft_model(tokens, draft_threshold)
            {
                drafting.push(Drafting { sequence, probability: 1.0 });
                continue;
            }
            let mut probability = 1.0;
            for (token, acceptance_rate) in history.lookup.proposals(tokens).take(max_tokens) {
                probability *= acceptance_rate;
                if probability < verify_threshold || !scheduler.add_draft_token(sequence.id, token) {
                    break;
                }
            }
        }

        while !drafting.is_empty() {
            match catch_panic(Error::Internal, || self.step_draft_model(&drafting, scheduler)) {
                Ok(still_drafting) => drafting = still_drafting,
                Err(error) => {
                    tracing::warn!(target: "hanzo_engine", "going on without the draft model: {error}");
                    self.draft_model = None;
                    return;
                }
            }
        }
    }

    /// A step yields one token more than it accepts, so the sequence's last token is never drafted.
    fn max_draft_tokens_for(&self, sequence: DecodingSequence) -> usize {
        self.max_draft_tokens.min(sequence.remaining_tokens - 1)
    }

    /// Runs the draft model once, for one more token of each sequence. Returns those that are worth yet another.
    fn step_draft_model<'a>(
        &mut self,
        drafting: &[Drafting<'a>],
        scheduler: &mut Scheduler,
    ) -> Result<Vec<Drafting<'a>>> {
        let Some(model) = &mut self.draft_model else { return Ok(Vec::new()) };
        let ids = drafting.iter().map(|draft| draft.sequence.id);
        let mut batch = scheduler.schedule_draft(ids, CATCH_UP_BUDGET);
        if batch.sequences.is_empty() {
            return Ok(Vec::new());
        }

        let started = Instant::now();
        // The two vocabularies may differ in their padding.
        let vocab_size = model.vocab_size();
        for token in &mut batch.tokens {
            *token = (*token).min(vocab_size as u32 - 1);
        }
        model.check_weight_files()?;
        let logits = model.execute(&batch, false)?.rows.values;
        scheduler.commit_draft(&batch);
        // A batch that had to catch up says nothing about the cost of one token.
        if batch.tokens.len() <= 2 * batch.sequences.len() {
            self.costs.record_draft_step(batch.sequences.len(), started.elapsed());
        }

        let mut still_drafting = Vec::new();
        let with_outputs = batch.sequences.iter().filter(|scheduled| scheduled.num_outputs > 0);
        for (scheduled, logits) in with_outputs.zip(logits.chunks_exact(vocab_size)) {
            if let Some(&draft) = drafting.iter().find(|draft| draft.sequence.id == scheduled.id)
                && let Some(next) = self.propose_from_logits(draft, logits, scheduler)
            {
                still_drafting.push(next);
            }
        }
        Ok(still_drafting)
    }

    /// Samples a token from the draft model's logits, and proposes it if that pays. Returns the sequence if drafting
    /// another token is likely to pay too.
    fn propose_from_logits<'a>(
        &mut self,
        draft: Drafting<'a>,
        logits: &[f32],
        scheduler: &mut Scheduler,
    ) -> Option<Drafting<'a>> {
        let sequence = draft.sequence;
        let max_tokens = self.max_draft_tokens_for(sequence);
        let history = self.histories.get_mut(&sequence.id)?;

        let mut logits = logits.to_vec();
        logits.resize(self.target_vocab_size, f32::NEG_INFINITY);
        let sampled = sequence.sampler.sample_draft(&mut logits, history.unverified.len())?;
        let margin_bucket = (sampled.margin as usize).min(PRIORS_BY_MARGIN.len() - 1);
        history.unverified.push(DraftedToken { token: sampled.token, margin_bucket });
        history.steps_since_draft_model = 0;

        let probability = draft.probability * history.rates_by_margin[margin_bucket].get();
        let is_proposed = probability >= self.costs.break_even_to_verify()
            && scheduler.add_draft_token(sequence.id, sampled.token);
        let is_worth_another = is_proposed
            && history.unverified.len() < max_tokens
            && probability * history.draft_model_rate.get() > self.costs.break_even_to_draft();
        is_worth_another.then_some(Drafting { sequence, probability })
    }

    /// Records a step in which no prompt was computed. It took `verify_time`, or `total_time` with its drafting.
    pub fn record_decode_step(
        &mut self,
        batch: &Batch,
        num_generated: usize,
        verify_time: Duration,
        total_time: Duration,
    ) {
        self.costs.record_decode_step(batch.tokens.len(), num_generated.max(1), verify_time, total_time);
    }

    pub fn remove_sequence(&mut self, id: SequenceId) {
        self.histories.remove(&id);
    }
}

/// How speculation has gone for one sequence.
struct DraftHistory {
    lookup: PromptLookup,
    /// For the draft model's tokens as a whole.
    draft_model_rate: AcceptanceRate,
    /// For the draft model's tokens, by how far each led its runner-up.
    rates_by_margin: [AcceptanceRate; PRIORS_BY_MARGIN.len()],
    /// The draft model's latest tokens, proposed or not, which have yet to be compared with the target model's.
    unverified: Vec<DraftedToken>,
    /// The position of the first of `unverified`.
    unverified_start: usize,
    steps_since_draft_model: usize,
}

struct DraftedToken {
    token: u32,
    /// An index into `rates_by_margin`.
    margin_bucket: usize,
}

impl DraftHistory {
    fn new() -> Self {
        Self {
            lookup: PromptLookup::new(),
            draft_model_rate: AcceptanceRate::new(DRAFT_MODEL_PRIOR),
            rates_by_margin: PRIORS_BY_MARGIN.map(AcceptanceRate::new),
            unverified: Vec::new(),
            unverified_start: 0,
            steps_since_draft_model: 0,
        }
    }

    /// Starts a step: updates the acceptance rates by comparing the last step's drafts with the sequence's `tokens`.
    fn update(&mut self, tokens: &[u32]) {
        self.lookup.update(tokens);
        for (drafted, &sampled) in self.unverified.drain(..).zip(&tokens[self.unverified_start..]) {
            let is_accepted = drafted.token == sampled;
            self.draft_model_rate.observe(is_accepted);
            self.rates_by_margin[drafted.margin_bucket].observe(is_accepted);
            if !is_accepted {
                break;
            }
        }
        self.unverified_start = tokens.len();
        self.steps_since_draft_model += 1;
    }

    /// Whether to use the draft model in this step, and not prompt lookup. It pays above an acceptance rate of `threshold`.
    fn prefers_draft_model(&self, tokens: &[u32], threshold: f64) -> bool {
        let is_lookup_confident =
            self.lookup.proposals(tokens).next().is_some_and(|(_, rate)| rate >= CONFIDENT_LOOKUP_RATE);
        let is_retry_due = self.steps_since_draft_model > RETRY_DRAFT_MODEL_AFTER && threshold < 1.0;
        !is_lookup_confident && (self.draft_model_rate.get() > threshold || is_retry_due)
    }
}
