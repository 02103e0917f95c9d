//! Ranks that are joined by TCP. Each dials its right neighbour, and the leader.

mod greeting;
mod socket;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::path::Path;
use std::time::{Duration, Instant};

use greeting::greet;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use serde::Deserialize;
use socket::Socket;

use super::link::{Link, Links, MAX_NOTE_BYTES, Neighbours, wait_for};
use super::{MAX_RANKS, variable};

const SECRET_VARIABLE: &str = "HANZO_ENGINE_RING_SECRET";
/// How long ranks may take to be started.
const GATHERING: Duration = Duration::from_secs(600);
/// Once all have been, each is listening already.
const CLOSING: Duration = Duration::from_secs(8);
const DIAL: Duration = Duration::from_secs(2);
const REDIAL: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RingConfig {
    pub rank: usize,
    world_size: usize,
    master_ip: Option<String>,
    master_port: u16,
    port: u16,
    right_ip: Option<String>,
    right_port: u16,
    #[serde(default)]
    secret: Secret,
}

#[derive(Clone, Default, Deserialize)]
struct Secret(String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

/// A wait that ends when its time is up or its caller has gone.
#[derive(Clone, Copy)]
struct Deadline<'a>(Instant, &'a Reporter);

impl Deadline<'_> {
    fn check(self, what: impl FnOnce() -> String) -> Result<()> {
        self.1.check_cancelled()?;
        if Instant::now() < self.0 { Ok(()) } else { Err(Error::Cluster(what())) }
    }
}

impl RingConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let mut config: Self =
            serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))?;
        if config.secret.0.is_empty() {
            config.secret.0 = variable(SECRET_VARIABLE).unwrap_or_default();
        }
        let fault = if !(1..=MAX_RANKS).contains(&config.world_size) {
            format!("`world_size` must be between 1 and {MAX_RANKS}")
        } else if config.rank >= config.world_size {
            "`rank` must be less than `world_size`".into()
        } else if [config.master_port, config.port, config.right_port].contains(&0) {
            "a port cannot be 0".into()
        } else if config.rank > 0 && config.master_ip.is_none() {
            "every rank but 0 needs `master_ip`".into()
        } else {
            config.check_secret()?;
            return Ok(config);
        };
        Err(Error::file(path, fault))
    }

    /// Whoever joins a ring sees its prompts and can change its answers, so only loopback may go without a secret.
    fn check_secret(&self) -> Result<()> {
        if !self.secret.0.is_empty() {
            return Ok(());
        }
        // `0.0.0.0` is dialled as this machine, but as `master_ip` it also asks to listen on every interface.
        let right_ip = self.right_ip.as_deref().filter(|host| *host != "0.0.0.0");
        for (key, host) in [("master_ip", self.master_ip.as_deref()), ("right_ip", right_ip)] {
            if let Some(host) = host.filter(|host| !is_loopback(host)) {
                let reason = format!(
                    "`{key}` is {host:.100}, and a ring off loopback needs a secret; \
                     set {SECRET_VARIABLE} to the same value on every rank"
                );
                return Err(Error::argument("secret", reason));
            }
        }
        Ok(())
    }

    pub fn connect(&self, monitor: &Reporter) -> Result<Links> {
        let (rank, size, listener) = (self.rank, self.world_size, self.listen(self.port)?);
        monitor.info(format_args!("rank {rank} of {size} is waiting for the others"));
        let gathering = Deadline(Instant::now() + GATHERING, monitor);
        let pulses = if rank == 0 { self.gather(gathering)? } else { vec![(0, self.report(gathering)?)] };

        let closing = Deadline(Instant::now() + CLOSING, monitor);
        let accept = || self.accept(&listener, |other| (other + 1) % size == rank, closing);
        let dial = || self.dial(self.right_ip.as_deref(), self.right_port, (rank + 1) % size, closing);
        let ((_, previous), next) = std::thread::scope(|scope| {
            let accepting = std::thread::Builder::new().spawn_scoped(scope, accept);
            let accepting =
                accepting.map_err(|error| Error::OutOfMemory(format!("cannot start a thread: {error}")))?;
            let next = dial()?;
            Result::Ok((accepting.join().map_err(|_| Error::Internal("a greeting failed".into()))??, next))
        })?;
        Ok(Links { rank, size, ring: Neighbours { previous, next }, pulses, finish: None })
    }

    /// Waits for every other rank, and then tells them all to go on.
    fn gather(&self, deadline: Deadline) -> Result<Vec<(usize, Box<dyn Link>)>> {
        let (listener, mut pulses) = (self.listen(self.master_port)?, Vec::<(usize, Box<dyn Link>)>::new());
        while pulses.len() + 1 < self.world_size {
            let is_new =
                |rank| (1..self.world_size).contains(&rank) && pulses.iter().all(|(known, _)| *known != rank);
            pulses.push(self.accept(&listener, is_new, deadline)?);
        }
        for (rank, link) in &mut pulses {
            link.send(&[]);
            link.flush().map_err(|error| Error::Cluster(format!("rank {rank} has gone: {error}")))?;
        }
        Ok(pulses)
    }

    fn report(&self, deadline: Deadline) -> Result<Box<dyn Link>> {
        let mut link = self.dial(self.master_ip.as_deref(), self.master_port, 0, deadline)?;
        wait_for(|| {
            deadline.check(|| "some ranks never came".into())?;
            link.receive(MAX_NOTE_BYTES).map_err(|error| Error::Cluster(format!("rank 0 has gone: {error}")))
        })?;
        Ok(link)
    }

    /// Every interface is used only with a secret, and only if the leader is not named by a loopback address.
    fn listening_address(&self, port: u16) -> SocketAddr {
        let master = self.master_ip.as_deref().and_then(|host| (host, port).to_socket_addrs().ok()?.min());
        match master {
            Some(master) if master.ip().is_loopback() => master,
            _ if self.secret.0.is_empty() => (Ipv4Addr::LOCALHOST, port).into(),
            Some(SocketAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED, port).into(),
            _ => (Ipv4Addr::UNSPECIFIED, port).into(),
        }
    }

    fn listen(&self, port: u16) -> Result<TcpListener> {
        let address = self.listening_address(port);
        TcpListener::bind(address)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .map_err(|error| Error::Cluster(format!("cannot listen on {address}: {error}")))
    }

    /// Strangers are turned away, and do not end the wait.
    fn accept(
        &self,
        listener: &TcpListener,
        is_expected: impl Fn(usize) -> bool,
        deadline: Deadline,
    ) -> Result<(usize, Box<dyn Link>)> {
        let (socket, hello) = wait_for(|| {
            let awaited = || Vec::from_iter((0..self.world_size).filter(|&rank| is_expected(rank)));
            deadline.check(|| format!("the ranks {:?} did not connect to rank {}", awaited(), self.rank))?;
            let Ok((stream, address)) = listener.accept() else { return Result::Ok(None) };
            let refuse = |error: &_| deadline.1.warn(format_args!("{address} is turned away: {error}"));
            Ok(greet(stream, self).inspect_err(refuse).ok())
        })?;
        hello.check(self, is_expected)?;
        Ok((hello.rank, Box::new(socket)))
    }

    fn dial(&self, host: Option<&str>, port: u16, rank: usize, deadline: Deadline) -> Result<Box<dyn Link>> {
        let host = host.filter(|host| *host != "0.0.0.0").unwrap_or("127.0.0.1");
        let failure = |error| format!("cannot join rank {rank} at {host}:{port}: {error}");
        let (socket, hello): (Socket, _) = loop {
            let attempt = (host, port).to_socket_addrs().and_then(|addresses| {
                let none = Err(std::io::ErrorKind::AddrNotAvailable.into());
                addresses.fold(none, |found, address| {
                    found.or_else(|_| TcpStream::connect_timeout(&address, DIAL))
                })
            });
            match attempt.map(|stream| greet(stream, self)) {
                Ok(Ok(greeted)) => break greeted,
                // It may have been busy with a stranger.
                Ok(Err(error)) if error.kind() != std::io::ErrorKind::TimedOut => {
                    return Err(Error::Cluster(failure(error)));
                }
                Ok(Err(error)) | Err(error) => deadline.check(|| failure(error))?,
            }
            std::thread::sleep(REDIAL);
        };
        hello.check(self, |other| other == rank)?;
        Ok(Box::new(socket))
    }
}

/// Judged by the name alone: what DNS answers now need not be what it answers when the host is dialled.
fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_leader_that_names_no_address_leaves_loopback_only_with_a_secret() {
        let address_with = |secret: &str| {
            let config = json!({"rank": 0, "world_size": 2, "master_port": 1, "port": 2, "right_port": 3, "secret": secret});
            RingConfig::deserialize(config).unwrap().listening_address(2).ip()
        };
        assert!(address_with("").is_loopback());
        assert!(address_with("tide").is_unspecified());
    }
}
