//! Checkpoints that other tools have quantized, against what those tools' own packages read from them.

mod layouts;

use hanzo_engine::ModelDType;
use hanzo_engine_formats::{Checkpoint, ModelLocator};
use serde_json::json;
use tempfile::TempDir;

use super::architectures::{FULL_PRECISION, assert_matches, relative_error};
use super::support::{
    Tiny, assert_fails, builder, expected, expected_folder, items, logits, on, reference_tokens, targets,
    typed,
};

const LAYER: &str = "model.layers.0.self_attn.o_proj.weight";

/// The tiny Llama, with one layer from a file that such a tool wrote.
struct Case {
    tiny: Tiny,
    folder: TempDir,
    /// The type that the layer has once it is loaded.
    kept_as: String,
}

fn cases() -> Vec<Case> {
    let base = Tiny::named("llama");
    let references = expected("prequantized");
    let case = |fields: &serde_json::Value| {
        let mut tiny = base.clone();
        tiny.name = typed(&fields["name"]);
        tiny.rows = typed(&fields["rows"]);
        tiny.config.as_object_mut().unwrap().extend(fields["config"].as_object().unwrap().clone());
        tiny.tensors.retain(|tensor| tensor.name != LAYER);
        let folder = tiny.folder();
        let packed = expected_folder().join(format!("prequantized/{}.safetensors", tiny.name));
        std::fs::rename(folder.path().join("model.safetensors"), folder.path().join("rest.safetensors"))
            .unwrap();
        std::fs::copy(packed, folder.path().join("layer.safetensors")).unwrap();
        Case { tiny, folder, kept_as: typed(&fields["kept_as"]) }
    };
    items(&references["cases"]).iter().map(case).collect()
}

#[test]
fn each_format_matches_its_own_package() {
    for Case { tiny, folder, .. } in cases() {
        assert_matches(&tiny, builder(&folder).with_dtype(ModelDType::F32), FULL_PRECISION);
    }
}

#[test]
fn each_format_stays_quantized_and_loses_little_more_than_its_scales_rounding() {
    for Case { tiny, folder, kept_as } in cases() {
        let locator = ModelLocator { model: folder.path().display().to_string(), ..ModelLocator::default() };
        let Ok(Checkpoint::Folder(files)) = locator.open(&Default::default()) else {
            panic!("{}", tiny.name)
        };
        let [kept, exact] =
            [false, true].map(|as_floats| files.fetch_tensors(as_floats).unwrap().remove(LAYER).unwrap());
        assert_eq!(kept.supported_dtype().unwrap().to_string(), kept_as, "{}", tiny.name);
        let kept = kept.to_f32().unwrap();
        let exact = exact.to_f32().unwrap();
        let squared_error: f32 = kept.iter().zip(&exact).map(|(kept, exact)| (kept - exact).powi(2)).sum();
        let error = (squared_error / exact.iter().map(|value| value * value).sum::<f32>()).sqrt();
        let is_rounded = ["Q8_0", "NF4", "FP4"].contains(&&*kept_as);
        assert!(error < if is_rounded { 0.008 } else { 0.001 }, "{} is off by {error}", tiny.name);
    }
}

#[test]
fn each_format_runs_on_every_backend_and_from_uqff() {
    for Case { tiny, folder, .. } in cases() {
        for target in targets() {
            let error = relative_error(&tiny, on(target, builder(&folder)));
            assert!(error < 0.02, "{} is off by {error} on {target:?}", tiny.name);
        }
        let written = builder(&folder).write_uqff(folder.path().join("tiny.uqff"));
        let [direct, stored] = [builder(&folder), written]
            .map(|builder| logits(&builder.build_blocking().unwrap(), &reference_tokens(9)));
        assert!(direct == stored, "{}", tiny.name);
    }
}

#[test]
fn a_layer_whose_parts_are_missing_is_refused() {
    for Case { tiny, folder, .. } in cases() {
        let path = folder.path().join("layer.safetensors");
        let mut bytes = std::fs::read(&path).unwrap();
        let names = [&b"scale"[..], b"absmax", b"SCB"];
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        for at in 8..8 + header {
            if names.iter().any(|name| bytes[at..].starts_with(name)) {
                bytes[at] = b'x';
            }
        }
        std::fs::write(&path, bytes).unwrap();
        let message = builder(&folder).build_blocking().unwrap_err().to_string();
        assert!(message.contains("o_proj"), "{}: {message}", tiny.name);
    }
}

#[test]
fn an_export_of_modelopt_may_name_its_method_in_a_file_of_its_own() {
    for Case { mut tiny, folder, .. } in
        cases().into_iter().filter(|case| case.tiny.name.starts_with("modelopt"))
    {
        let settings = tiny.config.as_object_mut().unwrap().remove("quantization_config").unwrap();
        let quant_config = json!({"quantization": {"quant_algo": settings["quant_algo"]}});
        std::fs::write(folder.path().join("config.json"), tiny.config.to_string()).unwrap();
        std::fs::write(folder.path().join("hf_quant_config.json"), quant_config.to_string()).unwrap();
        assert_matches(&tiny, builder(&folder).with_dtype(ModelDType::F32), FULL_PRECISION);
    }
}

#[test]
fn methods_that_are_not_read_are_named() {
    for (settings, words) in [
        (json!({"quant_method": "aqlm"}), "with aqlm are not supported"),
        (json!({"quant_method": "awq", "version": "GEMV"}), "awq (gemv)"),
        (json!({"quant_method": "gptq", "checkpoint_format": "marlin"}), "gptq (marlin)"),
        (json!({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}), "modelopt (w4a8_awq)"),
    ] {
        assert_fails(
            builder(&Tiny::named("llama").with("quantization_config", settings).folder()).build_blocking(),
            words,
        );
    }
}
