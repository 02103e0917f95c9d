//! Lets a cached model start whatever the Hub does.
//!
//! A load fetches its files one by one, and all must come from one commit. So if the Hub fails part of the way through a
//! newer commit, the whole load starts again from the cached one. A load runs on one thread, which holds this state.

use std::cell::Cell;

use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;

/// Where the load on this thread may get its files.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    /// From the Hub, which gets a few seconds and no retry for anything that the cache has a copy of.
    First,
    /// From the cache alone.
    Cached,
    /// From the Hub, with retries, since the cache has turned out to lack something.
    Patient,
}

thread_local! {
    pub(super) static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::First) };
    /// Whether the first attempt has given up on a request that might have succeeded with more time.
    pub(super) static GAVE_UP_EARLY: Cell<bool> = const { Cell::new(false) };
}

/// Runs `load` for each kind of attempt in turn, for as long as the Hub may be the reason why it fails.
pub fn with_cache_fallback<T>(monitor: &Reporter, load: impl Fn() -> Result<T>) -> Result<T> {
    GAVE_UP_EARLY.set(false);
    let error = match load() {
        Err(error) if GAVE_UP_EARLY.get() => error,
        outcome => return outcome,
    };
    monitor.check_cancelled()?;
    let attempt = |attempt| {
        ATTEMPT.set(attempt);
        let outcome = load();
        ATTEMPT.set(Attempt::First);
        outcome
    };
    attempt(Attempt::Cached)
        .inspect(|_| {
            monitor.warn(format_args!("using the cached copy, as the newer one did not arrive: {error}"))
        })
        .or_else(|_| attempt(Attempt::Patient))
}
