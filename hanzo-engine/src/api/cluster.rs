//! Running a model across a cluster.

use super::builder::expects::sealed::Expects;
use super::{Builder, Model};
use crate::{Cluster, Result, runner};

impl<Kind: Expects> Builder<Kind> {
    /// Loads only this process's share of the model. Every rank needs the same files and quantization.
    pub fn with_cluster(mut self, cluster: Cluster) -> Self {
        self.options.cluster = Some(cluster);
        self
    }

    /// What a rank other than 0 calls in the place of [`build`](Self::build).
    ///
    /// It computes its share until rank 0 drops the model, or a rank fails. Dropping the future fails the cluster.
    pub async fn follow(self) -> Result<()> {
        self.run(runner::follow).await
    }

    /// The blocking form of [`follow`](Self::follow).
    pub fn follow_blocking(self) -> Result<()> {
        pollster::block_on(self.follow())
    }
}

impl Model {
    /// Fails, with the cause, if the model cannot answer.
    ///
    /// That is for good once its thread has panicked, a file that it has mapped has changed, or a rank of its cluster has
    /// gone. It is also so, until a step succeeds, after three steps in a row have failed or given NaN, or after one if
    /// the model has never answered. The call never waits for a step.
    pub fn check_health(&self) -> Result<()> {
        #[cfg(any(feature = "audio", feature = "diffusion"))]
        if let Ok(studio) = self.studio(self.kind(), "run jobs") {
            return studio.check_health();
        }
        let stepper = self.stepper()?;
        if let Some(group) = &stepper.group {
            group.check()?;
        }
        stepper.engine.check_health()
    }

    /// Runs `work` on the engine's thread, before any later request.
    #[cfg(test)]
    pub(crate) fn between_steps(&self, work: impl FnOnce(&mut runner::Runner) + Send + 'static) {
        self.stepper().unwrap().engine.submit(vec![crate::engine::Job::Call(Box::new(work))]);
    }
}
