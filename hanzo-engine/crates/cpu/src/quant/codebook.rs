//! Formats whose codes index a codebook of sixteen uneven levels, such as IQ4_NL and NF4, and their
//! quantizer.

use half::f16;

use super::QuantBlock;
use crate::DType;

/// The values that codes stand for: code `c` is `levels[c] × unit`, where `unit` is a power of two. The
/// levels are bytes, so that the integer matmul can use them.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the type's doc explains them")]
pub struct Codebook {
    pub levels: [i8; 16],
    pub unit: f32,
}

impl Codebook {
    /// What a code stands for.
    #[inline(always)]
    pub fn value(&self, code: u8) -> f32 {
        f32::from(self.levels[usize::from(code) % 16]) * self.unit
    }
}

impl DType {
    /// This type's codebook, which is all zeros if the type has none.
    pub fn codebook(self) -> Codebook {
        use DType::*;

        let (levels, unit) = match self {
            IQ1_S | IQ1_M => ([-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0], 0.125),
            IQ2_XXS | IQ2_XS | IQ2_S => (mirrored(&[8, 25, 43, 0]), 0.125),
            IQ3_XXS => (mirrored(&[4, 12, 20, 28, 36, 44, 52, 62]), 0.25),
            IQ3_S => (mirrored(&[1, 3, 5, 7, 9, 11, 13, 15]), 1.0),
            IQ4_NL | IQ4_XS => {
                ([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], 1.0)
            }
            NVFP4 | NVFP4S => (mirrored(&[0, 1, 2, 3, 4, 6, 8, 12]), 0.5),
            NF4 => ([-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127], 1.0 / 128.0),
            FP4 => (mirrored(&[0, 1, 80, 120, 40, 60, 20, 30]), 1.0 / 128.0),
            _ => ([0; 16], 1.0),
        };
        Codebook { levels, unit }
    }
}

/// The magnitudes, then their negatives, then zeros.
fn mirrored(magnitudes: &[i8]) -> [i8; 16] {
    let mut levels = [0; 16];
    for (index, &magnitude) in magnitudes.iter().enumerate() {
        levels[index] = magnitude;
        levels[magnitudes.len() + index] = -magnitude;
    }
    levels
}

/// The value of an FP8 with four bits of exponent and three of fraction.
pub fn widen_e4m3(byte: u8) -> f32 {
    let sign = u16::from(byte & 0x80);
    let magnitude = u16::from(byte & 0x7f);
    if magnitude == 0x7f { f32::NAN } else { f16::from_bits(sign << 8 | magnitude << 7).to_f32() * 256.0 }
}

/// The quantizer for codebook formats whose block is one group of 32 weights.
pub(super) struct CodebookQuantizer {
    codebook: Codebook,
    /// The nearest code for each interval of half a level, from level -128 up.
    codes: [u8; 512],
}

impl CodebookQuantizer {
    pub fn new(codebook: Codebook) -> Self {
        let nearest = |place: usize| {
            let distance = |&code: &u8| {
                (4 * i32::from(codebook.levels[usize::from(code)]) + 511 - 2 * place as i32).abs()
            };
            (0..16).min_by_key(distance).unwrap_or(0)
        };
        Self { codebook, codes: std::array::from_fn(nearest) }
    }

    /// The code whose level is nearest to `level`.
    #[inline(always)]
    fn code(&self, level: f32) -> u8 {
        self.codes[((2.0 * level + 256.0) as usize).min(511)]
    }

    /// Tries several scales, refits each by weighted least squares, and keeps the one with the least error.
    #[inline(always)]
    pub fn fit(&self, values: &[f32], importance: Option<&[f32]>, block: &mut QuantBlock) {
        let extreme = values.iter().fold(0.0_f32, |best, &x| if x.abs() > best.abs() { x } else { best });
        let variance = values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32;
        let weights: [f32; 32] = std::array::from_fn(|at| {
            importance.map_or(1.0, |importance_of| importance_of[at])
                * (2.0 * variance + values[at].powi(2)).sqrt()
        });
        let (mut best_gain, mut step) = (0.0, 0.0);
        // Each trial maps the value furthest from zero to another level.
        for extreme_level in [-139.0, -133.0, -127.0, -121.0, -115.0, -106.0, 107.0, 113.0, 119.0, 127.0] {
            let (inverse, mut lx, mut ll) = (extreme_level / extreme, 0.0, 0.0);
            for (x, weight) in values.iter().zip(weights) {
                let level = f32::from(self.codebook.levels[usize::from(self.code(x * inverse)) % 16]);
                (lx, ll) = (lx + weight * level * x, ll + weight * level * level);
            }
            if lx * lx / ll > best_gain {
                (best_gain, step) = (lx * lx / ll, lx / ll);
            }
        }
        block.scale = f16::from_f32(step / self.codebook.unit);
        let inverse = (block.scale.to_f32() * self.codebook.unit).recip();
        block.codes.iter_mut().zip(values).for_each(|(code, x)| *code = self.code(x * inverse));
    }
}
