//! The coarse operations that models are made of, and the only place that names a backend.
//!
//! Activations are Burn tensors of `[tokens, width]`. Weights and the cache are kept in whatever form
//! the backend's kernels want.

mod check;
mod cpu;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
pub(crate) mod gpu;
mod kernels;
mod plain;

use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor, TensorData};
pub(crate) use check::check_kernels;
use hanzo_engine_kernels::{Activation, CacheType, DType, Source, Span};
pub(crate) use kernels::Kernels;

use crate::step::Step;
use crate::{Error, Result};

/// The weights of the RMS norms of query and key heads, and their epsilon.
pub(crate) type HeadNorms = ([Tensor<1>; 2], f32);

pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// Loads layers that take the same input.
    fn matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>>;

    /// An empty cache for one attention layer.
    fn kv_cache(&self, kind: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache>;

    /// Normalizes each run of `weight`'s length: a whole row, or each head of it.
    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2>;

    /// Returns the sum, and its RMS norm.
    fn add_and_norm(
        &self,
        x: Tensor<2>,
        addend: Tensor<2>,
        weight: Tensor<1>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        let sum = x + addend;
        [sum.clone(), self.rms_norm(sum, weight, epsilon)]
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2>;

    /// Rotates the two halves of each query and key head, after any norms. A token's row of `angles` has the cosines,
    /// then the sines.
    fn rotate(&self, heads: [Tensor<2>; 2], norms: Option<HeadNorms>, angles: Tensor<2>) -> [Tensor<2>; 2];

    /// `activation(x)`, times `factors` if there are any.
    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2>;

    fn upload(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        let shape = [values.len() / width, width];
        Tensor::from_data(TensorData::new(values, shape), (&self.device(), burn::tensor::DType::F32))
    }

    /// The values, row after row.
    fn download(&self, x: Tensor<2>) -> Result<Vec<f32>> {
        x.into_data()
            .try_into_vec()
            .map_err(|error| Error::Internal(format!("cannot read a tensor: {error:?}")))
    }

    /// The best logits of each row, or all of them if that is as quick.
    fn download_best(&self, logits: Tensor<2>) -> Result<Outputs> {
        let [_, row_len] = logits.dims();
        Ok(Outputs { values: self.download(logits)?, tokens: Vec::new(), row_len })
    }

    fn replayer(&self) -> Option<Box<dyn Replayer>> {
        None
    }
}

impl dyn Backend + '_ {
    fn normalize_heads(&self, [queries, keys]: [Tensor<2>; 2], norms: Option<HeadNorms>) -> [Tensor<2>; 2] {
        let Some(([first, second], epsilon)) = norms else { return [queries, keys] };
        [self.rms_norm(queries, first, epsilon), self.rms_norm(keys, second, epsilon)]
    }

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

    /// The same of what `backend.activate` gives, which need not be stored on the way.
    fn multiply_activated(
        &self,
        backend: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        self.multiply(backend.activate(activation, x, factors))
    }

    /// Rows of the first matrix.
    fn rows(&self, rows: &[u32]) -> Tensor<2>;
}

pub(crate) trait KvCache: Send {
    fn page_bytes(&self) -> usize;

    fn max_pages(&self) -> usize {
        usize::MAX
    }

    /// Makes the pages below `pages` usable, and perhaps more, up to `limit`. Returns whether the old ones moved.
    fn grow(&mut self, pages: usize, limit: usize) -> Result<bool>;

    /// Stores the spans' keys and values, then attends to all that each token can see.
    fn attend(&mut self, spans: &[Span], qkv: [Tensor<2>; 3], scale: f32, window: Option<usize>)
    -> Tensor<2>;
}

/// The rows that a step gives.
pub(crate) struct Outputs {
    pub values: Vec<f32>,
    /// If the rows have only the best logits, the token of each, in order within its row.
    pub tokens: Vec<u32>,
    pub row_len: usize,
}

impl Outputs {
    /// How many logits such a row has.
    pub const BEST: usize = 64;
}

/// Runs a step through a whole model, given the angles of each of its ropes.
pub(crate) type Forward<'a> = &'a mut dyn FnMut(Vec<Tensor<2>>) -> Option<Tensor<2>>;

/// Repeats a model's recorded steps without running its code.
pub(crate) trait Replayer: Send {
    /// The step must want every token's output, and have no image. `None` means that it should be run as usual.
    fn run(&mut self, step: &Step, angles: Vec<Vec<f32>>, forward: Forward) -> Result<Option<Tensor<2>>>;

    /// Must be called when the cache moves.
    fn forget(&mut self);

    /// How many shapes of step it has recorded.
    fn recorded(&self) -> usize;
}

/// Where each part of a model is.
#[derive(Clone)]
pub(crate) struct Backends {
    /// For all that is outside the layers.
    pub outer: Arc<dyn Backend>,
    pub layers: Vec<Arc<dyn Backend>>,
    pub uses_gpu: bool,
}

impl Backends {
    pub fn of_layer(&self, layer: usize) -> &dyn Backend {
        &**self.layers.get(layer).unwrap_or(&self.outer)
    }

    pub fn is_one(&self) -> bool {
        self.layers.iter().all(|layer| Arc::ptr_eq(layer, &self.outer))
    }
}

/// All use of a model's backends must be inside this.
pub(crate) fn session<T>(uses_gpu: bool, work: impl FnOnce() -> T) -> T {
    if uses_gpu { gpu::session(work) } else { work() }
}

pub(crate) struct OpenGpu {
    pub backend: Arc<dyn Backend>,
    pub name: String,
    pub has_matrix_units: bool,
    pub free_memory: Option<u64>,
}

fn missing_gpu(wanted: crate::Device, found: impl Iterator<Item = crate::Device>) -> Error {
    let (feature, is_built) = match wanted {
        crate::Device::Cuda(_) => ("cuda", cfg!(feature = "cuda")),
        crate::Device::Metal => ("metal", cfg!(feature = "wgpu")),
        _ => ("wgpu", cfg!(feature = "wgpu")),
    };
    let found: String = found.map(|device| format!(", {device}")).collect();
    Error::argument(
        "device",
        match is_built {
            true => format!("there is no {wanted}, or its driver is missing; this machine has cpu{found}"),
            false => format!("{wanted} needs a build with the `{feature}` feature"),
        },
    )
}
