//! The GLM family.
//!
//! - GLM 4 is Llama with a fused MLP, and with a rope that rotates neighbouring elements in half of each head. Its releases
//!   from April 2025 (`glm4`) add a norm after each block.
//! - GLM 4.5 to 4.7 (`glm4_moe`) have DeepSeek V3's experts, and may have QK norms.
//! - GLM-4.7-Flash and GLM-5 are DeepSeek V3 and V3.2 in other sizes.
//! - The decoders of GLM-4.1V to 4.6V are `glm4` and `glm4_moe` with M-RoPE.

use hanzo_engine_core::Result;
use hanzo_engine_layers::DecoderLayer;
use hanzo_engine_layers::weights::Weights;
use serde_json::{Value, json};

use super::deepseek;
use crate::config::with_defaults;
use crate::decoder::{self, DecoderConfig, DecoderModel, MtpLocation};
use crate::names::NameTable;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const GLM: TextArchitecture = TextArchitecture {
    name: "glm",
    class: "GlmForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL],
    gguf: gguf::Mapping {
        tensors: &[gguf::FUSED_GATE_UP_TENSORS, gguf::DECODER_TENSORS],
        ..gguf::Mapping::decoder(&["chatglm"])
    },
    ..TextArchitecture::decoder(configure_glm)
};

pub(crate) const GLM4: TextArchitecture = TextArchitecture {
    name: "glm4",
    class: "Glm4ForCausalLM",
    keys: GLM.keys,
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::FUSED_GATE_UP_TENSORS, gguf::DECODER_TENSORS],
        deinterleaves_mrope: true,
        ..gguf::Mapping::decoder(&["glm4"])
    },
    ..TextArchitecture::decoder(configure_glm4)
};

pub(crate) const GLM4_MOE: TextArchitecture = TextArchitecture {
    name: "glm4_moe",
    class: "Glm4MoeForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &MOE_KEYS],
    gguf: gguf::Mapping { settings: deepseek::gguf_routing_settings, ..gguf::Mapping::decoder(&["glm4moe"]) },
    mtp_head: Some(MtpLocation::AfterLastLayer),
    ..TextArchitecture::decoder(configure_glm4_moe)
};

pub(crate) const GLM4_MOE_LITE: TextArchitecture = TextArchitecture {
    name: "glm4_moe_lite",
    class: "Glm4MoeLiteForCausalLM",
    configure: configure_glm4_moe_lite,
    ..deepseek::V2
};

pub(crate) const GLM5: TextArchitecture = TextArchitecture {
    name: "glm_moe_dsa",
    class: "GlmMoeDsaForCausalLM",
    gguf: gguf::Mapping { names: &["glm-dsa"], ..deepseek::V2.gguf },
    configure: configure_glm5,
    ..deepseek::V2
};

pub(crate) const GLM4V: TextArchitecture = TextArchitecture {
    name: "glm4v_text",
    class: "Glm4vTextModel",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    configure: |config| configure_glm4(&with_multimodal_defaults(config)),
    ..GLM4
};

pub(crate) const GLM4V_MOE: TextArchitecture = TextArchitecture {
    name: "glm4v_moe_text",
    class: "Glm4vMoeTextModel",
    capabilities: GLM4V.capabilities,
    configure: |config| configure_glm4_moe(&with_multimodal_defaults(config)),
    ..GLM4_MOE
};

/// The tensors show whether there are QK norms.
const MOE_KEYS: KeySet = KeySet { harmless: "use_qk_norm", ..KeySet::NONE };

fn moe_defaults() -> Value {
    json!({
        "scoring_func": "sigmoid", "norm_topk_prob": true, "rms_norm_eps": 1e-5, "qk_nope_head_dim": 192, "v_head_dim": 256,
    })
}

fn with_multimodal_defaults(config: &Value) -> Value {
    let mut config = with_defaults(config, json!({"rms_norm_eps": 1e-5}));
    let rope = if config["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" };
    config[rope] = with_defaults(&config[rope], json!({"mrope_section": [8, 12, 12]}));
    config
}

/// The dense models.
struct Glm {
    decoder: DecoderConfig,
    has_output_norms: bool,
}

fn dense_decoder(config: &Value) -> Result<DecoderConfig> {
    let config = with_defaults(config, json!({"partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7}));
    let mut decoder = DecoderConfig::new(&config)?;
    decoder.interleaved_rope = true;
    Ok(decoder)
}

fn configure_glm(config: &Value) -> Result<Assemble> {
    Ok(decoder::assemble(Glm { decoder: dense_decoder(config)?, has_output_norms: false }))
}

fn configure_glm4(config: &Value) -> Result<Assemble> {
    Ok(decoder::assemble(Glm { decoder: dense_decoder(config)?, has_output_norms: true }))
}

impl DecoderModel for Glm {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        let attention = decoder.attention(weights)?;
        let mut layer =
            decoder.pre_norm_layer(weights, Box::new(attention), decoder.feed_forward(weights)?)?;
        if self.has_output_norms {
            let mlp_norm = decoder.norm(weights, "post_mlp_layernorm")?;
            layer.mixer = layer.mixer.with_output_norm(decoder.norm(weights, "post_self_attn_layernorm")?);
            layer.feed_forward = layer.feed_forward.map(|mlp| mlp.with_output_norm(mlp_norm));
        }
        Ok(layer)
    }
}

struct Glm4Moe {
    decoder: DecoderConfig,
}

fn configure_glm4_moe(config: &Value) -> Result<Assemble> {
    let config = with_defaults(config, json!({"partial_rotary_factor": 0.5}));
    let config = with_defaults(&config, moe_defaults());
    Ok(decoder::assemble(Glm4Moe { decoder: DecoderConfig::new(&config)? }))
}

impl DecoderModel for Glm4Moe {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let mut attention = self.decoder.attention(weights)?;
        if weights.has("self_attn.q_norm.weight") {
            attention = attention.with_qk_norms(self.decoder.qk_norms(weights)?);
        }
        let feed_forward = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), feed_forward)
    }
}

fn configure_glm4_moe_lite(config: &Value) -> Result<Assemble> {
    let config = with_defaults(config, json!({"routed_scaling_factor": 1.8}));
    deepseek::configure(&with_defaults(&config, moe_defaults()))
}

fn configure_glm5(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "routed_scaling_factor": 2.5, "index_topk": 2048, "index_n_heads": 32, "indexer_rope_interleave": true,
    });
    let config = with_defaults(config, defaults);
    deepseek::configure(&with_defaults(&config, moe_defaults()))
}

const GGUF_TENSORS: &NameTable = &[
    ("blk.#.post_attention_norm", "model.layers.#.post_self_attn_layernorm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_mlp_layernorm"),
];
