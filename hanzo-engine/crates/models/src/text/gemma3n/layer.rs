//! One layer of Gemma 3n.

use std::f32::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, HeadNorms};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, AttentionParams};
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::{Linear, Linears, Weights};
use hanzo_engine_layers::{FeedForward, ForwardContext, Heads, Mlp, Norm, Rope};

use super::Config;
use crate::text::llama::Llama;

pub(crate) struct Layer {
    /// From the computed stream to the few numbers that steer the others.
    router: (Norm, Linear),
    prediction: Linear,
    correction: Linear,
    /// Before and after attention, and before and after the feed-forward block.
    norms: [Norm; 4],
    attention: Attention,
    /// A low-rank way round attention.
    bypass: (Mlp, Norm),
    gate_and_up: Linears<2>,
    /// Gates are cut off at this many deviations above their mean.
    cutoff: Option<f32>,
    down: Linear,
    activation: Activation,
    input_scale: Option<Tensor<2>>,
    /// These bring in the layer's own input.
    input: (Linear, Linear, Norm),
}

struct Attention {
    heads: Heads,
    queries: Linear,
    /// With the norm of its values, unless it reads another layer's.
    keys_and_values: Option<(Linears<2>, Norm)>,
    /// The layer whose cache it reads.
    source: usize,
    norms: HeadNorms,
    rope: Arc<Rope>,
    window: Option<usize>,
    output: Linear,
}

impl Layer {
    pub fn load(weights: &Weights, index: usize, llama: &Llama, config: &Config) -> Result<Self> {
        let (width, streams, each) =
            (llama.width(), config.altup_num_inputs.0, config.hidden_size_per_layer_input.0);
        let (inner, rank) =
            (weights.rows_of("mlp.up_proj.weight")?, weights.rows_of("laurel.linear_left.weight")?);
        let norm = |name| llama.norm(&weights.at(name), width);
        let sparsity = match &config.activation_sparsity_pattern {
            Some(pattern) => pattern.get(index).copied().unwrap_or(0.0),
            None => 0.95 * f64::from(llama.layers() > 10 && index < 10),
        };
        let cutoff = match &config.activation_sparsity_cutoffs {
            Some(cutoffs) => cutoffs.get(index).copied().flatten(),
            None => (sparsity > 0.0).then(|| normal_quantile(sparsity)),
        };
        let bypass = Mlp::from(weights.linear("laurel.linear_left", width, rank)?)
            .then(weights.linear("laurel.linear_right", rank, width)?, None);
        Ok(Self {
            router: (
                norm("altup.router_norm")?.scaled_by(1.0 / width as f32),
                weights.linear("altup.modality_router", width, streams)?,
            ),
            prediction: weights.linear("altup.prediction_coefs", streams, streams * streams)?,
            correction: weights.linear("altup.correction_coefs", streams, streams)?,
            norms: [
                norm("input_layernorm")?,
                norm("post_attention_layernorm")?,
                norm("pre_feedforward_layernorm")?,
                norm("post_feedforward_layernorm")?,
            ],
            attention: Attention::load(&weights.at("self_attn"), index, llama, config)?,
            bypass: (bypass, norm("laurel.post_laurel_norm")?),
            gate_and_up: weights.linears(width, [("mlp.gate_proj", inner), ("mlp.up_proj", inner)])?,
            cutoff,
            down: weights.linear("mlp.down_proj", inner, width)?,
            activation: llama.activation,
            input_scale: config
                .altup_correct_scale
                .then(|| weights.dense_matrix("altup.correct_output_scale", 1, width))
                .transpose()?,
            input: (
                weights.linear("per_layer_input_gate", width, each)?,
                weights.linear("per_layer_projection", each, width)?,
                norm("post_per_layer_input_norm")?,
            ),
        })
    }

    pub fn state(&self) -> CacheSpec {
        let Attention { heads, window, .. } = self.attention;
        let own = CacheSpec::Attention { kv_heads: heads.kv_heads, head_dim: heads.head_dim, window };
        if self.attention.keys_and_values.is_some() { own } else { CacheSpec::Shared }
    }

    pub fn forward(
        &self,
        streams: Vec<Tensor<2>>,
        input: Tensor<2>,
        pass: &mut ForwardContext,
    ) -> Result<Vec<Tensor<2>>> {
        let (backend, count) = (pass.backend, streams.len());
        let shares = self.steer(&self.prediction, streams[0].clone(), backend);
        let predict = |(own, shares): (&Tensor<2>, &[Tensor<2>])| {
            streams
                .iter()
                .zip(shares)
                .fold(own.clone(), |sum, (stream, share)| sum + stream.clone() * share.clone())
        };
        let predicted = Vec::from_iter(streams.iter().zip(shares.chunks(count)).map(predict));

        let computed = self.compute(predicted[0].clone(), pass)?;
        let surprise = computed.clone() - predicted[0].clone();
        let shares = self.steer(&self.correction, computed, backend);
        let mut streams = Vec::from_iter(
            predicted
                .into_iter()
                .zip(shares)
                .map(|(stream, share)| stream + surprise.clone() * (share + 1.0)),
        );

        let ((gate, projection, norm), first) =
            (&self.input, self.input_scale.iter().cloned().fold(streams[0].clone(), Tensor::mul));
        let brought = norm.forward(
            projection.forward_activated(self.activation, gate.forward(first), Some(input), backend),
            backend,
        );
        streams[1..].iter_mut().for_each(|stream| *stream = stream.clone() + brought.clone());
        Ok(streams)
    }

    /// Each output of `layer`, as a column.
    fn steer(&self, layer: &Linear, x: Tensor<2>, backend: &dyn Backend) -> Vec<Tensor<2>> {
        let (norm, router) = &self.router;
        layer
            .forward(backend.activate(Activation::Tanh, router.forward(norm.forward(x, backend)), None))
            .split(1, 1)
    }

    fn compute(&self, x: Tensor<2>, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        let (backend, [before_attending, after_attending, before_feeding, after_feeding]) =
            (pass.backend, &self.norms);
        let normalized = before_attending.forward(x.clone(), backend);
        let bypassed = self.bypass.1.forward(self.bypass.0.forward(normalized.clone(), backend)?, backend);
        let attended = after_attending.forward(self.attention.forward(normalized.clone(), pass), backend);
        let x = (x + attended + (normalized + bypassed)) * FRAC_1_SQRT_2;

        let [mut gate, up] = self.gate_and_up.forward_each(before_feeding.forward(x.clone(), backend));
        if let Some(cutoff) = self.cutoff {
            let centred = gate.clone() - gate.mean_dim(1);
            let deviation = (centred.clone() * centred.clone()).mean_dim(1).sqrt();
            gate = backend.activate(Activation::Relu, centred - deviation * cutoff, None);
        }
        Ok(x + after_feeding
            .forward(self.down.forward_activated(self.activation, gate, Some(up), backend), backend))
    }
}

impl Attention {
    fn load(weights: &Weights, index: usize, llama: &Llama, config: &Config) -> Result<Self> {
        let (width, heads, owners) =
            (llama.width(), llama.heads, llama.layers().saturating_sub(config.num_kv_shared_layers));
        let source = (0..owners.min(index + 1)).rfind(|&layer| config.slides(layer) == config.slides(index));
        let source = source.ok_or_else(|| {
            Error::InvalidModel(format!("its layer {index} has no layer to share keys with"))
        })?;
        let (keys, is_own) = (heads.kv_heads * heads.head_dim, source == index);
        let keys_and_values =
            is_own.then(|| weights.linears(width, [("k_proj", keys), ("v_proj", keys)])).transpose()?;
        let norm = |name| llama.norm(&weights.at(name), heads.head_dim);
        Ok(Self {
            heads,
            queries: weights.linear("q_proj", width, heads.query_heads * heads.head_dim)?,
            keys_and_values: keys_and_values
                .map(|layers| (layers, Norm::rms_constant(weights, heads.head_dim, 1.0, llama.epsilon()))),
            source,
            norms: Norm::qk_pair([norm("q_norm")?, norm(if is_own { "k_norm" } else { "q_norm" })?]),
            rope: Arc::clone(&llama.rope),
            window: config.slides(index).then_some(config.sliding_window.0),
            output: weights.linear("o_proj", heads.query_heads * heads.head_dim, width)?,
        })
    }

    fn forward(&self, x: Tensor<2>, pass: &mut ForwardContext) -> Tensor<2> {
        let (backend, spans) = (pass.backend, pass.batch.attention_spans(self.window.is_some()));
        let (queries, scoring) = (
            self.queries.forward(x.clone()),
            AttentionParams { scale: 1.0, window: self.window, soft_cap: None },
        );
        let mut rotate =
            |heads| pass.rotate(&self.rope, heads, Some(self.norms.clone()), self.heads.head_dim);
        let heads = match &self.keys_and_values {
            Some((layers, norm)) => {
                let [keys, values] = layers.forward_each(x);
                let [queries, keys] = rotate([queries, keys]);
                pass.cache.kv_cache(self.source).write_and_attend(
                    &spans,
                    [queries, keys, norm.forward(values, backend)],
                    scoring,
                    None,
                )
            }
            None => {
                // A rotation wants keys too, so one head stands in for them.
                let [queries, _] = rotate([queries.clone(), queries.narrow(1, 0, self.heads.head_dim)]);
                let queries = queries.to_device(&pass.layer_backend(self.source).device());
                pass.cache
                    .kv_cache(self.source)
                    .paged_attention(&spans, queries, scoring, None)
                    .to_device(&backend.device())
            }
        };
        self.output.forward(heads)
    }
}

/// The value that this share of a standard normal distribution is below.
fn normal_quantile(share: f64) -> f32 {
    let below = |x: f64| {
        let terms =
            (1..200).scan(x, |term, n| Some(std::mem::replace(term, *term * x * x / f64::from(2 * n + 1))));
        0.5 + terms.sum::<f64>() * (-x * x / 2.0).exp() / std::f64::consts::TAU.sqrt()
    };
    (0..50).fold(0.0, |x, step| x + 4.0_f64.copysign(share - below(x)) / 2.0_f64.powi(step)) as f32
}
