//! X-LoRA: a classifier reads each token's state from a first pass, and says how much of each adapter it gets in a second.

use std::collections::BTreeSet;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, LinearSource, Matrices};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, DType, MatrixSource};
use hanzo_engine_formats::adapter::XLoraWeights;
use serde::Deserialize;

use super::{ActiveAdapter, Adapter, AdapterTargets, unfit};
use crate::weights::ModelDType;
use crate::weights::names::{bare, is_in_tower, text_layer};

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    enable_softmax: bool,
    enable_softmax_topk: bool,
    layerwise_scalings: bool,
    softmax_temperature: f32,
    top_k_lora: Option<usize>,
    scaling_pass_value: f32,
    global_scaling_weight: f32,
}

impl Default for Config {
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

pub struct XLoraClassifier {
    config: Config,
    classifier: Vec<Box<dyn Matrices>>,
    adapters: Vec<Arc<Adapter>>,
    /// How many sets of strengths the classifier gives for a token.
    layers: usize,
}

impl XLoraClassifier {
    pub fn load(
        files: &XLoraWeights,
        sites: &AdapterTargets,
        backend: &dyn Backend,
        width: usize,
        dtype: ModelDType,
    ) -> Result<Self> {
        let config =
            Config::deserialize(&files.config).map_err(|error| unfit(format!("in its config, {error}")))?;
        let adapted = BTreeSet::from_iter(
            files.adapters.iter().flat_map(|lora| lora.pairs.keys()).map(|name| bare(name)),
        );
        if let Some(name) = adapted.iter().find(|name| is_in_tower(name) || name.contains(".experts.")) {
            return Err(unfit(format!(
                "it changes `{name}`, and an X-LoRA can change neither towers nor experts"
            )));
        }
        let mut layers =
            Vec::from_iter(sites.names().filter(|name| adapted.contains(name) && config.layerwise_scalings));
        layers.dedup();
        // peft numbers them as transformers declares them, and Phi 3 declares its output layer first.
        layers.sort_by_key(|name| {
            (text_layer(name), name.contains(".mlp."), name.ends_with(".qkv_proj.weight"))
        });
        let number = |name: &str| layers.iter().position(|own| *own == name).unwrap_or(0);
        let adapters = files
            .adapters
            .iter()
            .map(|lora| sites.load_lora(lora, dtype, number).map(Arc::new))
            .collect::<Result<Vec<_>>>()?;

        let (mut classifier, mut inputs) = (Vec::new(), width);
        let mismatch = || unfit("its classifier does not fit this model and its adapters");
        for index in BTreeSet::from_iter(files.classifier.keys().filter_map(|name| text_layer(name))) {
            let [weight, bias] =
                ["weight", "bias"].map(|kind| files.classifier.get(&format!("layers.{index}.{kind}")));
            let weight = weight
                .filter(|weight| weight.shape.len() == 2 && weight.shape[1] == inputs && weight.shape[0] > 0)
                .ok_or_else(mismatch)?;
            let (values, bias) = (weight.to_f32()?, bias.map(|bias| bias.to_f32()).transpose()?);
            if bias.as_ref().is_some_and(|bias| bias.len() != weight.shape[0]) {
                return Err(mismatch());
            }
            classifier.push(backend.load_matrices(&[LinearSource {
                matrix: MatrixSource::from_floats(inputs, &values),
                dtype: DType::F32,
                bias: bias.as_deref(),
            }])?);
            inputs = weight.shape[0];
        }
        let layers = layers.len().max(1);
        if classifier.is_empty()
            || inputs != layers * adapters.len()
            || config.softmax_temperature <= 0.0
            || config.top_k_lora == Some(0)
        {
            return Err(mismatch());
        }
        Ok(Self { config, classifier, adapters, layers })
    }

    pub fn first_pass(&self, tokens: usize) -> Vec<ActiveAdapter> {
        self.uses(vec![self.config.scaling_pass_value; tokens * self.layers * self.adapters.len()])
    }

    /// `hidden` is what the first pass gave for every token.
    pub fn second_pass(&self, hidden: Tensor<2>, backend: &dyn Backend) -> Result<Vec<ActiveAdapter>> {
        let later =
            |x, layer: &dyn Matrices| layer.activate_and_matmul(backend, Activation::Relu, x, None).remove(0);
        let logits = self.classifier[1..]
            .iter()
            .map(Box::as_ref)
            .fold(self.classifier[0].matmul(hidden).remove(0), later);
        let mut shares = backend.download(logits)?;
        for shares in shares.chunks_exact_mut(self.adapters.len()).filter(|_| self.config.enable_softmax) {
            shares.iter_mut().for_each(|logit| *logit /= self.config.softmax_temperature);
            softmax(Vec::from_iter(shares));
        }
        Ok(self.uses(shares))
    }

    /// `shares` has each adapter's, for each layer of each token.
    fn uses(&self, mut shares: Vec<f32>) -> Vec<ActiveAdapter> {
        let count = self.adapters.len();
        for shares in shares.chunks_exact_mut(count) {
            let mut ranked = Vec::from_iter(shares.iter_mut());
            ranked.sort_by(|a, b| b.total_cmp(a));
            ranked.into_iter().skip(self.config.top_k_lora.unwrap_or(count)).for_each(|share| *share = 0.0);
            softmax(
                shares.iter_mut().filter(|share| self.config.enable_softmax_topk && **share != 0.0).collect(),
            );
        }
        let uses = self.adapters.iter().enumerate().map(|(index, adapter)| ActiveAdapter {
            adapter: Arc::clone(adapter),
            scalings: shares[index..]
                .iter()
                .step_by(count)
                .map(|share| share * self.config.global_scaling_weight)
                .collect(),
            scalings_per_token: self.layers,
        });
        uses.filter(|each| each.scalings.iter().any(|&strength| strength != 0.0)).collect()
    }
}

pub(super) fn softmax(mut values: Vec<&mut f32>) {
    let most = values.iter().fold(f32::MIN, |most, value| most.max(**value));
    values.iter_mut().for_each(|value| **value = (**value - most).exp());
    let total: f32 = values.iter().map(|value| **value).sum();
    values.into_iter().for_each(|value| *value /= total);
}
