//! Kimi K2.5's files, which Moonshot and transformers write differently.

use hanzo_engine::{ModelBuilder, ModelKind};
use serde_json::{Value, json};

use super::support::{Tiny, assert_fails};
use super::vision::{assert_matches, vision_builder};

fn keep_keys(object: &mut Value, is_kept: impl Fn(&str) -> bool) {
    object.as_object_mut().unwrap().retain(|key, _| is_kept(key));
}

#[test]
fn either_spelling_of_the_settings_is_enough() {
    for is_moonshots in [true, false] {
        let mut tiny = Tiny::of("vision", "kimi_k25");
        keep_keys(&mut tiny.config["vision_config"], |key| {
            key == "patch_size" || (key.starts_with("vt_") || key.starts_with("init_")) == is_moonshots
        });
        keep_keys(&mut tiny.files["preprocessor_config.json"], |key| {
            (key == "media_proc_cfg") == is_moonshots
        });
        assert_matches(&tiny, vision_builder(&tiny.folder()));
    }
}

#[test]
fn a_nested_processor_setting_that_would_be_dropped_is_refused() {
    let mut tiny = Tiny::of("vision", "kimi_k25");
    tiny.files["preprocessor_config.json"]["media_proc_cfg"]["fixed_output_tokens"] = json!(64);
    assert_fails(
        vision_builder(&tiny.folder()).build_blocking(),
        "`image_processor.fixed_output_tokens` = 64",
    );
}

#[test]
fn without_the_token_for_images_it_is_a_text_model() {
    let mut tiny = Tiny::of("vision", "kimi_k25");
    tiny.files["tokenizer.json"] = json!({"added_tokens": []});
    let folder = tiny.folder();
    let model = ModelBuilder::new(folder.path().display()).with_force_cpu().build_blocking().unwrap();
    assert_eq!(model.kind(), ModelKind::Text);
    assert_fails(vision_builder(&folder).build_blocking(), "lacks `<|media_pad|>`");
}
