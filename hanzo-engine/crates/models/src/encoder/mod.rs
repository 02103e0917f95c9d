//! What BERT and its descendants share, so that a model file has only to name its tensors and say how it differs.
//!
//! [`TextEncoderConfig`] reads the sizes and loads the usual blocks. [`PostNormEncoder`] is BERT's forward pass.

mod post_norm;

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, RowSlice, Shard, Weights};
use hanzo_engine_layers::{
    Backbone, FeedForward, GatedMlp, Heads, LanguageModel, Mlp, Norm, Rope, RopeConfig, head_dim,
};
pub(crate) use post_norm::{Positions, PostNormEncoder, shared_cache};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Dimension, activation, parse};
use crate::names::NameTable;
use crate::settings::KeySet;

/// The keys that [`TextEncoderConfig::new`] deals with.
pub(crate) const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings
        layer_norm_eps hidden_act",
    fixed: "is_causal=false use_bidirectional_attention=true",
    ..KeySet::NONE
};

/// The keys as the file has them.
#[derive(Deserialize)]
struct RawConfig {
    vocab_size: Dimension,
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    head_dim: Option<Dimension>,
    rotary_dim: Option<Dimension>,
    max_position_embeddings: Dimension,
    layer_norm_eps: f32,
    hidden_act: String,
}

pub(crate) struct TextEncoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub heads: Heads,
    pub norm_eps: f32,
    activation: Activation,
    max_positions: usize,
    /// The row of the position embeddings that a text's first token has.
    first_position: usize,
}

impl TextEncoderConfig {
    pub fn new(config: &Value) -> Result<Self> {
        let raw: RawConfig = parse(config)?;
        let count = raw.num_attention_heads.0;
        let heads =
            Heads { query_heads: count, kv_heads: count, head_dim: head_dim(raw.hidden_size.0, count)? };
        for (key, stated) in [("head_dim", raw.head_dim), ("rotary_dim", raw.rotary_dim)] {
            if stated.is_some_and(|size| size.0 != heads.head_dim) {
                return Err(Error::Unsupported(format!(
                    "an encoder's `{key}` must be its width divided by its heads, which is {}",
                    heads.head_dim
                )));
            }
        }
        Ok(Self {
            vocab_size: raw.vocab_size.0,
            hidden_size: raw.hidden_size.0,
            intermediate_size: raw.intermediate_size.0,
            num_layers: raw.num_hidden_layers.0,
            heads,
            norm_eps: raw.layer_norm_eps,
            activation: activation(&raw.hidden_act)?,
            max_positions: raw.max_position_embeddings.0,
            first_position: 0,
        })
    }

    /// For a model that never uses the position embeddings before `first_position`.
    pub fn starting_at(self, first_position: usize) -> Result<Self> {
        if self.max_positions <= first_position {
            return Err(Error::InvalidModel("it has no positions after that of its padding".into()));
        }
        Ok(Self { first_position, ..self })
    }

    fn context_length(&self) -> usize {
        self.max_positions - self.first_position
    }

    /// The rope that `parameters` describe, which may be null. `theta` applies if they have none.
    pub fn rope(&self, parameters: &Value, theta: f32) -> Result<Rope> {
        let config = parse::<Option<RopeConfig>>(parameters)?.unwrap_or_default();
        let head_dim = self.heads.head_dim;
        if !head_dim.is_multiple_of(2) {
            return Err(Error::InvalidModel(format!("its rope cannot turn heads of {head_dim} values")));
        }
        let rope = Rope::new(&config, config.rope_theta.unwrap_or(theta), head_dim, self.max_positions)?;
        let is_partial = config.partial_rotary_factor.is_some_and(|fraction| fraction != 1.0);
        if is_partial || rope.long_rope_threshold() != usize::MAX {
            return Err(Error::Unsupported(
                "an encoder cannot have a `partial_rotary_factor` or LongRoPE".into(),
            ));
        }
        Ok(rope)
    }

    pub fn word_embeddings(&self, embeddings: &Weights) -> Result<Linear> {
        embeddings.linear("word_embeddings", self.hidden_size, self.vocab_size)
    }

    pub fn position_embeddings(&self, embeddings: &Weights) -> Result<Tensor<2>> {
        let all =
            embeddings.dense_matrix("position_embeddings.weight", self.max_positions, self.hidden_size)?;
        Ok(all.narrow(0, self.first_position, self.context_length()))
    }

    /// Returns `None` for a model with no token types.
    pub fn token_type_embeddings(&self, embeddings: &Weights, types: usize) -> Result<Option<Tensor<2>>> {
        if types == 0 {
            return Ok(None);
        }
        embeddings.dense_matrix("token_type_embeddings.weight", types, self.hidden_size).map(Some)
    }

    pub fn norm(&self, weights: &Weights, name: &str) -> Result<Norm> {
        Norm::layer(&weights.at(name), self.hidden_size, self.norm_eps)
    }

    /// Loads the layers, which are numbered directly under `weights`.
    pub fn layers<T>(&self, weights: &Weights, load: impl Fn(&Weights) -> Result<T>) -> Result<Vec<T>> {
        (0..self.num_layers).map(|index| load(&weights.at(index))).collect()
    }

    pub fn mlp(&self, weights: &Weights, names: [&str; 2]) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(Mlp::load(weights, names, self.mlp_sizes(), self.activation)?))
    }

    pub fn gated_mlp(
        &self,
        weights: &Weights,
        gate_up: [RowSlice; 2],
        down: &str,
    ) -> Result<Box<dyn FeedForward>> {
        Ok(Box::new(GatedMlp::load_named(weights, gate_up, down, self.mlp_sizes(), self.activation)?))
    }

    fn mlp_sizes(&self) -> [usize; 3] {
        [self.hidden_size, self.intermediate_size, self.hidden_size]
    }

    /// BERT's head: the model's pooler, which is a dense layer with tanh, and then a projection to the labels.
    pub fn pooler_and_classifier(&self, root: &Weights, model: &Weights, labels: usize) -> Result<Mlp> {
        let pooler = model.linear("pooler.dense", self.hidden_size, self.hidden_size)?;
        let projection = root.linear("classifier", self.hidden_size, labels)?;
        Ok(Mlp::default().then(pooler, Some(Activation::Tanh)).then(projection, None))
    }

    pub fn language_model(&self, backbone: impl Backbone + 'static, head: Mlp) -> LanguageModel {
        LanguageModel {
            backbone: Box::new(backbone),
            head,
            head_shard: Shard::default(),
            vocab_size: self.vocab_size,
            hidden_size: self.hidden_size,
            context_length: self.context_length(),
            is_bidirectional: true,
            long_rope_threshold: usize::MAX,
            logit_soft_cap: None,
            load_mtp_head: None,
        }
    }
}

/// The config with BERT's names for its keys. Each pair is a model's own name and BERT's, which wins if both are set.
pub(crate) fn with_bert_names(config: &Value, names: &NameTable) -> Value {
    let mut renamed = config.clone();
    for &(own, bert) in names {
        if config[bert].is_null() {
            renamed[bert] = config[own].clone();
        }
    }
    renamed
}
