//! The thread that owns a model and all its state: it admits, schedules, runs, commits and emits.

mod generation;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Instant;

use flume::{Receiver, Sender, TryRecvError};
pub(crate) use generation::{Generation, Output, Piece};

use crate::error::contain;
use crate::runner::{Guessing, Runner};
use crate::schedule::{Limits, Scheduler};
use crate::speculate::Speculator;
use crate::step::{SequenceId, Step};
use crate::{Error, ModelStats, Result};

/// Unoptimized builds give the inlined kernels very large frames.
pub(crate) const STACK_BYTES: usize = 16 << 20;

/// Dropping this stops the thread and frees the model.
pub(crate) struct Engine {
    inbox: Option<Sender<Vec<Generation>>>,
    thread: Option<JoinHandle<()>>,
    stats: Arc<Mutex<ModelStats>>,
}

impl Engine {
    pub fn start(runner: Runner, guessing: Option<Guessing>, limits: Limits) -> Result<Self> {
        let (inbox, requests) = flume::unbounded();
        let page_bytes = runner.page_bytes_with(guessing.as_ref()) as u64;
        let first = ModelStats {
            cache_limit_bytes: limits.pages.capacity as u64 * page_bytes,
            ..ModelStats::default()
        };
        let stats = Arc::new(Mutex::new(first));
        let worker = Worker {
            speculator: guessing.map(|guessing| Speculator::new(guessing, runner.vocab_size())),
            runner,
            scheduler: Scheduler::new(limits),
            generations: BTreeMap::new(),
            next_id: 0,
            page_bytes,
            stats: first,
            published: Arc::clone(&stats),
        };
        let thread = thread::Builder::new()
            .name("hanzo-engine".into())
            .stack_size(STACK_BYTES)
            .spawn(move || worker.run(&requests));
        let thread = thread.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
        Ok(Self { inbox: Some(inbox), thread: Some(thread), stats })
    }

    pub fn stats(&self) -> ModelStats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If the thread is gone, the generations are dropped, which their receivers see.
    pub fn submit(&self, generations: Vec<Generation>) {
        if let Some(inbox) = &self.inbox {
            let _ = inbox.send(generations);
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.inbox = None;
        // A logits processor may hold the last handle, and a thread cannot wait for itself.
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
    }
}

struct Worker {
    runner: Runner,
    scheduler: Scheduler,
    generations: BTreeMap<SequenceId, Generation>,
    next_id: SequenceId,
    speculator: Option<Speculator>,
    page_bytes: u64,
    stats: ModelStats,
    published: Arc<Mutex<ModelStats>>,
}

impl Worker {
    fn run(mut self, requests: &Receiver<Vec<Generation>>) {
        loop {
            let arrivals = match self.generations.is_empty() {
                true => requests.recv().map_err(|_| TryRecvError::Disconnected),
                false => requests.try_recv(),
            };
            match arrivals {
                Ok(arrivals) => arrivals.into_iter().for_each(|generation| self.admit(generation)),
                Err(TryRecvError::Empty) => self.step(),
                Err(TryRecvError::Disconnected) => return,
            }
        }
    }

    fn admit(&mut self, generation: Generation) {
        self.scheduler.add(self.next_id, generation.prompt().to_vec(), generation.scores_prompt());
        self.generations.insert(self.next_id, generation);
        self.next_id += 1;
    }

    fn step(&mut self) {
        let cancelled = self.generations.iter().filter(|(_, generation)| generation.is_cancelled());
        for id in Vec::from_iter(cancelled.map(|(&id, _)| id)) {
            self.remove(id);
        }
        let started = Instant::now();
        let decoding: Vec<_> =
            self.scheduler.decoding().filter_map(|id| self.generations.get(&id)?.decoding(id)).collect();
        if let Some(speculator) = &mut self.speculator {
            speculator.propose(&decoding, &mut self.scheduler);
        }
        let decoding = decoding.len();
        let (step, generated, planned) = (self.scheduler.plan(), self.stats.generated_tokens, Instant::now());
        self.publish();
        if step.spans.is_empty() {
            return;
        }
        let only_decodes = step.spans.len() == decoding;
        match contain(Error::Internal, || self.advance(&step)) {
            Err(error) => step.spans.iter().for_each(|span| self.end(span.sequence, Err(error.clone()))),
            Ok(()) => {
                if let Some(speculator) = self.speculator.as_mut().filter(|_| only_decodes) {
                    let yielded = (self.stats.generated_tokens - generated) as usize;
                    speculator.record_step(&step, yielded, planned.elapsed(), started.elapsed());
                }
            }
        }
        self.publish();
    }

    fn advance(&mut self, step: &Step) -> Result<()> {
        let (mut logits, vocab_size) = (self.runner.execute(step)?, self.runner.vocab_size());
        self.stats.computed_tokens += step.tokens.len() as u64;
        self.stats.guessed_tokens += self.scheduler.guesses() as u64;
        self.scheduler.commit(step);
        let mut rest = logits.as_mut_slice();
        for span in &step.spans {
            let rows;
            (rows, rest) = rest.split_at_mut(span.outputs * vocab_size);
            for (position, logits) in
                (span.start + span.len - span.outputs..).zip(rows.chunks_exact_mut(vocab_size))
            {
                if !self.take_row(span.sequence, position, logits) {
                    break;
                }
            }
        }
        Ok(())
    }

    /// Returns whether the sequence's next row of logits is of any use.
    fn take_row(&mut self, id: SequenceId, position: usize, logits: &mut [f32]) -> bool {
        let Some(generation) = self.generations.get_mut(&id) else { return false };
        let Some(piece) = generation.step(position, logits, self.scheduler.cached_tokens(id)).transpose()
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

    fn end(&mut self, id: SequenceId, last: Result<Piece>) {
        if let Some(generation) = self.remove(id) {
            self.publish();
            generation.send(last);
        }
    }

    fn remove(&mut self, id: SequenceId) -> Option<Generation> {
        self.scheduler.remove(id);
        self.speculator.iter_mut().for_each(|speculator| speculator.forget(id));
        self.generations.remove(&id)
    }

    fn publish(&mut self) {
        let ((held, allocated), stats) = (self.scheduler.pages(), &mut self.stats);
        (stats.running, stats.waiting) = self.scheduler.sequences();
        (stats.cache_used_bytes, stats.cache_allocated_bytes) =
            (held as u64 * self.page_bytes, allocated as u64 * self.page_bytes);
        *self.published.lock().unwrap_or_else(PoisonError::into_inner) = *stats;
    }
}
