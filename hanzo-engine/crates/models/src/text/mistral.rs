//! Mistral: Llama with an optional sliding window. Mixtral adds experts, and Ministral 3 an attention temperature.

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{AttentionTemperature, DecoderLayer};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use crate::config::{Dimension, parse, with_defaults, with_nullable_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::{NameTable, replace_in_names};
use crate::settings::{BIDIRECTIONAL, KeySet, ROPE_SECTION};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const MISTRAL: TextArchitecture = TextArchitecture {
    name: "mistral",
    class: "MistralForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &WINDOW_KEYS, &LAYER_TYPE_KEYS],
    // Converters write Mistral and Mixtral as Llama, with no window.
    gguf: llama::GGUF,
    text_config_defaults: Some(text_config_defaults),
    ..TextArchitecture::decoder(configure_mistral)
};

pub(crate) const MIXTRAL: TextArchitecture = TextArchitecture {
    name: "mixtral",
    class: "MixtralForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &WINDOW_KEYS],
    gguf: llama::GGUF,
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, MIXTRAL_NAMES)),
    ..TextArchitecture::decoder(configure_mixtral)
};

pub(crate) const MINISTRAL3: TextArchitecture = TextArchitecture {
    name: "ministral3",
    class: "Ministral3ForCausalLM",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &WINDOW_KEYS, &LAYER_TYPE_KEYS, &TEMPERATURE_KEYS],
    gguf: gguf::Mapping { names: &["mistral3"], settings: ministral3_gguf_settings, ..llama::GGUF },
    ..TextArchitecture::decoder(configure_ministral3)
};

pub(super) const WINDOW_KEYS: KeySet = KeySet { read: "sliding_window", ..KeySet::NONE };
const LAYER_TYPE_KEYS: KeySet = KeySet { layer_types: "sliding_attention", ..KeySet::NONE };
pub(super) const TEMPERATURE_KEYS: KeySet =
    KeySet { section: ROPE_SECTION, read: "llama_4_scaling_beta", ..KeySet::NONE };

#[derive(Deserialize)]
struct Config {
    sliding_window: Option<Dimension>,
}

/// The sizes of Mistral 7B.
fn text_config_defaults() -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
        "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    })
}

pub(super) struct Mistral {
    pub decoder: DecoderConfig,
    sliding_window: Option<usize>,
    /// Every layer has the window, unless this says which do, as in Ministral 8B.
    layer_types: LayerTypes,
    temperature: Option<AttentionTemperature>,
}

impl Mistral {
    /// A model in which all layers have the config's window, if it has one.
    pub fn new(config: &Value) -> Result<Self> {
        let Config { sliding_window } = parse(config)?;
        Ok(Self {
            decoder: DecoderConfig::new(config)?,
            sliding_window: sliding_window.map(usize::from),
            layer_types: LayerTypes::default(),
            temperature: None,
        })
    }
}

fn configure_mistral(config: &Value) -> Result<Assemble> {
    let config = with_nullable_defaults(config, json!({"sliding_window": 4096}));
    let mut model = Mistral::new(&config)?;
    model.layer_types = parse(&config["layer_types"])?;
    Ok(decoder::assemble(model))
}

fn configure_mixtral(config: &Value) -> Result<Assemble> {
    let config =
        with_defaults(config, json!({"norm_topk_prob": true, "rope_theta": 1e6, "rms_norm_eps": 1e-5}));
    Ok(decoder::assemble(Mistral::new(&config)?))
}

fn configure_ministral3(config: &Value) -> Result<Assemble> {
    let mut model = Mistral::new(config)?;
    model.layer_types = parse(&config["layer_types"])?;
    model.temperature = attention_temperature(config);
    Ok(decoder::assemble(model))
}

/// The attention temperature that Mistral's later models keep among their rope's settings.
pub(super) fn attention_temperature(config: &Value) -> Option<AttentionTemperature> {
    let rope =
        if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
    let scale = rope["llama_4_scaling_beta"].as_f64()?;
    let period = rope["original_max_position_embeddings"].as_u64()?;
    Some(AttentionTemperature { scale: scale as f32, period: period.max(1) as usize, position_offset: 0 })
}

impl DecoderModel for Mistral {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let mut attention = self.decoder.attention(weights)?.with_temperature(self.temperature);
        if self.layer_types.is_sliding(index).unwrap_or(true) {
            attention = attention.with_sliding_window(self.sliding_window);
        }
        let feed_forward = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), feed_forward)
    }
}

pub(super) const MIXTRAL_NAMES: &NameTable = &[
    (".block_sparse_moe.", ".mlp."),
    (".router.", ".gate."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

fn ministral3_gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    if let Some(scale) = keys.number("attention.temperature_scale")
        && scale != 0.0
    {
        let defaults = json!({
            "llama_4_scaling_beta": scale, "original_max_position_embeddings": config["max_position_embeddings"],
        });
        config["rope_parameters"] = with_defaults(&config["rope_parameters"], defaults);
    }
}
