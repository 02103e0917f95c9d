//! Bounds the memory that the images and recordings of all requests take together.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::reporter::ByteSize;
use crate::{Error, Result, cancel, preprocess};

/// The most that one chat's images and recordings can take once they are resized and cut into tiles.
const MAX_REQUEST_BYTES: usize = 256 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The bytes of the tiles that requests hold.
static MEDIA_BYTES: Budget = Budget::new(2 * MAX_REQUEST_BYTES);
/// The number of files that are being downloaded, each of which can have 32 MiB.
static DOWNLOADS: Budget = Budget::new(8);

thread_local! {
    /// While this thread prepares a batch, whether any of its requests has been given room yet.
    static BATCH_ADMITTED: Cell<Option<bool>> = const { Cell::new(None) };
}

struct Budget {
    used: AtomicUsize,
    limit: usize,
}

/// A part of a budget, which is given back when this is dropped.
pub struct Lease {
    budget: &'static Budget,
    amount: usize,
}

impl Budget {
    const fn new(limit: usize) -> Self {
        Self { used: AtomicUsize::new(0), limit }
    }

    /// Takes `amount` even if that passes the limit.
    fn take(&'static self, amount: usize) -> Lease {
        self.used.fetch_add(amount, Ordering::Relaxed);
        Lease { budget: self, amount }
    }

    fn try_take(&'static self, amount: usize) -> Option<Lease> {
        let within_limit = |used: usize| Some(used + amount).filter(|&used| used <= self.limit);
        self.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, within_limit).ok()?;
        Some(Lease { budget: self, amount })
    }

    /// Waits until `amount` is free, or the caller leaves.
    fn wait_for(&'static self, amount: usize) -> Result<Lease> {
        if let Some(lease) = self.try_take(amount) {
            return Ok(lease);
        }
        preprocess::block_in_place(|| {
            loop {
                std::thread::sleep(POLL_INTERVAL);
                cancel::check()?;
                if let Some(lease) = self.try_take(amount) {
                    return Ok(lease);
                }
            }
        })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.amount, Ordering::Relaxed);
    }
}

/// What one chat may still spend on tiles.
pub struct MediaAllowance {
    left: usize,
}

impl MediaAllowance {
    /// Waits until earlier requests have left room for the largest chat. This is a request's only wait for memory, and
    /// comes before it holds any, so requests cannot wait for each other in a circle.
    pub fn wait() -> Result<Self> {
        if BATCH_ADMITTED.get() != Some(true) {
            drop(MEDIA_BYTES.wait_for(MAX_REQUEST_BYTES)?);
        }
        BATCH_ADMITTED.set(BATCH_ADMITTED.get().map(|_| true));
        Ok(Self { left: MAX_REQUEST_BYTES })
    }

    /// The lease that a tile of this size keeps for as long as it lives.
    pub fn spend(&mut self, bytes: usize) -> Result<Lease> {
        self.left = self.left.checked_sub(bytes).ok_or_else(|| {
            let limit = ByteSize(MAX_REQUEST_BYTES as u64);
            let reason = format!(
                "once resized for the model, the chat's images and recordings take over {limit}; \
                 send fewer, or lower `max_edge`"
            );
            Error::argument("messages", reason)
        })?;
        if BATCH_ADMITTED.get().is_some() {
            return Ok(MEDIA_BYTES.take(bytes));
        }
        let crowded = "other requests' images and recordings have taken the room for them; try again";
        MEDIA_BYTES.try_take(bytes).ok_or_else(|| Error::OutOfMemory(crowded.into()))
    }
}

/// Runs `prepare` for requests that are submitted together. None of them frees its tiles until all are prepared, so only
/// the first that has any waits for room, and the batch's size is left to its caller.
pub fn as_one_batch<T>(prepare: impl FnOnce() -> T) -> T {
    BATCH_ADMITTED.set(Some(false));
    let prepared = prepare();
    BATCH_ADMITTED.set(None);
    prepared
}

/// Runs `download` once few others are running, while other tasks have the pool.
pub fn with_download_permit<T>(download: impl FnOnce() -> Result<T>) -> Result<T> {
    let _turn = DOWNLOADS.wait_for(1)?;
    preprocess::block_in_place(download)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a new request would have to wait for room. Its caller has left, so a wait ends in an error.
    fn must_wait() -> bool {
        let (_, caller) = flume::bounded(0);
        cancel::on_behalf_of(Some(caller), MediaAllowance::wait).is_err()
    }

    #[test]
    fn requests_wait_for_room_and_none_passes_the_limits() {
        let [mut first, mut second, mut third] = [(); 3].map(|()| MediaAllowance::wait().unwrap());
        let largest = first.spend(MAX_REQUEST_BYTES).unwrap();
        assert!(first.spend(1).is_err_and(|error| error.to_string().contains("over 256 MiB")));
        assert!(!must_wait());

        let _small = second.spend(1).unwrap();
        assert!(must_wait());
        assert!(matches!(third.spend(MAX_REQUEST_BYTES), Err(Error::OutOfMemory(_))));
        drop(largest);
        assert!(!must_wait());
    }

    #[test]
    fn a_batch_never_waits_for_its_own_tiles() {
        let largest = || MediaAllowance::wait()?.spend(MAX_REQUEST_BYTES);
        let (_, gone) = flume::bounded(0);
        let batch = cancel::on_behalf_of(Some(gone), || as_one_batch(|| [(); 3].map(|()| largest())));
        assert!(batch.iter().all(Result::is_ok));
        assert!(must_wait());
    }
}
