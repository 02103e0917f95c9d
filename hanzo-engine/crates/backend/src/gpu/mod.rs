//! The GPU backend. It passes the buffers of Burn's GPU tensors straight to the CubeCL kernels.
//!
//! Operations only queue work. The host waits for the GPU, and learns of its errors, when it downloads a result.

mod cache;
mod comparison;
mod cuda_graph;
mod discovery;
mod matrices;
mod row_lists;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::Cube;
use burn::tensor::{Device, Int, Tensor};
use burn_cubecl::kernel;
use burn_cubecl::tensor::CubeTensor;
pub use discovery::{choose, list, nccl_version, open, would_choose};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, CacheType};
/// The kernels themselves, for the tests of their bounds checks.
pub use hanzo_engine_gpu as raw;
pub use hanzo_engine_gpu::with_stream;
use hanzo_engine_gpu::{
    self as kernels, DeviceAttentionMetadata, DeviceSegments, Gpu, Handle, Norm, PagedLatentCache, RopeInput,
    SamplingInputs, SamplingLayout,
};
use hanzo_engine_types::{LatentReads, Router, TopKRequest};

use self::cache::GpuCache;
use self::cuda_graph::CudaGraphs;
use self::matrices::{GpuGroupedMatrices, GpuMatrices, GpuRouter};
pub use self::row_lists::GpuRowLists;
use crate::{
    Backend, BatchOutput, CudaGraphRunner, FastKernel, GroupIds, GroupedMatrices, GroupedSource, HeadNorms,
    KvCache, LatentCache, LinearSource, LoadedRouter, Matrices, RowLists, Sinkhorn, StateSlots,
    StreamWeights,
};

#[derive(Clone)]
struct GpuBackend(Arc<Shared>);

struct Shared {
    gpu: Gpu,
    /// The number of host threads that repack weights while they load.
    threads: usize,
    uploaded: Mutex<UploadedInputs>,
}

/// The batch inputs that were uploaded last. All layers use the same ones, so each is uploaded only when it changes.
#[derive(Default)]
struct UploadedInputs {
    /// The ids of the latest embedding lookup, on the host and on the GPU.
    token_ids: Option<(Vec<u32>, Handle)>,
    /// The attention metadata for full-attention layers, and then that for sliding-window layers.
    attention_metadata: [Option<DeviceAttentionMetadata>; 2],
    segments: Option<DeviceSegments>,
}

impl Drop for Shared {
    fn drop(&mut self) {
        with_stream(|| self.gpu.release_memory());
    }
}

/// Returns a tensor's buffer. Nothing is copied unless the tensor is a strided view, or has padded rows.
fn buffer<const D: usize>(tensor: Tensor<D>) -> Handle {
    let len = tensor.dims().iter().product();
    let tensor = tensor.try_into_primitive::<Cube>().expect("the tensor is on a GPU");
    Gpu::slice(&kernel::into_contiguous(tensor).handle, 0, len)
}

fn to_engine_error(error: kernels::Error) -> Error {
    match error.out_of_memory_line() {
        Some(line) => Error::OutOfMemory(format!(
            "the GPU is full; limit what is put there (`--gpu-memory`, `--n-gpu-layers`), or quantize the model. \
             It said: {:.200}",
            line.trim()
        )),
        None => Error::Device(format!("{:.2000}", error.0.trim())),
    }
}

impl GpuBackend {
    fn new(gpu: Gpu, threads: usize) -> Self {
        Self(Arc::new(Shared { gpu, threads, uploaded: Mutex::default() }))
    }

    fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    fn uploaded(&self) -> MutexGuard<'_, UploadedInputs> {
        self.0.uploaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reports the failure of a step, and readies the GPU for the next.
    fn step_failed(&self, error: kernels::Error) -> Error {
        *self.uploaded() = UploadedInputs::default();
        self.gpu().forget_failures();
        to_engine_error(error)
    }

    /// Wraps a buffer of F32 values in a tensor with rows of `width`, without copying it.
    fn tensor(&self, buffer: Handle, width: usize) -> Tensor<2> {
        let rows = buffer.size_in_used() as usize / size_of::<f32>() / width;
        Tensor::from_primitive::<Cube>(CubeTensor::new_contiguous(
            self.gpu().client.clone(),
            self.gpu().device().clone(),
            [rows, width].into(),
            buffer,
            burn::tensor::DType::F32,
        ))
    }

    /// Wraps a buffer of ids, without copying it.
    fn group_ids(&self, buffer: Handle) -> GroupIds {
        let len = buffer.size_in_used() as usize / size_of::<i32>();
        GroupIds::OnDevice(Box::new(Tensor::<1, Int>::from_primitive::<Cube>(CubeTensor::new_contiguous(
            self.gpu().client.clone(),
            self.gpu().device().clone(),
            [len].into(),
            buffer,
            burn::tensor::DType::I32,
        ))))
    }

    /// Waits for the first `rows` rows of `logits`: their top k if there is a `selection` and it is complete, or else
    /// the rows whole.
    fn download_logits(
        &self,
        logits: Tensor<2>,
        selection: Option<(&Handle, SamplingLayout)>,
        rows: usize,
    ) -> Result<BatchOutput> {
        if let Some((selection, layout)) = selection
            && let Some(top_k) =
                self.gpu().download_top_k(selection, layout, rows).map_err(|error| self.step_failed(error))?
        {
            return Ok(BatchOutput::TopK(top_k));
        }
        let [_, row_len] = logits.dims();
        let values = self.gpu().download(Gpu::slice(&buffer(logits), 0, rows * row_len));
        Ok(BatchOutput::Rows { values: values.map_err(|error| self.step_failed(error))?, row_len })
    }

    /// Returns `[x + residual, norm(x + residual)]`. It is a layer norm if there is a `bias`, or else an RMS norm.
    fn normalize(
        &self,
        x: Tensor<2>,
        residual: Option<Tensor<2>>,
        weight: Tensor<1>,
        bias: Option<Tensor<1>>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        let [_, width] = x.dims();
        let weight = buffer(weight);
        let bias = bias.map(buffer);
        let norm = Norm { weight: &weight, bias: bias.as_ref(), epsilon };
        let (sum, normalized) = self.gpu().normalize(&buffer(x), residual.map(buffer).as_ref(), norm);
        [self.tensor(sum, width), self.tensor(normalized, width)]
    }
}

impl Backend for GpuBackend {
    fn device(&self) -> Device {
        Device::new(self.gpu().device().clone())
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        Ok(Box::new(GpuMatrices::load(self, layers)?))
    }

    fn load_grouped(&self, layers: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        Ok(Box::new(GpuGroupedMatrices::load(self, layers)?))
    }

    fn load_router(&self, router: &Router) -> Box<dyn LoadedRouter> {
        Box::new(GpuRouter::load(self, router))
    }

    fn cycle_groups(&self, groups: usize, rows: usize) -> GroupIds {
        self.group_ids(self.gpu().cycle_ids(groups, rows))
    }

    fn new_kv_cache(&self, cache_type: CacheType, kv_heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(GpuCache::new(self, self.gpu().new_kv_cache(cache_type, kv_heads, head_dim)))
    }

    fn new_latent_cache(&self, cache_type: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(GpuCache::new(self, PagedLatentCache::new(cache_type, width)))
    }

    fn new_state_slots(&self, state_len: usize) -> Box<dyn StateSlots> {
        Box::new(GpuCache::new(self, kernels::StateSlots::new(state_len)))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, normalized] = self.normalize(x, None, weight, None, epsilon);
        normalized
    }

    fn add_rms_norm(
        &self,
        x: Tensor<2>,
        residual: Tensor<2>,
        weight: Tensor<1>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        self.normalize(x, Some(residual), weight, None, epsilon)
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, normalized] = self.normalize(x, None, weight, Some(bias), epsilon);
        normalized
    }

    fn apply_rope(
        &self,
        queries_and_keys: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        cos_sin: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let [_, rotary_dim] = cos_sin.dims();
        let [query_width, key_width] = queries_and_keys.each_ref().map(|x| x.dims()[1]);
        let [queries, keys] = queries_and_keys.map(buffer);
        let norms = norms.map(|(weights, epsilon)| (weights.map(buffer), epsilon));
        let [query_norm, key_norm] = match &norms {
            Some((weights, epsilon)) => {
                weights.each_ref().map(|weight| Some(Norm { weight, bias: None, epsilon: *epsilon }))
            }
            None => [None, None],
        };
        let inputs = [RopeInput(&queries, query_norm), RopeInput(&keys, key_norm)];
        let [queries, keys] = self.gpu().rope(inputs, &buffer(cos_sin), rotary_dim, head_dim);
        [self.tensor(queries, query_width), self.tensor(keys, key_width)]
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, multiplier: Option<Tensor<2>>) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.gpu().activate(activation, &buffer(x), multiplier.map(buffer).as_ref());
        self.tensor(output, width)
    }

    fn weighted_sum(&self, x: Tensor<2>, weights: Tensor<2>, count: usize) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.gpu().weighted_sum(&buffer(x), &buffer(weights), count);
        self.tensor(output, width)
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.gpu().hadamard(&buffer(x), &buffer(signs), block, is_inverse);
        self.tensor(output, width)
    }

    fn stream_weights(&self, logits: Tensor<2>, params: Sinkhorn) -> Result<StreamWeights> {
        let Sinkhorn { streams, iterations, epsilon } = params;
        let [read, mixing] = self.gpu().stream_weights(&buffer(logits), streams, iterations, epsilon);
        Ok(StreamWeights { read: self.tensor(read, 1), mixing: self.tensor(mixing, streams + 1) })
    }

    fn upload(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        self.tensor(self.gpu().upload(values), width)
    }

    fn upload_row_lists(&self, lists: LatentReads) -> RowLists {
        self.row_lists(self.gpu().upload_row_lists(&lists))
    }

    fn download(&self, x: Tensor<2>) -> Result<Vec<f32>> {
        self.gpu().download(buffer(x)).map_err(|error| self.step_failed(error))
    }

    fn check_for_failures(&self) -> Result<()> {
        self.gpu().check_for_failures().map_err(|error| self.step_failed(error))
    }

    fn selects_top_k(&self) -> bool {
        true
    }

    fn download_top_k(&self, logits: Tensor<2>, request: &TopKRequest) -> Result<BatchOutput> {
        let [rows, vocab_size] = logits.dims();
        let SamplingInputs { layout, words } = SamplingInputs::new(request, rows, vocab_size);
        let edits = layout.has_edits().then(|| self.gpu().upload(words));
        let selection = self.gpu().select_top_k(&buffer(logits.clone()), edits.as_ref(), layout);
        self.download_logits(logits, Some((&selection, layout)), rows)
    }

    fn fast_kernels(&self) -> Vec<FastKernel> {
        let verdicts = self.gpu().verdicts().into_iter();
        verdicts.map(|kernels::Verdict { kernel, failure }| FastKernel { name: kernel, failure }).collect()
    }

    fn cuda_graph_runner(&self) -> Option<Box<dyn CudaGraphRunner>> {
        Some(Box::new(CudaGraphs::new(self.clone())))
    }
}
