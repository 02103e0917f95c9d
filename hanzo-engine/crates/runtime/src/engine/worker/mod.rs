//! The engine's loop: admit, schedule, run, commit and emit.
//!
//! Work that can take far longer than a step is kept out of the steps. A sequence that waits for such work, a tile's
//! encoding or a grammar's mask, is paused in the scheduler, and the others go on without it.

mod encoding;
mod rows;

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use encoding::MissingTiles;
use flume::{Receiver, TryRecvError};
use hanzo_engine_backend::BatchOutput;
use hanzo_engine_core::batch::{Batch, CacheSizes, RequestId, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, ModelStats, Result};
use hanzo_engine_scheduler::{Scheduler, SchedulerConfig};

use super::masks::Masks;
use super::{Generation, GenerationChunk, Health, Job, PoolingTask};
use crate::spec_decode::Speculator;
use crate::{ModelRunner, MultimodalEncoders, SpeculativeConfig};

/// While every sequence waits for a mask, new requests are looked for this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Memory that another program took may come back, so a lowered capacity is raised again after this long.
const LOWERED_CAPACITY_LASTS: Duration = Duration::from_secs(60);

type Requests = Receiver<Vec<Job>>;

pub(super) struct Worker {
    runner: ModelRunner,
    scheduler: Scheduler,
    generations: BTreeMap<SequenceId, Generation>,
    summaries: BTreeMap<SequenceId, PoolingTask>,
    next_id: SequenceId,
    speculator: Option<Speculator>,
    masks: Masks,
    /// The sequences that are paused for their tiles. They take turns, a tile at a time.
    awaiting_tiles: VecDeque<MissingTiles>,
    /// The choices that are paused until their request's first has scored the prompt.
    awaiting_scores: Vec<SequenceId>,
    full_capacity: CacheSizes,
    /// When the cache last failed to grow, if its capacity is still lowered.
    lowered_at: Option<Instant>,
    entry_bytes: CacheSizes,
    stats: ModelStats,
    pub published: Arc<Mutex<ModelStats>>,
    pub health: Arc<Health>,
}

impl Worker {
    pub fn new(runner: ModelRunner, guessing: Option<SpeculativeConfig>, limits: SchedulerConfig) -> Self {
        let entry_bytes =
            runner.entry_bytes_with(guessing.as_ref().and_then(|guessing| guessing.draft_model.as_ref()));
        let mut stats = ModelStats::default();
        stats.cache_limit_bytes = limits.capacity.total_bytes(entry_bytes);
        Self {
            speculator: guessing.map(|guessing| Speculator::new(guessing, runner.vocab_size())),
            runner,
            scheduler: Scheduler::new(limits),
            generations: BTreeMap::new(),
            summaries: BTreeMap::new(),
            next_id: 0,
            masks: Masks::new(),
            awaiting_tiles: VecDeque::new(),
            awaiting_scores: Vec::new(),
            full_capacity: limits.capacity,
            lowered_at: None,
            entry_bytes,
            stats,
            published: Arc::new(Mutex::new(stats)),
            health: Arc::default(),
        }
    }

    /// Returns once the model has been dropped.
    pub fn run(mut self, requests: &Requests) {
        let towers = self.runner.take_encoders();
        if let Err(error) = catch_panic(panicked, || self.serve(requests, towers.as_ref())) {
            self.refuse_all(requests, &error);
        }
    }

    /// Like every method here that returns an error, it does so only if the model can never answer again.
    fn serve(&mut self, requests: &Requests, towers: Option<&MultimodalEncoders>) -> Result<()> {
        while self.receive(requests) {
            let has_stepped = self.timed_step()?;
            if let Some(towers) = towers
                && let Some(missing) = self.awaiting_tiles.pop_front()
            {
                self.encode_next_tile(missing, towers, requests)?;
            } else if !has_stepped
                && !self.generations.is_empty()
                && let Some(mask) = self.masks.wait_until(Instant::now() + POLL_INTERVAL)
            {
                self.take_late_mask(mask);
            }
        }
        Ok(())
    }

    /// Fails the running requests, and every later one. The scheduler is left alone, since its books may be wrong.
    fn refuse_all(&mut self, requests: &Requests, error: &Error) {
        tracing::error!(target: "hanzo_engine", "the model can no longer answer: {error}");
        self.health.stopped(error);
        self.stats.running = 0;
        self.stats.waiting = 0;
        *self.published.lock().unwrap_or_else(PoisonError::into_inner) = self.stats;
        for generation in std::mem::take(&mut self.generations).into_values() {
            generation.send(Err(error.clone()));
        }
        for summary in std::mem::take(&mut self.summaries).into_values() {
            summary.send(Err(error.clone()));
        }
        for job in requests.iter().flatten() {
            match job {
                Job::Generation(generation) => generation.send(Err(error.clone())),
                Job::Pooling(_, _, summary) => summary.send(Err(error.clone())),
                Job::Call(_) => {}
            }
        }
    }

    /// Admits the requests that have come, and waits for one if there is no sequence. Returns whether more may come.
    fn receive(&mut self, requests: &Requests) -> bool {
        loop {
            let jobs = if self.generations.is_empty() && self.summaries.is_empty() {
                requests.recv().map_err(|_| TryRecvError::Disconnected)
            } else {
                requests.try_recv()
            };
            match jobs {
                Ok(jobs) => {
                    let request = self.next_id;
                    for job in jobs {
                        self.admit(request, job);
                    }
                }
                Err(error) => return error == TryRecvError::Empty,
            }
        }
    }

    fn admit(&mut self, request: RequestId, job: Job) {
        let id = self.next_id;
        self.next_id += 1;
        match job {
            Job::Generation(generation) => {
                let (prompt, outline) = (generation.prompt().to_vec(), Arc::clone(&generation.outline));
                self.scheduler.add_sequence(request, id, prompt, outline, generation.scores_prompt());
                if let Some(model) = self.runner.disk_cache_model_digest() {
                    self.scheduler.link(request, model);
                }
                if generation.awaits_prompt_logprobs() {
                    self.scheduler.pause(id);
                    self.awaiting_scores.push(id);
                }
                self.generations.insert(id, *generation);
            }
            Job::Pooling(tokens, outline, summary) => {
                self.scheduler.add_sequence(
                    request,
                    id,
                    tokens,
                    Arc::new(outline),
                    summary.needs_all_tokens(),
                );
                self.summaries.insert(id, summary);
            }
            Job::Call(work) => work(&mut self.runner),
        }
    }

    /// Returns whether there was anything to compute.
    fn timed_step(&mut self) -> Result<bool> {
        let working = |stats: &ModelStats| stats.computing_seconds + stats.sampling_seconds;
        let (started, before) = (Instant::now(), working(&self.stats));
        self.runner.check_files()?;
        self.remove_cancelled();
        self.resume_ready();
        let has_stepped = self.step();
        self.stats.scheduling_seconds += started.elapsed().as_secs_f64() - (working(&self.stats) - before);
        self.publish();
        Ok(has_stepped)
    }

    fn remove_cancelled(&mut self) {
        let cancelled = self.generations.iter().filter(|(_, generation)| generation.is_cancelled());
        let unwanted = self.summaries.iter().filter(|(_, summary)| summary.is_cancelled());
        for id in Vec::from_iter(cancelled.map(|(&id, _)| id).chain(unwanted.map(|(&id, _)| id))) {
            self.remove(id);
        }
    }

    /// Resumes the sequences whose masks, or whose prompt's logprobs, have come.
    fn resume_ready(&mut self) {
        while let Some(mask) = self.masks.try_take() {
            self.take_late_mask(mask);
        }
        let is_ready =
            |id: &mut SequenceId| !self.generations.get(id).is_some_and(Generation::awaits_prompt_logprobs);
        for id in self.awaiting_scores.extract_if(.., is_ready) {
            self.scheduler.resume(id);
        }
    }

    fn step(&mut self) -> bool {
        let started = Instant::now();
        let decoding: Vec<_> =
            self.scheduler.decoding().filter_map(|id| self.generations.get(&id)?.decoding(id)).collect();
        if let Some(speculator) = &mut self.speculator {
            timed(&mut self.stats.computing_seconds, || speculator.propose(&decoding, &mut self.scheduler));
        }
        let decoding = decoding.len();
        let step = self.plan();
        if step.sequences.is_empty() {
            return false;
        }
        self.publish();

        let (generated, planned) = (self.stats.generated_tokens, Instant::now());
        let outputs = match self.execute(&step) {
            Ok(outputs) => outputs,
            Err(error) => {
                self.fail_step(&step, &error);
                return true;
            }
        };
        let computing_time = planned.elapsed();
        self.stats.computed_tokens += step.tokens.len() as u64;
        self.stats.guessed_tokens += self.scheduler.num_draft_tokens() as u64;
        self.scheduler.commit(&step);
        self.scheduler.save(&mut self.runner);
        self.take_outputs(&step, outputs, computing_time);

        let only_decodes = step.sequences.len() == decoding;
        if let Some(speculator) = self.speculator.as_mut().filter(|_| only_decodes) {
            let yielded = (self.stats.generated_tokens - generated) as usize;
            speculator.record_step(&step, yielded, planned.elapsed(), started.elapsed());
        }
        true
    }

    /// The next step that can be executed: its tiles are encoded, and the cache has room for it.
    fn plan(&mut self) -> Batch {
        if self.lowered_at.take_if(|lowered| lowered.elapsed() > LOWERED_CAPACITY_LASTS).is_some() {
            self.runner.set_cache_capacity(self.full_capacity);
            self.scheduler.set_capacity(self.full_capacity);
        }
        loop {
            self.scheduler.restore(&mut self.runner);
            let step = self.scheduler.schedule();
            if let Some(id) = self.scheduler.too_large() {
                let size = ByteSize(self.scheduler.capacity().total_bytes(self.entry_bytes));
                let reason =
                    format!("the cache could not grow beyond {size}, which this request does not fit in");
                self.fail(id, Error::OutOfMemory(reason));
            } else if step.sequences.is_empty() {
                return step;
            } else if !self.pause_for_tiles(&step) {
                match catch_panic(Error::Internal, || self.runner.reserve_cache(step.cache_sizes)) {
                    Ok(()) => return step,
                    Err(error) => self.lower_capacity(&step, &error),
                }
            }
        }
    }

    /// Makes the scheduler keep to what the cache could get, so that later steps do not fail in the same way.
    fn lower_capacity(&mut self, step: &Batch, error: &Error) {
        let capacity = self.runner.cache_capacity();
        if capacity == self.scheduler.capacity() {
            return self.fail_step(step, error);
        }
        let size = ByteSize(capacity.total_bytes(self.entry_bytes));
        tracing::warn!(target: "hanzo_engine", "the cache is limited to {size} for now: {error}");
        self.scheduler.set_capacity(capacity);
        self.lowered_at = Some(Instant::now());
    }

    fn execute(&mut self, step: &Batch) -> Result<BatchOutput> {
        let best_will_do = step.sequences.iter().filter(|span| span.num_outputs > 0).all(|span| {
            let generation = self.generations.get(&span.id);
            generation.is_some_and(|generation| generation.needs_only_best(BatchOutput::TOP_K))
        });
        timed(&mut self.stats.computing_seconds, || {
            catch_panic(Error::Internal, || self.runner.execute(step, best_will_do))
        })
    }

    fn fail_step(&mut self, step: &Batch, error: &Error) {
        self.health.failed(error);
        for span in &step.sequences {
            self.fail(span.id, error.clone());
        }
    }

    fn fail(&mut self, id: SequenceId, error: Error) {
        if let Some(summary) = self.summaries.get(&id) {
            summary.send(Err(error.clone()));
        }
        self.end(id, Err(error));
    }

    fn end(&mut self, id: SequenceId, last: Result<GenerationChunk>) {
        if let Some(generation) = self.remove(id) {
            self.publish();
            generation.send(last);
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<Generation> {
        self.scheduler.remove(id);
        if let Some(speculator) = &mut self.speculator {
            speculator.forget(id);
        }
        self.summaries.remove(&id);
        let mut generation = self.generations.remove(&id)?;
        generation.share_prompt_logprobs();
        Some(generation)
    }

    fn publish(&mut self) {
        let ((held, allocated), stats) = (self.scheduler.entries(), &mut self.stats);
        stats.recorded_steps = self.runner.num_cuda_graphs();
        stats.encoded_tiles = self.runner.num_encoded_items();
        stats.preemptions = self.scheduler.num_preemptions();
        (stats.running, stats.waiting) = self.scheduler.sequences();
        stats.cache_used_bytes = held.total_bytes(self.entry_bytes);
        stats.cache_allocated_bytes = allocated.total_bytes(self.entry_bytes);
        stats.cache_limit_bytes = self.scheduler.capacity().total_bytes(self.entry_bytes);
        *self.published.lock().unwrap_or_else(PoisonError::into_inner) = *stats;
    }
}

/// The error for a panic in the engine's own bookkeeping, after which nothing that it holds can be trusted.
fn panicked(message: String) -> Error {
    Error::Internal(format!(
        "the engine stopped after a panic ({message}), so the model must be loaded again"
    ))
}

fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let (started, outcome) = (Instant::now(), work());
    *seconds += started.elapsed().as_secs_f64();
    outcome
}
