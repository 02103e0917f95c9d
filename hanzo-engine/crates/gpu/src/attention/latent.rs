//! Multi-head latent attention (MLA) in its absorbed form.
//!
//! The cache has one latent row for each position. That row is the key of every head, and its first
//! `value_len` elements are the value of every head. Dense attention is therefore paged attention with one KV
//! head. In sparse attention each token has its own list of cache rows. These kernels have only a portable form.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::choice::AttentionKernel;
use super::kv_cache::{CachePart, HeadLayout, word_of};
use super::row_lists::{DeviceRowLists, LIST_WORDS};
use super::{MAX_SPLITS, PagedAttentionArgs, PagedKvCache};
use crate::failures::Persistent;
use crate::floats::{F16, LOWEST, widen};
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

pub(super) const UNITS: usize = 64;

/// The latent rows of one layer, in blocks of `KV_BLOCK_SIZE` rows.
pub struct PagedLatentCache {
    pub(super) row: HeadLayout,
    buffer: Option<Persistent>,
}

impl PagedLatentCache {
    /// A cache for rows of `width` elements, with no blocks yet.
    pub fn new(kind: CacheType, width: usize) -> Self {
        Self { row: HeadLayout::new(kind, width, 4), buffer: None }
    }

    /// The number of elements in a row.
    pub fn width(&self) -> usize {
        self.row.dim
    }

    /// The size of one block.
    pub fn block_bytes(&self) -> usize {
        4 * KV_BLOCK_SIZE * self.row.words
    }

    /// The blocks, one after another. There is no buffer until the cache has been grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_deref()
    }

    /// The number of blocks that the buffer holds.
    pub fn num_blocks(&self) -> usize {
        self.buffer.as_deref().map_or(0, |buffer| 4 * words(buffer) / self.block_bytes())
    }

    pub(super) fn arg(&self) -> BufferArg {
        arg(self.buffer.as_deref().expect("the cache has been grown"))
    }
}

impl Gpu {
    /// Moves the cache to a buffer of `blocks` blocks.
    pub fn grow_latents(&self, cache: &mut PagedLatentCache, blocks: usize) -> Result<(), Error> {
        let len = blocks.saturating_mul(cache.block_bytes() / 4);
        self.grow_buffer(&mut cache.buffer, len)
    }

    /// Stores row `i` of `values` in the last cache row of list `i`, or nowhere if that list is empty.
    pub fn write_latents(&self, cache: &PagedLatentCache, lists: &DeviceRowLists, values: &Handle) {
        bounds::write_latents(lists.layout().lists, cache.row.dim, words(values));
        let count = lists.layout().lists * cache.row.words;
        // SAFETY: `bounds::write_latents` showed that `values` has a row for each list, and `buffer_for` shows that
        // every listed row is in the cache. Only units below `count` run, one for each word of those rows, and
        // they clamp the columns that they read to the row's length.
        unsafe {
            write_latents::launch_unchecked(
                &self.client,
                cubes(count.div_ceil(UNITS)),
                units(UNITS),
                arg(values),
                arg(lists.buffer_for(cache)),
                cache.arg(),
                count,
                cache.row,
            )
        };
    }

    /// Stores each token's row of `latents`, and attends from its queries to all the positions that it can see.
    /// Returns `[tokens, heads, value_len]`.
    pub fn paged_latent_attention(
        &self,
        cache: &PagedLatentCache,
        latents: &Handle,
        args: PagedAttentionArgs,
        value_len: usize,
    ) -> Handle {
        bounds::latent_value(cache.row.dim, value_len);
        let one_head = PagedKvCache {
            head: HeadLayout { values_at: 0, value_dim: value_len, ..cache.row },
            kv_heads: 1,
            blocks: cache.num_blocks(),
            parts: Vec::from_iter(cache.buffer.clone().map(|buffer| CachePart { heads: 0..1, buffer })),
        };
        self.write_kv_cache(&one_head, args.metadata, [latents, latents]);
        self.launch_attention(AttentionKernel::Portable, &one_head, args, MAX_SPLITS)
    }

    /// Attention from `queries`, which are `[tokens, heads, width]`, to the rows that `reads` lists for each
    /// token. Returns `[tokens, heads, value_len]`.
    pub fn latent_attention(
        &self,
        cache: &PagedLatentCache,
        reads: &DeviceRowLists,
        queries: &Handle,
        value_len: usize,
        scale: f32,
    ) -> Handle {
        let tokens = reads.layout().lists;
        let heads = bounds::latent_attention(
            tokens,
            reads.has_empty_list(),
            cache.row.dim,
            words(queries),
            value_len,
        );
        let count = tokens * heads;
        let table = reads.buffer_for(cache);
        let out = self.empty(count * value_len);
        // SAFETY: `bounds::latent_attention` showed that there are `heads` queries for each list and that
        // `value_len` is within a row, and `buffer_for` that every listed row is in the cache. `out` has
        // `value_len` values for each of the `count` queries, to which a cube clamps its own.
        unsafe {
            latent_attention::launch_unchecked(
                &self.client,
                cubes(count),
                units(UNITS),
                arg(queries),
                cache.arg(),
                arg(table),
                arg(&out),
                count,
                heads,
                scale,
                value_len,
                cache.row,
            )
        };
        out
    }
}

#[cube(launch_unchecked)]
fn write_latents(
    values: &[f32],
    table: &[u32],
    cache: &mut [u32],
    count: usize,
    #[comptime] row: HeadLayout,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let list = index / row.words;
        let word = index % row.words;
        let len = table[list * LIST_WORDS + 1];
        if len > 0 {
            let slot = table[(table[list * LIST_WORDS] + len - 1) as usize];
            cache[slot as usize * row.words + word] = word_of(values, list, word, row);
        }
    }
}

/// Element `at` of the cache row in `slot`.
#[cube]
pub(super) fn element(cache: &[u32], slot: u32, at: usize, #[comptime] row: HeadLayout) -> f32 {
    let word = cache[slot as usize * row.words + at / row.per_word];
    if comptime![row.small.is_some()] {
        widen(
            word >> (at % row.per_word * comptime![32 / row.per_word]) as u32,
            comptime![row.small.unwrap_or(F16)],
        )
    } else {
        f32::reinterpret(word)
    }
}

/// The dot product of a query with the cache row in `slot`.
#[cube]
pub(super) fn dot(
    queries: &[f32],
    query: usize,
    cache: &[u32],
    slot: u32,
    #[comptime] row: HeadLayout,
) -> f32 {
    let mut sum = 0.0f32;
    for at in 0..row.dim {
        sum += queries[query * row.dim + at] * element(cache, slot, at, row);
    }
    sum
}

/// A cube has one query. Its units score one row each, and then each accumulates some dimensions of the
/// values, with an online softmax.
#[cube(launch_unchecked)]
fn latent_attention(
    queries: &[f32],
    cache: &[u32],
    table: &[u32],
    out: &mut [f32],
    count: usize,
    heads: usize,
    scale: f32,
    #[comptime] value_len: usize,
    #[comptime] row: HeadLayout,
) {
    let (query, unit, rounds) =
        (min(CUBE_POS, count - 1), UNIT_POS as usize, comptime![value_len.div_ceil(UNITS)]);
    let (rows, len) =
        (table[query / heads * LIST_WORDS] as usize, table[query / heads * LIST_WORDS + 1] as usize);
    let (mut scores, mut sums) = (Shared::<[f32]>::new_slice(UNITS), Array::<f32>::new(rounds));
    let (mut highest, mut total) = (LOWEST.runtime(), 0.0f32);
    #[unroll]
    for round in 0..rounds {
        sums[round] = 0.0;
    }
    for first in range_stepped(0usize, len, UNITS) {
        scores[unit] = scale * dot(queries, query, cache, table[rows + min(first + unit, len - 1)], row);
        sync_cube();
        for index in 0..min(len - first, UNITS) {
            let next = max(highest, scores[index]);
            let (rescale, weight) =
                (max(highest - next, -100.0).exp(), max(scores[index] - next, -100.0).exp());
            highest = next;
            total = total * rescale + weight;
            #[unroll]
            for round in 0..rounds {
                let value = element(
                    cache,
                    table[rows + first + index],
                    min(round * UNITS + unit, value_len - 1),
                    row,
                );
                sums[round] = sums[round] * rescale + weight * value;
            }
        }
        sync_cube();
    }
    #[unroll]
    for round in 0..rounds {
        if round * UNITS + unit < value_len {
            out[query * value_len + round * UNITS + unit] = sums[round] / total;
        }
    }
}
