//! Ranks that `mpirun` started.

use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;

use hanzo_engine_core::{Error, Result};
use mpi::Threading;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};

use super::link::{Link, Links, Neighbours, within_limit};

const RANK_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK"];
const RING_TAG: i32 = 1;
const PULSE_TAG: i32 = 2;

pub(super) fn is_leader() -> Result<bool> {
    let rank = RANK_VARIABLES.into_iter().find_map(super::variable);
    rank.map(|rank| rank == "0")
        .ok_or_else(|| Error::argument("cluster", "mpirun did not start this process"))
}

pub(super) fn connect() -> Result<Links> {
    let ((started, outcome), (finish, finishing)) = (flume::bounded(1), flume::bounded(1));
    // MPI must be finalized by the thread that started it.
    let keep = move || {
        let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Multiple) else {
            let _ = started.send(Err("MPI has been used in this process already, and cannot start twice"));
            return;
        };
        // Finalizing waits for every rank, so it is left out if one has failed.
        let universe = ManuallyDrop::new(universe);
        let is_fit = threading == Threading::Multiple;
        let _ = started.send(is_fit.then_some(()).ok_or("this MPI library lacks MPI_THREAD_MULTIPLE"));
        if finishing.recv().is_ok() {
            drop(ManuallyDrop::into_inner(universe));
        }
    };
    let keeper = std::thread::Builder::new()
        .name("hanzo-mpi".into())
        .spawn(keep)
        .map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
    outcome.recv().unwrap_or(Err("MPI did not start")).map_err(|reason| Error::Cluster(reason.into()))?;

    let world = SimpleCommunicator::world();
    let (rank, size) = (world.rank() as usize, world.size() as usize);
    let link = |peer: usize, tag| -> Box<dyn Link> {
        Box::new(Peer { rank: (peer % size) as i32, tag, sending: VecDeque::new(), receiving: None })
    };
    Ok(Links {
        rank,
        size,
        ring: Neighbours { previous: link(rank + size - 1, RING_TAG), next: link(rank + 1, RING_TAG) },
        pulses: if rank == 0 { 1..size } else { 0..1 }.map(|peer| (peer, link(peer, PULSE_TAG))).collect(),
        finish: Some(Box::new(move || {
            let _ = finish.send(());
            let _ = keeper.join();
        })),
    })
}

struct Peer {
    rank: i32,
    tag: i32,
    sending: VecDeque<Transfer>,
    receiving: Option<Transfer>,
}

/// If it is dropped unfinished, its buffer is leaked, since MPI may still use it.
struct Transfer {
    request: ManuallyDrop<Request<'static, [u8]>>,
    buffer: *mut [u8],
}

// SAFETY: it owns its buffer, and with MPI_THREAD_MULTIPLE any thread may complete a request.
unsafe impl Send for Transfer {}

impl Transfer {
    fn start(buffer: Vec<u8>, start: impl FnOnce(&'static mut [u8]) -> Request<'static, [u8]>) -> Self {
        let buffer = Box::into_raw(buffer.into_boxed_slice());
        // SAFETY: nothing else has the buffer, and it is freed only once the request has completed.
        Self { request: ManuallyDrop::new(start(unsafe { &mut *buffer })), buffer }
    }

    fn finish(self) -> Result<Vec<u8>, Self> {
        match ManuallyDrop::into_inner(self.request).test() {
            // SAFETY: the pointer came from a box, and the request that borrowed it is gone.
            Ok(_) => Ok(unsafe { Box::from_raw(self.buffer) }.into_vec()),
            Err(request) => Err(Self { request: ManuallyDrop::new(request), buffer: self.buffer }),
        }
    }
}

impl Link for Peer {
    fn send(&mut self, frame: &[u8]) {
        let world = SimpleCommunicator::world();
        let peer = world.process_at_rank(self.rank);
        let start = |buffer: &'static mut [u8]| peer.immediate_send_with_tag(StaticScope, &*buffer, self.tag);
        self.sending.push_back(Transfer::start(frame.to_vec(), start));
    }

    fn flush(&mut self) -> io::Result<bool> {
        while let Some(transfer) = self.sending.pop_front() {
            if let Err(unfinished) = transfer.finish() {
                self.sending.push_front(unfinished);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let world = SimpleCommunicator::world();
        let peer = world.process_at_rank(self.rank);
        if self.receiving.is_none()
            && let Some(status) = peer.immediate_probe_with_tag(self.tag)
        {
            let len = within_limit(status.count(u8::equivalent_datatype()) as usize, limit)?;
            let start = |buffer| peer.immediate_receive_into_with_tag(StaticScope, buffer, self.tag);
            self.receiving = Some(Transfer::start(vec![0; len], start));
        }
        let frame = self.receiving.take().map(Transfer::finish).transpose();
        Ok(frame.unwrap_or_else(|unfinished| {
            self.receiving = Some(unfinished);
            None
        }))
    }
}
