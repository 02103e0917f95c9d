//! The thread of a model that runs whole jobs, one at a time and in the order in which they come.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use super::{Health, Inbox};
use crate::backend::{Backend, Backends, session};
use crate::error::contain;
use crate::nn::StillWanted;
use crate::{Error, ModelStats, Result};

type Job = Box<dyn FnOnce(&dyn Any, &Backends) + Send>;

/// Dropping this stops the thread and frees the model.
pub(crate) struct Studio {
    inbox: Inbox<Job>,
    stats: Arc<Mutex<ModelStats>>,
    health: Arc<Health>,
}

impl Studio {
    pub fn start(model: Box<dyn Any + Send>, backends: Backends) -> Result<Self> {
        let inbox = Inbox::start(move |jobs| jobs.into_iter().for_each(|job: Job| job(&*model, &backends)))?;
        Ok(Self { inbox, stats: Arc::default(), health: Arc::default() })
    }

    #[cfg_attr(not(any(feature = "audio", feature = "diffusion")), expect(dead_code))]
    pub fn check_health(&self) -> Result<()> {
        self.health.check()
    }

    pub fn stats(&self) -> ModelStats {
        *self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Dropping the future stops the work when it next asks whether it is still wanted.
    #[cfg_attr(not(any(feature = "audio", feature = "diffusion")), expect(dead_code))]
    pub async fn run<Model: 'static, T: Send + 'static>(
        &self,
        work: impl FnOnce(&Model, &dyn Backend, StillWanted) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let ((sender, result), stats) = (flume::bounded(1), Arc::clone(&self.stats));
        let note = move |change: &dyn Fn(&mut ModelStats)| {
            change(&mut stats.lock().unwrap_or_else(PoisonError::into_inner))
        };
        let health = Arc::clone(&self.health);
        note(&|stats| stats.waiting += 1);
        self.inbox.send(Box::new(move |model, backends| {
            note(&|stats| (stats.waiting, stats.running) = (stats.waiting - 1, 1));
            let still_wanted = || {
                if sender.is_disconnected() {
                    Err(Error::Internal("the request was cancelled".into()))
                } else {
                    Ok(())
                }
            };
            let started = Instant::now();
            let outcome = contain(Error::Internal, || {
                still_wanted()?;
                let model = model
                    .downcast_ref()
                    .ok_or_else(|| Error::Internal("a job went to the wrong model".into()))?;
                session(backends.uses_gpu, || work(model, &*backends.outer, &still_wanted))
            });
            note(&|stats| {
                (stats.running, stats.computing_seconds) =
                    (0, stats.computing_seconds + started.elapsed().as_secs_f64())
            });
            match &outcome {
                Ok(_) => health.succeeded(),
                Err(error @ (Error::Internal(_) | Error::InvalidModel(_) | Error::Device(_)))
                    if !sender.is_disconnected() =>
                {
                    health.failed(error);
                }
                // The request was at fault, or was cancelled.
                Err(_) => {}
            }
            let _ = sender.send(outcome);
        }));
        result.into_recv_async().await.unwrap_or_else(|_| Err(Error::Internal("the engine stopped".into())))
    }
}
