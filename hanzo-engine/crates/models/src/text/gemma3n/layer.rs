//! One layer of Gemma 3n: it predicts all the streams, computes the first, corrects them all by the error of that
//! prediction, and mixes in the token's input for this layer.

use std::f32::consts::FRAC_1_SQRT_2;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{FeedForward, ForwardContext, Mixer, Mlp, Norm};

use super::attention::Attention;
use super::config::Gemma3nConfig;
use super::per_layer::PerLayerInputGate;

pub(super) struct Layer {
    laurel: Mlp,
    post_laurel_norm: Norm,
    altup: AltUp,
    input_norm: Norm,
    attention: Attention,
    post_attention_norm: Norm,
    pre_feedforward_norm: Norm,
    mlp: SparseGateMlp,
    post_feedforward_norm: Norm,
    /// Multiplies the first stream on its way to `input_gate`.
    stream_scale: Option<Tensor<2>>,
    input_gate: PerLayerInputGate,
}

impl Layer {
    pub fn load(config: &Gemma3nConfig, weights: &Weights, index: usize) -> Result<Self> {
        let hidden_size = config.decoder.hidden_size;
        let norm = |name| config.decoder.norm(weights, name);
        let laurel_rank = weights.rows_of("laurel.linear_left.weight")?;
        let laurel_left = weights.linear("laurel.linear_left", hidden_size, laurel_rank)?;
        let laurel_right = weights.linear("laurel.linear_right", laurel_rank, hidden_size)?;
        let mut stream_scale = None;
        if config.raw.altup_correct_scale {
            stream_scale = Some(weights.dense_matrix("altup.correct_output_scale", 1, hidden_size)?);
        }
        Ok(Self {
            laurel: Mlp::from(laurel_left).then(laurel_right, None),
            post_laurel_norm: norm("laurel.post_laurel_norm")?,
            altup: AltUp::load(config, &weights.at("altup"))?,
            input_norm: norm("input_layernorm")?,
            attention: Attention::load(&config.decoder, &weights.at("self_attn"), config.attention(index)?)?,
            post_attention_norm: norm("post_attention_layernorm")?,
            pre_feedforward_norm: norm("pre_feedforward_layernorm")?,
            mlp: SparseGateMlp::load(config, &weights.at("mlp"), index)?,
            post_feedforward_norm: norm("post_feedforward_layernorm")?,
            stream_scale,
            input_gate: PerLayerInputGate::load(
                &config.decoder,
                weights,
                config.raw.hidden_size_per_layer_input.0,
            )?,
        })
    }

    pub fn cache_spec(&self) -> CacheSpec {
        self.attention.cache_spec()
    }

    pub fn forward(
        &self,
        streams: Vec<Tensor<2>>,
        layer_input: Tensor<2>,
        index: usize,
        context: &mut ForwardContext,
    ) -> Result<Vec<Tensor<2>>> {
        let backend = context.backend;
        let predictions = self.altup.predict(&streams, backend);
        let computed = self.attention_and_mlp(predictions[0].clone(), index, context)?;
        let mut streams = self.altup.correct(predictions, computed, backend);

        let mut gate_input = streams[0].clone();
        if let Some(scale) = &self.stream_scale {
            gate_input = gate_input * scale.clone();
        }
        let update = self.input_gate.forward(gate_input, layer_input, backend);
        for stream in &mut streams[1..] {
            *stream = stream.clone() + update.clone();
        }
        Ok(streams)
    }

    fn attention_and_mlp(
        &self,
        x: Tensor<2>,
        index: usize,
        context: &mut ForwardContext,
    ) -> Result<Tensor<2>> {
        let backend = context.backend;
        let normalized = self.input_norm.forward(x.clone(), backend);
        let laurel =
            self.post_laurel_norm.forward(self.laurel.forward(normalized.clone(), backend)?, backend);
        let attended = self
            .post_attention_norm
            .forward(self.attention.forward(normalized.clone(), index, context)?, backend);
        let x = (x + attended + (normalized + laurel)) * FRAC_1_SQRT_2;

        let normalized = self.pre_feedforward_norm.forward(x.clone(), backend);
        Ok(x + self.post_feedforward_norm.forward(self.mlp.forward(normalized, backend), backend))
    }
}

/// Alternating updates. A router reduces the first stream to a few numbers, from which come the coefficients that mix the streams.
struct AltUp {
    router_norm: Norm,
    router: Linear,
    prediction_coefs: Linear,
    correction_coefs: Linear,
}

impl AltUp {
    fn load(config: &Gemma3nConfig, weights: &Weights) -> Result<Self> {
        let hidden_size = config.decoder.hidden_size;
        let streams = config.num_streams();
        Ok(Self {
            router_norm: config.decoder.norm(weights, "router_norm")?.scaled_by(1.0 / hidden_size as f32),
            router: weights.linear("modality_router", hidden_size, streams)?,
            prediction_coefs: weights.linear("prediction_coefs", streams, streams * streams)?,
            correction_coefs: weights.linear("correction_coefs", streams, streams)?,
        })
    }

    /// Predicts each stream as itself plus a weighted sum of them all.
    fn predict(&self, streams: &[Tensor<2>], backend: &dyn Backend) -> Vec<Tensor<2>> {
        let coefficients = self.coefficients(&self.prediction_coefs, streams[0].clone(), backend);
        let mut predictions = streams.to_vec();
        for (prediction, coefficients) in predictions.iter_mut().zip(coefficients.chunks(streams.len())) {
            for (stream, coefficient) in streams.iter().zip(coefficients) {
                *prediction = prediction.clone() + stream.clone() * coefficient.clone();
            }
        }
        predictions
    }

    /// Adds to each prediction a multiple of the difference between the first stream as computed and as predicted.
    fn correct(
        &self,
        predictions: Vec<Tensor<2>>,
        computed: Tensor<2>,
        backend: &dyn Backend,
    ) -> Vec<Tensor<2>> {
        let innovation = computed.clone() - predictions[0].clone();
        let coefficients = self.coefficients(&self.correction_coefs, computed, backend);
        let correct = |(prediction, coefficient): (Tensor<2>, Tensor<2>)| {
            prediction + innovation.clone() * (coefficient + 1.0)
        };
        predictions.into_iter().zip(coefficients).map(correct).collect()
    }

    /// Returns each output of `projection` as a `[tokens, 1]` column.
    fn coefficients(&self, projection: &Linear, x: Tensor<2>, backend: &dyn Backend) -> Vec<Tensor<2>> {
        let routed = self.router.forward(self.router_norm.forward(x, backend));
        projection.forward(backend.activate(Activation::Tanh, routed, None)).split(1, 1)
    }
}

/// A gated MLP that may zero all but the largest values of each token's gate.
struct SparseGateMlp {
    gate_up_proj: Linears<2>,
    /// See [`Gemma3nConfig::gate_cutoff`].
    gate_cutoff: Option<f32>,
    activation: Activation,
    down_proj: Linear,
}

impl SparseGateMlp {
    fn load(config: &Gemma3nConfig, weights: &Weights, layer: usize) -> Result<Self> {
        let hidden_size = config.decoder.hidden_size;
        let intermediate_size = weights.rows_of("up_proj.weight")?;
        Ok(Self {
            gate_up_proj: weights
                .linears(hidden_size, [("gate_proj", intermediate_size), ("up_proj", intermediate_size)])?,
            gate_cutoff: config.gate_cutoff(layer),
            activation: config.decoder.activation,
            down_proj: weights.linear("down_proj", intermediate_size, hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [mut gate, up] = self.gate_up_proj.forward_each(x);
        if let Some(cutoff) = self.gate_cutoff {
            let centred = gate.clone() - gate.mean_dim(1);
            let deviation = (centred.clone() * centred.clone()).mean_dim(1).sqrt();
            gate = backend.activate(Activation::Relu, centred - deviation * cutoff, None);
        }
        self.down_proj.forward_activated(self.activation, gate, Some(up), backend)
    }
}
