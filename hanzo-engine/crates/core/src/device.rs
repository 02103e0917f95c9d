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
    /// A GPU through Vulkan, DirectX 12 or Metal, numbered as `SystemInfo::gpus` lists them.
    Wgpu(usize),
    /// A Mac's GPU.
    Metal,
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase();
        let (kind, number) = match name.split_once(':') {
            Some((kind, number)) => (kind, Some(number.parse())),
            None => (&*name, None),
        };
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
