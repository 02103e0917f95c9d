//! RMS norm and layer norm.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, HeadNorms};
use hanzo_engine_core::Result;

use crate::weights::Weights;

pub struct Norm {
    weight: Tensor<1>,
    /// A layer norm has a bias, and an RMS norm has none.
    bias: Option<Tensor<1>>,
    epsilon: f32,
}

impl Norm {
    pub fn rms(weights: &Weights, size: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: weights.vector("weight", size)?, bias: None, epsilon })
    }

    /// An RMS norm for an input whose elements were reordered. `stored_index` gives each one's index in the checkpoint.
    pub fn rms_permuted(
        weights: &Weights,
        size: usize,
        epsilon: f32,
        stored_index: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        Ok(Self { weight: permuted_vector(weights, "weight", size, stored_index)?, bias: None, epsilon })
    }

    /// An RMS norm with no stored weights: each of them is `gain`.
    pub fn rms_constant(weights: &Weights, size: usize, gain: f32, epsilon: f32) -> Self {
        Self { weight: weights.upload(vec![gain; size], size).reshape([size]), bias: None, epsilon }
    }

    pub fn layer(weights: &Weights, size: usize, epsilon: f32) -> Result<Self> {
        Self::layer_permuted(weights, size, epsilon, |index| index)
    }

    /// A layer norm that only scales.
    pub fn layer_without_bias(weights: &Weights, size: usize, epsilon: f32) -> Result<Self> {
        let zeros = weights.upload(vec![0.0; size], size).reshape([size]);
        Ok(Self { weight: weights.vector("weight", size)?, bias: Some(zeros), epsilon })
    }

    /// A layer norm for an input whose elements were reordered. `stored_index` gives each one's index in the checkpoint.
    pub(crate) fn layer_permuted(
        weights: &Weights,
        size: usize,
        epsilon: f32,
        stored_index: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        // Checkpoints that were converted from TensorFlow may keep its names.
        let [weight, bias] = if weights.has("gamma") { ["gamma", "beta"] } else { ["weight", "bias"] };
        Ok(Self {
            weight: permuted_vector(weights, weight, size, &stored_index)?,
            bias: Some(permuted_vector(weights, bias, size, &stored_index)?),
            epsilon,
        })
    }

    /// Folds a multiplication of the output into the weights.
    pub fn scaled_by(self, factor: f32) -> Self {
        Self { weight: self.weight * factor, bias: self.bias.map(|bias| bias * factor), ..self }
    }

    /// Adds `offset` to the weights, for a model that multiplies by `offset + weight`.
    pub fn offset_by(self, offset: f32) -> Self {
        Self { weight: self.weight.add_scalar(offset), ..self }
    }

    /// The RMS norms of query and key heads, in the form that the rope's kernel takes.
    pub fn qk_pair([query_norm, key_norm]: [Self; 2]) -> HeadNorms {
        ([query_norm.weight, key_norm.weight], query_norm.epsilon)
    }

    /// Normalizes each row. If the rows are wider than an RMS norm, each head of the norm's size is normalized alone.
    pub fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        match &self.bias {
            Some(bias) => backend.layer_norm(x, self.weight.clone(), bias.clone(), self.epsilon),
            None => backend.rms_norm(x, self.weight.clone(), self.epsilon),
        }
    }

    /// Returns `x + addend`, and the norm of that sum. An RMS norm computes both in one kernel.
    pub fn add_and_norm(
        &self,
        mut x: Tensor<2>,
        addend: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> (Tensor<2>, Tensor<2>) {
        if let Some(addend) = addend {
            if self.bias.is_none() {
                return backend.add_rms_norm(x, addend, self.weight.clone(), self.epsilon).into();
            }
            x = x + addend;
        }
        (x.clone(), self.forward(x, backend))
    }
}

fn permuted_vector(
    weights: &Weights,
    name: &str,
    size: usize,
    stored_index: impl Fn(usize) -> usize,
) -> Result<Tensor<1>> {
    let stored = weights.values(name, &[size])?;
    let permuted = (0..size).map(|index| stored[stored_index(index)]).collect();
    Ok(weights.upload(permuted, size).reshape([size]))
}
