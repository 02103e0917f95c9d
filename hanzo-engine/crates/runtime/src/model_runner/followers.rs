//! The ranks of a cluster other than the first. They have no scheduler, and run the batches that the leader broadcasts.

use std::sync::Arc;
use std::thread::JoinHandle;

use hanzo_engine_backend::distributed::ProcessGroup;
use hanzo_engine_backend::with_device_stream;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{ForwardContext, select_rows};

use super::ModelRunner;
use super::broadcast::receive_batch;

/// The leader's hold on the other ranks. Dropping it shuts them down.
pub struct Followers {
    pub group: Arc<ProcessGroup>,
    /// The threads of the ranks that are in this process.
    pub threads: Vec<JoinHandle<()>>,
}

impl Drop for Followers {
    fn drop(&mut self) {
        self.group.shut_down();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

/// Runs `work`, and tells the other ranks if it fails. Otherwise they would wait for it for ever in their next collective.
pub fn report_failure<T>(group: &ProcessGroup, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_panic(Error::Internal, work).inspect_err(|error| group.fail(error))
}

impl ModelRunner {
    /// The ranks that share the model, if it is in a cluster.
    pub fn group(&self) -> Option<Arc<ProcessGroup>> {
        self.backends.rank.as_ref().map(|rank| Arc::clone(&rank.group))
    }

    /// Keeps the other ranks running for as long as this runner lives.
    pub fn lead(&mut self, followers: Followers) {
        self.followers = Some(followers);
    }

    /// Runs the leader's batches until the group shuts down or fails, either of which is an error.
    pub fn follow(&mut self, group: &ProcessGroup) -> Result<()> {
        loop {
            with_device_stream(self.backends.uses_gpu, || self.follow_one_batch(group))?;
        }
    }

    fn follow_one_batch(&mut self, group: &ProcessGroup) -> Result<()> {
        let (batch, multimodal_rows) = receive_batch(group, &*self.backends.main)?;
        self.check_weight_files()?;
        self.grow_cache(batch.cache_sizes)?;
        let mut context = ForwardContext::new(&self.backends, &batch, &mut self.cache, multimodal_rows);
        let hidden = self.model.backbone.forward(&batch.output_rows(), &mut context)?;
        // If the head is sharded, the leader waits for this rank's part of the logits.
        if !self.model.head_shard.is_whole()
            && let Some(hidden) = hidden
            && let Some(hidden) = select_rows(hidden, &batch.logits_indices(), context.backend)
        {
            let _ = self.model.logits(hidden, context.backend)?;
        }
        self.check_weight_files()
    }
}
