//! Integer codes packed into 32-bit words: GPTQ, AWQ, compressed-tensors and MLX.

use hanzo_engine_core::Result;
use serde_json::Value;

use super::Parts;
use super::layer::{Layer, Levels, Reader, field};
use crate::StoredTensor;

/// Where byte `at` of a column of words is, in a matrix of `width` words to a row.
#[inline(always)]
fn down(width: usize, column: usize, at: usize) -> usize {
    (at / 4 * width + column) * 4 + at % 4
}

fn levels(bits: usize, mut zeros: impl Iterator<Item = u8>) -> Levels {
    if zeros.all(|zero| zero == 1 << (bits - 1)) { Levels::Centred(bits) } else { Levels::Plain(bits) }
}

/// Which group each column is in. Quantizing the most active columns first scatters the groups.
struct Groups {
    of_column: Vec<usize>,
    len: usize,
    order: Option<Vec<usize>>,
}

impl Groups {
    fn new(parts: &Parts, listed: Option<StoredTensor>, columns: usize, count: usize) -> Result<Self> {
        // A short last group must not shorten the others.
        let even = if columns.is_multiple_of(count) {
            columns / count
        } else {
            columns.div_ceil(count).next_power_of_two()
        };
        let of_column = listed.map_or_else(
            || Ok((0..columns).map(|column| column / even).collect()),
            |listed| listed.sizes(),
        )?;
        parts.require(of_column.len() == columns && of_column.iter().all(|&group| group < count))?;
        let mut order = Vec::from_iter(0..columns);
        order.sort_by_key(|&column| of_column[column]);
        let len = order.partition_point(|&column| of_column[column] == of_column[order[0]]);
        let is_regular = order.iter().enumerate().all(|(at, &column)| of_column[column] == at / len);
        Ok(Self {
            len: if is_regular { len } else { 1 },
            order: (is_regular && !order.is_sorted()).then_some(order),
            of_column,
        })
    }
}

/// Each row's codes run down a column of words. Version 1 stores each zero point less one.
pub(super) fn gptq(parts: &mut Parts, settings: &Value) -> Result<Layer> {
    let (codes, zeros, scales, listed) =
        (parts.main.clone(), parts.take(&["qzeros"])?, parts.take(&["scales"])?, parts.optional("g_idx"));
    let ([words, rows], [count, zero_words]) = (parts.sides(&codes)?, parts.sides(&zeros)?);
    let bits = zero_words * 32 / rows;
    parts.require(
        (2..=8).contains(&bits)
            && scales.shape == [count, rows]
            && codes.stored_len()? == 4 * words * rows
            && zeros.stored_len()? == 4 * count * zero_words,
    )?;
    let Groups { of_column, len, order } = Groups::new(parts, listed, words * 32 / bits, count)?;
    let is_first_version = ["checkpoint_format", "format"].iter().all(|&key| settings[key] != "gptq_v2");
    let read_zeros = move || -> Result<Vec<u8>> {
        let bytes = zeros.stored_bytes()?;
        let stored = |at: usize| field(bits, at % rows, |byte| bytes[at / rows * zero_words * 4 + byte]);
        Ok((0..count * rows)
            .map(|at| stored(at).wrapping_add(is_first_version.into()) & (u8::MAX >> (8 - bits)))
            .collect())
    };
    let layer =
        Layer::new(vec![rows, of_column.len()], levels(bits, read_zeros()?.into_iter()), len, move || {
            let (codes, zeros, scales, of_column) =
                (codes.stored_bytes()?, read_zeros()?, scales.numbers()?, of_column.clone());
            Ok(Reader::new(
                move |row, column| field(bits, column, |at| codes[down(rows, row, at)]),
                move |row, column| line(&scales, &zeros, of_column[column] * rows + row),
            ))
        });
    Ok(Layer { order, ..layer })
}

fn line(scales: &[f32], zeros: &[u8], at: usize) -> [f32; 2] {
    [scales[at], -scales[at] * f32::from(zeros[at])]
}

/// A word has eight rows' codes for one column: the even rows, then the odd ones.
pub(super) fn awq(parts: &mut Parts) -> Result<Layer> {
    let (codes, zeros, scales) = (parts.main.clone(), parts.take(&["qzeros"])?, parts.take(&["scales"])?);
    let ([columns, words], [count, rows]) = (parts.sides(&codes)?, parts.sides(&scales)?);
    parts.require(
        rows == 8 * words
            && columns.is_multiple_of(count)
            && codes.stored_len()? == columns * rows / 2
            && zeros.stored_len()? == count * rows / 2,
    )?;
    let nibble = move |bytes: &[u8], line: usize, row: usize| {
        field(4, line * rows + row / 8 * 8 + row % 2 * 4 + row % 8 / 2, |at| bytes[at])
    };
    let read_zeros = move || {
        zeros
            .stored_bytes()
            .map(|bytes| Vec::from_iter((0..count * rows).map(|at| nibble(&bytes, at / rows, at % rows))))
    };
    Ok(Layer::new(vec![rows, columns], levels(4, read_zeros()?.into_iter()), columns / count, move || {
        let (codes, zeros, scales) = (codes.stored_bytes()?, read_zeros()?, scales.numbers()?);
        Ok(Reader::new(
            move |row, column| nibble(&codes, column, row),
            move |row, column| line(&scales, &zeros, column / (columns / count) * rows + row),
        ))
    }))
}

/// Each row's codes run along its words, and any zero points run down.
pub(super) fn compressed(parts: &mut Parts) -> Result<Layer> {
    let (codes, scales, shape) =
        (parts.main.clone(), parts.take(&["weight_scale"])?, parts.take(&["weight_shape"])?.sizes()?);
    let (zeros, listed) = (parts.optional("weight_zero_point"), parts.optional("weight_g_idx"));
    let ([rows, words], [scale_rows, count]) = (parts.sides(&codes)?, parts.sides(&scales)?);
    let columns = shape.last().copied().unwrap_or(0);
    let bits = [2, 4, 8]
        .into_iter()
        .find(|bits| (columns * bits).div_ceil(32) == words)
        .ok_or_else(|| parts.mismatch())?;
    let zeros_fit = zeros.as_ref().is_none_or(|zeros| {
        zeros.stored_len().is_ok_and(|len| len == (rows * bits).div_ceil(32) * count * 4)
    });
    parts.require(
        shape == [rows, columns]
            && scale_rows == rows
            && codes.stored_len()? == 4 * rows * words
            && zeros_fit,
    )?;
    let Groups { of_column, len, order } = Groups::new(parts, listed, columns, count)?;
    let read_zeros = move || -> Result<Vec<u8>> {
        let Some(bytes) = zeros.as_ref().map(StoredTensor::stored_bytes).transpose()? else {
            return Ok(vec![1 << (bits - 1); rows * count]);
        };
        Ok((0..rows * count)
            .map(|at| field(bits, at / count, |byte| bytes[down(count, at % count, byte)]))
            .collect())
    };
    let layer = Layer::new(shape, levels(bits, read_zeros()?.into_iter()), len, move || {
        let (codes, zeros, scales, of_column) =
            (codes.stored_bytes()?, read_zeros()?, scales.numbers()?, of_column.clone());
        Ok(Reader::new(
            move |row, column| field(bits, column, |at| codes[row * words * 4 + at]),
            move |row, column| line(&scales, &zeros, row * count + of_column[column]),
        ))
    });
    Ok(Layer { order, ..layer })
}

/// A layer may have settings of its own, under its name.
pub(super) fn mlx(parts: &mut Parts, settings: &Value) -> Result<Layer> {
    let group =
        [&settings[parts.path], settings].into_iter().find_map(|settings| settings["group_size"].as_u64());
    let tensors = [parts.take(&["scales"])?, parts.take(&["biases"])?];
    affine(parts, tensors, group.map_or(64, |group| group.min(1 << 24) as usize))
}

pub(super) fn affine(parts: &Parts, [scales, offsets]: [StoredTensor; 2], group: usize) -> Result<Layer> {
    let (codes, [rows, words], [scale_rows, count]) =
        (parts.main.clone(), parts.sides(parts.main)?, parts.sides(&scales)?);
    let columns = count.saturating_mul(group);
    let bits = (words * 32).checked_div(columns).unwrap_or(0);
    parts.require(
        (1..=8).contains(&bits)
            && bits * columns == words * 32
            && scale_rows == rows
            && offsets.shape == scales.shape
            && codes.stored_len()? == 4 * rows * words,
    )?;
    Ok(Layer::new(parts.shape_with(columns), Levels::Plain(bits), group, move || {
        let (codes, scales, offsets) = (codes.stored_bytes()?, scales.numbers()?, offsets.numbers()?);
        Ok(Reader::new(
            move |row, column| field(bits, column, |at| codes[row * words * 4 + at]),
            move |row, column| [&scales, &offsets].map(|values| values[row * count + column / group]),
        ))
    }))
}
