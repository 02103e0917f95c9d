//! The quantizer for MXFP4 and the ternary and binary formats.
//!
//! Models are trained for these formats, so the scale follows from the weights with no search, and each
//! weight takes the nearest level.

use half::f16;

use super::{BlockFormat, Codes, QuantBlock};

pub(super) fn round<Q: BlockFormat>(values: &[f32], block: &mut QuantBlock) {
    let q = Q::SCHEME;
    let magnitudes = values.iter().map(|value| value.abs());
    let largest = magnitudes.clone().fold(0.0, f32::max);
    let total = magnitudes.sum::<f32>();
    let code_count = match q.codes {
        Codes::Fp4 => 16,
        Codes::Signs => 2,
        _ => 3,
    };
    block.exponent = (largest.to_bits() >> 23).saturating_sub(2) as u8;
    block.scale = f16::from_f32(if code_count == 2 { total / q.block as f32 } else { largest });
    let step = block.step::<Q>();
    for (code, value) in block.codes.iter_mut().zip(values) {
        let distance = |code: &u8| (step * (f32::from(q.level(*code)) - f32::from(q.zero)) - value).abs();
        *code = (0..code_count).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0);
    }
}
