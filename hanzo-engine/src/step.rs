//! One scheduled step, as plain integers.

use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_kernels::{Leg, PAGE_TOKENS, Reads};

use crate::picture::{Digest, Tile};

/// The most tokens of an image that may all see each other, and so lengthen a step.
pub(crate) const MAX_TOKENS_TOGETHER: usize = 4096;

/// Names a sequence for as long as it is scheduled.
pub(crate) type SequenceId = u64;

/// Names the sequences that were submitted together, such as a request's choices. Later ones have larger ids.
pub(crate) type RequestId = u64;

#[derive(Debug, Default)]
pub(crate) struct Step {
    /// The spans' tokens, one span after another.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    /// The same tokens, as recurrent layers take them. Empty if there are no such layers.
    pub legs: Vec<Leg>,
    /// Every number of a page or a slot is below these.
    pub counts: Shares,
}

/// A number for each of the kinds of entry that a cache has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct Shares {
    pub pages: usize,
    /// The pages of layers with a window, which a sequence gives back as it goes.
    pub window_pages: usize,
    /// Slots for the state of recurrent layers.
    pub states: usize,
}

impl Shares {
    pub fn combine(self, other: Self, each: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            pages: each(self.pages, other.pages),
            window_pages: each(self.window_pages, other.window_pages),
            states: each(self.states, other.states),
        }
    }

    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, next| sum.combine(next, usize::saturating_add))
    }

    /// The memory of this many entries, each of which takes `bytes`.
    pub fn memory(self, bytes: Self) -> u64 {
        let Self { pages, window_pages, states } = self.combine(bytes, usize::saturating_mul);
        pages.saturating_add(window_pages).saturating_add(states) as u64
    }
}

/// Some of a cache's entries, by number.
#[derive(Debug, Default)]
pub(crate) struct EntrySet {
    pub pages: Vec<u32>,
    pub window_pages: Vec<u32>,
    pub states: Vec<u32>,
}

/// The consecutive tokens that one sequence computes in a step.
#[derive(Debug)]
pub(crate) struct Span {
    pub sequence: SequenceId,
    /// The position of the first token.
    pub start: usize,
    pub len: usize,
    /// The sequence's cache pages, in order.
    pub pages: Vec<u32>,
    /// The same for layers with a window, unless it is empty. Those before the window are no longer its own.
    pub window_pages: Vec<u32>,
    /// Whether the sequence has outgrown the model's rope for short ones.
    pub is_long: bool,
    /// How many of its last tokens need their logits.
    pub outputs: usize,
    pub outline: Arc<Outline>,
}

/// What a prompt's token ids leave unsaid.
#[derive(Debug, Default)]
pub(crate) struct Outline {
    /// The tiles of its images and sounds, each with the position of the first token that it replaces, in order.
    pub tiles: Vec<(usize, Arc<Tile>)>,
    /// Whether any token may look at any tile, through cross-attention.
    pub sees_all_tiles: bool,
    /// Runs of tokens that all see each other, in order. A step never ends inside one.
    pub together: Vec<Range<usize>>,
    /// Where the second of a pair of texts starts, for the models that mark it.
    pub second_text: Option<usize>,
    /// Where its first turn ends. Other prompts are likely to share all before that.
    pub preamble: usize,
    /// In the order of their ids.
    pub adapters: Vec<AdapterRef>,
    /// Whether its tokens' states are wanted from a model that generates, and not their logits.
    pub is_read: bool,
}

/// A loaded adapter, which lasts as long as a sequence uses it.
#[derive(Clone, Debug)]
pub(crate) struct AdapterRef {
    /// It is never reused.
    pub id: u64,
    /// Stands for its weights in a saved context. It is zeros if none is saved.
    pub digest: Digest,
    /// Only the runner knows what this is.
    pub weights: Arc<dyn std::any::Any + Send + Sync>,
}

impl Outline {
    /// The tiles that the tokens at `positions` depend on directly.
    pub fn tiles_for(&self, positions: Range<usize>) -> impl Iterator<Item = &(usize, Arc<Tile>)> {
        self.tiles_in(if self.sees_all_tiles { 0..usize::MAX } else { positions })
    }

    /// What the encoder cache knows a tile by. Adapters can change an encoder, so they are part of it.
    pub fn tile_key(&self, tile: &Tile) -> Digest {
        self.adapters
            .iter()
            .fold(tile.digest, |key, adapter| blake3::keyed_hash(&key, &adapter.id.to_le_bytes()).into())
    }

    /// The tiles that have a token in `positions`.
    pub fn tiles_in(&self, positions: Range<usize>) -> impl Iterator<Item = &(usize, Arc<Tile>)> {
        let passed = self.tiles.partition_point(|(start, tile)| start + tile.tokens() <= positions.start);
        self.tiles[passed..].iter().take_while(move |(start, _)| *start < positions.end)
    }

    /// The first place from `position` on at which a step may end.
    pub fn next_break(&self, position: usize) -> usize {
        self.together
            .iter()
            .find(|run| run.start < position && position < run.end)
            .map_or(position, |run| run.end)
    }

    pub fn pictures(&self) -> impl Iterator<Item = &(usize, Arc<Tile>)> {
        self.tiles.iter().filter(|(_, tile)| !tile.is_sound())
    }

    /// A token's time, row and column, where a tile takes only as many positions as its longer side has tokens.
    pub fn place(&self, position: usize) -> [usize; 3] {
        let mut saved = 0;
        for (start, tile) in self.pictures().take_while(|(start, _)| *start <= position) {
            let (origin, index) = (start - saved, position - start);
            if index < tile.tokens() {
                return [origin, origin + index / tile.columns, origin + index % tile.columns];
            }
            saved += tile.tokens() - tile.rows.max(tile.columns);
        }
        [position - saved; 3]
    }
}

impl Span {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    fn row_of(&self, position: usize) -> u32 {
        self.pages[position / PAGE_TOKENS] * PAGE_TOKENS as u32 + (position % PAGE_TOKENS) as u32
    }

    /// The positions whose output is needed.
    pub fn output_positions(&self) -> Range<usize> {
        self.start + self.len - self.outputs..self.start + self.len
    }
}

impl Step {
    /// The position of each token in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().flat_map(Span::positions)
    }

    /// The spans as attention takes them: cut so that each part is either causal or seen whole.
    pub fn attention_spans(&self, has_window: bool) -> Vec<hanzo_engine_kernels::Span<'_>> {
        let mut parts = Vec::with_capacity(self.spans.len());
        for span in &self.spans {
            let Range { mut start, end } = span.positions();
            let pages =
                if has_window && !span.window_pages.is_empty() { &span.window_pages } else { &span.pages };
            let mut cut_at = |cut: usize, ahead| {
                let len = cut.clamp(start, end) - start;
                parts.extend((len > 0).then_some(hanzo_engine_kernels::Span { start, len, ahead, pages }));
                start += len;
            };
            for run in &span.outline.together {
                cut_at(run.start, 0);
                cut_at(run.end, usize::MAX);
            }
            cut_at(end, 0);
        }
        parts
    }

    /// Each token's own row of a latent cache.
    pub fn new_rows(&self) -> Vec<u32> {
        self.spans.iter().flat_map(|span| span.positions().map(|position| span.row_of(position))).collect()
    }

    /// For each token, the rows of a latent cache up to its own.
    pub fn reads(&self) -> Reads {
        let mut reads = Reads::default();
        for span in &self.spans {
            let first = reads.rows.len();
            reads.rows.extend((0..span.positions().end).map(|position| span.row_of(position)));
            reads.tokens.extend(span.positions().map(|position| first..first + position + 1));
        }
        reads
    }

    /// For each of the outputs, whether it is a state that is only read.
    pub fn outputs_read(&self) -> impl Iterator<Item = bool> {
        self.spans.iter().flat_map(|span| std::iter::repeat_n(span.outline.is_read, span.outputs))
    }

    /// The indices of the outputs that are only read, or of the others.
    pub fn outputs_that(&self, are_read: bool) -> Vec<usize> {
        (0..)
            .zip(self.outputs_read())
            .filter(|&(_, is_read)| is_read == are_read)
            .map(|(row, _)| row)
            .collect()
    }

    /// The indices of the tokens whose logits are needed.
    pub fn output_rows(&self) -> Vec<usize> {
        let mut end = 0;
        let rows = self.spans.iter().flat_map(|span| {
            end += span.len;
            end - span.outputs..end
        });
        rows.collect()
    }
}
