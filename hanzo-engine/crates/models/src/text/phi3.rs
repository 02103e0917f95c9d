//! Phi 3, 3.5 and 4: Mistral with fused projections, and often with LongRoPE. Phi 3.5 MoE is Mixtral with layer norms and
//! SparseMixer routing.

use hanzo_engine_core::Result;
use serde_json::{Value, json};

use super::mistral::{self, MIXTRAL, Mistral};
use crate::config::with_defaults;
use crate::decoder::{self, NormKind};
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const PHI3: TextArchitecture = TextArchitecture {
    name: "phi3",
    class: "Phi3ForCausalLM",
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &mistral::WINDOW_KEYS, &KEYS],
    gguf: gguf::Mapping {
        tensors: &[gguf::FUSED_GATE_UP_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["phi3"])
    },
    ..TextArchitecture::decoder(configure)
};

pub(crate) const PHI_MOE: TextArchitecture = TextArchitecture {
    name: "phimoe",
    class: "PhiMoEForCausalLM",
    gguf: gguf::Mapping { settings: moe_gguf_settings, ..gguf::Mapping::decoder(&["phimoe"]) },
    configure: configure_moe,
    ..MIXTRAL
};

/// The configs of Phi-4-mini have these keys, which transformers does not read.
const KEYS: KeySet = KeySet { fixed: "full_attn_mod=1 interpolate_factor=1", ..KeySet::NONE };

fn configure(config: &Value) -> Result<Assemble> {
    let config =
        with_defaults(config, json!({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}));
    Ok(decoder::assemble(Mistral::new(&config)?))
}

fn configure_moe(config: &Value) -> Result<Assemble> {
    let config = with_defaults(config, json!({"scoring_func": "sparsemixer", "rope_theta": 1e6}));
    let mut model = Mistral::new(&config)?;
    model.decoder.norm_kind = NormKind::Layer;
    Ok(decoder::assemble(model))
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    config["sliding_window"] = json!(keys.count("attention.sliding_window").filter(|&window| window > 0));
}

/// The converter drops the rope's amplitudes, and writes what Phi 3's formula would give. Only one published model of
/// this architecture has LongRoPE, so its amplitudes are restored where the context lengths are that model's.
fn moe_gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    /// The `short_mscale` and `long_mscale` of Phi 3.5 MoE, which stretches a context of 4,096 to 131,072.
    const PHI_3_5_MOE_MSCALE: f64 = 1.243_163_121_016_122;

    gguf_settings(keys, config);
    let rope = &config["rope_parameters"];
    let is_phi_3_5_moe = rope["long_factor"].is_array()
        && rope["original_max_position_embeddings"] == 4096
        && config["max_position_embeddings"] == 131_072;
    if is_phi_3_5_moe {
        config["rope_parameters"]["attention_factor"] = json!(PHI_3_5_MOE_MSCALE);
    }
}
