//! Qwen 3 Next and Qwen 3.5: hybrids in which most layers are Gated DeltaNet, and the others are Qwen 3's attention with
//! an output gate. Their norms multiply by `1 + weight`.

use std::sync::Arc;

use hanzo_engine_core::Result;
use hanzo_engine_cpu::Recurrence;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{Attention, DecoderLayer, GatedDeltaNet, Mixer, RecurrentConfig};
use serde::Deserialize;
use serde_json::{Value, json};

use super::qwen3;
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, MtpLocation};
use crate::gguf::fused;
use crate::names::NameTable;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const QWEN3_NEXT: TextArchitecture = TextArchitecture {
    name: "qwen3_next",
    class: "Qwen3NextForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf_mapping(&["qwen3next"]),
    mtp_head: Some(MtpLocation::OwnModule),
    ..TextArchitecture::decoder(configure)
};

pub(crate) const QWEN3_5: TextArchitecture = TextArchitecture {
    name: "qwen3_5_text",
    class: "Qwen3_5ForCausalLM",
    gguf: gguf_mapping(&["qwen35"]),
    ..QWEN3_NEXT
};

pub(crate) const QWEN3_5_MOE: TextArchitecture = TextArchitecture {
    name: "qwen3_5_moe_text",
    class: "Qwen3_5MoeForCausalLM",
    gguf: gguf_mapping(&["qwen35moe"]),
    ..QWEN3_NEXT
};

pub(super) const KEYS: KeySet = KeySet {
    read: "linear_num_value_heads linear_num_key_heads linear_key_head_dim linear_value_head_dim linear_conv_kernel_dim
        value_heads_are_tiled norm_offset",
    // The tensors show which layers have attention.
    harmless: "full_attention_interval max_window_layers",
    fixed: r#"attn_output_gate=true output_gate_type="swish"|"silu" use_sliding_window=false"#,
    layer_types: "linear_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    linear_num_value_heads: Dimension,
    linear_num_key_heads: Dimension,
    linear_key_head_dim: Dimension,
    linear_value_head_dim: Dimension,
    linear_conv_kernel_dim: Dimension,
    // These two keys are not transformers'. They record what a converter has done to the tensors.
    value_heads_are_tiled: bool,
    norm_offset: f32,
}

pub(super) fn defaults() -> Value {
    json!({
        "head_dim": 256, "partial_rotary_factor": 0.25, "norm_topk_prob": true, "linear_num_value_heads": 32,
        "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4, "value_heads_are_tiled": false, "norm_offset": 1,
    })
}

struct Qwen3Next {
    decoder: DecoderConfig,
    delta_net: RecurrentConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    let (decoder, delta_net) = hybrid_configs(&with_defaults(config, defaults()))?;
    Ok(decoder::assemble(Qwen3Next { decoder, delta_net }))
}

/// Reads the settings of the decoder and of its Gated DeltaNet layers, from a config that has its defaults.
pub(super) fn hybrid_configs(json: &Value) -> Result<(DecoderConfig, RecurrentConfig)> {
    let config: Config = parse(json)?;
    let recurrence = Recurrence {
        heads: config.linear_num_value_heads.0,
        key_heads: config.linear_num_key_heads.0,
        key_dim: config.linear_key_head_dim.0,
        value_dim: config.linear_value_head_dim.0,
        is_tiled: config.value_heads_are_tiled,
    };
    let delta_net = RecurrentConfig::new(recurrence, config.linear_conv_kernel_dim.0)?;
    let mut decoder = DecoderConfig::new(json)?;
    decoder.norm_offset = config.norm_offset;
    Ok((decoder, delta_net))
}

impl DecoderModel for Qwen3Next {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        let mixer: Box<dyn Mixer> = if weights.has("self_attn.o_proj.weight") {
            Box::new(self.gated_attention(weights)?)
        } else {
            let weights = weights.at("linear_attn");
            Box::new(GatedDeltaNet::load(&weights, decoder.hidden_size, self.delta_net, decoder.norm_eps())?)
        };
        decoder.pre_norm_layer(weights, mixer, decoder.feed_forward(weights)?)
    }
}

impl Qwen3Next {
    fn gated_attention(&self, layer: &Weights) -> Result<Attention> {
        let DecoderConfig { hidden_size, heads, is_bidirectional, .. } = self.decoder;
        let weights = layer.at("self_attn");
        // In `q_proj`, the rows of each query head are followed by those of its gate.
        let [q, gate] = RowSlice::split("q_proj", heads.query_heads, [heads.head_dim; 2]);
        let [_, k, v] = heads.qkv_slices(&weights);
        Ok(Attention::load(&weights, hidden_size, heads, [q, k, v], Arc::clone(&self.decoder.rope))?
            .bidirectional(is_bidirectional)
            .with_gate(&weights, hidden_size, gate)?
            .with_qk_norms(self.decoder.qk_norms(layer)?))
    }
}

const fn gguf_mapping(names: &'static [&'static str]) -> gguf::Mapping {
    gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        rearrange: split_fused_gguf_tensors,
        ..gguf::Mapping::decoder(names)
    }
}

pub(super) const GGUF_TENSORS: &NameTable = &[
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

pub(super) fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    qwen3::gguf_settings(keys, config);
    let names = [
        ("ssm.time_step_rank", "linear_num_value_heads"),
        ("ssm.group_count", "linear_num_key_heads"),
        ("ssm.state_size", "linear_key_head_dim"),
        ("ssm.state_size", "linear_value_head_dim"),
        ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ];
    keys.copy(&names, config);
    if let Some(value_size) = keys.count("ssm.inner_size")
        && let Some(value_heads) = keys.count("ssm.time_step_rank")
    {
        config["linear_value_head_dim"] = json!(value_size.checked_div(value_heads));
    }
    // The converter reorders Qwen 3.5's value heads, so that those of one key head are no longer neighbours.
    config["value_heads_are_tiled"] = json!(config["model_type"] != "qwen3next");
    // The converter has added one to the norms' weights.
    config["norm_offset"] = json!(0);
}

pub(super) fn split_fused_gguf_tensors(file: &Gguf, tensors: &mut Tensors) {
    let size = |key| file.arch_value(key).and_then(|size| size.as_usize()).unwrap_or(0);
    let value_size = size("ssm.inner_size");
    let value_heads = size("ssm.time_step_rank");
    fused::split_attention(file, tensors);
    fused::split(tensors, "attn_qkv_gate", &["attn_qkv", "attn_gate"], &[value_size], |_| true);
    fused::split(tensors, "ssm_beta_alpha", &["ssm_beta", "ssm_alpha"], &[value_heads], |_| true);
}
