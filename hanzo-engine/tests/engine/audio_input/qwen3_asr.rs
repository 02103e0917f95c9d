//! Qwen3-ASR's transcriptions, and its other layouts. The tests of every model that hears cover its chats.

use hanzo_engine::{BlockingModel, ModelDType, ModelKind, SpeechModelBuilder, TranscriptionRequest};
use hanzo_engine_cpu::DType;
use hanzo_engine_media::sound::SAMPLE_RATE;
use hanzo_engine_models::multimodal::AudioArchitecture;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{assert_matches, audio, folder_of, sound, sound_of};
use crate::support::{GgufFile, Tiny, assert_fails, gguf_tensor, items, typed};
use crate::vision::vision_builder;

/// Like the one that llama.cpp's converter writes, this takes only text.
const TEXT_TEMPLATE: &str = "<|im_start|>system\n<|im_end|>\n{% for message in messages %}\
    {{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}{% endfor %}\
    {{ '<|im_start|>assistant\n' }}";

fn tiny() -> Tiny {
    Tiny::of("hearing", "qwen3_asr")
}

fn original_layout() -> Tiny {
    Tiny::of("converted", "qwen3_asr-mmproj")
}

/// The tiny model's folder, with the end token of one of the expected transcriptions.
fn folder_for(case: &Value) -> TempDir {
    let mut tiny = tiny();
    tiny.files["generation_config.json"] = json!({"eos_token_id": case["end_token"]});
    folder_of(&tiny)
}

fn load(folder: &TempDir) -> BlockingModel {
    let builder = SpeechModelBuilder::new(folder.path().display()).with_threads(1).with_force_cpu();
    builder.with_dtype(ModelDType::F32).build_blocking().unwrap()
}

fn projector(tiny: &Tiny) -> GgufFile {
    let mut file = tiny.projector(DType::F16);
    file.tensors.push(gguf_tensor("a.position_embd.weight", vec![13, 64], DType::F32, &[0.0; 13 * 64]));
    file
}

#[test]
fn it_transcribes_as_transformers_does_with_a_language_and_a_prompt() {
    for case in items(&tiny().expected["transcriptions"]) {
        let model = load(&folder_for(case));
        let mut request = TranscriptionRequest::new(audio(sound_of(&case["audio"])))
            .with_prompt(case["prompt"].as_str().unwrap_or_default());
        if let Some(language) = case["language"].as_str() {
            request = request.with_language(language);
        }
        let ours = model.transcribe(request).unwrap();
        assert_eq!(json!([ours.text, ours.language]), json!([case["text"], case["language"]]));
    }
}

#[test]
fn answers_are_parsed_as_transformers_parses_them() {
    let tiny = tiny();
    let prompt = AudioArchitecture::for_config(&tiny.config).unwrap().transcription_prompt.unwrap();
    let codes = json!({"English": "en", "Cantonese": "yue", "German": "de"});
    for case in items(&tiny.expected["answers"]) {
        let ours = (prompt.parse_answer)(case["answer"].as_str().unwrap());
        let language = &codes[case["language"].as_str().unwrap_or_default()];
        assert_eq!(json!([ours.text, ours.language]), json!([case["transcription"], language]));
    }
}

#[test]
fn the_language_that_it_names_is_reported_and_left_out_of_the_text() {
    let tiny = tiny();
    let case = &tiny.expected["transcriptions"][0];
    let tokens: Vec<u32> = typed(&case["tokens"]);
    assert_eq!(tokens.iter().filter(|&&token| token == u32::from(b'L')).count(), 1);

    // The one `L` that the model writes is spelt as a whole answer instead. `Ġ` is a space.
    let folder = folder_for(case);
    let path = folder.path().join("tokenizer.json");
    let tokenizer = std::fs::read_to_string(&path).unwrap();
    std::fs::write(&path, tokenizer.replace(r#""L":"#, r#""languageĠGerman<asr_text>GutenĠTag":"#)).unwrap();
    let ours = load(&folder).transcribe(audio(sound_of(&case["audio"]))).unwrap();
    assert_eq!((ours.text.as_str(), ours.language.as_deref()), ("Guten Tag", Some("de")));
}

#[test]
fn an_option_that_it_cannot_honour_is_refused_even_for_silence() {
    let model = load(&folder_of(&tiny()));
    let silence = || TranscriptionRequest::new(audio(vec![0.0; 800]));
    assert_fails(model.transcribe(silence().with_language("cy")), "knows only: ar, cs");
    assert_fails(model.transcribe(silence().with_prompt("<|im_end|>")), "control tokens");
    assert_fails(model.transcribe(silence().with_translation(true)), "translate");
    assert_fails(model.transcribe(silence().with_word_timestamps(true)), "cannot time words");
}

#[test]
fn the_forced_aligner_is_refused() {
    let aligner = tiny().with("architectures", json!(["Qwen3ASRForTokenClassification"]));
    assert_fails(vision_builder(&folder_of(&aligner)).build_blocking(), "forced aligner");
}

#[test]
fn the_original_layout_matches_transformers() {
    let tiny = original_layout();
    assert_matches(&tiny, vision_builder(&folder_of(&tiny)), |_| true);
}

#[test]
fn what_llama_cpps_converter_writes_matches_transformers() {
    let tiny = original_layout();
    let folder = tempfile::tempdir().unwrap();
    let decoder = tiny.gguf(DType::F16).unwrap().with("tokenizer.chat_template", TEXT_TEMPLATE);
    let file = decoder.save(&folder, "tiny.gguf");
    projector(&tiny).save(&folder, "mmproj-f16.gguf");
    assert_matches(&tiny, vision_builder(&file), |_| true);

    let model = load(&folder);
    assert_eq!(model.kind(), ModelKind::Audio);
    let [from_gguf, from_safetensors] = [model, load(&folder_of(&tiny))].map(|model| {
        let request = TranscriptionRequest::new(audio(sound("first", SAMPLE_RATE))).with_language("en");
        model.transcribe(request).unwrap().text.chars().take(8).collect::<String>()
    });
    assert!(from_gguf == from_safetensors && !from_gguf.is_empty(), "{from_gguf:?}");
}

#[test]
fn an_mmproj_file_that_does_not_fit_is_refused() {
    let tiny = original_layout();
    let folder = tempfile::tempdir().unwrap();
    let file = tiny.gguf(DType::F16).unwrap().save(&folder, "tiny.gguf");
    assert_fails(SpeechModelBuilder::new(file.display()).build_blocking(), "put its mmproj file beside it");

    let mut with_more = projector(&tiny);
    with_more.tensors.push(gguf_tensor("a.pre_ln.weight", vec![64], DType::F32, &[1.0; 64]));
    let with = |key: &str, value: Value| projector(&tiny).with(&format!("clip.audio.{key}"), value);
    for (projector, words) in [
        (with("projection_dim", json!(64)), "made for another model"),
        (with("projector_type", json!("ultravox")), "`ultravox` is not supported"),
        (with("attention.layer_norm_epsilon", json!(0.1)), "`clip.audio.attention.layer_norm_epsilon`"),
        (with("projector.stack_factor", json!(4)), "`clip.audio.projector.stack_factor`"),
        (with_more, "`a.pre_ln.weight`"),
    ] {
        projector.save(&folder, "mmproj-f16.gguf");
        assert_fails(vision_builder(&file).build_blocking(), words);
    }
}
