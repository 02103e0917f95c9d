//! The linear layers that Gemma 4's image and audio towers share.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::Norm;
use hanzo_engine_layers::weights::{Linear, Weights};

/// A linear layer whose input and output may be clamped to the ranges that it was trained with.
pub(crate) struct ClippedLinear {
    linear: Linear,
    bounds: Option<Bounds>,
}

/// Each pair is the least and the greatest value.
#[derive(Clone, Copy)]
struct Bounds {
    input: [f32; 2],
    output: [f32; 2],
}

impl ClippedLinear {
    /// `is_clipped` is the config's `use_clipped_linears`. If that is missing, the tensors show it.
    pub fn load(
        weights: &Weights,
        name: &str,
        [inputs, outputs]: [usize; 2],
        is_clipped: Option<bool>,
    ) -> Result<Self> {
        let module = weights.at(name);
        let mut bounds = None;
        if is_clipped.unwrap_or(module.has("input_min")) {
            bounds = Some(Bounds {
                input: [module.scalar("input_min")?, module.scalar("input_max")?],
                output: [module.scalar("output_min")?, module.scalar("output_max")?],
            });
        }
        Ok(Self { linear: weights.linear(name, inputs, outputs)?, bounds })
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let Some(Bounds { input, output }) = self.bounds else { return self.linear.forward(x) };
        clamp(self.linear.forward(clamp(x, input)), output)
    }
}

/// A damaged file's bounds may be out of order, so each is applied alone.
fn clamp(x: Tensor<2>, [least, greatest]: [f32; 2]) -> Tensor<2> {
    x.clamp_min(least).clamp_max(greatest)
}

/// Takes a tower's output to the decoder's embeddings, through an RMS norm that has no weights.
pub(crate) struct Projector {
    norm: Norm,
    projection: Linear,
}

impl Projector {
    pub fn load(tower: &Weights, input_size: usize, text_hidden_size: usize, epsilon: f32) -> Result<Self> {
        Ok(Self {
            projection: tower.linear("embedding_projection", input_size, text_hidden_size)?,
            norm: Norm::rms_constant(tower, input_size, 1.0, epsilon),
        })
    }

    pub fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.projection.forward(self.norm.forward(x, backend))
    }
}
