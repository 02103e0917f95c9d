//! MPNet: RoBERTa with no token types, and with T5's relative position bias, which all its layers share.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{EncoderLayer, LanguageModel, Mlp, relative_position_bucket};
use serde_json::{Value, json};

use super::bert::BERT;
use crate::config::with_defaults;
use crate::encoder::{self, Positions, PostNormEncoder, TextEncoderConfig};
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "mpnet",
    class: "MPNetModel",
    keys: &[&encoder::KEYS, &KEYS],
    gguf: gguf::Mapping::decoder(&[]),
    configure,
    ..BERT
};

const KEYS: KeySet = KeySet { fixed: "relative_attention_num_buckets=32", ..KeySet::NONE };

// transformers uses these whatever the config says.
const BUCKETS: usize = 32;
const MAX_DISTANCE: usize = 128;
const FIRST_POSITION: usize = 2;

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({"max_position_embeddings": 512, "layer_norm_eps": 1e-12, "hidden_act": "gelu"});
    let encoder = TextEncoderConfig::new(&with_defaults(config, defaults))?.starting_at(FIRST_POSITION)?;
    Ok(Box::new(move |root, task| load(&encoder, root, task)))
}

fn load(encoder: &TextEncoderConfig, root: &Weights, task: Task) -> Result<LanguageModel> {
    let model = root.prefix_containing("embeddings.word_embeddings.weight", "mpnet");
    let embeddings = model.at("embeddings");
    let bias_table =
        model.dense_matrix("encoder.relative_attention_bias.weight", BUCKETS, encoder.heads.query_heads)?;
    let backbone = PostNormEncoder {
        word_embeddings: encoder.word_embeddings(&embeddings)?,
        position_embeddings: Some(encoder.position_embeddings(&embeddings)?),
        token_type_embeddings: None,
        embedding_norm: encoder.norm(&embeddings, "LayerNorm")?,
        heads: encoder.heads,
        positions: Positions::RelativeBias {
            table: Box::new(bias_table),
            bucket: |offset| relative_position_bucket(offset, BUCKETS, MAX_DISTANCE),
        },
        layers: encoder.layers(&model.at("encoder.layer"), |weights| layer(encoder, weights))?,
    };
    let head = match task {
        Task::Classify { labels } => {
            let sizes = [encoder.hidden_size, encoder.hidden_size, labels];
            Mlp::load(&root.at("classifier"), ["dense", "out_proj"], sizes, Activation::Tanh)?
        }
        Task::Embed | Task::Generate => Mlp::default(),
    };
    Ok(encoder.language_model(backbone, head))
}

fn layer(encoder: &TextEncoderConfig, weights: &Weights) -> Result<EncoderLayer> {
    let hidden_size = encoder.hidden_size;
    let attention = weights.at("attention.attn");
    Ok(EncoderLayer {
        qkv: attention.linears(hidden_size, ["q", "k", "v"].map(|name| (name, hidden_size)))?,
        output: attention.linear("o", hidden_size, hidden_size)?,
        attention_scale: None,
        attention_norm: encoder.norm(weights, "attention.LayerNorm")?,
        feed_forward: encoder.mlp(weights, ["intermediate.dense", "output.dense"])?,
        feed_forward_norm: encoder.norm(weights, "output.LayerNorm")?,
    })
}
