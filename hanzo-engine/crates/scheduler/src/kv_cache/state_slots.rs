//! The slots that hold one sequence's recurrent state, for layers such as Mamba's and gated DeltaNet's.
//!
//! A KV cache is rolled back by forgetting its last tokens, but a recurrent state cannot be. So a step writes a copy of
//! the state at each position where this sequence, or another, may have to resume: at checkpoints for the prefix cache,
//! and after each draft token. Those positions cut the step's tokens into segments, each of which reads one slot and
//! writes one.
//!
//! A position here counts tokens: the state at position `n` is the state after the first `n` tokens.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use hanzo_engine_types::StateSegment;

use super::block_pool::{BlockPool, OutOfBlocks};
use super::prefix_cache::PrefixId;

/// A slot that has a key is a checkpoint: the state after that prefix.
pub(super) type StatePool = BlockPool<PrefixId>;

#[derive(Default)]
pub(crate) struct StateSlots {
    /// The state at `num_computed_tokens`. `None` at the start of a sequence.
    current: Option<u32>,
    /// Receives the state after the next step's tokens, not counting draft tokens. It is the same slot as `current` if
    /// that may be overwritten.
    next: Option<u32>,
    /// States beyond `current`, by position: checkpoints, the states after draft tokens, and `next` once committed.
    pending: BTreeMap<usize, u32>,
}

impl StateSlots {
    /// Starts from `checkpoint`, whose reference it takes over, or else from the start of the sequence.
    pub(super) fn starting_from(checkpoint: Option<u32>) -> Self {
        Self { current: checkpoint, ..Self::default() }
    }

    /// Allocates `next`, the one slot that a step cannot do without.
    pub(super) fn allocate_next(&mut self, pool: &mut StatePool) -> Result<(), OutOfBlocks> {
        if self.next.is_some() {
            return Ok(());
        }
        let slot = match self.current {
            Some(current) if pool.is_exclusive(current) => {
                pool.acquire(current);
                current
            }
            _ => pool.allocate()?,
        };
        self.next = Some(slot);
        Ok(())
    }

    /// Allocates a slot to receive the state at `position`, unless there is one.
    pub(super) fn allocate_at(&mut self, position: usize, pool: &mut StatePool) -> Result<(), OutOfBlocks> {
        if let Entry::Vacant(entry) = self.pending.entry(position) {
            entry.insert(pool.allocate()?);
        }
        Ok(())
    }

    /// The segments of a step that computes the tokens at `positions`, and writes `next` at `next_position`.
    pub fn segments(&self, positions: Range<usize>, next_position: usize) -> Vec<StateSegment> {
        let written = self.pending.range(positions.start + 1..=positions.end);
        let mut outputs: BTreeMap<usize, u32> = written.map(|(&position, &slot)| (position, slot)).collect();
        if let Some(next) = self.next {
            outputs.insert(next_position, next);
        }

        let mut segments = Vec::with_capacity(outputs.len());
        let mut start = positions.start;
        // The draft model goes on from the state after its previous draft token, which is still pending.
        let mut from = self.pending.get(&start).copied().or(self.current);
        for (end, to) in outputs {
            segments.push(StateSegment { len: end - start, from, to });
            start = end;
            from = Some(to);
        }
        segments
    }

    /// Records that the step ran, so that `next` holds the state at `next_position`.
    pub fn commit(&mut self, next_position: usize) {
        if let Some(slot) = self.next.take() {
            self.pending.insert(next_position, slot);
        }
    }

    /// Makes the earliest pending state current, unless it is beyond `limit`. Returns its position and its slot.
    pub(super) fn advance(&mut self, limit: usize, pool: &mut StatePool) -> Option<(usize, u32)> {
        let earliest = self.pending.first_entry().filter(|entry| *entry.key() <= limit)?;
        let (position, slot) = earliest.remove_entry();
        if let Some(previous) = self.current.replace(slot) {
            pool.free(previous);
        }
        Some((position, slot))
    }

    pub(super) fn free_pending(&mut self, positions: Range<usize>, pool: &mut StatePool) {
        for (_, slot) in self.pending.extract_if(positions, |_, _| true) {
            pool.free(slot);
        }
    }

    pub(super) fn free_all(&mut self, pool: &mut StatePool) {
        for slot in std::mem::take(self).references() {
            pool.free(slot);
        }
    }

    /// A slot's id for each reference that this holds.
    pub(super) fn references(&self) -> impl Iterator<Item = u32> {
        self.pending.values().copied().chain(self.next).chain(self.current)
    }
}
