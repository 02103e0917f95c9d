//! The weights of one part of a model, which can be loaded whenever it is needed.

use super::Precision;
use crate::backend::Backends;
use crate::format::Tensors;
use crate::monitor::Monitor;
#[cfg(any(feature = "audio", feature = "diffusion"))]
use {
    super::{Purpose, Weights},
    crate::Result,
};

#[cfg_attr(not(any(feature = "audio", feature = "diffusion")), expect(dead_code))]
pub(crate) struct Shelf {
    pub tensors: Tensors,
    pub precision: Precision,
    pub backends: Backends,
    pub monitor: Monitor,
}

#[cfg(any(feature = "audio", feature = "diffusion"))]
impl Shelf {
    pub fn load<Part>(&self, load: impl FnOnce(&Weights) -> Result<Part>) -> Result<Part> {
        let root =
            Weights::new(&self.tensors, &self.precision, &self.backends, &self.monitor, Purpose::Plain);
        let part = load(&root)?;
        root.check_used_modules_read()?;
        Ok(part)
    }
}

/// A part that is either kept, or loaded for each use and then dropped.
#[cfg(feature = "diffusion")]
pub(crate) enum Staged<Part> {
    Kept(Part),
    InTurn(Box<dyn Fn() -> Result<Part> + Send>),
}

#[cfg(feature = "diffusion")]
impl<Part> Staged<Part> {
    pub fn new(
        mut shelf: Shelf,
        is_kept: bool,
        load: impl Fn(&Weights) -> Result<Part> + Send + 'static,
    ) -> Result<Self> {
        if is_kept {
            return shelf.load(load).map(Self::Kept);
        }
        // Its names and shapes are checked now, and its matrices are not read.
        load(&Weights::new(
            &shelf.tensors,
            &shelf.precision,
            &shelf.backends,
            &shelf.monitor,
            Purpose::Survey(&Default::default()),
        ))?;
        shelf.monitor.caller = None;
        Ok(Self::InTurn(Box::new(move || shelf.load(&load))))
    }

    pub fn with<T>(&self, work: impl FnOnce(&Part) -> Result<T>) -> Result<T> {
        match self {
            Self::Kept(part) => work(part),
            Self::InTurn(load) => work(&load()?),
        }
    }
}
