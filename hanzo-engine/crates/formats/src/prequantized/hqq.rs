//! HQQ, which reshapes a matrix so that a group is a row or a column, and packs rows that are far apart together.

use hanzo_engine_core::Result;

use super::Parts;
use super::layer::{Layer, Levels, Reader, common_run};
use crate::StoredTensor;

/// The hqq package also saves these with each layer.
const SETTINGS: [&str; 14] = [
    "packing",
    "unpack_view_dtype",
    "view_as_float",
    "quant_scale",
    "quant_zero",
    "compute_dtype",
    "offload_meta",
    "encoded_state_dict",
    "stores_quant_config",
    "channel_wise",
    "group_size",
    "optimize",
    "round_zero",
    "meta",
];

pub(super) fn read(parts: &mut Parts) -> Result<Layer> {
    SETTINGS.iter().for_each(|name| _ = parts.optional(name));
    let mut take = |name| parts.take(&[name]);
    let tensors = [take("scale")?, take("zero")?, take("shape")?, take("nbits")?, take("axis")?];
    layer(parts, tensors)
}

pub(super) fn layer(parts: &Parts, [scales, zeros, shape, bits, axis]: [StoredTensor; 5]) -> Result<Layer> {
    let (codes, shape, bits, along_rows) =
        (parts.main.clone(), shape.sizes()?, bits.size()?, axis.size()? == 1);
    let (len, count) =
        (shape.iter().fold(1, |len: usize, &side| len.saturating_mul(side)), scales.element_count());
    parts.require(
        [1, 2, 3, 4, 8].contains(&bits)
            && shape.len() > 1
            && len > 0
            && len.is_multiple_of(count)
            && zeros.element_count() == count,
    )?;
    let (columns, group) = (shape[shape.len() - 1], len / count);
    let (width, word_bytes) = (if along_rows { group } else { count }, if bits == 3 { 4 } else { 1 });
    let per_word = 8 * word_bytes / bits;
    let words = (len / width).div_ceil(per_word) * width;
    parts.require(codes.stored_len()? / word_bytes == words)?;
    Ok(Layer::new(
        shape,
        Levels::Plain(bits),
        if along_rows { common_run(group, columns) } else { 1 },
        move || {
            let (codes, scales, zeros) = (codes.stored_bytes()?, scales.numbers()?, zeros.numbers()?);
            Ok(Reader::new(
                move |row, column| {
                    let at = row * columns + column;
                    let word = codes[at % words * word_bytes..][..word_bytes]
                        .iter()
                        .rfold(0, |word, &byte| word << 8 | u32::from(byte));
                    (word >> ((per_word - 1 - at / words) * bits)) as u8 & (u8::MAX >> (8 - bits))
                },
                move |row, column| {
                    let at = if along_rows {
                        (row * columns + column) / group
                    } else {
                        (row * columns + column) % count
                    };
                    [scales[at], -scales[at] * zeros[at]]
                },
            ))
        },
    ))
}
