//! MXFP4 as safetensors store it: blocks of 32 FP4 codes in one tensor, and their exponents in another.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;

use super::LayerParts;
use super::layer::unpack_code;
use crate::{StoredTensor, par_fill_rows};

const CODE_BYTES_PER_BLOCK: usize = 16;

/// Whether a layer is MXFP4 in a checkpoint whose other layers are FP8. Only its `scale` shows that: it has an
/// exponent for each block of each row.
pub(super) fn is_stored_in(parts: &LayerParts) -> bool {
    let Some(scales) = parts.tensors.get(&format!("{}.scale", parts.prefix)) else { return false };
    matches!(parts.codes.type_name().as_str(), "I8" | "U8")
        && matches!(scales.type_name().as_str(), "F8_E8M0" | "U8")
        && parts.codes.columns() == scales.columns().saturating_mul(CODE_BYTES_PER_BLOCK)
}

/// Joins the two tensors into ggml's MXFP4 blocks.
pub fn join_mxfp4(codes: StoredTensor, scales: StoredTensor) -> Result<StoredTensor> {
    let is_valid = matches!(codes.type_name().as_str(), "U8" | "I8")
        && scales.byte_value_table().is_some()
        && codes.element_count() == scales.element_count().saturating_mul(CODE_BYTES_PER_BLOCK);
    let shape = match scales.shape.split_last() {
        Some((blocks_per_row, outer)) if is_valid => {
            [outer, &[blocks_per_row * DType::MXFP4.block_len()]].concat()
        }
        _ => {
            let reason =
                format!("`{}` and `{}` are not MXFP4 blocks and their scales", codes.name, scales.name);
            return Err(Error::InvalidModel(reason));
        }
    };
    Ok(codes.clone().derived(DType::MXFP4, shape, move |output| {
        let codes = codes.stored_bytes()?;
        let scales = scales.stored_bytes()?;
        par_fill_rows(output, DType::MXFP4.block_bytes(), |index, block| {
            block[0] = scales[index];
            to_ggml_nibble_order(
                &codes[index * CODE_BYTES_PER_BLOCK..][..CODE_BYTES_PER_BLOCK],
                &mut block[1..],
            );
        })
    }))
}

/// Reorders 4-bit codes from consecutive pairs to ggml's order: the first half in the low nibbles, the rest in the high.
#[inline(always)]
pub(super) fn to_ggml_nibble_order(consecutive: &[u8], output: &mut [u8]) {
    let code = |index| unpack_code(4, index, |byte| consecutive[byte]);
    let half = consecutive.len();
    for (index, byte) in output[..half].iter_mut().enumerate() {
        *byte = code(index) | (code(half + index) << 4);
    }
}
