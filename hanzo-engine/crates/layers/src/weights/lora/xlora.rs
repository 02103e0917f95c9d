//! X-LoRA: a mixture of LoRAs, with a scaling for each token.
//!
//! Each batch goes through the model twice. A classifier reads the hidden states of the first pass, and gives the
//! scalings for the second.

use std::collections::BTreeSet;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, LinearSource, Matrices};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, DType, MatrixSource};
use hanzo_engine_formats::adapter::XLoraWeights;
use serde::Deserialize;

use super::{ActiveAdapter, Adapter, AdapterTargets, adapter_error, softmax};
use crate::weights::ModelDType;
use crate::weights::names::{decoder_layer, is_in_tower, unwrapped_name};

/// The keys of PEFT's `XLoraConfig` that affect inference.
#[derive(Deserialize)]
#[serde(default)]
struct XLoraConfig {
    enable_softmax: bool,
    enable_softmax_topk: bool,
    layerwise_scalings: bool,
    softmax_temperature: f32,
    top_k_lora: Option<usize>,
    scaling_pass_value: f32,
    global_scaling_weight: f32,
}

impl Default for XLoraConfig {
    fn default() -> Self {
        Self {
            enable_softmax: true,
            enable_softmax_topk: false,
            layerwise_scalings: false,
            softmax_temperature: 1.0,
            top_k_lora: None,
            scaling_pass_value: 0.0,
            global_scaling_weight: 1.0,
        }
    }
}

/// An X-LoRA's classifier, with the adapters that it mixes.
pub struct XLoraClassifier {
    config: XLoraConfig,
    /// Linear layers with ReLU between them.
    layers: Vec<Box<dyn Matrices>>,
    adapters: Vec<Arc<Adapter>>,
    /// The number of scalings that each adapter has per token: one per adapted weight if they are layerwise, or else 1.
    scalings_per_token: usize,
}

impl XLoraClassifier {
    pub fn load(
        files: &XLoraWeights,
        targets: &AdapterTargets,
        backend: &dyn Backend,
        hidden_size: usize,
        dtype: ModelDType,
    ) -> Result<Self> {
        let config = XLoraConfig::deserialize(&files.config)
            .map_err(|error| adapter_error(format!("in its config, {error}")))?;
        let adapted: BTreeSet<_> = files
            .adapters
            .iter()
            .flat_map(|lora| lora.pairs.keys())
            .map(|name| unwrapped_name(name))
            .collect();
        if let Some(name) = adapted.iter().find(|name| is_in_tower(name) || name.contains(".experts.")) {
            return Err(adapter_error(format!(
                "it changes `{name}`, and an X-LoRA can change neither towers nor experts"
            )));
        }

        let scaled_weights =
            if config.layerwise_scalings { in_peft_order(targets, &adapted) } else { Vec::new() };
        let scaling_index =
            |name: &str| scaled_weights.iter().position(|&scaled| scaled == name).unwrap_or(0);
        let mut adapters = Vec::new();
        for lora in &files.adapters {
            adapters.push(Arc::new(targets.load_lora(lora, dtype, scaling_index)?));
        }
        let scalings_per_token = scaled_weights.len().max(1);
        let layers = load_classifier(files, backend, hidden_size, scalings_per_token * adapters.len())?;
        if config.softmax_temperature <= 0.0 || config.top_k_lora == Some(0) {
            return Err(classifier_mismatch());
        }
        Ok(Self { config, layers, adapters, scalings_per_token })
    }

    /// The adapters for the first pass, in which every scaling has one fixed value.
    pub fn first_pass(&self, token_count: usize) -> Vec<ActiveAdapter> {
        let len = token_count * self.scalings_per_token * self.adapters.len();
        self.active_adapters(vec![self.config.scaling_pass_value; len])
    }

    /// The adapters for the second pass, given the first pass's final `hidden` state of every token.
    pub fn second_pass(&self, hidden: Tensor<2>, backend: &dyn Backend) -> Result<Vec<ActiveAdapter>> {
        let mut logits = self.layers[0].matmul(hidden).remove(0);
        for layer in &self.layers[1..] {
            logits = layer.activate_and_matmul(backend, Activation::Relu, logits, None).remove(0);
        }
        let mut scalings = backend.download(logits)?;
        if self.config.enable_softmax {
            for logit in &mut scalings {
                *logit /= self.config.softmax_temperature;
            }
            scalings.chunks_exact_mut(self.adapters.len()).for_each(softmax);
        }
        Ok(self.active_adapters(scalings))
    }

    /// Splits `scalings`, of shape `[tokens, scalings_per_token, adapters]`, among the adapters that any token uses.
    fn active_adapters(&self, mut scalings: Vec<f32>) -> Vec<ActiveAdapter> {
        let adapter_count = self.adapters.len();
        for row in scalings.chunks_exact_mut(adapter_count) {
            if let Some(k) = self.config.top_k_lora {
                keep_top_k(row, k);
            }
            if self.config.enable_softmax_topk {
                softmax_of_nonzero(row);
            }
        }
        let mut active = Vec::new();
        for (index, adapter) in self.adapters.iter().enumerate() {
            let column = scalings[index..].iter().step_by(adapter_count);
            let scalings: Vec<_> =
                column.map(|scaling| scaling * self.config.global_scaling_weight).collect();
            if scalings.iter().any(|&scaling| scaling != 0.0) {
                let adapter = Arc::clone(adapter);
                active.push(ActiveAdapter { adapter, scalings, scalings_per_token: self.scalings_per_token });
            }
        }
        active
    }
}

/// The `adapted` weights in the order in which PEFT numbers them, which is the order that transformers declares them in.
fn in_peft_order<'a>(targets: &'a AdapterTargets, adapted: &BTreeSet<&str>) -> Vec<&'a str> {
    let mut names: Vec<_> = targets.weight_names().filter(|name| adapted.contains(name)).collect();
    // The slices of a fused weight each list its name.
    names.dedup();
    // Attention comes before the MLP, and a fused `qkv_proj` is declared after its `o_proj`.
    names.sort_by_key(|name| {
        (decoder_layer(name), name.contains(".mlp."), name.ends_with(".qkv_proj.weight"))
    });
    names
}

/// Loads the classifier's layers, and checks that they lead from `hidden_size` inputs to `outputs`.
fn load_classifier(
    files: &XLoraWeights,
    backend: &dyn Backend,
    hidden_size: usize,
    outputs: usize,
) -> Result<Vec<Box<dyn Matrices>>> {
    // The indices have gaps, where PEFT has its activations and dropout.
    let indices: BTreeSet<_> = files.classifier.keys().filter_map(|name| decoder_layer(name)).collect();
    let mut layers = Vec::new();
    let mut width = hidden_size;
    for index in indices {
        let tensor = |kind: &str| files.classifier.get(&format!("layers.{index}.{kind}"));
        let weight = tensor("weight").ok_or_else(classifier_mismatch)?;
        let rows = match weight.shape[..] {
            [rows, columns] if rows > 0 && columns == width => rows,
            _ => return Err(classifier_mismatch()),
        };
        let values = weight.to_f32()?;
        let bias = tensor("bias").map(|bias| bias.to_f32()).transpose()?;
        if bias.as_ref().is_some_and(|bias| bias.len() != rows) {
            return Err(classifier_mismatch());
        }
        let matrix = MatrixSource::from_floats(width, &values);
        layers.push(backend.load_matrices(&[LinearSource {
            matrix,
            dtype: DType::F32,
            bias: bias.as_deref(),
        }])?);
        width = rows;
    }
    if layers.is_empty() || width != outputs {
        return Err(classifier_mismatch());
    }
    Ok(layers)
}

fn classifier_mismatch() -> Error {
    adapter_error("its classifier does not fit this model and its adapters")
}

/// Sets all but the `k` largest values to zero. Of equal values, the earlier is kept.
fn keep_top_k(values: &mut [f32], k: usize) {
    let mut descending: Vec<_> = values.iter_mut().collect();
    descending.sort_by(|a, b| b.total_cmp(a));
    for value in descending.into_iter().skip(k) {
        *value = 0.0;
    }
}

/// Applies softmax to the values that are not zero, and leaves the zeros.
fn softmax_of_nonzero(values: &mut [f32]) {
    let mut nonzero: Vec<_> = values.iter().copied().filter(|&value| value != 0.0).collect();
    softmax(&mut nonzero);
    for (value, probability) in values.iter_mut().filter(|value| **value != 0.0).zip(nonzero) {
        *value = probability;
    }
}
