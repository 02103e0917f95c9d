//! A byte for each weight, FP8 or INT8, with a scale for the whole tensor, for each row or for each 2D block.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;
use serde_json::Value;

use super::LayerParts;
use super::layer::{Affine, LayerReader, Levels, QuantizedLayer};
use crate::StoredTensor;

/// `leaf` is the name of the codes within their layer, such as `weight`.
pub(super) fn read(parts: &mut LayerParts, leaf: &str, settings: &Value) -> Result<QuantizedLayer> {
    // bitsandbytes' LLM.int8 stores each row's largest magnitude, which the code 127 stands for.
    if let Some(row_absmax) = parts.take_optional("SCB") {
        if let Some(format) = parts.take_optional("weight_format") {
            const ROW_MAJOR: usize = 0;
            parts.check_shapes(format.read_size()? == ROW_MAJOR)?;
        }
        return with_scales(parts, row_absmax, 127.0, None);
    }
    let scales = match parts.take_optional("scale") {
        Some(scales) => scales,
        None => parts.take_either(&format!("{leaf}_scale"), &format!("{leaf}_scale_inv"))?,
    };
    // MXFP8 stores exponents as U8, which must not be taken for the scales themselves.
    if scales.type_name() == "U8" {
        return Err(Error::unsupported_tensor_type(&parts.codes.name, "MXFP8"));
    }
    if let Some(zeros) = parts.take_optional(&format!("{leaf}_zero_point"))
        && zeros.read_numbers()?.iter().any(|&zero| zero != 0.0)
    {
        return Err(zeros.invalid("has zero points, which are not supported with eight bits"));
    }
    with_scales(parts, scales, 1.0, stated_block_shape(settings))
}

/// The height and width of a block, as compressed-tensors or transformers' FP8 states them.
pub(super) fn stated_block_shape(settings: &Value) -> Option<[usize; 2]> {
    let parse = |shape: &Value| serde_json::from_value(shape.clone()).ok();
    if let Some(groups) = settings["config_groups"].as_object()
        && let Some(shape) = groups.values().find_map(|group| parse(&group["weights"]["block_structure"]))
    {
        return Some(shape);
    }
    parse(&settings["weight_block_size"])
}

/// A layer whose weights are `code × (scale / divisor)`. The scales are a grid of blocks over each matrix.
///
/// The shapes give the size of a block, unless the last blocks are partial. Then `stated_block` must give it.
pub(super) fn with_scales(
    parts: &LayerParts,
    scales: StoredTensor,
    divisor: f32,
    stated_block: Option<[usize; 2]>,
) -> Result<QuantizedLayer> {
    let codes = parts.codes.clone();
    let [stacked_rows, columns] = parts.matrix_shape(&codes)?;
    let [.., rows, _] = codes.shape[..] else { return Err(parts.shape_error()) };
    let values = codes.byte_value_table().ok_or_else(|| parts.shape_error())?;

    // Each matrix of a stack has a grid of its own, unless there is one scale for all.
    let num_grids = if scales.element_count() == 1 { 1 } else { stacked_rows / rows };
    let grid_columns = if scales.shape.len() == codes.shape.len() { scales.columns() } else { 1 };
    let grid_rows = scales.element_count().checked_div(grid_columns * num_grids).unwrap_or(0);
    let gives_grid = |&[height, width]: &[usize; 2]| {
        height > 0
            && width > 0
            && rows.div_ceil(height) == grid_rows
            && columns.div_ceil(width) == grid_columns
    };
    let even_block = [rows / grid_rows.max(1), columns / grid_columns.max(1)];
    let block = stated_block.filter(gives_grid).or(Some(even_block).filter(gives_grid));
    let [block_height, block_width] = block.ok_or_else(|| parts.shape_error())?;

    let dtype = (codes.type_name() == "I8").then_some(DType::Q8_0);
    let levels = Levels::Codebook { values: values.into(), dtype };
    Ok(QuantizedLayer::new(codes.shape.clone(), levels, block_width, move || {
        let codes = codes.stored_bytes()?;
        let scales = scales.read_numbers()?;
        Ok(LayerReader::new(
            move |row, column| codes[row * columns + column],
            move |row, column| {
                let grid = row / rows % num_grids;
                let grid_row = grid * grid_rows + row % rows / block_height;
                Affine::scale_only(scales[grid_row * grid_columns + column / block_width] / divisor)
            },
        ))
    }))
}
