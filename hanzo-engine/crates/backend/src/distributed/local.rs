//! Ranks that are threads of one process.

use std::io;

use flume::{Receiver, Sender, TryRecvError};

use super::link::{Link, Links, Neighbours};

struct Channel(Sender<Vec<u8>>, Receiver<Vec<u8>>);

impl Link for Channel {
    fn send(&mut self, frame: &[u8]) {
        // If the other rank has gone, its pulse says so.
        let _ = self.0.send(frame.to_vec());
    }

    fn flush(&mut self) -> io::Result<bool> {
        Ok(true)
    }

    fn receive(&mut self, _: usize) -> io::Result<Option<Vec<u8>>> {
        match self.1.try_recv() {
            Err(TryRecvError::Disconnected) => Err(io::ErrorKind::UnexpectedEof.into()),
            frame => Ok(frame.ok()),
        }
    }
}

fn both_ends() -> (Box<dyn Link>, Box<dyn Link>) {
    let (there, back) = (flume::unbounded(), flume::unbounded());
    (Box::new(Channel(there.0, back.1)), Box::new(Channel(back.0, there.1)))
}

pub(super) fn connect(size: usize) -> Vec<Links> {
    let (nexts, mut previous): (Vec<_>, Vec<_>) = (0..size).map(|_| both_ends()).unzip();
    previous.rotate_right(1);
    let place = |(rank, (previous, next))| Links {
        rank,
        size,
        ring: Neighbours { previous, next },
        pulses: Vec::new(),
        finish: None,
    };
    let mut all = Vec::from_iter(previous.into_iter().zip(nexts).enumerate().map(place));
    for rank in 1..size {
        let (leaders, own) = both_ends();
        all[0].pulses.push((rank, leaders));
        all[rank].pulses.push((0, own));
    }
    all
}
