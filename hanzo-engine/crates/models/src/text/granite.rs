//! Granite 3 and 4: Llama with constant multipliers on its embeddings, attention scores, block outputs and logits. Some
//! models have experts, and the hybrids have Mamba-2 in most layers and may have no rope.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Recurrence;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{Attention, DecoderLayer, Mamba2, Mixer, RecurrentConfig, Sublayer};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const DENSE: TextArchitecture = TextArchitecture {
    name: "granite",
    class: "GraniteForCausalLM",
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping {
        names: &["granite", "granitemoe", "granitehybrid"],
        tensors: &[MAMBA_GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..llama::GGUF
    },
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, NAMES)),
    ..TextArchitecture::decoder(configure_with_rope)
};

pub(crate) const MOE: TextArchitecture =
    TextArchitecture { name: "granitemoe", class: "GraniteMoeForCausalLM", ..DENSE };

pub(crate) const MOE_SHARED: TextArchitecture =
    TextArchitecture { name: "granitemoeshared", class: "GraniteMoeSharedForCausalLM", ..DENSE };

pub(crate) const HYBRID: TextArchitecture =
    TextArchitecture { name: "granitemoehybrid", class: "GraniteMoeHybridForCausalLM", configure, ..DENSE };

const KEYS: KeySet = KeySet {
    read: "embedding_multiplier attention_multiplier residual_multiplier logits_scaling
        mamba_expand mamba_n_heads mamba_n_groups mamba_d_state mamba_d_conv time_step_limit",
    // `time_step_min` and `time_step_max` only initialize a bias.
    harmless: "mamba_d_head mamba_chunk_size mamba_conv_bias mamba_proj_bias layers_block_type time_step_min time_step_max",
    fixed: r#"normalization_function="rmsnorm" position_embedding_type="nope""#,
    layer_types: "attention mamba linear_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    embedding_multiplier: f32,
    attention_multiplier: f32,
    residual_multiplier: f32,
    /// Despite its name, this divides the logits.
    logits_scaling: f32,
    position_embedding_type: Option<String>,
    mamba_expand: f64,
    mamba_n_heads: Dimension,
    mamba_n_groups: Dimension,
    mamba_d_state: Dimension,
    mamba_d_conv: Dimension,
}

fn defaults() -> Value {
    json!({
        "embedding_multiplier": 1, "attention_multiplier": 1, "residual_multiplier": 1, "logits_scaling": 1,
        "norm_topk_prob": true, "mamba_expand": 2, "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256,
        "mamba_d_conv": 4,
    })
}

struct Granite {
    decoder: DecoderConfig,
    config: Config,
}

/// Only the hybrids have no rope by default.
fn configure_with_rope(config: &Value) -> Result<Assemble> {
    configure(&with_defaults(config, json!({"position_embedding_type": "rope"})))
}

/// Refuses a config that clamps Mamba's time steps. The default limits are zero and infinity.
pub(super) fn refuse_time_step_limit(config: &Value) -> Result<()> {
    /// JSON has no infinity, so a config has either something that is not a number or a huge one.
    const UNLIMITED: f64 = 1e30;
    let limits = &config["time_step_limit"];
    let has_lower_limit = limits[0].as_f64().is_some_and(|lower| lower > 0.0);
    let has_upper_limit = limits[1].as_f64().is_some_and(|upper| upper < UNLIMITED);
    if has_lower_limit || has_upper_limit {
        return Err(Error::Unsupported("Mamba layers with a `time_step_limit` are not supported".into()));
    }
    Ok(())
}

fn configure(config: &Value) -> Result<Assemble> {
    refuse_time_step_limit(config)?;
    let json = with_defaults(config, defaults());
    let config: Config = parse(&json)?;
    let mut decoder = DecoderConfig::new(&json)?;
    decoder.embedding_scale = Some(config.embedding_multiplier);
    decoder.logit_scale = Some(config.logits_scaling.recip());
    Ok(decoder::assemble(Granite { decoder, config }))
}

impl DecoderModel for Granite {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let mixer: Box<dyn Mixer> = if weights.has("mamba.in_proj.weight") {
            Box::new(self.mamba(weights)?)
        } else {
            Box::new(self.attention(weights)?)
        };
        let feed_forward = self.decoder.feed_forward(weights)?;

        let norm = |name| self.decoder.norm(weights, name);
        let scale = self.config.residual_multiplier;
        Ok(DecoderLayer {
            mixer: Sublayer::pre_norm(norm("input_layernorm")?, mixer).with_output_scale(scale),
            feed_forward: Some(
                Sublayer::pre_norm(norm("post_attention_layernorm")?, feed_forward).with_output_scale(scale),
            ),
        })
    }
}

impl Granite {
    fn attention(&self, layer: &Weights) -> Result<Attention> {
        let attention = self.decoder.attention(layer)?.with_scale(self.config.attention_multiplier);
        let has_rope = self.config.position_embedding_type.as_deref() == Some("rope");
        Ok(if has_rope { attention } else { attention.without_rope() })
    }

    fn mamba(&self, layer: &Weights) -> Result<Mamba2> {
        let hidden_size = self.decoder.hidden_size;
        let inner_size = (self.config.mamba_expand * hidden_size as f64).round() as usize;
        let heads = self.config.mamba_n_heads.0;
        let recurrence = Recurrence {
            heads,
            key_heads: self.config.mamba_n_groups.0,
            key_dim: self.config.mamba_d_state.0,
            value_dim: inner_size / heads,
            is_tiled: false,
        };
        let config = RecurrentConfig::new(recurrence, self.config.mamba_d_conv.0)?;
        Mamba2::load(&layer.at("mamba"), hidden_size, config, self.decoder.norm_eps())
    }
}

/// Checkpoints lay the experts out in two ways. The first and third rows bring them to one, for the later rows to rename.
const NAMES: &NameTable = &[
    (".router.layer.", ".router."),
    (".block_sparse_moe.router.", ".mlp.gate."),
    (".block_sparse_moe.experts.", ".block_sparse_moe."),
    (".block_sparse_moe.", ".mlp.experts."),
    (".shared_mlp.", ".mlp.shared_experts."),
    (".input_linear.", ".gate_up_proj."),
    (".output_linear.", ".down_proj."),
];

pub(super) const MAMBA_GGUF_TENSORS: &NameTable = &[
    ("blk.#.ssm_in", "model.layers.#.mamba.in_proj"),
    ("blk.#.ssm_conv1d", "model.layers.#.mamba.conv1d"),
    ("blk.#.ssm_a", "model.layers.#.mamba.A"),
    ("blk.#.ssm_d", "model.layers.#.mamba.D"),
    ("blk.#.ssm_dt.bias", "model.layers.#.mamba.dt_bias"),
    ("blk.#.ssm_norm", "model.layers.#.mamba.norm"),
    ("blk.#.ssm_out", "model.layers.#.mamba.out_proj"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let ratio = |numerator, denominator| Some(keys.number(numerator)? / keys.number(denominator)?);
    // A file with no `attention.scale` has the usual one.
    let head_dim = keys.number("attention.key_length").or(ratio("embedding_length", "attention.head_count"));
    config["attention_multiplier"] = json!(head_dim.map(|dim| dim.sqrt().recip()));
    config["mamba_expand"] = json!(ratio("ssm.inner_size", "embedding_length"));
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
