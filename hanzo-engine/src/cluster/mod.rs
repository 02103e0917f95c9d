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

pub(crate) use group::Group;
use ring::RingConfig;

use crate::monitor::Monitor;
use crate::{Error, Result};

const MAX_RANKS: usize = 256;
const LOCAL_VARIABLE: &str = "HANZO_ENGINE_LOCAL_WORLD_SIZE";
const NO_NCCL_VARIABLE: &str = "HANZO_ENGINE_NO_NCCL";
/// As Open MPI and MPICH name them.
const MPI_SIZE_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

/// Several processes or GPUs, each of which holds a share of one model. They are its ranks.
///
/// Rank 0 [builds](crate::Builder::build) the model and takes its requests. The others [follow](crate::Builder::follow).
#[derive(Clone, Debug)]
pub struct Cluster {
    kind: Kind,
    pub(crate) split: Option<Split>,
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
    /// `HANZO_ENGINE_SPLIT` chooses its split, and `HANZO_ENGINE_NO_NCCL=1` stands for `layers` there.
    pub fn from_env() -> Result<Option<Self>> {
        let is_several = |count: &String| count != "1";
        let local = variable(LOCAL_VARIABLE).filter(is_several).map(|count| {
            let count = count.parse().map_err(|_| Error::argument(LOCAL_VARIABLE, "it must be a number"));
            count.and_then(Self::local)
        });
        let mpi = MPI_SIZE_VARIABLES.into_iter().find_map(variable).filter(is_several).map(|_| Self::mpi());
        let mut asked = [variable("RING_CONFIG").map(Self::ring), mpi, local].into_iter().flatten();
        let Some(cluster) = asked.next().transpose()? else { return Ok(None) };
        if asked.next().is_some() {
            let reason = format!("use only one of RING_CONFIG, mpirun and {LOCAL_VARIABLE}");
            return Err(Error::argument("cluster", reason));
        }
        let split = match variable(NO_NCCL_VARIABLE).as_deref() {
            Some("1") if cluster.local_ranks() > 1 => Some(Split::Layers),
            None | Some("0" | "1") => {
                variable("HANZO_ENGINE_SPLIT").map(|split| split.parse()).transpose()?
            }
            Some(_) => return Err(Error::argument(NO_NCCL_VARIABLE, "it must be 0 or 1")),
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
    pub(crate) fn local_ranks(&self) -> usize {
        if let Kind::Local(ranks) = self.kind { ranks } else { 1 }
    }

    /// Waits for the other processes, and returns this one's ranks in order.
    pub(crate) fn join(&self, monitor: &Monitor) -> Result<Vec<Group>> {
        let links = match &self.kind {
            Kind::Local(ranks) => local::connect(*ranks),
            Kind::Ring(config) => vec![config.connect(monitor)?],
            #[cfg(feature = "mpi")]
            Kind::Mpi { .. } => vec![mpi::connect()?],
        };
        // A leader's caller leaves once the model is built, and a follower's only to stop it.
        let caller = if self.is_leader() { Monitor::default() } else { monitor.clone() };
        links.into_iter().map(|links| Group::start(links, caller.clone())).collect()
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}
