//! Qwen 4, and its preview Qwen3.8-Flash-Next (`qwen4_exp`). They are Qwen 3.5 with three changes: several residual
//! streams with gated reads and writes in the place of the layers' norms, block-sparse attention, and in the mixtures a
//! table of hashed n-gram embeddings, which stays on disk.

mod gguf;

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    BlockIndexer, BlockIndexerConfig, BlockSparseAttention, Decoder, DecoderLayer, DraftHead, FeedForward,
    FinalMix, GatedDeltaNet, GatedResidual, GatedResidualDecoder, LanguageModel, Mixer, MtpHead, MtpInput,
    NgramConfig, NgramHash, RecurrentConfig, StreamsConfig, Sublayer, WithNgramEmbedding,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::qwen3_next;
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{self, DecoderConfig, MtpLocation, OuterLayers};
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture};

pub(crate) const QWEN4: TextArchitecture = TextArchitecture {
    name: "qwen4_text",
    class: "Qwen4ForCausalLM",
    keys: &[&decoder::KEYS, &qwen3_next::KEYS, &KEYS],
    mtp_head: Some(MtpLocation::OwnModule),
    ..TextArchitecture::decoder(|config| {
        configure(config, json!({"indexer_n_heads": 16, "intermediate_size": 12288}))
    })
};

pub(crate) const QWEN4_MOE: TextArchitecture = TextArchitecture {
    name: "qwen4_moe_text",
    class: "Qwen4MoeForCausalLM",
    configure: |config| {
        let defaults = json!({
            "indexer_n_heads": 4, "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        });
        configure(config, defaults)
    },
    ..QWEN4
};

pub(crate) const QWEN4_EXP: TextArchitecture = TextArchitecture {
    name: "qwen4_exp_text",
    class: "Qwen4ExpForCausalLM",
    gguf: gguf::MAPPING,
    ..QWEN4_MOE
};

const KEYS: KeySet = KeySet {
    read: "hc_count hc_lowrank output_gate_type indexer_n_heads indexer_head_dim indexer_budget indexer_compress_ratio
        ple_layer_ids ple_embed_dim ple_conv_kernel_size ngram_size heads_per_ngram",
    // The checkpoint has the n-gram table's shards and the constants of its hash. The last two keys only lay out memory.
    harmless: "ngram_vocab_size_base make_ngram_vocab_size_divisible_by split_ngram_parts number_of_conv_states
        ple_offload_embedding",
    fixed: "indexer_kv_heads=1",
    layer_types: "indexed_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    hc_count: Dimension,
    hc_lowrank: Dimension,
    output_gate_type: Option<String>,
    indexer_n_heads: Dimension,
    indexer_head_dim: Dimension,
    indexer_budget: Dimension,
    indexer_compress_ratio: Dimension,
    /// The layers with n-gram embeddings, counted from one.
    ple_layer_ids: Vec<usize>,
    ple_embed_dim: Option<Dimension>,
    ple_conv_kernel_size: Dimension,
    ngram_size: Dimension,
    heads_per_ngram: Dimension,
    /// This key is not transformers'. It has what a GGUF file says of the n-gram hash.
    gguf_ngram_hash: Option<GgufNgramHash>,
}

#[derive(Deserialize)]
struct GgufNgramHash {
    eos_token_id: u32,
    layer_multipliers: Vec<i64>,
    head_offsets: Vec<i64>,
    head_vocab_sizes: Vec<i64>,
}

fn defaults() -> Value {
    let own = json!({
        "partial_rotary_factor": 1.0, "hc_count": 4, "hc_lowrank": 320, "indexer_head_dim": 256,
        "indexer_budget": 2048, "indexer_compress_ratio": 4, "ple_layer_ids": [], "ple_conv_kernel_size": 4,
        "ngram_size": 3, "heads_per_ngram": 8,
    });
    with_defaults(&own, qwen3_next::defaults())
}

struct Qwen4 {
    decoder: DecoderConfig,
    streams: StreamsConfig,
    delta_net: RecurrentConfig,
    delta_net_gate: Activation,
    indexer: BlockIndexerConfig,
    /// `None` if no layer has n-gram embeddings.
    ngrams: Option<NgramConfig>,
    /// The layers that have them, counted from one.
    ngram_layers: Vec<usize>,
}

fn configure(config: &Value, class_defaults: Value) -> Result<Assemble> {
    let mut json = with_defaults(config, with_defaults(&class_defaults, defaults()));
    complete_mrope(&mut json)?;
    let config: Config = parse(&json)?;
    let (decoder, delta_net) = qwen3_next::hybrid_configs(&json)?;
    let model = Qwen4 {
        streams: config.streams(&decoder)?,
        delta_net,
        delta_net_gate: config.delta_net_gate(&decoder)?,
        indexer: config.indexer(&decoder)?,
        ngrams: config.ngrams(&decoder, &json["eos_token_id"])?,
        ngram_layers: config.ple_layer_ids,
        decoder,
    };
    Ok(Box::new(move |root, task| model.load(root, task)))
}

/// This family always has M-RoPE whose axes take turns. By default an image's rows have up to 11 pairs, and its columns 10.
fn complete_mrope(config: &mut Value) -> Result<()> {
    let pairs = DecoderConfig::new(config)?.rope.rotary_dim() / 2;
    let rows = ((pairs + 1) / 3).min(11);
    let columns = (pairs / 3).min(10);
    let key = if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    config[key] =
        with_defaults(&config[key], json!({"mrope_section": [pairs - rows - columns, rows, columns]}));
    config[key]["mrope_interleaved"] = json!(true);
    Ok(())
}

impl Config {
    fn streams(&self, decoder: &DecoderConfig) -> Result<StreamsConfig> {
        if self.hc_count.0 < 2 {
            return Err(Error::InvalidModel("its `hc_count` must be at least 2".into()));
        }
        Ok(StreamsConfig {
            count: self.hc_count.0,
            hidden_size: decoder.hidden_size,
            rank: self.hc_lowrank.0,
            norm_eps: decoder.norm_eps(),
            norm_offset: decoder.norm_offset,
        })
    }

    fn delta_net_gate(&self, decoder: &DecoderConfig) -> Result<Activation> {
        match self.output_gate_type.as_deref() {
            None => Ok(decoder.activation),
            Some("silu" | "swish") => Ok(Activation::Silu),
            Some("sigmoid") => Ok(Activation::Sigmoid),
            Some(other) => {
                Err(Error::Unsupported(format!("the `output_gate_type` `{other}` is not supported")))
            }
        }
    }

    fn indexer(&self, decoder: &DecoderConfig) -> Result<BlockIndexerConfig> {
        let head_dim = self.indexer_head_dim.0;
        let rotary_dim = decoder.rope.rotary_dim();
        if head_dim < rotary_dim || !head_dim.is_multiple_of(2) {
            return Err(Error::InvalidModel(format!(
                "its rope cannot turn {rotary_dim} values of the indexer's heads of {head_dim}"
            )));
        }
        let budget = self.indexer_budget.0;
        let group_size = self.indexer_compress_ratio.0;
        if !budget.is_multiple_of(group_size) {
            return Err(Error::InvalidModel(format!(
                "its `indexer_budget` of {budget} is not a whole number of groups of {group_size}"
            )));
        }
        Ok(BlockIndexerConfig {
            heads: self.indexer_n_heads.0,
            head_dim,
            group_size,
            top_k: budget / group_size,
        })
    }

    /// `eos_token_id` is a token, or a list whose first counts.
    fn ngrams(&self, decoder: &DecoderConfig, eos_token_id: &Value) -> Result<Option<NgramConfig>> {
        if self.ple_layer_ids.is_empty() {
            return Ok(None);
        }
        if let Some(id) = self.ple_layer_ids.iter().find(|id| !(1..=decoder.num_layers).contains(id)) {
            return Err(Error::InvalidModel(format!(
                "its `ple_layer_ids` has {id}, and its layers are 1 to {}",
                decoder.num_layers
            )));
        }
        let eos_token = match &self.gguf_ngram_hash {
            Some(hash) => Some(hash.eos_token_id.into()),
            None => eos_token_id.as_u64().or(eos_token_id[0].as_u64()),
        };
        let Some(eos_token) = eos_token.filter(|&token| token < decoder.vocab_size as u64) else {
            return Err(Error::InvalidModel("its n-grams need an `eos_token_id` in the vocabulary".into()));
        };
        let ngrams = NgramConfig {
            ngram_size: self.ngram_size.0,
            heads_per_ngram: self.heads_per_ngram.0,
            embedding_size: self.ple_embed_dim.map_or(decoder.hidden_size, usize::from),
            conv_kernel_size: self.ple_conv_kernel_size.0,
            eos_token: eos_token as u32,
            hash: self.gguf_ngram_hash.as_ref().map(|hash| NgramHash {
                multipliers: hash.layer_multipliers.clone(),
                head_offsets: hash.head_offsets.clone(),
                head_sizes: hash.head_vocab_sizes.clone(),
            }),
        };
        ngrams.check()?;
        Ok(Some(ngrams))
    }
}

impl Qwen4 {
    fn load(self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let unit_norm = |weights: &Weights| Ok(self.streams.unit_norm(weights));
        let OuterLayers { weights, embedding, embedding_shard, final_norm, head } =
            OuterLayers::load_with_final_norm(&self.decoder, root, task, unit_norm)?;
        let mut layers = Vec::new();
        for index in 0..self.decoder.num_layers {
            layers.push(self.layer(&weights, index)?);
        }
        let decoder = Decoder {
            embedding,
            embedding_shard,
            embedding_scale: None,
            embedding_norm: None,
            layers,
            final_norm,
        };
        let backbone =
            GatedResidualDecoder::load(&weights.at("hyper_connection_mixer"), self.streams, decoder)?;
        let mut model = head.attach_to(backbone, &self.decoder);
        model.load_mtp_head = Some(Box::new(move |root, _| self.mtp_head(root)));
        Ok(model)
    }

    fn mtp_head(&self, root: &Weights) -> Result<Box<dyn DraftHead>> {
        let weights = self.decoder.mtp_weights(root);
        Ok(Box::new(MtpHead {
            input: MtpInput::load(&weights, self.streams)?,
            layer: self.layer(&root.at("model"), self.decoder.num_layers)?,
            final_norm: self.streams.unit_norm(&weights),
            final_mix: Some(FinalMix::load(&weights.at("hyper_connection_mixer"), self.streams)?),
        }))
    }

    fn layer(&self, model: &Weights, index: usize) -> Result<DecoderLayer> {
        let layer = model.at("layers").at(index);
        let mixer =
            GatedResidual::load(&layer.at("attn_hyper_connection"), self.streams, self.mixer(&layer)?)?;
        let mut mixer: Box<dyn Mixer> = Box::new(mixer);
        if let Some(ngrams) = &self.ngrams
            && self.ngram_layers.contains(&(index + 1))
        {
            let weights = layer.at("ple");
            // A GGUF file has its one table outside the layers.
            let table = if ngrams.hash.is_some() { model } else { &weights }.at("ple_embedding");
            mixer = Box::new(WithNgramEmbedding::load(&weights, &table, ngrams, self.streams, mixer)?);
        }
        let feed_forward = self.decoder.feed_forward(&layer)?;
        let feed_forward: Box<dyn FeedForward> =
            Box::new(GatedResidual::load(&layer.at("mlp_hyper_connection"), self.streams, feed_forward)?);
        Ok(DecoderLayer { mixer: Sublayer::new(mixer), feed_forward: Some(Sublayer::new(feed_forward)) })
    }

    fn mixer(&self, layer: &Weights) -> Result<Box<dyn Mixer>> {
        let decoder = &self.decoder;
        let DecoderConfig { hidden_size, heads, .. } = *decoder;
        if !layer.has("self_attn.o_proj.weight") {
            let weights = layer.at("linear_attn");
            let delta_net = GatedDeltaNet::load(&weights, hidden_size, self.delta_net, decoder.norm_eps())?;
            return Ok(Box::new(delta_net.with_gate_activation(self.delta_net_gate)));
        }
        let weights = layer.at("self_attn");
        let indexer = self.indexer(&weights.at("indexer"))?;
        let norms = decoder.qk_norms(layer)?;
        let rope = Arc::clone(&decoder.rope);
        Ok(Box::new(BlockSparseAttention::load(&weights, hidden_size, heads, norms, rope, indexer)?))
    }

    fn indexer(&self, weights: &Weights) -> Result<BlockIndexer> {
        let norm = |name| self.decoder.norm_of_size(weights, name, self.indexer.head_dim);
        let norms = [norm("q_layernorm")?, norm("k_layernorm")?];
        BlockIndexer::load(
            weights,
            self.decoder.hidden_size,
            self.indexer,
            norms,
            Arc::clone(&self.decoder.rope),
        )
    }
}
