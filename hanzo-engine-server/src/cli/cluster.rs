//! The commands that generate take part in the cluster that the environment asks for.

use anyhow::Result;
use hanzo_engine::{Cluster, ModelBuilder};

use crate::cli::values::set;

/// On a rank that follows, this computes its share to the end, and there is then nothing for the command to do.
pub fn lead_or_follow(builder: ModelBuilder) -> Result<Option<ModelBuilder>> {
    match Cluster::from_env()? {
        Some(cluster) if !cluster.is_leader() => {
            Ok(builder.with_cluster(cluster).follow_blocking().map(|()| None)?)
        }
        cluster => Ok(Some(set(builder, cluster, ModelBuilder::with_cluster))),
    }
}
