//! Writing models to UQFF and GGUF files, and reading ours and mistral.rs's.

use std::path::Path;

use hanzo_engine_cpu::DType;

use super::architectures::{FULL_PRECISION, assert_matches, relative_error};
use super::support::{Tiny, assert_fails, builder, expected_folder, logits, on, reference_tokens, targets};
use crate::{
    BlockingModel, CompletionRequest, IsqBits, IsqType, ModelBuilder, ModelDType, TextMessageRole,
    TextMessages, TextModelBuilder,
};

fn some_logits(builder: TextModelBuilder) -> Vec<f32> {
    logits(&builder.build_blocking().unwrap(), &reference_tokens(41))
}

fn files_in(folder: impl AsRef<Path>) -> usize {
    folder.as_ref().read_dir().unwrap().count()
}

#[test]
fn every_architecture_gives_the_same_bits_from_its_file() {
    for tiny in Tiny::all().chain([Tiny::of("formats", "mxfp4")]) {
        let (folder, scratch) = (tiny.folder(), tempfile::tempdir().unwrap());
        let gguf = tiny.gguf(DType::F16).map(|file| file.save(&scratch, "tiny.gguf"));
        for source in gguf.into_iter().chain([folder.path().into()]) {
            let (direct, path) =
                (builder(&source).with_auto_isq(IsqBits::Four), scratch.path().join("tiny.uqff"));
            direct.clone().quantize_blocking(&path).unwrap();
            assert!(some_logits(builder(&path)) == some_logits(direct), "{} from {source:?}", tiny.name);
        }
    }
}

#[test]
fn a_file_needs_nothing_else_and_runs_on_every_backend() {
    let (tiny, scratch) = (Tiny::named("qwen3_moe"), tempfile::tempdir().unwrap());
    let (folder, path) = (tiny.folder(), scratch.path().join("tiny.uqff"));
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
        let [ours, theirs] = [open(&path), direct].map(|builder| {
            let model = builder.build_blocking().unwrap();
            (
                model.generate_embedding("Some words").ok(),
                model.classify("Some words").map(|all| all[0].score).ok(),
            )
        });
        assert!(ours == theirs && ours != (None, None), "{}", tiny.name);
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
    let (tiny, folder) = (Tiny::of("stored", "model"), expected_folder().join("stored/mistral.rs"));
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
    let (sound, scratch) = (
        std::fs::read(expected_folder().join("stored/version-1.uqff")).unwrap(),
        tempfile::tempdir().unwrap(),
    );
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

/// A copy of the stored file of version 2, with one byte inverted.
fn damaged_at(folder: &Path, place: impl FnOnce(usize) -> usize) -> std::path::PathBuf {
    let mut bytes = std::fs::read(expected_folder().join("stored/version-2-from-gguf.uqff")).unwrap();
    let index_start = u64::from_le_bytes(bytes[8..16].try_into().unwrap()) as usize;
    bytes[place(index_start)] ^= 0xff;
    std::fs::write(folder.join("damaged.uqff"), bytes).unwrap();
    folder.join("damaged.uqff")
}

fn one_token(model: &BlockingModel) -> crate::Result<()> {
    model.send_completion_request(CompletionRequest::from_tokens([1, 2, 3]).set_sampler_max_len(1)).map(drop)
}

#[test]
fn a_damaged_tensor_is_found_by_a_download_and_by_a_conversion() {
    let scratch = tempfile::tempdir().unwrap();
    let path = damaged_at(scratch.path(), |index_start| index_start - 1);
    let words = "the tensor `model.norm.weight` does not match its checksum";
    assert_fails(builder(&path).download_blocking(), words);
    assert_fails(builder(&path).quantize_blocking(scratch.path().join("copy.uqff")), words);
    assert_fails(
        builder(&damaged_at(scratch.path(), |_| 200)).build_blocking(),
        "GGUF header does not match",
    );
}

#[test]
fn a_start_does_not_wait_for_checksums_and_an_idle_model_finds_the_damage() {
    let scratch = tempfile::tempdir().unwrap();
    let model =
        builder(&damaged_at(scratch.path(), |index_start| index_start - 9000)).build_blocking().unwrap();
    let failure = (0..12)
        .map(|_| std::thread::sleep(std::time::Duration::from_millis(2500)))
        .find_map(|()| one_token(&model).err());
    assert_fails(failure.map_or(Ok(()), Err), "does not match its checksum");
}

#[test]
fn a_file_that_is_written_into_while_it_runs_fails_the_next_step() {
    let scratch = tempfile::tempdir().unwrap();
    let (path, folder) = (scratch.path().join("tiny.uqff"), Tiny::named("llama").folder());
    // As `cp` has left it when it has only begun, and when it has ended.
    for is_finished in [false, true] {
        builder(&folder).quantize_blocking(&path).unwrap();
        let model = builder(&path).build_blocking().unwrap();
        one_token(&model).unwrap();
        let len = if is_finished { path.metadata().unwrap().len() as usize } else { 0 };
        std::fs::write(&path, vec![0; len]).unwrap();
        assert_fails(one_token(&model), "tiny.uqff: the file was changed while the model was using it");
    }
    // Weights that were copied as they loaded do not depend on their file.
    let model = builder(&folder).build_blocking().unwrap();
    std::fs::write(folder.path().join("model.safetensors"), "").unwrap();
    one_token(&model).unwrap();
}

#[test]
fn a_failed_write_leaves_the_old_file() {
    let (tiny, scratch) = (Tiny::named("llama"), tempfile::tempdir().unwrap());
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
    assert_eq!((std::fs::read_to_string(&path).unwrap(), files_in(&scratch)), ("old".into(), 1));
}

#[test]
fn a_file_can_replace_its_own_source_while_that_runs() {
    let scratch = tempfile::tempdir().unwrap();
    let (path, folder, prompt) =
        (scratch.path().join("tiny.uqff"), Tiny::named("llama").folder(), reference_tokens(41));
    let running = builder(&folder).write_uqff(path.clone()).build_blocking().unwrap();
    builder(&path).with_isq(IsqType::Q4_0).quantize_blocking(&path).unwrap();
    assert!(logits(&running, &prompt) == some_logits(builder(&folder)));
    assert!(some_logits(builder(&path)) == some_logits(builder(&folder).with_isq(IsqType::Q4_0)));
}

#[test]
fn written_gguf_files_match_transformers() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("out.gguf");
    for tiny in Tiny::all() {
        let (folder, gguf) =
            (tiny.folder(), tiny.gguf(DType::F32).map(|file| file.save(&scratch, "in.gguf")));
        let is_described =
            ["llama", "mistral", "qwen2", "qwen3"].iter().any(|&name| tiny.config["model_type"] == name)
                && gguf.is_some();
        for source in gguf.into_iter().chain(is_described.then(|| folder.path().into())) {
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
