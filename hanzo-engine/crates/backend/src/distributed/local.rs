//! The transport for ranks that are threads of one process: each link is a pair of channels.

use std::io;

use flume::{Receiver, Sender, TryRecvError};

use super::link::{Link, Links, PeerLink, RingLinks};

struct ChannelLink {
    sender: Sender<Vec<u8>>,
    receiver: Receiver<Vec<u8>>,
}

impl Link for ChannelLink {
    fn send(&mut self, frame: &[u8]) {
        // If the other rank has gone, the heartbeat thread reports it.
        let _ = self.sender.send(frame.to_vec());
    }

    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn receive(&mut self, _limit: usize) -> io::Result<Option<Vec<u8>>> {
        match self.receiver.try_recv() {
            Ok(frame) => Ok(Some(frame)),
            Err(TryRecvError::Empty) => Ok(None),
            Err(TryRecvError::Disconnected) => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

/// Creates the two ends of a link.
fn link_pair() -> (Box<dyn Link>, Box<dyn Link>) {
    let (to_second, from_first) = flume::unbounded();
    let (to_first, from_second) = flume::unbounded();
    let first = ChannelLink { sender: to_second, receiver: from_second };
    let second = ChannelLink { sender: to_first, receiver: from_first };
    (Box::new(first), Box::new(second))
}

/// Creates the links of all ranks, in rank order.
pub(super) fn connect(world_size: usize) -> Vec<Links> {
    let (to_next, mut from_previous): (Vec<_>, Vec<_>) = (0..world_size).map(|_| link_pair()).unzip();
    // The far end of rank `i`'s outgoing link goes to rank `i + 1`.
    from_previous.rotate_right(1);
    let mut ranks = Vec::new();
    for (rank, (previous, next)) in from_previous.into_iter().zip(to_next).enumerate() {
        let ring = RingLinks { previous, next };
        ranks.push(Links { rank, world_size, ring, heartbeats: Vec::new(), finalize: None });
    }
    for follower in 1..world_size {
        let (leader_end, follower_end) = link_pair();
        ranks[0].heartbeats.push(PeerLink { rank: follower, link: leader_end });
        ranks[follower].heartbeats.push(PeerLink { rank: 0, link: follower_end });
    }
    ranks
}
