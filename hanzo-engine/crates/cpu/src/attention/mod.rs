//! Paged attention: causal or bidirectional, with grouped queries, sliding windows, soft caps and sinks.
//!
//! Keys and values live in the blocks of a [`PagedKvCache`], and each sequence finds its own through its
//! `block_table`. A step first stores its new keys and values with [`Cpu::write_kv_cache`], and then calls
//! [`Cpu::paged_attention`], which never builds the whole matrix of scores:
//!
//! 1. The queries are cut into *tiles*: some tokens of one sequence, with all the query heads that share one
//!    KV head. The rows of a tile share each read of the cache.
//! 2. The context is cut into *partitions* of [`PARTITION_SIZE`] positions. For a tile and a partition, the
//!    `partition` module computes each row's *softmax state*:
//!    `[max score, sum of weights, weighted sum of values…]`, where a weight is `exp(score − max score)`.
//! 3. [`merge`] folds the states together in order, as in FlashAttention's online softmax, and the weighted
//!    sum is divided by the sum of weights.
//!
//! Partitions start at fixed absolute positions and are always merged in order. So prefill, chunked prefill
//! and decode compute the same formula and agree to the bit, however the work is shared among threads.

mod compressed;
mod elements;
mod kv_cache;
mod latent;
mod partition;
mod q4;
mod rotation;

use std::ops::Range;

pub use elements::CacheType;
use elements::with_block_element;
use hanzo_engine_types::AttentionSpan;
pub use kv_cache::PagedKvCache;
pub use latent::PagedLatentCache;
use partition::{PARTITION_SIZE, Queries};
use rotation::{rotate, rotate_back};

use crate::Cpu;
use crate::buffer::SharedSlice;
use crate::microkernel::PANEL;
use crate::simd::dispatch;

/// About how many query rows share each read of a partition.
const ROWS_PER_TILE: usize = 48;

/// How attention scores are computed and masked.
#[derive(Clone, Copy, Debug)]
pub struct AttentionParams {
    /// The factor of `query · key`.
    pub scale: f32,
    /// The sliding window: a token sees this many positions back, its own included.
    pub window: Option<usize>,
    /// Replaces each score with `cap × tanh(score / cap)`.
    pub soft_cap: Option<f32>,
}

impl AttentionParams {
    /// Plain scaled dot-product attention: a scale of `1 / √head_dim`, with no window and no soft cap.
    pub fn for_head_dim(head_dim: usize) -> Self {
        Self { scale: (head_dim as f32).sqrt().recip(), window: None, soft_cap: None }
    }
}

/// Some tokens of one span, with the query heads that share one key-value head.
struct Tile<'a> {
    span: AttentionSpan<'a>,
    /// One past the last position that any of the tile's tokens sees.
    end: usize,
    kv_head: usize,
    /// The index of the tile's first token in the batch.
    first_token: usize,
    /// The partitions that any of the tile's tokens sees.
    partitions: Range<usize>,
}

/// The inputs of one call of [`Cpu::paged_attention`].
struct Attention<'a> {
    cpu: &'a Cpu,
    cache: &'a PagedKvCache,
    queries: &'a [f32],
    /// The number of query heads for each KV head.
    group: usize,
    scale: f32,
    window: usize,
    soft_cap: Option<f32>,
    sinks: Option<&'a [f32]>,
}

impl Cpu {
    /// Attention from `queries`, which are `[tokens, query heads, head_dim]` for the spans' tokens in order.
    /// The result has the same shape. The spans' keys and values must already be in the cache.
    ///
    /// `sinks` has a logit for each query head, which joins the softmax's denominator but has no value.
    pub fn paged_attention(
        &self,
        cache: &PagedKvCache,
        spans: &[AttentionSpan],
        queries: &[f32],
        AttentionParams { scale, window, soft_cap }: AttentionParams,
        sinks: Option<&[f32]>,
    ) -> Vec<f32> {
        let tokens: usize = spans.iter().map(|span| span.len).sum();
        let group = queries.len() / (tokens * cache.kv_heads * cache.head_dim);
        assert_eq!(queries.len(), tokens * cache.kv_heads * group * cache.head_dim);
        let attention = Attention {
            cpu: self,
            cache,
            queries,
            group,
            scale,
            window: window.unwrap_or(usize::MAX),
            soft_cap,
            sinks,
        };
        let tiles = attention.tiles(spans);
        let mut output = vec![0.0; queries.len()];
        if tiles.len() < 4 * self.pool.threads() {
            attention.run_by_partition(&tiles, &SharedSlice::new(&mut output));
        } else {
            attention.run_by_tile(&tiles, &SharedSlice::new(&mut output));
        }
        output
    }
}

impl Attention<'_> {
    fn tiles<'s>(&self, spans: &[AttentionSpan<'s>]) -> Vec<Tile<'s>> {
        let tokens_per_tile = ROWS_PER_TILE.div_ceil(self.group);
        let mut tiles = Vec::new();
        for kv_head in 0..self.cache.kv_heads {
            let mut first_token = 0;
            for span in spans {
                for offset in (0..span.len).step_by(tokens_per_tile) {
                    let start = span.start + offset;
                    let len = tokens_per_tile.min(span.len - offset);
                    let end = (start + len).saturating_add(span.lookahead).min(span.start + span.len);
                    let partitions = (start + 1).saturating_sub(self.window) / PARTITION_SIZE
                        ..end.div_ceil(PARTITION_SIZE);
                    tiles.push(Tile {
                        span: AttentionSpan { start, len, ..*span },
                        end,
                        kv_head,
                        first_token,
                        partitions,
                    });
                    first_token += len;
                }
            }
        }
        tiles
    }

    /// Runs each tile as one task, which suits prefill and large batches.
    fn run_by_tile(&self, tiles: &[Tile], output: &SharedSlice<f32>) {
        self.cpu.pool.run(tiles.len(), &|index| {
            let tile = &tiles[index];
            let queries = self.scaled_queries(tile);
            let mut total = self.empty_state(tile);
            let mut partial = self.empty_state(tile);
            for partition in tile.partitions.clone() {
                self.attend_to_partition(tile, &queries, partition, &mut partial);
                self.merge(&mut total, &partial);
            }
            // SAFETY: the pool runs each index once, so no other thread finishes this tile, and every other
            // call of `finish` on `output` is for another tile from the same call of `tiles`.
            unsafe { self.finish(tile, &mut total, output) };
        });
    }

    /// Runs each partition of each tile as one task, as flash-decoding does. This keeps the threads busy when
    /// there are few tiles, as when one sequence decodes.
    fn run_by_partition(&self, tiles: &[Tile], output: &SharedSlice<f32>) {
        struct Task<'a> {
            tile: &'a Tile<'a>,
            queries: &'a [f32],
            partition: usize,
            states: Vec<f32>,
        }
        let queries: Vec<_> = tiles.iter().map(|tile| self.scaled_queries(tile)).collect();
        let mut tasks = Vec::new();
        for (tile, queries) in tiles.iter().zip(&queries) {
            for partition in tile.partitions.clone() {
                tasks.push(Task { tile, queries, partition, states: self.empty_state(tile) });
            }
        }
        self.cpu.pool.for_each(&mut tasks, |task| {
            self.attend_to_partition(task.tile, task.queries, task.partition, &mut task.states);
        });
        let mut finished = tasks.iter();
        for tile in tiles {
            let mut total = self.empty_state(tile);
            for task in finished.by_ref().take(tile.partitions.len()) {
                self.merge(&mut total, &task.states);
            }
            // SAFETY: the pool's job has ended, so only this thread uses `output`. It finishes one tile at a
            // time, and `finish` keeps no part of `output` after it returns.
            unsafe { self.finish(tile, &mut total, output) };
        }
    }

    /// The start and length of a token's query heads for this tile, both in the queries and in the output.
    fn query_range(&self, tile: &Tile, token: usize) -> (usize, usize) {
        let len = self.group * self.cache.head_dim;
        (((tile.first_token + token) * self.cache.kv_heads + tile.kv_head) * len, len)
    }

    /// Copies the tile's query rows together, multiplied by the scale.
    fn scaled_queries(&self, tile: &Tile) -> Vec<f32> {
        let mut rows = Vec::with_capacity(tile.span.len * self.group * self.cache.head_dim);
        for token in 0..tile.span.len {
            let (start, len) = self.query_range(tile, token);
            rows.extend(self.queries[start..start + len].iter().map(|query| query * self.scale));
        }
        if self.cache.is_rotated() { self.rotated(&rows) } else { rows }
    }

    /// Pads and rotates query rows as the cache's keys were.
    fn rotated(&self, rows: &[f32]) -> Vec<f32> {
        let head_dim = self.cache.head_dim;
        let width = head_dim.next_multiple_of(PANEL);
        let mut rotated = vec![0.0; rows.len() / head_dim * width];
        dispatch!(self.cpu.isa, |_s| for (padded, row) in
            rotated.chunks_exact_mut(width).zip(rows.chunks_exact(head_dim))
        {
            padded[..head_dim].copy_from_slice(row);
            rotate(padded);
        });
        rotated
    }

    /// The length of one row's softmax state, whose weighted sum of values is padded to whole vectors.
    fn state_len(&self) -> usize {
        2 + self.cache.head_dim.next_multiple_of(PANEL)
    }

    fn empty_state(&self, tile: &Tile) -> Vec<f32> {
        vec![0.0; tile.span.len * self.group * self.state_len()]
    }

    fn attend_to_partition(&self, tile: &Tile, rows: &[f32], partition: usize, states: &mut [f32]) {
        let queries = Queries {
            rows,
            span: tile.span,
            end: tile.end,
            kv_head: tile.kv_head,
            group: self.group,
            window: self.window,
            soft_cap: self.soft_cap,
        };
        with_block_element!(self.cache.kind, |E| {
            dispatch!(self.cpu.isa, |s| queries.attend::<_, E>(s, self.cache, partition, states))
        });
    }

    /// Runs [`merge`] with this processor's vectors.
    fn merge(&self, totals: &mut [f32], partials: &[f32]) {
        dispatch!(self.cpu.isa, |_s| merge(totals, partials, self.state_len()));
    }

    /// Normalizes a tile's merged softmax states, and writes them to the tile's part of `output`.
    ///
    /// # Safety
    ///
    /// While this runs, nothing else may use `output` except calls of `finish` for other tiles from the same
    /// call of [`tiles`](Self::tiles).
    unsafe fn finish(&self, tile: &Tile, totals: &mut [f32], output: &SharedSlice<f32>) {
        if self.cache.is_rotated() {
            dispatch!(self.cpu.isa, |_s| for total in totals.chunks_exact_mut(self.state_len()) {
                rotate_back(&mut total[2..]);
            });
        }
        let mut totals = totals.chunks_exact(self.state_len());
        for token in 0..tile.span.len {
            let (start, len) = self.query_range(tile, token);
            // SAFETY: this range is the output of one token for one KV head, and `tiles` puts each such pair
            // in exactly one tile. The caller guarantees that only other tiles are being finished, and the
            // part taken in the previous iteration is no longer alive.
            let heads = unsafe { output.part(start, len) };
            for (index, (head, total)) in
                heads.chunks_exact_mut(self.cache.head_dim).zip(&mut totals).enumerate()
            {
                let sink_weight = self
                    .sinks
                    .map_or(0.0, |sinks| (sinks[tile.kv_head * self.group + index] - total[0]).exp());
                let inverse = 1.0 / (total[1] + sink_weight);
                for (out, value) in head.iter_mut().zip(&total[2..]) {
                    *out = value * inverse;
                }
            }
        }
    }
}

/// Folds one partition's softmax states into those of the earlier partitions, rescaling whichever has the
/// lower maximum. Each state has `state_len` floats.
#[inline(always)]
fn merge(totals: &mut [f32], partials: &[f32], state_len: usize) {
    for (total, partial) in totals.chunks_exact_mut(state_len).zip(partials.chunks_exact(state_len)) {
        // A sum of zero marks a state that has seen no position.
        if partial[1] == 0.0 {
            continue;
        }
        if total[1] == 0.0 {
            total.copy_from_slice(partial);
            continue;
        }
        let rescale = (-(total[0] - partial[0]).abs()).exp();
        let (total_factor, partial_factor) =
            if total[0] >= partial[0] { (1.0, rescale) } else { (rescale, 1.0) };
        total[0] = total[0].max(partial[0]);
        for (total, partial) in total[1..].iter_mut().zip(&partial[1..]) {
            *total = *total * total_factor + partial * partial_factor;
        }
    }
}
