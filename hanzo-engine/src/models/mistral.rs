//! Mistral: Llama with an optional sliding window. Mixtral has experts too.

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Size, parse, with_defaults};
use super::llama::{self, Llama, Variation};
use super::names::{Names, replacing};
use super::{Architecture, Assemble};
use crate::Result;
use crate::nn::Warming;

// Converters write both as Llama, with no window.
pub(super) const MISTRAL: Architecture = Architecture {
    name: "mistral",
    class: "MistralForCausalLM",
    // Null means no window, but transformers gives one to a config that does not mention it.
    configure: |config| {
        Ok(windowed(
            Llama::new(config)?,
            config.get("sliding_window").map_or(Ok(Some(4096)), |_| window(config))?,
        ))
    },
    ..llama::ARCHITECTURE
};

pub(super) const MINISTRAL3: Architecture = Architecture {
    name: "ministral3",
    class: "Ministral3ForCausalLM",
    configure: |config| {
        let (rope, window) = (&config["rope_parameters"], window(config)?);
        let warming =
            rope["llama_4_scaling_beta"].as_f64().zip(rope["original_max_position_embeddings"].as_u64());
        let warming = warming.map(|(gain, period)| Warming {
            gain: gain as f32,
            period: period.max(1) as usize,
            first: 0,
        });
        let llama = Llama::new(config)?.with(Variation { has_own_tables: true, ..Variation::default() });
        Ok(llama.assemble(move |llama, layer, _| {
            Ok(llama.attention(layer, false)?.with_window(window).with_warming(warming))
        }))
    },
    ..llama::ARCHITECTURE
};

pub(super) const MIXTRAL: Architecture = Architecture {
    name: "mixtral",
    class: "MixtralForCausalLM",
    configure: |config| {
        let config =
            with_defaults(config, json!({"norm_topk_prob": true, "rope_theta": 1e6, "rms_norm_eps": 1e-5}));
        Ok(windowed(Llama::new(&config)?, window(&config)?))
    },
    adapt: |tensors| Ok(replacing(tensors, EXPERT_NAMES)),
    ..llama::ARCHITECTURE
};

const EXPERT_NAMES: &Names = &[
    (".block_sparse_moe.", ".mlp."),
    (".router.", ".gate."),
    (".w1.", ".gate_proj."),
    (".w3.", ".up_proj."),
    (".w2.", ".down_proj."),
];

pub(super) fn window(config: &Value) -> Result<Option<usize>> {
    #[derive(Deserialize)]
    struct Config {
        sliding_window: Option<Size>,
    }
    Ok(parse::<Config>(config)?.sliding_window.map(|window| window.0))
}

/// Every layer has the window.
pub(super) fn windowed(llama: Llama, window: Option<usize>) -> Assemble {
    llama.assemble(move |llama, layer, _| Ok(llama.attention(layer, false)?.with_window(window)))
}
