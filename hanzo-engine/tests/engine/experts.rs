//! Mixture-of-experts models in each of their stored forms, and offloading experts to disk.

use hanzo_engine::{IsqType, ModelDType, TextModelBuilder};
use hanzo_engine_cpu::DType;

use super::architectures::{FULL_PRECISION, assert_matches, relative_error};
use super::support::{Tiny, assert_fails, builder, far_logits, gguf_tensor, on, targets};

#[test]
fn mxfp4_safetensors_match_transformers_on_every_backend() {
    let tiny = Tiny::of("formats", "mxfp4");
    let folder = tiny.folder();
    assert_matches(&tiny, builder(&folder).with_dtype(ModelDType::F32), FULL_PRECISION);
    assert_eq!(builder(&folder).build_blocking().unwrap().info().parameters["MXFP4"], 2 * 5 * 3 * 64 * 96);
    for target in targets() {
        let error = relative_error(&tiny, on(target, builder(&folder)));
        assert!(error < 0.04, "{error} on {target:?}");
    }
}

#[test]
fn experts_that_do_not_fit_are_offloaded_to_their_files_and_give_the_same_bits() {
    let with_memory = |mut builder: TextModelBuilder, bytes| {
        builder.config.overrides.available_memory = Some(bytes);
        builder.with_max_cache_bytes(8 << 20)
    };
    for name in ["qwen3_moe", "qwen3_5_moe_text-stacked", "granitemoehybrid"] {
        let tiny = Tiny::named(name);
        let folder = tiny.folder();
        let files = tempfile::tempdir().unwrap();
        let gguf = tiny.gguf(DType::Q4_0).unwrap().save(&files, "tiny.gguf");
        for (model, file) in [(folder.path(), &folder.path().join("model.safetensors")), (&gguf, &gguf)] {
            let short_of_memory = with_memory(builder(model), file.metadata().unwrap().len() * 4 / 5);
            assert!(far_logits(short_of_memory) == far_logits(builder(model)), "{name}");
            assert_fails(with_memory(builder(model), 10_000).build_blocking(), "the weights need");
        }
        // With ISQ the experts cannot be offloaded, since they would have to be quantized again at each use.
        let size = folder.path().join("model.safetensors").metadata().unwrap().len();
        assert_fails(
            with_memory(builder(&folder).with_isq(IsqType::Q8_0), size / 2).build_blocking(),
            "the weights need",
        );
    }
}

#[test]
fn multi_token_prediction_layers_are_left_out() {
    let tiny = Tiny::named("glm4_moe");
    let folder = tempfile::tempdir().unwrap();
    let mut file =
        tiny.gguf(DType::F16).unwrap().with("glm4moe.block_count", 3).with("glm4moe.nextn_predict_layers", 1);
    file.tensors.push(gguf_tensor("blk.2.nextn.enorm.weight", vec![96], DType::F32, &[1.0; 96]));
    assert_matches(
        &tiny,
        builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32),
        FULL_PRECISION,
    );

    let shortened = builder(&tiny.with("num_hidden_layers", 1).folder()).build_blocking().unwrap();
    assert_eq!(shortened.layer_devices().len(), 1);
}

#[test]
fn older_gguf_files_with_an_unsplit_kv_b_proj_load() {
    let mut tiny = Tiny::named("deepseek_v2");
    let folder = tempfile::tempdir().unwrap();
    for (layer, tensor) in
        tiny.tensors.iter_mut().filter(|tensor| tensor.name.contains("kv_b_proj")).enumerate()
    {
        tensor.keep_whole_as(format!("blk.{layer}.attn_kv_b.weight"));
    }
    let lengths = [("key_length", 48), ("value_length", 24), ("head_count_kv", 4)];
    let mut file = tiny.gguf(DType::F16).unwrap();
    for (key, len) in lengths {
        file = file.with(&format!("deepseek2.attention.{key}"), len);
    }
    file.metadata
        .as_object_mut()
        .unwrap()
        .retain(|key, _| !key.ends_with("_mla") && !key.ends_with("gating_func"));
    assert_matches(
        &tiny,
        builder(&file.save(&folder, "tiny.gguf")).with_dtype(ModelDType::F32),
        FULL_PRECISION,
    );
}
