//! MiniMax M2 to M2.7: Mixtral with sigmoid routing, a rope on half of each head, and QK norms that span all the heads.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::DecoderLayer;
use hanzo_engine_layers::weights::Weights;
use serde::Deserialize;
use serde_json::{Value, json};

use super::mistral::MIXTRAL_NAMES;
use crate::config::{parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "minimax_m2",
    class: "MiniMaxM2ForCausalLM",
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping::decoder(&["minimax-m2"]),
    adapt_tensors,
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "attn_type_list",
    // These describe dense layers and a shared expert, which the tensors would show.
    harmless: "mlp_intermediate_size shared_moe_mode",
    fixed: r#"use_qk_norm=true qk_norm_type="per_layer" use_routing_bias=true layernorm_full_attention_beta=1
        layernorm_linear_attention_beta=1 layernorm_mlp_beta=1"#,
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    /// A one for each layer with softmax attention. MiniMax M1 has a zero for each with lightning attention.
    attn_type_list: Vec<u8>,
}

fn defaults() -> Value {
    json!({
        "head_dim": 128, "num_key_value_heads": 8, "rope_theta": 5e6, "max_position_embeddings": 196_608,
        "num_local_experts": 256, "num_experts_per_tok": 8, "scoring_func": "sigmoid", "norm_topk_prob": true,
        "attn_type_list": [],
    })
}

struct MiniMaxM2 {
    decoder: DecoderConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    let json = with_defaults(config, defaults());
    let Config { attn_type_list } = parse(&json)?;
    if attn_type_list.iter().any(|&kind| kind != 1) {
        return Err(Error::Unsupported(
            "its `attn_type_list` has layers with lightning attention, which is not supported".into(),
        ));
    }
    Ok(decoder::assemble(MiniMaxM2 { decoder: DecoderConfig::new(&json)? }))
}

impl DecoderModel for MiniMaxM2 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        let attention = decoder
            .attention(weights)?
            .with_projection_norms(&weights.at("self_attn"), decoder.norm_eps())?;
        decoder.pre_norm_layer(weights, Box::new(attention), decoder.feed_forward(weights)?)
    }
}

const ROUTER_BIAS_NAME: &NameTable = &[(".mlp.e_score_correction_bias", ".mlp.gate.e_score_correction_bias")];

fn adapt_tensors(tensors: Tensors) -> Result<Tensors> {
    Ok(replace_in_names(replace_in_names(tensors, MIXTRAL_NAMES), ROUTER_BIAS_NAME))
}
