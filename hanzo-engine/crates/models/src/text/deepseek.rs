//! DeepSeek V2 and V3, and Kimi K2: multi-head latent attention, and routed experts beside shared ones. In V3.2 a token
//! attends only to the positions that an indexer selects (DeepSeek Sparse Attention).

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{DecoderLayer, Indexer, IndexerConfig, LatentAttention, LatentAttentionConfig};
use serde::Deserialize;
use serde_json::{Value, json};

use super::mistral;
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, DecoderModel, MtpLocation};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, TextArchitecture, gguf};

pub(crate) const V2: TextArchitecture = TextArchitecture {
    name: "deepseek_v2",
    class: "DeepseekV2ForCausalLM",
    keys: &[&decoder::KEYS, &KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["deepseek2"])
    },
    mtp_head: Some(MtpLocation::AfterLastLayer),
    ..TextArchitecture::decoder(configure_v2)
};

pub(crate) const V3: TextArchitecture =
    TextArchitecture { name: "deepseek_v3", class: "DeepseekV3ForCausalLM", configure: configure_v3, ..V2 };

pub(crate) const KIMI_K2: TextArchitecture = TextArchitecture { name: "kimi_k2", ..V3 };

pub(crate) const V3_2: TextArchitecture = TextArchitecture {
    name: "deepseek_v32",
    class: "DeepseekV32ForCausalLM",
    gguf: gguf::Mapping { names: &["deepseek32"], ..V2.gguf },
    configure: configure_v3_2,
    ..V2
};

pub(super) const KEYS: KeySet = KeySet {
    read: "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave index_topk index_n_heads
        index_head_dim indexer_rope_interleave indexer_types index_topk_pattern index_topk_freq index_skip_topk_offset",
    // This is the sum of the two parts of a head.
    harmless: "qk_head_dim",
    layer_types: "indexed_attention deepseek_sparse_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    q_lora_rank: Option<Dimension>,
    kv_lora_rank: Dimension,
    qk_nope_head_dim: Dimension,
    v_head_dim: Dimension,
    rope_interleave: bool,
    index_topk: Option<Dimension>,
    index_n_heads: Dimension,
    index_head_dim: Dimension,
    indexer_rope_interleave: bool,
    indexer_types: Vec<String>,
    index_topk_pattern: Option<IndexerPattern>,
    index_topk_freq: Option<Dimension>,
    index_skip_topk_offset: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum IndexerPattern {
    /// `F` for each layer with a full indexer, and `S` for each that shares one.
    Letters(String),
    Names(Vec<String>),
}

impl Config {
    /// Whether a layer has an indexer of its own, if the config says so in any of transformers' three ways.
    fn has_indexer(&self, layer: usize) -> Option<bool> {
        if let Some(kind) = self.indexer_types.get(layer) {
            return Some(kind != "shared");
        }
        match &self.index_topk_pattern {
            Some(IndexerPattern::Letters(letters)) => letters.chars().nth(layer).map(|letter| letter != 'S'),
            Some(IndexerPattern::Names(kinds)) => kinds.get(layer).map(|kind| kind != "shared"),
            None => {
                let since_start = (layer + 1).saturating_sub(self.index_skip_topk_offset.unwrap_or(2));
                self.index_topk_freq.map(|period| since_start.is_multiple_of(period.0))
            }
        }
    }
}

fn defaults() -> Value {
    json!({
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
        "index_n_heads": 64, "index_head_dim": 128, "indexer_rope_interleave": false, "indexer_types": [],
    })
}

struct DeepSeek {
    decoder: DecoderConfig,
    config: Config,
    attention: LatentAttentionConfig,
    indexer: Option<IndexerConfig>,
}

fn configure_v2(config: &Value) -> Result<Assemble> {
    configure(&with_defaults(config, json!({"topk_method": "greedy"})))
}

fn configure_v3(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4,
    });
    configure(&with_defaults(config, defaults))
}

fn configure_v3_2(config: &Value) -> Result<Assemble> {
    configure_v3(&with_defaults(config, json!({"index_topk": 2048})))
}

pub(super) fn configure(config: &Value) -> Result<Assemble> {
    let mut json = with_defaults(config, defaults());
    // The shared config sizes the rope by `head_dim`, and latent attention has no KV heads.
    json["head_dim"] = json["qk_rope_head_dim"].clone();
    json["num_key_value_heads"] = Value::Null;
    let config: Config = parse(&json)?;
    let decoder = DecoderConfig::new(&json)?;

    let attention = LatentAttentionConfig {
        hidden_size: decoder.hidden_size,
        heads: decoder.heads.query_heads,
        q_lora_rank: config.q_lora_rank.map(usize::from),
        kv_lora_rank: config.kv_lora_rank.0,
        qk_nope_head_dim: config.qk_nope_head_dim.0,
        v_head_dim: config.v_head_dim.0,
        interleaved_rope: config.rope_interleave,
        temperature: mistral::attention_temperature(&json),
    };
    let indexer = config.index_topk.map(|top_k| IndexerConfig {
        heads: config.index_n_heads.0,
        head_dim: config.index_head_dim.0,
        top_k: top_k.0,
        interleaved_rope: config.indexer_rope_interleave,
    });
    if indexer.is_some_and(|indexer| indexer.head_dim < decoder.rope.rotary_dim()) {
        return Err(Error::InvalidModel("its indexer's heads are smaller than its rope".into()));
    }
    Ok(decoder::assemble(DeepSeek { decoder, config, attention, indexer }))
}

impl DecoderModel for DeepSeek {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        let self_attn = weights.at("self_attn");
        let indexer = self.indexer(&self_attn.at("indexer"), index)?;
        let attention =
            LatentAttention::load(&self_attn, self.attention, Arc::clone(&self.decoder.rope), indexer)?;
        let feed_forward = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), feed_forward)
    }
}

impl DeepSeek {
    /// Returns `None` if attention is not sparse, or if the layer shares the selection of the last indexer before it.
    fn indexer(&self, weights: &Weights, layer: usize) -> Result<Option<Indexer>> {
        let Some(config) = self.indexer else { return Ok(None) };
        let has_indexer =
            layer == 0 || self.config.has_indexer(layer).unwrap_or_else(|| weights.has("wk.weight"));
        if !has_indexer {
            return Ok(None);
        }
        Indexer::load(weights, config, self.attention, Arc::clone(&self.decoder.rope)).map(Some)
    }
}

const GGUF_TENSORS: &NameTable = &[
    ("blk.#.attn_q_a", "model.layers.#.self_attn.q_a_proj"),
    ("blk.#.attn_q_a_norm", "model.layers.#.self_attn.q_a_layernorm"),
    ("blk.#.attn_q_b", "model.layers.#.self_attn.q_b_proj"),
    ("blk.#.attn_kv_a_mqa", "model.layers.#.self_attn.kv_a_proj_with_mqa"),
    ("blk.#.attn_kv_a_norm", "model.layers.#.self_attn.kv_a_layernorm"),
    ("blk.#.attn_kv_b", "model.layers.#.self_attn.kv_b_proj"),
    ("blk.#.attn_k_b", "model.layers.#.self_attn.k_b_proj"),
    ("blk.#.attn_v_b", "model.layers.#.self_attn.v_b_proj"),
    ("blk.#.indexer.attn_q_b", "model.layers.#.self_attn.indexer.wq_b"),
    ("blk.#.indexer.attn_k", "model.layers.#.self_attn.indexer.wk"),
    ("blk.#.indexer.k_norm", "model.layers.#.self_attn.indexer.k_norm"),
    ("blk.#.indexer.proj", "model.layers.#.self_attn.indexer.weights_proj"),
];

pub(super) fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let names = [
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        // Older files have only the first key of each of the next two pairs.
        ("attention.value_length", "v_head_dim"),
        ("attention.value_length_mla", "v_head_dim"),
        ("attention.key_length", "head_dim"),
        ("attention.key_length_mla", "head_dim"),
        ("attention.indexer.top_k", "index_topk"),
        ("attention.indexer.head_count", "index_n_heads"),
        ("attention.indexer.key_length", "index_head_dim"),
    ];
    keys.copy(&names, config);
    let size = |key: &str| config[key].as_u64().unwrap_or(0);
    config["qk_nope_head_dim"] = json!(size("head_dim").saturating_sub(size("qk_rope_head_dim")));
    config["q_lora_rank"] = json!(config["q_lora_rank"].as_u64().filter(|&rank| rank > 0));

    // The converter writes a tenth of `mscale_all_dim` under this key.
    if let Some(tenth) = keys.number("rope.scaling.yarn_log_multiplier") {
        config["rope_parameters"]["mscale"] = json!(10.0 * tenth);
        config["rope_parameters"]["mscale_all_dim"] = json!(10.0 * tenth);
    }
    let has_indexer = keys.flags("attention.indexer.types").unwrap_or_default();
    config["indexer_types"] =
        has_indexer.into_iter().map(|is_full| if is_full { "full" } else { "shared" }).collect();
    gguf_routing_settings(keys, config);
}

/// States every routing setting. A file leaves out those that are off, so none of a family's defaults may apply.
pub(super) fn gguf_routing_settings(keys: &gguf::Keys, config: &mut Value) {
    if config["scoring_func"].is_null() {
        let has_selection_bias = keys.file.tensors.keys().any(|name| name.contains("exp_probs_b"));
        config["scoring_func"] = json!(if has_selection_bias { "sigmoid" } else { "softmax" });
    }
    config["norm_topk_prob"] = json!(keys.flag("expert_weights_norm") == Some(true));
    let off = json!({"routed_scaling_factor": 1, "n_group": 1, "topk_method": "group_limited_greedy"});
    *config = with_defaults(config, off);
}
