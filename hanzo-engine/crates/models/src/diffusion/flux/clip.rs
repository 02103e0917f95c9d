//! CLIP's text encoder, which gives FLUX one pooled embedding of the whole prompt.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Encoder, EncoderConfig, EncoderMask, EncoderNames, Norm};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::check_model_config;
use crate::settings::KeySet;

const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings
        hidden_act layer_norm_eps",
    // FLUX does not use CLIP's projection.
    harmless: "projection_dim",
    ..KeySet::NONE
};

#[derive(Clone, Deserialize)]
pub(super) struct ClipConfig {
    pub vocab_size: Dimension,
    pub hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    pub max_position_embeddings: Dimension,
    hidden_act: String,
    layer_norm_eps: f32,
}

impl ClipConfig {
    pub fn new(config: &Value) -> Result<Self> {
        check_model_config("text_encoder", config, &[&KEYS])?;
        let defaults =
            json!({"max_position_embeddings": 77, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5});
        parse(&with_defaults(config, defaults))
    }
}

pub(super) struct ClipTextEncoder {
    token_embedding: Linear,
    position_embedding: Tensor<2>,
    encoder: Encoder,
    norm: Norm,
}

impl ClipTextEncoder {
    pub fn load(root: &Weights, config: &ClipConfig) -> Result<Self> {
        let model = root.prefix_containing("embeddings.token_embedding.weight", "text_model");
        let hidden_size = config.hidden_size.0;
        let num_positions = config.max_position_embeddings.0;
        let layers = EncoderConfig {
            hidden_size,
            intermediate_size: config.intermediate_size.0,
            layers: config.num_hidden_layers.0,
            heads: config.num_attention_heads.0,
            epsilon: config.layer_norm_eps,
            activation: activation(&config.hidden_act)?,
        };
        Ok(Self {
            token_embedding: model.linear("embeddings.token_embedding", hidden_size, config.vocab_size.0)?,
            position_embedding: model.dense_matrix(
                "embeddings.position_embedding.weight",
                num_positions,
                hidden_size,
            )?,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, layers)?,
            norm: Norm::layer(&model.at("final_layer_norm"), hidden_size, layers.epsilon)?,
        })
    }

    /// Returns the hidden state of the last token. Attention is causal, so the prompt needs no padding.
    pub fn forward(
        &self,
        tokens: &[u32],
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let x =
            self.token_embedding.embed(tokens) + self.position_embedding.clone().narrow(0, 0, tokens.len());
        let x = self.encoder.forward(x, EncoderMask::Causal, None, backend, check_cancelled)?;
        Ok(self.norm.forward(x.narrow(0, tokens.len() - 1, 1), backend))
    }
}
