//! The forward pass of Gemma 4's E-series, whose layers each end by mixing in the token's per-layer embedding.
//!
//! The last layers read earlier layers' KV caches and write none, so they run only on the tokens that need an output.
//! In E2B that is 20 of the 35 layers.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{Backbone, Decoder, ForwardContext, LanguageModel, select_rows};

use super::config::Gemma4Config;
use crate::Task;
use crate::decoder::OuterLayers;
use crate::text::gemma3n::{PerLayerInputGate, PerLayerInputs};

struct ESeries {
    /// Holds the usual parts. Its own forward pass is not used.
    decoder: Decoder,
    per_layer_inputs: PerLayerInputs,
    /// The token whose per-layer embeddings an image's or a recording's tokens have.
    pad_token: u32,
    /// An entry for each layer.
    endings: Vec<LayerEnding>,
    /// How many of the first layers write a KV cache.
    layers_with_kv: usize,
}

/// What a layer does after its feed-forward block.
struct LayerEnding {
    input_gate: PerLayerInputGate,
    scale: f32,
}

pub(super) fn load(
    config: &Gemma4Config,
    input_size: usize,
    root: &Weights,
    task: Task,
) -> Result<LanguageModel> {
    let decoder = &config.decoder;
    let OuterLayers { weights, embedding, embedding_shard, final_norm, head } =
        OuterLayers::load(decoder, root, task)?;
    let per_layer_inputs =
        PerLayerInputs::load(decoder, &weights, config.raw.vocab_size_per_layer_input, input_size)?;
    let mut layers = Vec::new();
    let mut endings = Vec::new();
    for index in 0..decoder.num_layers {
        let layer = weights.at("layers").at(index);
        layers.push(config.layer_with(&layer, index, config.attention(index)?, 1.0)?);
        let input_gate = PerLayerInputGate::load(decoder, &layer, input_size)?;
        endings.push(LayerEnding { input_gate, scale: layer.scalar("layer_scalar")? });
    }
    let backbone = ESeries {
        decoder: Decoder {
            embedding,
            embedding_shard,
            embedding_scale: decoder.embedding_scale,
            embedding_norm: None,
            layers,
            final_norm,
        },
        per_layer_inputs,
        pad_token: config.raw.pad_token_id,
        endings,
        layers_with_kv: config.layers_with_kv(),
    };
    Ok(head.attach_to(backbone, decoder))
}

impl Backbone for ESeries {
    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let mut x = self.decoder.embed(context)?;
        let tokens = self.tokens_with_padding(context.batch);
        let layer_inputs = self.per_layer_inputs.forward(&tokens, x.clone(), context.backend);

        let layers = self.decoder.layers.iter().zip(&self.endings).zip(layer_inputs);
        for (index, ((layer, ending), layer_input)) in layers.enumerate() {
            context.switch_backend(Some(index));
            let backend = context.backend;
            let device = backend.device();
            x = layer
                .mixer
                .forward(x.to_device(&device), backend, |mixer, x| mixer.forward(x, index, context))?;

            // Nothing after the last write to a KV cache is kept, so only the output rows need to go on.
            let mut layer_input = layer_input.to_device(&device);
            if index + 1 >= self.layers_with_kv {
                let Some(outputs) = select_rows(layer_input, output_rows, backend) else { return Ok(None) };
                layer_input = outputs;
                if x.dims()[0] > output_rows.len() {
                    x = backend.gather(&x, output_rows.iter().copied());
                }
            }

            if let Some(feed_forward) = &layer.feed_forward {
                x = feed_forward.forward(x, backend, |block, x| block.forward(x, backend))?;
            }
            let update = ending.input_gate.forward(x.clone(), layer_input, backend);
            x = (update + x) * ending.scale;
        }

        context.switch_backend(None);
        let backend = context.backend;
        Ok(Some(self.decoder.final_norm.forward(x.to_device(&backend.device()), backend)))
    }

    fn embed_tokens(&self, context: &ForwardContext) -> Result<Tensor<2>> {
        self.decoder.embed(context)
    }

    fn cache_specs(&self) -> Vec<CacheSpec> {
        self.decoder.cache_specs()
    }

    fn has_experts(&self) -> bool {
        self.decoder.has_experts()
    }

    fn supports_cuda_graph(&self, batch: &Batch) -> bool {
        // The host rewrites the ids of tokens that have no row, which a replay would not do.
        batch.tokens.iter().all(|&token| self.per_layer_inputs.has_row_for(token))
    }
}

impl ESeries {
    /// The batch's tokens, with the padding token in the place of each image's and recording's placeholders.
    fn tokens_with_padding(&self, batch: &Batch) -> Vec<u32> {
        let mut tokens = batch.tokens.clone();
        for (first_row, sequence) in batch.sequences_with_first_rows() {
            let positions = sequence.positions();
            let row_of = |position: usize| {
                first_row + position.clamp(positions.start, positions.end) - positions.start
            };
            for (start, item) in sequence.metadata.items_overlapping(positions.clone()) {
                tokens[row_of(*start)..row_of(start + item.num_tokens())].fill(self.pad_token);
            }
        }
        tokens
    }
}
