//! Damaged and hostile files give a quick error that names the cause.

use hanzo_engine::{CompletionRequest, Error};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::file::read_text;
use hanzo_engine_formats::gguf::Gguf;
use serde_json::json;

use super::support::{GgufFile, Random, Tiny, assert_fails, builder, byte_vocabulary, bytes_allocated_by};

const HTML: &str = "\n<!DOCTYPE html><html><body>Sign in</body></html>";
const LFS_POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:0a1b\nsize 1000\n";

#[test]
fn truncated_files_and_failed_downloads_are_named_as_such() {
    let tiny = Tiny::named("llama");
    let folder = tiny.folder();
    let gguf = tiny.gguf(DType::Q8_0).unwrap().save(&folder, "tiny.gguf");
    let files = ["model.safetensors", "config.json", "tokenizer.json"].map(|name| folder.path().join(name));
    for (file, model) in files.iter().map(|file| (file, folder.path())).chain([(&gguf, &*gguf)]) {
        let whole = std::fs::read(file).unwrap();
        let check = |bytes: &[u8], words: &str| {
            std::fs::write(file, bytes).unwrap();
            assert_fails(builder(model).build_blocking(), words);
            assert_fails(builder(model).build_blocking(), file.file_name().unwrap().to_str().unwrap());
        };
        let is_json = file.extension().unwrap() == "json";
        for len in
            [3, 20, 200, 5000, whole.len() / 2, whole.len() - 1].into_iter().filter(|&len| len < whole.len())
        {
            check(&whole[..len], if is_json { "JSON is damaged" } else { "cut short" });
        }
        check(b"", "empty");
        check(HTML.as_bytes(), "HTML page");
        check(LFS_POINTER.as_bytes(), "Git LFS pointer");
        std::fs::write(file, whole).unwrap();
    }
}

#[test]
fn a_bad_safetensors_header_is_refused_with_its_cause() {
    let folder = Tiny::named("llama").folder();
    let tensor = |dtype: &str, start: usize, end: usize| json!({"dtype": dtype, "shape": [2], "data_offsets": [start, end]});
    for (header, words) in [
        (json!({"a": tensor("F32", 0, 4)}), "header is damaged: invalid shape"),
        (json!({"a": tensor("F32", 0, 8), "b": tensor("F32", 4, 12)}), "invalid offset for tensor `b`"),
        (json!({"a": {"dtype": "F32"}}), "header is damaged: missing field"),
        (json!({"a": tensor("F128", 0, 32)}), "a type that is not supported: unknown variant `F128`"),
        (json!({"a": tensor("I64", 0, 16)}), "cut short"),
    ] {
        let header = header.to_string();
        let file = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[0; 12]].concat();
        std::fs::write(folder.path().join("model.safetensors"), file).unwrap();
        assert_fails(builder(&folder).build_blocking(), words);
    }
    std::fs::write(folder.path().join("model.safetensors"), "PK\x03\x04 a zip archive").unwrap();
    assert_fails(builder(&folder).build_blocking(), "it is not a safetensors file");
}

#[test]
fn text_is_decoded_by_its_byte_order_mark_or_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("text");
    let read = |bytes: &[u8]| {
        std::fs::write(&path, bytes).unwrap();
        read_text(&path)
    };
    for bytes in [&b"h\xc3\xa9"[..], b"\xef\xbb\xbfh\xc3\xa9", b"\xff\xfeh\0\xe9\0", b"\xfe\xff\0h\0\xe9"] {
        assert_eq!(read(bytes).unwrap(), "hé");
    }
    // Latin-1, half of a surrogate pair, and half of a code unit.
    for bytes in [&b"h\xe9"[..], b"\xff\xfe\x3d\xd8", b"\xff\xfeh\0i"] {
        assert_fails(read(bytes), "save it as UTF-8");
    }
}

#[test]
fn what_is_missing_is_named() {
    let folder = Tiny::named("llama").folder_in(DType::BF16, 3);
    for name in ["model-00002-of-00003.safetensors", "tokenizer.json", "config.json"] {
        std::fs::remove_file(folder.path().join(name)).unwrap();
        assert_fails(builder(&folder).build_blocking(), name);
    }
    assert_fails(builder(&folder.path().join("absent.gguf")).build_blocking(), "no such file");
    let vocabulary = GgufFile::vocabulary(&byte_vocabulary()).save(&folder, "vocabulary.gguf");
    assert_fails(builder(&vocabulary).build_blocking(), "only a vocabulary");
}

#[test]
fn huge_counts_in_a_header_allocate_nothing() {
    let huge = (1u64 << 45).to_le_bytes();
    let folder = tempfile::tempdir().unwrap();
    let start = |tensors: u64, keys: u64| {
        [&b"GGUF\x03\0\0\0"[..], &tensors.to_le_bytes(), &keys.to_le_bytes()].concat()
    };
    let name = b"\x01\0\0\0\0\0\0\0a";
    let list_of_lists = b"\x09\0\0\0\x01\0\0\0\0\0\0\0".repeat(5);
    for (mut bytes, words) in [
        (start(1 << 45, 0), "tensors"),
        (start(0, 1 << 45), "keys"),
        ([&start(0, 1)[..], &huge].concat(), "bytes of text"),
        ([&start(0, 1)[..], name, b"\x09\0\0\0\x04\0\0\0", &huge].concat(), "list items"),
        ([&start(0, 1)[..], name, b"\x09\0\0\0", &list_of_lists].concat(), "nested"),
        ([&start(1, 0)[..], name, b"\x03\0\0\0", &huge, &huge, &huge].concat(), "impossible shape"),
        ([&start(1, 0)[..], name, b"\xff\xff\xff\xff"].concat(), "dimensions"),
    ] {
        let path = folder.path().join("hostile.gguf");
        bytes.resize(100, 0);
        std::fs::write(&path, bytes).unwrap();
        let (outcome, allocated) = bytes_allocated_by(|| Gguf::open(&path));
        assert_fails(outcome, words);
        assert!(allocated < 1 << 16, "{allocated} bytes for {words}");
    }
}

/// The weights are a hole in a sparse file, which takes no room.
#[cfg(target_os = "linux")]
#[test]
fn a_model_too_big_for_memory_is_refused_before_it_is_read() {
    let folder = Tiny::named("llama").folder();
    let path = folder.path().join("model.safetensors");
    let len = 1u64 << 43;
    let header =
        json!({"lm_head.weight": {"dtype": "F16", "shape": [1 << 21, 1 << 21], "data_offsets": [0, len]}})
            .to_string();
    std::fs::write(&path, [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat()).unwrap();
    std::fs::File::options().write(true).open(path).unwrap().set_len(len + 1000).unwrap();
    assert_fails(builder(&folder).build_blocking(), "not enough memory: the weights need 8192.0 GiB");
}

/// The bytes of `file` with up to one field and two places in its header changed at random.
fn mutate(mut file: GgufFile, random: &mut Random) -> Vec<u8> {
    let edge_cases = [0, 1, 2, 3, 31, 255, 256, 65_536, 1 << 24, u64::from(u32::MAX), 1 << 45, u64::MAX];
    let odd_values = [json!(null), json!(""), json!(-1.5), json!(0.0), json!([]), json!([[1]]), json!(true)];
    let number = edge_cases[random.below(edge_cases.len())];
    let metadata = file.metadata.as_object_mut().unwrap();
    let key = random.below(metadata.len());
    let tensor = random.below(file.tensors.len());
    let value = metadata.values_mut().nth(key).unwrap();
    match random.below(8) {
        0 => *value = json!(number as u32),
        1 => *value = odd_values[random.below(odd_values.len())].clone(),
        2 => file.tensors[tensor].shape[0] = number as usize,
        3 => file.tensors[tensor].type_id = random.below(42) as u32,
        _ => {}
    }
    let mut bytes = file.bytes();
    let header_len = bytes.len() - file.tensors.iter().map(|tensor| tensor.bytes.len()).sum::<usize>();
    for _ in 0..random.below(3) {
        let offset = random.below(header_len);
        let len = [1, 4, 8][random.below(3)];
        let noise = if random.below(2) == 0 { number } else { random.below(usize::MAX) as u64 };
        bytes[offset..offset + len].copy_from_slice(&noise.to_le_bytes()[..len]);
    }
    bytes
}

/// Set `HANZO_FUZZ_ROUNDS` for a longer run.
#[test]
fn a_fuzzed_gguf_file_runs_or_fails_cleanly() {
    let rounds = std::env::var("HANZO_FUZZ_ROUNDS").map_or(3000, |rounds| rounds.parse().unwrap());
    let files =
        ["llama-llama3", "llama-yarn", "qwen2"].map(|name| Tiny::named(name).gguf(DType::Q4_0).unwrap());
    let folder = tempfile::tempdir().unwrap();
    let mut random = Random::new("fuzz");
    let mut ran = 0;
    let path = folder.path().join("fuzzed.gguf");
    for round in 0..rounds {
        std::fs::write(&path, mutate(files[round % files.len()].clone(), &mut random)).unwrap();

        let generate = || {
            builder(&path)
                .build_blocking()?
                .send_completion_request(CompletionRequest::new("hé<s>").set_sampler_max_len(2))
        };
        let completion = generate();
        let info = builder(&path).inspect_blocking();
        ran += usize::from(completion.is_ok());
        for error in [completion.err(), info.err()].into_iter().flatten() {
            assert!(!matches!(error, Error::Internal(_)), "round {round}: {error}");
        }
    }
    assert!(rounds / 10 < ran && ran < rounds * 9 / 10, "{ran} of {rounds} ran, so the fuzzing is one-sided");
}
