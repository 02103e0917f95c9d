//! Kernels that treat each row on its own: norms, rotations and sums.

use crate::Cpu;
use crate::simd::{Isa, LANES, Simd, dispatch, unroll};

/// Fewer values than this are not worth handing to another thread.
pub(crate) const VALUES_PER_TASK: usize = 16 << 10;

impl Cpu {
    /// Divides each row by its root mean square, and multiplies it by `weight`.
    pub fn rms_norm(&self, x: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
        let (width, mut out) = (weight.len(), vec![0.0; x.len()]);
        self.for_rows(&mut out, width, |row, out| {
            let x = &x[row * width..][..width];
            dispatch!(self.isa, |s| {
                let scale = 1.0 / (sum_of_squares(s, x) / width as f32 + epsilon).sqrt();
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                    *out = x * scale * weight;
                }
            });
        });
        out
    }

    /// Gives each row a mean of zero and a variance of one, multiplies it by `weight` and adds `bias`.
    pub fn layer_norm(&self, x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32) -> Vec<f32> {
        let (width, mut out) = (weight.len(), vec![0.0; x.len()]);
        self.for_rows(&mut out, width, |row, out| {
            let x = &x[row * width..][..width];
            dispatch!(self.isa, |s| {
                let mean = sum(s, x) / width as f32;
                for (out, x) in out.iter_mut().zip(x) {
                    *out = x - mean;
                }
                let scale = 1.0 / (sum_of_squares(s, out) / width as f32 + epsilon).sqrt();
                for ((out, weight), bias) in out.iter_mut().zip(weight).zip(bias) {
                    *out = *out * scale * weight + bias;
                }
            });
        });
        out
    }

    /// Rotates the start of each head: element `i` with element `i + half`.
    ///
    /// `x` has a row of `width` for each token. For each token, `angles` has `half` cosines and then as many sines.
    pub fn rope(&self, x: &mut [f32], width: usize, angles: &[f32], head_dim: usize) {
        let half = angles.len() / (x.len() / width) / 2;
        self.for_rows(x, width, |token, heads| {
            let (cos, sin) = angles[token * 2 * half..][..2 * half].split_at(half);
            dispatch!(self.isa, |_s| for head in heads.chunks_exact_mut(head_dim) {
                let (first, second) = head.split_at_mut(half);
                for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            });
        });
    }

    /// Sums each `count` rows of `x` in order, each times its own weight.
    pub fn weighted_sum(&self, x: &[f32], weights: &[f32], count: usize) -> Vec<f32> {
        let (width, mut out) = (x.len() / weights.len(), vec![0.0; x.len() / count]);
        self.for_rows(&mut out, width, |token, out| {
            dispatch!(self.isa, |_s| for row in token * count..(token + 1) * count {
                for (out, x) in out.iter_mut().zip(&x[row * width..][..width]) {
                    *out += x * weights[row];
                }
            });
        });
        out
    }

    /// These rows of `x`, each of `width`. One that is past its end is zeros.
    pub fn gather_rows(&self, x: &[f32], width: usize, rows: &[u32]) -> Vec<f32> {
        let mut out = vec![0.0; rows.len() * width];
        self.for_rows(&mut out, width, |index, out| {
            if let Some(row) = x.chunks_exact(width).nth(rows[index] as usize) {
                out.copy_from_slice(row);
            }
        });
        out
    }

    /// The orthonormal Walsh-Hadamard transform of each `block` values. Each row is first multiplied by `signs`,
    /// or afterwards if this is the inverse.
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

    fn for_rows(&self, rows: &mut [f32], width: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        assert!(rows.len().is_multiple_of(width));
        let rows_per_task = VALUES_PER_TASK.div_ceil(width);
        self.pool.for_chunks(rows, rows_per_task * width, |index, rows| {
            for (row, values) in (index * rows_per_task..).zip(rows.chunks_exact_mut(width)) {
                task(row, values);
            }
        });
    }
}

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

/// The fast Walsh-Hadamard transform, unscaled.
#[inline(always)]
fn transform(values: &mut [f32]) {
    let mut stride = 1;
    // The strides within a vector, in a form that becomes shuffles.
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

/// The end of a row goes through the same vector code as the rest, so that it rounds the same way.
#[inline(always)]
pub(crate) fn padded(values: &[f32], filler: f32) -> [f32; LANES] {
    let mut vector = [filler; LANES];
    vector[..values.len()].copy_from_slice(values);
    vector
}

/// The scale at which the values fit in signed bytes, and its inverse.
#[inline(always)]
pub(crate) fn byte_scale(values: &[f32]) -> (f32, f32) {
    // Magnitudes order like their bits, and a NaN wins, so that it reaches the output.
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let scale = f32::from_bits(largest) / 127.0;
    (scale, if scale < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale })
}

#[inline(always)]
fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let rest = s.load(&padded(rest, 0.0));
    let mut sum = s.mul(rest, rest);
    for vector in vectors {
        sum = s.mul_add(s.load(vector), s.load(vector), sum);
    }
    s.sum(sum)
}

#[inline(always)]
fn sum<S: Simd>(s: S, values: &[f32]) -> f32 {
    let (vectors, rest) = values.as_chunks();
    let mut sum = s.load(&padded(rest, 0.0));
    for vector in vectors {
        sum = s.add(sum, s.load(vector));
    }
    s.sum(sum)
}
