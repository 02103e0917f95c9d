//! Gemma 3, and EmbeddingGemma: Qwen 3 with norms after its blocks too, and a window on most layers.

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Size, parse, with_defaults};
use super::llama::{Llama, Variation};
use super::{Architecture, Assemble, gguf};
use crate::format::gguf::Gguf;
use crate::nn::{Layer, Normalized};
use crate::{Error, Result};

pub(super) const ARCHITECTURE: Architecture = Architecture {
    name: "gemma3_text",
    class: "Gemma3ForCausalLM",
    gguf: gguf::Mapping {
        tensors: &[&GGUF_TENSORS, &gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["gemma3", "gemma-embedding"])
    },
    configure,
};

const GGUF_TENSORS: [(&str, &str); 3] = [
    ("blk.#.post_attention_norm", "model.layers.#.post_attention_layernorm"),
    ("blk.#.ffn_norm", "model.layers.#.pre_feedforward_layernorm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
];

#[derive(Deserialize)]
struct Config {
    query_pre_attn_scalar: f32,
    sliding_window: Size,
    /// One layer in this many has no window.
    sliding_window_pattern: Size,
    layer_types: Option<Vec<String>>,
    use_bidirectional_attention: bool,
    norm_offset: f32,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh", "rope_theta": 1e6, "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "use_bidirectional_attention": false, "norm_offset": 1,
    });
    let mut config = with_defaults(config, defaults);
    config["hidden_act"] = config["hidden_activation"].clone();
    if config["final_logit_softcapping"].as_f64().is_some_and(|cap| cap != 0.0) {
        return Err(Error::Unsupported("Gemma 3 is not supported with `final_logit_softcapping`".into()));
    }
    let own: Config = parse(&config)?;
    let variation = Variation {
        norm_offset: own.norm_offset,
        scales_embedding: true,
        is_bidirectional: own.use_bidirectional_attention,
    };

    // The layers with a window have a rope of their own, which is never scaled.
    let (ropes, mut local_config) = (config["rope_parameters"].clone(), config.clone());
    local_config["rope_theta"] = config["rope_local_base_freq"].clone();
    local_config["rope_scaling"] = Value::Null;
    local_config["rope_parameters"] = ropes["sliding_attention"].clone();
    if ropes["full_attention"].is_object() {
        config["rope_parameters"] = ropes["full_attention"].clone();
    }
    let (mut global, mut local) = (Llama::new(&config)?, Llama::new(&local_config)?);
    (global.variation, local.variation) = (variation, variation);

    Ok(global.assemble_from(move |global, weights, index| {
        let slides = match &own.layer_types {
            Some(types) => types.get(index).is_some_and(|kind| kind == "sliding_attention"),
            None => !(index + 1).is_multiple_of(own.sliding_window_pattern.0),
        };
        let attention = match (slides, own.use_bidirectional_attention) {
            (false, _) => global.attention(weights, true)?,
            (true, false) => local.attention(weights, true)?.with_window(Some(own.sliding_window.0)),
            (true, true) => local.attention(weights, true)?.with_reach(own.sliding_window.0 / 2),
        };
        let attention = attention.with_scale(own.query_pre_attn_scalar.sqrt().recip());
        let norm = |name| global.norm(&weights.at(name), global.width());
        Ok(Layer {
            mixer_norm: norm("input_layernorm")?,
            mixer: Box::new(Normalized(attention, norm("post_attention_layernorm")?)),
            feed_forward_norm: norm("pre_feedforward_layernorm")?,
            feed_forward: Box::new(Normalized(global.mlp(weights)?, norm("post_feedforward_layernorm")?)),
        })
    }))
}

fn gguf_settings(file: &Gguf, config: &mut Value) {
    const LAYERS_OF_27B: u64 = 62;
    let names = [
        ("attention.sliding_window", "sliding_window"),
        ("attention.sliding_window_pattern", "sliding_window_pattern"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ];
    gguf::copy_settings(file, &names, config);
    if config["sliding_window"].is_null() {
        config["sliding_window_pattern"] = json!(1);
    }
    // The files do not say, and only the largest model scales its scores by other than its head size.
    let size = |key: &str| config[key].as_f64().unwrap_or(0.0);
    config["query_pre_attn_scalar"] = match config["num_hidden_layers"] == LAYERS_OF_27B {
        true => json!(size("hidden_size") / size("num_attention_heads")),
        false => config["head_dim"].clone(),
    };
    config["use_bidirectional_attention"] = json!(config["model_type"] == "gemma-embedding");
    // The converter has added it already.
    config["norm_offset"] = json!(0);
}
