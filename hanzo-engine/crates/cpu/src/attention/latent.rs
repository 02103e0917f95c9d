//! Multi-head latent attention (MLA) in its absorbed form, and the indexer of sparse attention.
//!
//! The cache has one latent row for each position. That row is the key of every head, and its first
//! `value_len` elements are the value of every head.
//!
//! Each token has its own list of cache rows, so sparse attention is only a shorter list. As in paged
//! attention, a list is cut into partitions whose softmax states are merged in order, so the result does not
//! depend on what else is in the batch.

use std::io;
use std::ops::Range;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use super::elements::{CacheElement, CacheType, with_element};
use super::kv_cache::{SLAB_BYTES, narrowed};
use super::merge;
use super::partition::{PARTITION_SIZE, softmax};
use crate::Cpu;
use crate::buffer::{Buffer, EntryStorage};
use crate::rowwise::{byte_scale, padded};
use crate::simd::{LANES, Simd, dispatch};

const MAX_TILE: usize = 4;

/// The latent rows of one layer, in blocks of `KV_BLOCK_SIZE` rows.
///
/// A row is padded to whole vectors. A scaled type adds one more vector, which starts with the row's scale.
pub struct PagedLatentCache {
    pub(super) kind: CacheType,
    pub(super) width: usize,
    row_bytes: usize,
    rows_per_slab: usize,
    slabs: Vec<Buffer>,
}

impl EntryStorage for PagedLatentCache {
    fn entry_bytes(&self) -> usize {
        KV_BLOCK_SIZE * self.row_bytes
    }

    fn grow(&mut self, blocks: usize) -> io::Result<()> {
        while self.slabs.len() * self.rows_per_slab < blocks * KV_BLOCK_SIZE {
            self.slabs.push(Buffer::new(self.rows_per_slab * self.row_bytes)?);
        }
        Ok(())
    }

    fn for_each_part(&mut self, block: u32, mut visit: impl FnMut(&mut [u8])) {
        for row in block * KV_BLOCK_SIZE as u32..(block + 1) * KV_BLOCK_SIZE as u32 {
            let (slab, bytes) = self.locate(row);
            visit(&mut self.slabs[slab].as_mut_slice()[bytes]);
        }
    }
}

impl PagedLatentCache {
    /// A cache for rows of `width` elements, with no blocks yet.
    pub fn new(kind: CacheType, width: usize) -> Self {
        let row_bytes = (width.div_ceil(LANES) + with_element!(kind, |E| usize::from(E::IS_SCALED)))
            * LANES
            * (kind.bits() / 8);
        Self {
            kind,
            width,
            row_bytes,
            rows_per_slab: SLAB_BYTES.div_ceil(row_bytes).next_power_of_two(),
            slabs: Vec::new(),
        }
    }

    /// The slab that holds a row, and the row's bytes in it.
    fn locate(&self, row: u32) -> (usize, Range<usize>) {
        let start = (row as usize & (self.rows_per_slab - 1)) * self.row_bytes;
        (row as usize >> self.rows_per_slab.ilog2(), start..start + self.row_bytes)
    }

    /// Looks up some rows.
    pub(super) fn read<E: CacheElement>(&self, rows: &[u32]) -> Vec<Row<'_, E>> {
        let row = |&row: &u32| {
            let (slab, bytes) = self.locate(row);
            let row = cast_slice::<u8, [E; LANES]>(&self.slabs[slab].as_slice()[bytes]);
            let (vectors, rest) = row.split_at(self.width.div_ceil(LANES));
            (vectors, rest.first().map_or(1.0, |last| pod_read_unaligned(&bytes_of(last)[..4])))
        };
        rows.iter().map(row).collect()
    }

    /// One token's queries, multiplied by `scale`, with each head padded to whole vectors.
    fn padded_queries(&self, queries: &[f32], scale: f32) -> Vec<[f32; LANES]> {
        let vectors = queries.chunks(self.width).flat_map(|head| head.chunks(LANES));
        vectors.map(|values| padded(values, 0.0).map(|value| value * scale)).collect()
    }
}

/// A cached row's vectors, and its scale.
type Row<'a, E> = (&'a [[E; LANES]], f32);

/// One partition of the rows that a token reads, and what is computed from it.
struct PartitionTask<'a, T> {
    token: usize,
    rows: &'a [u32],
    output: T,
}

impl Cpu {
    /// Stores row `i` of `values` in cache row `slot_mapping[i]`.
    pub fn write_latents(&self, cache: &mut PagedLatentCache, slot_mapping: &[u32], values: &[f32]) {
        for (&row, values) in slot_mapping.iter().zip(values.chunks_exact(cache.width)) {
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

    /// Attention from `queries`, which are `[tokens, heads, width]`, to the rows that `reads` lists for each
    /// token. Returns `[tokens, heads, value_len]`.
    pub fn latent_attention(
        &self,
        cache: &PagedLatentCache,
        reads: &LatentReads,
        queries: &[f32],
        value_len: usize,
        scale: f32,
    ) -> Vec<f32> {
        let per_token = queries.len() / reads.tokens.len();
        let state_len = 2 + value_len.next_multiple_of(LANES);
        let heads = per_token / cache.width;
        let partition_states = |token: usize, rows: &[u32]| {
            let queries = &queries[token * per_token..][..per_token];
            self.latent_partition_states(cache, rows, queries, scale, state_len)
        };
        let partitions = |token: usize| reads.rows[reads.tokens[token].clone()].chunks(PARTITION_SIZE);

        // With few tokens, as when one sequence decodes, each partition is a task, so that every thread has
        // work.
        let splits_context = reads.tokens.len() < 4 * self.pool.threads();
        let mut tasks = Vec::new();
        if splits_context {
            for token in 0..reads.tokens.len() {
                tasks.extend(partitions(token).map(|rows| PartitionTask { token, rows, output: Vec::new() }));
            }
            self.pool.for_each(&mut tasks, |task| task.output = partition_states(task.token, task.rows));
        }

        let mut output = vec![0.0; reads.tokens.len() * heads * value_len];
        self.pool.for_chunks(&mut output, heads * value_len, |token, output| {
            let mut totals = vec![0.0; heads * state_len];
            if splits_context {
                for task in tasks.iter().filter(|task| task.token == token) {
                    merge(&mut totals, &task.output, state_len);
                }
            } else {
                for rows in partitions(token) {
                    merge(&mut totals, &partition_states(token, rows), state_len);
                }
            }
            for (head, total) in output.chunks_exact_mut(value_len).zip(totals.chunks_exact(state_len)) {
                for (out, value) in head.iter_mut().zip(&total[2..]) {
                    *out = value / total[1];
                }
            }
        });
        output
    }

    /// The softmax state of each of one token's `queries` over the `rows` of one partition.
    pub(super) fn latent_partition_states(
        &self,
        cache: &PagedLatentCache,
        rows: &[u32],
        queries: &[f32],
        scale: f32,
        state_len: usize,
    ) -> Vec<f32> {
        let mut states = vec![0.0; queries.len() / cache.width * state_len];
        let queries = cache.padded_queries(queries, scale);
        with_element!(cache.kind, |E| dispatch!(self.isa, |s| attend(
            s,
            &cache.read::<E>(rows),
            &queries,
            &mut states
        )));
        states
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
        queries: &[f32],
        weights: &[f32],
    ) -> Vec<f32> {
        let per_token = queries.len() / reads.tokens.len();
        let heads = weights.len() / reads.tokens.len();
        let mut output = vec![0.0; reads.tokens.iter().map(Range::len).sum()];
        let mut rest = &mut output[..];
        let mut tasks = Vec::new();
        for (token, range) in reads.tokens.iter().enumerate() {
            for rows in reads.rows[range.clone()].chunks(PARTITION_SIZE) {
                let output = rest.split_off_mut(..rows.len()).unwrap_or_default();
                tasks.push(PartitionTask { token, rows, output });
            }
        }
        self.pool.for_each(&mut tasks, |PartitionTask { token, rows, output: totals }| {
            let queries = cache.padded_queries(&queries[*token * per_token..][..per_token], 1.0);
            let scores = with_element!(cache.kind, |E| dispatch!(self.isa, |s| dot_products(
                s,
                &cache.read::<E>(rows),
                &queries
            )));
            for (scores, weight) in scores.iter().zip(&weights[*token * heads..]) {
                for (total, score) in totals.iter_mut().zip(scores) {
                    *total += score.max(0.0) * weight;
                }
            }
        });
        output
    }
}

/// The side of the square tile of sums that fits in the registers.
const fn tile<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE } else { 2 }
}

/// The indices of a tile that starts at `first`. An index that would be past the end repeats the last.
#[inline(always)]
fn clamped(first: usize, len: usize) -> [usize; MAX_TILE] {
    [first, (first + 1).min(len - 1), (first + 2).min(len - 1), (first + 3).min(len - 1)]
}

/// The dot product of each head's query with each row, as `[heads][rows]`, padded with minus infinity.
#[inline(always)]
fn dot_products<S: Simd, E: CacheElement>(
    s: S,
    rows: &[Row<E>],
    queries: &[[f32; LANES]],
) -> Vec<[f32; PARTITION_SIZE]> {
    let vectors = rows[0].0.len();
    let mut scores = vec![[f32::NEG_INFINITY; PARTITION_SIZE]; queries.len() / vectors];
    for first_row in (0..rows.len()).step_by(tile::<S>()) {
        for first_head in (0..scores.len()).step_by(tile::<S>()) {
            let (tile_rows, heads) = (clamped(first_row, rows.len()), clamped(first_head, scores.len()));
            let keys = tile_rows.map(|row| &rows[row].0[..vectors]);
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
                    scores[heads[head]][tile_rows[row]] = s.sum(sums[row][head]) * rows[tile_rows[row]].1;
                }
            }
        }
    }
    scores
}

/// Writes each head's softmax state over the rows of one partition.
#[inline(always)]
fn attend<S: Simd, E: CacheElement>(s: S, rows: &[Row<E>], queries: &[[f32; LANES]], states: &mut [f32]) {
    let mut weights = dot_products(s, rows, queries);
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
            let head_weights = heads.map(|head| &weights[head][..rows.len()]);
            let mut sums = [[s.splat(0.0); MAX_TILE]; MAX_TILE];
            for row in 0..rows.len() {
                for vector in 0..tile::<S>() {
                    let value = E::load(s, &rows[row].0[vectors[vector]], 0);
                    for head in 0..tile::<S>() {
                        sums[vector][head] =
                            s.mul_add(value, s.splat(head_weights[head][row]), sums[vector][head]);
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
