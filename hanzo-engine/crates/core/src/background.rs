//! Long work, such as a load, runs on a thread of its own, so that any executor can wait for it without being stalled.
//! The work of preparing a request goes through [`preprocess`](crate::preprocess()) instead, which is bounded.

use crate::error::catch_panic;
use crate::machine::STACK_BYTES;
use crate::{Error, Result, cancel};

pub async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, result) = flume::bounded(1);
    let (_waiting, caller) = flume::bounded(0);
    let work = move || cancel::on_behalf_of(Some(caller), work);
    let thread = std::thread::Builder::new().name("hanzo-task".into()).stack_size(STACK_BYTES);
    thread
        .spawn(move || sender.send(catch_panic(Error::Internal, work)).is_ok())
        .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
    result.into_recv_async().await.unwrap_or_else(|_| Err(Error::Internal("a task stopped".into())))
}
