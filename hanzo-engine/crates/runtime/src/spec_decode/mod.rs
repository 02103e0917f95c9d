//! Speculative decoding: guesses at the next tokens, which the model checks all in one step.
//!
//! A guess is kept only if it is the very token that the model then samples, so the output is the same
//! with or without this. A token is guessed only while its chance pays for its cost.

mod lookup;
mod odds;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use hanzo_engine_core::batch::{Batch, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_sampler::Sampler;
use hanzo_engine_scheduler::Scheduler;
use lookup::Lookup;
use odds::{Costs, Rate};

use crate::{ModelRunner, SpeculativeConfig};

/// Lookup this likely is preferred to the draft model, as it costs nothing.
const SURE_LOOKUP: f64 = 0.8;
/// How often a draft that leads its runner-up by nothing, a little, and so on is first assumed to be right.
const DRAFT_PRIORS: [f64; 4] = [0.35, 0.55, 0.75, 0.95];
/// A draft model that has stopped paying is tried again after this many steps.
const RETRY_AFTER: usize = 48;
/// The most tokens that the draft model catches up on in one step.
const CATCH_UP: usize = 512;

pub struct Speculator {
    /// The most guesses for a sequence in a step.
    gamma: usize,
    draft_model: Option<ModelRunner>,
    /// The model's, not the draft's.
    vocab_size: usize,
    costs: Costs,
    sequences: HashMap<SequenceId, Record>,
}

/// How guessing has gone for one sequence.
struct Record {
    lookup: Lookup,
    /// Of the draft model's tokens in general, and by their lead.
    drafts: Rate,
    by_lead: [Rate; DRAFT_PRIORS.len()],
    /// The position of the draft model's latest tokens, and each with its class of lead.
    pending: (usize, Vec<(u32, usize)>),
    steps_without_draft: usize,
}

/// A sequence that is decoding.
#[derive(Clone, Copy)]
pub struct Decoding<'a> {
    pub id: SequenceId,
    pub sampler: &'a Sampler,
    /// How many more tokens it may generate.
    pub remaining: usize,
}

impl Speculator {
    pub fn new(
        SpeculativeConfig { max_draft_tokens: gamma, draft_model, ignore_cost: at_any_cost }: SpeculativeConfig,
        vocab_size: usize,
    ) -> Self {
        Self { gamma, draft_model, vocab_size, costs: Costs::new(at_any_cost), sequences: HashMap::new() }
    }

    pub fn forget(&mut self, id: SequenceId) {
        self.sequences.remove(&id);
    }

    /// Is told of each step in which no prompt was computed.
    pub fn record_step(&mut self, step: &Batch, yielded: usize, time: Duration, whole: Duration) {
        self.costs.record_step(step.tokens.len(), yielded.max(1), time, whole);
    }

    /// Gives the scheduler its guesses for the next step.
    pub fn propose(&mut self, decoding: &[Decoding], scheduler: &mut Scheduler) {
        let (mut drafting, bar, draft_bar) =
            (Vec::new(), self.costs.break_even(false), self.costs.break_even(true));
        for &sequence in decoding {
            let (tokens, record) =
                (sequence.sampler.tokens(), self.sequences.entry(sequence.id).or_insert_with(Record::new));
            record.learn(tokens);
            let is_sure =
                record.lookup.guesses(tokens).next().is_some_and(|(_, chance)| chance >= SURE_LOOKUP);
            let limit = self.gamma.min(sequence.remaining - 1);
            record.steps_without_draft += 1;
            let is_due = record.steps_without_draft > RETRY_AFTER && draft_bar < 1.0;
            if self.draft_model.is_some()
                && limit > 0
                && !is_sure
                && (record.drafts.get() > draft_bar || is_due)
            {
                drafting.push((sequence, 1.0));
                continue;
            }
            let mut chance = 1.0;
            for (token, own) in record.lookup.guesses(tokens).take(limit) {
                chance *= own;
                if chance < bar || !scheduler.add_draft_token(sequence.id, token) {
                    break;
                }
            }
        }
        while !drafting.is_empty() {
            drafting =
                catch_panic(Error::Internal, || self.draft(drafting, scheduler)).unwrap_or_else(|error| {
                    tracing::warn!(target: "hanzo_engine", "going on without the draft model: {error}");
                    self.draft_model = None;
                    Vec::new()
                });
        }
    }

    /// Drafts a token for each sequence, which comes with the chance that its guesses so far are right.
    /// Returns those that are worth another.
    fn draft<'a>(
        &mut self,
        drafting: Vec<(Decoding<'a>, f64)>,
        scheduler: &mut Scheduler,
    ) -> Result<Vec<(Decoding<'a>, f64)>> {
        let Some(model) = &mut self.draft_model else { return Ok(Vec::new()) };
        let (mut step, started) = (
            scheduler.schedule_draft(drafting.iter().map(|(sequence, _)| sequence.id), CATCH_UP),
            Instant::now(),
        );
        if step.sequences.is_empty() {
            return Ok(Vec::new());
        }
        // Vocabularies may differ in their padding.
        let vocab_size = model.vocab_size();
        step.tokens.iter_mut().for_each(|token| *token = (*token).min(vocab_size as u32 - 1));
        model.check_files()?;
        let logits = model.execute(&step, false)?.values;
        scheduler.commit_draft(&step);
        if step.tokens.len() <= 2 * step.sequences.len() {
            self.costs.record_draft(step.sequences.len(), started.elapsed());
        }

        let (mut worthwhile, bar) = (Vec::new(), self.costs.break_even(true));
        let ready = step.sequences.iter().filter(|span| span.num_outputs > 0);
        for (span, logits) in ready.zip(logits.chunks_exact(vocab_size)) {
            let Some(&(sequence, chance)) = drafting.iter().find(|(sequence, _)| sequence.id == span.id)
            else {
                continue;
            };
            let Some(record) = self.sequences.get_mut(&sequence.id) else { continue };
            let drafted = record.pending.1.len();
            let mut logits = logits.to_vec();
            logits.resize(self.vocab_size, f32::NEG_INFINITY);
            let Some((token, lead)) = sequence.sampler.sample_draft(&mut logits, drafted) else { continue };
            let class = (lead as usize).min(DRAFT_PRIORS.len() - 1);
            let chance = chance * record.by_lead[class].get();
            record.pending.1.push((token, class));
            record.steps_without_draft = 0;
            let is_in_step =
                chance >= self.costs.break_even(false) && scheduler.add_draft_token(sequence.id, token);
            if is_in_step
                && drafted + 1 < self.gamma.min(sequence.remaining - 1)
                && chance * record.drafts.get() > bar
            {
                worthwhile.push((sequence, chance));
            }
        }
        Ok(worthwhile)
    }
}

impl Record {
    fn new() -> Self {
        let by_lead = DRAFT_PRIORS.map(Rate::new);
        Self {
            lookup: Lookup::new(),
            drafts: Rate::new(0.7),
            by_lead,
            pending: (0, Vec::new()),
            steps_without_draft: 0,
        }
    }

    /// Compares the earlier guesses with what was really sampled.
    fn learn(&mut self, tokens: &[u32]) {
        self.lookup.follow(tokens);
        let (position, pending) = std::mem::replace(&mut self.pending, (tokens.len(), Vec::new()));
        for ((guess, class), &token) in pending.into_iter().zip(&tokens[position..]) {
            self.drafts.observe(guess == token);
            self.by_lead[class].observe(guess == token);
            if guess != token {
                break;
            }
        }
    }
}
