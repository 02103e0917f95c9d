//! Caches and recurrent states, each in one buffer of a GPU.

use burn::tensor::Tensor;
use hanzo_engine_gpu::{self as kernels, Attend, Gpu, Handle, KvPages, LatentPages, SpanTable, Spans};
use hanzo_engine_kernels::{Leg, Reads, Recurrence, Scoring, Span, Update};

use super::{GpuBackend, buffer, failure};
use crate::Result;
use crate::backend::{KvCache, LatentCache, Slots, Store};

pub(super) struct Kept<T>(pub T, pub GpuBackend);

/// What fills a buffer with numbered entries.
pub(super) trait Entries: Send {
    /// How many it starts with.
    const LEAST: usize = 256;

    /// The bytes of one, and how many there is room for.
    fn sizes(&self) -> [usize; 2];
    fn memory(&self) -> Option<&Handle>;
    fn move_to(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error>;

    fn entry(&self, number: u32) -> Handle {
        let words = self.sizes()[0] / size_of::<u32>();
        Gpu::part(self.memory().expect("the cache has been grown"), number as usize * words, words)
    }
}

impl<T: Entries> Store for Kept<T> {
    fn entry_bytes(&self) -> usize {
        self.0.sizes()[0]
    }

    fn max_entries(&self) -> usize {
        self.1.0.gpu.buffer_limit() / self.entry_bytes()
    }

    /// Growing moves every entry, so it is done seldom.
    fn grow(&mut self, count: usize, limit: usize) -> Result<bool> {
        let moves = count > self.0.sizes()[1];
        if moves {
            self.0.move_to(&self.1.0.gpu, (2 * count).max(T::LEAST).min(limit)).map_err(failure)?;
        }
        Ok(moves)
    }

    fn read_entry(&mut self, number: u32, bytes: &mut [u8]) -> Result<()> {
        self.1.0.gpu.download(self.0.entry(number)).map(|own| bytes.copy_from_slice(&own)).map_err(failure)
    }

    fn write_entry(&mut self, number: u32, bytes: &[u8]) -> Result<()> {
        self.1.0.gpu.overwrite(&self.0.entry(number), bytemuck::pod_collect_to_vec(bytes));
        Ok(())
    }
}

impl Entries for KvPages {
    fn sizes(&self) -> [usize; 2] {
        [self.page_bytes(), self.pages()]
    }

    fn memory(&self) -> Option<&Handle> {
        self.buffer()
    }

    fn move_to(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow(self, count)
    }
}

impl Kept<KvPages> {
    /// Gives `work` the spans as a table on the GPU, which is sent only once for all the layers that have it.
    fn with_table<T>(&self, spans: &[Span], has_window: bool, work: impl FnOnce(&SpanTable) -> T) -> T {
        let (sent, spans) = (&mut self.1.sent().spans[usize::from(has_window)], Spans::new(spans));
        sent.take_if(|table| *table.spans() != spans);
        work(sent.get_or_insert_with(|| self.1.0.gpu.upload_spans(spans)))
    }

    fn write_at(&self, table: &SpanTable, keys_and_values: [Tensor<2>; 2]) {
        self.1.0.gpu.write_cache(&self.0, table, keys_and_values.map(buffer).each_ref());
    }

    fn read_at(
        &self,
        spans: &SpanTable,
        queries: Tensor<2>,
        Scoring { scale, window, soft_cap }: Scoring,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let (Self(pages, backend), [_, width], sinks) = (self, queries.dims(), sinks.map(buffer));
        let call =
            Attend { queries: &buffer(queries), spans, scale, window, soft_cap, sinks: sinks.as_ref() };
        backend.tensor(backend.0.gpu.attend(pages, call), width)
    }
}

impl KvCache for Kept<KvPages> {
    fn write(&mut self, spans: &[Span], keys_and_values: [Tensor<2>; 2]) {
        self.with_table(spans, false, |table| self.write_at(table, keys_and_values));
    }

    fn read(
        &self,
        spans: &[Span],
        queries: Tensor<2>,
        scoring: Scoring,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.with_table(spans, scoring.window.is_some(), |spans| self.read_at(spans, queries, scoring, sinks))
    }

    fn attend(
        &mut self,
        spans: &[Span],
        [queries, keys, values]: [Tensor<2>; 3],
        scoring: Scoring,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.with_table(spans, scoring.window.is_some(), |spans| {
            self.write_at(spans, [keys, values]);
            self.read_at(spans, queries, scoring, sinks)
        })
    }
}

impl Entries for LatentPages {
    fn sizes(&self) -> [usize; 2] {
        [self.page_bytes(), self.pages()]
    }

    fn memory(&self) -> Option<&Handle> {
        self.buffer()
    }

    fn move_to(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_latents(self, count)
    }
}

impl LatentCache for Kept<LatentPages> {
    fn write(&mut self, rows: &[u32], values: Tensor<2>) {
        let Self(pages, backend) = self;
        backend.0.gpu.write_latents(pages, rows, &buffer(values));
    }

    fn attend(&self, reads: &Reads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let Self(pages, backend) = self;
        backend.tensor(
            backend.0.gpu.attend_to_latents(pages, reads, &buffer(queries), value_len, scale),
            value_len,
        )
    }

    fn rank(&self, reads: &Reads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let (Self(pages, backend), len) = (self, reads.tokens.iter().map(|own| own.len()).sum());
        backend.tensor(backend.0.gpu.rank_latents(pages, reads, &buffer(queries), &buffer(weights)), len)
    }
}

impl Entries for kernels::Slots {
    const LEAST: usize = 4;

    fn sizes(&self) -> [usize; 2] {
        [self.slot_bytes(), self.count()]
    }

    fn memory(&self) -> Option<&Handle> {
        self.buffer()
    }

    fn move_to(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_slots(self, count)
    }
}

impl Slots for Kept<kernels::Slots> {
    fn convolve(&mut self, legs: &[Leg], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let (Self(slots, backend), [_, width]) = (self, x.dims());
        backend.tensor(backend.0.gpu.convolve(slots, legs, &buffer(x), &buffer(taps)), width)
    }

    fn recur(&mut self, legs: &[Leg], shape: Recurrence, update: Update<Tensor<2>>) -> Tensor<2> {
        let (Self(slots, backend), update) = (self, update.map(buffer));
        backend
            .tensor(backend.0.gpu.recur(slots, legs, shape, update.as_ref()), shape.heads * shape.value_dim)
    }
}
