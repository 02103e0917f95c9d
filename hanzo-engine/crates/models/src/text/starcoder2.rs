//! StarCoder 2: Mistral with layer norms, and no gate in its feed-forward blocks.

use serde_json::json;

use super::llama;
use super::llama::{Llama, Variation};
use super::mistral::{WINDOW_KEYS, window, windowed};
use crate::config::with_defaults;
use crate::names::replace_in_names;
use crate::settings::KeySet;
use crate::{Capabilities, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "starcoder2",
    class: "Starcoder2ForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &WINDOW_KEYS, &KEYS],
    // Converters leave out its window.
    gguf: gguf::Mapping::decoder(&["starcoder2"]),
    configure: |config| {
        let llama = Llama::new(&with_defaults(config, json!({"hidden_act": "gelu_pytorch_tanh"})))?;
        Ok(windowed(
            llama.with(Variation { has_layer_norms: true, is_ungated: true, ..Variation::default() }),
            window(config)?,
        ))
    },
    adapt: |tensors| Ok(replace_in_names(tensors, &[(".c_fc.", ".up_proj."), (".c_proj.", ".down_proj.")])),
};

/// The published configs keep settings of the code that trained them.
const KEYS: KeySet = KeySet {
    harmless: "activation_function attention_softmax_in_fp32 scale_attention_softmax_in_fp32 layer_norm_epsilon",
    fixed: r#"norm_type="layer_norm" mlp_type="default" scale_attn_weights=true"#,
    ..KeySet::NONE
};
