//! The two passes over a row of logits that a softmax needs. They run on the calling thread.

use crate::rowwise::padded;
use crate::simd::{Isa, Simd, dispatch};

impl Isa {
    /// The largest value, or NaN if any value is NaN or positive infinity.
    pub fn checked_max(self, values: &[f32]) -> f32 {
        let (vectors, rest) = values.as_chunks();
        dispatch!(self, |s| {
            let rest = s.load(&padded(rest, f32::NEG_INFINITY));
            // Multiplying by zero turns infinity into NaN, and a NaN stays in the sum.
            let zero = s.splat(0.0);
            let (mut max, mut poison) = (rest, s.mul(s.max(zero, rest), zero));
            for vector in vectors {
                max = s.max(max, s.load(vector));
                poison = s.mul_add(s.max(zero, s.load(vector)), zero, poison);
            }
            s.largest(max) + s.sum(poison)
        })
    }

    /// The sum of `exp((value − max) × scale)`.
    pub fn sum_exp(self, values: &[f32], max: f32, scale: f32) -> f32 {
        let (vectors, rest) = values.as_chunks();
        dispatch!(self, |s| {
            let mut sum = s.splat(0.0);
            for vector in vectors.iter().chain([&padded(rest, f32::NEG_INFINITY)]) {
                sum = s.add(sum, s.exp(s.mul(s.sub(s.load(vector), s.splat(max)), s.splat(scale))));
            }
            s.sum(sum)
        })
    }
}
