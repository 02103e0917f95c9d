//! Where a model runs.

use std::fmt;
use std::str::FromStr;

use crate::{Error, Result};

/// A processor to run on. A GPU needs its Cargo feature: `cuda`, `wgpu` or `metal`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The first real GPU that works, and otherwise the CPU.
    #[default]
    Auto,
    /// The CPU. No GPU is opened.
    Cpu,
    /// An NVIDIA GPU, by CUDA's number.
    Cuda(usize),
    /// A GPU through Vulkan, DirectX 12 or Metal, numbered as [`SystemInfo::gpus`](crate::SystemInfo::gpus) lists them.
    Wgpu(usize),
    /// A Mac's GPU.
    Metal,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let (kind, number) =
            name.split_once(':').map_or((&*name, None), |(kind, number)| (kind, Some(number.parse())));
        match (kind, number.unwrap_or(Ok(0))) {
            ("auto", _) if kind == name => Ok(Self::Auto),
            ("cpu", _) if kind == name => Ok(Self::Cpu),
            ("metal", Ok(0)) => Ok(Self::Metal),
            ("cuda", Ok(number)) => Ok(Self::Cuda(number)),
            ("wgpu", Ok(number)) => Ok(Self::Wgpu(number)),
            _ => Err(Error::argument(
                "device",
                format!("`{text}` is not one of auto, cpu, cuda:N, wgpu:N and metal"),
            )),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Cpu => f.pad("cpu"),
            Self::Cuda(number) => f.pad(&format!("cuda:{number}")),
            Self::Wgpu(number) => f.pad(&format!("wgpu:{number}")),
            Self::Metal => f.pad("metal"),
        }
    }
}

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
