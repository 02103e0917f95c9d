//! CLIP's text encoder, from which FLUX takes one row for a whole prompt.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Encoder, EncoderConfig, EncoderMask, EncoderNames, Norm};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};

#[derive(Clone, Deserialize)]
pub(super) struct Config {
    pub vocab_size: Dimension,
    pub hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    pub max_position_embeddings: Dimension,
    hidden_act: String,
    layer_norm_eps: f32,
}

pub(super) struct Clip {
    embedding: Linear,
    positions: Tensor<2>,
    encoder: Encoder,
    norm: Norm,
}

impl Config {
    pub fn new(config: &Value) -> Result<Self> {
        parse(&with_defaults(
            config,
            json!({"max_position_embeddings": 77, "hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}),
        ))
    }

    pub fn load(&self, root: &Weights) -> Result<Clip> {
        let (model, width) =
            (root.prefix_containing("embeddings.token_embedding.weight", "text_model"), self.hidden_size.0);
        let shape = EncoderConfig {
            hidden_size: width,
            intermediate_size: self.intermediate_size.0,
            layers: self.num_hidden_layers.0,
            heads: self.num_attention_heads.0,
            epsilon: self.layer_norm_eps,
            activation: activation(&self.hidden_act)?,
        };
        Ok(Clip {
            embedding: model.linear("embeddings.token_embedding", width, self.vocab_size.0)?,
            positions: model.dense_matrix(
                "embeddings.position_embedding.weight",
                self.max_position_embeddings.0,
                width,
            )?,
            encoder: Encoder::load(&model.at("encoder.layers"), &EncoderNames::CLIP, shape)?,
            norm: Norm::layer(&model.at("final_layer_norm"), width, shape.epsilon)?,
        })
    }
}

impl Clip {
    /// The state of the last token. No token sees a later one, so there is no need for padding.
    pub fn forward(
        &self,
        tokens: &[u32],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let x = self.embedding.embed(tokens) + self.positions.clone().narrow(0, 0, tokens.len());
        let x = self.encoder.forward(x, EncoderMask::Causal, None, backend, still_wanted)?;
        Ok(self.norm.forward(x.narrow(0, tokens.len() - 1, 1), backend))
    }
}
