//! How Gemma 4's decoder is stored in GGUF.

use hanzo_engine_formats::gguf;
use serde_json::{Value, json};

use crate::gguf::{DECODER_TENSORS, Keys, Mapping, rows_of};
use crate::names::NameTable;
use crate::text::{gemma, gemma3n};

pub(super) const MAPPING: Mapping = Mapping {
    tensors: &[TENSORS, gemma3n::PER_LAYER_GGUF_TENSORS, gemma::GGUF_TENSORS, DECODER_TENSORS],
    settings,
    ..Mapping::decoder(&["gemma4"])
};

const TENSORS: &NameTable = &[
    ("blk.#.layer_output_scale.weight", "model.layers.#.layer_scalar"),
    ("blk.#.pre_ffw_norm_2", "model.layers.#.pre_feedforward_layernorm_2"),
    ("blk.#.post_ffw_norm_1", "model.layers.#.post_feedforward_layernorm_1"),
    ("blk.#.post_ffw_norm_2", "model.layers.#.post_feedforward_layernorm_2"),
    ("blk.#.ffn_gate_inp", "model.layers.#.gate"),
    ("blk.#.ffn_gate_inp.scale", "model.layers.#.router.scale"),
    ("blk.#.ffn_down_exps.scale", "model.layers.#.router.per_expert_scale"),
    ("blk.#.ffn_gate_exps", "model.layers.#.experts.gate_proj"),
    ("blk.#.ffn_up_exps", "model.layers.#.experts.up_proj"),
    ("blk.#.ffn_gate_up_exps", "model.layers.#.experts.gate_up_proj"),
    ("blk.#.ffn_down_exps", "model.layers.#.experts.down_proj"),
];

fn settings(keys: &Keys, config: &mut Value) {
    let names = [
        ("attention.sliding_window", "sliding_window"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ];
    keys.copy(&names, config);
    let is_sliding = keys.flags("attention.sliding_window_pattern").unwrap_or_default();
    config["layer_types"] = json!(keys.layer_types());
    read_heads(keys, &is_sliding, config);
    read_ropes(keys, config);

    // The layers that share a KV cache come last, and may have wider MLPs. Their tensors are checked against this.
    if let Some(widths) = sizes_by_layer(keys, "feed_forward_length") {
        config["intermediate_size"] = json!(widths.first());
        config["use_double_wide_mlp"] = json!(widths.first() != widths.last());
    }
    config["enable_moe_block"] = json!(config["num_experts"].as_u64().is_some_and(|experts| experts > 0));
    config["top_k_experts"] = config["num_experts_per_tok"].take();
    config["has_folded_expert_scales"] = json!(true);

    let per_layer_input_size = keys.count("embedding_length_per_layer_input").unwrap_or(0);
    config["hidden_size_per_layer_input"] = json!(per_layer_input_size);
    config["vocab_size_per_layer_input"] = json!(rows_of(keys.file, "per_layer_token_embd.weight"));
    // The files do not say how an image is masked. In the published models only the E-series is causal there.
    config["use_bidirectional_attention"] = json!((per_layer_input_size == 0).then_some("vision"));
}

/// The keys that end with `_swa` are for the sliding layers, and those without it for the others.
fn read_heads(keys: &Keys, is_sliding: &[bool], config: &mut Value) {
    let full_head_dim = config["head_dim"].take();
    let sliding_head_dim = json!(keys.count("attention.key_length_swa"));
    // The tensors' shapes say the same.
    keys.accept("attention.value_length_swa");
    let kv_heads = sizes_by_layer(keys, "attention.head_count_kv").unwrap_or_default();

    let mut by_layer = json!({});
    for (layer, &is_sliding) in is_sliding.iter().enumerate() {
        let head_dim = if is_sliding { &sliding_head_dim } else { &full_head_dim };
        by_layer[layer.to_string()] =
            json!({"head_dim": head_dim, "num_key_value_heads": kv_heads.get(layer)});
    }
    config["per_layer_config"] = by_layer;
    config["head_dim"] = sliding_head_dim;
    if let Some(first) = kv_heads.first() {
        config["num_key_value_heads"] = json!(first);
    }

    let first_full_layer = is_sliding.iter().position(|&is_sliding| !is_sliding).unwrap_or(0);
    let has = |name: &str| keys.file.tensors.contains_key(&format!("blk.{first_full_layer}.{name}.weight"));
    config["attention_k_eq_v"] = json!(has("attn_k") && !has("attn_v"));
}

/// The file's usual rope settings are those of the full-attention layers.
fn read_ropes(keys: &Keys, config: &mut Value) {
    let mut full = config["rope_parameters"].take();
    full["rope_theta"] = config["rope_theta"].take();
    full["rotary_dim"] = config["rotary_dim"].take();
    let mut sliding = json!({"rope_theta": 1e4});
    keys.copy(
        &[("rope.freq_base_swa", "rope_theta"), ("rope.dimension_count_swa", "rotary_dim")],
        &mut sliding,
    );
    config["rope_parameters"] = json!({"full_attention": full, "sliding_attention": sliding});
}

/// Reads a key if it has a size for each layer.
fn sizes_by_layer(keys: &Keys, key: &str) -> Option<Vec<usize>> {
    keys.read(key, |sizes| sizes.as_list()?.iter().map(gguf::Value::as_usize).collect())
}
