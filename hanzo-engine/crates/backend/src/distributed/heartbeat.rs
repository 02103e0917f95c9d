//! Failure detection: notices a rank that has died or gone silent, and tells all the others.
//!
//! A forward pass can take any amount of time, so a timeout on the collectives would not do. Instead each rank has a
//! thread that exchanges heartbeats with the leader. When a rank stops, for any reason, it sends that reason in
//! place of a heartbeat, and the leader relays it.
//!
//! An empty frame is a heartbeat, a single zero byte is a clean shutdown, and any other frame is the text of a failure.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use hanzo_engine_core::reporter::Reporter;

use super::link::{Link, MAX_CONTROL_BYTES, PeerLink};

const INTERVAL: Duration = Duration::from_millis(100);
/// Five seconds' worth of heartbeats. They are counted, not timed, so that a pause of this process blames no peer.
const MAX_MISSED: u32 = 50;
/// How long the other ranks are given to learn why the cluster stopped.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(1);

const HEARTBEAT_FRAME: &[u8] = b"";
const SHUTDOWN_FRAME: &[u8] = b"\0";

/// Why a cluster has stopped.
#[derive(Clone, PartialEq)]
pub(super) enum StopReason {
    /// The leader has no more work.
    Shutdown,
    Failed(String),
}

impl StopReason {
    fn as_frame(&self) -> &[u8] {
        match self {
            Self::Shutdown => SHUTDOWN_FRAME,
            Self::Failed(reason) => &reason.as_bytes()[..reason.floor_char_boundary(MAX_CONTROL_BYTES)],
        }
    }
}

struct Peer {
    rank: usize,
    link: Box<dyn Link>,
    /// The number of polls since its last heartbeat.
    missed: u32,
}

impl Peer {
    /// Reads all that the peer has sent. Returns a reason to stop if it sent one, has gone, or has been silent too long.
    fn poll(&mut self) -> Option<StopReason> {
        self.missed += 1;
        let failure = loop {
            match self.link.flush().and_then(|_| self.link.receive(MAX_CONTROL_BYTES)) {
                Ok(Some(frame)) if frame == HEARTBEAT_FRAME => self.missed = 0,
                Ok(Some(frame)) if frame == SHUTDOWN_FRAME => return Some(StopReason::Shutdown),
                Ok(Some(reason)) => break String::from_utf8_lossy(&reason).into(),
                Ok(None) if self.missed < MAX_MISSED => return None,
                Ok(None) => break format!("rank {} has been silent for 5 s", self.rank),
                Err(error) => break format!("rank {} has gone: {error}", self.rank),
            }
        };
        Some(StopReason::Failed(failure))
    }

    fn send(&mut self, frame: &[u8]) {
        self.link.send(frame);
        // If this fails, the next `poll` meets the same error.
        let _ = self.link.flush();
    }
}

/// The heartbeat thread. It runs until `stop_reason` is set, here or by another thread, and then tells the peers.
///
/// The rank also fails if `caller` is cancelled.
pub(super) fn run(rank: usize, links: Vec<PeerLink>, stop_reason: &OnceLock<StopReason>, caller: &Reporter) {
    let mut peers: Vec<_> =
        links.into_iter().map(|PeerLink { rank, link }| Peer { rank, link, missed: 0 }).collect();
    let mut stopped_peer = None;
    let reason = loop {
        if let Some(reason) = stop_reason.get() {
            break reason;
        }
        if let Some((peer, reason)) = peers.iter_mut().find_map(|peer| Some((peer.rank, peer.poll()?))) {
            stopped_peer = Some(peer);
            let _ = stop_reason.set(reason);
        } else if caller.check_cancelled().is_err() {
            let _ = stop_reason.set(StopReason::Failed(format!("rank {rank} was stopped")));
        } else {
            for peer in &mut peers {
                peer.send(HEARTBEAT_FRAME);
            }
            std::thread::park_timeout(INTERVAL);
        }
    };
    for peer in &mut peers {
        peer.send(reason.as_frame());
    }

    // Closing a socket that has unread heartbeats resets it, which could lose the reason. So keep reading until the
    // remaining peers have stopped too.
    let sent_at = Instant::now();
    peers.retain(|peer| Some(peer.rank) != stopped_peer);
    while !peers.is_empty() && sent_at.elapsed() < GRACE_PERIOD {
        std::thread::sleep(INTERVAL / 4);
        peers.retain_mut(|peer| peer.poll().is_none());
    }
}
