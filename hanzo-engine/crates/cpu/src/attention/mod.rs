//! Attention over a paged cache, causal or not, with grouped queries and sliding windows.
//!
//! The context is cut into segments at fixed absolute positions. Each gives a softmax of its own, and
//! those are merged in order. Prefill and decode share that one formula, so they agree to the bit.

mod elements;
mod latent;
mod pages;
mod segment;

use std::ops::Range;

pub use elements::CacheType;
use elements::with_element;
use hanzo_engine_types::AttentionSpan;
pub use latent::PagedLatentCache;
pub use pages::PagedKvCache;
use segment::{Queries, SEGMENT};

use crate::Cpu;
use crate::buffer::SharedSlice;
use crate::float::PANEL;
use crate::simd::dispatch;

/// About how many query rows share each read of a segment.
const ROWS_PER_TILE: usize = 48;

/// How a query and a key make a score.
#[derive(Clone, Copy, Debug)]
pub struct AttentionParams {
    /// The factor of their product.
    pub scale: f32,
    /// A token sees back over this many positions, its own included.
    pub window: Option<usize>,
    /// Squeezes the scores to within this of zero.
    pub soft_cap: Option<f32>,
}

impl AttentionParams {
    /// That of plain attention with heads of this size.
    pub fn for_head_dim(dim: usize) -> Self {
        Self { scale: (dim as f32).sqrt().recip(), window: None, soft_cap: None }
    }
}

/// Some tokens of one span, with the query heads that share one key-value head.
struct Tile<'a> {
    span: AttentionSpan<'a>,
    /// The position after the last that any of them sees.
    end: usize,
    head: usize,
    /// Where the first token is among those of all the spans.
    first_token: usize,
    segments: Range<usize>,
}

/// One call's inputs.
struct Attention<'a> {
    cpu: &'a Cpu,
    cache: &'a PagedKvCache,
    queries: &'a [f32],
    /// Query heads for each key-value head.
    group: usize,
    scale: f32,
    window: usize,
    soft_cap: Option<f32>,
    sinks: Option<&'a [f32]>,
}

impl Cpu {
    /// Attends from `queries`, a row for each of the spans' tokens, to keys and values already written.
    ///
    /// `sinks` has, for each query head, the score of a position that has no value.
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
            attention.run_by_segment(&tiles, &SharedSlice::new(&mut output));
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
        for head in 0..self.cache.kv_heads {
            let mut first_token = 0;
            for span in spans {
                for offset in (0..span.len).step_by(tokens_per_tile) {
                    let (start, len) = (span.start + offset, tokens_per_tile.min(span.len - offset));
                    let end = (start + len).saturating_add(span.lookahead).min(span.start + span.len);
                    let segments = (start + 1).saturating_sub(self.window) / SEGMENT..end.div_ceil(SEGMENT);
                    tiles.push(Tile {
                        span: AttentionSpan { start, len, ..*span },
                        end,
                        head,
                        first_token,
                        segments,
                    });
                    first_token += len;
                }
            }
        }
        tiles
    }

    fn run_by_tile(&self, tiles: &[Tile], output: &SharedSlice<f32>) {
        self.cpu.pool.run(tiles.len(), &|index| {
            let tile = &tiles[index];
            let queries = self.gather(tile);
            let (mut total, mut partial) = (self.empty_state(tile), self.empty_state(tile));
            for segment in tile.segments.clone() {
                self.attend_to_segment(tile, &queries, segment, &mut partial);
                merge(&mut total, &partial, self.state_len());
            }
            // SAFETY: each tile is one task.
            unsafe { self.finish(tile, &total, output) };
        });
    }

    /// With few tiles, as when one stream decodes, the threads share out the context instead.
    fn run_by_segment(&self, tiles: &[Tile], output: &SharedSlice<f32>) {
        let queries: Vec<_> = tiles.iter().map(|tile| self.gather(tile)).collect();
        let mut tasks = Vec::new();
        for (tile, queries) in tiles.iter().zip(&queries) {
            tasks.extend(
                tile.segments.clone().map(|segment| (tile, queries, segment, self.empty_state(tile))),
            );
        }
        self.cpu.pool.for_chunks(&mut tasks, 1, |_, task| {
            let (tile, queries, segment, partial) = &mut task[0];
            self.attend_to_segment(tile, queries, *segment, partial);
        });
        let mut partials = tasks.iter().map(|(.., partial)| partial);
        for tile in tiles {
            let mut total = self.empty_state(tile);
            partials
                .by_ref()
                .take(tile.segments.len())
                .for_each(|partial| merge(&mut total, partial, self.state_len()));
            // SAFETY: only this thread writes, one tile at a time.
            unsafe { self.finish(tile, &total, output) };
        }
    }

    /// Where a token's heads for this tile are, in the queries and in the output.
    fn place(&self, tile: &Tile, token: usize) -> (usize, usize) {
        let len = self.group * self.cache.head_dim;
        (((tile.first_token + token) * self.cache.kv_heads + tile.head) * len, len)
    }

    fn gather(&self, tile: &Tile) -> Vec<f32> {
        let mut rows = Vec::with_capacity(tile.span.len * self.group * self.cache.head_dim);
        for token in 0..tile.span.len {
            let (start, len) = self.place(tile, token);
            rows.extend(self.queries[start..start + len].iter().map(|query| query * self.scale));
        }
        rows
    }

    /// The floats of a query row's softmax state: its largest score, its sum of weights, then its
    /// weighted sum of values.
    fn state_len(&self) -> usize {
        2 + self.cache.head_dim.next_multiple_of(PANEL)
    }

    fn empty_state(&self, tile: &Tile) -> Vec<f32> {
        vec![0.0; tile.span.len * self.group * self.state_len()]
    }

    fn attend_to_segment(&self, tile: &Tile, rows: &[f32], segment: usize, states: &mut [f32]) {
        let queries = Queries {
            rows,
            span: tile.span,
            end: tile.end,
            head: tile.head,
            group: self.group,
            window: self.window,
            soft_cap: self.soft_cap,
        };
        with_element!(self.cache.kind, |E| {
            dispatch!(self.cpu.isa, |s| queries.attend::<_, E>(s, self.cache, segment, states))
        });
    }

    /// # Safety
    /// No other thread may be finishing the same tile.
    unsafe fn finish(&self, tile: &Tile, totals: &[f32], output: &SharedSlice<f32>) {
        let mut totals = totals.chunks_exact(self.state_len());
        for token in 0..tile.span.len {
            let (start, len) = self.place(tile, token);
            // SAFETY: each token and key-value head belongs to one tile, which the caller has to itself.
            let heads = unsafe { output.part(start, len) };
            for (index, (head, total)) in
                heads.chunks_exact_mut(self.cache.head_dim).zip(&mut totals).enumerate()
            {
                let sunk =
                    self.sinks.map_or(0.0, |sinks| (sinks[tile.head * self.group + index] - total[0]).exp());
                let inverse = 1.0 / (total[1] + sunk);
                for (out, value) in head.iter_mut().zip(&total[2..]) {
                    *out = value * inverse;
                }
            }
        }
    }
}

/// Adds the softmax states of one segment to those of the earlier ones. Each has `len` floats.
fn merge(totals: &mut [f32], partials: &[f32], len: usize) {
    for (total, partial) in totals.chunks_exact_mut(len).zip(partials.chunks_exact(len)) {
        // A sum of zero marks a state that has seen no position.
        if partial[1] == 0.0 {
            continue;
        }
        if total[1] == 0.0 {
            total.copy_from_slice(partial);
            continue;
        }
        let shrink = (-(total[0] - partial[0]).abs()).exp();
        let (old, new) = if total[0] >= partial[0] { (1.0, shrink) } else { (shrink, 1.0) };
        total[0] = total[0].max(partial[0]);
        for (total, partial) in total[1..].iter_mut().zip(&partial[1..]) {
            *total = *total * old + partial * new;
        }
    }
}
