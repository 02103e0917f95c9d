//! The attention metadata of a batch, as one buffer of words that all layers read.
//!
//! | Part | Words |
//! |---|---|
//! | `slot_mapping` | For each token, `block × KV_BLOCK_SIZE + offset`: where its key and value go |
//! | Tiles | [`TILE_WORDS`] for each |
//! | Block tables | Each span's, up to its last position |
//! | Padding | Zeros, up to `max_blocks` words for each span |
//!
//! The padding keeps the [`AttentionLayout`] the same from one decode step to the next, so that a CUDA graph
//! can be replayed on new metadata.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::server::Handle;
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use crate::{Gpu, bounds};

/// The most tokens in a tile.
const TILE_TOKENS: usize = 16;
/// The words of a tile: the index of its first token in the batch, its number of tokens, its first position,
/// its span's end, its lookahead, and the offset of its block table in the buffer.
pub(super) const TILE_WORDS: usize = 6;

/// Block tables are padded as if the longest had at least this many blocks.
const MIN_PADDED_BLOCKS: usize = 16;

/// A batch's slot mapping, query tiles and block tables, on the host.
#[derive(Clone, PartialEq)]
pub struct AttentionMetadata {
    words: Vec<u32>,
    layout: AttentionLayout,
    highest_block: Option<u32>,
}

/// The sizes of some metadata, which decide how kernels are launched on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionLayout {
    pub(super) tokens: usize,
    pub(super) tiles: usize,
    pub(super) longest_tile: usize,
    /// A power of two that is at least the length of every block table.
    pub(super) max_blocks: usize,
    words: usize,
}

/// Attention metadata whose words are on a GPU.
#[derive(Clone)]
pub struct DeviceAttentionMetadata {
    metadata: AttentionMetadata,
    buffer: Handle,
    /// The number of blocks in the smallest cache that a kernel has used this metadata, or a clone of it, on.
    fewest_blocks: Arc<AtomicUsize>,
}

impl Gpu {
    /// Copies the metadata to the GPU.
    pub fn upload_attention_metadata(&self, metadata: AttentionMetadata) -> DeviceAttentionMetadata {
        let buffer = self.upload(metadata.words.clone());
        // SAFETY: the buffer was just filled with the words of `metadata`. The result holds its only handle
        // and never writes to it, so it holds those words whenever a kernel reads it.
        unsafe { DeviceAttentionMetadata::in_buffer(metadata, buffer) }
    }
}

impl DeviceAttentionMetadata {
    /// Wraps metadata that is already on the GPU, among the inputs of a CUDA graph.
    ///
    /// # Safety
    ///
    /// Whenever a kernel reads the result, `buffer` must hold the words of `metadata`, or of other metadata
    /// that [`check_replacement`](Self::check_replacement) accepted after that kernel was captured.
    pub unsafe fn in_buffer(metadata: AttentionMetadata, buffer: Handle) -> Self {
        Self { metadata, buffer, fewest_blocks: Arc::new(AtomicUsize::new(usize::MAX)) }
    }

    /// The metadata that this was made from.
    pub fn host_metadata(&self) -> &AttentionMetadata {
        &self.metadata
    }

    /// Panics unless every kernel that was launched on this metadata could have been launched, unchanged, on
    /// `metadata`.
    pub fn check_replacement(&self, metadata: &AttentionMetadata) {
        bounds::same_layout(self.metadata.layout, metadata.layout);
        bounds::indices("KV block", metadata.highest_block, self.fewest_blocks.load(Relaxed));
    }

    /// The buffer, for a kernel that uses it on a cache of `blocks`. Panics unless that is every block that the
    /// block tables name.
    pub(super) fn buffer_for(&self, blocks: usize) -> &Handle {
        bounds::indices("KV block", self.metadata.highest_block, blocks);
        self.fewest_blocks.fetch_min(blocks, Relaxed);
        &self.buffer
    }
}

impl AttentionMetadata {
    /// Describes a batch. Panics if a span has positions beyond its block table.
    pub fn new(spans: &[AttentionSpan]) -> Self {
        let highest_block = bounds::spans(spans);
        // A slot that does not fit in 32 bits is in a block that no cache has, so it never reaches a kernel.
        let mut words: Vec<u32> = spans.iter().flat_map(AttentionSpan::slot_mapping).collect();
        let tokens = words.len();
        let tiles: usize = spans.iter().map(|span| span.len.div_ceil(TILE_TOKENS)).sum();
        let block_tables_at = tokens + tiles * TILE_WORDS;

        let mut first_token = 0;
        let mut block_table_at = block_tables_at;
        for span in spans {
            // Later tiles see more of the context, so they are launched first.
            for offset in (0..span.len).step_by(TILE_TOKENS).rev() {
                let tile: [usize; TILE_WORDS] = [
                    first_token + offset,
                    TILE_TOKENS.min(span.len - offset),
                    span.start + offset,
                    span.start + span.len,
                    span.lookahead.min(span.len),
                    block_table_at,
                ];
                words.extend(tile.map(|value| value as u32));
            }
            first_token += span.len;
            block_table_at += used_blocks(span).len();
        }
        for span in spans {
            words.extend(used_blocks(span));
        }

        let longest_table = spans.iter().map(|span| used_blocks(span).len()).max().unwrap_or(0);
        let max_blocks = longest_table.max(MIN_PADDED_BLOCKS).next_power_of_two();
        words.resize(block_tables_at + spans.len() * max_blocks, 0);
        let longest_tile = spans.iter().map(|span| span.len.min(TILE_TOKENS)).max().unwrap_or(0);
        let layout = AttentionLayout { tokens, tiles, longest_tile, max_blocks, words: words.len() };
        Self { words, layout, highest_block }
    }

    /// The contents of the buffer.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The sizes that kernels are launched with.
    pub fn layout(&self) -> AttentionLayout {
        self.layout
    }
}

/// The part of a span's block table that covers the positions up to its end.
fn used_blocks<'a>(span: &AttentionSpan<'a>) -> &'a [u32] {
    &span.block_table[..(span.start + span.len).div_ceil(KV_BLOCK_SIZE)]
}
