//! How Qwen3.8-Flash-Next is stored in GGUF.

use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::{Gguf, Value as GgufValue};
use serde_json::{Value, json};

use crate::gguf::{DECODER_TENSORS, Keys, Mapping, fused};
use crate::names::NameTable;
use crate::text::qwen3_next;

pub(super) const MAPPING: Mapping = Mapping {
    tensors: &[TENSORS, qwen3_next::GGUF_TENSORS, DECODER_TENSORS],
    settings,
    rearrange: split_fused,
    ..Mapping::decoder(&["qwen4exp"])
};

const TENSORS: &NameTable = &[
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
    ("per_layer_token_embd", "model.ple_embedding.ngram_embedding"),
    ("per_layer_token_embd.scale", "model.ple_embedding.ngram_embedding.weight_scale"),
    ("blk.#.hc_attn_norm", "model.layers.#.attn_hyper_connection.hc_norm"),
    ("blk.#.hc_attn_down", "model.layers.#.attn_hyper_connection.input_mix_weight_down"),
    ("blk.#.hc_attn_up", "model.layers.#.attn_hyper_connection.input_mix_weight_up"),
    ("blk.#.hc_attn_inject", "model.layers.#.attn_hyper_connection.block_inject_weight"),
    ("blk.#.hc_ffn_norm", "model.layers.#.mlp_hyper_connection.hc_norm"),
    ("blk.#.hc_ffn_down", "model.layers.#.mlp_hyper_connection.input_mix_weight_down"),
    ("blk.#.hc_ffn_up", "model.layers.#.mlp_hyper_connection.input_mix_weight_up"),
    ("blk.#.hc_ffn_inject", "model.layers.#.mlp_hyper_connection.block_inject_weight"),
    ("blk.#.nextn.hc_head_norm", "model.layers.#.hyper_connection_mixer.hc_norm"),
    ("blk.#.nextn.hc_head_down", "model.layers.#.hyper_connection_mixer.input_mix_weight_down"),
    ("blk.#.nextn.hc_head_up", "model.layers.#.hyper_connection_mixer.input_mix_weight_up"),
    ("blk.#.indexer.q_proj", "model.layers.#.self_attn.indexer.q_proj"),
    ("blk.#.indexer.k_proj", "model.layers.#.self_attn.indexer.k_proj"),
    ("blk.#.indexer.q_norm", "model.layers.#.self_attn.indexer.q_layernorm"),
    ("blk.#.indexer.k_norm", "model.layers.#.self_attn.indexer.k_layernorm"),
    ("blk.#.ple_key", "model.layers.#.ple.key_proj"),
    ("blk.#.ple_value", "model.layers.#.ple.value_proj"),
    ("blk.#.ple_norm_key", "model.layers.#.ple.norm_key"),
    ("blk.#.ple_norm_query", "model.layers.#.ple.norm_query"),
    ("blk.#.ple_norm_conv", "model.layers.#.ple.norm_conv"),
    ("blk.#.ple_conv1d", "model.layers.#.ple.conv1d"),
];

fn settings(keys: &Keys, config: &mut Value) {
    qwen3_next::gguf_settings(keys, config);
    let names = [
        ("hyper_connection.count", "hc_count"),
        ("hyper_connection.low_rank", "hc_lowrank"),
        ("attention.indexer.head_count", "indexer_n_heads"),
        ("attention.indexer.key_length", "indexer_head_dim"),
        ("attention.indexer.top_k", "indexer_budget"),
        ("ple.ngram_size", "ngram_size"),
        ("ple.heads_per_ngram", "heads_per_ngram"),
        ("ple.conv_kernel", "ple_conv_kernel_size"),
    ];
    keys.copy(&names, config);
    // GGUF has no key for the gate, and llama.cpp knows only this one.
    config["output_gate_type"] = json!("sigmoid");
    config["indexer_compress_ratio"] =
        json!(keys.read("attention.compress_ratios", compress_ratio).flatten());

    let only_layer = |layers: &GgufValue| match layers.as_list()? {
        [layer] => layer.as_usize(),
        _ => None,
    };
    let Some(layer) = keys.read("ple.layers", only_layer) else { return };
    config["ple_layer_ids"] = json!([layer + 1]);
    config["ple_embed_dim"] =
        json!(keys.file.tensors.get(&format!("blk.{layer}.ple_value.weight")).map(|value| value.columns()));
    for key in ["eos_token_id", "layer_multipliers", "head_offsets", "head_vocab_sizes"] {
        config["gguf_ngram_hash"][key] =
            json!(keys.read(&format!("ple.{key}"), |value| Some(value.to_json())));
    }
    // The table's shape says the same as the first key, and a prompt has its images' placeholder tokens.
    keys.accept("embedding_length_per_layer_input");
    keys.accept("ple.image_token_id");
}

/// Reads a list that has the ratio of each attention layer, and zero for the other layers. The ratios must be equal.
///
/// Beside a recent transformers, which renames the attention layers, the converter writes only zeros. That gives
/// `Some(None)`, and so the default, which is the published model's ratio.
fn compress_ratio(by_layer: &GgufValue) -> Option<Option<usize>> {
    let mut ratios = by_layer.as_list()?.iter().map(GgufValue::as_usize).collect::<Option<Vec<_>>>()?;
    ratios.retain(|&ratio| ratio > 0);
    ratios.dedup();
    (ratios.len() <= 1).then(|| ratios.pop())
}

fn split_fused(file: &Gguf, tensors: &mut Tensors) {
    qwen3_next::split_fused_gguf_tensors(file, tensors);
    let streams = file.arch_value("hyper_connection.count").and_then(GgufValue::as_usize).unwrap_or(0);
    fused::split(tensors, "hc_attn_down_inject", &["hc_attn_down", "hc_attn_inject"], &[streams], |_| true);
    fused::split(tensors, "hc_ffn_down_inject", &["hc_ffn_down", "hc_ffn_inject"], &[streams], |_| true);
}
