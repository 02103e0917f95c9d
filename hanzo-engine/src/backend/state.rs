//! What layers remember between steps, and the operations that read and write it.

use burn::tensor::Tensor;
use hanzo_engine_kernels::{Leg, Reads, Recurrence, Scoring, Span, Update};

use crate::Result;

/// Numbered entries of one size: pages of positions, or recurrent states.
pub(crate) trait Store: Send {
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

pub(crate) trait KvCache: Store {
    /// Stores the spans' keys and values.
    fn write(&mut self, spans: &[Span], keys_and_values: [Tensor<2>; 2]);

    /// Attends to all that each token can see. Pages that lie before a span's window are not read. `sinks` has,
    /// for each query head, the score of a position that has no value.
    fn read(
        &self,
        spans: &[Span],
        queries: Tensor<2>,
        scoring: Scoring,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2>;

    /// Both in turn.
    fn attend(
        &mut self,
        spans: &[Span],
        [queries, keys, values]: [Tensor<2>; 3],
        scoring: Scoring,
        sinks: Option<Tensor<1>>,
    ) -> Tensor<2> {
        self.write(spans, [keys, values]);
        self.read(spans, queries, scoring, sinks)
    }
}

/// One row for each position, which is the key of every head.
pub(crate) trait LatentCache: Store {
    fn write(&mut self, rows: &[u32], values: Tensor<2>);

    /// `queries` has a row for each token and head, as the result does. The first `value_len` of each key is its value.
    fn attend(&self, reads: &Reads, queries: Tensor<2>, value_len: usize, scale: f32) -> Tensor<2>;

    /// A row with, for each token and each key that it reads, the weighted sum of its queries' positive products with that.
    fn rank(&self, reads: &Reads, queries: Tensor<2>, weights: Tensor<2>) -> Tensor<2>;
}

pub(crate) trait Slots: Store {
    /// Convolves each channel with its own past. `taps` has a row for each token that is seen, the oldest first, and
    /// then the biases. A slot has a row less than there are such tokens.
    fn convolve(&mut self, legs: &[Leg], x: Tensor<2>, taps: Tensor<2>) -> Tensor<2>;

    fn recur(&mut self, legs: &[Leg], shape: Recurrence, update: Update<Tensor<2>>) -> Tensor<2>;
}
