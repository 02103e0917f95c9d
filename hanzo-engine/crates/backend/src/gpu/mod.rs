//! The GPU backend. It passes the buffers of Burn's GPU tensors straight to the CubeCL kernels.
//!
//! Operations only queue work. The host waits for the GPU, and learns of its errors, when it downloads a result.

mod cache;
mod cuda_graph;
mod discovery;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::Cube;
use burn::tensor::{Device, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeDevice, kernel};
pub use discovery::{choose, list, open};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, CacheType};
/// The kernels themselves, for the tests of their bounds checks.
pub use hanzo_engine_gpu as raw;
pub use hanzo_engine_gpu::with_stream;
use hanzo_engine_gpu::{
    self as kernels, DeviceAttentionMetadata, Gpu, Handle, InputActivation, Norm, PagedLatentCache, RopeInput,
};

use self::cache::GpuCache;
use self::cuda_graph::CudaGraphs;
use crate::{
    Backend, BatchOutput, CudaGraphRunner, GroupedMatrices, GroupedSource, HeadNorms, KvCache, LatentCache,
    LinearSource, Matrices, StateSlots,
};

#[derive(Clone)]
struct GpuBackend(Arc<Shared>);

struct Shared {
    gpu: Gpu,
    device: CubeDevice,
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

fn to_kernel_sources<'a>(layers: &[LinearSource<'a>]) -> Vec<kernels::LinearSource<'a>> {
    layers
        .iter()
        .map(|&LinearSource { matrix, dtype, bias }| kernels::LinearSource { matrix, dtype, bias })
        .collect()
}

/// Classifies a driver's error. Only its text tells whether the GPU ran out of memory.
fn to_engine_error(kernels::Error(message): kernels::Error) -> Error {
    const OUT_OF_MEMORY_PHRASES: [&str; 5] =
        ["out of memory", "out of device memory", "outofmemory", "out_of_memory", "allocate"];
    let says_out_of_memory =
        |line: &&str| OUT_OF_MEMORY_PHRASES.iter().any(|phrase| line.to_lowercase().contains(phrase));
    match message.lines().find(says_out_of_memory) {
        Some(line) => Error::OutOfMemory(format!(
            "the GPU is full; limit what is put there (`--gpu-memory`, `--n-gpu-layers`), or quantize the model. \
             It said: {:.200}",
            line.trim()
        )),
        None => Error::Device(format!("{:.2000}", message.trim())),
    }
}

impl GpuBackend {
    fn new(gpu: Gpu, device: CubeDevice, threads: usize) -> Self {
        Self(Arc::new(Shared { gpu, device, threads, uploaded: Mutex::default() }))
    }

    fn gpu(&self) -> &Gpu {
        &self.0.gpu
    }

    fn uploaded(&self) -> MutexGuard<'_, UploadedInputs> {
        self.0.uploaded.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Wraps a buffer of F32 values in a tensor with rows of `width`, without copying it.
    fn tensor(&self, buffer: Handle, width: usize) -> Tensor<2> {
        let rows = buffer.size_in_used() as usize / size_of::<f32>() / width;
        Tensor::from_primitive::<Cube>(CubeTensor::new_contiguous(
            self.gpu().client.clone(),
            self.0.device.clone(),
            [rows, width].into(),
            buffer,
            burn::tensor::DType::F32,
        ))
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
        Device::new(self.0.device.clone())
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        let sources = to_kernel_sources(layers);
        let matrices = self.gpu().load_matrices(&sources, self.0.threads).map_err(to_engine_error)?;
        Ok(Box::new(GpuMatrices { matrices, backend: self.clone() }))
    }

    fn load_grouped(&self, layers: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        let mut loaded = Vec::new();
        for layer in layers {
            let sources = to_kernel_sources(&layer.groups());
            loaded.push(self.gpu().load_experts(&sources, self.0.threads).map_err(to_engine_error)?);
        }
        Ok(Box::new(GpuGroupedMatrices { layers: loaded, backend: self.clone() }))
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

    fn weighted_sum(&self, x: Tensor<2>, weights: Vec<f32>, count: usize) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.gpu().weighted_sum(&buffer(x), &self.gpu().upload(weights), count);
        self.tensor(output, width)
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.gpu().hadamard(&buffer(x), &buffer(signs), block, is_inverse);
        self.tensor(output, width)
    }

    fn upload(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        self.tensor(self.gpu().upload(values), width)
    }

    fn download(&self, x: Tensor<2>) -> Result<Vec<f32>> {
        self.gpu().download(buffer(x)).map_err(to_engine_error)
    }

    fn download_top_k(&self, logits: Tensor<2>) -> Result<BatchOutput> {
        let [_, row_len] = logits.dims();
        let selection = self.gpu().select_top_k(&buffer(logits.clone()), row_len);
        let selection = self.gpu().download(selection).map_err(to_engine_error)?;
        match kernels::read_top_k(&selection, BatchOutput::TOP_K) {
            Some((token_ids, values)) => Ok(BatchOutput { values, token_ids, row_len: BatchOutput::TOP_K }),
            // The selection is incomplete: a row is short, has many ties, or is not finite.
            None => Ok(BatchOutput { values: self.download(logits)?, token_ids: Vec::new(), row_len }),
        }
    }

    fn cuda_graph_runner(&self) -> Option<Box<dyn CudaGraphRunner>> {
        Some(Box::new(CudaGraphs::new(self.clone())))
    }
}

struct GpuMatrices {
    matrices: kernels::Matrices,
    // Declared last so that it is dropped last: dropping the backend returns freed buffers to the driver.
    backend: GpuBackend,
}

impl GpuMatrices {
    fn launch_matmul(&self, x: Tensor<2>, activation: InputActivation) -> Vec<Tensor<2>> {
        let outputs = self.backend.gpu().matmul(&buffer(x), activation, &self.matrices);
        outputs.into_iter().map(|(output, width)| self.backend.tensor(output, width)).collect()
    }
}

impl Matrices for GpuMatrices {
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.launch_matmul(x, None)
    }

    fn activate_and_matmul(
        &self,
        _backend: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        multiplier: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        self.launch_matmul(x, Some((activation, multiplier.map(buffer).as_ref())))
    }

    fn gather_rows(&self, rows: &[u32]) -> Tensor<2> {
        let gpu = self.backend.gpu();
        let cached = &mut self.backend.uploaded().token_ids;
        cached.take_if(|(host_ids, _)| host_ids != rows);
        let (_, device_ids) = cached.get_or_insert_with(|| (rows.to_vec(), gpu.upload(rows.to_vec())));
        let (output, width) = gpu.gather_rows(rows, device_ids, &self.matrices);
        self.backend.tensor(output, width)
    }
}

struct GpuGroupedMatrices {
    layers: Vec<kernels::ExpertMatrices>,
    // Declared last so that it is dropped last: dropping the backend returns freed buffers to the driver.
    backend: GpuBackend,
}

impl GroupedMatrices for GpuGroupedMatrices {
    fn grouped_matmul(&self, x: Tensor<2>, group_ids: &[u32]) -> Vec<Tensor<2>> {
        let x = buffer(x);
        let outputs = self.layers.iter().map(|layer| self.backend.gpu().grouped_gemm(&x, group_ids, layer));
        outputs.map(|(output, width)| self.backend.tensor(output, width)).collect()
    }
}
