//! Activations quantized to int8. Each token has its own scale for each block of the weights' format.

use std::marker::PhantomData;

use super::layout::{QUADS, RUN};
use crate::Cpu;
use crate::buffer::SharedSlice;
use crate::quant::{MAX_GROUPS, Quantized};
use crate::simd::{LANES, Simd, dispatch};

const TOKENS_PER_TASK: usize = 8;

/// The words that hold one block of one token, ready to be broadcast against weights of format `Q`.
pub(super) struct Input<Q>(PhantomData<Q>);

impl<Q: Quantized> Input<Q> {
    /// Words for each run. Against signed weights the values are widened to halves: for each quad, a
    /// word with its first and third, and one with its second and fourth.
    pub const RUN_WORDS: usize = if Q::SCHEME.is_signed() { 2 * QUADS } else { QUADS };
    /// Sums of the values, which turn products with codes into products with weights:
    /// - with a zero code, a word for each group: `−zero × sum` for each half of a lane;
    /// - with group minimums, a word for each two groups: their sums;
    /// - with one minimum, the scaled sum as a float.
    pub const SUMS_AT: usize = Q::SCHEME.block / RUN * Self::RUN_WORDS;
    pub const SCALE_AT: usize = Self::SUMS_AT
        + match (Q::SCHEME.zero != 0, Q::SCHEME.has_min()) {
            (true, _) => Q::SCHEME.groups(),
            (_, true) => Q::SCHEME.groups().div_ceil(2),
            _ => 0,
        };
    pub const WORDS: usize = Self::SCALE_AT + 1;

    /// Quantizes rows of `columns` floats. The result is ordered by block, then by token.
    pub fn quantize(cpu: &Cpu, x: &[f32], columns: usize) -> Vec<u32> {
        let (tokens, blocks) = (x.len() / columns, columns / Q::SCHEME.block);
        let mut words = vec![0; blocks * tokens * Self::WORDS];
        let shared = SharedSlice::new(&mut words);
        cpu.pool.run(tokens.div_ceil(TOKENS_PER_TASK), &|task| {
            let first = task * TOKENS_PER_TASK;
            dispatch!(cpu.isa, |s| for block in 0..blocks {
                for token in first..tokens.min(first + TOKENS_PER_TASK) {
                    // SAFETY: each token belongs to one task.
                    let words = unsafe { shared.part((block * tokens + token) * Self::WORDS, Self::WORDS) };
                    let values = &x[token * columns + block * Q::SCHEME.block..][..Q::SCHEME.block];
                    Self::quantize_block(s, values, words);
                }
            });
        });
        words
    }

    #[inline(always)]
    fn quantize_block<S: Simd>(s: S, values: &[f32], words: &mut [u32]) {
        let q = Q::SCHEME;
        // Magnitudes order like their bits, and a NaN wins, so that it reaches the output.
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        let scale = f32::from_bits(largest) / 127.0;
        let inverse = s.splat(if scale < f32::MIN_POSITIVE { 0.0 } else { 1.0 / scale });
        words[Self::SCALE_AT] = scale.to_bits();

        let mut sums = [[0i16; 2]; MAX_GROUPS];
        for run in 0..q.block / RUN {
            let values = values[run * RUN..][..RUN].as_chunks::<LANES>().0;
            let mut levels = [s.splat_int(0); 4];
            for i in 0..4 {
                levels[i] = s.round(s.mul(s.load(&values[i]), inverse));
            }
            let bytes = s.narrow(levels);
            let words = &mut words[run * Self::RUN_WORDS..][..Self::RUN_WORDS];
            if q.is_signed() {
                let (even, odd) =
                    (s.store_int(s.extend_byte(bytes, 0)), s.store_int(s.extend_byte(bytes, 1)));
                for quad in 0..QUADS {
                    (words[2 * quad], words[2 * quad + 1]) = (even[quad], odd[quad]);
                }
                continue;
            }
            words.copy_from_slice(&s.store_int(bytes));
            let pairs: [[i16; 2]; QUADS] =
                bytemuck::cast(s.store_int(s.dot_bytes(s.splat_int(0x0101_0101), bytes)));
            for quad in 0..QUADS {
                let sum = &mut sums[run * (RUN / q.group) + 4 * quad / q.group];
                *sum = [sum[0] + pairs[quad][0], sum[1] + pairs[quad][1]];
            }
        }

        let total = |group: usize| sums[group][0] + sums[group][1];
        for (index, word) in words[Self::SUMS_AT..Self::SCALE_AT].iter_mut().enumerate() {
            *word = match (q.zero, q.groups()) {
                (0, 1) => (scale * f32::from(total(0))).to_bits(),
                (0, _) => bytemuck::cast([total(2 * index), total(2 * index + 1)]),
                (zero, _) => bytemuck::cast(sums[index].map(|sum| sum * -i16::from(zero))),
            };
        }
    }
}
