//! Phi 2, whose two blocks run side by side; Phi 3, which is Mistral with fused layers; and Phi 3.5 MoE.

use hanzo_engine_core::Error;
use hanzo_engine_layers::{DecoderLayer, Parallel};
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use super::mistral::{MIXTRAL, window, windowed};
use crate::config::with_defaults;
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Capabilities, TextArchitecture, gguf};

pub(crate) const PHI2: TextArchitecture = TextArchitecture {
    name: "phi",
    class: "PhiForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &PHI2_KEYS],
    gguf: gguf::Mapping::decoder(&["phi2"]),
    configure: |config| {
        if config["qk_layernorm"] == true {
            return Err(Error::Unsupported("Phi 2 is not supported with `qk_layernorm`".into()));
        }
        let config = with_defaults(config, json!({"partial_rotary_factor": 0.5, "hidden_act": "gelu_new"}));
        let llama = Llama::new(&config)?.with(Variation {
            has_layer_norms: true,
            is_ungated: true,
            ..Variation::default()
        });
        Ok(llama.assemble_from(|llama, weights, _| {
            Ok(DecoderLayer {
                mixer_norm: Some(llama.norm(&weights.at("input_layernorm"), llama.width())?),
                mixer: Box::new(Parallel(llama.attention(weights, false)?, llama.feed_forward(weights)?)),
                feed_forward: None,
            })
        }))
    },
    adapt: |tensors| Ok(replace_in_names(tensors, PHI2_NAMES)),
};

const PHI2_KEYS: KeySet = KeySet { read: "qk_layernorm", ..KeySet::NONE };

const PHI2_NAMES: &NameTable = &[
    (".dense.", ".o_proj."),
    (".fc1.", ".up_proj."),
    (".fc2.", ".down_proj."),
    ("final_layernorm.", "norm."),
];

pub(crate) const PHI3: TextArchitecture = TextArchitecture {
    name: "phi3",
    class: "Phi3ForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: MIXTRAL.keys,
    gguf: gguf::Mapping {
        tensors: &[gguf::FUSED_GATE, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["phi3"])
    },
    configure: |config| {
        let config =
            with_defaults(config, json!({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}));
        Ok(windowed(Llama::new(&config)?, window(&config)?))
    },
    ..llama::ARCHITECTURE
};

pub(crate) const PHI_MOE: TextArchitecture = TextArchitecture {
    name: "phimoe",
    class: "PhiMoEForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: gguf::Mapping { settings: moe_gguf_settings, ..gguf::Mapping::decoder(&["phimoe"]) },
    configure: |config| {
        let config = with_defaults(config, json!({"scoring_func": "sparsemixer", "rope_theta": 1e6}));
        Ok(windowed(
            Llama::new(&config)?.with(Variation { has_layer_norms: true, ..Variation::default() }),
            window(&config)?,
        ))
    },
    ..MIXTRAL
};

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    config["sliding_window"] = json!(keys.count("attention.sliding_window").filter(|&window| window > 0));
}

/// The `short_mscale` and `long_mscale` of Phi 3.5 MoE, which stretches a context of 4,096 to 131,072.
const PHI_3_5_MOE_MSCALE: f64 = 1.243_163_121_016_122;

/// The converter drops the rope's amplitudes, and writes what Phi 3's formula would give. Only one published model of
/// this architecture has LongRoPE, so its amplitudes are restored where the contexts are its own.
fn moe_gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    gguf_settings(keys, config);
    let context = config["max_position_embeddings"].as_u64();
    let rope = &mut config["rope_parameters"];
    if rope["long_factor"].is_array()
        && rope["original_max_position_embeddings"] == 4096
        && context == Some(131_072)
    {
        rope["attention_factor"] = json!(PHI_3_5_MOE_MSCALE);
    }
}
