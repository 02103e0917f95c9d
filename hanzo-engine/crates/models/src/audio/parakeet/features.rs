//! Computes spectrograms as transformers' `ParakeetFeatureExtractor` does.

use hanzo_engine_core::Result;
use hanzo_engine_media::sound::{MelScale, MelSpectrogram};
use serde_json::{Value, json};

use crate::audio::{HOP_LENGTH, PREEMPHASIS, checked_mel_bins};
use crate::multimodal::keys::{FEATURE_EXTRACTOR, ProcessorKeys, require_values};
use crate::settings::KeySet;

const FRAME_LENGTH: usize = 400;
const FFT_LENGTH: usize = 512;
/// 2⁻²⁴, which keeps the logarithm of silence finite.
const LOG_GUARD: f32 = 1.0 / 16_777_216.0;
const DEVIATION_EPSILON: f64 = 1e-5;

const PROCESSOR_KEYS: ProcessorKeys = ProcessorKeys {
    class_prefixes: &["Parakeet"],
    keys: &KeySet { fixed: "win_length=400 n_fft=512 preemphasis=0.97", ..KeySet::NONE },
};

pub(super) struct FeatureExtractor {
    mel: MelSpectrogram,
    num_mel_bins: usize,
}

impl FeatureExtractor {
    pub fn new(processor: &Value, num_mel_bins: usize) -> Result<Self> {
        let num_mel_bins = checked_mel_bins(num_mel_bins)?;
        PROCESSOR_KEYS.check_feature_extractor(processor)?;
        require_values(FEATURE_EXTRACTOR, processor, json!({"feature_size": num_mel_bins}))?;
        // The symmetric Hann window is the periodic one that is a sample shorter, followed by a zero.
        let window = MelSpectrogram::hann_window(FRAME_LENGTH - 1);
        let mel = MelSpectrogram::new(window, FFT_LENGTH, MelScale::Slaney, num_mel_bins, [0.0, 8000.0]);
        Ok(Self { mel, num_mel_bins })
    }

    /// The log-mel spectrogram, in which each bin has a mean of 0 and a standard deviation of 1.
    ///
    /// Returns `None` for less than two frames, which have no deviation.
    pub fn normalized_log_mel(&self, samples: &[f32]) -> Option<Vec<f32>> {
        let num_frames = samples.len() / HOP_LENGTH;
        if num_frames < 2 {
            return None;
        }
        // Each frame is centred on its time, so there is silence before the first sample and after the last.
        let mut padded = vec![0.0; FRAME_LENGTH / 2];
        padded.push(samples[0]);
        padded
            .extend(samples.iter().zip(&samples[1..]).map(|(previous, next)| next - PREEMPHASIS * previous));
        padded.resize(padded.len() + FRAME_LENGTH / 2, 0.0);

        let mut spectrogram =
            self.mel.compute(num_frames, |frame, offset| padded[frame * HOP_LENGTH + offset]);
        for value in &mut spectrogram {
            *value = (*value + LOG_GUARD).ln();
        }
        for bin in 0..self.num_mel_bins {
            let values = || spectrogram[bin..].iter().step_by(self.num_mel_bins).copied().map(f64::from);
            let mean = values().sum::<f64>() / num_frames as f64;
            let variance =
                values().map(|value| (value - mean).powi(2)).sum::<f64>() / (num_frames - 1) as f64;
            let deviation = variance.sqrt() + DEVIATION_EPSILON;
            for value in spectrogram[bin..].iter_mut().step_by(self.num_mel_bins) {
                *value = ((f64::from(*value) - mean) / deviation) as f32;
            }
        }
        Some(spectrogram)
    }
}
