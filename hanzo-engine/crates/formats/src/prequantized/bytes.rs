//! A byte for each weight, FP8 or an integer, with a scale for the tensor, for each row or for each block.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use serde_json::Value;

use super::Parts;
use super::layer::{Layer, Levels, Reader};
use crate::StoredTensor;

/// `name` is that of the weight within its layer.
pub(super) fn read(parts: &mut Parts, name: &str, settings: &Value) -> Result<Layer> {
    // bitsandbytes keeps each row's largest weight.
    if let Some(largest) = parts.optional("SCB") {
        let is_plain = parts
            .optional("weight_format")
            .map(|format| format.size())
            .transpose()?
            .is_none_or(|format| format == 0);
        parts.require(is_plain)?;
        return scaled(parts, largest, 127.0, None);
    }
    let scales = parts.take(&[&format!("{name}_scale"), &format!("{name}_scale_inv")])?;
    // MXFP8 keeps exponents so, which must not be taken for the scales themselves.
    if scales.type_name() == "U8" {
        return Err(Error::unsupported_tensor_type(&parts.main.name, "MXFP8"));
    }
    if let Some(zeros) = parts.optional(&format!("{name}_zero_point"))
        && zeros.numbers()?.iter().any(|&zero| zero != 0.0)
    {
        return Err(zeros.invalid("has zero points, which are not supported with eight bits"));
    }
    let groups = settings["config_groups"].as_object().into_iter().flat_map(|groups| groups.values());
    let mut stated =
        groups.map(|group| &group["weights"]["block_structure"]).chain([&settings["weight_block_size"]]);
    scaled(parts, scales, 1.0, stated.find_map(|block| serde_json::from_value(block.clone()).ok()))
}

/// A `block` is needed only if the last ones are cut short.
pub(super) fn scaled(
    parts: &Parts,
    scales: StoredTensor,
    divisor: f32,
    block: Option<[usize; 2]>,
) -> Result<Layer> {
    let (codes, [all_rows, columns]) = (parts.main.clone(), parts.sides(parts.main)?);
    let (Some(levels), &[.., rows, _]) = (codes.byte_values(), &codes.shape[..]) else {
        return Err(parts.mismatch());
    };
    let across = if scales.shape.len() == codes.shape.len() { scales.columns() } else { 1 };
    let matrices = if scales.element_count() == 1 { 1 } else { all_rows / rows };
    let down = scales.element_count().checked_div(across * matrices).unwrap_or(0);
    let covers = |&[height, width]: &[usize; 2]| {
        height > 0 && width > 0 && rows.div_ceil(height) == down && columns.div_ceil(width) == across
    };
    let even = [rows / down.max(1), columns / across.max(1)];
    let [height, width] = block.into_iter().chain([even]).find(covers).ok_or_else(|| parts.mismatch())?;
    let exact = (codes.type_name() == "I8").then_some(DType::Q8_0);
    Ok(Layer::new(codes.shape.clone(), Levels::Listed(levels.into(), exact), width, move || {
        let (codes, scales) = (codes.stored_bytes()?, scales.numbers()?);
        Ok(Reader::new(
            move |row, column| codes[row * columns + column],
            move |row, column| {
                [
                    scales[(row / rows % matrices * down + row % rows / height) * across + column / width]
                        / divisor,
                    0.0,
                ]
            },
        ))
    }))
}
