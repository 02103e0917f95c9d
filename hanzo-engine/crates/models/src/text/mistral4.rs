//! Mistral Small 4: DeepSeek's latent attention and experts, with softmax routing and Ministral 3's attention temperature.

use hanzo_engine_core::{Error, Result};
use serde_json::{Value, json};

use super::{deepseek, mistral};
use crate::config::{with_defaults, with_nullable_defaults};
use crate::{Assemble, TextArchitecture, decoder, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "mistral4",
    class: "Mistral4ForCausalLM",
    keys: &[&decoder::KEYS, &deepseek::KEYS, &mistral::TEMPERATURE_KEYS],
    gguf: gguf::Mapping { names: &["mistral4"], settings: gguf_settings, ..deepseek::V2.gguf },
    ..TextArchitecture::decoder(configure)
};

/// The scale of the published model's attention temperature.
const TEMPERATURE_SCALE: f64 = 0.1;

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "norm_topk_prob": true,
        "n_group": 1, "topk_group": 1,
    });
    let mut config = with_nullable_defaults(&with_defaults(config, defaults), json!({"q_lora_rank": 1024}));
    // No other model ranks groups by the sum of their two best softmax scores, and no published one has groups.
    if config["n_group"] != config["topk_group"] {
        return Err(Error::Unsupported(
            "Mistral 4 with `topk_group` below `n_group` is not supported".into(),
        ));
    }
    // Its `partial_rotary_factor` only says again which part of a head is rotated.
    config["rotary_dim"] = config["qk_rope_head_dim"].clone();
    deepseek::configure(&config)
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    deepseek::gguf_settings(keys, config);
    if config["topk_group"].is_null() {
        config["topk_group"] = config["n_group"].clone();
    }
    // The converter keeps the temperature of a model in Mistral's own format, and drops that of one in transformers'.
    let scale = keys.number("attention.temperature_scale").unwrap_or(TEMPERATURE_SCALE);
    let defaults = json!({
        "llama_4_scaling_beta": scale, "original_max_position_embeddings": keys.count("attention.temperature_length"),
    });
    config["rope_parameters"] = with_defaults(&config["rope_parameters"], defaults);
}
