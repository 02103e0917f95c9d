//! Granite 3 and 4: Llama with multipliers, and perhaps with experts, or with Mamba-2 in most layers.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Recurrence;
use hanzo_engine_layers::{Mamba2, Mixer, RecurrentShape, Scaled};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const DENSE: TextArchitecture = TextArchitecture {
    name: "granite",
    class: "GraniteForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &KEYS],
    gguf: gguf::Mapping {
        names: &["granite", "granitemoe", "granitehybrid"],
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..llama::ARCHITECTURE.gguf
    },
    configure: |config| configure(&with_defaults(config, json!({"position_embedding_type": "rope"}))),
    adapt: |tensors| Ok(replace_in_names(tensors, NAMES)),
};

pub(crate) const MOE: TextArchitecture = TextArchitecture {
    name: "granitemoe",
    class: "GraniteMoeForCausalLM",
    capabilities: Capabilities::DECODER,
    ..DENSE
};
pub(crate) const MOE_SHARED: TextArchitecture = TextArchitecture {
    name: "granitemoeshared",
    class: "GraniteMoeSharedForCausalLM",
    capabilities: Capabilities::DECODER,
    ..DENSE
};
pub(crate) const HYBRID: TextArchitecture = TextArchitecture {
    name: "granitemoehybrid",
    class: "GraniteMoeHybridForCausalLM",
    capabilities: Capabilities::DECODER,
    configure,
    ..DENSE
};

const KEYS: KeySet = KeySet {
    read: "embedding_multiplier attention_multiplier residual_multiplier logits_scaling
        mamba_expand mamba_n_heads mamba_n_groups mamba_d_state mamba_d_conv time_step_limit",
    // The bounds of the time step only initialize it.
    harmless: "mamba_d_head mamba_chunk_size mamba_conv_bias mamba_proj_bias layers_block_type time_step_min time_step_max",
    fixed: r#"normalization_function="rmsnorm" position_embedding_type="nope""#,
    layer_types: "attention mamba linear_attention",
    ..KeySet::NONE
};

const NAMES: &NameTable = &[
    (".router.layer.", ".router."),
    (".block_sparse_moe.router.", ".mlp.gate."),
    (".block_sparse_moe.experts.", ".block_sparse_moe."),
    (".block_sparse_moe.", ".mlp.experts."),
    (".shared_mlp.", ".mlp.shared_experts."),
    (".input_linear.", ".gate_up_proj."),
    (".output_linear.", ".down_proj."),
];

const GGUF_TENSORS: &NameTable = &[
    ("blk.#.ssm_in", "model.layers.#.mamba.in_proj"),
    ("blk.#.ssm_conv1d", "model.layers.#.mamba.conv1d"),
    ("blk.#.ssm_a", "model.layers.#.mamba.A"),
    ("blk.#.ssm_d", "model.layers.#.mamba.D"),
    ("blk.#.ssm_dt.bias", "model.layers.#.mamba.dt_bias"),
    ("blk.#.ssm_norm", "model.layers.#.mamba.norm"),
    ("blk.#.ssm_out", "model.layers.#.mamba.out_proj"),
];

#[derive(Deserialize)]
struct Config {
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    logits_scaling: f32,
    position_embedding_type: Option<String>,
    mamba_expand: f64,
    mamba_n_heads: Dimension,
    mamba_n_groups: Dimension,
    mamba_d_state: Dimension,
    mamba_d_conv: Dimension,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1, "norm_topk_prob": true,
        "mamba_expand": 2, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
    });
    let (config, limits) = (with_defaults(config, defaults), &config["time_step_limit"]);
    if limits[0].as_f64().is_some_and(|least| least > 0.0) || limits[1].is_number() {
        return Err(Error::Unsupported("Granite is not supported with a `time_step_limit`".into()));
    }
    let own: Config = parse(&config)?;
    let llama = Llama::new(&config)?.with(Variation {
        embedding_scale: Some(own.embedding_multiplier),
        logit_scale: Some(own.logits_scaling.recip()),
        ..Variation::default()
    });
    let (heads, key_heads, key_dim) = (own.mamba_n_heads.0, own.mamba_n_groups.0, own.mamba_d_state.0);
    let value_dim = (own.mamba_expand * llama.width() as f64).round() as usize / heads;
    let sizes = RecurrentShape {
        shape: Recurrence { heads, key_heads, key_dim, value_dim, is_tiled: false },
        taps: own.mamba_d_conv.0,
    };
    Ok(llama.assemble_from(move |llama, weights, _| {
        let rotates = own.position_embedding_type.as_deref() == Some("rope");
        let mixer: Box<dyn Mixer> = match weights.has("mamba.in_proj.weight") {
            true => Box::new(Mamba2::load(
                &weights.at("mamba"),
                llama.width(),
                sizes.checked()?,
                llama.epsilon(),
            )?),
            false => Box::new(
                llama.attention(weights, false)?.with_rope(rotates).with_scale(own.attention_multiplier),
            ),
        };
        let feed_forward = Scaled(llama.feed_forward(weights)?, own.residual_multiplier);
        llama.layer(weights, Box::new(Scaled(mixer, own.residual_multiplier)), Box::new(feed_forward))
    }))
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let number = |key| keys.number(key);
    let head_dim = number("attention.key_length").or(number("embedding_length")
        .zip(number("attention.head_count"))
        .map(|(width, heads)| width / heads));
    config["attention_multiplier"] = json!(head_dim.map(|dim| dim.sqrt().recip()));
    config["mamba_expand"] =
        json!(number("ssm.inner_size").zip(number("embedding_length")).map(|(inner, width)| inner / width));
    let names = [
        ("embedding_scale", "embedding_multiplier"),
        ("attention.scale", "attention_multiplier"),
        ("residual_scale", "residual_multiplier"),
        ("logit_scale", "logits_scaling"),
        ("ssm.time_step_rank", "mamba_n_heads"),
        ("ssm.group_count", "mamba_n_groups"),
        ("ssm.state_size", "mamba_d_state"),
        ("ssm.conv_kernel", "mamba_d_conv"),
    ];
    keys.copy(&names, config);
    // Converters use this key to say whether there is a rope at all.
    if keys.flag("rope.scaling.finetuned") == Some(false) {
        config["position_embedding_type"] = json!("nope");
    }
}
