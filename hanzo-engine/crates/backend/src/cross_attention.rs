//! Cross-attention KV: keys and values that are written once, and that every query sees in full.
//!
//! This reuses the paged attention kernels, on a private cache whose blocks are in order.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::{Backend, KvCache};

/// The keys and values of one encoder output, for one cross-attention layer.
pub struct CrossAttentionKv {
    cache: Box<dyn KvCache>,
    block_table: Vec<u32>,
    /// The number of positions.
    len: usize,
}

impl CrossAttentionKv {
    pub fn new(
        backend: &dyn Backend,
        cache_type: CacheType,
        head_dim: usize,
        keys_and_values: [Tensor<2>; 2],
    ) -> Result<Self> {
        let [len, width] = keys_and_values[0].dims();
        let kv_heads = width / head_dim;
        let block_table = contiguous_block_table(len);
        let mut cache = backend.new_kv_cache(cache_type, kv_heads, head_dim);
        cache.grow(block_table.len(), block_table.len())?;
        let span = AttentionSpan { start: 0, len, lookahead: usize::MAX, block_table: &block_table };
        cache.write(&[span], keys_and_values);
        Ok(Self { cache, block_table, len })
    }

    /// Attends from every query to every stored position.
    pub fn attend(&self, queries: Tensor<2>, params: AttentionParams) -> Tensor<2> {
        let [query_count, _] = queries.dims();
        let spans: Vec<_> = non_causal_spans(query_count, self.len, &self.block_table).collect();
        self.cache.paged_attention(&spans, queries, params, None)
    }
}

/// The block table `0, 1, 2, ...`, with enough blocks for `positions`.
pub fn contiguous_block_table(positions: usize) -> Vec<u32> {
    (0..positions.div_ceil(KV_BLOCK_SIZE) as u32).collect()
}

/// Spans in which each of `query_count` queries sees all of the first `key_count` positions.
///
/// A span sees no position past its own end. So the queries are cut into runs of at most `key_count`, and each run
/// is placed at the last positions, with unlimited lookahead.
pub fn non_causal_spans(
    query_count: usize,
    key_count: usize,
    block_table: &[u32],
) -> impl Iterator<Item = AttentionSpan<'_>> {
    (0..query_count).step_by(key_count).map(move |first_query| {
        let len = key_count.min(query_count - first_query);
        AttentionSpan { start: key_count - len, len, lookahead: usize::MAX, block_table }
    })
}
