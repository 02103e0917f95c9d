//! Runs one batch through a model: its cache, its adapters, its encoders and any CUDA graph.

mod adapters;
mod broadcast;
mod disk_cache;
mod encoder_cache;
mod followers;

use std::collections::HashSet;
use std::sync::Arc;

pub use adapters::{AdapterState, NO_ADAPTERS_IN_A_CLUSTER};
use burn::tensor::Tensor;
pub use disk_cache::DiskPrefixCache;
pub use encoder_cache::MultimodalEncoders;
use encoder_cache::{EncoderCache, EncoderOutput};
pub use followers::{Followers, report_failure};
use hanzo_engine_backend::{Backends, BatchOutput, CudaGraphRunner, session};
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::{AdapterRef, Batch, CacheSizes, ScheduledSequence};
use hanzo_engine_core::multimodal::{Digest, MultimodalItem};
use hanzo_engine_layers::kv_cache::{CacheSpec, ModelCache};
use hanzo_engine_layers::{FeedForward, ForwardContext, LanguageModel, Rope, Tower, select_rows};

pub struct ModelRunner {
    /// Dropped first, since what it has recorded uses the rest.
    cuda_graphs: Option<Box<dyn CudaGraphRunner>>,
    /// Those that the last step used.
    ropes: Vec<Arc<Rope>>,
    model: LanguageModel,
    cache: ModelCache,
    encoder_cache: Option<EncoderCache>,
    generates: bool,
    adapting: AdapterState,
    disk_cache: Option<DiskPrefixCache>,
    /// The states that the last step gave for the spans that a generating model only read.
    pub pooled_hidden_states: Vec<f32>,
    backends: Backends,
    followers: Option<Followers>,
}

/// What speculative decoding has to work with.
pub struct SpeculativeConfig {
    pub max_draft_tokens: usize,
    pub draft_model: Option<ModelRunner>,
    pub ignore_cost: bool,
}

/// What the loader hands over to make a [`ModelRunner`].
pub struct RunnerParts {
    pub model: LanguageModel,
    pub cache: ModelCache,
    pub image_encoder: Option<Box<dyn Tower>>,
    pub audio_encoder: Option<Box<dyn Tower>>,
    /// Whether its outputs are logits, and not hidden states to pool.
    pub generates: bool,
    pub adapters: AdapterState,
    pub disk_cache: Option<DiskPrefixCache>,
    pub backends: Backends,
}

impl ModelRunner {
    pub fn new(parts: RunnerParts) -> Self {
        let RunnerParts {
            model,
            cache,
            image_encoder,
            audio_encoder,
            generates,
            adapters,
            disk_cache,
            backends,
        } = parts;
        // The other kinds of layer send the GPU more than a batch's usual tables, and experts are chosen on the host.
        let can_capture =
            model.backbone.state_kinds().iter().all(|spec| matches!(spec, CacheSpec::Attention { .. }))
                && !model.backbone.has_experts()
                && !model.prevents_cuda_graph
                && backends.is_single_device();
        Self {
            cuda_graphs: backends.main.cuda_graph_runner().filter(|_| can_capture),
            ropes: Vec::new(),
            model,
            cache,
            encoder_cache: EncoderCache::new([image_encoder, audio_encoder]),
            generates,
            adapting: adapters,
            disk_cache,
            pooled_hidden_states: Vec::new(),
            backends,
            followers: None,
        }
    }

    pub fn model(&self) -> &LanguageModel {
        &self.model
    }

    pub fn cache(&self) -> &ModelCache {
        &self.cache
    }

    /// Whether its outputs are logits, and not hidden states to pool.
    pub fn generates(&self) -> bool {
        self.generates
    }

    pub fn vocab_size(&self) -> usize {
        self.model.vocab_size
    }

    pub fn hidden_size(&self) -> usize {
        self.model.hidden_size
    }

    /// The memory of each kind of entry, in its cache and in any draft model's.
    pub fn entry_bytes_with(&self, draft: Option<&Self>) -> CacheSizes {
        CacheSizes::sum(draft.into_iter().chain([self]).flat_map(|runner| &runner.cache.entry_bytes).copied())
    }

    pub fn is_bidirectional(&self) -> bool {
        self.model.is_bidirectional
    }

    pub fn num_encoded_items(&self) -> u64 {
        self.encoder_cache.as_ref().map_or(0, |tiles| tiles.encoded_tiles)
    }

    /// `None` if the model neither sees nor hears.
    pub fn take_encoders(&mut self) -> Option<MultimodalEncoders> {
        self.encoder_cache.as_mut().map(|tiles| tiles.take_towers(&self.backends))
    }

    /// The tiles that must be encoded, and [kept](Self::keep_tile), before the span's step is executed.
    pub fn missing_encoder_inputs(&mut self, span: &ScheduledSequence) -> Vec<Arc<MultimodalItem>> {
        self.encoder_cache.as_mut().map(|tiles| tiles.missing(span)).unwrap_or_default()
    }

    pub fn has_encoder_output(&self, key: &Digest) -> bool {
        self.encoder_cache.as_ref().is_some_and(|tiles| tiles.has(key))
    }

    /// Chooses the adapters with which the towers encode, until this is called again.
    pub fn set_encoder_adapters(&self, adapters: &[AdapterRef]) {
        self.choose_encoder_adapters(adapters);
    }

    /// The tiles that are `in_use` are not forgotten to make room for this one.
    pub fn cache_encoder_output(&mut self, key: Digest, encoded: EncoderOutput, in_use: HashSet<Digest>) {
        if let Some(tiles) = &mut self.encoder_cache {
            tiles.insert(key, encoded, in_use);
        }
    }

    /// Makes room for a step's entries. A failure lowers the [capacity](Self::cache_capacity).
    pub fn reserve_cache(&mut self, counts: CacheSizes) -> Result<()> {
        session(self.backends.uses_gpu, || self.grow_cache(counts))
    }

    pub fn cache_capacity(&self) -> CacheSizes {
        self.cache.capacity
    }

    pub fn set_cache_capacity(&mut self, capacity: CacheSizes) {
        self.cache.capacity = capacity;
    }

    /// For tests: makes the cache run out of memory at this many blocks.
    pub fn fail_to_grow_beyond(&mut self, pages: usize) {
        self.cache.fails_beyond = Some(pages);
    }

    pub fn num_cuda_graphs(&self) -> usize {
        self.cuda_graphs.as_ref().map_or(0, |replayer| replayer.graph_count())
    }

    /// Returns a row for each of the spans' outputs: its logits, or its hidden state if the model only reads.
    /// If `best_will_do`, a row may have only its best logits.
    pub fn execute(&mut self, step: &Batch, best_will_do: bool) -> Result<BatchOutput> {
        session(self.backends.uses_gpu, || {
            self.grow_cache(step.cache_sizes)?;
            let output = match self.group() {
                Some(group) => report_failure(&group, || self.forward(step)),
                None => self.forward(step),
            };
            // Or an adapter that has been unloaded would be kept until the next step.
            self.adapting.sites.activate(Vec::new(), &[]);
            let Some(output) = output? else {
                return Ok(BatchOutput { values: Vec::new(), token_ids: Vec::new(), row_len: 1 });
            };
            let ([_, row_len], backend) = (output.dims(), &self.backends.main);
            if best_will_do {
                backend.download_top_k(output)
            } else {
                Ok(BatchOutput { values: backend.download(output)?, token_ids: Vec::new(), row_len })
            }
        })
    }

    fn grow_cache(&mut self, counts: CacheSizes) -> Result<()> {
        self.cache.grow(counts, || self.cuda_graphs.iter_mut().for_each(|replayer| replayer.clear()))
    }

    fn forward(&mut self, step: &Batch) -> Result<Option<Tensor<2>>> {
        let is_adapted = self.choose_adapters(step)?;
        let Self { model, cache, backends, ropes, generates, pooled_hidden_states: states, .. } = self;
        let (images, rows) = (
            self.encoder_cache.as_mut().map(|tiles| tiles.rows_for(step)).unwrap_or_default(),
            step.output_rows(),
        );
        if let Some(rank) = &backends.rank {
            broadcast::broadcast_batch(&rank.group, step, &images, &*backends.main)?;
        }
        let [read, predicted] = [true, false].map(|are_read| step.output_indices(are_read));
        let mut run = |pass: &mut ForwardContext| {
            let Some(hidden) = model.backbone.forward(&rows, pass)? else { return Ok(None) };
            if !*generates {
                return Ok(Some(hidden));
            }
            if let Some(hidden) = select_rows(hidden.clone(), &read, pass.backend) {
                *states = pass.backend.download(hidden)?;
            }
            select_rows(hidden, &predicted, pass.backend)
                .map(|hidden| model.logits(hidden, pass.backend))
                .transpose()
        };
        let is_plain = *generates
            && !is_adapted
            && images.is_empty()
            && predicted.len() == step.tokens.len()
            && !ropes.is_empty();
        if let Some(replayer) = self.cuda_graphs.as_mut().filter(|_| is_plain) {
            let mut run_with = |angles: Vec<_>| {
                let mut pass = ForwardContext::new(backends, step, cache, Vec::new());
                pass.rope_tables = ropes.iter().cloned().zip(angles).collect();
                // A step that fails here is run again as usual, and fails there.
                run(&mut pass).ok().flatten()
            };
            if let Some(output) =
                replayer.run(step, ropes.iter().map(|rope| rope.table(step)).collect(), &mut run_with)?
            {
                return Ok(Some(output));
            }
        }
        let mut pass = ForwardContext::new(backends, step, cache, images);
        pass.cross_attention_inputs =
            self.encoder_cache.iter().flat_map(|tiles| tiles.seen_by(step)).collect();
        let output = run(&mut pass);
        *ropes = pass.rope_tables.into_iter().map(|(rope, _)| rope).collect();
        output
    }

    /// From the pooled states of `texts` texts to their embeddings or scores, if the model makes those.
    pub fn apply_pooling_head(&self, pooled: Vec<f32>, texts: usize) -> Result<Vec<f32>> {
        if self.generates {
            return Ok(pooled);
        }
        let (width, backend) = (pooled.len() / texts, &*self.backends.main);
        session(self.backends.uses_gpu, || {
            backend.download(self.model.head.forward(backend.upload(pooled, width), backend)?)
        })
    }
}
