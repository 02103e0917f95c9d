//! What is reported about a machine's GPUs.

use std::sync::Arc;

use hanzo_engine_core::{Device, Error, Result};

use crate::Backend;

/// A GPU on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The value that selects this GPU.
    pub device: Device,
    /// The name that the driver reports, or the reason why the GPU cannot be used.
    pub name: Result<String>,
    /// Whether this is a software renderer that runs on the CPU. [`Device::Auto`] never chooses one.
    pub is_software: bool,
    /// Free memory in bytes, if the driver reports it.
    pub free_memory: Option<u64>,
}

/// The result of comparing one GPU kernel with the reference implementation of its operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCheck {
    /// Describes the kernel and its inputs.
    pub name: String,
    /// The largest absolute difference, divided by the root mean square of the expected values.
    pub error: f32,
    /// The largest error that rounding can explain.
    pub bound: f32,
    /// The fast kernels that this check was the first to want. All that no check lists ran on portable kernels.
    pub fast_kernels: Vec<FastKernel>,
}

impl KernelCheck {
    /// Whether the error is within the bound.
    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }
}

/// A kernel on tensor cores or integer dot products, which is used only if it agrees with the portable one.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FastKernel {
    /// Describes the kernel.
    pub name: String,
    /// Why a slower kernel is used in its place, if one is.
    pub failure: Option<String>,
}

/// How to open a GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct GpuOptions {
    /// Whether warnings are printed if the host has no `tracing` subscriber.
    pub prints: bool,
    /// Checks and tunes the fast kernels again, instead of trusting the cached results.
    pub rechecks: bool,
    /// For tests: uses no fast kernel.
    pub is_portable: bool,
    /// For tests: keeps buffers of weights and of the cache within this many bytes, where they can be split.
    pub buffer_limit: Option<usize>,
}

/// A GPU that has been opened and has run a kernel.
pub struct OpenGpu {
    pub backend: Arc<dyn Backend>,
    pub name: String,
    /// Whether the backend uses tensor cores, which round their inputs to 16 bits.
    pub has_tensor_cores: bool,
    /// Whether the backend uses integer dot products, which round a few tokens' activations to 8 bits.
    pub has_integer_dot: bool,
    /// Whether what the GPU allocates is taken from the host's memory, as with an integrated GPU.
    pub shares_host_memory: bool,
    /// Free memory in bytes when the GPU was opened, if the driver reports it.
    pub free_memory: Option<u64>,
}

/// The error for a GPU that was requested but is not among the `available` ones.
pub(crate) fn missing_gpu(requested: Device, available: impl Iterator<Item = Device>) -> Error {
    let (feature, is_compiled_in) = match requested {
        Device::Cuda(_) => ("cuda", cfg!(feature = "cuda")),
        Device::Metal => ("metal", cfg!(feature = "wgpu")),
        _ => ("wgpu", cfg!(feature = "wgpu")),
    };
    let reason = if is_compiled_in {
        let gpus: String = available.map(|device| format!(", {device}")).collect();
        format!("there is no {requested}, or its driver is missing; this machine has cpu{gpus}")
    } else {
        format!("{requested} needs a build with the `{feature}` feature")
    };
    Error::argument("device", reason)
}
