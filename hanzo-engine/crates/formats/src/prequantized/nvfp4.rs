//! NVFP4: FP4 codes, an FP8 scale for each 16 weights, and one global scale for the matrix.
//!
//! NVIDIA's Model Optimizer and compressed-tensors store those as three tensors, with two codes in a byte and the first
//! in its low half. GGUF has the first two in blocks, and the global scale apart. All become `NVFP4S`, whose blocks
//! include the global scale.

use half::f16;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;

use super::LayerParts;
use super::layer::{Affine, LayerReader, Levels, QuantizedLayer, unpack_code};
use super::mxfp4::to_ggml_nibble_order;
use crate::{StoredTensor, Tensors, par_fill_rows};

const GROUP_SIZE: usize = 16;
const CODE_BYTES_PER_GROUP: usize = GROUP_SIZE / 2;
const GROUPS_PER_BLOCK: usize = 4;
/// Model Optimizer's name for the global scale.
const GLOBAL_SCALE: &str = "weight_scale_2";
/// compressed-tensors' name for the reciprocal of the global scale.
const INVERSE_GLOBAL_SCALE: &str = "weight_global_scale";

pub(super) fn is_stored_in(parts: &LayerParts) -> bool {
    parts.codes.type_name() == "U8" && (parts.has(GLOBAL_SCALE) || parts.has(INVERSE_GLOBAL_SCALE))
}

/// Joins a layer from safetensors into a tensor of this `name`.
pub(super) fn read(parts: &mut LayerParts, name: &str, as_floats: bool) -> Result<StoredTensor> {
    let global_scales = match parts.take_optional(GLOBAL_SCALE) {
        Some(scales) => scales.read_numbers()?,
        None => parts.take(INVERSE_GLOBAL_SCALE)?.read_numbers()?.into_iter().map(f32::recip).collect(),
    };
    let codes = parts.codes.clone();
    let scales = parts.take("weight_scale")?;
    let [rows, row_bytes] = parts.matrix_shape(&codes)?;
    let columns = 2 * row_bytes;
    let num_groups = columns / GROUP_SIZE;
    parts.check_shapes(
        scales.type_name() == "F8_E4M3"
            && columns.is_multiple_of(GROUP_SIZE)
            && parts.matrix_shape(&scales)? == [rows, num_groups]
            && rows.is_multiple_of(global_scales.len()),
    )?;
    // Stacked experts may each have a global scale.
    let rows_per_scale = rows / global_scales.len();
    let shape = parts.unpacked_shape(columns);

    if as_floats || !columns.is_multiple_of(DType::NVFP4.block_len()) {
        let values = (0..16).map(|code| DType::NVFP4.codebook().value(code)).collect();
        let layer =
            QuantizedLayer::new(shape, Levels::Codebook { values, dtype: None }, GROUP_SIZE, move || {
                let codes = codes.stored_bytes()?;
                let scales = scales.read_numbers()?;
                let global_scales = global_scales.clone();
                Ok(LayerReader::new(
                    move |row, column| unpack_code(4, column, |byte| codes[row * row_bytes + byte]),
                    move |row, column| {
                        let group_scale = scales[row * num_groups + column / GROUP_SIZE];
                        Affine::scale_only(group_scale * global_scales[row / rows_per_scale])
                    },
                ))
            });
        return Ok(layer.into_tensor(name, parts.codes, as_floats));
    }

    let mut tensor = parts.codes.derived(DType::NVFP4S, shape, move |output| {
        let codes = codes.stored_bytes()?;
        let scales = scales.stored_bytes()?;
        par_fill_rows(output, DType::NVFP4S.bytes_for(columns), |row, output_row| {
            let row_codes = &codes[row * row_bytes..][..row_bytes];
            let row_scales = &scales[row * num_groups..][..num_groups];
            let global_scale = global_scales[row / rows_per_scale];
            write_scaled_blocks(&to_ggml_blocks(row_codes, row_scales), |_| global_scale, output_row);
        })
    });
    tensor.name = name.into();
    Ok(tensor)
}

/// Multiplies each NVFP4 matrix of a GGUF file by its `.scale` tensor, which has one value, or one for each expert.
pub fn apply_nvfp4_tensor_scales(mut tensors: Tensors) -> Result<Tensors> {
    // Input scales are for rounding activations to four bits, which the engine does not do.
    tensors.retain(|name, _| !name.ends_with(".input_scale"));
    let layers: Vec<_> =
        tensors.keys().filter_map(|name| name.strip_suffix(".scale")).map(String::from).collect();
    for layer in layers {
        let weight_name = format!("{layer}.weight");
        if let Some(weight) =
            tensors.get(&weight_name).filter(|weight| weight.dtype == Ok(DType::NVFP4)).cloned()
            && let Some(scales) = tensors.remove(&format!("{layer}.scale"))
        {
            tensors.insert(weight_name, with_global_scales(weight, scales.to_f32()?)?);
        }
    }
    Ok(tensors)
}

fn with_global_scales(weight: StoredTensor, scales: Vec<f32>) -> Result<StoredTensor> {
    let is_scale_per_expert = weight.shape.len() == 3 && scales.len() == weight.shape[0];
    if weight.shape.len() < 2 || weight.element_count() == 0 || !(scales.len() == 1 || is_scale_per_expert) {
        return Err(weight.invalid("has a `.scale` of the wrong shape"));
    }
    let blocks_per_scale = weight.element_count() / DType::NVFP4.block_len() / scales.len();
    Ok(weight.clone().derived(DType::NVFP4S, weight.shape.clone(), move |output| {
        write_scaled_blocks(&weight.bytes()?, |block| scales[block / blocks_per_scale], output);
        Ok(())
    }))
}

/// Packs a row into ggml's NVFP4 blocks, each of which has the scales of four groups and then their codes.
fn to_ggml_blocks(codes: &[u8], scales: &[u8]) -> Vec<u8> {
    let mut blocks = Vec::with_capacity(codes.len() + scales.len());
    let codes_by_block = codes.chunks_exact(GROUPS_PER_BLOCK * CODE_BYTES_PER_GROUP);
    for (block_scales, block_codes) in scales.chunks_exact(GROUPS_PER_BLOCK).zip(codes_by_block) {
        blocks.extend(block_scales);
        for group in block_codes.chunks_exact(CODE_BYTES_PER_GROUP) {
            let mut reordered = [0; CODE_BYTES_PER_GROUP];
            to_ggml_nibble_order(group, &mut reordered);
            blocks.extend(reordered);
        }
    }
    blocks
}

/// Writes ggml's NVFP4 `blocks` as `NVFP4S`. `global_scale` is given the index of each block.
fn write_scaled_blocks(blocks: &[u8], global_scale: impl Fn(usize) -> f32, output: &mut [u8]) {
    DType::NVFP4.read_blocks(blocks, |index, block| {
        let mut scaled = block.clone();
        scaled.scale = f16::from_f32(block.scale.to_f32() * global_scale(index));
        DType::NVFP4S.write_block(&scaled, &mut output[index * DType::NVFP4S.block_bytes()..]);
    });
}
