//! The decoder of Gemma 3n. It has a forward pass of its own, because its layers share more than one residual stream.
//!
//! - **AltUp.** Each token has several streams of hidden states. A layer computes the first, and only predicts and
//!   corrects the others.
//! - **Per-layer inputs.** Each token has a small extra embedding for each layer.
//! - **KV sharing.** The last layers have no keys or values, and read those of earlier layers.
//! - **LAuReL and sparse gates.** A layer has a low-rank path around its attention, and the first layers zero most of
//!   their MLP's gate.

mod attention;
mod config;
mod embedder;
mod gguf;
mod layer;
mod per_layer;

pub(crate) use attention::{Attention, AttentionConfig, KvSource};
use burn::tensor::Tensor;
use config::Gemma3nConfig;
pub(crate) use embedder::MultimodalEmbedder;
pub(crate) use gguf::PER_LAYER_GGUF_TENSORS;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, RowSlice, Weights};
use hanzo_engine_layers::{Backbone, ForwardContext, LanguageModel, Norm, select_rows};
use layer::Layer;
pub(crate) use per_layer::{PerLayerInputGate, PerLayerInputs};
use serde_json::Value;

use super::gemma;
use crate::decoder::{self, OuterLayers};
use crate::names::replace_in_names;
use crate::{Assemble, Capabilities, Task, TextArchitecture};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "gemma3n_text",
    class: "Gemma3nForCausalLM",
    capabilities: Capabilities { is_standalone: false, is_shardable: false, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &config::KEYS, &gemma::ROPE_KEYS],
    gguf: gguf::MAPPING,
    // The number of an AltUp projection must not stand alone in its name, or it would be taken for a layer's.
    adapt_tensors: |tensors| Ok(replace_in_names(tensors, &[("_projections.", "_projections_")])),
    ..TextArchitecture::decoder(configure)
};

fn configure(config: &Value) -> Result<Assemble> {
    let config = Gemma3nConfig::new(config)?;
    Ok(Box::new(move |root, task| load(&config, root, task)))
}

struct Gemma3n {
    embedding: Linear,
    modality_vocabularies: Vec<ModalityVocabulary>,
    per_layer_inputs: PerLayerInputs,
    /// An entry for each stream but the first.
    stream_projections: Vec<StreamProjections>,
    layers: Vec<Layer>,
    final_norm: Norm,
}

/// A range of token ids that the vision or audio embedder embeds, in place of the text embedding.
struct ModalityVocabulary {
    first_token: usize,
    embedder: MultimodalEmbedder,
}

/// The projections from the first stream to another, before the layers, and back to it after them.
struct StreamProjections {
    embed: Linear,
    unembed: Linear,
}

fn load(config: &Gemma3nConfig, root: &Weights, task: Task) -> Result<LanguageModel> {
    let decoder = &config.decoder;
    let OuterLayers { weights, embedding, final_norm, head, .. } = OuterLayers::load(decoder, root, task)?;
    let stream = |index| StreamProjections::load(config, &weights, index);
    let layer = |index| Layer::load(config, &weights.at("layers").at(index), index);
    let backbone = Gemma3n {
        embedding,
        modality_vocabularies: ModalityVocabulary::load_all(config, &weights)?,
        per_layer_inputs: PerLayerInputs::load(
            decoder,
            &weights,
            config.raw.vocab_size_per_layer_input.0,
            config.raw.hidden_size_per_layer_input.0,
        )?,
        stream_projections: (0..config.num_streams() - 1).map(stream).collect::<Result<_>>()?,
        layers: (0..decoder.num_layers).map(layer).collect::<Result<_>>()?,
        final_norm,
    };
    Ok(head.attach_to(backbone, decoder))
}

impl Backbone for Gemma3n {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let tokens = &context.batch.tokens;
        let x = context.insert_multimodal_embeddings(self.embed(tokens, context.backend));
        let layer_inputs = self.per_layer_inputs.forward(tokens, x.clone(), context.backend);
        let mut streams = vec![x.clone()];
        for projections in &self.stream_projections {
            streams.push(match_magnitude(projections.embed.forward(x.clone()), &x));
        }

        for (index, (layer, layer_input)) in self.layers.iter().zip(layer_inputs).enumerate() {
            // The layers that share keys and values come last and cache nothing, so a batch with no outputs skips them.
            if output_rows.is_empty() && matches!(layer.cache_spec(), CacheSpec::Shared) {
                return Ok(None);
            }
            context.switch_backend(Some(index));
            let device = context.backend.device();
            streams = streams.into_iter().map(|stream| stream.to_device(&device)).collect();
            streams = layer.forward(streams, layer_input.to_device(&device), index, context)?;
        }

        context.switch_backend(None);
        let backend = context.backend;
        let mut streams = streams
            .into_iter()
            .filter_map(|stream| select_rows(stream.to_device(&backend.device()), output_rows, backend));
        let Some(first) = streams.next() else { return Ok(None) };
        let mut sum = first.clone();
        for (stream, projections) in streams.zip(&self.stream_projections) {
            sum = sum + match_magnitude(projections.unembed.forward(stream), &first);
        }
        let mean = sum / (1 + self.stream_projections.len()) as f32;
        Ok(Some(self.final_norm.forward(mean, backend)))
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(Layer::cache_spec).collect()
    }

    fn supports_cuda_graph(&self, batch: &Batch) -> bool {
        // The host rewrites the ids of vision and audio tokens, which a replay would not do.
        batch.tokens.iter().all(|&token| self.per_layer_inputs.has_row_for(token) && self.is_text(token))
    }
}

impl Gemma3n {
    fn is_text(&self, token: u32) -> bool {
        self.modality_vocabularies.iter().all(|vocabulary| vocabulary.local_id(token).is_none())
    }

    fn embed(&self, tokens: &[u32], backend: &dyn Backend) -> Tensor<2> {
        let text_embeddings = self.embedding.embed(tokens);
        let [_, hidden_size] = text_embeddings.dims();
        let text_embeddings = text_embeddings * (hidden_size as f32).sqrt();
        if tokens.iter().all(|&token| self.is_text(token)) {
            return text_embeddings;
        }
        // The modalities' embeddings are appended to the text's, and `rows` picks each token's row from them all.
        let mut embeddings = vec![text_embeddings];
        let mut rows = Vec::from_iter(0..tokens.len());
        let mut next_row = tokens.len();
        for vocabulary in &self.modality_vocabularies {
            let mut local_ids = Vec::new();
            for (row, &token) in rows.iter_mut().zip(tokens) {
                if let Some(local_id) = vocabulary.local_id(token) {
                    local_ids.push(local_id);
                    *row = next_row;
                    next_row += 1;
                }
            }
            if !local_ids.is_empty() {
                embeddings.push(vocabulary.embedder.embed_tokens(local_ids.into_iter(), backend));
            }
        }
        backend.gather(&Tensor::cat(embeddings, 0), rows.into_iter())
    }
}

impl ModalityVocabulary {
    fn load_all(config: &Gemma3nConfig, weights: &Weights) -> Result<Vec<Self>> {
        let modalities = [
            ("embed_vision", &config.vision_config, 262_144),
            ("embed_audio", &config.audio_config, 262_272),
        ];
        let mut vocabularies = Vec::new();
        for (name, tower_config, default_offset) in modalities {
            if tower_config.is_object() {
                vocabularies.push(Self {
                    first_token: tower_config["vocab_offset"].as_u64().unwrap_or(default_offset) as usize,
                    embedder: MultimodalEmbedder::load(
                        weights,
                        name,
                        tower_config,
                        config.decoder.hidden_size,
                    )?,
                });
            }
        }
        Ok(vocabularies)
    }

    fn local_id(&self, token: u32) -> Option<usize> {
        (token as usize).checked_sub(self.first_token).filter(|&id| id < self.embedder.vocab_size)
    }
}

impl StreamProjections {
    /// `index` is zero for the second stream.
    fn load(config: &Gemma3nConfig, weights: &Weights, index: usize) -> Result<Self> {
        let hidden_size = config.decoder.hidden_size;
        let load = |name: &str| {
            if !weights.has(&format!("{name}.weight")) {
                return weights.linear(&format!("{name}_{index}"), hidden_size, hidden_size);
            }
            // GGUF has all the streams' matrices in one tensor.
            let later_streams = config.num_streams() - 2 - index;
            let [_, rows, _] =
                RowSlice::split(name, 1, [index * hidden_size, hidden_size, later_streams * hidden_size]);
            weights.linear_slices(hidden_size, [rows])
        };
        Ok(Self { embed: load("altup_projections")?, unembed: load("altup_unembed_projections")? })
    }
}

/// Scales each row of `x` to the root mean square of the same row of `target`.
fn match_magnitude(x: Tensor<2>, target: &Tensor<2>) -> Tensor<2> {
    let mean_square = |x: &Tensor<2>| (x.clone() * x.clone()).mean_dim(1);
    let factors = (mean_square(target) / mean_square(&x).clamp_min(1e-5)).sqrt();
    x * factors
}
