//! Kernels that treat each row on its own: norms, RoPE, weighted sums and gathers.

use crate::Cpu;
use crate::buffer::SharedSlice;
use crate::simd::{LANES, Simd, dispatch, enable, select};

/// Fewer values than this are not worth handing to another thread.
pub(crate) const VALUES_PER_TASK: usize = 16 << 10;

impl Cpu {
    /// Divides each row by its root mean square, and multiplies it by `weight`.
    pub fn rms_norm(&self, x: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
        let width = weight.len();
        self.collect_rows(x.len(), width, |row, out| {
            select!(self.isa, |s| rms_norm_row(s, &x[row * width..][..width], weight, epsilon, out));
        })
    }

    /// Adds `addend` to `x`, and returns the [`rms_norm`](Self::rms_norm) of the sum.
    pub fn add_rms_norm(&self, x: &mut [f32], addend: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
        assert_eq!(x.len(), addend.len());
        let width = weight.len();
        let sums = SharedSlice::new(x);
        self.collect_rows(addend.len(), width, |row, out| {
            // SAFETY: `collect_rows` calls this closure once for each row, and rows do not overlap.
            let sum = unsafe { sums.part(row * width, width) };
            dispatch!(self.isa, |s| {
                for (sum, addend) in sum.iter_mut().zip(&addend[row * width..]) {
                    *sum += addend;
                }
                rms_norm_row(s, sum, weight, epsilon, out);
            });
        })
    }

    /// Gives each row a mean of zero and a variance of one, multiplies it by `weight` and adds `bias`.
    pub fn layer_norm(&self, x: &[f32], weight: &[f32], bias: &[f32], epsilon: f32) -> Vec<f32> {
        let width = weight.len();
        self.collect_rows(x.len(), width, |row, out| {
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
        })
    }

    /// Applies rotary position embeddings in place, pairing element `i` of each head with element `i + half`
    /// (the NeoX style). Elements from `2 × half` on are left as they are.
    ///
    /// `x` is `[tokens, width]`. For each token, `angles` has `half` cosines and then `half` sines.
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

    /// Multiplies each row of `x` by its weight, and sums each `count` consecutive rows in order. This
    /// combines the outputs of a token's experts.
    pub fn weighted_sum(&self, x: &[f32], weights: &[f32], count: usize) -> Vec<f32> {
        let width = x.len() / weights.len();
        self.collect_rows(x.len() / count, width, |token, out| {
            dispatch!(self.isa, |_s| for row in token * count..(token + 1) * count {
                for (out, x) in out.iter_mut().zip(&x[row * width..][..width]) {
                    *out += x * weights[row];
                }
            });
        })
    }

    /// Copies the given rows of `x`, whose rows have `width` values. An index past the end gives a row of
    /// zeros.
    pub fn gather_rows(&self, x: &[f32], width: usize, rows: &[u32]) -> Vec<f32> {
        self.collect_rows(rows.len() * width, width, |index, out| {
            if let Some(row) = x.chunks_exact(width).nth(rows[index] as usize) {
                out.copy_from_slice(row);
            }
        })
    }

    /// Calls `task` with the index and the contents of each row, on as many threads as the size is worth.
    pub(crate) fn for_rows(&self, rows: &mut [f32], width: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        assert!(rows.len().is_multiple_of(width));
        let rows_per_task = VALUES_PER_TASK.div_ceil(width);
        self.pool.for_chunks(rows, rows_per_task * width, |index, rows| {
            for (row, values) in (index * rows_per_task..).zip(rows.chunks_exact_mut(width)) {
                task(row, values);
            }
        });
    }

    /// [`for_rows`](Self::for_rows) on a new vector of `len` zeros.
    pub(crate) fn collect_rows(
        &self,
        len: usize,
        width: usize,
        task: impl Fn(usize, &mut [f32]) + Sync,
    ) -> Vec<f32> {
        assert!(len.is_multiple_of(width));
        let rows_per_task = VALUES_PER_TASK.div_ceil(width);
        self.pool.collect_chunks(len, rows_per_task * width, |index, rows| {
            for (row, values) in (index * rows_per_task..).zip(rows.chunks_exact_mut(width)) {
                task(row, values);
            }
        })
    }
}

fn rms_norm_row<S: Simd>(s: S, x: &[f32], weight: &[f32], epsilon: f32, out: &mut [f32]) {
    enable!(s, {
        let scale = 1.0 / (sum_of_squares(s, x) / x.len() as f32 + epsilon).sqrt();
        for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
            *out = x * scale * weight;
        }
    });
}

/// Pads fewer than a vector's values to a vector. The end of a row thus goes through the same vector code as
/// the rest, and rounds the same way.
#[inline(always)]
pub(crate) fn padded(values: &[f32], filler: f32) -> [f32; LANES] {
    let mut vector = [filler; LANES];
    vector[..values.len()].copy_from_slice(values);
    vector
}

/// The scale that maps the largest magnitude to 127, and its inverse, which is zero if the scale is too small
/// to invert.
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
pub(crate) fn sum_of_squares<S: Simd>(s: S, values: &[f32]) -> f32 {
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
