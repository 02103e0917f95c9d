//! The inner kernel of paged attention: a tile of queries against one partition of the context.
//!
//! A few rows at a time go through three passes: `Q Kᵀ` into a small buffer of scores, a masked softmax in
//! place, and `P V`. The first and last are the float microkernel, run on the cache's own layout.

use std::ops::Range;

use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::PagedKvCache;
use super::elements::BlockElement;
use crate::Activation;
use crate::microkernel::{
    MAX_TILE_PANELS, MAX_TILE_ROWS, PANEL, accumulate, tile_panels, tile_rows, with_count,
};
use crate::simd::{Simd, enable};

/// The number of positions in a partition. Changing it changes the rounding of every result.
pub(super) const PARTITION_SIZE: usize = 256;
/// The number of KV blocks in a partition.
const BLOCKS: usize = PARTITION_SIZE / KV_BLOCK_SIZE;

/// A tile of queries, already multiplied by the scale.
pub(super) struct Queries<'a> {
    /// `[span.len, group, head_dim]`, with heads padded and rotated if the cache's are.
    pub rows: &'a [f32],
    pub span: AttentionSpan<'a>,
    /// One past the last position that any row sees.
    pub end: usize,
    pub kv_head: usize,
    /// The number of query heads for each KV head.
    pub group: usize,
    pub window: usize,
    pub soft_cap: Option<f32>,
}

/// One KV head's part of each block of a partition, and of the next partition for prefetching. Blocks past
/// the end of the context are empty.
type Blocks<'a, E> = [&'a [[E; PANEL]]; 2 * BLOCKS];

impl Queries<'_> {
    /// Writes each row's softmax state. Its sum of weights is zero if the row sees nothing of this partition.
    #[inline(always)]
    pub fn attend<S: Simd, E: BlockElement>(
        &self,
        s: S,
        cache: &PagedKvCache,
        partition: usize,
        states: &mut [f32],
    ) {
        let mut blocks: Blocks<E> = [&[]; 2 * BLOCKS];
        let in_use = &self.span.block_table[partition * BLOCKS..self.end.div_ceil(KV_BLOCK_SIZE)];
        for (rows, &block) in blocks.iter_mut().zip(in_use) {
            *rows = cache.head_rows(block, self.kv_head);
        }
        let rows = self.span.len * self.group;
        let head_dim = self.rows.len() / rows;
        let state_len = states.len() / rows;
        let mut scores = [[0.0; PARTITION_SIZE]; MAX_TILE_ROWS];
        for first in (0..rows).step_by(tile_rows::<S>()) {
            with_count!(tile_rows::<S>().min(rows - first), N <= tile_rows::<S>() => {
                let mut visible = [const { 0..0 }; N];
                for row in 0..N {
                    visible[row] = self.visible(first + row, partition);
                }
                let queries = &self.rows[first * head_dim..][..N * head_dim];
                let states = &mut states[first * state_len..][..N * state_len];
                enable!(s, attend_rows(s, &blocks, queries, &visible, self.soft_cap, &mut scores, states));
            });
        }
    }

    /// The positions that a row sees, counted from the start of the partition.
    #[inline(always)]
    fn visible(&self, row: usize, partition: usize) -> Range<usize> {
        let next = self.span.start + row / self.group + 1;
        let within =
            |position: usize| position.saturating_sub(partition * PARTITION_SIZE).min(PARTITION_SIZE);
        within(next.saturating_sub(self.window))
            ..within(next.saturating_add(self.span.lookahead).min(self.end))
    }
}

/// The softmax states of `N` consecutive rows.
///
/// Every row is multiplied with all the positions that any of them sees. A position that a row does not see
/// gets a weight of exactly zero, which leaves the row's sums as they would be if it were alone.
#[inline(always)]
fn attend_rows<S: Simd, E: BlockElement, const N: usize>(
    s: S,
    blocks: &Blocks<E>,
    queries: &[f32],
    visible: &[Range<usize>; N],
    soft_cap: Option<f32>,
    scores: &mut [[f32; PARTITION_SIZE]; MAX_TILE_ROWS],
    states: &mut [f32],
) {
    let (head_dim, state_len) = (queries.len() / N, states.len() / N);
    let key_rows = head_dim / E::INPUTS;
    let end = visible[N - 1].end;
    let block_range = visible[0].start / KV_BLOCK_SIZE..end.div_ceil(KV_BLOCK_SIZE);

    // Few rows means decoding, where the cache comes from memory. To keep the memory busy, reading keys
    // prefetches their values, and reading values prefetches the next partition's keys.
    let prefetches = N < tile_rows::<S>();
    let to_values = prefetches.then_some(key_rows * size_of::<[E; PANEL]>());

    // Scores: `Q Kᵀ`. Blocks are taken in pairs, and a last block that has no partner is computed twice.
    for first in block_range.clone().step_by(tile_panels::<S>()) {
        let pair = [first, (first + 1).min(block_range.end - 1)];
        let mut sums = [[s.splat(0.0); N]; MAX_TILE_PANELS];
        accumulate(
            s,
            &mut sums,
            [&blocks[pair[0]][..key_rows], &blocks[pair[1]][..key_rows]],
            (queries, head_dim),
            to_values,
        );
        for panel in 0..tile_panels::<S>() {
            if E::HAS_SCALES {
                E::scale_scores(s, &mut sums[panel], queries, blocks[pair[panel]]);
                if prefetches {
                    prefetch_scales(s, blocks[pair[panel] + BLOCKS], head_dim);
                }
            }
            for row in 0..N {
                scores[row].as_chunks_mut().0[pair[panel]] = s.store(sums[panel][row]);
            }
        }
    }

    // Weights: the soft cap, the mask and the softmax. The values' scales, if any, are folded into the
    // weights.
    let computed = block_range.start * KV_BLOCK_SIZE..block_range.end * KV_BLOCK_SIZE;
    for row in 0..N {
        let (scores, visible) = (&mut scores[row], &visible[row]);
        if visible.is_empty() {
            scores.fill(0.0);
            states[row * state_len + 1] = 0.0;
            continue;
        }
        if let Some(cap) = soft_cap {
            apply_soft_cap(s, &mut scores[computed.clone()], cap);
        }
        scores[computed.start..visible.start].fill(f32::NEG_INFINITY);
        scores[visible.end..computed.end].fill(f32::NEG_INFINITY);
        (states[row * state_len], states[row * state_len + 1]) = softmax(s, &mut scores[computed.clone()]);
        if E::HAS_SCALES {
            for block in block_range.clone() {
                let weights = &mut scores.as_chunks_mut().0[block];
                *weights = s.store(s.mul(s.load(weights), E::value_scales(s, blocks[block])));
            }
            // The scales past the end are stale, and perhaps NaN.
            scores[end..computed.end].fill(0.0);
        }
    }

    // Weighted sums: `P V`. Panels of dimensions are taken in pairs too.
    for first in (0..head_dim).step_by(tile_panels::<S>() * PANEL) {
        let pair = [first, if first + PANEL < head_dim { first + PANEL } else { first }];
        let mut sums = [[s.splat(0.0); N]; MAX_TILE_PANELS];
        for block in block_range.clone() {
            let weights = (&scores.as_flattened()[block * KV_BLOCK_SIZE..], PARTITION_SIZE);
            let values = &blocks[block][key_rows..];
            let (a, b) = (&values[pair[0] / E::INPUTS..], &values[pair[1] / E::INPUTS..]);
            let next = if blocks[block + BLOCKS].is_empty() { blocks[block] } else { blocks[block + BLOCKS] };
            let to_keys = prefetches.then_some(next.as_ptr().addr().wrapping_sub(values.as_ptr().addr()));
            // Slots past the end hold whatever the block's last owner left, perhaps NaN, so they are skipped
            // rather than given a weight of zero. Codes that share an element cannot be skipped, and are finite.
            let filled = end - block * KV_BLOCK_SIZE;
            if filled >= KV_BLOCK_SIZE || E::INPUTS > 1 {
                accumulate(s, &mut sums, [&a[..KV_BLOCK_SIZE / E::INPUTS], b], weights, to_keys);
            } else {
                accumulate(s, &mut sums, [&a[..filled], b], weights, None);
            }
        }
        for panel in 0..tile_panels::<S>() {
            for row in 0..N {
                states[row * state_len + 2 + pair[panel]..][..PANEL]
                    .copy_from_slice(&s.store(s.mul(sums[panel][row], s.splat(E::VALUE_UNIT))));
            }
        }
    }
}

/// Prefetches what follows the keys and the values in a block, which may be empty.
#[inline(always)]
fn prefetch_scales<S: Simd, E: BlockElement>(s: S, block: &[[E; PANEL]], head_dim: usize) {
    const CACHE_LINE: usize = 64;
    let first = (head_dim + head_dim.next_multiple_of(PANEL)) / E::INPUTS;
    for row in (first..block.len()).step_by(CACHE_LINE / size_of::<[E; PANEL]>()) {
        s.prefetch(block[row].as_ptr().cast());
    }
}

/// Replaces scores with `cap × tanh(score / cap)`. It is not inlined, since few models need it.
fn apply_soft_cap<S: Simd>(s: S, scores: &mut [f32], cap: f32) {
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
