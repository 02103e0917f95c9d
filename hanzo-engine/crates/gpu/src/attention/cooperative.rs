//! Paged attention on cooperative matrices, for a cache of F16.
//!
//! A cube takes 16 query rows through their context, four KV blocks at a time. Keys and values are loaded as
//! fragments straight from the cache. Each step has three parts, which pass their results through shared
//! memory:
//!
//! 1. Each plane scores one block: `Q Kᵀ`.
//! 2. The units turn the scores into softmax weights. Each takes a *slot*, which is eight positions of a row.
//! 3. Each plane multiplies the weights by some columns of the values, and the units add that to their sums.

use cubecl::prelude::cmma::MatrixLayout;
use cubecl::prelude::*;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::kv_cache::{HeadLayout, key_index};
use super::worker::{AttentionSizes, Work};
use super::{capped, finish};
use crate::cooperative::{
    ALIGNMENT, CooperativeMatrices, Halves, PLANES, load_a, load_b, plane_index, store_sums, zero_sums,
};
use crate::floats::{Floats, LOWEST};

pub(super) const ROWS: usize = 16;
/// The positions in a step.
const STEP: usize = PLANES * KV_BLOCK_SIZE;
const SLOT_LEN: usize = 8;
const SLOTS_PER_ROW: usize = STEP / SLOT_LEN;
const SLOTS: usize = ROWS * SLOTS_PER_ROW;
const LARGEST_F16: f32 = 65_504.0;

/// The shared memory that the kernel needs.
pub(super) fn shared_bytes(head: HeadLayout) -> usize {
    let halves = ROWS * (head.padded_dim() + 8 + STEP);
    let floats = ROWS * (head.padded_dim() + STEP + 1) + 3 * SLOTS;
    2 * halves + 4 * floats
}

#[cube(launch_unchecked)]
pub(super) fn cooperative_attention(
    queries: &[f32],
    cache: &[Halves],
    metadata: &[u32],
    out: &mut [f32],
    sizes: AttentionSizes,
    #[comptime] head: HeadLayout,
    #[comptime] is_partial: bool,
    #[comptime] instruction: CooperativeMatrices,
) {
    let unit = UNIT_POS as usize;
    let plane = plane_index();
    let units = comptime![instruction.units];
    let work = Work::new(metadata, sizes, CUBE_POS, ROWS);
    let padded = comptime![head.padded_dim()];
    let vectors = comptime![padded / 4];
    // The padding puts neighbouring queries in different banks.
    let query_stride = comptime![vectors + 2];

    let mut scaled_queries = Shared::<[Halves]>::new_aligned_slice(comptime![ROWS * query_stride], ALIGNMENT);
    let mut scores = Shared::<[f32]>::new_aligned_slice(comptime![ROWS * STEP], ALIGNMENT);
    let mut weights = Shared::<[Halves]>::new_aligned_slice(comptime![ROWS * STEP / 4], ALIGNMENT);
    let mut products = Shared::<[f32]>::new_aligned_slice(comptime![ROWS * padded], ALIGNMENT);
    // For each slot: its highest score in this step, its row's highest so far, and its sum of weights so far.
    let mut slot_highest = Shared::<[f32]>::new_slice(SLOTS);
    let mut highest = Shared::<[f32]>::new_slice(SLOTS);
    let mut totals = Shared::<[f32]>::new_slice(SLOTS);
    let mut rescales = Shared::<[f32]>::new_slice(ROWS);

    for index in range_stepped(unit, ROWS * vectors, units) {
        let start = work.query(sizes, work.first_row + index / vectors) * head.dim;
        let mut values = Floats::new(0.0);
        #[unroll]
        for part in 0..4usize {
            // The cache is padded with zeros, so a query's padding can be any finite value.
            let value = queries[start + min(index % vectors * 4 + part, head.dim - 1)] * sizes.scale;
            values.insert(part, clamp(value, -LARGEST_F16, LARGEST_F16));
        }
        scaled_queries[index / vectors * query_stride + index % vectors] = Halves::cast_from(values);
    }
    for slot in range_stepped(unit, SLOTS, units) {
        highest[slot] = LOWEST;
        totals[slot] = 0.0;
    }
    // Sum number `round` is vector `round × units + unit` of the rows' outputs.
    let rounds = comptime![(ROWS * vectors).div_ceil(units)];
    let mut sums = Array::<Floats>::new(rounds);
    #[unroll]
    for round in 0..rounds {
        sums[round] = Floats::new(0.0);
    }
    sync_cube();

    for first in range_stepped(work.from, work.to, STEP) {
        if plane < PLANES {
            let keys = first_key(metadata, sizes, work, first + plane * KV_BLOCK_SIZE, head);
            for row in range_stepped(0usize, ROWS, instruction.m) {
                for position in range_stepped(0usize, KV_BLOCK_SIZE, instruction.n) {
                    let score = zero_sums(instruction);
                    for vector in range_stepped(0usize, vectors, comptime![instruction.k / 4]) {
                        let query =
                            load_a(&scaled_queries, row * query_stride + vector, query_stride, instruction);
                        let at = (keys + position) * vectors + vector;
                        let key = load_b(cache, at, vectors, MatrixLayout::ColMajor, instruction);
                        cmma::execute(&query, &key, &score, &score);
                    }
                    store_sums(&mut scores, row * STEP + plane * KV_BLOCK_SIZE + position, STEP, &score);
                }
            }
        }
        sync_cube();

        for slot in range_stepped(unit, SLOTS, units) {
            let (from, to) = work.visible(sizes, work.first_row + slot / SLOTS_PER_ROW);
            let mut largest = LOWEST.runtime();
            #[unroll]
            for index in 0..SLOT_LEN {
                let position = first + slot % SLOTS_PER_ROW * SLOT_LEN + index;
                let score = capped(scores[slot * SLOT_LEN + index], sizes.soft_cap);
                // Twice `LOWEST` gives a weight of zero even in a row that has seen nothing yet.
                let masked = select(position >= from && position < to, score, 2.0 * LOWEST);
                scores[slot * SLOT_LEN + index] = masked;
                largest = max(largest, masked);
            }
            slot_highest[slot] = largest;
        }
        sync_cube();
        for slot in range_stepped(unit, SLOTS, units) {
            let row = slot / SLOTS_PER_ROW;
            let mut new_highest = highest[slot];
            #[unroll]
            for other in 0..SLOTS_PER_ROW {
                new_highest = max(new_highest, slot_highest[row * SLOTS_PER_ROW + other]);
            }
            let rescale = max(highest[slot] - new_highest, -100.0).exp();
            let mut total = totals[slot] * rescale;
            #[unroll]
            for vector in 0..SLOT_LEN / 4 {
                let mut exps = Floats::new(0.0);
                #[unroll]
                for part in 0..4usize {
                    let weight = max(scores[slot * SLOT_LEN + 4 * vector + part] - new_highest, -100.0).exp();
                    exps.insert(part, weight);
                    total += weight;
                }
                weights[slot * (SLOT_LEN / 4) + vector] = Halves::cast_from(exps);
            }
            highest[slot] = new_highest;
            totals[slot] = total;
            if slot % SLOTS_PER_ROW == 0 {
                rescales[row] = rescale;
            }
        }
        sync_cube();

        if plane < PLANES {
            for column in range_stepped(plane * instruction.n, padded, PLANES * instruction.n) {
                for row in range_stepped(0usize, ROWS, instruction.m) {
                    let product = zero_sums(instruction);
                    for offset in range_stepped(0usize, STEP, instruction.k) {
                        let weight = load_a(&weights, (row * STEP + offset) / 4, STEP / 4, instruction);
                        let keys = first_key(metadata, sizes, work, first + offset, head);
                        let at = (keys + head.values_at + offset % KV_BLOCK_SIZE) * vectors + column / 4;
                        let value = load_b(cache, at, vectors, MatrixLayout::RowMajor, instruction);
                        cmma::execute(&weight, &value, &product, &product);
                    }
                    store_sums(&mut products, row * padded + column, padded, &product);
                }
            }
        }
        sync_cube();
        #[unroll]
        for round in 0..rounds {
            let index = min(round * units + unit, ROWS * vectors - 1);
            let mut product = Floats::new(0.0);
            #[unroll]
            for part in 0..4usize {
                product.insert(part, products[4 * index + part]);
            }
            sums[round] = sums[round] * Floats::new(rescales[index / vectors]) + product;
        }
    }

    #[unroll]
    for round in 0..rounds {
        let index = round * units + unit;
        let row = index / vectors;
        if row < ROWS && work.first_row + row < work.rows {
            let mut total = 0.0f32;
            for slot in 0..SLOTS_PER_ROW {
                total += totals[row * SLOTS_PER_ROW + slot];
            }
            let at = index % vectors * 4;
            let row_highest = highest[row * SLOTS_PER_ROW];
            let (start, scale) = finish(
                out,
                sizes,
                work,
                work.first_row + row,
                row_highest,
                total,
                at == 0,
                head.dim,
                is_partial,
            );
            #[unroll]
            for part in 0..4usize {
                if at + part < head.dim {
                    out[start + at + part] = sums[round].extract(part) * scale;
                }
            }
        }
    }
}

/// The first key of the block that has `position`. A position beyond the worker's gives its last block.
#[cube]
fn first_key(
    metadata: &[u32],
    sizes: AttentionSizes,
    work: Work,
    position: usize,
    #[comptime] head: HeadLayout,
) -> usize {
    let block = metadata[work.block_table_at + min(position, work.to - 1) / KV_BLOCK_SIZE] as usize;
    key_index(block, sizes.kv_heads, work.kv_head, 0usize, head)
}
