//! Notices a rank that has died or gone silent, on a thread of its own, since a step can take any time.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use hanzo_engine_core::reporter::Reporter;

use super::link::{Link, MAX_NOTE_BYTES};

const BEAT: Duration = Duration::from_millis(100);
/// The beats that a rank may miss: five seconds' worth. Counting them forgives a pause of our own.
const MAX_MISSED: u32 = 50;
/// How long the other ranks get to learn the verdict.
pub(super) const FAREWELL: Duration = Duration::from_secs(1);
/// A beat is empty, and any other note is the reason for a failure.
const ENDED: &[u8] = b"\0";

#[derive(Clone, PartialEq)]
pub(super) enum Verdict {
    /// The leader has no more work.
    Ended,
    Failed(String),
}

struct Peer {
    rank: usize,
    link: Box<dyn Link>,
    missed: u32,
}

impl Peer {
    fn listen(&mut self) -> Option<Verdict> {
        self.missed += 1;
        loop {
            return match self.link.flush().and_then(|_| self.link.receive(MAX_NOTE_BYTES)) {
                Ok(Some(note)) if note.is_empty() => {
                    self.missed = 0;
                    continue;
                }
                Ok(Some(note)) if note == ENDED => Some(Verdict::Ended),
                Ok(Some(reason)) => Some(Verdict::Failed(String::from_utf8_lossy(&reason).into())),
                Ok(None) if self.missed < MAX_MISSED => None,
                Ok(None) => Some(Verdict::Failed(format!("rank {} has been silent for 5 s", self.rank))),
                Err(error) => Some(Verdict::Failed(format!("rank {} has gone: {error}", self.rank))),
            };
        }
    }

    fn tell(&mut self, note: &[u8]) {
        self.link.send(note);
        // The next `listen` finds the same fault.
        let _ = self.link.flush();
    }
}

/// Runs until there is a verdict, which it passes on.
pub(super) fn watch(
    rank: usize,
    pulses: Vec<(usize, Box<dyn Link>)>,
    verdict: &OnceLock<Verdict>,
    caller: &Reporter,
) {
    let mut peers = Vec::from_iter(pulses.into_iter().map(|(rank, link)| Peer { rank, link, missed: 0 }));
    let mut informed = None;
    while verdict.get().is_none() {
        if let Some((peer, heard)) = peers.iter_mut().find_map(|peer| Some((peer.rank, peer.listen()?))) {
            informed = Some(peer);
            let _ = verdict.set(heard);
        } else if caller.check_cancelled().is_err() {
            let _ = verdict.set(Verdict::Failed(format!("rank {rank} was stopped")));
        } else {
            peers.iter_mut().for_each(|peer| peer.tell(&[]));
            std::thread::park_timeout(BEAT);
        }
    }
    let note = match verdict.get() {
        Some(Verdict::Failed(reason)) => &reason.as_bytes()[..reason.floor_char_boundary(MAX_NOTE_BYTES)],
        _ => ENDED,
    };
    peers.iter_mut().for_each(|peer| peer.tell(note));
    // Closing a socket that has unread beats would reset it, and the note might be lost.
    let told = Instant::now();
    peers.retain(|peer| Some(peer.rank) != informed);
    while !peers.is_empty() && told.elapsed() < FAREWELL {
        std::thread::sleep(BEAT / 4);
        peers.retain_mut(|peer| peer.listen().is_none());
    }
}
