//! A loaded model as the model runner sees it, and the traits that its parts implement.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;

use crate::kv_cache::CacheSpec;
use crate::weights::Shard;
use crate::{ForwardContext, LoadDraftHead, Mlp};

/// A long computation calls this between its layers. It fails once the result is no longer wanted.
pub type CancelCheck<'a> = &'a dyn Fn() -> Result<()>;

/// A text model: a backbone, and the head for its task.
pub struct LanguageModel {
    pub backbone: Box<dyn Backbone>,
    /// Maps a token's hidden state to its logits, or a text's pooled states to its scores or embedding.
    pub head: Mlp,
    /// The part of the vocabulary whose logits this rank's head computes.
    pub head_shard: Shard,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// The number of positions that the model was trained for.
    pub context_length: usize,
    /// Whether tokens attend to later tokens too, so that a text must be computed in one step.
    pub is_bidirectional: bool,
    /// A sequence of more tokens than this uses LongRoPE's long factors.
    pub long_rope_threshold: usize,
    /// With a cap, the logits become `cap × tanh(logits / cap)`.
    pub logit_soft_cap: Option<f32>,
    /// Builds the model's MTP head. The loader takes it, and calls it only if the checkpoint has a head that is wanted.
    pub load_mtp_head: Option<LoadDraftHead>,
}

impl LanguageModel {
    /// The logits over the whole vocabulary, for each row of final hidden states.
    pub fn logits(&self, hidden: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let mut logits = self.head.forward(hidden, backend)?;
        if let Some(cap) = self.logit_soft_cap {
            logits = backend.activate(Activation::Tanh, logits / cap, None) * cap;
        }
        self.head_shard.all_gather(logits, backend)
    }
}

/// All of a text model but its head: the embedding, the layers and the final norm.
pub trait Backbone: Send {
    /// What each layer keeps in the cache.
    fn cache_specs(&self) -> Vec<CacheSpec>;

    /// Runs the batch, and returns the final hidden states of the tokens at `output_rows`, or `None` if there are none.
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>>;

    /// The embeddings of the batch's tokens, for a draft head.
    fn embed_tokens(&self, _context: &ForwardContext) -> Result<Tensor<2>> {
        Err(Error::Unsupported("this model cannot have a draft head".into()))
    }

    fn has_experts(&self) -> bool {
        false
    }

    /// Whether the forward pass of this decoding batch can be captured, or be a replay of another's. A replay renews only
    /// the token ids, the block tables, the state slots and the [`BatchTables`](crate::BatchTables), so a pass that
    /// uploads or downloads anything else cannot.
    fn supports_cuda_graph(&self, _batch: &Batch) -> bool {
        false
    }
}

/// A vision or audio encoder, with its projection into a decoder's embedding space.
pub trait Tower: Send {
    /// Returns the embeddings that replace the item's placeholder tokens, and then any that are added to those tokens'
    /// hidden states before each later layer (DeepStack). For a decoder with cross-attention, the later tensors are
    /// instead the states that it attends to, and then any padding.
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>>;
}

/// The block of a layer that lets tokens see each other: attention or a recurrence.
///
/// A decoding step may be captured, so on one GPU it must take what it needs from the host through the context's tables.
pub trait Mixer: Send {
    /// What the block keeps in the cache.
    fn cache_spec(&self) -> CacheSpec;

    /// `layer` is the index of the block's layer, which is also that of its state in the cache.
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>>;

    /// Leaves in the cache what [`forward`](Self::forward) does, for tokens whose output is not needed.
    fn write_cache(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<()> {
        self.forward(x, layer, context).map(drop)
    }

    fn has_experts(&self) -> bool {
        false
    }
}

/// The block of a layer that treats each token alone. On one GPU it must not upload or download, as it may be captured.
pub trait FeedForward: Send {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>>;

    fn has_experts(&self) -> bool {
        false
    }
}

/// The given rows of `x`, or `None` if `rows` is empty. The rows must be distinct and ascending.
pub fn select_rows(x: Tensor<2>, rows: &[usize], backend: &dyn Backend) -> Option<Tensor<2>> {
    if rows.is_empty() {
        None
    } else if rows.len() == x.dims()[0] {
        Some(x)
    } else {
        Some(backend.gather(&x, rows.iter().copied()))
    }
}
