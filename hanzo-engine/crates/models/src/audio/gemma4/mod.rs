//! Gemma 4's audio. Each token stands for 40 ms of a recording.
//!
//! `gemma4` encodes a spectrogram with a conformer (`conformer.rs`). `gemma4_unified` has no encoder, and only projects
//! each token's samples (`unified.rs`).

mod conformer;
mod gguf;
mod unified;

use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_media::sound::{MelScale, MelSpectrogram, SAMPLE_RATE};
use hanzo_engine_text::PlaceholderFormat;
use serde::Deserialize;
use serde_json::json;
pub(crate) use unified::ARCHITECTURE as UNIFIED;

use self::conformer::{Conformer, ConformerConfig, SUBSAMPLING};
use super::{Configured, HOP_LENGTH, checked_mel_bins};
use crate::config::{Dimension, parse, with_defaults};
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput};
use crate::settings::KeySet;

pub(crate) const GEMMA4: AudioArchitecture = AudioArchitecture {
    name: "gemma4",
    decoder: None,
    placeholders: PlaceholderFormat::new(AUDIO_TOKEN),
    transcription_prompt: None,
    keys: &[&conformer::KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Gemma4Audio"], keys: &PROCESSOR_KEYS },
    mmproj: Some(gguf::CONFORMER),
    adapt_tensors: std::convert::identity,
    configure,
};

const AUDIO_TOKEN: &str = "<|audio|>";
const FRAME_LENGTH: usize = 320;
const FFT_LENGTH: usize = 512;
const MEL_FLOOR: f32 = 1e-3;
/// transformers drops all that follows this much of a recording. Here the rest becomes more items.
const SAMPLES_PER_ITEM: usize = 30 * SAMPLE_RATE;

const PROCESSOR_KEYS: KeySet = KeySet {
    // There is no pre-emphasis for this to choose a kind of.
    harmless: "preemphasis_htk_flavor",
    fixed:
        "frame_length=320 frame_length_ms=20 hop_length_ms=10 fft_length=512 fft_overdrive=false preemphasis=0
        min_frequency=0 max_frequency=8000 input_scale_factor=1 mel_floor=1e-3",
    ..KeySet::NONE
};

#[derive(Deserialize)]
struct ExtractorConfig {
    feature_size: Dimension,
}

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    let conformer = ConformerConfig::new(&config["audio_config"])?;
    let ExtractorConfig { feature_size } = parse(&with_defaults(processor, json!({"feature_size": 128})))?;
    let num_mel_bins = checked_mel_bins(feature_size.0)?;

    let window = MelSpectrogram::hann_window(FRAME_LENGTH);
    let mel = MelSpectrogram::new(window, FFT_LENGTH, MelScale::Htk, num_mel_bins, [0.0, 8000.0]);
    let processor = Gemma4Processor { mel: mel.with_magnitudes() };
    Ok(Configured::new(Box::new(processor), move |root, text_hidden_size| {
        Conformer::load(root, &conformer, num_mel_bins, text_hidden_size)
    }))
}

/// Items whose placeholders each stand between the tokens that open and close a recording.
fn enclosed(items: Vec<MultimodalItem>) -> ProcessedInput {
    let mut replacement = String::new();
    for item in &items {
        replacement += &format!("<|audio>{}<audio|>", AUDIO_TOKEN.repeat(item.num_tokens()));
    }
    ProcessedInput { replacement, items }
}

struct Gemma4Processor {
    mel: MelSpectrogram,
}

impl AudioProcessor for Gemma4Processor {
    fn process(&self, samples: &[f32], _has_images: bool) -> Result<ProcessedInput> {
        Ok(enclosed(samples.chunks(SAMPLES_PER_ITEM).map(|clip| self.item(clip)).collect()))
    }
}

impl Gemma4Processor {
    /// The first frame is centred on the first sample. A later frame counts only if a sample follows it.
    fn item(&self, samples: &[f32]) -> MultimodalItem {
        const LEADING_ZEROS: usize = FRAME_LENGTH / 2;
        let num_frames = (LEADING_ZEROS + samples.len()).saturating_sub(FRAME_LENGTH + 1) / HOP_LENGTH + 1;
        let mel = self.mel.compute(num_frames, |frame, offset| {
            let index = (frame * HOP_LENGTH + offset).checked_sub(LEADING_ZEROS);
            index.and_then(|index| samples.get(index)).copied().unwrap_or(0.0)
        });
        let log_mel = mel.into_iter().map(|value| (value + MEL_FLOOR).ln()).collect();
        MultimodalItem::audio(log_mel, [0; 3], num_frames.div_ceil(SUBSAMPLING))
    }
}
