//! Finds the quantization method in a model's config, and refuses the methods and variants that are not read.

use hanzo_engine_core::{Error, Result};
use serde_json::Value;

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
const COMPRESSED_TENSORS_FORMATS: [&str; 6] = [
    "pack-quantized",
    "float-quantized",
    "int-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "dense",
];
/// With `mixed_precision`, each layer's tensors show which of the others it has.
const MODELOPT_ALGORITHMS: [&str; 5] =
    ["fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mixed_precision"];

pub(super) struct QuantConfig<'a> {
    pub method: &'a str,
    /// transformers' `quantization_config`, or MLX's `quantization`.
    pub settings: &'a Value,
    is_mlx: bool,
}

impl<'a> QuantConfig<'a> {
    /// `None` if the model is not quantized.
    pub fn find(config: &'a Value) -> Option<Self> {
        let is_mlx = config["quantization"].is_object();
        let settings = &config[if is_mlx { "quantization" } else { "quantization_config" }];
        if !settings.is_object() {
            return None;
        }
        let method = if settings.get("quant_algo").is_some() && settings["quant_method"] != "fp8" {
            "modelopt"
        } else if let Some(method) = settings["quant_method"].as_str().or(settings["mode"].as_str()) {
            method
        } else if is_mlx {
            // Older versions of MLX have only this mode, and do not name it.
            "affine"
        } else if settings.get("load_in_8bit").is_some() {
            "bitsandbytes"
        } else {
            "an unnamed method"
        };
        Some(Self { method, settings, is_mlx })
    }

    /// Names the variant of the method, if it is one that is not read.
    fn unsupported_variant(&self, model_type: &Value) -> Option<String> {
        let has_transforms = self.settings["transform_config"].as_object().is_some_and(|map| !map.is_empty());
        match self.method {
            "gptq" => self.unlisted_value(&["checkpoint_format", "format"], &["gptq", "gptq_v2"]),
            "awq" => self.unlisted_value(&["version", "format"], &["gemm"]),
            "compressed-tensors" if has_transforms => Some("with transforms".into()),
            "compressed-tensors" => self.unlisted_value(&["format"], &COMPRESSED_TENSORS_FORMATS),
            "mxfp4" if model_type != "gpt_oss" || self.is_mlx => Some("outside GPT-OSS's own files".into()),
            "modelopt" => self.unlisted_value(&["quant_algo"], &MODELOPT_ALGORITHMS),
            _ => None,
        }
    }

    /// The lowercase value of the first of `keys` that is set, unless it is one of `supported`.
    fn unlisted_value(&self, keys: &[&str], supported: &[&str]) -> Option<String> {
        let value = keys.iter().find_map(|&key| self.settings[key].as_str())?.to_lowercase();
        (!supported.contains(&value.as_str())).then_some(value)
    }
}

/// Fails if the config names a quantization that cannot be read. It needs no weights, so it can precede their download.
pub fn check_quant_method(config: &Value) -> Result<()> {
    let Some(quantization) = QuantConfig::find(config) else { return Ok(()) };
    let method = quantization.method;
    let refused = match quantization.unsupported_variant(&config["model_type"]) {
        Some(variant) => format!("{method} ({variant})"),
        None if METHODS.contains(&method) => return Ok(()),
        None => method.into(),
    };
    Err(Error::Unsupported(format!(
        "weights quantized with {refused} are not supported; use a GGUF file, or the original model with ISQ"
    )))
}
