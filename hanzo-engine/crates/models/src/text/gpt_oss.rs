//! GPT-OSS: experts in MXFP4, sinks in its attention, and a window on every other layer.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::prequantized::join_mxfp4;
use hanzo_engine_layers::ExpertGating;
use hanzo_engine_layers::weights::interleaved_rope_row;
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::replace_in_names;
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "gpt_oss",
    class: "GptOssForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["gpt-oss"]) },
    configure,
    adapt,
};

const KEYS: KeySet = KeySet {
    read: "sliding_window swiglu_limit swiglu_alpha",
    // OpenAI's names for `num_experts_per_tok` and the rope's original context.
    harmless: "experts_per_token initial_context_length",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    sliding_window: Dimension,
    layer_types: Vec<String>,
    swiglu_limit: f32,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "head_dim": 64, "rope_theta": 150_000, "rms_norm_eps": 1e-5, "norm_topk_prob": true, "num_experts_per_tok": 4,
        "sliding_window": 128, "layer_types": [], "swiglu_limit": 7,
    });
    if config["swiglu_alpha"].as_f64().is_some_and(|alpha| alpha != 1.702) {
        return Err(Error::Unsupported("GPT-OSS is supported only with a `swiglu_alpha` of 1.702".into()));
    }
    let config = with_defaults(config, defaults);
    let own: Config = parse(&config)?;
    let llama = Llama::new(&config)?.with(Variation {
        expert_gating: Some(ExpertGating::Clamped(own.swiglu_limit)),
        ..Variation::default()
    });
    Ok(llama.assemble(move |llama, layer, index| {
        let slides =
            own.layer_types.get(index).map_or(index.is_multiple_of(2), |kind| kind == "sliding_attention");
        Ok(llama.attention(layer, false)?.with_window(slides.then_some(own.sliding_window.0)))
    }))
}

/// Experts are saved either as codes and scales or as transposed floats, and their gate and up rows alternate.
/// MLX splits gate from up, and transposes nothing. The matrices are square, so their shapes would not show a mistake.
fn adapt(tensors: Tensors) -> Result<Tensors> {
    let parts = [
        (".router.", ".gate."),
        ("_proj_bias", "_proj.bias"),
        ("_proj_blocks", "_proj"),
        ("_proj_scales", "_proj.scales"),
    ];
    let (mut stored, mut adapted) = (replace_in_names(tensors, &parts), Tensors::new());
    let is_transposed = stored.keys().any(|name| name.contains("gate_up_proj"));
    while let Some((name, mut tensor)) = stored.pop_last() {
        if let Some(layer) = name.strip_suffix(".weight").filter(|_| name.contains(".experts.")) {
            tensor = match stored.remove(&format!("{layer}.scales")) {
                Some(scales) => join_mxfp4(tensor, scales)?,
                None if is_transposed => tensor.transposed(),
                None => tensor,
            };
        }
        if let Some(&rows) = tensor
            .shape
            .get(1)
            .filter(|&&rows| name.contains("gate_up_proj") && rows <= 1 << 20 && rows.is_multiple_of(2))
        {
            tensor.row_order = Some((0..rows).map(|row| interleaved_rope_row(row, rows, rows)).collect());
        }
        adapted.insert(name, tensor);
    }
    Ok(adapted)
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    keys.copy(&[("attention.sliding_window", "sliding_window")], config);
    config["layer_types"] = json!(keys.layer_types());
    // Only recent files have a key for this.
    config["rope_parameters"]["truncate"] = json!(keys.flag("rope.scaling.yarn_truncate") == Some(true));
}
