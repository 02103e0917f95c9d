//! What is reported about a machine's GPUs.

use hanzo_engine_core::{Device, Result};

/// A GPU on this machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuInfo {
    /// How to ask for it.
    pub device: Device,
    /// What its driver calls it, or why it cannot be used.
    pub name: Result<String>,
    /// Whether it is only a program on the CPU. [`Device::Auto`] never takes such a one.
    pub is_software: bool,
    /// The bytes that are free, if its driver says.
    pub free_memory: Option<u64>,
}

/// How far one of a device's kernels is from the plain form of its operation.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelCheck {
    /// The kernel and its inputs.
    pub name: String,
    /// The largest difference, over the size of the values.
    pub error: f32,
    /// The most that rounding explains.
    pub bound: f32,
}

impl KernelCheck {
    /// Whether the error is within the bound.
    pub fn passed(&self) -> bool {
        self.error <= self.bound
    }
}
