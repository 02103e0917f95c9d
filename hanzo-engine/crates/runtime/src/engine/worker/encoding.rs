//! Encodes the tiles of images and sounds, with a step for the other sequences before each of the encoder's layers.
//!
//! The encoder and the model share the device's threads, so they take turns on the engine's thread, and do not compete.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hanzo_engine_core::batch::{Batch, PromptMetadata, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};

use super::{Requests, Worker, panicked};
use crate::MultimodalEncoders;

/// The tiles that a paused sequence needs for its next step.
pub(super) struct MissingTiles {
    id: SequenceId,
    outline: Arc<PromptMetadata>,
    tiles: VecDeque<Arc<MultimodalItem>>,
}

impl Worker {
    /// Pauses the step's sequences that need a tile to be encoded. Returns whether there were any.
    pub(super) fn pause_for_tiles(&mut self, step: &Batch) -> bool {
        let earlier = self.awaiting_tiles.len();
        for span in &step.sequences {
            let tiles = self.runner.missing_encoder_inputs(span);
            if !tiles.is_empty() {
                self.scheduler.pause(span.id);
                let outline = Arc::clone(&span.metadata);
                self.awaiting_tiles.push_back(MissingTiles { id: span.id, outline, tiles: tiles.into() });
            }
        }
        self.awaiting_tiles.len() > earlier
    }

    /// Encodes one of a sequence's tiles. If it needs more, it goes to the back of the queue.
    pub(super) fn encode_next_tile(
        &mut self,
        mut missing: MissingTiles,
        towers: &MultimodalEncoders,
        requests: &Requests,
    ) -> Result<()> {
        if !self.is_wanted(missing.id) {
            return Ok(());
        }
        if let Some(tile) = missing.tiles.pop_front()
            && !self.runner.has_encoder_output(&missing.outline.encoder_cache_key(&tile))
        {
            self.encode(&missing, &tile, towers, requests)?;
        }
        if missing.tiles.is_empty() {
            self.scheduler.resume(missing.id);
        } else {
            self.awaiting_tiles.push_back(missing);
        }
        Ok(())
    }

    /// A tile that cannot be encoded fails its own sequence, and no other.
    fn encode(
        &mut self,
        sequence: &MissingTiles,
        tile: &MultimodalItem,
        towers: &MultimodalEncoders,
        requests: &Requests,
    ) -> Result<()> {
        let &MissingTiles { id, ref outline, .. } = sequence;
        self.runner.check_files()?;
        self.runner.set_encoder_adapters(&outline.adapters);
        let started = Instant::now();
        let time_in_steps = Cell::new(Duration::ZERO);
        let fatal = Cell::new(None);
        let worker = RefCell::new(&mut *self);
        let between_layers = || {
            let (mut worker, paused) = (worker.borrow_mut(), Instant::now());
            // While this sequence is wanted the engine is not idle, so receiving does not wait.
            if !(worker.is_wanted(id) && worker.receive(requests)) {
                return Err(Error::Internal("the request was cancelled".into()));
            }
            let stepped = catch_panic(panicked, || worker.timed_step());
            time_in_steps.set(time_in_steps.get() + paused.elapsed());
            stepped.map(drop).inspect_err(|error| fatal.set(Some(error.clone())))
        };
        let encoded = catch_panic(Error::Internal, || towers.encode(tile, &between_layers));
        self.runner.set_encoder_adapters(&[]);
        if let Some(error) = fatal.take() {
            return Err(error);
        }
        self.stats.computing_seconds += started.elapsed().saturating_sub(time_in_steps.get()).as_secs_f64();
        match encoded {
            Ok(encoded) => self.runner.cache_encoder_output(
                outline.encoder_cache_key(tile),
                encoded,
                self.scheduler.encoder_keys_in_use().collect(),
            ),
            Err(error) => self.fail(id, error),
        }
        Ok(())
    }

    fn is_wanted(&self, id: SequenceId) -> bool {
        self.generations.get(&id).is_some_and(|generation| !generation.is_cancelled())
            || self.summaries.get(&id).is_some_and(|summary| !summary.is_cancelled())
    }
}
