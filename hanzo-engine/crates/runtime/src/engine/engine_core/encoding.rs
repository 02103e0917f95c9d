//! Runs the vision and audio encoders without stalling other sequences.
//!
//! An encoder can take as long as hundreds of decoding steps. It shares the device's threads with the language model, so a
//! second thread would only compete with the first. Instead the encoder runs on the engine's thread, and calls back before
//! each of its layers, where the engine runs one step for the other sequences.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hanzo_engine_core::batch::{Batch, PromptMetadata, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_core::{Error, Result};

use super::{EngineCore, Requests, fatal_panic};
use crate::model_runner::MultimodalEncoders;

/// The items that must be encoded before a paused sequence's next step.
pub(super) struct PendingEncoderInputs {
    id: SequenceId,
    metadata: Arc<PromptMetadata>,
    items: VecDeque<Arc<MultimodalItem>>,
}

impl EngineCore {
    /// Pauses the batch's sequences that need an item that is not in the encoder cache. Returns whether there were any.
    pub(super) fn pause_for_encoder(&mut self, batch: &Batch) -> bool {
        let mut has_paused = false;
        for sequence in &batch.sequences {
            let items = self.runner.missing_encoder_inputs(sequence);
            if items.is_empty() {
                continue;
            }
            self.scheduler.pause(sequence.id);
            self.awaiting_encoder.push_back(PendingEncoderInputs {
                id: sequence.id,
                metadata: Arc::clone(&sequence.metadata),
                items: items.into(),
            });
            has_paused = true;
        }
        has_paused
    }

    /// Encodes one of a sequence's items. The sequence then resumes, or goes to the back of the queue if it needs more.
    pub(super) fn encode_next_item(
        &mut self,
        mut pending: PendingEncoderInputs,
        encoders: &MultimodalEncoders,
        requests: &Requests,
    ) -> Result<()> {
        if !self.is_live(pending.id) {
            return Ok(());
        }
        // Another sequence may have had the same item encoded meanwhile.
        if let Some(item) = pending.items.pop_front()
            && !self.runner.has_encoder_output(&pending.metadata.encoder_cache_key(&item))
        {
            self.encode(pending.id, &pending.metadata, &item, encoders, requests)?;
        }
        if pending.items.is_empty() {
            self.scheduler.resume(pending.id);
        } else {
            self.awaiting_encoder.push_back(pending);
        }
        Ok(())
    }

    /// Encodes `item` into the encoder cache. If it cannot be encoded, sequence `id` fails, and no other.
    fn encode(
        &mut self,
        id: SequenceId,
        metadata: &PromptMetadata,
        item: &MultimodalItem,
        encoders: &MultimodalEncoders,
        requests: &Requests,
    ) -> Result<()> {
        self.runner.check_weight_files()?;
        self.runner.set_encoder_adapters(&metadata.adapters);
        let started = Instant::now();

        // The encoder's callback is a `Fn`, so what it changes is in cells.
        let time_in_steps = Cell::new(Duration::ZERO);
        let fatal_error = Cell::new(None);
        let core = RefCell::new(&mut *self);
        let step_between_layers = || {
            let mut core = core.borrow_mut();
            let step_started = Instant::now();
            // While this sequence is live the engine is not idle, so receiving does not block.
            if !core.is_live(id) || !core.receive_requests(requests) {
                return Err(Error::Internal("the request was cancelled".into()));
            }
            let stepped = catch_panic(fatal_panic, || core.step());
            time_in_steps.set(time_in_steps.get() + step_started.elapsed());
            if let Err(error) = stepped {
                fatal_error.set(Some(error.clone()));
                return Err(error);
            }
            Ok(())
        };
        let encoded = catch_panic(Error::Internal, || encoders.encode(item, &step_between_layers));

        self.runner.set_encoder_adapters(&[]);
        if let Some(error) = fatal_error.take() {
            return Err(error);
        }
        self.runner.check_weight_files()?;
        self.stats.computing_seconds += started.elapsed().saturating_sub(time_in_steps.get()).as_secs_f64();
        match encoded {
            Ok(output) => {
                let in_use = self.scheduler.encoder_keys_in_use().collect();
                self.runner.cache_encoder_output(metadata.encoder_cache_key(item), output, &in_use);
            }
            Err(error) => self.fail_sequence(id, error),
        }
        Ok(())
    }

    /// Whether the sequence has neither ended nor been cancelled.
    fn is_live(&self, id: SequenceId) -> bool {
        self.generations.get(&id).is_some_and(|generation| !generation.is_cancelled())
            || self.pooling_tasks.get(&id).is_some_and(|task| !task.is_cancelled())
    }
}
