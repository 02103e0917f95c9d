//! Whisper's feature extractor and encoder. Voxtral uses both, and Qwen 3 Omni the first and the encoder's layers.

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

use crate::audio::{AUDIO_CONFIG, HOP_LENGTH, checked_mel_bins};
use crate::config::{Dimension, activation, parse, with_defaults};
use crate::multimodal::keys::{FEATURE_EXTRACTOR, ProcessorKeys, require_values};
use crate::settings::KeySet;

const FRAME_LENGTH: usize = 400;
/// The stride of the encoder's second convolution.
pub(super) const FRAMES_PER_POSITION: usize = 2;
const MAX_POSITIONS: usize = 1 << 16;

pub(in crate::audio) const LAYER_NAMES: EncoderNames = EncoderNames {
    norms: ["self_attn_layer_norm", "final_layer_norm"],
    mlp: ["fc1", "fc2"],
    ..EncoderNames::CLIP
};

pub(in crate::audio) const KEYS: KeySet = KeySet {
    read: "d_model encoder_ffn_dim encoder_layers encoder_attention_heads num_mel_bins max_source_positions
        activation_function hidden_size intermediate_size num_hidden_layers num_attention_heads",
    // transformers computes the scale of the embeddings, and never applies it.
    harmless: "head_dim num_key_value_heads scale_embedding encoder_layerdrop",
    ..AUDIO_CONFIG
};

pub(in crate::audio) const PROCESSOR_KEYS: ProcessorKeys = ProcessorKeys {
    class_prefixes: &["Whisper"],
    keys: &KeySet {
        read: "chunk_length",
        // transformers derives these.
        harmless: "n_samples nb_max_frames mel_filters",
        fixed: "n_fft=400",
        ..KeySet::NONE
    },
};

/// Computes log-mel spectrograms as transformers' `WhisperFeatureExtractor` does.
pub struct FeatureExtractor {
    mel: MelSpectrogram,
}

impl FeatureExtractor {
    pub fn new(processor: &Value, num_mel_bins: usize) -> Result<Self> {
        require_values(FEATURE_EXTRACTOR, processor, json!({"feature_size": num_mel_bins}))?;
        let window = MelSpectrogram::hann_window(FRAME_LENGTH);
        Ok(Self {
            mel: MelSpectrogram::new(window, FRAME_LENGTH, MelScale::Slaney, num_mel_bins, [0.0, 8000.0]),
        })
    }

    /// The spectrogram of `samples` and the silence after them, up to `padded_len`, which is at least a frame's length.
    pub fn log_mel(&self, samples: &[f32], padded_len: usize) -> Vec<f32> {
        // Each frame is centred on its time, so both ends are mirrored.
        let sample = |frame: usize, offset: usize| {
            let index = (frame * HOP_LENGTH + offset).abs_diff(FRAME_LENGTH / 2);
            samples.get(index.min(2 * (padded_len - 1) - index)).copied().unwrap_or(0.0)
        };
        let mut spectrogram = self.mel.compute(padded_len / HOP_LENGTH, sample);
        // Nothing is more than 80 dB below the loudest value.
        let floor = (spectrogram.iter().copied().fold(0.0, f32::max) * 1e-8).max(1e-10);
        for value in &mut spectrogram {
            *value = (value.max(floor).log10() + 4.0) / 4.0;
        }
        spectrogram
    }
}

#[derive(Deserialize)]
struct StatedConfig {
    d_model: Dimension,
    encoder_ffn_dim: Dimension,
    encoder_layers: Dimension,
    encoder_attention_heads: Dimension,
    num_mel_bins: Dimension,
    max_source_positions: Dimension,
    activation_function: String,
}

#[derive(Clone, Copy)]
pub(in crate::audio) struct WhisperEncoderConfig {
    pub layers: EncoderConfig,
    pub num_mel_bins: usize,
    /// The length of the encoder's output for one window.
    pub max_positions: usize,
}

impl WhisperEncoderConfig {
    /// Voxtral gives the sizes a decoder's names. The defaults are those of Whisper large.
    pub fn new(config: &Value) -> Result<Self> {
        let defaults = json!({
            "d_model": config["hidden_size"].as_u64().unwrap_or(1280),
            "encoder_ffn_dim": config["intermediate_size"].as_u64().unwrap_or(5120),
            "encoder_layers": config["num_hidden_layers"].as_u64().unwrap_or(32),
            "encoder_attention_heads": config["num_attention_heads"].as_u64().unwrap_or(20),
            "num_mel_bins": 128, "max_source_positions": 1500, "activation_function": "gelu",
        });
        let stated: StatedConfig = parse(&with_defaults(config, defaults))?;
        let layers = EncoderConfig {
            hidden_size: stated.d_model.0,
            intermediate_size: stated.encoder_ffn_dim.0,
            layers: stated.encoder_layers.0,
            heads: stated.encoder_attention_heads.0,
            epsilon: 1e-5,
            activation: activation(&stated.activation_function)?,
        };
        Ok(Self {
            layers,
            num_mel_bins: checked_mel_bins(stated.num_mel_bins.0)?,
            max_positions: stated.max_source_positions.0.min(MAX_POSITIONS),
        })
    }

    pub fn window_frames(&self) -> usize {
        FRAMES_PER_POSITION * self.max_positions
    }

    pub fn window_samples(&self) -> usize {
        self.window_frames() * HOP_LENGTH
    }

    /// Refuses a feature extractor that pads to another length than the encoder's window.
    pub fn check_chunk_length(&self, processor: &Value) -> Result<()> {
        let seconds = self.window_samples() as f64 / SAMPLE_RATE as f64;
        require_values(FEATURE_EXTRACTOR, processor, json!({"chunk_length": seconds}))
    }
}

pub(in crate::audio) struct WhisperEncoder {
    num_mel_bins: usize,
    convolutions: [Convolution; 2],
    position_embedding: Tensor<2>,
    encoder: Encoder,
    norm: Norm,
}

impl WhisperEncoder {
    pub fn load(root: &Weights, config: WhisperEncoderConfig) -> Result<Self> {
        let WhisperEncoderConfig { layers, num_mel_bins, max_positions } = config;
        let hidden_size = layers.hidden_size;
        let model = root.prefix_containing("conv1.weight", "model.encoder");
        let conv1 = Convolution::load(&model.at("conv1"), [num_mel_bins, hidden_size], [3, 1])?;
        let conv2 = Convolution::load(&model.at("conv2"), [hidden_size, hidden_size], [3, 1])?;
        Ok(Self {
            num_mel_bins,
            convolutions: [conv1, conv2.with_stride([FRAMES_PER_POSITION, 1])],
            position_embedding: model.dense_matrix("embed_positions.weight", max_positions, hidden_size)?,
            encoder: Encoder::load(&model.at("layers"), &LAYER_NAMES, layers)?,
            norm: Norm::layer(&model.at("layer_norm"), hidden_size, layers.epsilon)?,
        })
    }

    /// Encodes the spectrogram of exactly one window.
    pub fn forward(
        &self,
        spectrogram: Vec<f32>,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Tensor<2>> {
        let mut x = backend.upload(spectrogram, self.num_mel_bins);
        for convolution in &self.convolutions {
            x = backend.activate(Activation::Gelu, convolution.forward_1d(x, backend), None);
        }
        let x = x + self.position_embedding.clone();
        let x = self.encoder.forward(x, EncoderMask::Full, None, backend, check_cancelled)?;
        Ok(self.norm.forward(x, backend))
    }
}
