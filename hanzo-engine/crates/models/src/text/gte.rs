//! GTE from version 1.5 on: BERT with a rope instead of position embeddings, and with GeGLU.
//!
//! Alibaba publishes it with code of its own, under the `model_type` `new`. transformers calls it `gte`.

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{EncoderLayer, LanguageModel, Mlp, Rope};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bert::BERT;
use crate::config::{parse, with_defaults};
use crate::encoder::{self, Positions, PostNormEncoder, TextEncoderConfig};
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture, gguf};

pub(crate) const GTE: TextArchitecture = TextArchitecture {
    name: "gte",
    class: "GteModel",
    keys: &[&encoder::KEYS, &KEYS],
    gguf: gguf::Mapping::decoder(&[]),
    configure,
    ..BERT
};

pub(crate) const NEW: TextArchitecture = TextArchitecture {
    name: "new",
    class: "NewModel",
    configure: |config| configure(&with_defaults(config, json!({"rope_theta": 10_000}))),
    ..GTE
};

const KEYS: KeySet = KeySet {
    read: "type_vocab_size head_dim rope_theta rope_parameters rope_scaling",
    // The last key acts only with `logn_attention_scale`.
    harmless: "unpad_inputs use_memory_efficient_attention logn_attention_clip1",
    fixed: r#"position_embedding_type="rope" layer_norm_type="layer_norm" pack_qkv=true logn_attention_scale=false"#,
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    type_vocab_size: usize,
    rope_theta: f32,
}

#[derive(Deserialize)]
struct NtkScaling {
    factor: f32,
    rope_theta: Option<f32>,
}

struct Gte {
    encoder: TextEncoderConfig,
    type_vocab_size: usize,
    rope: Rope,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "max_position_embeddings": 8192, "type_vocab_size": 1, "layer_norm_eps": 1e-12, "hidden_act": "gelu",
        "rope_theta": 160_000,
    });
    let config = with_defaults(config, defaults);
    let Config { type_vocab_size, rope_theta } = parse(&config)?;
    let encoder = TextEncoderConfig::new(&config)?;
    let rope_key = if config["rope_scaling"].is_null() { "rope_parameters" } else { "rope_scaling" };
    let rope = rope(&encoder, &config[rope_key], rope_theta)?;
    let model = Gte { encoder, type_vocab_size, rope };
    Ok(Box::new(move |root, task| model.load(root, task)))
}

/// The fixed NTK scaling of Alibaba's code multiplies the base by its factor, and divides each frequency by
/// `factor ^ (2 / head_dim)`. It applies to texts of any length.
fn rope(encoder: &TextEncoderConfig, parameters: &Value, theta: f32) -> Result<Rope> {
    if parameters["type"] != "ntk" && parameters["rope_type"] != "ntk" {
        return encoder.rope(parameters, theta);
    }
    let NtkScaling { factor, rope_theta } = parse(parameters)?;
    let divisor = factor.powf(2.0 / encoder.heads.head_dim as f32);
    encoder.rope(&json!({"rope_type": "linear", "factor": divisor}), rope_theta.unwrap_or(theta) * factor)
}

impl Gte {
    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let encoder = &self.encoder;
        let model = root.prefix_containing("embeddings.word_embeddings.weight", "new");
        let embeddings = model.at("embeddings");
        let backbone = PostNormEncoder {
            word_embeddings: encoder.word_embeddings(&embeddings)?,
            position_embeddings: None,
            token_type_embeddings: encoder.token_type_embeddings(&embeddings, self.type_vocab_size)?,
            embedding_norm: encoder.norm(&embeddings, "LayerNorm")?,
            heads: encoder.heads,
            positions: Positions::Rotary(self.rope.clone()),
            layers: encoder.layers(&model.at("encoder.layer"), |layer| self.layer(layer))?,
        };
        let head = match task {
            Task::Classify { labels } => encoder.pooler_and_classifier(root, &model, labels)?,
            Task::Embed | Task::Generate => Mlp::default(),
        };
        Ok(encoder.language_model(backbone, head))
    }

    fn layer(&self, weights: &Weights) -> Result<EncoderLayer> {
        let encoder = &self.encoder;
        let hidden_size = encoder.hidden_size;
        let attention = weights.at("attention");
        let [up, gate] = RowSlice::split("up_gate_proj", 1, [encoder.intermediate_size; 2]);
        Ok(EncoderLayer {
            qkv: attention.linear_slices(hidden_size, RowSlice::split("qkv_proj", 1, [hidden_size; 3]))?,
            output: attention.linear("o_proj", hidden_size, hidden_size)?,
            attention_scale: None,
            attention_norm: encoder.norm(weights, "attn_ln")?,
            feed_forward: encoder.gated_mlp(&weights.at("mlp"), [gate, up], "down_proj")?,
            feed_forward_norm: encoder.norm(weights, "mlp_ln")?,
        })
    }
}
