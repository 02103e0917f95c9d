//! Whisper's temperature fallback: a window whose text is repetitive or improbable is decoded again, each time hotter.
//! The thresholds are those of OpenAI's code.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use hanzo_engine_core::Result;

/// Above this probability of the no-speech token, a window may hold no speech.
pub(super) const NO_SPEECH_THRESHOLD: f32 = 0.6;
/// Below this mean logprob, a text is improbable.
const LOGPROB_THRESHOLD: f32 = -1.0;
/// A text that zlib shrinks by more than this is repetitive.
const COMPRESSION_RATIO_THRESHOLD: f32 = 2.4;
const TEMPERATURE_STEP: f64 = 0.2;
const MAX_FALLBACK_TEMPERATURE: f64 = 1.0;

/// How to make one attempt.
#[derive(Clone, Copy)]
pub struct Retry {
    /// 0 for the first attempt.
    pub index: u64,
    pub temperature: f64,
    /// Whether an earlier attempt was repetitive.
    pub follows_loop: bool,
}

/// One decoding of a window.
pub struct Attempt {
    /// Text and timestamp tokens, without the end token.
    pub tokens: Vec<u32>,
    pub text: String,
    pub temperature: f64,
    pub mean_logprob: f32,
    /// Whether the model wrote the end token, and so was not cut off.
    pub is_finished: bool,
}

impl Attempt {
    /// Whether both end by themselves on the same words, whatever their case and punctuation.
    fn agrees_with(&self, other: &Self) -> bool {
        let letters = |text: &str| text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "");
        self.is_finished && other.is_finished && letters(&self.text) == letters(&other.text)
    }
}

pub(super) fn is_repetitive(text: &str) -> bool {
    compression_ratio(text) > COMPRESSION_RATIO_THRESHOLD
}

/// By how much zlib shrinks a text.
pub(super) fn compression_ratio(text: &str) -> f32 {
    let text = text.trim().as_bytes();
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    let compressed = encoder.write_all(text).and_then(|()| encoder.finish());
    compressed.map_or(0.0, |compressed| text.len() as f32 / compressed.len() as f32)
}

/// Calls `decode` at rising temperatures until an attempt passes. `None` means no speech.
///
/// If none passes, the result is the coolest attempt that is not repetitive, or else the first.
pub fn decode_with_fallback(
    first_temperature: f64,
    no_speech_probability: f32,
    mut decode: impl FnMut(Retry) -> Result<Attempt>,
) -> Result<Option<Attempt>> {
    let mut repetitive: Vec<Attempt> = Vec::new();
    let mut improbable = None;
    for index in 0.. {
        let temperature = first_temperature + TEMPERATURE_STEP * index as f64;
        if index > 0 && temperature > MAX_FALLBACK_TEMPERATURE + 1e-9 {
            break;
        }
        let attempt = decode(Retry { index, temperature, follows_loop: !repetitive.is_empty() })?;
        let is_improbable = attempt.mean_logprob < LOGPROB_THRESHOLD;
        if is_improbable && no_speech_probability > NO_SPEECH_THRESHOLD {
            return Ok(None);
        }
        if is_repetitive(&attempt.text) {
            // People do repeat themselves. A loop ends by chance, so two draws that agree are what was said.
            if let Some(position) = repetitive.iter().position(|earlier| earlier.agrees_with(&attempt)) {
                return Ok(Some(repetitive.swap_remove(position)));
            }
            repetitive.push(attempt);
        } else if is_improbable {
            improbable.get_or_insert(attempt);
        } else {
            return Ok(Some(attempt));
        }
    }
    Ok(improbable.or(repetitive.into_iter().next()))
}
