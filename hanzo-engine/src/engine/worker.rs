//! The engine's loop: admit, schedule, run, commit and emit.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use flume::{Receiver, TryRecvError};

use super::{Generation, Job, Piece, Summary};
use crate::backend::Outputs;
use crate::error::contain;
use crate::runner::{Guessing, Runner};
use crate::schedule::{Limits, Scheduler};
use crate::speculate::Speculator;
use crate::step::{SequenceId, Shares, Step};
use crate::{Error, ModelStats, Result};

pub(super) struct Worker {
    runner: Runner,
    scheduler: Scheduler,
    generations: BTreeMap<SequenceId, Generation>,
    summaries: BTreeMap<SequenceId, Summary>,
    next_id: SequenceId,
    speculator: Option<Speculator>,
    entry_bytes: Shares,
    stats: ModelStats,
    pub published: Arc<Mutex<ModelStats>>,
}

impl Worker {
    pub fn new(runner: Runner, guessing: Option<Guessing>, limits: Limits) -> Self {
        let entry_bytes =
            runner.entry_bytes_with(guessing.as_ref().and_then(|guessing| guessing.draft_model.as_ref()));
        let stats =
            ModelStats { cache_limit_bytes: limits.capacity.memory(entry_bytes), ..ModelStats::default() };
        Self {
            speculator: guessing.map(|guessing| Speculator::new(guessing, runner.vocab_size())),
            runner,
            scheduler: Scheduler::new(limits),
            generations: BTreeMap::new(),
            summaries: BTreeMap::new(),
            next_id: 0,
            entry_bytes,
            stats,
            published: Arc::new(Mutex::new(stats)),
        }
    }

    pub fn run(mut self, requests: &Receiver<Vec<Job>>) {
        loop {
            let arrivals = match self.generations.is_empty() && self.summaries.is_empty() {
                true => requests.recv().map_err(|_| TryRecvError::Disconnected),
                false => requests.try_recv(),
            };
            match arrivals {
                Ok(arrivals) => arrivals.into_iter().for_each(|job| self.admit(job)),
                Err(TryRecvError::Empty) => self.timed_step(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn admit(&mut self, job: Job) {
        let id = self.next_id;
        match job {
            Job::Generation(generation) => {
                self.scheduler.add(
                    id,
                    generation.prompt().to_vec(),
                    Arc::clone(&generation.outline),
                    generation.scores_prompt(),
                );
                self.runner.saved_as().inspect(|model| self.scheduler.link(id, model));
                self.generations.insert(id, *generation);
            }
            Job::Summary(tokens, outline, summary) => {
                self.scheduler.add(id, tokens, Arc::new(outline), summary.needs_all_tokens());
                self.summaries.insert(id, summary);
            }
            Job::Call(work) => work(&mut self.runner),
        }
        self.next_id += 1;
    }

    fn timed_step(&mut self) {
        let working = |stats: &ModelStats| stats.computing_seconds + stats.sampling_seconds;
        let (started, before) = (Instant::now(), working(&self.stats));
        self.step();
        self.stats.scheduling_seconds += started.elapsed().as_secs_f64() - (working(&self.stats) - before);
        self.publish();
    }

    fn step(&mut self) {
        let cancelled = self.generations.iter().filter(|(_, generation)| generation.is_cancelled());
        let unwanted = self.summaries.iter().filter(|(_, summary)| summary.is_cancelled());
        for id in Vec::from_iter(cancelled.map(|(&id, _)| id).chain(unwanted.map(|(&id, _)| id))) {
            self.remove(id);
        }
        let started = Instant::now();
        let decoding: Vec<_> =
            self.scheduler.decoding().filter_map(|id| self.generations.get(&id)?.decoding(id)).collect();
        if let Some(speculator) = &mut self.speculator {
            timed(&mut self.stats.computing_seconds, || speculator.propose(&decoding, &mut self.scheduler));
        }
        let decoding = decoding.len();
        let (step, generated, planned) = (self.plan(), self.stats.generated_tokens, Instant::now());
        if step.spans.is_empty() {
            return;
        }
        let only_decodes = step.spans.len() == decoding;
        match contain(Error::Internal, || self.advance(&step)) {
            Err(error) => step.spans.iter().for_each(|span| self.fail(span.sequence, error.clone())),
            Ok(()) => {
                if let Some(speculator) = self.speculator.as_mut().filter(|_| only_decodes) {
                    let yielded = (self.stats.generated_tokens - generated) as usize;
                    speculator.record_step(&step, yielded, planned.elapsed(), started.elapsed());
                }
            }
        }
    }

    /// The next step, with its images encoded. A sequence whose image fails, or is no longer wanted, is left out.
    fn plan(&mut self) -> Step {
        loop {
            self.scheduler.restore(&mut self.runner);
            let step = self.scheduler.plan();
            self.publish();
            let failure = step.spans.iter().find_map(|span| {
                let still_wanted =
                    || match self.generations.get(&span.sequence).is_some_and(Generation::is_cancelled) {
                        true => Err(Error::Internal("the request was cancelled".into())),
                        false => Ok(()),
                    };
                let look = || contain(Error::Internal, || self.runner.look_at(span, &still_wanted));
                Some((span.sequence, timed(&mut self.stats.computing_seconds, look).err()?))
            });
            match failure {
                Some((id, error)) => self.fail(id, error),
                None => return step,
            }
        }
    }

    fn advance(&mut self, step: &Step) -> Result<()> {
        let mut wanting = step
            .spans
            .iter()
            .filter(|span| span.outputs > 0)
            .map(|span| self.generations.get(&span.sequence));
        let best_will_do = wanting
            .all(|generation| generation.is_some_and(|generation| generation.needs_only_best(Outputs::BEST)));
        let Outputs { mut values, tokens, row_len } =
            timed(&mut self.stats.computing_seconds, || self.runner.execute(step, best_will_do))?;
        self.stats.computed_tokens += step.tokens.len() as u64;
        self.stats.guessed_tokens += self.scheduler.guesses() as u64;
        self.scheduler.commit(step);
        self.scheduler.save(&mut self.runner);
        let tokens = tokens.chunks_exact(row_len).chain(std::iter::repeat(&[][..]));
        let (mut all, mut read) = (values.chunks_exact_mut(row_len).zip(tokens), Vec::new());
        let mut states = std::mem::take(&mut self.runner.states);
        let mut states = states.chunks_exact_mut(self.runner.width()).map(|state| (state, &[][..]));
        for span in &step.spans {
            let own: &mut dyn Iterator<Item = _> = if span.outline.is_read { &mut states } else { &mut all };
            let mut rows = Vec::from_iter(span.output_positions().zip(own)).into_iter();
            match self.summaries.get_mut(&span.sequence) {
                Some(summary) => {
                    rows.for_each(|(position, (state, _))| summary.add(position, state));
                    read.extend((span.positions().end == summary.positions.end).then_some(span.sequence));
                }
                None => _ = rows.all(|(position, logits)| self.take_row(span.sequence, position, logits)),
            }
        }
        self.conclude(&read)
    }

    /// Ends the summaries whose last tokens have been read.
    fn conclude(&mut self, ids: &[SequenceId]) -> Result<()> {
        if ids.is_empty() {
            return Ok(());
        }
        let pooled = ids.iter().flat_map(|id| self.summaries[id].pooled()).collect();
        let outputs = timed(&mut self.stats.computing_seconds, || self.runner.conclude(pooled, ids.len()))?;
        let summaries: Vec<_> = ids.iter().filter_map(|id| self.summaries.remove(id)).collect();
        ids.iter().for_each(|&id| self.scheduler.remove(id));
        self.publish();
        for (summary, output) in summaries.iter().zip(outputs.chunks_exact(outputs.len() / ids.len())) {
            summary.send(Ok(output.to_vec()));
        }
        Ok(())
    }

    /// Returns whether the sequence's next row of logits is of any use.
    fn take_row(&mut self, id: SequenceId, position: usize, logits: (&mut [f32], &[u32])) -> bool {
        let Some(generation) = self.generations.get_mut(&id) else { return false };
        let cached = self.scheduler.cached_tokens(id);
        let Some(piece) =
            timed(&mut self.stats.sampling_seconds, || generation.step(position, logits, cached)).transpose()
        else {
            return true;
        };
        self.stats.generated_tokens += piece.iter().filter_map(|piece| piece.token).count() as u64;
        let Ok(Piece { token: Some(token), end: None, .. }) = piece else {
            self.end(id, piece);
            return false;
        };
        generation.send(piece);
        let was_guessed = self.scheduler.append(id, token);
        self.stats.accepted_guesses += u64::from(was_guessed);
        was_guessed
    }

    fn fail(&mut self, id: SequenceId, error: Error) {
        if let Some(summary) = self.summaries.get(&id) {
            summary.send(Err(error.clone()));
        }
        self.end(id, Err(error));
    }

    fn end(&mut self, id: SequenceId, last: Result<Piece>) {
        if let Some(generation) = self.remove(id) {
            self.publish();
            generation.send(last);
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<Generation> {
        self.scheduler.remove(id);
        self.speculator.iter_mut().for_each(|speculator| speculator.forget(id));
        self.summaries.remove(&id);
        self.generations.remove(&id)
    }

    fn publish(&mut self) {
        let ((held, allocated), stats) = (self.scheduler.entries(), &mut self.stats);
        stats.recorded_steps = self.runner.recorded_steps();
        stats.encoded_tiles = self.runner.encoded_tiles();
        (stats.running, stats.waiting) = self.scheduler.sequences();
        (stats.cache_used_bytes, stats.cache_allocated_bytes) =
            (held.memory(self.entry_bytes), allocated.memory(self.entry_bytes));
        *self.published.lock().unwrap_or_else(PoisonError::into_inner) = *stats;
    }
}

fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let (started, outcome) = (Instant::now(), work());
    *seconds += started.elapsed().as_secs_f64();
    outcome
}
