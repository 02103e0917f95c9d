//! Weights on a GPU: matrices, the experts of a mixture, and their router.

use burn::backend::Cube;
use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_gpu::{self as kernels, Handle, InputActivation};
use hanzo_engine_types::Router;

use super::{GpuBackend, buffer, to_engine_error};
use crate::{
    Backend, GroupIds, GroupedMatrices, GroupedSource, LinearSource, LoadedRouter, Matrices, Routes,
};

fn to_kernel_sources<'a>(layers: &[LinearSource<'a>]) -> Vec<kernels::LinearSource<'a>> {
    layers
        .iter()
        .map(|&LinearSource { matrix, dtype, bias }| kernels::LinearSource { matrix, dtype, bias })
        .collect()
}

pub(super) struct GpuMatrices {
    matrices: kernels::Matrices,
    // Declared last so that it is dropped last: dropping the backend returns freed buffers to the driver.
    backend: GpuBackend,
}

impl GpuMatrices {
    pub fn load(backend: &GpuBackend, layers: &[LinearSource]) -> Result<Self> {
        let matrices = backend.gpu().load_matrices(&to_kernel_sources(layers), backend.0.threads);
        Ok(Self { matrices: matrices.map_err(to_engine_error)?, backend: backend.clone() })
    }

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

pub(super) struct GpuGroupedMatrices {
    layers: Vec<kernels::ExpertMatrices>,
    // Declared last so that it is dropped last: dropping the backend returns freed buffers to the driver.
    backend: GpuBackend,
}

impl GpuGroupedMatrices {
    pub fn load(backend: &GpuBackend, sources: &[GroupedSource]) -> Result<Self> {
        let mut layers = Vec::new();
        for source in sources {
            let experts = backend.gpu().load_experts(&to_kernel_sources(&source.groups()), backend.0.threads);
            layers.push(experts.map_err(to_engine_error)?);
        }
        Ok(Self { layers, backend: backend.clone() })
    }

    /// The ids on this GPU. A topology may have put their router on another device.
    fn id_buffer(&self, group_ids: &GroupIds) -> Handle {
        if let GroupIds::OnDevice(ids) = group_ids
            && ids.device() == self.backend.device()
        {
            return Tensor::clone(ids).try_into_primitive::<Cube>().expect("the tensor is on a GPU").handle;
        }
        let ids = group_ids.to_host();
        for layer in &self.layers {
            layer.check_ids(&ids);
        }
        self.backend.gpu().upload(ids.into_owned())
    }
}

impl GroupedMatrices for GpuGroupedMatrices {
    fn grouped_matmul(&self, x: Tensor<2>, group_ids: &GroupIds) -> Vec<Tensor<2>> {
        let x = buffer(x);
        let ids = self.id_buffer(group_ids);
        let outputs = self.layers.iter().map(|layer| self.backend.gpu().grouped_gemm(&x, &ids, layer));
        outputs.map(|(output, width)| self.backend.tensor(output, width)).collect()
    }
}

pub(super) struct GpuRouter {
    router: Router,
    parameters: Handle,
    backend: GpuBackend,
}

impl GpuRouter {
    pub fn load(backend: &GpuBackend, router: &Router) -> Self {
        let parameters = backend.gpu().upload(kernels::router_parameters(router));
        Self { router: router.clone(), parameters, backend: backend.clone() }
    }

    fn routes(&self, [ids, weights]: [Handle; 2]) -> Routes {
        Routes { experts: self.backend.group_ids(ids), weights: self.backend.tensor(weights, 1) }
    }
}

impl LoadedRouter for GpuRouter {
    fn route(&self, logits: Tensor<2>, _backend: &dyn Backend) -> Result<Routes> {
        Ok(self.routes(self.backend.gpu().route(&buffer(logits), &self.router, &self.parameters)))
    }

    fn route_to(&self, experts: Tensor<2>, logits: Tensor<2>, _backend: &dyn Backend) -> Result<Routes> {
        let [experts, logits] = [experts, logits].map(buffer);
        Ok(self.routes(self.backend.gpu().route_to(&experts, &logits, &self.router, &self.parameters)))
    }
}
