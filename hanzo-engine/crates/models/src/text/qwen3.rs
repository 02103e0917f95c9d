//! Qwen 3: Qwen 2 with an RMS norm on each query and key head, and in its MoE models with experts.

use hanzo_engine_core::Result;
use hanzo_engine_layers::DecoderLayer;
use hanzo_engine_layers::weights::Weights;
use serde_json::{Value, json};

use super::qwen2::{self, WindowConfig};
use crate::config::{parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::names::transpose_input_major_experts;
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const QWEN3: TextArchitecture = TextArchitecture {
    name: "qwen3",
    class: "Qwen3ForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &qwen2::KEYS],
    gguf: gguf_mapping(&["qwen3", "qwen3vl"]),
    ..TextArchitecture::decoder(configure)
};

pub(crate) const QWEN3_MOE: TextArchitecture = TextArchitecture {
    name: "qwen3_moe",
    class: "Qwen3MoeForCausalLM",
    keys: QWEN3.keys,
    gguf: gguf_mapping(&["qwen3moe"]),
    ..TextArchitecture::decoder(configure_moe)
};

pub(crate) const QWEN3_VL_MOE: TextArchitecture = TextArchitecture {
    name: "qwen3_vl_moe_text",
    class: "Qwen3VLMoeTextModel",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &qwen2::KEYS, &OMNI_KEYS],
    gguf: gguf_mapping(&["qwen3vlmoe"]),
    adapt_tensors: |tensors| decoder::adapt_tensors(tensors).map(transpose_input_major_experts),
    ..TextArchitecture::decoder(configure_vl_moe)
};

/// Qwen 3 Omni's config has this key, and transformers applies the norms whatever it says.
const OMNI_KEYS: KeySet = KeySet { harmless: "use_qk_norm", ..KeySet::NONE };

struct Qwen3 {
    decoder: DecoderConfig,
    windows: WindowConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    Ok(decoder::assemble(Qwen3 { decoder: DecoderConfig::new(config)?, windows: parse(config)? }))
}

fn configure_moe(config: &Value) -> Result<Assemble> {
    let mut config = config.clone();
    // In the MoE models, a window applies to all the layers.
    config["max_window_layers"] = json!(0);
    configure(&config)
}

fn configure_vl_moe(config: &Value) -> Result<Assemble> {
    configure_moe(&with_defaults(config, json!({"norm_topk_prob": true})))
}

impl DecoderModel for Qwen3 {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let attention = self
            .decoder
            .attention(weights)?
            .with_qk_norms(self.decoder.qk_norms(weights)?)
            .with_sliding_window(self.windows.window(index));
        let feed_forward = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), feed_forward)
    }
}

const fn gguf_mapping(names: &'static [&'static str]) -> gguf::Mapping {
    gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(names) }
}

/// From Qwen 3 on, the sections of a multimodal rope are interleaved. GGUF has no key for that.
pub(super) fn gguf_settings(_keys: &gguf::Keys, config: &mut Value) {
    config["rope_parameters"]["mrope_interleaved"] = json!(true);
}
