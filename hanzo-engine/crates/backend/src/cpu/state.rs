//! Caches and recurrent states in the process's own memory.

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu as kernels;
use hanzo_engine_cpu::{
    AttentionParams, EntryStorage, PagedKvCache, PagedLatentCache, Recurrence, RecurrenceInputs,
};
use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

use super::{CpuBackend, Floats};
use crate::{Backend, CacheStore, KvCache, LatentCache, StateSlots};

pub(super) struct Kept<T>(pub CpuBackend, pub T);

impl<T: EntryStorage + Send> CacheStore for Kept<T> {
    fn entry_bytes(&self) -> usize {
        self.1.entry_bytes()
    }

    /// Nothing here ever moves.
    fn grow(&mut self, count: usize, _: usize) -> Result<bool> {
        let explain = |error| Error::OutOfMemory(format!("the cache cannot grow: {error}; limit its size"));
        self.1.grow(count).map(|()| false).map_err(explain)
    }

    fn read_entry(&mut self, number: u32, mut bytes: &mut [u8]) -> Result<()> {
        self.1.for_each_part(number, |part| {
            let (own, rest) = std::mem::take(&mut bytes).split_at_mut(part.len());
            own.copy_from_slice(part);
            bytes = rest;
        });
        Ok(())
    }

    fn write_entry(&mut self, number: u32, mut bytes: &[u8]) -> Result<()> {
        self.1.for_each_part(number, |part| {
            let (own, rest) = bytes.split_at(part.len());
            part.copy_from_slice(own);
            bytes = rest;
        });
        Ok(())
    }
}

impl KvCache for Kept<PagedKvCache> {
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]) {
        let (Self(backend, pages), [keys, values]) = (self, keys_and_values.map(Floats::of));
        backend.0.write_kv_cache(pages, spans, keys.get(), values.get());
    }

    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let (Self(backend, pages), [_, width], sinks) = (self, queries.dims(), sinks.map(Floats::of));
        let sinks = sinks.as_ref().map(Floats::get);
        backend
            .upload(backend.0.paged_attention(pages, spans, Floats::of(queries).get(), scoring, sinks), width)
    }
}

impl LatentCache for Kept<PagedLatentCache> {
    fn write(&mut self, rows: &[u32], values: Tensor<2>) {
        let Self(backend, pages) = self;
        backend.0.write_latents(pages, rows, Floats::of(values).get());
    }

    fn attend(&self, reads: &LatentReads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let Self(backend, pages) = self;
        backend.upload(
            backend.0.latent_attention(pages, reads, Floats::of(queries).get(), value_len, scale),
            value_len,
        )
    }

    fn indexer_scores(&self, reads: &LatentReads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let Self(backend, pages) = self;
        let ranks =
            backend.0.indexer_scores(pages, reads, Floats::of(queries).get(), Floats::of(weights).get());
        let len = ranks.len();
        backend.upload(ranks, len)
    }
}

impl StateSlots for Kept<kernels::StateSlots> {
    fn causal_conv1d(&mut self, legs: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let (Self(backend, slots), [_, width]) = (self, x.dims());
        backend
            .upload(backend.0.causal_conv1d(slots, legs, Floats::of(x).get(), Floats::of(taps).get()), width)
    }

    fn scan(
        &mut self,
        legs: &[StateSegment],
        shape: Recurrence,
        update: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2> {
        let (Self(backend, slots), update) = (self, update.map(Floats::of));
        backend.upload(
            backend.0.recurrent_scan(slots, legs, shape, update.as_ref().map(Floats::get)),
            shape.heads * shape.value_dim,
        )
    }
}
