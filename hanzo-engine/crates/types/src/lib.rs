//! How a batch is described to the kernels of hanzo-engine. An internal crate with no stable API.
//!
//! The scheduler writes these types and the kernels read them. They are apart from `hanzo-engine-core` so that an edit
//! there does not rebuild the kernels, which takes minutes.

use std::ops::Range;

/// The number of positions in a block of the KV cache.
pub const KV_BLOCK_SIZE: usize = 16;

/// The consecutive new tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct AttentionSpan<'a> {
    /// The position of the first.
    pub start: usize,
    /// How many there are.
    pub len: usize,
    /// How many later positions of this span each token sees: zero for causal attention.
    pub lookahead: usize,
    /// The sequence's pages, in order, covering all its positions.
    pub block_table: &'a [u32],
}

/// The rows of the cache that each token reads.
#[derive(Clone, Debug, Default)]
pub struct LatentReads {
    /// A row's number is that of its page times [`KV_BLOCK_SIZE`], plus its place there.
    pub rows: Vec<u32>,
    /// For each token, its part of `rows`, which is not empty.
    pub tokens: Vec<Range<usize>>,
}

/// Consecutive tokens of one sequence, which take its state from one slot to another or the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSegment {
    /// How many tokens.
    pub len: usize,
    /// `None` at the start of a sequence. It may be where an earlier leg of the same call ends.
    pub from: Option<u32>,
    /// No other sequence of the call uses it.
    pub to: u32,
}
