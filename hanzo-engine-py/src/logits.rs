//! A logits processor that is a Python function.
//!
//! The engine's threads never call Python. The processor instead queues the logits and blocks. Python reads the queue as
//! a task, runs the function on a thread of its own, and hands the result to [`LogitsQueue::respond`].

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use hanzo_engine::LogitsProcessor;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::task::Task;

/// All of a model's requests wait while a processor runs, so one that takes longer than this fails its own.
const TIMEOUT: Duration = Duration::from_secs(30);

/// The calls of one request's processor.
#[pyclass(frozen, weakref, module = "hanzo_engine._native")]
pub(crate) struct LogitsQueue {
    /// Gives an empty item for each call, and ends when the request does.
    #[pyo3(get)]
    calls: Py<Task>,
    pending: Arc<Mutex<Pending>>,
    /// The engine's end, until the request takes it.
    processor: Mutex<Option<Arc<dyn LogitsProcessor>>>,
}

/// The call that Python has not yet responded to. The arrays are in the machine's byte order.
#[derive(Default)]
struct Pending {
    tokens: Vec<u8>,
    logits: Vec<u8>,
    result_sender: Option<flume::Sender<Result<Vec<u8>, String>>>,
    is_closed: bool,
}

struct QueueingProcessor {
    calls: flume::Sender<String>,
    pending: Arc<Mutex<Pending>>,
}

impl LogitsProcessor for QueueingProcessor {
    fn apply(
        &self,
        logits: &mut [f32],
        tokens: &[u32],
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        let (sender, result) = flume::bounded(1);
        let mut pending = lock(&self.pending);
        if pending.is_closed {
            return Err("Python is shutting down".into());
        }
        pending.tokens = bytemuck::cast_slice(tokens).into();
        pending.logits = bytemuck::cast_slice(logits).into();
        pending.result_sender = Some(sender);
        drop(pending);
        self.calls.send(String::new())?;

        let changed =
            result.recv_timeout(TIMEOUT).map_err(|_| format!("it did not return within {TIMEOUT:?}"))??;
        if changed.len() != size_of_val(logits) {
            return Err(format!("it must return {} logits", logits.len()).into());
        }
        bytemuck::cast_slice_mut(logits).copy_from_slice(&changed);
        Ok(())
    }
}

#[pymethods]
impl LogitsQueue {
    #[new]
    fn new(py: Python) -> PyResult<Self> {
        let (sender, calls) = flume::unbounded();
        let pending = Arc::default();
        let processor = QueueingProcessor { calls: sender, pending: Arc::clone(&pending) };
        let calls = Py::new(py, Task::new(calls.into_stream().map(Ok)))?;
        Ok(Self { calls, pending, processor: Mutex::new(Some(Arc::new(processor))) })
    }

    /// The token ids and the logits of the call that is waiting.
    fn arguments<'py>(&self, py: Python<'py>) -> (Bound<'py, PyBytes>, Bound<'py, PyBytes>) {
        let pending = lock(&self.pending);
        (PyBytes::new(py, &pending.tokens), PyBytes::new(py, &pending.logits))
    }

    fn respond(&self, logits: &[u8]) {
        self.send(Ok(logits.into()));
    }

    fn fail(&self, message: String) {
        self.send(Err(message));
    }

    /// Fails the call that is waiting, and all later ones.
    fn close(&self) {
        let mut pending = lock(&self.pending);
        pending.is_closed = true;
        pending.result_sender = None;
    }
}

impl LogitsQueue {
    /// Moves the processor out, for a request. When the request drops it, the task of calls ends.
    pub fn take(queue: Option<&Self>) -> Option<Arc<dyn LogitsProcessor>> {
        lock(&queue?.processor).take()
    }

    fn send(&self, result: Result<Vec<u8>, String>) {
        if let Some(sender) = lock(&self.pending).result_sender.take() {
            let _ = sender.send(result);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
