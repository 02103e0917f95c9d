//! Runs long blocking work, such as a load, on a thread of its own, so that any executor can await it without stalling.
//!
//! The work of preparing a request goes through [`preprocess`](crate::preprocess()) instead, which is bounded.

use crate::error::catch_panic;
use crate::machine::spawn_thread;
use crate::{Error, Result, cancel};

/// Runs `work` on a new thread. A panic becomes an error, and dropping the future makes [`cancel::check`] fail in `work`.
pub async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = flume::bounded(1);
    let (_caller_is_waiting, caller) = flume::bounded(0);
    spawn_thread("hanzo-task", move || {
        let outcome = catch_panic(Error::Internal, || cancel::on_behalf_of(Some(caller), work));
        let _ = sender.send(outcome);
    })?;
    result.into_recv_async().await.unwrap_or_else(|_| Err(Error::Internal("a task stopped".into())))
}
