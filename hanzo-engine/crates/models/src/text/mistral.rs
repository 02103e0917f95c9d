//! Mistral: Llama with an optional sliding window. Mixtral has experts too.

use hanzo_engine_core::Result;
use hanzo_engine_layers::AttentionTemperature;
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::{NameTable, replace_in_names};
use crate::settings::{BIDIRECTIONAL, KeySet, ROPE_SECTION};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

// Converters write both as Llama, with no window.
pub(crate) const MISTRAL: TextArchitecture = TextArchitecture {
    name: "mistral",
    class: "MistralForCausalLM",
    capabilities: Capabilities { exports_gguf: true, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &WINDOW_KEYS, &LAYER_WINDOW_KEYS],
    // Null means no window, but transformers gives one to a config that does not mention it.
    configure: |config| {
        let window = config.get("sliding_window").map_or(Ok(Some(4096)), |_| window(config))?;
        let windows = LayerWindows::new(config, window)?;
        Ok(Llama::new(config)?.assemble(move |llama, layer, index| {
            Ok(llama.attention(layer, false)?.with_window(windows.of(index)))
        }))
    },
    ..llama::ARCHITECTURE
};

pub(crate) const MINISTRAL3: TextArchitecture = TextArchitecture {
    name: "ministral3",
    class: "Ministral3ForCausalLM",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &WINDOW_KEYS, &LAYER_WINDOW_KEYS, &MINISTRAL3_ROPE_KEYS],
    gguf: gguf::Mapping { names: &["mistral3"], settings: gguf_settings, ..llama::ARCHITECTURE.gguf },
    configure: |config| {
        let rope =
            &config[if config["rope_scaling"].is_object() { "rope_scaling" } else { "rope_parameters" }];
        let windows = LayerWindows::new(config, window(config)?)?;
        let warming =
            rope["llama_4_scaling_beta"].as_f64().zip(rope["original_max_position_embeddings"].as_u64());
        let warming = warming.map(|(gain, period)| AttentionTemperature {
            gain: gain as f32,
            period: period.max(1) as usize,
            first: 0,
        });
        let llama =
            Llama::new(config)?.with(Variation { has_own_tables: warming.is_some(), ..Variation::default() });
        Ok(llama.assemble(move |llama, layer, index| {
            Ok(llama.attention(layer, false)?.with_window(windows.of(index)).with_temperature(warming))
        }))
    },
    ..llama::ARCHITECTURE
};

pub(crate) const MIXTRAL: TextArchitecture = TextArchitecture {
    name: "mixtral",
    class: "MixtralForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &WINDOW_KEYS],
    configure: |config| {
        let config =
            with_defaults(config, json!({"norm_topk_prob": true, "rope_theta": 1e6, "rms_norm_eps": 1e-5}));
        Ok(windowed(Llama::new(&config)?, window(&config)?))
    },
    adapt: |tensors| Ok(replace_in_names(tensors, EXPERT_NAMES)),
    ..llama::ARCHITECTURE
};

pub(super) const WINDOW_KEYS: KeySet = KeySet { read: "sliding_window", ..KeySet::NONE };
const LAYER_WINDOW_KEYS: KeySet = KeySet { layer_types: "sliding_attention", ..KeySet::NONE };
const MINISTRAL3_ROPE_KEYS: KeySet =
    KeySet { section: ROPE_SECTION, read: "llama_4_scaling_beta", ..KeySet::NONE };

const EXPERT_NAMES: &NameTable = &[
    (".block_sparse_moe.", ".mlp."),
    (".router.", ".gate."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let context = config["max_position_embeddings"].clone();
    let rope = &mut config["rope_parameters"];
    if let Some(gain) = keys.number("attention.temperature_scale").filter(|&gain| gain != 0.0) {
        *rope = with_defaults(
            rope,
            json!({"llama_4_scaling_beta": gain, "original_max_position_embeddings": context}),
        );
    }
}

/// Every layer has the window, unless `layer_types` says which do, as in Ministral 8B.
struct LayerWindows {
    window: Option<usize>,
    layer_types: Option<Vec<String>>,
}

impl LayerWindows {
    fn new(config: &Value, window: Option<usize>) -> Result<Self> {
        Ok(Self { window, layer_types: parse(&config["layer_types"])? })
    }

    fn of(&self, layer: usize) -> Option<usize> {
        let kind = self.layer_types.as_ref().and_then(|kinds| kinds.get(layer));
        self.window.filter(|_| kind.is_none_or(|kind| kind == "sliding_attention"))
    }
}

pub(super) fn window(config: &Value) -> Result<Option<usize>> {
    #[derive(Deserialize)]
    struct Config {
        sliding_window: Option<Dimension>,
    }
    Ok(parse::<Config>(config)?.sliding_window.map(|window| window.0))
}

/// Every layer has the window.
pub(super) fn windowed(llama: Llama, window: Option<usize>) -> Assemble {
    llama.assemble(move |llama, layer, _| Ok(llama.attention(layer, false)?.with_window(window)))
}
