//! DistilBERT: BERT with no token types, with ReLU in its classifier, and with names of its own.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{EncoderLayer, LanguageModel, Mlp};
use serde_json::{Value, json};

use super::bert::BERT;
use crate::config::with_defaults;
use crate::encoder::{self, Positions, PostNormEncoder, TextEncoderConfig, with_bert_names};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture, gguf};

/// The converter writes it as BERT, whose entry loads those files.
pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "distilbert",
    class: "DistilBertModel",
    keys: &[&encoder::KEYS, &KEYS],
    gguf: gguf::Mapping { tensors: &[GGUF_TENSORS], ..BERT.gguf },
    configure,
    adapt_tensors,
    ..BERT
};

const KEYS: KeySet = KeySet {
    read: "dim hidden_dim n_layers n_heads activation",
    // A sinusoidal table is stored as a learned one is.
    harmless: "sinusoidal_pos_embds tie_weights_",
    ..KeySet::NONE
};

const CONFIG_NAMES: &NameTable = &[
    ("dim", "hidden_size"),
    ("hidden_dim", "intermediate_size"),
    ("n_layers", "num_hidden_layers"),
    ("n_heads", "num_attention_heads"),
    ("activation", "hidden_act"),
];

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({"max_position_embeddings": 512, "hidden_act": "gelu"});
    let mut config = with_defaults(&with_bert_names(config, CONFIG_NAMES), defaults);
    // transformers uses this whatever the config says.
    config["layer_norm_eps"] = json!(1e-12);
    let encoder = TextEncoderConfig::new(&config)?;
    Ok(Box::new(move |root, task| load(&encoder, root, task)))
}

fn load(encoder: &TextEncoderConfig, root: &Weights, task: Task) -> Result<LanguageModel> {
    let model = root.prefix_containing("embeddings.word_embeddings.weight", "distilbert");
    let embeddings = model.at("embeddings");
    let backbone = PostNormEncoder {
        word_embeddings: encoder.word_embeddings(&embeddings)?,
        position_embeddings: Some(encoder.position_embeddings(&embeddings)?),
        token_type_embeddings: None,
        embedding_norm: encoder.norm(&embeddings, "LayerNorm")?,
        heads: encoder.heads,
        positions: Positions::InEmbeddings,
        layers: encoder.layers(&model.at("transformer.layer"), |weights| layer(encoder, weights))?,
    };
    let head = match task {
        Task::Classify { labels } => {
            let sizes = [encoder.hidden_size, encoder.hidden_size, labels];
            Mlp::load(root, ["pre_classifier", "classifier"], sizes, Activation::Relu)?
        }
        Task::Embed | Task::Generate => Mlp::default(),
    };
    Ok(encoder.language_model(backbone, head))
}

fn layer(encoder: &TextEncoderConfig, weights: &Weights) -> Result<EncoderLayer> {
    let hidden_size = encoder.hidden_size;
    let attention = weights.at("attention");
    Ok(EncoderLayer {
        qkv: attention.linears(hidden_size, ["q_lin", "k_lin", "v_lin"].map(|name| (name, hidden_size)))?,
        output: attention.linear("out_lin", hidden_size, hidden_size)?,
        attention_scale: None,
        attention_norm: encoder.norm(weights, "sa_layer_norm")?,
        feed_forward: encoder.mlp(&weights.at("ffn"), ["lin1", "lin2"])?,
        feed_forward_norm: encoder.norm(weights, "output_layer_norm")?,
    })
}

/// Drops the head that predicts masked tokens.
fn adapt_tensors(mut tensors: Tensors) -> Result<Tensors> {
    tensors.retain(|name, _| !name.starts_with("vocab_"));
    Ok(tensors)
}

/// The matrices, which llama.cpp's importance matrices and adapters name.
const GGUF_TENSORS: &NameTable = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("blk.#.attn_q", "transformer.layer.#.attention.q_lin"),
    ("blk.#.attn_k", "transformer.layer.#.attention.k_lin"),
    ("blk.#.attn_v", "transformer.layer.#.attention.v_lin"),
    ("blk.#.attn_output", "transformer.layer.#.attention.out_lin"),
    ("blk.#.ffn_up", "transformer.layer.#.ffn.lin1"),
    ("blk.#.ffn_down", "transformer.layer.#.ffn.lin2"),
    ("cls", "pre_classifier"),
    ("cls.output", "classifier"),
];
