//! The coarse operations that models are made of, and the only place that names a backend.
//!
//! Activations are Burn tensors of `[tokens, width]`. Weights and the cache are kept in whatever form
//! the backend's kernels want.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod ahead;
mod check;
mod cpu;
pub mod distributed;
#[cfg_attr(not(feature = "gpu"), path = "no_gpu.rs")]
pub mod gpu;
mod info;
mod kernels;
mod memory;
mod plain;
mod rank;
mod state;

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::{Device, Int, Tensor, TensorData};
pub use check::check_kernels;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, CacheType, DType, MappedBytes, MatrixSource};
pub use info::{GpuInfo, KernelCheck};
pub use kernels::Kernels;
pub use memory::{CrossAttentionKv, contiguous_block_table, non_causal_spans};
pub use rank::Rank;
pub use state::{CacheStore, KvCache, LatentCache, StateSlots};

/// The weights of the RMS norms of query and key heads, and their epsilon.
pub type HeadNorms = ([Tensor<1>; 2], f32);

pub trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// Loads layers that take the same input.
    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>>;

    /// Loads stacks of layers that take the same input.
    fn load_grouped(&self, stacks: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>>;

    /// An empty cache for one attention layer.
    fn new_kv_cache(&self, kind: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache>;

    /// An empty cache with one row of `width` for each position.
    fn new_latent_cache(&self, kind: CacheType, width: usize) -> Box<dyn LatentCache>;

    /// Room for recurrent states of `len` floats.
    fn new_state_slots(&self, len: usize) -> Box<dyn StateSlots>;

    /// Normalizes each run of `weight`'s length: a whole row, or each head of it.
    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2>;

    /// Returns the sum, and its RMS norm.
    fn add_rms_norm(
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

    /// Rotates the start of each query and key head, after any norms. A token's row of `angles` is as long as that
    /// part, and has the cosines for its two halves, then the sines.
    fn apply_rope(
        &self,
        heads: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        angles: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2];

    /// `activation(x)`, times `factors` if there are any.
    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2>;

    /// Sums each `count` rows of `x`, each times its own weight.
    fn weighted_sum(&self, x: Tensor<2>, weights: Vec<f32>, count: usize) -> Tensor<2>;

    /// The orthonormal Walsh-Hadamard transform of each `block` values. Each row is first multiplied by `signs`,
    /// or afterwards if this is the inverse.
    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2>;

    /// These rows of a table. One that is past its end is zeros, which is how convolutions are padded.
    fn gather_padded(&self, table: &Tensor<2>, rows: &[u32]) -> Tensor<2> {
        let len = table.dims()[0] as u32;
        let inside = Vec::from_iter(rows.iter().map(|&row| if row < len { row as i32 } else { 0 }));
        let inside = Tensor::<1, Int>::from_data(TensorData::new(inside, [rows.len()]), &self.device());
        table.clone().select(0, inside)
            * self.upload(rows.iter().map(|&row| f32::from(row < len)).collect(), 1)
    }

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
    fn download_top_k(&self, logits: Tensor<2>) -> Result<BatchOutput> {
        let [_, row_len] = logits.dims();
        Ok(BatchOutput { values: self.download(logits)?, token_ids: Vec::new(), row_len })
    }

    fn cuda_graph_runner(&self) -> Option<Box<dyn CudaGraphRunner>> {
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

pub struct LinearSource<'a> {
    pub matrix: MatrixSource<'a>,
    /// The type to keep the matrix in.
    pub dtype: DType,
    pub bias: Option<&'a [f32]>,
}

/// Layers of one shape, such as a mixture's experts.
pub struct GroupedSource<'a> {
    pub matrices: Vec<MatrixSource<'a>>,
    pub dtype: DType,
    /// Each layer's in turn.
    pub bias: Option<&'a [f32]>,
    /// The same matrices, if they are to be left in their files. Only our CPU kernels can do that.
    pub mapped: Option<Vec<MappedBytes>>,
}

impl GroupedSource<'_> {
    fn layers(&self) -> Vec<LinearSource<'_>> {
        let (rows, dtype) = (self.matrices[0].rows(), self.dtype);
        let bias = |index: usize| self.bias.map(|all| &all[index * rows..][..rows]);
        self.matrices
            .iter()
            .enumerate()
            .map(|(index, &matrix)| LinearSource { matrix, dtype, bias: bias(index) })
            .collect()
    }
}

pub trait GroupedMatrices: Send + Sync {
    /// For each stack, a row for each of `choices`: that layer of a row of `x`. The rows have equal shares of them, in order.
    fn grouped_matmul(&self, x: Tensor<2>, choices: &[u32]) -> Vec<Tensor<2>>;
}

pub trait Matrices: Send + Sync {
    /// `x` times the transpose of each matrix, plus its bias.
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>>;

    /// The same of what `backend.activate` gives, which need not be stored on the way.
    fn activate_and_matmul(
        &self,
        backend: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        self.matmul(backend.activate(activation, x, factors))
    }

    /// Rows of the first matrix.
    fn gather_rows(&self, rows: &[u32]) -> Tensor<2>;

    /// Brings these of their bytes into the processor's cache, if it is the processor that will read them.
    fn prefetch(&self, _bytes: Range<usize>) {}
}

/// The rows that a step gives.
pub struct BatchOutput {
    pub values: Vec<f32>,
    /// If the rows have only the best logits, the token of each, in order within its row.
    pub token_ids: Vec<u32>,
    pub row_len: usize,
}

impl BatchOutput {
    /// How many logits such a row has.
    pub const TOP_K: usize = 64;
}

/// Runs a step through a whole model, given the angles of each of its ropes.
pub type ForwardFn<'a> = &'a mut dyn FnMut(Vec<Tensor<2>>) -> Option<Tensor<2>>;

/// Repeats a model's recorded steps without running its code.
pub trait CudaGraphRunner: Send {
    /// The step must want every token's output, and have no image. `None` means that it should be run as usual.
    fn run(&mut self, step: &Batch, angles: Vec<Vec<f32>>, forward: ForwardFn) -> Result<Option<Tensor<2>>>;

    /// Must be called when the cache moves.
    fn clear(&mut self);

    /// How many shapes of step it has recorded.
    fn graph_count(&self) -> usize;
}

/// Where each part of a model is.
#[derive(Clone)]
pub struct Backends {
    /// For all that is outside the layers.
    pub main: Arc<dyn Backend>,
    pub layers: Vec<Arc<dyn Backend>>,
    pub uses_gpu: bool,
    /// The experts of the layers before this one stay in their files.
    pub mmap_expert_layers: usize,
    /// For the matrices that are not with their layers.
    pub tensor_overrides: Vec<(hanzo_engine_core::Device, Arc<dyn Backend>)>,
    /// `None` if all of the model is here.
    pub rank: Option<Arc<Rank>>,
}

impl Backends {
    pub fn single(backend: &Arc<dyn Backend>, uses_gpu: bool) -> Self {
        Self {
            main: Arc::clone(backend),
            layers: Vec::new(),
            uses_gpu,
            mmap_expert_layers: 0,
            tensor_overrides: Vec::new(),
            rank: None,
        }
    }

    pub fn for_device(&self, device: hanzo_engine_core::Device) -> Option<&Arc<dyn Backend>> {
        self.tensor_overrides.iter().find(|(own, _)| *own == device).map(|(_, backend)| backend)
    }

    pub fn for_layer(&self, layer: usize) -> &Arc<dyn Backend> {
        self.layers.get(layer).unwrap_or(&self.main)
    }

    pub fn has_layer(&self, layer: usize) -> bool {
        self.rank.as_ref().is_none_or(|rank| rank.layers.contains(&layer))
    }

    pub fn is_follower(&self) -> bool {
        self.rank.as_ref().is_some_and(|rank| !rank.is_leader())
    }

    pub fn is_single_device(&self) -> bool {
        self.rank.is_none()
            && self
                .layers
                .iter()
                .chain(self.tensor_overrides.iter().map(|(_, backend)| backend))
                .all(|layer| Arc::ptr_eq(layer, &self.main))
    }
}

/// All use of a model's backends must be inside this.
pub fn session<T>(uses_gpu: bool, work: impl FnOnce() -> T) -> T {
    if uses_gpu { gpu::with_stream(work) } else { work() }
}

pub struct OpenGpu {
    pub backend: Arc<dyn Backend>,
    pub name: String,
    pub has_tensor_cores: bool,
    pub free_memory: Option<u64>,
}

fn missing_gpu(
    wanted: hanzo_engine_core::Device,
    found: impl Iterator<Item = hanzo_engine_core::Device>,
) -> Error {
    let (feature, is_built) = match wanted {
        hanzo_engine_core::Device::Cuda(_) => ("cuda", cfg!(feature = "cuda")),
        hanzo_engine_core::Device::Metal => ("metal", cfg!(feature = "wgpu")),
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
