//! The architectures for sound: the towers that let a decoder hear, Whisper, and Dia with its codec.

pub mod dac;
pub mod dia;
pub(crate) mod gemma3n;
pub(crate) mod phi4;
pub(crate) mod qwen3_omni;
mod translator;
pub(crate) mod voxtral;
pub mod whisper;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_media::sound::SAMPLE_RATE;
use serde_json::Value;

use crate::multimodal::{AudioArchitecture, AudioProcessor, MultimodalConfig, ProcessedInput};

/// The samples from one frame of a spectrogram to the next, in all these models.
const HOP: usize = SAMPLE_RATE / 100;
const MAX_BANDS: usize = 512;

type Configured = crate::multimodal::ConfiguredModality<AudioProcessor>;

/// Refuses a config that differs from its class's in one of these, which no published model does.
fn require_usual(processor: &Value, usual: Value) -> Result<()> {
    let differs = |(key, usual): &(&String, &Value)| match &processor[*key] {
        Value::Null => false,
        stated => {
            stated.as_f64().zip(usual.as_f64()).map_or(stated != *usual, |(stated, usual)| stated != usual)
        }
    };
    match usual.as_object().into_iter().flatten().find(differs) {
        Some((key, usual)) => {
            Err(Error::Unsupported(format!("its hearing is supported only where `{key}` is {usual}")))
        }
        None => Ok(()),
    }
}

fn checked_bands(bands: usize) -> Result<usize> {
    (bands <= MAX_BANDS)
        .then_some(bands)
        .ok_or_else(|| Error::InvalidModel(format!("it cannot hear over {MAX_BANDS} bands")))
}

/// For each position, the sines of waves of many lengths and then their cosines.
fn sinusoids(positions: impl Iterator<Item = isize>, width: usize) -> Vec<f32> {
    let (half, mut table) = (width / 2, Vec::new());
    let frequency = |pair: usize| (-(pair as f32) * (1e4_f32.ln() / (half.max(2) - 1) as f32)).exp();
    for position in positions {
        for function in [f32::sin, f32::cos] {
            table.extend((0..half).map(|pair| function(position as f32 * frequency(pair))));
        }
    }
    table
}
