//! Llama, and the assembly that its near relatives share.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, RowSlice, Shard, Weights};
use hanzo_engine_layers::{
    Attention, Backbone, Decoder, DecoderLayer, ExpertGating, FeedForward, GatedMlp, Heads, LanguageModel,
    Mixer, Mlp, Norm, Rope, RopeConfig, SparseMoe,
};
use serde::Deserialize;
use serde_json::Value;

use super::mixture::Mixture;
use crate::config::{Dimension, activation, is_bidirectional, parse};
use crate::names::replace_in_names;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, Capabilities, Task, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "llama",
    class: "LlamaForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&KEYS, &BIDIRECTIONAL, &LEFTOVERS],
    gguf: gguf::Mapping { interleaves_rope: true, ..gguf::Mapping::decoder(&["llama"]) },
    configure: |config| Ok(Llama::new(config)?.assemble(|llama, layer, _| llama.attention(layer, false))),
    adapt: |tensors| Ok(replace_in_names(tensors, &[(".shared_expert.", ".shared_experts.")])),
};

/// Those of [`DacConfig`] and of [`Mixture`], which all of Llama's relatives have.
pub(super) const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
        rotary_dim partial_rotary_factor max_position_embeddings original_max_position_embeddings hidden_act
        rms_norm_eps layer_norm_eps norm_epsilon rope_theta rope_scaling rope_parameters tie_word_embeddings
        num_experts num_local_experts n_routed_experts num_experts_per_tok moe_intermediate_size scoring_func
        router_jitter_noise n_group topk_group norm_topk_prob routed_scaling_factor",
    // The tensors show which layers have biases, experts and shared experts. The last few are for training.
    harmless: "attention_bias mlp_bias lm_head_bias use_bias decoder_sparse_step first_k_dense_replace mlp_layer_types
        mlp_only_layers moe_layer_freq n_shared_experts shared_expert_intermediate_size shared_intermediate_size
        input_jitter_noise output_router_logits",
    fixed: r#"is_causal=true use_bidirectional_attention=false rope_interleaved=false use_mrope=false
        position_embedding_type="rope" topk_method="greedy"|"group_limited_greedy"|"noaux_tc""#,
    ..KeySet::NONE
};

/// Models that were converted to Llama keep these from their first family, and transformers' Llama has no window.
const LEFTOVERS: KeySet = KeySet {
    harmless: "is_llama_config sliding_window max_window_layers",
    fixed: "use_sliding_window=false",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    vocab_size: Dimension,
    hidden_size: Dimension,
    intermediate_size: Option<Dimension>,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    num_key_value_heads: Option<Dimension>,
    head_dim: Option<Dimension>,
    rotary_dim: Option<Dimension>,
    partial_rotary_factor: Option<f64>,
    max_position_embeddings: Option<Dimension>,
    original_max_position_embeddings: Option<f32>,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    layer_norm_eps: Option<f32>,
    norm_epsilon: Option<f32>,
    rope_theta: Option<f32>,
    rope_scaling: Option<RopeConfig>,
    rope_parameters: Option<RopeConfig>,
    tie_word_embeddings: Option<bool>,
}

pub(super) struct Llama {
    config: Config,
    pub heads: Heads,
    pub rope: Arc<Rope>,
    pub activation: Activation,
    mixture: Option<Mixture>,
    pub is_bidirectional: bool,
    variation: Variation,
}

/// What a relative may change in the blocks that it shares.
#[derive(Clone, Copy, Default)]
pub(super) struct Variation {
    /// Is added to the stored weights of each norm.
    pub norm_offset: f32,
    pub has_layer_norms: bool,
    /// Whether a head's neighbours rotate together, rather than its halves.
    pub rotates_pairs: bool,
    /// Whether a feed-forward block is two layers with no gate.
    pub is_ungated: bool,
    pub expert_gating: Option<ExpertGating>,
    pub embedding_scale: Option<f32>,
    pub logit_scale: Option<f32>,
    pub logit_cap: Option<f32>,
    pub has_own_tables: bool,
    /// How many more tokens it can read than write.
    pub spare_embeddings: usize,
}

impl Llama {
    pub fn new(config: &Value) -> Result<Self> {
        let is_bidirectional = is_bidirectional(config);
        let (mixture, config) = (Mixture::new(config), parse::<Config>(config)?);
        let queries = config.num_attention_heads.0;
        let keys = config.num_key_value_heads.map_or(queries, |keys| keys.0);
        let dim = config.head_dim.map_or(config.hidden_size.0 / queries, |dim| dim.0);
        let heads = Heads::new(queries, keys, dim)?;
        let mut scaling = config.rope_scaling.clone().or(config.rope_parameters.clone()).unwrap_or_default();
        let original = &mut scaling.original_max_position_embeddings;
        *original = original.or(config.original_max_position_embeddings);
        let share = scaling.partial_rotary_factor.or(config.partial_rotary_factor).unwrap_or(1.0);
        let turned = config.rotary_dim.map_or((dim as f64 * share) as usize, |turned| turned.0);
        if !turned.is_multiple_of(2) || !(2..=dim).contains(&turned) {
            return Err(Error::InvalidModel(format!(
                "its rope cannot turn {turned} values of heads of {dim}"
            )));
        }
        let nested_theta =
            scaling.rope_theta.or(config.rope_parameters.as_ref().and_then(|rope| rope.rope_theta));
        let theta = nested_theta.or(config.rope_theta).unwrap_or(10_000.0);
        let rope = Rope::new(
            &scaling,
            theta,
            turned,
            config.max_position_embeddings.map_or(2048, |length| length.0),
        )?;
        Ok(Self {
            heads,
            rope: Arc::new(rope),
            activation: activation(config.hidden_act.as_deref().unwrap_or("silu"))?,
            mixture: mixture?,
            is_bidirectional,
            variation: Variation::default(),
            config,
        })
    }

    pub fn with(self, variation: Variation) -> Self {
        Self { variation, ..self }
    }

    pub fn epsilon(&self) -> f32 {
        self.config
            .rms_norm_eps
            .or(self.config.layer_norm_eps)
            .or(self.config.norm_epsilon)
            .unwrap_or(if self.variation.has_layer_norms { 1e-5 } else { 1e-6 })
    }

    pub fn width(&self) -> usize {
        self.config.hidden_size.0
    }

    pub fn layers(&self) -> usize {
        self.config.num_hidden_layers.0
    }

    pub fn norm(&self, weights: &Weights, len: usize) -> Result<Norm> {
        let load = if self.variation.has_layer_norms { Norm::layer } else { Norm::rms };
        Ok(load(weights, len, self.epsilon())?.offset_by(self.variation.norm_offset))
    }

    /// The attention of a layer, with norms on its query and key heads if `normalized`.
    pub fn attention(&self, layer: &Weights, normalized: bool) -> Result<Attention> {
        let weights = layer.at("self_attn");
        let mut qkv = self.heads.qkv_parts(&weights);
        for part in qkv.iter_mut().take(2).filter(|_| self.variation.rotates_pairs) {
            *part = part.with_interleaved_rope(self.heads.head_dim, self.rope.rotary_dim());
        }
        let attention = Attention::load(&weights, self.width(), self.heads, qkv, Arc::clone(&self.rope))?
            .bidirectional(self.is_bidirectional);
        match normalized {
            true => attention.with_qk_norms(&weights, |weights, len| self.norm(weights, len)),
            false => Ok(attention),
        }
    }

    /// A layer has experts if it has a router, and a shared expert if it has those weights.
    pub fn feed_forward(&self, layer: &Weights) -> Result<Box<dyn FeedForward>> {
        let (weights, width) = (layer.at("mlp"), self.width());
        let shared = Some(weights.at("shared_experts")).filter(|shared| shared.has("down_proj.weight"));
        let shared = shared
            .map(|shared| {
                GatedMlp::load(&shared, width, shared.columns_of("down_proj.weight")?, self.activation)
            })
            .transpose()?;
        let missing = |key| Error::InvalidModel(format!("its config has no `{key}`"));
        if weights.has("gate.weight") {
            let Mixture { router, inner } = self.mixture.as_ref().ok_or_else(|| missing("num_experts"))?;
            let gating = self.variation.expert_gating.unwrap_or(ExpertGating::Plain(self.activation));
            return Ok(Box::new(SparseMoe::load(&weights, [width, *inner], router.clone(), gating, shared)?));
        }
        let inner = self.config.intermediate_size.ok_or_else(|| missing("intermediate_size"))?.0;
        Ok(match shared.filter(|_| self.mixture.is_none()) {
            Some(only) => Box::new(only),
            None if self.variation.is_ungated => Box::new(Mlp::load(
                &weights,
                ["up_proj", "down_proj"],
                [width, inner, width],
                self.activation,
            )?),
            None => Box::new(GatedMlp::load(&weights, width, inner, self.activation)?),
        })
    }

    /// Puts Llama's two norms before these blocks.
    pub fn layer(
        &self,
        weights: &Weights,
        mixer: Box<dyn Mixer>,
        feed_forward: Box<dyn FeedForward>,
    ) -> Result<DecoderLayer> {
        let norm = |name| self.norm(&weights.at(name), self.width());
        Ok(DecoderLayer {
            mixer_norm: Some(norm("input_layernorm")?),
            mixer,
            feed_forward: Some((norm("post_attention_layernorm")?, feed_forward)),
        })
    }

    /// Llama's layers, each with the mixer that is made from its weights and its index.
    pub fn assemble<Block: Mixer + 'static>(
        self,
        mixer: impl Fn(&Self, &Weights, usize) -> Result<Block> + 'static,
    ) -> Assemble {
        self.assemble_from(move |llama, weights, index| {
            llama.layer(weights, Box::new(mixer(llama, weights, index)?), llama.feed_forward(weights)?)
        })
    }

    pub fn assemble_from(
        self,
        layer: impl Fn(&Self, &Weights, usize) -> Result<DecoderLayer> + 'static,
    ) -> Assemble {
        self.assemble_around(move |llama, model, embedding, norm| {
            let layers = (0..llama.layers()).map(|index| layer(llama, &model.at("layers").at(index), index));
            let (embedding_scale, layers) = (llama.variation.embedding_scale, layers.collect::<Result<_>>()?);
            let embedding_share = llama.embedding_share(model);
            Ok(Box::new(Decoder {
                embedding,
                embedding_shard: embedding_share,
                embedding_scale,
                layers,
                norm,
            }))
        })
    }

    /// Llama's head, on a stack that is given the embedding and the last norm.
    pub fn assemble_around(
        self,
        stack: impl FnOnce(&Self, &Weights, Linear, Norm) -> Result<Box<dyn Backbone>> + 'static,
    ) -> Assemble {
        Box::new(move |root, task| {
            let (model, width) = (root.prefix_containing("embed_tokens.weight", "model"), self.width());
            // The largest matrices go first, while there is most room for their mapped originals.
            let (share, head_share) =
                (self.embedding_share(&model), root.shard_vocabulary(self.config.vocab_size.0));
            let embedding =
                model.linear_slices(width, [RowSlice::whole("embed_tokens", share.total).sharded(&share)])?;
            let head = match task {
                Task::Generate => self.language_head(root, &model, &embedding, &head_share)?.into(),
                Task::Embed => Mlp::default(),
                Task::Classify { labels } => root.linear("score", width, labels)?.into(),
            };
            let logit_scale = self.variation.logit_scale.filter(|_| matches!(task, Task::Generate));
            let norm = logit_scale.into_iter().fold(self.norm(&model.at("norm"), width)?, Norm::scaled_by);
            Ok(LanguageModel {
                backbone: stack(&self, &model, embedding, norm)?,
                head,
                head_shard: head_share,
                vocab_size: self.config.vocab_size.0,
                hidden_size: width,
                context_length: self.rope.context_length,
                is_bidirectional: self.is_bidirectional,
                long_rope_threshold: self.rope.long_rope_threshold(),
                logit_soft_cap: self.variation.logit_cap,
                prevents_cuda_graph: self.variation.has_own_tables,
            })
        })
    }

    fn embedding_share(&self, model: &Weights) -> Shard {
        model.shard_vocabulary(self.config.vocab_size.0 + self.variation.spare_embeddings)
    }

    /// A stored head is used whatever the config says, unless it only repeats the embedding.
    fn language_head(
        &self,
        root: &Weights,
        model: &Weights,
        embedding: &Linear,
        share: &Shard,
    ) -> Result<Linear> {
        let outer =
            if root.has("language_model.lm_head.weight") { root.at("language_model") } else { root.clone() };
        let tied = match outer.has("lm_head.weight") {
            true => {
                !outer.has("lm_head.bias")
                    && outer.are_identical("lm_head.weight", model, "embed_tokens.weight")?
            }
            false => self.config.tie_word_embeddings != Some(false),
        };
        if tied {
            Ok(embedding.clone())
        } else {
            outer.linear_slices(self.width(), [RowSlice::whole("lm_head", share.total).sharded(share)])
        }
    }
}
