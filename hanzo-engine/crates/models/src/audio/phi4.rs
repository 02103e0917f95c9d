//! Phi 4 Multimodal's audio: convolutions subsample a spectrogram to an eighth, and a conformer attends within windows
//! of the result. Each window is an item.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::{Activation, EncoderAttentionParams, RelativeBias};
use hanzo_engine_layers::weights::{Linear, Linears, RowSlice, Weights};
use hanzo_engine_layers::{
    CancelCheck, Convolution, FeatureMap, FeedForward, Mlp, Norm, Padding, Tower, bias_by_distance, head_dim,
};
use hanzo_engine_media::sound::{MelScale, MelSpectrogram};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::json;

use super::{AUDIO_CONFIG, Configured, HOP_LENGTH, checked_mel_bins, preemphasized};
use crate::multimodal::keys::{FEATURE_EXTRACTOR, ProcessorKeys, require_values};
use crate::multimodal::{AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

/// The model as transformers saves it.
pub(crate) const CONVERTED: AudioArchitecture = AudioArchitecture {
    name: "phi4_multimodal",
    decoder: None,
    placeholders: PlaceholderFormat::new(CONVERTED_AUDIO_TOKEN),
    transcription_prompt: None,
    keys: &[&KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Phi4"], keys: &PROCESSOR_KEYS },
    mmproj: None,
    adapt_tensors: std::convert::identity,
    configure: |config| configure(config, CONVERTED_AUDIO_TOKEN),
};

/// The model as Microsoft publishes it.
pub(crate) const ORIGINAL: AudioArchitecture = AudioArchitecture {
    name: "phi4mm",
    placeholders: PlaceholderFormat::new(ORIGINAL_AUDIO_TOKEN),
    configure: |config| configure(config, ORIGINAL_AUDIO_TOKEN),
    ..CONVERTED
};

const CONVERTED_AUDIO_TOKEN: &str = "<|audio|>";
const ORIGINAL_AUDIO_TOKEN: &str = "<|endoftext11|>";

const FRAME_LENGTH: usize = 400;
const FFT_LENGTH: usize = 512;
/// The feature extractor works on the scale of 16-bit samples.
const SAMPLE_SCALE: f32 = 32_768.0;
/// The convolutions shrink both time and the mel bins by this factor.
const SUBSAMPLING: usize = 8;
/// The tokens that attend to each other.
const WINDOW_TOKENS: usize = 500;
const WINDOW_FRAMES: usize = WINDOW_TOKENS * SUBSAMPLING;
const EPSILON: f32 = 1e-5;

const KEYS: KeySet = KeySet {
    read: "input_size time_reduction chunk_size depthwise_multiplier downsample_rate bias_symmetric activation
        conv_activation conv_glu_type nemo_activation",
    // `left_chunk` matters only with a `chunk_size`, which is refused, and transformers ignores `feature_layer`.
    harmless: "hidden_size intermediate_size num_blocks num_attention_heads left_chunk ext_pw_out_channel kernel_size
        depthwise_separable_out_channel bias_max_distance nemo_conv_channels nemo_final_size feature_layer",
    ..AUDIO_CONFIG
};

const PROCESSOR_KEYS: KeySet = KeySet {
    fixed: "win_length=400 n_fft=512 preemphasis=0.97 mel_min_frequency=0 mel_max_frequency=7690
        audio_compression_rate=8 audio_downsample_rate=1 audio_feat_stride=1",
    ..KeySet::NONE
};

fn configure(
    MultimodalConfig { config, processor, .. }: &MultimodalConfig,
    audio_token: &'static str,
) -> Result<Configured> {
    let (section, audio_config) = if config["audio_config"].is_object() {
        ("audio_config", &config["audio_config"])
    } else {
        ("audio_processor.config", &config["audio_processor"]["config"])
    };
    let supported = json!({
        "time_reduction": SUBSAMPLING, "chunk_size": -1, "depthwise_multiplier": 1, "downsample_rate": 1,
        "bias_symmetric": false, "activation": "swish", "conv_activation": "swish", "conv_glu_type": "swish",
        "nemo_activation": "relu",
    });
    require_values(section, audio_config, supported)?;
    let num_mel_bins = checked_mel_bins(audio_config["input_size"].as_u64().unwrap_or(80).max(1) as usize)?;
    require_values(FEATURE_EXTRACTOR, processor, json!({"feature_size": num_mel_bins}))?;

    let window = MelSpectrogram::hamming_window(FRAME_LENGTH);
    let mel = MelSpectrogram::new(window, FFT_LENGTH, MelScale::Kaldi, num_mel_bins, [0.0, 7690.0]);
    let processor = Phi4Processor { mel, num_mel_bins, audio_token };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Phi4Tower::load(root, num_mel_bins, text_hidden_size)
    }))
}

struct Phi4Processor {
    mel: MelSpectrogram,
    num_mel_bins: usize,
    audio_token: &'static str,
}

/// What the tower needs to know of a window besides its frames.
struct WindowInfo {
    /// The leading tokens whose frames belong to the window before, and are there only for the convolutions to see.
    overlap_tokens: usize,
    /// Whether the recording has several windows. The last is then padded with zeros, which are attended to.
    is_padded: bool,
    /// Whether the chat has images, which selects the projector.
    has_images: bool,
}

impl WindowInfo {
    fn to_encoder_args(&self) -> [usize; 3] {
        [self.overlap_tokens, self.is_padded.into(), self.has_images.into()]
    }

    fn of(item: &MultimodalItem) -> Self {
        let [overlap_tokens, is_padded, has_images] = item.encoder_args;
        Self { overlap_tokens, is_padded: is_padded == 1, has_images: has_images == 1 }
    }
}

impl AudioProcessor for Phi4Processor {
    fn process(&self, samples: &[f32], has_images: bool) -> Result<ProcessedInput> {
        let num_frames = samples.len().saturating_sub(FRAME_LENGTH) / HOP_LENGTH + 1;
        let mel = self
            .mel
            .compute(num_frames, |frame, offset| SAMPLE_SCALE * preemphasized(samples, frame, offset));
        let log_mel = Vec::from_iter(mel.into_iter().map(|value| value.max(1.0).ln()));

        let mut items = Vec::new();
        for start in (0..num_frames).step_by(WINDOW_FRAMES) {
            let end = num_frames.min(start + WINDOW_FRAMES);
            // The convolutions look one token back.
            let overlap_frames = start.min(SUBSAMPLING);
            let info = WindowInfo {
                overlap_tokens: overlap_frames / SUBSAMPLING,
                is_padded: num_frames > WINDOW_FRAMES,
                has_images,
            };
            let frames =
                log_mel[(start - overlap_frames) * self.num_mel_bins..end * self.num_mel_bins].to_vec();
            items.push(MultimodalItem::audio(
                frames,
                info.to_encoder_args(),
                (end - start).div_ceil(SUBSAMPLING),
            ));
        }
        Ok(ProcessedInput::placeholders_only(self.audio_token, items))
    }
}

struct Phi4Tower {
    /// Each mel bin's mean.
    mean: Tensor<2>,
    /// One over each mel bin's standard deviation.
    inverse_std: Tensor<2>,
    subsampling: Vec<SubsamplingLayer>,
    input_projection: Linear,
    /// Each head's attention bias for each distance, from the farthest back to the farthest ahead.
    relative_bias: Tensor<2>,
    layers: Vec<ConformerLayer>,
    speech_projector: Mlp,
    vision_speech_projector: Mlp,
}

struct SubsamplingLayer {
    convolution: Convolution,
    has_relu: bool,
}

impl Phi4Tower {
    /// The model's two configs name its sizes differently, so they are read off the tensors.
    fn load(root: &Weights, num_mel_bins: usize, text_hidden_size: usize) -> Result<Self> {
        const BIAS: &str = "relative_attention_bias_layer.bias_values.weight";
        let model =
            root.prefix_containing("up_proj_for_speech.weight", "model.embed_tokens_extend.audio_embed");
        let encoder = model.at("encoder");
        let convolutions = encoder.at("embed.conv");
        let hidden_size = encoder.rows_of("embed.out.weight")?;
        let channels = convolutions.rows_of("0.weight")?;
        let num_heads = encoder.columns_of(BIAS)?;
        let head_dim = head_dim(hidden_size, num_heads)?;

        // A plain convolution and two depthwise separable ones, each with a stride of 2.
        let first = Convolution::load(&convolutions.at(0), [1, channels], [3; 2])?;
        let mut subsampling =
            vec![SubsamplingLayer { convolution: first.with_stride([2; 2]), has_relu: true }];
        for index in [2, 5] {
            let depthwise = Convolution::depthwise(&convolutions.at(index), channels, [3; 2])?;
            let pointwise = Convolution::load(&convolutions.at(index + 1), [channels; 2], [1; 2])?;
            subsampling
                .push(SubsamplingLayer { convolution: depthwise.with_stride([2; 2]), has_relu: false });
            subsampling.push(SubsamplingLayer { convolution: pointwise, has_relu: true });
        }

        let layers = encoder.at("encoders").numbered_children();
        let projector = |names| {
            Mlp::load(&model, names, [hidden_size, text_hidden_size, text_hidden_size], Activation::Gelu)
        };
        Ok(Self {
            mean: encoder.dense_matrix("encoder_embedding.global_mean", 1, num_mel_bins)?,
            inverse_std: encoder.dense_matrix("encoder_embedding.global_invstd", 1, num_mel_bins)?,
            subsampling,
            input_projection: encoder.linear(
                "embed.out",
                channels * num_mel_bins.div_ceil(SUBSAMPLING),
                hidden_size,
            )?,
            relative_bias: encoder.dense_matrix(BIAS, encoder.rows_of(BIAS)?, num_heads)?,
            layers: layers
                .iter()
                .map(|weights| ConformerLayer::load(weights, hidden_size, head_dim))
                .collect::<Result<_>>()?,
            speech_projector: projector(["up_proj_for_speech", "down_proj_for_speech"])?,
            vision_speech_projector: projector(["up_proj_for_vision_speech", "down_proj_for_vision_speech"])?,
        })
    }

    fn subsample(&self, spectrogram: &[f32], backend: &dyn Backend) -> Tensor<2> {
        let [_, num_mel_bins] = self.mean.dims();
        let normalized = (backend.upload(spectrogram.to_vec(), num_mel_bins) - self.mean.clone())
            * self.inverse_std.clone();
        let mut x = FeatureMap { values: normalized.reshape([spectrogram.len(), 1]), width: num_mel_bins };
        for layer in &self.subsampling {
            x = layer.convolution.forward(&x, backend);
            if layer.has_relu {
                x = x.map(|values| backend.activate(Activation::Relu, values, None));
            }
        }
        self.input_projection.forward(x.flatten_channel_major())
    }
}

impl Tower for Phi4Tower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let info = WindowInfo::of(item);
        let len = if info.is_padded { WINDOW_TOKENS } else { item.num_tokens() };
        let positions = Vec::from_iter(info.overlap_tokens as u32..(info.overlap_tokens + len) as u32);
        let mut x = backend.gather_padded(&self.subsample(&item.spectrogram, backend), &positions);

        let num_distances = self.relative_bias.dims()[0] as isize;
        let bias_row = |distance: isize| (distance + num_distances / 2).clamp(0, num_distances - 1) as usize;
        let bias = bias_by_distance(&self.relative_bias, len, bias_row, backend);
        for layer in &self.layers {
            check_cancelled()?;
            x = layer.forward(x, &bias, backend)?;
        }
        let projector = if info.has_images { &self.vision_speech_projector } else { &self.speech_projector };
        Ok(vec![projector.forward(x.narrow(0, 0, item.num_tokens()), backend)?])
    }
}

struct ConformerLayer {
    first_mlp: ConformerMlp,
    attention_norm: Norm,
    qkv: Linears<3>,
    attention_params: EncoderAttentionParams,
    attention_output: Linear,
    convolution: ConvolutionModule,
    last_mlp: ConformerMlp,
    norm: Norm,
}

impl ConformerLayer {
    fn load(weights: &Weights, hidden_size: usize, head_dim: usize) -> Result<Self> {
        let attention = weights.at("self_attn");
        Ok(Self {
            first_mlp: ConformerMlp::load(&weights.at("feed_forward_in"), hidden_size)?,
            attention_norm: Norm::layer(&weights.at("layer_norm_att"), hidden_size, EPSILON)?,
            qkv: attention
                .linears(hidden_size, ["q_proj", "k_proj", "v_proj"].map(|name| (name, hidden_size)))?,
            attention_params: EncoderAttentionParams::for_head_dim(head_dim),
            attention_output: attention.linear("o_proj", hidden_size, hidden_size)?,
            convolution: ConvolutionModule::load(&weights.at("conv"), hidden_size)?,
            last_mlp: ConformerMlp::load(&weights.at("feed_forward_out"), hidden_size)?,
            norm: Norm::layer(&weights.at("layer_norm"), hidden_size, EPSILON)?,
        })
    }

    fn forward(
        &self,
        x: Tensor<2>,
        bias: &RelativeBias<Tensor<2>>,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        let x = self.first_mlp.forward(x.clone(), backend) * 0.5 + x;
        let qkv = self.qkv.forward_each(self.attention_norm.forward(x.clone(), backend));
        let attended = backend.encoder_attention(qkv, &[x.dims()[0]], self.attention_params, Some(bias));
        let x = x + self.attention_output.forward(attended);
        let x = self.convolution.forward(x.clone(), backend)? + x;
        let x = self.last_mlp.forward(x.clone(), backend) * 0.5 + x;
        Ok(self.norm.forward(x, backend))
    }
}

/// A gated MLP whose fused layer has the gate in its second half.
struct ConformerMlp {
    norm: Norm,
    up_and_gate: Linears<2>,
    down: Linear,
}

impl ConformerMlp {
    fn load(weights: &Weights, hidden_size: usize) -> Result<Self> {
        let intermediate_size = weights.columns_of("down_proj.weight")?;
        Ok(Self {
            norm: Norm::layer(&weights.at("layer_norm"), hidden_size, EPSILON)?,
            up_and_gate: weights
                .linear_slices(hidden_size, RowSlice::split("gate_up_proj", 1, [intermediate_size; 2]))?,
            down: weights.linear("down_proj", intermediate_size, hidden_size)?,
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let [up, gate] = self.up_and_gate.forward_each(self.norm.forward(x, backend));
        self.down.forward_activated(Activation::Silu, gate, Some(up), backend)
    }
}

/// A GLU, a causal depthwise convolution, and two pointwise ones.
struct ConvolutionModule {
    norm: Norm,
    glu_up: Linear,
    glu_gate: Linear,
    depthwise: Convolution,
    pointwise: Mlp,
}

impl ConvolutionModule {
    fn load(weights: &Weights, hidden_size: usize) -> Result<Self> {
        // The GLU's halves are stored as one layer. Each also has a second bias, which is folded into the first.
        let glu = weights.at("glu");
        let glu_matrix = glu.values("ext_pw_conv_1d.weight", &[2 * hidden_size, hidden_size])?;
        let glu_bias = glu.values("ext_pw_conv_1d.bias", &[2 * hidden_size])?;
        let glu_half = |half: usize, extra_bias_name| {
            let matrix = &glu_matrix[half * hidden_size * hidden_size..][..hidden_size * hidden_size];
            let extra_bias = glu.values(extra_bias_name, &[hidden_size])?;
            let bias = Vec::from_iter(
                extra_bias.iter().zip(&glu_bias[half * hidden_size..]).map(|(extra, bias)| extra + bias),
            );
            glu.linear_with_bias(matrix, hidden_size, Some(&bias))
        };
        let pointwise = |name| {
            let layer = weights.at(name);
            layer.linear_from_values(&layer.values("weight", &[hidden_size; 2])?, hidden_size)
        };
        let kernel_size = weights.columns_of("dw_sep_conv_1d.dw_conv.weight")?;
        let depthwise =
            Convolution::depthwise(&weights.at("dw_sep_conv_1d.dw_conv"), hidden_size, [kernel_size, 1])?;
        Ok(Self {
            norm: Norm::layer(&weights.at("layer_norm"), hidden_size, EPSILON)?,
            glu_up: glu_half(0, "b1")?,
            glu_gate: glu_half(1, "b2")?,
            depthwise: depthwise.with_padding(Padding::Explicit([[kernel_size - 1, 0], [0; 2]])),
            pointwise: Mlp::default()
                .then(pointwise("dw_sep_conv_1d.pw_conv")?, Some(Activation::Silu))
                .then(pointwise("ext_pw_conv_1d")?, None),
        })
    }

    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let x = self.norm.forward(x, backend);
        let up = self.glu_up.forward(x.clone());
        let gate = self.glu_gate.forward(x);
        let x = self.depthwise.forward_1d(backend.activate(Activation::Silu, gate, Some(up)), backend);
        self.pointwise.forward(x, backend)
    }
}
