//! Fields of the audio routes that change the output in other servers, and that this one does not implement.

use serde_json::{Map, Value};

use crate::openai::ApiError;
use crate::openai::fields::unsupported;

/// Fields that are refused for one reason. Each comes with the values that ask for nothing new, which are accepted.
pub(crate) struct Refusal {
    fields: &'static [(&'static str, &'static [&'static str])],
    reason: &'static str,
}

const NONE: &[&str] = &[];
const OFF: &[&str] = &["false", "0"];
const ONE: &[&str] = &["1"];

/// Those of OpenAI, vLLM, whisper.cpp, and the servers of faster-whisper.
pub(crate) const OF_TRANSCRIPTIONS: &[Refusal] = &[
    Refusal { fields: &[("stream", OFF)], reason: "a transcription comes whole" },
    Refusal { fields: &[("include", NONE)], reason: "logprobs are not returned" },
    Refusal {
        fields: &[("hotwords", NONE), ("keywords", NONE), ("initial_prompt", NONE)],
        reason: "put the words in `prompt`",
    },
    Refusal { fields: &[("languages", NONE)], reason: "name one in `language`" },
    Refusal {
        fields: &[("detect_language", OFF)],
        reason: "leave out `language`, and `verbose_json` gives the one that is detected",
    },
    Refusal {
        fields: &[("word_timestamps", OFF), ("split_on_word", OFF), ("max_len", OFF)],
        reason: "use `timestamp_granularities`",
    },
    Refusal {
        fields: &[
            ("known_speaker_names", NONE),
            ("known_speaker_references", NONE),
            ("diarize", OFF),
            ("tinydiarize", OFF),
        ],
        reason: "speakers are not told apart",
    },
    Refusal {
        fields: &[("chunking_strategy", &["auto"]), ("vad", OFF), ("vad_filter", OFF)],
        reason: "there is no separate voice detector; the model itself finds the windows without speech",
    },
    Refusal {
        fields: &[("offset_t", OFF), ("offset_n", OFF), ("duration", OFF), ("max_completion_tokens", NONE)],
        reason: "the whole recording is transcribed",
    },
    Refusal {
        fields: &[
            ("use_beam_search", OFF),
            ("beam_size", &["1", "-1"]),
            ("best_of", ONE),
            ("n", ONE),
            ("length_penalty", ONE),
            ("top_p", ONE),
            ("top_k", &["0", "-1"]),
            ("min_p", OFF),
            ("frequency_penalty", OFF),
            ("presence_penalty", OFF),
            ("repetition_penalty", ONE),
            ("vllm_xargs", NONE),
        ],
        reason: "only `temperature` and `seed` steer a transcription",
    },
    Refusal {
        fields: &[
            ("temperature_inc", &["0.2"]),
            ("logprob_thold", &["-1"]),
            ("entropy_thold", &["2.4"]),
            ("no_speech_thold", &["0.6"]),
        ],
        reason: "Whisper's own thresholds are used",
    },
];

/// On the route that transcribes.
pub(crate) const WHILE_TRANSCRIBING: &[Refusal] = &[Refusal {
    fields: &[("to_language", NONE), ("translate", OFF), ("task", &["transcribe"])],
    reason: "use /v1/audio/translations, which writes English",
}];

/// On the route that translates.
pub(crate) const WHILE_TRANSLATING: &[Refusal] = &[Refusal {
    fields: &[("to_language", &["en"]), ("translate", &["true", "1"]), ("task", &["translate"])],
    reason: "this route always translates, and only into English",
}];

/// Those of OpenAI, and of the servers that add to its speech route.
pub(super) const OF_SPEECH: &[Refusal] = &[
    Refusal { fields: &[("instructions", NONE)], reason: "the model takes none" },
    Refusal { fields: &[("stream_format", &["audio"])], reason: "it must be `audio`" },
    Refusal {
        fields: &[("ref_audio", NONE), ("ref_text", NONE), ("speaker_embedding", NONE), ("task_type", NONE)],
        reason: "voices cannot be cloned or designed; `voice` or `seed` picks one",
    },
    Refusal { fields: &[("language", &["auto"])], reason: "the text alone decides it" },
    Refusal { fields: &[("max_new_tokens", NONE), ("max_tokens", NONE)], reason: "use `max_seconds`" },
    Refusal { fields: &[("cfg_scale", NONE)], reason: "use `guidance_scale`" },
    Refusal { fields: &[("sample_rate", NONE)], reason: "`wav` has the model's rate, and `pcm` 24 kHz" },
    Refusal {
        fields: &[("min_p", OFF), ("repetition_penalty", ONE), ("extra_params", NONE)],
        reason: "only `temperature`, `top_k`, `top_p`, `guidance_scale` and `seed` steer speech",
    },
];

/// Fails on the first of the `given` fields that asks for something in `refusals`.
pub(crate) fn refuse(given: &Map<String, Value>, refusals: &[Refusal]) -> Result<(), ApiError> {
    for Refusal { fields, reason } in refusals {
        for &(name, neutral) in *fields {
            let has_effect = given.get(name).is_some_and(|value| !is_neutral(value, neutral));
            unsupported([(name, has_effect, reason)])?;
        }
    }
    Ok(())
}

/// Values are compared as text, since a form's are, and numbers by their value.
fn is_neutral(value: &Value, neutral: &[&str]) -> bool {
    let text = match value {
        Value::Null => return true,
        Value::Array(items) => return items.is_empty(),
        Value::Object(fields) => return fields.is_empty(),
        Value::String(text) => text.clone(),
        Value::Bool(_) | Value::Number(_) => value.to_string(),
    };
    let number = text.parse::<f64>().ok();
    let equals =
        |other: &&str| text.eq_ignore_ascii_case(other) || (number.is_some() && number == other.parse().ok());
    text.is_empty() || neutral.iter().any(equals)
}
