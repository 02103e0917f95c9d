//! How a batch is described to the kernels of hanzo-engine. An internal crate with no stable API.
//!
//! The scheduler, the sampler and the models write these types, and the kernels read them. They are apart from `hanzo-engine-core` so
//! that an edit there does not rebuild the kernels, which takes minutes.

mod logits;
mod router;

use std::ops::Range;

pub use logits::{LogitEdits, TOP_K, TokenEdit, TopK, TopKRequest, TopLogit};
pub use router::{Router, RouterScoring};

/// The number of token positions in a block of the KV cache.
pub const KV_BLOCK_SIZE: usize = 16;

/// The consecutive tokens of one sequence that a batch computes attention for.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpan<'a> {
    /// The position of the first token in its sequence.
    pub start: usize,
    /// The number of tokens.
    pub len: usize,
    /// How many later positions of this span each token sees: zero for causal attention.
    pub lookahead: usize,
    /// The sequence's KV blocks, in order, covering every position up to the span's end. Position `p` is
    /// stored at offset `p % KV_BLOCK_SIZE` of block `block_table[p / KV_BLOCK_SIZE]`.
    pub block_table: &'a [u32],
}

impl AttentionSpan<'_> {
    /// Where `position` is in the cache, counted in tokens: `block × KV_BLOCK_SIZE + offset`.
    pub fn slot(&self, position: usize) -> u32 {
        (self.block_table[position / KV_BLOCK_SIZE] as usize * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE)
            as u32
    }

    /// The slot of each of the span's own tokens.
    pub fn slot_mapping(&self) -> impl Iterator<Item = u32> {
        (self.start..self.start + self.len).map(|position| self.slot(position))
    }
}

/// The rows of a latent (MLA) cache that each token of a batch attends to.
#[derive(Clone, Debug, Default)]
pub struct LatentReads {
    /// Cache rows, each numbered as `block × KV_BLOCK_SIZE + offset`, like the entries of a slot mapping.
    pub rows: Vec<u32>,
    /// For each token, the range of `rows` that it attends to. No range is empty, and ranges may overlap.
    pub tokens: Vec<Range<usize>>,
}

impl LatentReads {
    /// Has each token attend to all of its sequence's positions, up to its own.
    pub fn causal(spans: &[AttentionSpan]) -> Self {
        let mut reads = Self::default();
        for span in spans {
            let first = reads.rows.len();
            let end = span.start + span.len;
            reads.rows.extend((0..end).map(|position| span.slot(position)));
            reads.tokens.extend((span.start..end).map(|position| first..first + position + 1));
        }
        reads
    }
}

/// Consecutive tokens of one sequence in a recurrent layer, with the state slots before and after them.
///
/// A sequence's tokens are cut into several segments where the scheduler wants a checkpoint of the state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSegment {
    /// The number of tokens.
    pub len: usize,
    /// The slot that holds the state before the first token, or `None` to start from zeros. It may be the
    /// slot that an earlier segment of the same batch writes.
    pub from: Option<u32>,
    /// The slot that receives the state after the last token. It may equal `from`, and no other sequence of
    /// the batch uses it.
    pub to: u32,
}
