//! Which rows of a latent cache a batch reads and writes, in sparse and in compressed attention.
//!
//! A table is a list of rows for each token or group. A write goes to the last row of its list, and nowhere if that is empty.

use hanzo_engine_core::batch::{Batch, ScheduledSequence};
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

/// How a sequence is cut into *groups* of consecutive tokens, each of which is summed up in one row: its *entry*.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Grouping {
    pub size: usize,
    /// Whether an entry also covers the group before its own.
    pub overlaps: bool,
}

/// The key of a table of rows. "Each ended group" is each item of [`Grouping::ended_by`].
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RowTable {
    /// For each token, the slots of all its sequence's positions, up to its own.
    Causal,
    /// For each token, the slots of this many of the latest positions, up to its own.
    Window(usize),
    /// For each ended group, the slots of its tokens.
    GroupSlots(Grouping),
    /// For each ended group, the slot of its last token. The list of a padding group is empty.
    LastSlotOfGroup(Grouping),
    /// For each [part](Grouping::parts) of each token, the row of its projection.
    NewProjections(Grouping),
    /// For each ended group, the rows of the projections that its entry is pooled from.
    GroupProjections(Grouping),
    /// For each ended group, the row of its entry. The list of a padding group is empty.
    NewEntries(Grouping),
    /// For each token, the entries of all the groups that end with it or before it.
    VisibleEntries(Grouping),
}

impl RowTable {
    pub fn compute(self, batch: &Batch) -> LatentReads {
        match self {
            Self::Causal => batch.latent_reads(),
            Self::Window(window) => window_reads(batch, window),
            Self::GroupSlots(grouping) => {
                grouping.members(batch, |sequence, position, _| slot(sequence, position))
            }
            Self::LastSlotOfGroup(grouping) => {
                grouping.destinations(batch, |sequence, group| slot(sequence, grouping.last_position(group)))
            }
            Self::NewProjections(grouping) => grouping.new_projections(batch),
            Self::GroupProjections(grouping) => grouping
                .members(batch, |sequence, position, part| grouping.projection_row(sequence, position, part)),
            Self::NewEntries(grouping) => {
                grouping.destinations(batch, |sequence, group| grouping.entry_row(sequence, group))
            }
            Self::VisibleEntries(grouping) => grouping.visible_entries(batch),
        }
    }
}

impl Grouping {
    /// How many entries a token is a part of. It has a projection for each, the later entry's first.
    pub fn parts(self) -> usize {
        if self.overlaps { 2 } else { 1 }
    }

    pub fn entries_per_block(self) -> usize {
        KV_BLOCK_SIZE.div_ceil(self.size)
    }

    /// The index of each group whose last token is in the batch, with its sequence.
    ///
    /// A sequence's groups are padded with `None` to as many as its number of tokens could end. So every decoding step
    /// has one for each sequence, and they can all be replays of one graph.
    pub fn ended_by(self, batch: &Batch) -> impl Iterator<Item = (&ScheduledSequence, Option<usize>)> {
        batch.sequences.iter().flat_map(move |sequence| {
            let mut groups = sequence.start / self.size..sequence.positions().end / self.size;
            std::iter::repeat_with(move || (sequence, groups.next())).take(sequence.len.div_ceil(self.size))
        })
    }

    fn last_position(self, group: usize) -> usize {
        (group + 1) * self.size - 1
    }

    /// For each ended group, the rows that its entry is made from. `row_of` is given a position and one of its parts.
    fn members(self, batch: &Batch, row_of: impl Fn(&ScheduledSequence, usize, usize) -> u32) -> LatentReads {
        let mut lists = LatentReads::default();
        for (sequence, group) in self.ended_by(batch) {
            let first = lists.rows.len();
            // Padding reads a row that the batch has just written, so that its unused result is at least finite.
            let written_row = row_of(sequence, sequence.start, 0);
            let mut push_group = |group: usize, part: usize| {
                let positions = group * self.size..=self.last_position(group);
                lists.rows.extend(positions.map(|position| row_of(sequence, position, part)));
            };
            match group {
                Some(group) => {
                    if self.overlaps && group > 0 {
                        push_group(group - 1, 0);
                    }
                    push_group(group, self.parts() - 1);
                }
                None => lists.rows.push(written_row),
            }
            lists.tokens.push(first..lists.rows.len());
            // Every list takes the same room, so that the table's size does not depend on which groups end.
            lists.rows.resize(first + self.parts() * self.size, written_row);
        }
        lists
    }

    /// For each ended group, the one row that `row_of` gives for it, or none if it is padding.
    fn destinations(self, batch: &Batch, row_of: impl Fn(&ScheduledSequence, usize) -> u32) -> LatentReads {
        single_rows(self.ended_by(batch).map(|(sequence, group)| Some(row_of(sequence, group?))))
    }

    fn new_projections(self, batch: &Batch) -> LatentReads {
        let mut rows = Vec::new();
        for sequence in &batch.sequences {
            for position in sequence.positions() {
                rows.extend((0..self.parts()).map(|part| self.projection_row(sequence, position, part)));
            }
        }
        single_rows(rows.into_iter().map(Some))
    }

    fn visible_entries(self, batch: &Batch) -> LatentReads {
        let mut lists = LatentReads::default();
        for sequence in &batch.sequences {
            let first = lists.rows.len();
            let groups = 0..sequence.positions().end / self.size;
            lists.rows.extend(groups.map(|group| self.entry_row(sequence, group)));
            lists
                .tokens
                .extend(sequence.positions().map(|position| first..first + (position + 1) / self.size));
        }
        lists
    }

    fn projection_row(self, sequence: &ScheduledSequence, position: usize, part: usize) -> u32 {
        window_slot(sequence, position) * self.parts() as u32 + part as u32
    }

    /// An entry is kept in the KV block of its group's last token.
    fn entry_row(self, sequence: &ScheduledSequence, group: usize) -> u32 {
        let last_position = self.last_position(group);
        let block = sequence.block_table[last_position / KV_BLOCK_SIZE];
        let index_in_block = last_position % KV_BLOCK_SIZE / self.size;
        block * self.entries_per_block() as u32 + index_in_block as u32
    }
}

/// Lists that each have one row or none.
fn single_rows(rows: impl Iterator<Item = Option<u32>>) -> LatentReads {
    let mut lists = LatentReads::default();
    for row in rows {
        let first = lists.rows.len();
        lists.rows.extend(row);
        lists.tokens.push(first..lists.rows.len());
    }
    lists
}

fn window_reads(batch: &Batch, window: usize) -> LatentReads {
    let window_start = |position: usize| (position + 1).saturating_sub(window);
    let mut lists = LatentReads::default();
    for sequence in &batch.sequences {
        let first_row = lists.rows.len();
        let listed = window_start(sequence.start)..sequence.positions().end;
        let index_of = |position: usize| first_row + position - listed.start;
        lists.rows.extend(listed.clone().map(|position| window_slot(sequence, position)));
        for position in sequence.positions() {
            lists.tokens.push(index_of(window_start(position))..index_of(position + 1));
        }
    }
    lists
}

/// Where a position is in a cache that keeps all of them, counted in tokens.
fn slot(sequence: &ScheduledSequence, position: usize) -> u32 {
    slot_in(&sequence.block_table, position)
}

/// Where a position is in a cache that has a sliding window.
fn window_slot(sequence: &ScheduledSequence, position: usize) -> u32 {
    let has_own_table = !sequence.window_block_table.is_empty();
    slot_in(if has_own_table { &sequence.window_block_table } else { &sequence.block_table }, position)
}

fn slot_in(block_table: &[u32], position: usize) -> u32 {
    block_table[position / KV_BLOCK_SIZE] * KV_BLOCK_SIZE as u32 + (position % KV_BLOCK_SIZE) as u32
}
