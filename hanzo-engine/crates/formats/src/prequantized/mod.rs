//! Reads checkpoints that other tools have quantized: GPTQ, AWQ, HQQ, FP8, bitsandbytes, MLX and more.
//!
//! Each tool stores a layer as several tensors, such as codes, scales and zero points. A reader for each tool describes
//! those as one `QuantizedLayer`, which becomes a single tensor in a block format that the
//! kernels have. So nothing above this module knows of the tools.

mod bitsandbytes;
mod config;
mod eight_bit;
mod fused_kv;
mod hqq;
mod layer;
mod mistral_rs;
mod mxfp4;
mod nvfp4;
mod packed;

use config::QuantConfig;
pub use config::check_quant_method;
use hanzo_engine_core::{Error, Result};
pub(crate) use mistral_rs::join_layers as join_mistral_rs_layers;
pub use mxfp4::join_mxfp4;
pub use nvfp4::apply_nvfp4_tensor_scales;
use serde_json::Value;

use crate::{StoredTensor, Tensors, is_in_disk_table};

/// Replaces the parts of each quantized layer with one weight. With `as_floats`, that weight is F32.
pub(crate) fn join_layers(mut tensors: Tensors, config: &Value, as_floats: bool) -> Result<Tensors> {
    // A model with MXFP4 experts joins them itself, with `join_mxfp4`.
    let Some(quantization) = QuantConfig::find(config).filter(|found| found.method != "mxfp4") else {
        return Ok(tensors);
    };
    fused_kv::separate_scales(&mut tensors, quantization.settings);
    let names: Vec<_> = tensors.keys().filter(|name| !is_in_disk_table(name)).cloned().collect();
    let mut weights = Tensors::new();
    for name in names {
        // The tensor is gone if it was a part of an earlier layer.
        let Some(codes) = tensors.get(&name).cloned() else { continue };
        let Some((prefix, leaf)) = name.rsplit_once('.') else { continue };
        let mut parts = LayerParts { tensors: &mut tensors, prefix, codes: &codes };
        if let Some(weight) = join_layer(&mut parts, leaf, &quantization, as_floats)? {
            tensors.remove(&name);
            weights.insert(weight.name.clone(), weight);
        }
    }
    tensors.append(&mut weights);
    Ok(tensors)
}

/// The layer's weight, if the tensor whose name ends in `leaf` holds a layer's codes.
fn join_layer(
    parts: &mut LayerParts,
    leaf: &str,
    quantization: &QuantConfig,
    as_floats: bool,
) -> Result<Option<StoredTensor>> {
    // Fused experts are parameters such as `experts.gate_up_proj`, whose names have no `.weight`.
    let is_fused_experts = leaf.ends_with("_proj");
    let name = format!("{}.{}", parts.prefix, if is_fused_experts { leaf } else { "weight" });
    let settings = quantization.settings;
    let layer = match (leaf, parts.codes.type_name().as_str()) {
        ("weight" | "weight_packed", _) if nvfp4::is_stored_in(parts) => {
            return nvfp4::read(parts, &name, as_floats).map(Some);
        }
        ("weight", _) if mxfp4::is_stored_in(parts) => {
            return join_mxfp4(parts.codes.clone(), parts.take("scale")?).map(Some);
        }
        ("qweight", _) if quantization.method == "awq" => packed::read_awq(parts)?,
        ("qweight", _) => packed::read_gptq(parts, settings)?,
        ("weight_packed", _) => packed::read_compressed_tensors(parts)?,
        ("weight", "U32") => packed::read_mlx(parts, settings)?,
        ("W_q", _) => hqq::read(parts)?,
        ("weight", _) if parts.has("weight.absmax") => bitsandbytes::read_4bit(parts)?,
        (_, "I8" | "F8_E4M3" | "F8_E5M2") if leaf == "weight" || is_fused_experts => {
            eight_bit::read(parts, leaf, settings)?
        }
        _ => return Ok(None),
    };
    Ok(Some(layer.into_tensor(&name, parts.codes, as_floats)))
}

/// The tensors of one layer, which a reader takes out of the checkpoint as it uses them.
struct LayerParts<'a> {
    tensors: &'a mut Tensors,
    /// What the names of the layer's tensors start with, without the last dot.
    prefix: &'a str,
    codes: &'a StoredTensor,
}

impl LayerParts<'_> {
    fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(&format!("{}.{name}", self.prefix))
    }

    fn take_optional(&mut self, name: &str) -> Option<StoredTensor> {
        self.tensors.remove(&format!("{}.{name}", self.prefix))
    }

    fn take(&mut self, name: &str) -> Result<StoredTensor> {
        self.take_optional(name)
            .ok_or_else(|| Error::InvalidModel(format!("it lacks the tensor `{}.{name}`", self.prefix)))
    }

    /// Takes `name`, or else `alternative`. If the layer has neither, the error names the first.
    fn take_either(&mut self, name: &str, alternative: &str) -> Result<StoredTensor> {
        self.take(if !self.has(name) && self.has(alternative) { alternative } else { name })
    }

    fn shape_error(&self) -> Error {
        Error::InvalidModel(format!(
            "the shapes of the quantized tensors of `{}` do not fit together",
            self.prefix
        ))
    }

    fn check_shapes(&self, do_fit: bool) -> Result<()> {
        if do_fit { Ok(()) } else { Err(self.shape_error()) }
    }

    /// A tensor's rows and columns, neither of which is zero. The rows of stacked matrices are counted together.
    fn matrix_shape(&self, tensor: &StoredTensor) -> Result<[usize; 2]> {
        self.check_shapes(tensor.element_count() > 0)?;
        Ok([tensor.element_count() / tensor.columns(), tensor.columns()])
    }

    /// The shape of the codes once their rows are unpacked to `columns`.
    fn unpacked_shape(&self, columns: usize) -> Vec<usize> {
        let mut shape = self.codes.shape.clone();
        shape.pop();
        shape.push(columns);
        shape
    }
}
