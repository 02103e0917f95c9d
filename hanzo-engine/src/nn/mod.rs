//! The blocks that architectures are assembled from.

mod attention;
#[cfg(any(feature = "audio", feature = "diffusion"))]
mod biased;
mod convolution;
mod cross;
mod decoder;
mod encoder;
mod experts;
mod indexer;
mod latent;
mod mlp;
mod norm;
mod pass;
mod patches;
mod recurrent;
mod rope;
mod routing;
mod wrappers;

pub(crate) use attention::{Attention, Heads, Warming};
#[cfg(any(feature = "audio", feature = "diffusion"))]
pub(crate) use biased::{attend_with_bias, bias_by_distance};
use burn::tensor::Tensor;
pub(crate) use convolution::{Convolution, Grid, Padding};
pub(crate) use cross::CrossAttention;
pub(crate) use decoder::{Decoder, Layer};
pub(crate) use encoder::{Encoder, EncoderLayer, EncoderNames, EncoderShape, Reach, View, head_dim};
pub(crate) use experts::{Experts, Gating};
use hanzo_engine_kernels::Activation;
pub(crate) use indexer::{Indexer, IndexerShape};
pub(crate) use latent::{LatentAttention, LatentShape};
pub(crate) use mlp::{GatedMlp, Mlp};
pub(crate) use norm::Norm;
pub(crate) use pass::{ImageRows, Pass, Seen};
pub(crate) use patches::{Colours, Levels, Patches, Place, angles_of, in_blocks};
pub(crate) use recurrent::{DeltaNet, Mamba, RecurrentShape};
pub(crate) use rope::{Rope, RopeConfig, frequencies};
#[cfg(feature = "audio")]
pub(crate) use routing::largest;
pub(crate) use routing::{Router, Scores};
pub(crate) use wrappers::{Normalized, Parallel, Scaled};

use crate::Result;
use crate::backend::Backend;
use crate::cache::StateKind;
use crate::picture::Tile;
use crate::weights::Share;

/// Is called between layers, and fails once the result is no longer wanted.
pub(crate) type StillWanted<'a> = &'a dyn Fn() -> Result<()>;

/// A whole model of text.
pub(crate) struct Network {
    pub stack: Box<dyn Stack>,
    /// From a token's hidden state to its logits, or from a text's pooled states to its scores or embedding.
    pub head: Mlp,
    /// The tokens whose logits the head gives.
    pub head_share: Share,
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
    /// Whether it sends a device more than a step's usual tables, so that its steps cannot be replayed.
    pub has_own_tables: bool,
}

impl Network {
    pub fn logits(&self, hidden: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let capped =
            |logits: Tensor<2>, cap: f32| backend.activate(Activation::Tanh, logits / cap, None) * cap;
        let own = self.logit_cap.into_iter().fold(self.head.forward(hidden, backend)?, capped);
        self.head_share.joined(own, backend)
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

/// An encoder of images or sounds, with its projection into a decoder.
pub(crate) trait Tower: Send {
    /// The rows that replace the tile's tokens, and then any that are added to them before each later layer.
    /// For a decoder with cross-attention, the later ones are instead what it attends to, and then any padding.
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

/// `matrix`, whose rows have `columns` values, with its rows and columns exchanged.
pub(crate) fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
