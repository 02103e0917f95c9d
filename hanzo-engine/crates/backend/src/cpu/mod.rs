//! The operations on our SIMD kernels, which work directly on the memory of Burn's CPU tensors.

mod state;

use std::ops::Range;
use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{Device, Tensor};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, CacheType, Cpu, Isa, Matrix, PagedKvCache, PagedLatentCache};
use state::Kept;

use crate::{
    Backend, GroupedMatrices, GroupedSource, HeadNorms, KvCache, LatentCache, LinearSource, Matrices,
    StateSlots,
};

#[derive(Clone)]
pub(super) struct CpuBackend(Arc<Cpu>);

impl CpuBackend {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        let cpu = Cpu::new(isa, threads)
            .map_err(|error| Error::argument("threads", format!("cannot start {threads}: {error}")))?;
        keep_activations_on_the_heap();
        Ok(Self(Arc::new(cpu)))
    }

    fn packed<'a>(
        &self,
        layers: impl Iterator<Item = (std::io::Result<Matrix>, Option<&'a [f32]>)>,
    ) -> Result<Packed> {
        let matrices = layers
            .map(|(matrix, bias)| Ok(bias.into_iter().fold(matrix?, Matrix::with_bias)))
            .collect::<std::io::Result<_>>();
        let matrices =
            matrices.map_err(|error| Error::OutOfMemory(format!("{error}; use a smaller quantization")))?;
        Ok(Packed { backend: self.clone(), matrices })
    }
}

/// glibc gives freed memory back to the system once there is twice as much as the largest block it has
/// seen freed, so each layer would fault its activations in again. This shows it a block near its limit.
fn keep_activations_on_the_heap() {
    if cfg!(target_env = "gnu") {
        drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
    }
}

/// A tensor as a slice. Nothing is copied unless it is a strided view, or is written while shared.
struct Floats(FloatTensor<Flex>);

impl Floats {
    fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        Self(tensor.try_into_primitive::<Flex>().expect("the tensor is on the CPU").to_contiguous())
    }

    fn get(&self) -> &[f32] {
        self.0.as_slice().expect("activations are contiguous f32")
    }

    fn get_mut(&mut self) -> &mut [f32] {
        let len = self.0.layout().num_elements();
        &mut self.0.storage_mut()[..len]
    }

    fn into_tensor(self) -> Tensor<2> {
        Tensor::from_primitive::<Flex>(self.0)
    }
}

impl Backend for CpuBackend {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        Ok(Box::new(
            self.packed(layers.iter().map(|layer| (self.0.pack(&[layer.matrix], layer.dtype), layer.bias)))?,
        ))
    }

    fn load_grouped(&self, stacks: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        let pack = |stack: &GroupedSource| match &stack.mapped {
            Some(mapped) => Ok(self.0.mapped_matrix(mapped.clone(), stack.dtype, stack.matrices[0].columns)),
            None => self.0.pack(&stack.matrices, stack.dtype),
        };
        Ok(Box::new(self.packed(stacks.iter().map(|stack| (pack(stack), stack.bias)))?))
    }

    fn new_kv_cache(&self, kind: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(Kept(self.clone(), PagedKvCache::new(kind, heads, head_dim)))
    }

    fn new_latent_cache(&self, kind: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(Kept(self.clone(), PagedLatentCache::new(kind, width)))
    }

    fn new_state_slots(&self, len: usize) -> Box<dyn StateSlots> {
        Box::new(Kept(self.clone(), hanzo_engine_cpu::StateSlots::new(len)))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, width] = x.dims();
        self.upload(self.0.rms_norm(Floats::of(x).get(), Floats::of(weight).get(), epsilon), width)
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let ([_, width], [weight, bias]) = (x.dims(), [weight, bias].map(Floats::of));
        self.upload(self.0.layer_norm(Floats::of(x).get(), weight.get(), bias.get(), epsilon), width)
    }

    fn apply_rope(
        &self,
        heads: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        angles: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let angles = Floats::of(angles);
        <dyn Backend>::normalize_heads(self, heads, norms).map(|x| {
            let ([_, width], mut x) = (x.dims(), Floats::of(x));
            self.0.rope(x.get_mut(), width, angles.get(), head_dim);
            x.into_tensor()
        })
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2> {
        let mut x = Floats::of(x);
        self.0.activate(activation, x.get_mut(), factors.map(Floats::of).as_ref().map(Floats::get));
        x.into_tensor()
    }

    fn weighted_sum(&self, x: Tensor<2>, weights: Vec<f32>, count: usize) -> Tensor<2> {
        let [_, width] = x.dims();
        self.upload(self.0.weighted_sum(Floats::of(x).get(), &weights, count), width)
    }

    fn gather_padded(&self, table: &Tensor<2>, rows: &[u32]) -> Tensor<2> {
        let [_, width] = table.dims();
        self.upload(self.0.gather_rows(Floats::of(table.clone()).get(), width, rows), width)
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let mut x = Floats::of(x);
        self.0.hadamard(x.get_mut(), Floats::of(signs).get(), block, is_inverse);
        x.into_tensor()
    }
}

struct Packed {
    backend: CpuBackend,
    matrices: Vec<Matrix>,
}

impl Packed {
    fn tensors(&self, outputs: Vec<Vec<f32>>) -> Vec<Tensor<2>> {
        outputs
            .into_iter()
            .zip(&self.matrices)
            .map(|(values, matrix)| self.backend.upload(values, matrix.rows()))
            .collect()
    }
}

impl GroupedMatrices for Packed {
    fn grouped_matmul(&self, x: Tensor<2>, choices: &[u32]) -> Vec<Tensor<2>> {
        self.tensors(self.backend.0.grouped_gemm(Floats::of(x).get(), choices, &self.matrices))
    }
}

impl Matrices for Packed {
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.tensors(self.backend.0.matmul(Floats::of(x).get(), &self.matrices))
    }

    fn gather_rows(&self, rows: &[u32]) -> Tensor<2> {
        let matrix = &self.matrices[0];
        let mut values = vec![0.0; rows.len() * matrix.columns()];
        for (&row, values) in rows.iter().zip(values.chunks_exact_mut(matrix.columns())) {
            matrix.read_row(row as usize, values);
        }
        self.backend.upload(values, matrix.columns())
    }

    fn prefetch(&self, bytes: Range<usize>) {
        self.backend.0.prefetch_weights(&self.matrices, bytes);
    }
}
