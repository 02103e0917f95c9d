//! KV caches and recurrent states on a GPU. Their buffers are reallocated as they grow.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, Recurrence, RecurrenceInputs};
use hanzo_engine_gpu::{
    self as kernels, AttentionMetadata, DeviceAttentionMetadata, DeviceSegments, Gpu, Handle,
    PagedAttentionArgs, PagedKvCache, PagedLatentCache, SegmentTable,
};
use hanzo_engine_types::{AttentionSpan, StateSegment};

use super::{GpuBackend, buffer, to_engine_error};
use crate::{CacheStore, KvCache, LatentCache, PartialAttention, RowLists, Sparsity, StateSlots};

/// Pairs one kind of cache storage with the kernels that operate on it.
pub(super) struct GpuCache<Storage> {
    storage: Storage,
    // Declared last so that it is dropped last: dropping the backend returns freed buffers to the driver.
    backend: GpuBackend,
}

impl<Storage> GpuCache<Storage> {
    pub fn new(backend: &GpuBackend, storage: Storage) -> Self {
        Self { storage, backend: backend.clone() }
    }

    /// Calls `launch` with the attention metadata of `spans`, uploading it unless an earlier layer already has.
    fn with_metadata<T>(
        &self,
        spans: &[AttentionSpan],
        has_window: bool,
        launch: impl FnOnce(&DeviceAttentionMetadata) -> T,
    ) -> T {
        let metadata = AttentionMetadata::new(spans);
        let cached = &mut self.backend.uploaded().attention_metadata[usize::from(has_window)];
        cached.take_if(|cached| *cached.host_metadata() != metadata);
        launch(cached.get_or_insert_with(|| self.backend.gpu().upload_attention_metadata(metadata)))
    }

    /// The table of `segments`, which is uploaded unless an earlier layer already has.
    fn uploaded_segments(&self, segments: &[StateSegment]) -> DeviceSegments {
        let table = SegmentTable::new(segments);
        let cached = &mut self.backend.uploaded().segments;
        cached.take_if(|cached| *cached.host_table() != table);
        cached.get_or_insert_with(|| self.backend.gpu().upload_segments(table)).clone()
    }
}

/// An array of blocks or slots, in one GPU buffer or in several that each have a share of every entry.
pub(super) trait EntryBuffer: Send {
    /// The size of the first allocation.
    const MIN_ENTRIES: usize = 256;

    fn bytes_per_entry(&self) -> usize;

    fn allocated_entries(&self) -> usize;

    /// The least of an entry that a buffer can have.
    fn smallest_share(&self) -> usize {
        self.bytes_per_entry()
    }

    /// There are none until the first allocation.
    fn handles(&self) -> impl Iterator<Item = &Handle>;

    /// Copies the entries to new buffers that have room for `count`.
    fn reallocate(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error>;

    /// The slices of the buffers that hold one entry, in order.
    fn entry(&self, index: u32) -> impl Iterator<Item = Handle> {
        self.handles().map(move |buffer| {
            let words = buffer.size_in_used() as usize / size_of::<u32>() / self.allocated_entries();
            Gpu::slice(buffer, index as usize * words, words)
        })
    }
}

impl<Storage: EntryBuffer> CacheStore for GpuCache<Storage> {
    fn entry_bytes(&self) -> usize {
        self.storage.bytes_per_entry()
    }

    fn max_entries(&self) -> usize {
        self.backend.gpu().buffer_limit() / self.storage.smallest_share()
    }

    fn grow(&mut self, count: usize, limit: usize) -> Result<bool> {
        if count <= self.storage.allocated_entries() {
            return Ok(false);
        }
        // Reallocating copies every entry, so take twice what is needed and do it seldom.
        let new_count = (2 * count).max(Storage::MIN_ENTRIES).min(limit);
        self.storage.reallocate(self.backend.gpu(), new_count).map_err(to_engine_error)?;
        Ok(true)
    }

    fn read_entry(&mut self, index: u32, bytes: &mut [u8]) -> Result<()> {
        let mut entry = Vec::new();
        for share in self.storage.entry(index) {
            entry.extend(self.backend.gpu().download::<u8>(share).map_err(to_engine_error)?);
        }
        bytes.copy_from_slice(&entry);
        Ok(())
    }

    fn write_entry(&mut self, index: u32, bytes: &[u8]) -> Result<()> {
        let mut rest = bytes;
        let mut shares = self.storage.entry(index).peekable();
        while let Some(share) = shares.next() {
            // The last share gets all that is left, so that an entry of the wrong length is refused.
            let len = if shares.peek().is_some() { share.size_in_used() as usize } else { rest.len() };
            let (own, later) = rest.split_at(len);
            self.backend.gpu().overwrite(&share, bytemuck::pod_collect_to_vec(own));
            rest = later;
        }
        Ok(())
    }
}

impl EntryBuffer for PagedKvCache {
    fn bytes_per_entry(&self) -> usize {
        self.block_bytes()
    }

    fn allocated_entries(&self) -> usize {
        self.num_blocks()
    }

    fn smallest_share(&self) -> usize {
        self.head_block_bytes()
    }

    fn handles(&self) -> impl Iterator<Item = &Handle> {
        self.buffers()
    }

    fn reallocate(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_kv_cache(self, count)
    }
}

impl GpuCache<PagedKvCache> {
    fn launch_write(&self, metadata: &DeviceAttentionMetadata, keys_and_values: [Tensor<2>; 2]) {
        self.backend.gpu().write_kv_cache(&self.storage, metadata, keys_and_values.map(buffer).each_ref());
    }

    fn launch_attention(
        &self,
        metadata: &DeviceAttentionMetadata,
        queries: Tensor<2>,
        AttentionParams { scale, window, soft_cap }: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        let [_, width] = queries.dims();
        let sinks = sinks.map(buffer);
        let queries = &buffer(queries);
        let args = PagedAttentionArgs { queries, metadata, scale, window, soft_cap, sinks: sinks.as_ref() };
        self.backend.tensor(self.backend.gpu().paged_attention(&self.storage, args), width)
    }
}

impl KvCache for GpuCache<PagedKvCache> {
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]) {
        self.with_metadata(spans, false, |metadata| self.launch_write(metadata, keys_and_values));
    }

    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.with_metadata(spans, params.window.is_some(), |metadata| {
            self.launch_attention(metadata, queries, params, sinks)
        })
    }

    fn write_and_attend(
        &mut self,
        spans: &[AttentionSpan],
        [queries, keys, values]: [Tensor<2>; 3],
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.with_metadata(spans, params.window.is_some(), |metadata| {
            self.launch_write(metadata, [keys, values]);
            self.launch_attention(metadata, queries, params, sinks)
        })
    }
}

impl EntryBuffer for PagedLatentCache {
    fn bytes_per_entry(&self) -> usize {
        self.block_bytes()
    }

    fn allocated_entries(&self) -> usize {
        self.num_blocks()
    }

    fn handles(&self) -> impl Iterator<Item = &Handle> {
        self.buffer().into_iter()
    }

    fn reallocate(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_latents(self, count)
    }
}

impl LatentCache for GpuCache<PagedLatentCache> {
    fn write(&mut self, lists: &RowLists, latents: Tensor<2>) {
        let lists = self.backend.device_row_lists(lists);
        self.backend.gpu().write_latents(&self.storage, &lists, &buffer(latents));
    }

    fn attend(&self, reads: &RowLists, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2> {
        let reads = &self.backend.device_row_lists(reads);
        let queries = buffer(queries);
        let output = self.backend.gpu().latent_attention(&self.storage, reads, &queries, value_len, scale);
        self.backend.tensor(output, value_len)
    }

    fn write_and_attend(
        &mut self,
        spans: &[AttentionSpan],
        [queries, latents]: [Tensor<2>; 2],
        value_len: usize,
        scale: f32,
    ) -> Tensor<2> {
        let causal = Vec::from_iter(spans.iter().map(|&span| AttentionSpan { lookahead: 0, ..span }));
        let queries = &buffer(queries);
        let output = self.with_metadata(&causal, false, |metadata| {
            let args =
                PagedAttentionArgs { queries, metadata, scale, window: None, soft_cap: None, sinks: None };
            self.backend.gpu().paged_latent_attention(&self.storage, &buffer(latents), args, value_len)
        });
        self.backend.tensor(output, value_len)
    }

    fn select(
        &self,
        lists: &RowLists,
        queries: Tensor<2>,
        weights: Tensor<2>,
        sparsity: Sparsity,
    ) -> RowLists {
        let Sparsity { top_k, group_size } = sparsity;
        let lists = self.backend.device_row_lists(lists);
        let inputs = [queries, weights].map(buffer);
        let kept =
            self.backend.gpu().select_rows(&self.storage, &lists, inputs.each_ref(), top_k, group_size);
        self.backend.row_lists(kept)
    }

    fn extend_attention(
        &self,
        reads: &RowLists,
        queries: Tensor<2>,
        scale: f32,
        so_far: PartialAttention,
    ) -> PartialAttention {
        let [_, width] = queries.dims();
        let so_far = [so_far.output, so_far.log_sums].map(buffer);
        let [output, log_sums] = self.backend.gpu().extend_attention(
            &self.storage,
            &self.backend.device_row_lists(reads),
            &buffer(queries),
            scale,
            so_far.each_ref(),
        );
        PartialAttention {
            output: self.backend.tensor(output, width),
            log_sums: self.backend.tensor(log_sums, 1),
        }
    }

    fn pool(&self, groups: &RowLists) -> Tensor<2> {
        let pooled = self.backend.gpu().pool_latents(&self.storage, &self.backend.device_row_lists(groups));
        self.backend.tensor(pooled, self.storage.width() / 2)
    }
}

impl EntryBuffer for kernels::StateSlots {
    // A recurrent state is far larger than a KV block.
    const MIN_ENTRIES: usize = 4;

    fn bytes_per_entry(&self) -> usize {
        self.slot_bytes()
    }

    fn allocated_entries(&self) -> usize {
        self.count()
    }

    fn handles(&self) -> impl Iterator<Item = &Handle> {
        self.buffer().into_iter()
    }

    fn reallocate(&mut self, gpu: &Gpu, count: usize) -> Result<(), kernels::Error> {
        gpu.grow_slots(self, count)
    }
}

impl StateSlots for GpuCache<kernels::StateSlots> {
    fn causal_conv1d(&mut self, segments: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2> {
        let [_, width] = x.dims();
        let output = self.backend.gpu().causal_conv1d(
            &self.storage,
            &self.uploaded_segments(segments),
            &buffer(x),
            &buffer(taps),
        );
        self.backend.tensor(output, width)
    }

    fn scan(
        &mut self,
        segments: &[StateSegment],
        shape: Recurrence,
        inputs: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2> {
        let inputs = inputs.map(buffer);
        let output = self.backend.gpu().recurrent_scan(
            &self.storage,
            &self.uploaded_segments(segments),
            shape,
            inputs.as_ref(),
        );
        self.backend.tensor(output, shape.heads * shape.value_dim)
    }
}
