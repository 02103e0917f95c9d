//! What becomes of a step's rows: logits are sampled and sent as pieces, and hidden states are pooled.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hanzo_engine_backend::BatchOutput;
use hanzo_engine_core::batch::{Batch, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_text::grammar::GrammarMatcher;

use super::{Worker, timed};
use crate::engine::GenerationChunk;
use crate::engine::masks::{Mask, Task};

/// Masks are waited for as long as their step took, but at least this long, which covers waking a thread.
const LEAST_PATIENCE: Duration = Duration::from_millis(2);

/// A row's values, and the token of each if they are only the best logits.
type Row<'a> = (&'a mut [f32], &'a [u32]);

/// One sequence's rows, each with the position that it follows.
type Rows<'a> = std::vec::IntoIter<(usize, Row<'a>)>;

impl Worker {
    pub(super) fn take_outputs(&mut self, step: &Batch, outputs: BatchOutput, computing_time: Duration) {
        let BatchOutput { mut values, token_ids: tokens, row_len } = outputs;
        let mut states = std::mem::take(&mut self.runner.pooled_hidden_states);
        self.judge_health(&values, row_len);

        let tokens = tokens.chunks_exact(row_len).chain(std::iter::repeat(&[][..]));
        let mut predicted = values.chunks_exact_mut(row_len).zip(tokens);
        let mut states = states.chunks_exact_mut(self.runner.hidden_size()).map(|state| (state, &[][..]));
        let mut fully_read = Vec::new();
        let mut awaiting_masks = BTreeMap::new();
        for span in &step.sequences {
            let id = span.id;
            let own: &mut dyn Iterator<Item = Row> =
                if span.metadata.is_pooled { &mut states } else { &mut predicted };
            let mut rows = Vec::from_iter(span.output_positions().zip(own)).into_iter();
            if let Some(summary) = self.summaries.get_mut(&id) {
                rows.for_each(|(position, (state, _))| summary.add(position, state));
                if span.positions().end == summary.positions.end {
                    fully_read.push(id);
                }
            } else if self.sample_rows(id, &mut rows) {
                awaiting_masks.insert(id, rows);
            }
        }
        self.conclude(&fully_read);
        self.await_masks(awaiting_masks, Instant::now() + computing_time.max(LEAST_PATIENCE));
    }

    /// A step is sound if any of its rows is, so usually only one row is read. This comes before any answer is sent, so
    /// that whoever gets an error and then asks for the model's health is told the truth.
    fn judge_health(&self, values: &[f32], row_len: usize) {
        let is_unsound = |row: &[f32]| {
            row.iter().fold(false, |any, &value| any | value.is_nan() | (value == f32::INFINITY))
        };
        if !values.chunks_exact(row_len).all(is_unsound) {
            self.health.succeeded();
        } else if !values.is_empty() {
            self.health.failed(&Error::InvalidModel(
                "its outputs are not numbers, so some weights are damaged".into(),
            ));
        }
    }

    /// Ends the summaries whose last tokens have been read.
    fn conclude(&mut self, ids: &[SequenceId]) {
        if ids.is_empty() {
            return;
        }
        let pooled = ids.iter().flat_map(|id| self.summaries[id].pooled()).collect();
        let outputs = timed(&mut self.stats.computing_seconds, || {
            catch_panic(Error::Internal, || self.runner.apply_pooling_head(pooled, ids.len()))
        });
        let summaries: Vec<_> = ids.iter().filter_map(|id| self.summaries.remove(id)).collect();
        ids.iter().for_each(|&id| self.scheduler.remove(id));
        self.publish();
        for (index, summary) in summaries.iter().enumerate() {
            let own = |outputs: &Vec<f32>| {
                let len = outputs.len() / ids.len();
                outputs[index * len..][..len].to_vec()
            };
            summary.send(outputs.as_ref().map(own).map_err(Error::clone));
        }
    }

    /// Samples from a sequence's rows for as long as its guesses are right. Returns whether it stopped to wait for a mask.
    fn sample_rows(&mut self, id: SequenceId, rows: &mut Rows) -> bool {
        // A sequence that is alone stalls no other, and is spared the trip to another thread.
        let is_alone = self.generations.len() == 1 && self.summaries.is_empty();
        let cached = self.scheduler.num_cached_tokens(id);
        for (position, logits) in rows {
            let Some(generation) = self.generations.get_mut(&id) else { break };
            let draw = || catch_panic(Error::Internal, || generation.draw(position, logits, cached));
            match timed(&mut self.stats.sampling_seconds, draw) {
                Ok(true) => {}
                Ok(false) => continue,
                Err(error) => {
                    self.fail(id, error);
                    break;
                }
            }
            if let Some(token) = generation.drawn_token()
                && let Some(guide) = generation.sampler.take_grammar()
            {
                let task = Task { id, guide, token };
                if !is_alone {
                    self.masks.start(&generation.siblings.mask_thread, task);
                    return true;
                }
                let guide = timed(&mut self.stats.sampling_seconds, || task.run());
                self.return_guide(id, guide);
            }
            if !self.emit_and_append(id) {
                break;
            }
        }
        false
    }

    /// Goes on with each sequence as its mask comes. Those whose masks have not come by `deadline` are paused.
    fn await_masks(&mut self, mut awaiting: BTreeMap<SequenceId, Rows>, deadline: Instant) {
        while !awaiting.is_empty()
            && let Some((id, guide)) =
                timed(&mut self.stats.sampling_seconds, || self.masks.wait_until(deadline))
        {
            let Some(mut rows) = awaiting.remove(&id) else {
                self.take_late_mask((id, guide));
                continue;
            };
            self.return_guide(id, guide);
            if self.emit_and_append(id) && self.sample_rows(id, &mut rows) {
                awaiting.insert(id, rows);
            }
        }
        for id in awaiting.into_keys() {
            self.scheduler.pause(id);
            if let Some(token) = self.generations[&id].drawn_token() {
                self.scheduler.append_token(id, token);
            }
        }
    }

    /// Takes the mask of a paused sequence, whose token the scheduler has already.
    pub(super) fn take_late_mask(&mut self, (id, guide): Mask) {
        self.return_guide(id, guide);
        self.scheduler.resume(id);
        self.emit(id);
    }

    /// A mask that could not be computed fails its sequence.
    fn return_guide(&mut self, id: SequenceId, guide: Result<GrammarMatcher>) {
        match (guide, self.generations.get_mut(&id)) {
            (Ok(guide), Some(generation)) => generation.sampler.return_grammar(guide),
            (Ok(_), None) => {}
            (Err(error), _) => self.fail(id, error),
        }
    }

    /// Returns whether the token was guessed, so that the sequence's next row of logits is of use.
    fn emit_and_append(&mut self, id: SequenceId) -> bool {
        let was_guessed = self.emit(id).is_some_and(|token| self.scheduler.append_token(id, token));
        self.stats.accepted_guesses += u64::from(was_guessed);
        was_guessed
    }

    /// Sends the piece that a sequence has drawn. Returns its token, unless the sequence has ended.
    fn emit(&mut self, id: SequenceId) -> Option<u32> {
        let generation = self.generations.get_mut(&id)?;
        self.stats.generated_tokens += u64::from(generation.drawn_token().is_some());
        let finish = || catch_panic(Error::Internal, || Ok(generation.finish_piece()));
        let piece = timed(&mut self.stats.sampling_seconds, finish);
        let Ok(GenerationChunk { token: Some(token), end: None, .. }) = piece else {
            self.end(id, piece);
            return None;
        };
        generation.send(piece);
        Some(token)
    }
}
