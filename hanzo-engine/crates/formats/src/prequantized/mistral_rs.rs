//! The UQFF 1.x of mistral.rs: safetensors in which each weight `NAME` has its format and settings in `NAME.*`.

use std::path::Path;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{DType, widen_e4m3};

use super::hqq::HqqTensors;
use super::layer::{Affine, LayerReader, Levels, QuantizedLayer};
use super::{LayerParts, eight_bit, join_mxfp4, packed};
use crate::tensor::saturating_product;
use crate::{StoredTensor, Tensors};

const MAJOR_VERSION: usize = 1;
const MAX_MINOR_VERSION: usize = 2;

/// The values of a weight's `format` tensor.
mod format {
    pub const GGML: usize = 0;
    pub const UNQUANTIZED: usize = 1;
    pub const HQQ: usize = 2;
    pub const FP8: usize = 3;
    pub const AFFINE: usize = 4;
    pub const F8Q8: usize = 5;
    pub const MXFP4: usize = 6;
}

/// Replaces each weight and its settings with one tensor. `model` is the name that errors give.
pub(crate) fn join_layers(mut tensors: Tensors, model: &str, as_floats: bool) -> Result<Tensors> {
    take_and_check_version(&mut tensors, model)?;
    let names: Vec<_> =
        tensors.keys().filter_map(|name| name.strip_suffix(".format")).map(String::from).collect();
    for name in names {
        let codes = tensors
            .remove(&name)
            .ok_or_else(|| Error::InvalidModel(format!("it lacks the tensor `{name}`")))?;
        let mut parts = LayerParts { tensors: &mut tensors, prefix: &name, codes: &codes };
        let weight = read_weight(&mut parts, as_floats)?;
        // The settings that were not needed are dropped. `/` is the character after `.`.
        tensors.extract_if(format!("{name}.")..format!("{name}/"), |_, _| true).for_each(drop);
        tensors.insert(name, weight);
    }
    Ok(tensors)
}

fn take_and_check_version(tensors: &mut Tensors, model: &str) -> Result<()> {
    let mut take = |name| tensors.remove(name).map(|number| number.read_size()).transpose();
    let major = take("uqff.version.major")?;
    let minor = take("uqff.version.minor")?;
    let _patch = take("uqff.version.patch")?;
    let reason = match major.zip(minor) {
        Some((MAJOR_VERSION, ..=MAX_MINOR_VERSION)) => return Ok(()),
        Some((major, minor)) => {
            format!(
                "it is mistral.rs's UQFF {major}.{minor}, and versions 1.0 to 1.{MAX_MINOR_VERSION} are read"
            )
        }
        None => "it is mistral.rs's UQFF from before version 1.0, which does not name its layers".into(),
    };
    Err(Error::file(
        Path::new(model),
        format!("{reason}; quantize the original model again (`hanzo-engine quantize`)"),
    ))
}

fn read_weight(parts: &mut LayerParts, as_floats: bool) -> Result<StoredTensor> {
    let codes = parts.codes;
    let layer = match parts.take("format")?.read_size()? {
        format::GGML => return read_ggml(parts),
        format::UNQUANTIZED => return Ok(codes.clone()),
        format::MXFP4 => return join_mxfp4(codes.clone(), parts.take("scales")?),
        format::HQQ => HqqTensors {
            scales: parts.take("scales")?,
            zeros: parts.take("zeros")?,
            shape: parts.take("shape")?,
            bits: parts.take("bits")?,
            axis: parts.take("axis")?,
        }
        .into_layer(parts)?,
        format::FP8 => {
            let scale = parts.take("dequant_w_scale")?;
            eight_bit::with_scales(parts, scale, 1.0, None)?
        }
        format::AFFINE => {
            let group_size = parts.take("group_size")?.read_size()?;
            packed::read_affine(parts, group_size)?
        }
        format::F8Q8 => read_f8q8(parts)?,
        other => return Err(codes.invalid(format!("has format {other}, which is not known"))),
    };
    Ok(layer.into_tensor(parts.prefix, codes, as_floats))
}

/// ggml's blocks, stored as a tensor of bytes.
fn read_ggml(parts: &mut LayerParts) -> Result<StoredTensor> {
    let type_id = parts.take("dtype")?.read_size()?;
    let shape = parts.take("shape")?.read_sizes()?;
    let dtype = DType::from_ggml_id(type_id as u32)
        .ok_or_else(|| Error::unsupported_tensor_type(parts.prefix, type_id))?;
    let tensor = parts.codes.reinterpret(dtype, shape)?;
    parts.check_shapes(dtype.bytes_for(tensor.element_count()) == parts.codes.stored_len()?)?;
    Ok(tensor)
}

/// Each block is an FP8 scale, as a fraction of the largest FP8, and then 32 signed bytes.
fn read_f8q8(parts: &mut LayerParts) -> Result<QuantizedLayer> {
    const BLOCK_LEN: usize = 32;
    const BLOCK_BYTES: usize = 1 + BLOCK_LEN;
    const MAX_E4M3: f32 = 448.0;

    let blocks = parts.codes.clone();
    let shape = parts.take("shape")?.read_sizes()?;
    let columns = shape.last().copied().unwrap_or(0);
    let elements = saturating_product(&shape);
    parts.check_shapes(
        elements > 0
            && columns > 0
            && columns.is_multiple_of(BLOCK_LEN)
            && Some(blocks.stored_len()?) == (elements / BLOCK_LEN).checked_mul(BLOCK_BYTES),
    )?;
    let values = (0..=u8::MAX).map(|byte| f32::from(byte as i8)).collect();
    let levels = Levels::Codebook { values, dtype: Some(DType::Q8_0) };
    let block_start = move |row: usize, column: usize| (row * columns + column) / BLOCK_LEN * BLOCK_BYTES;
    Ok(QuantizedLayer::new(shape, levels, BLOCK_LEN, move || {
        let codes = blocks.stored_bytes()?;
        let scales = blocks.stored_bytes()?;
        Ok(LayerReader::new(
            move |row, column| codes[block_start(row, column) + 1 + column % BLOCK_LEN],
            move |row, column| Affine::scale_only(widen_e4m3(scales[block_start(row, column)]) / MAX_E4M3),
        ))
    }))
}
