//! Causal attention to the last few positions, as in Gemma's audio encoders.
//!
//! The window is about one vector long, so each score is a dot product of its own and nothing is packed.

use crate::rowwise::padded;
use crate::simd::{LANES, Simd, dispatch};
use crate::{Activation, Cpu};

/// The heads of [`Cpu::local_attention`], and the limit of its scores.
#[derive(Clone, Copy, Debug)]
pub struct LocalAttentionParams {
    /// The number of heads.
    pub heads: usize,
    /// Each score is replaced with `soft_cap × tanh(score / soft_cap)`.
    pub soft_cap: f32,
}

impl Cpu {
    /// Attention within one sequence, whose rows have `width` values. The scores are not scaled.
    ///
    /// `distance_keys` has a row for each position that a query sees, from its own backwards, which is added to
    /// the key at that position.
    pub fn local_attention(
        &self,
        [queries, keys, values]: [&[f32]; 3],
        distance_keys: &[f32],
        width: usize,
        LocalAttentionParams { heads, soft_cap }: LocalAttentionParams,
    ) -> Vec<f32> {
        let head_dim = width / heads;
        let mut output = vec![0.0; queries.len()];
        self.for_rows(&mut output, width, |position, output| {
            let visible = (distance_keys.len() / width).min(position + 1);
            let mut weights = vec![0.0; visible.next_multiple_of(LANES)];
            dispatch!(self.isa, |s| for (head, output) in output.chunks_exact_mut(head_dim).enumerate() {
                let columns = |row: usize| row * width + head * head_dim..row * width + (head + 1) * head_dim;
                let query = &queries[columns(position)];
                for distance in 0..visible {
                    weights[distance] = dot(s, query, &keys[columns(position - distance)])
                        + dot(s, query, &distance_keys[columns(distance)]);
                }
                let sum = capped_softmax(s, &mut weights, visible, soft_cap);
                for distance in 0..visible {
                    let weight = weights[distance] / sum;
                    for (output, value) in output.iter_mut().zip(&values[columns(position - distance)]) {
                        *output += weight * value;
                    }
                }
            });
        });
        output
    }
}

/// Caps the first `len` scores, replaces them with `exp(score − max)`, and returns their sum.
#[inline(always)]
fn capped_softmax<S: Simd>(s: S, scores: &mut [f32], len: usize, cap: f32) -> f32 {
    for vector in scores.as_chunks_mut().0 {
        let squashed = Activation::Tanh.apply(s, s.mul(s.load(vector), s.splat(1.0 / cap)));
        *vector = s.store(s.mul(squashed, s.splat(cap)));
    }
    let max = scores[..len].iter().copied().fold(f32::MIN, f32::max);
    for vector in scores.as_chunks_mut().0 {
        *vector = s.store(s.exp(s.sub(s.load(vector), s.splat(max))));
    }
    scores[..len].iter().sum()
}

#[inline(always)]
fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let (a_vectors, a_rest) = a.as_chunks();
    let (b_vectors, b_rest) = b.as_chunks();
    let mut sum = s.splat(0.0);
    for (a, b) in a_vectors.iter().zip(b_vectors) {
        sum = s.mul_add(s.load(a), s.load(b), sum);
    }
    if !a_rest.is_empty() {
        sum = s.mul_add(s.load(&padded(a_rest, 0.0)), s.load(&padded(b_rest, 0.0)), sum);
    }
    s.sum(sum)
}
