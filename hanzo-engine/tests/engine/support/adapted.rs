//! Adapters for the tiny checkpoints, written to folders as PEFT saves them.

use hanzo_engine_cpu::DType;
use tempfile::TempDir;

use super::tensor::{Tensor, write_safetensors};
use super::{Tiny, expected, typed};

/// A tiny model and an adapter for it, each in a temporary folder.
pub struct Adapted {
    /// The base model, with the logits that peft gives with the adapter.
    pub tiny: Tiny,
    pub base: TempDir,
    /// The adapter's folder.
    pub source: String,
    _files: TempDir,
}

impl Adapted {
    pub fn named(name: &str) -> Self {
        let case = expected(&format!("adapters/{name}"));
        let files = tempfile::tempdir().unwrap();
        let tensors: Vec<Tensor> = typed(&case["tensors"]);
        for (subfolder, config) in case["configs"].as_object().unwrap() {
            let folder = files.path().join(subfolder);
            let prefix = format!("{name}/{subfolder}:");
            let subfolder_tensors =
                Vec::from_iter(tensors.iter().filter(|tensor| tensor.name.starts_with(&prefix)).cloned());
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("adapter_config.json"), config.to_string()).unwrap();
            write_safetensors(
                &folder.join("adapter_model.safetensors"),
                &prefix,
                &subfolder_tensors,
                DType::F32,
            );
        }
        let usual_group = if case["chats"].is_null() { "models" } else { "vision" };
        let mut tiny =
            Tiny::of(case["group"].as_str().unwrap_or(usual_group), case["base"].as_str().unwrap());
        tiny.name = name.into();
        match case.get("chats") {
            Some(chats) => tiny.expected["chats"] = chats.clone(),
            None => tiny.rows = typed(&case["rows"]),
        }
        Self { base: tiny.folder(), tiny, source: files.path().display().to_string(), _files: files }
    }
}

/// A LoRA for one layer of a tiny vision model's decoder.
#[cfg(feature = "vision")]
pub fn vision_lora(seed: &str) -> TempDir {
    use serde_json::json;

    let folder = tempfile::tempdir().unwrap();
    let layer = "model.language_model.layers.0.mlp.down_proj";
    let tensors = [("A", [4, 160]), ("B", [96, 4])].map(|(matrix, shape)| {
        typed(
            &json!({"name": format!("{seed}base_model.model.{layer}.lora_{matrix}.weight"), "shape": shape}),
        )
    });
    write_safetensors(&folder.path().join("adapter_model.safetensors"), seed, &tensors, DType::F32);
    let config = json!({"peft_type": "LORA", "r": 4, "lora_alpha": 4});
    std::fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    folder
}
