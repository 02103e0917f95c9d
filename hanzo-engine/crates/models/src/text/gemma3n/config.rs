//! Gemma 3n's config, and what it says of each layer.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::Rope;
use serde::Deserialize;
use serde_json::{Value, json};

use super::attention::{AttentionConfig, KvSource};
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{DecoderConfig, LayerTypes};
use crate::settings::KeySet;
use crate::text::gemma::{LayerTypeConfigs, split_by_layer_type};

pub(super) const KEYS: KeySet = KeySet {
    read: "hidden_activation vocab_size_per_layer_input hidden_size_per_layer_input sliding_window rope_local_base_freq
        activation_sparsity_pattern num_kv_shared_layers altup_num_inputs altup_active_idx altup_correct_scale
        final_logit_softcapping",
    // The tensors show the rank. transformers clips the coefficients only in training, and ignores the scalar.
    harmless: "laurel_rank altup_coef_clip query_pre_attn_scalar",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

/// The keys as the file has them.
#[derive(Deserialize)]
pub(super) struct RawConfig {
    pub vocab_size_per_layer_input: Dimension,
    pub hidden_size_per_layer_input: Dimension,
    sliding_window: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    /// For each layer, the fraction of its gate's values that is zeroed.
    activation_sparsity_pattern: Option<Vec<f64>>,
    /// This key is not transformers'. GGUF stores each layer's [`Gemma3nConfig::gate_cutoff`] instead of the pattern.
    activation_sparsity_cutoffs: Option<Vec<Option<f32>>>,
    num_kv_shared_layers: usize,
    altup_num_inputs: Dimension,
    altup_active_idx: usize,
    pub altup_correct_scale: bool,
    final_logit_softcapping: f32,
}

fn defaults() -> Value {
    json!({
        "vocab_size": 262_400, "hidden_size": 2048, "num_hidden_layers": 35, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 15,
        "altup_num_inputs": 4, "altup_active_idx": 0, "altup_correct_scale": true, "final_logit_softcapping": 30,
    })
}

pub(super) struct Gemma3nConfig {
    pub decoder: DecoderConfig,
    pub raw: RawConfig,
    sliding_rope: Arc<Rope>,
    pub vision_config: Value,
    pub audio_config: Value,
}

impl Gemma3nConfig {
    pub fn new(config: &Value) -> Result<Self> {
        let mut json = with_defaults(config, defaults());
        json["hidden_act"] = json["hidden_activation"].clone();
        // This may be a list. Each layer's width is taken from its tensors.
        json["intermediate_size"] = Value::Null;
        let raw: RawConfig = parse(&json)?;
        if raw.altup_active_idx != 0 {
            return Err(Error::Unsupported("Gemma 3n is supported only with its first stream active".into()));
        }
        let LayerTypeConfigs { full, sliding } = split_by_layer_type(&json);
        let mut decoder = DecoderConfig::new(&full)?;
        decoder.logit_soft_cap = Some(raw.final_logit_softcapping);
        Ok(Self {
            decoder,
            raw,
            sliding_rope: DecoderConfig::new(&sliding)?.rope,
            vision_config: json["vision_config"].take(),
            audio_config: json["audio_config"].take(),
        })
    }

    pub fn num_streams(&self) -> usize {
        self.raw.altup_num_inputs.0
    }

    fn is_sliding(&self, layer: usize) -> bool {
        self.raw.layer_types.is_sliding(layer).unwrap_or(!(layer + 1).is_multiple_of(5))
    }

    pub fn attention(&self, layer: usize) -> Result<AttentionConfig> {
        let is_sliding = self.is_sliding(layer);
        let source = self.kv_source(layer)?;
        Ok(AttentionConfig {
            heads: self.decoder.heads,
            rope: Arc::clone(if is_sliding { &self.sliding_rope } else { &self.decoder.rope }),
            window: is_sliding.then_some(self.raw.sliding_window.0),
            max_lookahead: usize::MAX,
            kv_source: if source == layer { KvSource::Projections } else { KvSource::Layer(source) },
        })
    }

    /// The layer whose KV cache `layer` attends to: itself, or else the last layer of its type that has one.
    fn kv_source(&self, layer: usize) -> Result<usize> {
        let layers_with_kv = self.decoder.num_layers.saturating_sub(self.raw.num_kv_shared_layers);
        (0..layers_with_kv.min(layer + 1))
            .rfind(|&source| self.is_sliding(source) == self.is_sliding(layer))
            .ok_or_else(|| Error::InvalidModel(format!("its layer {layer} has no layer to share keys with")))
    }

    /// If a layer's gate is sparse, the number of standard deviations above its mean below which it is zeroed.
    pub fn gate_cutoff(&self, layer: usize) -> Option<f32> {
        if let Some(cutoffs) = &self.raw.activation_sparsity_cutoffs {
            return cutoffs.get(layer).copied().flatten();
        }
        let sparsity = match &self.raw.activation_sparsity_pattern {
            Some(pattern) => pattern.get(layer).copied().unwrap_or(0.0),
            None if self.decoder.num_layers > 10 && layer < 10 => 0.95,
            None => 0.0,
        };
        (sparsity > 0.0).then(|| normal_quantile(sparsity))
    }
}

/// The inverse of [`normal_cdf`], by bisection between -8 and 8.
fn normal_quantile(probability: f64) -> f32 {
    let mut x = 0.0;
    let mut step = 4.0_f64;
    for _ in 0..50 {
        x += step.copysign(probability - normal_cdf(x));
        step /= 2.0;
    }
    x as f32
}

/// The standard normal distribution function, by its series `1/2 + pdf(x) × (x + x³/3 + x⁵/(3×5) + …)`.
fn normal_cdf(x: f64) -> f64 {
    let mut sum = 0.0;
    let mut term = x;
    for n in 1..200 {
        sum += term;
        term = term * x * x / f64::from(2 * n + 1);
    }
    0.5 + sum * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
}
