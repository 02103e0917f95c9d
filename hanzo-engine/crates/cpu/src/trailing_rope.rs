//! Rotary position embeddings on the end of each head, in the interleaved (GPT-J) style.
//!
//! Other layouts are brought to that of [`Cpu::rope`] by reordering a projection's rows. This one is for heads that are
//! values too, whose order the next projection depends on.

use crate::Cpu;
use crate::rowwise::sum_of_squares;
use crate::simd::dispatch;

/// What [`Cpu::trailing_rope`] does to each head.
#[derive(Clone, Copy, Debug)]
pub struct TrailingRope {
    /// The size of a head.
    pub head_dim: usize,
    /// With an epsilon, the head first goes through an RMS norm that has no weights.
    pub norm_epsilon: Option<f32>,
    /// Whether to rotate backwards, which undoes a rotation.
    pub is_inverse: bool,
}

impl Cpu {
    /// Rotates the last `half` pairs of neighbouring elements of each head, in place.
    ///
    /// `x` is `[tokens, width]`. For each token, `angles` has `half` cosines and then `half` sines.
    pub fn trailing_rope(&self, x: &mut [f32], width: usize, angles: &[f32], rope: TrailingRope) {
        let TrailingRope { head_dim, norm_epsilon, is_inverse } = rope;
        let half = angles.len() / (x.len() / width) / 2;
        let direction = if is_inverse { -1.0 } else { 1.0 };
        self.for_rows(x, width, |token, heads| {
            let (cos, sin) = angles[token * 2 * half..][..2 * half].split_at(half);
            dispatch!(self.isa, |s| for head in heads.chunks_exact_mut(head_dim) {
                if let Some(epsilon) = norm_epsilon {
                    let scale = 1.0 / (sum_of_squares(s, head) / head_dim as f32 + epsilon).sqrt();
                    for value in head.iter_mut() {
                        *value *= scale;
                    }
                }
                let (pairs, _) = head[head_dim - 2 * half..].as_chunks_mut::<2>();
                for (pair, (cos, sin)) in pairs.iter_mut().zip(cos.iter().zip(sin)) {
                    let [a, b] = *pair;
                    let sin = sin * direction;
                    *pair = [a * cos - b * sin, b * cos + a * sin];
                }
            });
        });
    }
}
