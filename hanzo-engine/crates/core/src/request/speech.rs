//! Requests for speech recognition and speech synthesis.

use super::check_range;
use super::progress::ProgressCallback;
use crate::{AudioInput, Error, Result};

/// A recording of up to 12 hours, to be transcribed. A model refuses an option that it cannot honour.
#[derive(Clone, Debug)]
#[must_use]
pub struct TranscriptionRequest {
    #[doc(hidden)]
    pub audio: AudioInput,
    #[doc(hidden)]
    pub language: Option<String>,
    #[doc(hidden)]
    pub prompt: Option<String>,
    #[doc(hidden)]
    pub temperature: f64,
    #[doc(hidden)]
    pub seed: u64,
    #[doc(hidden)]
    pub timestamps: bool,
    #[doc(hidden)]
    pub word_timestamps: bool,
    #[doc(hidden)]
    pub translate: bool,
}

/// A text to be spoken. Options that are not set come from the model's generation config.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SpeechRequest {
    #[doc(hidden)]
    pub text: String,
    #[doc(hidden)]
    pub seed: Option<u64>,
    #[doc(hidden)]
    pub temperature: Option<f64>,
    #[doc(hidden)]
    pub top_k: Option<usize>,
    #[doc(hidden)]
    pub top_p: Option<f64>,
    #[doc(hidden)]
    pub guidance_scale: Option<f32>,
    #[doc(hidden)]
    pub max_seconds: Option<f64>,
    #[doc(hidden)]
    pub progress: ProgressCallback,
}

impl TranscriptionRequest {
    /// Transcribes `audio`, by default with language detection and greedy decoding.
    pub fn new(audio: AudioInput) -> Self {
        Self {
            audio,
            language: None,
            prompt: None,
            temperature: 0.0,
            seed: 0,
            timestamps: false,
            word_timestamps: false,
            translate: false,
        }
    }

    /// Names the language that is spoken by its code, such as `en`. Parakeet cannot be told.
    pub fn with_language(self, code: impl ToString) -> Self {
        Self { language: Some(code.to_string().to_lowercase()), ..self }
    }

    /// Gives Whisper or Qwen3-ASR a text that might have come before, to guide its spelling and style.
    pub fn with_prompt(self, text: impl ToString) -> Self {
        Self { prompt: Some(text.to_string()).filter(|text| !text.trim().is_empty()), ..self }
    }

    /// Sets the sampling temperature, from 0 to 2. Parakeet takes only 0.
    ///
    /// Whisper decodes a window again at higher ones, up to 1, while its text is repetitive or improbable.
    pub fn with_temperature(self, temperature: f64) -> Self {
        Self { temperature, ..self }
    }

    /// Seeds the sampling above temperature 0. The default is 0, so a recording always gives the same text.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Has Whisper time each phrase, as it always does in a recording of over 30 seconds. Parakeet always times them.
    pub fn with_timestamps(self, timestamps: bool) -> Self {
        Self { timestamps, ..self }
    }

    /// Has Whisper or Parakeet time each word as well as each phrase, in `Transcription::words`.
    pub fn with_word_timestamps(self, word_timestamps: bool) -> Self {
        Self { word_timestamps, ..self }
    }

    /// Has Whisper write in English, whatever is spoken.
    pub fn with_translation(self, translate: bool) -> Self {
        Self { translate, ..self }
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        if self.language.as_deref().is_some_and(|code| !is_language_code(code)) {
            return Err(Error::argument("language", "it must be a code such as `en`"));
        }
        check_range("temperature", Some(self.temperature), 0.0..=2.0)
    }
}

fn is_language_code(code: &str) -> bool {
    (2..=3).contains(&code.len()) && code.bytes().all(|byte| byte.is_ascii_lowercase())
}

impl From<AudioInput> for TranscriptionRequest {
    fn from(audio: AudioInput) -> Self {
        Self::new(audio)
    }
}

impl SpeechRequest {
    /// For Dia, `[S1]` and `[S2]` start each speaker's turn. A text that starts with neither is the first speaker's.
    pub fn new(text: impl ToString) -> Self {
        Self { text: text.to_string(), ..Self::default() }
    }

    /// The same seed and text give the same voice and the same samples.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Sets the sampling temperature, from 0, which is greedy decoding, to 5.
    pub fn with_temperature(self, temperature: f64) -> Self {
        Self { temperature: Some(temperature), ..self }
    }

    /// Samples from this many of the likeliest audio tokens, or with 0 from all.
    pub fn with_top_k(self, count: usize) -> Self {
        Self { top_k: Some(count), ..self }
    }

    /// Samples from the likeliest audio tokens that together have this much probability.
    pub fn with_top_p(self, probability: f64) -> Self {
        Self { top_p: Some(probability), ..self }
    }

    /// Sets the scale of classifier-free guidance, from 1, which is no guidance and half the work, to 20.
    pub fn with_guidance(self, scale: f32) -> Self {
        Self { guidance_scale: Some(scale), ..self }
    }

    /// Stops after this long, if the model's own limit is not shorter.
    pub fn with_max_seconds(self, seconds: f64) -> Self {
        Self { max_seconds: Some(seconds), ..self }
    }

    /// Calls `report` on the model's thread after each step, with the steps so far and the most that there can be.
    pub fn with_progress(self, report: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: ProgressCallback::new(report), ..self }
    }

    #[doc(hidden)]
    pub fn validate(&self) -> Result<()> {
        if self.text.trim().is_empty() {
            return Err(Error::argument("input", "there is no text to speak"));
        }
        check_range("temperature", self.temperature, 0.0..=5.0)?;
        check_range("top_p", self.top_p, 0.0..=1.0)?;
        check_range("guidance_scale", self.guidance_scale, 1.0..=20.0)?;
        check_range("max_seconds", self.max_seconds, 0.001..=3600.0)
    }
}

impl<Text: Into<String>> From<Text> for SpeechRequest {
    fn from(text: Text) -> Self {
        Self::new(text.into())
    }
}
