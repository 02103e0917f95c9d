//! The model runner: executes one batch, and owns everything on the device that this takes.
//!
//! That is the model's weights, the tensors of its KV cache, the encoder cache, the loaded
//! adapters, any draft head and any CUDA graphs. The runner knows nothing of requests or of scheduling. A [`Batch`] tells it which
//! tokens to compute and which blocks to use, and it returns a row of logits or a hidden state for each output.
//!
//! In a cluster the leader's runner broadcasts each batch, and the followers run it too.

mod adapters;
mod broadcast;
mod cuda_graph;
mod disk_cache;
mod draft_head;
mod encoder_cache;
mod followers;

use std::collections::HashSet;
use std::sync::Arc;

pub use adapters::{AdapterState, NO_ADAPTERS_IN_A_CLUSTER};
use burn::tensor::Tensor;
pub use disk_cache::DiskPrefixCache;
pub use draft_head::DraftHeadRunner;
pub(crate) use draft_head::DraftLogits;
pub(crate) use encoder_cache::MultimodalEncoders;
use encoder_cache::{EncoderCache, EncoderOutput};
pub use followers::{Followers, report_failure};
use hanzo_engine_backend::{Backends, BatchOutput, CudaGraphRunner, PoolUsage, with_device_stream};
use hanzo_engine_core::batch::{Batch, CacheSizes, ScheduledSequence};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::{Digest, MultimodalItem};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::kv_cache::ModelCache;
use hanzo_engine_layers::{FeedForward, ForwardContext, LanguageModel, TableKeys, Tower, select_rows};
use hanzo_engine_types::TopKRequest;

pub struct ModelRunner {
    /// Declared first so that it is dropped first: the graphs point into the weights and the cache.
    cuda_graphs: Option<Box<dyn CudaGraphRunner>>,
    /// The tables that eager forward passes have read, which are inputs of the CUDA graphs.
    table_keys: TableKeys,
    model: LanguageModel,
    generates: bool,
    cache: ModelCache,
    /// The vision and audio encoders, until the engine takes them.
    encoders: Option<MultimodalEncoders>,
    encoder_cache: EncoderCache,
    adapters: AdapterState,
    disk_cache: Option<DiskPrefixCache>,
    backends: Backends,
    followers: Option<Followers>,
    draft_head: Option<DraftHeadRunner>,
}

/// What the loader hands over to make a [`ModelRunner`].
pub struct RunnerParts {
    pub model: LanguageModel,
    pub cache: ModelCache,
    pub image_encoder: Option<Box<dyn Tower>>,
    pub audio_encoder: Option<Box<dyn Tower>>,
    /// Whether the model's outputs are logits, and not hidden states to pool.
    pub generates: bool,
    pub adapters: AdapterState,
    pub disk_cache: Option<DiskPrefixCache>,
    pub backends: Backends,
}

/// A batch's outputs on the host, in the order of its sequences.
pub(crate) struct ModelOutput {
    /// A row for each output of the sequences that are not `is_pooled`: logits, or hidden states if the model does not
    /// generate.
    pub rows: BatchOutput,
    /// A hidden state for each output of the sequences that are `is_pooled`.
    pub pooled_states: Vec<f32>,
}

/// The same outputs, with `rows` still on the device.
#[derive(Default)]
struct ForwardOutput {
    rows: Option<Tensor<2>>,
    pooled_states: Vec<f32>,
    /// What a draft head reads: the final hidden states, or the residual streams that they were mixed from.
    states: Option<Tensor<2>>,
}

/// The forward pass.
impl ModelRunner {
    pub fn new(parts: RunnerParts) -> Self {
        let backends = &parts.backends;
        Self {
            cuda_graphs: backends.main.cuda_graph_runner().filter(|_| backends.is_single_device()),
            table_keys: TableKeys::default(),
            encoders: MultimodalEncoders::new(parts.image_encoder, parts.audio_encoder, backends),
            encoder_cache: EncoderCache::default(),
            model: parts.model,
            generates: parts.generates,
            cache: parts.cache,
            adapters: parts.adapters,
            disk_cache: parts.disk_cache,
            backends: parts.backends,
            followers: None,
            draft_head: None,
        }
    }

    /// Runs `batch`, whose multimodal items must be in the encoder cache.
    ///
    /// With `top_k`, the logits may come as only the highest of each row.
    pub(crate) fn execute(&mut self, batch: &Batch, top_k: Option<&TopKRequest>) -> Result<ModelOutput> {
        with_device_stream(self.backends.uses_gpu, || {
            self.grow_cache(batch.cache_sizes)?;
            let output = match self.group() {
                Some(group) => report_failure(&group, || self.forward(batch, top_k)),
                None => catch_panic(Error::Internal, || self.forward(batch, top_k)),
            };
            self.adapters.deactivate();
            // A GPU reports a failure when logits are read. Without any, the chunk would pass for cached. And after a
            // panic, a GPU's own error says more.
            if self.backends.uses_gpu
                && (output.is_err() || batch.sequences.iter().all(|sequence| sequence.num_outputs == 0))
            {
                self.backends.check_for_failures()?;
            }
            output
        })
    }

    fn forward(&mut self, batch: &Batch, top_k: Option<&TopKRequest>) -> Result<ModelOutput> {
        let has_adapters = self.activate_adapters(batch)?;
        let multimodal_rows = self.encoder_cache.multimodal_rows(batch);
        if let Some(rank) = &self.backends.rank {
            broadcast::broadcast_batch(&rank.group, batch, &multimodal_rows, &*self.backends.main)?;
        }

        let cross_attention_inputs = self.encoder_cache.cross_attention_inputs(batch);
        let is_plain_decode = self.generates
            && !has_adapters
            && self.draft_head.is_none()
            && multimodal_rows.is_empty()
            && cross_attention_inputs.is_empty()
            && batch.logits_indices().len() == batch.tokens.len();
        if is_plain_decode && let Some(rows) = self.run_cuda_graph(batch, top_k)? {
            return Ok(ModelOutput { rows, pooled_states: Vec::new() });
        }

        let mut context = ForwardContext::new(&self.backends, batch, &mut self.cache, multimodal_rows);
        context.cross_attention_inputs = cross_attention_inputs;
        let needs_all_states = self.draft_head.as_ref().is_some_and(|head| head.reads_prompts);
        let ForwardOutput { rows, pooled_states, states } =
            run_model(&self.model, self.generates, needs_all_states, &mut context)?;
        let table_keys = context.tables.keys;
        self.add_graph_inputs(&table_keys);
        if let Some(head) = &mut self.draft_head {
            let states = states.map(|states| self.backends.main.download(states)).transpose()?;
            head.record(batch, &states.unwrap_or_default());
        }
        Ok(ModelOutput { rows: self.download(rows, top_k)?, pooled_states })
    }

    fn download(&self, rows: Option<Tensor<2>>, top_k: Option<&TopKRequest>) -> Result<BatchOutput> {
        let Some(rows) = rows else { return Ok(BatchOutput::EMPTY) };
        if let Some(request) = top_k {
            return self.backends.main.download_top_k(rows, request);
        }
        let [_, row_len] = rows.dims();
        Ok(BatchOutput::Rows { values: self.backends.main.download(rows)?, row_len })
    }

    /// Whether asking for only the top k logits saves time.
    pub(crate) fn selects_top_k(&self) -> bool {
        self.generates && self.backends.main.selects_top_k()
    }

    /// Turns the pooled states of `num_inputs` inputs into embeddings or scores. A generative model has no such head.
    pub(crate) fn apply_pooling_head(&self, pooled: Vec<f32>, num_inputs: usize) -> Result<Vec<f32>> {
        if self.generates {
            return Ok(pooled);
        }
        let backend = &*self.backends.main;
        let width = pooled.len() / num_inputs;
        with_device_stream(self.backends.uses_gpu, || {
            let output = self.model.head.forward(backend.upload(pooled, width), backend)?;
            backend.download(output)
        })
    }
}

/// Runs the layers, and then the LM head on the rows that need logits. The states are those of the outputs alone,
/// unless it `needs_all_states`.
fn run_model(
    model: &LanguageModel,
    generates: bool,
    needs_all_states: bool,
    context: &mut ForwardContext,
) -> Result<ForwardOutput> {
    let batch = context.batch;
    let mut output = ForwardOutput::default();
    let output_rows = batch.output_rows();
    let state_rows = if needs_all_states { (0..batch.tokens.len()).collect() } else { output_rows.clone() };
    let Some(hidden) = model.backbone.forward(&state_rows, context)? else { return Ok(output) };
    output.states = context.final_streams.take().or_else(|| Some(hidden.clone()));
    let hidden =
        if needs_all_states { select_rows(hidden, &output_rows, context.backend) } else { Some(hidden) };
    let Some(hidden) = hidden else { return Ok(output) };
    if !generates {
        output.rows = Some(hidden);
        return Ok(output);
    }
    if let Some(hidden) = select_rows(hidden.clone(), &batch.pooled_indices(), context.backend) {
        output.pooled_states = context.backend.download(hidden)?;
    }
    if let Some(hidden) = select_rows(hidden, &batch.logits_indices(), context.backend) {
        output.rows = Some(model.logits(hidden, context.backend)?);
    }
    Ok(output)
}

/// The KV cache.
impl ModelRunner {
    pub fn cache(&self) -> &ModelCache {
        &self.cache
    }

    /// The bytes of one block or slot of each kind, over all the layers of this model, its draft head and any `draft` model.
    pub fn entry_bytes_with_draft(&self, draft: Option<&Self>) -> CacheSizes {
        let caches = draft.map(Self::cache).into_iter().chain(self.draft_head_cache()).chain([&self.cache]);
        CacheSizes::sum(caches.flat_map(|cache| &cache.entry_bytes).copied())
    }

    /// Grows the cache to `sizes` ahead of a batch. A failure lowers the [capacity](Self::cache_capacity).
    pub(crate) fn reserve_cache(&mut self, sizes: CacheSizes) -> Result<()> {
        with_device_stream(self.backends.uses_gpu, || self.grow_cache(sizes))
    }

    fn grow_cache(&mut self, sizes: CacheSizes) -> Result<()> {
        self.cache.grow(sizes, || {
            // The cache's buffers are moving, and the graphs hold their addresses.
            if let Some(cuda_graphs) = &mut self.cuda_graphs {
                cuda_graphs.clear();
            }
        })
    }

    pub fn cache_capacity(&self) -> CacheSizes {
        self.cache.capacity
    }

    pub fn set_cache_capacity(&mut self, capacity: CacheSizes) {
        self.cache.capacity = capacity;
        if let Some(head) = &mut self.draft_head {
            head.cache.capacity = capacity;
        }
    }

    /// For tests: makes the cache run out of memory beyond this many blocks.
    pub fn fail_to_grow_beyond(&mut self, num_blocks: usize) {
        self.cache.fails_beyond = Some(num_blocks);
    }
}

/// Multimodal inputs.
impl ModelRunner {
    /// `None` if the model takes only text.
    pub(crate) fn take_encoders(&mut self) -> Option<MultimodalEncoders> {
        self.encoders.take()
    }

    /// The items that must be encoded and [cached](Self::cache_encoder_output) before `sequence` can be executed.
    pub(crate) fn missing_encoder_inputs(
        &mut self,
        sequence: &ScheduledSequence,
    ) -> Vec<Arc<MultimodalItem>> {
        self.encoder_cache.missing_items(sequence)
    }

    pub(crate) fn has_encoder_output(&self, key: &Digest) -> bool {
        self.encoder_cache.contains(key)
    }

    /// Adds `output` to the encoder cache, which evicts none of the keys `in_use` to make room.
    pub(crate) fn cache_encoder_output(
        &mut self,
        key: Digest,
        output: EncoderOutput,
        in_use: &HashSet<Digest>,
    ) {
        self.encoder_cache.insert(key, output, in_use);
    }
}

/// Facts and statistics.
impl ModelRunner {
    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    /// Whether the model's outputs are logits, and not hidden states to pool.
    pub fn generates(&self) -> bool {
        self.generates
    }

    pub fn is_bidirectional(&self) -> bool {
        self.model.is_bidirectional
    }

    pub fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    pub(crate) fn hidden_size(&self) -> usize {
        self.model.hidden_size
    }

    pub(crate) fn num_encoded_items(&self) -> u64 {
        self.encoder_cache.num_inserted()
    }

    pub(crate) fn pool_usage(&self) -> PoolUsage {
        self.backends.main.pool_usage()
    }

    pub(crate) fn num_cuda_graphs(&self) -> usize {
        self.cuda_graphs.as_ref().map_or(0, |cuda_graphs| cuda_graphs.graph_count())
    }
}
