//! Encoding the tiles of images and sounds, and remembering the results for later questions.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, Backends, session};
use hanzo_engine_core::batch::{Batch, ScheduledSequence};
use hanzo_engine_core::multimodal::{Digest, MultimodalItem};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{CancelCheck, CrossAttentionInput, MultimodalRows, Tower};

/// Beyond this, the tiles that have been unused the longest are forgotten.
const KEPT_BYTES: usize = 256 << 20;

pub(super) struct EncoderCache {
    /// For sight, and for hearing, until the engine takes them.
    towers: [Option<Box<dyn Tower>>; 2],
    known: HashMap<Digest, EncoderOutput>,
    steps: u64,
    pub encoded_tiles: u64,
}

/// A model's encoders, apart from its runner, so that the runner can execute steps while a tile is being encoded.
pub struct MultimodalEncoders {
    /// For sight, and for hearing.
    towers: [Option<Box<dyn Tower>>; 2],
    backend: Arc<dyn Backend>,
    uses_gpu: bool,
}

pub struct EncoderOutput {
    by_layer: Vec<Tensor<2>>,
    bytes: usize,
    last_step: u64,
}

impl MultimodalEncoders {
    /// Calls `between_layers` before each of the tower's layers, and stops if that fails.
    pub fn encode(&self, tile: &MultimodalItem, between_layers: CancelCheck) -> Result<EncoderOutput> {
        let tower = self.towers[usize::from(tile.is_audio())].as_ref();
        let tower = tower.ok_or_else(|| Error::Internal("a tile has no tower".into()))?;
        let by_layer = session(self.uses_gpu, || tower.encode(tile, &*self.backend, between_layers))?;
        let bytes =
            by_layer.iter().map(|rows| rows.dims().iter().product::<usize>() * size_of::<f32>()).sum();
        Ok(EncoderOutput { by_layer, bytes, last_step: 0 })
    }
}

impl EncoderCache {
    /// `None` if there is no tower.
    pub fn new(towers: [Option<Box<dyn Tower>>; 2]) -> Option<Self> {
        towers.iter().any(Option::is_some).then(|| Self {
            towers,
            known: HashMap::new(),
            steps: 0,
            encoded_tiles: 0,
        })
    }

    pub fn take_towers(&mut self, backends: &Backends) -> MultimodalEncoders {
        let towers = std::mem::take(&mut self.towers);
        MultimodalEncoders { towers, backend: Arc::clone(&backends.main), uses_gpu: backends.uses_gpu }
    }

    pub fn has(&self, key: &Digest) -> bool {
        self.known.contains_key(key)
    }

    /// The span's tiles that must be encoded before it can be executed. Its others count as used.
    pub fn missing(&mut self, span: &ScheduledSequence) -> Vec<Arc<MultimodalItem>> {
        let mut missing = Vec::new();
        for (_, tile) in span.metadata.items_needed_by(span.positions()) {
            match self.known.get_mut(&span.metadata.encoder_cache_key(tile)) {
                Some(known) => known.last_step = self.steps,
                None => missing.push(Arc::clone(tile)),
            }
        }
        missing
    }

    /// Keeps a tile's encoding. To make room it forgets others, but none that is `in_use`.
    pub fn insert(&mut self, key: Digest, encoded: EncoderOutput, mut in_use: HashSet<Digest>) {
        self.known.insert(key, EncoderOutput { last_step: self.steps, ..encoded });
        in_use.insert(key);
        self.encoded_tiles += 1;
        while self.known.values().map(|known| known.bytes).sum::<usize>() > KEPT_BYTES {
            let unused = self.known.iter().filter(|(digest, _)| !in_use.contains(*digest));
            let Some((&oldest, _)) = unused.min_by_key(|(_, known)| known.last_step) else { break };
            self.known.remove(&oldest);
        }
    }

    /// The parts of the prepared tiles that are in this step.
    pub fn rows_for(&mut self, step: &Batch) -> Vec<MultimodalRows> {
        let (mut images, mut span_row) = (Vec::new(), 0);
        for span in &step.sequences {
            for (start, tile) in span.metadata.items_overlapping(span.positions()) {
                let (first, end) =
                    (span.start.max(*start), span.positions().end.min(start + tile.num_tokens()));
                let known = &self.known[&span.metadata.encoder_cache_key(tile)];
                let layers = known.by_layer.iter().take(if span.metadata.uses_cross_attention {
                    1
                } else {
                    usize::MAX
                });
                images.push(MultimodalRows {
                    first_row: span_row + first - span.start,
                    by_layer: layers.map(|rows| rows.clone().narrow(0, first - start, end - first)).collect(),
                });
            }
            span_row += span.len;
        }
        self.steps += 1;
        images
    }

    /// Each token looks at the last run of images that are next to each other. As in transformers, one that comes
    /// before any image looks at all of them, and at their padding.
    pub fn seen_by(&self, step: &Batch) -> Vec<CrossAttentionInput> {
        let (mut seen, mut span_row) = (Vec::new(), 0);
        for span in &step.sequences {
            let tiles =
                if span.metadata.uses_cross_attention { &span.metadata.multimodal_items[..] } else { &[] };
            let passed = |position| tiles.partition_point(|(start, _)| *start <= position);
            let (positions, mut row) =
                (Vec::from_iter(span.positions().filter(|_| !tiles.is_empty())), span_row);
            for run in positions.chunk_by(|&a, &b| passed(a) == passed(b)) {
                let neighbours = tiles[..passed(run[0])].chunk_by(|(a, _), (b, _)| a + 1 == *b).next_back();
                let (is_ahead, mut digest, mut features) =
                    (neighbours.is_none(), blake3::Hasher::new(), Vec::new());
                for (_, tile) in neighbours.unwrap_or(tiles) {
                    let key = span.metadata.encoder_cache_key(tile);
                    let parts = &self.known[&key].by_layer[1..];
                    let parts = if is_ahead { parts } else { &parts[..1] };
                    digest.update(&key).update(&[parts.len() as u8]);
                    features.extend_from_slice(parts);
                }
                seen.push(CrossAttentionInput {
                    rows: row..row + run.len(),
                    digest: digest.finalize().into(),
                    features,
                    is_before_first_image: is_ahead,
                });
                row += run.len();
            }
            span_row += span.len;
        }
        seen
    }
}
