//! GLM 4, which rotates half of each head; GLM 4.5 to 4.7, with experts; and GLM-4.7-Flash and GLM-5, which are
//! DeepSeek's V3 and V3.2 in other sizes.

use hanzo_engine_core::Result;
use hanzo_engine_layers::Normalized;
use serde_json::{Value, json};

use super::llama::{Llama, Variation};
use super::{deepseek, llama};
use crate::config::with_defaults;
use crate::names::NameTable;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Capabilities, TextArchitecture, gguf};

pub(crate) const GLM: TextArchitecture = TextArchitecture {
    name: "glm",
    class: "GlmForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL],
    gguf: gguf::Mapping {
        tensors: &[gguf::FUSED_GATE, gguf::DECODER_TENSORS],
        ..gguf::Mapping::decoder(&["chatglm"])
    },
    configure: |config| Ok(dense(config)?.assemble(|llama, layer, _| llama.attention(layer, false))),
    ..llama::ARCHITECTURE
};

/// The releases from April 2025, which have norms after their blocks too.
pub(crate) const GLM4: TextArchitecture = TextArchitecture {
    name: "glm4",
    class: "Glm4ForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::FUSED_GATE, gguf::DECODER_TENSORS],
        unpairs_multimodal_rope: true,
        ..gguf::Mapping::decoder(&["glm4"])
    },
    configure: |config| {
        Ok(dense(config)?.assemble_from(|llama, weights, _| {
            let norm = |name| llama.norm(&weights.at(name), llama.width());
            let attention =
                Normalized(Box::new(llama.attention(weights, false)?), norm("post_self_attn_layernorm")?);
            llama.layer(
                weights,
                Box::new(attention),
                Box::new(Normalized(llama.feed_forward(weights)?, norm("post_mlp_layernorm")?)),
            )
        }))
    },
    ..GLM
};

const GGUF_TENSORS: &NameTable = &[
    ("blk.#.post_attention_norm", "model.layers.#.post_self_attn_layernorm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_mlp_layernorm"),
];

const MOE_KEYS: KeySet = KeySet { harmless: "use_qk_norm", ..KeySet::NONE };

pub(crate) const GLM4_MOE: TextArchitecture = TextArchitecture {
    name: "glm4_moe",
    class: "Glm4MoeForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &MOE_KEYS],
    gguf: gguf::Mapping { settings: deepseek::routing_settings, ..gguf::Mapping::decoder(&["glm4moe"]) },
    configure: |config| {
        let llama = Llama::new(&with_defaults(config, mixture(json!({"partial_rotary_factor": 0.5}))))?;
        Ok(llama.assemble(|llama, layer, _| llama.attention(layer, layer.has("self_attn.q_norm.weight"))))
    },
    ..GLM
};

pub(crate) const GLM4_MOE_LITE: TextArchitecture = TextArchitecture {
    name: "glm4_moe_lite",
    class: "Glm4MoeLiteForCausalLM",
    capabilities: Capabilities::DECODER,
    configure: |config| deepseek::configure(config, mixture(json!({"routed_scaling_factor": 1.8}))),
    ..deepseek::V2
};

pub(crate) const GLM5: TextArchitecture = TextArchitecture {
    name: "glm_moe_dsa",
    class: "GlmMoeDsaForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: gguf::Mapping { names: &["glm-dsa"], ..deepseek::V2.gguf },
    configure: |config| {
        let own = json!({"routed_scaling_factor": 2.5, "index_topk": 2048, "index_n_heads": 32, "indexer_rope_interleave": true});
        deepseek::configure(config, mixture(own))
    },
    ..deepseek::V2
};

fn dense(config: &Value) -> Result<Llama> {
    let config = with_defaults(config, json!({"partial_rotary_factor": 0.5, "rms_norm_eps": 1.5625e-7}));
    Ok(Llama::new(&config)?.with(Variation { rotates_pairs: true, ..Variation::default() }))
}

/// The defaults of those with experts, and a model's `own`.
fn mixture(own: Value) -> Value {
    let shared = json!({"scoring_func": "sigmoid", "norm_topk_prob": true, "rms_norm_eps": 1e-5, "qk_nope_head_dim": 192, "v_head_dim": 256});
    with_defaults(&own, shared)
}
