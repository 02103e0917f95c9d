//! EmbeddingGemma 2: Gemma 4's layers with bidirectional attention, and then a projection to the embedding's width.
//!
//! Its full-attention layers have fewer and larger heads than its sliding ones. Each layer ends with a gate, which mixes in
//! that layer's own projection of the token's embedding. Only text is embedded, so the image and audio towers are not loaded.

use std::collections::BTreeMap;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, RowSlice, Shard, Weights};
use hanzo_engine_layers::{
    Attention, Backbone, FeedForward, ForwardContext, LanguageModel, Mixer, Mlp, Norm, Sublayer, select_rows,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::bert::BERT;
use super::gemma::{LayerTypeConfigs, ROPE_KEYS, split_by_layer_type};
use crate::config::{Dimension, parse, with_defaults};
use crate::decoder::{DecoderConfig, LayerTypes};
use crate::encoder::{self, shared_cache};
use crate::names::NameTable;
use crate::settings::KeySet;
use crate::{Assemble, Task, TextArchitecture, gguf};

/// A checkpoint of the text model alone is found by its class.
pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "embedding_gemma2",
    class: "EmbeddingGemma2TextModel",
    keys: &[&encoder::KEYS, &KEYS, &ROPE_KEYS],
    gguf: gguf::Mapping {
        tensors: &[GGUF_TENSORS, gguf::DECODER_TENSORS],
        settings: gguf_settings,
        ..gguf::Mapping::decoder(&["gemma-embedding2"])
    },
    configure,
    adapt_tensors,
    ..BERT
};

const KEYS: KeySet = KeySet {
    read: "num_key_value_heads head_dim hidden_activation rms_norm_eps rope_parameters sliding_window sliding_window_pattern
        per_layer_config global_head_dim num_global_key_value_heads hidden_size_per_layer_input embedding_dim",
    harmless: "attention_bias vision_config audio_config vision_soft_tokens_per_image",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    num_hidden_layers: Dimension,
    /// How many positions a token sees on either side in a sliding layer.
    sliding_window: Dimension,
    /// One layer in this many has full attention.
    sliding_window_pattern: Dimension,
    #[serde(default)]
    layer_types: LayerTypes,
    hidden_size_per_layer_input: Dimension,
    embedding_dim: Dimension,
}

/// An entry of `per_layer_config`.
#[derive(Clone, Copy, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
struct HeadOverrides {
    head_dim: Option<u64>,
    num_key_value_heads: Option<u64>,
}

fn defaults() -> Value {
    json!({
        "vocab_size": 262_144, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24,
        "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256, "num_global_key_value_heads": 1,
        "global_head_dim": 512, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 262_144,
        "rope_theta": 1e6, "rope_local_base_freq": 1e4, "sliding_window": 512, "sliding_window_pattern": 6,
        "hidden_size_per_layer_input": 512, "embedding_dim": 768,
    })
}

impl Config {
    /// The last layer has full attention, whatever the config says.
    fn is_sliding(&self, layer: usize) -> bool {
        let is_sliding_by_pattern = !(layer + 1).is_multiple_of(self.sliding_window_pattern.0);
        layer + 1 < self.num_hidden_layers.0
            && self.layer_types.is_sliding(layer).unwrap_or(is_sliding_by_pattern)
    }

    /// The heads of the full-attention layers. transformers saves them for each layer, and also reads two global keys.
    fn full_attention_heads(&self, settings: &Value) -> Result<HeadOverrides> {
        let Some(stated) = settings.get("per_layer_config") else {
            let heads = json!({
                "head_dim": settings["global_head_dim"], "num_key_value_heads": settings["num_global_key_value_heads"],
            });
            return parse(&heads);
        };
        let by_layer: BTreeMap<String, HeadOverrides> = parse(stated)?;
        let of_last_layer =
            by_layer.iter().find(|(layer, _)| layer.parse() == Ok(self.num_hidden_layers.0 - 1));
        let heads = of_last_layer.map(|(_, &heads)| heads).unwrap_or_default();
        for (layer, &own) in &by_layer {
            let is_full = layer.parse::<u32>().is_ok_and(|layer| !self.is_sliding(layer as usize));
            if own != if is_full { heads } else { HeadOverrides::default() } {
                return Err(Error::Unsupported(
                    "`per_layer_config` is supported only for the full-attention layers, and the same for each".into(),
                ));
            }
        }
        Ok(heads)
    }
}

/// A checked config, with the settings of each type of layer.
struct Loader {
    config: Config,
    sliding: DecoderConfig,
    full: DecoderConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    let mut settings = with_defaults(config, defaults());
    settings["hidden_act"] = settings["hidden_activation"].clone();
    let config: Config = parse(&settings)?;
    let heads = config.full_attention_heads(&settings)?;
    let LayerTypeConfigs { full, mut sliding } = split_by_layer_type(&settings);
    let full = with_defaults(
        &json!({"head_dim": heads.head_dim, "num_key_value_heads": heads.num_key_value_heads}),
        full,
    );
    // Only a GGUF file has these keys.
    sliding["rotary_dim"] = settings["sliding_rotary_dim"].clone();
    let loader = Loader { config, sliding: DecoderConfig::new(&sliding)?, full: DecoderConfig::new(&full)? };
    Ok(Box::new(move |root, task| loader.load(root, task)))
}

impl Loader {
    fn load(&self, root: &Weights, task: Task) -> Result<LanguageModel> {
        if let Task::Classify { .. } = task {
            return Err(Error::Unsupported("EmbeddingGemma 2 has no classifier, and can only embed".into()));
        }
        let DecoderConfig { vocab_size, hidden_size, num_layers, .. } = self.full;
        let embedding_dim = self.config.embedding_dim.0;
        let model = root.prefix_containing("embed_tokens.weight", "language_model");
        let backbone = EmbeddingGemma2 {
            embedding: model.linear("embed_tokens", hidden_size, vocab_size)?,
            embedding_scale: (hidden_size as f32).sqrt(),
            layers: (0..num_layers).map(|index| self.layer(&model, index)).collect::<Result<_>>()?,
            final_norm: self.full.norm(&model, "norm")?,
            projection: model.linear("embedding_projection", hidden_size, embedding_dim)?,
            caches: [self.full.heads, self.sliding.heads].map(shared_cache).into(),
        };
        Ok(LanguageModel {
            backbone: Box::new(backbone),
            head: Mlp::default(),
            head_shard: Shard::default(),
            vocab_size,
            hidden_size: embedding_dim,
            context_length: self.full.rope.context_length,
            is_bidirectional: true,
            long_rope_threshold: self.full.rope.long_rope_threshold(),
            logit_soft_cap: None,
            load_mtp_head: None,
        })
    }

    fn layer(&self, model: &Weights, index: usize) -> Result<Layer> {
        let weights = model.at("layers").at(index);
        let is_sliding = self.config.is_sliding(index);
        let decoder = if is_sliding { &self.sliding } else { &self.full };
        let mut attention = decoder
            .attention(&weights)?
            .with_qk_norms(decoder.qk_norms(&weights)?)
            .with_value_norm(Norm::rms_constant(&weights, decoder.heads.head_dim, 1.0, decoder.norm_eps()))
            .with_scale(1.0);
        if is_sliding {
            attention = attention.with_symmetric_window(self.config.sliding_window.0);
        }
        let norm = |name| decoder.norm(&weights, name);
        Ok(Layer {
            attention: Sublayer::pre_norm(norm("input_layernorm")?, Box::new(attention))
                .with_output_norm(norm("post_attention_layernorm")?),
            cache_index: usize::from(is_sliding),
            feed_forward: Sublayer::pre_norm(
                norm("pre_feedforward_layernorm")?,
                decoder.feed_forward(&weights)?,
            )
            .with_output_norm(norm("post_feedforward_layernorm")?),
            gate: Sublayer::new(Box::new(self.gate(model, index)?))
                .with_output_norm(norm("ple_block.post_per_layer_input_norm")?),
            output_scale: weights.scalar("layer_scalar")?,
        })
    }

    fn gate(&self, model: &Weights, index: usize) -> Result<EmbeddingGate> {
        let DecoderConfig { hidden_size, num_layers, activation, .. } = self.full;
        let size = self.config.hidden_size_per_layer_input.0;
        // One matrix has every layer's rows. Each layer applies its own, so that all their inputs are never held at once.
        let lens = [index * size, size, (num_layers - index - 1) * size];
        let [_, own_rows, _] = RowSlice::split("ple.per_layer_model_projection", 1, lens);
        // transformers divides the norm's input by `sqrt(hidden_size)`, which changes only the weight of its epsilon.
        let epsilon = self.full.norm_eps() * hidden_size as f32;
        let block = model.at("layers").at(index).at("ple_block");
        Ok(EmbeddingGate {
            input: model.linear_slices(hidden_size, [own_rows])?,
            input_norm: Norm::rms(&model.at("ple.per_layer_projection_norm"), size, epsilon)?,
            gate: block.linear("per_layer_input_gate", hidden_size, size)?,
            activation,
            output: block.linear("per_layer_projection", size, hidden_size)?,
        })
    }
}

struct EmbeddingGemma2 {
    embedding: Linear,
    embedding_scale: f32,
    layers: Vec<Layer>,
    final_norm: Norm,
    projection: Linear,
    /// The cache of the full-attention layers, and that of the sliding ones.
    caches: Vec<CacheSpec>,
}

struct Layer {
    attention: Sublayer<Attention>,
    cache_index: usize,
    feed_forward: Sublayer<dyn FeedForward>,
    gate: Sublayer<EmbeddingGate>,
    output_scale: f32,
}

/// `output(activation(gate(x)) × input_norm(input(embeddings)))`.
struct EmbeddingGate {
    input: Linear,
    input_norm: Norm,
    gate: Linear,
    activation: Activation,
    output: Linear,
}

impl EmbeddingGate {
    fn forward(&self, x: Tensor<2>, embeddings: &Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let input = self.input_norm.forward(self.input.forward(embeddings.clone()), backend);
        self.output.forward_activated(self.activation, self.gate.forward(x), Some(input), backend)
    }
}

impl Backbone for EmbeddingGemma2 {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let backend = context.backend;
        let embeddings = self.embedding.embed(&context.batch.tokens) * self.embedding_scale;
        let mut x = embeddings.clone();
        for layer in &self.layers {
            x = layer
                .attention
                .forward(x, backend, |block, x| block.forward(x, layer.cache_index, context))?;
            x = layer.feed_forward.forward(x, backend, |block, x| block.forward(x, backend))?;
            x = layer.gate.forward(x, backend, |block, x| Ok(block.forward(x, &embeddings, backend)))?;
            x = x * layer.output_scale;
        }
        let outputs = select_rows(x, output_rows, backend);
        Ok(outputs.map(|x| self.projection.forward(self.final_norm.forward(x, backend))))
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        self.caches.clone()
    }
}

/// Drops the projections of the towers. The loader drops the towers themselves.
fn adapt_tensors(mut tensors: Tensors) -> Result<Tensors> {
    tensors.retain(|name, _| !name.split('.').any(|part| part == "embed_vision" || part == "embed_audio"));
    Ok(tensors)
}

const GGUF_TENSORS: &NameTable = &[
    ("output", "model.embedding_projection"),
    ("per_layer_model_proj", "model.ple.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.ple.per_layer_projection_norm"),
    ("blk.#.ffn_norm", "model.layers.#.pre_feedforward_layernorm"),
    ("blk.#.post_ffw_norm", "model.layers.#.post_feedforward_layernorm"),
    ("blk.#.inp_gate", "model.layers.#.ple_block.per_layer_input_gate"),
    ("blk.#.proj", "model.layers.#.ple_block.per_layer_projection"),
    ("blk.#.post_norm", "model.layers.#.ple_block.post_per_layer_input_norm"),
    ("blk.#.layer_output_scale.weight", "model.layers.#.layer_scalar"),
];

const GGUF_SETTINGS: &NameTable = &[
    ("attention.key_length", "global_head_dim"),
    ("attention.key_length_swa", "head_dim"),
    ("rope.dimension_count_swa", "sliding_rotary_dim"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("embedding_length_out", "embedding_dim"),
];

fn gguf_settings(keys: &gguf::Keys, config: &mut Value) {
    keys.copy(GGUF_SETTINGS, config);
    // The tensors' shapes say the same.
    keys.accept("attention.value_length_swa");
    config["layer_types"] = json!(keys.layer_types());
    // GGUF has the window's whole width.
    config["sliding_window"] = json!(keys.count("attention.sliding_window").map(|width| width / 2));

    // The first layer slides and the last does not. A layer with other heads than its type's fails by its shapes.
    config["num_global_key_value_heads"] = config["num_key_value_heads"].clone();
    if let Some([first, .., last]) = keys.read("attention.head_count_kv", |counts| counts.as_list()) {
        config["num_key_value_heads"] = first.to_json();
        config["num_global_key_value_heads"] = last.to_json();
    }
}
