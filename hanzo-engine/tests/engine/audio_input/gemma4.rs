//! What is particular to Gemma 4's images and sound.

use hanzo_engine::TextMessageRole::User;
use hanzo_engine::{BlockingModel, ModelDType, ModelKind, VisionMessages};
use hanzo_engine_cpu::DType;
use hanzo_engine_media::sound::SAMPLE_RATE;
use serde_json::{Value, json};

use super::{asking_about, assert_matches, audio, errors, is_typical, load_audio_model, sound};
use crate::support::{Adapted, Tiny, assert_fails, builder};
use crate::vision::{FULL_PRECISION, noise, vision_builder};

const IMAGE_TOKEN: u32 = 260;

fn both_families() -> [Tiny; 2] {
    ["gemma4", "gemma4_unified"].map(|name| Tiny::of("hearing", name))
}

#[test]
fn what_llama_cpps_converter_writes_of_the_model_and_its_towers_matches_transformers() {
    for mut tiny in both_families() {
        if let Some(chats) = tiny.expected.get("gguf_chats") {
            tiny.expected["chats"] = chats.clone();
        }
        let folder = tempfile::tempdir().unwrap();
        let file = tiny.gguf(DType::F16).unwrap().save(&folder, "tiny.gguf");
        // The converter leaves out the processor's budget, which here is 70 tokens of 36 pixels.
        tiny.projector(DType::F16)
            .with("clip.vision.image_max_pixels", 70 * 36)
            .save(&folder, "mmproj-f16.gguf");
        assert_matches(&tiny, vision_builder(&file), is_typical);
    }
}

#[test]
fn the_config_loads_with_every_key_that_transformers_saves() {
    for mut tiny in both_families() {
        tiny.config = tiny.expected["saved_config"].clone();
        // With code of its own, a model gets no benefit of the doubt.
        tiny.config["auto_map"] = json!({"AutoModel": "modeling.Model"});
        assert_matches(&tiny, vision_builder(&tiny.folder()), |chat| chat == "both");
    }
}

#[test]
fn a_lora_of_the_decoder_and_both_towers_matches_peft() {
    let Adapted { tiny, base, source, .. } = &Adapted::named("gemma4");
    assert_matches(tiny, vision_builder(base).with_lora(source), is_typical);
    assert_matches(tiny, vision_builder(base).with_merged_lora(source), is_typical);
}

#[test]
fn it_also_loads_as_a_text_model() {
    for tiny in both_families() {
        let model = builder(&tiny.folder()).with_dtype(ModelDType::F32).build_blocking().unwrap();
        assert_eq!(model.kind(), ModelKind::Text);
        assert!(errors(&tiny, &model, |chat| chat == "text")[0].1 < FULL_PRECISION);
    }
}

#[test]
fn a_model_with_no_audio_tower_sees_and_does_not_hear() {
    let mut tiny = Tiny::of("hearing", "gemma4").with("audio_config", Value::Null);
    tiny.tensors.retain(|tensor| !tensor.name.contains("audio"));
    assert_matches(&tiny, vision_builder(&tiny.folder()), |chat| chat == "image");
    assert_fails(load_audio_model(&tiny).send_chat_request(asking_about(sound("first", 800))), "cannot hear");

    let folder = tempfile::tempdir().unwrap();
    let file = tiny.gguf(DType::F16).unwrap().save(&folder, "tiny.gguf");
    let mut projector = tiny.projector(DType::F16).with("clip.vision.image_max_pixels", 70 * 36);
    projector.metadata.as_object_mut().unwrap().retain(|key, _| !key.contains("audio"));
    projector.save(&folder, "mmproj-f16.gguf");
    assert_matches(&tiny, vision_builder(&file), |chat| chat == "image");
}

#[test]
fn an_image_of_any_shape_keeps_to_the_budget_and_to_a_limit_on_its_edge() {
    let count = |model: &BlockingModel, [width, height]: [u32; 2]| {
        let chat = VisionMessages::new().add_image_message(User, "", [noise(width, height)]);
        model.tokenize_chat(chat).unwrap().into_iter().filter(|&token| token == IMAGE_TOKEN).count()
    };
    let folder = Tiny::of("hearing", "gemma4").folder();
    let sizes = [[1, 1], [200, 100], [1000, 1], [2, 300]];
    let unlimited = vision_builder(&folder).build_blocking().unwrap();
    assert_eq!(sizes.map(|size| count(&unlimited, size)), [8 * 8, 11 * 5, 70, 70]);
    let limited = vision_builder(&folder).with_max_edge(25).build_blocking().unwrap();
    assert_eq!(sizes.map(|size| count(&limited, size)), [4 * 4, 4 * 2, 4, 4]);
}

#[test]
fn a_long_recording_is_split_into_several() {
    let model = load_audio_model(&Tiny::of("hearing", "gemma4"));
    let samples = sound("long", 30 * SAMPLE_RATE + 1000);
    let prompt = |pieces: &[&[f32]]| {
        let recordings = pieces.iter().map(|piece| audio(piece.to_vec()));
        model.tokenize_chat(VisionMessages::new().add_audio_message(User, "", recordings)).unwrap()
    };
    let (first, rest) = samples.split_at(30 * SAMPLE_RATE);
    assert_eq!(prompt(&[&samples]), prompt(&[first, rest]));
}

#[test]
fn a_tower_that_cannot_work_is_refused_by_name() {
    for (section, key, value, words) in [
        ("vision_config", "pooling_kernel_size", json!(4096), "cannot be 70 tokens"),
        ("vision_config", "patch_size", json!(4), "`image_processor.patch_size`"),
        ("vision_config", "num_key_value_heads", json!(1), "`vision_config.num_key_value_heads`"),
        ("vision_config", "head_dim", json!(18), "heads of size 18"),
        ("vision_config", "standardize", json!(false), "std_bias"),
        ("vision_config", "rope_parameters", json!({"rope_type": "yarn"}), "rope_parameters.rope_type"),
        ("audio_config", "use_clipped_linears", json!(false), "input_max"),
        ("audio_config", "attention_chunk_size", json!(4), "`attention_chunk_size` of 4"),
        ("audio_config", "attention_context_right", json!(2), "`audio_config.attention_context_right`"),
    ] {
        let mut tiny = Tiny::of("hearing", "gemma4");
        tiny.config[section][key] = value;
        assert_fails(vision_builder(&tiny.folder()).build_blocking(), words);
    }
}
