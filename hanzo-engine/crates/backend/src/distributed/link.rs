//! What every way of joining ranks comes down to.

use std::io;
use std::time::{Duration, Instant};

/// A step's activations must fit.
pub(super) const MAX_FRAME_BYTES: usize = 1 << 30;
/// For greetings, and for the reason that a rank gives when it fails.
pub(super) const MAX_NOTE_BYTES: usize = 2048;

/// Ranks wait for each other several times in a layer, and waking from sleep takes longer than most of those waits.
const SPIN: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(5);

/// Carries frames between two ranks, in order. No method waits.
pub(super) trait Link: Send {
    fn send(&mut self, frame: &[u8]);

    /// Returns whether all that was sent has left.
    fn flush(&mut self) -> io::Result<bool>;

    /// The next frame, if all of it has come. One of over `limit` bytes is an error.
    fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>>;
}

/// One rank's place among the others.
pub(super) struct Links {
    pub rank: usize,
    pub size: usize,
    pub ring: Neighbours,
    /// For signs of life: the leader has one to each other rank, and they have one to it.
    pub pulses: Vec<(usize, Box<dyn Link>)>,
    /// Is called last, if no rank has failed.
    pub finish: Option<Box<dyn FnOnce() + Send>>,
}

/// Frames go round one way.
pub(super) struct Neighbours {
    pub previous: Box<dyn Link>,
    pub next: Box<dyn Link>,
}

pub(super) fn within_limit(len: usize, limit: usize) -> io::Result<usize> {
    match len <= limit {
        true => Ok(len),
        false => Err(io::Error::other(format!("a frame of {len} bytes is over the limit of {limit}"))),
    }
}

/// Tries until there is an outcome. Its naps grow with the wait, so they add little to it.
pub(super) fn wait_for<T, E>(mut attempt: impl FnMut() -> Result<Option<T>, E>) -> Result<T, E> {
    let started = Instant::now();
    loop {
        if let Some(outcome) = attempt()? {
            return Ok(outcome);
        }
        match started.elapsed() {
            waited if waited < SPIN => std::thread::yield_now(),
            waited => std::thread::sleep(LONGEST_NAP.min(waited / 32)),
        }
    }
}
