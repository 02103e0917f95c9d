//! The vision and audio encoders, and the cache of their outputs.
//!
//! An item is encoded once, before the first batch that needs it. Its output then serves every chunk of that prompt,
//! and later prompts with the same image or recording.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, Backends, with_device_stream};
use hanzo_engine_core::batch::{Batch, PromptMetadata, ScheduledSequence};
use hanzo_engine_core::multimodal::{Digest, MultimodalItem};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{CancelCheck, CrossAttentionInput, MultimodalRows, Tower};

/// Beyond this size, the least recently used outputs are evicted.
const MAX_CACHED_BYTES: usize = 256 << 20;

/// A model's encoders. The engine holds them apart from the runner, so that it can execute batches while one is running.
pub(crate) struct MultimodalEncoders {
    image: Option<Box<dyn Tower>>,
    audio: Option<Box<dyn Tower>>,
    backend: Arc<dyn Backend>,
    uses_gpu: bool,
}

/// What [`Tower::encode`] returned for one item.
pub(crate) struct EncoderOutput {
    tensors: Vec<Tensor<2>>,
    bytes: usize,
}

impl MultimodalEncoders {
    /// `None` if there is neither encoder.
    pub fn new(
        image: Option<Box<dyn Tower>>,
        audio: Option<Box<dyn Tower>>,
        backends: &Backends,
    ) -> Option<Self> {
        if image.is_none() && audio.is_none() {
            return None;
        }
        Some(Self { image, audio, backend: Arc::clone(&backends.main), uses_gpu: backends.uses_gpu })
    }

    /// Calls `between_layers` before each of the encoder's layers, and stops if that fails.
    pub fn encode(&self, item: &MultimodalItem, between_layers: CancelCheck) -> Result<EncoderOutput> {
        let encoder = if item.is_audio() { &self.audio } else { &self.image };
        let Some(encoder) = encoder else {
            return Err(Error::Internal("the model has no encoder for this modality".into()));
        };
        let tensors =
            with_device_stream(self.uses_gpu, || encoder.encode(item, &*self.backend, between_layers))?;
        let num_values: usize = tensors.iter().map(|tensor| tensor.dims().iter().product::<usize>()).sum();
        Ok(EncoderOutput { tensors, bytes: num_values * size_of::<f32>() })
    }
}

#[derive(Default)]
pub(super) struct EncoderCache {
    /// By [`PromptMetadata::encoder_cache_key`].
    entries: HashMap<Digest, Entry>,
    /// Counts forward passes, as the clock of `Entry::last_used`.
    clock: u64,
    num_inserted: u64,
}

struct Entry {
    output: EncoderOutput,
    last_used: u64,
}

impl EncoderCache {
    pub fn contains(&self, key: &Digest) -> bool {
        self.entries.contains_key(key)
    }

    pub fn num_inserted(&self) -> u64 {
        self.num_inserted
    }

    /// The items that `sequence` needs and the cache lacks. Those that it has are marked as used.
    pub fn missing_items(&mut self, sequence: &ScheduledSequence) -> Vec<Arc<MultimodalItem>> {
        let mut missing = Vec::new();
        for (_, item) in sequence.metadata.items_needed_by(sequence.positions()) {
            match self.entries.get_mut(&sequence.metadata.encoder_cache_key(item)) {
                Some(entry) => entry.last_used = self.clock,
                None => missing.push(Arc::clone(item)),
            }
        }
        missing
    }

    /// Adds an output, and evicts others to make room. The cache passes its limit rather than evict one that is `in_use`.
    pub fn insert(&mut self, key: Digest, output: EncoderOutput, in_use: &HashSet<Digest>) {
        self.entries.insert(key, Entry { output, last_used: self.clock });
        self.num_inserted += 1;
        while self.total_bytes() > MAX_CACHED_BYTES {
            let evictable =
                self.entries.iter().filter(|&(other, _)| *other != key && !in_use.contains(other));
            let Some((&oldest, _)) = evictable.min_by_key(|(_, entry)| entry.last_used) else { break };
            self.entries.remove(&oldest);
        }
    }

    fn total_bytes(&self) -> usize {
        self.entries.values().map(|entry| entry.output.bytes).sum()
    }

    /// The embeddings that replace the batch's placeholder tokens. A chunk of a prompt may hold only part of an item.
    pub fn multimodal_rows(&mut self, batch: &Batch) -> Vec<MultimodalRows> {
        let mut all_rows = Vec::new();
        for (first_row, sequence) in batch.sequences_with_first_rows() {
            let metadata = &sequence.metadata;
            for (item_start, item) in metadata.items_overlapping(sequence.positions()) {
                let start = sequence.start.max(*item_start);
                let end = sequence.positions().end.min(item_start + item.num_tokens());
                let tensors = &self.entries[&metadata.encoder_cache_key(item)].output.tensors;
                // With cross-attention, the tensors after the first are attended to, and replace no tokens.
                let tensors = if metadata.uses_cross_attention { &tensors[..1] } else { tensors };
                let overlap = |tensor: &Tensor<2>| tensor.clone().narrow(0, start - item_start, end - start);
                all_rows.push(MultimodalRows {
                    first_row: first_row + start - sequence.start,
                    by_layer: tensors.iter().map(overlap).collect(),
                });
            }
        }
        self.clock += 1;
        all_rows
    }

    /// What the batch's tokens attend to through cross-attention: one input for each run of tokens between two images.
    pub fn cross_attention_inputs(&self, batch: &Batch) -> Vec<CrossAttentionInput> {
        let mut inputs = Vec::new();
        for (mut row, sequence) in batch.sequences_with_first_rows() {
            let metadata = &sequence.metadata;
            if !metadata.uses_cross_attention || metadata.multimodal_items.is_empty() {
                continue;
            }
            let num_images_so_far =
                |position| metadata.multimodal_items.partition_point(|(start, _)| *start <= position);
            let counts: Vec<usize> = sequence.positions().map(num_images_so_far).collect();
            for run in counts.chunk_by(|a, b| a == b) {
                inputs.push(self.cross_attention_input(metadata, run[0], row..row + run.len()));
                row += run.len();
            }
        }
        inputs
    }

    /// The input for the tokens at `rows`, which follow the prompt's first `num_images` images.
    ///
    /// They attend to the last group of adjacent images among those. As in transformers, tokens before the first image
    /// attend to all of the prompt's images, and to their padding.
    fn cross_attention_input(
        &self,
        metadata: &PromptMetadata,
        num_images: usize,
        rows: Range<usize>,
    ) -> CrossAttentionInput {
        let all_images = &metadata.multimodal_items[..];
        let last_group = all_images[..num_images].chunk_by(|(a, _), (b, _)| a + 1 == *b).next_back();
        let is_before_first_image = last_group.is_none();

        let mut features = Vec::new();
        let mut hasher = blake3::Hasher::new();
        for (_, image) in last_group.unwrap_or(all_images) {
            let key = metadata.encoder_cache_key(image);
            let with_padding = &self.entries[&key].output.tensors[1..];
            let attended = if is_before_first_image { with_padding } else { &with_padding[..1] };
            features.extend_from_slice(attended);
            hasher.update(&key).update(&[attended.len() as u8]);
        }
        CrossAttentionInput { rows, digest: hasher.finalize().into(), features, is_before_first_image }
    }
}
