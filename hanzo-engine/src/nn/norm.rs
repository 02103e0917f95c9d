//! Normalization.

use burn::tensor::Tensor;

use super::{FeedForward, Mixer, Pass};
use crate::Result;
use crate::backend::{Backend, HeadNorms};
use crate::cache::StateKind;
use crate::weights::Weights;

pub(crate) struct Norm {
    weight: Tensor<1>,
    /// A layer norm has one, and an RMS norm does not.
    bias: Option<Tensor<1>>,
    epsilon: f32,
}

/// A block whose output is normalized.
pub(crate) struct Normalized<Block>(pub Block, pub Norm);

impl Norm {
    pub fn rms(weights: &Weights, len: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: weights.vector("weight", len)?, bias: None, epsilon })
    }

    pub fn layer(weights: &Weights, len: usize, epsilon: f32) -> Result<Self> {
        // The first BERT checkpoints kept TensorFlow's names.
        let [weight, bias] = if weights.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        Ok(Self { weight: weights.vector(weight, len)?, bias: Some(weights.vector(bias, len)?), epsilon })
    }

    /// For weights that are stored as their difference from `offset`.
    pub fn offset_by(self, offset: f32) -> Self {
        Self { weight: self.weight.add_scalar(offset), ..self }
    }

    /// Returns the sum, and its norm.
    pub fn after_adding(
        &self,
        x: Tensor<2>,
        addend: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> (Tensor<2>, Tensor<2>) {
        match (addend, &self.bias) {
            (Some(addend), None) => backend.add_and_norm(x, addend, self.weight.clone(), self.epsilon).into(),
            (addend, _) => {
                let sum = addend.into_iter().fold(x, Tensor::add);
                (sum.clone(), self.forward(sum, backend))
            }
        }
    }

    /// The RMS norms of query and key heads, as a rotation takes them.
    pub fn of_heads([queries, keys]: [Self; 2]) -> HeadNorms {
        ([queries.weight, keys.weight], queries.epsilon)
    }

    /// Rows wider than an RMS norm are normalized a head at a time.
    pub fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        match &self.bias {
            Some(bias) => backend.layer_norm(x, self.weight.clone(), bias.clone(), self.epsilon),
            None => backend.rms_norm(x, self.weight.clone(), self.epsilon),
        }
    }
}

impl<Block: Mixer> Mixer for Normalized<Block> {
    fn state(&self) -> StateKind {
        self.0.state()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Tensor<2> {
        self.1.forward(self.0.forward(x, layer, pass), pass.backend)
    }
}

impl<Block: FeedForward> FeedForward for Normalized<Block> {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.1.forward(self.0.forward(x, backend), backend)
    }
}
