//! Lets slow work find out that nobody wants its result any more, without a token passed through every call.
//!
//! A task's caller holds the sender of a channel that never carries a message, and the thread that runs the task keeps the
//! receiver in a thread-local. When the caller's future is dropped, the channel disconnects and [`check`] fails.

use std::cell::RefCell;

use flume::Receiver;

use crate::{Error, Result};

thread_local! {
    /// Disconnects when the caller of this thread's current task leaves.
    static CALLER: RefCell<Option<Receiver<()>>> = const { RefCell::new(None) };
}

/// Fails once the caller of the current task has left. Nobody sees that error. Outside a task, it never fails.
pub fn check() -> Result<()> {
    if CALLER.with_borrow(|caller| caller.as_ref().is_some_and(Receiver::is_disconnected)) {
        return Err(Error::Internal("the request was cancelled".into()));
    }
    Ok(())
}

/// The caller of the current task, to pass to [`on_behalf_of`] in a thread that helps with the task.
pub fn current_caller() -> Option<Receiver<()>> {
    CALLER.with_borrow(Clone::clone)
}

/// Runs `work` as a task whose caller has left once `caller` disconnects.
pub fn on_behalf_of<T>(caller: Option<Receiver<()>>, work: impl FnOnce() -> T) -> T {
    let outer = CALLER.replace(caller);
    let result = work();
    CALLER.set(outer);
    result
}
