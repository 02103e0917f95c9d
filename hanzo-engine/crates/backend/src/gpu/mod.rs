//! The operations on our CubeCL kernels, which work directly on the buffers of Burn's GPU tensors.

mod find;
mod replay;
mod state;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::Cube;
use burn::tensor::{Device, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeDevice, kernel};
pub use find::{choose, list, open};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, CacheType};
/// The kernels themselves, for the tests of their bounds checks.
pub use hanzo_engine_gpu as raw;
pub use hanzo_engine_gpu::with_stream;
use hanzo_engine_gpu::{
    self as kernels, DeviceAttentionMetadata, Gpu, Handle, InputActivation, Norm, PagedLatentCache, RopeInput,
};
use state::Kept;

use crate::{
    Backend, BatchOutput, CudaGraphRunner, GroupedMatrices, GroupedSource, HeadNorms, KvCache, LatentCache,
    LinearSource, Matrices, StateSlots,
};

#[derive(Clone)]
struct GpuBackend(Arc<Shared>);

struct Shared {
    gpu: Gpu,
    device: CubeDevice,
    /// For packing weights.
    threads: usize,
    sent: Mutex<Sent>,
}

/// The latest inputs that went to the GPU, which are not sent again while they stay the same.
#[derive(Default)]
struct Sent {
    tokens: Option<(Vec<u32>, Handle)>,
    /// For the layers without a window, and for those with one.
    spans: [Option<DeviceAttentionMetadata>; 2],
}

impl Drop for Shared {
    fn drop(&mut self) {
        with_stream(|| self.gpu.release_memory());
    }
}

/// Nothing is copied unless the tensor is a strided view, or has padded rows.
fn buffer<const D: usize>(tensor: Tensor<D>) -> Handle {
    let len = tensor.dims().iter().product();
    let tensor =
        kernel::into_contiguous(tensor.try_into_primitive::<Cube>().expect("the tensor is on a GPU"));
    Gpu::slice(&tensor.handle, 0, len)
}

fn for_kernels<'a>(layers: &[LinearSource<'a>]) -> Vec<kernels::LinearSource<'a>> {
    layers
        .iter()
        .map(|&LinearSource { matrix, dtype, bias }| kernels::LinearSource { matrix, dtype, bias })
        .collect()
}

fn failure(kernels::Error(message): kernels::Error) -> Error {
    const FULL: [&str; 5] =
        ["out of memory", "out of device memory", "outofmemory", "out_of_memory", "allocate"];
    match message.lines().find(|line| FULL.iter().any(|words| line.to_lowercase().contains(words))) {
        Some(line) => Error::OutOfMemory(format!(
            "the GPU is full; limit what is put there (`--gpu-memory`, `--n-gpu-layers`), or quantize the model. It said: {:.200}",
            line.trim()
        )),
        None => Error::Device(format!("{:.2000}", message.trim())),
    }
}

impl GpuBackend {
    fn tensor(&self, buffer: Handle, width: usize) -> Tensor<2> {
        let (shape, Shared { gpu, device, .. }) =
            ([buffer.size_in_used() as usize / 4 / width, width], &*self.0);
        Tensor::from_primitive::<Cube>(CubeTensor::new_contiguous(
            gpu.client.clone(),
            device.clone(),
            shape.into(),
            buffer,
            burn::tensor::DType::F32,
        ))
    }

    fn sent(&self) -> MutexGuard<'_, Sent> {
        self.0.sent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn normalize(
        &self,
        x: Tensor<2>,
        addend: Option<Tensor<2>>,
        weight: Tensor<1>,
        bias: Option<Tensor<1>>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        let ([_, width], weight, bias) = (x.dims(), buffer(weight), bias.map(buffer));
        let (sum, result) = self.0.gpu.normalize(
            &buffer(x),
            addend.map(buffer).as_ref(),
            Norm { weight: &weight, bias: bias.as_ref(), epsilon },
        );
        [sum, result].map(|buffer| self.tensor(buffer, width))
    }
}

impl Backend for GpuBackend {
    fn device(&self) -> Device {
        Device::new(self.0.device.clone())
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        Ok(Box::new(Packed {
            matrices: self.0.gpu.load_matrices(&for_kernels(layers), self.0.threads).map_err(failure)?,
            backend: self.clone(),
        }))
    }

    fn load_grouped(&self, stacks: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        let load =
            |stack: &GroupedSource| self.0.gpu.load_experts(&for_kernels(&stack.layers()), self.0.threads);
        Ok(Box::new(PackedStacks(
            stacks.iter().map(load).collect::<Result<_, _>>().map_err(failure)?,
            self.clone(),
        )))
    }

    fn new_kv_cache(&self, kind: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(Kept(self.0.gpu.new_kv_cache(kind, heads, head_dim), self.clone()))
    }

    fn new_latent_cache(&self, kind: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(Kept(PagedLatentCache::new(kind, width), self.clone()))
    }

    fn new_state_slots(&self, len: usize) -> Box<dyn StateSlots> {
        Box::new(Kept(kernels::StateSlots::new(len), self.clone()))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, result] = self.normalize(x, None, weight, None, epsilon);
        result
    }

    fn add_rms_norm(
        &self,
        x: Tensor<2>,
        addend: Tensor<2>,
        weight: Tensor<1>,
        epsilon: f32,
    ) -> [Tensor<2>; 2] {
        self.normalize(x, Some(addend), weight, None, epsilon)
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, result] = self.normalize(x, None, weight, Some(bias), epsilon);
        result
    }

    fn apply_rope(
        &self,
        heads: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        angles: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let ([_, turned], widths, heads) =
            (angles.dims(), heads.each_ref().map(|x| x.dims()[1]), heads.map(buffer));
        let norms = norms.map(|(weights, epsilon)| (weights.map(buffer), epsilon));
        let norm = |index: usize| {
            norms.as_ref().map(|(weights, epsilon)| Norm {
                weight: &weights[index],
                bias: None,
                epsilon: *epsilon,
            })
        };
        let [queries, keys] = self.0.gpu.rope(
            [0, 1].map(|index| RopeInput(&heads[index], norm(index))),
            &buffer(angles),
            turned,
            head_dim,
        );
        [self.tensor(queries, widths[0]), self.tensor(keys, widths[1])]
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2> {
        let [_, width] = x.dims();
        self.tensor(self.0.gpu.activate(activation, &buffer(x), factors.map(buffer).as_ref()), width)
    }

    fn weighted_sum(&self, x: Tensor<2>, weights: Vec<f32>, count: usize) -> Tensor<2> {
        let (gpu, [_, width]) = (&self.0.gpu, x.dims());
        self.tensor(gpu.weighted_sum(&buffer(x), &gpu.upload(weights), count), width)
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let [_, width] = x.dims();
        self.tensor(self.0.gpu.hadamard(&buffer(x), &buffer(signs), block, is_inverse), width)
    }

    fn upload(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        self.tensor(self.0.gpu.upload(values), width)
    }

    fn download(&self, x: Tensor<2>) -> Result<Vec<f32>> {
        self.0.gpu.download(buffer(x)).map_err(failure)
    }

    fn download_top_k(&self, logits: Tensor<2>) -> Result<BatchOutput> {
        let (gpu, [_, row_len]) = (&self.0.gpu, logits.dims());
        let selection = gpu.download(gpu.select_top_k(&buffer(logits.clone()), row_len)).map_err(failure)?;
        match kernels::read_top_k(&selection, BatchOutput::TOP_K) {
            Some((tokens, values)) => {
                Ok(BatchOutput { values, token_ids: tokens, row_len: BatchOutput::TOP_K })
            }
            None => Ok(BatchOutput { values: self.download(logits)?, token_ids: Vec::new(), row_len }),
        }
    }

    fn cuda_graph_runner(&self) -> Option<Box<dyn CudaGraphRunner>> {
        Some(Box::new(replay::Graphs::new(self.clone())))
    }
}

struct Packed {
    matrices: kernels::Matrices,
    backend: GpuBackend,
}

impl Packed {
    fn product(&self, x: Tensor<2>, before: InputActivation) -> Vec<Tensor<2>> {
        let outputs = self.backend.0.gpu.matmul(&buffer(x), before, &self.matrices);
        outputs.into_iter().map(|(output, width)| self.backend.tensor(output, width)).collect()
    }
}

impl Matrices for Packed {
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.product(x, None)
    }

    fn activate_and_matmul(
        &self,
        _: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        self.product(x, Some((activation, factors.map(buffer).as_ref())))
    }

    fn gather_rows(&self, rows: &[u32]) -> Tensor<2> {
        let (gpu, sent) = (&self.backend.0.gpu, &mut self.backend.sent().tokens);
        sent.take_if(|(tokens, _)| tokens != rows);
        let (_, uploaded) = sent.get_or_insert_with(|| (rows.to_vec(), gpu.upload(rows.to_vec())));
        let (output, width) = gpu.gather_rows(rows, uploaded, &self.matrices);
        self.backend.tensor(output, width)
    }
}

struct PackedStacks(Vec<kernels::ExpertMatrices>, GpuBackend);

impl GroupedMatrices for PackedStacks {
    fn grouped_matmul(&self, x: Tensor<2>, choices: &[u32]) -> Vec<Tensor<2>> {
        let (Self(stacks, backend), x) = (self, buffer(x));
        let outputs = stacks.iter().map(|stack| backend.0.gpu.grouped_gemm(&x, choices, stack));
        outputs.map(|(output, width)| backend.tensor(output, width)).collect()
    }
}
