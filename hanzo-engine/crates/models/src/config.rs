//! Reading a config in transformers' form.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

/// No real size comes near this, and the product of two cannot overflow.
const MAX_SIZE: u64 = 1 << 24;

/// A count of heads, layers or the like, known to be neither zero nor absurd.
#[derive(Clone, Copy, Debug)]
pub struct Dimension(pub usize);

impl<'de> Deserialize<'de> for Dimension {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u64::deserialize(deserializer)? {
            size @ 1..=MAX_SIZE => Ok(Self(size as usize)),
            size => Err(serde::de::Error::custom(format!("{size} is not between 1 and {MAX_SIZE}"))),
        }
    }
}

pub fn architecture_name(config: &Value) -> Result<&str> {
    let name = config["model_type"]
        .as_str()
        .or(config["architectures"][0].as_str())
        .or(config["_class_name"].as_str());
    name.ok_or_else(|| Error::InvalidModel("its config has no `model_type`".into()))
}

/// Whether a decoder's tokens see those after them too, as in some embedders.
pub fn is_bidirectional(config: &Value) -> bool {
    config["is_causal"] == false || config["use_bidirectional_attention"] == true
}

/// Lifts the settings under `text_config` to the top, where they override all but the model's names.
pub fn flatten(config: &Value) -> Value {
    let config = &thinker_config(config);
    let (mut flat, text) = (config.clone(), &config["text_config"]);
    for (key, value) in with_defaults(text, class_sizes(text)).as_object().into_iter().flatten() {
        let keeps_outer = match key.as_str() {
            "model_type" | "architectures" => !config[key].is_null(),
            // Exporters set this at either level and leave the other at its default.
            "tie_word_embeddings" => config[key] == true,
            _ => false,
        };
        if !keeps_outer {
            flat[key] = value.clone();
        }
    }
    // For this, null says something: that there is none.
    for key in ["sliding_window", "attention_chunk_size"].into_iter().filter(|&key| text.get(key).is_some()) {
        flat[key] = text[key].clone();
    }
    flat
}

/// Of a model that also speaks, the part that writes.
pub fn thinker_config(config: &Value) -> Value {
    match &config["thinker_config"] {
        inner @ Value::Object(_) => {
            with_defaults(&json!({"model_type": config["model_type"]}), inner.clone())
        }
        _ => config.clone(),
    }
}

/// The first vision models state only the sizes in which their decoder differs from its class's.
fn class_sizes(text_config: &Value) -> Value {
    let own = match text_config["model_type"].as_str() {
        Some("llama") => json!({"intermediate_size": 11_008}),
        Some("mistral") => {
            json!({"intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072})
        }
        _ => return json!({}),
    };
    with_defaults(
        &own,
        json!({"vocab_size": 32_000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}),
    )
}

/// The config with these values wherever it has none. Exporters leave out those that are a class's defaults.
pub(super) fn with_defaults(config: &Value, mut defaults: Value) -> Value {
    for (key, value) in config.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        defaults[key] = value.clone();
    }
    defaults
}

pub(super) fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Activation::GeluTanh,
        "quick_gelu" => Activation::QuickGelu,
        "relu" => Activation::Relu,
        _ => return Err(Error::Unsupported(format!("the activation `{name}` is not supported"))),
    })
}

pub fn parse<T: DeserializeOwned>(config: &Value) -> Result<T> {
    serde_path_to_error::deserialize(config)
        .map_err(|error| Error::InvalidModel(format!("in its config, {error}")))
}
