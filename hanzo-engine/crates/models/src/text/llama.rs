//! Llama 1 to 3, and the many models that are published in its format: RMS norms, grouped-query attention with rotary
//! positions, and a gated MLP.

use hanzo_engine_core::Result;
use hanzo_engine_layers::DecoderLayer;
use hanzo_engine_layers::weights::Weights;
use serde_json::{Value, json};

use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::settings::{BIDIRECTIONAL, KeySet};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "llama",
    class: "LlamaForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: GGUF,
    text_config_defaults: Some(text_config_defaults),
    ..TextArchitecture::decoder(configure)
};

/// Models that were converted to Llama keep these keys from their first family. transformers' Llama has no window.
const KEYS: KeySet = KeySet {
    harmless: "is_llama_config sliding_window max_window_layers",
    fixed: "use_sliding_window=false",
    ..KeySet::NONE
};

/// The sizes of Llama 7B.
fn text_config_defaults() -> Value {
    json!({
        "vocab_size": 32_000, "hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32,
        "intermediate_size": 11_008,
    })
}

struct Llama {
    decoder: DecoderConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    Ok(decoder::assemble(Llama { decoder: DecoderConfig::new(config)? }))
}

impl DecoderModel for Llama {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        let attention = self.decoder.attention(weights)?;
        let mlp = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), mlp)
    }
}

pub(super) const GGUF: gguf::Mapping =
    gguf::Mapping { interleaves_rope: true, ..gguf::Mapping::decoder(&["llama"]) };
