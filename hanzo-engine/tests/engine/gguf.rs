//! Valid GGUF files in all their forms: every type, version and alignment, whole and split.

mod converted;

use hanzo_engine::GgufModelBuilder;
use hanzo_engine_core::random::splitmix64;
use hanzo_engine_cpu::DType;

use super::support::{GgufFile, Random, Tiny, assert_fails, builder, expected, far_logits, items, typed};

fn llama(dtype: DType) -> GgufFile {
    Tiny::named("llama").gguf(dtype).unwrap()
}

#[test]
fn every_type_dequantizes_to_the_bits_of_the_gguf_package_or_llama_cpp() {
    let blocks = expected("blocks");
    // No package reads PQ2_0 or PTQ1_0, which the kernels' own tests cover.
    assert_eq!(items(&blocks["types"]).len(), DType::ALL.iter().filter(|dtype| dtype.is_ggml()).count() - 2);
    for entry in items(&blocks["types"]) {
        let dtype = DType::from_ggml_id(typed(&entry["id"])).unwrap();
        let mut random = Random::new(&dtype.to_string());
        let bytes: Vec<_> = (0..typed::<usize>(&entry["bytes"])).map(|_| random.below(256) as u8).collect();
        let mut values = vec![0.0; typed(&blocks["weights"])];
        dtype.decode(&bytes, &mut values);
        let bits = values.iter().map(|value| if value.is_nan() { 1 } else { u64::from(value.to_bits()) });
        let checksum =
            (0u64..).zip(bits).fold(0, |checksum, (index, bits)| checksum ^ splitmix64(index << 32 | bits));
        assert_eq!(checksum, entry["checksum"], "{dtype}");
    }
}

#[test]
fn a_split_model_loads_from_any_shard_and_names_a_missing_one() {
    let file = llama(DType::Q8_0);
    let folder = tempfile::tempdir().unwrap();
    let shards = (1..).zip(file.shards(4));
    let paths: Vec<_> =
        shards.map(|(index, shard)| shard.save(&folder, &format!("m-{index:05}-of-00004.gguf"))).collect();
    let elsewhere = tempfile::tempdir().unwrap();
    let expected = far_logits(builder(&file.save(&elsewhere, "whole.gguf")));
    for path in [&paths[0], &paths[3], folder.path()] {
        assert!(far_logits(builder(path)) == expected);
    }
    std::fs::remove_file(&paths[2]).unwrap();
    for path in [&paths[0], folder.path()] {
        assert_fails(builder(path).build_blocking(), "m-00003-of-00004.gguf");
    }
    std::fs::rename(&paths[0], folder.path().join("alone.gguf")).unwrap();
    assert_fails(builder(&folder.path().join("alone.gguf")).build_blocking(), "one of 4 shards");
}

#[test]
fn any_version_alignment_and_padding_gives_the_same_model() {
    let file = llama(DType::Q4_0);
    let folder = tempfile::tempdir().unwrap();
    let path = file.save(&folder, "tiny.gguf");
    let expected = far_logits(builder(&path));
    for (version, alignment) in [(2, 32), (3, 64), (3, 256)] {
        let mut bytes = GgufFile { version, ..file.clone() }.with("general.alignment", alignment).bytes();
        for len in [bytes.len(), (bytes.len() + 1).next_multiple_of(alignment)] {
            bytes.resize(len, 0);
            std::fs::write(&path, &bytes).unwrap();
            assert!(far_logits(builder(&path)) == expected);
        }
    }
    for alignment in [0, 20] {
        let path = file.clone().with("general.alignment", alignment).save(&folder, "bad.gguf");
        assert_fails(builder(&path).build_blocking(), "alignment");
    }
    assert_fails(
        builder(&GgufFile { version: 1, ..file }.save(&folder, "old.gguf")).build_blocking(),
        "version 1",
    );
}

#[test]
fn a_suffix_or_a_file_name_picks_among_quantizations() {
    let folder = tempfile::tempdir().unwrap();
    for (name, dtype) in
        [("m.Q4_K_M.gguf", DType::Q5_0), ("m-BF16.gguf", DType::BF16), ("m-f16.gguf", DType::F16)]
    {
        llama(dtype).save(&folder, name);
    }
    let named = |suffix: &str| builder(&format!("{}{suffix}", folder.path().display()));
    let by_file = GgufModelBuilder::new(folder.path().display(), vec!["m-BF16.gguf"]);
    for (builder, dtype) in
        [(named(""), "Q5_0"), (named(":F16"), "F16"), (named(":bf16"), "BF16"), (by_file, "BF16")]
    {
        assert!(builder.inspect_blocking().unwrap().parameters.contains_key(dtype), "{dtype}");
    }
    assert_fails(named(":Q4_K").build_blocking(), "m-BF16.gguf, m-f16.gguf, m.Q4_K_M.gguf");

    std::fs::remove_file(folder.path().join("m.Q4_K_M.gguf")).unwrap();
    llama(DType::Q4_0).save(&folder, "m-PQ2_0.gguf");
    llama(DType::Q8_0).save(&folder, "m-Q2_0.gguf");
    for (suffix, dtype) in [("", "Q4_0"), (":Q2_0", "Q8_0")] {
        assert!(named(suffix).inspect_blocking().unwrap().parameters.contains_key(dtype), "{dtype}");
    }
}

#[test]
fn another_model_can_lend_its_tokenizer() {
    let original = Tiny::named("llama").folder();
    let path = llama(DType::F16).with("tokenizer.ggml.pre", "walrus").save(&original, "tiny.gguf");
    assert_fails(builder(&path).build_blocking(), "`walrus`");
    let lent = builder(&path).with_tok_model_id(original.path().display());
    assert_eq!(lent.clone().build_tokenizer_blocking().unwrap().encode("a", false).unwrap(), [97]);
    assert!(far_logits(lent) == far_logits(builder(&original)));
}
