//! The engine's loop. Each turn takes in new requests, then runs one step: schedule, execute, commit, sample and send.
//!
//! Work that can take far longer than a step is kept out of the steps: encoding an image ([`encoding`]), and computing a
//! grammar's token bitmask ([`bitmasks`](super::bitmasks)). A sequence that waits for either is paused in the scheduler,
//! and the others go on without it.
//!
//! An error is sent to the sequences that it concerns, and the loop goes on. A method of [`EngineCore`] returns an error
//! to the loop only if the model can never answer again.

mod encoding;
mod outputs;
mod repacking;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use encoding::PendingEncoderInputs;
use flume::{Receiver, TryRecvError};
use hanzo_engine_core::batch::{Batch, CacheSizes, RequestId, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::reporter::ByteSize;
use hanzo_engine_core::{Error, ModelStats, Result};
use hanzo_engine_scheduler::{Scheduler, SchedulerConfig};
use hanzo_engine_types::TopKRequest;

use super::bitmasks::BitmaskWorkers;
use super::{Generation, GenerationChunk, Job, PoolingTask, Status};
use crate::model_runner::{ModelOutput, MultimodalEncoders};
use crate::spec_decode::{Proposer, StepTimes};
use crate::{ModelRunner, SpeculativeConfig};

/// While every sequence waits for a token bitmask, the loop looks for new requests this often.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// Memory that another program took may come back, so a lowered cache capacity is restored after this long.
const LOWERED_CAPACITY_DURATION: Duration = Duration::from_secs(60);

/// The queue of incoming requests, each of which is a list of jobs.
type Requests = Receiver<Vec<Job>>;

pub(super) struct EngineCore {
    runner: ModelRunner,
    scheduler: Scheduler,
    /// Present if speculative decoding is on.
    proposer: Option<Proposer>,
    bitmask_workers: BitmaskWorkers,

    /// Every sequence in the scheduler is either here or in `pooling_tasks`.
    generations: BTreeMap<SequenceId, Generation>,
    pooling_tasks: BTreeMap<SequenceId, PoolingTask>,
    next_id: SequenceId,
    /// Sequences that are paused until their images or audio are encoded. They take turns, one item at a time.
    awaiting_encoder: VecDeque<PendingEncoderInputs>,
    /// Choices that are paused until the first choice of their request has computed the prompt's logprobs.
    awaiting_prompt_logprobs: Vec<SequenceId>,

    /// The cache's capacity as configured.
    full_capacity: CacheSizes,
    /// When the cache last failed to grow, if its capacity is still lowered.
    capacity_lowered_at: Option<Instant>,
    /// The bytes of one block or slot of each kind, over all layers and any draft model.
    entry_bytes: CacheSizes,
    /// The time that steps have earned for repacking weights. It is negative after a slice that took longer.
    repacking_seconds_due: f64,

    /// The working copy of the statistics, which `publish_stats` copies to `status`.
    stats: ModelStats,
    status: Arc<Status>,
}

impl EngineCore {
    pub fn new(
        runner: ModelRunner,
        speculative_config: Option<SpeculativeConfig>,
        scheduler_config: SchedulerConfig,
        status: Arc<Status>,
    ) -> Self {
        let draft_model = speculative_config.as_ref().and_then(|config| config.draft_model.as_ref());
        let entry_bytes = runner.entry_bytes_with_draft(draft_model);
        let mut stats = ModelStats::default();
        stats.cache_limit_bytes = scheduler_config.capacity.total_bytes(entry_bytes);
        stats.bytes_to_repack = runner.bytes_to_repack();
        *status.stats() = stats;
        Self {
            proposer: speculative_config.map(|config| Proposer::new(config, runner.vocab_size())),
            runner,
            scheduler: Scheduler::new(scheduler_config),
            bitmask_workers: BitmaskWorkers::new(),
            generations: BTreeMap::new(),
            pooling_tasks: BTreeMap::new(),
            next_id: 0,
            awaiting_encoder: VecDeque::new(),
            awaiting_prompt_logprobs: Vec::new(),
            full_capacity: scheduler_config.capacity,
            capacity_lowered_at: None,
            entry_bytes,
            repacking_seconds_due: 0.0,
            stats,
            status,
        }
    }

    /// The body of the engine's thread. It returns once the `Engine` has been dropped.
    pub fn run(mut self, requests: &Requests) {
        let encoders = self.runner.take_encoders();
        if let Err(error) = catch_panic(fatal_panic, || self.run_busy_loop(requests, encoders.as_ref())) {
            self.fail_everything(requests, &error);
        }
    }

    fn run_busy_loop(&mut self, requests: &Requests, encoders: Option<&MultimodalEncoders>) -> Result<()> {
        while self.receive_requests(requests) {
            self.repack_between_steps(requests);
            let has_stepped = self.step()?;
            if let Some(encoders) = encoders
                && let Some(pending) = self.awaiting_encoder.pop_front()
            {
                self.encode_next_item(pending, encoders, requests)?;
            } else if !has_stepped
                && !self.generations.is_empty()
                && let Some(bitmask) = self.bitmask_workers.wait_until(Instant::now() + POLL_INTERVAL)
            {
                self.resume_with_bitmask(bitmask);
            }
        }
        Ok(())
    }

    /// Adds the requests that have arrived, and blocks while there is no sequence. Returns false once the queue closes.
    fn receive_requests(&mut self, requests: &Requests) -> bool {
        loop {
            let is_idle = self.generations.is_empty() && self.pooling_tasks.is_empty();
            let received = if is_idle {
                self.repack_until_request(requests).ok_or(TryRecvError::Disconnected)
            } else {
                requests.try_recv()
            };
            let jobs = match received {
                Ok(jobs) => jobs,
                Err(TryRecvError::Empty) => return true,
                Err(TryRecvError::Disconnected) => return false,
            };
            // A request has the id of its first sequence.
            let request = self.next_id;
            for job in jobs {
                self.add_job(request, job);
            }
        }
    }

    fn add_job(&mut self, request: RequestId, job: Job) {
        let id = self.next_id;
        self.next_id += 1;
        match job {
            Job::Generation(generation) => {
                let prompt = generation.prompt().to_vec();
                let metadata = Arc::clone(&generation.metadata);
                let needs_all_outputs = generation.sampler.wants_prompt_logprobs();
                self.scheduler.add_sequence(request, id, prompt, metadata, needs_all_outputs);
                if let Some(model_digest) = self.runner.disk_cache_model_digest() {
                    self.scheduler.enable_disk_cache(request, model_digest);
                }
                if generation.awaits_prompt_logprobs() {
                    self.scheduler.pause(id);
                    self.awaiting_prompt_logprobs.push(id);
                }
                self.generations.insert(id, *generation);
            }
            Job::Pooling(tokens, metadata, task) => {
                self.scheduler.add_sequence(request, id, tokens, Arc::new(metadata), task.needs_all_tokens());
                self.pooling_tasks.insert(id, task);
            }
            Job::Call(work) => work(&mut self.runner),
        }
    }

    /// Runs one step, and returns whether there was anything to compute.
    fn step(&mut self) -> Result<bool> {
        let measured_seconds = |stats: &ModelStats| stats.computing_seconds + stats.sampling_seconds;
        let started = Instant::now();
        let measured_before = measured_seconds(&self.stats);

        self.runner.check_weight_files()?;
        self.abort_cancelled();
        self.resume_ready();
        let has_stepped = self.schedule_and_execute()?;

        // Whatever was not timed as computing or sampling counts as scheduling.
        let measured = measured_seconds(&self.stats) - measured_before;
        self.stats.scheduling_seconds += started.elapsed().as_secs_f64() - measured;
        self.publish_stats();
        Ok(has_stepped)
    }

    /// Removes the sequences whose callers have dropped their receivers.
    fn abort_cancelled(&mut self) {
        let mut cancelled = Vec::new();
        for (&id, generation) in &self.generations {
            if generation.is_cancelled() {
                cancelled.push(id);
            }
        }
        for (&id, task) in &self.pooling_tasks {
            if task.is_cancelled() {
                cancelled.push(id);
            }
        }
        for id in cancelled {
            self.remove_sequence(id);
        }
    }

    /// Resumes the paused sequences whose token bitmasks or prompt logprobs have arrived.
    fn resume_ready(&mut self) {
        while let Some(bitmask) = self.bitmask_workers.try_take() {
            self.resume_with_bitmask(bitmask);
        }
        self.awaiting_prompt_logprobs.retain(|&id| {
            let is_waiting = self.generations.get(&id).is_some_and(Generation::awaits_prompt_logprobs);
            if !is_waiting {
                self.scheduler.resume(id);
            }
            is_waiting
        });
    }

    /// Returns whether the scheduler had a batch.
    fn schedule_and_execute(&mut self) -> Result<bool> {
        let started = Instant::now();
        let num_decoding = self.propose_draft_tokens();
        let drafting_time = started.elapsed();
        let batch = self.schedule();
        if batch.sequences.is_empty() {
            return Ok(false);
        }
        self.publish_stats();

        let gives_prompt_states = self.choose_states_for_draft_head(&batch);
        let scheduled_at = Instant::now();
        let output = self.execute_model(&batch);
        // A mapped file that is truncated during a step reads as zeros, so nothing may be cached or sampled before this.
        self.runner.check_weight_files()?;
        let output = match output {
            Ok(output) => output,
            Err(error) => {
                self.fail_batch(&batch, &error);
                return Ok(true);
            }
        };
        let execution_time = scheduled_at.elapsed();
        if batch.sequences.iter().any(|sequence| sequence.num_outputs > 0) {
            self.earn_repacking_time(execution_time);
        }
        self.stats.computed_tokens += batch.tokens.len() as u64;
        let num_draft_tokens = self.scheduler.num_draft_tokens();
        self.stats.guessed_tokens += num_draft_tokens as u64;

        self.scheduler.commit(&batch);
        self.scheduler.save_to_disk(&mut self.runner);
        let accepted_before = self.stats.accepted_guesses;
        self.process_outputs(&batch, output, execution_time);

        if let Some(proposer) = &mut self.proposer {
            // A prompt's states cost the last feed-forward block, which is less than one of the layers.
            let layer_seconds = execution_time.as_secs_f64() / self.runner.cache().entry_bytes.len() as f64;
            let step = StepTimes {
                num_tokens: batch.tokens.len(),
                num_draft_tokens,
                num_accepted_tokens: (self.stats.accepted_guesses - accepted_before) as usize,
                is_decode_only: batch.sequences.len() == num_decoding,
                drafting_seconds: drafting_time.as_secs_f64(),
                step_seconds: scheduled_at.elapsed().as_secs_f64(),
                prompt_states_seconds: if gives_prompt_states { layer_seconds } else { 0.0 },
            };
            proposer.finish_step(step, &mut self.stats);
        }
        Ok(true)
    }

    /// Gives the scheduler draft tokens for the next batch. Returns how many sequences were eligible for them.
    fn propose_draft_tokens(&mut self) -> usize {
        let Some(proposer) = &mut self.proposer else { return 0 };
        let decoding: Vec<_> =
            self.scheduler.decoding().filter_map(|id| self.generations.get(&id)?.as_decoding(id)).collect();
        timed(&mut self.stats.computing_seconds, || {
            proposer.propose(&decoding, &mut self.scheduler, &mut self.runner)
        });
        decoding.len()
    }

    /// Decides whether a draft head is to read the prompt tokens of `batch`, and returns whether one will.
    fn choose_states_for_draft_head(&mut self, batch: &Batch) -> bool {
        let has_prompt = batch.sequences.iter().any(|sequence| {
            sequence.num_outputs < sequence.len
                && self.generations.get(&sequence.id).is_some_and(Generation::can_use_draft_tokens)
        });
        let is_wanted = has_prompt && self.proposer.as_ref().is_some_and(Proposer::wants_prompt_states);
        self.runner.let_draft_head_read_prompts(is_wanted)
    }

    /// The next batch that can be executed: its multimodal items are encoded, and the cache has grown to hold it.
    fn schedule(&mut self) -> Batch {
        self.restore_capacity_if_due();
        // Each retry follows a change that the scheduler sees: a sequence removed or paused, or a lower capacity.
        loop {
            self.scheduler.restore_from_disk(&mut self.runner);
            let batch = self.scheduler.schedule();
            if let Some(id) = self.scheduler.oversized_sequence() {
                let size = ByteSize(self.scheduler.capacity().total_bytes(self.entry_bytes));
                let reason =
                    format!("the cache could not grow beyond {size}, which this request does not fit in");
                self.fail_sequence(id, Error::OutOfMemory(reason));
                continue;
            }
            if batch.sequences.is_empty() {
                return batch;
            }
            if self.pause_for_encoder(&batch) {
                continue;
            }
            match catch_panic(Error::Internal, || self.runner.reserve_cache(batch.cache_sizes)) {
                Ok(()) => return batch,
                Err(error) => self.lower_capacity(&batch, &error),
            }
        }
    }

    /// Holds the scheduler to the memory that the cache could get, so that later batches do not fail in the same way.
    fn lower_capacity(&mut self, batch: &Batch, error: &Error) {
        let capacity = self.runner.cache_capacity();
        if capacity == self.scheduler.capacity() {
            self.fail_batch(batch, error);
            return;
        }
        let size = ByteSize(capacity.total_bytes(self.entry_bytes));
        tracing::warn!(target: "hanzo_engine", "the cache is limited to {size} for now: {error}");
        self.scheduler.set_capacity(capacity);
        self.capacity_lowered_at = Some(Instant::now());
    }

    fn restore_capacity_if_due(&mut self) {
        if self.capacity_lowered_at.is_some_and(|time| time.elapsed() > LOWERED_CAPACITY_DURATION) {
            self.capacity_lowered_at = None;
            self.runner.set_cache_capacity(self.full_capacity);
            self.scheduler.set_capacity(self.full_capacity);
        }
    }

    fn execute_model(&mut self, batch: &Batch) -> Result<ModelOutput> {
        let top_k = self.top_k_request(batch);
        timed(&mut self.stats.computing_seconds, || {
            catch_panic(Error::Internal, || self.runner.execute(batch, top_k.as_ref()))
        })
    }

    /// `None` unless the highest logits are enough for every sequence, and selecting them saves time.
    fn top_k_request(&self, batch: &Batch) -> Option<TopKRequest> {
        if !self.runner.selects_top_k() {
            return None;
        }
        let mut request = TopKRequest::default();
        for sequence in &batch.sequences {
            if sequence.num_outputs == 0 || sequence.metadata.is_pooled {
                continue;
            }
            let generation = self.generations.get(&sequence.id)?;
            let edits = generation.edits_for_top_k(sequence.num_outputs, self.runner.vocab_size())?;
            request.rows.extend(std::iter::repeat_n(edits, sequence.num_outputs));
            request.needs_logprobs |= generation.sampler.wants_logprobs();
        }
        Some(request)
    }

    fn fail_batch(&mut self, batch: &Batch, error: &Error) {
        self.status.health.failed(error);
        for sequence in &batch.sequences {
            self.fail_sequence(sequence.id, error.clone());
        }
    }

    fn fail_sequence(&mut self, id: SequenceId, error: Error) {
        if let Some(task) = self.pooling_tasks.get(&id) {
            task.send(Err(error.clone()));
        }
        self.finish_sequence(id, Err(error));
    }

    /// Removes a sequence, and then sends its last chunk, so that its caller finds the statistics up to date.
    fn finish_sequence(&mut self, id: SequenceId, last_chunk: Result<GenerationChunk>) {
        if let Some(generation) = self.remove_sequence(id) {
            self.publish_stats();
            generation.send(last_chunk);
        }
    }

    /// Removes a sequence of either kind, and returns it if it was a generation.
    fn remove_sequence(&mut self, id: SequenceId) -> Option<Generation> {
        self.scheduler.remove(id);
        if let Some(proposer) = &mut self.proposer {
            proposer.remove_sequence(id);
        }
        self.runner.remove_from_draft_head(id);
        self.pooling_tasks.remove(&id);
        let mut generation = self.generations.remove(&id)?;
        // The request's other choices must not go on waiting for this one.
        generation.share_prompt_logprobs();
        Some(generation)
    }

    /// Fails the current requests, and every later one until the queue closes. The scheduler is not touched, since its
    /// state may be corrupt.
    fn fail_everything(&mut self, requests: &Requests, error: &Error) {
        tracing::error!(target: "hanzo_engine", "the model can no longer answer: {error}");
        self.status.health.stopped(error);
        self.stats.running = 0;
        self.stats.waiting = 0;
        *self.status.stats() = self.stats;

        for generation in std::mem::take(&mut self.generations).into_values() {
            generation.send(Err(error.clone()));
        }
        for task in std::mem::take(&mut self.pooling_tasks).into_values() {
            task.send(Err(error.clone()));
        }
        for job in requests.iter().flatten() {
            match job {
                Job::Generation(generation) => generation.send(Err(error.clone())),
                Job::Pooling(_, _, task) => task.send(Err(error.clone())),
                Job::Call(_) => {}
            }
        }
    }

    fn publish_stats(&mut self) {
        let stats = &mut self.stats;
        stats.recorded_steps = self.runner.num_cuda_graphs();
        stats.encoded_tiles = self.runner.num_encoded_items();
        let pool_usage = self.runner.pool_usage();
        stats.parallel_jobs = pool_usage.jobs;
        stats.parallel_seconds = pool_usage.time.as_secs_f64();
        stats.preemptions = self.scheduler.num_preemptions();
        stats.running = self.scheduler.num_running();
        stats.waiting = self.scheduler.num_waiting();
        stats.cache_used_bytes = self.scheduler.cache_used().total_bytes(self.entry_bytes);
        stats.cache_allocated_bytes = self.scheduler.cache_allocated().total_bytes(self.entry_bytes);
        stats.cache_limit_bytes = self.scheduler.capacity().total_bytes(self.entry_bytes);
        *self.status.stats() = *stats;
    }
}

/// The error for a panic in the engine's own bookkeeping, after which nothing that it holds can be trusted.
fn fatal_panic(message: String) -> Error {
    Error::Internal(format!(
        "the engine stopped after a panic ({message}), so the model must be loaded again"
    ))
}

/// Runs `work`, and adds the time that it took to `seconds`.
fn timed<T>(seconds: &mut f64, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    *seconds += started.elapsed().as_secs_f64();
    result
}
