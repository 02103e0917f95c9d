//! Qwen 3 Omni's audio: 2D convolutions subsample each one-second chunk of a spectrogram by itself, and Whisper's layers
//! then attend within windows of a few chunks. Each window is an item. Qwen3-ASR has the same encoder.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_cpu::Activation;
use hanzo_engine_layers::weights::{Linear, Weights};
use hanzo_engine_layers::{
    CancelCheck, Convolution, Encoder, EncoderMask, FeatureMap, FeedForward, Mlp, Norm, Tower, transposed,
};
use hanzo_engine_text::PlaceholderFormat;
use serde_json::Value;

use super::whisper::encoder::{self, FeatureExtractor, WhisperEncoderConfig};
use super::{AUDIO_CONFIG, Configured, HOP_LENGTH, sinusoidal_positions};
use crate::multimodal::{AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "qwen3_omni_moe",
    decoder: None,
    placeholders: PlaceholderFormat::new(AUDIO_TOKEN),
    transcription_prompt: None,
    keys: &[&encoder::KEYS, &KEYS],
    processor_keys: encoder::PROCESSOR_KEYS,
    mmproj: None,
    adapt_tensors: std::convert::identity,
    configure,
};

pub(super) const AUDIO_TOKEN: &str = "<|audio_pad|>";
/// The frames that are convolved together, which is twice `n_window`.
const CHUNK_FRAMES: usize = 100;
const MAX_WINDOW_CHUNKS: usize = 1 << 10;
/// The convolutions shrink both time and the mel bins by this factor.
const SUBSAMPLING: usize = 8;
const TOKENS_PER_CHUNK: usize = CHUNK_FRAMES.div_ceil(SUBSAMPLING);

/// Three frames are enough for a recording's ends to be mirrored.
const FRAMING: Framing = Framing { min_samples: 3 * HOP_LENGTH, pads_only_chunk: false, marker: AUDIO_TOKEN };

pub(super) const KEYS: KeySet = KeySet {
    read: "n_window_infer",
    harmless: "conv_chunksize downsample_hidden_size output_dim",
    fixed: "n_window=50",
    ..AUDIO_CONFIG
};

/// How the models that have this encoder differ in presenting a recording to it.
pub(super) struct Framing {
    /// A shorter recording is padded with silence.
    pub min_samples: usize,
    /// Whether a recording of less than a chunk is padded to one, as the last of several chunks always is.
    pub pads_only_chunk: bool,
    /// What stands for a recording in a prompt. Its one audio token is repeated for each of the encoder's rows.
    pub marker: &'static str,
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    configure_encoder(&config["audio_config"], processor, FRAMING)
}

pub(super) fn configure_encoder(
    audio_config: &Value,
    processor: &Value,
    framing: Framing,
) -> Result<Configured> {
    let encoder = WhisperEncoderConfig::new(audio_config)?;
    let window_chunks = audio_config["n_window_infer"].as_u64().unwrap_or(800) as usize / CHUNK_FRAMES;
    let processor = OmniProcessor {
        feature_extractor: FeatureExtractor::new(processor, encoder.num_mel_bins)?,
        num_mel_bins: encoder.num_mel_bins,
        window_frames: window_chunks.clamp(1, MAX_WINDOW_CHUNKS) * CHUNK_FRAMES,
        framing,
    };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        OmniTower::load(root, encoder, text_hidden_size)
    }))
}

struct OmniProcessor {
    feature_extractor: FeatureExtractor,
    num_mel_bins: usize,
    window_frames: usize,
    framing: Framing,
}

impl AudioProcessor for OmniProcessor {
    fn process(&self, samples: &[f32], _has_images: bool) -> Result<ProcessedInput> {
        let Framing { min_samples, pads_only_chunk, marker } = self.framing;
        let spectrogram = self.feature_extractor.log_mel(samples, samples.len().max(min_samples));
        let total_frames = spectrogram.len() / self.num_mel_bins;
        let padded_chunk_frames = if pads_only_chunk { CHUNK_FRAMES } else { CHUNK_FRAMES.min(total_frames) };
        let mut items = Vec::new();
        for window in spectrogram.chunks(self.window_frames * self.num_mel_bins) {
            let num_frames = window.len() / self.num_mel_bins;
            let num_tokens = num_frames / CHUNK_FRAMES * TOKENS_PER_CHUNK
                + (num_frames % CHUNK_FRAMES).div_ceil(SUBSAMPLING);
            let mut padded = window.to_vec();
            padded.resize(num_frames.next_multiple_of(padded_chunk_frames) * self.num_mel_bins, 0.0);
            // The unpadded length is there for the item's digest. The tower does not need it.
            items.push(MultimodalItem::audio(padded, [num_frames, 0, 0], num_tokens));
        }
        let mut processed = ProcessedInput::placeholders_only(AUDIO_TOKEN, items);
        processed.replacement = marker.replace(AUDIO_TOKEN, &processed.replacement);
        Ok(processed)
    }
}

struct OmniTower {
    num_mel_bins: usize,
    convolutions: [Convolution; 3],
    conv_out: Linear,
    /// Positions start again in each chunk.
    position_embedding: Tensor<2>,
    encoder: Encoder,
    post_norm: Norm,
    projector: Mlp,
}

impl OmniTower {
    fn load(root: &Weights, config: WhisperEncoderConfig, text_hidden_size: usize) -> Result<Self> {
        let WhisperEncoderConfig { layers, num_mel_bins, .. } = config;
        let hidden_size = layers.hidden_size;
        let model = root.prefix_containing("conv2d1.weight", "audio_tower");
        let channels = model.rows_of("conv2d1.weight")?;
        let convolution = |name, in_channels| -> Result<_> {
            Ok(Convolution::load(&model.at(name), [in_channels, channels], [3; 2])?.with_stride([2; 2]))
        };
        let projector_sizes = [hidden_size, hidden_size, text_hidden_size];
        // In transformers' layout of Qwen3-ASR, the projector is beside the tower and not in it.
        let (projector, projector_names) = if model.has("proj1.weight") {
            (model.clone(), ["proj1", "proj2"])
        } else {
            (root.prefix_containing("linear_1.weight", "multi_modal_projector"), ["linear_1", "linear_2"])
        };
        Ok(Self {
            num_mel_bins,
            convolutions: [
                convolution("conv2d1", 1)?,
                convolution("conv2d2", channels)?,
                convolution("conv2d3", channels)?,
            ],
            conv_out: model.linear("conv_out", channels * num_mel_bins.div_ceil(SUBSAMPLING), hidden_size)?,
            encoder: Encoder::load(&model.at("layers"), &encoder::LAYER_NAMES, layers)?,
            position_embedding: model
                .upload(sinusoidal_positions(TOKENS_PER_CHUNK, hidden_size), hidden_size),
            post_norm: Norm::layer(&model.at("ln_post"), hidden_size, layers.epsilon)?,
            projector: Mlp::load(&projector, projector_names, projector_sizes, layers.activation)?,
        })
    }

    fn embed_chunk(&self, frames: &[f32], backend: &dyn Backend) -> Tensor<2> {
        // The convolutions take an image with the mel bins down and time across.
        let mut x = FeatureMap {
            values: backend.upload(transposed(frames, self.num_mel_bins), 1),
            width: frames.len() / self.num_mel_bins,
        };
        for convolution in &self.convolutions {
            x = convolution
                .forward(&x, backend)
                .map(|values| backend.activate(Activation::Gelu, values, None));
        }
        let num_bins = x.height();
        let num_tokens = x.width;
        let [_, channels] = x.values.dims();
        let by_time = x.values.reshape([num_bins, num_tokens, channels]).permute([1, 2, 0]).flatten(1, 2);
        self.conv_out.forward(by_time) + self.position_embedding.clone().narrow(0, 0, num_tokens)
    }
}

impl Tower for OmniTower {
    fn encode(
        &self,
        item: &MultimodalItem,
        backend: &dyn Backend,
        check_cancelled: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let chunks = item.spectrogram.chunks(CHUNK_FRAMES * self.num_mel_bins);
        let padded = Tensor::cat(chunks.map(|chunk| self.embed_chunk(chunk, backend)).collect(), 0);
        let x = padded.narrow(0, 0, item.num_tokens());
        let x = self.encoder.forward(x, EncoderMask::Full, None, backend, check_cancelled)?;
        Ok(vec![self.projector.forward(self.post_norm.forward(x, backend), backend)?])
    }
}
