//! The kernels of compressed attention: pooling groups of cached rows, and a softmax that spans several caches.
//! They have only a portable form.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::kv_cache::HeadLayout;
use super::latent::{PagedLatentCache, UNITS, dot, element};
use super::row_lists::{DeviceRowLists, LIST_WORDS};
use crate::floats::LOWEST;
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

impl Gpu {
    /// Extends an attention to the rows that `reads` lists for each token, of which there may be none.
    ///
    /// A row is both a key and a value. `queries` and `output` are `[tokens, heads, width]`, and `log_sums` is
    /// `[tokens, heads]`. The last two hold the result so far and the log-sum-exp of its scores. Returns the new ones.
    pub fn extend_attention(
        &self,
        cache: &PagedLatentCache,
        reads: &DeviceRowLists,
        queries: &Handle,
        scale: f32,
        [output, log_sums]: [&Handle; 2],
    ) -> [Handle; 2] {
        let lens = [queries, output, log_sums].map(words);
        let tokens = reads.layout().lists;
        let heads = bounds::extend_attention(tokens, cache.row.dim, lens);
        let count = tokens * heads;
        let table = reads.buffer_for(cache);
        let new_output = self.empty(count * cache.row.dim);
        let new_log_sums = self.empty(count);
        // SAFETY: `bounds::extend_attention` showed that each list has `heads` queries, outputs and log-sums, and
        // `buffer_for` that every listed row is in the cache. The new buffers are as long as the old. A cube clamps
        // its query to the `count` that there are, and reads its list's rows only if there are any.
        unsafe {
            extend_attention::launch_unchecked(
                &self.client,
                cubes(count),
                units(UNITS),
                arg(queries),
                cache.arg(),
                arg(table),
                arg(output),
                arg(log_sums),
                arg(&new_output),
                arg(&new_log_sums),
                count,
                heads,
                scale,
                cache.row,
            )
        };
        [new_output, new_log_sums]
    }

    /// Pools each list of `groups` into one row, of half the cache's width.
    ///
    /// A cached row is values and then as many gates. Each column's values are weighted by the softmax of its gates.
    pub fn pool_latents(&self, cache: &PagedLatentCache, groups: &DeviceRowLists) -> Handle {
        let count = groups.layout().lists * (cache.row.dim / 2);
        let table = groups.buffer_for(cache);
        let out = self.empty(count);
        // SAFETY: `buffer_for` showed that every listed row is in the cache. Only units below `count` run, one for
        // each value of `out`, and the two columns that each reads are within a row.
        unsafe {
            pool_latents::launch_unchecked(
                &self.client,
                cubes(count.div_ceil(UNITS)),
                units(UNITS),
                cache.arg(),
                arg(table),
                arg(&out),
                count,
                cache.row,
            )
        };
        out
    }
}

/// A cube has one query. Its online softmax starts with the result so far, as one position whose score is the log-sum.
#[cube(launch_unchecked)]
fn extend_attention(
    queries: &[f32],
    cache: &[u32],
    table: &[u32],
    output: &[f32],
    log_sums: &[f32],
    new_output: &mut [f32],
    new_log_sums: &mut [f32],
    count: usize,
    heads: usize,
    scale: f32,
    #[comptime] row: HeadLayout,
) {
    let query = min(CUBE_POS, count - 1);
    let unit = UNIT_POS as usize;
    let width = comptime![row.dim];
    let rounds = comptime![row.dim.div_ceil(UNITS)];
    let rows = table[query / heads * LIST_WORDS] as usize;
    let len = table[query / heads * LIST_WORDS + 1] as usize;
    let mut scores = Shared::<[f32]>::new_slice(UNITS);
    let mut sums = Array::<f32>::new(rounds);
    let mut highest = log_sums[query];
    let mut total = 1.0f32;
    #[unroll]
    for round in 0..rounds {
        sums[round] = output[query * width + min(round * UNITS + unit, width - 1)];
    }
    for first in range_stepped(0usize, len, UNITS) {
        scores[unit] = scale * dot(queries, query, cache, table[rows + min(first + unit, len - 1)], row);
        sync_cube();
        for index in 0..min(len - first, UNITS) {
            let next = max(highest, scores[index]);
            let rescale = max(highest - next, -100.0).exp();
            let weight = max(scores[index] - next, -100.0).exp();
            highest = next;
            total = total * rescale + weight;
            #[unroll]
            for round in 0..rounds {
                let column = min(round * UNITS + unit, width - 1);
                let value = element(cache, table[rows + first + index], column, row);
                sums[round] = sums[round] * rescale + weight * value;
            }
        }
        sync_cube();
    }
    #[unroll]
    for round in 0..rounds {
        if round * UNITS + unit < width {
            new_output[query * width + round * UNITS + unit] = sums[round] / total;
        }
    }
    if unit == 0 {
        new_log_sums[query] = highest + total.ln();
    }
}

/// A unit pools one column of one group.
#[cube(launch_unchecked)]
fn pool_latents(cache: &[u32], table: &[u32], out: &mut [f32], count: usize, #[comptime] row: HeadLayout) {
    let thread = CUBE_POS * UNITS + UNIT_POS as usize;
    let width = comptime![row.dim / 2];
    if thread < count {
        let column = thread % width;
        let rows = table[thread / width * LIST_WORDS] as usize;
        let len = table[thread / width * LIST_WORDS + 1] as usize;
        let mut highest = LOWEST.runtime();
        for index in 0..len {
            highest = max(highest, element(cache, table[rows + index], column + width, row));
        }
        let mut total = 0.0f32;
        let mut sum = 0.0f32;
        for index in 0..len {
            let gate = element(cache, table[rows + index], column + width, row);
            let weight = max(gate - highest, -100.0).exp();
            total += weight;
            sum += weight * element(cache, table[rows + index], column, row);
        }
        out[thread] = sum / total;
    }
}
