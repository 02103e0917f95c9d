//! A stack of pre-norm residual layers over an embedding.

use burn::tensor::Tensor;

use super::{FeedForward, Mixer, Norm, Pass, Stack, select};
use crate::cache::StateKind;
use crate::weights::Linear;

pub(crate) struct Layer {
    pub mixer_norm: Norm,
    pub mixer: Box<dyn Mixer>,
    pub feed_forward_norm: Norm,
    pub feed_forward: Box<dyn FeedForward>,
}

pub(crate) struct Decoder {
    pub embedding: Linear,
    pub embedding_scale: Option<f32>,
    pub layers: Vec<Layer>,
    pub norm: Norm,
}

impl Stack for Decoder {
    fn states(&self) -> Vec<StateKind> {
        self.layers.iter().map(|layer| layer.mixer.state()).collect()
    }

    fn hidden(&self, rows: &[usize], pass: &mut Pass) -> Option<Tensor<2>> {
        let (mut x, backend) = (self.embedding.rows(&pass.step.tokens), pass.backend);
        x = self.embedding_scale.into_iter().fold(x, Tensor::mul_scalar);
        x = pass.merge_images(x, 0, |_, image| image);
        for (index, layer) in self.layers.iter().enumerate() {
            if index > 0 {
                x = pass.merge_images(x, index, Tensor::add);
            }
            let mixed = layer.mixer.forward(layer.mixer_norm.forward(x.clone(), backend), index, pass);
            x = x + mixed;
            // Nothing after the last mixer is cached, so only the wanted rows need to go on.
            if index + 1 == self.layers.len() {
                x = select(x, rows)?;
            }
            let fed =
                layer.feed_forward.forward(layer.feed_forward_norm.forward(x.clone(), backend), backend);
            x = x + fed;
        }
        Some(self.norm.forward(x, backend))
    }
}
