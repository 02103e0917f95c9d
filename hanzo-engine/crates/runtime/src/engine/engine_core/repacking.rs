//! Repacks the weights that the model started without waiting for.
//!
//! Until a matrix is repacked, the CPU multiplies it straight from its file, with the same bits but more slowly.
//! The engine's own thread has the work done, a slice at a time on all the compute threads. So it never competes with a
//! step for the cores, and it ends when the engine does. An idle engine repacks without a pause. A busy one spends a fixed
//! share of its time, which only steps with outputs earn, so that no first token waits.

use std::time::{Duration, Instant};

use flume::RecvTimeoutError;

use super::{EngineCore, Requests};
use crate::engine::Job;

/// For each second of steps, a busy engine repacks for this long.
const BUSY_SHARE: f64 = 0.25;
/// An idle engine first waits this long. A request often follows the load at once, and needs the cores to be prepared.
const IDLE_DELAY: Duration = Duration::from_millis(50);

impl EngineCore {
    /// Waits for a request, and repacks meanwhile. `None` once the queue closes.
    pub(super) fn repack_until_request(&mut self, requests: &Requests) -> Option<Vec<Job>> {
        self.repacking_seconds_due = 0.0;
        let mut delay = IDLE_DELAY;
        while self.stats.bytes_to_repack > 0 {
            match requests.recv_timeout(delay) {
                Err(RecvTimeoutError::Timeout) => self.repack_slice(),
                received => return received.ok(),
            }
            delay = Duration::ZERO;
        }
        requests.recv().ok()
    }

    pub(super) fn earn_repacking_time(&mut self, step: Duration) {
        self.repacking_seconds_due += BUSY_SHARE * step.as_secs_f64();
    }

    /// Spends the time that steps have earned. It stops early if a request arrives or the queue closes.
    pub(super) fn repack_between_steps(&mut self, requests: &Requests) {
        while self.stats.bytes_to_repack > 0
            && self.repacking_seconds_due > 0.0
            && !requests.is_disconnected()
        {
            let started = Instant::now();
            self.repack_slice();
            self.repacking_seconds_due -= started.elapsed().as_secs_f64();
            if !requests.is_empty() {
                return;
            }
        }
    }

    fn repack_slice(&mut self) {
        self.runner.repack_slice();
        self.stats.bytes_to_repack = self.runner.bytes_to_repack();
        self.publish_stats();
    }
}
