//! The block formats that have FP8 (E4M3) numbers: `F8E4M3` for its codes, and `F8Q8` for its scales.

use half::f16;

use super::{BlockFormat, F8E4M3, Q8_0, QuantBlock, widen_e4m3};

const BLOCK: usize = 32;
const LARGEST: f32 = 448.0;
const LARGEST_CODE: u8 = 0x7e;
/// A code's level is its FP8 value divided by this. The level's bits are then the code's, shifted into an
/// F16, and a block's scale is a normal F16.
const UNIT: f32 = 256.0;

/// The level of one of `F8E4M3`'s codes.
#[inline(always)]
pub(super) fn level(code: u8) -> f32 {
    f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7).to_f32()
}

/// Rounds to the nearest FP8, with ties to even, saturating at the largest.
fn narrow(value: f32) -> u8 {
    const LEAST_NORMAL: f32 = 1.0 / 64.0;
    let sign = u8::from(value < 0.0) << 7;
    let magnitude = value.abs().min(LARGEST);
    if magnitude < LEAST_NORMAL {
        return sign | (magnitude * 8.0 / LEAST_NORMAL).round_ties_even() as u8;
    }
    // Of 23 bits of fraction three are kept, and the exponent's bias goes from 127 to 7.
    let bits = magnitude.to_bits();
    let rounded = (bits + (1 << 19) - 1 + (bits >> 20 & 1)) >> 20;
    sign | (rounded - (120 << 3)) as u8
}

/// Quantizes to `F8E4M3`. The largest weight of each block gets the largest FP8.
pub(crate) fn encode_codes(values: &[f32], bytes: &mut [u8]) {
    encode::<F8E4M3>(values, bytes, |largest| largest * UNIT / LARGEST, |level| narrow(level * UNIT));
}

/// Quantizes to `F8Q8`. As in mistral.rs, a scale is an FP8 divided by the largest FP8. It is rounded up, so
/// that no weight is clipped.
pub(crate) fn encode_scales(values: &[f32], bytes: &mut [u8]) {
    let scale_for = |largest: f32| {
        let wanted = largest / 127.0 * LARGEST;
        let nearest = narrow(wanted);
        widen_e4m3((nearest + u8::from(widen_e4m3(nearest) < wanted)).min(LARGEST_CODE)) / LARGEST
    };
    encode::<Q8_0>(values, bytes, scale_for, |level| level.round().clamp(-127.0, 127.0) as i8 as u8);
}

/// `scale_for` maps a block's largest magnitude to its scale, and `code_for` maps a level to its code.
fn encode<Q: BlockFormat>(
    values: &[f32],
    bytes: &mut [u8],
    scale_for: impl Fn(f32) -> f32,
    code_for: impl Fn(f32) -> u8,
) {
    let mut block = QuantBlock::new();
    for (values, bytes) in values.chunks_exact(BLOCK).zip(bytes.chunks_exact_mut(Q::SCHEME.bytes)) {
        block.scale =
            f16::from_f32(scale_for(values.iter().fold(0.0, |largest, value| value.abs().max(largest))));
        let scale = block.scale.to_f32();
        for (code, value) in block.codes.iter_mut().zip(values) {
            *code = if scale == 0.0 { 0 } else { code_for(value / scale) };
        }
        block.write::<Q>(bytes);
    }
}
