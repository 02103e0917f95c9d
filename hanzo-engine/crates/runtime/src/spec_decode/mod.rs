//! Speculative decoding: proposes draft tokens, which the target model verifies all in one step.
//!
//! Draft tokens come from [prompt lookup](prompt_lookup), which is free, or from a *drafter*. That is a draft model, or
//! else the target model's draft head, which reads its hidden states.
//!
//! There is no rejection sampling. The target model samples as it always does, and a draft token is accepted only if it is
//! that very token, so the output is the same with speculation and without. The sampler's noise depends only on the
//! seed, the position and the token, so a drafter with similar logits samples the same token at any temperature.
//!
//! The number of draft tokens adapts at each step. The proposer [estimates] each token's probability of
//! acceptance and its cost in time, and stops at the first token that would not pay. Whatever it estimates, it
//! spends only what its [budget] has.

mod budget;
mod estimates;
mod prompt_lookup;

use std::collections::HashMap;
use std::sync::mpsc::Sender;
use std::time::Instant;

pub use budget::{StepTimes, TimeBudget};
use estimates::{AcceptanceRate, CostModel};
use hanzo_engine_core::batch::SequenceId;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, ModelStats, Result};
use hanzo_engine_sampler::Sampler;
use hanzo_engine_scheduler::Scheduler;
use prompt_lookup::PromptLookup;

use crate::ModelRunner;
use crate::model_runner::DraftLogits;

/// Prompt lookup with at least this acceptance rate is preferred to the drafter, since it costs nothing.
const CONFIDENT_LOOKUP_RATE: f64 = 0.8;
/// The acceptance rate that is first assumed for the drafter.
const DRAFTER_PRIOR: f64 = 0.7;
/// The same, for a token whose score leads the runner-up's by under 1, under 2, under 3, and more.
const PRIORS_BY_MARGIN: [f64; 4] = [0.35, 0.55, 0.75, 0.95];
/// A drafter that has stopped paying for a sequence is tried again after this many steps.
const RETRY_DRAFTER_AFTER: usize = 48;
/// The draft model catches up on this many of a sequence's tokens at first, and then on twice as many in each step. So
/// each step's time foretells the next one's, which the time budget must have.
const FIRST_CATCH_UP_TOKENS: usize = 8;
const MAX_CATCH_UP_TOKENS: usize = 64;

pub struct SpeculativeConfig {
    /// The most draft tokens for one sequence in one step.
    pub max_draft_tokens: usize,
    /// Without one, the drafter is the target model's draft head, if it has one.
    pub draft_model: Option<ModelRunner>,
    /// Proposes tokens whether or not they pay, so that tests do not depend on timing.
    pub ignore_cost: bool,
    /// For tests: receives each row of the drafter's logits.
    pub observer: Option<Sender<DrafterOutput>>,
}

/// The drafter's logits for the token after `num_tokens` known tokens and `num_drafted` draft tokens.
#[derive(Debug)]
pub struct DrafterOutput {
    pub num_tokens: usize,
    pub num_drafted: usize,
    pub logits: Vec<f32>,
}

/// A sequence that may be given draft tokens.
#[derive(Clone, Copy)]
pub(crate) struct DecodingSequence<'a> {
    pub id: SequenceId,
    pub sampler: &'a Sampler,
    /// How many more tokens it may generate.
    pub remaining_tokens: usize,
}

/// A sequence for which the drafter is to propose one more token.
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
    budget: TimeBudget,
    /// How long the drafter's next step is expected to take.
    next_drafter_seconds: f64,
    catch_up_tokens: usize,
    num_drafter_steps: u64,
    /// For the drafter's tokens in all sequences.
    drafter_rate: AcceptanceRate,
    observer: Option<Sender<DrafterOutput>>,
    histories: HashMap<SequenceId, DraftHistory>,
}

impl Proposer {
    pub fn new(config: SpeculativeConfig, target_vocab_size: usize) -> Self {
        Self {
            max_draft_tokens: config.max_draft_tokens,
            draft_model: config.draft_model,
            target_vocab_size,
            costs: CostModel::new(config.ignore_cost),
            budget: TimeBudget::new(config.ignore_cost),
            next_drafter_seconds: 0.0,
            catch_up_tokens: FIRST_CATCH_UP_TOKENS,
            num_drafter_steps: 0,
            drafter_rate: AcceptanceRate::new(DRAFTER_PRIOR),
            observer: config.observer,
            histories: HashMap::new(),
        }
    }

    /// Gives the scheduler draft tokens for the next step of the `target` model.
    pub fn propose(
        &mut self,
        decoding: &[DecodingSequence],
        scheduler: &mut Scheduler,
        target: &mut ModelRunner,
    ) {
        if let Err(error) = catch_panic(Error::Internal, || self.try_propose(decoding, scheduler, target)) {
            tracing::warn!(target: "hanzo_engine", "going on without the draft model or head: {error}");
            self.draft_model = None;
            target.set_draft_head(None);
        }
    }

    fn try_propose(
        &mut self,
        decoding: &[DecodingSequence],
        scheduler: &mut Scheduler,
        target: &mut ModelRunner,
    ) -> Result<()> {
        let started = Instant::now();
        self.budget.start_step(decoding.iter().map(|sequence| sequence.id).collect());
        // Reading a prompt's states is the rest of the work that `wants_prompt_states` allowed.
        target.catch_up_draft_head(scheduler, self.budget.has_credit())?;
        self.budget.reserve(started.elapsed().as_secs_f64());
        if !self.budget.has_credit() {
            return Ok(());
        }

        let verify_seconds = self.costs.verify_seconds();
        let verify_threshold = self.costs.break_even_to_verify();
        let draft_threshold = self.costs.break_even_to_draft();
        let mut drafting = Vec::new();
        for &sequence in decoding {
            let tokens = sequence.sampler.tokens();
            let max_tokens = self.max_draft_tokens_for(sequence);
            let can_afford_drafter = self.can_afford_drafter();
            let history = self.histories.entry(sequence.id).or_insert_with(DraftHistory::new);
            history.update(tokens, &mut self.drafter_rate);

            let has_drafter =
                self.draft_model.is_some() || target.can_draft_with_head(sequence.id, tokens.len());
            if has_drafter
                && can_afford_drafter
                && max_tokens > 0
                && history.prefers_drafter(tokens, draft_threshold)
            {
                drafting.push(Drafting { sequence, probability: 1.0 });
                continue;
            }
            let mut probability = 1.0;
            for (token, acceptance_rate) in history.lookup.proposals(tokens).take(max_tokens) {
                probability *= acceptance_rate;
                let is_worthwhile = probability >= verify_threshold && self.budget.can_afford(verify_seconds);
                if !is_worthwhile || !scheduler.add_draft_token(sequence.id, token) {
                    break;
                }
                self.budget.reserve(verify_seconds);
            }
        }

        while !drafting.is_empty() && self.can_afford_drafter() {
            drafting = self.step_drafter(&drafting, scheduler, target)?;
        }
        Ok(())
    }

    fn can_afford_drafter(&self) -> bool {
        self.budget.can_afford(self.next_drafter_seconds + self.costs.verify_seconds())
    }

    /// Whether a draft head should read the next prompt tokens. One that does not pay is spared them.
    pub fn wants_prompt_states(&self) -> bool {
        let threshold = self.costs.break_even_to_draft();
        // The threshold is infinite until a decoding step has been timed.
        self.budget.has_credit() && (threshold.is_infinite() || self.drafter_rate.get() >= threshold)
    }

    /// A step yields one token more than it accepts, so the sequence's last token is never drafted.
    fn max_draft_tokens_for(&self, sequence: DecodingSequence) -> usize {
        self.max_draft_tokens.min(sequence.remaining_tokens - 1)
    }

    /// Runs the drafter once, for one more token of each sequence. Returns those that are worth yet another.
    fn step_drafter<'a>(
        &mut self,
        drafting: &[Drafting<'a>],
        scheduler: &mut Scheduler,
        target: &mut ModelRunner,
    ) -> Result<Vec<Drafting<'a>>> {
        let started = Instant::now();
        let ids: Vec<_> = drafting.iter().map(|draft| draft.sequence.id).collect();
        let DraftLogits { sequences, logits, num_computed_tokens } = match &mut self.draft_model {
            Some(model) => run_draft_model(model, &ids, self.catch_up_tokens, scheduler)?,
            None => target.draft_with_head(&ids, scheduler)?,
        };
        self.num_drafter_steps += 1;
        self.next_drafter_seconds = started.elapsed().as_secs_f64();
        self.budget.reserve(self.next_drafter_seconds);
        if sequences.len() == ids.len() {
            self.catch_up_tokens = FIRST_CATCH_UP_TOKENS;
        } else if self.catch_up_tokens < MAX_CATCH_UP_TOKENS {
            self.catch_up_tokens *= 2;
            self.next_drafter_seconds *= 2.0;
        }
        if sequences.is_empty() {
            return Ok(Vec::new());
        }
        // A batch that had to catch up says nothing about the cost of one token, and nor does the first of all.
        if num_computed_tokens <= 2 * sequences.len() && self.num_drafter_steps > 1 {
            self.costs.record_draft_step(sequences.len(), started.elapsed());
        }

        let mut still_drafting = Vec::new();
        for (&id, logits) in sequences.iter().zip(logits.chunks_exact(logits.len() / sequences.len())) {
            if let Some(&draft) = drafting.iter().find(|draft| draft.sequence.id == id)
                && let Some(next) = self.propose_from_logits(draft, logits, scheduler)
            {
                still_drafting.push(next);
            }
        }
        Ok(still_drafting)
    }

    /// Samples a token from the drafter's logits, and proposes it if that pays. Returns the sequence if drafting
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

        if let Some(observer) = &self.observer {
            let _ = observer.send(DrafterOutput {
                num_tokens: sequence.sampler.tokens().len(),
                num_drafted: history.unverified.len(),
                logits: logits.to_vec(),
            });
        }
        let mut logits = logits.to_vec();
        logits.resize(self.target_vocab_size, f32::NEG_INFINITY);
        let sampled = sequence.sampler.sample_draft(&mut logits, history.unverified.len())?;
        let margin_bucket = (sampled.margin as usize).min(PRIORS_BY_MARGIN.len() - 1);
        history.unverified.push(DraftedToken { token: sampled.token, margin_bucket });
        history.steps_since_drafter = 0;

        let probability = draft.probability * history.rates_by_margin[margin_bucket].get();
        let is_proposed = probability >= self.costs.break_even_to_verify()
            && scheduler.add_draft_token(sequence.id, sampled.token);
        if is_proposed {
            self.budget.reserve(self.costs.verify_seconds());
        }
        let is_worth_another = is_proposed
            && history.unverified.len() < max_tokens
            && probability * history.drafter_rate.get() > self.costs.break_even_to_draft();
        is_worth_another.then_some(Drafting { sequence, probability })
    }

    /// Ends the step that [`propose`](Self::propose) started, and adds what speculation did in it to `stats`.
    pub fn finish_step(&mut self, step: StepTimes, stats: &mut ModelStats) {
        if step.is_decode_only {
            self.costs.record_decode_step(step);
        }
        let account = self.budget.finish_step(step);
        stats.drafter_steps = self.num_drafter_steps;
        stats.drafting_seconds += step.drafting_seconds;
        stats.speculation_cost_seconds += account.cost_seconds;
        stats.speculation_saved_seconds += account.saved_seconds;
    }

    pub fn remove_sequence(&mut self, id: SequenceId) {
        self.histories.remove(&id);
    }
}

/// Runs the draft model once. A sequence that it has yet to catch up on gets no logits.
fn run_draft_model(
    model: &mut ModelRunner,
    ids: &[SequenceId],
    catch_up_tokens: usize,
    scheduler: &mut Scheduler,
) -> Result<DraftLogits> {
    let mut batch = scheduler.schedule_draft(ids.iter().copied(), catch_up_tokens * ids.len());
    if batch.sequences.is_empty() {
        return Ok(DraftLogits::default());
    }
    // The two vocabularies may differ in their padding.
    for token in &mut batch.tokens {
        *token = (*token).min(model.vocab_size() as u32 - 1);
    }
    model.check_weight_files()?;
    let logits = model.execute(&batch, None)?.rows.into_values();
    scheduler.commit_draft(&batch);
    let with_outputs = batch.sequences.iter().filter(|scheduled| scheduled.num_outputs > 0);
    let sequences = with_outputs.map(|scheduled| scheduled.id).collect();
    Ok(DraftLogits { sequences, logits, num_computed_tokens: batch.tokens.len() })
}

/// How speculation has gone for one sequence.
struct DraftHistory {
    lookup: PromptLookup,
    /// For the drafter's tokens as a whole.
    drafter_rate: AcceptanceRate,
    /// For the drafter's tokens, by how far each led its runner-up.
    rates_by_margin: [AcceptanceRate; PRIORS_BY_MARGIN.len()],
    /// The drafter's latest tokens, proposed or not, which have yet to be compared with the target model's.
    unverified: Vec<DraftedToken>,
    /// The position of the first of `unverified`.
    unverified_start: usize,
    steps_since_drafter: usize,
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
            drafter_rate: AcceptanceRate::new(DRAFTER_PRIOR),
            rates_by_margin: PRIORS_BY_MARGIN.map(AcceptanceRate::new),
            unverified: Vec::new(),
            unverified_start: 0,
            steps_since_drafter: 0,
        }
    }

    /// Starts a step: updates the acceptance rates by comparing the last step's drafts with the sequence's `tokens`.
    fn update(&mut self, tokens: &[u32], overall_rate: &mut AcceptanceRate) {
        self.lookup.update(tokens);
        for (drafted, &sampled) in self.unverified.drain(..).zip(&tokens[self.unverified_start..]) {
            let is_accepted = drafted.token == sampled;
            overall_rate.observe(is_accepted);
            self.drafter_rate.observe(is_accepted);
            self.rates_by_margin[drafted.margin_bucket].observe(is_accepted);
            if !is_accepted {
                break;
            }
        }
        self.unverified_start = tokens.len();
        self.steps_since_drafter += 1;
    }

    /// Whether to use the drafter in this step, and not prompt lookup. It pays above an acceptance rate of `threshold`.
    fn prefers_drafter(&self, tokens: &[u32], threshold: f64) -> bool {
        let is_lookup_confident =
            self.lookup.proposals(tokens).next().is_some_and(|(_, rate)| rate >= CONFIDENT_LOOKUP_RATE);
        let is_retry_due = self.steps_since_drafter > RETRY_DRAFTER_AFTER && threshold < 1.0;
        !is_lookup_confident && (self.drafter_rate.get() > threshold || is_retry_due)
    }
}
