//! The slots that hold one sequence's recurrent state.
//!
//! Such a state cannot be cut back, so a step leaves a copy wherever the sequence, or another, may have to resume.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::ops::Range;

use hanzo_engine_types::StateSegment;

use crate::pages::PrefixId;
use crate::pool::Pool;

/// A slot that has a key is a snapshot of the state after that prefix.
pub(super) type States = Pool<PrefixId>;

#[derive(Default)]
pub(super) struct Trail {
    /// After the tokens that are computed and known. `None` before the first.
    current: Option<u32>,
    /// For the state after the known tokens of the next step. It is the current one if that may be overwritten.
    next: Option<u32>,
    /// For the states at other positions: snapshots before that, and guesses after it.
    stops: BTreeMap<usize, u32>,
}

impl Trail {
    pub fn from(snapshot: Option<u32>) -> Self {
        Self { current: snapshot, ..Self::default() }
    }

    /// Gets the one slot that a step cannot do without.
    pub fn reserve(&mut self, states: &mut States) -> Option<()> {
        self.next = self.next.or_else(|| match self.current {
            Some(current) if states.is_private(current) => Some(states.hold(current)),
            _ => states.allocate(),
        });
        self.next.map(drop)
    }

    pub fn stop_at(&mut self, position: usize, states: &mut States) -> Option<()> {
        if let Entry::Vacant(stop) = self.stops.entry(position) {
            stop.insert(states.allocate()?);
        }
        Some(())
    }

    pub fn drop_stops(&mut self, positions: Range<usize>, states: &mut States) {
        self.stops.extract_if(positions, |_, _| true).for_each(|(_, slot)| states.release(slot));
    }

    /// The legs of a step through `positions`, whose known tokens end at `known`.
    pub fn legs(&self, positions: Range<usize>, known: usize) -> impl Iterator<Item = StateSegment> + use<> {
        let mut ends = BTreeMap::from_iter(
            self.stops.range(positions.start + 1..=positions.end).map(|(&end, &slot)| (end, slot)),
        );
        ends.extend(self.next.map(|slot| (known, slot)));
        let first = (positions.start, self.stops.get(&positions.start).copied().or(self.current));
        ends.into_iter().scan(first, |(start, from), (end, to)| {
            Some(StateSegment { len: end - std::mem::replace(start, end), from: from.replace(to), to })
        })
    }

    /// Records that those legs were computed.
    pub fn commit(&mut self, known: usize) {
        self.stops.extend(self.next.take().map(|slot| (known, slot)));
    }

    /// Moves on to the next state that was computed, unless that is beyond `known`. Returns its position and its slot.
    pub fn advance(&mut self, known: usize, states: &mut States) -> Option<(usize, u32)> {
        let (position, slot) = self.stops.first_entry().filter(|stop| *stop.key() <= known)?.remove_entry();
        self.current.replace(slot).into_iter().for_each(|older| states.release(older));
        Some((position, slot))
    }

    pub fn slots(&self) -> impl Iterator<Item = u32> + Clone {
        self.stops.values().copied().chain(self.next).chain(self.current)
    }

    pub fn release(self, states: &mut States) {
        self.slots().for_each(|slot| states.release(slot));
    }
}
