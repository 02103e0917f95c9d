//! Runs a tool's code so that neither a panic nor a hang in it can take its request down.

use std::time::{Duration, Instant};

use flume::RecvTimeoutError;
use hanzo_engine_core::Error;
use hanzo_engine_core::error::catch_panic;

/// How often a wait checks whether its request has been cancelled.
pub const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Runs `work` on a thread of its own, and waits until it ends, `timeout` passes or `is_wanted` says no.
///
/// A thread cannot be stopped, so one that is given up on runs to its end, and its result is dropped.
pub(crate) fn run_with_timeout<T: Send + 'static>(
    timeout: Duration,
    is_wanted: &dyn Fn() -> bool,
    work: impl FnOnce() -> Result<T, String> + Send + 'static,
) -> Result<T, String> {
    let started = Instant::now();
    let (sender, receiver) = flume::bounded(1);
    std::thread::Builder::new()
        .name("hanzo-tool".into())
        .spawn(move || _ = sender.send(panic_to_error(work)))
        .map_err(|error| error.to_string())?;
    while is_wanted()
        && let Some(remaining) = timeout.checked_sub(started.elapsed())
    {
        match receiver.recv_timeout(remaining.min(CANCEL_POLL_INTERVAL)) {
            Ok(outcome) => return outcome,
            Err(RecvTimeoutError::Timeout) => {}
            Err(error) => return Err(error.to_string()),
        }
    }
    Err(timeout_message(timeout))
}

pub(crate) fn panic_to_error<T>(work: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    // This kind of error displays its message and nothing else.
    let outcome = catch_panic(Error::Unsupported, || Ok(work()));
    outcome.unwrap_or_else(|panic| Err(format!("it panicked: {panic}")))
}

pub(crate) fn timeout_message(timeout: Duration) -> String {
    format!("it gave no answer within {} s", timeout.as_secs_f32())
}
