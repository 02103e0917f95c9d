//! Activations quantized to int8. Each token has its own scale for each block of the weights' format.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::cast;

use super::layout::{QUADS, RUN};
use super::product::Rows;
use crate::buffer::SharedSlice;
use crate::pool::Pool;
use crate::quant::{MAX_GROUPS, Quantized};
use crate::rowwise::byte_scale;
use crate::simd::{LANES, Simd, enable};

const TOKENS_PER_TASK: usize = 8;

/// The words that hold one block of one token, ready to be broadcast against weights of format `Q`.
pub(super) struct Input<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: Quantized> Input<S, Q> {
    /// Eight-bit codes would overflow 16-bit sums of bytes, so there both sides are widened to halves:
    /// for each quad, a word with its first and third values, and one with its second and fourth.
    pub const WIDENED: bool = Q::SCHEME.is_signed() && !S::DOTS_QUADS;
    /// Whether signed codes are made unsigned, by adding 128.
    pub const OFFSET: bool = Q::SCHEME.is_signed() && S::DOTS_QUADS && !S::SIGNED_CODES;
    /// The code that stands for zero.
    pub const ZERO: i32 = if Self::OFFSET { 128 } else { Q::SCHEME.zero as i32 };
    pub const RUN_WORDS: usize = if Self::WIDENED { 2 * QUADS } else { QUADS };
    /// With a zero code, a word for each group: `−zero × sum` of its values, in the form that `dot_bytes` gives.
    pub const SUMS_AT: usize = Q::SCHEME.block / RUN * Self::RUN_WORDS;
    /// With group minimums, a word for each two groups: their sums. With one minimum, the scaled sum as a float.
    pub const MIN_SUMS_AT: usize = Self::SUMS_AT + if Self::ZERO != 0 { Q::SCHEME.groups() } else { 0 };
    pub const SCALE_AT: usize =
        Self::MIN_SUMS_AT + if Q::SCHEME.has_min() { Q::SCHEME.groups().div_ceil(2) } else { 0 };
    pub const WORDS: usize = Self::SCALE_AT + 1;

    /// The result is ordered by block, then by token.
    pub fn quantize(s: S, pool: &Pool, x: Rows) -> Vec<u32> {
        let (tokens, blocks) = (x.len(), x.columns / Q::SCHEME.block);
        let mut words = vec![0; blocks * tokens * Self::WORDS];
        let shared = SharedSlice::new(&mut words);
        pool.run(tokens.div_ceil(TOKENS_PER_TASK), &|task| {
            let first = task * TOKENS_PER_TASK;
            enable!(
                s,
                for block in 0..blocks {
                    for token in first..tokens.min(first + TOKENS_PER_TASK) {
                        // SAFETY: each token belongs to one task.
                        let words =
                            unsafe { shared.part((block * tokens + token) * Self::WORDS, Self::WORDS) };
                        let values = &x.row(token)[block * Q::SCHEME.block..][..Q::SCHEME.block];
                        Self::quantize_block(s, values, words);
                    }
                }
            );
        });
        words
    }

    #[inline(always)]
    fn quantize_block(s: S, values: &[f32], words: &mut [u32]) {
        let q = Q::SCHEME;
        let (scale, inverse) = byte_scale(values);
        let inverse = s.splat(inverse);
        words[Self::SCALE_AT] = scale.to_bits();

        // For each group, the sums over the first and the second pairs of its quads.
        let mut sums = [[0i32; 2]; MAX_GROUPS];
        for run in 0..q.block / RUN {
            let values = values[run * RUN..][..RUN].as_chunks::<LANES>().0;
            let bytes = s.narrow(
                s.round(s.mul(s.load(&values[0]), inverse)),
                s.round(s.mul(s.load(&values[1]), inverse)),
            );
            let words = &mut words[run * Self::RUN_WORDS..][..Self::RUN_WORDS];
            if Self::WIDENED {
                let swapped = from_fn(|i| bytes[i / 4 * 4 + [0, 2, 1, 3][i % 4]]);
                words.copy_from_slice(&s.store_int(s.widen(&swapped)));
            } else {
                words.copy_from_slice(&cast::<_, [u32; QUADS]>(bytes));
            }
            if Self::WIDENED && !q.has_min() {
                continue;
            }
            let pairs: [i32; LANES] = cast(s.dot_halves(s.widen(&bytes), s.splat_int(0x1_0001)));
            for pair in 0..LANES {
                let side = if Self::ZERO == 0 || S::DOTS_QUADS { 0 } else { pair % 2 };
                sums[(run * RUN + 2 * pair) / q.group][side] += pairs[pair];
            }
        }

        for (group, word) in words[Self::SUMS_AT..Self::MIN_SUMS_AT].iter_mut().enumerate() {
            *word = if S::DOTS_QUADS {
                cast(sums[group][0] * -Self::ZERO)
            } else {
                cast(sums[group].map(|sum| (sum * -Self::ZERO) as i16))
            };
        }
        for (pair, word) in words[Self::MIN_SUMS_AT..Self::SCALE_AT].iter_mut().enumerate() {
            *word = match q.groups() {
                1 => (scale * sums[0][0] as f32).to_bits(),
                _ => cast([sums[2 * pair][0] as i16, sums[2 * pair + 1][0] as i16]),
            };
        }
    }
}
