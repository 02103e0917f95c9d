//! Gemma: Llama with scaled embeddings. Gemma 2 adds norms after its blocks, caps on its scores and logits, and a
//! window on some layers. Gemma 3 and EmbeddingGemma have norms on their heads instead of the caps.

use hanzo_engine_core::Result;
use hanzo_engine_layers::{DecoderLayer, Normalized};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::NameTable;
use crate::settings::{BIDIRECTIONAL, KeySet, ROPE_SECTION};
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const GEMMA: TextArchitecture = TextArchitecture {
    name: "gemma",
    class: "GemmaForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &FIRST_KEYS],
    gguf: gguf::Mapping { settings: gguf_settings, ..gguf::Mapping::decoder(&["gemma"]) },
    configure: |config| {
        let mut config = with_defaults(config, json!({}));
        // The first releases say this, and mean the approximation.
        if config["hidden_act"].is_null() || config["hidden_act"] == "gelu" {
            config["hidden_act"] = json!("gelu_pytorch_tanh");
        }
        let config = with_defaults(&config, defaults());
        Ok(base(&config, &parse(&config)?)?.assemble(|llama, layer, _| llama.attention(layer, false)))
    },
    ..llama::ARCHITECTURE
};

pub(crate) const GEMMA2: TextArchitecture = TextArchitecture {
    name: "gemma2",
    class: "Gemma2ForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &KEYS],
    gguf: gguf::Mapping { names: &["gemma2"], ..GEMMA3.gguf },
    configure: |config| {
        let mut config = config.clone();
        // Null means no cap.
        for (key, usual) in [("attn_logit_softcapping", 50), ("final_logit_softcapping", 30)] {
            config[key] = config.get(key).map_or(json!(usual), Value::clone);
        }
        configure(
            &with_defaults(&config, json!({"sliding_window_pattern": 2, "max_position_embeddings": 8192})),
            false,
        )
    },
    ..GEMMA
};

pub(crate) const GEMMA3: TextArchitecture = TextArchitecture {
    name: "gemma3_text",
    class: "Gemma3ForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &BIDIRECTIONAL, &KEYS, &ROPE_KEYS],
    gguf: gguf::Mapping {
        names: &["gemma3", "gemma-embedding"],
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        ..GEMMA.gguf
    },
    configure: |config| configure(&with_defaults(config, json!({"rope_theta": 1e6})), true),
    ..GEMMA
};

const FIRST_KEYS: KeySet =
    KeySet { fixed: r#"hidden_activation="gelu_pytorch_tanh"|"gelu""#, ..KeySet::NONE };

const KEYS: KeySet = KeySet {
    read:
        "hidden_activation query_pre_attn_scalar attn_logit_softcapping final_logit_softcapping sliding_window
        sliding_window_pattern rope_local_base_freq",
    // A copy of `sliding_window`.
    harmless: "sliding_window_size",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

/// For [`with_each_rope`].
pub(super) const ROPE_KEYS: KeySet =
    KeySet { section: ROPE_SECTION, read: "full_attention sliding_attention", ..KeySet::NONE };

pub(super) const GGUF_TENSORS: &NameTable = &[
    ("blk.#.ffn_norm", "model.layers.#.pre_feedforward_layernorm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
];

#[derive(Deserialize)]
struct Config {
    hidden_size: Dimension,
    query_pre_attn_scalar: f32,
    attn_logit_softcapping: Option<f32>,
    final_logit_softcapping: Option<f32>,
    sliding_window: Dimension,
    /// One layer in this many has no window.
    sliding_window_pattern: Dimension,
    layer_types: Option<Vec<String>>,
    use_bidirectional_attention: bool,
    norm_offset: f32,
}

fn defaults() -> Value {
    json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "max_position_embeddings": 131_072,
        "hidden_activation": "gelu_pytorch_tanh", "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256, "sliding_window": 4096, "sliding_window_pattern": 6,
        "use_bidirectional_attention": false, "norm_offset": 1,
    })
}

fn base(config: &Value, own: &Config) -> Result<Llama> {
    Ok(Llama::new(config)?.with(Variation {
        norm_offset: own.norm_offset,
        embedding_scale: Some((own.hidden_size.0 as f32).sqrt()),
        logit_cap: own.final_logit_softcapping.filter(|&cap| cap > 0.0),
        ..Variation::default()
    }))
}

fn configure(config: &Value, is_third: bool) -> Result<Assemble> {
    let mut config = with_defaults(config, defaults());
    config["hidden_act"] = config["hidden_activation"].clone();
    let own: Config = parse(&config)?;

    let [config, local_config] = if is_third { with_each_rope(config) } else { [config.clone(), config] };
    let local = base(&local_config, &own)?;

    Ok(base(&config, &own)?.assemble_from(move |global, weights, index| {
        let slides = match &own.layer_types {
            Some(types) => types.get(index).is_some_and(|kind| kind == "sliding_attention"),
            None => !(index + 1).is_multiple_of(own.sliding_window_pattern.0),
        };
        let attention = match (slides, own.use_bidirectional_attention && is_third) {
            (false, _) => global.attention(weights, is_third)?,
            (true, false) => local.attention(weights, is_third)?.with_window(Some(own.sliding_window.0)),
            // EmbeddingGemma's window covers both sides together.
            (true, true) => local.attention(weights, is_third)?.with_reach(own.sliding_window.0 / 2),
        };
        let attention = attention
            .with_scale(own.query_pre_attn_scalar.sqrt().recip())
            .with_soft_cap(own.attn_logit_softcapping.filter(|&cap| cap > 0.0 && !is_third));
        let norm = |name| global.norm(&weights.at(name), global.width());
        let feed_forward = Normalized(global.feed_forward(weights)?, norm("post_feedforward_layernorm")?);
        Ok(DecoderLayer {
            mixer_norm: Some(norm("input_layernorm")?),
            mixer: Box::new(Normalized(Box::new(attention), norm("post_attention_layernorm")?)),
            feed_forward: Some((norm("pre_feedforward_layernorm")?, Box::new(feed_forward))),
        })
    }))
}

/// The configs of the layers that see all, and of those with a window, whose rope is their own and is never scaled.
pub(super) fn with_each_rope(mut config: Value) -> [Value; 2] {
    let (ropes, mut local) = (config["rope_parameters"].clone(), config.clone());
    local["rope_theta"] = config["rope_local_base_freq"].clone();
    local["rope_scaling"] = Value::Null;
    local["rope_parameters"] = ropes["sliding_attention"].clone();
    if ropes["full_attention"].is_object() {
        config["rope_parameters"] = ropes["full_attention"].clone();
    }
    [config, local]
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let is_second = config["model_type"] == "gemma2";
    let names = [
        ("attention.sliding_window", "sliding_window"),
        ("rope.freq_base_swa", "rope_local_base_freq"),
        ("attn_logit_softcapping", "attn_logit_softcapping"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ];
    keys.copy(&names, config);
    config["sliding_window_pattern"] =
        json!(keys.read("attention.sliding_window_pattern", |period| period.as_usize()));
    config["layer_types"] = json!(keys.layer_types());
    if config["sliding_window"] == 0 || config["sliding_window"].is_null() && !is_second {
        config["sliding_window"] = Value::Null;
        config["sliding_window_pattern"] = json!(1);
        config["layer_types"] = Value::Null;
    }
    // The files do not say, and only the 27B models scale their scores by other than their head size.
    let size = |key: &str| config[key].as_f64().unwrap_or(0.0);
    config["query_pre_attn_scalar"] = match config["num_hidden_layers"] == if is_second { 46 } else { 62 } {
        true => json!(size("hidden_size") / size("num_attention_heads")),
        false => config["head_dim"].clone(),
    };
    config["use_bidirectional_attention"] =
        json!(config["model_type"] == "gemma-embedding" || config["is_causal"] == false);
    // The converter has added it already.
    config["norm_offset"] = json!(0);
}
