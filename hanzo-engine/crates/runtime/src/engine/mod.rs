//! The engine: one thread that owns a model, its scheduler and every running request.
//!
//! Nothing that the thread owns is shared, so a step takes no locks but those that publish statistics and health. Callers
//! hold an [`Engine`] and send it [`Job`]s. Each job carries the channel for its own output, and dropping the receiver
//! cancels the job. An engine with no work blocks on its queue, and uses no CPU.
//!
//! Models that do not run as batches of tokens, such as Whisper and FLUX, have a [`PipelineWorker`] instead.

mod bitmasks;
mod engine_core;
mod generation;
mod health;
mod inbox;
mod output_processor;
mod pipeline_worker;
mod pooling;
mod thinking_budget;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use engine_core::EngineCore;
pub use generation::{Generation, GenerationChunk, SequenceGroup};
use hanzo_engine_core::batch::PromptMetadata;
use hanzo_engine_core::{ModelStats, Result};
use hanzo_engine_formats::WeightFileWatcher;
use hanzo_engine_scheduler::SchedulerConfig;
use health::Health;
use inbox::Inbox;
pub use output_processor::{OutputProcessor, StopStrings};
pub use pipeline_worker::PipelineWorker;
pub use pooling::PoolingTask;
pub use thinking_budget::ThinkingBudget;

use crate::{ModelRunner, SpeculativeConfig};

/// One unit of work for the engine's thread.
pub enum Job {
    /// One choice of a chat or a completion.
    Generation(Box<Generation>),
    /// One input to embed or classify: its tokens, its metadata, and how to pool its hidden states.
    Pooling(Vec<u32>, PromptMetadata, PoolingTask),
    /// Work that needs the model's devices, such as loading an adapter. It runs between steps.
    Call(Box<dyn FnOnce(&mut ModelRunner) + Send>),
}

/// A handle on the engine's thread. Dropping it stops the thread and frees the model.
pub struct Engine {
    inbox: Inbox<Vec<Job>>,
    status: Arc<Status>,
    weight_files: Arc<WeightFileWatcher>,
}

/// What a model's thread tells other threads about itself.
#[derive(Default)]
struct Status {
    stats: Mutex<ModelStats>,
    health: Health,
}

impl Status {
    fn stats(&self) -> MutexGuard<'_, ModelStats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Engine {
    pub fn start(
        runner: ModelRunner,
        speculative_config: Option<SpeculativeConfig>,
        scheduler_config: SchedulerConfig,
    ) -> Result<Self> {
        let weight_files = runner.weight_files();
        let status = Arc::default();
        let core = EngineCore::new(runner, speculative_config, scheduler_config, Arc::clone(&status));
        let inbox = Inbox::start(move |requests| core.run(&requests))?;
        Ok(Self { inbox, status, weight_files })
    }

    /// Fails, with the cause, if the model cannot answer.
    pub fn check_health(&self) -> Result<()> {
        self.weight_files.check_health()?;
        self.status.health.check()
    }

    pub fn stats(&self) -> ModelStats {
        *self.status.stats()
    }

    /// Queues the jobs of one request. The scheduler is fair between requests, however many jobs each has.
    pub fn submit(&self, jobs: Vec<Job>) {
        self.inbox.send(jobs);
    }
}
