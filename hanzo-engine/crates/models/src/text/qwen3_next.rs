//! Qwen 3 Next and Qwen 3.5: most layers are Gated DeltaNet, and the others' attention has a gate.

use std::sync::Arc;

use hanzo_engine_core::Result;
use hanzo_engine_cpu::Recurrence;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{Attention, GatedDeltaNet, Mixer, RecurrentShape};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::NameTable;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const QWEN3_NEXT: TextArchitecture = TextArchitecture {
    name: "qwen3_next",
    class: "Qwen3NextForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: mapping(&["qwen3next"]),
    configure,
    ..llama::ARCHITECTURE
};

pub(crate) const QWEN3_5: TextArchitecture = TextArchitecture {
    name: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: mapping(&["qwen35"]),
    ..QWEN3_NEXT
};

pub(crate) const QWEN3_5_MOE: TextArchitecture = TextArchitecture {
    name: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: mapping(&["qwen35moe"]),
    ..QWEN3_NEXT
};

const KEYS: KeySet = KeySet {
    read: "linear_num_value_heads linear_num_key_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim
        value_heads_are_tiled norm_offset",
    harmless: "full_attention_interval max_window_layers",
    fixed: r#"attn_output_gate=true output_gate_type="swish"|"silu" use_sliding_window=false"#,
    layer_types: "linear_attention",
    ..KeySet::NONE
};

const fn mapping(names: &'static [&'static str]) -> gguf::Mapping {
    gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        rearrange: unfuse,
        ..gguf::Mapping::decoder(names)
    }
}

const GGUF_TENSORS: &NameTable = &[
    ("blk.#.attn_qkv", "model.layers.#.linear_attn.in_proj_qkv"),
    ("blk.#.attn_gate", "model.layers.#.linear_attn.in_proj_z"),
    ("blk.#.ssm_in", "model.layers.#.linear_attn.in_proj_qkvz"),
    ("blk.#.ssm_alpha", "model.layers.#.linear_attn.in_proj_a"),
    ("blk.#.ssm_beta", "model.layers.#.linear_attn.in_proj_b"),
    ("blk.#.ssm_ba", "model.layers.#.linear_attn.in_proj_ba"),
    ("blk.#.ssm_conv1d", "model.layers.#.linear_attn.conv1d"),
    ("blk.#.ssm_a", "model.layers.#.linear_attn.A"),
    ("blk.#.ssm_dt.bias", "model.layers.#.linear_attn.dt_bias"),
    ("blk.#.ssm_norm", "model.layers.#.linear_attn.norm"),
    ("blk.#.ssm_out", "model.layers.#.linear_attn.out_proj"),
];

#[derive(Deserialize)]
struct Config {
    linear_num_value_heads: Dimension,
    linear_num_key_heads: Dimension,
    linear_key_head_dim: Dimension,
    linear_value_head_dim: Dimension,
    linear_conv_kernel_dim: Dimension,
    value_heads_are_tiled: bool,
    norm_offset: f32,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": true, "linear_num_value_heads": 32,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4, "value_heads_are_tiled": false, "norm_offset": 1,
    });
    let config = with_defaults(config, defaults);
    let own: Config = parse(&config)?;
    let shape = Recurrence {
        heads: own.linear_num_value_heads.0,
        key_heads: own.linear_num_key_heads.0,
        key_dim: own.linear_key_head_dim.0,
        value_dim: own.linear_value_head_dim.0,
        is_tiled: own.value_heads_are_tiled,
    };
    let sizes = RecurrentShape { shape, taps: own.linear_conv_kernel_dim.0 }.checked()?;
    let llama = Llama::new(&config)?.with(Variation { norm_offset: own.norm_offset, ..Variation::default() });
    Ok(llama.assemble_from(move |llama, weights, _| {
        let mixer: Box<dyn Mixer> = match weights.has("self_attn.o_proj.weight") {
            true => Box::new(gated_attention(llama, &weights.at("self_attn"))?),
            false => Box::new(GatedDeltaNet::load(
                &weights.at("linear_attn"),
                llama.width(),
                sizes,
                llama.epsilon(),
            )?),
        };
        llama.layer(weights, mixer, llama.feed_forward(weights)?)
    }))
}

/// Each query head is followed by its gate.
fn gated_attention(llama: &Llama, weights: &Weights) -> Result<Attention> {
    let (heads, width) = (llama.heads, llama.width());
    let ([queries, gates], [_, keys, values]) =
        (RowSlice::split("q_proj", heads.query_heads, [heads.head_dim; 2]), heads.qkv_parts(weights));
    Attention::load(weights, width, heads, [queries, keys, values], Arc::clone(&llama.rope))?
        .bidirectional(llama.is_bidirectional)
        .with_gate(weights, width, gates)?
        .with_qk_norms(weights, |weights, len| llama.norm(weights, len))
}

fn unfuse(file: &Gguf, tensors: &mut Tensors) {
    let size = |key| file.arch_value(key).and_then(|size| size.as_usize()).unwrap_or(0);
    gguf::fused::split_attention(file, tensors);
    gguf::fused::split(
        tensors,
        "attn_qkv_gate",
        &["attn_qkv", "attn_gate"],
        &[size("ssm.inner_size")],
        |_| true,
    );
    gguf::fused::split(
        tensors,
        "ssm_beta_alpha",
        &["ssm_beta", "ssm_alpha"],
        &[size("ssm.time_step_rank")],
        |_| true,
    );
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let names = [
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.state_size", "linear_value_head_dim"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ];
    keys.copy(&names, config);
    if let Some((values, heads)) = keys.count("ssm.inner_size").zip(keys.count("ssm.time_step_rank")) {
        config["linear_value_head_dim"] = json!(values.checked_div(heads));
    }
    config["value_heads_are_tiled"] = json!(config["model_type"] != "qwen3next");
    // The converter has added it already.
    config["norm_offset"] = json!(0);
}
