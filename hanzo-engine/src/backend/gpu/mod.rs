//! The operations on our CubeCL kernels, which work directly on the buffers of Burn's GPU tensors.

mod find;
mod replay;
mod state;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::backend::Cube;
use burn::tensor::{Device, Tensor};
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{CubeDevice, kernel};
pub(crate) use find::{choose, list, open};
pub(crate) use hanzo_engine_gpu::session;
use hanzo_engine_gpu::{self as kernels, Before, Gpu, Handle, Heads, LatentPages, Norm, SpanTable};
use hanzo_engine_kernels::{Activation, CacheType};
use state::Kept;

use super::{
    Backend, HeadNorms, KvCache, LatentCache, LinearSource, Matrices, Outputs, Replayer, Slots, StackSource,
    Stacks,
};
use crate::{Error, Result};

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
    spans: [Option<SpanTable>; 2],
}

impl Drop for Shared {
    fn drop(&mut self) {
        session(|| self.gpu.release_memory());
    }
}

/// Nothing is copied unless the tensor is a strided view, or has padded rows.
fn buffer<const D: usize>(tensor: Tensor<D>) -> Handle {
    let len = tensor.dims().iter().product();
    let tensor =
        kernel::into_contiguous(tensor.try_into_primitive::<Cube>().expect("the tensor is on a GPU"));
    Gpu::part(&tensor.handle, 0, len)
}

fn for_kernels<'a>(layers: &[LinearSource<'a>]) -> Vec<kernels::Layer<'a>> {
    layers
        .iter()
        .map(|&LinearSource { matrix, dtype, bias }| kernels::Layer { matrix, dtype, bias })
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

    fn matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        Ok(Box::new(Packed {
            matrices: self.0.gpu.load(&for_kernels(layers), self.0.threads).map_err(failure)?,
            backend: self.clone(),
        }))
    }

    fn stacks(&self, stacks: &[StackSource]) -> Result<Box<dyn Stacks>> {
        let load = |stack: &StackSource| self.0.gpu.load_stack(&for_kernels(&stack.layers()), self.0.threads);
        Ok(Box::new(PackedStacks(
            stacks.iter().map(load).collect::<Result<_, _>>().map_err(failure)?,
            self.clone(),
        )))
    }

    fn kv_cache(&self, kind: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(Kept(self.0.gpu.kv_pages(kind, heads, head_dim), self.clone()))
    }

    fn latent_cache(&self, kind: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(Kept(LatentPages::new(kind, width), self.clone()))
    }

    fn slots(&self, len: usize) -> Box<dyn Slots> {
        Box::new(Kept(kernels::Slots::new(len), self.clone()))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [_, result] = self.normalize(x, None, weight, None, epsilon);
        result
    }

    fn add_and_norm(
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

    fn rotate(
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
        let [queries, keys] = self.0.gpu.rotate(
            [0, 1].map(|index| Heads(&heads[index], norm(index))),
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

    fn mix(&self, x: Tensor<2>, weights: Vec<f32>, count: usize) -> Tensor<2> {
        let (gpu, [_, width]) = (&self.0.gpu, x.dims());
        self.tensor(gpu.mix(&buffer(x), &gpu.upload(weights), count), width)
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

    fn download_best(&self, logits: Tensor<2>) -> Result<Outputs> {
        let (gpu, [_, row_len]) = (&self.0.gpu, logits.dims());
        let selection = gpu.download(gpu.select_best(&buffer(logits.clone()), row_len)).map_err(failure)?;
        match kernels::best_of(&selection, Outputs::BEST) {
            Some((tokens, values)) => Ok(Outputs { values, tokens, row_len: Outputs::BEST }),
            None => Ok(Outputs { values: self.download(logits)?, tokens: Vec::new(), row_len }),
        }
    }

    fn replayer(&self) -> Option<Box<dyn Replayer>> {
        Some(Box::new(replay::Graphs::new(self.clone())))
    }
}

struct Packed {
    matrices: kernels::Matrices,
    backend: GpuBackend,
}

impl Packed {
    fn product(&self, x: Tensor<2>, before: Before) -> Vec<Tensor<2>> {
        let outputs = self.backend.0.gpu.multiply(&buffer(x), before, &self.matrices);
        outputs.into_iter().map(|(output, width)| self.backend.tensor(output, width)).collect()
    }
}

impl Matrices for Packed {
    fn multiply(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.product(x, None)
    }

    fn multiply_activated(
        &self,
        _: &dyn Backend,
        activation: Activation,
        x: Tensor<2>,
        factors: Option<Tensor<2>>,
    ) -> Vec<Tensor<2>> {
        self.product(x, Some((activation, factors.map(buffer).as_ref())))
    }

    fn rows(&self, rows: &[u32]) -> Tensor<2> {
        let (gpu, sent) = (&self.backend.0.gpu, &mut self.backend.sent().tokens);
        sent.take_if(|(tokens, _)| tokens != rows);
        let (_, uploaded) = sent.get_or_insert_with(|| (rows.to_vec(), gpu.upload(rows.to_vec())));
        let (output, width) = gpu.gather(rows, uploaded, &self.matrices);
        self.backend.tensor(output, width)
    }
}

struct PackedStacks(Vec<kernels::Stack>, GpuBackend);

impl Stacks for PackedStacks {
    fn multiply(&self, x: Tensor<2>, choices: &[u32]) -> Vec<Tensor<2>> {
        let (Self(stacks, backend), x) = (self, buffer(x));
        let outputs = stacks.iter().map(|stack| backend.0.gpu.multiply_chosen(&x, choices, stack));
        outputs.map(|(output, width)| backend.tensor(output, width)).collect()
    }
}
