//! The names that DeepSeek V4's tensors and settings have in the published checkpoints and in GGUF.

use hanzo_engine_core::Result;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use serde_json::{Value, json};

use crate::gguf;
use crate::names::{NameTable, replace_in_names};

/// From the published names to transformers', which pass through unchanged but for the head's hyper-connection.
const REPLACEMENTS: &NameTable = &[
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    (".attn_norm.", ".input_layernorm."),
    (".ffn_norm.", ".post_attention_layernorm."),
    (".hc_attn_", ".attn_hc."),
    (".hc_ffn_", ".ffn_hc."),
    ("hc_head_", "hc_head."),
    ("hc_head.hc_", "hc_head."),
    (".attn_sink", ".sinks"),
    (".q_norm.", ".q_a_norm."),
    // transformers gives this name when it saves a model under the published ones.
    (".self_attn.norm.", ".self_attn.kv_norm."),
    (".compressor.norm.", ".compressor.kv_norm."),
    (".compressor.ape", ".compressor.position_bias"),
    (".indexer.compressor.", ".indexer."),
    (".self_attn.indexer.", ".self_attn.compressor.indexer."),
    (".indexer.weights_proj.", ".indexer.scorer.weights_proj."),
    (".wq_a.", ".q_a_proj."),
    (".wq_b.", ".q_b_proj."),
    (".wkv.", ".kv_proj."),
    (".wgate.", ".gate_proj."),
    (".wo_a.", ".o_a_proj."),
    (".wo_b.", ".o_b_proj."),
    (".gate.bias", ".gate.e_score_correction_bias"),
    (".w1.", ".gate_proj."),
    (".w2.", ".down_proj."),
    (".w3.", ".up_proj."),
];

pub(super) fn adapt_tensors(tensors: Tensors) -> Result<Tensors> {
    let mut adapted = Tensors::new();
    for (name, tensor) in replace_in_names(tensors, REPLACEMENTS) {
        let name = match name.as_str() {
            "embed.weight" => "model.embed_tokens.weight".into(),
            "head.weight" => "lm_head.weight".into(),
            _ if ["layers.", "norm.", "hc_head.", "embed_tokens."]
                .iter()
                .any(|start| name.starts_with(start)) =>
            {
                format!("model.{name}")
            }
            _ => name,
        };
        let is_expert_table = name.ends_with(".tid2eid");
        adapted.insert(name, if is_expert_table { tensor.integers_as_floats() } else { tensor });
    }
    Ok(adapted)
}

pub(super) const GGUF: gguf::Mapping = gguf::Mapping {
    tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
    settings: gguf_settings,
    rearrange: expert_tables_as_floats,
    ..gguf::Mapping::decoder(&["deepseek4"])
};

const GGUF_TENSORS: &NameTable = &[
    ("output_hc_fn.weight", "model.hc_head.fn"),
    ("output_hc_base.weight", "model.hc_head.base"),
    ("output_hc_scale.weight", "model.hc_head.scale"),
    ("blk.#.hc_attn_fn.weight", "model.layers.#.attn_hc.fn"),
    ("blk.#.hc_attn_base.weight", "model.layers.#.attn_hc.base"),
    ("blk.#.hc_attn_scale.weight", "model.layers.#.attn_hc.scale"),
    ("blk.#.hc_ffn_fn.weight", "model.layers.#.ffn_hc.fn"),
    ("blk.#.hc_ffn_base.weight", "model.layers.#.ffn_hc.base"),
    ("blk.#.hc_ffn_scale.weight", "model.layers.#.ffn_hc.scale"),
    ("blk.#.attn_q_a", "model.layers.#.self_attn.q_a_proj"),
    ("blk.#.attn_q_a_norm", "model.layers.#.self_attn.q_a_norm"),
    ("blk.#.attn_q_b", "model.layers.#.self_attn.q_b_proj"),
    ("blk.#.attn_kv", "model.layers.#.self_attn.kv_proj"),
    ("blk.#.attn_kv_a_norm", "model.layers.#.self_attn.kv_norm"),
    ("blk.#.attn_output_a", "model.layers.#.self_attn.o_a_proj"),
    ("blk.#.attn_output_b", "model.layers.#.self_attn.o_b_proj"),
    ("blk.#.attn_compressor_kv", "model.layers.#.self_attn.compressor.kv_proj"),
    ("blk.#.attn_compressor_gate", "model.layers.#.self_attn.compressor.gate_proj"),
    ("blk.#.attn_compressor_ape.weight", "model.layers.#.self_attn.compressor.position_bias"),
    ("blk.#.attn_compressor_norm", "model.layers.#.self_attn.compressor.kv_norm"),
    ("blk.#.indexer_compressor_kv", "model.layers.#.self_attn.compressor.indexer.kv_proj"),
    ("blk.#.indexer_compressor_gate", "model.layers.#.self_attn.compressor.indexer.gate_proj"),
    ("blk.#.indexer_compressor_ape.weight", "model.layers.#.self_attn.compressor.indexer.position_bias"),
    ("blk.#.indexer_compressor_norm", "model.layers.#.self_attn.compressor.indexer.kv_norm"),
    ("blk.#.indexer.attn_q_b", "model.layers.#.self_attn.compressor.indexer.q_b_proj"),
    ("blk.#.indexer.proj", "model.layers.#.self_attn.compressor.indexer.scorer.weights_proj"),
    ("blk.#.ffn_gate_tid2eid.weight", "model.layers.#.mlp.gate.tid2eid"),
];

fn expert_tables_as_floats(_: &Gguf, tensors: &mut Tensors) {
    for (name, tensor) in tensors {
        if name.ends_with(".ffn_gate_tid2eid.weight") {
            *tensor = tensor.clone().integers_as_floats();
        }
    }
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    const SQRT_SOFTPLUS: usize = 4;
    let names = [
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.output_group_count", "o_groups"),
        ("attention.output_lora_rank", "o_lora_rank"),
        ("attention.sliding_window", "sliding_window"),
        ("attention.compress_rope_freq_base", "compress_rope_theta"),
        ("attention.indexer.head_count", "index_n_heads"),
        ("attention.indexer.key_length", "index_head_dim"),
        ("attention.indexer.top_k", "index_topk"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        ("hyper_connection.count", "hc_mult"),
        ("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters"),
        ("hyper_connection.epsilon", "hc_eps"),
        ("hash_layer_count", "num_hash_layers"),
        ("swiglu_clamp_exp", "swiglu_limit"),
    ];
    keys.copy(&names, config);
    config["compress_ratios"] =
        json!(keys.read("attention.compress_ratios", |ratios| Some(ratios.to_json())));
    if keys.read("expert_gating_func", |id| id.as_usize().filter(|&id| id == SQRT_SOFTPLUS)).is_some() {
        config["scoring_func"] = json!("sqrtsoftplus");
    }
    // The shared expert's limit is understood only if it is that of the others.
    let limit = config["swiglu_limit"].as_f64();
    keys.read("swiglu_clamp_shexp", |by_layer| {
        by_layer.as_list()?.iter().all(|own| own.to_json().as_f64() == limit).then_some(())
    });
    // This is the width of all the streams, which llama.cpp hands to a model for multi-token prediction.
    keys.accept("embedding_length_out");
}
