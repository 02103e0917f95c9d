//! Offloading for pipelines of several models: a component can stay on disk, and be loaded only while it runs.
//!
//! Layers are offloaded to a GPU through `Backends::layers`, and experts to disk through
//! `Backends::mmap_expert_layers`.

use hanzo_engine_backend::Backends;
use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_formats::Tensors;

use super::{LoadMode, Precision, Weights};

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
