//! Quantizes activations to int8 for the integer matmul, as llama.cpp does with Q8_0, Q8_1 and Q8_K.
//!
//! Each token has its own scale for each block of the weights' format, so its result does not depend on the
//! rest of the batch. Sums of activations that the kernel needs are computed here, once, rather than for
//! every panel.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::cast;

use super::layout::{QUADS, RUN};
use super::matmul::{Gate, Rows};
use crate::buffer::SharedSlice;
use crate::quant::{BlockFormat, MAX_BLOCK, MAX_GROUPS};
use crate::rowwise::byte_scale;
use crate::simd::{LANES, Simd, enable};
use crate::thread_pool::{ThreadPool, zeroed};

/// The columns in a *slab*, which the kernel takes at a time: a whole number of blocks in every format.
pub(super) const SLAB: usize = MAX_BLOCK;
const SLABS_PER_TASK: usize = 32;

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
    /// The blocks in a slab.
    pub const SLAB_BLOCKS: usize = SLAB / Q::SCHEME.block;
    /// The words of one token's slab.
    pub const SLAB_WORDS: usize = Self::SLAB_BLOCKS * Self::WORDS;

    /// Quantizes all the rows. The result is `[slab][token][block][WORDS]`, so a tile reads one stretch of it.
    /// A short last slab is padded.
    pub fn quantize(s: S, pool: &ThreadPool, x: Rows) -> Vec<u32> {
        let quantize_slab = |values: &[f32], words: &mut [u32]| {
            enable!(s, {
                let blocks = values.chunks_exact(Q::SCHEME.block);
                for (values, words) in blocks.zip(words.chunks_exact_mut(Self::WORDS)) {
                    Self::quantize_block(s, values, words);
                }
            });
        };
        for_each_slab(s, pool, x, Self::SLAB_WORDS, &quantize_slab)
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

/// Calls `quantize` with each slab of each row, and the `slab_words` words of the result that belong to it.
fn for_each_slab<S: Simd>(
    s: S,
    pool: &ThreadPool,
    x: Rows,
    slab_words: usize,
    quantize: &(dyn Fn(&[f32], &mut [u32]) + Sync),
) -> Vec<u32> {
    let tokens = x.len();
    let slabs = x.columns.div_ceil(SLAB);
    let mut words = Vec::with_capacity(slabs * tokens * slab_words);
    let shared = SharedSlice::new(words.spare_capacity_mut());
    pool.run((tokens * slabs).div_ceil(SLABS_PER_TASK), &|task| {
        let mut activated = [0.0; SLAB];
        for index in task * SLABS_PER_TASK..(tokens * slabs).min((task + 1) * SLABS_PER_TASK) {
            let token = index / slabs;
            let slab = index % slabs;
            let columns = slab * SLAB..x.columns.min((slab + 1) * SLAB);
            let mut values = &x.row(token)[columns.clone()];
            if let Some(Gate { activation, factors }) = x.gate {
                let activated = &mut activated[..values.len()];
                activated.copy_from_slice(values);
                activation.apply_in_place(
                    s,
                    activated,
                    factors.map(|all| &all[token * x.columns..][columns]),
                );
                values = activated;
            }
            // SAFETY: each pair of a slab and a token has its own `slab_words` words and belongs to exactly one
            // task, which drops each part before it takes the next.
            let words = unsafe { shared.part((slab * tokens + token) * slab_words, slab_words) };
            quantize(values, zeroed(words));
        }
    });
    // SAFETY: the vector was allocated with this capacity. `run` returned rather than panicked, so the words of
    // every pair of a slab and a token have been through `zeroed`.
    unsafe { words.set_len(slabs * tokens * slab_words) };
    words
}
