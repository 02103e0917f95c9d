//! Keys and values that are stored once, and that any query sees whole: what cross-attention reads.

use burn::tensor::Tensor;
use hanzo_engine_kernels::{CacheType, PAGE_TOKENS, Scoring, Span};

use super::{Backend, KvCache};
use crate::Result;

pub(crate) struct Memory {
    cache: Box<dyn KvCache>,
    pages: Vec<u32>,
    len: usize,
}

impl Memory {
    pub fn new(
        backend: &dyn Backend,
        kind: CacheType,
        head_dim: usize,
        keys_and_values: [Tensor<2>; 2],
    ) -> Result<Self> {
        let [len, width] = keys_and_values[0].dims();
        let (mut cache, pages) = (backend.kv_cache(kind, width / head_dim, head_dim), pages_for(len));
        cache.grow(pages.len(), pages.len())?;
        cache.write(&[Span { start: 0, len, ahead: usize::MAX, pages: &pages }], keys_and_values);
        Ok(Self { cache, pages, len })
    }

    pub fn attend(&self, queries: Tensor<2>, scoring: Scoring) -> Tensor<2> {
        let spans = Vec::from_iter(seeing(queries.dims()[0], self.len, &self.pages));
        self.cache.read(&spans, queries, scoring, None)
    }
}

/// The numbers of the first pages, as many as hold `positions`.
pub(crate) fn pages_for(positions: usize) -> Vec<u32> {
    (0..positions.div_ceil(PAGE_TOKENS) as u32).collect()
}

/// Spans in which each of `queries` sees the first `keys` positions: they pose as the last of those, and look ahead.
pub(crate) fn seeing(queries: usize, keys: usize, pages: &[u32]) -> impl Iterator<Item = Span<'_>> {
    (0..queries).step_by(keys).map(move |first| {
        let len = keys.min(queries - first);
        Span { start: keys - len, len, ahead: usize::MAX, pages }
    })
}
