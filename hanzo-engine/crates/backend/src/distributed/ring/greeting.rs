//! What two ranks say when they connect: who they are, and that they know the secret.

use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use hanzo_engine_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::RingConfig;
use super::socket::Socket;
use crate::distributed::link::{Link, MAX_NOTE_BYTES, wait_for};

const PATIENCE: Duration = Duration::from_secs(3);

/// Later versions must keep these fields, so that they can be told apart from this one.
#[derive(Serialize, Deserialize)]
pub(super) struct Hello {
    version: String,
    pub rank: usize,
    world_size: usize,
    nonce: [u8; 16],
}

/// Fails unless the other end is a rank with our secret. That is proved, and never sent.
pub(super) fn greet(stream: TcpStream, config: &RingConfig) -> io::Result<(Socket, Hello)> {
    let (mut socket, started, mut nonce) = (Socket::new(stream)?, Instant::now(), [0; 16]);
    getrandom::fill(&mut nonce).map_err(io::Error::other)?;
    let mut exchange = |frame: &[u8]| {
        socket.send(frame);
        wait_for(|| match started.elapsed() < PATIENCE {
            true => socket.flush().and_then(|_| socket.receive(MAX_NOTE_BYTES)),
            false => Err(ErrorKind::TimedOut.into()),
        })
    };
    let RingConfig { rank, world_size, .. } = *config;
    let ours =
        serde_json::to_vec(&Hello { version: env!("CARGO_PKG_VERSION").into(), rank, world_size, nonce })?;
    let theirs = exchange(&ours)?;
    let hello: Hello = serde_json::from_slice(&theirs).map_err(|_| io::Error::other("it is not a rank"))?;

    let key = blake3::derive_key("hanzo-engine ring secret", config.secret.0.as_bytes());
    let proof = |from: &[u8], to: &[u8]| blake3::keyed_hash(&key, &[from, to].concat());
    // Whoever echoed our greeting could echo our proof too.
    if proof(&theirs, &ours) != exchange(proof(&ours, &theirs).as_bytes())?[..] || hello.nonce == nonce {
        return Err(io::Error::other("its `secret` is not ours"));
    }
    Ok((socket, hello))
}

impl Hello {
    /// `is_expected` is asked of its rank.
    pub fn check(&self, config: &RingConfig, is_expected: impl Fn(usize) -> bool) -> Result<()> {
        let (Self { version, rank, world_size, .. }, ours) = (self, env!("CARGO_PKG_VERSION"));
        Err(Error::Cluster(if version != ours {
            format!("rank {rank} runs version {version:.40}, and rank {} runs {ours}", config.rank)
        } else if *world_size != config.world_size {
            format!(
                "`world_size` is {world_size} on rank {rank}, and {} on rank {}",
                config.world_size, config.rank
            )
        } else if !is_expected(*rank) {
            format!(
                "rank {} did not expect rank {rank} there; check each `rank` and `right_port`",
                config.rank
            )
        } else {
            return Ok(());
        }))
    }
}
