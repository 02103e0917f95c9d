//! The weights of one part of a model, which can be loaded whenever it is needed.

use hanzo_engine_backend::Backends;
use hanzo_engine_core::Result;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_formats::Tensors;

use super::{LoadMode, Precision, Weights};

pub struct OffloadedWeights {
    pub tensors: Tensors,
    pub precision: Precision,
    pub backends: Backends,
    pub monitor: Reporter,
}

impl OffloadedWeights {
    pub fn load<Part>(&self, load: impl FnOnce(&Weights) -> Result<Part>) -> Result<Part> {
        let root =
            Weights::new(&self.tensors, &self.precision, &self.backends, &self.monitor, LoadMode::Inference);
        let part = load(&root)?;
        root.check_used_modules_read()?;
        Ok(part)
    }
}

/// A part that is either kept, or loaded for each use and then dropped.
pub enum Offloadable<Part> {
    Resident(Part),
    Offloaded(Box<dyn Fn() -> Result<Part> + Send>),
}

impl<Part> Offloadable<Part> {
    pub fn new(
        mut shelf: OffloadedWeights,
        is_kept: bool,
        load: impl Fn(&Weights) -> Result<Part> + Send + 'static,
    ) -> Result<Self> {
        if is_kept {
            return shelf.load(load).map(Self::Resident);
        }
        // Its names and shapes are checked now, and its matrices are not read.
        load(&Weights::new(
            &shelf.tensors,
            &shelf.precision,
            &shelf.backends,
            &shelf.monitor,
            LoadMode::DryRun(&Default::default()),
        ))?;
        shelf.monitor.caller = None;
        Ok(Self::Offloaded(Box::new(move || shelf.load(&load))))
    }

    pub fn with_loaded<T>(&self, work: impl FnOnce(&Part) -> Result<T>) -> Result<T> {
        match self {
            Self::Resident(part) => work(part),
            Self::Offloaded(load) => work(&load()?),
        }
    }
}
