//! The device map: which backend runs each part of a model.

use std::sync::Arc;

use hanzo_engine_core::{Device, Result};

use crate::{Backend, Rank, gpu};

/// The backend of each part of one model, on one rank.
#[derive(Clone)]
pub struct Backends {
    /// Runs everything outside the decoder layers, and any layer that `layers` does not list.
    pub main: Arc<dyn Backend>,
    /// The backend of each decoder layer. They differ when only some layers are offloaded to a GPU.
    pub layers: Vec<Arc<dyn Backend>>,
    pub uses_gpu: bool,
    /// The number of leading layers whose experts are offloaded to disk: read from their memory-mapped files on use.
    pub mmap_expert_layers: usize,
    /// The number of leading layers whose other quantized matrices are offloaded too.
    pub mmap_dense_layers: usize,
    /// Whether matrices are first read from their files, until someone has `main` [repack](Backend::repack_slice) them.
    pub repacks_later: bool,
    /// The backends of the devices that a topology gives to single tensors, apart from the rest of their layer.
    pub tensor_overrides: Vec<(Device, Arc<dyn Backend>)>,
    /// This rank's place in a cluster. `None` if the model is not distributed.
    pub rank: Option<Arc<Rank>>,
}

impl Backends {
    /// Puts the whole model on one backend.
    pub fn single(backend: &Arc<dyn Backend>, uses_gpu: bool) -> Self {
        Self {
            main: Arc::clone(backend),
            layers: Vec::new(),
            uses_gpu,
            mmap_expert_layers: 0,
            mmap_dense_layers: 0,
            repacks_later: false,
            tensor_overrides: Vec::new(),
            rank: None,
        }
    }

    /// The backend for tensors that a topology puts on `device`.
    pub fn for_device(&self, device: Device) -> Option<&Arc<dyn Backend>> {
        self.tensor_overrides.iter().find(|(candidate, _)| *candidate == device).map(|(_, backend)| backend)
    }

    pub fn for_layer(&self, layer: usize) -> &Arc<dyn Backend> {
        self.layers.get(layer).unwrap_or(&self.main)
    }

    /// Whether this rank runs `layer`. Only under pipeline parallelism is that ever false.
    pub fn has_layer(&self, layer: usize) -> bool {
        self.rank.as_ref().is_none_or(|rank| rank.layers.contains(&layer))
    }

    /// Whether this is a rank other than rank 0 of a cluster.
    pub fn is_follower(&self) -> bool {
        self.rank.as_ref().is_some_and(|rank| !rank.is_leader())
    }

    /// Calls [`Backend::check_for_failures`] on every backend, and returns the first failure.
    pub fn check_for_failures(&self) -> Result<()> {
        let overrides = self.tensor_overrides.iter().map(|(_, backend)| backend);
        let mut backends = Vec::from_iter(self.layers.iter().chain(overrides).chain([&self.main]));
        backends.dedup_by(|a, b| Arc::ptr_eq(a, b));
        let outcomes = Vec::from_iter(backends.iter().map(|backend| backend.check_for_failures()));
        outcomes.into_iter().collect()
    }

    /// Whether `main` runs the whole model.
    pub fn is_single_device(&self) -> bool {
        let is_main = |backend| Arc::ptr_eq(backend, &self.main);
        self.rank.is_none()
            && self.layers.iter().all(is_main)
            && self.tensor_overrides.iter().all(|(_, backend)| is_main(backend))
    }
}

/// Runs `work` on the GPU stream, if `uses_gpu`. Every use of a model's backends must be inside such a call.
pub fn with_device_stream<T>(uses_gpu: bool, work: impl FnOnce() -> T) -> T {
    if uses_gpu { gpu::with_stream(work) } else { work() }
}
