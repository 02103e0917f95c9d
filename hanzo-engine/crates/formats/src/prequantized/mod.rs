//! Checkpoints that other tools have quantized. Each keeps a layer as several tensors, which are joined into one.

mod bitsandbytes;
mod bytes;
mod fp4;
mod hqq;
mod layer;
mod mistral_rs;
mod nvfp4;
mod packed;

pub use fp4::{apply_nvfp4_tensor_scales, join_mxfp4};
use hanzo_engine_core::{Error, Result};
pub(super) use mistral_rs::join as join_uqff;
use serde_json::Value;

use crate::{StoredTensor, Tensors};

const METHODS: [&str; 10] = [
    "gptq",
    "awq",
    "hqq",
    "fp8",
    "fbgemm_fp8",
    "compressed-tensors",
    "bitsandbytes",
    "affine",
    "mxfp4",
    "modelopt",
];
/// With `mixed_precision`, each layer's tensors show which of the others it has.
const MODELOPT_ALGORITHMS: [&str; 5] =
    ["fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision"];

/// The settings and the name of a config's quantization. MLX names only its mode, and that only lately.
fn method(config: &Value) -> Option<(&Value, &str)> {
    let settings = ["quantization", "quantization_config"]
        .into_iter()
        .map(|key| &config[key])
        .find(|value| value.is_object())?;
    if settings.get("quant_algo").is_some() && settings["quant_method"] != "fp8" {
        return Some((settings, "modelopt"));
    }
    let unnamed = if config["quantization"].is_object() {
        "affine"
    } else if settings.get("load_in_8bit").is_some() {
        "bitsandbytes"
    } else {
        "an unnamed method"
    };
    Some((settings, settings["quant_method"].as_str().or(settings["mode"].as_str()).unwrap_or(unnamed)))
}

/// Refuses what cannot be read, before any weights are fetched.
pub fn check_quant_method(config: &Value) -> Result<()> {
    let Some((settings, method)) = method(config) else { return Ok(()) };
    let said = |keys: &[&str]| keys.iter().find_map(|&key| settings[key].as_str()).map(str::to_lowercase);
    let (model, is_mlx) =
        (config["model_type"].as_str().unwrap_or_default(), config["quantization"].is_object());
    let variant = match method {
        "gptq" => {
            said(&["checkpoint_format", "format"]).filter(|format| !["gptq", "gptq_v2"].contains(&&**format))
        }
        "awq" => said(&["version", "format"]).filter(|version| version != "gemm"),
        "compressed-tensors"
            if settings["transform_config"].as_object().is_some_and(|all| !all.is_empty()) =>
        {
            Some("with transforms".into())
        }
        "compressed-tensors" => said(&["format"]).filter(|format| {
            ![
                "pack-quantized",
                "float-quantized",
                "int-quantized",
                "naive-quantized",
                "nvfp4-pack-quantized",
                "dense",
            ]
            .contains(&&**format)
        }),
        "mxfp4" if model != "gpt_oss" || is_mlx => Some("outside GPT-OSS's own files".into()),
        "modelopt" => said(&["quant_algo"]).filter(|algorithm| !MODELOPT_ALGORITHMS.contains(&&**algorithm)),
        _ => None,
    };
    if METHODS.contains(&method) && variant.is_none() {
        return Ok(());
    }
    Err(Error::Unsupported(format!(
        "weights quantized with {method}{} are not supported; use a GGUF file, or the original model with ISQ",
        variant.map(|variant| format!(" ({variant})")).unwrap_or_default()
    )))
}

/// Replaces the parts of each quantized layer with its weight.
pub(super) fn join(mut tensors: Tensors, config: &Value, as_floats: bool) -> Result<Tensors> {
    let Some((settings, method)) = method(config).filter(|(_, method)| *method != "mxfp4") else {
        return Ok(tensors);
    };
    let mut joined = Tensors::new();
    for name in Vec::from_iter(tensors.keys().cloned()) {
        let (Some(main), Some((path, last))) = (tensors.get(&name).cloned(), name.rsplit_once('.')) else {
            continue;
        };
        let parts = &mut Parts { tensors: &mut tensors, path, main: &main };
        if ["weight", "weight_packed"].contains(&last) && nvfp4::is_stored_in(parts) {
            let weight = format!("{path}.weight");
            let tensor = nvfp4::read(parts, &weight, as_floats)?;
            tensors.remove(&name);
            joined.insert(weight, tensor);
            continue;
        }
        let layer = match (last, main.type_name().as_str()) {
            ("qweight", _) if method == "awq" => packed::awq(parts)?,
            ("qweight", _) => packed::gptq(parts, settings)?,
            ("weight_packed", _) => packed::compressed(parts)?,
            ("weight", "U32") => packed::mlx(parts, settings)?,
            ("W_q", _) => hqq::read(parts)?,
            ("weight", _) if parts.has("weight.absmax") => bitsandbytes::four_bits(parts)?,
            (_, "I8" | "F8_E4M3" | "F8_E5M2") if last == "weight" || last.ends_with("_proj") => {
                bytes::read(parts, last, settings)?
            }
            _ => continue,
        };
        tensors.remove(&name);
        let name = if last.ends_with("_proj") { name.clone() } else { format!("{path}.weight") };
        let tensor = layer.into_tensor(&name, &main, as_floats)?;
        joined.insert(name, tensor);
    }
    tensors.append(&mut joined);
    Ok(tensors)
}

/// The tensors of one layer.
struct Parts<'a> {
    tensors: &'a mut Tensors,
    path: &'a str,
    /// The one that has the codes.
    main: &'a StoredTensor,
}

impl Parts<'_> {
    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&format!("{}.{name}", self.path))
    }

    fn optional(&mut self, name: &str) -> Option<StoredTensor> {
        self.tensors.remove(&format!("{}.{name}", self.path))
    }

    /// The first of these that it has.
    fn take(&mut self, names: &[&str]) -> Result<StoredTensor> {
        let found = names.iter().find_map(|name| self.optional(name));
        found.ok_or_else(|| Error::InvalidModel(format!("it lacks the tensor `{}.{}`", self.path, names[0])))
    }

    fn mismatch(&self) -> Error {
        Error::InvalidModel(format!(
            "the shapes of the quantized tensors of `{}` do not fit together",
            self.path
        ))
    }

    fn require(&self, holds: bool) -> Result<()> {
        holds.then_some(()).ok_or_else(|| self.mismatch())
    }

    /// A matrix's rows and columns, neither of which is zero. A stack's rows follow each other.
    fn sides(&self, tensor: &StoredTensor) -> Result<[usize; 2]> {
        self.require(tensor.element_count() > 0)
            .map(|()| [tensor.element_count() / tensor.columns(), tensor.columns()])
    }

    /// The shape of the codes, with this many columns.
    fn shape_with(&self, columns: usize) -> Vec<usize> {
        [&self.main.shape[..self.main.shape.len().saturating_sub(1)], &[columns]].concat()
    }
}
