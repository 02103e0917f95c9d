//! The rotation of a head that comes before 4-bit quantization.
//!
//! A few dimensions of a key are often far larger than the rest. A randomized Hadamard transform spreads them
//! over the whole head, which leaves it close to Gaussian. It is orthonormal, so rotating the queries too
//! keeps the scores, and a weighted sum of rotated values needs only to be rotated back.
//!
//! The transform's size is a power of two. A head of another width gets two that overlap, one at each end.

use crate::hadamard::transform;

/// Rotates a head in place.
#[inline(always)]
pub(super) fn rotate(head: &mut [f32]) {
    let size = 1 << head.len().ilog2();
    let rest = head.len() - size;
    scale_by_signs(&mut head[..size]);
    transform(&mut head[..size]);
    if rest > 0 {
        scale_by_signs(&mut head[rest..]);
        transform(&mut head[rest..]);
    }
}

/// Undoes [`rotate`].
#[inline(always)]
pub(super) fn rotate_back(head: &mut [f32]) {
    let size = 1 << head.len().ilog2();
    let rest = head.len() - size;
    if rest > 0 {
        transform(&mut head[rest..]);
        scale_by_signs(&mut head[rest..]);
    }
    transform(&mut head[..size]);
    scale_by_signs(&mut head[..size]);
}

/// Multiplies by `±1 / √len`, with fixed pseudo-random signs. They are part of a saved context's format.
#[inline(always)]
fn scale_by_signs(values: &mut [f32]) {
    let scale = (values.len() as f32).sqrt().recip();
    for (index, value) in values.iter_mut().enumerate() {
        let hash = (index as u32).wrapping_pow(2).wrapping_mul(0x9e37_79b9);
        *value *= if hash >> 31 == 0 { scale } else { -scale };
    }
}
