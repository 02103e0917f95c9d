//! Guessed tokens, which follow a sequence's known ones through one step, and the draft model's own steps.
//!
//! The draft model has its own cache under the same page numbers, and computes only when it is asked to guess.

use hanzo_engine_kernels::PAGE_TOKENS;

use super::Scheduler;
use crate::step::{SequenceId, Span, Step};

impl Scheduler {
    /// The running sequences that have only their newest token to compute.
    pub fn decoding(&self) -> impl Iterator<Item = SequenceId> {
        self.running
            .iter()
            .filter(|sequence| sequence.computed + 1 == sequence.tokens.len())
            .map(|sequence| sequence.id)
    }

    /// How many guesses are waiting to be checked.
    pub fn guesses(&self) -> usize {
        self.running.iter().map(|sequence| sequence.guesses.len()).sum()
    }

    /// Adds a guess to a decoding sequence's next step, unless the cache has no room for it.
    pub fn guess(&mut self, id: SequenceId, token: u32) -> bool {
        self.reserve(id, 1).map(|index| self.running[index].guesses.push_back(token)).is_some()
    }

    /// A step that brings the draft model up to each sequence's last guess, or `budget` tokens nearer.
    pub fn plan_draft(&mut self, ids: impl Iterator<Item = SequenceId>, mut budget: usize) -> Step {
        let mut step = Step::default();
        for id in ids {
            let Some(index) = self.reserve(id, 0) else { continue };
            let sequence = &self.running[index];
            let end = sequence.tokens.len() + sequence.guesses.len();
            let start = sequence.drafted.min(end - 1);
            let len = (end - start).min(budget + 1);
            budget -= len - 1;
            step.tokens.extend(sequence.tokens.iter().chain(&sequence.guesses).skip(start).take(len));
            step.spans.push(Span {
                sequence: id,
                start,
                len,
                pages: sequence.pages.clone(),
                outputs: usize::from(start + len == end),
                outline: Default::default(),
            });
        }
        Step { page_count: self.pool.created(), ..step }
    }

    pub fn commit_draft(&mut self, step: &Step) {
        for span in &step.spans {
            if let Some(sequence) = self.running.iter_mut().find(|sequence| sequence.id == span.sequence) {
                sequence.drafted = span.start + span.len;
            }
        }
    }

    /// Gives a sequence room for its tokens, its guesses and `more`, at no other's cost. Returns its index.
    fn reserve(&mut self, id: SequenceId, more: usize) -> Option<usize> {
        let index = self.running.iter().position(|sequence| sequence.id == id)?;
        let sequence = &mut self.running[index];
        while sequence.pages.len() * PAGE_TOKENS < sequence.tokens.len() + sequence.guesses.len() + more {
            sequence.pages.push(self.pool.allocate()?);
        }
        Some(index)
    }
}
