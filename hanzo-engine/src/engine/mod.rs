//! The thread that owns a model and all its state.

mod generation;
mod health;
mod inbox;
mod masks;
mod output;
mod studio;
mod summary;
mod worker;

use std::sync::{Arc, Mutex, PoisonError};

pub(crate) use generation::{Generation, Piece, Siblings};
use health::Health;
use inbox::Inbox;
pub(crate) use output::{Output, Stops};
pub(crate) use studio::Studio;
pub(crate) use summary::Summary;
use worker::Worker;

use crate::format::MappedFiles;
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
    health: Arc<Health>,
    files: Arc<MappedFiles>,
}

impl Engine {
    pub fn start(runner: Runner, guessing: Option<Guessing>, limits: Limits) -> Result<Self> {
        let files = runner.files();
        let worker = Worker::new(runner, guessing, limits);
        let stats = Arc::clone(&worker.published);
        let health = Arc::clone(&worker.health);
        Ok(Self { inbox: Inbox::start(move |requests| worker.run(&requests))?, stats, health, files })
    }

    pub fn check_health(&self) -> Result<()> {
        self.files.check_idle()?;
        self.health.check()
    }

    pub fn stats(&self) -> ModelStats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The jobs of one call are one request to the scheduler, which is fair between requests.
    pub fn submit(&self, jobs: Vec<Job>) {
        self.inbox.send(jobs);
    }
}
