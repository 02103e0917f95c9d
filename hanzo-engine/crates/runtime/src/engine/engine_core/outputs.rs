//! The second half of a step: logits are sampled and sent as chunks, and hidden states are pooled.
//!
//! A generation can have several rows of logits in one step. While it computes prompt logprobs, it has one for each
//! prompt token. With draft tokens, it has one for its newest token and one for each draft token, and a row is valid
//! only if every draft token before it was accepted.
//!
//! With a grammar, each sampled token must be followed by the grammar's next token bitmask before the sequence can go on.
//! That is computed on another thread. The step waits briefly for it, and otherwise pauses the sequence.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hanzo_engine_backend::BatchOutput;
use hanzo_engine_core::batch::{Batch, SequenceId};
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_text::grammar::GrammarMatcher;

use super::{EngineCore, timed};
use crate::engine::GenerationChunk;
use crate::engine::bitmasks::{BitmaskResult, BitmaskTask};
use crate::engine::generation::RowValues;
use crate::model_runner::ModelOutput;

/// A step waits for bitmasks as long as the model took, but at least this long, which covers waking a thread.
const MIN_BITMASK_WAIT: Duration = Duration::from_millis(2);

struct Row<'a> {
    position: usize,
    values: RowValues<'a>,
}

/// The rows of one sequence that have not been used yet.
type Rows<'a> = std::vec::IntoIter<Row<'a>>;

#[derive(PartialEq)]
enum Sampled {
    /// The sequence has no further use for this step's rows.
    Done,
    /// The sequence has sampled a token, and needs its next bitmask before it can send that or use more rows.
    AwaitingBitmask,
}

impl EngineCore {
    pub(super) fn process_outputs(&mut self, batch: &Batch, output: ModelOutput, execution_time: Duration) {
        let ModelOutput { mut rows, mut pooled_states } = output;
        self.update_health(&rows);

        let model_rows: Vec<_> = match &mut rows {
            BatchOutput::Rows { values, row_len } => {
                values.chunks_exact_mut(*row_len).map(RowValues::Whole).collect()
            }
            BatchOutput::TopK(rows) => rows.iter().map(RowValues::TopK).collect(),
        };
        let mut model_rows = model_rows.into_iter();
        let mut pooled_rows = pooled_states.chunks_exact_mut(self.runner.hidden_size()).map(RowValues::Whole);
        let mut next_row = |position, is_pooled| {
            let values = if is_pooled { pooled_rows.next() } else { model_rows.next() };
            Some(Row { position, values: values? })
        };

        let mut finished_pooling = Vec::new();
        let mut awaiting_bitmasks = BTreeMap::new();
        for sequence in &batch.sequences {
            let id = sequence.id;
            let rows: Vec<Row> = sequence
                .output_positions()
                .map_while(|position| next_row(position, sequence.metadata.is_pooled))
                .collect();
            if let Some(task) = self.pooling_tasks.get_mut(&id) {
                for row in rows {
                    task.add(row.position, row.values.whole());
                }
                if sequence.positions().end == task.positions.end {
                    finished_pooling.push(id);
                }
            } else {
                let mut rows = rows.into_iter();
                if self.sample_rows(id, &mut rows) == Sampled::AwaitingBitmask {
                    awaiting_bitmasks.insert(id, rows);
                }
            }
        }
        self.finish_pooling(&finished_pooling);
        self.await_bitmasks(awaiting_bitmasks, Instant::now() + execution_time.max(MIN_BITMASK_WAIT));
    }

    /// A step is healthy if any of its rows is, so usually only one row is read. This comes before any output is sent,
    /// so that whoever gets an error and then asks for the model's health is told the truth.
    fn update_health(&self, output: &BatchOutput) {
        // The fold does not stop early, which lets it vectorize.
        let is_corrupt = |row: &[f32]| {
            row.iter().fold(false, |any, &value| any | value.is_nan() | (value == f32::INFINITY))
        };
        let (has_rows, is_healthy) = match output {
            BatchOutput::Rows { values, row_len } => {
                (!values.is_empty(), !values.chunks_exact(*row_len).all(is_corrupt))
            }
            // Rows that are not numbers come whole.
            BatchOutput::TopK(rows) => (!rows.is_empty(), !rows.is_empty()),
        };
        if is_healthy {
            self.status.health.succeeded();
        } else if has_rows {
            let reason = "its outputs are not numbers, so some weights are damaged";
            self.status.health.failed(&Error::InvalidModel(reason.into()));
        }
    }

    /// Runs the model's head on the pooled states of these inputs, all at once, and sends each its result.
    fn finish_pooling(&mut self, ids: &[SequenceId]) {
        if ids.is_empty() {
            return;
        }
        let pooled = ids.iter().flat_map(|id| self.pooling_tasks[id].pooled()).collect();
        let outputs = timed(&mut self.stats.computing_seconds, || {
            let outputs = catch_panic(Error::Internal, || self.runner.apply_pooling_head(pooled, ids.len()));
            self.runner.check_weight_files().and(outputs)
        });

        let mut tasks = Vec::with_capacity(ids.len());
        for &id in ids {
            tasks.extend(self.pooling_tasks.remove(&id));
            self.scheduler.remove(id);
        }
        self.publish_stats();
        for (index, task) in tasks.iter().enumerate() {
            match &outputs {
                Ok(outputs) => {
                    let row_len = outputs.len() / ids.len();
                    task.send(Ok(outputs[index * row_len..][..row_len].to_vec()));
                }
                Err(error) => task.send(Err(error.clone())),
            }
        }
    }

    /// Takes a generation's rows in turn, for as long as its draft tokens are accepted.
    fn sample_rows(&mut self, id: SequenceId, rows: &mut Rows) -> Sampled {
        // A sequence that is alone stalls no other, so it computes its bitmasks on this thread.
        let is_alone = self.generations.len() == 1 && self.pooling_tasks.is_empty();
        let num_cached_tokens = self.scheduler.num_cached_tokens(id);
        for row in rows {
            let Some(generation) = self.generations.get_mut(&id) else { break };
            let is_in_prompt = row.position + 1 < generation.sampler.tokens().len();
            let result = timed(&mut self.stats.sampling_seconds, || {
                catch_panic(Error::Internal, || {
                    if is_in_prompt {
                        generation.add_prompt_logprob(row.position, row.values.whole())
                    } else {
                        generation.sample(row.values, num_cached_tokens)
                    }
                })
            });
            if let Err(error) = result {
                self.fail_sequence(id, error);
                break;
            }
            if is_in_prompt {
                continue;
            }

            if let Some(token) = generation.sampled_token()
                && let Some(grammar) = generation.sampler.take_grammar()
            {
                let task = BitmaskTask { id, grammar, token };
                if !is_alone {
                    self.bitmask_workers.submit(&generation.group.bitmask_thread, task);
                    return Sampled::AwaitingBitmask;
                }
                let result = timed(&mut self.stats.sampling_seconds, || task.run());
                self.return_grammar(id, result.grammar);
            }
            if !self.send_and_append(id) {
                break;
            }
        }
        Sampled::Done
    }

    /// Goes on with each sequence as its bitmask arrives, and pauses those that are still waiting at `deadline`.
    fn await_bitmasks(&mut self, mut awaiting: BTreeMap<SequenceId, Rows>, deadline: Instant) {
        while !awaiting.is_empty() {
            let next = timed(&mut self.stats.sampling_seconds, || self.bitmask_workers.wait_until(deadline));
            let Some(bitmask) = next else { break };
            let id = bitmask.id;
            let Some(mut rows) = awaiting.remove(&id) else {
                // This one was asked for in an earlier step.
                self.resume_with_bitmask(bitmask);
                continue;
            };
            self.return_grammar(id, bitmask.grammar);
            if self.send_and_append(id) && self.sample_rows(id, &mut rows) == Sampled::AwaitingBitmask {
                awaiting.insert(id, rows);
            }
        }
        for id in awaiting.into_keys() {
            self.scheduler.pause(id);
            if let Some(token) = self.generations[&id].sampled_token() {
                self.scheduler.append_token(id, token);
            }
        }
    }

    /// Resumes a sequence that was paused for its bitmask, and sends its token, which the scheduler already has.
    pub(super) fn resume_with_bitmask(&mut self, bitmask: BitmaskResult) {
        self.return_grammar(bitmask.id, bitmask.grammar);
        self.scheduler.resume(bitmask.id);
        self.send_chunk(bitmask.id);
    }

    /// Gives a sampler its grammar back, or fails the sequence if the bitmask could not be computed.
    fn return_grammar(&mut self, id: SequenceId, grammar: Result<GrammarMatcher>) {
        match grammar {
            Ok(grammar) => {
                if let Some(generation) = self.generations.get_mut(&id) {
                    generation.sampler.return_grammar(grammar);
                }
            }
            Err(error) => self.fail_sequence(id, error),
        }
    }

    /// Sends the sampled token to the caller and to the scheduler. Returns whether it was an accepted draft token.
    fn send_and_append(&mut self, id: SequenceId) -> bool {
        let Some(token) = self.send_chunk(id) else { return false };
        let is_accepted = self.scheduler.append_token(id, token);
        self.stats.accepted_guesses += u64::from(is_accepted);
        is_accepted
    }

    /// Detokenizes and sends what a sequence has sampled. Returns its token, unless the sequence has ended.
    fn send_chunk(&mut self, id: SequenceId) -> Option<u32> {
        let generation = self.generations.get_mut(&id)?;
        self.stats.generated_tokens += u64::from(generation.sampled_token().is_some());
        let chunk = timed(&mut self.stats.sampling_seconds, || {
            catch_panic(Error::Internal, || Ok(generation.finish_chunk()))
        });
        if let Ok(GenerationChunk { token: Some(token), end: None, .. }) = chunk {
            generation.send(chunk);
            Some(token)
        } else {
            self.finish_sequence(id, chunk);
            None
        }
    }
}
