//! Normalization.

use burn::tensor::Tensor;

use super::Pass;
use crate::Result;
use crate::weights::Weights;

pub(crate) struct RmsNorm {
    weight: Tensor<1>,
    epsilon: f32,
}

impl RmsNorm {
    pub fn load(weights: &Weights, len: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: weights.vector("weight", len)?, epsilon })
    }

    /// Rows wider than the norm are normalized a head at a time.
    pub fn forward(&self, x: Tensor<2>, pass: &Pass) -> Tensor<2> {
        pass.backend.rms_norm(x, self.weight.clone(), self.epsilon)
    }
}
