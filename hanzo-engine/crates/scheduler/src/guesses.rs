//! Guessed tokens, which follow a sequence's known ones through one step, and the draft model's own steps.
//!
//! The draft model has its own cache under the same page numbers, and computes only when it is asked to guess.

use hanzo_engine_core::batch::{Batch, CacheSizes, ScheduledSequence, SequenceId};

use crate::{Pools, Scheduler, Sequence};

impl Scheduler {
    /// The running sequences that have only their newest token to compute, and are not paused.
    pub fn decoding(&self) -> impl Iterator<Item = SequenceId> {
        self.running
            .iter()
            .filter(|sequence| sequence.gap() == 1 && !self.paused.contains(&sequence.id))
            .map(|sequence| sequence.id)
    }

    /// How many guesses are waiting to be checked.
    pub fn num_draft_tokens(&self) -> usize {
        self.running.iter().map(|sequence| sequence.guesses.len()).sum()
    }

    /// Adds a guess to a decoding sequence's next step, unless the cache has no room for it.
    pub fn add_draft_token(&mut self, id: SequenceId, token: u32) -> bool {
        let sequence = self.running.iter_mut().find(|sequence| sequence.id == id);
        sequence.and_then(|sequence| sequence.guess(token, &mut self.pools)).is_some()
    }

    /// A step that brings the draft model up to each sequence's last guess, or `budget` tokens nearer.
    pub fn schedule_draft(&mut self, ids: impl Iterator<Item = SequenceId>, mut budget: usize) -> Batch {
        let mut step = Batch::default();
        for id in ids {
            let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == id) else { continue };
            let end = sequence.tokens.len() + sequence.guesses.len();
            let start = sequence.drafted.min(end - 1);
            let len = (end - start).min(budget + 1);
            if sequence.reserve_draft(start + len, &mut self.pools).is_none() {
                continue;
            }
            budget -= len - 1;
            step.state_segments.extend(sequence.draft_trail.legs(start..start + len, start + len));
            step.tokens.extend(sequence.tokens.iter().chain(&sequence.guesses).skip(start).take(len));
            step.sequences.push(ScheduledSequence {
                id,
                start,
                len,
                block_table: sequence.pages.clone(),
                window_block_table: Vec::new(),
                uses_long_rope: sequence.is_long,
                num_outputs: usize::from(start + len == end),
                metadata: Default::default(),
            });
        }
        Batch {
            cache_sizes: CacheSizes {
                state_slots: self.pools.draft_states.created(),
                ..self.pools.created()
            },
            ..step
        }
    }

    pub fn commit_draft(&mut self, step: &Batch) {
        for span in &step.sequences {
            if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == span.id) {
                sequence.drafted = span.start + span.len;
                sequence.draft_trail.commit(sequence.drafted);
                sequence.draft_trail.advance(sequence.tokens.len(), &mut self.pools.draft_states);
            }
        }
    }
}

/// Guessing takes only room that is free, and never another sequence's.
impl Sequence {
    fn guess(&mut self, token: u32, pools: &mut Pools) -> Option<()> {
        let end = self.tokens.len() + self.guesses.len() + 1;
        (self.is_long || end <= pools.limits.long_rope_threshold).then_some(())?;
        self.reserve(1, pools)?;
        if pools.limits.is_recurrent {
            self.trail.stop_at(end, &mut pools.states)?;
        }
        self.guesses.push_back(token);
        Some(())
    }

    /// Gets room for a step of the draft model up to `end`.
    fn reserve_draft(&mut self, end: usize, pools: &mut Pools) -> Option<()> {
        self.reserve(0, pools)?;
        match pools.limits.has_recurrent_draft {
            false => Some(()),
            // It cannot compute a token twice, or skip one.
            true if end <= self.drafted || !self.guesses.is_empty() && end != self.drafted + 1 => None,
            true if end <= self.tokens.len() => self.draft_trail.reserve(&mut pools.draft_states),
            true => self.draft_trail.stop_at(end, &mut pools.draft_states),
        }
    }

    pub(super) fn drop_guesses(&mut self, pools: &mut Pools) {
        let guessed = self.tokens.len() + 1..usize::MAX;
        self.trail.drop_stops(guessed.clone(), &mut pools.states);
        self.draft_trail.drop_stops(guessed, &mut pools.draft_states);
        self.guesses.clear();
        self.drafted = self.drafted.min(self.tokens.len());
    }
}
