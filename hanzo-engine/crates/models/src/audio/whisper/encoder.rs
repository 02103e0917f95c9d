//! Whisper's spectrogram and encoder, which Voxtral has too.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CancelCheck, Convolution, Encoder, EncoderConfig, EncoderMask, EncoderNames, Norm,
};
use hanzo_engine_media::sound::{MelScale, MelSpectrogram, SAMPLE_RATE};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::audio::{HOP, checked_bands, require_usual};
use crate::config::{Dimension, activation, parse, with_defaults};

pub(in crate::audio) const NAMES: EncoderNames = EncoderNames {
    norms: ["self_attn_layer_norm", "final_layer_norm"],
    mlp: ["fc1", "fc2"],
    ..EncoderNames::CLIP
};
const FRAME: usize = 400;
const MAX_POSITIONS: usize = 1 << 16;

#[derive(Deserialize)]
struct Config {
    d_model: Dimension,
    encoder_ffn_dim: Dimension,
    encoder_layers: Dimension,
    encoder_attention_heads: Dimension,
    num_mel_bins: Dimension,
    max_source_positions: Dimension,
    activation_function: String,
}

#[derive(Clone, Copy)]
pub(in crate::audio) struct AudioEncoderShape {
    pub encoder: EncoderConfig,
    pub bands: usize,
    /// The rows that a window makes. Each is two frames.
    pub positions: usize,
}

pub struct FeatureExtractor(MelSpectrogram);

pub(in crate::audio) struct WhisperEncoder {
    bands: usize,
    convolutions: [Convolution; 2],
    positions: Tensor<2>,
    encoder: Encoder,
    norm: Norm,
}

impl AudioEncoderShape {
    /// Its defaults are those of the large models.
    pub fn new(config: &Value) -> Result<Self> {
        let defaults = json!({
            "d_model": config["hidden_size"].as_u64().unwrap_or(1280),
            "encoder_ffn_dim": config["intermediate_size"].as_u64().unwrap_or(5120),
            "encoder_layers": config["num_hidden_layers"].as_u64().unwrap_or(32),
            "encoder_attention_heads": config["num_attention_heads"].as_u64().unwrap_or(20),
            "num_mel_bins": 128, "max_source_positions": 1500, "activation_function": "gelu",
        });
        let own: Config = parse(&with_defaults(config, defaults))?;
        let encoder = EncoderConfig {
            hidden_size: own.d_model.0,
            intermediate_size: own.encoder_ffn_dim.0,
            layers: own.encoder_layers.0,
            heads: own.encoder_attention_heads.0,
            epsilon: 1e-5,
            activation: activation(&own.activation_function)?,
        };
        Ok(Self {
            encoder,
            bands: checked_bands(own.num_mel_bins.0)?,
            positions: own.max_source_positions.0.min(MAX_POSITIONS),
        })
    }

    /// In samples.
    pub fn window(&self) -> usize {
        2 * self.positions * HOP
    }
}

impl FeatureExtractor {
    pub fn new(processor: &Value, bands: usize) -> Result<Self> {
        require_usual(
            processor,
            json!({"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": FRAME, "feature_size": bands}),
        )?;
        Ok(Self(MelSpectrogram::new(
            MelSpectrogram::hann_window(FRAME),
            FRAME,
            MelScale::Slaney,
            bands,
            [0.0, 8000.0],
        )))
    }

    /// The frames of `samples`, with silence after them up to `len`, which is at least a frame.
    pub fn frames(&self, samples: &[f32], len: usize) -> Vec<f32> {
        // Each frame is centred on its time, so the ends are mirrored.
        let sample = |frame: usize, at: usize| {
            let at = (frame * HOP + at).abs_diff(FRAME / 2);
            samples.get(at.min(2 * (len - 1) - at)).copied().unwrap_or(0.0)
        };
        let mut frames = self.0.compute(len / HOP, sample);
        let floor = (frames.iter().copied().fold(0.0, f32::max) * 1e-8).max(1e-10);
        frames.iter_mut().for_each(|value| *value = (value.max(floor).log10() + 4.0) / 4.0);
        frames
    }
}

impl WhisperEncoder {
    pub fn load(
        root: &Weights,
        AudioEncoderShape { encoder: shape, bands, positions }: AudioEncoderShape,
    ) -> Result<Self> {
        let (model, width) = (root.prefix_containing("conv1.weight", "model.encoder"), shape.hidden_size);
        let convolution = |name, inputs| Convolution::load(&model.at(name), [inputs, width], [3, 1]);
        Ok(Self {
            bands,
            convolutions: [convolution("conv1", bands)?, convolution("conv2", width)?.with_stride([2, 1])],
            positions: model.dense_matrix("embed_positions.weight", positions, width)?,
            encoder: Encoder::load(&model.at("layers"), &NAMES, shape)?,
            norm: Norm::layer(&model.at("layer_norm"), width, shape.epsilon)?,
        })
    }

    /// Takes the frames of one window.
    pub fn forward(
        &self,
        frames: Vec<f32>,
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Tensor<2>> {
        let convolve =
            |x, layer: &Convolution| backend.activate(Activation::Gelu, layer.forward_1d(x, backend), None);
        let x = self.convolutions.iter().fold(backend.upload(frames, self.bands), convolve)
            + self.positions.clone();
        Ok(self
            .norm
            .forward(self.encoder.forward(x, EncoderMask::Full, None, backend, still_wanted)?, backend))
    }
}
