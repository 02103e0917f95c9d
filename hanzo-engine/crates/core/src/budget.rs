//! Bounds the memory that the images and recordings of all requests take together.
//!
//! A request with media first waits until the budget has room for the largest request allowed. Each of its multimodal items
//! then takes a [`Lease`] on its bytes, and gives that back when the item is dropped.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use crate::reporter::ByteSize;
use crate::{Error, Result, cancel, preprocess};

/// The most that one chat's images and recordings can take once they are resized and cut into multimodal items.
const MAX_REQUEST_BYTES: usize = 128 << 20;
/// The same for all chats together.
const MAX_TOTAL_BYTES: usize = 192 << 20;
/// How often a task that waits for a budget looks again, and checks whether its caller has left.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// The bytes of the multimodal items that requests hold.
static MEDIA_BYTES: Budget = Budget::new(MAX_TOTAL_BYTES);
/// The number of files that are being downloaded, each of which can have 32 MiB.
static DOWNLOADS: Budget = Budget::new(4);

thread_local! {
    static BATCH_STATE: Cell<BatchState> = const { Cell::new(BatchState::NotInBatch) };
}

/// Whether this thread is inside [`as_one_batch`], and if so whether any request of the batch has been given room.
#[derive(Clone, Copy, PartialEq)]
enum BatchState {
    NotInBatch,
    NotAdmitted,
    Admitted,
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

/// What one chat may still spend on multimodal items.
pub struct MediaAllowance {
    remaining_bytes: usize,
}

impl MediaAllowance {
    /// Waits until earlier requests have left room for the largest chat. This is a request's only wait for memory, and
    /// comes before it holds any, so requests cannot wait for each other in a circle.
    pub fn wait() -> Result<Self> {
        let state = BATCH_STATE.get();
        if state != BatchState::Admitted {
            drop(MEDIA_BYTES.wait_for(MAX_REQUEST_BYTES)?);
        }
        if state == BatchState::NotAdmitted {
            BATCH_STATE.set(BatchState::Admitted);
        }
        Ok(Self { remaining_bytes: MAX_REQUEST_BYTES })
    }

    /// The lease that an item of this size keeps for as long as it lives.
    pub fn spend(&mut self, bytes: usize) -> Result<Lease> {
        self.remaining_bytes = self.remaining_bytes.checked_sub(bytes).ok_or_else(|| {
            let limit = ByteSize(MAX_REQUEST_BYTES as u64);
            let reason = format!(
                "once resized for the model, the chat's images and recordings take over {limit}; \
                 send fewer, or lower `max_edge`"
            );
            Error::argument("messages", reason)
        })?;
        if BATCH_STATE.get() != BatchState::NotInBatch {
            return Ok(MEDIA_BYTES.take(bytes));
        }
        let reason = "other requests' images and recordings have taken the room for them; try again";
        MEDIA_BYTES.try_take(bytes).ok_or_else(|| Error::OutOfMemory(reason.into()))
    }
}

/// Runs `prepare` for requests that are submitted together. None of them frees its media until all are prepared, so only
/// the first that has any waits for room, and the batch's size is left to its caller.
pub fn as_one_batch<T>(prepare: impl FnOnce() -> T) -> T {
    BATCH_STATE.set(BatchState::NotAdmitted);
    let prepared = prepare();
    BATCH_STATE.set(BatchState::NotInBatch);
    prepared
}

/// Runs `download` once few other downloads are running. Meanwhile another task has its place in the preprocessing pool.
pub fn with_download_permit<T>(download: impl FnOnce() -> Result<T>) -> Result<T> {
    let _permit = DOWNLOADS.wait_for(1)?;
    preprocess::block_in_place(download)
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// The budget belongs to the process, so its tests take turns.
    static SERIAL: Mutex<()> = Mutex::new(());

    /// Whether a new request would have to wait for room. Its caller has left, so a wait ends in an error.
    fn must_wait() -> bool {
        let (_, caller) = flume::bounded(0);
        cancel::on_behalf_of(Some(caller), MediaAllowance::wait).is_err()
    }

    #[test]
    fn requests_wait_for_room_and_none_passes_the_limits() {
        let _serial = SERIAL.lock();
        let [mut first, mut second, mut third] = [(); 3].map(|()| MediaAllowance::wait().unwrap());
        let _half = first.spend(64 << 20).unwrap();
        assert!(!must_wait());
        let small = second.spend(1).unwrap();
        assert!(must_wait());
        assert!(matches!(third.spend(128 << 20), Err(Error::OutOfMemory(_))));

        let other_half = first.spend(64 << 20).unwrap();
        assert!(first.spend(1).is_err_and(|error| error.to_string().contains("over 128 MiB")));
        drop((small, other_half));
        assert!(!must_wait());
    }

    #[test]
    fn a_batch_never_waits_for_its_own_media() {
        let _serial = SERIAL.lock();
        let largest = || MediaAllowance::wait()?.spend(MAX_REQUEST_BYTES);
        let (_, gone) = flume::bounded(0);
        let batch = cancel::on_behalf_of(Some(gone), || as_one_batch(|| [(); 3].map(|()| largest())));
        assert!(batch.iter().all(Result::is_ok));
        assert!(must_wait());
    }
}
