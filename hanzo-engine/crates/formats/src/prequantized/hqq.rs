//! HQQ, which reshapes a matrix so that each group is a row (axis 1) or a column (axis 0).
//!
//! To pack it, HQQ cuts the reshaped matrix into as many slices as a word has codes. Word `i` has element `i` of each
//! slice, with the first slice in its highest bits. A word is a byte, or 32 bits for codes of three bits.

use hanzo_engine_core::Result;

use super::LayerParts;
use super::layer::{Affine, LayerReader, Levels, QuantizedLayer, code_mask, gcd};
use crate::StoredTensor;
use crate::tensor::saturating_product;

/// The hqq package saves these with each layer too. Reading the layer needs none of them.
const UNUSED_SETTINGS: [&str; 14] = [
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

/// Reads a layer as the hqq package saves it.
pub(super) fn read(parts: &mut LayerParts) -> Result<QuantizedLayer> {
    for name in UNUSED_SETTINGS {
        parts.take_optional(name);
    }
    let tensors = HqqTensors {
        scales: parts.take("scale")?,
        zeros: parts.take("zero")?,
        shape: parts.take("shape")?,
        bits: parts.take("nbits")?,
        axis: parts.take("axis")?,
    };
    tensors.into_layer(parts)
}

/// A layer's tensors besides its codes, which the hqq package and mistral.rs name differently.
pub(super) struct HqqTensors {
    pub scales: StoredTensor,
    pub zeros: StoredTensor,
    pub shape: StoredTensor,
    pub bits: StoredTensor,
    pub axis: StoredTensor,
}

impl HqqTensors {
    pub fn into_layer(self, parts: &LayerParts) -> Result<QuantizedLayer> {
        let codes = parts.codes.clone();
        let shape = self.shape.read_sizes()?;
        let bits = self.bits.read_size()?;
        let groups_are_rows = self.axis.read_size()? == 1;
        let elements = saturating_product(&shape);
        let num_groups = self.scales.element_count();
        parts.check_shapes(
            [1, 2, 3, 4, 8].contains(&bits)
                && shape.len() > 1
                && elements > 0
                && elements.is_multiple_of(num_groups)
                && self.zeros.element_count() == num_groups,
        )?;
        let columns = shape[shape.len() - 1];
        let group_size = elements / num_groups;

        let reshaped_columns = if groups_are_rows { group_size } else { num_groups };
        let word_bytes = if bits == 3 { 4 } else { 1 };
        let codes_per_word = 8 * word_bytes / bits;
        let words = (elements / reshaped_columns).div_ceil(codes_per_word) * reshaped_columns;
        parts.check_shapes(codes.stored_len()? / word_bytes == words)?;

        let shared_columns = if groups_are_rows { gcd(group_size, columns) } else { 1 };
        Ok(QuantizedLayer::new(shape, Levels::Asymmetric { bits }, shared_columns, move || {
            let codes = codes.stored_bytes()?;
            let scales = self.scales.read_numbers()?;
            let zeros = self.zeros.read_numbers()?;
            Ok(LayerReader::new(
                move |row, column| {
                    let element = row * columns + column;
                    let slice = element / words;
                    let word = little_endian(&codes[element % words * word_bytes..][..word_bytes]);
                    let shift = (codes_per_word - 1 - slice) * bits;
                    (word >> shift) as u8 & code_mask(bits)
                },
                move |row, column| {
                    let element = row * columns + column;
                    let group = if groups_are_rows { element / group_size } else { element % num_groups };
                    Affine::with_zero_point(scales[group], zeros[group])
                },
            ))
        }))
    }
}

/// The number in up to four little-endian bytes.
#[inline(always)]
fn little_endian(bytes: &[u8]) -> u32 {
    bytes.iter().rfold(0, |word, &byte| (word << 8) | u32::from(byte))
}
