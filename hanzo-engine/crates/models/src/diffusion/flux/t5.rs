//! T5's encoder, from which FLUX takes a row for each token of a prompt.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{CancelCheck, Norm, attend_with_bias, bias_by_distance};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};

#[derive(Clone, Deserialize)]
pub(super) struct Config {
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

pub(super) struct T5 {
    config: Config,
    embedding: Linear,
    biases: Tensor<2>,
    layers: Vec<Layer>,
    norm: Norm,
}

struct Layer {
    norms: [Norm; 2],
    qkv: Linears<3>,
    output: Linear,
    gate_and_up: Linears<2>,
    down: Linear,
}

impl Config {
    pub fn new(config: &Value) -> Result<Self> {
        if config["feed_forward_proj"] != "gated-gelu" {
            return Err(Error::Unsupported("its second text encoder must be a T5 of version 1.1".into()));
        }
        let defaults = json!({"relative_attention_num_buckets": 32, "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6});
        parse(&with_defaults(config, defaults))
    }

    pub fn load(&self, root: &Weights) -> Result<T5> {
        let (width, inner, heads) = (self.d_model.0, self.d_ff.0, self.num_heads.0 * self.d_kv.0);
        let norm = |weights: Weights| Norm::rms(&weights, width, self.layer_norm_epsilon);
        let layer = |index| {
            let weights = root.at("encoder.block").at(index).at("layer");
            let (attention, mlp) = (weights.at("0.SelfAttention"), weights.at("1.DenseReluDense"));
            Ok(Layer {
                norms: [norm(weights.at("0.layer_norm"))?, norm(weights.at("1.layer_norm"))?],
                qkv: attention.linears(width, ["q", "k", "v"].map(|name| (name, heads)))?,
                output: attention.linear("o", heads, width)?,
                gate_and_up: mlp.linears(width, [("wi_0", inner), ("wi_1", inner)])?,
                down: mlp.linear("wo", inner, width)?,
            })
        };
        let biases = root.at("encoder.block.0.layer.0.SelfAttention.relative_attention_bias");
        Ok(T5 {
            config: self.clone(),
            embedding: root.linear(
                if root.has("shared.weight") { "shared" } else { "encoder.embed_tokens" },
                width,
                self.vocab_size.0,
            )?,
            biases: biases.dense_matrix("weight", self.relative_attention_num_buckets.0, self.num_heads.0)?,
            layers: (0..self.num_layers.0).map(layer).collect::<Result<_>>()?,
            norm: norm(root.at("encoder.final_layer_norm"))?,
        })
    }

    /// Each direction has half of the buckets. Of those, half are exact, and the rest widen with the distance.
    fn bucket(&self, distance: isize) -> usize {
        let (half, far) = (self.relative_attention_num_buckets.0 / 2, distance.unsigned_abs());
        let (exact, farthest) = (half / 2, self.relative_attention_max_distance.0 as f64);
        let share = (far as f32 / exact as f32).ln() / (farthest / exact as f64).ln() as f32;
        let own = if far < exact {
            far
        } else {
            ((share * (half - exact) as f32) as usize).saturating_add(exact).min(half.saturating_sub(1))
        };
        own + half * usize::from(distance > 0)
    }
}

impl T5 {
    pub fn forward(
        &self,
        tokens: &[u32],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let bias =
            bias_by_distance(&self.biases, tokens.len(), |distance| self.config.bucket(distance), backend);
        let mut x = self.embedding.embed(tokens);
        for Layer { norms: [first, second], qkv, output, gate_and_up, down } in &self.layers {
            still_wanted()?;
            x = output.forward(attend_with_bias(
                qkv.forward_each(first.forward(x.clone(), backend)),
                &bias,
                1.0,
            )) + x;
            let [gate, up] = gate_and_up.forward_each(second.forward(x.clone(), backend));
            x = x + down.forward_activated(Activation::GeluTanh, gate, Some(up), backend);
        }
        Ok(self.norm.forward(x, backend))
    }
}
