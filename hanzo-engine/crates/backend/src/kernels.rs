//! Choosing among the kernels that run on the CPU.

use std::sync::Arc;

use burn::tensor::Device;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Isa;

use crate::{Backend, cpu, plain};

const KERNELS_VARIABLE: &str = "HANZO_ENGINE_KERNELS";

/// Which bodies of the operations run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    Cpu(Isa),
    /// Burn's own operations on dequantized weights: slow, but an independent check on the others.
    Plain,
    /// The same on Burn's ndarray backend.
    #[cfg(feature = "ndarray")]
    NdArray,
}

impl Kernels {
    pub fn available() -> Vec<Self> {
        let plain = [
            Self::Plain,
            #[cfg(feature = "ndarray")]
            Self::NdArray,
        ];
        plain.into_iter().chain(Isa::available().into_iter().map(Self::Cpu)).collect()
    }

    /// With the processor's BF16 products, if it has them.
    pub fn rounding_to_bf16(self) -> Self {
        match self {
            Self::Cpu(isa) => Self::Cpu(isa.with_bf16_dot().unwrap_or(isa)),
            plain => plain,
        }
    }

    /// The fastest, unless the environment names others.
    pub fn from_env() -> Result<Self> {
        let Some(name) = std::env::var_os(KERNELS_VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(Self::Cpu(Isa::best()));
        };
        Self::available().into_iter().find(|kernels| name.eq_ignore_ascii_case(kernels.name())).ok_or_else(
            || {
                let names: Vec<_> = Self::available().into_iter().map(Self::name).collect();
                Error::argument(
                    KERNELS_VARIABLE,
                    format!("on this processor it must be one of {}", names.join(", ")),
                )
            },
        )
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu(isa) => isa.name(),
            Self::Plain => "burn",
            #[cfg(feature = "ndarray")]
            Self::NdArray => "ndarray",
        }
    }

    /// The instruction set for work outside the model, such as sampling.
    pub fn isa(self) -> Isa {
        match self {
            Self::Cpu(isa) => isa,
            _ => Isa::best(),
        }
    }

    pub fn new_backend(self, threads: usize) -> Result<Arc<dyn Backend>> {
        Ok(match self {
            Self::Cpu(isa) => Arc::new(cpu::CpuBackend::new(isa, threads)?),
            Self::Plain => Arc::new(plain::PlainBackend(Device::flex())),
            #[cfg(feature = "ndarray")]
            #[expect(deprecated, reason = "it is kept for those who ask for it")]
            Self::NdArray => Arc::new(plain::PlainBackend(Device::ndarray())),
        })
    }
}
