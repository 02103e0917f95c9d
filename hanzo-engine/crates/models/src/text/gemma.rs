//! Gemma 1 to 3, and EmbeddingGemma.
//!
//! Gemma is Llama with embeddings scaled by `sqrt(hidden_size)`, and with norms that multiply by `1 + weight`. Gemma 2 adds
//! a norm after each block, soft caps on the attention scores and the logits, and a sliding window on some layers.
//! Gemma 3 has QK norms instead of the caps, and gives its sliding layers a rope of their own.

use std::sync::Arc;

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{Attention, DecoderLayer, Mixer, Rope, Sublayer};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults, with_nullable_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::NameTable;
use crate::settings::{BIDIRECTIONAL, KeySet, ROPE_SECTION};
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const GEMMA: TextArchitecture = TextArchitecture {
    name: "gemma",
    class: "GemmaForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &GEMMA1_KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["gemma"]) },
    ..TextArchitecture::decoder(configure_gemma1)
};

pub(crate) const GEMMA2: TextArchitecture = TextArchitecture {
    name: "gemma2",
    class: "Gemma2ForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf::Mapping { names: &["gemma2"], tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS], ..GEMMA.gguf },
    ..TextArchitecture::decoder(configure_gemma2)
};

pub(crate) const GEMMA3: TextArchitecture = TextArchitecture {
    name: "gemma3_text",
    class: "Gemma3ForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &KEYS, &ROPE_KEYS],
    gguf: gguf::Mapping { names: &["gemma3", "gemma-embedding"], ..GEMMA2.gguf },
    ..TextArchitecture::decoder(configure_gemma3)
};

const GEMMA1_KEYS: KeySet =
    KeySet { fixed: r#"hidden_activation="gelu_pytorch_tanh"|"gelu""#, ..KeySet::NONE };

const KEYS: KeySet = KeySet {
    read:
        "hidden_activation query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping sliding_window
        sliding_window_pattern rope_local_base_freq",
    // This is a copy of `sliding_window`.
    harmless: "sliding_window_size",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

/// The keys of `rope_parameters` that [`split_by_layer_type`] reads.
pub(super) const ROPE_KEYS: KeySet =
    KeySet { section: ROPE_SECTION, read: "full_attention sliding_attention", ..KeySet::NONE };

#[derive(Deserialize)]
struct Config {
    query_pre_attn_scalar: f32,
    attn_logit_softcapping: Option<f32>,
    final_logit_softcapping: Option<f32>,
    sliding_window: Dimension,
    /// One layer in this many has full attention.
    sliding_window_pattern: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    use_bidirectional_attention: bool,
    /// This key is not transformers'. It is zero if a converter has added one to the norms' weights.
    norm_offset: f32,
}

impl Config {
    fn is_sliding(&self, layer: usize) -> bool {
        self.layer_types
            .is_sliding(layer)
            .unwrap_or(!(layer + 1).is_multiple_of(self.sliding_window_pattern.0))
    }
}

fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh", "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "use_bidirectional_attention": false, "norm_offset": 1,
    })
}

#[derive(Clone, Copy, PartialEq)]
enum Version {
    Gemma1,
    Gemma2,
    Gemma3,
}

struct Gemma {
    version: Version,
    decoder: DecoderConfig,
    config: Config,
    sliding_rope: Arc<Rope>,
}

fn configure_gemma1(config: &Value) -> Result<Assemble> {
    let mut config = with_defaults(config, defaults());
    // The first releases say `gelu`, and mean its approximation.
    if config["hidden_act"].is_null() || config["hidden_act"] == "gelu" {
        config["hidden_act"] = json!("gelu_pytorch_tanh");
    }
    Ok(decoder::assemble(Gemma::new(Version::Gemma1, &config)?))
}

fn configure_gemma2(config: &Value) -> Result<Assemble> {
    let config =
        with_nullable_defaults(config, json!({"attn_logit_softcapping": 50, "final_logit_softcapping": 30}));
    let config =
        with_defaults(&config, json!({"sliding_window_pattern": 2, "max_position_embeddings": 8192}));
    let mut config = with_defaults(&config, defaults());
    config["hidden_act"] = config["hidden_activation"].clone();
    Ok(decoder::assemble(Gemma::new(Version::Gemma2, &config)?))
}

fn configure_gemma3(config: &Value) -> Result<Assemble> {
    let config = with_defaults(config, json!({"rope_theta": 1e6}));
    let mut config = with_defaults(&config, defaults());
    config["hidden_act"] = config["hidden_activation"].clone();
    let LayerTypeConfigs { full, sliding } = split_by_layer_type(&config);
    let mut model = Gemma::new(Version::Gemma3, &full)?;
    model.sliding_rope = DecoderConfig::new(&sliding)?.rope;
    Ok(decoder::assemble(model))
}

/// A config for each type of layer. They differ only in their ropes.
pub(super) struct LayerTypeConfigs {
    pub full: Value,
    pub sliding: Value,
}

/// transformers 5 has a rope for each type of layer in `rope_parameters`. In older configs the sliding layers' rope has
/// `rope_local_base_freq` as its base, and is never scaled.
pub(super) fn split_by_layer_type(config: &Value) -> LayerTypeConfigs {
    let ropes = &config["rope_parameters"];
    let mut full = config.clone();
    if ropes["full_attention"].is_object() {
        full["rope_parameters"] = ropes["full_attention"].clone();
    }
    let mut sliding = config.clone();
    sliding["rope_theta"] = config["rope_local_base_freq"].clone();
    sliding["rope_scaling"] = Value::Null;
    sliding["rope_parameters"] = ropes["sliding_attention"].clone();
    LayerTypeConfigs { full, sliding }
}

impl Gemma {
    fn new(version: Version, json: &Value) -> Result<Self> {
        let config: Config = parse(json)?;
        let mut decoder = DecoderConfig::new(json)?;
        decoder.norm_offset = config.norm_offset;
        decoder.embedding_scale = Some((decoder.hidden_size as f32).sqrt());
        decoder.logit_soft_cap = config.final_logit_softcapping.filter(|&cap| cap > 0.0);
        Ok(Self { version, sliding_rope: Arc::clone(&decoder.rope), decoder, config })
    }

    /// The attention of Gemma 2 and 3.
    fn attention(&self, weights: &Weights, index: usize) -> Result<Attention> {
        let config = &self.config;
        let is_sliding = config.is_sliding(index);
        let rope = if is_sliding { &self.sliding_rope } else { &self.decoder.rope };
        let mut attention = self
            .decoder
            .attention_with_rope(weights, rope)?
            .with_scale(config.query_pre_attn_scalar.sqrt().recip());
        if self.version == Version::Gemma3 {
            attention = attention.with_qk_norms(self.decoder.qk_norms(weights)?);
        } else {
            attention = attention.with_soft_cap(config.attn_logit_softcapping.filter(|&cap| cap > 0.0));
        }

        if !is_sliding {
            Ok(attention)
        } else if self.version == Version::Gemma3 && config.use_bidirectional_attention {
            // EmbeddingGemma's window is the length of both sides together.
            Ok(attention.with_symmetric_window(config.sliding_window.0 / 2))
        } else {
            Ok(attention.with_sliding_window(Some(config.sliding_window.0)))
        }
    }
}

impl DecoderModel for Gemma {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        if self.version == Version::Gemma1 {
            let attention = decoder.attention(weights)?;
            return decoder.pre_norm_layer(weights, Box::new(attention), decoder.feed_forward(weights)?);
        }

        let norm = |name| decoder.norm(weights, name);
        let attention: Box<dyn Mixer> = Box::new(self.attention(weights, index)?);
        let attention = Sublayer::pre_norm(norm("input_layernorm")?, attention)
            .with_output_norm(norm("post_attention_layernorm")?);
        let mlp = Sublayer::pre_norm(norm("pre_feedforward_layernorm")?, decoder.feed_forward(weights)?)
            .with_output_norm(norm("post_feedforward_layernorm")?);
        Ok(DecoderLayer { mixer: attention, feed_forward: Some(mlp) })
    }
}

pub(super) const GGUF_TENSORS: &NameTable = &[
    ("blk.#.ffn_norm", "model.layers.#.pre_feedforward_layernorm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let is_gemma2 = config["model_type"] == "gemma2";
    let names = [
        ("attention.sliding_window", "sliding_window"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("attn_logit_softcapping", "attn_logit_softcapping"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ];
    keys.copy(&names, config);

    // This key is either a period or a flag for each layer.
    config["sliding_window_pattern"] =
        json!(keys.read("attention.sliding_window_pattern", |period| period.as_usize()));
    config["layer_types"] = json!(keys.layer_types());
    // A Gemma 2 file that has no key for the window has the default one.
    let has_no_window = config["sliding_window"] == 0 || (config["sliding_window"].is_null() && !is_gemma2);
    if has_no_window {
        config["sliding_window"] = Value::Null;
        config["sliding_window_pattern"] = json!(1);
        config["layer_types"] = Value::Null;
    }

    // The files do not state the attention scale. Only the 27B models derive it from other than their head size.
    let is_27b = config["num_hidden_layers"] == if is_gemma2 { 46 } else { 62 };
    config["query_pre_attn_scalar"] = if is_27b {
        let size = |key: &str| config[key].as_f64().unwrap_or(0.0);
        json!(size("hidden_size") / size("num_attention_heads"))
    } else {
        config["head_dim"].clone()
    };

    config["use_bidirectional_attention"] =
        json!(config["model_type"] == "gemma-embedding" || config["is_causal"] == false);
    config["norm_offset"] = json!(0);
}
