//! What layers remember between steps, and the operations that read and write it.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, Recurrence, RecurrenceInputs};
use hanzo_engine_types::{AttentionSpan, LatentReads, StateSegment};

/// Numbered entries of one size: pages of positions, or recurrent states.
pub trait CacheStore: Send {
    fn entry_bytes(&self) -> usize;

    fn max_entries(&self) -> usize {
        usize::MAX
    }

    /// Makes the entries below `count` usable, and perhaps more, up to `limit`. Returns whether the old ones moved.
    fn grow(&mut self, count: usize, limit: usize) -> Result<bool>;

    /// Copies an entry out, in the backend's own layout.
    fn read_entry(&mut self, number: u32, bytes: &mut [u8]) -> Result<()>;

    fn write_entry(&mut self, number: u32, bytes: &[u8]) -> Result<()>;
}

pub trait KvCache: CacheStore {
    /// Stores the spans' keys and values.
    fn write(&mut self, spans: &[AttentionSpan], keys_and_values: [Tensor<2>; 2]);

    /// Attends to all that each token can see. Pages that lie before a span's window are not read. `sinks` has,
    /// for each query head, the score of a position that has no value.
    fn paged_attention(
        &self,
        spans: &[AttentionSpan],
        queries: Tensor<2>,
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2>;

    /// Both in turn.
    fn write_and_attend(
        &mut self,
        spans: &[AttentionSpan],
        [queries, keys, values]: [Tensor<2>; 3],
        scoring: AttentionParams,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.write(spans, [keys, values]);
        self.paged_attention(spans, queries, scoring, sinks)
    }
}

/// One row for each position, which is the key of every head.
pub trait LatentCache: CacheStore {
    fn write(&mut self, rows: &[u32], values: Tensor<2>);

    /// `queries` has a row for each token and head, as the result does. The first `value_len` of each key is its value.
    fn attend(&self, reads: &LatentReads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2>;

    /// A row with, for each token and each key that it reads, the weighted sum of its queries' positive products with that.
    fn indexer_scores(&self, reads: &LatentReads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2>;
}

pub trait StateSlots: CacheStore {
    /// Convolves each channel with its own past. `taps` has a row for each token that is seen, the oldest first, and
    /// then the biases. A slot has a row less than there are such tokens.
    fn causal_conv1d(&mut self, legs: &[StateSegment], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2>;

    fn scan(
        &mut self,
        legs: &[StateSegment],
        shape: Recurrence,
        update: RecurrenceInputs<Tensor<2>>,
    ) -> Tensor<2>;
}
