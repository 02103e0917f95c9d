//! Bidirectional attention over whole sequences, with no KV cache, and optionally with relative positions.
//!
//! Each head's keys and values are first packed into panels. A task then takes some queries of one head
//! through the keys, a *partition* at a time, with FlashAttention's online softmax. A query's result depends
//! on no other query, so its bits are the same however the work is shared.

mod operands;

use std::ops::Range;

use bytemuck::{cast, cast_slice, cast_slice_mut};
use operands::{Panels, Precision, Rows, Vector};

use crate::Cpu;
use crate::buffer::SharedSlice;
use crate::microkernel::{MAX_TILE_ROWS, PANEL, tile_rows};
use crate::rowwise::{padded, sum_of_squares};
use crate::simd::{IsaKind, LANES, Simd, dispatch, enable, select};

/// The number of keys in a partition. Changing it changes the rounding of every result.
const PARTITION_SIZE: usize = 512;
/// The queries that share each read of a partition: a whole number of tiles on every instruction set.
const QUERIES_PER_TASK: usize = 96;
/// The rows of a tile, where there are too few registers for [`MAX_TILE_ROWS`].
const SHORT_TILE_ROWS: usize = 6;

/// How [`Cpu::encoder_attention`] computes its scores.
#[derive(Clone, Copy, Debug)]
pub struct EncoderAttentionParams {
    /// The size of each head.
    pub head_dim: usize,
    /// The factor of `query · key`.
    pub scale: f32,
    /// Whether the operands may be rounded to 16 bits, as they are in a KV cache of F16.
    pub may_round: bool,
}

impl EncoderAttentionParams {
    /// Plain scaled dot-product attention, in F32.
    pub fn for_head_dim(head_dim: usize) -> Self {
        Self { head_dim, scale: (head_dim as f32).sqrt().recip(), may_round: false }
    }
}

/// What a key's distance from a query adds to its score.
///
/// Both tables have a row for each distance, which is the key's position minus the query's. The distances
/// ascend, and reach equally far on both sides of zero, at least across the longest sequence.
#[derive(Clone)]
pub struct RelativeBias<T> {
    /// `[distances, heads]`, which is added to the scaled scores, as in T5.
    pub scores: T,
    /// `[distances, heads × head_dim]`, which is added to the keys, as in Transformer-XL.
    pub keys: Option<T>,
}

/// One head's columns of some rows of a matrix.
#[derive(Clone, Copy)]
struct HeadView<'a> {
    /// Starts at the head's first value.
    values: &'a [f32],
    stride: usize,
    len: usize,
    head_dim: usize,
}

impl<'a> HeadView<'a> {
    fn new(matrix: &'a [f32], [heads, head_dim]: [usize; 2], head: usize, rows: &Range<usize>) -> Self {
        let stride = heads * head_dim;
        Self { values: &matrix[rows.start * stride + head * head_dim..], stride, len: rows.len(), head_dim }
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.stride..][..self.head_dim]
    }

    /// Packs the rows with a lane for each.
    #[inline(always)]
    fn pack_as_keys<S: Simd>(&self, s: S, precision: Precision) -> Panels {
        let mut panels = Panels::new(precision, self.len.div_ceil(PANEL), self.head_dim);
        let mut panel = vec![Vector::default(); self.head_dim];
        for first in (0..self.len).step_by(PANEL) {
            // The spare lanes of the last panel keep earlier keys, whose scores are masked.
            for lane in 0..PANEL.min(self.len - first) {
                for (vector, &value) in panel.iter_mut().zip(self.row(first + lane)) {
                    vector.0[lane] = value;
                }
            }
            panels.push(s, &panel);
        }
        panels
    }

    /// Packs each partition of the rows with a lane for each dimension.
    #[inline(always)]
    fn pack_as_values<S: Simd>(&self, s: S, precision: Precision) -> Vec<Panels> {
        let mut partitions = Vec::new();
        let mut panel = Vec::with_capacity(self.len.min(PARTITION_SIZE));
        for first in (0..self.len).step_by(PARTITION_SIZE) {
            let rows = first..self.len.min(first + PARTITION_SIZE);
            let mut panels = Panels::new(precision, self.head_dim.div_ceil(PANEL), rows.len());
            for dimension in (0..self.head_dim).step_by(PANEL) {
                panel.clear();
                for row in rows.clone() {
                    let rest = &self.row(row)[dimension..];
                    panel.push(Vector(if let Some(whole) = rest.first_chunk() {
                        *whole
                    } else {
                        padded(rest, 0.0)
                    }));
                }
                panels.push(s, &panel);
            }
            partitions.push(panels);
        }
        partitions
    }
}

/// What the queries of one head of one sequence attend to.
struct PackedHead {
    len: usize,
    keys: Panels,
    /// The values of each partition.
    values: Vec<Panels>,
    /// The [`RelativeBias::scores`] for the distances from `1 - len` to `len - 1`.
    distance_scores: Option<Vec<f32>>,
    /// The [`RelativeBias::keys`] for those distances.
    distance_keys: Option<Panels>,
}

/// What the queries of one call of [`Cpu::encoder_attention`] attend to, and how.
struct Attention<'a> {
    keys: &'a [f32],
    values: &'a [f32],
    bias: Option<RelativeBias<&'a [f32]>>,
    heads: usize,
    kv_heads: usize,
    params: EncoderAttentionParams,
    precision: Precision,
}

/// One query head of one sequence.
struct SequenceHead {
    /// The sequence's rows in the batch.
    tokens: Range<usize>,
    head: usize,
    packed: Option<PackedHead>,
}

impl Cpu {
    /// Attention from each token to every token of its own sequence. The sequences have the lengths `lens`, and
    /// lie one after another.
    ///
    /// The queries and the result are `[tokens, heads, head_dim]`. The keys and values may have fewer heads.
    pub fn encoder_attention(
        &self,
        [queries, keys, values]: [&[f32]; 3],
        lens: &[usize],
        params: EncoderAttentionParams,
        bias: Option<RelativeBias<&[f32]>>,
    ) -> Vec<f32> {
        let head_dim = params.head_dim;
        let tokens: usize = lens.iter().sum();
        let [heads, kv_heads] = [queries, keys].map(|matrix| matrix.len() / (tokens * head_dim));
        assert!(queries.len() == tokens * heads * head_dim && heads.is_multiple_of(kv_heads));
        // Only x86 multiplies 16-bit integers faster than floats.
        let has_fast_i16 = cfg!(target_arch = "x86_64") && self.isa.0 != IsaKind::Portable;
        let precision = if params.may_round && has_fast_i16 { Precision::I16 } else { Precision::F32 };
        let attention = Attention { keys, values, bias, heads, kv_heads, params, precision };

        let mut sequence_heads = Vec::with_capacity(lens.len() * heads);
        let mut start = 0;
        for &len in lens.iter().filter(|&&len| len > 0) {
            let of_head = |head| SequenceHead { tokens: start..start + len, head, packed: None };
            sequence_heads.extend((0..heads).map(of_head));
            start += len;
        }
        self.pool.for_each(&mut sequence_heads, |SequenceHead { tokens, head, packed }| {
            *packed = Some(dispatch!(self.isa, |s| attention.pack(s, tokens, *head)));
        });

        let mut tasks = Vec::new();
        for head in &sequence_heads {
            tasks.extend((0..head.tokens.len()).step_by(QUERIES_PER_TASK).map(|first| (head, first)));
        }
        let mut output = vec![0.0; queries.len()];
        let shared_output = SharedSlice::new(&mut output);
        self.pool.run(tasks.len(), &|index| {
            let (SequenceHead { tokens, head, packed }, first) = tasks[index];
            let packed = packed.as_ref().expect("every head was packed");
            let rows = tokens.start + first..tokens.end.min(tokens.start + first + QUERIES_PER_TASK);
            let queries = HeadView::new(queries, [heads, head_dim], *head, &rows);
            let attended = select!(self.isa, |s| attention.attend(s, queries, first, packed));
            for (row, values) in rows.zip(attended.chunks_exact(head_dim.div_ceil(LANES))) {
                // SAFETY: this range is one head of one token, and each such pair is in exactly one task. The
                // part taken in the previous iteration is no longer alive.
                let output = unsafe { shared_output.part((row * heads + head) * head_dim, head_dim) };
                output.copy_from_slice(&cast_slice::<_, f32>(values)[..head_dim]);
            }
        });
        output
    }
}

impl Attention<'_> {
    #[inline(always)]
    fn pack<S: Simd>(&self, s: S, tokens: &Range<usize>, head: usize) -> PackedHead {
        let head_dim = self.params.head_dim;
        let kv_head = head / (self.heads / self.kv_heads);
        let view = |matrix| HeadView::new(matrix, [self.kv_heads, head_dim], kv_head, tokens);
        let mut packed = PackedHead {
            len: tokens.len(),
            keys: view(self.keys).pack_as_keys(s, self.precision),
            values: view(self.values).pack_as_values(s, self.precision),
            distance_scores: None,
            distance_keys: None,
        };
        if let Some(RelativeBias { scores, keys }) = self.bias {
            let zero = scores.len() / self.heads / 2;
            assert!(tokens.len() <= zero + 1);
            let distances = zero + 1 - tokens.len()..zero + tokens.len();
            packed.distance_scores =
                Some(distances.clone().map(|row| scores[row * self.heads + head]).collect());
            if let Some(keys) = keys {
                let view = HeadView::new(keys, [self.heads, head_dim], head, &distances);
                packed.distance_keys = Some(view.pack_as_keys(s, self.precision));
            }
        }
        packed
    }

    /// The result for `queries`, which start at position `first`. Each row is padded to whole vectors.
    fn attend<S: Simd>(&self, s: S, queries: HeadView, first: usize, head: &PackedHead) -> Vec<Vector> {
        if const { tile_rows::<S>() == MAX_TILE_ROWS } {
            enable!(s, self.attend_in_tiles::<S, MAX_TILE_ROWS>(s, queries, first, head))
        } else {
            enable!(s, self.attend_in_tiles::<S, SHORT_TILE_ROWS>(s, queries, first, head))
        }
    }

    #[inline(always)]
    fn attend_in_tiles<S: Simd, const N: usize>(
        &self,
        s: S,
        queries: HeadView,
        first: usize,
        head: &PackedHead,
    ) -> Vec<Vector> {
        let head_vectors = queries.head_dim.div_ceil(LANES);
        let mut tiles = Vec::new();
        for start in (0..queries.len).step_by(N) {
            let end = queries.len.min(start + N);
            let mut tile = Tile::<N>::new(first + start..first + end, self.precision, head_vectors);
            for row in start..end {
                let query = cast_slice_mut::<_, f32>(tile.queries.row(row - start, head_vectors));
                query[..queries.head_dim].copy_from_slice(queries.row(row));
                let squared_norm = sum_of_squares(s, query);
                tile.queries.finish(s, row - start, head_vectors, squared_norm, self.params.scale);
            }
            tiles.push(tile);
        }

        let mut scratch = Scratch::new(head, self.precision, head_vectors);
        let mut totals = vec![Vector::default(); tiles.len() * N * head_vectors];
        for partition in 0..head.values.len() {
            for (tile, totals) in tiles.iter_mut().zip(totals.chunks_exact_mut(N * head_vectors)) {
                tile.add_partition(s, head, partition, &mut scratch, totals);
            }
        }
        for (row, total) in totals.chunks_exact_mut(head_vectors).enumerate().take(queries.len) {
            let inverse = s.splat(1.0 / tiles[row / N].sums[row % N]);
            for Vector(values) in total {
                *values = s.store(s.mul(s.load(values), inverse));
            }
        }
        totals
    }
}

/// What a tile computes on its way through one partition. Each buffer has `N` rows.
struct Scratch<const N: usize> {
    /// The scores, which then become the attention weights.
    scores: Rows<N>,
    distance_scores: Vec<Vector>,
    weighted_values: Vec<Vector>,
}

impl<const N: usize> Scratch<N> {
    fn new(head: &PackedHead, precision: Precision, head_vectors: usize) -> Self {
        let key_vectors = head.len.min(PARTITION_SIZE).div_ceil(LANES);
        // A tile sees `N - 1` more distances than keys, and the first may be anywhere in its panel.
        let distance_vectors = if head.distance_keys.is_some() { key_vectors + 2 } else { 0 };
        let buffer = |vectors| vec![Vector::default(); N * vectors];
        Self {
            scores: Rows::new(precision, key_vectors),
            distance_scores: buffer(distance_vectors),
            weighted_values: buffer(head_vectors),
        }
    }
}

/// Up to `N` consecutive queries, and the state of their softmax.
struct Tile<const N: usize> {
    positions: Range<usize>,
    queries: Rows<N>,
    /// Each query's largest score so far.
    maxima: [f32; LANES],
    /// Each query's sum so far of `exp(score − largest score)`.
    sums: [f32; N],
}

impl<const N: usize> Tile<N> {
    fn new(positions: Range<usize>, precision: Precision, head_vectors: usize) -> Self {
        let queries = Rows::new(precision, head_vectors);
        Self { positions, queries, maxima: [f32::MIN; LANES], sums: [0.0; N] }
    }

    /// Adds a partition's weighted values to `totals`, which has a row for each query.
    #[inline(always)]
    fn add_partition<S: Simd>(
        &mut self,
        s: S,
        head: &PackedHead,
        partition: usize,
        scratch: &mut Scratch<N>,
        totals: &mut [Vector],
    ) {
        let keys = partition * PARTITION_SIZE..head.len.min((partition + 1) * PARTITION_SIZE);
        let key_vectors = keys.len().div_ceil(LANES);
        let rows = self.positions.len();
        self.queries.multiply(
            s,
            &head.keys,
            keys.start / PANEL..keys.end.div_ceil(PANEL),
            scratch.scores.floats(),
        );
        self.add_relative_bias(s, head, &keys, scratch);

        // Each step goes through all the rows, so that their chains of dependent instructions overlap.
        let earlier_maxima = self.maxima;
        for row in 0..rows {
            let scores = scratch.scores.row(row, key_vectors);
            cast_slice_mut::<_, f32>(scores)[keys.len()..].fill(f32::NEG_INFINITY);
            self.maxima[row] = largest(s, scores, self.maxima[row]);
        }
        let mut sums = [0.0; N];
        for row in 0..rows {
            sums[row] = exponentiate(s, scratch.scores.row(row, key_vectors), self.maxima[row]);
        }
        for row in 0..rows {
            // No weight is above one, so their sum is no less than that of their squares.
            scratch.scores.finish(s, row, key_vectors, sums[row], 1.0);
        }

        let values = &head.values[partition];
        scratch.scores.multiply(s, values, 0..values.count(), &mut scratch.weighted_values);
        let rescales = s.store(s.exp(s.sub(s.load(&earlier_maxima), s.load(&self.maxima))));
        for row in 0..rows {
            self.sums[row] = self.sums[row] * rescales[row] + sums[row];
            for index in row * values.count()..(row + 1) * values.count() {
                let added = s.load(&scratch.weighted_values[index].0);
                totals[index].0 = s.store(s.mul_add(s.load(&totals[index].0), s.splat(rescales[row]), added));
            }
        }
    }

    #[inline(always)]
    fn add_relative_bias<S: Simd>(
        &self,
        s: S,
        head: &PackedHead,
        keys: &Range<usize>,
        scratch: &mut Scratch<N>,
    ) {
        let Some(distance_scores) = &head.distance_scores else { return };
        // The index of the distance from the query at `position` to the first of `keys`.
        let first_distance = |position: usize| keys.start + head.len - 1 - position;
        let first_panel = first_distance(self.positions.end - 1) / PANEL;
        if let Some(distance_keys) = &head.distance_keys {
            let end = (first_distance(self.positions.start) + keys.len()).div_ceil(PANEL);
            self.queries.multiply(s, distance_keys, first_panel..end, &mut scratch.distance_scores);
        }
        let distance_stride = scratch.distance_scores.len() / N;
        for (row, position) in self.positions.clone().enumerate() {
            let vectors = scratch.scores.row(row, keys.len().div_ceil(LANES));
            let scores = &mut cast_slice_mut::<_, f32>(vectors)[..keys.len()];
            add(scores, &distance_scores[first_distance(position)..]);
            if head.distance_keys.is_some() {
                let products = cast_slice::<_, f32>(&scratch.distance_scores[row * distance_stride..]);
                add(scores, &products[first_distance(position) - first_panel * PANEL..]);
            }
        }
    }
}

#[inline(always)]
fn add(sums: &mut [f32], addends: &[f32]) {
    for (sum, addend) in sums.iter_mut().zip(addends) {
        *sum += addend;
    }
}

/// The largest of `scores` and `earlier`.
#[inline(always)]
fn largest<S: Simd>(s: S, scores: &[Vector], earlier: f32) -> f32 {
    let mut max = s.splat(earlier);
    for Vector(scores) in scores {
        max = s.max(max, s.load(scores));
    }
    s.largest(max)
}

/// Replaces scores with `exp(score − max)`, and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [Vector], max: f32) -> f32 {
    let mut sum = s.splat(0.0);
    for Vector(scores) in scores {
        let weights = exp_of_nonpositive(s, s.sub(s.load(scores), s.splat(max)));
        *scores = s.store(weights);
        sum = s.add(sum, weights);
    }
    s.sum(sum)
}

/// `e^x` for `x ≤ 0`, in fewer instructions than [`Simd::exp`]. Its error is as small beside one, but not beside a
/// tiny result, and it is never below 2⁻⁸⁰.
#[inline(always)]
fn exp_of_nonpositive<S: Simd>(s: S, x: S::Float) -> S::Float {
    let exponent = s.max(s.splat(-80.0), s.mul(x, s.splat(std::f32::consts::LOG2_E)));
    let whole = s.round(exponent);
    let fraction = s.sub(exponent, s.convert(whole));
    // The minimax polynomial for `2^fraction`.
    let mut series = s.splat(0.001_326_472_7);
    for coefficient in [0.009_671_513, 0.055_507_336, 0.240_222_42, std::f32::consts::LN_2, 1.0] {
        series = s.mul_add(series, fraction, s.splat(coefficient));
    }
    s.reinterpret(s.add_int(cast(series), s.shift_left(whole, 23)))
}
