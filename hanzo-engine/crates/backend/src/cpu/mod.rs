//! The CPU backend. It passes the memory of Burn's CPU tensors straight to the SIMD kernels, as slices.

mod cache;

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{Device, Tensor};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{
    Activation, CacheType, Cpu, EncoderAttentionParams, Isa, LocalAttentionParams, Matrix, PagedKvCache,
    PagedLatentCache, PoolUsage, RelativeBias, TrailingRope,
};

use self::cache::CpuCache;
use crate::ops::apply_qk_norm;
use crate::{
    Backend, ColumnOrder, GroupIds, GroupedMatrices, GroupedSource, HeadNorms, KvCache, LatentCache,
    LinearSource, Matrices, StateSlots,
};

#[derive(Clone)]
pub(crate) struct CpuBackend {
    /// The kernels, with their thread pool.
    cpu: Arc<Cpu>,
}

impl CpuBackend {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        let cpu = Cpu::new(isa, threads)
            .map_err(|error| Error::argument("threads", format!("cannot start {threads}: {error}")))?;
        raise_malloc_trim_threshold();
        Ok(Self { cpu: Arc::new(cpu) })
    }
}

/// Keeps freed activations on the heap, so that each layer does not page-fault them in again.
///
/// glibc returns free memory to the system once there is twice as much as the largest allocation that it has seen
/// freed. Freeing one allocation near the upper limit of that rule raises the threshold for good.
fn raise_malloc_trim_threshold() {
    if cfg!(target_env = "gnu") {
        drop(std::hint::black_box(Vec::<u8>::with_capacity(30 << 20)));
    }
}

fn weights_out_of_memory(error: std::io::Error) -> Error {
    Error::OutOfMemory(format!("{error}; use a smaller quantization"))
}

fn with_optional_bias(matrix: Matrix, bias: Option<&[f32]>) -> Matrix {
    match bias {
        Some(bias) => matrix.with_bias(bias),
        None => matrix,
    }
}

/// A tensor's memory as a slice. Nothing is copied unless the tensor is a strided view, or is written while shared.
struct Contiguous(FloatTensor<Flex>);

impl Contiguous {
    fn new<const D: usize>(tensor: Tensor<D>) -> Self {
        Self(tensor.try_into_primitive::<Flex>().expect("the tensor is on the CPU").to_contiguous())
    }

    fn into_tensor(self) -> Tensor<2> {
        Tensor::from_primitive::<Flex>(self.0)
    }
}

impl Deref for Contiguous {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        self.0.as_slice().expect("activations are contiguous f32")
    }
}

impl DerefMut for Contiguous {
    fn deref_mut(&mut self) -> &mut [f32] {
        let len = self.0.layout().num_elements();
        &mut self.0.storage_mut()[..len]
    }
}

impl Backend for CpuBackend {
    fn device(&self) -> Device {
        Device::flex()
    }

    fn pool_usage(&self) -> PoolUsage {
        self.cpu.pool_usage()
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        let mut matrices = Vec::new();
        for layer in layers {
            let matrix = self.cpu.load(&[layer.matrix], layer.dtype).map_err(weights_out_of_memory)?;
            matrices.push(with_optional_bias(matrix, layer.bias));
        }
        Ok(Box::new(CpuMatrices { backend: self.clone(), matrices }))
    }

    fn load_grouped(&self, layers: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        let mut matrices = Vec::new();
        for layer in layers {
            let matrix = self.cpu.load(&layer.matrices, layer.dtype).map_err(weights_out_of_memory)?;
            matrices.push(with_optional_bias(matrix, layer.bias));
        }
        Ok(Box::new(CpuMatrices { backend: self.clone(), matrices }))
    }

    fn repack_slice(&self) {
        self.cpu.repack_slice();
    }

    fn bytes_to_repack(&self) -> usize {
        self.cpu.bytes_to_repack()
    }

    fn new_kv_cache(&self, cache_type: CacheType, kv_heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(CpuCache::new(self, PagedKvCache::new(cache_type, kv_heads, head_dim)))
    }

    fn new_latent_cache(&self, cache_type: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(CpuCache::new(self, PagedLatentCache::new(cache_type, width)))
    }

    fn new_state_slots(&self, state_len: usize) -> Box<dyn StateSlots> {
        Box::new(CpuCache::new(self, hanzo_engine_cpu::StateSlots::new(state_len)))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.cpu.rms_norm(&Contiguous::new(x), &Contiguous::new(weight), epsilon);
        self.upload(output, width)
    }

    fn add_rms_norm(
        &self,
        x: Tensor<2>,
        residual: Tensor<2>,
        weight: Tensor<1>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        let [_, width] = x.dims();
        let mut sum = Contiguous::new(x);
        let output =
            self.cpu.add_rms_norm(&mut sum, &Contiguous::new(residual), &Contiguous::new(weight), epsilon);
        [sum.into_tensor(), self.upload(output, width)]
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, width] = x.dims();
        let [weight, bias] = [weight, bias].map(Contiguous::new);
        let output = self.cpu.layer_norm(&Contiguous::new(x), &weight, &bias, epsilon);
        self.upload(output, width)
    }

    fn apply_rope(
        &self,
        queries_and_keys: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        cos_sin: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let cos_sin = Contiguous::new(cos_sin);
        apply_qk_norm(self, queries_and_keys, norms).map(|x| {
            let [_, width] = x.dims();
            let mut x = Contiguous::new(x);
            self.cpu.rope(&mut x, width, &cos_sin, head_dim);
            x.into_tensor()
        })
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, multiplier: Option<Tensor<2>>) -> Tensor<2> {
        let mut x = Contiguous::new(x);
        self.cpu.activate(activation, &mut x, multiplier.map(Contiguous::new).as_deref());
        x.into_tensor()
    }

    fn weighted_sum(&self, x: Tensor<2>, weights: Tensor<2>, count: usize) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.cpu.weighted_sum(&Contiguous::new(x), &Contiguous::new(weights), count);
        self.upload(output, width)
    }

    fn gather_padded(&self, table: &Tensor<2>, rows: &[u32]) -> Tensor<2> {
        let [_, width] = table.dims();
        let output = self.cpu.gather_rows(&Contiguous::new(table.clone()), width, rows);
        self.upload(output, width)
    }

    fn permute_columns(&self, x: Tensor<2>, order: &ColumnOrder) -> Tensor<2> {
        let [_, width] = x.dims();
        self.upload(self.cpu.permute_columns(&Contiguous::new(x), width, &order.on_host), width)
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let mut x = Contiguous::new(x);
        self.cpu.hadamard(&mut x, &Contiguous::new(signs), block, is_inverse);
        x.into_tensor()
    }

    fn trailing_rope(&self, x: Tensor<2>, cos_sin: Tensor<2>, rope: TrailingRope) -> Tensor<2> {
        let [_, width] = x.dims();
        let mut x = Contiguous::new(x);
        self.cpu.trailing_rope(&mut x, width, &Contiguous::new(cos_sin), rope);
        x.into_tensor()
    }

    fn mix_streams(&self, streams: Tensor<2>, added: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let [_, width] = streams.dims();
        let [streams, added, weights] = [streams, added, weights].map(Contiguous::new);
        let output = self.cpu.mix_streams(&streams, &added, &weights);
        self.upload(output, width)
    }

    fn encoder_attention(
        &self,
        qkv: [Tensor<2>; 3],
        lens: &[usize],
        params: EncoderAttentionParams,
        bias: Option<&RelativeBias<Tensor<2>>>,
    ) -> Tensor<2> {
        let [_, width] = qkv[0].dims();
        let [queries, keys, values] = qkv.map(Contiguous::new);
        let distance_scores = bias.map(|bias| Contiguous::new(bias.scores.clone()));
        let distance_keys = bias.and_then(|bias| bias.keys.clone()).map(Contiguous::new);
        let bias =
            distance_scores.as_deref().map(|scores| RelativeBias { scores, keys: distance_keys.as_deref() });
        let output = self.cpu.encoder_attention([&queries, &keys, &values], lens, params, bias);
        self.upload(output, width)
    }

    fn has_fast_encoder_attention(&self) -> bool {
        true
    }

    fn local_attention(
        &self,
        qkv: [Tensor<2>; 3],
        distance_keys: Tensor<2>,
        params: LocalAttentionParams,
    ) -> Tensor<2> {
        let [_, width] = distance_keys.dims();
        let [queries, keys, values] = qkv.map(Contiguous::new);
        let distance_keys = Contiguous::new(distance_keys);
        let output = self.cpu.local_attention([&queries, &keys, &values], &distance_keys, width, params);
        self.upload(output, width)
    }

    fn depthwise_conv(
        &self,
        x: &Tensor<2>,
        input_rows: &[u32],
        weights: Tensor<2>,
        bias: Tensor<2>,
    ) -> Tensor<2> {
        let [_, channels] = x.dims();
        let [x, weights, bias] = [x.clone(), weights, bias].map(Contiguous::new);
        self.upload(self.cpu.depthwise_conv(&x, input_rows, &weights, &bias), channels)
    }

    fn snake(&self, x: Tensor<2>, frequencies: Tensor<2>, amplitudes: Tensor<2>) -> Tensor<2> {
        let mut x = Contiguous::new(x);
        self.cpu.snake(&mut x, &Contiguous::new(frequencies), &Contiguous::new(amplitudes));
        x.into_tensor()
    }

    fn add_residual(&self, x: Tensor<2>, scale: f32, residual: Tensor<2>) -> Tensor<2> {
        let mut x = Contiguous::new(x);
        self.cpu.add_residual(&mut x, scale, &Contiguous::new(residual));
        x.into_tensor()
    }
}

/// Linear or grouped layers that read the same input, in the kernels' layout.
struct CpuMatrices {
    backend: CpuBackend,
    matrices: Vec<Matrix>,
}

impl CpuMatrices {
    /// Wraps each layer's output in a tensor.
    fn to_tensors(&self, outputs: Vec<Vec<f32>>) -> Vec<Tensor<2>> {
        let outputs = outputs.into_iter().zip(&self.matrices);
        outputs.map(|(values, matrix)| self.backend.upload(values, matrix.rows())).collect()
    }
}

impl GroupedMatrices for CpuMatrices {
    fn grouped_matmul(&self, x: Tensor<2>, group_ids: &GroupIds) -> Vec<Tensor<2>> {
        let group_ids = &*group_ids.to_host();
        for stack in &self.matrices {
            stack.read_ahead(group_ids);
        }
        self.to_tensors(self.backend.cpu.grouped_gemm(&Contiguous::new(x), group_ids, &self.matrices))
    }
}

impl Matrices for CpuMatrices {
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.to_tensors(self.backend.cpu.matmul(&Contiguous::new(x), &self.matrices))
    }

    fn activate_and_matmul(
        &self,
        _: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        multiplier: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        let multiplier = multiplier.map(Contiguous::new);
        let cpu = &self.backend.cpu;
        self.to_tensors(cpu.activate_and_matmul(
            activation,
            &mut Contiguous::new(x),
            multiplier.as_deref(),
            &self.matrices,
        ))
    }

    fn gather_rows(&self, rows: &[u32]) -> Tensor<2> {
        let matrix = &self.matrices[0];
        let mut values = vec![0.0; rows.len() * matrix.columns()];
        for (&row, destination) in rows.iter().zip(values.chunks_exact_mut(matrix.columns())) {
            matrix.read_row(row as usize, destination);
        }
        self.backend.upload(values, matrix.columns())
    }

    fn prefetch(&self, bytes: Range<usize>) {
        self.backend.cpu.prefetch_weights(&self.matrices, bytes);
    }
}
