//! The coarse operations that models are made of, and the only place that names a backend.
//!
//! Activations are Burn tensors of `[tokens, width]`. Weights and the cache are kept in whatever form
//! the backend's kernels want.

mod cpu;
mod plain;

use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor, TensorData};
use hanzo_engine_kernels::{Activation, DType, Isa, Source, Span};

use crate::{Error, Result};

const KERNELS_VARIABLE: &str = "HANZO_ENGINE_KERNELS";

pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// Loads layers that take the same input.
    fn matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>>;

    /// An empty cache for one attention layer.
    fn kv_cache(&self, dtype: DType, heads: usize, head_dim: usize) -> Box<dyn KvCache>;

    /// Normalizes each run of `weight`'s length: a whole row, or each head of it.
    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2>;

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2>;

    /// Rotates the two halves of each head. A token's row of `angles` has the cosines, then the sines.
    fn rotate(&self, x: Tensor<2>, angles: Tensor<2>) -> Tensor<2>;

    /// `activation(x)`, times `factors` if there are any.
    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2>;

    fn upload(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        let shape = [values.len() / width, width];
        Tensor::from_data(TensorData::new(values, shape), (&self.device(), burn::tensor::DType::F32))
    }
}

impl dyn Backend + '_ {
    /// These rows of a table.
    pub fn gather(&self, table: &Tensor<2>, rows: impl Iterator<Item = usize>) -> Tensor<2> {
        let rows: Vec<_> = rows.map(|row| row as i32).collect();
        let shape = [rows.len()];
        table.clone().select(0, Tensor::<1, Int>::from_data(TensorData::new(rows, shape), &self.device()))
    }
}

pub(crate) struct LinearSource<'a> {
    pub matrix: Source<'a>,
    /// The type to keep the matrix in.
    pub dtype: DType,
    pub bias: Option<&'a [f32]>,
}

pub(crate) trait Matrices: Send + Sync {
    /// `x` times the transpose of each matrix, plus its bias.
    fn multiply(&self, x: Tensor<2>) -> Vec<Tensor<2>>;

    /// Rows of the first matrix.
    fn rows(&self, rows: &[u32]) -> Tensor<2>;
}

pub(crate) trait KvCache: Send {
    fn page_bytes(&self) -> usize;

    /// Makes the pages below `pages` usable.
    fn grow(&mut self, pages: usize) -> Result<()>;

    /// Stores the spans' keys and values, then attends to all that each token can see.
    fn attend(&mut self, spans: &[Span], qkv: [Tensor<2>; 3], scale: f32, window: Option<usize>)
    -> Tensor<2>;
}

/// Which bodies of the operations run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kernels {
    Cpu(Isa),
    /// Burn's own operations on dequantized weights: slow, but an independent check on the others.
    Plain,
}

impl Kernels {
    pub fn available() -> Vec<Self> {
        [Self::Plain].into_iter().chain(Isa::available().into_iter().map(Self::Cpu)).collect()
    }

    /// The fastest, unless the environment names others.
    pub fn choose() -> Result<Self> {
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
        }
    }

    /// The instruction set for work outside the model, such as sampling.
    pub fn isa(self) -> Isa {
        match self {
            Self::Cpu(isa) => isa,
            Self::Plain => Isa::best(),
        }
    }

    pub fn start(self, threads: usize) -> Result<Arc<dyn Backend>> {
        Ok(match self {
            Self::Cpu(isa) => Arc::new(cpu::CpuBackend::new(isa, threads)?),
            Self::Plain => Arc::new(plain::PlainBackend(Device::flex())),
        })
    }
}

/// The values of a float tensor, row after row.
pub(crate) fn download(tensor: Tensor<2>) -> Result<Vec<f32>> {
    tensor
        .into_data()
        .try_into_vec()
        .map_err(|error| Error::Internal(format!("cannot read a tensor: {error:?}")))
}
