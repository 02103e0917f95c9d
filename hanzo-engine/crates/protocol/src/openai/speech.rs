//! `/v1/audio/speech`: a text to a WAV file or raw samples.

use hanzo_engine_core::SpeechRequest;
use hanzo_engine_core::request::deserialize_seed;
use hanzo_engine_frontend::Model;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Document;
use crate::common::{ApiError, foreign_audio, set_optional};

/// Raw samples say nothing of their rate, and clients expect OpenAI's.
const PCM_RATE: u32 = 24_000;

/// The body of `/v1/audio/speech`.
#[derive(Deserialize, JsonSchema)]
pub struct AudioSpeechRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    /// For Dia, `[S1]` and `[S2]` start each speaker's turn.
    input: String,
    /// Any name. Dia has no set voices, so it stands for a seed.
    voice: Option<String>,
    response_format: Option<SpeechFormat>,
    #[serde(default, deserialize_with = "deserialize_seed")]
    #[schemars(with = "Option<i128>")]
    seed: Option<u64>,
    /// From 0 to 5.
    temperature: Option<f64>,
    top_k: Option<usize>,
    top_p: Option<f64>,
    /// How strongly the text steers the sound, from 1 to 20.
    guidance_scale: Option<f32>,
    max_seconds: Option<f64>,
    /// Only 1.
    speed: Option<f64>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: Map<String, Value>,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum SpeechFormat {
    /// 16 bits, at the model's own rate. This is the default.
    Wav,
    /// 16 bits at 24 kHz, little-endian, with no header.
    Pcm,
}

impl AudioSpeechRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// The same request in the library's own terms.
    pub fn to_request(&self) -> Result<SpeechRequest, ApiError> {
        if self.speed.is_some_and(|speed| speed != 1.0) {
            return Err(ApiError::unsupported("speed", "the model has one speed"));
        }
        foreign_audio::refuse(&self.other_fields, foreign_audio::SPEECH)?;
        let seed = self.seed.or(self.voice.as_deref().map(voice_seed));
        let mut request = set_optional(SpeechRequest::new(&self.input), seed, SpeechRequest::with_seed);
        request = set_optional(request, self.temperature, SpeechRequest::with_temperature);
        request = set_optional(request, self.top_k, SpeechRequest::with_top_k);
        request = set_optional(request, self.top_p, SpeechRequest::with_top_p);
        request = set_optional(request, self.guidance_scale, SpeechRequest::with_guidance);
        Ok(set_optional(request, self.max_seconds, SpeechRequest::with_max_seconds))
    }

    /// Runs it on `model`.
    pub async fn send(self, model: &Model) -> Result<Document, ApiError> {
        let speech = model.generate_speech(self.to_request()?).await?;
        Ok(match self.response_format.unwrap_or(SpeechFormat::Wav) {
            SpeechFormat::Wav => Document { content_type: "audio/wav", bytes: speech.to_wav() },
            SpeechFormat::Pcm => {
                Document { content_type: "audio/pcm", bytes: speech.resampled(PCM_RATE)?.to_pcm() }
            }
        })
    }
}

/// Hashes a voice's name to a seed. The hash must be the same in every release, which the standard library's is not.
fn voice_seed(name: &str) -> u64 {
    name.bytes().fold(0, |seed: u64, byte| seed.wrapping_mul(257).wrapping_add(byte.into()))
}
