//! GPT-OSS: attention with sinks, a sliding window on every other layer, and experts with a clamped SwiGLU, which are
//! published in MXFP4.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::prequantized::join_mxfp4;
use hanzo_engine_formats::{StoredTensor, Tensors};
use hanzo_engine_layers::weights::{Weights, interleaved_rope_row};
use hanzo_engine_layers::{DecoderLayer, ExpertGating};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, LayerTypes};
use crate::names::{MAX_REORDERED_ROWS, NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "gpt_oss",
    class: "GptOssForCausalLM",
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["gpt-oss"]) },
    adapt_tensors,
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "sliding_window swiglu_limit swiglu_alpha",
    // These are OpenAI's names for `num_experts_per_tok` and for the rope's original context length.
    harmless: "experts_per_token initial_context_length",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    sliding_window: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    swiglu_limit: f32,
}

fn defaults() -> Value {
    json!({
        "head_dim": 64, "rope_theta": 150_000, "rms_norm_eps": 1e-5, "norm_topk_prob": true, "num_experts_per_tok": 4,
        "sliding_window": 128, "swiglu_limit": 7,
    })
}

struct GptOss {
    decoder: DecoderConfig,
    config: Config,
}

fn configure(config: &Value) -> Result<Assemble> {
    // With this alpha, the activation is QuickGELU.
    if config["swiglu_alpha"].as_f64().is_some_and(|alpha| alpha != 1.702) {
        return Err(Error::Unsupported("GPT-OSS is supported only with a `swiglu_alpha` of 1.702".into()));
    }
    let json = with_defaults(config, defaults());
    let config: Config = parse(&json)?;
    let mut decoder = DecoderConfig::new(&json)?;
    decoder.expert_gating = ExpertGating::Clamped { limit: config.swiglu_limit };
    Ok(decoder::assemble(GptOss { decoder, config }))
}

impl DecoderModel for GptOss {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        // The attention block finds the sinks among its tensors.
        let mut attention = self.decoder.attention(weights)?;
        if self.config.layer_types.is_sliding(index).unwrap_or(index.is_multiple_of(2)) {
            attention = attention.with_sliding_window(Some(self.config.sliding_window.0));
        }
        let experts = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), experts)
    }
}

const NAMES: &NameTable = &[
    (".router.", ".gate."),
    ("_proj_bias", "_proj.bias"),
    ("_proj_blocks", "_proj"),
    ("_proj_scales", "_proj.scales"),
];

/// transformers saves the experts either as MXFP4 codes and scales or as transposed floats, and their gate and up rows
/// alternate. MLX splits gate from up, and transposes nothing. The matrices are square, so their shapes would not show a
/// mistake, and the layout is told from the names.
fn adapt_tensors(tensors: Tensors) -> Result<Tensors> {
    let mut stored = replace_in_names(tensors, NAMES);
    let floats_are_transposed = stored.keys().any(|name| name.contains("gate_up_proj"));
    let mut adapted = Tensors::new();
    // In descending order, a layer's `weight` comes before its `scales`, and can take them out of the map.
    while let Some((name, mut tensor)) = stored.pop_last() {
        if name.contains(".experts.")
            && let Some(layer) = name.strip_suffix(".weight")
        {
            if let Some(scales) = stored.remove(&format!("{layer}.scales")) {
                tensor = join_mxfp4(tensor, scales)?;
            } else if floats_are_transposed {
                tensor = tensor.transposed();
            }
        }
        if name.contains("gate_up_proj") {
            separate_gate_from_up(&mut tensor);
        }
        adapted.insert(name, tensor);
    }
    Ok(adapted)
}

/// Puts each expert's even rows before its odd ones. A tensor of another shape is left for the loader to report.
fn separate_gate_from_up(tensor: &mut StoredTensor) {
    if let Some(&rows) = tensor.shape.get(1)
        && rows <= MAX_REORDERED_ROWS
        && rows.is_multiple_of(2)
    {
        tensor.row_order = Some((0..rows).map(|row| interleaved_rope_row(row, rows, rows)).collect());
    }
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    keys.copy(&[("attention.sliding_window", "sliding_window")], config);
    config["layer_types"] = json!(keys.layer_types());
    // Only recent files have this key. Without it, GPT-OSS does not truncate, although other models do.
    config["rope_parameters"]["truncate"] = json!(keys.flag("rope.scaling.yarn_truncate") == Some(true));
}
