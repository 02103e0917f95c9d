//! What decoder architectures share, so that a model file has only to say how it differs.
//!
//! A model file defines a struct that holds a [`DecoderConfig`] and the model's own settings, implements [`DecoderModel`]
//! for it, and returns [`assemble`] of it from its `configure` function. `text/llama.rs` is the smallest example. The
//! forward pass is that of [`hanzo_engine_layers::Decoder`].
//!
//! | If the model has | Its file |
//! |---|---|
//! | Layer norms, an ungated MLP, or scaled embeddings or logits | Sets a field of the [`DecoderConfig`] |
//! | Windows, QK norms, soft caps, or layers with no rope | Calls the `with_` methods of `Attention` |
//! | Norms or scales after its blocks | Builds the layer's `Sublayer`s itself |
//! | A new kind of mixer or feed-forward block | Implements `Mixer` or `FeedForward` |
//! | An MTP head | Says where, in its entry's `mtp_head` |
//! | Layers that share more than the residual stream | Implements `Backbone`, and takes the rest from [`OuterLayers`] |

mod blocks;
mod config;
mod moe;
mod mtp;

pub(crate) use config::{DecoderConfig, KEYS, LayerTypes, MlpKind, NormKind};
use hanzo_engine_core::Result;
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::{Linear, RowSlice, Shard, Weights};
use hanzo_engine_layers::{Backbone, Decoder, DecoderLayer, LanguageModel, Mlp, Norm};
pub(crate) use mtp::MtpLocation;

use crate::names::replace_in_names;
use crate::{Assemble, Task};

/// An architecture whose layers run on the shared decoder.
pub(crate) trait DecoderModel: Send {
    fn decoder(&self) -> &DecoderConfig;

    /// Builds a layer from the tensors under `model.layers.{index}`.
    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer>;
}

/// Returns the function that builds `model` once its weights are there.
pub(crate) fn assemble(model: impl DecoderModel + 'static) -> Assemble {
    Box::new(move |root, task| {
        let mut loaded = load(&model, root, task)?;
        loaded.load_mtp_head = Some(Box::new(move |root, _| mtp::load(&model, root)));
        Ok(loaded)
    })
}

fn load(model: &dyn DecoderModel, root: &Weights, task: Task) -> Result<LanguageModel> {
    let config = model.decoder();
    // The largest matrices are loaded first, while there is most room for their mapped originals.
    let OuterLayers { weights, embedding, embedding_shard, final_norm, head } =
        OuterLayers::load(config, root, task)?;
    let mut layers = Vec::new();
    for index in 0..config.num_layers {
        layers.push(model.layer(&weights.at("layers").at(index), index)?);
    }
    let embedding_scale = config.embedding_scale;
    let embedding_norm = config
        .normalizes_embeddings
        .then(|| Norm::rms_constant(root, config.hidden_size, 1.0, config.norm_eps()));
    let decoder = Decoder { embedding, embedding_shard, embedding_scale, embedding_norm, layers, final_norm };
    Ok(head.attach_to(decoder, config))
}

/// The parts of a decoder that come before and after its layers.
pub(crate) struct OuterLayers<'a> {
    /// The module that holds the embedding and the layers, which is usually `model`.
    pub weights: Weights<'a>,
    pub embedding: Linear,
    pub embedding_shard: Shard,
    pub final_norm: Norm,
    pub head: Head,
}

/// The head for a task, and the part of the vocabulary that this rank computes logits for.
pub(crate) struct Head {
    layers: Mlp,
    shard: Shard,
}

impl<'a> OuterLayers<'a> {
    pub fn load(config: &DecoderConfig, root: &Weights<'a>, task: Task) -> Result<Self> {
        Self::load_with_final_norm(config, root, task, |weights| config.norm(weights, "norm"))
    }

    /// For a model whose final norm is not the tensor `norm`. `load_norm` is given the module that holds the layers.
    pub fn load_with_final_norm(
        config: &DecoderConfig,
        root: &Weights<'a>,
        task: Task,
        load_norm: impl FnOnce(&Weights) -> Result<Norm>,
    ) -> Result<Self> {
        let weights = root.prefix_containing("embed_tokens.weight", "model");
        let embedding_shard = weights.shard_vocabulary(config.vocab_size + config.extra_embeddings);
        let embedding = load_vocabulary_matrix(config, &weights, "embed_tokens", &embedding_shard)?;

        let head_shard = root.shard_vocabulary(config.vocab_size);
        let head_layers = match task {
            Task::Generate => {
                load_lm_head(config, root, &weights, &head_shard)?.unwrap_or_else(|| embedding.clone()).into()
            }
            Task::Embed => Mlp::default(),
            Task::Classify { labels } => root.linear("score", config.hidden_size, labels)?.into(),
        };

        let mut final_norm = load_norm(&weights)?;
        if let (Task::Generate, Some(scale)) = (task, config.logit_scale) {
            // The head is linear, so scaling its input scales the logits.
            final_norm = final_norm.scaled_by(scale);
        }
        Ok(Self {
            weights,
            embedding,
            embedding_shard,
            final_norm,
            head: Head { layers: head_layers, shard: head_shard },
        })
    }
}

impl Head {
    pub fn attach_to(self, backbone: impl Backbone + 'static, config: &DecoderConfig) -> LanguageModel {
        LanguageModel {
            backbone: Box::new(backbone),
            head: self.layers,
            head_shard: self.shard,
            vocab_size: config.vocab_size,
            hidden_size: config.hidden_size,
            context_length: config.rope.context_length,
            is_bidirectional: config.is_bidirectional,
            long_rope_threshold: config.rope.long_rope_threshold(),
            logit_soft_cap: config.logit_soft_cap,
            load_mtp_head: None,
        }
    }
}

/// Returns `None` if the head is tied to the embedding. A stored head is used whatever the config says, unless it only
/// repeats the embedding.
fn load_lm_head(
    config: &DecoderConfig,
    root: &Weights,
    model: &Weights,
    shard: &Shard,
) -> Result<Option<Linear>> {
    let parent =
        if root.has("language_model.lm_head.weight") { root.at("language_model") } else { root.clone() };
    let is_tied = if parent.has("lm_head.weight") {
        !parent.has("lm_head.bias") && parent.are_identical("lm_head.weight", model, "embed_tokens.weight")?
    } else {
        config.may_tie_embeddings
    };
    if is_tied {
        return Ok(None);
    }
    load_vocabulary_matrix(config, &parent, "lm_head", shard).map(Some)
}

/// Loads this rank's rows of a matrix that has one for each token.
fn load_vocabulary_matrix(
    config: &DecoderConfig,
    weights: &Weights,
    name: &str,
    shard: &Shard,
) -> Result<Linear> {
    weights.linear_slices(config.hidden_size, [RowSlice::whole(name, shard.total).sharded(shard)])
}

/// Adapts a checkpoint that uses transformers' usual names, in which a shared expert has two spellings.
pub(crate) fn adapt_tensors(tensors: Tensors) -> Result<Tensors> {
    Ok(replace_in_names(tensors, &[(".shared_expert.", ".shared_experts.")]))
}
