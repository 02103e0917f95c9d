//! Checkpoints as other tools lay them out: MLX's, PyTorch's, those with spare tensors, and folders of several.

use std::collections::BTreeMap;
use std::path::Path;

use hanzo_engine::{ModelDType, TextModelBuilder};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::{Checkpoint, ModelLocator};
use serde_json::json;
use tempfile::TempDir;

use crate::architectures::{FULL_PRECISION, assert_matches};
use crate::support::{Tiny, assert_fails, builder, expected_folder, gguf_tensor};

/// Each tensor's shape and values.
type Floats = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// A builder that computes in F32.
fn f32_builder(path: &(impl AsRef<Path> + ?Sized)) -> TextModelBuilder {
    builder(path).with_dtype(ModelDType::F32)
}

/// The tiny model's folder, with its tensors changed.
fn rewritten(tiny: &Tiny, change: impl FnOnce(&mut Floats)) -> TempDir {
    let folder = tiny.folder();
    let locator = ModelLocator { model: folder.path().display().to_string(), ..ModelLocator::default() };
    let Ok(Checkpoint::Folder(files)) = locator.open(&Default::default()) else { panic!("{}", tiny.name) };
    let stored = files.fetch_tensors(true).unwrap().into_iter();
    let mut tensors =
        stored.map(|(name, tensor)| (name, (tensor.shape.clone(), tensor.to_f32().unwrap()))).collect();
    change(&mut tensors);

    let mut header = json!({});
    let mut data = Vec::new();
    for (name, (shape, values)) in tensors {
        let start = data.len();
        data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        header[name] = json!({"dtype": "F32", "shape": shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    let bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat();
    std::fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
    folder
}

/// The tiny model's folder, with extra vectors of these names, filled with `value`.
fn with_extra_tensors(tiny: &Tiny, names: &[&str], value: f32) -> TempDir {
    rewritten(tiny, |tensors| {
        tensors.extend(names.iter().map(|&name| (name.into(), (vec![96], vec![value; 96]))))
    })
}

#[test]
fn a_tensor_that_could_change_the_result_is_refused_by_name() {
    let tiny = Tiny::named("llama");
    for name in [
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.0.input_layernorm.bias",
        "model.layers.0.mlp.down_proj.pre_quant_scale",
        "model.layers.0.mlp.down_proj.weight_scale",
        "model.embed_norm.weight",
        "lm_head.scale",
    ] {
        let folder = with_extra_tensors(&tiny, &[name], 0.5);
        assert_fails(builder(&folder).build_blocking(), &format!("not supported: it has a tensor `{name}`"));
        assert_fails(builder(&folder).quantize_blocking(folder.path().join("tiny.uqff")), name);
    }
    let mut file = tiny.gguf(DType::F32).unwrap();
    file.tensors.push(gguf_tensor("blk.0.attn_q_norm.weight", vec![32], DType::F32, &[0.5; 32]));
    let scratch = tempfile::tempdir().unwrap();
    assert_fails(builder(&file.save(&scratch, "tiny.gguf")).build_blocking(), "`blk.0.attn_q_norm.weight`");
}

#[test]
fn tensors_that_change_nothing_are_ignored() {
    let tiny = Tiny::named("llama");
    let spare = [
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_proj.k_scale",
        "model.layers.1.mlp.up_proj.input_scale",
        "model.layers.2.eh_proj.weight",
        "model.mtp_layers.0.input_proj.weight",
        "mtp.fc.weight",
        "v_head.summary.weight",
        "vision_tower.encoder.layers.0.mlp.fc1.weight",
    ];
    assert_matches(&tiny, f32_builder(&with_extra_tensors(&tiny, &spare, 0.5)), FULL_PRECISION);
    assert_matches(&tiny, f32_builder(&with_extra_tensors(&tiny, &["model.norm.bias"], 0.0)), FULL_PRECISION);
}

/// Moves the second dimension to the end, as MLX does with a convolution's input channels.
fn move_channels_last((shape, values): &mut (Vec<usize>, Vec<f32>)) {
    let channels = shape[1];
    let window = shape[2..].iter().product::<usize>();
    let moved = |output: &[f32]| {
        Vec::from_iter((0..output.len()).map(|at| output[at % channels * window + at / channels]))
    };
    *values = values.chunks(channels * window).flat_map(moved).collect();
    shape[1..].rotate_left(1);
}

#[test]
fn mlx_conversions_of_gated_delta_net_match_transformers() {
    for tiny in ["qwen3_5_text", "qwen3_next", "qwen3_5_moe_text-stacked"].map(Tiny::named) {
        let folder = rewritten(&tiny, |tensors| {
            for (name, mut tensor) in std::mem::take(tensors) {
                if name.ends_with("conv1d.weight") {
                    move_channels_last(&mut tensor);
                } else if name.ends_with("norm.weight") && !name.contains("linear_attn") {
                    for value in &mut tensor.1 {
                        *value += 1.0;
                    }
                }
                let is_stack = name.contains(".experts.") && tensor.0.len() == 3;
                tensors
                    .insert(if is_stack { name.replace(".experts.", ".switch_mlp.") } else { name }, tensor);
            }
        });
        assert_matches(&tiny, f32_builder(&folder), FULL_PRECISION);
        assert_matches(
            &tiny,
            f32_builder(&folder).write_uqff(folder.path().join("tiny.uqff")),
            FULL_PRECISION,
        );
    }
}

#[test]
fn mlx_conversions_of_gpt_oss_match_transformers() {
    /// Every `step`th output from `first` on, of experts whose outputs are their last dimension, as `[experts, outputs, inputs]`.
    fn outputs(
        (shape, values): &(Vec<usize>, Vec<f32>),
        first: usize,
        step: usize,
    ) -> (Vec<usize>, Vec<f32>) {
        let width = shape[shape.len() - 1];
        let mut taken = Vec::new();
        for expert in values.chunks(values.len() / shape[0]) {
            for output in (first..width).step_by(step) {
                taken.extend(expert[output..].iter().step_by(width));
            }
        }
        ([&[shape[0], width / step], &shape[1..shape.len() - 1]].concat(), taken)
    }
    let tiny = Tiny::named("gpt_oss");
    let folder = rewritten(&tiny, |tensors| {
        for (name, tensor) in std::mem::take(tensors) {
            let Some((block, layer)) = name.split_once(".experts.") else {
                tensors.insert(name, tensor);
                continue;
            };
            let kind = if layer.ends_with("bias") { "bias" } else { "weight" };
            let is_down = layer.starts_with("down");
            let parts: &[_] = if is_down { &[("down", 0, 1)] } else { &[("gate", 0, 2), ("up", 1, 2)] };
            for &(part, first, step) in parts {
                tensors.insert(format!("{block}.experts.{part}_proj.{kind}"), outputs(&tensor, first, step));
            }
        }
    });
    assert_matches(&tiny, f32_builder(&folder), FULL_PRECISION);
}

#[cfg(feature = "vision")]
#[test]
fn kernels_with_their_channels_last_match_transformers() {
    for tiny in ["gemma3", "qwen2_5_vl", "qwen3_vl", "llava"].map(|name| Tiny::of("vision", name)) {
        let folder = rewritten(&tiny, |tensors| {
            let kernels = tensors.values_mut().filter(|(shape, _)| shape.len() >= 4);
            assert!(kernels.map(move_channels_last).count() > 0);
        });
        crate::vision::assert_matches(&tiny, crate::vision::vision_builder(&folder));
    }
}

/// The stored model in two shards: a zip archive, and a file from before PyTorch 1.6.
fn pytorch_folder(tiny: &Tiny) -> TempDir {
    let folder = tiny.folder();
    std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    for file in expected_folder().join("stored/pytorch").read_dir().unwrap().flatten() {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

#[test]
fn pytorch_files_of_both_layouts_match_transformers() {
    let tiny = Tiny::of("stored", "model");
    assert_matches(&tiny, f32_builder(&pytorch_folder(&tiny)), FULL_PRECISION);
}

#[test]
fn a_pickle_that_calls_a_function_or_is_cut_short_is_refused() {
    let folder = pytorch_folder(&Tiny::of("stored", "model"));
    let [archive, legacy] =
        [1, 2].map(|shard| folder.path().join(format!("pytorch_model-0000{shard}-of-00002.bin")));
    for path in [&archive, &legacy] {
        let sound = std::fs::read(path).unwrap();
        for len in [1, 20, 300, sound.len() / 2, sound.len() - 30] {
            std::fs::write(path, &sound[..len]).unwrap();
            assert_fails(builder(&folder).build_blocking(), "cut short");
        }
        std::fs::write(path, sound).unwrap();
    }
    // The magic number, and then `print("hi")`.
    let magic = &std::fs::read(&legacy).unwrap()[..15];
    std::fs::write(&legacy, [magic, b"\x80\x02cbuiltins\nprint\nX\x02\0\0\0hi\x85R."].concat()).unwrap();
    assert_fails(builder(&folder).build_blocking(), "a call of `builtins.print`");
}

#[test]
fn a_folder_of_different_models_says_which_it_has() {
    let llama = Tiny::named("llama");
    let qwen = Tiny::named("qwen3");
    let small = Tiny::of("stored", "model");
    let save = |tiny: &Tiny, folder: &TempDir, name: &str| tiny.gguf(DType::F32).unwrap().save(folder, name);

    // One model in several types, and then another model beside it.
    let files = tempfile::tempdir().unwrap();
    for name in ["Llama-1B-Q4_K_M.gguf", "llama-1b.i1-IQ3_XXS.gguf", "Llama-1B-UD-Q8_K_XL.gguf"] {
        save(&llama, &files, name);
    }
    assert_matches(&llama, f32_builder(&files), FULL_PRECISION);
    save(&qwen, &files, "Qwen-Q8_0.gguf");
    assert_fails(builder(&files).build_blocking(), "Llama-1B-UD-Q8_K_XL.gguf, Qwen-Q8_0.gguf");
    let tagged = |tag: &str| f32_builder(&format!("{}:{tag}", files.path().display()));
    assert_matches(&qwen, tagged("Q8_0"), FULL_PRECISION);
    save(&qwen, &files, "Qwen-Q4_K_M.gguf");
    assert_fails(tagged("Q4_K_M").build_blocking(), "Llama-1B-Q4_K_M.gguf, Qwen-Q4_K_M.gguf");

    // Safetensors, with their own conversion, and then with another model's.
    let folder = llama.folder();
    save(&llama, &folder, "converted.gguf");
    assert_eq!(builder(&folder).build_blocking().unwrap().info().format, "safetensors");
    save(&small, &folder, "other.gguf");
    assert_fails(builder(&folder).build_blocking(), "config.json, other.gguf");
    assert_matches(&llama, f32_builder(&folder).with_gguf_files(vec!["config.json"]), FULL_PRECISION);

    let folder = llama.folder();
    std::fs::rename(folder.path().join("model.safetensors"), folder.path().join("a.safetensors")).unwrap();
    std::fs::copy(qwen.folder().path().join("model.safetensors"), folder.path().join("b.safetensors"))
        .unwrap();
    assert_fails(builder(&folder).build_blocking(), "a.safetensors and b.safetensors");
}
