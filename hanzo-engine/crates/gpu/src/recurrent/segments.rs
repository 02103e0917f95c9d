//! A batch's segments, as one buffer of words that all recurrent layers read.
//!
//! A segment may start from a slot that an earlier one wrote, so some must run in order. Those form a *chain*,
//! which one unit or cube takes from start to end. Chains share no slot that is written, and run at once.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_types::StateSegment;

use super::StateSlots;
use crate::{Gpu, bounds};

/// The words of a segment: its first token, its length, `from + 1` or zero if it has no `from`, `to`, and the
/// length of the chain that it starts, which is zero if it continues one.
const SEGMENT_WORDS: usize = 5;

/// A batch's segments, on the host.
#[derive(Clone, PartialEq)]
pub struct SegmentTable {
    words: Vec<u32>,
    layout: SegmentLayout,
    highest_slot: Option<u32>,
}

/// The sizes of a table, which decide how kernels are launched on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SegmentLayout {
    pub(super) segments: usize,
    pub(super) tokens: usize,
    pub(super) longest: usize,
}

/// A table whose words are on a GPU.
#[derive(Clone)]
pub struct DeviceSegments {
    table: SegmentTable,
    buffer: Handle,
    /// The fewest slots that a kernel has used this table, or a clone of it, on.
    fewest_slots: Arc<AtomicUsize>,
}

impl SegmentTable {
    /// Describes a batch.
    pub fn new(segments: &[StateSegment]) -> Self {
        let mut words = Vec::new();
        let mut tokens = 0_usize;
        for (segment, chain_len) in segments.iter().zip(chain_lens(segments)) {
            let from = segment.from.map_or(0, |from| from.wrapping_add(1));
            words.extend([tokens as u32, segment.len as u32, from, segment.to, chain_len]);
            tokens = tokens.saturating_add(segment.len);
        }
        let longest = segments.iter().map(|segment| segment.len).max().unwrap_or(0);
        let highest_slot = segments.iter().flat_map(slots_of).max();
        Self { words, layout: SegmentLayout { segments: segments.len(), tokens, longest }, highest_slot }
    }

    /// The contents of the buffer.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The sizes that kernels are launched with.
    pub fn layout(&self) -> SegmentLayout {
        self.layout
    }
}

fn slots_of(segment: &StateSegment) -> impl Iterator<Item = u32> {
    segment.from.into_iter().chain([segment.to])
}

/// For each segment, the length of the chain that it starts. A chain runs from the first use of a slot that is
/// written to its last.
fn chain_lens(segments: &[StateSegment]) -> Vec<u32> {
    let mut last_uses: HashMap<_, _> = segments.iter().map(|segment| (segment.to, 0)).collect();
    for (index, segment) in segments.iter().enumerate() {
        for slot in slots_of(segment) {
            last_uses.entry(slot).and_modify(|last| *last = index);
        }
    }
    let mut lens = vec![0; segments.len()];
    let mut chain = 0..0;
    for (index, segment) in segments.iter().enumerate() {
        if index == chain.end {
            chain.start = index;
        }
        for last in slots_of(segment).filter_map(|slot| last_uses.get(&slot)) {
            chain.end = chain.end.max(last + 1);
        }
        lens[chain.start] += 1;
    }
    lens
}

impl Gpu {
    /// Copies the table to the GPU.
    pub fn upload_segments(&self, table: SegmentTable) -> DeviceSegments {
        let buffer = self.upload(table.words.clone());
        // SAFETY: the buffer was just filled with the words of `table`. The result holds its only handle and
        // never writes to it, so it holds those words whenever a kernel reads it.
        unsafe { DeviceSegments::in_buffer(table, buffer) }
    }
}

impl DeviceSegments {
    /// Wraps a table that is already on the GPU, among the inputs of a CUDA graph.
    ///
    /// # Safety
    ///
    /// Whenever a kernel reads the result, `buffer` must hold the words of `table`, or of another table that
    /// [`check_replacement`](Self::check_replacement) accepted after that kernel was captured.
    pub unsafe fn in_buffer(table: SegmentTable, buffer: Handle) -> Self {
        Self { table, buffer, fewest_slots: Arc::new(AtomicUsize::new(usize::MAX)) }
    }

    /// The table that this was made from.
    pub fn host_table(&self) -> &SegmentTable {
        &self.table
    }

    /// Panics unless every kernel that was launched on this table could have been launched, unchanged, on
    /// `table`.
    pub fn check_replacement(&self, table: &SegmentTable) {
        bounds::same_layout(self.table.layout, table.layout);
        bounds::indices("slot", table.highest_slot, self.fewest_slots.load(Relaxed));
    }

    /// The buffer, for a kernel that uses it on `slots`. Panics unless every slot that it names exists.
    pub(super) fn buffer_for(&self, slots: &StateSlots) -> &Handle {
        bounds::indices("slot", self.table.highest_slot, slots.count());
        self.fewest_slots.fetch_min(slots.count(), Relaxed);
        &self.buffer
    }
}

/// A segment, inside a kernel.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Segment {
    pub first_token: usize,
    pub len: usize,
    has_from: bool,
    /// The offsets of the two slots. A segment with no `from` has that of slot 0, which exists since `to` does.
    from: usize,
    pub to: usize,
}

#[cube]
impl Segment {
    pub fn new(table: &[u32], index: usize, slot_len: usize) -> Segment {
        let at = index * SEGMENT_WORDS;
        let from = table[at + 2] as usize;
        Segment {
            first_token: table[at] as usize,
            len: table[at + 1] as usize,
            has_from: from > 0,
            from: (max(from, 1) - 1) * slot_len,
            to: table[at + 3] as usize * slot_len,
        }
    }

    /// Value number `at` of the state that the segment starts from.
    pub fn initial(&self, slots: &mut [f32], at: usize) -> f32 {
        select(self.has_from, slots[self.from + at], 0.0)
    }
}

/// One past the last segment of the chain that starts at segment `first`, of `count`. If none starts there, it
/// is `first`.
#[cube]
pub(super) fn chain_end(table: &[u32], first: usize, count: usize) -> usize {
    first + select(first < count, table[min(first, count - 1) * SEGMENT_WORDS + 4] as usize, 0usize)
}
