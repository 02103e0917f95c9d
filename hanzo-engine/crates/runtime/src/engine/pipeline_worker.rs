//! The thread of a pipeline, such as a transcriber. It runs one job at a time, in the order in which they come.

use std::sync::Arc;
use std::time::Instant;

use hanzo_engine_backend::{Backend, Backends, with_device_stream};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, ModelStats, Result};
use hanzo_engine_layers::CancelCheck;

use super::{Inbox, Status};

type Job<Pipeline> = Box<dyn FnOnce(&Pipeline, &Backends) + Send>;

/// A handle on a pipeline's thread. Dropping it stops the thread and frees the pipeline.
pub struct PipelineWorker<Pipeline> {
    inbox: Inbox<Job<Pipeline>>,
    status: Arc<Status>,
}

impl<Pipeline: Send + 'static> PipelineWorker<Pipeline> {
    pub fn start(pipeline: Pipeline, backends: Backends) -> Result<Self> {
        let inbox = Inbox::<Job<Pipeline>>::start(move |jobs| {
            for job in jobs {
                job(&pipeline, &backends);
            }
        })?;
        Ok(Self { inbox, status: Arc::default() })
    }

    pub fn check_health(&self) -> Result<()> {
        self.status.health.check()
    }

    pub fn stats(&self) -> ModelStats {
        *self.status.stats()
    }

    /// Runs `work` on the pipeline's thread. Once the future is dropped, the check that `work` is given fails.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Pipeline, &dyn Backend, CancelCheck) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, receiver) = flume::bounded(1);
        let status = Arc::clone(&self.status);
        status.stats().waiting += 1;
        self.inbox.send(Box::new(move |pipeline, backends| {
            let check_cancelled = || {
                if sender.is_disconnected() {
                    return Err(Error::Internal("the request was cancelled".into()));
                }
                Ok(())
            };
            let outcome = counted_as_running(&status, || {
                check_cancelled()?;
                with_device_stream(backends.uses_gpu, || work(pipeline, &*backends.main, &check_cancelled))
            });
            match &outcome {
                Ok(_) => status.health.succeeded(),
                Err(error @ (Error::Internal(_) | Error::InvalidModel(_) | Error::Device(_)))
                    if !sender.is_disconnected() =>
                {
                    status.health.failed(error);
                }
                // The request was at fault, or was cancelled.
                Err(_) => {}
            }
            let _ = sender.send(outcome);
        }));
        receiver.into_recv_async().await.unwrap_or_else(|_| Err(Error::Internal("the engine stopped".into())))
    }
}

/// Runs a job that has been waiting, and keeps the statistics right even if it panics.
fn counted_as_running<T>(status: &Status, work: impl FnOnce() -> Result<T>) -> Result<T> {
    {
        let mut stats = status.stats();
        stats.waiting -= 1;
        stats.running = 1;
    }
    let started = Instant::now();
    let outcome = catch_panic(Error::Internal, work);
    let mut stats = status.stats();
    stats.running = 0;
    stats.computing_seconds += started.elapsed().as_secs_f64();
    outcome
}
