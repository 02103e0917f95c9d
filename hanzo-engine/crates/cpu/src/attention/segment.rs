//! The softmax of some query rows over one segment of the context.

use std::ops::Range;

use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::PagedKvCache;
use super::elements::CacheElement;
use crate::Activation;
use crate::float::{MAX_TILE_PANELS, MAX_TILE_ROWS, PANEL, accumulate, tile_panels, tile_rows, with_count};
use crate::simd::{Simd, enable};

/// Positions in a segment.
pub(super) const SEGMENT: usize = 256;
const PAGES: usize = SEGMENT / KV_BLOCK_SIZE;
const KEYS: usize = 0;
const VALUES: usize = 1;

/// Scaled queries: for each of the span's tokens, a row for each of `group` heads.
pub(super) struct Queries<'a> {
    pub rows: &'a [f32],
    pub span: AttentionSpan<'a>,
    /// The position after the last that any row sees.
    pub end: usize,
    pub head: usize,
    pub group: usize,
    pub window: usize,
    pub soft_cap: Option<f32>,
}

/// One head's part of each page of a segment, and of the segment after it. Those that are not in use are empty.
type Pages<'a, E> = [&'a [[E; PANEL]]; 2 * PAGES];

impl Queries<'_> {
    /// Writes each row's softmax state, whose sum is zero if the row sees nothing of this segment.
    #[inline(always)]
    pub fn attend<S: Simd, E: CacheElement>(
        &self,
        s: S,
        cache: &PagedKvCache,
        segment: usize,
        states: &mut [f32],
    ) {
        let mut pages: Pages<E> = [&[]; 2 * PAGES];
        let in_use = &self.span.block_table[segment * PAGES..self.end.div_ceil(KV_BLOCK_SIZE)];
        for (rows, &page) in pages.iter_mut().zip(in_use) {
            *rows = cache.head(page, self.head);
        }
        let (dim, rows) = (cache.head_dim, self.span.len * self.group);
        let state_len = states.len() / rows;
        let mut scores = [[0.0; SEGMENT]; MAX_TILE_ROWS];
        for first in (0..rows).step_by(tile_rows::<S>()) {
            with_count!(tile_rows::<S>().min(rows - first), N <= tile_rows::<S>() => {
                let mut visible = [const { 0..0 }; N];
                for row in 0..N {
                    visible[row] = self.visible(first + row, segment);
                }
                let queries = &self.rows[first * dim..][..N * dim];
                let states = &mut states[first * state_len..][..N * state_len];
                enable!(s, attend_rows(s, &pages, queries, &visible, self.soft_cap, &mut scores, states));
            });
        }
    }

    /// The positions that a row sees, counted from the start of the segment.
    #[inline(always)]
    fn visible(&self, row: usize, segment: usize) -> Range<usize> {
        let next = self.span.start + row / self.group + 1;
        let within = |position: usize| position.saturating_sub(segment * SEGMENT).min(SEGMENT);
        within(next.saturating_sub(self.window))
            ..within(next.saturating_add(self.span.lookahead).min(self.end))
    }
}

/// Rows share the positions that any of them sees. Those that a row does not see get a weight of exactly
/// zero, which leaves its sums as they would be alone.
#[inline(always)]
fn attend_rows<S: Simd, E: CacheElement, const N: usize>(
    s: S,
    pages: &Pages<E>,
    queries: &[f32],
    visible: &[Range<usize>; N],
    soft_cap: Option<f32>,
    scores: &mut [[f32; SEGMENT]; MAX_TILE_ROWS],
    states: &mut [f32],
) {
    let (dim, state_len) = (queries.len() / N, states.len() / N);
    let end = visible[N - 1].end;
    let page_range = visible[0].start / KV_BLOCK_SIZE..end.div_ceil(KV_BLOCK_SIZE);

    // Few rows means decoding, where the cache comes from memory. To keep the memory busy, reading keys fetches their
    // values, and reading values fetches the next segment's keys.
    let prefetches = N < tile_rows::<S>();
    let to_values = prefetches.then_some(dim * size_of::<[E; PANEL]>());

    // A last page or panel that has no partner is computed twice.
    for first in page_range.clone().step_by(tile_panels::<S>()) {
        let pair = [first, (first + 1).min(page_range.end - 1)];
        let mut sums = [[s.splat(0.0); N]; MAX_TILE_PANELS];
        accumulate(s, &mut sums, [&pages[pair[0]][..dim], &pages[pair[1]][..dim]], (queries, dim), to_values);
        for panel in 0..tile_panels::<S>() {
            for row in 0..N {
                let products = scaled(s, sums[panel][row], pages[pair[panel]], KEYS);
                scores[row].as_chunks_mut().0[pair[panel]] = s.store(products);
            }
        }
    }

    let shared = page_range.start * KV_BLOCK_SIZE..page_range.end * KV_BLOCK_SIZE;
    for row in 0..N {
        let (scores, visible) = (&mut scores[row], &visible[row]);
        if visible.is_empty() {
            scores.fill(0.0);
            states[row * state_len + 1] = 0.0;
            continue;
        }
        if let Some(cap) = soft_cap {
            squeeze(s, &mut scores[shared.clone()], cap);
        }
        scores[shared.start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..shared.end].fill(f32::NEG_INFINITY);
        (states[row * state_len], states[row * state_len + 1]) = softmax(s, &mut scores[shared.clone()]);
        for page in page_range.clone().filter(|_| E::IS_SCALED) {
            let weights = &mut scores.as_chunks_mut().0[page];
            *weights = s.store(scaled(s, s.load(weights), pages[page], VALUES));
        }
    }

    for first in (0..dim).step_by(tile_panels::<S>() * PANEL) {
        let pair = [first, if first + PANEL < dim { first + PANEL } else { first }];
        let mut sums = [[s.splat(0.0); N]; MAX_TILE_PANELS];
        for page in page_range.clone() {
            let weights = (&scores.as_flattened()[page * KV_BLOCK_SIZE..], SEGMENT);
            let (a, b) = (&pages[page][dim + pair[0]..], &pages[page][dim + pair[1]..]);
            let next = if pages[page + PAGES].is_empty() { pages[page] } else { pages[page + PAGES] };
            let to_keys =
                prefetches.then_some(next.as_ptr().addr().wrapping_sub(pages[page][dim..].as_ptr().addr()));
            // Slots past the end hold whatever the page's last owner left.
            match end - page * KV_BLOCK_SIZE {
                KV_BLOCK_SIZE.. => accumulate(s, &mut sums, [&a[..KV_BLOCK_SIZE], b], weights, to_keys),
                filled => accumulate(s, &mut sums, [&a[..filled], b], weights, None),
            }
        }
        for panel in 0..tile_panels::<S>() {
            for row in 0..N {
                states[row * state_len + 2 + pair[panel]..][..PANEL]
                    .copy_from_slice(&s.store(sums[panel][row]));
            }
        }
    }
}

/// A value for each of a page's positions, times the scales of their keys or their values, if the type has any.
#[inline(always)]
fn scaled<S: Simd, E: CacheElement>(s: S, values: S::Float, page: &[[E; PANEL]], side: usize) -> S::Float {
    if !E::IS_SCALED {
        return values;
    }
    s.mul(values, s.load(&bytemuck::cast_slice(&page[page.len() - E::SCALE_ROWS..])[side]))
}

/// Out of line, since few models need it.
fn squeeze<S: Simd>(s: S, scores: &mut [f32], cap: f32) {
    enable!(
        s,
        for vector in scores.as_chunks_mut().0 {
            *vector = s.store(
                s.mul(Activation::Tanh.apply(s, s.mul(s.load(vector), s.splat(1.0 / cap))), s.splat(cap)),
            );
        }
    );
}

/// Replaces scores with `exp(score − max)`, and returns the max and their sum.
#[inline(always)]
pub(super) fn softmax<S: Simd>(s: S, scores: &mut [f32]) -> (f32, f32) {
    let vectors = scores.as_chunks_mut().0;
    let mut max = s.splat(f32::NEG_INFINITY);
    for vector in vectors.iter() {
        max = s.max(max, s.load(vector));
    }
    let max = s.largest(max);
    let mut sum = s.splat(0.0);
    for vector in vectors {
        let weights = s.exp(s.sub(s.load(vector), s.splat(max)));
        *vector = s.store(weights);
        sum = s.add(sum, weights);
    }
    (max, s.sum(sum))
}
