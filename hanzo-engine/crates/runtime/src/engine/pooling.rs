//! One input of an embedding or classification request. Its hidden states are pooled chunk by chunk as they are computed,
//! so a long input never needs all of them at once.

use std::ops::Range;

use flume::Sender;
use hanzo_engine_core::Result;
use hanzo_engine_core::request::PoolingType;

pub struct PoolingTask {
    /// Which of the request's inputs this is.
    index: usize,
    /// The positions that are pooled. They run to the end of the input.
    pub(super) positions: Range<usize>,
    /// The result is their values, one after another.
    accumulators: Vec<Accumulator>,
    results: Sender<(usize, Result<Vec<f32>>)>,
}

impl PoolingTask {
    /// Dropping the receiver of `results` cancels the task.
    pub fn new(
        index: usize,
        positions: Range<usize>,
        pooling_types: &[PoolingType],
        results: Sender<(usize, Result<Vec<f32>>)>,
    ) -> Self {
        let accumulators = pooling_types
            .iter()
            .map(|&pooling_type| Accumulator { pooling_type, values: Vec::new() })
            .collect();
        Self { index, positions, accumulators, results }
    }

    /// Whether it needs the hidden state of every token, and not only of the last.
    pub(super) fn needs_all_tokens(&self) -> bool {
        self.accumulators.iter().any(|accumulator| accumulator.pooling_type != PoolingType::Last)
    }

    pub(super) fn add(&mut self, position: usize, hidden_state: &[f32]) {
        if self.positions.contains(&position) {
            for accumulator in &mut self.accumulators {
                accumulator.add(position, hidden_state);
            }
        }
    }

    /// The pooled state, once every position has been added.
    pub(super) fn pooled(&self) -> impl Iterator<Item = f32> {
        self.accumulators.iter().flat_map(|accumulator| {
            let divisor = accumulator.divisor(&self.positions);
            accumulator.values.iter().map(move |value| value / divisor)
        })
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.results.is_disconnected()
    }

    pub(super) fn send(&self, result: Result<Vec<f32>>) {
        let _ = self.results.send((self.index, result));
    }
}

/// The running sum, maximum or chosen state for one type of pooling.
struct Accumulator {
    pooling_type: PoolingType,
    /// Empty until the first state is added.
    values: Vec<f32>,
}

impl Accumulator {
    fn add(&mut self, position: usize, hidden_state: &[f32]) {
        let weight = if self.pooling_type == PoolingType::WeightedMean { (position + 1) as f32 } else { 1.0 };
        if self.values.is_empty() || self.pooling_type == PoolingType::Last {
            self.values = hidden_state.iter().map(|value| value * weight).collect();
            return;
        }
        match self.pooling_type {
            PoolingType::First | PoolingType::Last => {}
            PoolingType::Max => {
                for (max, value) in self.values.iter_mut().zip(hidden_state) {
                    *max = max.max(*value);
                }
            }
            PoolingType::Mean | PoolingType::SumOverRoot | PoolingType::WeightedMean => {
                for (sum, value) in self.values.iter_mut().zip(hidden_state) {
                    *sum += value * weight;
                }
            }
        }
    }

    fn divisor(&self, positions: &Range<usize>) -> f32 {
        let num_tokens = positions.len();
        match self.pooling_type {
            PoolingType::First | PoolingType::Last | PoolingType::Max => 1.0,
            PoolingType::Mean => num_tokens as f32,
            PoolingType::SumOverRoot => (num_tokens as f32).sqrt(),
            // The sum of the weights, which run from `start + 1` to `end`.
            PoolingType::WeightedMean => (num_tokens * (positions.start + 1 + positions.end) / 2) as f32,
        }
    }
}
