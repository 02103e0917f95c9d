//! Nomic BERT: BERT with a rope instead of position embeddings, and with SwiGLU.
//!
//! Its configs have the keys of Nomic's own code, which are GPT-2's, or transformers' keys, or both.

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::{RowSlice, Weights};
use hanzo_engine_layers::{EncoderLayer, LanguageModel, Mlp, Rope};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bert::BERT;
use crate::config::{parse, with_defaults};
use crate::encoder::{self, Positions, PostNormEncoder, TextEncoderConfig, with_bert_names};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "nomic_bert",
    class: "NomicBertModel",
    keys: &[&encoder::KEYS, &KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["nomic-bert"])
    },
    configure,
    ..BERT
};

const KEYS: KeySet = KeySet {
    read: "type_vocab_size head_dim rope_theta rope_parameters rope_scaling n_embd n_inner n_layer n_head n_positions
        layer_norm_epsilon max_trained_positions rotary_emb_base",
    // The tensors show the biases. The rope is scaled only beyond `max_trained_positions`, which is never passed. The
    // other keys choose kernels, or belong to heads and experts that are not loaded.
    harmless: "qkv_proj_bias mlp_fc1_bias mlp_fc2_bias rotary_scaling_factor dense_seq_output fused_bias_fc
        pad_vocab_size_multiple parallel_block_tied_norm reorder_and_upcast_attn use_xentropy add_pooling_layer
        summary_activation summary_proj_to_labels summary_type summary_use_proj expert_choice_router ffn_div moe_impl
        moe_normalize_expert_weights moe_top_k num_experts num_shared_experts shared_expert_hidden_size",
    fixed: r#"activation_function="swiglu" causal=false prenorm=false parallel_block=false use_rms_norm=false norm_mlp=false
        rotary_emb_fraction=1 rotary_emb_interleaved=false rotary_head_dim=false scale_attn_weights=true
        scale_attn_by_inverse_layer_idx=false moe_every_n_layers=0"#,
    ..KeySet::NONE
};

const CONFIG_NAMES: &NameTable = &[
    ("n_embd", "hidden_size"),
    ("n_inner", "intermediate_size"),
    ("n_layer", "num_hidden_layers"),
    ("n_head", "num_attention_heads"),
    ("layer_norm_epsilon", "layer_norm_eps"),
    ("max_trained_positions", "max_position_embeddings"),
    ("rotary_emb_base", "rope_theta"),
    ("rope_scaling", "rope_parameters"),
];

const TRAINED_POSITIONS: u64 = 2048;

#[derive(Deserialize)]
struct Config {
    type_vocab_size: usize,
    rope_theta: f32,
}

struct NomicBert {
    encoder: TextEncoderConfig,
    type_vocab_size: usize,
    rope: Rope,
}

fn configure(config: &Value) -> Result<Assemble> {
    let positions =
        config["n_positions"].as_u64().map_or(TRAINED_POSITIONS, |stated| stated.min(TRAINED_POSITIONS));
    let defaults = json!({
        "max_position_embeddings": positions, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "silu",
        "rope_theta": 1000,
    });
    let config = with_defaults(&with_bert_names(config, CONFIG_NAMES), defaults);
    let Config { type_vocab_size, rope_theta } = parse(&config)?;
    let encoder = TextEncoderConfig::new(&config)?;
    let rope = encoder.rope(&config["rope_parameters"], rope_theta)?;
    let model = NomicBert { encoder, type_vocab_size, rope };
    Ok(Box::new(move |root, task| model.load(root, task)))
}

impl NomicBert {
    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let encoder = &self.encoder;
        let model = root.prefix_containing("embeddings.word_embeddings.weight", "nomic_bert");
        let embeddings = model.at("embeddings");
        let backbone = PostNormEncoder {
            word_embeddings: encoder.word_embeddings(&embeddings)?,
            position_embeddings: None,
            token_type_embeddings: encoder.token_type_embeddings(&embeddings, self.type_vocab_size)?,
            embedding_norm: encoder.norm(&model, "emb_ln")?,
            heads: encoder.heads,
            positions: Positions::Rotary(self.rope.clone()),
            layers: encoder.layers(&model.at("encoder.layers"), |layer| self.layer(layer))?,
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
        let attention = weights.at("attn");
        let gate_up = ["fc12", "fc11"].map(|name| RowSlice::whole(name, encoder.intermediate_size));
        Ok(EncoderLayer {
            qkv: attention.linear_slices(hidden_size, RowSlice::split("Wqkv", 1, [hidden_size; 3]))?,
            output: attention.linear("out_proj", hidden_size, hidden_size)?,
            attention_scale: None,
            attention_norm: encoder.norm(weights, "norm1")?,
            feed_forward: encoder.gated_mlp(&weights.at("mlp"), gate_up, "fc2")?,
            feed_forward_norm: encoder.norm(weights, "norm2")?,
        })
    }
}

const GGUF_TENSORS: &NameTable = &[
    ("token_embd", "embeddings.word_embeddings"),
    ("token_types", "embeddings.token_type_embeddings"),
    ("token_embd_norm", "emb_ln"),
    ("blk.#.attn_qkv", "encoder.layers.#.attn.Wqkv"),
    ("blk.#.attn_output", "encoder.layers.#.attn.out_proj"),
    ("blk.#.attn_output_norm", "encoder.layers.#.norm1"),
    ("blk.#.ffn_up", "encoder.layers.#.mlp.fc11"),
    ("blk.#.ffn_gate", "encoder.layers.#.mlp.fc12"),
    ("blk.#.ffn_down", "encoder.layers.#.mlp.fc2"),
    ("blk.#.layer_output_norm", "encoder.layers.#.norm2"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    config["type_vocab_size"] = json!(gguf::rows_of(keys.file, "token_types.weight").unwrap_or(0));
}
