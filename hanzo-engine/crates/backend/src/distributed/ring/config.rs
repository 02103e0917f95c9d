//! The JSON file that describes one rank of a TCP ring, and the rules for when a ring needs a secret.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::file::read_text;
use serde::Deserialize;

use crate::distributed::{Cluster, MAX_RANKS, Transport, env_var};

const SECRET_VARIABLE: &str = "HANZO_ENGINE_RING_SECRET";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(in crate::distributed) struct RingConfig {
    pub rank: usize,
    pub world_size: usize,
    /// The leader's host. The leader itself may leave it out.
    pub master_ip: Option<String>,
    /// The port on which the leader accepts heartbeat links.
    pub master_port: u16,
    /// The port on which this rank accepts the previous rank.
    pub port: u16,
    /// The next rank's host. The default is this machine.
    pub right_ip: Option<String>,
    /// The next rank's `port`.
    pub right_port: u16,
    #[serde(default)]
    pub secret: Secret,
}

/// Is empty if there is no secret. `Debug` does not show it.
#[derive(Clone, Default, Deserialize)]
pub(in crate::distributed) struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret")
    }
}

impl RingConfig {
    pub fn read(path: &Path) -> Result<Self> {
        let mut config: Self =
            serde_json::from_str(&read_text(path)?).map_err(|error| Error::file(path, error))?;
        config.validate().map_err(|reason| Error::file(path, reason))?;
        if !config.has_secret() {
            config.secret = Secret(env_var(SECRET_VARIABLE).unwrap_or_default());
        }
        if !config.has_secret() {
            config.require_loopback()?;
        }
        Ok(config)
    }

    fn has_secret(&self) -> bool {
        !self.secret.0.is_empty()
    }

    fn validate(&self) -> Result<(), String> {
        if !(1..=MAX_RANKS).contains(&self.world_size) {
            Err(format!("`world_size` must be between 1 and {MAX_RANKS}"))
        } else if self.rank >= self.world_size {
            Err("`rank` must be less than `world_size`".into())
        } else if [self.master_port, self.port, self.right_port].contains(&0) {
            Err("a port cannot be 0".into())
        } else if self.rank > 0 && self.master_ip.is_none() {
            Err("every rank but 0 needs `master_ip`".into())
        } else {
            Ok(())
        }
    }

    /// Whoever joins a ring sees its prompts and can change its answers, so only loopback may go without a secret.
    fn require_loopback(&self) -> Result<()> {
        // As `right_ip`, `0.0.0.0` means this machine. As `master_ip` it also asks to listen on every interface.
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

    /// The address to bind: every interface if there is a secret and the leader is not on loopback, or else loopback.
    pub(super) fn listening_address(&self, port: u16) -> SocketAddr {
        let leader = self.master_ip.as_deref().and_then(|host| (host, port).to_socket_addrs().ok()?.min());
        match leader {
            Some(leader) if leader.ip().is_loopback() => leader,
            _ if !self.has_secret() => (Ipv4Addr::LOCALHOST, port).into(),
            Some(SocketAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED, port).into(),
            _ => (Ipv4Addr::UNSPECIFIED, port).into(),
        }
    }
}

/// Judges `host` by its text alone, since DNS could give another answer by the time that the host is dialled.
fn is_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Cluster {
    /// For tests: the address on which this rank of a ring would listen. `None` for other clusters.
    #[doc(hidden)]
    pub fn listening_address(&self) -> Option<SocketAddr> {
        match &self.transport {
            Transport::Ring(config) => Some(config.listening_address(config.port)),
            _ => None,
        }
    }
}
