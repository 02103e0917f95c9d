//! Quantization to the formats that models are trained for, whose scale follows from the weights with no search.

use half::f16;

use super::{Codes, QuantBlock, Quantized};

pub(super) fn round<Q: Quantized>(values: &[f32], block: &mut QuantBlock) {
    let (q, sizes) = (Q::SCHEME, values.iter().map(|value| value.abs()));
    let (largest, total) = (sizes.clone().fold(0.0, f32::max), sizes.sum::<f32>());
    let choices = match q.codes {
        Codes::Fp4 => 16,
        Codes::Signs => 2,
        _ => 3,
    };
    block.exponent = (largest.to_bits() >> 23).saturating_sub(2) as u8;
    block.scale = f16::from_f32(if choices == 2 { total / q.block as f32 } else { largest });
    let step = block.step::<Q>();
    for (code, value) in block.codes.iter_mut().zip(values) {
        let distance = |code: &u8| (step * (f32::from(q.level(*code)) - f32::from(q.zero)) - value).abs();
        *code = (0..choices).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or(0);
    }
}
