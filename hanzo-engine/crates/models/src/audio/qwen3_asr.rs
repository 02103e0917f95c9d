//! Qwen3-ASR: Qwen 3 Omni's audio encoder before a Qwen 3 that is trained only to transcribe.
//!
//! It is published in two layouts: transformers' own, and an earlier one that has Qwen 3 Omni's `thinker_config`.

use hanzo_engine_core::{Error, Result, TranscriptionRequest};
use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_text::PlaceholderFormat;
use serde_json::{Value, json};

use super::qwen3_omni::{self, AUDIO_TOKEN, Framing};
use super::whisper::encoder;
use super::{AUDIO_CONFIG, Configured};
use crate::config::with_defaults;
use crate::gguf::Keys;
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{
    AudioArchitecture, AudioMmprojMapping, MultimodalConfig, TranscriptionAnswer, TranscriptionPrompt,
};
use crate::names::{NameTable, replace_in_names};
use crate::settings::KeySet;

pub(crate) const ARCHITECTURE: AudioArchitecture = AudioArchitecture {
    name: "qwen3_asr",
    decoder: Some("qwen3"),
    // The template that llama.cpp's converter writes takes only text, so the marker may be put into a message.
    placeholders: PlaceholderFormat {
        marker: AUDIO_MARKER,
        inline_suffix: Some(""),
        ..PlaceholderFormat::new(AUDIO_TOKEN)
    },
    transcription_prompt: Some(TranscriptionPrompt { render: transcription_prompt, parse_answer }),
    keys: &[&KEYS, &encoder::KEYS, &qwen3_omni::KEYS, &AUDIO_KEYS],
    processor_keys: ProcessorKeys { class_prefixes: &["Qwen3ASR", "Whisper"], keys: &PROCESSOR_KEYS },
    mmproj: Some(AudioMmprojMapping {
        projector_type: "qwen3a",
        decoder: "qwen3",
        tensors: &[GGUF_TENSORS],
        derived_tensors: &["a.position_embd.weight"],
        configs: gguf_configs,
    }),
    adapt_tensors: |tensors| replace_in_names(tensors, &[("thinker.", "")]),
    configure,
};

const AUDIO_MARKER: &str = "<|audio_start|><|audio_pad|><|audio_end|>";
/// In an answer, this ends the name of the language and starts the transcript.
const TEXT_MARKER: &str = "<asr_text>";

const FRAMING: Framing =
    Framing { min_samples: SAMPLE_RATE / 2, pads_only_chunk: true, marker: AUDIO_MARKER };

/// This key is for the forced aligner, which is refused.
const KEYS: KeySet = KeySet { harmless: "token_classification_bias", ..KeySet::NONE };

/// The positions are computed, as many as a chunk has.
const AUDIO_KEYS: KeySet = KeySet { harmless: "max_position_embeddings", ..AUDIO_CONFIG };

const PROCESSOR_KEYS: KeySet = KeySet {
    // A recording is never padded or cut to `chunk_length`, from which the other three are derived.
    harmless: "chunk_length n_samples nb_max_frames mel_filters",
    fixed: "n_fft=400 n_window=50 min_length=8000",
    ..KeySet::NONE
};

const GGUF_TENSORS: &NameTable = &[
    ("a.conv2d.#", "audio_tower.conv2d#"),
    ("a.conv_out", "audio_tower.conv_out"),
    ("a.blk.#.ln1", "audio_tower.layers.#.self_attn_layer_norm"),
    ("a.blk.#.attn_q", "audio_tower.layers.#.self_attn.q_proj"),
    ("a.blk.#.attn_k", "audio_tower.layers.#.self_attn.k_proj"),
    ("a.blk.#.attn_v", "audio_tower.layers.#.self_attn.v_proj"),
    ("a.blk.#.attn_out", "audio_tower.layers.#.self_attn.out_proj"),
    ("a.blk.#.ln2", "audio_tower.layers.#.final_layer_norm"),
    ("a.blk.#.ffn_up", "audio_tower.layers.#.fc1"),
    ("a.blk.#.ffn_down", "audio_tower.layers.#.fc2"),
    ("a.post_ln", "audio_tower.ln_post"),
    ("mm.a.mlp.#", "audio_tower.proj#"),
];

const GGUF_SETTINGS: &NameTable = &[
    ("embedding_length", "d_model"),
    ("feed_forward_length", "encoder_ffn_dim"),
    ("block_count", "encoder_layers"),
    ("attention.head_count", "encoder_attention_heads"),
    ("num_mel_bins", "num_mel_bins"),
];

/// The code of each language, and the name that the model has for it.
#[rustfmt::skip]
const LANGUAGES: [(&str, &str); 30] = [
    ("ar", "Arabic"), ("cs", "Czech"), ("da", "Danish"), ("de", "German"), ("el", "Greek"), ("en", "English"),
    ("es", "Spanish"), ("fa", "Persian"), ("fi", "Finnish"), ("fil", "Filipino"), ("fr", "French"), ("hi", "Hindi"),
    ("hu", "Hungarian"), ("id", "Indonesian"), ("it", "Italian"), ("ja", "Japanese"), ("ko", "Korean"),
    ("mk", "Macedonian"), ("ms", "Malay"), ("nl", "Dutch"), ("pl", "Polish"), ("pt", "Portuguese"),
    ("ro", "Romanian"), ("ru", "Russian"), ("sv", "Swedish"), ("th", "Thai"), ("tr", "Turkish"),
    ("vi", "Vietnamese"), ("yue", "Cantonese"), ("zh", "Chinese"),
];

/// A text that comes this many times in a row is taken for a loop of the decoder, as in Qwen's own library.
const LOOP_REPEATS: usize = 20;
/// The most characters in a text that is looked for in that way.
const MAX_LOOP_LEN: usize = 20;

fn configure(MultimodalConfig { config, processor, .. }: &MultimodalConfig) -> Result<Configured> {
    if config["architectures"][0] == "Qwen3ASRForTokenClassification" {
        return Err(Error::Unsupported("Qwen3's forced aligner is not supported; use Qwen3-ASR".into()));
    }
    let defaults = json!({"d_model": 1024, "encoder_ffn_dim": 4096, "encoder_layers": 24, "encoder_attention_heads": 16});
    qwen3_omni::configure_encoder(&with_defaults(&config["audio_config"], defaults), processor, FRAMING)
}

fn gguf_configs(keys: &Keys) -> [Value; 2] {
    let mut audio_config = json!({});
    keys.copy(GGUF_SETTINGS, &mut audio_config);
    // The encoder's epsilon is fixed, so any other stays unread and is refused.
    keys.read("attention.layer_norm_epsilon", |value| {
        value.as_f64().filter(|&epsilon| epsilon as f32 == 1e-5)
    });
    [json!({"audio_config": audio_config}), Value::Null]
}

/// The request's `prompt` is the system message. A language is forced by starting the answer with its name.
fn transcription_prompt(request: &TranscriptionRequest) -> Result<String> {
    let context = request.prompt.as_deref().unwrap_or_default();
    if context.contains("<|") {
        return Err(Error::argument(
            "prompt",
            "it must not hold `<|`, with which the model's control tokens start",
        ));
    }
    let answer_start = match &request.language {
        Some(code) => format!("language {}{TEXT_MARKER}", language_name(code)?),
        None => String::new(),
    };
    Ok(format!(
        "<|im_start|>system\n{context}<|im_end|>\n<|im_start|>user\n{AUDIO_MARKER}<|im_end|>\n\
         <|im_start|>assistant\n{answer_start}"
    ))
}

fn language_name(code: &str) -> Result<&'static str> {
    let Some(&(_, name)) = LANGUAGES.iter().find(|(known, _)| *known == code) else {
        let known = LANGUAGES.map(|(code, _)| code).join(", ");
        return Err(Error::argument("language", format!("this model knows only: {known}")));
    };
    Ok(name)
}

/// An answer is `language English<asr_text>` and the transcript, or the transcript alone if the language was forced.
fn parse_answer(answer: &str) -> TranscriptionAnswer {
    let answer = without_loops(answer.trim());
    let (preamble, text) = answer.split_once(TEXT_MARKER).unwrap_or(("", &answer));
    let stated_name = preamble.split_whitespace().nth(1).unwrap_or_default();
    let language = LANGUAGES.iter().find(|(_, name)| name.eq_ignore_ascii_case(stated_name));
    TranscriptionAnswer { text: text.trim().into(), language: language.map(|&(code, _)| code) }
}

/// Keeps only the first round of each loop.
fn without_loops(text: &str) -> String {
    let characters = Vec::from_iter(text.chars());
    let mut rest = &characters[..];
    let mut kept = String::new();
    while !rest.is_empty() {
        let repeats = |len: usize| rest.chunks_exact(len).take_while(|round| *round == &rest[..len]).count();
        let (len, count) = (1..=MAX_LOOP_LEN)
            .map(|len| (len, repeats(len)))
            .find(|&(_, count)| count >= LOOP_REPEATS)
            .unwrap_or((1, 1));
        kept.extend(&rest[..len]);
        rest = &rest[len * count..];
    }
    kept
}
