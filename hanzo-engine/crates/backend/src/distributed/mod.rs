//! Distributed inference: how the ranks that share one model find each other and exchange data.
//!
//! A model is split in one of two ways, as [`Split`] says:
//!
//! - **Tensor parallelism** (vLLM's `tensor_parallel_size`): each rank has a shard of every layer, and the ranks
//!   all-reduce after each attention and feed-forward block.
//! - **Pipeline parallelism** (vLLM's `pipeline_parallel_size`): each rank has a range of whole layers, and passes
//!   its hidden states to the next.
//!
//! Rank 0, the *leader*, runs the scheduler and sends each batch to the others, the *followers*.
//!
//! A [`Cluster`] describes the ranks, and connects them by one of three transports: channels between threads
//! (`local`), TCP (`ring`) or MPI (`mpi`). Each transport only has to provide the `Link` trait. On top of that,
//! [`ProcessGroup`] implements the collectives over a one-way ring, and a `heartbeat` thread watches a second set of
//! links, so that the failure of any rank becomes an error on all of them and never a hang.

mod group;
mod heartbeat;
mod link;
mod local;
#[cfg(feature = "mpi")]
mod mpi;
mod prefetch;
pub(crate) mod rank;
mod ring;

use std::path::Path;
use std::str::FromStr;

pub use group::ProcessGroup;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use ring::RingConfig;

const MAX_RANKS: usize = 256;
const LOCAL_WORLD_SIZE_VARIABLE: &str = "HANZO_ENGINE_LOCAL_WORLD_SIZE";
const NO_NCCL_VARIABLE: &str = "HANZO_ENGINE_NO_NCCL";
const NO_MPI_VARIABLE: &str = "HANZO_ENGINE_NO_MPI";
/// The world size as Open MPI and MPICH name it. Slurm sets `PMI_SIZE` too, even for independent tasks.
const MPI_SIZE_VARIABLES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

/// The processes or GPUs (the ranks) that one model is spread over.
///
/// Rank 0 builds the model and takes its requests. The other ranks follow it.
#[derive(Clone, Debug)]
pub struct Cluster {
    transport: Transport,
    /// `None` leaves the choice to the loader.
    #[doc(hidden)]
    pub split: Option<Split>,
}

#[derive(Clone, Debug)]
enum Transport {
    /// This many ranks, as threads of this process.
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
    /// Tensor parallelism: each rank has a shard of every layer, and all compute at once. Faster on a fast link.
    Tensor,
    /// Pipeline parallelism: each rank has some whole layers, and they compute in turn. Sends far less data.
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
    /// Ranks within this process: one per GPU, starting at the builder's device, or on a CPU one per share of the threads.
    pub fn local(ranks: usize) -> Result<Self> {
        match ranks {
            1..=MAX_RANKS => Ok(Self::new(Transport::Local(ranks))),
            _ => Err(Error::argument("local_world_size", format!("it must be between 1 and {MAX_RANKS}"))),
        }
    }

    /// Makes this process one rank of a TCP ring, which the JSON file `config` describes.
    ///
    /// Unless the ring is on loopback it needs a secret, in the file or in `HANZO_ENGINE_RING_SECRET`.
    pub fn ring(config: impl AsRef<Path>) -> Result<Self> {
        RingConfig::read(config.as_ref()).map(Transport::Ring).map(Self::new)
    }

    /// The processes that `mpirun` started. This needs the `mpi` feature, and can serve only one model per process.
    pub fn mpi() -> Result<Self> {
        #[cfg(feature = "mpi")]
        return mpi::is_leader().map(|is_leader| Self::new(Transport::Mpi { is_leader }));
        #[cfg(not(feature = "mpi"))]
        Err(Error::Unsupported("running under mpirun needs a build with the `mpi` feature".into()))
    }

    /// The cluster that `RING_CONFIG`, `mpirun` or `HANZO_ENGINE_LOCAL_WORLD_SIZE` asks for, if any does.
    ///
    /// The ranks that `mpirun` or Slurm offers are ignored if `HANZO_ENGINE_NO_MPI=1` or `RING_CONFIG` is set.
    /// `HANZO_ENGINE_SPLIT` chooses the split. For local ranks, `HANZO_ENGINE_NO_NCCL=1` forces `layers`.
    pub fn from_env() -> Result<Option<Self>> {
        Self::from_variables(env_var)
    }

    /// [`from_env`](Self::from_env), with the environment given as a function.
    #[doc(hidden)]
    pub fn from_variables(env_var: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_on = |name| match env_var(name).as_deref() {
            None | Some("0") => Ok(false),
            Some("1") => Ok(true),
            Some(_) => Err(Error::argument(name, "it must be 0 or 1")),
        };
        let mpi_launch = if is_on(NO_MPI_VARIABLE)? { None } else { MpiLaunch::detect(&env_var) };
        let local_world_size = env_var(LOCAL_WORLD_SIZE_VARIABLE).filter(|size| size != "1");

        let cluster = match (env_var("RING_CONFIG"), local_world_size, mpi_launch) {
            (None, None, None) => return Ok(None),
            (Some(config), None, _) => Self::ring(config)?,
            (Some(_), Some(_), _) => {
                let reason = format!("use only one of RING_CONFIG and {LOCAL_WORLD_SIZE_VARIABLE}");
                return Err(Error::argument("cluster", reason));
            }
            (None, Some(size), None) => {
                let not_a_number = |_| Error::argument(LOCAL_WORLD_SIZE_VARIABLE, "it must be a number");
                Self::local(size.parse().map_err(not_a_number)?)?
            }
            (None, Some(_), Some(launch)) => {
                return Err(
                    launch.refuse(format!("that cannot be combined with {LOCAL_WORLD_SIZE_VARIABLE}"))
                );
            }
            (None, None, Some(launch)) => Self::mpi().map_err(|error| launch.refuse(error))?,
        };
        let split = if is_on(NO_NCCL_VARIABLE)? && cluster.local_ranks() > 1 {
            Some(Split::Layers)
        } else {
            env_var("HANZO_ENGINE_SPLIT").map(|split| split.parse()).transpose()?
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
        match &self.transport {
            Transport::Local(_) => true,
            Transport::Ring(config) => config.rank == 0,
            #[cfg(feature = "mpi")]
            Transport::Mpi { is_leader } => *is_leader,
        }
    }

    fn new(transport: Transport) -> Self {
        Self { transport, split: None }
    }

    /// The number of ranks that are in this process.
    #[doc(hidden)]
    pub fn local_ranks(&self) -> usize {
        if let Transport::Local(ranks) = self.transport { ranks } else { 1 }
    }

    /// Waits for the other processes, and returns a process group for each rank of this process, in rank order.
    #[doc(hidden)]
    pub fn connect(&self, reporter: &Reporter) -> Result<Vec<ProcessGroup>> {
        let links = match &self.transport {
            Transport::Local(ranks) => local::connect(*ranks),
            Transport::Ring(config) => vec![config.connect(reporter)?],
            #[cfg(feature = "mpi")]
            Transport::Mpi { .. } => vec![mpi::connect()?],
        };
        // A follower's caller leaves only to stop it. A leader's leaves once the model is built, so is not watched.
        let caller = if self.is_leader() { Reporter::default() } else { reporter.clone() };
        links.into_iter().map(|links| ProcessGroup::start(links, caller.clone())).collect()
    }
}

/// The environment variable by which a launcher asks for several MPI ranks.
struct MpiLaunch {
    variable: &'static str,
    world_size: usize,
}

impl MpiLaunch {
    fn detect(env_var: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let read = |variable| Some(Self { variable, world_size: env_var(variable)?.parse().ok()? });
        MPI_SIZE_VARIABLES.into_iter().find_map(read).filter(|launch| launch.world_size > 1)
    }

    fn refuse(&self, reason: impl std::fmt::Display) -> Error {
        let Self { variable, world_size } = self;
        let message = format!(
            "{variable} is {world_size}, which asks for MPI, but {reason}; \
             set {NO_MPI_VARIABLE}=1 for each process to run a whole model"
        );
        Error::argument("cluster", message)
    }
}

/// Reads and trims an environment variable. An empty one counts as unset.
fn env_var(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn spawn_error(error: std::io::Error) -> Error {
    Error::OutOfMemory(format!("cannot start a thread: {error}"))
}
