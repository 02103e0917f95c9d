//! Quantizes activations to int8 for the integer matmul, as llama.cpp does with Q8_0, Q8_1 and Q8_K.
//!
//! Each token has its own scale for each block of the weights' format, so its result does not depend on the
//! rest of the batch. Sums of activations that the kernel needs are computed here, once, rather than for
//! every panel.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::cast;

use super::layout::{QUADS, RUN};
use super::matmul::Rows;
use crate::buffer::SharedSlice;
use crate::quant::{BlockFormat, MAX_GROUPS};
use crate::rowwise::byte_scale;
use crate::simd::{LANES, Simd, enable};
use crate::thread_pool::ThreadPool;

const TOKENS_PER_TASK: usize = 8;

/// The layout of one block of one token's quantized activations, for weights of format `Q`.
///
/// It is a sequence of 32-bit words, each of which the kernel broadcasts to all lanes: the int8 values, the
/// zero-point corrections from [`SUMS_AT`](Self::SUMS_AT), the sums for minimums from
/// [`MIN_SUMS_AT`](Self::MIN_SUMS_AT), and the scale.
pub(super) struct Input<S, Q>(PhantomData<(S, Q)>);

impl<S: Simd, Q: BlockFormat> Input<S, Q> {
    /// Whether weights and activations are both widened to 16 bits. Without an int8 dot product, 8-bit
    /// weights would overflow the 16-bit sums. Each quad then takes two words: one with its first and third
    /// values, and one with its second and fourth.
    pub const WIDENED: bool = Q::SCHEME.is_signed() && !S::HAS_INT8_DOT;
    /// Whether 128 is added to signed weights, because the dot product needs one unsigned operand.
    pub const OFFSET: bool = Q::SCHEME.is_signed() && S::HAS_INT8_DOT && !S::SIGNED_CODES;
    /// The zero point of the weights, as the kernel sees them.
    pub const ZERO: i32 = if Self::OFFSET { 128 } else { Q::SCHEME.zero as i32 };
    /// The words that hold the values of one run of 32 columns.
    pub const RUN_WORDS: usize = if Self::WIDENED { 2 * QUADS } else { QUADS };
    /// If there is a zero point, a word for each group starts here: `−zero × Σ values`, at the width of the
    /// sums that `dot_bytes` gives.
    pub const SUMS_AT: usize = Q::SCHEME.block / RUN * Self::RUN_WORDS;
    /// If groups have minimums, a word for each two groups starts here, with the sum of each one's values. If
    /// the block has one minimum, the word is the scaled sum as a float.
    pub const MIN_SUMS_AT: usize = Self::SUMS_AT + if Self::ZERO != 0 { Q::SCHEME.groups() } else { 0 };
    /// The word that holds the scale, as a float.
    pub const SCALE_AT: usize =
        Self::MIN_SUMS_AT + if Q::SCHEME.has_min() { Q::SCHEME.groups().div_ceil(2) } else { 0 };
    pub const WORDS: usize = Self::SCALE_AT + 1;

    /// Quantizes all the rows. The result is `[block][token][WORDS]`, so a tile's tokens are adjacent.
    pub fn quantize(s: S, pool: &ThreadPool, x: Rows) -> Vec<u32> {
        let tokens = x.len();
        let blocks = x.columns / Q::SCHEME.block;
        let mut words = vec![0; blocks * tokens * Self::WORDS];
        let shared = SharedSlice::new(&mut words);
        pool.run(tokens.div_ceil(TOKENS_PER_TASK), &|task| {
            let first = task * TOKENS_PER_TASK;
            enable!(
                s,
                for block in 0..blocks {
                    for token in first..tokens.min(first + TOKENS_PER_TASK) {
                        // SAFETY: each pair of a block and a token has its own `WORDS` words, each token
                        // belongs to exactly one task, and a task drops each part before it takes the next.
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
                let side = if Self::ZERO == 0 || S::HAS_INT8_DOT { 0 } else { pair % 2 };
                sums[(run * RUN + 2 * pair) / q.group][side] += pairs[pair];
            }
        }

        for (group, word) in words[Self::SUMS_AT..Self::MIN_SUMS_AT].iter_mut().enumerate() {
            *word = if S::HAS_INT8_DOT {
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
