//! Work in progress that Python polls, as an executor polls a future.
//!
//! Python passes a [`WakeQueue`] and a token of its choice to [`Task::poll`]. When a task that was not ready can go on,
//! its waker pushes that token to the queue. Python waits on the queue with a short timeout, which keeps Ctrl-C working.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use pyo3::prelude::*;

use crate::process_local::ProcessLocal;

/// Collects the tokens of the tasks that should be polled again.
#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct WakeQueue(Arc<WokenTokens>);

#[derive(Default)]
struct WokenTokens {
    tokens: Mutex<Vec<u64>>,
    not_empty: Condvar,
}

#[pymethods]
impl WakeQueue {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    /// Takes the queued tokens, waiting up to `milliseconds` for there to be one.
    fn wait(&self, py: Python, milliseconds: u64) -> Vec<u64> {
        py.detach(|| {
            let timeout = Duration::from_millis(milliseconds);
            let tokens = self.0.tokens.lock().unwrap_or_else(PoisonError::into_inner);
            let waited = self.0.not_empty.wait_timeout_while(tokens, timeout, |tokens| tokens.is_empty());
            let (mut tokens, _) = waited.unwrap_or_else(PoisonError::into_inner);
            std::mem::take(&mut *tokens)
        })
    }
}

struct TokenWaker {
    token: u64,
    queue: Arc<WokenTokens>,
}

impl Wake for TokenWaker {
    fn wake(self: Arc<Self>) {
        self.queue.tokens.lock().unwrap_or_else(PoisonError::into_inner).push(self.token);
        self.queue.not_empty.notify_one();
    }
}

/// A stream of strings. Closing it cancels its work.
#[pyclass(frozen, weakref, module = "hanzo_engine._native")]
pub(crate) struct Task(ProcessLocal<TaskState>);

struct TaskState {
    items: BoxStream<'static, PyResult<String>>,
    /// The waker of the latest poll.
    waker: Waker,
}

impl Drop for TaskState {
    /// Wakes whoever is waiting, who then polls again and finds the task closed.
    fn drop(&mut self) {
        self.waker.wake_by_ref();
    }
}

impl Task {
    pub fn new(items: impl Stream<Item = PyResult<String>> + Send + 'static) -> Self {
        Self(ProcessLocal::new(TaskState { items: items.fuse().boxed(), waker: Waker::noop().clone() }))
    }
}

#[pymethods]
impl Task {
    /// Returns the next item if it is ready, and whether the stream has ended. If neither, `queue` will get `token`.
    fn poll(&self, py: Python, queue: &WakeQueue, token: u64) -> PyResult<(Option<String>, bool)> {
        let waker = Waker::from(Arc::new(TokenWaker { token, queue: Arc::clone(&queue.0) }));
        py.detach(|| {
            self.0.with(|task| {
                task.waker = waker;
                match task.items.poll_next_unpin(&mut Context::from_waker(&task.waker)) {
                    Poll::Ready(Some(item)) => Ok((Some(item?), false)),
                    Poll::Ready(None) => Ok((None, true)),
                    Poll::Pending => Ok((None, false)),
                }
            })
        })
    }

    fn close(&self, py: Python) {
        py.detach(|| self.0.close());
    }
}
