//! Keys and values that are stored once, and that any query sees whole: what cross-attention reads.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType};
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::{Backend, KvCache};

pub struct CrossAttentionKv {
    cache: Box<dyn KvCache>,
    block_table: Vec<u32>,
    len: usize,
}

impl CrossAttentionKv {
    pub fn new(
        backend: &dyn Backend,
        kind: CacheType,
        head_dim: usize,
        keys_and_values: [Tensor<2>; 2],
    ) -> Result<Self> {
        let [len, width] = keys_and_values[0].dims();
        let (mut cache, pages) =
            (backend.new_kv_cache(kind, width / head_dim, head_dim), contiguous_block_table(len));
        cache.grow(pages.len(), pages.len())?;
        cache.write(
            &[AttentionSpan { start: 0, len, lookahead: usize::MAX, block_table: &pages }],
            keys_and_values,
        );
        Ok(Self { cache, block_table: pages, len })
    }

    pub fn attend(&self, queries: Tensor<2>, scoring: AttentionParams) -> Tensor<2> {
        let spans = Vec::from_iter(non_causal_spans(queries.dims()[0], self.len, &self.block_table));
        self.cache.paged_attention(&spans, queries, scoring, None)
    }
}

/// The numbers of the first pages, as many as hold `positions`.
pub fn contiguous_block_table(positions: usize) -> Vec<u32> {
    (0..positions.div_ceil(KV_BLOCK_SIZE) as u32).collect()
}

/// Spans in which each of `queries` sees the first `keys` positions: they pose as the last of those, and look ahead.
pub fn non_causal_spans(
    queries: usize,
    keys: usize,
    pages: &[u32],
) -> impl Iterator<Item = AttentionSpan<'_>> {
    (0..queries).step_by(keys).map(move |first| {
        let len = keys.min(queries - first);
        AttentionSpan { start: keys - len, len, lookahead: usize::MAX, block_table: pages }
    })
}
