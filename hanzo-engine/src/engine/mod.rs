//! The thread that owns a model and all its state.

mod generation;
mod inbox;
mod output;
mod studio;
mod summary;
mod worker;

use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use generation::{Generation, Piece};
use inbox::Inbox;
pub(crate) use output::{Output, Stops};
pub(crate) use studio::Studio;
pub(crate) use summary::Summary;
use worker::Worker;

use crate::runner::{Guessing, Runner};
use crate::schedule::Limits;
use crate::step::Outline;
use crate::{ModelStats, Result};

pub(crate) enum Job {
    Generation(Box<Generation>),
    /// The tokens of a text, and what is to be made of their states.
    Summary(Vec<u32>, Outline, Summary),
    /// Work that needs the model's devices, and is done between steps.
    Call(Box<dyn FnOnce(&mut Runner) + Send>),
}

/// Dropping this stops the thread and frees the model.
pub(crate) struct Engine {
    inbox: Inbox<Vec<Job>>,
    stats: Arc<Mutex<ModelStats>>,
}

impl Engine {
    pub fn start(runner: Runner, guessing: Option<Guessing>, limits: Limits) -> Result<Self> {
        let worker = Worker::new(runner, guessing, limits);
        let stats = Arc::clone(&worker.published);
        Ok(Self { inbox: Inbox::start(move |requests| worker.run(&requests))?, stats })
    }

    pub fn stats(&self) -> ModelStats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn submit(&self, jobs: Vec<Job>) {
        self.inbox.send(jobs);
    }
}
