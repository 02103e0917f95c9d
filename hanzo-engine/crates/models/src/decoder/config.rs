//! The settings that all decoders have, read from a config in transformers' form.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::{ExpertGating, Heads, Rope, RopeConfig};
use serde::Deserialize;
use serde_json::Value;

use super::moe::MoeConfig;
use crate::config::{Dimension, activation, is_bidirectional, parse};
use crate::settings::KeySet;

/// The keys that [`DecoderConfig::new`] deals with.
pub(crate) const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim
        rotary_dim partial_rotary_factor max_position_embeddings original_max_position_embeddings hidden_act
        rms_norm_eps layer_norm_eps norm_epsilon rope_theta rope_scaling rope_parameters tie_word_embeddings
        num_experts num_local_experts n_routed_experts num_experts_per_tok moe_intermediate_size scoring_func
        router_jitter_noise n_group topk_group norm_topk_prob routed_scaling_factor",
    // The tensors show which layers have biases, experts and shared experts. The last two keys are for training.
    harmless: "attention_bias mlp_bias lm_head_bias use_bias decoder_sparse_step first_k_dense_replace mlp_layer_types
        mlp_only_layers moe_layer_freq n_shared_experts shared_expert_intermediate_size shared_intermediate_size
        input_jitter_noise output_router_logits",
    fixed: r#"is_causal=true use_bidirectional_attention=false rope_interleaved=false use_mrope=false
        position_embedding_type="rope" topk_method="greedy"|"group_limited_greedy"|"noaux_tc""#,
    ..KeySet::NONE
};

/// The mathematics of a decoder. [`Self::new`] reads the sizes and gives the rest their commonest values, and a model's
/// file then sets the fields in which it differs.
pub(crate) struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub num_layers: usize,

    /// Rows that the embedding has beyond `vocab_size`, for tokens that the model reads and never writes.
    pub extra_embeddings: usize,
    pub embedding_scale: Option<f32>,
    /// Whether the embeddings go through an RMS norm that has no weights.
    pub normalizes_embeddings: bool,

    pub norm_kind: NormKind,
    /// What is added to the stored weights of each norm.
    pub norm_offset: f32,
    stated_norm_eps: Option<f32>,

    pub heads: Heads,
    pub rope: Arc<Rope>,
    /// Whether the checkpoint's rope rotates neighbouring elements together, rather than a head's two halves.
    pub interleaved_rope: bool,
    pub is_bidirectional: bool,

    pub mlp_kind: MlpKind,
    pub activation: Activation,
    /// The width inside a dense MLP. A model whose layers all have experts needs none.
    pub(super) intermediate_size: Option<usize>,
    pub(super) moe: Option<MoeConfig>,
    pub expert_gating: ExpertGating,

    /// Whether the embedding may serve as the head, if the checkpoint has no other.
    pub(super) may_tie_embeddings: bool,
    pub logit_scale: Option<f32>,
    pub logit_soft_cap: Option<f32>,
}

#[derive(Clone, Copy)]
pub(crate) enum NormKind {
    Rms,
    Layer,
}

#[derive(Clone, Copy)]
pub(crate) enum MlpKind {
    /// `down_proj(activation(gate_proj(x)) × up_proj(x))`.
    Gated,
    /// `down_proj(activation(up_proj(x)))`.
    Ungated,
}

/// The keys as the file has them.
#[derive(Deserialize)]
struct RawConfig {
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

impl DecoderConfig {
    pub fn new(config: &Value) -> Result<Self> {
        let raw: RawConfig = parse(config)?;
        let heads = raw.heads()?;
        let rope = raw.rope(heads.head_dim)?;
        let activation = activation(raw.hidden_act.as_deref().unwrap_or("silu"))?;
        Ok(Self {
            vocab_size: raw.vocab_size.0,
            hidden_size: raw.hidden_size.0,
            num_layers: raw.num_hidden_layers.0,
            extra_embeddings: 0,
            embedding_scale: None,
            normalizes_embeddings: false,
            norm_kind: NormKind::Rms,
            norm_offset: 0.0,
            stated_norm_eps: raw.rms_norm_eps.or(raw.layer_norm_eps).or(raw.norm_epsilon),
            heads,
            rope: Arc::new(rope),
            interleaved_rope: false,
            is_bidirectional: is_bidirectional(config),
            mlp_kind: MlpKind::Gated,
            activation,
            intermediate_size: raw.intermediate_size.map(usize::from),
            moe: MoeConfig::new(config)?,
            expert_gating: ExpertGating::Plain(activation),
            may_tie_embeddings: raw.tie_word_embeddings != Some(false),
            logit_scale: None,
            logit_soft_cap: None,
        })
    }

    pub fn norm_eps(&self) -> f32 {
        self.stated_norm_eps.unwrap_or(match self.norm_kind {
            NormKind::Rms => 1e-6,
            NormKind::Layer => 1e-5,
        })
    }
}

impl RawConfig {
    fn heads(&self) -> Result<Heads> {
        let query_heads = self.num_attention_heads.0;
        let kv_heads = self.num_key_value_heads.map_or(query_heads, usize::from);
        let head_dim = self.head_dim.map_or(self.hidden_size.0 / query_heads, usize::from);
        Heads::new(query_heads, kv_heads, head_dim)
    }

    /// transformers 5 keeps all of the rope's settings in `rope_parameters`. Older configs have the scaling in
    /// `rope_scaling`, and the rest at the top level.
    fn rope(&self, head_dim: usize) -> Result<Rope> {
        let mut rope = self.rope_scaling.clone().or(self.rope_parameters.clone()).unwrap_or_default();
        rope.original_max_position_embeddings =
            rope.original_max_position_embeddings.or(self.original_max_position_embeddings);

        rope.partial_rotary_factor = rope.partial_rotary_factor.or(self.partial_rotary_factor);
        let rotary_fraction = rope.partial_rotary_factor.filter(|_| !rope.is_proportional()).unwrap_or(1.0);
        let rotary_dim = self.rotary_dim.map_or((head_dim as f64 * rotary_fraction) as usize, usize::from);
        if !rotary_dim.is_multiple_of(2) || !(2..=head_dim).contains(&rotary_dim) {
            return Err(Error::InvalidModel(format!(
                "its rope cannot turn {rotary_dim} values of heads of {head_dim}"
            )));
        }

        let parameters_theta = self.rope_parameters.as_ref().and_then(|parameters| parameters.rope_theta);
        let theta = rope.rope_theta.or(parameters_theta).or(self.rope_theta).unwrap_or(10_000.0);
        Rope::new(&rope, theta, rotary_dim, self.max_position_embeddings.map_or(2048, usize::from))
    }
}

/// A config's `layer_types`, which names the kind of each layer's mixer. Where it is missing, each model has a rule of its own.
#[derive(Default, Deserialize)]
pub(crate) struct LayerTypes(Option<Vec<String>>);

impl LayerTypes {
    /// Whether a layer is of this kind, or `None` if the config does not say.
    pub fn is(&self, layer: usize, kind: &str) -> Option<bool> {
        Some(self.0.as_ref()?.get(layer)? == kind)
    }

    pub fn is_sliding(&self, layer: usize) -> Option<bool> {
        self.is(layer, "sliding_attention")
    }
}
