//! Queues the engine's `tracing` events for Python's `logging`. Python takes them whenever it polls a task.

use std::fmt::{Debug, Write};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, OnceLock};

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;

/// Records beyond this many are dropped until Python takes some.
const MAX_QUEUED: usize = 1024;

/// The number of one of `logging`'s levels, and a message.
type Record = (u8, String);

static RECORDS: OnceLock<Mutex<Receiver<Record>>> = OnceLock::new();

struct QueueLayer(SyncSender<Record>);

impl<S: Subscriber> Layer<S> for QueueLayer {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = if field.name() == "message" {
                write!(message, "{value:?}")
            } else {
                write!(message, " {field}={value:?}")
            };
        });
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            Level::INFO => 20,
            _ => 10,
        };
        let _ = self.0.try_send((level, message));
    }
}

/// Installs the subscriber, once. It is global only within this module's own copy of `tracing`.
pub(crate) fn start_collecting() {
    RECORDS.get_or_init(|| {
        let (sender, records) = sync_channel(MAX_QUEUED);
        let engine_events = Targets::new().with_target("hanzo_engine", Level::DEBUG);
        let _ = tracing::subscriber::set_global_default(
            tracing_subscriber::registry().with(QueueLayer(sender)).with(engine_events),
        );
        Mutex::new(records)
    });
}

/// Takes the queued records. It takes none while another thread is doing so.
#[pyfunction]
pub(crate) fn take_logs() -> Vec<Record> {
    match RECORDS.get().map(Mutex::try_lock) {
        Some(Ok(records)) => records.try_iter().collect(),
        _ => Vec::new(),
    }
}
