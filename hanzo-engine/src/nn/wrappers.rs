//! Blocks that are made of other blocks.

use burn::tensor::Tensor;

use super::{FeedForward, Mixer, Norm, Pass};
use crate::Result;
use crate::backend::Backend;
use crate::cache::StateKind;

/// A block whose output is normalized.
pub(crate) struct Normalized<Block: ?Sized>(pub Box<Block>, pub Norm);

/// A block whose output is multiplied.
pub(crate) struct Scaled<Block: ?Sized>(pub Box<Block>, pub f32);

/// The sum of a mixer and a feed-forward block, which read the same input.
pub(crate) struct Parallel<Block>(pub Block, pub Box<dyn FeedForward>);

impl<Block: Mixer> Mixer for Normalized<Block> {
    fn state(&self) -> StateKind {
        self.0.state()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Result<Tensor<2>> {
        Ok(self.1.forward(self.0.forward(x, layer, pass)?, pass.backend))
    }
}

impl FeedForward for Normalized<dyn FeedForward> {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        Ok(self.1.forward(self.0.forward(x, backend)?, backend))
    }

    fn has_experts(&self) -> bool {
        self.0.has_experts()
    }
}

impl Mixer for Scaled<dyn Mixer> {
    fn state(&self) -> StateKind {
        self.0.state()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Result<Tensor<2>> {
        Ok(self.0.forward(x, layer, pass)? * self.1)
    }
}

impl FeedForward for Scaled<dyn FeedForward> {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        Ok(self.0.forward(x, backend)? * self.1)
    }

    fn has_experts(&self) -> bool {
        self.0.has_experts()
    }
}

impl<Block: Mixer> Mixer for Parallel<Block> {
    fn state(&self) -> StateKind {
        self.0.state()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Result<Tensor<2>> {
        Ok(self.1.forward(x.clone(), pass.backend)? + self.0.forward(x, layer, pass)?)
    }
}
