//! What the engine finds on this machine, and the user's account on the Hub.

use hanzo_engine_backend::{GpuInfo, GpuOptions, KernelCheck, Kernels, check_kernels, gpu};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Device, Error, Result, machine};

/// What models would run on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SystemInfo {
    /// The kernels that would be used, such as `avx2`.
    pub kernels: String,
    /// The default number of threads.
    pub threads: usize,
    /// The memory that can be taken without swapping or passing a container's limit, if the system says.
    pub available_memory: Option<u64>,
}

impl SystemInfo {
    /// Looks at the processor, the memory and any container's limits.
    ///
    /// # Errors
    /// If `HANZO_ENGINE_KERNELS` names kernels that cannot run here.
    pub fn detect() -> Result<Self> {
        let kernels = Kernels::from_env()?.name().into();
        Ok(Self {
            kernels,
            threads: machine::default_threads(),
            available_memory: machine::available_memory(),
        })
    }

    /// Opens each GPU that this build can reach.
    pub fn gpus() -> Vec<GpuInfo> {
        gpu::list()
    }

    /// The version of NCCL as `[major, minor, patch]`, if this build has the `nccl` feature and finds the library.
    pub fn nccl_version() -> Option<[u32; 3]> {
        gpu::nccl_version()
    }

    /// Runs each of a GPU's kernels beside the plain form of its operation, which takes some minutes. The fast kernels
    /// are checked and tuned afresh, and the results replace those in the user's cache folder.
    pub fn check_kernels(device: Device) -> Result<Vec<KernelCheck>> {
        let options = GpuOptions { rechecks: true, ..GpuOptions::default() };
        catch_panic(Error::Device, || check_kernels(&gpu::open(device, 1, options)?))
    }
}

/// An account on huggingface.co, which gated and private models need.
#[cfg(feature = "hub")]
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HubAccount {
    /// The user's name.
    pub name: String,
}

#[cfg(feature = "hub")]
impl HubAccount {
    /// Checks a token with the Hub, and saves it where Python's client keeps its own.
    pub async fn log_in(token: impl ToString) -> Result<Self> {
        let token = token.to_string();
        hanzo_engine_core::background::in_background(move || {
            hanzo_engine_formats::account::log_in(&token).map(|name| Self { name })
        })
        .await
    }

    /// The account of `HF_TOKEN` or the saved token. `None` if there is no token that the Hub accepts.
    ///
    /// # Errors
    /// If the Hub cannot be reached.
    pub async fn current() -> Result<Option<Self>> {
        hanzo_engine_core::background::in_background(|| {
            Ok(hanzo_engine_formats::account::whoami(None)?.map(|name| Self { name }))
        })
        .await
    }
}
