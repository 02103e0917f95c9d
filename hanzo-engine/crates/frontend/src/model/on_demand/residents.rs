//! The models that are in memory, who is using each, and the thread that unloads the idle ones.
//!
//! Each handle that is given out carries a [`Lease`]. A model with no lease is idle, from when its last one was dropped.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Instant, SystemTime};

use flume::{Receiver, RecvTimeoutError, Sender};
use hanzo_engine_core::Result;
use hanzo_engine_core::machine::spawn_thread;

use super::{KeepAlive, LoadedModel};
use crate::Model;

#[derive(Default)]
pub(super) struct Residents {
    models: Mutex<Vec<Resident>>,
    /// Wakes the thread that unloads idle models. That starts with the first model, and ends when this is dropped.
    wake_unloader: OnceLock<Sender<()>>,
}

struct Resident {
    name: String,
    /// This handle has no lease.
    model: Model,
    keep_alive: KeepAlive,
    usage: Arc<Mutex<ModelUsage>>,
}

struct ModelUsage {
    leases: usize,
    last_used: Instant,
}

/// Marks a model as in use, until it is dropped.
pub(in crate::model) struct Lease {
    usage: Arc<Mutex<ModelUsage>>,
    residents: Weak<Residents>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut usage = lock(&self.usage);
        usage.leases -= 1;
        usage.last_used = Instant::now();
        drop(usage);
        if let Some(wake) =
            self.residents.upgrade().as_ref().and_then(|residents| residents.wake_unloader.get())
        {
            // If the channel is full, the thread is about to look anyway.
            let _ = wake.try_send(());
        }
    }
}

impl Resident {
    /// When it is to be unloaded. `None` while it is in use, or if it is to stay.
    fn deadline(&self) -> Option<Instant> {
        let usage = lock(&self.usage);
        Some(usage.last_used + self.keep_alive.duration()?).filter(|_| usage.leases == 0)
    }

    fn describe(&self, lease: Option<Lease>) -> LoadedModel {
        let until_deadline =
            self.deadline().map(|deadline| deadline.saturating_duration_since(Instant::now()));
        LoadedModel {
            name: self.name.clone(),
            model: Model { lease: lease.map(Arc::new), ..self.model.clone() },
            expires_at: until_deadline.or(self.keep_alive.duration()).map(|time| SystemTime::now() + time),
        }
    }

    fn lease(&self, residents: &Arc<Residents>) -> LoadedModel {
        let mut usage = lock(&self.usage);
        usage.leases += 1;
        usage.last_used = Instant::now();
        drop(usage);
        self.describe(Some(Lease { usage: Arc::clone(&self.usage), residents: Arc::downgrade(residents) }))
    }
}

impl Residents {
    /// Adds a model, and leases it.
    pub fn insert(
        self: &Arc<Self>,
        name: String,
        model: Model,
        keep_alive: KeepAlive,
    ) -> Result<LoadedModel> {
        if self.wake_unloader.get().is_none() {
            let (wake, wakes) = flume::bounded(1);
            let residents = Arc::downgrade(self);
            spawn_thread("hanzo-unload", move || unload_idle_models(&residents, &wakes))?;
            let _ = self.wake_unloader.set(wake);
        }
        let usage = Arc::new(Mutex::new(ModelUsage { leases: 0, last_used: Instant::now() }));
        let resident = Resident { name, model, keep_alive, usage };
        let leased = resident.lease(self);
        lock(&self.models).push(resident);
        Ok(leased)
    }

    /// Leases the model of this name. One that can no longer answer is passed over, so that it is loaded again.
    pub fn lease(self: &Arc<Self>, name: &str, keep_alive: Option<KeepAlive>) -> Option<LoadedModel> {
        let mut models = lock(&self.models);
        let resident = models.iter_mut().find(|resident| resident.name == name)?;
        resident.model.check_health().ok()?;
        resident.keep_alive = keep_alive.unwrap_or(resident.keep_alive);
        Some(resident.lease(self))
    }

    pub fn list(&self) -> Vec<LoadedModel> {
        lock(&self.models).iter().map(|resident| resident.describe(None)).collect()
    }

    /// Unloads the model of this name once its requests have ended, and returns whether there was one.
    pub async fn unload(&self, name: &str) -> bool {
        let resident = lock(&self.models).extract_if(.., |resident| resident.name == name).next();
        let Some(resident) = resident else { return false };
        resident.model.release().await;
        tracing::info!(target: "hanzo_engine", "unloaded {name}");
        true
    }

    /// Unloads the least recently used model, preferring an idle one. Returns whether there was any.
    pub async fn evict_one(&self) -> bool {
        let priority = |resident: &&Resident| {
            let usage = lock(&resident.usage);
            (usage.leases > 0, usage.last_used)
        };
        let name = lock(&self.models).iter().min_by_key(priority).map(|resident| resident.name.clone());
        let Some(name) = name else { return false };
        self.unload(&name).await;
        true
    }

    /// Unloads the models whose time is up, and returns the next deadline.
    fn unload_expired(&self) -> Option<Instant> {
        let now = Instant::now();
        let mut models = lock(&self.models);
        let is_expired =
            |resident: &mut Resident| resident.deadline().is_some_and(|deadline| deadline <= now);
        let expired = Vec::from_iter(models.extract_if(.., is_expired));
        let next_deadline = models.iter().filter_map(Resident::deadline).min();
        // Freeing a model takes a moment, in which the others can be used.
        drop(models);
        for Resident { name, model, .. } in expired {
            drop(model);
            tracing::info!(target: "hanzo_engine", "unloaded {name}, which was idle");
        }
        next_deadline
    }
}

/// The body of the unloading thread. It sleeps until the next deadline, or until a lease is dropped.
fn unload_idle_models(residents: &Weak<Residents>, wakes: &Receiver<()>) {
    while let Some(next_deadline) = residents.upgrade().map(|residents| residents.unload_expired()) {
        let woken = match next_deadline {
            Some(deadline) => wakes.recv_deadline(deadline),
            None => wakes.recv().map_err(|_| RecvTimeoutError::Disconnected),
        };
        if woken == Err(RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
