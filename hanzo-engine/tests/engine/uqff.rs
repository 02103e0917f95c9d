//! Writes models to UQFF and GGUF files, and reads this engine's UQFF and mistral.rs's.

mod integrity;

use std::path::Path;

use hanzo_engine::{
    IsqBits, IsqType, ModelBuilder, ModelDType, TextMessageRole, TextMessages, TextModelBuilder,
};
use hanzo_engine_cpu::DType;

use super::architectures::{FULL_PRECISION, assert_matches, relative_error};
use super::support::{Tiny, assert_fails, builder, expected_folder, logits, on, reference_tokens, targets};

fn reference_prompt_logits(builder: TextModelBuilder) -> Vec<f32> {
    logits(&builder.build_blocking().unwrap(), &reference_tokens(41))
}

fn count_files(folder: impl AsRef<Path>) -> usize {
    folder.as_ref().read_dir().unwrap().count()
}

#[test]
fn every_architecture_gives_the_same_bits_from_its_file() {
    for tiny in Tiny::all().chain([Tiny::of("formats", "mxfp4")]) {
        let folder = tiny.folder();
        let scratch = tempfile::tempdir().unwrap();
        let gguf = tiny.gguf(DType::F16).map(|file| file.save(&scratch, "tiny.gguf"));
        for source in gguf.into_iter().chain([folder.path().into()]) {
            let direct = builder(&source).with_auto_isq(IsqBits::Four);
            let path = scratch.path().join("tiny.uqff");
            direct.clone().quantize_blocking(&path).unwrap();
            assert!(
                reference_prompt_logits(builder(&path)) == reference_prompt_logits(direct),
                "{} from {source:?}",
                tiny.name
            );
        }
    }
}

#[test]
fn a_file_needs_nothing_else_and_runs_on_every_backend() {
    let tiny = Tiny::named("qwen3_moe");
    let scratch = tempfile::tempdir().unwrap();
    let folder = tiny.folder();
    let path = scratch.path().join("tiny.uqff");
    let chat = || TextMessages::new().add_message(TextMessageRole::User, "Hi");
    let prompt = builder(&folder)
        .write_uqff(path.clone())
        .build_blocking()
        .unwrap()
        .apply_chat_template(chat())
        .unwrap();
    drop(folder);
    for name in [path.as_path(), scratch.path()] {
        let model = builder(name).build_blocking().unwrap();
        assert_eq!(
            (&*model.info().format, model.apply_chat_template(chat()).unwrap()),
            ("uqff", prompt.clone())
        );
    }
    for target in targets() {
        assert_matches(&tiny, on(target, builder(&path)).with_dtype(ModelDType::F32), FULL_PRECISION);
    }
}

#[test]
fn embedders_give_the_same_bits_from_their_files() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("tiny.uqff");
    for tiny in Tiny::all_of("readers") {
        let folder = tiny.folder();
        let open = |path: &Path| ModelBuilder::new(path.display()).with_threads(1).with_force_cpu();
        let direct = open(folder.path()).with_isq(IsqType::Q8_0);
        direct.clone().quantize_blocking(&path).unwrap();
        let [from_file, from_source] = [open(&path), direct].map(|builder| {
            let model = builder.build_blocking().unwrap();
            (
                model.generate_embedding("Some words").ok(),
                model.classify("Some words").map(|all| all[0].score).ok(),
            )
        });
        assert!(from_file == from_source && from_file != (None, None), "{}", tiny.name);
    }
}

#[test]
fn a_stored_file_of_each_version_opens() {
    let tiny = Tiny::of("stored", "model");
    for name in ["version-1.uqff", "version-1-from-gguf.uqff", "version-2-from-gguf.uqff"] {
        builder(&expected_folder().join("stored").join(name)).download_blocking().unwrap();
        let error = relative_error(&tiny, builder(&expected_folder().join("stored").join(name)));
        assert!(error < 0.15, "{name} is off by {error}");
    }
}

#[test]
fn a_folder_that_mistral_rs_wrote_opens() {
    let tiny = Tiny::of("stored", "model");
    let folder = expected_folder().join("stored/mistral.rs");
    for builder in [
        builder(&folder),
        builder(&folder.join("tiny-0.uqff")),
        builder(&folder).from_uqff(vec!["tiny-0.uqff".into()]),
    ] {
        let error = relative_error(&tiny, builder);
        assert!(error < 0.15, "it is off by {error}");
    }
}

#[test]
fn a_damaged_or_newer_file_is_refused() {
    let sound = std::fs::read(expected_folder().join("stored/version-1.uqff")).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    let load = |name: &str, bytes: &[u8]| {
        std::fs::write(scratch.path().join(name), bytes).unwrap();
        builder(&scratch.path().join(name)).build_blocking()
    };
    let with_byte = |at: usize, value: u8| [&sound[..at], &[value], &sound[at + 1..]].concat();
    assert_fails(load("a.uqff", &with_byte(4, 3)), "UQFF version 3, and this release reads up to 2");
    assert_fails(load("a.uqff", &with_byte(sound.len() - 20, b'#')), "does not match its checksum");
    assert_fails(load("a.uqff", &with_byte(23, 1)), "header is damaged");
    for len in [4, 63, sound.len() / 2, sound.len() - 1] {
        assert_fails(load("a.uqff", &sound[..len]), "cut short");
    }
    assert_fails(load("a.zse", b"ZSE\0 and so on"), "convert the model that it was made from");
}

#[test]
fn a_failed_write_leaves_the_old_file() {
    let tiny = Tiny::named("llama");
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("tiny.uqff");
    std::fs::write(&path, "old").unwrap();
    assert_fails(
        builder(&tiny.clone().with("intermediate_size", 128).folder()).quantize_blocking(&path),
        "its config implies",
    );
    assert_fails(
        builder(&tiny.folder()).with_chat_template("chatml").quantize_blocking(&path),
        "when the file is loaded",
    );
    assert_fails(
        builder(&tiny.folder()).quantize_blocking(scratch.path().join("tiny.zse")),
        ".uqff or .gguf",
    );
    assert_fails(
        builder(&tiny.folder()).quantize_blocking(scratch.path().join("absent/tiny.uqff")),
        "absent",
    );
    assert_eq!((std::fs::read_to_string(&path).unwrap(), count_files(&scratch)), ("old".into(), 1));
}

#[test]
fn a_file_can_replace_its_own_source_while_that_runs() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("tiny.uqff");
    let folder = Tiny::named("llama").folder();
    let prompt = reference_tokens(41);
    let running = builder(&folder).write_uqff(path.clone()).build_blocking().unwrap();
    builder(&path).with_isq(IsqType::Q4_0).quantize_blocking(&path).unwrap();
    assert!(logits(&running, &prompt) == reference_prompt_logits(builder(&folder)));
    assert!(
        reference_prompt_logits(builder(&path))
            == reference_prompt_logits(builder(&folder).with_isq(IsqType::Q4_0))
    );
}

#[test]
fn written_gguf_files_match_transformers() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("out.gguf");
    for tiny in Tiny::all() {
        let folder = tiny.folder();
        let gguf = tiny.gguf(DType::F32).map(|file| file.save(&scratch, "in.gguf"));
        let has_gguf_description =
            ["llama", "mistral", "qwen2", "qwen3"].iter().any(|&name| tiny.config["model_type"] == name)
                && gguf.is_some();
        for source in gguf.into_iter().chain(has_gguf_description.then(|| folder.path().into())) {
            builder(&source).with_dtype(ModelDType::F16).quantize_blocking(&path).unwrap();
            assert_matches(&tiny, builder(&path).with_dtype(ModelDType::F32), FULL_PRECISION);
        }
    }
    assert_fails(
        builder(&Tiny::named("gemma2").folder()).quantize_blocking(&path),
        "A .uqff file can hold any model",
    );
    assert_fails(
        builder(&Tiny::named("llama").folder()).with_isq(IsqType::AFQ4).quantize_blocking(&path),
        "no form for",
    );
}
