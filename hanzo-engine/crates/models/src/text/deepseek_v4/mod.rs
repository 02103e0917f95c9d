//! DeepSeek V4: compressed attention, several residual streams joined by hyper-connections, and experts in every layer.
//! In the first layers a table of token ids chooses the experts (hash routing).

mod names;

use std::sync::Arc;

use hanzo_engine_backend::MAX_STREAMS;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CompressedAttention, CompressedAttentionConfig, Compression, ExpertGating, ExpertTable, GatedMlp,
    HyperConnection, HyperConnectionConfig, HyperDecoder, HyperDecoderLayer, HyperHead, LanguageModel, Rope,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{DecoderConfig, OuterLayers};
use crate::settings::{KeySet, ROPE_SECTION};
use crate::{Assemble, Task, TextArchitecture};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "deepseek_v4",
    class: "DeepseekV4ForCausalLM",
    keys: &[&KEYS, &ROPE_KEYS],
    gguf: names::GGUF,
    adapt_tensors: names::adapt_tensors,
    ..TextArchitecture::decoder(configure)
};

const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size num_hidden_layers num_attention_heads head_dim max_position_embeddings hidden_act
        rms_norm_eps tie_word_embeddings q_lora_rank o_groups o_lora_rank sliding_window qk_rope_head_dim
        partial_rotary_factor rope_theta compress_rope_theta rope_scaling rope_parameters compress_ratios compress_rates
        compress_rate_csa compress_rate_hca index_n_heads index_head_dim index_topk hc_mult hc_sinkhorn_iters hc_eps
        n_routed_experts num_local_experts num_experts_per_tok moe_intermediate_size scoring_func norm_topk_prob
        routed_scaling_factor swiglu_limit num_hash_layers mlp_layer_types",
    // The tensors show the biases and the shared expert's width. The last two keys are for training.
    harmless: "attention_bias mlp_bias n_shared_experts output_router_logits router_jitter_noise",
    fixed: r#"num_key_value_heads=1 topk_method="noaux_tc""#,
    layer_types: "sliding_attention compressed_sparse_attention heavily_compressed_attention",
    ..KeySet::NONE
};

const ROPE_KEYS: KeySet = KeySet { section: ROPE_SECTION, read: "main compress", ..KeySet::NONE };

#[derive(Deserialize)]
struct Config {
    q_lora_rank: Dimension,
    o_groups: Dimension,
    o_lora_rank: Dimension,
    sliding_window: Dimension,
    layer_types: Option<Vec<LayerType>>,
    /// The published form of `layer_types`.
    compress_ratios: Option<Vec<usize>>,
    compress_rates: CompressRates,
    compress_rate_csa: Option<Dimension>,
    compress_rate_hca: Option<Dimension>,
    index_n_heads: Dimension,
    index_head_dim: Dimension,
    index_topk: Dimension,
    hc_mult: Dimension,
    hc_sinkhorn_iters: Dimension,
    hc_eps: f32,
    swiglu_limit: f32,
    mlp_layer_types: Option<Vec<MlpLayerType>>,
    /// The published form of `mlp_layer_types`.
    num_hash_layers: usize,
}

#[derive(Clone, Copy, Deserialize)]
enum LayerType {
    #[serde(rename = "sliding_attention")]
    Sliding,
    #[serde(rename = "compressed_sparse_attention")]
    CompressedSparse,
    #[serde(rename = "heavily_compressed_attention")]
    HeavilyCompressed,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum MlpLayerType {
    HashMoe,
    Moe,
}

#[derive(Deserialize)]
struct CompressRates {
    compressed_sparse_attention: Dimension,
    heavily_compressed_attention: Dimension,
}

fn defaults() -> Value {
    json!({
        "head_dim": 512, "num_key_value_heads": 1, "max_position_embeddings": 1_048_576, "tie_word_embeddings": false,
        "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024, "sliding_window": 128,
        "rope_theta": 10_000, "compress_rope_theta": 160_000,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128},
        "index_n_heads": 64, "index_head_dim": 128, "index_topk": 512,
        "hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6,
        "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048, "num_hash_layers": 3,
        "scoring_func": "sqrtsoftplus", "norm_topk_prob": true, "routed_scaling_factor": 1.5, "swiglu_limit": 10,
    })
}

impl Config {
    fn layer_type(&self, layer: usize) -> Result<LayerType> {
        if let Some(layer_types) = &self.layer_types {
            return layer_types.get(layer).copied().ok_or_else(|| too_short("layer_types"));
        }
        let Some(ratios) = &self.compress_ratios else {
            let is_sparse = layer > 2 && !layer.is_multiple_of(2);
            return Ok(if is_sparse { LayerType::CompressedSparse } else { LayerType::HeavilyCompressed });
        };
        match ratios.get(layer).ok_or_else(|| too_short("compress_ratios"))? {
            0 => Ok(LayerType::Sliding),
            4 => Ok(LayerType::CompressedSparse),
            128 => Ok(LayerType::HeavilyCompressed),
            other => Err(Error::Unsupported(format!(
                "a ratio of {other} in `compress_ratios` is not supported; it must be 0, 4 or 128"
            ))),
        }
    }

    fn compression(&self, layer: usize) -> Result<Compression> {
        let rates = &self.compress_rates;
        Ok(match self.layer_type(layer)? {
            LayerType::Sliding => Compression::None,
            LayerType::HeavilyCompressed => Compression::Dense {
                rate: self.compress_rate_hca.unwrap_or(rates.heavily_compressed_attention).0,
            },
            LayerType::CompressedSparse => Compression::Sparse {
                rate: self.compress_rate_csa.unwrap_or(rates.compressed_sparse_attention).0,
                index_heads: self.index_n_heads.0,
                index_head_dim: self.index_head_dim.0,
                top_k: self.index_topk.0,
            },
        })
    }

    fn has_hash_routing(&self, layer: usize) -> Result<bool> {
        let Some(kinds) = &self.mlp_layer_types else { return Ok(layer < self.num_hash_layers) };
        Ok(*kinds.get(layer).ok_or_else(|| too_short("mlp_layer_types"))? == MlpLayerType::HashMoe)
    }
}

fn too_short(key: &str) -> Error {
    Error::InvalidModel(format!("its `{key}` has fewer entries than it has layers"))
}

/// The config with the rope of the layers that have only a window, and with that of the layers that compress.
///
/// transformers saves the two as `main` and `compress`. In the published form the scaling applies only to the second.
fn with_each_rope(config: &Value) -> [Value; 2] {
    let key = if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let stated = &config[key];
    let mut ropes = [stated["main"].clone(), stated["compress"].clone()];
    if !ropes.iter().all(Value::is_object) {
        // YaRN changes the frequencies here, and not the amplitude.
        let mut compress = with_defaults(stated, json!({"attention_factor": 1}));
        compress["rope_theta"] = config["compress_rope_theta"].clone();
        ropes = [json!({"rope_theta": config["rope_theta"]}), compress];
    }
    ropes.map(|rope| {
        let mut config = config.clone();
        if config["partial_rotary_factor"].is_null() && rope["partial_rotary_factor"].is_null() {
            config["rotary_dim"] = config["qk_rope_head_dim"].clone();
            config["partial_rotary_factor"] = json!(0.125);
        }
        config["rope_scaling"] = Value::Null;
        config["rope_parameters"] = rope;
        config
    })
}

struct DeepSeekV4 {
    decoder: DecoderConfig,
    config: Config,
    attention: CompressedAttentionConfig,
    connections: HyperConnectionConfig,
    /// The rope of the layers that compress. The others have the decoder's.
    compress_rope: Arc<Rope>,
}

fn configure(config: &Value) -> Result<Assemble> {
    let json = with_defaults(config, defaults());
    let config: Config = parse(&json)?;
    let [with_main_rope, with_compress_rope] = with_each_rope(&json);
    let mut decoder = DecoderConfig::new(&with_main_rope)?;
    let compress_rope = DecoderConfig::new(&with_compress_rope)?.rope;
    decoder.expert_gating =
        ExpertGating::Limited { activation: decoder.activation, limit: config.swiglu_limit };

    let attention = CompressedAttentionConfig {
        hidden_size: decoder.hidden_size,
        heads: decoder.heads.query_heads,
        head_dim: decoder.heads.head_dim,
        q_lora_rank: config.q_lora_rank.0,
        o_groups: config.o_groups.0,
        o_lora_rank: config.o_lora_rank.0,
        window: config.sliding_window.0,
        norm_epsilon: decoder.norm_eps(),
    };
    let connections = HyperConnectionConfig {
        hidden_size: decoder.hidden_size,
        streams: config.hc_mult.0,
        sinkhorn_iterations: config.hc_sinkhorn_iters.0,
        epsilon: config.hc_eps,
        norm_epsilon: decoder.norm_eps(),
    };
    let model = DeepSeekV4 { decoder, config, attention, connections, compress_rope };
    model.validate()?;
    Ok(Box::new(move |root, task| model.load(root, task)))
}

impl DeepSeekV4 {
    fn validate(&self) -> Result<()> {
        let invalid = |reason: &str| Err(Error::InvalidModel(reason.into()));
        if !self.attention.heads.is_multiple_of(self.attention.o_groups) {
            return invalid("its heads cannot be divided among its `o_groups`");
        }
        if self.config.index_head_dim.0 < self.compress_rope.rotary_dim() {
            return invalid("its indexer's heads are smaller than its rope");
        }
        if self.config.swiglu_limit <= 0.0 {
            return invalid("its `swiglu_limit` is not positive");
        }
        if self.connections.streams > MAX_STREAMS {
            return Err(Error::Unsupported(format!("an `hc_mult` of over {MAX_STREAMS} is not supported")));
        }
        if self.compress_rope.long_rope_threshold() != usize::MAX {
            return Err(Error::Unsupported("compressed attention is not supported with LongRoPE".into()));
        }
        for layer in 0..self.decoder.num_layers {
            self.config.layer_type(layer)?;
            self.config.has_hash_routing(layer)?;
        }
        Ok(())
    }

    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let OuterLayers { weights, embedding, embedding_shard, final_norm, head } =
            OuterLayers::load(&self.decoder, root, task)?;
        let mut layers = Vec::new();
        for index in 0..self.decoder.num_layers {
            layers.push(self.layer(&weights.at("layers").at(index), index)?);
        }
        let hyper_head = HyperHead::load(&weights.at("hc_head"), self.connections)?;
        let decoder = HyperDecoder { embedding, embedding_shard, layers, hyper_head, final_norm };
        Ok(head.attach_to(decoder, &self.decoder))
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<HyperDecoderLayer> {
        let decoder = &self.decoder;
        let connection = |name: &str, input_norm: &str| {
            HyperConnection::load(&weights.at(name), self.connections, decoder.norm(weights, input_norm)?)
        };

        let compression = self.config.compression(index)?;
        let rope = if matches!(compression, Compression::None) { &decoder.rope } else { &self.compress_rope };
        let attention = CompressedAttention::load(
            &weights.at("self_attn"),
            self.attention,
            compression,
            Arc::clone(rope),
        )?;

        let mlp = weights.at("mlp");
        let shared = mlp.at("shared_experts");
        let shared_size = shared.columns_of("down_proj.weight")?;
        let shared_expert = GatedMlp::load(&shared, decoder.hidden_size, shared_size, decoder.activation)?
            .with_limit(self.config.swiglu_limit);
        let moe = decoder.routed_experts_only(&mlp)?.with_shared_expert(Box::new(shared_expert));
        let mut expert_table = None;
        if self.config.has_hash_routing(index)? {
            expert_table =
                Some(Arc::new(ExpertTable::load(&mlp, "gate.tid2eid", decoder.vocab_size, moe.router())?));
        }

        Ok(HyperDecoderLayer {
            mixer_connection: connection("attn_hc", "input_layernorm")?,
            mixer: Box::new(attention),
            moe_connection: connection("ffn_hc", "post_attention_layernorm")?,
            moe,
            expert_table,
        })
    }
}
