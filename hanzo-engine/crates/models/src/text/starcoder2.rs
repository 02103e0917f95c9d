//! StarCoder 2: Mistral with layer norms, and with no gate in its MLP.

use hanzo_engine_core::Result;
use serde_json::{Value, json};

use super::mistral::{self, Mistral};
use crate::config::with_defaults;
use crate::decoder::{self, MlpKind, NormKind};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "starcoder2",
    class: "Starcoder2ForCausalLM",
    keys: &[&decoder::KEYS, &mistral::WINDOW_KEYS, &KEYS],
    // Converters leave out the window.
    gguf: gguf::Mapping::decoder(&["starcoder2"]),
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, NAMES)),
    ..TextArchitecture::decoder(configure)
};

/// The published configs keep settings of the code that trained them.
const KEYS: KeySet = KeySet {
    harmless: "activation_function attention_softmax_in_fp32 scale_attention_softmax_in_fp32 layer_norm_epsilon",
    fixed: r#"norm_type="layer_norm" mlp_type="default" scale_attn_weights=true"#,
    ..KeySet::NONE
};

fn configure(config: &Value) -> Result<Assemble> {
    let config = with_defaults(config, json!({"hidden_act": "gelu_pytorch_tanh"}));
    let mut model = Mistral::new(&config)?;
    model.decoder.norm_kind = NormKind::Layer;
    model.decoder.mlp_kind = MlpKind::Ungated;
    Ok(decoder::assemble(model))
}

const NAMES: &NameTable = &[(".c_fc.", ".up_proj."), (".c_proj.", ".down_proj.")];
