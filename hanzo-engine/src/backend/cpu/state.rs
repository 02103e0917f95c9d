//! Caches and recurrent states in the process's own memory.

use burn::tensor::Tensor;
use hanzo_engine_kernels::{
    self as kernels, Entries, KvPages, LatentPages, Leg, Reads, Recurrence, Scoring, Span, Update,
};

use super::{CpuBackend, Floats};
use crate::backend::{Backend, KvCache, LatentCache, Slots, Store};
use crate::{Error, Result};

pub(super) struct Kept<T>(pub CpuBackend, pub T);

impl<T: Entries + Send> Store for Kept<T> {
    fn entry_bytes(&self) -> usize {
        self.1.entry_bytes()
    }

    /// Nothing here ever moves.
    fn grow(&mut self, count: usize, _: usize) -> Result<bool> {
        let explain = |error| Error::OutOfMemory(format!("the cache cannot grow: {error}; limit its size"));
        self.1.grow(count).map(|()| false).map_err(explain)
    }

    fn read_entry(&mut self, number: u32, mut bytes: &mut [u8]) -> Result<()> {
        self.1.visit(number, |part| {
            let (own, rest) = std::mem::take(&mut bytes).split_at_mut(part.len());
            own.copy_from_slice(part);
            bytes = rest;
        });
        Ok(())
    }

    fn write_entry(&mut self, number: u32, mut bytes: &[u8]) -> Result<()> {
        self.1.visit(number, |part| {
            let (own, rest) = bytes.split_at(part.len());
            part.copy_from_slice(own);
            bytes = rest;
        });
        Ok(())
    }
}

impl KvCache for Kept<KvPages> {
    fn write(&mut self, spans: &[Span], keys_and_values: [Tensor<2>; 2]) {
        let (Self(backend, pages), [keys, values]) = (self, keys_and_values.map(Floats::of));
        backend.0.write_cache(pages, spans, keys.get(), values.get());
    }

    fn read(
        &self,
        spans: &[Span],
        queries: Tensor<2>,
        scoring: Scoring,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let (Self(backend, pages), [_, width], sinks) = (self, queries.dims(), sinks.map(Floats::of));
        let sinks = sinks.as_ref().map(Floats::get);
        backend.upload(backend.0.attend(pages, spans, Floats::of(queries).get(), scoring, sinks), width)
    }
}

impl LatentCache for Kept<LatentPages> {
    fn write(&mut self, rows: &[u32], values: Tensor<2>) {
        let Self(backend, pages) = self;
        backend.0.write_latents(pages, rows, Floats::of(values).get());
    }

    fn attend(&self, reads: &Reads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let Self(backend, pages) = self;
        backend.upload(
            backend.0.attend_to_latents(pages, reads, Floats::of(queries).get(), value_len, scale),
            value_len,
        )
    }

    fn rank(&self, reads: &Reads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let Self(backend, pages) = self;
        let ranks =
            backend.0.rank_latents(pages, reads, Floats::of(queries).get(), Floats::of(weights).get());
        let len = ranks.len();
        backend.upload(ranks, len)
    }
}

impl Slots for Kept<kernels::Slots> {
    fn convolve(&mut self, legs: &[Leg], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let (Self(backend, slots), [_, width]) = (self, x.dims());
        backend.upload(backend.0.convolve(slots, legs, Floats::of(x).get(), Floats::of(taps).get()), width)
    }

    fn recur(&mut self, legs: &[Leg], shape: Recurrence, update: Update<Tensor<2>>) -> Tensor<2> {
        let (Self(backend, slots), update) = (self, update.map(Floats::of));
        backend.upload(
            backend.0.recur(slots, legs, shape, update.as_ref().map(Floats::get)),
            shape.heads * shape.value_dim,
        )
    }
}
