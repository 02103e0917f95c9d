//! The blocks that architectures are assembled from.

mod attention;
mod decoder;
mod mlp;
mod norm;
mod rope;

use std::sync::Arc;

pub(crate) use attention::{Attention, Heads};
use burn::tensor::Tensor;
pub(crate) use decoder::{Decoder, Layer};
pub(crate) use mlp::GatedMlp;
pub(crate) use norm::RmsNorm;
pub(crate) use rope::{Rope, RopeConfig};

use crate::backend::Backend;
use crate::cache::{Cache, StateKind};
use crate::step::Step;

/// The part of a layer that lets tokens see each other.
pub(crate) trait Mixer: Send {
    fn state(&self) -> StateKind;
    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Tensor<2>;
}

/// The part of a layer that treats each token alone.
pub(crate) trait FeedForward: Send {
    fn forward(&self, x: Tensor<2>, pass: &Pass) -> Tensor<2>;
}

/// One step on its way through a model, which itself never changes.
pub(crate) struct Pass<'a> {
    pub backend: &'a dyn Backend,
    pub step: &'a Step,
    pub cache: &'a mut Cache,
    angles: Vec<(Arc<Rope>, Tensor<2>)>,
}

impl<'a> Pass<'a> {
    pub fn new(backend: &'a dyn Backend, step: &'a Step, cache: &'a mut Cache) -> Self {
        Self { backend, step, cache, angles: Vec::new() }
    }

    /// Rotates heads to their tokens' positions. The angles are made once, for all the layers that share `rope`.
    fn rotate(&mut self, x: Tensor<2>, rope: &Arc<Rope>) -> Tensor<2> {
        let index = self.angles.iter().position(|(known, _)| Arc::ptr_eq(known, rope)).unwrap_or_else(|| {
            let angles = self.backend.upload(rope.angles(self.step.positions()), rope.head_dim());
            self.angles.push((Arc::clone(rope), angles));
            self.angles.len() - 1
        });
        self.backend.rotate(x, self.angles[index].1.clone())
    }
}
