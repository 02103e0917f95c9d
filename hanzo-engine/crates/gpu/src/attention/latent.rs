//! Multi-head latent attention (MLA) in its absorbed form, and the indexer of sparse attention.
//!
//! The cache has one latent row for each position. That row is the key of every head, and its first
//! `value_len` elements are the value of every head. Dense attention is therefore paged attention with one KV
//! head. In sparse attention each token has its own list of cache rows. These kernels have only a portable form.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use super::choice::AttentionKernel;
use super::kv_cache::{CachePart, HeadLayout, word_of};
use super::{MAX_SPLITS, PagedAttentionArgs, PagedKvCache};
use crate::failures::Persistent;
use crate::floats::{F16, LOWEST, widen};
use crate::launch::{arg, cubes, units, words};
use crate::{Error, Gpu, bounds};

pub(super) const UNITS: usize = 64;
/// The words of a token in the uploaded reads: the offset of its list of rows, the length of that list, and
/// the total length of the earlier tokens' lists. The lists follow the last token.
pub(super) const TOKEN_WORDS: usize = 3;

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

    /// Stores row `i` of `values` in cache row `slot_mapping[i]`.
    pub fn write_latents(&self, cache: &PagedLatentCache, slot_mapping: &[u32], values: &Handle) {
        bounds::write_latents(cache.num_blocks(), cache.row.dim, slot_mapping, words(values));
        let count = slot_mapping.len() * cache.row.words;
        let slot_mapping = self.upload(slot_mapping.to_vec());
        // SAFETY: `bounds::write_latents` showed that `values` has a row for each slot, and that each slot is
        // a row of the cache. Only units below `count` run, one for each word of those rows, and they clamp
        // the columns that they read to the row's length.
        unsafe {
            write_latents::launch_unchecked(
                &self.client,
                cubes(count.div_ceil(UNITS)),
                units(UNITS),
                arg(values),
                arg(&slot_mapping),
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
        reads: &LatentReads,
        queries: &Handle,
        value_len: usize,
        scale: f32,
    ) -> Handle {
        let heads =
            bounds::latent_attention(cache.num_blocks(), cache.row.dim, reads, words(queries), value_len);
        let count = reads.tokens.len() * heads;
        let table = self.upload_reads(reads);
        let out = self.empty(count * value_len);
        // SAFETY: `bounds::latent_attention` showed that there are `heads` queries for each token of `reads`,
        // that each token's range is inside the list of rows and not empty, that each of those is a row of
        // the cache, and that `value_len` is within a row. `table` holds those reads, and `out` has
        // `value_len` values for each of the `count` queries, to which a cube clamps its own.
        unsafe {
            latent_attention::launch_unchecked(
                &self.client,
                cubes(count),
                units(UNITS),
                arg(queries),
                cache.arg(),
                arg(&table),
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

    /// The scores by which sparse attention picks positions: for each token and each row that it reads,
    /// `Σ weight × max(query · row, 0)` over the heads.
    ///
    /// `queries` is `[tokens, heads, width]` and `weights` is `[tokens, heads]`. The tokens' scores follow
    /// each other in the result.
    pub fn indexer_scores(
        &self,
        cache: &PagedLatentCache,
        reads: &LatentReads,
        queries: &Handle,
        weights: &Handle,
    ) -> Handle {
        let heads =
            bounds::indexer_scores(cache.num_blocks(), cache.row.dim, reads, words(queries), words(weights));
        let lens = reads.tokens.iter().map(|range| range.len());
        let tokens = reads.tokens.len();
        let table = self.upload_reads(reads);
        let longest = lens.clone().max().unwrap_or(1);
        let out = self.empty(lens.sum());
        let cubes = cubes((tokens * longest).div_ceil(UNITS));
        // SAFETY: `bounds::indexer_scores` showed that each token of `reads` has `heads` queries and as many
        // weights, that its range is inside the list of rows, and that each of those is a row of the cache.
        // `table` holds those reads, and `out` has a value for each row of each range. A unit runs only if
        // its token exists and its index is within that token's range.
        unsafe {
            indexer_scores::launch_unchecked(
                &self.client,
                cubes,
                units(UNITS),
                arg(queries),
                arg(weights),
                cache.arg(),
                arg(&table),
                arg(&out),
                tokens,
                longest,
                heads,
                cache.row,
            )
        };
        out
    }

    pub(super) fn upload_reads(&self, LatentReads { rows, tokens }: &LatentReads) -> Handle {
        let rows_at = TOKEN_WORDS * tokens.len();
        let mut table = Vec::with_capacity(rows_at + rows.len());
        let mut earlier = 0;
        for range in tokens {
            table.extend([rows_at + range.start, range.len(), earlier].map(|word| word as u32));
            earlier += range.len();
        }
        table.extend(rows);
        self.upload(table)
    }
}

#[cube(launch_unchecked)]
fn write_latents(
    values: &[f32],
    slot_mapping: &[u32],
    cache: &mut [u32],
    count: usize,
    #[comptime] row: HeadLayout,
) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let (token, word) = (index / row.words, index % row.words);
        cache[slot_mapping[token] as usize * row.words + word] = word_of(values, token, word, row);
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
        (table[query / heads * TOKEN_WORDS] as usize, table[query / heads * TOKEN_WORDS + 1] as usize);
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

/// A unit scores one row for one token.
#[cube(launch_unchecked)]
fn indexer_scores(
    queries: &[f32],
    weights: &[f32],
    cache: &[u32],
    table: &[u32],
    out: &mut [f32],
    tokens: usize,
    longest: usize,
    heads: usize,
    #[comptime] row: HeadLayout,
) {
    let thread = CUBE_POS * UNITS + UNIT_POS as usize;
    let (token, index) = (thread / longest, thread % longest);
    let token_at = min(token, tokens - 1) * TOKEN_WORDS;
    if token < tokens && index < table[token_at + 1] as usize {
        let mut sum = 0.0f32;
        for head in 0..heads {
            let query = token * heads + head;
            sum += max(dot(queries, query, cache, table[table[token_at] as usize + index], row), 0.0)
                * weights[query];
        }
        out[table[token_at + 2] as usize + index] = sum;
    }
}
