//! Chooses which backend runs on the CPU: the SIMD kernels for some instruction set, or the reference.

use std::sync::Arc;

use burn::tensor::Device;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Isa;

use crate::Backend;
use crate::cpu::CpuBackend;
use crate::reference::ReferenceBackend;

const KERNELS_VARIABLE: &str = "HANZO_ENGINE_KERNELS";

/// An implementation of [`Backend`] that runs on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernels {
    /// The SIMD kernels for one instruction set.
    Cpu(Isa),
    /// The reference backend: Burn's own operations on dequantized weights. Slow, but independent of the kernels.
    Reference,
    /// The reference backend on Burn's ndarray device.
    #[cfg(feature = "ndarray")]
    NdArray,
}

impl Kernels {
    /// Every implementation that this processor can run.
    pub fn available() -> Vec<Self> {
        let references = [
            Self::Reference,
            #[cfg(feature = "ndarray")]
            Self::NdArray,
        ];
        references.into_iter().chain(Isa::available().into_iter().map(Self::Cpu)).collect()
    }

    /// Switches to the processor's BF16 dot products, if it has them. They are faster, but round activations to BF16.
    pub fn rounding_to_bf16(self) -> Self {
        match self {
            Self::Cpu(isa) => Self::Cpu(isa.with_bf16_dot().unwrap_or(isa)),
            reference => reference,
        }
    }

    /// The implementation that `HANZO_ENGINE_KERNELS` names, or else the fastest.
    pub fn from_env() -> Result<Self> {
        let Some(name) = std::env::var_os(KERNELS_VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(Self::Cpu(Isa::best()));
        };
        let available = Self::available();
        if let Some(&kernels) = available.iter().find(|kernels| name.eq_ignore_ascii_case(kernels.name())) {
            return Ok(kernels);
        }
        let names: Vec<_> = available.into_iter().map(Self::name).collect();
        let reason = format!("on this processor it must be one of {}", names.join(", "));
        Err(Error::argument(KERNELS_VARIABLE, reason))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu(isa) => isa.name(),
            Self::Reference => "burn",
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
            Self::Cpu(isa) => Arc::new(CpuBackend::new(isa, threads)?),
            Self::Reference => Arc::new(ReferenceBackend(Device::flex())),
            #[cfg(feature = "ndarray")]
            #[expect(deprecated, reason = "it is kept for those who ask for it")]
            Self::NdArray => Arc::new(ReferenceBackend(Device::ndarray())),
        })
    }
}
