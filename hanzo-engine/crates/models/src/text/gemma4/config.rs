//! Gemma 4's config, and what it says of each layer.

use std::collections::BTreeMap;
use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{Heads, Rope};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{DecoderConfig, LayerTypes};
use crate::settings::KeySet;
use crate::text::gemma3n::{AttentionConfig, KvSource};

pub(super) const KEYS: KeySet = KeySet {
    read: "hidden_activation sliding_window final_logit_softcapping global_head_dim num_global_key_value_heads
        per_layer_config attention_k_eq_v num_kv_shared_layers use_double_wide_mlp enable_moe_block top_k_experts
        expert_intermediate_size hidden_size_per_layer_input vocab_size_per_layer_input",
    harmless: "serialize_explicit_per_layer_config",
    fixed: r#"use_bidirectional_attention="vision""#,
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

/// The classes of transformers, which differ in their defaults and in how they mask an image.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Family {
    Gemma4,
    Unified,
}

/// The keys as the file has them.
#[derive(Deserialize)]
pub(super) struct RawConfig {
    intermediate_size: Dimension,
    sliding_window: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    rope_parameters: Ropes,
    global_head_dim: Dimension,
    num_global_key_value_heads: Option<Dimension>,
    /// By the layer's index. transformers now writes this instead of the two keys above.
    per_layer_config: Option<BTreeMap<String, LayerSizes>>,
    /// Whether full-attention layers take their values from their keys' projection.
    attention_k_eq_v: bool,
    num_kv_shared_layers: usize,
    /// Whether the layers that share a KV cache have MLPs of twice the width.
    use_double_wide_mlp: bool,
    pub enable_moe_block: bool,
    hidden_size_per_layer_input: u16,
    pub vocab_size_per_layer_input: usize,
    pub pad_token_id: u32,
    final_logit_softcapping: Option<f32>,
    /// This key is not transformers'. It says that a converter may have multiplied each expert's scale into its weights.
    pub has_folded_expert_scales: bool,
}

#[derive(Deserialize)]
struct Ropes {
    #[serde(default)]
    sliding_attention: Value,
    #[serde(default)]
    full_attention: Value,
}

/// The sizes in which a layer differs from the rest of the config.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayerSizes {
    head_dim: Option<Dimension>,
    num_key_value_heads: Option<Dimension>,
}

fn defaults(family: Family) -> Value {
    let shared = json!({
        "vocab_size": 262_144, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 30,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "global_head_dim": 512,
        "hidden_activation": "gelu_pytorch_tanh", "attention_k_eq_v": false, "num_kv_shared_layers": 0,
        "use_double_wide_mlp": false, "enable_moe_block": false, "vocab_size_per_layer_input": 262_144,
        "pad_token_id": 0, "has_folded_expert_scales": false,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    });
    let own = match family {
        Family::Gemma4 => {
            json!({"max_position_embeddings": 131_072, "sliding_window": 512, "hidden_size_per_layer_input": 256})
        }
        Family::Unified => {
            json!({"max_position_embeddings": 262_144, "sliding_window": 1024, "hidden_size_per_layer_input": 0})
        }
    };
    with_defaults(&own, shared)
}

pub(super) struct Gemma4Config {
    pub decoder: DecoderConfig,
    pub raw: RawConfig,
    sliding: LayerType,
    full: LayerType,
}

/// What all the sliding layers share, or all the full-attention layers.
struct LayerType {
    heads: Heads,
    rope: Arc<Rope>,
    /// Whether the tokens of an image all attend to each other.
    is_bidirectional_in_images: bool,
}

impl Gemma4Config {
    pub fn new(config: &Value, family: Family) -> Result<Self> {
        let mut json = with_defaults(config, defaults(family));
        // `rope_scaling` is the older name of `rope_parameters`.
        let rope_scaling = json["rope_scaling"].take();
        if !rope_scaling.is_null() {
            json["rope_parameters"] = rope_scaling;
        }
        let raw: RawConfig = parse(&json)?;
        use_shared_names(&mut json, &raw);

        let mut decoder = DecoderConfig::new(&json)?;
        decoder.embedding_scale = Some((decoder.hidden_size as f32).sqrt());
        decoder.logit_soft_cap = raw.final_logit_softcapping.filter(|&cap| cap > 0.0);
        if raw.hidden_size_per_layer_input > 0 && raw.vocab_size_per_layer_input == 0 {
            return Err(Error::InvalidModel("its `vocab_size_per_layer_input` is zero".into()));
        }

        // The default applies only if the key is missing, and flattening a config drops its nulls.
        let is_bidirectional_in_images =
            match config.get("text_config").unwrap_or(config).get(BIDIRECTIONAL_KEY) {
                Some(stated) => stated == "vision",
                None => family == Family::Unified,
            };
        let layer_type = |is_sliding: bool| -> Result<LayerType> {
            let DecoderConfig { heads, rope, .. } =
                DecoderConfig::new(&raw.config_of_type(&json, &decoder, is_sliding)?)?;
            // Only in `gemma4_unified` does transformers open an image's mask in the full-attention layers too.
            let opens_mask = is_sliding || family == Family::Unified;
            Ok(LayerType {
                heads,
                rope,
                is_bidirectional_in_images: is_bidirectional_in_images && opens_mask,
            })
        };
        let sliding = layer_type(true)?;
        let full = layer_type(false)?;

        let config = Self { decoder, raw, sliding, full };
        config.check_kv_sharing()?;
        Ok(config)
    }

    fn check_kv_sharing(&self) -> Result<()> {
        (self.layers_with_kv()..self.decoder.num_layers).try_for_each(|layer| self.kv_source(layer).map(drop))
    }

    /// The width of a token's input to each layer, if the model has per-layer embeddings.
    pub fn per_layer_input_size(&self) -> Option<usize> {
        Some(usize::from(self.raw.hidden_size_per_layer_input)).filter(|&size| size > 0)
    }

    pub fn shares_kv(&self) -> bool {
        self.raw.num_kv_shared_layers > 0
    }

    /// How many of the first layers have keys and values of their own.
    pub fn layers_with_kv(&self) -> usize {
        self.decoder.num_layers.saturating_sub(self.raw.num_kv_shared_layers)
    }

    pub fn mlp_size(&self, layer: usize) -> usize {
        let is_double = self.raw.use_double_wide_mlp && layer >= self.layers_with_kv();
        self.raw.intermediate_size.0 * if is_double { 2 } else { 1 }
    }

    pub fn attention(&self, layer: usize) -> Result<AttentionConfig> {
        let is_sliding = self.is_sliding(layer);
        let layer_type = if is_sliding { &self.sliding } else { &self.full };
        Ok(AttentionConfig {
            heads: layer_type.heads,
            rope: Arc::clone(&layer_type.rope),
            window: is_sliding.then_some(self.raw.sliding_window.0),
            max_lookahead: if layer_type.is_bidirectional_in_images { usize::MAX } else { 0 },
            kv_source: self.kv_source(layer)?,
        })
    }

    fn is_sliding(&self, layer: usize) -> bool {
        self.raw.is_sliding(layer, self.decoder.num_layers)
    }

    /// A layer with no keys and values of its own reads those of the last layer of its type that has some.
    fn kv_source(&self, layer: usize) -> Result<KvSource> {
        if layer < self.layers_with_kv() {
            let has_values = self.is_sliding(layer) || !self.raw.attention_k_eq_v;
            return Ok(if has_values { KvSource::Projections } else { KvSource::KeyProjection });
        }
        let source =
            (0..self.layers_with_kv()).rfind(|&source| self.is_sliding(source) == self.is_sliding(layer));
        source
            .map(KvSource::Layer)
            .ok_or_else(|| Error::InvalidModel(format!("its layer {layer} has no layer to share keys with")))
    }
}

const BIDIRECTIONAL_KEY: &str = "use_bidirectional_attention";

/// Gives the settings the names that [`DecoderConfig`] knows. The ropes are left to each type of layer.
fn use_shared_names(json: &mut Value, raw: &RawConfig) {
    json["hidden_act"] = json["hidden_activation"].clone();
    json["num_experts_per_tok"] = json["top_k_experts"].clone();
    json["norm_topk_prob"] = json!(true);
    if json["moe_intermediate_size"].is_null() {
        json["moe_intermediate_size"] = json["expert_intermediate_size"].clone();
    }
    if !raw.enable_moe_block {
        json["num_experts"] = Value::Null;
    }
    json["rope_parameters"] = Value::Null;
    json["rotary_dim"] = Value::Null;
}

impl RawConfig {
    /// The last layer has full attention, whatever `layer_types` says.
    fn is_sliding(&self, layer: usize, num_layers: usize) -> bool {
        layer + 1 < num_layers && self.layer_types.is_sliding(layer).unwrap_or(!(layer + 1).is_multiple_of(6))
    }

    /// The config of a decoder whose layers all have the heads and the rope of one type.
    fn config_of_type(&self, json: &Value, decoder: &DecoderConfig, is_sliding: bool) -> Result<Value> {
        let mut layers =
            (0..decoder.num_layers).filter(|&layer| self.is_sliding(layer, decoder.num_layers) == is_sliding);
        let mut config = json.clone();
        let Some(first_layer) = layers.next() else { return Ok(config) };
        let sizes = self.head_sizes(first_layer, is_sliding, decoder.heads);
        if let Some(layer) = layers.find(|&layer| self.head_sizes(layer, is_sliding, decoder.heads) != sizes)
        {
            return Err(Error::Unsupported(format!(
                "its `per_layer_config` gives layers {first_layer} and {layer} other heads, though they are of one type"
            )));
        }
        let [head_dim, kv_heads] = sizes;
        config["head_dim"] = json!(head_dim);
        config["num_key_value_heads"] = json!(kv_heads);

        let Ropes { sliding_attention, full_attention } = &self.rope_parameters;
        let rope = if is_sliding { sliding_attention } else { full_attention };
        if !rope.is_object() {
            return Err(Error::InvalidModel(format!(
                "its `rope_parameters` has no rope for its layer {first_layer}"
            )));
        }
        config["rope_parameters"] = rope.clone();
        if rope["rope_type"] == "default" {
            // transformers turns whole heads with this type.
            config["rope_parameters"]["partial_rotary_factor"] = json!(1);
        }
        // Only a GGUF file's rope has this key.
        config["rotary_dim"] = rope["rotary_dim"].clone();
        Ok(config)
    }

    /// A layer's head size and its number of KV heads.
    fn head_sizes(&self, layer: usize, is_sliding: bool, usual: Heads) -> [usize; 2] {
        let own = match &self.per_layer_config {
            Some(by_layer) => by_layer
                .iter()
                .find(|(index, _)| index.parse() == Ok(layer))
                .map(|(_, sizes)| *sizes)
                .unwrap_or_default(),
            None if is_sliding => LayerSizes::default(),
            None => LayerSizes {
                head_dim: Some(self.global_head_dim),
                num_key_value_heads: self.num_global_key_value_heads.filter(|_| self.attention_k_eq_v),
            },
        };
        [
            own.head_dim.map_or(usual.head_dim, usize::from),
            own.num_key_value_heads.map_or(usual.kv_heads, usize::from),
        ]
    }
}
