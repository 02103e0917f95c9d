//! DeepSeek V2 and V3: latent attention and experts. V3.2 attends only to the positions that an indexer chooses.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{Indexer, IndexerShape, LatentAttention, LatentShape};
use serde::Deserialize;
use serde_json::{Value, json};

use super::llama;
use super::llama::Llama;
use crate::config::{Dimension, parse, with_defaults};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture, gguf};

pub(crate) const V2: TextArchitecture = TextArchitecture {
    name: "deepseek_v2",
    class: "DeepseekV2ForCausalLM",
    capabilities: Capabilities::DECODER,
    keys: &[&llama::KEYS, &KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["deepseek2"])
    },
    configure: |config| configure(config, json!({"topk_method": "greedy"})),
    ..llama::ARCHITECTURE
};

pub(crate) const V3: TextArchitecture = TextArchitecture {
    name: "deepseek_v3",
    class: "DeepseekV3ForCausalLM",
    capabilities: Capabilities::DECODER,
    configure: |config| configure(config, v3_defaults()),
    ..V2
};

pub(crate) const KIMI_K2: TextArchitecture = TextArchitecture { name: "kimi_k2", ..V3 };

pub(crate) const V3_2: TextArchitecture = TextArchitecture {
    name: "deepseek_v32",
    class: "DeepseekV32ForCausalLM",
    capabilities: Capabilities::DECODER,
    gguf: gguf::Mapping { names: &["deepseek32"], ..V2.gguf },
    configure: |config| configure(config, with_defaults(&json!({"index_topk": 2048}), v3_defaults())),
    ..V2
};

const KEYS: KeySet = KeySet {
    read: "q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim rope_interleave index_topk index_n_heads
        index_head_dim indexer_rope_interleave indexer_types index_topk_pattern index_topk_freq index_skip_topk_offset",
    harmless: "qk_head_dim",
    layer_types: "indexed_attention deepseek_sparse_attention",
    ..KeySet::NONE
};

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

fn v3_defaults() -> Value {
    json!({"scoring_func": "sigmoid", "norm_topk_prob": true, "routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4})
}

pub(super) fn configure(config: &Value, defaults: Value) -> Result<Assemble> {
    let shared = json!({
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
        "index_n_heads": 64, "index_head_dim": 128, "indexer_rope_interleave": false, "indexer_types": [],
    });
    let mut config = with_defaults(config, with_defaults(&defaults, shared));
    (config["head_dim"], config["num_key_value_heads"]) = (config["qk_rope_head_dim"].clone(), Value::Null);
    let (own, llama): (Config, _) = (parse(&config)?, Llama::new(&config)?);
    let shape = LatentShape {
        hidden: llama.width(),
        heads: llama.heads.query_heads,
        query_rank: own.q_lora_rank.map(|rank| rank.0),
        rank: own.kv_lora_rank.0,
        still_dim: own.qk_nope_head_dim.0,
        value_dim: own.v_head_dim.0,
        rotates_pairs: own.rope_interleave,
    };
    let (heads, dim, rotates_pairs) =
        (own.index_n_heads.0, own.index_head_dim.0, own.indexer_rope_interleave);
    let sparse = own.index_topk.map(|chosen| IndexerShape { heads, dim, chosen: chosen.0, rotates_pairs });
    if sparse.is_some() && dim < llama.rope.rotary_dim() {
        return Err(Error::InvalidModel("its indexer's heads are smaller than its rope".into()));
    }
    Ok(llama.assemble(move |llama, layer, index| {
        let (weights, rope) = (layer.at("self_attn"), || Arc::clone(&llama.rope));
        // A layer without an indexer of its own shares the last one's choice.
        let has_own =
            index == 0 || own.has_indexer(index).unwrap_or_else(|| weights.has("indexer.wk.weight"));
        let widths = [shape.hidden, shape.query_rank.unwrap_or(shape.hidden)];
        let indexer = sparse
            .filter(|_| has_own)
            .map(|sparse| Indexer::load(&weights.at("indexer"), widths, sparse, rope()));
        LatentAttention::load(&weights, shape, rope(), indexer.transpose()?)
    }))
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let names = [
        ("attention.q_lora_rank", "q_lora_rank"),
        ("attention.kv_lora_rank", "kv_lora_rank"),
        ("rope.dimension_count", "qk_rope_head_dim"),
        // Older files have only the first of each of these pairs.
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
    if let Some(tenth) = keys.number("rope.scaling.yarn_log_multiplier") {
        ["mscale", "mscale_all_dim"]
            .iter()
            .for_each(|&key| config["rope_parameters"][key] = json!(10.0 * tenth));
    }
    let has_own = keys.flags("attention.indexer.types").unwrap_or_default();
    config["indexer_types"] = has_own.into_iter().map(|own| if own { "full" } else { "shared" }).collect();
    routing_settings(keys, config);
}

/// Files leave out what is off, so none of a family's defaults may apply.
pub(super) fn routing_settings(keys: &gguf::Keys, config: &mut Value) {
    if config["scoring_func"].is_null() {
        let has_bias = keys.file.tensors.keys().any(|name| name.contains("exp_probs_b"));
        config["scoring_func"] = json!(if has_bias { "sigmoid" } else { "softmax" });
    }
    config["norm_topk_prob"] = json!(keys.flag("expert_weights_norm") == Some(true));
    *config = with_defaults(
        config,
        json!({"routed_scaling_factor": 1, "n_group": 1, "topk_method": "group_limited_greedy"}),
    );
}
