//! One layer's cache on a device, and the operations that read and write it.
//!
//! Every cache is an array of equally sized, numbered *entries*. For [`KvCache`] and [`LatentCache`] an entry is a
//! block of `KV_BLOCK_SIZE` positions. For [`StateSlots`] it is a slot that holds one recurrent state. A cache does
//! not know which sequence owns an entry: the scheduler allocates them, and each call brings its block tables or
//! slot numbers with it.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

use crate::{RowLists, Sparsity};

/// The memory management that all kinds of cache share.
pub trait CacheStore: Send {
    /// The size of one block or slot.
    fn entry_bytes(&self) -> usize;

    /// The most entries that the device can address, however much memory it has.
    fn max_entries(&self) -> usize {
        usize::MAX
    }

    /// Allocates at least `count` entries and at most `limit`, keeping the contents of the existing ones.
    ///
    /// Returns whether the existing entries moved to a new address, which invalidates CUDA graphs.
    fn grow(&mut self, count: usize, limit: usize) -> Result<bool>;

    /// Copies one entry to `bytes`, in the backend's own layout.
    fn read_entry(&mut self, index: u32, bytes: &mut [u8]) -> Result<()>;

    /// Overwrites one entry with `bytes` that [`read_entry`](Self::read_entry) gave.
    fn write_entry(&mut self, index: u32, bytes: &[u8]) -> Result<()>;
}

/// The paged KV cache of one attention layer.
///
/// Each [`AttentionSpan`] is a run of one sequence's tokens, with that sequence's block table. The rows of the query,
/// key and value tensors are the tokens of all the spans, in order.
pub trait KvCache: CacheStore {
    /// Writes each token's key and value to its position in its span's blocks.
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]);

    /// Attends from each query to the cached positions that it can see.
    ///
    /// Blocks that lie wholly before the sliding window are never read, so they may have been freed. `sinks` has an
    /// attention sink for each query head: the score of an extra position whose value is zero.
    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2>;

    /// [`write`](Self::write) followed by [`paged_attention`](Self::paged_attention): ordinary self-attention.
    fn write_and_attend(
        &mut self,
        spans: &[AttentionSpan],
        [queries, keys, values]: [Tensor<2>; 3],
        params: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.write(spans, [keys, values]);
        self.paged_attention(spans, queries, params, sinks)
    }
}

/// A paged cache for multi-head latent attention (MLA): one row per position, which is the key for every head.
pub trait LatentCache: CacheStore {
    /// Writes row `i` of `latents` to the last cache row of list `i`, or nowhere if that list is empty.
    ///
    /// So the lists that causal attention reads also say where each token's own row goes.
    fn write(&mut self, lists: &RowLists, latents: Tensor<2>);

    /// Attends from each query to the rows that `reads` lists for its token.
    ///
    /// `queries` and the result have one row per token and head. A position's value is the first `value_len`
    /// elements of its key.
    fn attend(&self, reads: &RowLists, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2>;

    /// Writes each token's row of `latents`, and attends from its queries to all the positions up to its own.
    fn write_and_attend(
        &mut self,
        spans: &[AttentionSpan],
        [queries, latents]: [Tensor<2>; 2],
        value_len: usize,
        scale: f32,
    ) -> Tensor<2> {
        let reads = LatentReads::causal(spans).into();
        self.write(&reads, latents);
        self.attend(&reads, queries, value_len, scale)
    }

    /// Cuts each token's list down for sparse attention.
    ///
    /// A group's key is its last row in this cache, and its score is
    /// `Σ weights[token, head] × relu(query[token, head] · key)` over the heads.
    fn select(
        &self,
        lists: &RowLists,
        queries: Tensor<2>,
        weights: Tensor<2>,
        sparsity: Sparsity,
    ) -> RowLists;

    /// Extends an attention to the rows that `reads` lists for each token, so that one softmax can span several caches.
    ///
    /// A row is both a key and a value. A token's list may be empty.
    fn extend_attention(
        &self,
        reads: &RowLists,
        queries: Tensor<2>,
        scale: f32,
        so_far: PartialAttention,
    ) -> PartialAttention;

    /// Pools each list of `groups` into one row, of half the cache's width. The cache must be F32.
    ///
    /// A cached row is values and then as many gates. Each column's values are weighted by the softmax of its gates.
    fn pool(&self, groups: &RowLists) -> Tensor<2>;
}

/// The result of attention over some of the positions. Both tensors have a row for each head of each token.
pub struct PartialAttention {
    pub output: Tensor<2>,
    /// One column: the log-sum-exp of the scores.
    pub log_sums: Tensor<2>,
}

/// The states of one recurrent layer.
///
/// Each [`StateSegment`] starts from the state in one slot, or from zeros, consumes some tokens, and leaves its final
/// state in a slot.
pub trait StateSlots: CacheStore {
    /// Depthwise causal convolution over time. A slot holds the last `kernel_size - 1` input rows.
    ///
    /// `taps` has `kernel_size` rows of weights, the oldest token's first, and then a row of biases.
    fn causal_conv1d(&mut self, segments: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2>;

    /// Runs a linear recurrence over the tokens: the gated delta rule if `inputs` has betas, or else Mamba-2's.
    fn scan(
        &mut self,
        segments: &[StateSegment],
        shape: Recurrence,
        inputs: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2>;
}
