//! The blocks that architectures are assembled from.

mod attention;
mod decoder;
mod encoder;
mod experts;
mod indexer;
mod latent;
mod mlp;
mod norm;
mod pass;
mod recurrent;
mod rope;
mod routing;
mod vit;
mod wrappers;

pub(crate) use attention::{Attention, Heads};
use burn::tensor::Tensor;
pub(crate) use decoder::{Decoder, Layer};
pub(crate) use encoder::{EncoderLayer, View, head_dim};
pub(crate) use experts::{Experts, Gating};
use hanzo_engine_kernels::Activation;
pub(crate) use indexer::{Indexer, IndexerShape};
pub(crate) use latent::{LatentAttention, LatentShape};
pub(crate) use mlp::{GatedMlp, Mlp};
pub(crate) use norm::Norm;
pub(crate) use pass::{ImageRows, Pass};
pub(crate) use recurrent::{DeltaNet, Mamba, RecurrentShape};
pub(crate) use rope::{Rope, RopeConfig};
pub(crate) use routing::{Router, Scores};
pub(crate) use vit::{Patches, StillWanted, Vit, Windows};
pub(crate) use wrappers::{Normalized, Parallel, Scaled};

use crate::Result;
use crate::backend::Backend;
use crate::cache::StateKind;
use crate::picture::Tile;

/// A whole model of text.
pub(crate) struct Network {
    pub stack: Box<dyn Stack>,
    /// From a token's hidden state to its logits, or from a text's pooled states to its scores or embedding.
    pub head: Mlp,
    pub vocab_size: usize,
    pub width: usize,
    /// The number of positions that it was trained for.
    pub context_length: usize,
    /// Whether tokens see those after them, so that a text must be computed in one step.
    pub is_bidirectional: bool,
    /// A sequence of more tokens than this has another rope.
    pub long_after: usize,
    /// Squeezes the logits to within this of zero.
    pub logit_cap: Option<f32>,
}

impl Network {
    pub fn logits(&self, hidden: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let capped =
            |logits: Tensor<2>, cap: f32| backend.activate(Activation::Tanh, logits / cap, None) * cap;
        Ok(self.logit_cap.into_iter().fold(self.head.forward(hidden, backend)?, capped))
    }
}

/// From tokens to their hidden states.
pub(crate) trait Stack: Send {
    fn states(&self) -> Vec<StateKind>;
    /// Runs the step's tokens, and returns the final hidden state of those at `rows`, if there are any.
    fn hidden(&self, rows: &[usize], pass: &mut Pass) -> Result<Option<Tensor<2>>>;

    fn has_experts(&self) -> bool {
        false
    }
}

/// An image encoder, with its projection into a decoder.
pub(crate) trait Tower: Send {
    /// The rows that replace the tile's tokens, and then any that are added to them before each later layer.
    fn encode(&self, tile: &Tile, backend: &dyn Backend, still_wanted: StillWanted)
    -> Result<Vec<Tensor<2>>>;
}

/// The part of a layer that lets tokens see each other.
pub(crate) trait Mixer: Send {
    fn state(&self) -> StateKind;
    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Result<Tensor<2>>;
}

/// The part of a layer that treats each token alone.
pub(crate) trait FeedForward: Send {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>>;

    fn has_experts(&self) -> bool {
        false
    }
}

/// The `rows` of `x`, which are in order, if there are any.
pub(crate) fn select(x: Tensor<2>, rows: &[usize], backend: &dyn Backend) -> Option<Tensor<2>> {
    match rows.len() {
        0 => None,
        all if all == x.dims()[0] => Some(x),
        _ => Some(backend.gather(&x, rows.iter().copied())),
    }
}
