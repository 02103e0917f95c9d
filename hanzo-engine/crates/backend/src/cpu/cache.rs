//! KV caches and recurrent states in host memory.

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{
    AttentionParams, EntryStorage, PagedKvCache, PagedLatentCache, Recurrence, RecurrenceInputs,
};
use hanzo_engine_types::{AttentionSpan, StateSegment};

use super::{Contiguous, CpuBackend};
use crate::{Backend, CacheStore, KvCache, LatentCache, PartialAttention, RowLists, Sparsity, StateSlots};

/// Pairs one kind of cache storage with the kernels that operate on it.
pub(super) struct CpuCache<Storage> {
    backend: CpuBackend,
    storage: Storage,
}

impl<Storage> CpuCache<Storage> {
    pub fn new(backend: &CpuBackend, storage: Storage) -> Self {
        Self { backend: backend.clone(), storage }
    }
}

impl<Storage: EntryStorage + Send> CacheStore for CpuCache<Storage> {
    fn entry_bytes(&self) -> usize {
        self.storage.entry_bytes()
    }

    fn grow(&mut self, count: usize, _limit: usize) -> Result<bool> {
        self.storage
            .grow(count)
            .map_err(|error| Error::OutOfMemory(format!("the cache cannot grow: {error}; limit its size")))?;
        // Host storage never moves an existing entry.
        Ok(false)
    }

    fn read_entry(&mut self, index: u32, bytes: &mut [u8]) -> Result<()> {
        let mut offset = 0;
        self.storage.for_each_part(index, |part| {
            bytes[offset..][..part.len()].copy_from_slice(part);
            offset += part.len();
        });
        Ok(())
    }

    fn write_entry(&mut self, index: u32, bytes: &[u8]) -> Result<()> {
        let mut offset = 0;
        self.storage.for_each_part(index, |part| {
            part.copy_from_slice(&bytes[offset..][..part.len()]);
            offset += part.len();
        });
        Ok(())
    }
}

impl KvCache for CpuCache<PagedKvCache> {
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]) {
        let [keys, values] = keys_and_values.map(Contiguous::new);
        self.backend.cpu.write_kv_cache(&mut self.storage, spans, &keys, &values);
    }

    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let [_, width] = queries.dims();
        let queries = Contiguous::new(queries);
        let sinks = sinks.map(Contiguous::new);
        let output =
            self.backend.cpu.paged_attention(&self.storage, spans, &queries, params, sinks.as_deref());
        self.backend.upload(output, width)
    }
}

impl LatentCache for CpuCache<PagedLatentCache> {
    fn write(&mut self, lists: &RowLists, latents: Tensor<2>) {
        let [_, width] = latents.dims();
        let lists = lists.to_host();
        for (range, latent) in lists.tokens.iter().zip(Contiguous::new(latents).chunks_exact(width)) {
            if let Some(&row) = lists.rows[range.clone()].last() {
                self.backend.cpu.write_latents(&mut self.storage, &[row], latent);
            }
        }
    }

    fn attend(&self, reads: &RowLists, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let queries = Contiguous::new(queries);
        let output =
            self.backend.cpu.latent_attention(&self.storage, &reads.to_host(), &queries, value_len, scale);
        self.backend.upload(output, value_len)
    }

    fn select(
        &self,
        lists: &RowLists,
        queries: Tensor<2>,
        weights: Tensor<2>,
        sparsity: Sparsity,
    ) -> RowLists {
        let [queries, weights] = [queries, weights].map(Contiguous::new);
        sparsity.select(&lists.to_host(), |keys| {
            self.backend.cpu.indexer_scores(&self.storage, keys, &queries, &weights)
        })
    }

    fn extend_attention(
        &self,
        reads: &RowLists,
        queries: Tensor<2>,
        scale: f32,
        so_far: PartialAttention,
    ) -> PartialAttention {
        let [queries, mut output, mut log_sums] =
            [queries, so_far.output, so_far.log_sums].map(Contiguous::new);
        self.backend.cpu.extend_attention(
            &self.storage,
            &reads.to_host(),
            &queries,
            scale,
            &mut output,
            &mut log_sums,
        );
        PartialAttention { output: output.into_tensor(), log_sums: log_sums.into_tensor() }
    }

    fn pool(&self, groups: &RowLists) -> Tensor<2> {
        let groups = groups.to_host();
        let pooled = self.backend.cpu.pool_latents(&self.storage, &groups);
        let width = pooled.len() / groups.tokens.len();
        self.backend.upload(pooled, width)
    }
}

impl StateSlots for CpuCache<hanzo_engine_cpu::StateSlots> {
    fn causal_conv1d(&mut self, segments: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let [_, width] = x.dims();
        let [x, taps] = [x, taps].map(Contiguous::new);
        let output = self.backend.cpu.causal_conv1d(&mut self.storage, segments, &x, &taps);
        self.backend.upload(output, width)
    }

    fn scan(
        &mut self,
        segments: &[StateSegment],
        shape: Recurrence,
        inputs: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2> {
        let inputs = inputs.map(Contiguous::new);
        let slices = inputs.as_ref().map(|input| &input[..]);
        let output = self.backend.cpu.recurrent_scan(&mut self.storage, segments, shape, slices);
        self.backend.upload(output, shape.heads * shape.value_dim)
    }
}
