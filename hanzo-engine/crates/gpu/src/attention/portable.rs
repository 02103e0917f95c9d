//! Paged attention in F32, for any GPU.
//!
//! A cube takes four query rows through their context, 64 positions at a time. First each unit scores one key
//! against all four rows. The scores and weights go through shared memory, and then each unit accumulates its
//! own dimensions of the values.

use cubecl::prelude::*;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::kv_cache::{HeadLayout, key_index};
use super::worker::{AttentionSizes, Work};
use super::{capped, finish};
use crate::floats::{F16, Floats, LOWEST, widen};

/// The query rows of a worker, one for each element of a vector.
pub(super) const ROWS: usize = 4;
pub(super) const UNITS: usize = 64;

/// Element number `part` of a word of the cache.
#[cube]
fn value_in(word: u32, #[comptime] part: usize, #[comptime] head: HeadLayout) -> f32 {
    if comptime![head.small.is_some()] {
        widen(word >> comptime![(32 * part / head.per_word) as u32], comptime![head.small.unwrap_or(F16)])
    } else {
        f32::reinterpret(word)
    }
}

/// Every vector in this kernel has an element for each of the four rows.
#[cube(launch_unchecked)]
pub(super) fn paged_attention(
    queries: &[f32],
    cache: &[u32],
    metadata: &[u32],
    out: &mut [f32],
    sizes: AttentionSizes,
    #[comptime] head: HeadLayout,
    #[comptime] is_partial: bool,
) {
    let (unit, work) = (UNIT_POS as usize, Work::new(metadata, sizes, CUBE_POS, ROWS));
    let padded = comptime![head.padded_dim()];
    let rounds = comptime![head.value_dim.div_ceil(head.per_word * UNITS)];
    let mut scaled_queries = Shared::<[Floats]>::new_slice(padded);
    let mut scores = Shared::<[Floats]>::new_slice(UNITS);
    let mut weights = Shared::<[Floats]>::new_slice(UNITS);
    let mut value_indices = Shared::<[u32]>::new_slice(UNITS);
    for at in range_stepped(unit, padded, UNITS) {
        let mut column = Floats::new(0.0);
        #[unroll]
        for row in 0..ROWS {
            let value = queries[work.query(sizes, work.first_row + row) * head.dim + min(at, head.dim - 1)];
            column.insert(row, select(at < head.dim, value * sizes.scale, 0.0));
        }
        scaled_queries[at] = column;
    }
    let mut sums = Array::<Floats>::new(comptime![rounds * head.per_word]);
    #[unroll]
    for index in 0..rounds * head.per_word {
        sums[index] = Floats::new(0.0);
    }
    let (mut highest, mut total) = (Floats::new(LOWEST), Floats::new(0.0));

    for first in range_stepped(work.from, work.to, UNITS) {
        sync_cube();
        let (position, count) = (min(first + unit, work.to - 1), min(work.to - first, UNITS));
        let key = key_index(
            metadata[work.block_table_at + position / KV_BLOCK_SIZE] as usize,
            sizes.kv_heads,
            work.kv_head,
            position % KV_BLOCK_SIZE,
            head,
        );
        let mut score = Floats::new(0.0);
        for word in 0..head.words {
            let packed = cache[key * head.words + word];
            #[unroll]
            for part in 0..head.per_word {
                score +=
                    scaled_queries[word * head.per_word + part] * Floats::new(value_in(packed, part, head));
            }
        }
        let mut seen = Floats::new(0.0);
        #[unroll]
        for row in 0..ROWS {
            let (from, to) = work.visible(sizes, work.first_row + row);
            let is_seen = first + unit >= from && first + unit < to;
            seen.insert(row, select(is_seen, 1.0f32, 0.0f32));
            score.insert(row, select(is_seen, capped(score.extract(row), sizes.soft_cap), LOWEST));
        }
        scores[unit] = score;
        value_indices[unit] = (key + head.values_at) as u32;
        sync_cube();
        let old_highest = highest;
        for other in 0..count {
            highest = max(highest, scores[other]);
        }
        weights[unit] = seen * max(score - highest, Floats::new(-100.0)).exp();
        sync_cube();
        let rescale = max(old_highest - highest, Floats::new(-100.0)).exp();
        total *= rescale;
        #[unroll]
        for index in 0..rounds * head.per_word {
            sums[index] *= rescale;
        }
        for other in 0..count {
            let weight = weights[other];
            total += weight;
            let first_word = value_indices[other] as usize * head.words;
            #[unroll]
            for round in 0..rounds {
                // Only a round that reaches past the row needs a clamp, which costs a register.
                let mut word = round * UNITS + unit;
                if comptime![(round + 1) * UNITS > head.words] {
                    word = min(word, head.words - 1);
                }
                let packed = cache[first_word + word];
                #[unroll]
                for part in 0..head.per_word {
                    sums[round * head.per_word + part] += weight * Floats::new(value_in(packed, part, head));
                }
            }
        }
    }

    #[unroll]
    for row in 0..ROWS {
        if work.first_row + row < work.rows {
            let (start, scale) = finish(
                out,
                sizes,
                work,
                work.first_row + row,
                highest.extract(row),
                total.extract(row),
                unit == 0,
                head.value_dim,
                is_partial,
            );
            #[unroll]
            for index in 0..rounds * head.per_word {
                let at = (index / head.per_word * UNITS + unit) * head.per_word + index % head.per_word;
                if at < head.value_dim {
                    out[start + at] = sums[index].extract(row) * scale;
                }
            }
        }
    }
}
