//! The Walsh-Hadamard transform, which rotates activations to match weights that were rotated before
//! quantization.

use crate::Cpu;
use crate::simd::{LANES, dispatch, unroll};

impl Cpu {
    /// Applies the orthonormal transform in place to each `block` consecutive values. A row is as long as
    /// `signs`, and is multiplied by them before the transform, or after it if this is the inverse.
    pub fn hadamard(&self, x: &mut [f32], signs: &[f32], block: usize, is_inverse: bool) {
        assert!(block.is_power_of_two() && signs.len().is_multiple_of(block));
        let scale = (block as f32).sqrt().recip();
        self.for_rows(x, signs.len(), |_, row| {
            dispatch!(self.isa, |_s| for (values, signs) in
                row.chunks_exact_mut(block).zip(signs.chunks_exact(block))
            {
                for (value, sign) in values.iter_mut().zip(signs).filter(|_| !is_inverse) {
                    *value *= sign;
                }
                transform(values);
                for (value, sign) in values.iter_mut().zip(signs) {
                    *value *= if is_inverse { sign * scale } else { scale };
                }
            });
        });
    }
}

/// The fast Walsh-Hadamard transform, unscaled.
#[inline(always)]
pub(crate) fn transform(values: &mut [f32]) {
    let mut stride = 1;
    // The butterflies within a vector, written so that they compile to shuffles.
    for vector in values.as_chunks_mut::<LANES>().0 {
        unroll!(level < 4 => {
            let before = *vector;
            for lane in 0..LANES {
                vector[lane] = before[lane ^ 1 << level] + before[lane] * if lane >> level & 1 == 0 { 1.0 } else { -1.0 };
            }
        });
        stride = LANES;
    }
    while stride < values.len() {
        for pair in values.chunks_exact_mut(2 * stride) {
            let (first, second) = pair.split_at_mut(stride);
            for (a, b) in first.iter_mut().zip(second) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
        stride *= 2;
    }
}
