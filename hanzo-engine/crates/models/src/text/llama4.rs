//! Llama 4: most layers attend within fixed chunks, and the others see all and have no rope.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::{AttentionTemperature, ExpertGating, Norm};
use hanzo_engine_types::KV_BLOCK_SIZE;
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::{NameTable, replace_in_names, transpose_input_major_experts};
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "llama4_text",
    class: "Llama4ForCausalLM",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["llama4"]) },
    configure,
    adapt: |tensors| Ok(transpose_input_major_experts(replace_in_names(tensors, NAMES))),
};

const KEYS: KeySet = KeySet {
    read: "intermediate_size_mlp no_rope_layers no_rope_layer_interval attention_chunk_size use_qk_norm floor_scale
        attn_scale attn_temperature_tuning",
    harmless: "interleave_moe_layer_step moe_layers for_llm_compressor",
    fixed: "nope_layer_interval=4",
    layer_types: "chunked_attention",
    ..KeySet::NONE
};

const NAMES: &NameTable =
    &[(".feed_forward.", ".mlp."), (".router.", ".gate."), (".shared_expert.", ".shared_experts.")];

#[derive(Deserialize)]
struct Config {
    /// In spite of its name, it has a one for each layer that has a rope.
    no_rope_layers: Vec<u8>,
    no_rope_layer_interval: Dimension,
    layer_types: Option<Vec<String>>,
    attention_chunk_size: Option<Dimension>,
    use_qk_norm: bool,
    floor_scale: Dimension,
    attn_scale: f32,
}

fn configure(stated: &Value) -> Result<Assemble> {
    let defaults = json!({
        "intermediate_size": 8192, "intermediate_size_mlp": 16_384, "head_dim": 128, "rms_norm_eps": 1e-5,
        "rope_theta": 5e5, "max_position_embeddings": 131_072, "num_local_experts": 16, "num_experts_per_tok": 1,
        "no_rope_layers": [], "no_rope_layer_interval": 4, "use_qk_norm": true, "floor_scale": 8192, "attn_scale": 0.1,
    });
    let mut config = with_defaults(stated, defaults);
    // Null means no chunks.
    config["attention_chunk_size"] = stated.get("attention_chunk_size").map_or(json!(8192), Value::clone);
    config["moe_intermediate_size"] = config["intermediate_size"].take();
    config["intermediate_size"] = config["intermediate_size_mlp"].take();
    config["scoring_func"] = json!("sigmoid");
    let own: Config = parse(&config)?;
    let chunk = own.attention_chunk_size.map(|size| size.0);
    if chunk.is_some_and(|chunk| !chunk.is_multiple_of(KV_BLOCK_SIZE)) {
        return Err(Error::Unsupported(format!(
            "its `attention_chunk_size` must be a multiple of {KV_BLOCK_SIZE}"
        )));
    }
    // The first releases have a number here.
    let warms = config["attn_temperature_tuning"] != false && config["attn_temperature_tuning"] != 0;
    let warming =
        warms.then_some(AttentionTemperature { gain: own.attn_scale, period: own.floor_scale.0, first: 1 });
    let llama = Llama::new(&config)?.with(Variation {
        rotates_pairs: true,
        expert_gating: Some(ExpertGating::Weighted(Activation::Silu)),
        has_own_tables: true,
        ..Variation::default()
    });
    Ok(llama.assemble(move |llama, weights, index| {
        let attention = llama.attention(weights, false)?;
        let usual = !(index + 1).is_multiple_of(own.no_rope_layer_interval.0);
        let rotates = own.no_rope_layers.get(index).map_or(usual, |&flag| flag != 0);
        let kind = own.layer_types.as_ref().and_then(|kinds| kinds.get(index));
        let is_chunked = kind.map_or(rotates, |kind| kind == "chunked_attention");
        let attention = attention.with_chunks(chunk.filter(|_| is_chunked));
        match rotates {
            false => Ok(attention.with_rope(false).with_temperature(warming)),
            true if own.use_qk_norm => attention.with_qk_norms(weights, |weights, len| {
                Ok(Norm::rms_constant(weights, len, 1.0, llama.epsilon()))
            }),
            true => Ok(attention),
        }
    }))
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    const MAVERICK_EXPERTS: usize = 128;
    config["intermediate_size_mlp"] = config["intermediate_size"].take();
    config["intermediate_size"] = config["moe_intermediate_size"].take();
    config["norm_topk_prob"] = json!(keys.flag("expert_weights_norm") == Some(true));
    config["no_rope_layers"] = keys.rope_layers();
    // The files do not say, so llama.cpp too goes by the number of experts.
    config["use_qk_norm"] = json!(config["num_experts"] != MAVERICK_EXPERTS);
    // The converter writes a window of zero for a model without chunks, all of whose layers have a rope.
    if keys.read("attention.sliding_window", |window| (window.as_usize() == Some(0)).then_some(())).is_some()
    {
        config["attention_chunk_size"] = Value::Null;
        config["no_rope_layer_interval"] =
            json!(config["num_hidden_layers"].as_u64().map(|layers| layers + 1));
    }
}
