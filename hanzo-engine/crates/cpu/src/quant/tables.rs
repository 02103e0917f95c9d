//! The formats whose codes are places in a table of uneven levels, and quantization to them.

use half::f16;

use super::QuantBlock;
use crate::DType;

/// A code stands for its level times the unit, which is a power of two.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the sentence explains them")]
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
    /// It is all zeros for a type that has none.
    pub fn codebook(self) -> Codebook {
        use DType::*;
        let mirrored = |sizes: &[i8]| {
            let signed = sizes.iter().copied().chain(sizes.iter().map(|size| -size));
            let mut levels = [0; 16];
            levels.iter_mut().zip(signed).for_each(|(level, value)| *level = value);
            levels
        };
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

/// The value of an FP8 with four bits of exponent and three of fraction.
pub fn widen_e4m3(byte: u8) -> f32 {
    let (sign, size) = (u16::from(byte & 0x80), u16::from(byte & 0x7f));
    if size == 0x7f { f32::NAN } else { f16::from_bits(sign << 8 | size << 7).to_f32() * 256.0 }
}

/// Finds the scale of a block of one group.
pub(super) struct Search {
    table: Codebook,
    /// The nearest code to each half level, from -128 on.
    codes: [u8; 512],
}

impl Search {
    pub fn new(table: Codebook) -> Self {
        let nearest = |place: usize| {
            let distance =
                |&code: &u8| (4 * i32::from(table.levels[usize::from(code)]) + 511 - 2 * place as i32).abs();
            (0..16).min_by_key(distance).unwrap_or(0)
        };
        Self { table, codes: std::array::from_fn(nearest) }
    }

    #[inline(always)]
    fn code(&self, level: f32) -> u8 {
        self.codes[((2.0 * level + 256.0) as usize).min(511)]
    }

    #[inline(always)]
    pub fn fit(&self, values: &[f32], importance: Option<&[f32]>, block: &mut QuantBlock) {
        let extreme = values.iter().fold(0.0_f32, |best, &x| if x.abs() > best.abs() { x } else { best });
        let variance = values.iter().map(|x| x * x).sum::<f32>() / values.len() as f32;
        let weights: [f32; 32] = std::array::from_fn(|at| {
            importance.map_or(1.0, |each| each[at]) * (2.0 * variance + values[at].powi(2)).sqrt()
        });
        let (mut best_gain, mut step) = (0.0, 0.0);
        // The level that the extreme value is put at.
        for reach in [-139.0, -133.0, -127.0, -121.0, -115.0, -106.0, 107.0, 113.0, 119.0, 127.0] {
            let (inverse, mut lx, mut ll) = (reach / extreme, 0.0, 0.0);
            for (x, weight) in values.iter().zip(weights) {
                let level = f32::from(self.table.levels[usize::from(self.code(x * inverse)) % 16]);
                (lx, ll) = (lx + weight * level * x, ll + weight * level * level);
            }
            if lx * lx / ll > best_gain {
                (best_gain, step) = (lx * lx / ll, lx / ll);
            }
        }
        block.scale = f16::from_f32(step / self.table.unit);
        let inverse = (block.scale.to_f32() * self.table.unit).recip();
        block.codes.iter_mut().zip(values).for_each(|(code, x)| *code = self.code(x * inverse));
    }
}
