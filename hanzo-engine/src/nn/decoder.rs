//! A stack of pre-norm residual layers between an embedding and an output head.

use burn::tensor::Tensor;

use super::{FeedForward, Mixer, Pass, RmsNorm};
use crate::cache::StateKind;
use crate::weights::Linear;

pub(crate) struct Layer {
    pub mixer_norm: RmsNorm,
    pub mixer: Box<dyn Mixer>,
    pub feed_forward_norm: RmsNorm,
    pub feed_forward: Box<dyn FeedForward>,
}

pub(crate) struct Decoder {
    pub vocab_size: usize,
    /// The number of positions that the model was trained for.
    pub context_length: usize,
    pub embedding: Linear,
    pub layers: Vec<Layer>,
    pub norm: RmsNorm,
    pub head: Linear,
}

impl Decoder {
    pub fn states(&self) -> Vec<StateKind> {
        self.layers.iter().map(|layer| layer.mixer.state()).collect()
    }

    /// Runs the step's tokens, and returns the final hidden state of those at `rows`, if there are any.
    pub fn hidden(&self, rows: &[usize], pass: &mut Pass) -> Option<Tensor<2>> {
        let mut x = self.embedding.rows(&pass.step.tokens);
        for (index, layer) in self.layers.iter().enumerate() {
            let mixed = layer.mixer.forward(layer.mixer_norm.forward(x.clone(), pass), index, pass);
            x = x + mixed;
            // Nothing after the last mixer is cached, so only the wanted rows need to go on.
            if index + 1 == self.layers.len() {
                x = select(x, rows)?;
            }
            let fed = layer.feed_forward.forward(layer.feed_forward_norm.forward(x.clone(), pass), pass);
            x = x + fed;
        }
        Some(self.norm.forward(x, pass))
    }
}

fn select(x: Tensor<2>, rows: &[usize]) -> Option<Tensor<2>> {
    match rows.len() {
        0 => None,
        all if all == x.dims()[0] => Some(x),
        _ => Some(Tensor::cat(rows.iter().map(|&row| x.clone().narrow(0, row, 1)).collect(), 0)),
    }
}
