//! Hadamard-rotated ternary GGUF files, against llama.cpp's logits for the same weights in F32 with no rotation.

use std::collections::BTreeMap;

use hanzo_engine::ModelDType;
use hanzo_engine_cpu::DType;
use serde_json::{Value, json};

use super::architectures::{FULL_PRECISION, assert_matches, decoded, relative_error};
use super::support::{
    GgufFile, Random, Tiny, assert_fails, builder, far_logits, gguf_tensor, items, on, targets, typed,
};

const TERNARY: [DType; 5] = [DType::PQ2_0, DType::PTQ1_0, DType::Q2_0, DType::TQ1_0, DType::TQ2_0];

/// The tiny model's file, with random ternary weights of this type in its rotated matrices.
fn rotated_gguf(tiny: &Tiny, dtype: DType) -> GgufFile {
    let mut file = tiny.gguf(DType::F32).unwrap();
    for (name, shape) in typed::<BTreeMap<String, Vec<usize>>>(&tiny.expected["ternary"]) {
        let mut levels = Random::new(&name);
        let mut scales = Random::new(&format!("{name} scales"));
        let mut values = Vec::new();
        while values.len() < shape.iter().product() {
            let scale = (1 + scales.below(4)) as f32 / 32.0;
            values.extend((0..256).map(|_| (levels.below(3) as f32 - 1.0) * scale));
        }
        file.tensors.push(gguf_tensor(&name, shape, dtype, &values));
    }
    file
}

#[test]
fn every_ternary_type_gives_the_logits_of_its_unrotated_twin() {
    let folder = tempfile::tempdir().unwrap();
    for tiny in Tiny::all_of("folded") {
        for dtype in TERNARY {
            let path = rotated_gguf(&tiny, dtype).save(&folder, "tiny.gguf");
            assert_matches(&tiny, builder(&path).with_dtype(ModelDType::F32), FULL_PRECISION);
            let steady = tiny.clone().steady();
            let path = rotated_gguf(&steady, dtype).save(&folder, "steady.gguf");
            for target in targets() {
                let error = relative_error(&steady, on(target, builder(&path)));
                assert!(error < 0.04, "{} in {dtype} is off by {error} on {target:?}", tiny.name);
            }
        }
    }
}

#[test]
fn a_rotated_model_has_the_same_bits_in_either_packing_and_in_any_batch() {
    let tiny = Tiny::of("folded", "qwen35");
    let folder = tempfile::tempdir().unwrap();
    let [two_bits, base_three] = [DType::PQ2_0, DType::PTQ1_0]
        .map(|dtype| builder(&rotated_gguf(&tiny, dtype).save(&folder, &format!("{dtype}.gguf"))));
    let batched = base_three.with_prefill_chunk(13).with_threads(3).build_blocking().unwrap();
    assert!(decoded(&batched, 5) == decoded(&two_bits.build_blocking().unwrap(), 0));
}

#[test]
fn the_legacy_type_id_of_pq2_0_is_told_from_q2_0_and_each_is_found_by_its_tag() {
    let tiny = Tiny::of("folded", "qwen35");
    let folder = tempfile::tempdir().unwrap();
    let mut legacy = rotated_gguf(&tiny, DType::PQ2_0);
    let expected = far_logits(builder(&legacy.save(&folder, "nano-PQ2_0.gguf")));
    for tensor in legacy.tensors.iter_mut().filter(|tensor| tensor.type_id == 142) {
        tensor.type_id = 42;
    }
    assert!(far_logits(builder(&legacy.save(&folder, "legacy.gguf"))) == expected);

    rotated_gguf(&tiny, DType::Q2_0).save(&folder, "nano-Q2_0.gguf");
    for tag in ["Q2_0", "PQ2_0"] {
        let info = builder(&format!("{}:{tag}", folder.path().display())).inspect_blocking().unwrap();
        assert_eq!(info.quantization_type.as_deref(), Some(tag));
    }
}

#[test]
fn invalid_hadamard_keys_are_refused_by_its_cause() {
    let sound = rotated_gguf(&Tiny::of("folded", "qwen35"), DType::PQ2_0);
    let folder = tempfile::tempdir().unwrap();
    let with = |key: &str, value: Value| sound.clone().with(&format!("prism.hadamard.{key}"), value);
    let also_rotating = |more: &str| {
        with(
            "weight_names",
            json!([items(&sound.metadata["prism.hadamard.weight_names"]), &[json!(more)]].concat()),
        )
    };
    let mut with_head = sound.clone();
    with_head.tensors.push(gguf_tensor("output.weight", vec![263, 256], DType::F32, &[0.0; 263 * 256]));
    let mut qwen2 = Tiny::named("qwen2")
        .gguf(DType::F16)
        .unwrap()
        .with("prism.hadamard.version", 1)
        .with("prism.hadamard.weight_names", ["output.weight"]);
    for key in ["prism.hadamard.block_size", "prism.hadamard.transform", "prism.hadamard.axis"] {
        qwen2 = qwen2.with(key, sound.metadata[key].clone());
    }
    for (file, words) in [
        (with("version", json!(3)), "version 3"),
        (with("version", json!(1)), "must be 2 if the output is tied"),
        (with("version", json!(null)), "`prism.hadamard.version` is missing"),
        (with("tied_output", json!(1)), "`prism.hadamard.tied_output` has the wrong type"),
        (with("tied_output", json!(null)).with("prism.hadamard.version", 1), "so it needs `output.weight`"),
        (with_head, "no `output.weight`"),
        (with("inverse_weight_names", json!([])), "a rotated embedding"),
        (
            with("inverse_weight_names", json!(["token_embd.weight", "output_norm.weight"])),
            "only `token_embd.weight`",
        ),
        (with("block_size", json!(96)), "not a power of two"),
        (
            with("block_size", json!(512)).with("prism.hadamard.sign_mode", "identity"),
            "blocks of 512 do not divide",
        ),
        (with("transform", json!("fourier")), "must be normalized-sylvester"),
        (with("axis", json!("output")), "must be input-last-dimension"),
        (with("sign_mode", json!("random")), "must be identity or explicit"),
        (with("weight_names", json!([])), "no matrix"),
        (also_rotating("blk.0.ffn_up.weight"), "twice"),
        (also_rotating("blk.0.ssm_alpha.weight"), "cannot be rotated"),
        (also_rotating("blk.7.ffn_up.weight"), "no usable tensor `blk.7.ffn_up.weight`"),
        (with("sign_widths", json!([256, 512])), "do not add up"),
        (with("sign_widths", json!([256, 256, 1024])), "two sets of signs"),
        (with("sign_widths", json!([200, 568, 768])), "sign width 200"),
        (with("sign_widths", json!([256, 1280])), "no signs for the width"),
        (
            with("sign_values", json!(vec![2; 1536])),
            "`prism.hadamard.sign_values` has the wrong type or value",
        ),
        (sound.clone().with("qwen35.ssm.time_step_rank", 10), "cannot be grouped"),
        (qwen2, "`qwen2` models cannot be rotated"),
    ] {
        assert_fails(builder(&file.save(&folder, "bad.gguf")).build_blocking(), words);
    }
}
