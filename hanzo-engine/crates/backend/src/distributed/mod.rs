//! The ranks that share one model: how they find each other, and what they send.

mod group;
mod link;
mod local;
#[cfg(feature = "mpi")]
mod mpi;
mod ring;
mod watch;

use std::path::Path;
use std::str::FromStr;

pub use group::ProcessGroup;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use ring::RingConfig;

const MAX_RANKS: usize = 256;
const LOCAL_VARIABLE: &str = "HANZO_ENGINE_LOCAL_WORLD_SIZE";
const NO_NCCL_VARIABLE: &str = "HANZO_ENGINE_NO_NCCL";
const NO_MPI_VARIABLE: &str = "HANZO_ENGINE_NO_MPI";
/// As Open MPI and MPICH name them. Slurm sets the second too, also for tasks that are meant to work alone.
const MPI_SIZE_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

/// Several processes or GPUs, each of which holds a share of one model. They are its ranks.
///
/// Rank 0 builds the model and takes its requests. The others follow.
#[derive(Clone, Debug)]
pub struct Cluster {
    kind: Kind,
    #[doc(hidden)]
    pub split: Option<Split>,
}

#[derive(Clone, Debug)]
enum Kind {
    Local(usize),
    Ring(RingConfig),
    #[cfg(feature = "mpi")]
    Mpi {
        is_leader: bool,
    },
}

/// How a model is divided among ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Split {
    /// Each has a part of every layer, and all compute at once. This is the faster on a fast link.
    Tensor,
    /// Each has some whole layers, and they compute in turn. This sends far less.
    Layers,
}

impl FromStr for Split {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "tensor" => Ok(Self::Tensor),
            "layers" => Ok(Self::Layers),
            _ => Err(Error::argument("split", "it must be `tensor` or `layers`")),
        }
    }
}

impl Cluster {
    /// Ranks within this process: one for each GPU from the builder's device on, or else shares of its threads.
    pub fn local(ranks: usize) -> Result<Self> {
        match ranks {
            1..=MAX_RANKS => Ok(Self::of(Kind::Local(ranks))),
            _ => Err(Error::argument("local_world_size", format!("it must be between 1 and {MAX_RANKS}"))),
        }
    }

    /// One of a ring of processes that are joined by TCP, as a JSON file describes it.
    ///
    /// Off loopback it needs a secret, in the file or in `HANZO_ENGINE_RING_SECRET`.
    pub fn ring(config: impl AsRef<Path>) -> Result<Self> {
        RingConfig::read(config.as_ref()).map(Kind::Ring).map(Self::of)
    }

    /// One of the processes that `mpirun` started. It needs the `mpi` feature, and can be used for one model.
    pub fn mpi() -> Result<Self> {
        #[cfg(feature = "mpi")]
        return mpi::is_leader().map(|is_leader| Self::of(Kind::Mpi { is_leader }));
        #[cfg(not(feature = "mpi"))]
        Err(Error::Unsupported("running under mpirun needs a build with the `mpi` feature".into()))
    }

    /// The cluster that `RING_CONFIG`, `mpirun` or `HANZO_ENGINE_LOCAL_WORLD_SIZE` asks for, if any does.
    ///
    /// `HANZO_ENGINE_NO_MPI=1` declines the ranks that `mpirun` or Slurm offers, and so does `RING_CONFIG`.
    /// `HANZO_ENGINE_SPLIT` chooses the split, and `HANZO_ENGINE_NO_NCCL=1` stands for `layers` there.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(variable)
    }

    #[doc(hidden)]
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_on = |name| match variable(name).as_deref() {
            None | Some("0") => Ok(false),
            Some("1") => Ok(true),
            Some(_) => Err(Error::argument(name, "it must be 0 or 1")),
        };
        let declines_mpi = is_on(NO_MPI_VARIABLE)?;
        let mpi_size = MPI_SIZE_VARIABLES
            .into_iter()
            .find_map(|name| Some((name, variable(name)?.parse::<usize>().ok()?)))
            .filter(|&(_, size)| size > 1 && !declines_mpi);
        let refuse_mpi = |(name, size), reason: &str| {
            let advice = format!("set {NO_MPI_VARIABLE}=1 for each process to run a whole model");
            Error::argument(
                "cluster",
                format!("{name} is {size}, which asks for MPI, but {reason}; {advice}"),
            )
        };
        let local_ranks = variable(LOCAL_VARIABLE).filter(|count| count != "1");

        let cluster = match (variable("RING_CONFIG"), local_ranks, mpi_size) {
            (None, None, None) => return Ok(None),
            (Some(config), None, _) => Self::ring(config)?,
            (Some(_), Some(_), _) => {
                let reason = format!("use only one of RING_CONFIG and {LOCAL_VARIABLE}");
                return Err(Error::argument("cluster", reason));
            }
            (None, Some(count), None) => Self::local(
                count.parse().map_err(|_| Error::argument(LOCAL_VARIABLE, "it must be a number"))?,
            )?,
            (None, Some(_), Some(size)) => {
                return Err(refuse_mpi(size, &format!("that cannot be combined with {LOCAL_VARIABLE}")));
            }
            (None, None, Some(size)) => Self::mpi().map_err(|error| refuse_mpi(size, &error.to_string()))?,
        };
        let split = if is_on(NO_NCCL_VARIABLE)? && cluster.local_ranks() > 1 {
            Some(Split::Layers)
        } else {
            variable("HANZO_ENGINE_SPLIT").map(|split| split.parse()).transpose()?
        };
        Ok(Some(Self { split, ..cluster }))
    }

    /// Chooses the split. The default is `Tensor`, except among one process's GPUs without NCCL.
    #[must_use]
    pub fn with_split(self, split: Split) -> Self {
        Self { split: Some(split), ..self }
    }

    /// Whether this process has rank 0.
    pub fn is_leader(&self) -> bool {
        match &self.kind {
            Kind::Local(_) => true,
            Kind::Ring(config) => config.rank == 0,
            #[cfg(feature = "mpi")]
            Kind::Mpi { is_leader } => *is_leader,
        }
    }

    fn of(kind: Kind) -> Self {
        Self { kind, split: None }
    }

    /// How many of its ranks are in this process.
    #[doc(hidden)]
    pub fn local_ranks(&self) -> usize {
        if let Kind::Local(ranks) = self.kind { ranks } else { 1 }
    }

    /// Waits for the other processes, and returns this one's ranks in order.
    #[doc(hidden)]
    pub fn connect(&self, monitor: &Reporter) -> Result<Vec<ProcessGroup>> {
        let links = match &self.kind {
            Kind::Local(ranks) => local::connect(*ranks),
            Kind::Ring(config) => vec![config.connect(monitor)?],
            #[cfg(feature = "mpi")]
            Kind::Mpi { .. } => vec![mpi::connect()?],
        };
        // A leader's caller leaves once the model is built, and a follower's only to stop it.
        let caller = if self.is_leader() { Reporter::default() } else { monitor.clone() };
        links.into_iter().map(|links| ProcessGroup::start(links, caller.clone())).collect()
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}
