//! Attention to a cache that has one row for each position. That row is the key of every head, and its start is
//! their value.
//!
//! Each token has its own list of rows, so sparse attention is only a shorter list. A list is cut into segments
//! whose softmaxes are merged in order, whatever else is in the call.

use std::io;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use super::elements::{CacheElement, CacheType, with_element};
use super::merge;
use super::pages::{SLAB_BYTES, narrowed};
use super::segment::{SEGMENT, softmax};
use crate::Cpu;
use crate::buffer::{Buffer, EntryStorage};
use crate::rowwise::byte_scale;
use crate::simd::{LANES, Simd, dispatch};

const MAX_TILE: usize = 4;

/// One layer's rows. Each is whole vectors, and in a scaled type one more, which starts with its scale.
pub struct PagedLatentCache {
    kind: CacheType,
    width: usize,
    row_bytes: usize,
    rows_per_slab: usize,
    slabs: Vec<Buffer>,
}

impl EntryStorage for PagedLatentCache {
    fn entry_bytes(&self) -> usize {
        KV_BLOCK_SIZE * self.row_bytes
    }

    fn grow(&mut self, pages: usize) -> io::Result<()> {
        while self.slabs.len() * self.rows_per_slab < pages * KV_BLOCK_SIZE {
            self.slabs.push(Buffer::new(self.rows_per_slab * self.row_bytes)?);
        }
        Ok(())
    }

    fn for_each_part(&mut self, page: u32, mut visit: impl FnMut(&mut [u8])) {
        for row in page * KV_BLOCK_SIZE as u32..(page + 1) * KV_BLOCK_SIZE as u32 {
            let (slab, bytes) = self.locate(row);
            visit(&mut self.slabs[slab].as_mut_slice()[bytes]);
        }
    }
}

impl PagedLatentCache {
    /// An empty cache of rows of `width`.
    pub fn new(kind: CacheType, width: usize) -> Self {
        let row_bytes = (width.div_ceil(LANES) + with_element!(kind, |E| usize::from(E::IS_SCALED)))
            * LANES
            * kind.bytes();
        Self {
            kind,
            width,
            row_bytes,
            rows_per_slab: SLAB_BYTES.div_ceil(row_bytes).next_power_of_two(),
            slabs: Vec::new(),
        }
    }

    fn locate(&self, row: u32) -> (usize, Range<usize>) {
        let start = (row as usize & (self.rows_per_slab - 1)) * self.row_bytes;
        (row as usize >> self.rows_per_slab.ilog2(), start..start + self.row_bytes)
    }

    /// Each row's vectors and its scale.
    fn read<E: CacheElement>(&self, rows: &[u32]) -> Vec<Row<'_, E>> {
        let row = |&row: &u32| {
            let (slab, bytes) = self.locate(row);
            let row = cast_slice::<u8, [E; LANES]>(&self.slabs[slab].as_slice()[bytes]);
            let (vectors, rest) = row.split_at(self.width.div_ceil(LANES));
            (vectors, rest.first().map_or(1.0, |last| pod_read_unaligned(&bytes_of(last)[..4])))
        };
        rows.iter().map(row).collect()
    }

    /// A token's queries, each in whole vectors.
    fn padded(&self, queries: &[f32], scale: f32) -> Vec<[f32; LANES]> {
        let vectors = queries.chunks(self.width).flat_map(|head| head.chunks(LANES));
        vectors.map(|values| crate::rowwise::padded(values, 0.0).map(|value| value * scale)).collect()
    }
}

type Row<'a, E> = (&'a [[E; LANES]], f32);

impl Cpu {
    /// Stores each row of `values` as the row of the cache that has its place in `rows`.
    pub fn write_latents(&self, cache: &mut PagedLatentCache, rows: &[u32], values: &[f32]) {
        for (&row, values) in rows.iter().zip(values.chunks_exact(cache.width)) {
            let (slab, bytes) = cache.locate(row);
            let bytes = &mut cache.slabs[slab].as_mut_slice::<u8>()[bytes];
            with_element!(cache.kind, |E| dispatch!(self.isa, |s| {
                let (scale, inverse) = if E::IS_SCALED { byte_scale(values) } else { (1.0, 1.0) };
                let (vectors, rest) =
                    cast_slice_mut::<_, [E; LANES]>(bytes).split_at_mut(values.len().div_ceil(LANES));
                for at in 0..vectors.len() {
                    vectors[at] = narrowed(s, &values[at * LANES..], inverse);
                }
                if E::IS_SCALED {
                    cast_slice_mut(rest)[..4].copy_from_slice(&scale.to_ne_bytes());
                }
            }));
        }
    }

    /// For each of a token's queries, the mean of the first `value_len` of the rows that it reads, by their softmax.
    pub fn latent_attention(
        &self,
        cache: &PagedLatentCache,
        reads: &LatentReads,
        queries: &[f32],
        value_len: usize,
        scale: f32,
    ) -> Vec<f32> {
        let (per_token, state_len) =
            (queries.len() / reads.tokens.len(), 2 + value_len.next_multiple_of(LANES));
        let heads = per_token / cache.width;
        let partial = |token: usize, rows: &[u32]| {
            let queries = cache.padded(&queries[token * per_token..][..per_token], scale);
            let mut states = vec![0.0; heads * state_len];
            with_element!(cache.kind, |E| dispatch!(self.isa, |s| attend(
                s,
                &cache.read::<E>(rows),
                &queries,
                &mut states
            )));
            states
        };
        let segments = |token: usize| reads.rows[reads.tokens[token].clone()].chunks(SEGMENT);
        // With few tokens, as when one stream decodes, the threads share out the segments instead.
        let mut ready = Vec::new();
        if reads.tokens.len() < 4 * self.pool.threads() {
            ready.extend(
                (0..reads.tokens.len())
                    .flat_map(|token| segments(token).map(move |rows| (token, rows, Vec::new()))),
            );
            self.pool.for_chunks(&mut ready, 1, |_, task| task[0].2 = partial(task[0].0, task[0].1));
        }
        let mut output = vec![0.0; reads.tokens.len() * heads * value_len];
        self.pool.for_chunks(&mut output, heads * value_len, |token, output| {
            let mut totals = vec![0.0; heads * state_len];
            ready
                .iter()
                .filter(|task| task.0 == token)
                .for_each(|task| merge(&mut totals, &task.2, state_len));
            segments(token)
                .filter(|_| ready.is_empty())
                .for_each(|rows| merge(&mut totals, &partial(token, rows), state_len));
            for (head, total) in output.chunks_exact_mut(value_len).zip(totals.chunks_exact(state_len)) {
                head.iter_mut().zip(&total[2..]).for_each(|(out, value)| *out = value / total[1]);
            }
        });
        output
    }

    /// For each token and each row that it reads: the sum over its queries of their positive products with the row,
    /// each times its weight.
    pub fn indexer_scores(
        &self,
        cache: &PagedLatentCache,
        reads: &LatentReads,
        queries: &[f32],
        weights: &[f32],
    ) -> Vec<f32> {
        let (per_token, heads) = (queries.len() / reads.tokens.len(), weights.len() / reads.tokens.len());
        let mut output = vec![0.0; reads.tokens.iter().map(Range::len).sum()];
        let (mut rest, mut tasks) = (&mut output[..], Vec::new());
        for (token, own) in reads.tokens.iter().enumerate() {
            for rows in reads.rows[own.clone()].chunks(SEGMENT) {
                tasks.push((token, rows, rest.split_off_mut(..rows.len()).unwrap_or_default()));
            }
        }
        self.pool.for_chunks(&mut tasks, 1, |_, task| {
            let (token, rows, totals) = &mut task[0];
            let queries = cache.padded(&queries[*token * per_token..][..per_token], 1.0);
            let scores = with_element!(cache.kind, |E| dispatch!(self.isa, |s| products(
                s,
                &cache.read::<E>(rows),
                &queries
            )));
            for (scores, weight) in scores.iter().zip(&weights[*token * heads..]) {
                totals.iter_mut().zip(scores).for_each(|(total, score)| *total += score.max(0.0) * weight);
            }
        });
        output
    }
}

/// The side of the square of sums that fits in the registers.
const fn tile<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE } else { 2 }
}

/// The indices of a tile. One that would be past the end repeats the last.
#[inline(always)]
fn clamped(first: usize, len: usize) -> [usize; MAX_TILE] {
    [first, (first + 1).min(len - 1), (first + 2).min(len - 1), (first + 3).min(len - 1)]
}

/// Each query's product with each row. The places of rows that there are not have minus infinity.
#[inline(always)]
fn products<S: Simd, E: CacheElement>(
    s: S,
    rows: &[Row<E>],
    queries: &[[f32; LANES]],
) -> Vec<[f32; SEGMENT]> {
    let vectors = rows[0].0.len();
    let mut scores = vec![[f32::NEG_INFINITY; SEGMENT]; queries.len() / vectors];
    for first_row in (0..rows.len()).step_by(tile::<S>()) {
        for first_head in (0..scores.len()).step_by(tile::<S>()) {
            let (own, heads) = (clamped(first_row, rows.len()), clamped(first_head, scores.len()));
            let keys = own.map(|row| &rows[row].0[..vectors]);
            let queries = heads.map(|head| &queries[head * vectors..][..vectors]);
            let mut sums = [[s.splat(0.0); MAX_TILE]; MAX_TILE];
            for at in 0..vectors {
                for row in 0..tile::<S>() {
                    let key = E::load(s, &keys[row][at], 0);
                    for head in 0..tile::<S>() {
                        sums[row][head] = s.mul_add(key, s.load(&queries[head][at]), sums[row][head]);
                    }
                }
            }
            for row in 0..tile::<S>() {
                for head in 0..tile::<S>() {
                    scores[heads[head]][own[row]] = s.sum(sums[row][head]) * rows[own[row]].1;
                }
            }
        }
    }
    scores
}

/// Writes each query's softmax state over one segment's rows.
#[inline(always)]
fn attend<S: Simd, E: CacheElement>(s: S, rows: &[Row<E>], queries: &[[f32; LANES]], states: &mut [f32]) {
    let mut weights = products(s, rows, queries);
    let state_len = states.len() / weights.len();
    for (weights, state) in weights.iter_mut().zip(states.chunks_exact_mut(state_len)) {
        (state[0], state[1]) = softmax(s, &mut weights[..rows.len().next_multiple_of(LANES)]);
        for (weight, (_, scale)) in weights.iter_mut().zip(rows).filter(|_| E::IS_SCALED) {
            *weight *= scale;
        }
    }
    for first_vector in (0..state_len / LANES).step_by(tile::<S>()) {
        for first_head in (0..weights.len()).step_by(tile::<S>()) {
            let (vectors, heads) =
                (clamped(first_vector, state_len / LANES), clamped(first_head, weights.len()));
            let own = heads.map(|head| &weights[head][..rows.len()]);
            let mut sums = [[s.splat(0.0); MAX_TILE]; MAX_TILE];
            for row in 0..rows.len() {
                for vector in 0..tile::<S>() {
                    let value = E::load(s, &rows[row].0[vectors[vector]], 0);
                    for head in 0..tile::<S>() {
                        sums[vector][head] = s.mul_add(value, s.splat(own[head][row]), sums[vector][head]);
                    }
                }
            }
            for vector in 0..tile::<S>() {
                for head in 0..tile::<S>() {
                    states[heads[head] * state_len + 2 + vectors[vector] * LANES..][..LANES]
                        .copy_from_slice(&s.store(sums[vector][head]));
                }
            }
        }
    }
}
