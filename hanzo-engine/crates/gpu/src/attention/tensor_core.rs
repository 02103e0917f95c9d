//! Paged attention on NVIDIA's tensor cores.
//!
//! A warp takes 16 query rows through their context, one KV block at a time, and uses no shared memory. The
//! queries stay in registers as the `A` fragments of `mma`. For each block, `Q Kᵀ` gives 16×16 scores, whose
//! layout as sums is also the layout of an `A` fragment, so the softmax weights go straight into `P V`.
//!
//! As in NVIDIA's fragment layouts, a lane is numbered `4g + t`, and holds parts of rows `g` and `g + 8`.

use cubecl::prelude::*;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::kv_cache::{HeadLayout, key_index};
use super::worker::{AttentionSizes, Work};
use super::{capped, finish};
use crate::floats::{Floats, LOWEST, SmallFloat, Words};
use crate::ptx::{LANES, halves, mma, pair_of, permute, quick_exp};

pub(super) const ROWS: usize = 16;
/// A head is processed in chunks of this many dimensions.
pub(super) const DIM_CHUNK: usize = 64;
/// The kernel would run out of registers with a longer head.
const MAX_HEAD_DIM: usize = 128;

/// Whether the kernel can read heads of this type and length, once they are padded to whole chunks.
pub(super) fn supports(small: Option<SmallFloat>, dim: usize) -> bool {
    small.is_some() && dim <= MAX_HEAD_DIM
}

/// Loads eight consecutive elements of a key or a value, as pairs of F16. FP8 is widened by moving its bits,
/// which leaves it 256 times too small; the kernel's `gain` makes up for that.
#[cube]
fn load_eight(cache: &[Words], key: usize, index: usize, #[comptime] head: HeadLayout) -> Words {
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

/// The maximum over the four lanes that share a row.
#[cube]
fn row_max(value: f32) -> f32 {
    let pair = max(value, plane_shuffle_xor(value, 1u32));
    max(pair, plane_shuffle_xor(pair, 2u32))
}

/// The sum over the four lanes that share a row.
#[cube]
fn row_sum(value: f32) -> f32 {
    let pair = value + plane_shuffle_xor(value, 1u32);
    pair + plane_shuffle_xor(pair, 2u32)
}

/// The order of a dot product's terms is free, so each lane takes dimensions that are adjacent in memory.
#[cube(launch_unchecked)]
pub(super) fn paged_attention(
    queries: &[f32],
    cache: &[Words],
    metadata: &[u32],
    out: &mut [f32],
    sizes: AttentionSizes,
    #[comptime] head: HeadLayout,
    #[comptime] is_partial: bool,
) {
    let thread = CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize;
    let dim_chunks = comptime![head.words * head.per_word / DIM_CHUNK];
    let (g, t, gain) =
        (thread % LANES / 4, thread % 4, comptime![if head.per_word == 2 { 1.0_f32 } else { 256.0 }]);
    let work = Work::new(metadata, sizes, thread / LANES, ROWS);
    let mut next_block = metadata
        [work.block_table_at + select(work.from < work.to, work.from / KV_BLOCK_SIZE, 0usize)]
        as usize;

    let mut query_fragments = Array::<Words>::new(4 * dim_chunks);
    let (mut visible, mut query_starts) = (Array::<usize>::new(4usize), Array::<usize>::new(2usize));
    #[unroll]
    for half in 0..2usize {
        let (from, to) = work.visible(sizes, work.first_row + g + 8 * half);
        visible[2 * half] = from;
        visible[2 * half + 1] = to;
        query_starts[half] = work.query(sizes, work.first_row + g + 8 * half) * head.dim;
    }
    #[unroll]
    for step in 0..4 * dim_chunks {
        let mut fragment = Words::new(0u32);
        #[unroll]
        for pair in 0..4usize {
            let at = step / 2 * 32 + t * 8 + step % 2 * 4 + pair / 2 * 2;
            // The cache is padded with zeros, so a query's padding can be any finite value.
            let (low, high) = (
                queries[query_starts[pair % 2] + min(at, head.dim - 1)],
                queries[query_starts[pair % 2] + min(at + 1, head.dim - 1)],
            );
            fragment.insert(pair, pair_of(low, high, false));
        }
        query_fragments[step] = fragment;
    }
    let mut sums = Array::<Floats>::new(8 * dim_chunks);
    #[unroll]
    for index in 0..8 * dim_chunks {
        sums[index] = Floats::new(0.0);
    }
    // The running softmax statistics are laid out as `mma`'s sums are: row `g` twice, then row `g + 8` twice.
    let (mut highest, mut total) = (Floats::new(LOWEST), Floats::new(0.0));

    for first in range_stepped(work.from, work.to, KV_BLOCK_SIZE) {
        let keys = key_index(next_block, sizes.kv_heads, work.kv_head, 0usize, head);
        next_block =
            metadata[work.block_table_at + min(first + KV_BLOCK_SIZE, work.to - 1) / KV_BLOCK_SIZE] as usize;
        let (mut key_pairs, mut value_pairs) =
            (Array::<Words>::new(4 * dim_chunks), Array::<Words>::new(4 * dim_chunks));
        #[unroll]
        for index in 0..4 * dim_chunks {
            key_pairs[index] = load_eight(cache, keys + index % 2 * 8 + g, index / 2 * 4 + t, head);
        }
        #[unroll]
        for index in 0..4 * dim_chunks {
            value_pairs[index] = load_eight(
                cache,
                keys + KV_BLOCK_SIZE + index / 2 % 2 * 8 + 2 * t + index % 2,
                index / 4 * 8 + g,
                head,
            );
        }

        // Scores: `Q Kᵀ` for each half of the block's positions, then the scale, the soft cap and the mask.
        let mut scores = Array::<Floats>::new(2usize);
        scores[0] = Floats::new(0.0);
        scores[1] = Floats::new(0.0);
        #[unroll]
        for index in 0..8 * dim_chunks {
            let (step, octet) = (comptime![index / 2], comptime![index % 2]);
            let pairs = key_pairs[step / 2 * 2 + octet];
            scores[octet] = mma(
                query_fragments[step],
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
                let is_seen = position >= visible[index / 2 * 2] && position < visible[index / 2 * 2 + 1];
                // Twice `LOWEST` gives a weight of zero even in a row that has seen nothing yet.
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

        // The online softmax: a new maximum for each row, and the factor that rescales the earlier sums.
        let (lane_max, mut rescale) = (max(scores[0], scores[1]), Floats::new(0.0));
        #[unroll]
        for half in 0..2usize {
            let old_highest = highest.extract(2 * half);
            let new_highest =
                max(old_highest, row_max(max(lane_max.extract(2 * half), lane_max.extract(2 * half + 1))));
            #[unroll]
            for side in 0..2usize {
                highest.insert(2 * half + side, new_highest);
                rescale.insert(2 * half + side, quick_exp(old_highest - new_highest));
            }
        }
        total *= rescale;
        let mut weights = Words::new(0u32);
        #[unroll]
        for octet in 0..2usize {
            let mut exps = scores[octet] - highest;
            #[unroll]
            for index in 0..4usize {
                exps.insert(index, quick_exp(exps.extract(index)));
            }
            total += exps;
            weights.insert(2 * octet, pair_of(exps.extract(0usize), exps.extract(1usize), false));
            weights.insert(2 * octet + 1, pair_of(exps.extract(2usize), exps.extract(3usize), false));
        }
        // Weighted sums: `P V`.
        #[unroll]
        for index in 0..8 * dim_chunks {
            let (at, word, side) = (comptime![index / 8 * 4], comptime![index % 8 / 2], comptime![index % 2]);
            let early = halves(value_pairs[at].extract(word), value_pairs[at + 1].extract(word), side);
            let late = halves(value_pairs[at + 2].extract(word), value_pairs[at + 3].extract(word), side);
            sums[index] = mma(weights, early, late, sums[index] * rescale, false);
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
            for index in 0..16 * dim_chunks {
                let (dim_chunk, side, column) =
                    (comptime![index / 16], comptime![index / 8 % 2], comptime![index % 8]);
                let at = dim_chunk * DIM_CHUNK + 16 * t + 8 * side + column;
                if at < head.dim {
                    out[start + at] = sums[8 * dim_chunk + column].extract(2 * half + side) * (scale * gain);
                }
            }
        }
    }
}
