//! Gemma 4's audio encoder: Gemma 3n's conformer, with clipped linear layers and plain layer norms in its subsampling.

use std::f32::consts::{E, LN_2};

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{CancelCheck, Convolution, FeatureMap, Norm, Padding, Tower, head_dim};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::audio::AUDIO_CONFIG;
use crate::audio::gemma3n::LocalWindow;
use crate::config::{Dimension, parse, with_defaults};
use crate::settings::KeySet;
use crate::vision::gemma4::projections::{ClippedLinear, Projector};

/// The convolutions shrink both time and the mel bins by this factor.
pub(super) const SUBSAMPLING: usize = 4;
/// That of the norms for which transformers does not read the config's.
const EPSILON: f32 = 1e-6;

pub(super) const KEYS: KeySet = KeySet {
    read: "hidden_size num_hidden_layers num_attention_heads attention_chunk_size attention_context_left
        attention_logit_cap residual_weight rms_norm_eps use_clipped_linears",
    harmless: "subsampling_conv_channels conv_kernel_size output_proj_dims",
    // transformers clamps activations to `gradient_clipping` at inference too, which at this value does nothing.
    fixed: r#"hidden_act="silu" attention_context_right=0 attention_invalid_logits_value=-1e9 gradient_clipping=1e10"#,
    ..AUDIO_CONFIG
};

#[derive(Deserialize)]
pub(super) struct ConformerConfig {
    hidden_size: Dimension,
    num_hidden_layers: Dimension,
    num_attention_heads: Dimension,
    attention_chunk_size: Dimension,
    /// One more than the number of positions that each attends to, itself included.
    attention_context_left: Dimension,
    attention_logit_cap: f32,
    residual_weight: f32,
    rms_norm_eps: f32,
    use_clipped_linears: Option<bool>,
}

impl ConformerConfig {
    pub fn new(audio_config: &Value) -> Result<Self> {
        let defaults = json!({
            "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8, "attention_chunk_size": 12,
            "attention_context_left": 13, "attention_logit_cap": 50, "residual_weight": 0.5, "rms_norm_eps": 1e-6,
        });
        let config: Self = parse(&with_defaults(audio_config, defaults))?;
        // With other sizes, transformers gives each distance the position embedding of another.
        let chunk_size = config.attention_chunk_size.0;
        if (chunk_size + config.context()) / 2 != config.context() {
            return Err(Error::Unsupported(format!(
                "an `attention_chunk_size` of {chunk_size} with an `attention_context_left` of {} is not supported",
                config.attention_context_left.0
            )));
        }
        if config.context() == 0
            || config.attention_logit_cap <= 0.0
            || !config.hidden_size.0.is_multiple_of(2)
        {
            return Err(Error::InvalidModel(
                "its audio encoder needs an even `hidden_size`, an `attention_context_left` above one and a positive \
                 `attention_logit_cap`"
                    .into(),
            ));
        }
        Ok(config)
    }

    fn context(&self) -> usize {
        self.attention_context_left.0 - 1
    }

    fn norm(&self, weights: &Weights, name: &str, epsilon: f32) -> Result<Norm> {
        Norm::rms(&weights.at(name), self.hidden_size.0, epsilon)
    }

    /// A layer whose input and output are these multiples of the hidden size.
    fn linear(&self, weights: &Weights, name: &str, multiples: [usize; 2]) -> Result<ClippedLinear> {
        let sizes = multiples.map(|multiple| multiple * self.hidden_size.0);
        ClippedLinear::load(weights, name, sizes, self.use_clipped_linears)
    }
}

pub(super) struct Conformer {
    num_mel_bins: usize,
    subsampling: [SubsamplingBlock; 2],
    input_projection: Linear,
    layers: Vec<Layer>,
    output_projection: Linear,
    projector: Projector,
}

impl Conformer {
    pub fn load(
        root: &Weights,
        config: &ConformerConfig,
        num_mel_bins: usize,
        text_hidden_size: usize,
    ) -> Result<Self> {
        let hidden_size = config.hidden_size.0;
        let weights =
            root.prefix_containing("subsample_conv_projection.input_proj_linear.weight", "model.audio_tower");
        let subsampling = weights.at("subsample_conv_projection");
        let first = SubsamplingBlock::load(&subsampling.at("layer0"), 1, config)?;
        let second = SubsamplingBlock::load(&subsampling.at("layer1"), first.out_channels, config)?;
        let subsampled_size = second.out_channels * num_mel_bins.div_ceil(SUBSAMPLING);
        let mut layers = Vec::new();
        for index in 0..config.num_hidden_layers.0 {
            layers.push(Layer::load(&weights.at("layers").at(index), config)?);
        }
        let output_size = weights.rows_of("output_proj.weight")?;
        Ok(Self {
            num_mel_bins,
            subsampling: [first, second],
            input_projection: subsampling.linear("input_proj_linear", subsampled_size, hidden_size)?,
            layers,
            output_projection: weights.linear("output_proj", hidden_size, output_size)?,
            projector: Projector::load(&weights, output_size, text_hidden_size, config.rms_norm_eps)?,
        })
    }
}

impl Tower for Conformer {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let mut features =
            FeatureMap { values: backend.upload(item.spectrogram.clone(), 1), width: self.num_mel_bins };
        for block in &self.subsampling {
            features = block.forward(&features, backend);
        }
        let [_, channels] = features.values.dims();
        let shape = [features.height(), features.width * channels];
        let mut x = self.input_projection.forward(features.values.reshape(shape));
        for layer in &self.layers {
            check_cancelled()?;
            x = layer.forward(x, backend);
        }
        Ok(vec![self.projector.forward(self.output_projection.forward(x), backend)])
    }
}

/// A strided convolution over time and mel bins, a layer norm of its channels with no bias, and a ReLU.
struct SubsamplingBlock {
    convolution: Convolution,
    out_channels: usize,
    norm_weight: Tensor<1>,
    zero_bias: Tensor<1>,
    epsilon: f32,
}

impl SubsamplingBlock {
    fn load(weights: &Weights, in_channels: usize, config: &ConformerConfig) -> Result<Self> {
        let out_channels = weights.rows_of("conv.weight")?;
        Ok(Self {
            convolution: Convolution::load(&weights.at("conv"), [in_channels, out_channels], [3; 2])?
                .with_stride([2; 2]),
            out_channels,
            norm_weight: weights.vector("norm.weight", out_channels)?,
            zero_bias: weights.upload(vec![0.0; out_channels], out_channels).reshape([out_channels]),
            epsilon: config.rms_norm_eps,
        })
    }

    fn forward(&self, x: &FeatureMap, backend: &dyn Backend) -> FeatureMap {
        self.convolution.forward(x, backend).map(|values| {
            let normalized =
                backend.layer_norm(values, self.norm_weight.clone(), self.zero_bias.clone(), self.epsilon);
            backend.activate(Activation::Relu, normalized, None)
        })
    }
}

struct Layer {
    first_mlp: ConformerMlp,
    attention: LocalAttention,
    convolution: LightConvolution,
    last_mlp: ConformerMlp,
    norm: Norm,
}

impl Layer {
    fn load(weights: &Weights, config: &ConformerConfig) -> Result<Self> {
        Ok(Self {
            first_mlp: ConformerMlp::load(&weights.at("feed_forward1"), config)?,
            attention: LocalAttention::load(weights, config)?,
            convolution: LightConvolution::load(&weights.at("lconv1d"), config)?,
            last_mlp: ConformerMlp::load(&weights.at("feed_forward2"), config)?,
            norm: config.norm(weights, "norm_out", EPSILON)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let x = self.first_mlp.forward(x.clone(), backend) + x;
        let x = self.attention.forward(x.clone(), backend) + x;
        let x = self.convolution.forward(x.clone(), backend) + x;
        let x = self.last_mlp.forward(x.clone(), backend) + x;
        self.norm.forward(x, backend)
    }
}

struct ConformerMlp {
    pre_norm: Norm,
    up: ClippedLinear,
    down: ClippedLinear,
    /// Its weights include `residual_weight`.
    post_norm: Norm,
}

impl ConformerMlp {
    fn load(weights: &Weights, config: &ConformerConfig) -> Result<Self> {
        Ok(Self {
            pre_norm: config.norm(weights, "pre_layer_norm", EPSILON)?,
            up: config.linear(weights, "ffw_layer_1", [1, 4])?,
            down: config.linear(weights, "ffw_layer_2", [4, 1])?,
            post_norm: config.norm(weights, "post_layer_norm", EPSILON)?.scaled_by(config.residual_weight),
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let widened = self.up.forward(self.pre_norm.forward(x, backend));
        self.post_norm.forward(self.down.forward(backend.activate(Activation::Silu, widened, None)), backend)
    }
}

struct LocalAttention {
    pre_norm: Norm,
    qkv: [ClippedLinear; 3],
    query_scales: Tensor<2>,
    window: LocalWindow,
    output: ClippedLinear,
    post_norm: Norm,
}

impl LocalAttention {
    fn load(layer: &Weights, config: &ConformerConfig) -> Result<Self> {
        let weights = layer.at("self_attn");
        let hidden_size = config.hidden_size.0;
        let num_heads = config.num_attention_heads.0;
        let head_dim = head_dim(hidden_size, num_heads)?;
        // The stored scales go through a softplus, which the GGUF converter has applied already.
        let scales = if weights.has("softplus_per_dim_scale") {
            weights.values("softplus_per_dim_scale", &[head_dim])?
        } else {
            weights.values("per_dim_scale", &[head_dim])?.iter().map(|stored| stored.exp().ln_1p()).collect()
        };
        let head_scales = Vec::from_iter(scales.iter().map(|scale| scale / LN_2 / (head_dim as f32).sqrt()));
        let linear = |name| config.linear(&weights, name, [1, 1]);
        Ok(Self {
            pre_norm: config.norm(layer, "norm_pre_attn", EPSILON)?,
            qkv: [linear("q_proj")?, linear("k_proj")?, linear("v_proj")?],
            query_scales: weights.upload(head_scales.repeat(num_heads), hidden_size),
            window: LocalWindow {
                position_projection: weights.linear("relative_k_proj", hidden_size, hidden_size)?,
                num_heads,
                context: config.context(),
                logit_cap: config.attention_logit_cap,
            },
            output: linear("post")?,
            post_norm: config.norm(layer, "norm_post_attn", EPSILON)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let x = self.pre_norm.forward(x, backend);
        let [queries, keys, values] = self.qkv.each_ref().map(|projection| projection.forward(x.clone()));
        // The keys are scaled as the queries would be by a stored scale of one.
        let key_scale = E.ln_1p() / LN_2;
        let attended =
            self.window.attend([queries * self.query_scales.clone(), keys * key_scale, values], backend);
        self.post_norm.forward(self.output.forward(attended), backend)
    }
}

/// A GLU, followed by a causal depthwise convolution.
struct LightConvolution {
    pre_norm: Norm,
    up_and_gate: ClippedLinear,
    depthwise: Convolution,
    conv_norm: Norm,
    output: ClippedLinear,
}

impl LightConvolution {
    fn load(weights: &Weights, config: &ConformerConfig) -> Result<Self> {
        let kernel_size = weights.columns_of("depthwise_conv1d.weight")?;
        let depthwise =
            Convolution::depthwise(&weights.at("depthwise_conv1d"), config.hidden_size.0, [kernel_size, 1])?;
        Ok(Self {
            pre_norm: config.norm(weights, "pre_layer_norm", config.rms_norm_eps)?,
            up_and_gate: config.linear(weights, "linear_start", [1, 2])?,
            depthwise: depthwise.with_padding(Padding::Explicit([[kernel_size - 1, 0], [0; 2]])),
            conv_norm: config.norm(weights, "conv_norm", config.rms_norm_eps)?,
            output: config.linear(weights, "linear_end", [1, 1])?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [_, hidden_size] = x.dims();
        let up_and_gate = self.up_and_gate.forward(self.pre_norm.forward(x, backend));
        let [up, gate] = [0, hidden_size].map(|start| up_and_gate.clone().narrow(1, start, hidden_size));
        let x = self.depthwise.forward_1d(backend.activate(Activation::Sigmoid, gate, Some(up)), backend);
        self.output.forward(backend.activate(Activation::Silu, self.conv_norm.forward(x, backend), None))
    }
}
