//! The handshake on a new TCP connection, which identifies both ranks and proves that they share the secret.
//!
//! Each side sends a [`Hello`] with a fresh nonce, and then a keyed hash of both hellos. The secret itself is never
//! sent. Later traffic is neither encrypted nor authenticated.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hanzo_engine_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::RingConfig;
use super::socket::Socket;
use crate::distributed::link::{Link, MAX_CONTROL_BYTES, poll_until};

const TIMEOUT: Duration = Duration::from_secs(3);
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The first frame in each direction. Later releases must keep these fields, so that a mismatch can be reported.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    version: String,
    pub rank: usize,
    world_size: usize,
    nonce: [u8; 16],
}

/// Returns the connection and the peer's hello. Fails unless the peer is a rank that knows our secret.
pub(super) fn handshake(stream: TcpStream, config: &RingConfig) -> io::Result<(Socket, Hello)> {
    let mut socket = Socket::new(stream)?;
    let started = Instant::now();
    let mut exchange = |frame: &[u8]| {
        socket.send(frame);
        poll_until(|| {
            if started.elapsed() >= TIMEOUT {
                return Err(ErrorKind::TimedOut.into());
            }
            socket.flush()?;
            socket.receive(MAX_CONTROL_BYTES)
        })
    };

    let mut nonce = [0; 16];
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    let our_hello =
        Hello { version: VERSION.into(), rank: config.rank, world_size: config.world_size, nonce };
    let our_frame = serde_json::to_vec(&our_hello)?;
    let their_frame = exchange(&our_frame)?;
    let their_hello: Hello =
        serde_json::from_slice(&their_frame).map_err(|_| io::Error::other("it is not a rank"))?;

    let key = blake3::derive_key("hanzo-engine ring secret", config.secret.0.as_bytes());
    let proof = |from: &[u8], to: &[u8]| blake3::keyed_hash(&key, &[from, to].concat());
    let their_proof = exchange(proof(&our_frame, &their_frame).as_bytes())?;
    // A peer that echoed our hello could echo our proof too.
    let is_echo = their_hello.nonce == nonce;
    // `blake3::Hash` compares in constant time.
    if proof(&their_frame, &our_frame) != their_proof[..] || is_echo {
        return Err(io::Error::other("its `secret` is not ours"));
    }
    Ok((socket, their_hello))
}

impl Hello {
    /// Checks that the peer runs this release, agrees on the world size, and has a rank that `is_expected` here.
    pub fn check(&self, config: &RingConfig, is_expected: impl Fn(usize) -> bool) -> Result<()> {
        let Self { version, rank, world_size, .. } = self;
        let RingConfig { rank: our_rank, world_size: our_world_size, .. } = config;
        let mismatch = if version != VERSION {
            format!("rank {rank} runs version {version:.40}, and rank {our_rank} runs {VERSION}")
        } else if world_size != our_world_size {
            format!("`world_size` is {world_size} on rank {rank}, and {our_world_size} on rank {our_rank}")
        } else if !is_expected(*rank) {
            format!("rank {our_rank} did not expect rank {rank} there; check each `rank` and `right_port`")
        } else {
            return Ok(());
        };
        Err(Error::Cluster(mismatch))
    }
}
