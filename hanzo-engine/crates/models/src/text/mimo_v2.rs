//! MiMo-V2-Flash: DeepSeek V3's experts with no shared one, and attention whose value heads are smaller than its keys.
//! Most layers have a short sliding window, with attention sinks, more KV heads and a rope of their own.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::gguf::Value as GgufValue;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{Attention, DecoderLayer, Heads, Rope};
use serde::Deserialize;
use serde_json::{Value, json};

use super::gemma::{LayerTypeConfigs, ROPE_KEYS, split_by_layer_type};
use crate::config::{Dimension, parse, with_defaults, with_nullable_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::replace_in_names;
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "mimo_v2_flash",
    class: "MiMoV2FlashForCausalLM",
    keys: &[&decoder::KEYS, &KEYS, &ROPE_KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["mimo2"]) },
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, &[(".attention_sink_bias", ".sinks")])),
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "v_head_dim attention_value_scale sliding_window sliding_window_size hybrid_layer_pattern layernorm_epsilon
        swa_num_attention_heads swa_num_key_value_heads swa_head_dim swa_v_head_dim swa_rope_theta",
    // The tensors show which layers have sinks. The last key is a copy of the window, and there are no chunks.
    harmless: "add_swa_attention_sink_bias add_full_attention_sink_bias attention_chunk_size",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

/// Xiaomi's config and transformers' say the same things in different keys, and either may be given.
#[derive(Deserialize)]
struct Config {
    v_head_dim: Dimension,
    attention_value_scale: Option<f32>,
    /// The positions that a token sees, its own included.
    sliding_window: Dimension,
    /// The positions that a token sees besides its own. It overrides `sliding_window`.
    sliding_window_size: Option<Dimension>,
    #[serde(default)]
    layer_types: LayerTypes,
    /// A one for each layer with a sliding window.
    hybrid_layer_pattern: Vec<u8>,
    swa_num_attention_heads: Option<Dimension>,
    swa_num_key_value_heads: Option<Dimension>,
    swa_head_dim: Option<Dimension>,
    swa_v_head_dim: Option<Dimension>,
}

impl Config {
    fn is_sliding(&self, layer: usize) -> bool {
        let by_pattern = self.hybrid_layer_pattern.get(layer).map(|&flag| flag != 0);
        let by_default = layer > 0 && !(layer + 1).is_multiple_of(6);
        self.layer_types.is_sliding(layer).or(by_pattern).unwrap_or(by_default)
    }

    fn window(&self) -> usize {
        self.sliding_window_size.map_or(self.sliding_window.0, |earlier| earlier.0 + 1)
    }
}

fn defaults() -> Value {
    json!({
        "num_key_value_heads": 4, "head_dim": 192, "v_head_dim": 128, "max_position_embeddings": 131_072,
        "layernorm_epsilon": 1e-5, "rope_theta": 5e6, "swa_rope_theta": 1e4, "partial_rotary_factor": 0.334,
        "sliding_window": 129, "hybrid_layer_pattern": [], "n_routed_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 2048, "scoring_func": "sigmoid", "norm_topk_prob": true,
    })
}

/// What the attention of one type of layer has of its own.
struct AttentionConfig {
    heads: Heads,
    value_dim: usize,
    rope: Arc<Rope>,
    window: Option<usize>,
}

impl AttentionConfig {
    fn new(decoder: &DecoderConfig, value_dim: Dimension, window: Option<usize>) -> Result<Self> {
        if value_dim.0 > decoder.heads.head_dim {
            return Err(Error::Unsupported("its `v_head_dim` must be at most its `head_dim`".into()));
        }
        Ok(Self { heads: decoder.heads, value_dim: value_dim.0, rope: Arc::clone(&decoder.rope), window })
    }

    fn load(&self, weights: &Weights, hidden_size: usize) -> Result<Attention> {
        let Self { heads, value_dim, .. } = *self;
        let value_size = heads.kv_heads * value_dim;
        let qkv = if weights.has("qkv_proj.weight") {
            RowSlice::split("qkv_proj", 1, [heads.query_size(), heads.kv_size(), value_size])
        } else {
            let [q, k, _] = heads.qkv_slices(weights);
            [q, k, RowSlice::whole("v_proj", value_size)]
        };
        let rope = Arc::clone(&self.rope);
        let attention = Attention::load_with_value_dim(weights, hidden_size, heads, value_dim, qkv, rope)?;
        Ok(attention.with_sliding_window(self.window))
    }
}

struct MimoV2 {
    decoder: DecoderConfig,
    config: Config,
    full: AttentionConfig,
    sliding: AttentionConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    let json = with_nullable_defaults(config, json!({"attention_value_scale": 0.707}));
    let json = with_defaults(&json, defaults());
    let shared_spellings =
        json!({"rms_norm_eps": json["layernorm_epsilon"], "rope_local_base_freq": json["swa_rope_theta"]});
    let json = with_defaults(&json, shared_spellings);
    let config: Config = parse(&json)?;

    let LayerTypeConfigs { full, mut sliding } = split_by_layer_type(&json);
    let decoder = DecoderConfig::new(&full)?;
    let Heads { query_heads, kv_heads, head_dim } = decoder.heads;
    sliding["num_attention_heads"] = json!(config.swa_num_attention_heads.map_or(query_heads, usize::from));
    sliding["num_key_value_heads"] = json!(config.swa_num_key_value_heads.map_or(2 * kv_heads, usize::from));
    sliding["head_dim"] = json!(config.swa_head_dim.map_or(head_dim, usize::from));
    let sliding_value_dim = config.swa_v_head_dim.unwrap_or(config.v_head_dim);

    Ok(decoder::assemble(MimoV2 {
        full: AttentionConfig::new(&decoder, config.v_head_dim, None)?,
        sliding: AttentionConfig::new(
            &DecoderConfig::new(&sliding)?,
            sliding_value_dim,
            Some(config.window()),
        )?,
        decoder,
        config,
    }))
}

impl DecoderModel for MimoV2 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        let attention = if self.config.is_sliding(index) { &self.sliding } else { &self.full };
        let attention = attention.load(&weights.at("self_attn"), decoder.hidden_size)?;
        let mut layer =
            decoder.pre_norm_layer(weights, Box::new(attention), decoder.feed_forward(weights)?)?;
        if let Some(scale) = self.config.attention_value_scale {
            // The block's output is linear in its values, so scaling it scales them.
            layer.mixer = layer.mixer.with_output_scale(scale);
        }
        Ok(layer)
    }
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let names = [
        ("attention.value_length", "v_head_dim"),
        ("attention.sliding_window", "sliding_window"),
        ("rope.freq_base_swa", "swa_rope_theta"),
    ];
    keys.copy(&names, config);
    // A file that has no scale, or one of zero, does not scale its values.
    config["attention_value_scale"] =
        json!(keys.number("attention.value_scale").filter(|&scale| scale != 0.0));
    config["layer_types"] = json!(keys.layer_types());

    let is_sliding = keys.flags("attention.sliding_window_pattern").unwrap_or_default();
    let kv_heads = keys.read("attention.head_count_kv", |counts| kv_heads_by_layer_type(counts, &is_sliding));
    let query_heads = keys.count("attention.head_count").unwrap_or(0);
    let [full, sliding] = kv_heads.unwrap_or([query_heads; 2]);
    config["num_key_value_heads"] = json!(full);
    config["swa_num_key_value_heads"] = json!(sliding);
}

/// The KV heads of the full layers and of the sliding ones, or `None` if the layers of one type differ.
fn kv_heads_by_layer_type(counts: &GgufValue, is_sliding: &[bool]) -> Option<[usize; 2]> {
    let Some(by_layer) = counts.as_list() else { return Some([counts.as_usize()?; 2]) };
    let mut by_type = [None; 2];
    for (count, &is_sliding) in by_layer.iter().zip(is_sliding) {
        let count = count.as_usize()?;
        if *by_type[usize::from(is_sliding)].get_or_insert(count) != count {
            return None;
        }
    }
    let [full, sliding] = by_type;
    Some([full.or(sliding)?, sliding.or(full)?])
}
