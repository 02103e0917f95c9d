//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

use hanzo_engine_core::{AudioInput, TranscriptionRequest};
use hanzo_engine_frontend::Model;
use hanzo_engine_media::Transcription;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::fields::seed;
use super::speech::foreign;
use super::{ApiError, Document, MediaAccess, read, set};

const MAX_FIELD_BYTES: usize = 64 << 10;

/// The form or JSON body of `/v1/audio/transcriptions` and `/v1/audio/translations`.
#[derive(Deserialize, JsonSchema)]
pub struct AudioTranscriptionRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    /// A WAV, MP3, FLAC, Ogg Vorbis or M4A file. In JSON it is a `data:` URI or a URL.
    #[schemars(with = "String", extend("format" = "binary"))]
    file: Option<String>,
    /// A code such as `en`. By default it is detected.
    language: Option<String>,
    /// A text that might have come before, to guide Whisper's spelling and style.
    prompt: Option<String>,
    response_format: Option<Format>,
    /// From 0, the default, to 2. Whisper raises it, up to 1, while a window's text is repetitive or improbable.
    temperature: Option<f64>,
    /// For the draws above temperature 0. The default is 0.
    seed: Option<i128>,
    /// `word` needs Whisper and `verbose_json`, which always has the segments.
    timestamp_granularities: Option<Vec<Granularity>>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: Map<String, Value>,
    #[serde(skip)]
    upload: Option<AudioInput>,
    #[serde(skip)]
    media_access: MediaAccess,
    #[serde(skip)]
    translates: bool,
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Format {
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
    /// From the names and contents of a form's parts.
    pub fn from_form(parts: impl IntoIterator<Item = (String, Vec<u8>)>) -> Result<Self, ApiError> {
        let (mut fields, mut granularities, mut upload) = (Map::new(), Vec::new(), None);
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
                "temperature" | "seed" => {
                    fields.insert(name.into(), text.parse().unwrap_or(Value::String(text)));
                }
                _ => drop(fields.insert(name.into(), text.into())),
            }
        }
        fields.insert("timestamp_granularities".into(), granularities.into());
        Ok(Self { upload, ..read("", &fields.into())? })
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
    pub fn with_translation(self, translates: bool) -> Self {
        Self { translates, ..self }
    }

    /// What it asks of the model.
    pub fn to_request(&self) -> Result<TranscriptionRequest, ApiError> {
        let of_route = if self.translates { foreign::WHILE_TRANSLATING } else { foreign::WHILE_TRANSCRIBING };
        foreign::refuse(&self.other_fields, foreign::OF_TRANSCRIPTIONS)?;
        foreign::refuse(&self.other_fields, of_route)?;
        if self.times_words() && !matches!(self.response_format, Some(Format::VerboseJson)) {
            let reason = "only the `response_format` `verbose_json` holds the times of words";
            return Err(ApiError::invalid("timestamp_granularities", reason));
        }
        let named = |url| self.media_access.audio(url).map_err(|reason| ApiError::invalid("file", reason));
        let audio = self.upload.clone().or(self.file.as_deref().map(named).transpose()?);
        let mut request =
            TranscriptionRequest::new(audio.ok_or(ApiError::invalid("file", "it is required"))?)
                .with_timestamps(!matches!(self.response_format, None | Some(Format::Json | Format::Text)))
                .with_word_timestamps(self.times_words())
                .with_translation(self.translates);
        request = set(request, seed(self.seed)?, TranscriptionRequest::with_seed);
        request = set(request, self.language.as_ref(), TranscriptionRequest::with_language);
        request = set(request, self.prompt.as_ref(), TranscriptionRequest::with_prompt);
        Ok(set(request, self.temperature, TranscriptionRequest::with_temperature))
    }

    /// Runs it on `model`.
    pub async fn send(self, model: &Model) -> Result<Document, ApiError> {
        let heard = model.transcribe(self.to_request()?).await;
        let heard = heard.map_err(|error| {
            ApiError::from(error)
                .renaming("audio", "file")
                .renaming("word_timestamps", "timestamp_granularities")
        })?;
        let (content_type, text) = match self.response_format.unwrap_or(Format::Json) {
            Format::Json => ("application/json", json!({"text": heard.text}).to_string()),
            Format::VerboseJson => ("application/json", self.in_full(&heard).to_string()),
            Format::Text => ("text/plain; charset=utf-8", heard.text + "\n"),
            Format::Srt => ("text/plain; charset=utf-8", heard.to_srt()),
            Format::Vtt => ("text/vtt; charset=utf-8", heard.to_vtt()),
        };
        Ok(Document { content_type, bytes: text.into() })
    }

    fn times_words(&self) -> bool {
        self.timestamp_granularities.iter().flatten().any(|&unit| unit == Granularity::Word)
    }

    fn in_full(&self, heard: &Transcription) -> Value {
        let segments = heard.segments.iter().enumerate().map(
            |(id, segment)| json!({"id": id, "start": segment.start, "end": segment.end, "text": segment.text}),
        );
        let mut full = json!({
            "task": if self.translates { "translate" } else { "transcribe" },
            "language": heard.language,
            "duration": heard.duration,
            "text": heard.text,
            "segments": Value::from_iter(segments),
        });
        if self.times_words() {
            let words = heard.words.iter();
            full["words"] =
                words.map(|word| json!({"word": word.text, "start": word.start, "end": word.end})).collect();
        }
        full
    }
}
