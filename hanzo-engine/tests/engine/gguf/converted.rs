//! GGUF files as llama.cpp's own converter writes them, against transformers.

use hanzo_engine::{IsqType, ModelDType};
use hanzo_engine_cpu::DType;

use crate::architectures::{FULL_PRECISION, assert_matches, relative_error};
use crate::support::{Tiny, builder, far_logits};

fn decoders() -> impl Iterator<Item = Tiny> {
    Tiny::all_of("converted").filter(|tiny| !tiny.rows.is_empty())
}

#[test]
fn each_file_matches_transformers() {
    let folder = tempfile::tempdir().unwrap();
    let mut tensors = Vec::new();
    for tiny in decoders() {
        let file = tiny.gguf(DType::F16).unwrap();
        assert_matches(
            &tiny,
            builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32),
            FULL_PRECISION,
        );
        tensors.extend(file.tensors.into_iter().map(|tensor| tensor.name));
    }
    for fused in
        [".attn_qkv_gate.", ".ssm_beta_alpha.", "blk.1.attn_qkv.", ".ffn_gate_up_exps.", "altup_proj."]
    {
        assert!(tensors.iter().any(|name| name.contains(fused)), "no file has `{fused}`");
    }
}

#[test]
fn quantized_tensors_are_taken_apart_too() {
    let tiny = Tiny::of("converted", "qwen35");
    let folder = tempfile::tempdir().unwrap();
    let path = tiny.gguf(DType::Q8_0).unwrap().save(&folder, "tiny.gguf");
    let error = relative_error(&tiny, builder(&path));
    assert!((FULL_PRECISION..0.04).contains(&error), "off by {error}");
}

#[test]
fn a_rearranged_file_is_the_same_model_after_it_is_quantized_to_a_file() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["qwen35", "glm4-sections", "gemma3n"] {
        let source = Tiny::of("converted", name).gguf(DType::F16).unwrap().save(&folder, "source.gguf");
        let quantizing = builder(&source).with_isq(IsqType::Q8_0);
        for extension in ["gguf", "uqff"] {
            let written = folder.path().join(format!("{name}.{extension}"));
            quantizing.clone().quantize_blocking(&written).unwrap();
            assert!(far_logits(builder(&written)) == far_logits(quantizing.clone()), "{name}.{extension}");
        }
    }
    let written = hanzo_engine_formats::gguf::Gguf::open(&folder.path().join("gemma3n.gguf")).unwrap();
    assert_eq!(written.tensors["altup_proj.weight"].shape, [3, 96, 96]);
}
