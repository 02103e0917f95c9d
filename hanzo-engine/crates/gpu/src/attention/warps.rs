//! Attention on NVIDIA's matrix units. A warp takes 16 rows through their context a page at a time, all in registers.

use cubecl::prelude::*;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::pages::{Head, key_index};
use super::spans::{Sizes, Work};
use super::{capped, finish};
use crate::floats::{Floats, LOWEST, Words};
use crate::ptx::{LANES, halves, multiply_add, pair_of, permute, quick_exp};

pub(super) const ROWS: usize = 16;
/// A head is taken this many values at a time.
const BLOCK: usize = 64;

/// Eight values of a key or a value, as pairs of F16. FP8's come out 256 times too small, by their bits alone.
#[cube]
fn eight(cache: &[Words], key: usize, index: usize, #[comptime] head: Head) -> Words {
    if comptime![head.per_word == 2] {
        cache[key * comptime![head.words / 4] + index]
    } else {
        let bytes = cache[key * comptime![head.words / 4] + index / 2];
        let mut pairs = Words::new(0u32);
        #[unroll]
        for pair in 0..4usize {
            let word = select(
                index & 1 == 0,
                bytes.extract(comptime![pair / 2]),
                bytes.extract(comptime![2 + pair / 2]),
            );
            let spread = permute(word, 0u32, comptime![[0x1404_u32, 0x3424][pair % 2]]);
            pairs.insert(pair, (spread & 0x8000_8000_u32) | ((spread >> 1) & 0x3f80_3f80_u32));
        }
        pairs
    }
}

/// Over the four lanes that share a row.
#[cube]
fn row_max(value: f32) -> f32 {
    let pair = max(value, plane_shuffle_xor(value, 1u32));
    max(pair, plane_shuffle_xor(pair, 2u32))
}

#[cube]
fn row_sum(value: f32) -> f32 {
    let pair = value + plane_shuffle_xor(value, 1u32);
    pair + plane_shuffle_xor(pair, 2u32)
}

/// The order of a dot product's terms is free, so each lane takes the values that lie together in memory.
#[cube(launch_unchecked)]
pub(crate) fn attend(
    queries: &[f32],
    cache: &[Words],
    table: &[u32],
    out: &mut [f32],
    sizes: Sizes,
    #[comptime] head: Head,
    #[comptime] is_partial: bool,
) {
    let thread = CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize;
    let blocks = comptime![head.words * head.per_word / BLOCK];
    let (g, t, gain) =
        (thread % LANES / 4, thread % 4, comptime![if head.per_word == 2 { 1.0_f32 } else { 256.0 }]);
    let work = Work::new(table, sizes, thread / LANES, ROWS);
    let mut next_page =
        table[work.pages + select(work.from < work.to, work.from / KV_BLOCK_SIZE, 0usize)] as usize;

    let mut fragments = Array::<Words>::new(4 * blocks);
    let (mut bounds, mut starts) = (Array::<usize>::new(4usize), Array::<usize>::new(2usize));
    #[unroll]
    for half in 0..2usize {
        let (from, to) = work.visible(sizes, work.first_row + g + 8 * half);
        bounds[2 * half] = from;
        bounds[2 * half + 1] = to;
        starts[half] = work.query(sizes, work.first_row + g + 8 * half) * head.dim;
    }
    #[unroll]
    for step in 0..4 * blocks {
        let mut fragment = Words::new(0u32);
        #[unroll]
        for pair in 0..4usize {
            let at = step / 2 * 32 + t * 8 + step % 2 * 4 + pair / 2 * 2;
            // The cache is padded with zeros, so a spare value can be any finite one.
            let (low, high) = (
                queries[starts[pair % 2] + min(at, head.dim - 1)],
                queries[starts[pair % 2] + min(at + 1, head.dim - 1)],
            );
            fragment.insert(pair, pair_of(low, high, false));
        }
        fragments[step] = fragment;
    }
    let mut sums = Array::<Floats>::new(8 * blocks);
    #[unroll]
    for index in 0..8 * blocks {
        sums[index] = Floats::new(0.0);
    }
    // Laid out as sums are: row `g` twice, then row `g + 8` twice.
    let (mut highest, mut total) = (Floats::new(LOWEST), Floats::new(0.0));

    for first in range_stepped(work.from, work.to, KV_BLOCK_SIZE) {
        let keys = key_index(next_page, sizes.heads, work.head, 0usize);
        next_page = table[work.pages + min(first + KV_BLOCK_SIZE, work.to - 1) / KV_BLOCK_SIZE] as usize;
        let (mut key_pairs, mut value_pairs) =
            (Array::<Words>::new(4 * blocks), Array::<Words>::new(4 * blocks));
        #[unroll]
        for index in 0..4 * blocks {
            key_pairs[index] = eight(cache, keys + index % 2 * 8 + g, index / 2 * 4 + t, head);
        }
        #[unroll]
        for index in 0..4 * blocks {
            value_pairs[index] = eight(
                cache,
                keys + KV_BLOCK_SIZE + index / 2 % 2 * 8 + 2 * t + index % 2,
                index / 4 * 8 + g,
                head,
            );
        }

        let mut scores = Array::<Floats>::new(2usize);
        scores[0] = Floats::new(0.0);
        scores[1] = Floats::new(0.0);
        #[unroll]
        for index in 0..8 * blocks {
            let (step, octet) = (comptime![index / 2], comptime![index % 2]);
            let pairs = key_pairs[step / 2 * 2 + octet];
            scores[octet] = multiply_add(
                fragments[step],
                pairs.extract(comptime![step % 2 * 2]),
                pairs.extract(comptime![step % 2 * 2 + 1]),
                scores[octet],
                false,
            );
        }
        #[unroll]
        for octet in 0..2usize {
            let mut masked = scores[octet];
            #[unroll]
            for index in 0..4usize {
                let position = first + 8 * octet + 2 * t + index % 2;
                let is_seen = position >= bounds[index / 2 * 2] && position < bounds[index / 2 * 2 + 1];
                // Twice the lowest gives a weight of zero even in a row that has seen nothing yet.
                masked.insert(
                    index,
                    select(
                        is_seen,
                        capped(masked.extract(index) * (sizes.scale * gain), sizes.soft_cap),
                        2.0 * LOWEST,
                    ),
                );
            }
            scores[octet] = masked;
        }

        let (own, mut fade) = (max(scores[0], scores[1]), Floats::new(0.0));
        #[unroll]
        for half in 0..2usize {
            let before = highest.extract(2 * half);
            let now = max(before, row_max(max(own.extract(2 * half), own.extract(2 * half + 1))));
            #[unroll]
            for side in 0..2usize {
                highest.insert(2 * half + side, now);
                fade.insert(2 * half + side, quick_exp(before - now));
            }
        }
        total *= fade;
        let mut weights = Words::new(0u32);
        #[unroll]
        for octet in 0..2usize {
            let mut own = scores[octet] - highest;
            #[unroll]
            for index in 0..4usize {
                own.insert(index, quick_exp(own.extract(index)));
            }
            total += own;
            weights.insert(2 * octet, pair_of(own.extract(0usize), own.extract(1usize), false));
            weights.insert(2 * octet + 1, pair_of(own.extract(2usize), own.extract(3usize), false));
        }
        #[unroll]
        for index in 0..8 * blocks {
            let (at, word, side) = (comptime![index / 8 * 4], comptime![index % 8 / 2], comptime![index % 2]);
            let early = halves(value_pairs[at].extract(word), value_pairs[at + 1].extract(word), side);
            let late = halves(value_pairs[at + 2].extract(word), value_pairs[at + 3].extract(word), side);
            sums[index] = multiply_add(weights, early, late, sums[index] * fade, false);
        }
    }

    #[unroll]
    for half in 0..2usize {
        let (row, sum) =
            (work.first_row + g + 8 * half, row_sum(total.extract(2 * half) + total.extract(2 * half + 1)));
        if row < work.rows {
            let (start, scale) =
                finish(out, sizes, work, row, highest.extract(2 * half), sum, t == 0, head.dim, is_partial);
            #[unroll]
            for index in 0..16 * blocks {
                let (block, side, column) =
                    (comptime![index / 16], comptime![index / 8 % 2], comptime![index % 8]);
                let at = block * BLOCK + 16 * t + 8 * side + column;
                if at < head.dim {
                    out[start + at] = sums[8 * block + column].extract(2 * half + side) * (scale * gain);
                }
            }
        }
    }
}
