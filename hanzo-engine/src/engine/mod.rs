//! The thread that owns a model and all its state.

mod generation;
mod summary;
mod worker;

use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use flume::Sender;
pub(crate) use generation::{Generation, Output, Piece};
pub(crate) use summary::Summary;
use worker::Worker;

use crate::machine::STACK_BYTES;
use crate::runner::{Guessing, Runner};
use crate::schedule::Limits;
use crate::step::Outline;
use crate::{Error, ModelStats, Result};

pub(crate) enum Job {
    Generation(Box<Generation>),
    /// The tokens of a text, and what is to be made of their states.
    Summary(Vec<u32>, Outline, Summary),
    /// Work that needs the model's devices, and is done between steps.
    Call(Box<dyn FnOnce(&mut Runner) + Send>),
}

/// Dropping this stops the thread and frees the model.
pub(crate) struct Engine {
    inbox: Option<Sender<Vec<Job>>>,
    thread: Option<JoinHandle<()>>,
    stats: Arc<Mutex<ModelStats>>,
}

impl Engine {
    pub fn start(runner: Runner, guessing: Option<Guessing>, limits: Limits) -> Result<Self> {
        let (inbox, requests) = flume::unbounded();
        let worker = Worker::new(runner, guessing, limits);
        let stats = Arc::clone(&worker.published);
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

    /// If the thread is gone, the jobs are dropped, which their receivers see.
    pub fn submit(&self, jobs: Vec<Job>) {
        if let Some(inbox) = &self.inbox {
            let _ = inbox.send(jobs);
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
