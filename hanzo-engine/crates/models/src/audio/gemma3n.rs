//! Gemma 3n's audio: a conformer with causal, local attention. Each 30 seconds of a recording is an item, whose output
//! is padded to a fixed number of tokens.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::{Activation, LocalAttentionParams};
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Convolution, FeatureMap, FeedForward, Mlp, Norm, Padding, Tower, head_dim,
};
use hanzo_engine_media::sound::{MelScale, MelSpectrogram, SAMPLE_RATE};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{AUDIO_CONFIG, Configured, HOP_LENGTH, checked_mel_bins, preemphasized, sinusoidal_positions};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::{FEATURE_EXTRACTOR, ProcessorKeys, require_values};
use crate::multimodal::{AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;
use crate::text::gemma3n::MultimodalEmbedder;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "gemma3n",
    decoder: None,
    placeholders: PlaceholderFormat::new(AUDIO_TOKEN),
    transcription_prompt: None,
    keys: &[&KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Gemma3n"], keys: &PROCESSOR_KEYS },
    mmproj: None,
    adapt_tensors: std::convert::identity,
    configure,
};

const AUDIO_TOKEN: &str = "<audio_soft_token>";
const FRAME_LENGTH: usize = 512;
const MEL_FLOOR: f32 = 1e-5;
/// A recording is padded to a multiple of this many samples.
const SAMPLE_ALIGNMENT: usize = 128;
const SAMPLES_PER_ITEM: usize = 30 * SAMPLE_RATE;
const TOKENS_PER_ITEM: usize = 188;
/// The convolutions shrink both time and the mel bins by this factor.
const SUBSAMPLING: usize = 4;
/// One in this many of the conformer's outputs becomes a token.
const REDUCTION_FACTOR: usize = 4;
const EPSILON: f32 = 1e-6;

const KEYS: KeySet = KeySet {
    read: "vocab_offset rms_norm_eps input_feat_size conf_num_attention_heads conf_attention_context_left
        conf_attention_logit_cap conf_residual_weight sscp_conv_group_norm_eps",
    harmless: "hidden_size conf_attention_chunk_size conf_num_hidden_layers conf_conv_kernel_size sscp_conv_channel_size
        sscp_conv_kernel_size conf_positional_bias_size sscp_conv_eps",
    // transformers clamps activations to `gradient_clipping` at inference too, which at this value does nothing.
    fixed: "conf_attention_context_right=0 conf_reduction_factor=4 sscp_conv_stride_size=[[2,2],[2,2]]
        gradient_clipping=1e10",
    ..AUDIO_CONFIG
};

const PROCESSOR_KEYS: KeySet = KeySet {
    fixed: "frame_length=512 frame_length_ms=32 hop_length_ms=10 fft_length=1024 fft_overdrive=true preemphasis=0.97
        preemphasis_htk_flavor=true min_frequency=125 max_frequency=7600 input_scale_factor=1 mel_floor=1e-5",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct AudioConfig {
    input_feat_size: Dimension,
    conf_num_attention_heads: Dimension,
    /// How many positions each one attends to, itself included.
    conf_attention_context_left: Dimension,
    conf_attention_logit_cap: f32,
    conf_residual_weight: f32,
    sscp_conv_group_norm_eps: f32,
    rms_norm_eps: f32,
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let defaults = json!({
        "input_feat_size": 128, "conf_num_attention_heads": 8, "conf_attention_context_left": 13,
        "conf_attention_logit_cap": 50, "conf_residual_weight": 0.5, "sscp_conv_group_norm_eps": 1e-3,
        "rms_norm_eps": 1e-6,
    });
    let stated = config["audio_config"].clone();
    let audio: AudioConfig = parse(&with_defaults(&stated, defaults))?;
    let num_mel_bins = checked_mel_bins(audio.input_feat_size.0)?;
    require_values("", config, json!({"audio_soft_tokens_per_image": TOKENS_PER_ITEM}))?;
    require_values(FEATURE_EXTRACTOR, processor, json!({"feature_size": num_mel_bins}))?;

    let window = MelSpectrogram::hann_window(FRAME_LENGTH);
    let mel = MelSpectrogram::new(window, 2 * FRAME_LENGTH, MelScale::Htk, num_mel_bins, [125.0, 7600.0]);
    let processor = Gemma3nProcessor { mel: mel.with_magnitudes() };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Gemma3nTower::load(root, &audio, &stated, text_hidden_size)
    }))
}

struct Gemma3nProcessor {
    mel: MelSpectrogram,
}

impl AudioProcessor for Gemma3nProcessor {
    fn process(&self, samples: &[f32], _has_images: bool) -> Result<ProcessedInput> {
        let items = Vec::from_iter(samples.chunks(SAMPLES_PER_ITEM).map(|clip| self.item(clip)));
        let one_item =
            format!("\n\n<start_of_audio>{}<end_of_audio>\n\n", AUDIO_TOKEN.repeat(TOKENS_PER_ITEM));
        Ok(ProcessedInput { replacement: one_item.repeat(items.len()), items })
    }
}

impl Gemma3nProcessor {
    fn item(&self, samples: &[f32]) -> MultimodalItem {
        let padded_len = samples.len().next_multiple_of(SAMPLE_ALIGNMENT);
        let num_frames = padded_len.saturating_sub(FRAME_LENGTH + 1) / HOP_LENGTH + 1;
        let mel = self.mel.compute(num_frames, |frame, offset| preemphasized(samples, frame, offset));
        let log_mel = mel.into_iter().map(|value| value.max(MEL_FLOOR).ln()).collect();
        MultimodalItem::audio(log_mel, [0; 3], TOKENS_PER_ITEM)
    }
}

struct Gemma3nTower {
    num_mel_bins: usize,
    subsampling: [SubsamplingBlock; 2],
    input_projection: Linear,
    layers: Vec<ConformerLayer>,
    embedder: MultimodalEmbedder,
}

impl Gemma3nTower {
    /// `stated` is `config` as the file has it, for the embedder.
    fn load(root: &Weights, config: &AudioConfig, stated: &Value, text_hidden_size: usize) -> Result<Self> {
        let embedder = MultimodalEmbedder::load(root, "embed_audio", stated, text_hidden_size)?;
        let hidden_size = embedder.input_size;
        let model =
            root.prefix_containing("subsample_conv_projection.input_proj_linear.weight", "model.audio_tower");
        let subsampling = model.at("subsample_conv_projection");
        let first = SubsamplingBlock::load(&subsampling.at("conv_0"), 1, config)?;
        let second = SubsamplingBlock::load(&subsampling.at("conv_1"), first.out_channels(), config)?;
        let num_mel_bins = config.input_feat_size.0;
        let subsampled_size = second.out_channels() * num_mel_bins.div_ceil(SUBSAMPLING);
        let layers = model.at("conformer").numbered_children();
        Ok(Self {
            num_mel_bins,
            subsampling: [first, second],
            input_projection: subsampling.linear("input_proj_linear", subsampled_size, hidden_size)?,
            layers: layers
                .iter()
                .map(|weights| ConformerLayer::load(weights, hidden_size, config))
                .collect::<Result<_>>()?,
            embedder,
        })
    }
}

impl Tower for Gemma3nTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let mut features =
            FeatureMap { values: backend.upload(item.spectrogram.clone(), 1), width: self.num_mel_bins };
        for block in &self.subsampling {
            features = block.forward(&features, backend)?;
        }
        let num_positions = features.height();
        let [_, channels] = features.values.dims();
        let mut x = self
            .input_projection
            .forward(features.values.reshape([num_positions, features.width * channels]));
        for layer in &self.layers {
            check_cancelled()?;
            x = layer.forward(x, backend)?;
        }
        let reduced = backend.gather(&x, (0..num_positions).step_by(REDUCTION_FACTOR));
        let tokens = self.embedder.embed_features(reduced, backend);

        // The last token of the audio vocabulary fills the rest of the item.
        let padding = self.embedder.embed_tokens([self.embedder.vocab_size - 1].into_iter(), backend);
        let padding_index = num_positions.div_ceil(REDUCTION_FACTOR);
        let indexes = (0..item.num_tokens()).map(|index| index.min(padding_index));
        Ok(vec![backend.gather(&Tensor::cat(vec![tokens, padding], 0), indexes)])
    }
}

/// A strided convolution over time and mel bins, a cumulative group norm, and a ReLU.
struct SubsamplingBlock {
    convolution: Convolution,
    norm_weights: Vec<f32>,
    epsilon: f32,
}

impl SubsamplingBlock {
    fn load(weights: &Weights, in_channels: usize, config: &AudioConfig) -> Result<Self> {
        let out_channels = weights.rows_of("conv.weight")?;
        let convolution = Convolution::load(&weights.at("conv"), [in_channels, out_channels], [3; 2])?;
        Ok(Self {
            convolution: convolution.with_stride([2; 2]).with_padding(Padding::Explicit([[0, 2], [1, 1]])),
            norm_weights: weights.values("norm.weight", &[out_channels])?,
            epsilon: config.sscp_conv_group_norm_eps,
        })
    }

    fn out_channels(&self) -> usize {
        self.norm_weights.len()
    }

    fn forward(&self, x: &FeatureMap, backend: &dyn Backend) -> Result<FeatureMap> {
        let FeatureMap { values, width } = self.convolution.forward(x, backend);
        let mut values = backend.download(values)?;
        self.normalize_and_relu(&mut values, width * self.out_channels());
        Ok(FeatureMap { values: backend.upload(values, self.out_channels()), width })
    }

    /// Normalizes each time step, of `step_len` values, by the statistics of all the steps up to it.
    fn normalize_and_relu(&self, values: &mut [f32], step_len: usize) {
        let mut sum = 0.0;
        let mut squared_deviations = 0.0;
        for (index, step) in values.chunks_exact_mut(step_len).enumerate() {
            let count = ((index + 1) * step_len) as f64;
            sum += step.iter().copied().map(f64::from).sum::<f64>();
            let mean = (sum / count) as f32;
            squared_deviations += step.iter().map(|value| f64::from(value - mean).powi(2)).sum::<f64>();
            let scale = ((squared_deviations / count) as f32 + self.epsilon).sqrt().recip();
            for (value, weight) in step.iter_mut().zip(self.norm_weights.iter().cycle()) {
                *value = ((*value - mean) * scale * weight).max(0.0);
            }
        }
    }
}

struct ConformerLayer {
    first_mlp: ConformerMlp,
    attention: LocalAttention,
    convolution: LightConvolution,
    last_mlp: ConformerMlp,
    norm: Norm,
}

impl ConformerLayer {
    fn load(weights: &Weights, hidden_size: usize, config: &AudioConfig) -> Result<Self> {
        Ok(Self {
            first_mlp: ConformerMlp::load(&weights.at("ffw_layer_start"), hidden_size, config)?,
            attention: LocalAttention::load(&weights.at("attention"), hidden_size, config)?,
            convolution: LightConvolution::load(&weights.at("lconv1d"), hidden_size, config)?,
            last_mlp: ConformerMlp::load(&weights.at("ffw_layer_end"), hidden_size, config)?,
            norm: Norm::rms(&weights.at("norm"), hidden_size, EPSILON)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let x = self.first_mlp.forward(x.clone(), backend)? + x;
        let x = self.attention.forward(x.clone(), backend) + x;
        let x = self.convolution.forward(x.clone(), backend) + x;
        let x = self.last_mlp.forward(x.clone(), backend)? + x;
        Ok(self.norm.forward(x, backend))
    }
}

struct ConformerMlp {
    pre_norm: Norm,
    mlp: Mlp,
    /// Its weights include `conf_residual_weight`.
    post_norm: Norm,
}

impl ConformerMlp {
    fn load(weights: &Weights, hidden_size: usize, config: &AudioConfig) -> Result<Self> {
        let norm = |name| Norm::rms(&weights.at(name), hidden_size, EPSILON);
        let sizes = [hidden_size, 4 * hidden_size, hidden_size];
        Ok(Self {
            pre_norm: norm("pre_layer_norm")?,
            mlp: Mlp::load(weights, ["ffw_layer_1", "ffw_layer_2"], sizes, Activation::Silu)?,
            post_norm: norm("post_layer_norm")?.scaled_by(config.conf_residual_weight),
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let x = self.mlp.forward(self.pre_norm.forward(x, backend), backend)?;
        Ok(self.post_norm.forward(x, backend))
    }
}

struct LocalAttention {
    pre_norm: Norm,
    qkv: Linears<3>,
    query_scales: Tensor<2>,
    window: LocalWindow,
    output: Linear,
    post_norm: Norm,
}

impl LocalAttention {
    fn load(weights: &Weights, hidden_size: usize, config: &AudioConfig) -> Result<Self> {
        let attention = weights.at("attn");
        let num_heads = config.conf_num_attention_heads.0;
        let head_dim = head_dim(hidden_size, num_heads)?;
        // The stored scales go through a softplus, divided by its value at zero.
        let scale = |stored: &f32| stored.exp().ln_1p() / std::f32::consts::LN_2 / (head_dim as f32).sqrt();
        let head_scales = Vec::from_iter(attention.values("per_dim_scale", &[head_dim])?.iter().map(scale));
        Ok(Self {
            pre_norm: Norm::rms(&weights.at("pre_attn_norm"), hidden_size, EPSILON)?,
            qkv: attention
                .linears(hidden_size, ["q_proj", "k_proj", "v_proj"].map(|name| (name, hidden_size)))?,
            query_scales: attention.upload(head_scales.repeat(num_heads), hidden_size),
            window: LocalWindow {
                position_projection: attention.linear(
                    "relative_position_embedding.pos_proj",
                    hidden_size,
                    hidden_size,
                )?,
                num_heads,
                context: config.conf_attention_context_left.0,
                logit_cap: config.conf_attention_logit_cap,
            },
            output: weights.linear("post", hidden_size, hidden_size)?,
            post_norm: Norm::rms(&weights.at("post_norm"), hidden_size, EPSILON)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [queries, keys, values] = self.qkv.forward_each(self.pre_norm.forward(x, backend));
        let attended = self.window.attend([queries * self.query_scales.clone(), keys, values], backend);
        self.post_norm.forward(self.output.forward(attended), backend)
    }
}

/// Attention to the last few positions, with relative position embeddings and soft-capped logits. Gemma 4 uses it too.
pub(super) struct LocalWindow {
    /// Projects a distance's sinusoids to what is added to the keys at that distance.
    pub position_projection: Linear,
    pub num_heads: usize,
    /// How many positions each one attends to, itself included.
    pub context: usize,
    pub logit_cap: f32,
}

impl LocalWindow {
    pub fn attend(&self, qkv: [Tensor<2>; 3], backend: &dyn Backend) -> Tensor<2> {
        let [len, hidden_size] = qkv[0].dims();
        let sinusoids = backend.upload(sinusoidal_positions(self.context.min(len), hidden_size), hidden_size);
        let params = LocalAttentionParams { heads: self.num_heads, soft_cap: self.logit_cap };
        backend.local_attention(qkv, self.position_projection.forward(sinusoids), params)
    }
}

/// A GLU, followed by a causal depthwise convolution.
struct LightConvolution {
    pre_norm: Norm,
    up_and_gate: Linears<2>,
    depthwise: Convolution,
    conv_norm: Norm,
    output: Linear,
}

impl LightConvolution {
    fn load(weights: &Weights, hidden_size: usize, config: &AudioConfig) -> Result<Self> {
        let norm = |name| Norm::rms(&weights.at(name), hidden_size, config.rms_norm_eps);
        let kernel_size = weights.columns_of("depthwise_conv1d.weight")?;
        let depthwise =
            Convolution::depthwise(&weights.at("depthwise_conv1d"), hidden_size, [kernel_size, 1])?;
        Ok(Self {
            pre_norm: norm("pre_layer_norm")?,
            up_and_gate: weights
                .linear_slices(hidden_size, RowSlice::split("linear_start", 1, [hidden_size; 2]))?,
            depthwise: depthwise.with_padding(Padding::Explicit([[kernel_size - 1, 0], [0; 2]])),
            conv_norm: norm("conv_norm")?,
            output: weights.linear("linear_end", hidden_size, hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [up, gate] = self.up_and_gate.forward_each(self.pre_norm.forward(x, backend));
        let x = self.depthwise.forward_1d(backend.activate(Activation::Sigmoid, gate, Some(up)), backend);
        self.output.forward_activated(Activation::Silu, self.conv_norm.forward(x, backend), None, backend)
    }
}
