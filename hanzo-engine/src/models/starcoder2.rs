//! StarCoder 2: Mistral with layer norms, and no gate in its feed-forward blocks.

use serde_json::json;

use super::config::with_defaults;
use super::llama::{Llama, Variation};
use super::mistral::{window, windowed};
use super::names::replacing;
use super::{Architecture, gguf};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "starcoder2",
    class: "Starcoder2ForCausalLM",
    // Converters leave out its window.
    gguf: gguf::Mapping::decoder(&["starcoder2"]),
    configure: |config| {
        let llama = Llama::new(&with_defaults(config, json!({"hidden_act": "gelu_pytorch_tanh"})))?;
        Ok(windowed(
            llama.with(Variation { has_layer_norms: true, is_ungated: true, ..Variation::default() }),
            window(config)?,
        ))
    },
    adapt: |tensors| Ok(replacing(tensors, &[(".c_fc.", ".up_proj."), (".c_proj.", ".down_proj.")])),
};
