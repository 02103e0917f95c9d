//! `/v1/audio/transcriptions` and `/v1/audio/translations`: a recording to text or subtitles.

use hanzo_engine_core::request::deserialize_seed;
use hanzo_engine_core::{AudioInput, TranscriptionRequest};
use hanzo_engine_frontend::Model;
use hanzo_engine_media::{Segment, Transcription};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Document;
use crate::common::{ApiError, MediaAccess, deserialize_at, foreign_audio, set_optional};

const MAX_FIELD_BYTES: usize = 64 << 10;
/// A segment's `seek` counts the frames of Whisper's spectrogram.
const FRAMES_PER_SECOND: f64 = 100.0;

/// The form or JSON body of `/v1/audio/transcriptions` and `/v1/audio/translations`.
#[derive(Deserialize, JsonSchema)]
pub struct AudioTranscriptionRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    /// A WAV, MP3, FLAC, Ogg, WebM or M4A file. In JSON it is a `data:` URI or a URL.
    #[schemars(with = "String", extend("format" = "binary"))]
    file: Option<String>,
    /// A code such as `en`. By default it is detected. Parakeet cannot be told.
    language: Option<String>,
    /// A text that might have come before, to guide the spelling and style of Whisper or Qwen3-ASR.
    prompt: Option<String>,
    response_format: Option<TranscriptionFormat>,
    /// From 0, the default, to 2. Whisper raises it, up to 1, while a window's text is repetitive or improbable.
    temperature: Option<f64>,
    /// For sampling above temperature 0. The default is 0.
    #[serde(default, deserialize_with = "deserialize_seed")]
    #[schemars(with = "Option<i128>")]
    seed: Option<u64>,
    /// `word` needs Whisper or Parakeet, and `verbose_json`, which always has the segments.
    timestamp_granularities: Option<Vec<Granularity>>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: Map<String, Value>,
    /// The `file` of a form.
    #[serde(skip)]
    upload: Option<AudioInput>,
    #[serde(skip)]
    media_access: MediaAccess,
    #[serde(skip)]
    translate: bool,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TranscriptionFormat {
    Json,
    Text,
    Srt,
    Vtt,
    /// With the language, the duration and timed segments.
    VerboseJson,
}

#[derive(Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Granularity {
    Segment,
    Word,
}

impl AudioTranscriptionRequest {
    /// Reads a request from the names and contents of a multipart form's parts.
    pub fn from_form(parts: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<Self, ApiError> {
        let mut fields = Map::new();
        let mut granularities = Vec::new();
        let mut upload = None;
        for (name, bytes) in parts {
            if name == "file" {
                upload = Some(AudioInput::from_bytes(bytes));
                continue;
            }
            let text = String::from_utf8(bytes).ok().filter(|text| text.len() <= MAX_FIELD_BYTES);
            let text =
                text.ok_or_else(|| ApiError::invalid(&name, "it must be UTF-8 text of up to 64 KiB"))?;
            // The items of a list are sent as `name[]`, and the fields of an object as `name[field]`.
            let name = name.split_once('[').map_or(name.as_str(), |(name, _)| name);
            match name {
                // Pages send the fields that were left blank.
                _ if text.is_empty() => {}
                "timestamp_granularities" => granularities.push(text),
                // Text that is not a number is kept, so that deserializing names the field.
                "temperature" | "seed" => {
                    fields.insert(name.into(), text.parse().unwrap_or(Value::String(text)));
                }
                _ => {
                    fields.insert(name.into(), text.into());
                }
            }
        }
        fields.insert("timestamp_granularities".into(), granularities.into());
        Ok(Self { upload, ..deserialize_at("", fields.into())? })
    }

    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// Says where a `file` that is a URL may be. By default no file is read, and no private address fetched.
    #[must_use]
    pub fn with_media_access(self, media_access: MediaAccess) -> Self {
        Self { media_access, ..self }
    }

    /// Asks for English, whatever is spoken, as `/v1/audio/translations` does.
    #[must_use]
    pub fn with_translation(self, translate: bool) -> Self {
        Self { translate, ..self }
    }

    /// The same request in the library's own terms.
    pub fn to_request(&self) -> Result<TranscriptionRequest, ApiError> {
        let route_fields =
            if self.translate { foreign_audio::TRANSLATIONS } else { foreign_audio::TRANSCRIPTIONS };
        foreign_audio::refuse(&self.other_fields, foreign_audio::RECOGNITION)?;
        foreign_audio::refuse(&self.other_fields, route_fields)?;
        if self.wants_word_timestamps()
            && !matches!(self.response_format, Some(TranscriptionFormat::VerboseJson))
        {
            let reason = "only the `response_format` `verbose_json` holds the times of words";
            return Err(ApiError::invalid("timestamp_granularities", reason));
        }
        let has_timestamps = !matches!(
            self.response_format,
            None | Some(TranscriptionFormat::Json | TranscriptionFormat::Text)
        );
        let mut request = TranscriptionRequest::new(self.audio()?)
            .with_timestamps(has_timestamps)
            .with_word_timestamps(self.wants_word_timestamps())
            .with_translation(self.translate);
        request = set_optional(request, self.seed, TranscriptionRequest::with_seed);
        request = set_optional(request, self.language.as_ref(), TranscriptionRequest::with_language);
        request = set_optional(request, self.prompt.as_ref(), TranscriptionRequest::with_prompt);
        Ok(set_optional(request, self.temperature, TranscriptionRequest::with_temperature))
    }

    /// Runs it on `model`.
    pub async fn send(self, model: &Model) -> Result<Document, ApiError> {
        let transcription = model.transcribe(self.to_request()?).await;
        let transcription = transcription.map_err(|error| {
            ApiError::from(error)
                .renaming("audio", "file")
                .renaming("word_timestamps", "timestamp_granularities")
        })?;
        let (content_type, text) = match self.response_format.unwrap_or(TranscriptionFormat::Json) {
            TranscriptionFormat::Json => {
                ("application/json", json!({"text": transcription.text}).to_string())
            }
            TranscriptionFormat::VerboseJson => {
                ("application/json", self.verbose_json(&transcription).to_string())
            }
            TranscriptionFormat::Text => ("text/plain; charset=utf-8", transcription.text + "\n"),
            TranscriptionFormat::Srt => ("text/plain; charset=utf-8", transcription.to_srt()),
            TranscriptionFormat::Vtt => ("text/vtt; charset=utf-8", transcription.to_vtt()),
        };
        Ok(Document { content_type, bytes: text.into() })
    }

    fn audio(&self) -> Result<AudioInput, ApiError> {
        if let Some(upload) = &self.upload {
            return Ok(upload.clone());
        }
        let url = self.file.as_deref().ok_or_else(|| ApiError::invalid("file", "it is required"))?;
        self.media_access.audio(url).map_err(|reason| ApiError::invalid("file", reason))
    }

    fn wants_word_timestamps(&self) -> bool {
        self.timestamp_granularities.iter().flatten().any(|&unit| unit == Granularity::Word)
    }

    fn verbose_json(&self, transcription: &Transcription) -> Value {
        let segments =
            transcription.segments.iter().enumerate().map(|(id, segment)| segment_json(id, segment));
        let mut response = json!({
            "task": if self.translate { "translate" } else { "transcribe" },
            "language": transcription.language.as_deref().unwrap_or("unknown"),
            "duration": transcription.duration,
            "text": transcription.text,
            "segments": Value::from_iter(segments),
        });
        if self.wants_word_timestamps() {
            let words = transcription.words.iter();
            response["words"] =
                words.map(|word| json!({"word": word.text, "start": word.start, "end": word.end})).collect();
        }
        response
    }
}

/// OpenAI's types require all of Whisper's measures. For other models they are zero, which passes the usual thresholds.
fn segment_json(id: usize, segment: &Segment) -> Value {
    let decoding = segment.decoding.clone().unwrap_or_default();
    json!({
        "id": id,
        "seek": (decoding.window_start * FRAMES_PER_SECOND).round() as u64,
        "start": segment.start,
        "end": segment.end,
        "text": segment.text,
        "tokens": decoding.tokens,
        "temperature": decoding.temperature,
        "avg_logprob": decoding.avg_logprob,
        "compression_ratio": decoding.compression_ratio,
        "no_speech_prob": decoding.no_speech_prob,
    })
}
