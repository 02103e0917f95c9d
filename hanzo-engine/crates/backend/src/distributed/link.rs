//! The interface that every transport provides: non-blocking links that carry frames of bytes.

use std::io;
use std::time::{Duration, Instant};

/// The limit for frames on the ring. One batch's activations must fit.
pub(super) const MAX_FRAME_BYTES: usize = 1 << 30;
/// The limit for control frames: handshakes, and the reason that a failing rank gives.
pub(super) const MAX_CONTROL_BYTES: usize = 2048;

/// Ranks wait for each other several times per layer, and waking from sleep takes longer than most of those waits.
const SPIN_TIME: Duration = Duration::from_millis(2);
const MAX_SLEEP: Duration = Duration::from_millis(5);

/// Carries frames between two ranks, in order. No method blocks.
pub(super) trait Link: Send {
    /// Queues a frame. Call [`flush`](Self::flush) until it has been sent.
    fn send(&mut self, frame: &[u8]);

    /// Sends as much as it can, and returns whether the queue is empty.
    fn flush(&mut self) -> io::Result<bool>;

    /// Returns the next frame, if all of it has arrived. A frame of over `limit` bytes is an error.
    fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>>;
}

/// A link, with the rank at its other end.
pub(super) struct PeerLink {
    pub rank: usize,
    pub link: Box<dyn Link>,
}

/// One rank's two links in the ring. Frames travel one way: from `previous`, and to `next`.
pub(super) struct RingLinks {
    pub previous: Box<dyn Link>,
    pub next: Box<dyn Link>,
}

/// All the connections of one rank, as a transport sets them up.
pub(super) struct Links {
    pub rank: usize,
    pub world_size: usize,
    pub ring: RingLinks,
    /// The heartbeat links, which form a star: the leader has one to each follower, and a follower one to the leader.
    pub heartbeats: Vec<PeerLink>,
    /// Shuts the transport down. It is called last, and only if no rank has failed.
    pub finalize: Option<Box<dyn FnOnce() + Send>>,
}

pub(super) fn check_frame_len(len: usize, limit: usize) -> io::Result<()> {
    if len > limit {
        return Err(io::Error::other(format!("a frame of {len} bytes is over the limit of {limit}")));
    }
    Ok(())
}

/// Calls `poll` until it gives a value or an error.
///
/// It spins at first, and then sleeps for a small fraction of the time waited so far, which adds little latency.
pub(super) fn poll_until<T, E>(mut poll: impl FnMut() -> Result<Option<T>, E>) -> Result<T, E> {
    let started = Instant::now();
    loop {
        if let Some(value) = poll()? {
            return Ok(value);
        }
        let waited = started.elapsed();
        if waited < SPIN_TIME {
            std::thread::yield_now();
        } else {
            std::thread::sleep(MAX_SLEEP.min(waited / 32));
        }
    }
}
