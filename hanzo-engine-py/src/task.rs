//! Work in progress, which Python polls, and the bell that says when to poll again.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use pyo3::prelude::*;

use crate::owned::ProcessLocal;

/// Collects the tickets of the tasks that can go on.
#[pyclass(frozen, module = "hanzo_engine._native")]
pub(crate) struct Doorbell(Arc<(Mutex<Vec<u64>>, Condvar)>);

struct Ticket {
    number: u64,
    bell: Doorbell,
}

impl Wake for Ticket {
    fn wake(self: Arc<Self>) {
        let (tickets, rung) = &*self.bell.0;
        tickets.lock().unwrap_or_else(PoisonError::into_inner).push(self.number);
        rung.notify_one();
    }
}

#[pymethods]
impl Doorbell {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn wait(&self, py: Python, milliseconds: u64) -> Vec<u64> {
        py.detach(|| {
            let (tickets, rung) = &*self.0;
            let tickets = tickets.lock().unwrap_or_else(PoisonError::into_inner);
            let waited = rung.wait_timeout_while(tickets, Duration::from_millis(milliseconds), |tickets| {
                tickets.is_empty()
            });
            std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0)
        })
    }
}

/// A stream of strings.
#[pyclass(frozen, weakref, module = "hanzo_engine._native")]
pub(crate) struct Task(ProcessLocal<Polled>);

struct Polled {
    items: BoxStream<'static, PyResult<String>>,
    waker: Waker,
}

impl Drop for Polled {
    /// Whoever is waiting polls again, and finds the task closed.
    fn drop(&mut self) {
        self.waker.wake_by_ref();
    }
}

impl Task {
    pub fn new(items: impl Stream<Item = PyResult<String>> + Send + 'static) -> Self {
        Self(ProcessLocal::new(Polled { items: items.fuse().boxed(), waker: Waker::noop().clone() }))
    }
}

#[pymethods]
impl Task {
    /// The next item if it is ready, and whether the stream has ended. If neither, `bell` will ring with `ticket`.
    fn poll(&self, py: Python, bell: &Doorbell, ticket: u64) -> PyResult<(Option<String>, bool)> {
        let waker = Waker::from(Arc::new(Ticket { number: ticket, bell: Doorbell(Arc::clone(&bell.0)) }));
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
