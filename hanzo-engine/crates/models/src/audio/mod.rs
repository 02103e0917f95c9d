//! The architectures for audio: the encoders that feed a decoder (see [`crate::multimodal`]), and the pipelines:
//! Whisper, Parakeet, and Dia with its codec.
//!
//! An encoder's file reads in one order: its registry entry and config keys, `configure`, its feature extractor, and
//! its tower. A spectrogram is stored frame after frame, each frame with a value for every mel bin.

mod dac;
pub(crate) mod dia;
mod encoder_decoder;
pub(crate) mod gemma3n;
pub(crate) mod gemma4;
pub mod parakeet;
pub(crate) mod phi4;
pub(crate) mod qwen3_asr;
pub(crate) mod qwen3_omni;
pub(crate) mod voxtral;
pub mod whisper;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_media::sound::SAMPLE_RATE;

use crate::multimodal::{AudioProcessor, ConfiguredModality};
use crate::settings::KeySet;

type Configured = ConfiguredModality<dyn AudioProcessor>;

/// The samples from one frame of a spectrogram to the next, in all these models.
const HOP_LENGTH: usize = SAMPLE_RATE / 100;
const MAX_MEL_BINS: usize = 512;
const PREEMPHASIS: f32 = 0.97;

/// An empty set for `audio_config`, for use with `..`.
const AUDIO_CONFIG: KeySet = KeySet { section: "audio_config", ..KeySet::NONE };

fn checked_mel_bins(num_mel_bins: usize) -> Result<usize> {
    if num_mel_bins > MAX_MEL_BINS {
        return Err(Error::InvalidModel(format!("its spectrogram can have at most {MAX_MEL_BINS} mel bins")));
    }
    Ok(num_mel_bins)
}

/// The sample at `offset` in a frame, after pre-emphasis. A frame's first sample stands for its own predecessor, and
/// the recording is followed by silence.
fn preemphasized(samples: &[f32], frame: usize, offset: usize) -> f32 {
    let sample = |offset: usize| samples.get(frame * HOP_LENGTH + offset).copied().unwrap_or(0.0);
    sample(offset) - PREEMPHASIS * sample(offset.saturating_sub(1))
}

/// Sinusoidal position embeddings: for each position, the sines at every frequency and then the cosines.
fn sinusoidal_positions(num_positions: usize, hidden_size: usize) -> Vec<f32> {
    let num_frequencies = hidden_size / 2;
    let log_step = 1e4_f32.ln() / (num_frequencies.max(2) - 1) as f32;
    let frequency = |index: usize| (-(index as f32) * log_step).exp();
    let mut table = Vec::new();
    for position in 0..num_positions {
        for wave in [f32::sin, f32::cos] {
            table.extend((0..num_frequencies).map(|index| wave(position as f32 * frequency(index))));
        }
    }
    table
}
