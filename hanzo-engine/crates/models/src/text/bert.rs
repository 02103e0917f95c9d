//! BERT, and RoBERTa and XLM-R, which differ only in where their positions start.

use burn::tensor::Tensor;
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
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, Task, TextArchitecture, gguf};

pub(crate) const BERT: TextArchitecture = TextArchitecture {
    name: "bert",
    class: "BertModel",
    capabilities: Capabilities::ENCODER,
    keys: &[&KEYS],
    gguf: gguf::Mapping {
        tensors: &[&GGUF_TENSORS],
        settings: gguf_settings,
        rearrange: gguf::fused::split_attention,
        ..gguf::Mapping::decoder(&["bert"])
    },
    configure: |config| configure(config, 0),
    adapt: Ok,
};

pub(crate) const ROBERTA: TextArchitecture = TextArchitecture {
    name: "roberta",
    class: "RobertaModel",
    capabilities: Capabilities::ENCODER,
    keys: BERT.keys,
    // Converters write it as BERT, without the positions that are never used.
    gguf: BERT.gguf,
    configure: |config| {
        configure(config, usize::from(config["pad_token_id"].as_u64().unwrap_or(1) as u16) + 1)
    },
    adapt: Ok,
};

pub(crate) const XLM_ROBERTA: TextArchitecture = TextArchitecture {
    name: "xlm-roberta",
    class: "XLMRobertaModel",
    capabilities: Capabilities::ENCODER,
    ..ROBERTA
};

const KEYS: KeySet = KeySet {
    read: "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads max_position_embeddings
        type_vocab_size layer_norm_eps hidden_act position_embedding_type is_decoder",
    // Google's first configs have most of these, and transformers ignores them.
    harmless: "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head
        pooler_type embedding_size",
    fixed: "is_causal=false use_bidirectional_attention=true",
    ..KeySet::NONE
};

const GGUF_TENSORS: [(&str, &str); 14] = [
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

struct Bert {
    words: Linear,
    positions: Tensor<2>,
    /// A row for the first of a pair of texts, and perhaps one for the second.
    segments: Tensor<2>,
    norm: Norm,
    heads: usize,
    head_dim: usize,
    layers: Vec<EncoderLayer>,
}

fn configure(config: &Value, first_position: usize) -> Result<Assemble> {
    let defaults = json!({
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
        "position_embedding_type": "absolute", "is_decoder": false,
    });
    let config: Config = parse(&with_defaults(config, defaults))?;
    if config.position_embedding_type != "absolute" || config.is_decoder {
        return Err(Error::Unsupported(
            "BERT is supported only as an encoder with absolute positions".into(),
        ));
    }
    let (width, heads, positions) =
        (config.hidden_size.0, config.num_attention_heads.0, config.max_position_embeddings.0);
    let (head_dim, activation) = (head_dim(width, heads)?, activation(&config.hidden_act)?);
    if positions <= first_position {
        return Err(Error::InvalidModel("it has no positions after that of its padding".into()));
    }
    Ok(Box::new(move |root, task| {
        let model = root.prefix_containing("embeddings.word_embeddings.weight", "bert");
        let norm = |weights: Weights| Norm::layer(&weights.at("LayerNorm"), width, config.layer_norm_eps);
        let layer = |index| {
            let weights = model.at("encoder.layer").at(index);
            let (attention, widths) = (weights.at("attention"), [width, config.intermediate_size.0, width]);
            Ok(EncoderLayer {
                attention_scale: None,
                qkv: attention
                    .at("self")
                    .linears(width, ["query", "key", "value"].map(|name| (name, width)))?,
                output: attention.linear("output.dense", width, width)?,
                attention_norm: norm(attention.at("output"))?,
                feed_forward: Box::new(Mlp::load(
                    &weights,
                    ["intermediate.dense", "output.dense"],
                    widths,
                    activation,
                )?),
                feed_forward_norm: norm(weights.at("output"))?,
            })
        };
        let (embeddings, context_length) = (model.at("embeddings"), positions - first_position);
        let bert = Bert {
            words: embeddings.linear("word_embeddings", width, config.vocab_size.0)?,
            positions: embeddings.dense_matrix("position_embeddings.weight", positions, width)?.narrow(
                0,
                first_position,
                context_length,
            ),
            segments: embeddings.dense_matrix(
                "token_type_embeddings.weight",
                config.type_vocab_size.0,
                width,
            )?,
            norm: norm(embeddings)?,
            heads,
            head_dim,
            layers: (0..config.num_hidden_layers.0).map(layer).collect::<Result<_>>()?,
        };
        let head = match task {
            Task::Classify { labels } => classifier(root, &model, width, labels)?,
            Task::Embed | Task::Generate => Mlp::default(),
        };
        let vocab_size = config.vocab_size.0;
        Ok(LanguageModel {
            head_shard: Shard::default(),
            backbone: Box::new(bert),
            head,
            vocab_size,
            hidden_size: width,
            context_length,
            is_bidirectional: true,
            long_rope_threshold: usize::MAX,
            logit_soft_cap: None,
            prevents_cuda_graph: false,
        })
    }))
}

/// The same two layers, which BERT and RoBERTa name differently.
fn classifier(root: &Weights, model: &Weights, width: usize, labels: usize) -> Result<Mlp> {
    if root.has("classifier.dense.weight") {
        return Mlp::load(
            &root.at("classifier"),
            ["dense", "out_proj"],
            [width, width, labels],
            Activation::Tanh,
        );
    }
    // llama.cpp's converter drops BERT's pooler, and llama.cpp then applies the last layer alone.
    if root.has("classifier.out_proj.weight") {
        return Ok(root.linear("classifier.out_proj", width, labels)?.into());
    }
    let pooler = Mlp::default().then(model.linear("pooler.dense", width, width)?, Some(Activation::Tanh));
    Ok(pooler.then(root.linear("classifier", width, labels)?, None))
}

impl Backbone for Bert {
    fn state_kinds(&self) -> Vec<CacheSpec> {
        vec![CacheSpec::Attention { kv_heads: self.heads, head_dim: self.head_dim, window: None }]
    }

    fn forward(&self, rows: &[usize], pass: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let (backend, step) = (pass.backend, pass.batch);
        let has_second = self.segments.dims()[0] > 1;
        let segments = step.sequences.iter().flat_map(|span| {
            span.positions().map(|position| {
                usize::from(
                    has_second && span.metadata.second_text_start.is_some_and(|start| position >= start),
                )
            })
        });
        let x = self.words.embed(&step.tokens)
            + backend.gather(&self.segments, segments)
            + backend.gather(&self.positions, step.positions());
        let mut x = self.norm.forward(x, backend);
        let spans = step.attention_spans(false);
        let mut view = EncoderAttentionContext {
            query_spans: None,
            scoring: AttentionParams::for_head_dim(self.head_dim),
            backend,
            cache: pass.cache.kv_cache(0),
            spans: &spans,
            head_dim: self.head_dim,
            rope_table: None,
        };
        for (index, layer) in self.layers.iter().enumerate() {
            x = layer.attend(x.clone(), &mut view) + x;
            if index + 1 == self.layers.len() {
                let Some(wanted) = select_rows(x, rows, backend) else { return Ok(None) };
                x = wanted;
            }
            x = layer.attention_norm.forward(x, backend);
            x = layer.feed_forward_norm.forward(layer.feed_forward.forward(x.clone(), backend)? + x, backend);
        }
        Ok(Some(x))
    }
}

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    config["type_vocab_size"] = json!(gguf::rows_of(keys.file, "token_types.weight"));
}
