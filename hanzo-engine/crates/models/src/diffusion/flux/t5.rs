//! T5's encoder, which gives FLUX an embedding of each token of the prompt.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, EncoderAttentionParams, RelativeBias};
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{CancelCheck, Norm, bias_by_distance, relative_position_bucket};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::check_model_config;
use crate::settings::KeySet;

const KEYS: KeySet = KeySet {
    read: "vocab_size d_model d_kv d_ff num_layers num_heads relative_attention_num_buckets
        relative_attention_max_distance layer_norm_epsilon feed_forward_proj",
    // These are for the decoder, which is not run.
    harmless: "is_encoder_decoder num_decoder_layers scale_decoder_outputs",
    fixed: r#"is_gated_act=true dense_act_fn="gelu_new"|"gelu_pytorch_tanh""#,
    ..KeySet::NONE
};

#[derive(Clone, Deserialize)]
pub(super) struct T5Config {
    pub vocab_size: Dimension,
    pub d_model: Dimension,
    d_kv: Dimension,
    d_ff: Dimension,
    num_layers: Dimension,
    num_heads: Dimension,
    relative_attention_num_buckets: Dimension,
    relative_attention_max_distance: Dimension,
    layer_norm_epsilon: f32,
}

impl T5Config {
    pub fn new(config: &Value) -> Result<Self> {
        if config["feed_forward_proj"] != "gated-gelu" {
            return Err(Error::Unsupported("its second text encoder must be a T5 of version 1.1".into()));
        }
        check_model_config("text_encoder_2", config, &[&KEYS])?;
        let defaults = json!({
            "relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6,
        });
        parse(&with_defaults(config, defaults))
    }

    /// Each direction has half of the buckets. Half of those hold one distance each, and the rest widen logarithmically.
    fn relative_position_bucket(&self, offset: isize) -> usize {
        relative_position_bucket(
            offset,
            self.relative_attention_num_buckets.0,
            self.relative_attention_max_distance.0,
        )
    }

    fn load_norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::rms(weights, self.d_model.0, self.layer_norm_epsilon)
    }
}

pub(super) struct T5Encoder {
    config: T5Config,
    token_embedding: Linear,
    /// Each head's attention bias for each bucket. All the layers use the first one's.
    relative_bias: Tensor<2>,
    layers: Vec<T5Layer>,
    norm: Norm,
}

impl T5Encoder {
    pub fn load(root: &Weights, config: &T5Config) -> Result<Self> {
        let embedding_name = if root.has("shared.weight") { "shared" } else { "encoder.embed_tokens" };
        let bias = root.at("encoder.block.0.layer.0.SelfAttention.relative_attention_bias");
        let layers = (0..config.num_layers.0)
            .map(|index| T5Layer::load(&root.at("encoder.block").at(index).at("layer"), config));
        Ok(Self {
            config: config.clone(),
            token_embedding: root.linear(embedding_name, config.d_model.0, config.vocab_size.0)?,
            relative_bias: bias.dense_matrix(
                "weight",
                config.relative_attention_num_buckets.0,
                config.num_heads.0,
            )?,
            layers: layers.collect::<Result<_>>()?,
            norm: config.load_norm(&root.at("encoder.final_layer_norm"))?,
        })
    }

    pub fn forward(
        &self,
        tokens: &[u32],
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let bucket = |offset| self.config.relative_position_bucket(offset);
        let bias = bias_by_distance(&self.relative_bias, tokens.len(), bucket, backend);
        let mut x = self.token_embedding.embed(tokens);
        for layer in &self.layers {
            check_cancelled()?;
            x = layer.forward(x, &bias, backend);
        }
        Ok(self.norm.forward(x, backend))
    }
}

struct T5Layer {
    attention_norm: Norm,
    qkv: Linears<3>,
    attention_params: EncoderAttentionParams,
    attention_output: Linear,
    mlp_norm: Norm,
    gate_and_up: Linears<2>,
    down: Linear,
}

impl T5Layer {
    fn load(weights: &Weights, config: &T5Config) -> Result<Self> {
        let hidden_size = config.d_model.0;
        let intermediate_size = config.d_ff.0;
        let attention_size = config.num_heads.0 * config.d_kv.0;
        let attention = weights.at("0.SelfAttention");
        let mlp = weights.at("1.DenseReluDense");
        Ok(Self {
            attention_norm: config.load_norm(&weights.at("0.layer_norm"))?,
            qkv: attention.linears(hidden_size, ["q", "k", "v"].map(|name| (name, attention_size)))?,
            // T5 does not scale its attention logits.
            attention_params: EncoderAttentionParams {
                head_dim: config.d_kv.0,
                scale: 1.0,
                may_round: false,
            },
            attention_output: attention.linear("o", attention_size, hidden_size)?,
            mlp_norm: config.load_norm(&weights.at("1.layer_norm"))?,
            gate_and_up: mlp
                .linears(hidden_size, [("wi_0", intermediate_size), ("wi_1", intermediate_size)])?,
            down: mlp.linear("wo", intermediate_size, hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, bias: &RelativeBias<Tensor<2>>, backend: &dyn Backend) -> Tensor<2> {
        let qkv = self.qkv.forward_each(self.attention_norm.forward(x.clone(), backend));
        let attended = backend.encoder_attention(qkv, &[x.dims()[0]], self.attention_params, Some(bias));
        let x = self.attention_output.forward(attended) + x;
        let [gate, up] = self.gate_and_up.forward_each(self.mlp_norm.forward(x.clone(), backend));
        x + self.down.forward_activated(Activation::GeluTanh, gate, Some(up), backend)
    }
}
