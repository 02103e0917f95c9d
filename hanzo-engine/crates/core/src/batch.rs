//! One scheduled step, as plain integers.

use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads, StateSegment};

use crate::multimodal::{Digest, MultimodalItem};

/// The most tokens of an image that may all see each other, and so lengthen a step.
pub const MAX_BIDIRECTIONAL_TOKENS: usize = 4096;

/// Names a sequence for as long as it is scheduled.
pub type SequenceId = u64;

/// Names the sequences that were submitted together, such as a request's choices. Later ones have larger ids.
pub type RequestId = u64;

#[derive(Debug, Default)]
pub struct Batch {
    /// The spans' tokens, one span after another.
    pub tokens: Vec<u32>,
    pub sequences: Vec<ScheduledSequence>,
    /// The same tokens, as recurrent layers take them. Empty if there are no such layers.
    pub state_segments: Vec<StateSegment>,
    /// Every number of a page or a slot is below these.
    pub cache_sizes: CacheSizes,
}

/// A number for each of the kinds of entry that a cache has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CacheSizes {
    pub blocks: usize,
    /// The pages of layers with a window, which a sequence gives back as it goes.
    pub window_blocks: usize,
    /// Slots for the state of recurrent layers.
    pub state_slots: usize,
}

impl CacheSizes {
    pub fn zip_with(self, other: Self, each: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            blocks: each(self.blocks, other.blocks),
            window_blocks: each(self.window_blocks, other.window_blocks),
            state_slots: each(self.state_slots, other.state_slots),
        }
    }

    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, next| sum.zip_with(next, usize::saturating_add))
    }

    /// The memory of this many entries, each of which takes `bytes`.
    pub fn total_bytes(self, bytes: Self) -> u64 {
        let Self { blocks: pages, window_blocks: window_pages, state_slots: states } =
            self.zip_with(bytes, usize::saturating_mul);
        pages.saturating_add(window_pages).saturating_add(states) as u64
    }
}

/// Some of a cache's entries, by number.
#[derive(Debug, Default)]
pub struct CacheEntries {
    pub blocks: Vec<u32>,
    pub window_blocks: Vec<u32>,
    pub state_slots: Vec<u32>,
}

/// The consecutive tokens that one sequence computes in a step.
#[derive(Debug)]
pub struct ScheduledSequence {
    pub id: SequenceId,
    /// The position of the first token.
    pub start: usize,
    pub len: usize,
    /// The sequence's cache pages, in order.
    pub block_table: Vec<u32>,
    /// The same for layers with a window, unless it is empty. Those before the window are no longer its own.
    pub window_block_table: Vec<u32>,
    /// Whether the sequence has outgrown the model's rope for short ones.
    pub uses_long_rope: bool,
    /// How many of its last tokens need their logits.
    pub num_outputs: usize,
    pub metadata: Arc<PromptMetadata>,
}

/// What a prompt's token ids leave unsaid.
#[derive(Debug, Default)]
pub struct PromptMetadata {
    /// The tiles of its images and sounds, each with the position of the first token that it replaces, in order.
    pub multimodal_items: Vec<(usize, Arc<MultimodalItem>)>,
    /// Whether any token may look at any tile, through cross-attention.
    pub uses_cross_attention: bool,
    /// Runs of tokens that all see each other, in order. A step never ends inside one.
    pub bidirectional_spans: Vec<Range<usize>>,
    /// Where the second of a pair of texts starts, for the models that mark it.
    pub second_text_start: Option<usize>,
    /// Where its first turn ends. Other prompts are likely to share all before that.
    pub preamble_len: usize,
    /// In the order of their ids.
    pub adapters: Vec<AdapterRef>,
    /// Whether its tokens' states are wanted from a model that generates, and not their logits.
    pub is_pooled: bool,
}

/// A loaded adapter, which lasts as long as a sequence uses it.
#[derive(Clone)]
pub struct AdapterRef {
    /// It is never reused.
    pub id: u64,
    /// Stands for its weights in a saved context. It is zeros if none is saved.
    pub digest: Digest,
    /// Keeps the weights alive. The model runner holds them weakly, and finds them by `id`.
    pub owner: Arc<dyn Send + Sync>,
}

impl std::fmt::Debug for AdapterRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "AdapterRef({})", self.id)
    }
}

impl PromptMetadata {
    /// The tiles that the tokens at `positions` depend on directly.
    pub fn items_needed_by(
        &self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = &(usize, Arc<MultimodalItem>)> {
        self.items_overlapping(if self.uses_cross_attention { 0..usize::MAX } else { positions })
    }

    /// What the encoder cache knows a tile by. Adapters can change an encoder, so they are part of it.
    pub fn encoder_cache_key(&self, tile: &MultimodalItem) -> Digest {
        self.adapters
            .iter()
            .fold(tile.digest, |key, adapter| blake3::keyed_hash(&key, &adapter.id.to_le_bytes()).into())
    }

    /// The tiles that have a token in `positions`.
    pub fn items_overlapping(
        &self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = &(usize, Arc<MultimodalItem>)> {
        let passed = self
            .multimodal_items
            .partition_point(|(start, tile)| start + tile.num_tokens() <= positions.start);
        self.multimodal_items[passed..].iter().take_while(move |(start, _)| *start < positions.end)
    }

    /// The first place from `position` on at which a step may end.
    pub fn next_chunk_boundary(&self, position: usize) -> usize {
        self.bidirectional_spans
            .iter()
            .find(|run| run.start < position && position < run.end)
            .map_or(position, |run| run.end)
    }

    pub fn images(&self) -> impl Iterator<Item = &(usize, Arc<MultimodalItem>)> {
        self.multimodal_items.iter().filter(|(_, tile)| !tile.is_audio())
    }

    /// A token's time, row and column, where a tile takes only as many positions as its longer side has tokens.
    pub fn mrope_position(&self, position: usize) -> [usize; 3] {
        let mut saved = 0;
        for (start, tile) in self.images().take_while(|(start, _)| *start <= position) {
            let (origin, index) = (start - saved, position - start);
            if index < tile.num_tokens() {
                return [origin, origin + index / tile.columns, origin + index % tile.columns];
            }
            saved += tile.num_tokens() - tile.rows.max(tile.columns);
        }
        [position - saved; 3]
    }
}

impl ScheduledSequence {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    fn slot_of(&self, position: usize) -> u32 {
        self.block_table[position / KV_BLOCK_SIZE] * KV_BLOCK_SIZE as u32 + (position % KV_BLOCK_SIZE) as u32
    }

    /// The positions whose output is needed.
    pub fn output_positions(&self) -> Range<usize> {
        self.start + self.len - self.num_outputs..self.start + self.len
    }
}

impl Batch {
    /// The position of each token in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(ScheduledSequence::positions)
    }

    /// The spans as attention takes them: cut so that each part is either causal or seen whole.
    pub fn attention_spans(&self, has_window: bool) -> Vec<hanzo_engine_types::AttentionSpan<'_>> {
        let mut parts = Vec::with_capacity(self.sequences.len());
        for span in &self.sequences {
            let Range { mut start, end } = span.positions();
            let pages = if has_window && !span.window_block_table.is_empty() {
                &span.window_block_table
            } else {
                &span.block_table
            };
            let mut cut_at = |cut: usize, ahead| {
                let len = cut.clamp(start, end) - start;
                parts.extend((len > 0).then_some(hanzo_engine_types::AttentionSpan {
                    start,
                    len,
                    lookahead: ahead,
                    block_table: pages,
                }));
                start += len;
            };
            for run in &span.metadata.bidirectional_spans {
                cut_at(run.start, 0);
                cut_at(run.end, usize::MAX);
            }
            cut_at(end, 0);
        }
        parts
    }

    /// Each token's own row of a latent cache.
    pub fn slot_mapping(&self) -> Vec<u32> {
        self.sequences
            .iter()
            .flat_map(|span| span.positions().map(|position| span.slot_of(position)))
            .collect()
    }

    /// For each token, the rows of a latent cache up to its own.
    pub fn latent_reads(&self) -> LatentReads {
        let mut reads = LatentReads::default();
        for span in &self.sequences {
            let first = reads.rows.len();
            reads.rows.extend((0..span.positions().end).map(|position| span.slot_of(position)));
            reads.tokens.extend(span.positions().map(|position| first..first + position + 1));
        }
        reads
    }

    /// For each of the outputs, whether it is a state that is only read.
    pub fn outputs_are_pooled(&self) -> impl Iterator<Item = bool> {
        self.sequences.iter().flat_map(|span| std::iter::repeat_n(span.metadata.is_pooled, span.num_outputs))
    }

    /// The indices of the outputs that are only read, or of the others.
    pub fn output_indices(&self, are_read: bool) -> Vec<usize> {
        (0..)
            .zip(self.outputs_are_pooled())
            .filter(|&(_, is_read)| is_read == are_read)
            .map(|(row, _)| row)
            .collect()
    }

    /// The indices of the tokens whose logits are needed.
    pub fn output_rows(&self) -> Vec<usize> {
        let mut end = 0;
        let rows = self.sequences.iter().flat_map(|span| {
            end += span.len;
            end - span.num_outputs..end
        });
        rows.collect()
    }
}
