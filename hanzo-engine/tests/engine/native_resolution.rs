//! Muse Glimmer and GLM-4.6V: how many tokens an image has, and the settings that their tiny checkpoints do not show.

use hanzo_engine::TextMessageRole::User;
use hanzo_engine::{BlockingModel, ModelDType, ModelKind, VisionMessages};
use hanzo_engine_cpu::DType;
use serde_json::json;

use super::architectures::{FULL_PRECISION, assert_matches};
use super::support::{Tiny, assert_fails, builder, typed};
use super::vision::{noise, vision_builder};

const NAMES: [&str; 2] = ["muse_glimmer", "glm4v"];

fn image_tokens(model: &BlockingModel, width: u32, height: u32) -> u32 {
    const PLACEHOLDER: u32 = 260;
    let chat = VisionMessages::new().add_image_message(User, "", [noise(width, height)]);
    model.tokenize_chat(chat).unwrap().into_iter().filter(|&token| token == PLACEHOLDER).count() as u32
}

#[test]
fn an_image_of_any_size_has_as_many_tokens_as_in_transformers() {
    for name in NAMES {
        let tiny = Tiny::of("vision", name);
        let model = vision_builder(&tiny.folder()).build_blocking().unwrap();
        for [width, height, expected] in typed::<Vec<[u32; 3]>>(&tiny.expected["token_counts"]) {
            assert_eq!(image_tokens(&model, width, height), expected, "{name} at {width}x{height}");
        }
    }
}

#[test]
fn a_limit_on_the_edge_makes_fewer_tokens() {
    for name in NAMES {
        let folder = Tiny::of("vision", name).folder();
        let model = vision_builder(&folder).with_max_edge(32).build_blocking().unwrap();
        assert_eq!(image_tokens(&model, 200, 100), 4 * 2, "{name}");
    }
}

#[test]
fn each_loads_without_its_tower_when_only_text_is_asked_for() {
    for name in NAMES {
        let model = builder(&Tiny::of("vision", name).folder()).build_blocking().unwrap();
        assert_eq!(model.kind(), ModelKind::Text, "{name}");
    }
}

#[test]
fn a_glimmer_gguf_file_may_give_its_sliding_layers_as_a_period() {
    let tiny = Tiny::named("muse_glimmer_text");
    let folder = tempfile::tempdir().unwrap();
    let file = tiny.gguf(DType::F16).unwrap().with("muse-glimmer.attention.sliding_window_pattern", 2);
    assert_matches(
        &tiny,
        builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32),
        FULL_PRECISION,
    );
}

#[test]
fn settings_that_cannot_work_are_refused_by_name() {
    for (name, section, key, value, words) in [
        ("muse_glimmer", "text_config", "layer_rope_theta", json!([500, 0]), "`layer_rope_theta`"),
        ("muse_glimmer", "vision_config", "pos_emb_width", json!(4), "`pos_emb_width`"),
        (
            "muse_glimmer",
            "vision_config",
            "layer_types",
            json!(["linear_attention"]),
            "`vision_config.layer_types`",
        ),
        ("muse_glimmer", "vision_config", "merge_size", json!(1), "`image_processor.merge_size`"),
        ("glm4v", "vision_config", "num_heads", json!(32), "impossible head size"),
        ("glm4v", "vision_config", "patch_size", json!(1000), "impossible patch size"),
        ("glm4v", "vision_config", "image_size", json!(1), "position_embedding"),
    ] {
        let mut tiny = Tiny::of("vision", name);
        tiny.config[section][key] = value;
        assert_fails(vision_builder(&tiny.folder()).build_blocking(), words);
    }
}
