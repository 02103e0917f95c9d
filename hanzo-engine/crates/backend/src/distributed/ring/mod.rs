//! The TCP transport. It connects in two stages:
//!
//! 1. Rendezvous. Each follower dials the leader, and that connection becomes its heartbeat link. Once all have
//!    come, the leader sends each an empty frame.
//! 2. Closing the ring. Each rank dials the next rank, while it accepts the previous one.

mod config;
mod handshake;
mod socket;

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

pub(super) use config::RingConfig;
use handshake::handshake;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};

use super::link::{Link, Links, MAX_CONTROL_BYTES, PeerLink, RingLinks, poll_until};
use super::spawn_error;

/// The time that the user has to start all the ranks.
const RENDEZVOUS_TIMEOUT: Duration = Duration::from_secs(600);
/// Closing the ring is quick, since after the rendezvous every rank is already listening.
const RING_TIMEOUT: Duration = Duration::from_secs(8);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Ends a wait when its time is up, or when the caller has cancelled the load.
#[derive(Clone, Copy)]
struct Deadline<'a> {
    time: Instant,
    reporter: &'a Reporter,
}

impl<'a> Deadline<'a> {
    fn after(timeout: Duration, reporter: &'a Reporter) -> Self {
        Self { time: Instant::now() + timeout, reporter }
    }

    fn check(self, timeout_message: impl FnOnce() -> String) -> Result<()> {
        self.reporter.check_cancelled()?;
        if Instant::now() < self.time { Ok(()) } else { Err(Error::Cluster(timeout_message())) }
    }
}

impl RingConfig {
    /// Waits for all the other ranks, and connects to them.
    pub(super) fn connect(&self, reporter: &Reporter) -> Result<Links> {
        let Self { rank, world_size, .. } = *self;
        let ring_listener = self.listen(self.port)?;
        reporter.info(format_args!("rank {rank} of {world_size} is waiting for the others"));
        let deadline = Deadline::after(RENDEZVOUS_TIMEOUT, reporter);
        let heartbeats =
            if rank == 0 { self.accept_followers(deadline)? } else { vec![self.join_leader(deadline)?] };
        let ring = self.close_ring(&ring_listener, Deadline::after(RING_TIMEOUT, reporter))?;
        Ok(Links { rank, world_size, ring, heartbeats, finalize: None })
    }

    /// The leader's half of the rendezvous.
    fn accept_followers(&self, deadline: Deadline) -> Result<Vec<PeerLink>> {
        let listener = self.listen(self.master_port)?;
        let mut followers = Vec::<PeerLink>::new();
        while followers.len() + 1 < self.world_size {
            let is_missing = |rank| {
                (1..self.world_size).contains(&rank) && followers.iter().all(|follower| follower.rank != rank)
            };
            followers.push(self.accept(&listener, is_missing, deadline)?);
        }
        for PeerLink { rank, link } in &mut followers {
            link.send(&[]);
            link.flush().map_err(|error| Error::Cluster(format!("rank {rank} has gone: {error}")))?;
        }
        Ok(followers)
    }

    /// A follower's half of the rendezvous.
    fn join_leader(&self, deadline: Deadline) -> Result<PeerLink> {
        let mut link = self.dial(self.master_ip.as_deref(), self.master_port, 0, deadline)?;
        poll_until(|| {
            deadline.check(|| "some ranks never came".into())?;
            link.receive(MAX_CONTROL_BYTES)
                .map_err(|error| Error::Cluster(format!("rank 0 has gone: {error}")))
        })?;
        Ok(PeerLink { rank: 0, link })
    }

    /// Accepts on a second thread while it dials, since a handshake needs both of its ranks to take part.
    fn close_ring(&self, listener: &TcpListener, deadline: Deadline) -> Result<RingLinks> {
        let next_rank = (self.rank + 1) % self.world_size;
        let is_previous_rank = |rank| (rank + 1) % self.world_size == self.rank;
        std::thread::scope(|scope| {
            let accept = || self.accept(listener, is_previous_rank, deadline);
            let accepting = std::thread::Builder::new().spawn_scoped(scope, accept).map_err(spawn_error)?;
            let next = self.dial(self.right_ip.as_deref(), self.right_port, next_rank, deadline)?;
            let previous = accepting.join().map_err(|_| Error::Internal("a handshake panicked".into()))??;
            Ok(RingLinks { previous: previous.link, next })
        })
    }

    fn listen(&self, port: u16) -> Result<TcpListener> {
        let address = self.listening_address(port);
        let cannot_listen = |error| Error::Cluster(format!("cannot listen on {address}: {error}"));
        let listener = TcpListener::bind(address).map_err(cannot_listen)?;
        listener.set_nonblocking(true).map_err(cannot_listen)?;
        Ok(listener)
    }

    /// Waits for a rank to connect. A connection that fails the handshake is dropped, and does not end the wait.
    fn accept(
        &self,
        listener: &TcpListener,
        is_expected: impl Fn(usize) -> bool,
        deadline: Deadline,
    ) -> Result<PeerLink> {
        let timeout_message = || {
            let missing: Vec<_> = (0..self.world_size).filter(|&rank| is_expected(rank)).collect();
            format!("the ranks {missing:?} did not connect to rank {}", self.rank)
        };
        let (socket, hello) = poll_until::<_, Error>(|| {
            deadline.check(timeout_message)?;
            let Ok((stream, address)) = listener.accept() else { return Ok(None) };
            let outcome = handshake(stream, self);
            if let Err(error) = &outcome {
                deadline.reporter.warn(format_args!("{address} is turned away: {error}"));
            }
            Ok(outcome.ok())
        })?;
        hello.check(self, is_expected)?;
        Ok(PeerLink { rank: hello.rank, link: Box::new(socket) })
    }

    /// Connects to `rank`, retrying until it listens.
    fn dial(&self, host: Option<&str>, port: u16, rank: usize, deadline: Deadline) -> Result<Box<dyn Link>> {
        let host = host.filter(|host| *host != "0.0.0.0").unwrap_or("127.0.0.1");
        let describe = |error| format!("cannot join rank {rank} at {host}:{port}: {error}");
        loop {
            let error = match connect_to_any_address(host, port) {
                Ok(stream) => match handshake(stream, self) {
                    Ok((socket, hello)) => {
                        hello.check(self, |peer| peer == rank)?;
                        return Ok(Box::new(socket));
                    }
                    // The peer may have been busy with another connection's handshake.
                    Err(error) if error.kind() == ErrorKind::TimedOut => error,
                    Err(error) => return Err(Error::Cluster(describe(error))),
                },
                Err(error) => error,
            };
            deadline.check(|| describe(error))?;
            std::thread::sleep(RETRY_INTERVAL);
        }
    }
}

/// `TcpStream::connect` with a timeout for each of the host's addresses.
fn connect_to_any_address(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last_error = ErrorKind::AddrNotAvailable.into();
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => return Ok(stream),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
