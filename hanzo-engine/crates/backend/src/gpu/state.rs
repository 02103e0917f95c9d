//! Caches and recurrent states, each in one buffer of a GPU.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, Recurrence, RecurrenceInputs};
use hanzo_engine_gpu::{
    self as kernels, AttentionMetadata, DeviceAttentionMetadata, Gpu, Handle, PagedAttentionArgs,
    PagedKvCache, PagedLatentCache,
};
use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

use super::{GpuBackend, buffer, failure};
use crate::{CacheStore, KvCache, LatentCache, StateSlots};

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
        Gpu::slice(self.memory().expect("the cache has been grown"), number as usize * words, words)
    }
}

impl<T: Entries> CacheStore for Kept<T> {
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

impl Entries for PagedKvCache {
    fn sizes(&self) -> [usize; 2] {
        [self.block_bytes(), self.num_blocks()]
    }

    fn memory(&self) -> Option<&Handle> {
        self.buffer()
    }

    fn move_to(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_kv_cache(self, count)
    }
}

impl Kept<PagedKvCache> {
    /// Gives `work` the spans as a table on the GPU, which is sent only once for all the layers that have it.
    fn with_table<T>(
        &self,
        spans: &[AttentionSpan],
        has_window: bool,
        work: impl FnOnce(&DeviceAttentionMetadata) -> T,
    ) -> T {
        let (sent, spans) =
            (&mut self.1.sent().spans[usize::from(has_window)], AttentionMetadata::new(spans));
        sent.take_if(|table| *table.host_metadata() != spans);
        work(sent.get_or_insert_with(|| self.1.0.gpu.upload_attention_metadata(spans)))
    }

    fn write_at(&self, table: &DeviceAttentionMetadata, keys_and_values: [Tensor<2>; 2]) {
        self.1.0.gpu.write_kv_cache(&self.0, table, keys_and_values.map(buffer).each_ref());
    }

    fn read_at(
        &self,
        spans: &DeviceAttentionMetadata,
        queries: Tensor<2>,
        AttentionParams { scale, window, soft_cap }: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let (Self(pages, backend), [_, width], sinks) = (self, queries.dims(), sinks.map(buffer));
        let call = PagedAttentionArgs {
            queries: &buffer(queries),
            metadata: spans,
            scale,
            window,
            soft_cap,
            sinks: sinks.as_ref(),
        };
        backend.tensor(backend.0.gpu.paged_attention(pages, call), width)
    }
}

impl KvCache for Kept<PagedKvCache> {
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]) {
        self.with_table(spans, false, |table| self.write_at(table, keys_and_values));
    }

    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.with_table(spans, scoring.window.is_some(), |spans| self.read_at(spans, queries, scoring, sinks))
    }

    fn write_and_attend(
        &mut self,
        spans: &[AttentionSpan],
        [queries, keys, values]: [Tensor<2>; 3],
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.with_table(spans, scoring.window.is_some(), |spans| {
            self.write_at(spans, [keys, values]);
            self.read_at(spans, queries, scoring, sinks)
        })
    }
}

impl Entries for PagedLatentCache {
    fn sizes(&self) -> [usize; 2] {
        [self.block_bytes(), self.num_blocks()]
    }

    fn memory(&self) -> Option<&Handle> {
        self.buffer()
    }

    fn move_to(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_latents(self, count)
    }
}

impl LatentCache for Kept<PagedLatentCache> {
    fn write(&mut self, rows: &[u32], values: Tensor<2>) {
        let Self(pages, backend) = self;
        backend.0.gpu.write_latents(pages, rows, &buffer(values));
    }

    fn attend(&self, reads: &LatentReads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let Self(pages, backend) = self;
        backend.tensor(
            backend.0.gpu.latent_attention(pages, reads, &buffer(queries), value_len, scale),
            value_len,
        )
    }

    fn indexer_scores(&self, reads: &LatentReads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let (Self(pages, backend), len) = (self, reads.tokens.iter().map(|own| own.len()).sum());
        backend.tensor(backend.0.gpu.indexer_scores(pages, reads, &buffer(queries), &buffer(weights)), len)
    }
}

impl Entries for kernels::StateSlots {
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

impl StateSlots for Kept<kernels::StateSlots> {
    fn causal_conv1d(&mut self, legs: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let (Self(slots, backend), [_, width]) = (self, x.dims());
        backend.tensor(backend.0.gpu.causal_conv1d(slots, legs, &buffer(x), &buffer(taps)), width)
    }

    fn scan(
        &mut self,
        legs: &[StateSegment],
        shape: Recurrence,
        update: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2> {
        let (Self(slots, backend), update) = (self, update.map(buffer));
        backend.tensor(
            backend.0.gpu.recurrent_scan(slots, legs, shape, update.as_ref()),
            shape.heads * shape.value_dim,
        )
    }
}
