//! How a load reports to whoever waits for it, and learns that they have left. No global logger is ever installed.

use std::fmt::{Arguments, Display};
use std::io::Write;
use std::sync::{Arc, Mutex, PoisonError};

use tracing::subscriber::NoSubscriber;

use crate::{Error, Result};

/// A callback for download progress. It is given a file's name, its bytes so far, and its size.
pub type DownloadHook = Arc<dyn Fn(&str, u64, u64) + Send + Sync>;

/// A callback for the progress of loading. It is given the parameters that have been read, and their total.
pub type LoadHook = Arc<dyn Fn(u64, u64) + Send + Sync>;

/// Counts the parameters of one load for a [`LoadHook`]. Clones share the counts.
#[derive(Clone)]
pub struct LoadProgress {
    hook: LoadHook,
    /// `None` once the load has finished, since weights that are read later are no part of it.
    counts: Arc<Mutex<Option<ParameterCounts>>>,
}

#[derive(Clone, Copy, Default)]
struct ParameterCounts {
    read: u64,
    total: u64,
}

impl LoadProgress {
    pub fn new(hook: LoadHook) -> Self {
        Self { hook, counts: Arc::new(Mutex::new(Some(ParameterCounts::default()))) }
    }

    /// New counts for the same hook.
    #[must_use]
    pub fn restarted(&self) -> Self {
        Self::new(Arc::clone(&self.hook))
    }

    /// Says that a model, or a further part of one, has this many parameters to read.
    pub fn add_to_total(&self, parameters: u64) {
        self.update(|counts| counts.total = counts.total.saturating_add(parameters));
    }

    pub fn add_read(&self, parameters: u64) {
        self.update(|counts| counts.read = counts.read.saturating_add(parameters).min(counts.total));
    }

    /// Reports that all has been read, which includes the tensors that the model had no use for.
    pub fn finish(&self) {
        self.update(|counts| counts.read = counts.total);
        *self.counts.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn update(&self, change: impl FnOnce(&mut ParameterCounts)) {
        if let Some(counts) = &mut *self.counts.lock().unwrap_or_else(PoisonError::into_inner) {
            change(counts);
            (self.hook)(counts.read, counts.total);
        }
    }
}

/// Sends messages to the host's `tracing` subscriber. If it has none, they are printed only when asked for.
#[derive(Clone, Default)]
pub struct Reporter {
    pub print: bool,
    pub on_download: Option<DownloadHook>,
    pub load_progress: Option<LoadProgress>,
    /// Disconnects when the result is no longer wanted.
    pub caller: Option<flume::Receiver<()>>,
}

impl std::fmt::Debug for Reporter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reporter").field("print", &self.print).finish_non_exhaustive()
    }
}

impl Reporter {
    /// Fails once the caller has gone, so that the work stops. No one sees the error.
    pub fn check_cancelled(&self) -> Result<()> {
        match &self.caller {
            Some(caller) if caller.is_disconnected() => Err(Error::Internal("the load was cancelled".into())),
            _ => Ok(()),
        }
    }

    pub fn info(&self, message: Arguments) {
        tracing::info!(target: "hanzo_engine", "{message}");
        self.print("", message);
    }

    pub fn warn(&self, message: Arguments) {
        tracing::warn!(target: "hanzo_engine", "{message}");
        self.print("warning: ", message);
    }

    fn print(&self, prefix: &str, message: Arguments) {
        if self.print && tracing::dispatcher::get_default(|dispatch| dispatch.is::<NoSubscriber>()) {
            let _ = writeln!(std::io::stderr(), "hanzo-engine: {prefix}{message}");
        }
    }
}

/// A number of bytes, for people to read.
pub struct ByteSize(pub u64);

impl Display for ByteSize {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            bytes @ ..0x10_0000 => write!(f, "{bytes} bytes"),
            bytes @ ..0x4000_0000 => write!(f, "{} MiB", bytes >> 20),
            bytes => write!(f, "{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
        }
    }
}
