//! The layer of text and image encoders, in which each token sees its whole input.

use burn::tensor::Tensor;
use hanzo_engine_kernels::{Scoring, Span};

use super::{FeedForward, Norm};
use crate::backend::{Backend, KvCache};
use crate::weights::{Linear, Linears};
use crate::{Error, Result};

pub(crate) struct EncoderLayer {
    pub attention_norm: Norm,
    pub qkv: Linears<3>,
    pub output: Linear,
    pub feed_forward_norm: Norm,
    pub feed_forward: Box<dyn FeedForward>,
}

/// What the tokens of an encoder's layer can see.
pub(crate) struct View<'a> {
    pub backend: &'a dyn Backend,
    /// Nothing outlives a layer, so they can all use one.
    pub cache: &'a mut dyn KvCache,
    pub spans: &'a [Span<'a>],
    pub head_dim: usize,
    pub angles: Option<&'a Tensor<2>>,
}

impl EncoderLayer {
    pub fn attend(&self, x: Tensor<2>, view: &mut View) -> Tensor<2> {
        let [queries, keys, values] = self.qkv.forward_each(x);
        let [queries, keys] = view.angles.into_iter().fold([queries, keys], |heads, angles| {
            view.backend.rotate(heads, None, angles.clone(), view.head_dim)
        });
        self.output.forward(view.cache.attend(
            view.spans,
            [queries, keys, values],
            Scoring::of_heads(view.head_dim),
            None,
        ))
    }

    /// Normalizes before each block.
    pub fn forward(&self, x: Tensor<2>, view: &mut View) -> Result<Tensor<2>> {
        let x = self.attend(self.attention_norm.forward(x.clone(), view.backend), view) + x;
        Ok(self
            .feed_forward
            .forward(self.feed_forward_norm.forward(x.clone(), view.backend), view.backend)?
            + x)
    }
}

pub(crate) fn head_dim(width: usize, heads: usize) -> Result<usize> {
    let mismatch =
        || Error::InvalidModel(format!("a width of {width} cannot be divided among {heads} heads"));
    width.is_multiple_of(heads).then_some(width / heads).ok_or_else(mismatch)
}
