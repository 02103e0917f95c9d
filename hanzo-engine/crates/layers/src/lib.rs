//! The blocks that architectures are assembled from.

#![expect(missing_docs, reason = "internal names need a comment only where it adds something")]

mod attention;
mod biased;
mod convolution;
mod cross;
mod decoder;
mod encoder;
mod experts;
mod indexer;
pub mod kv_cache;
mod latent;
mod mlp;
mod norm;
mod pass;
mod patches;
mod recurrent;
mod rope;
mod routing;
pub mod weights;
mod wrappers;

pub use attention::{Attention, AttentionTemperature, Heads};
pub use biased::{attend_with_bias, bias_by_distance};
use burn::tensor::Tensor;
pub use convolution::{Convolution, FeatureMap, Padding};
pub use cross::CrossAttention;
pub use decoder::{Decoder, DecoderLayer};
pub use encoder::{
    Encoder, EncoderAttentionContext, EncoderConfig, EncoderLayer, EncoderMask, EncoderNames, head_dim,
};
pub use experts::{ExpertGating, SparseMoe};
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::Activation;
pub use indexer::{Indexer, IndexerShape};
pub use latent::{LatentAttention, LatentShape};
pub use mlp::{GatedMlp, Mlp};
pub use norm::Norm;
pub use pass::{CrossAttentionInput, ForwardContext, MultimodalRows};
pub use patches::{
    NormalizationTable, NormalizedImage, PatchEmbedding, PatchPosition, axial_rope_table, block_order,
};
pub use recurrent::{GatedDeltaNet, Mamba2, RecurrentShape};
pub use rope::{Rope, RopeConfig, inverse_frequencies};
pub use routing::{Router, RouterScoring, top_k_indices};
pub use wrappers::{Normalized, Parallel, Scaled};

use crate::kv_cache::CacheSpec;
use crate::weights::Shard;

/// Is called between layers, and fails once the result is no longer wanted.
pub type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;

/// A whole model of text.
pub struct LanguageModel {
    pub backbone: Box<dyn Backbone>,
    /// From a token's hidden state to its logits, or from a text's pooled states to its scores or embedding.
    pub head: Mlp,
    /// The tokens whose logits the head gives.
    pub head_shard: Shard,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The number of positions that it was trained for.
    pub context_length: usize,
    /// Whether tokens see those after them, so that a text must be computed in one step.
    pub is_bidirectional: bool,
    /// A sequence of more tokens than this has another rope.
    pub long_rope_threshold: usize,
    /// Squeezes the logits to within this of zero.
    pub logit_soft_cap: Option<f32>,
    /// Whether it sends a device more than a step's usual tables, so that its steps cannot be replayed.
    pub prevents_cuda_graph: bool,
}

impl LanguageModel {
    pub fn logits(&self, hidden: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let capped =
            |logits: Tensor<2>, cap: f32| backend.activate(Activation::Tanh, logits / cap, None) * cap;
        let own = self.logit_soft_cap.into_iter().fold(self.head.forward(hidden, backend)?, capped);
        self.head_shard.all_gather(own, backend)
    }
}

/// From tokens to their hidden states.
pub trait Backbone: Send {
    fn state_kinds(&self) -> Vec<CacheSpec>;
    /// Runs the step's tokens, and returns the final hidden state of those at `rows`, if there are any.
    fn forward(&self, rows: &[usize], pass: &mut ForwardContext) -> Result<Option<Tensor<2>>>;

    fn has_experts(&self) -> bool {
        false
    }
}

/// An encoder of images or sounds, with its projection into a decoder.
pub trait Tower: Send {
    /// The rows that replace the tile's tokens, and then any that are added to them before each later layer.
    /// For a decoder with cross-attention, the later ones are instead what it attends to, and then any padding.
    fn encode(
        &self,
        tile: &MultimodalItem,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>>;
}

/// The part of a layer that lets tokens see each other.
pub trait Mixer: Send {
    fn state_kind(&self) -> CacheSpec;
    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>>;
}

/// The part of a layer that treats each token alone.
pub trait FeedForward: Send {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>>;

    fn has_experts(&self) -> bool {
        false
    }
}

/// The `rows` of `x`, which are in order, if there are any.
pub fn select_rows(x: Tensor<2>, rows: &[usize], backend: &dyn Backend) -> Option<Tensor<2>> {
    match rows.len() {
        0 => None,
        all if all == x.dims()[0] => Some(x),
        _ => Some(backend.gather(&x, rows.iter().copied())),
    }
}

/// `matrix`, whose rows have `columns` values, with its rows and columns exchanged.
pub fn transposed(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
