//! Helpers for reading a `config.json` in transformers' form. A GGUF file's metadata is translated to that form first.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use crate::TextArchitecture;

/// No real size comes near this, and the product of two cannot overflow.
const MAX_DIMENSION: u64 = 1 << 24;

/// A width, or a count of heads, layers or the like, known to be neither zero nor absurd.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Dimension(pub usize);

impl<'de> Deserialize<'de> for Dimension {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u64::deserialize(deserializer)? {
            size @ 1..=MAX_DIMENSION => Ok(Self(size as usize)),
            size => Err(serde::de::Error::custom(format!("{size} is not between 1 and {MAX_DIMENSION}"))),
        }
    }
}

impl From<Dimension> for usize {
    fn from(dimension: Dimension) -> Self {
        dimension.0
    }
}

/// Deserializes a config. An error names the key at fault.
pub(crate) fn parse<T: DeserializeOwned>(config: &Value) -> Result<T> {
    serde_path_to_error::deserialize(config)
        .map_err(|error| Error::InvalidModel(format!("in its config, {error}")))
}

/// The config with `defaults` wherever a key is missing or null. Exporters leave out the values that are a class's defaults.
pub(crate) fn with_defaults(config: &Value, mut defaults: Value) -> Value {
    for (key, value) in config.as_object().into_iter().flatten() {
        if !value.is_null() {
            defaults[key] = value.clone();
        }
    }
    defaults
}

/// The config with `defaults` only where a key is missing. It is for settings that null turns off.
pub(crate) fn with_nullable_defaults(config: &Value, mut defaults: Value) -> Value {
    for (key, value) in config.as_object().into_iter().flatten() {
        defaults[key] = value.clone();
    }
    defaults
}

/// The config's `model_type`, or failing that its class.
pub fn architecture_name(config: &Value) -> Result<&str> {
    [&config["model_type"], &config["architectures"][0], &config["_class_name"]]
        .into_iter()
        .find_map(Value::as_str)
        .ok_or_else(|| Error::InvalidModel("its config has no `model_type`".into()))
}

/// Whether a decoder's tokens attend to later tokens too, as in some embedders.
pub(crate) fn is_bidirectional(config: &Value) -> bool {
    config["is_causal"] == false || config["use_bidirectional_attention"] == true
}

/// The activation that a name in transformers' `ACT2FN` stands for.
pub(crate) fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "silu" | "swish" => Activation::Silu,
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Activation::GeluTanh,
        "quick_gelu" => Activation::QuickGelu,
        "relu" => Activation::Relu,
        _ => return Err(Error::Unsupported(format!("the activation `{name}` is not supported"))),
    })
}

/// Lifts the settings under `text_config` to the top level, where they override all but the model's names.
pub fn flatten(config: &Value) -> Value {
    let outer = thinker_config(config);
    let text_config = &outer["text_config"];
    let mut flat = outer.clone();
    for (key, value) in
        with_defaults(text_config, class_defaults(text_config)).as_object().into_iter().flatten()
    {
        let keeps_outer = match key.as_str() {
            "model_type" | "architectures" => !outer[key].is_null(),
            // Exporters set this key at either level, and leave the other at its default.
            "tie_word_embeddings" => outer[key] == true,
            _ => false,
        };
        if !keeps_outer {
            flat[key] = value.clone();
        }
    }
    // A null in these keys turns the feature off, so it is lifted too.
    for key in ["sliding_window", "attention_chunk_size"] {
        if let Some(value) = text_config.get(key) {
            flat[key] = value.clone();
        }
    }
    flat
}

/// For an omni model, the config of the part that writes text, under the whole model's `model_type`. Any other model's
/// config is returned as it is.
pub(crate) fn thinker_config(config: &Value) -> Value {
    let thinker = &config["thinker_config"];
    if !thinker.is_object() {
        return config.clone();
    }
    with_defaults(&json!({"model_type": config["model_type"]}), thinker.clone())
}

/// The first vision models state only the sizes in which their decoder differs from the defaults of its class.
fn class_defaults(text_config: &Value) -> Value {
    let architecture =
        TextArchitecture::all().find(|architecture| text_config["model_type"] == architecture.name);
    match architecture.and_then(|architecture| architecture.text_config_defaults) {
        Some(defaults) => defaults(),
        None => json!({}),
    }
}
