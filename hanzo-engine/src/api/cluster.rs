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
    /// Fails if the model can no longer answer, as when a rank of its cluster has gone.
    pub fn check_health(&self) -> Result<()> {
        self.stepper().iter().flat_map(|stepper| &stepper.group).try_for_each(|group| group.check())
    }
}
