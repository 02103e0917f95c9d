//! Normalization.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, HeadNorms};
use hanzo_engine_core::Result;

use crate::weights::Weights;

pub struct Norm {
    weight: Tensor<1>,
    /// A layer norm has one, and an RMS norm does not.
    bias: Option<Tensor<1>>,
    epsilon: f32,
}

impl Norm {
    pub fn rms(weights: &Weights, len: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: weights.vector("weight", len)?, bias: None, epsilon })
    }

    /// For inputs that have been rearranged: `stored` gives the place that each had.
    pub fn rms_permuted(
        weights: &Weights,
        len: usize,
        epsilon: f32,
        stored: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let all = weights.values("weight", &[len])?;
        let weight = weights.upload((0..len).map(|at| all[stored(at)]).collect(), len).reshape([len]);
        Ok(Self { weight, bias: None, epsilon })
    }

    pub fn layer(weights: &Weights, len: usize, epsilon: f32) -> Result<Self> {
        Self::layer_permuted(weights, len, epsilon, |row| row)
    }

    /// For inputs that have been rearranged: `stored` gives the place that each had.
    pub fn layer_permuted(
        weights: &Weights,
        len: usize,
        epsilon: f32,
        stored: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        // The first BERT checkpoints kept TensorFlow's names.
        let [weight, bias] = if weights.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        let load = |name| {
            weights
                .values(name, &[len])
                .map(|all| weights.upload((0..len).map(|at| all[stored(at)]).collect(), len).reshape([len]))
        };
        Ok(Self { weight: load(weight)?, bias: Some(load(bias)?), epsilon })
    }

    /// An RMS norm whose weights are all `gain`.
    pub fn rms_constant(weights: &Weights, len: usize, gain: f32, epsilon: f32) -> Self {
        Self { weight: weights.upload(vec![gain; len], len).reshape([len]), bias: None, epsilon }
    }

    pub fn scaled_by(self, factor: f32) -> Self {
        Self { weight: self.weight * factor, bias: self.bias.map(|bias| bias * factor), ..self }
    }

    /// For weights that are stored as their difference from `offset`.
    pub fn offset_by(self, offset: f32) -> Self {
        Self { weight: self.weight.add_scalar(offset), ..self }
    }

    /// Returns the sum, and its norm.
    pub fn add_and_norm(
        &self,
        x: Tensor<2>,
        addend: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> (Tensor<2>, Tensor<2>) {
        match (addend, &self.bias) {
            (Some(addend), None) => backend.add_rms_norm(x, addend, self.weight.clone(), self.epsilon).into(),
            (addend, _) => {
                let sum = addend.into_iter().fold(x, Tensor::add);
                (sum.clone(), self.forward(sum, backend))
            }
        }
    }

    /// The RMS norms of query and key heads, as a rotation takes them.
    pub fn qk_pair([queries, keys]: [Self; 2]) -> HeadNorms {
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
