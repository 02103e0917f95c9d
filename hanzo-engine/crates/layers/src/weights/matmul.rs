//! A loaded matmul, with whatever must happen to its input and output: a move between devices, or a change of basis.
//!
//! Layers that read the same input, such as Q, K and V, normally load as a single [`Matmul`]. They are split into
//! several only if a topology puts them on different devices, or if they are stored with different input transforms.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, ColumnOrder, GroupIds, GroupedMatrices, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_formats::InputTransform;

use super::importance::InputStatistics;
use super::{LoadMode, Weights};

/// The matmuls of some layers that read the same input, in the order of those layers.
pub(super) type Matmuls<Loaded> = Arc<[Matmul<Loaded>]>;

/// Adjacent layers that share a device and an input transform. `Loaded` is [`Matrices`] or [`GroupedMatrices`].
pub(super) struct Matmul<Loaded: ?Sized> {
    backend: Arc<dyn Backend>,
    /// The backend of the surrounding module, if it is not `backend`. Inputs come from it, and outputs go back to it.
    caller_backend: Option<Arc<dyn Backend>>,
    /// Reorders equal parts of each input row, to match the order of the stored columns.
    input_permutation: Option<ColumnOrder>,
    /// The rotation that the weights were stored with, which the input must be given too.
    hadamard: Option<HadamardRotation>,
    /// Records the inputs during calibration.
    statistics: Option<InputStatistics>,
    pub matrices: Arc<Loaded>,
}

struct HadamardRotation {
    signs: Tensor<1>,
    block: usize,
}

/// The stored tensor that a layer's weight comes from. The default is for a weight that was computed.
#[derive(Default)]
pub(super) struct WeightOrigin {
    pub path: String,
    pub input_transform: Option<Arc<InputTransform>>,
}

impl Weights<'_> {
    /// Loads `sources` with `load`, as few matmuls as possible. `origins` has an entry for each source.
    ///
    /// `total_columns` is the number of columns in one source, summed over its groups.
    pub(super) fn load_matmuls<Source, Loaded: ?Sized>(
        &self,
        sources: &[Source],
        origins: &[WeightOrigin],
        total_columns: usize,
        load: impl Fn(&dyn Backend, &[Source]) -> Result<Box<Loaded>>,
    ) -> Result<Matmuls<Loaded>> {
        let module_backend = self.backend();
        let device_override = |origin: &WeightOrigin| self.precision.topology.device_by_name(&origin.path);
        let can_fuse = |a: &WeightOrigin, b: &WeightOrigin| {
            a.input_transform == b.input_transform && device_override(a) == device_override(b)
        };
        let mut matmuls = Vec::new();
        let mut first_source = 0;
        for fused in origins.chunk_by(can_fuse) {
            let backend = device_override(&fused[0])
                .and_then(|device| self.backends.for_device(device))
                .unwrap_or(module_backend);
            let transform = fused[0].input_transform.as_deref();
            let statistics = match self.mode {
                LoadMode::Calibration(calibration) => {
                    Some(calibration.register(fused.iter().map(|origin| origin.path.clone()), total_columns))
                }
                _ => None,
            };
            matmuls.push(Matmul {
                backend: Arc::clone(backend),
                caller_backend: (!Arc::ptr_eq(backend, module_backend)).then(|| Arc::clone(module_backend)),
                input_permutation: transform.and_then(|transform| upload_permutation(transform, &**backend)),
                hadamard: transform.and_then(|transform| upload_rotation(transform, &**backend)),
                statistics,
                matrices: load(&**backend, &sources[first_source..][..fused.len()])?.into(),
            });
            first_source += fused.len();
        }
        Ok(matmuls.into())
    }
}

fn upload_permutation(transform: &InputTransform, backend: &dyn Backend) -> Option<ColumnOrder> {
    Some(ColumnOrder::new(transform.parts.as_ref()?, backend))
}

fn upload_rotation(transform: &InputTransform, backend: &dyn Backend) -> Option<HadamardRotation> {
    if transform.signs.is_empty() {
        return None;
    }
    let signs = backend.upload(transform.signs.clone(), transform.signs.len()).flatten(0, 1);
    Some(HadamardRotation { signs, block: transform.block })
}

impl<Loaded: ?Sized> Matmul<Loaded> {
    /// Moves `x` to the weights' device and into their basis.
    fn prepare_input(&self, mut x: Tensor<2>, group_ids: Option<&GroupIds>) -> Tensor<2> {
        let [_, width] = x.dims();
        if self.caller_backend.is_some() {
            x = x.to_device(&self.backend.device());
        }
        if let Some(order) = &self.input_permutation {
            x = self.backend.permute_columns(x, order);
        }
        if let Some(HadamardRotation { signs, block }) = &self.hadamard {
            x = self.backend.hadamard(x, signs.clone(), *block, false);
        }
        // A failed download can be ignored here, since the same fault will fail the forward pass.
        if let Some(statistics) = &self.statistics
            && let Ok(values) = self.backend.download(x.clone())
        {
            statistics.record(&values, width, group_ids.map(GroupIds::to_host).as_deref());
        }
        x
    }

    fn return_to_caller(&self, output: Tensor<2>) -> Tensor<2> {
        match &self.caller_backend {
            Some(backend) => output.to_device(&backend.device()),
            None => output,
        }
    }
}

impl Matmul<dyn Matrices> {
    /// Whether the input goes straight to the kernel, so that an activation can be fused into it.
    pub fn takes_input_directly(&self) -> bool {
        self.caller_backend.is_none()
            && self.input_permutation.is_none()
            && self.hadamard.is_none()
            && self.statistics.is_none()
    }

    /// Looks up rows of the first layer's weight, and undoes any rotation that they were stored with.
    pub fn embed(&self, rows: &[u32]) -> Tensor<2> {
        let mut embeddings = self.matrices.gather_rows(rows);
        if let Some(HadamardRotation { signs, block }) = &self.hadamard {
            embeddings = self.backend.hadamard(embeddings, signs.clone(), *block, true);
        }
        self.return_to_caller(embeddings)
    }
}

/// Returns the output of each layer.
pub(super) fn forward(matmuls: &[Matmul<dyn Matrices>], x: &Tensor<2>) -> Vec<Tensor<2>> {
    let mut outputs = Vec::new();
    for matmul in matmuls {
        let input = matmul.prepare_input(x.clone(), None);
        outputs.extend(matmul.matrices.matmul(input).into_iter().map(|y| matmul.return_to_caller(y)));
    }
    outputs
}

/// Returns the output of each grouped layer, with one row per entry of `group_ids`.
pub(super) fn forward_grouped(
    matmuls: &[Matmul<dyn GroupedMatrices>],
    x: &Tensor<2>,
    group_ids: &GroupIds,
) -> Vec<Tensor<2>> {
    let mut outputs = Vec::new();
    for matmul in matmuls {
        let input = matmul.prepare_input(x.clone(), Some(group_ids));
        let results = matmul.matrices.grouped_matmul(input, group_ids);
        outputs.extend(results.into_iter().map(|y| matmul.return_to_caller(y)));
    }
    outputs
}
