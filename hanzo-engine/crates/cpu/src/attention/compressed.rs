//! The kernels of compressed attention: pooling groups of cached rows, and a softmax that spans several caches.

use std::ops::Range;

use hanzo_engine_types::LatentReads;

use super::partition::PARTITION_SIZE;
use super::{CacheType, PagedLatentCache, merge};
use crate::Cpu;
use crate::rowwise::padded;
use crate::simd::{LANES, Simd, dispatch};

/// How many of a token's heads share each read of a row. Few enough that one token gives several threads work.
const HEADS_PER_TASK: usize = 16;

/// Some heads of one token.
struct HeadsTask<'a> {
    rows: &'a [u32],
    queries: &'a [f32],
    output: &'a mut [f32],
    log_sums: &'a mut [f32],
}

impl Cpu {
    /// Extends an attention to the rows that `reads` lists for each token, of which there may be none.
    ///
    /// A row is both a key and a value. `queries` and `output` are `[tokens, heads, width]`, and `log_sums` is
    /// `[tokens, heads]`. The last two hold the result so far and the log-sum-exp of its scores, and are updated.
    pub fn extend_attention(
        &self,
        cache: &PagedLatentCache,
        reads: &LatentReads,
        queries: &[f32],
        scale: f32,
        mut output: &mut [f32],
        mut log_sums: &mut [f32],
    ) {
        let width = cache.width;
        let heads = log_sums.len() / reads.tokens.len();
        assert!(queries.len() == output.len() && queries.len() == reads.tokens.len() * heads * width);
        let mut tasks = Vec::new();
        for (range, token_queries) in reads.tokens.iter().zip(queries.chunks_exact(heads * width)) {
            for queries in token_queries.chunks(HEADS_PER_TASK * width) {
                tasks.push(HeadsTask {
                    rows: &reads.rows[range.clone()],
                    queries,
                    output: output.split_off_mut(..queries.len()).unwrap_or_default(),
                    log_sums: log_sums.split_off_mut(..queries.len() / width).unwrap_or_default(),
                });
            }
        }
        tasks.retain(|task| !task.rows.is_empty());
        self.pool.for_each(&mut tasks, |task| self.extend_heads(cache, scale, task));
    }

    fn extend_heads(&self, cache: &PagedLatentCache, scale: f32, task: &mut HeadsTask) {
        let width = cache.width;
        let state_len = 2 + width.next_multiple_of(LANES);
        // The result so far counts as one position, whose score is its log-sum-exp.
        let mut totals = Vec::with_capacity(task.log_sums.len() * state_len);
        for (head, &log_sum) in task.output.chunks_exact(width).zip(&*task.log_sums) {
            totals.extend([log_sum, 1.0]);
            totals.extend_from_slice(head);
            totals.resize(totals.len().next_multiple_of(state_len), 0.0);
        }
        for rows in task.rows.chunks(PARTITION_SIZE) {
            let states = self.latent_partition_states(cache, rows, task.queries, scale, state_len);
            merge(&mut totals, &states, state_len);
        }
        for (head, total) in totals.chunks_exact(state_len).enumerate() {
            task.log_sums[head] = total[0] + total[1].ln();
            let inverse = 1.0 / total[1];
            for (out, value) in task.output[head * width..][..width].iter_mut().zip(&total[2..]) {
                *out = value * inverse;
            }
        }
    }

    /// Pools each list of `groups` into one row, of half the cache's width. The cache must be F32.
    ///
    /// A cached row is values and then as many gates. Each column's values are weighted by the softmax of its gates.
    pub fn pool_latents(&self, cache: &PagedLatentCache, groups: &LatentReads) -> Vec<f32> {
        assert_eq!(cache.kind, CacheType::F32);
        let width = cache.width / 2;
        let mut output = vec![0.0; groups.tokens.len() * width];
        self.pool.for_chunks(&mut output, width, |group, output| {
            let rows = cache.read::<f32>(&groups.rows[groups.tokens[group].clone()]);
            let rows: Vec<_> = rows.iter().map(|(vectors, _)| vectors.as_flattened()).collect();
            dispatch!(self.isa, |s| for first in (0..width).step_by(LANES) {
                let columns = first..width.min(first + LANES);
                let pooled = pool_columns(s, &rows, columns.clone(), width);
                output[columns.clone()].copy_from_slice(&pooled[..columns.len()]);
            });
        });
        output
    }
}

/// Pools up to a vector of `columns`. The gate of each is `gate_offset` further on in its row.
#[inline(always)]
fn pool_columns<S: Simd>(s: S, rows: &[&[f32]], columns: Range<usize>, gate_offset: usize) -> [f32; LANES] {
    let gates = gate_offset + columns.start..gate_offset + columns.end;
    let mut max = s.splat(f32::NEG_INFINITY);
    for row in rows {
        max = s.max(max, s.load(&padded(&row[gates.clone()], 0.0)));
    }
    let mut total_weight = s.splat(0.0);
    let mut sum = s.splat(0.0);
    for row in rows {
        let weight = s.exp(s.sub(s.load(&padded(&row[gates.clone()], 0.0)), max));
        total_weight = s.add(total_weight, weight);
        sum = s.mul_add(weight, s.load(&padded(&row[columns.clone()], 0.0)), sum);
    }
    s.store(s.div(sum, total_weight))
}
