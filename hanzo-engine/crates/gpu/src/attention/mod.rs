//! Attention over a paged cache, with a running softmax and so no matrix of scores.
//!
//! When there are too few rows to fill the GPU, as in decoding, each row's context is split among several
//! workers, and their partial results are merged.

mod latent;
pub(crate) mod pages;
pub(crate) mod portable;
mod spans;
pub(crate) mod warps;

use cubecl::prelude::*;
use cubecl::server::Handle;
pub use latent::PagedLatentCache;
pub use pages::PagedKvCache;
pub use spans::{AttentionLayout, AttentionMetadata, DeviceAttentionMetadata};
use spans::{Sizes, SizesLaunch, Work};

use crate::device::{arg, cubes, units, words};
use crate::floats::{LOWEST, safe_tanh};
use crate::ptx::LANES;
use crate::{Gpu, bounds};

/// About as many as a large GPU runs at once.
const WANTED_WORKERS: usize = 2048;
const MAX_SPLITS: usize = 128;
const MERGE_UNITS: usize = 64;
/// A partial result is followed by its highest score and its total weight.
const STATISTICS: usize = 2;

/// One call's inputs.
#[derive(Clone, Copy)]
pub struct PagedAttentionArgs<'a> {
    /// A row for each of the spans' tokens.
    pub queries: &'a Handle,
    /// Which positions those tokens are, and where their sequences' pages are.
    pub metadata: &'a DeviceAttentionMetadata,
    /// The factor of the scores.
    pub scale: f32,
    /// Limits each token to this many positions back, its own included.
    pub window: Option<usize>,
    /// Squeezes the scores to within this of zero.
    pub soft_cap: Option<f32>,
    /// For each query head, the score of a position that has no value.
    pub sinks: Option<&'a Handle>,
}

impl Gpu {
    /// Attends to all that each token sees, which must have been written.
    pub fn paged_attention(&self, cache: &PagedKvCache, call: PagedAttentionArgs) -> Handle {
        let queries = call.queries;
        let head = cache.head;
        let spans = call.metadata.host_metadata().layout();
        let group = bounds::attention(
            spans.tokens,
            [cache.heads, head.dim],
            words(queries),
            call.sinks.map(words),
            call.window,
        );
        let table = call.metadata.buffer_for(cache);
        let buffer = cache.buffer.as_ref().expect("the cache has been grown");
        let rows = words(queries) / head.dim;
        let (band_rows, least_pages) =
            if cache.uses_matrix_units { (warps::ROWS, 2) } else { (portable::ROWS, 4) };
        let bands = (spans.longest_tile * group).div_ceil(band_rows);
        let unsplit = spans.tiles * cache.heads * bands;
        let splits =
            1 << (WANTED_WORKERS / unsplit).min(spans.page_bound / least_pages).clamp(1, MAX_SPLITS).ilog2();
        let (workers, is_partial) = (unsplit * splits, splits > 1 || call.sinks.is_some());
        let partial =
            self.empty(if is_partial { rows * splits * (head.dim + STATISTICS) } else { rows * head.dim });
        let (window, soft_cap) =
            (call.window.unwrap_or(usize::MAX).min(bounds::MAX_POSITIONS), call.soft_cap.unwrap_or(0.0));
        let sizes = SizesLaunch::new(
            spans.tokens,
            spans.tiles,
            cache.heads,
            group,
            bands,
            splits,
            window,
            call.scale,
            soft_cap,
        );
        let [queries, buffer, table, out] = [queries, buffer, table, &partial].map(arg);
        // SAFETY: `bounds::attention` showed that each of the table's tokens has `group` queries for each of
        // the cache's heads, and that the window is not empty. The table lists a page for each position up to
        // a span's end, no worker reads a position beyond that, and `buffer_for` showed that all those pages
        // are in the cache, whole. `partial` has a result, or `splits` of them, for each query. A spare
        // worker takes the last tile with no rows and no positions, so it reads only that tile's queries and
        // writes nothing.
        unsafe {
            if cache.uses_matrix_units {
                // The bands of a tile read the same pages, so they share a cube and its cache.
                let warps = if bands > 1 { 4 } else { 1 };
                warps::attend::launch_unchecked(
                    &self.client,
                    cubes(workers.div_ceil(warps)),
                    units(warps * LANES),
                    queries,
                    buffer,
                    table,
                    out,
                    sizes,
                    head,
                    is_partial,
                );
            } else {
                portable::attend::launch_unchecked(
                    &self.client,
                    cubes(workers),
                    units(portable::UNITS),
                    queries,
                    buffer,
                    table,
                    out,
                    sizes,
                    head,
                    is_partial,
                );
            }
        }
        if !is_partial {
            return partial;
        }
        let (len, sinks) = (rows * head.dim, call.sinks.unwrap_or(&partial));
        let out = self.empty(len);
        // SAFETY: `partial` has `splits` results, each with its statistics, for each of the `rows` queries,
        // and the kernel clamps the split that it reads. `out` has `len` values, and only units below `len`
        // run. The sinks are read only if there are any, and `bounds::attention` showed that each query head
        // has one.
        unsafe {
            merge::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(MERGE_UNITS)),
                units(MERGE_UNITS),
                arg(&partial),
                arg(sinks),
                arg(&out),
                len,
                cache.heads * group,
                splits,
                head.dim,
                call.sinks.is_some(),
            );
        }
        out
    }
}

#[cube]
fn capped(score: f32, cap: f32) -> f32 {
    let mut result = score;
    if cap > 0.0 {
        result = cap * safe_tanh(score / cap);
    }
    result
}

/// Returns where a row's sums go, and what to multiply them by. One unit `leads` each row.
#[cube]
fn finish(
    out: &mut [f32],
    sizes: Sizes,
    work: Work,
    row: usize,
    highest: f32,
    total: f32,
    leads: bool,
    #[comptime] dim: usize,
    #[comptime] is_partial: bool,
) -> (usize, f32) {
    let (mut start, mut scale) = (work.query(sizes, row) * dim, 1.0f32);
    if is_partial {
        start = (work.query(sizes, row) * sizes.splits + work.split) * (dim + STATISTICS);
        if leads {
            out[start + dim] = highest;
            out[start + dim + 1] = total;
        }
    } else {
        scale = 1.0 / total;
    }
    (start, scale)
}

#[cube(launch_unchecked)]
pub(crate) fn merge(
    partial: &[f32],
    sinks: &[f32],
    out: &mut [f32],
    len: usize,
    heads: usize,
    splits: usize,
    #[comptime] dim: usize,
    #[comptime] has_sinks: bool,
) {
    const READ_AT_ONCE: usize = 16;
    let index = CUBE_POS * MERGE_UNITS + UNIT_POS as usize;
    if index < len {
        let (mut highest, mut total, mut sum) = (LOWEST.runtime(), 0.0f32, 0.0f32);
        if has_sinks {
            highest = sinks[index / dim % heads];
            total = 1.0;
        }
        for first in range_stepped(0usize, splits, READ_AT_ONCE) {
            let mut read = Array::<f32>::new(comptime![3 * READ_AT_ONCE]);
            let before = highest;
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let start = (index / dim * splits + min(first + part, splits - 1)) * (dim + STATISTICS);
                read[3 * part] = partial[start + dim];
                read[3 * part + 1] = partial[start + dim + 1];
                read[3 * part + 2] = partial[start + index % dim];
                highest = max(highest, read[3 * part]);
            }
            let fade = max(before - highest, -100.0).exp();
            total *= fade;
            sum *= fade;
            #[unroll]
            for part in 0..READ_AT_ONCE {
                let weight = select(first + part < splits, max(read[3 * part] - highest, -100.0).exp(), 0.0);
                total += weight * read[3 * part + 1];
                sum += weight * read[3 * part + 2];
            }
        }
        out[index] = sum / total;
    }
}
