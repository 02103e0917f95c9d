//! BERT: an encoder with learned position and token type embeddings, and a layer norm after each block. RoBERTa and XLM-R
//! differ only in where their positions start.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, Shard, Weights};
use hanzo_engine_layers::{
    Backbone, EncoderAttentionContext, EncoderLayer, ForwardContext, LanguageModel, Mlp, Norm, head_dim,
    select_rows,
};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, Task, TextArchitecture, gguf};

pub(crate) const BERT: TextArchitecture = TextArchitecture {
    name: "bert",
    class: "BertModel",
    capabilities: Capabilities::ENCODER,
    keys: &[&KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS],
        settings: gguf_settings,
        rearrange: gguf::fused::split_attention,
        ..gguf::Mapping::decoder(&["bert"])
    },
    configure: |config| configure(config, 0),
    adapt_tensors: Ok,
    text_config_defaults: None,
};

/// Converters write RoBERTa as BERT, without the position embeddings that are never used.
pub(crate) const ROBERTA: TextArchitecture =
    TextArchitecture { name: "roberta", class: "RobertaModel", configure: configure_roberta, ..BERT };

pub(crate) const XLM_ROBERTA: TextArchitecture =
    TextArchitecture { name: "xlm-roberta", class: "XLMRobertaModel", ..ROBERTA };

const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings
        type_vocab_size layer_norm_eps hidden_act position_embedding_type is_decoder",
    // Google's first configs have most of these keys, and transformers ignores them.
    harmless: "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head
        pooler_type embedding_size",
    fixed: "is_causal=false use_bidirectional_attention=true",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    vocab_size: Dimension,
    hidden_size: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    max_position_embeddings: Dimension,
    type_vocab_size: Dimension,
    layer_norm_eps: f32,
    hidden_act: String,
    position_embedding_type: String,
    is_decoder: bool,
}

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
        "position_embedding_type": "absolute", "is_decoder": false,
    })
}

/// A checked config, and what follows from it.
struct BertLoader {
    config: Config,
    head_dim: usize,
    activation: Activation,
    /// The row of the position embeddings that a text's first token has.
    first_position: usize,
}

/// RoBERTa's positions start after the id of its padding token.
fn configure_roberta(config: &Value) -> Result<Assemble> {
    let pad_token_id = config["pad_token_id"].as_u64().unwrap_or(1);
    configure(config, (pad_token_id as usize).saturating_add(1))
}

fn configure(config: &Value, first_position: usize) -> Result<Assemble> {
    let config: Config = parse(&with_defaults(config, defaults()))?;
    if config.position_embedding_type != "absolute" || config.is_decoder {
        return Err(Error::Unsupported(
            "BERT is supported only as an encoder with absolute positions".into(),
        ));
    }
    let head_dim = head_dim(config.hidden_size.0, config.num_attention_heads.0)?;
    let activation = activation(&config.hidden_act)?;
    if config.max_position_embeddings.0 <= first_position {
        return Err(Error::InvalidModel("it has no positions after that of its padding".into()));
    }
    let loader = BertLoader { config, head_dim, activation, first_position };
    Ok(Box::new(move |root, task| loader.load(root, task)))
}

impl BertLoader {
    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let config = &self.config;
        let hidden_size = config.hidden_size.0;
        let max_positions = config.max_position_embeddings.0;
        let context_length = max_positions - self.first_position;

        let model = root.prefix_containing("embeddings.word_embeddings.weight", "bert");
        let embeddings = model.at("embeddings");
        let layer = |index| self.layer(&model.at("encoder.layer").at(index));
        let bert = Bert {
            word_embeddings: embeddings.linear("word_embeddings", hidden_size, config.vocab_size.0)?,
            position_embeddings: embeddings
                .dense_matrix("position_embeddings.weight", max_positions, hidden_size)?
                .narrow(0, self.first_position, context_length),
            token_type_embeddings: embeddings.dense_matrix(
                "token_type_embeddings.weight",
                config.type_vocab_size.0,
                hidden_size,
            )?,
            embedding_norm: self.norm(&embeddings)?,
            heads: config.num_attention_heads.0,
            head_dim: self.head_dim,
            layers: (0..config.num_hidden_layers.0).map(layer).collect::<Result<_>>()?,
        };
        let head = match task {
            Task::Classify { labels } => classifier(root, &model, hidden_size, labels)?,
            Task::Embed | Task::Generate => Mlp::default(),
        };
        Ok(LanguageModel {
            backbone: Box::new(bert),
            head,
            head_shard: Shard::default(),
            vocab_size: config.vocab_size.0,
            hidden_size,
            context_length,
            is_bidirectional: true,
            long_rope_threshold: usize::MAX,
            logit_soft_cap: None,
        })
    }

    fn layer(&self, weights: &Weights) -> Result<EncoderLayer> {
        let hidden_size = self.config.hidden_size.0;
        let attention = weights.at("attention");
        let qkv = ["query", "key", "value"].map(|name| (name, hidden_size));
        let mlp_names = ["intermediate.dense", "output.dense"];
        let mlp_sizes = [hidden_size, self.config.intermediate_size.0, hidden_size];
        Ok(EncoderLayer {
            qkv: attention.at("self").linears(hidden_size, qkv)?,
            output: attention.linear("output.dense", hidden_size, hidden_size)?,
            attention_scale: None,
            attention_norm: self.norm(&attention.at("output"))?,
            feed_forward: Box::new(Mlp::load(weights, mlp_names, mlp_sizes, self.activation)?),
            feed_forward_norm: self.norm(&weights.at("output"))?,
        })
    }

    fn norm(&self, weights: &Weights) -> Result<Norm> {
        Norm::layer(&weights.at("LayerNorm"), self.config.hidden_size.0, self.config.layer_norm_eps)
    }
}

/// A dense layer with tanh, and then a projection to the labels. BERT calls the first its pooler, and RoBERTa counts both
/// as its classifier.
fn classifier(root: &Weights, model: &Weights, hidden_size: usize, labels: usize) -> Result<Mlp> {
    if root.has("classifier.dense.weight") {
        let sizes = [hidden_size, hidden_size, labels];
        return Mlp::load(&root.at("classifier"), ["dense", "out_proj"], sizes, Activation::Tanh);
    }
    // llama.cpp's converter drops BERT's pooler, and llama.cpp then applies the last layer alone.
    if root.has("classifier.out_proj.weight") {
        return Ok(root.linear("classifier.out_proj", hidden_size, labels)?.into());
    }
    let pooler = model.linear("pooler.dense", hidden_size, hidden_size)?;
    let projection = root.linear("classifier", hidden_size, labels)?;
    Ok(Mlp::default().then(pooler, Some(Activation::Tanh)).then(projection, None))
}

struct Bert {
    word_embeddings: Linear,
    position_embeddings: Tensor<2>,
    /// A row for the first of a pair of texts, and perhaps one for the second.
    token_type_embeddings: Tensor<2>,
    embedding_norm: Norm,
    heads: usize,
    head_dim: usize,
    layers: Vec<EncoderLayer>,
}

impl Bert {
    fn embed(&self, batch: &Batch, backend: &dyn Backend) -> Tensor<2> {
        let has_second_type = self.token_type_embeddings.dims()[0] > 1;
        let mut token_types = Vec::with_capacity(batch.tokens.len());
        for sequence in &batch.sequences {
            let second_start =
                sequence.metadata.second_text_start.filter(|_| has_second_type).unwrap_or(usize::MAX);
            token_types.extend(sequence.positions().map(|position| usize::from(position >= second_start)));
        }
        let x = self.word_embeddings.embed(&batch.tokens)
            + backend.gather(&self.token_type_embeddings, token_types.into_iter())
            + backend.gather(&self.position_embeddings, batch.positions());
        self.embedding_norm.forward(x, backend)
    }
}

impl Backbone for Bert {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let backend = context.backend;
        let mut x = self.embed(context.batch, backend);
        let spans = context.batch.attention_spans(false);
        let mut attention_context = EncoderAttentionContext {
            backend,
            cache: context.cache.kv_cache(0),
            spans: &spans,
            query_spans: None,
            head_dim: self.head_dim,
            params: AttentionParams::for_head_dim(self.head_dim),
            rope_table: None,
        };
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.attend(x.clone(), &mut attention_context) + x;
            // After the last attention block, only the output rows need to go on.
            if index + 1 == self.layers.len() {
                let Some(selected) = select_rows(x, output_rows, backend) else { return Ok(None) };
                x = selected;
            }
            x = layer.attention_norm.forward(x, backend);
            x = layer.feed_forward.forward(x.clone(), backend)? + x;
            x = layer.feed_forward_norm.forward(x, backend);
        }
        Ok(Some(x))
    }

    /// A text is computed in one step, so no keys or values outlive their layer, and all the layers use one cache.
    fn cache_specs(&self) -> Vec<CacheSpec> {
        vec![CacheSpec::Attention { kv_heads: self.heads, head_dim: self.head_dim, window: None }]
    }
}

const GGUF_TENSORS: &NameTable = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("position_embd", "embeddings.position_embeddings"),
    ("token_embd_norm", "embeddings.LayerNorm"),
    ("blk.#.attn_q", "encoder.layer.#.attention.self.query"),
    ("blk.#.attn_k", "encoder.layer.#.attention.self.key"),
    ("blk.#.attn_v", "encoder.layer.#.attention.self.value"),
    ("blk.#.attn_output", "encoder.layer.#.attention.output.dense"),
    ("blk.#.attn_output_norm", "encoder.layer.#.attention.output.LayerNorm"),
    ("blk.#.ffn_up", "encoder.layer.#.intermediate.dense"),
    ("blk.#.ffn_down", "encoder.layer.#.output.dense"),
    ("blk.#.layer_output_norm", "encoder.layer.#.output.LayerNorm"),
    ("cls", "classifier.dense"),
    ("cls.output", "classifier.out_proj"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    config["type_vocab_size"] = json!(gguf::rows_of(keys.file, "token_types.weight"));
}
