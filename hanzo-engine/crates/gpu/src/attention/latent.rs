//! Attention to a cache that has one row for each position. That row is the key of every head, and its start is
//! their value.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use super::pages::{Head, word_of};
use crate::device::{arg, cubes, units, words};
use crate::floats::{F16, LOWEST, widen};
use crate::{Error, Gpu, bounds};

const UNITS: usize = 64;
/// Where its rows are in the table, how many they are, and how many the earlier tokens have.
const TOKEN_WORDS: usize = 3;

/// One layer's rows.
pub struct PagedLatentCache {
    row: Head,
    buffer: Option<Handle>,
}

impl PagedLatentCache {
    /// An empty cache of rows of `width`.
    pub fn new(kind: CacheType, width: usize) -> Self {
        Self { row: Head::new(kind, width, 4), buffer: None }
    }

    /// The memory of a page.
    pub fn block_bytes(&self) -> usize {
        4 * KV_BLOCK_SIZE * self.row.words
    }

    /// Its entries, one after another. There is none until it has grown.
    pub fn buffer(&self) -> Option<&Handle> {
        self.buffer.as_ref()
    }

    /// How many pages it has room for now.
    pub fn num_blocks(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| 4 * words(buffer) / self.block_bytes())
    }

    fn arg(&self) -> BufferArg {
        arg(self.buffer.as_ref().expect("the cache has been grown"))
    }
}

impl Gpu {
    /// Moves the cache to a buffer of `pages` pages.
    pub fn grow_latents(&self, cache: &mut PagedLatentCache, pages: usize) -> Result<(), Error> {
        let len = pages.saturating_mul(cache.block_bytes() / 4);
        self.extend(&mut cache.buffer, len)
    }

    /// Stores each row of `values` as the row of the cache that has its place in `rows`.
    pub fn write_latents(&self, cache: &PagedLatentCache, rows: &[u32], values: &Handle) {
        bounds::latent_write(cache.num_blocks(), cache.row.dim, rows, words(values));
        let (count, rows) = (rows.len() * cache.row.words, self.upload(rows.to_vec()));
        // SAFETY: `bounds::latent_write` showed that `values` has a row for each row number, and that each
        // number is a row of the cache. Only units below `count` run, one for each word of those rows, and
        // they clamp the columns that they read to the row's length.
        unsafe {
            write::launch_unchecked(
                &self.client,
                cubes(count.div_ceil(UNITS)),
                units(UNITS),
                arg(values),
                arg(&rows),
                cache.arg(),
                count,
                cache.row,
            )
        };
    }

    /// For each of a token's queries, the mean of the first `value_len` of the rows that it reads, by their softmax.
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
            attend::launch_unchecked(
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

    /// For each token and each row that it reads: the sum over its queries of their positive products with the row,
    /// each times its weight.
    pub fn indexer_scores(
        &self,
        cache: &PagedLatentCache,
        reads: &LatentReads,
        queries: &Handle,
        weights: &Handle,
    ) -> Handle {
        let heads =
            bounds::latent_ranking(cache.num_blocks(), cache.row.dim, reads, words(queries), words(weights));
        let (lens, tokens, table) =
            (reads.tokens.iter().map(|own| own.len()), reads.tokens.len(), self.upload_reads(reads));
        let longest = lens.clone().max().unwrap_or(1);
        let out = self.empty(lens.sum());
        let cubes = cubes((tokens * longest).div_ceil(UNITS));
        // SAFETY: `bounds::latent_ranking` showed that each token of `reads` has `heads` queries and as many
        // weights, that its range is inside the list of rows, and that each of those is a row of the cache.
        // `table` holds those reads, and `out` has a value for each row of each range. A unit runs only if
        // its token exists and its index is within that token's range.
        unsafe {
            rank::launch_unchecked(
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

    fn upload_reads(&self, LatentReads { rows, tokens }: &LatentReads) -> Handle {
        let mut earlier = 0;
        let heads = tokens.iter().flat_map(|own| {
            earlier += own.len();
            [TOKEN_WORDS * tokens.len() + own.start, own.len(), earlier - own.len()].map(|word| word as u32)
        });
        self.upload(Vec::from_iter(heads.chain(rows.iter().copied())))
    }
}

#[cube(launch_unchecked)]
fn write(values: &[f32], rows: &[u32], cache: &mut [u32], count: usize, #[comptime] row: Head) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < count {
        let (token, word) = (index / row.words, index % row.words);
        cache[rows[token] as usize * row.words + word] = word_of(values, token, word, row);
    }
}

#[cube]
fn element(cache: &[u32], number: u32, at: usize, #[comptime] row: Head) -> f32 {
    let word = cache[number as usize * row.words + at / row.per_word];
    if comptime![row.small.is_some()] {
        widen(
            word >> (at % row.per_word * comptime![32 / row.per_word]) as u32,
            comptime![row.small.unwrap_or(F16)],
        )
    } else {
        f32::reinterpret(word)
    }
}

#[cube]
fn product(queries: &[f32], query: usize, cache: &[u32], number: u32, #[comptime] row: Head) -> f32 {
    let mut sum = 0.0f32;
    for at in 0..row.dim {
        sum += queries[query * row.dim + at] * element(cache, number, at, row);
    }
    sum
}

/// A cube has one query. Its units score a row each, and then each sums some of the values.
#[cube(launch_unchecked)]
fn attend(
    queries: &[f32],
    cache: &[u32],
    table: &[u32],
    out: &mut [f32],
    count: usize,
    heads: usize,
    scale: f32,
    #[comptime] value_len: usize,
    #[comptime] row: Head,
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
        scores[unit] = scale * product(queries, query, cache, table[rows + min(first + unit, len - 1)], row);
        sync_cube();
        for index in 0..min(len - first, UNITS) {
            let next = max(highest, scores[index]);
            let (fade, weight) = (max(highest - next, -100.0).exp(), max(scores[index] - next, -100.0).exp());
            highest = next;
            total = total * fade + weight;
            #[unroll]
            for round in 0..rounds {
                let value = element(
                    cache,
                    table[rows + first + index],
                    min(round * UNITS + unit, value_len - 1),
                    row,
                );
                sums[round] = sums[round] * fade + weight * value;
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

#[cube(launch_unchecked)]
fn rank(
    queries: &[f32],
    weights: &[f32],
    cache: &[u32],
    table: &[u32],
    out: &mut [f32],
    tokens: usize,
    longest: usize,
    heads: usize,
    #[comptime] row: Head,
) {
    let thread = CUBE_POS * UNITS + UNIT_POS as usize;
    let (token, index) = (thread / longest, thread % longest);
    let own = min(token, tokens - 1) * TOKEN_WORDS;
    if token < tokens && index < table[own + 1] as usize {
        let mut sum = 0.0f32;
        for head in 0..heads {
            let query = token * heads + head;
            sum += max(product(queries, query, cache, table[table[own] as usize + index], row), 0.0)
                * weights[query];
        }
        out[table[own + 2] as usize + index] = sum;
    }
}
