//! The fields of other servers' audio routes that are refused here. See [`foreign`](super::foreign) for why.

use serde_json::{Map, Value};

use super::ApiError;
use super::foreign::{ForeignField, field};

const OFF: &[&str] = &["false", "0"];

const USE_PROMPT: &str = "put the words in `prompt`";
const USE_GRANULARITIES: &str = "use `timestamp_granularities`";
const NO_DIARIZATION: &str = "speakers are not told apart";
const NO_VAD: &str = "there is no separate voice detector; the model itself finds the windows without speech";
const WHOLE_RECORDING: &str = "the whole recording is transcribed";
const NO_SAMPLER: &str = "only `temperature` and `seed` steer a transcription";
const FIXED_THRESHOLDS: &str = "Whisper's own thresholds are used";
const USE_TRANSLATIONS: &str = "use /v1/audio/translations, which writes English";
const ONLY_ENGLISH: &str = "this route always translates, and only into English";
const NO_CLONING: &str = "voices cannot be cloned or designed; `voice` or `seed` picks one";
const NO_SPEECH_SAMPLER: &str =
    "only `temperature`, `top_k`, `top_p`, `guidance_scale` and `seed` steer speech";

/// For both routes of speech recognition: the fields of OpenAI, vLLM, whisper.cpp and faster-whisper's servers.
pub(crate) const RECOGNITION: &[ForeignField] = &[
    field("stream", OFF, "a transcription comes whole"),
    field("include", &[], "logprobs are not returned"),
    field("hotwords", &[], USE_PROMPT),
    field("keywords", &[], USE_PROMPT),
    field("initial_prompt", &[], USE_PROMPT),
    field("languages", &[], "name one in `language`"),
    field("detect_language", OFF, "leave out `language`, and `verbose_json` gives the one that is detected"),
    field("word_timestamps", OFF, USE_GRANULARITIES),
    field("split_on_word", OFF, USE_GRANULARITIES),
    field("max_len", OFF, USE_GRANULARITIES),
    field("known_speaker_names", &[], NO_DIARIZATION),
    field("known_speaker_references", &[], NO_DIARIZATION),
    field("diarize", OFF, NO_DIARIZATION),
    field("tinydiarize", OFF, NO_DIARIZATION),
    field("chunking_strategy", &[r#""auto""#], NO_VAD),
    field("vad", OFF, NO_VAD),
    field("vad_filter", OFF, NO_VAD),
    field("offset_t", OFF, WHOLE_RECORDING),
    field("offset_n", OFF, WHOLE_RECORDING),
    field("duration", OFF, WHOLE_RECORDING),
    field("max_completion_tokens", &[], WHOLE_RECORDING),
    field("use_beam_search", OFF, NO_SAMPLER),
    field("beam_size", &["1", "-1"], NO_SAMPLER),
    field("best_of", &["1"], NO_SAMPLER),
    field("n", &["1"], NO_SAMPLER),
    field("length_penalty", &["1"], NO_SAMPLER),
    field("top_p", &["1"], NO_SAMPLER),
    field("top_k", &["0", "-1"], NO_SAMPLER),
    field("min_p", OFF, NO_SAMPLER),
    field("frequency_penalty", OFF, NO_SAMPLER),
    field("presence_penalty", OFF, NO_SAMPLER),
    field("repetition_penalty", &["1"], NO_SAMPLER),
    field("vllm_xargs", &[], NO_SAMPLER),
    field("temperature_inc", &["0.2"], FIXED_THRESHOLDS),
    field("logprob_thold", &["-1"], FIXED_THRESHOLDS),
    field("entropy_thold", &["2.4"], FIXED_THRESHOLDS),
    field("no_speech_thold", &["0.6"], FIXED_THRESHOLDS),
];

/// For `/v1/audio/transcriptions`, after [`RECOGNITION`].
pub(crate) const TRANSCRIPTIONS: &[ForeignField] = &[
    field("to_language", &[], USE_TRANSLATIONS),
    field("translate", OFF, USE_TRANSLATIONS),
    field("task", &[r#""transcribe""#], USE_TRANSLATIONS),
];

/// For `/v1/audio/translations`, after [`RECOGNITION`].
pub(crate) const TRANSLATIONS: &[ForeignField] = &[
    field("to_language", &[r#""en""#], ONLY_ENGLISH),
    field("translate", &["true", "1"], ONLY_ENGLISH),
    field("task", &[r#""translate""#], ONLY_ENGLISH),
];

/// For `/v1/audio/speech`: the fields of OpenAI, and of the servers that add to its route.
pub(crate) const SPEECH: &[ForeignField] = &[
    field("instructions", &[], "the model takes none"),
    field("stream_format", &[r#""audio""#], "it must be `audio`"),
    field("ref_audio", &[], NO_CLONING),
    field("ref_text", &[], NO_CLONING),
    field("speaker_embedding", &[], NO_CLONING),
    field("task_type", &[], NO_CLONING),
    field("language", &[r#""auto""#], "the text alone decides it"),
    field("max_new_tokens", &[], "use `max_seconds`"),
    field("max_tokens", &[], "use `max_seconds`"),
    field("cfg_scale", &[], "use `guidance_scale`"),
    field("sample_rate", &[], "`wav` has the model's rate, and `pcm` 24 kHz"),
    field("min_p", OFF, NO_SPEECH_SAMPLER),
    field("repetition_penalty", &["1"], NO_SPEECH_SAMPLER),
    field("extra_params", &[], NO_SPEECH_SAMPLER),
];

/// Fails on the first field of `table` whose given value would change the output.
pub(crate) fn refuse(given: &Map<String, Value>, table: &[ForeignField]) -> Result<(), ApiError> {
    for field in table {
        let is_neutral = match given.get(field.name) {
            None => true,
            Some(Value::String(text)) => field.is_neutral(&form_value(text)),
            Some(Value::Object(entries)) => entries.is_empty(),
            Some(value) => field.is_neutral(value),
        };
        if !is_neutral {
            return Err(ApiError::unsupported(field.name, field.advice));
        }
    }
    Ok(())
}

/// The JSON value that a form's text stands for. A form has no types, and Python's clients write `False`.
fn form_value(text: &str) -> Value {
    let text = text.to_ascii_lowercase();
    if let Ok(flag) = text.parse::<bool>() {
        return flag.into();
    }
    match text.parse::<f64>() {
        Ok(number) if number.is_finite() => number.into(),
        _ => text.into(),
    }
}
