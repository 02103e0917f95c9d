//! Gemma 3n's decoder. Each token has several streams, of which a layer computes one and predicts the others, and an
//! input of its own for each layer. The last layers read earlier ones' keys and values.

mod embedder;
mod gguf;
mod layer;

use burn::tensor::Tensor;
pub(crate) use embedder::MultimodalEmbedder;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, RowSlice, Weights};
use hanzo_engine_layers::{Backbone, ForwardContext, Norm, select_rows};
use layer::Layer;
use serde::Deserialize;
use serde_json::{Value, json};

use super::gemma::{ROPE_KEYS, with_each_rope};
use super::llama;
use super::llama::{Llama, Variation};
use crate::config::{Dimension, parse, with_defaults};
use crate::names::replace_in_names;
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "gemma3n_text",
    class: "Gemma3nForCausalLM",
    capabilities: Capabilities { is_standalone: false, is_shardable: false, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &KEYS, &ROPE_KEYS],
    gguf: gguf::MAPPING,
    configure,
    // A number that stood alone would be taken for a layer's.
    adapt: |tensors| Ok(replace_in_names(tensors, &[("_projections.", "_projections_")])),
};

const KEYS: KeySet = KeySet {
    read: "hidden_activation vocab_size_per_layer_input hidden_size_per_layer_input sliding_window rope_local_base_freq
        activation_sparsity_pattern num_kv_shared_layers altup_num_inputs altup_active_idx altup_correct_scale
        final_logit_softcapping",
    // transformers clips only in training, and ignores the scalar.
    harmless: "laurel_rank altup_coef_clip query_pre_attn_scalar",
    layer_types: "sliding_attention",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct Config {
    vocab_size_per_layer_input: Dimension,
    hidden_size_per_layer_input: Dimension,
    sliding_window: Dimension,
    layer_types: Option<Vec<String>>,
    activation_sparsity_pattern: Option<Vec<f64>>,
    /// GGUF has these instead: for each layer with sparse gates, the deviations above their mean at which they are cut.
    activation_sparsity_cutoffs: Option<Vec<Option<f32>>>,
    num_kv_shared_layers: usize,
    altup_num_inputs: Dimension,
    altup_active_idx: usize,
    altup_correct_scale: bool,
    final_logit_softcapping: f32,
}

struct Gemma3n {
    embedding: Linear,
    /// Each with the first token that is its own.
    embedders: Vec<(usize, MultimodalEmbedder)>,
    /// The layers' inputs, for so many of the first tokens.
    inputs_of_tokens: (Linear, usize),
    inputs_of_states: (Linear, Norm),
    /// From the first stream to each other, and back.
    streams: Vec<[Linear; 2]>,
    layers: Vec<Layer>,
    norm: Norm,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({
        "vocab_size": 262_400, "hidden_size": 2048, "num_hidden_layers": 35, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768, "rope_theta": 1e6,
        "rope_local_base_freq": 1e4, "hidden_activation": "gelu_pytorch_tanh", "sliding_window": 512,
        "vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 15,
        "altup_num_inputs": 4, "altup_active_idx": 0, "altup_correct_scale": true, "final_logit_softcapping": 30,
    });
    let mut config = with_defaults(config, defaults);
    (config["hidden_act"], config["intermediate_size"]) = (config["hidden_activation"].clone(), Value::Null);
    let own: Config = parse(&config)?;
    if own.altup_active_idx != 0 {
        return Err(Error::Unsupported("Gemma 3n is supported only with its first stream active".into()));
    }
    let variation = Variation {
        logit_cap: Some(own.final_logit_softcapping),
        has_own_tables: true,
        ..Variation::default()
    };
    let [global, local] = with_each_rope(config.clone()).map(|config| Llama::new(&config));
    let local = local?;
    Ok(global?.with(variation).assemble_around(move |global, model, embedding, norm| {
        let (width, each) = (global.width(), own.hidden_size_per_layer_input.0);
        let (inputs, tokens) = (global.layers() * each, own.vocab_size_per_layer_input.0);
        let stream = |index: usize| -> Result<_> {
            let layer = |name: &str| {
                if !model.has(&format!("{name}.weight")) {
                    return model.linear(&format!("{name}_{index}"), width, width);
                }
                // GGUF has all the streams' matrices in one tensor.
                let later = own.altup_num_inputs.0 - 2 - index;
                let [_, part, _] = RowSlice::split(name, 1, [index * width, width, later * width]);
                model.linear_slices(width, [part])
            };
            Ok([layer("altup_projections")?, layer("altup_unembed_projections")?])
        };
        let layer = |index| {
            Layer::load(
                &model.at("layers").at(index),
                index,
                if own.slides(index) { &local } else { global },
                &own,
            )
        };
        Ok(Box::new(Gemma3n {
            embedding,
            embedders: embedders(model, &config, width)?,
            inputs_of_tokens: (model.linear("embed_tokens_per_layer", inputs, tokens)?, tokens),
            inputs_of_states: (
                model.linear("per_layer_model_projection", width, inputs)?,
                global.norm(&model.at("per_layer_projection_norm"), each)?,
            ),
            streams: (0..own.altup_num_inputs.0 - 1).map(stream).collect::<Result<_>>()?,
            layers: (0..global.layers()).map(layer).collect::<Result<_>>()?,
            norm,
        }))
    }))
}

fn embedders(model: &Weights, config: &Value, width: usize) -> Result<Vec<(usize, MultimodalEmbedder)>> {
    let towers = [
        ("embed_vision", &config["vision_config"], 262_144),
        ("embed_audio", &config["audio_config"], 262_272),
    ];
    let load = |(name, own, usual): (&str, &Value, u64)| {
        Ok((
            own["vocab_offset"].as_u64().unwrap_or(usual) as usize,
            MultimodalEmbedder::load(model, name, own, width)?,
        ))
    };
    towers.into_iter().filter(|(_, own, _)| own.is_object()).map(load).collect()
}

impl Config {
    fn slides(&self, layer: usize) -> bool {
        match &self.layer_types {
            Some(types) => types.get(layer).is_some_and(|kind| kind == "sliding_attention"),
            None => !(layer + 1).is_multiple_of(5),
        }
    }
}

impl Gemma3n {
    fn embed(&self, tokens: &[u32], backend: &dyn Backend) -> Tensor<2> {
        let x = self.embedding.embed(tokens);
        let (mut table, mut rows) =
            (vec![x.clone() * (x.dims()[1] as f32).sqrt()], Vec::from_iter(0..tokens.len()));
        for (first, embedder) in &self.embedders {
            let own =
                |token: u32| (token as usize).checked_sub(*first).filter(|&own| own < embedder.vocab_size);
            let places = Vec::from_iter((0..tokens.len()).filter(|&at| own(tokens[at]).is_some()));
            let taken: usize = table.iter().map(|part| part.dims()[0]).sum();
            places.iter().enumerate().for_each(|(index, &at)| rows[at] = taken + index);
            table.extend(
                (!places.is_empty())
                    .then(|| embedder.embed_tokens(tokens.iter().copied().filter_map(own), backend)),
            );
        }
        backend.gather(&Tensor::cat(table, 0), rows.into_iter())
    }

    /// Those of all the layers, side by side.
    fn layer_inputs(&self, tokens: &[u32], x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let ((table, known), (projection, norm), [_, width]) =
            (&self.inputs_of_tokens, &self.inputs_of_states, x.dims());
        let looked_up = table.embed(&Vec::from_iter(
            tokens.iter().map(|&token| if (token as usize) < *known { token } else { 0 }),
        ));
        let each = looked_up.dims()[1] / self.layers.len();
        let projected = norm.forward(projection.forward(x) / (width as f32).sqrt(), backend);
        (projected + looked_up * (each as f32).sqrt()) * std::f32::consts::FRAC_1_SQRT_2
    }
}

/// Scales each row of `x` to the size of the same row of `model`.
fn as_large_as(x: Tensor<2>, model: &Tensor<2>) -> Tensor<2> {
    let energy = |x: &Tensor<2>| (x.clone() * x.clone()).mean_dim(1);
    let factors = (energy(model) / energy(&x).clamp_min(1e-5)).sqrt();
    x * factors
}

impl Backbone for Gemma3n {
    fn state_kinds(&self) -> Vec<CacheSpec> {
        self.layers.iter().map(Layer::state).collect()
    }

    fn forward(&self, rows: &[usize], pass: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let x = pass.merge_multimodal(self.embed(&pass.batch.tokens, pass.backend), 0, |_, image| image);
        let inputs =
            self.layer_inputs(&pass.batch.tokens, x.clone(), pass.backend).chunk(self.layers.len(), 1);
        let others = self.streams.iter().map(|[there, _]| as_large_as(there.forward(x.clone()), &x));
        let mut streams = Vec::from_iter([x.clone()].into_iter().chain(others));
        for (index, (layer, input)) in self.layers.iter().zip(inputs).enumerate() {
            // The layers from here on cache nothing.
            if rows.is_empty() && matches!(layer.state(), CacheSpec::Shared) {
                return Ok(None);
            }
            pass.switch_backend(Some(index));
            let device = pass.backend.device();
            streams = layer.forward(
                streams.into_iter().map(|x| x.to_device(&device)).collect(),
                input.to_device(&device),
                pass,
            )?;
        }
        pass.switch_backend(None);
        let backend = pass.backend;
        let mut streams =
            streams.into_iter().filter_map(|x| select_rows(x.to_device(&backend.device()), rows, backend));
        let Some(first) = streams.next() else { return Ok(None) };
        let others = streams.zip(&self.streams).map(|(x, [_, back])| as_large_as(back.forward(x), &first));
        Ok(Some(
            self.norm
                .forward(others.fold(first.clone(), Tensor::add) / (1 + self.streams.len()) as f32, backend),
        ))
    }
}
