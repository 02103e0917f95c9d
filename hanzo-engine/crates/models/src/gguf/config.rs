//! Translates a GGUF file's metadata into a config in transformers' form.

use hanzo_engine_core::Result;
use hanzo_engine_formats::gguf::{self, Gguf};
use hanzo_engine_text::tokenizer::gguf::GgufVocabulary;
use serde_json::{Value, json};

use super::Keys;
use crate::TextArchitecture;
use crate::names::NameTable;
use crate::settings::UnreadKey;

/// GGUF's keys, each with transformers' name for it.
const SETTINGS: &NameTable = &[
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("rope.freq_base", "rope_theta"),
    ("rope.dimension_count", "rotary_dim"),
    ("attention.causal", "is_causal"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
];

/// GGUF's keys, each with its name in `rope_parameters`.
const ROPE_SETTINGS: &NameTable = &[
    ("rope.scale_linear", "factor"),
    ("rope.scaling.type", "rope_type"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
];

/// The tensors that hold settings of the rope and not weights, each with its name in `rope_parameters`.
const ROPE_VECTORS: &NameTable = &[
    ("rope_freqs.weight", "frequency_divisors"),
    ("rope_factors_short.weight", "short_factor"),
    ("rope_factors_long.weight", "long_factor"),
];

/// A rope vector is read only up to this length. A longer one is damage, which the check against the head size reports.
const MAX_ROPE_VECTOR_LEN: usize = 1 << 16;

/// The config that the file's metadata amounts to.
pub(crate) fn to_config(file: &Gguf) -> Result<Value> {
    translate(&Keys::new(file, file.architecture()?))
}

/// The keys that could change the result, and that [`to_config`] leaves out.
pub(crate) fn unread_keys(file: &Gguf) -> Result<Vec<UnreadKey>> {
    let keys = Keys::new(file, file.architecture()?);
    translate(&keys)?;
    Ok(keys.unread())
}

fn translate(keys: &Keys) -> Result<Value> {
    let file = keys.file;
    let mut config = json!({"norm_topk_prob": true});
    keys.copy(SETTINGS, &mut config);
    // Converters write zero for a size or a scale that the model does not have.
    for key in ["intermediate_size", "moe_intermediate_size", "routed_scaling_factor"] {
        if config[key].as_f64() == Some(0.0) {
            config[key] = Value::Null;
        }
    }
    config["scoring_func"] = json!(keys.read("expert_gating_func", scoring_func));
    config["num_key_value_heads"] = json!(keys.read("attention.head_count_kv", kv_heads));
    config["num_hidden_layers"] = json!(num_layers(keys));
    let embedding_rows =
        file.tensors.get("token_embd.weight").and_then(|tensor| tensor.shape.first().copied());
    config["vocab_size"] = json!(embedding_rows.unwrap_or(GgufVocabulary(file).len()));
    config["model_type"] = json!(file.architecture()?);
    config["rope_parameters"] = rope_parameters(keys)?;
    if let Ok(architecture) = TextArchitecture::for_gguf(file.architecture()?) {
        (architecture.gguf.settings)(keys, &mut config);
    }
    Ok(config)
}

fn rope_parameters(keys: &Keys) -> Result<Value> {
    let mut rope = json!({"mrope_interleaved": false});
    keys.copy(ROPE_SETTINGS, &mut rope);
    rope["mrope_section"] = json!(mrope_sections(keys));
    if rope["rope_type"].is_null() && rope["factor"].as_f64().is_some_and(|factor| factor != 0.0) {
        rope["rope_type"] = json!("linear");
    }
    for &(name, key) in ROPE_VECTORS {
        let Some(tensor) = keys.file.tensors.get(name) else { continue };
        let dtype = tensor.supported_dtype()?;
        let mut divisors = vec![0.0; tensor.element_count().min(MAX_ROPE_VECTOR_LEN)];
        dtype.decode(&tensor.bytes()?[..dtype.bytes_for(divisors.len())], &mut divisors);
        rope[key] = json!(divisors);
    }
    if rope["long_factor"].is_array() {
        keys.copy(&[("rope.scaling.attn_factor", "attention_factor")], &mut rope);
    }
    // An architecture whose converter rescales this value corrects it in its own `settings`.
    if let Some(mscale_all_dim) = keys.number("rope.scaling.yarn_log_multiplier") {
        rope["mscale"] = json!(1);
        rope["mscale_all_dim"] = json!(mscale_all_dim);
    }
    // The converter writes two settings under this key: `attention_factor`, which is at least one, and vLLM's
    // `attn_factor`, which is published only below one, and which transformers and llama.cpp both ignore.
    if let Some(factor) = keys.number("rope.scaling.yarn_attn_factor")
        && factor >= 1.0
    {
        rope["attention_factor"] = json!(factor);
    }
    Ok(rope)
}

pub(super) fn is_rope_setting(tensor_name: &str) -> bool {
    ROPE_VECTORS.iter().any(|&(name, _)| name == tensor_name)
}

/// The sections of a multimodal rope. Sections that are all empty mean that there is none.
pub(super) fn mrope_sections(keys: &Keys) -> Option<Vec<usize>> {
    let sections: Vec<_> = keys.read("rope.dimension_sections", |list| {
        list.as_list()?.iter().map(gguf::Value::as_usize).collect()
    })?;
    sections.iter().any(|&len| len > 0).then_some(sections)
}

/// The number of layers, without the multi-token prediction layers at the end.
pub(super) fn num_layers(keys: &Keys) -> Option<usize> {
    let mtp_layers = keys.count("nextn_predict_layers").unwrap_or(0);
    Some(keys.count("block_count")?.saturating_sub(mtp_layers))
}

/// Reads `attention.head_count_kv`. A hybrid has a count for each layer, which is zero where there is no attention. The
/// other counts must be equal.
pub(super) fn kv_heads(value: &gguf::Value) -> Option<usize> {
    let Some(by_layer) = value.as_list() else { return value.as_usize() };
    let mut counts = by_layer.iter().map(gguf::Value::as_usize).filter(|&count| count != Some(0));
    let first = counts.next()??;
    counts.all(|count| count == Some(first)).then_some(first)
}

fn scoring_func(expert_gating_func: &gguf::Value) -> Option<&'static str> {
    match expert_gating_func.as_usize()? {
        1 => Some("softmax"),
        2 => Some("sigmoid"),
        _ => None,
    }
}
