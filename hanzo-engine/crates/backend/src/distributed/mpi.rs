//! The transport for ranks that `mpirun` started: each link is a peer and a message tag.
//!
//! Only non-blocking point-to-point calls are used, since MPI's own collectives would hang if a rank failed.

use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;

use hanzo_engine_core::{Error, Result};
use mpi::Threading;
use mpi::request::{Request, StaticScope};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Equivalence, Source};

use super::link::{Link, Links, PeerLink, RingLinks, check_frame_len};
use super::{env_var, spawn_error};

const RANK_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_RANK", "PMI_RANK"];
const RING_TAG: i32 = 1;
const HEARTBEAT_TAG: i32 = 2;

/// Reads this process's rank from the launcher's environment, without initializing MPI.
pub(super) fn is_leader() -> Result<bool> {
    match RANK_VARIABLES.into_iter().find_map(env_var) {
        Some(rank) => Ok(rank == "0"),
        None => Err(Error::argument("cluster", "mpirun did not start this process")),
    }
}

pub(super) fn connect() -> Result<Links> {
    let finalize = initialize()?;
    let world = SimpleCommunicator::world();
    let rank = world.rank() as usize;
    let world_size = world.size() as usize;
    let link = |peer: usize, tag| -> Box<dyn Link> {
        Box::new(MpiLink { peer: peer as i32, tag, sending: VecDeque::new(), receiving: None })
    };
    let ring = RingLinks {
        previous: link((rank + world_size - 1) % world_size, RING_TAG),
        next: link((rank + 1) % world_size, RING_TAG),
    };
    let heartbeat_peers = if rank == 0 { 1..world_size } else { 0..1 };
    let heartbeats = heartbeat_peers.map(|rank| PeerLink { rank, link: link(rank, HEARTBEAT_TAG) }).collect();
    Ok(Links { rank, world_size, ring, heartbeats, finalize: Some(finalize) })
}

/// Initializes MPI, and returns the function that finalizes it.
///
/// MPI must be finalized by the thread that initialized it, so a dedicated thread does both.
fn initialize() -> Result<Box<dyn FnOnce() + Send>> {
    let (outcome_sender, outcome) = flume::bounded(1);
    let (finalize_sender, finalize_request) = flume::bounded(1);
    let own_universe = move || {
        let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Multiple) else {
            let _ =
                outcome_sender.send(Err("MPI has been used in this process already, and cannot start twice"));
            return;
        };
        // Dropping the universe finalizes MPI, which waits for every rank. That must not happen if one has failed.
        let universe = ManuallyDrop::new(universe);
        let _ = outcome_sender.send(match threading {
            Threading::Multiple => Ok(()),
            _ => Err("this MPI library lacks MPI_THREAD_MULTIPLE"),
        });
        if finalize_request.recv().is_ok() {
            drop(ManuallyDrop::into_inner(universe));
        }
    };
    let thread =
        std::thread::Builder::new().name("hanzo-mpi".into()).spawn(own_universe).map_err(spawn_error)?;
    outcome.recv().unwrap_or(Err("MPI did not start")).map_err(|reason| Error::Cluster(reason.into()))?;
    Ok(Box::new(move || {
        let _ = finalize_sender.send(());
        let _ = thread.join();
    }))
}

/// A non-blocking send or receive in progress, which owns its buffer.
///
/// If it is dropped before it completes, the buffer is leaked, since MPI may still use it.
struct Transfer {
    request: ManuallyDrop<Request<'static, [u8]>>,
    buffer: *mut [u8],
}

// SAFETY: `buffer` points to a heap allocation that only this value and its request refer to, so it can move to
// another thread with them. `initialize` requires MPI_THREAD_MULTIPLE, under which any thread may complete a request.
unsafe impl Send for Transfer {}

impl Transfer {
    /// `post` must lend the buffer only to the request that it returns.
    fn start(buffer: Vec<u8>, post: impl FnOnce(&'static mut [u8]) -> Request<'static, [u8]>) -> Self {
        let buffer = Box::into_raw(buffer.into_boxed_slice());
        // SAFETY: the pointer comes from a box that was just leaked, so it is valid and nothing else refers to it. It
        // is not used again, or freed, until `try_finish` has seen the request complete.
        let request = post(unsafe { &mut *buffer });
        Self { request: ManuallyDrop::new(request), buffer }
    }

    /// Returns the buffer if the transfer has completed, or else the transfer itself.
    fn try_finish(self) -> Result<Vec<u8>, Self> {
        match ManuallyDrop::into_inner(self.request).test() {
            // SAFETY: the pointer came from `Box::into_raw` in `start`. The request, which held the only borrow of it,
            // has completed and is gone. `self` is consumed, so the box is rebuilt only once.
            Ok(_) => Ok(unsafe { Box::from_raw(self.buffer) }.into_vec()),
            Err(request) => Err(Self { request: ManuallyDrop::new(request), buffer: self.buffer }),
        }
    }
}

struct MpiLink {
    /// The rank at the other end.
    peer: i32,
    tag: i32,
    sending: VecDeque<Transfer>,
    receiving: Option<Transfer>,
}

impl Link for MpiLink {
    fn send(&mut self, frame: &[u8]) {
        let world = SimpleCommunicator::world();
        let peer = world.process_at_rank(self.peer);
        let post = |buffer: &'static mut [u8]| peer.immediate_send_with_tag(StaticScope, &*buffer, self.tag);
        self.sending.push_back(Transfer::start(frame.to_vec(), post));
    }

    fn flush(&mut self) -> io::Result<bool> {
        while let Some(transfer) = self.sending.pop_front() {
            if let Err(unfinished) = transfer.try_finish() {
                self.sending.push_front(unfinished);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn receive(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let world = SimpleCommunicator::world();
        let peer = world.process_at_rank(self.peer);
        if self.receiving.is_none()
            && let Some(status) = peer.immediate_probe_with_tag(self.tag)
        {
            let len = status.count(u8::equivalent_datatype()) as usize;
            check_frame_len(len, limit)?;
            let post = |buffer| peer.immediate_receive_into_with_tag(StaticScope, buffer, self.tag);
            self.receiving = Some(Transfer::start(vec![0; len], post));
        }
        let Some(transfer) = self.receiving.take() else { return Ok(None) };
        match transfer.try_finish() {
            Ok(frame) => Ok(Some(frame)),
            Err(unfinished) => {
                self.receiving = Some(unfinished);
                Ok(None)
            }
        }
    }
}
