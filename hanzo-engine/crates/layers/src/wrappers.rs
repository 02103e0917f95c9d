//! Blocks that are made of other blocks.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;

use crate::kv_cache::CacheSpec;
use crate::{FeedForward, ForwardContext, Mixer, Norm};

/// A block whose output is normalized.
pub struct Normalized<Block: ?Sized>(pub Box<Block>, pub Norm);

/// A block whose output is multiplied.
pub struct Scaled<Block: ?Sized>(pub Box<Block>, pub f32);

/// The sum of a mixer and a feed-forward block, which read the same input.
pub struct Parallel<Block>(pub Block, pub Box<dyn FeedForward>);

impl<Block: Mixer> Mixer for Normalized<Block> {
    fn state_kind(&self) -> CacheSpec {
        self.0.state_kind()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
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
    fn state_kind(&self) -> CacheSpec {
        self.0.state_kind()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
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
    fn state_kind(&self) -> CacheSpec {
        self.0.state_kind()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        Ok(self.1.forward(x.clone(), pass.backend)? + self.0.forward(x, layer, pass)?)
    }
}
