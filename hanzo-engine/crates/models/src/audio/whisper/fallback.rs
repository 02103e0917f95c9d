//! Whisper's tests of a decoded window, and the rising temperatures at which one that fails them is decoded again.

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

/// One decoding of a window.
pub(super) struct Attempt {
    /// Text and timestamp tokens, without the end token.
    pub tokens: Vec<u32>,
    pub text: String,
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
    let text = text.trim().as_bytes();
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::default());
    let compressed = encoder.write_all(text).and_then(|()| encoder.finish());
    compressed
        .is_ok_and(|compressed| text.len() as f32 > COMPRESSION_RATIO_THRESHOLD * compressed.len() as f32)
}

/// Calls `decode` with each retry's number and temperature until an attempt passes. `None` means no speech.
///
/// If none passes, the result is the coolest attempt that is not repetitive, or else the first.
pub(super) fn decode_with_fallback(
    first_temperature: f64,
    no_speech_probability: f32,
    mut decode: impl FnMut(u64, f64) -> Result<Attempt>,
) -> Result<Option<Attempt>> {
    let mut repetitive: Vec<Attempt> = Vec::new();
    let mut improbable = None;
    for retry in 0.. {
        let temperature = first_temperature + TEMPERATURE_STEP * retry as f64;
        if retry > 0 && temperature > MAX_FALLBACK_TEMPERATURE + 1e-9 {
            break;
        }
        let attempt = decode(retry, temperature)?;
        let is_improbable = attempt.mean_logprob < LOGPROB_THRESHOLD;
        if is_improbable && no_speech_probability > NO_SPEECH_THRESHOLD {
            return Ok(None);
        }
        if is_repetitive(&attempt.text) {
            // People do repeat themselves. A loop ends by chance, so two draws that agree are what was said.
            if let Some(index) = repetitive.iter().position(|earlier| earlier.agrees_with(&attempt)) {
                return Ok(Some(repetitive.swap_remove(index)));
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

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the text that is chosen among these attempts, and the temperatures that were tried, in tenths.
    fn choose(first: f64, no_speech: f32, attempts: &[(&str, f32)]) -> (Option<String>, Vec<f64>) {
        let mut tried = Vec::new();
        let chosen = decode_with_fallback(first, no_speech, |retry, temperature| {
            tried.push((temperature * 10.0).round());
            let (text, mean_logprob) = attempts[(retry as usize).min(attempts.len() - 1)];
            Ok(Attempt {
                tokens: Vec::new(),
                text: text.into(),
                mean_logprob,
                is_finished: text.ends_with('.'),
            })
        });
        (chosen.unwrap().map(|attempt| attempt.text), tried)
    }

    #[test]
    fn a_window_is_decoded_again_only_while_it_fails() {
        let (good, looping) = ("The bus is late.", "no, ".repeat(60));
        let kept = |text: &str| Some(text.to_owned());
        assert_eq!(choose(0.0, 0.1, &[(good, -0.3)]), (kept(good), vec![0.0]));
        assert_eq!(choose(0.0, 0.9, &[(good, -0.3)]), (kept(good), vec![0.0]));
        assert_eq!(choose(0.0, 0.9, &[("you", -1.3)]), (None, vec![0.0]));
        assert_eq!(
            choose(0.0, 0.1, &[(&looping, -0.2), ("Bus slate", -1.2), (good, -0.8)]),
            (kept(good), vec![0.0, 2.0, 4.0])
        );
        assert_eq!(
            choose(0.0, 0.1, &[(&looping, -0.2), ("Bus slate", -1.2), ("Buzz", -2.0)]),
            (kept("Bus slate"), vec![0.0, 2.0, 4.0, 6.0, 8.0, 10.0])
        );
        assert_eq!(choose(0.7, 0.1, &[(&looping, -0.2)]), (kept(&looping), vec![7.0, 9.0]));
        assert_eq!(choose(1.5, 0.1, &[("Buzz", -2.0)]), (kept("Buzz"), vec![15.0]));
    }

    #[test]
    fn a_repetition_that_two_draws_agree_on_is_kept() {
        let said = "Mind the gap. ".repeat(8) + "Thanks.";
        let attempts = [(said.as_str(), -0.2), (&said.replacen('.', ",", 1), -0.3), ("Mind the cap.", -0.9)];
        assert_eq!(choose(0.0, 0.1, &attempts), (Some(said.clone()), vec![0.0, 2.0]));
    }
}
