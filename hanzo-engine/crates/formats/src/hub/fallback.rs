//! Lets a cached model start whatever the Hub does.
//!
//! A load fetches its files one by one, and all must come from one commit. So if the Hub fails part of the way through a
//! newer commit, the whole load starts again from the cached one. A load runs on one thread, which holds this state.

use std::cell::Cell;

use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;

/// Where the load on this thread may get its files. The variants are tried in this order.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Attempt {
    /// From the Hub, which gets a few seconds and no retry for anything that the cache has a copy of.
    QuickHub,
    CacheOnly,
    /// From the Hub, with retries, since the cache has turned out to lack something.
    PatientHub,
}

thread_local! {
    pub(super) static ATTEMPT: Cell<Attempt> = const { Cell::new(Attempt::QuickHub) };
    /// Whether the first attempt has given up on a request that might have succeeded with more time.
    pub(super) static GAVE_UP_EARLY: Cell<bool> = const { Cell::new(false) };
}

/// Runs `load`. If it fails and the Hub may be the reason, runs it from the cache, and then with a patient client.
pub fn with_cache_fallback<T>(reporter: &Reporter, load: impl Fn() -> Result<T>) -> Result<T> {
    GAVE_UP_EARLY.set(false);
    let first_error = match load() {
        Err(error) if GAVE_UP_EARLY.get() => error,
        outcome => return outcome,
    };
    reporter.check_cancelled()?;
    let load_from = |attempt| {
        ATTEMPT.set(attempt);
        let outcome = load();
        ATTEMPT.set(Attempt::QuickHub);
        outcome
    };
    if let Ok(loaded) = load_from(Attempt::CacheOnly) {
        reporter.warn(format_args!("using the cached copy, as the newer one did not arrive: {first_error}"));
        return Ok(loaded);
    }
    load_from(Attempt::PatientHub)
}
