//! The thread that owns a model and all its state.

mod generation;
mod health;
mod inbox;
mod masks;
mod output;
mod pipeline_worker;
mod summary;
mod worker;

use std::sync::{Arc, Mutex, PoisonError};

pub use generation::{Generation, GenerationChunk, SequenceGroup};
use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::{ModelStats, Result};
use hanzo_engine_formats::WeightFileWatcher;
use hanzo_engine_scheduler::SchedulerConfig;
use health::Health;
use inbox::Inbox;
pub use output::{OutputProcessor, StopStrings};
pub use pipeline_worker::PipelineWorker;
pub use summary::PoolingTask;
use worker::Worker;

use crate::{ModelRunner, SpeculativeConfig};

pub enum Job {
    Generation(Box<Generation>),
    /// The tokens of a text, and what is to be made of their states.
    Pooling(Vec<u32>, PromptMetadata, PoolingTask),
    /// Work that needs the model's devices, and is done between steps.
    Call(Box<dyn FnOnce(&mut ModelRunner) + Send>),
}

/// Dropping this stops the thread and frees the model.
pub struct Engine {
    inbox: Inbox<Vec<Job>>,
    stats: Arc<Mutex<ModelStats>>,
    health: Arc<Health>,
    files: Arc<WeightFileWatcher>,
}

impl Engine {
    pub fn start(
        runner: ModelRunner,
        guessing: Option<SpeculativeConfig>,
        limits: SchedulerConfig,
    ) -> Result<Self> {
        let files = runner.files();
        let worker = Worker::new(runner, guessing, limits);
        let stats = Arc::clone(&worker.published);
        let health = Arc::clone(&worker.health);
        Ok(Self { inbox: Inbox::start(move |requests| worker.run(&requests))?, stats, health, files })
    }

    pub fn check_health(&self) -> Result<()> {
        self.files.check_health()?;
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
