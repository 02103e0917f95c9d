//! A UQFF file that is damaged, or is written to while a model uses it, gives an error and never an answer.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hanzo_engine::{BlockingModel, CompletionRequest, Result};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::uqff::UqffWriter;
use hanzo_engine_formats::{Checkpoint, ModelLocator, Tensors, WeightFileWatcher};

use crate::support::{Tiny, assert_fails, builder, expected_folder, in_own_process};

const MISMATCH: &str = "does not match its checksum";
const CHANGED: &str = "the file was changed while the model was using it";

/// Copies the stored file of version 2 with one byte inverted. `offset` is given where the tensors end.
fn damaged_copy(folder: &Path, offset: impl FnOnce(usize) -> usize) -> PathBuf {
    let mut bytes = fs::read(expected_folder().join("stored/version-2-from-gguf.uqff")).unwrap();
    let tensors_end = u64::from_le_bytes(bytes[8..16].try_into().unwrap()) as usize;
    bytes[offset(tensors_end)] ^= 0xff;
    let path = folder.join("damaged.uqff");
    fs::write(&path, bytes).unwrap();
    path
}

fn generate_one_token(model: &BlockingModel) -> Result<()> {
    model.send_completion_request(CompletionRequest::from_tokens([1, 2, 3]).set_sampler_max_len(1)).map(drop)
}

fn open(path: &Path) -> Checkpoint {
    let locator = ModelLocator { model: path.display().to_string(), ..ModelLocator::default() };
    locator.open(&Default::default()).unwrap()
}

fn uqff_tensors(path: &Path) -> Tensors {
    open(path).uqff_tensors().unwrap().clone()
}

#[test]
fn a_damaged_tensor_is_found_by_a_download_and_by_a_conversion() {
    let scratch = tempfile::tempdir().unwrap();
    let path = damaged_copy(scratch.path(), |tensors_end| tensors_end - 1);
    let words = "the tensor `model.norm.weight` does not match its checksum";
    assert_fails(builder(&path).download_blocking(), words);
    assert_fails(builder(&path).quantize_blocking(scratch.path().join("copy.uqff")), words);
}

#[test]
fn a_damaged_gguf_header_fails_the_load() {
    let scratch = tempfile::tempdir().unwrap();
    let path = damaged_copy(scratch.path(), |_| 200);
    assert_fails(builder(&path).build_blocking(), "GGUF header does not match");
}

#[test]
fn a_load_does_not_wait_for_checksums_and_the_first_request_finds_the_damage() {
    let scratch = tempfile::tempdir().unwrap();
    let path = damaged_copy(scratch.path(), |tensors_end| tensors_end - 9000);
    let model = builder(&path).build_blocking().unwrap();
    assert_fails(generate_one_token(&model), MISMATCH);
    assert_fails(model.check_health(), MISMATCH);
}

/// Writes a file with one tensor, which is large enough for the file to be recorded as verified.
fn write_large_file(path: &Path) {
    const ELEMENTS: usize = 5 << 20;
    let folder = Tiny::named("llama").folder();
    let checkpoint = open(folder.path());
    let Checkpoint::Folder(files) = &checkpoint else { unreachable!() };
    let (_, mut tensor) = files.fetch_tensors(true).unwrap().pop_first().unwrap();
    tensor.shape = vec![ELEMENTS];
    let mut writer = UqffWriter::create(path, &checkpoint).unwrap();
    writer.add_tensor("large", &tensor, DType::F32, false, &vec![0; 4 * ELEMENTS]).unwrap();
    writer.finish().unwrap();
}

/// Changes a byte of the tensor and keeps the modification time, as a failing disk does.
fn decay(path: &Path) {
    let mut file = File::options().write(true).open(path).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.seek(SeekFrom::Start(1 << 20)).unwrap();
    file.write_all(&[1]).unwrap();
    file.set_modified(modified).unwrap();
}

#[test]
fn a_file_on_record_is_verified_only_while_idle_and_a_copy_is_not_on_record() {
    let cache_home = tempfile::tempdir().unwrap();
    in_own_process(&[("XDG_CACHE_HOME", cache_home.path().to_str().unwrap())], || {
        let cache_home = PathBuf::from(std::env::var_os("XDG_CACHE_HOME").unwrap());
        let files_on_record = || cache_home.join("hanzo-engine/verified").read_dir().unwrap().count();
        let watch = |path: &Path| WeightFileWatcher::watch(uqff_tensors(path).values());
        let [staged, written, sound_copy, damaged_copy] =
            ["staged", "written", "sound", "damaged"].map(|name| cache_home.join(format!("{name}.uqff")));

        write_large_file(&staged);
        fs::rename(staged, &written).unwrap();
        assert_eq!(files_on_record(), 1);
        fs::copy(&written, &sound_copy).unwrap();
        watch(&sound_copy).check_before_step().unwrap();
        assert_eq!(files_on_record(), 2);

        decay(&written);
        fs::copy(&written, &damaged_copy).unwrap();
        assert_fails(watch(&damaged_copy).check_before_step(), MISMATCH);

        let watcher = watch(&written);
        watcher.check_before_step().expect("a step does not verify a file that is on record");
        for _ in 0..600 {
            if watcher.check_health().is_err() {
                break;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_fails(watcher.check_health(), MISMATCH);
        assert_eq!(files_on_record(), 1);
    });
}

#[test]
fn a_file_that_is_written_to_while_it_runs_fails_the_next_step() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("tiny.uqff");
    let folder = Tiny::named("llama").folder();
    // `cp` truncates the file when it begins, and has filled it again when it ends.
    for is_copy_finished in [false, true] {
        builder(&folder).quantize_blocking(&path).unwrap();
        let model = builder(&path).build_blocking().unwrap();
        generate_one_token(&model).unwrap();
        let len = if is_copy_finished { path.metadata().unwrap().len() as usize } else { 0 };
        fs::write(&path, vec![0; len]).unwrap();
        assert_fails(generate_one_token(&model), &format!("tiny.uqff: {CHANGED}"));
    }
    // Weights that were copied as they loaded do not depend on their file.
    let model = builder(&folder).build_blocking().unwrap();
    fs::write(folder.path().join("model.safetensors"), "").unwrap();
    generate_one_token(&model).unwrap();
}

/// This is what a kernel does when the file is truncated in the middle of a step.
#[cfg(unix)]
#[test]
fn reading_weights_whose_file_has_been_truncated_is_an_error_and_not_sigbus() {
    let scratch = tempfile::tempdir().unwrap();
    let path = scratch.path().join("tiny.uqff");
    builder(&Tiny::named("llama").folder()).quantize_blocking(&path).unwrap();
    let tensors = uqff_tensors(&path);
    let weights = tensors.values().find(|tensor| tensor.is_in_panels()).unwrap().map_in_place().unwrap();
    let watcher = WeightFileWatcher::watch(tensors.values());
    let is_all_zeros =
        || std::hint::black_box(&weights.map[weights.bytes.clone()]).iter().all(|&byte| byte == 0);
    watcher.check_before_step().unwrap();
    assert!(!is_all_zeros());

    let file = File::options().write(true).open(&path).unwrap();
    let before = file.metadata().unwrap();
    file.set_len(0).unwrap();
    assert!(is_all_zeros());
    // The fault is remembered even if the file looks as it did, as it would after a read error on its disk.
    file.set_len(before.len()).unwrap();
    file.set_modified(before.modified().unwrap()).unwrap();
    assert_fails(watcher.check_health(), "could not be read while the model was using it");
}
