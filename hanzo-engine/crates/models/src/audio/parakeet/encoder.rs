//! The FastConformer: convolutions subsample a spectrogram to an eighth, and conformer layers with Transformer-XL's
//! relative positions attend over all of the result.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, EncoderAttentionParams, RelativeBias};
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, FeatureMap, FeedForward, Mlp, Norm, head_dim};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::check_model_config;
use crate::settings::KeySet;

/// The convolutions shrink both time and the mel bins by this factor.
pub(super) const SUBSAMPLING: usize = 8;
/// The states that are subsampled at a time. The first convolution's output for a whole window would take 100 MB.
const STATES_PER_CHUNK: usize = 32;
/// That of the layer norms and of the batch norms.
const EPSILON: f32 = 1e-5;

const KEYS: KeySet = KeySet {
    read: "hidden_size intermediate_size num_hidden_layers num_attention_heads hidden_act conv_kernel_size
        num_mel_bins scale_input subsampling_conv_channels",
    // The tensors show which layers have biases, and transformers ignores the other two.
    harmless: "attention_bias convolution_bias num_key_value_heads max_position_embeddings",
    fixed: r#"subsampling_factor=8 subsampling_conv_kernel_size=3
        subsampling_conv_stride=2 subsampler_hidden_act="relu""#,
    ..KeySet::NONE
};

#[derive(Deserialize)]
pub(super) struct ConformerConfig {
    pub hidden_size: Dimension,
    pub num_mel_bins: Dimension,
    intermediate_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    hidden_act: String,
    conv_kernel_size: Dimension,
    subsampling_conv_channels: Dimension,
    scale_input: bool,
}

impl ConformerConfig {
    pub fn new(config: &Value) -> Result<Self> {
        check_model_config("encoder_config", config, &[&KEYS])?;
        let defaults = json!({
            "hidden_size": 1024, "num_mel_bins": 80, "intermediate_size": 4096, "num_hidden_layers": 24,
            "num_attention_heads": 8, "hidden_act": "silu", "conv_kernel_size": 9, "subsampling_conv_channels": 256,
            "scale_input": true,
        });
        let config: Self = parse(&with_defaults(config, defaults))?;
        activation(&config.hidden_act)?;
        head_dim(config.hidden_size.0, config.num_attention_heads.0)?;
        if config.conv_kernel_size.0.is_multiple_of(2) || !config.hidden_size.0.is_multiple_of(2) {
            let reason = "its encoder needs an odd `conv_kernel_size` and an even `hidden_size`";
            return Err(Error::InvalidModel(reason.into()));
        }
        Ok(config)
    }
}

pub(super) struct FastConformer {
    subsampling: Subsampling,
    input_scale: f32,
    layers: Vec<ConformerLayer>,
}

impl FastConformer {
    /// `max_frames` is the most states that one input will give.
    pub fn load(weights: &Weights, config: &ConformerConfig, max_frames: usize) -> Result<Self> {
        let hidden_size = config.hidden_size.0;
        // This comes first, so that the hidden size has been checked against a tensor before it sizes the table.
        let subsampling = Subsampling::load(&weights.at("subsampling"), config)?;
        let distances = weights.upload(distance_embeddings(max_frames, hidden_size), hidden_size);
        let load_layer = |index| ConformerLayer::load(&weights.at("layers").at(index), config, &distances);
        Ok(Self {
            subsampling,
            input_scale: if config.scale_input { (hidden_size as f32).sqrt() } else { 1.0 },
            layers: (0..config.num_hidden_layers.0).map(load_layer).collect::<Result<_>>()?,
        })
    }

    pub fn forward(
        &self,
        spectrogram: Vec<f32>,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let mut x = self.subsampling.forward(&spectrogram, backend) * self.input_scale;
        for layer in &self.layers {
            check_cancelled()?;
            x = layer.forward(x, backend)?;
        }
        Ok(x)
    }
}

/// A row of alternating sines and cosines for each distance of a query after a key, from `max_frames - 1` down to
/// `1 - max_frames`.
fn distance_embeddings(max_frames: usize, hidden_size: usize) -> Vec<f32> {
    let frequency = |column: usize| 1e4_f32.powf(column as f32 / hidden_size as f32).recip();
    let frequencies = Vec::from_iter((0..hidden_size).step_by(2).map(frequency));
    let mut table = Vec::with_capacity(2 * max_frames * hidden_size);
    for distance in (1 - max_frames as isize..max_frames as isize).rev() {
        for frequency in &frequencies {
            let angle = distance as f32 * frequency;
            table.extend([angle.sin(), angle.cos()]);
        }
    }
    table
}

/// A plain convolution and two depthwise separable ones, each with a stride of 2, and then a projection.
struct Subsampling {
    num_mel_bins: usize,
    first: Convolution,
    /// The depthwise and the pointwise half of each.
    separable: [[Convolution; 2]; 2],
    projection: Linear,
}

impl Subsampling {
    fn load(weights: &Weights, config: &ConformerConfig) -> Result<Self> {
        let num_mel_bins = config.num_mel_bins.0;
        let channels = config.subsampling_conv_channels.0;
        let layers = weights.at("layers");
        let separable = |index: usize| -> Result<_> {
            let depthwise = Convolution::depthwise(&layers.at(index), channels, [3; 2])?;
            let pointwise = Convolution::load(&layers.at(index + 1), [channels; 2], [1; 2])?;
            Ok([depthwise.with_stride([2; 2]), pointwise])
        };
        let flattened_size = channels * num_mel_bins.div_ceil(SUBSAMPLING);
        Ok(Self {
            num_mel_bins,
            first: Convolution::load(&layers.at(0), [1, channels], [3; 2])?.with_stride([2; 2]),
            separable: [separable(2)?, separable(5)?],
            projection: weights.linear("linear", flattened_size, config.hidden_size.0)?,
        })
    }

    fn forward(&self, spectrogram: &[f32], backend: &dyn Backend) -> Tensor<2> {
        let values_per_state = SUBSAMPLING * self.num_mel_bins;
        let num_states = spectrogram.len().div_ceil(values_per_state);
        let mut chunks = Vec::new();
        for first in (0..num_states).step_by(STATES_PER_CHUNK) {
            // A state depends on its own frames and on those of the state before, and on no later ones.
            let overlap = first.min(1);
            let len = STATES_PER_CHUNK.min(num_states - first);
            let end = spectrogram.len().min((first + len) * values_per_state);
            let convolved = self.convolve(&spectrogram[(first - overlap) * values_per_state..end], backend);
            chunks.push(convolved.narrow(0, overlap, len));
        }
        self.projection.forward(Tensor::cat(chunks, 0))
    }

    fn convolve(&self, spectrogram: &[f32], backend: &dyn Backend) -> Tensor<2> {
        let relu = |values| backend.activate(Activation::Relu, values, None);
        let image = FeatureMap { values: backend.upload(spectrogram.to_vec(), 1), width: self.num_mel_bins };
        let mut x = self.first.forward(&image, backend).map(relu);
        for [depthwise, pointwise] in &self.separable {
            x = pointwise.forward(&depthwise.forward(&x, backend), backend).map(relu);
        }
        x.flatten_channel_major()
    }
}

struct ConformerLayer {
    first_mlp_norm: Norm,
    first_mlp: Mlp,
    attention_norm: Norm,
    attention: RelativeAttention,
    convolution_norm: Norm,
    convolution: ConvolutionModule,
    last_mlp_norm: Norm,
    last_mlp: Mlp,
    output_norm: Norm,
}

impl ConformerLayer {
    fn load(weights: &Weights, config: &ConformerConfig, distances: &Tensor<2>) -> Result<Self> {
        let hidden_size = config.hidden_size.0;
        let activation = activation(&config.hidden_act)?;
        let norm = |name| Norm::layer(&weights.at(name), hidden_size, EPSILON);
        let mlp_sizes = [hidden_size, config.intermediate_size.0, hidden_size];
        let mlp = |name| Mlp::load(&weights.at(name), ["linear1", "linear2"], mlp_sizes, activation);
        Ok(Self {
            first_mlp_norm: norm("norm_feed_forward1")?,
            first_mlp: mlp("feed_forward1")?,
            attention_norm: norm("norm_self_att")?,
            attention: RelativeAttention::load(&weights.at("self_attn"), config, distances)?,
            convolution_norm: norm("norm_conv")?,
            convolution: ConvolutionModule::load(&weights.at("conv"), config, activation)?,
            last_mlp_norm: norm("norm_feed_forward2")?,
            last_mlp: mlp("feed_forward2")?,
            output_norm: norm("norm_out")?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let fed = self.first_mlp.forward(self.first_mlp_norm.forward(x.clone(), backend), backend)?;
        let x = backend.add_residual(fed, 0.5, x);
        let attended = self.attention.forward(self.attention_norm.forward(x.clone(), backend), backend);
        let x = backend.add_residual(attended, 1.0, x);
        let convolved = self.convolution.forward(self.convolution_norm.forward(x.clone(), backend), backend);
        let x = backend.add_residual(convolved, 1.0, x);
        let fed = self.last_mlp.forward(self.last_mlp_norm.forward(x.clone(), backend), backend)?;
        let x = backend.add_residual(fed, 0.5, x);
        Ok(self.output_norm.forward(x, backend))
    }
}

/// Attention in which a query is scored against a key's content, and against its distance.
///
/// With the learned biases `u` and `v`, a score is `(query + u) · key + (query + v) · distance`. That is computed as
/// `(query + u) · (key + distance) + (v − u) · distance`, whose last term is the same for every input.
struct RelativeAttention {
    params: EncoderAttentionParams,
    qkv: Linears<3>,
    /// `u`, for all the heads.
    query_bias: Tensor<2>,
    relative_bias: RelativeBias<Tensor<2>>,
    output: Linear,
}

impl RelativeAttention {
    fn load(weights: &Weights, config: &ConformerConfig, distances: &Tensor<2>) -> Result<Self> {
        let hidden_size = config.hidden_size.0;
        let heads = config.num_attention_heads.0;
        let head_dim = head_dim(hidden_size, heads)?;
        let params = EncoderAttentionParams {
            may_round: weights.may_round_attention(),
            ..EncoderAttentionParams::for_head_dim(head_dim)
        };
        let bias = |name| -> Result<_> {
            Ok(weights.upload(weights.values(name, &[heads, head_dim])?, hidden_size))
        };
        // This projection is used only here, so it is never quantized.
        let relative = weights.at("relative_k_proj");
        let projection =
            relative.linear_from_values(&relative.values("weight", &[hidden_size; 2])?, hidden_size)?;
        let keys = projection.forward(distances.clone());
        let [num_distances, _] = keys.dims();
        let query_bias = bias("bias_u")?;
        let products = keys.clone() * ((bias("bias_v")? - query_bias.clone()) * params.scale);
        let scores = products.reshape([num_distances * heads, head_dim]).sum_dim(1);
        Ok(Self {
            params,
            qkv: weights
                .linears(hidden_size, ["q_proj", "k_proj", "v_proj"].map(|name| (name, hidden_size)))?,
            query_bias,
            relative_bias: RelativeBias { scores: scores.reshape([num_distances, heads]), keys: Some(keys) },
            output: weights.linear("o_proj", hidden_size, hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [len, _] = x.dims();
        let [queries, keys, values] = self.qkv.forward_each(x);
        let qkv = [queries + self.query_bias.clone(), keys, values];
        self.output.forward(backend.encoder_attention(qkv, &[len], self.params, Some(&self.relative_bias)))
    }
}

/// A GLU, a depthwise convolution over time, a batch norm, an activation and a projection.
struct ConvolutionModule {
    value_and_gate: Linears<2>,
    /// This includes the batch norm, which with its stored statistics is a scale and a shift for each channel.
    depthwise: Convolution,
    activation: Activation,
    output: Linear,
}

impl ConvolutionModule {
    fn load(weights: &Weights, config: &ConformerConfig, activation: Activation) -> Result<Self> {
        let hidden_size = config.hidden_size.0;
        let norm = |name| weights.at("norm").dense_matrix(name, 1, hidden_size);
        let norm_scale = norm("weight")? / norm("running_var")?.add_scalar(EPSILON).sqrt();
        let norm_shift = norm("bias")? - norm("running_mean")? * norm_scale.clone();
        let kernel_size = [config.conv_kernel_size.0, 1];
        Ok(Self {
            value_and_gate: weights
                .linear_slices(hidden_size, RowSlice::split("pointwise_conv1", 1, [hidden_size; 2]))?,
            depthwise: Convolution::depthwise_with_affine(
                &weights.at("depthwise_conv"),
                kernel_size,
                [norm_scale, norm_shift],
            )?,
            activation,
            output: weights.linear("pointwise_conv2", hidden_size, hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [value, gate] = self.value_and_gate.forward_each(x);
        let x = self.depthwise.forward_1d(backend.activate(Activation::Sigmoid, gate, Some(value)), backend);
        self.output.forward_activated(self.activation, x, None, backend)
    }
}
