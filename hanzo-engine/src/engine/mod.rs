//! The thread that owns a model and all its state: it admits, schedules, runs, commits and emits.

mod generation;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use flume::{Receiver, Sender, TryRecvError};
pub(crate) use generation::{Generation, Output, Piece};

use crate::error::contain;
use crate::runner::Runner;
use crate::schedule::{Limits, Scheduler};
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
    pub fn start(runner: Runner, limits: Limits) -> Result<Self> {
        let (inbox, requests) = flume::unbounded();
        let cache_limit_bytes = (limits.pages.capacity * runner.page_bytes()) as u64;
        let stats = Arc::new(Mutex::new(ModelStats { cache_limit_bytes, ..ModelStats::default() }));
        let (scheduler, generations) = (Scheduler::new(limits), BTreeMap::new());
        let worker = Worker { runner, scheduler, generations, next_id: 0, stats: Arc::clone(&stats) };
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
    stats: Arc<Mutex<ModelStats>>,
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
        for (id, _) in self.generations.extract_if(.., |_, generation| generation.is_cancelled()) {
            self.scheduler.remove(id);
        }
        let step = self.scheduler.plan();
        self.publish(0, 0);
        if step.spans.is_empty() {
            return;
        }
        if let Err(error) = contain(Error::Internal, || self.advance(&step)) {
            for span in &step.spans {
                self.end(span.sequence, Err(error.clone()));
            }
        }
    }

    fn advance(&mut self, step: &Step) -> Result<()> {
        let mut logits = self.runner.execute(step)?;
        self.scheduler.commit(step);
        self.publish(step.tokens.len(), 0);
        let ends = step.spans.iter().map(|span| (span, span.start + span.len));
        let rows =
            ends.flat_map(|(span, end)| (end - span.outputs..end).map(|position| (span.sequence, position)));
        for ((id, position), logits) in rows.zip(logits.chunks_exact_mut(self.runner.vocab_size())) {
            let Some(generation) = self.generations.get_mut(&id) else { continue };
            match generation.step(position, logits, self.scheduler.cached_tokens(id)).transpose() {
                None => {}
                Some(Ok(piece @ Piece { token: Some(token), end: None, .. })) => {
                    self.scheduler.append(id, token);
                    generation.send(Ok(piece));
                    self.publish(0, 1);
                }
                Some(last) => self.end(id, last),
            }
        }
        Ok(())
    }

    fn end(&mut self, id: SequenceId, last: Result<Piece>) {
        self.scheduler.remove(id);
        self.publish(0, last.iter().filter_map(|piece| piece.token).count());
        if let Some(generation) = self.generations.remove(&id) {
            generation.send(last);
        }
    }

    fn publish(&self, computed_tokens: usize, generated_tokens: usize) {
        let mut stats = self.stats.lock().unwrap_or_else(PoisonError::into_inner);
        let ((held, allocated), bytes) =
            (self.scheduler.pages(), |pages| (pages * self.runner.page_bytes()) as u64);
        (stats.running, stats.waiting) = self.scheduler.sequences();
        (stats.cache_used_bytes, stats.cache_allocated_bytes) = (bytes(held), bytes(allocated));
        stats.computed_tokens += computed_tokens as u64;
        stats.generated_tokens += generated_tokens as u64;
    }
}
