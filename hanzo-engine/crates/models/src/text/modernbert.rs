//! ModernBERT: a pre-norm encoder with GeGLU, in which most layers attend only to nearby tokens. Those layers and the
//! others each have a rope of their own.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, RowSlice, Weights};
use hanzo_engine_layers::{
    Backbone, EncoderAttentionContext, EncoderLayer, ForwardContext, Heads, LanguageModel, Mlp, Norm, Rope,
    select_rows,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bert::BERT;
use super::gemma::ROPE_KEYS;
use crate::config::{Dimension, activation, parse, with_defaults, with_nullable_defaults};
use crate::decoder::LayerTypes;
use crate::encoder::{self, TextEncoderConfig, shared_cache};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture, gguf};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "modernbert",
    class: "ModernBertModel",
    keys: &[&encoder::KEYS, &KEYS, &ROPE_KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS],
        settings: gguf_settings,
        rearrange: |_, tensors| drop_unused_head(tensors, "cls.output.weight", "cls."),
        ..gguf::Mapping::decoder(&["modern-bert"])
    },
    configure,
    adapt_tensors,
    ..BERT
};

const KEYS: KeySet = KeySet {
    read: "hidden_activation norm_eps local_attention global_attn_every_n_layers global_rope_theta local_rope_theta
        rope_parameters rope_scaling classifier_activation",
    // The tensors show the biases. transformers ignores `position_embedding_type`, and the rest concern training.
    harmless: "attention_bias mlp_bias norm_bias classifier_bias decoder_bias position_embedding_type reference_compile
        repad_logits_with_grad sparse_prediction sparse_pred_ignore_index",
    // The pooling config reads `classifier_pooling`.
    fixed: r#"classifier_pooling="cls"|"mean" causal_mask=false"#,
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    /// The width of a local layer's window. A token sees half of it on either side.
    local_attention: Dimension,
    global_attn_every_n_layers: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    global_rope_theta: f32,
    /// If it is null, the local layers have the global layers' base.
    local_rope_theta: Option<f32>,
    classifier_activation: String,
}

fn defaults() -> Value {
    json!({
        "max_position_embeddings": 8192, "hidden_activation": "gelu", "norm_eps": 1e-5, "local_attention": 128,
        "global_attn_every_n_layers": 3, "global_rope_theta": 160_000, "classifier_activation": "gelu",
    })
}

/// A checked config, and what follows from it.
struct Loader {
    encoder: TextEncoderConfig,
    config: Config,
    global_rope: Rope,
    local_rope: Rope,
    classifier_activation: Activation,
}

fn configure(config: &Value) -> Result<Assemble> {
    let config = with_nullable_defaults(config, json!({"local_rope_theta": 10_000}));
    let mut settings = with_defaults(&config, defaults());
    settings["hidden_act"] = settings["hidden_activation"].clone();
    settings["layer_norm_eps"] = settings["norm_eps"].clone();
    let encoder = TextEncoderConfig::new(&settings)?;
    let config: Config = parse(&settings)?;

    // An older config's `rope_scaling` applies to both types of layer.
    let rope = |layer_type: &str, theta| {
        let own = with_defaults(&settings["rope_parameters"][layer_type], json!({}));
        encoder.rope(&with_defaults(&settings["rope_scaling"], own), theta)
    };
    let global_rope = rope("full_attention", config.global_rope_theta)?;
    let local_rope = rope("sliding_attention", config.local_rope_theta.unwrap_or(config.global_rope_theta))?;
    let classifier_activation = match config.classifier_activation.as_str() {
        "tanh" => Activation::Tanh,
        name => activation(name)?,
    };
    let loader = Loader { encoder, config, global_rope, local_rope, classifier_activation };
    Ok(Box::new(move |root, task| loader.load(root, task)))
}

impl Loader {
    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        let encoder = &self.encoder;
        let model = root.prefix_containing("embeddings.tok_embeddings.weight", "model");
        let backbone = ModernBert {
            embeddings: model.linear("embeddings.tok_embeddings", encoder.hidden_size, encoder.vocab_size)?,
            layers: (0..encoder.num_layers).map(|index| self.layer(&model, index)).collect::<Result<_>>()?,
            final_norm: self.norm(&model.at("final_norm"))?,
            heads: encoder.heads,
            global_rope: self.global_rope.clone(),
            local_rope: self.local_rope.clone(),
            local_radius: self.config.local_attention.0 / 2,
        };
        let head = match task {
            Task::Classify { labels } => self.classifier(root, labels)?,
            Task::Embed | Task::Generate => Mlp::default(),
        };
        Ok(encoder.language_model(backbone, head))
    }

    fn layer(&self, model: &Weights, index: usize) -> Result<Layer> {
        let hidden_size = self.encoder.hidden_size;
        let weights = model.at("layers").at(index);
        let attention = weights.at("attn");
        let attention_norm = if index == 0 { model.at("embeddings.norm") } else { weights.at("attn_norm") };
        let gate_up = RowSlice::split("Wi", 1, [self.encoder.intermediate_size; 2]);
        let blocks = EncoderLayer {
            attention_norm: self.norm(&attention_norm)?,
            qkv: attention.linear_slices(hidden_size, RowSlice::split("Wqkv", 1, [hidden_size; 3]))?,
            output: attention.linear("Wo", hidden_size, hidden_size)?,
            attention_scale: None,
            feed_forward_norm: self.norm(&weights.at("mlp_norm"))?,
            feed_forward: self.encoder.gated_mlp(&weights.at("mlp"), gate_up, "Wo")?,
        };
        let is_local_by_period = !index.is_multiple_of(self.config.global_attn_every_n_layers.0);
        Ok(Layer {
            blocks,
            is_local: self.config.layer_types.is_sliding(index).unwrap_or(is_local_by_period),
        })
    }

    fn classifier(&self, root: &Weights, labels: usize) -> Result<Mlp> {
        let hidden_size = self.encoder.hidden_size;
        let dense = root.linear("head.dense", hidden_size, hidden_size)?;
        let norm = self.norm(&root.at("head.norm"))?;
        let projection = root.linear("classifier", hidden_size, labels)?;
        Ok(Mlp::default().then(dense, Some(self.classifier_activation)).then_normalized(norm, projection))
    }

    fn norm(&self, weights: &Weights) -> Result<Norm> {
        let load = if weights.has("bias") { Norm::layer } else { Norm::layer_without_bias };
        load(weights, self.encoder.hidden_size, self.encoder.norm_eps)
    }
}

struct ModernBert {
    embeddings: Linear,
    /// The first layer has no norm before its attention. It holds that of the embeddings in its place.
    layers: Vec<Layer>,
    final_norm: Norm,
    heads: Heads,
    global_rope: Rope,
    local_rope: Rope,
    /// How many positions a token sees on either side in a local layer.
    local_radius: usize,
}

struct Layer {
    blocks: EncoderLayer,
    is_local: bool,
}

impl Backbone for ModernBert {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let backend = context.backend;
        let batch = context.batch;
        let [global_table, local_table] = [&self.global_rope, &self.local_rope]
            .map(|rope| backend.upload(rope.table(batch), rope.rotary_dim()));
        let global_params = AttentionParams::for_head_dim(self.heads.head_dim);
        let local_params = AttentionParams { window: Some(self.local_radius + 1), ..global_params };
        let global_spans = batch.attention_spans(false);
        let mut local_spans = global_spans.clone();
        for span in &mut local_spans {
            span.lookahead = self.local_radius;
        }

        let mut x = self.embeddings.embed(&batch.tokens);
        for (index, &Layer { ref blocks, is_local }) in self.layers.iter().enumerate() {
            let mut attention_context = EncoderAttentionContext {
                backend,
                cache: context.cache.kv_cache(0),
                spans: if is_local { &local_spans } else { &global_spans },
                query_spans: None,
                head_dim: self.heads.head_dim,
                params: if is_local { local_params } else { global_params },
                rope_table: Some(if is_local { &local_table } else { &global_table }),
            };
            let normalized = blocks.attention_norm.forward(x.clone(), backend);
            let residual = if index == 0 { normalized.clone() } else { x };
            x = blocks.attend(normalized, &mut attention_context) + residual;
            // After the last attention block, only the output rows need to go on.
            if index + 1 == self.layers.len() {
                let Some(selected) = select_rows(x, output_rows, backend) else { return Ok(None) };
                x = selected;
            }
            let normalized = blocks.feed_forward_norm.forward(x.clone(), backend);
            x = blocks.feed_forward.forward(normalized, backend)? + x;
        }
        Ok(Some(self.final_norm.forward(x, backend)))
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        vec![shared_cache(self.heads)]
    }
}

/// Drops the head that predicts masked tokens.
fn adapt_tensors(mut tensors: Tensors) -> Result<Tensors> {
    tensors.retain(|name, _| !name.starts_with("decoder."));
    drop_unused_head(&mut tensors, "classifier.weight", "head.");
    Ok(tensors)
}

/// Every task's head starts with the same layers, under `prefix`. They are of no use without a `classifier` after them.
fn drop_unused_head(tensors: &mut Tensors, classifier: &str, prefix: &str) {
    if !tensors.contains_key(classifier) {
        tensors.retain(|name, _| !name.starts_with(prefix));
    }
}

const GGUF_TENSORS: &NameTable = &[
    ("token_embd", "embeddings.tok_embeddings"),
    ("token_embd_norm", "embeddings.norm"),
    ("output_norm", "final_norm"),
    ("blk.#.attn_norm", "layers.#.attn_norm"),
    ("blk.#.attn_qkv", "layers.#.attn.Wqkv"),
    ("blk.#.attn_output", "layers.#.attn.Wo"),
    ("blk.#.ffn_norm", "layers.#.mlp_norm"),
    ("blk.#.ffn_up", "layers.#.mlp.Wi"),
    ("blk.#.ffn_down", "layers.#.mlp.Wo"),
    ("cls", "head.dense"),
    ("cls.norm", "head.norm"),
    ("cls.output", "classifier"),
];

const GGUF_SETTINGS: &NameTable = &[
    ("attention.layer_norm_epsilon", "norm_eps"),
    ("attention.sliding_window", "local_attention"),
    ("rope.freq_base", "global_rope_theta"),
    ("rope.freq_base_swa", "local_rope_theta"),
    ("hidden_activation", "hidden_activation"),
    ("classifier.activation", "classifier_activation"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    keys.copy(GGUF_SETTINGS, config);
    config["rope_scaling"] = config["rope_parameters"].take();
    config["layer_types"] = json!(keys.layer_types());
    if config["layer_types"].is_null() {
        config["global_attn_every_n_layers"] = json!(keys.count("attention.sliding_window_pattern"));
    }
    // The numbers are those of `llama_pooling_type`. llama.cpp takes the mean in a file that does not say.
    let pooling = keys.read("classifier.pooling_type", |number| match number.as_usize()? {
        1 => Some("mean"),
        2 => Some("cls"),
        _ => None,
    });
    config["classifier_pooling"] = json!(pooling.unwrap_or("mean"));
}
