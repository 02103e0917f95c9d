//! Integer codes packed into 32-bit words: GPTQ, AWQ, compressed-tensors and MLX.
//!
//! `rows` and `columns` are always those of the weight, `[outputs, inputs]`. GPTQ and AWQ store its transpose.

use hanzo_engine_core::Result;
use serde_json::Value;

use super::LayerParts;
use super::layer::{Affine, LayerReader, Levels, QuantizedLayer, code_mask, unpack_code};
use crate::StoredTensor;

const WORD_BITS: usize = 32;
const WORD_BYTES: usize = 4;
const MLX_DEFAULT_GROUP_SIZE: usize = 64;

/// GPTQ. `qweight` is `[words, rows]`, so each row's codes run down a column of words.
/// `qzeros` is `[groups, words]`, with a code for each row, and `scales` is `[groups, rows]`.
pub(super) fn read_gptq(parts: &mut LayerParts, settings: &Value) -> Result<QuantizedLayer> {
    let codes = parts.codes.clone();
    let zeros = parts.take("qzeros")?;
    let scales = parts.take("scales")?;
    let g_idx = parts.take_optional("g_idx");
    let [words, rows] = parts.matrix_shape(&codes)?;
    let [num_groups, zero_words] = parts.matrix_shape(&zeros)?;
    let bits = zero_words * WORD_BITS / rows;
    parts.check_shapes(
        (2..=8).contains(&bits)
            && scales.shape == [num_groups, rows]
            && codes.stored_len()? == WORD_BYTES * words * rows
            && zeros.stored_len()? == WORD_BYTES * num_groups * zero_words,
    )?;
    let columns = words * WORD_BITS / bits;
    let Groups { group_of_column, group_size, column_order } =
        Groups::new(parts, g_idx, columns, num_groups)?;

    // Version 1 stores each zero point less one.
    let is_version_2 = settings["checkpoint_format"] == "gptq_v2" || settings["format"] == "gptq_v2";
    let zero_bias = if is_version_2 { 0 } else { 1 };
    let read_zero_points = move || -> Result<Vec<u8>> {
        let bytes = zeros.stored_bytes()?;
        let mut zero_points = Vec::with_capacity(num_groups * rows);
        for group in bytes.chunks_exact(zero_words * WORD_BYTES) {
            for row in 0..rows {
                let stored = unpack_code(bits, row, |byte| group[byte]);
                zero_points.push(stored.wrapping_add(zero_bias) & code_mask(bits));
            }
        }
        Ok(zero_points)
    };
    let levels = integer_levels(bits, &read_zero_points()?);
    let layer = QuantizedLayer::new(vec![rows, columns], levels, group_size, move || {
        let codes = codes.stored_bytes()?;
        let zero_points = read_zero_points()?;
        let scales = scales.read_numbers()?;
        let group_of_column = group_of_column.clone();
        Ok(LayerReader::new(
            move |row, column| unpack_code(bits, column, |byte| codes[byte_in_word_column(rows, row, byte)]),
            move |row, column| {
                let index = group_of_column[column] * rows + row;
                Affine::with_zero_point(scales[index], zero_points[index].into())
            },
        ))
    });
    Ok(layer.with_column_order(column_order))
}

/// AWQ. `qweight` is `[columns, rows / 8]`, `qzeros` is `[groups, rows / 8]` and `scales` is `[groups, rows]`.
pub(super) fn read_awq(parts: &mut LayerParts) -> Result<QuantizedLayer> {
    let codes = parts.codes.clone();
    let zeros = parts.take("qzeros")?;
    let scales = parts.take("scales")?;
    let [columns, words] = parts.matrix_shape(&codes)?;
    let [num_groups, rows] = parts.matrix_shape(&scales)?;
    parts.check_shapes(
        rows == 8 * words
            && columns.is_multiple_of(num_groups)
            && codes.stored_len()? == columns * rows / 2
            && zeros.stored_len()? == num_groups * rows / 2,
    )?;
    let group_size = columns / num_groups;

    let read_zero_points = move || -> Result<Vec<u8>> {
        let bytes = zeros.stored_bytes()?;
        Ok((0..num_groups * rows).map(|index| awq_code(&bytes, index)).collect())
    };
    let levels = integer_levels(4, &read_zero_points()?);
    Ok(QuantizedLayer::new(vec![rows, columns], levels, group_size, move || {
        let codes = codes.stored_bytes()?;
        let zero_points = read_zero_points()?;
        let scales = scales.read_numbers()?;
        Ok(LayerReader::new(
            move |row, column| awq_code(&codes, column * rows + row),
            move |row, column| {
                let index = column / group_size * rows + row;
                Affine::with_zero_point(scales[index], zero_points[index].into())
            },
        ))
    }))
}

/// Code number `index` of an AWQ tensor. A word holds eight codes in the order 0, 2, 4, 6, 1, 3, 5, 7.
#[inline(always)]
fn awq_code(bytes: &[u8], index: usize) -> u8 {
    let position = index / 8 * 8 + index % 2 * 4 + index % 8 / 2;
    unpack_code(4, position, |byte| bytes[byte])
}

/// compressed-tensors. `weight_packed` is `[rows, words]` and `weight_scale` is `[rows, groups]`.
/// Any `weight_zero_point` is `[words, groups]`, so each group's zero points run down a column of words.
pub(super) fn read_compressed_tensors(parts: &mut LayerParts) -> Result<QuantizedLayer> {
    let codes = parts.codes.clone();
    let scales = parts.take("weight_scale")?;
    let shape = parts.take("weight_shape")?.read_sizes()?;
    let zeros = parts.take_optional("weight_zero_point");
    let g_idx = parts.take_optional("weight_g_idx");
    let [rows, words] = parts.matrix_shape(&codes)?;
    let [scale_rows, num_groups] = parts.matrix_shape(&scales)?;
    let columns = shape.last().copied().unwrap_or(0);
    let Some(bits) = [2, 4, 8].into_iter().find(|bits| (columns * bits).div_ceil(WORD_BITS) == words) else {
        return Err(parts.shape_error());
    };
    let zero_bytes = (rows * bits).div_ceil(WORD_BITS) * num_groups * WORD_BYTES;
    parts.check_shapes(
        shape == [rows, columns]
            && scale_rows == rows
            && codes.stored_len()? == WORD_BYTES * rows * words
            && zeros.as_ref().is_none_or(|zeros| zeros.stored_len().is_ok_and(|len| len == zero_bytes)),
    )?;
    let Groups { group_of_column, group_size, column_order } =
        Groups::new(parts, g_idx, columns, num_groups)?;

    let read_zero_points = move || -> Result<Vec<u8>> {
        let Some(zeros) = &zeros else { return Ok(vec![middle_code(bits); rows * num_groups]) };
        let bytes = zeros.stored_bytes()?;
        let mut zero_points = Vec::with_capacity(rows * num_groups);
        for row in 0..rows {
            for group in 0..num_groups {
                zero_points
                    .push(unpack_code(bits, row, |byte| bytes[byte_in_word_column(num_groups, group, byte)]));
            }
        }
        Ok(zero_points)
    };
    let levels = integer_levels(bits, &read_zero_points()?);
    let layer = QuantizedLayer::new(shape, levels, group_size, move || {
        let codes = codes.stored_bytes()?;
        let zero_points = read_zero_points()?;
        let scales = scales.read_numbers()?;
        let group_of_column = group_of_column.clone();
        Ok(LayerReader::new(
            move |row, column| unpack_code(bits, column, |byte| codes[row * words * WORD_BYTES + byte]),
            move |row, column| {
                let index = row * num_groups + group_of_column[column];
                Affine::with_zero_point(scales[index], zero_points[index].into())
            },
        ))
    });
    Ok(layer.with_column_order(column_order))
}

/// MLX's affine mode. A layer may have settings of its own, under its name.
pub(super) fn read_mlx(parts: &mut LayerParts, settings: &Value) -> Result<QuantizedLayer> {
    let group_size = match settings[parts.prefix]["group_size"].as_u64().or(settings["group_size"].as_u64()) {
        Some(size) => size.min(1 << 24) as usize,
        None => MLX_DEFAULT_GROUP_SIZE,
    };
    read_affine(parts, group_size)
}

/// Codes of `[rows, words]`, with `scales` and `biases` of `[rows, groups]`. The shapes give the number of bits.
pub(super) fn read_affine(parts: &mut LayerParts, group_size: usize) -> Result<QuantizedLayer> {
    let codes = parts.codes.clone();
    let scales = parts.take("scales")?;
    let offsets = parts.take("biases")?;
    let [rows, words] = parts.matrix_shape(&codes)?;
    let [scale_rows, num_groups] = parts.matrix_shape(&scales)?;
    let columns = num_groups.saturating_mul(group_size);
    let bits = (words * WORD_BITS).checked_div(columns).unwrap_or(0);
    parts.check_shapes(
        (1..=8).contains(&bits)
            && bits * columns == words * WORD_BITS
            && scale_rows == rows
            && offsets.shape == scales.shape
            && codes.stored_len()? == WORD_BYTES * rows * words,
    )?;
    Ok(QuantizedLayer::new(
        parts.unpacked_shape(columns),
        Levels::Asymmetric { bits },
        group_size,
        move || {
            let codes = codes.stored_bytes()?;
            let scales = scales.read_numbers()?;
            let offsets = offsets.read_numbers()?;
            Ok(LayerReader::new(
                move |row, column| unpack_code(bits, column, |byte| codes[row * words * WORD_BYTES + byte]),
                move |row, column| {
                    let index = row * num_groups + column / group_size;
                    Affine { scale: scales[index], offset: offsets[index] }
                },
            ))
        },
    ))
}

/// The group of each column. Activation ordering (GPTQ's `desc_act`) scatters the groups over the columns.
struct Groups {
    group_of_column: Vec<usize>,
    /// The length of the runs that share a group once `column_order` is applied. It is 1 if groups differ in size.
    group_size: usize,
    /// The order that brings each group's columns together, if they are not so already.
    column_order: Option<Vec<usize>>,
}

impl Groups {
    /// `g_idx` lists each column's group. Without it, groups are consecutive.
    fn new(
        parts: &LayerParts,
        g_idx: Option<StoredTensor>,
        columns: usize,
        num_groups: usize,
    ) -> Result<Self> {
        let group_of_column = match g_idx {
            Some(g_idx) => g_idx.read_sizes()?,
            None => consecutive_groups(columns, num_groups),
        };
        parts.check_shapes(
            group_of_column.len() == columns && group_of_column.iter().all(|&group| group < num_groups),
        )?;
        let mut order: Vec<_> = (0..columns).collect();
        order.sort_by_key(|&column| group_of_column[column]);
        let group_size =
            order.partition_point(|&column| group_of_column[column] == group_of_column[order[0]]);
        let is_uniform = order
            .iter()
            .enumerate()
            .all(|(position, &column)| group_of_column[column] == position / group_size);
        if !is_uniform {
            return Ok(Self { group_of_column, group_size: 1, column_order: None });
        }
        let column_order = (!order.is_sorted()).then_some(order);
        Ok(Self { group_of_column, group_size, column_order })
    }
}

fn consecutive_groups(columns: usize, num_groups: usize) -> Vec<usize> {
    // If the groups do not divide the columns, only the last is short, and the others' size is a power of two.
    let group_size = if columns.is_multiple_of(num_groups) {
        columns / num_groups
    } else {
        columns.div_ceil(num_groups).next_power_of_two()
    };
    (0..columns).map(|column| column / group_size).collect()
}

/// The offset of byte number `byte` of a stream that runs down `column` of a matrix with `width` words in a row.
#[inline(always)]
fn byte_in_word_column(width: usize, column: usize, byte: usize) -> usize {
    (byte / WORD_BYTES * width + column) * WORD_BYTES + byte % WORD_BYTES
}

fn middle_code(bits: usize) -> u8 {
    1 << (bits - 1)
}

fn integer_levels(bits: usize, zero_points: &[u8]) -> Levels {
    if zero_points.iter().all(|&zero| zero == middle_code(bits)) {
        Levels::Symmetric { bits }
    } else {
        Levels::Asymmetric { bits }
    }
}
