//! Weights that stay in their files: for a while, for good, or until they are used.
//!
//! The CPU can multiply a matrix straight from its file, so a language model starts before its weights are repacked, and
//! those that do not fit in memory never are. `Backends` says which. In a pipeline of several models, a whole component can
//! stay on disk, and be loaded only while it runs.

use hanzo_engine_backend::Backends;
use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_cpu::{DType, Residency};
use hanzo_engine_formats::{MappedTensor, StoredTensor, Tensors};

use super::{LoadMode, Precision, Weights, names};

/// Whether the CPU can multiply the weight `name` straight from its file, if it is to be kept in `dtype`.
///
/// A type that is slow to pack is worth that only for experts, of which a token reads few.
pub(super) fn can_stay_in_file(name: &str, tensor: &StoredTensor, dtype: DType) -> bool {
    name.ends_with("weight")
        && tensor.is_row_major()
        && tensor.dtype == Ok(dtype)
        && dtype.packed_dtype(tensor.columns()) == dtype
        && (dtype.is_quick_to_pack() || is_expert(name))
}

pub(super) fn is_expert(name: &str) -> bool {
    name.contains(".experts.")
}

impl Weights<'_> {
    /// Maps the weight `path`, which is to be kept in `dtype`, so that its backend knows whether to copy it at once.
    pub(super) fn matrix_data(
        &self,
        path: &str,
        tensor: &StoredTensor,
        dtype: DType,
    ) -> Result<MappedTensor> {
        if !can_stay_in_file(path, tensor, dtype) {
            return tensor.data();
        }
        let backends = self.backends;
        let offloaded_layers = if is_expert(path) {
            backends.mmap_expert_layers
        } else if dtype.is_quantized() {
            backends.mmap_dense_layers
        } else {
            0
        };
        if names::decoder_layer(path).is_some_and(|layer| layer < offloaded_layers) {
            tensor.data_in_place(Residency::Offloaded)
        } else if backends.repacks_later && dtype.is_quick_to_pack() {
            tensor.data_in_place(Residency::RepackedLater)
        } else {
            tensor.data()
        }
    }
}

/// Everything that is needed to load one component of a pipeline, such as its text encoder, at any later time.
pub struct OffloadedWeights {
    pub tensors: Tensors,
    pub precision: Precision,
    pub backends: Backends,
    pub reporter: Reporter,
}

impl OffloadedWeights {
    /// Runs a component's constructor, and refuses the checkpoint if that left tensors unread.
    pub fn load<Component>(&self, build: impl FnOnce(&Weights) -> Result<Component>) -> Result<Component> {
        let root = self.root(LoadMode::Inference);
        let component = build(&root)?;
        root.check_used_modules_read()?;
        Ok(component)
    }

    fn root<'a>(&'a self, mode: LoadMode<'a>) -> Weights<'a> {
        Weights::new(&self.tensors, &self.precision, &self.backends, &self.reporter, mode)
    }
}

/// A component that either stays in memory, or is loaded for each use and then dropped.
pub enum Offloadable<Component> {
    Resident(Component),
    Offloaded(Box<dyn Fn() -> Result<Component> + Send>),
}

impl<Component> Offloadable<Component> {
    pub fn new(
        mut weights: OffloadedWeights,
        is_resident: bool,
        build: impl Fn(&Weights) -> Result<Component> + Send + 'static,
    ) -> Result<Self> {
        if is_resident {
            return weights.load(build).map(Self::Resident);
        }
        // Check names and shapes at once, so that a bad checkpoint fails the load and not the first request.
        build(&weights.root(LoadMode::DryRun(&Default::default())))?;
        // The caller of this load will have gone by the time of the later ones, which must not count as cancelled.
        weights.reporter.caller = None;
        Ok(Self::Offloaded(Box::new(move || weights.load(&build))))
    }

    /// Calls `work` with the component, loading it first if it is offloaded.
    pub fn with_loaded<T>(&self, work: impl FnOnce(&Component) -> Result<T>) -> Result<T> {
        match self {
            Self::Resident(component) => work(component),
            Self::Offloaded(load) => work(&load()?),
        }
    }
}
