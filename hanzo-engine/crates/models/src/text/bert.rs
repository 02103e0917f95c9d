//! BERT: an encoder with learned position and token type embeddings, and a layer norm after each block. RoBERTa and XLM-R
//! differ only in where their positions start.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{EncoderLayer, LanguageModel, Mlp};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{parse, with_defaults};
use crate::encoder::{self, Positions, PostNormEncoder, TextEncoderConfig};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, Task, TextArchitecture, gguf};

pub(crate) const BERT: TextArchitecture = TextArchitecture {
    name: "bert",
    class: "BertModel",
    capabilities: Capabilities::ENCODER,
    keys: &[&encoder::KEYS, &KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS],
        settings: gguf_settings,
        rearrange: gguf::fused::split_attention,
        ..gguf::Mapping::decoder(&["bert"])
    },
    configure: |config| configure(config, 0),
    adapt_tensors: Ok,
    text_config_defaults: None,
    mtp_head: None,
    configure_draft_head: None,
};

/// Converters write RoBERTa as BERT, without the position embeddings that are never used.
pub(crate) const ROBERTA: TextArchitecture =
    TextArchitecture { name: "roberta", class: "RobertaModel", configure: configure_roberta, ..BERT };

pub(crate) const XLM_ROBERTA: TextArchitecture =
    TextArchitecture { name: "xlm-roberta", class: "XLMRobertaModel", ..ROBERTA };

const KEYS: KeySet = KeySet {
    read: "type_vocab_size position_embedding_type is_decoder",
    // Google's first configs have most of these keys, and transformers ignores them.
    harmless:
        "directionality pooler_fc_size pooler_num_attention_heads pooler_num_fc_layers pooler_size_per_head
        pooler_type embedding_size",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    type_vocab_size: usize,
    position_embedding_type: String,
    is_decoder: bool,
    /// This key is not transformers'. It is set for a GGUF file that holds DistilBERT.
    is_distilbert: bool,
}

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
        "position_embedding_type": "absolute", "is_decoder": false, "is_distilbert": false,
    })
}

struct Bert {
    encoder: TextEncoderConfig,
    config: Config,
}

/// RoBERTa's positions start after the id of its padding token.
fn configure_roberta(config: &Value) -> Result<Assemble> {
    let pad_token_id = config["pad_token_id"].as_u64().unwrap_or(1);
    configure(config, (pad_token_id as usize).saturating_add(1))
}

fn configure(config: &Value, first_position: usize) -> Result<Assemble> {
    let config = with_defaults(config, defaults());
    let encoder = TextEncoderConfig::new(&config)?.starting_at(first_position)?;
    let config: Config = parse(&config)?;
    if config.position_embedding_type != "absolute" || config.is_decoder {
        return Err(Error::Unsupported(
            "BERT is supported only as an encoder with absolute positions".into(),
        ));
    }
    let model = Bert { encoder, config };
    Ok(Box::new(move |root, task| model.load(root, task)))
}

impl Bert {
    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let encoder = &self.encoder;
        let model = root.prefix_containing("embeddings.word_embeddings.weight", "bert");
        let embeddings = model.at("embeddings");
        let backbone = PostNormEncoder {
            word_embeddings: encoder.word_embeddings(&embeddings)?,
            position_embeddings: Some(encoder.position_embeddings(&embeddings)?),
            token_type_embeddings: encoder.token_type_embeddings(&embeddings, self.config.type_vocab_size)?,
            embedding_norm: encoder.norm(&embeddings, "LayerNorm")?,
            heads: encoder.heads,
            positions: Positions::InEmbeddings,
            layers: encoder.layers(&model.at("encoder.layer"), |layer| self.layer(layer))?,
        };
        let head = match task {
            Task::Classify { labels } => self.classifier(root, &model, labels)?,
            Task::Embed | Task::Generate => Mlp::default(),
        };
        Ok(encoder.language_model(backbone, head))
    }

    fn layer(&self, weights: &Weights) -> Result<EncoderLayer> {
        let encoder = &self.encoder;
        let hidden_size = encoder.hidden_size;
        let attention = weights.at("attention");
        let qkv = ["query", "key", "value"].map(|name| (name, hidden_size));
        Ok(EncoderLayer {
            qkv: attention.at("self").linears(hidden_size, qkv)?,
            output: attention.linear("output.dense", hidden_size, hidden_size)?,
            attention_scale: None,
            attention_norm: encoder.norm(&attention, "output.LayerNorm")?,
            feed_forward: encoder.mlp(weights, ["intermediate.dense", "output.dense"])?,
            feed_forward_norm: encoder.norm(weights, "output.LayerNorm")?,
        })
    }

    /// A dense layer with an activation, and then a projection to the labels. BERT calls the first its pooler, and
    /// RoBERTa counts both as its classifier.
    fn classifier(&self, root: &Weights, model: &Weights, labels: usize) -> Result<Mlp> {
        let hidden_size = self.encoder.hidden_size;
        if root.has("classifier.dense.weight") {
            let activation = if self.config.is_distilbert { Activation::Relu } else { Activation::Tanh };
            let sizes = [hidden_size, hidden_size, labels];
            return Mlp::load(&root.at("classifier"), ["dense", "out_proj"], sizes, activation);
        }
        // llama.cpp's converter drops BERT's pooler, and llama.cpp then applies the last layer alone.
        if root.has("classifier.out_proj.weight") {
            return Ok(root.linear("classifier.out_proj", hidden_size, labels)?.into());
        }
        self.encoder.pooler_and_classifier(root, model, labels)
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

/// The converter writes DistilBERT as BERT too. It is the only one of them that has no token types.
fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    let token_types = gguf::rows_of(keys.file, "token_types.weight");
    config["type_vocab_size"] = json!(token_types.unwrap_or(0));
    config["is_distilbert"] = json!(token_types.is_none());
}
