//! A batch: the work of one engine step, as plain integers. The scheduler makes it, and the model runner executes it.
//!
//! A batch has no padding. Its sequences' tokens are packed one after another, and each is a *row* of the model's
//! `[tokens, hidden_size]` activations. Prefill chunks and decoding sequences mix freely.

use std::ops::Range;
use std::sync::Arc;

use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

use crate::multimodal::{Digest, MultimodalItem};

/// The longest bidirectional span that an image may have. A span is never split, so this bounds how far one can take a
/// batch beyond its token budget.
pub const MAX_BIDIRECTIONAL_TOKENS: usize = 4096;

/// How many of a sequence's earlier tokens a batch carries, for models that embed n-grams.
pub const MAX_PRECEDING_TOKENS: usize = 7;

/// Identifies a sequence for as long as the scheduler has it.
pub type SequenceId = u64;

/// Identifies the sequences that were submitted together, such as a request's choices. Later requests have larger ids.
pub type RequestId = u64;

#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The tokens of `sequences`, one sequence after another.
    pub tokens: Vec<u32>,
    pub sequences: Vec<ScheduledSequence>,
    /// The same tokens, cut into segments for the recurrent layers. Empty if the model has none.
    pub state_segments: Vec<StateSegment>,
    /// The size that the cache must have: every block id and slot id in the batch is below these.
    pub cache_sizes: CacheSizes,
}

/// The consecutive tokens that one sequence computes in a batch.
#[derive(Clone, Debug)]
pub struct ScheduledSequence {
    pub id: SequenceId,
    /// The position of the first token, which is also how many tokens are in the cache already.
    pub start: usize,
    pub len: usize,
    /// The last [`MAX_PRECEDING_TOKENS`] tokens before `start`, or all if there are fewer. A draft head is given none.
    pub preceding_tokens: Vec<u32>,
    /// The sequence's KV blocks, in order of position.
    pub block_table: Vec<u32>,
    /// The table for the sliding-window layers, or empty if they use `block_table`. Its entries before the window are
    /// stale, and must not be read.
    pub window_block_table: Vec<u32>,
    /// Whether the sequence is long enough for LongRoPE's long-context factors.
    pub uses_long_rope: bool,
    /// How many of the last tokens need an output: logits, or a hidden state.
    pub num_outputs: usize,
    pub metadata: Arc<PromptMetadata>,
}

impl ScheduledSequence {
    pub fn positions(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// The positions whose output is needed.
    pub fn output_positions(&self) -> Range<usize> {
        let end = self.positions().end;
        end - self.num_outputs..end
    }
}

impl Batch {
    /// The position of each token in its sequence.
    pub fn positions(&self) -> impl Iterator<Item = usize> {
        self.sequences.iter().flat_map(ScheduledSequence::positions)
    }

    /// Each sequence, with the index of its first token in `tokens`.
    pub fn sequences_with_first_rows(&self) -> impl Iterator<Item = (usize, &ScheduledSequence)> {
        let mut next_row = 0;
        self.sequences.iter().map(move |sequence| {
            let first_row = next_row;
            next_row += sequence.len;
            (first_row, sequence)
        })
    }

    /// The sequences as paged attention takes them: cut into spans that are each either causal or bidirectional.
    pub fn attention_spans(&self, is_sliding_window: bool) -> Vec<AttentionSpan<'_>> {
        const CAUSAL: usize = 0;
        const BIDIRECTIONAL: usize = usize::MAX;

        let mut spans = Vec::with_capacity(self.sequences.len());
        for sequence in &self.sequences {
            let block_table = if is_sliding_window && !sequence.window_block_table.is_empty() {
                &sequence.window_block_table
            } else {
                &sequence.block_table
            };
            let Range { mut start, end } = sequence.positions();
            let mut push_span_until = |position: usize, lookahead: usize| {
                let len = position.clamp(start, end) - start;
                if len > 0 {
                    spans.push(AttentionSpan { start, len, lookahead, block_table });
                    start += len;
                }
            };
            for bidirectional in &sequence.metadata.bidirectional_spans {
                push_span_until(bidirectional.start, CAUSAL);
                push_span_until(bidirectional.end, BIDIRECTIONAL);
            }
            push_span_until(end, CAUSAL);
        }
        spans
    }

    /// For each token, the slots of a latent (MLA) cache that it attends to: all of its sequence's, up to its own.
    pub fn latent_reads(&self) -> LatentReads {
        LatentReads::causal(&self.attention_spans(false))
    }

    /// The indices in `tokens` of those that need an output.
    pub fn output_rows(&self) -> Vec<usize> {
        let mut rows = Vec::new();
        for (first_row, sequence) in self.sequences_with_first_rows() {
            let end = first_row + sequence.len;
            rows.extend(end - sequence.num_outputs..end);
        }
        rows
    }

    /// The indices in [`output_rows`](Self::output_rows) of the outputs that go through the LM head.
    pub fn logits_indices(&self) -> Vec<usize> {
        self.output_indices(|metadata| !metadata.is_pooled)
    }

    /// The indices in [`output_rows`](Self::output_rows) of the outputs that skip the LM head, to be pooled.
    pub fn pooled_indices(&self) -> Vec<usize> {
        self.output_indices(|metadata| metadata.is_pooled)
    }

    fn output_indices(&self, is_selected: impl Fn(&PromptMetadata) -> bool) -> Vec<usize> {
        let mut indices = Vec::new();
        let mut first = 0;
        for sequence in &self.sequences {
            if is_selected(&sequence.metadata) {
                indices.extend(first..first + sequence.num_outputs);
            }
            first += sequence.num_outputs;
        }
        indices
    }
}

/// Per-prompt metadata beyond token ids: images, audio, adapters and bidirectional spans.
#[derive(Debug, Default)]
pub struct PromptMetadata {
    /// The prompt's images and audio in order, each with the position of its first placeholder token.
    pub multimodal_items: Vec<(usize, Arc<MultimodalItem>)>,
    /// Whether any token may attend to any of the items, through cross-attention.
    pub uses_cross_attention: bool,
    /// Ranges of positions, in order, whose tokens all attend to each other. A prefill chunk never ends inside one.
    pub bidirectional_spans: Vec<Range<usize>>,
    /// Where the second text of a pair starts, for models that have token type ids.
    pub second_text_start: Option<usize>,
    /// The length of a chat's first turn, usually its system prompt. Other prompts are likely to share that much.
    pub preamble_len: usize,
    /// The adapters to apply, in order of id.
    pub adapters: Vec<AdapterRef>,
    /// Whether a generative model is to return this prompt's hidden states instead of logits.
    pub is_pooled: bool,
}

impl PromptMetadata {
    /// The items that have a placeholder token in `positions`.
    pub fn items_overlapping(
        &self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = &(usize, Arc<MultimodalItem>)> {
        let items = &self.multimodal_items;
        let num_before = items.partition_point(|(start, item)| start + item.num_tokens() <= positions.start);
        items[num_before..].iter().take_while(move |(start, _)| *start < positions.end)
    }

    /// The items whose encoder outputs are needed to compute the tokens at `positions`.
    pub fn items_needed_by(
        &self,
        positions: Range<usize>,
    ) -> impl Iterator<Item = &(usize, Arc<MultimodalItem>)> {
        self.items_overlapping(if self.uses_cross_attention { 0..usize::MAX } else { positions })
    }

    /// The position and the digest of each of [those items](Self::items_needed_by), for the prefix cache's keys.
    pub fn item_digests(&self, positions: Range<usize>) -> impl Iterator<Item = (usize, Digest)> {
        self.items_needed_by(positions).map(|(start, item)| (*start, item.digest))
    }

    /// The items that are not audio.
    pub fn images(&self) -> impl Iterator<Item = &(usize, Arc<MultimodalItem>)> {
        self.multimodal_items.iter().filter(|(_, item)| !item.is_audio())
    }

    pub fn adapter_ids(&self) -> impl Iterator<Item = u64> {
        self.adapters.iter().map(|adapter| adapter.id)
    }

    /// An item's key in the encoder cache. Adapters can change an encoder, so they are part of it.
    pub fn encoder_cache_key(&self, item: &MultimodalItem) -> Digest {
        let mut key = item.digest;
        for id in self.adapter_ids() {
            key = blake3::keyed_hash(&key, &id.to_le_bytes()).into();
        }
        key
    }

    /// The first position from `position` on that is not inside a bidirectional span, so that a chunk may end there.
    pub fn next_chunk_boundary(&self, position: usize) -> usize {
        let enclosing =
            self.bidirectional_spans.iter().find(|span| span.start < position && position < span.end);
        enclosing.map_or(position, |span| span.end)
    }

    /// A token's `[time, row, column]` for M-RoPE.
    ///
    /// A text token has the same number in all three. An image's tokens form a grid, which uses up only as many numbers as
    /// its longer side has tokens.
    pub fn mrope_position(&self, position: usize) -> [usize; 3] {
        // How far the numbering has fallen behind the positions, because of earlier images.
        let mut lag = 0;
        for (start, image) in self.images().take_while(|(start, _)| *start <= position) {
            let origin = start - lag;
            let index = position - start;
            if index < image.num_tokens() {
                return [origin, origin + index / image.columns, origin + index % image.columns];
            }
            lag += image.num_tokens() - image.rows.max(image.columns);
        }
        [position - lag; 3]
    }
}

/// A handle on a loaded adapter, which stays loaded for as long as any handle lives.
#[derive(Clone)]
pub struct AdapterRef {
    /// Never reused by the same model.
    pub id: u64,
    /// Stands for the adapter's weights in the disk prefix cache. It is zeros if there is no such cache.
    pub digest: Digest,
    /// Keeps the weights alive. The model runner holds them weakly, and finds them by `id`.
    pub owner: Arc<dyn Send + Sync>,
}

impl std::fmt::Debug for AdapterRef {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "AdapterRef({})", self.id)
    }
}

/// A number, such as a count or a size in bytes, for each of the three kinds of entry that a cache has.
///
/// The ranks of a cluster exchange these as they load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct CacheSizes {
    /// KV blocks of the full-attention layers.
    pub blocks: usize,
    /// KV blocks of the sliding-window layers, which a sequence frees as they leave its window.
    pub window_blocks: usize,
    /// Slots for the state of the recurrent layers.
    pub state_slots: usize,
}

impl CacheSizes {
    /// Applies `combine` to each kind's pair of numbers.
    pub fn zip_with(self, other: Self, combine: impl Fn(usize, usize) -> usize) -> Self {
        Self {
            blocks: combine(self.blocks, other.blocks),
            window_blocks: combine(self.window_blocks, other.window_blocks),
            state_slots: combine(self.state_slots, other.state_slots),
        }
    }

    pub fn sum(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().fold(Self::default(), |sum, next| sum.zip_with(next, usize::saturating_add))
    }

    /// The memory that this many entries take, where one of each kind takes `entry_bytes`.
    pub fn total_bytes(self, entry_bytes: Self) -> u64 {
        let bytes = self.zip_with(entry_bytes, usize::saturating_mul);
        bytes.blocks.saturating_add(bytes.window_blocks).saturating_add(bytes.state_slots) as u64
    }
}

/// The ids of some of a cache's entries.
#[derive(Debug, Default)]
pub struct CacheEntries {
    pub blocks: Vec<u32>,
    pub window_blocks: Vec<u32>,
    pub state_slots: Vec<u32>,
}
