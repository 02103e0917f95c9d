//! One text while it is read: the states of its tokens are pooled as they are computed.

use std::ops::Range;

use flume::Sender;
use hanzo_engine_core::Result;
use hanzo_engine_core::request::PoolingType;

pub struct PoolingTask {
    index: usize,
    /// Of the tokens that count. They run to the end of the text.
    pub(super) positions: Range<usize>,
    totals: Vec<(PoolingType, Vec<f32>)>,
    results: Sender<(usize, Result<Vec<f32>>)>,
}

impl PoolingTask {
    /// Dropping the receiver of `results` cancels the work.
    pub fn new(
        index: usize,
        positions: Range<usize>,
        poolings: &[PoolingType],
        results: Sender<(usize, Result<Vec<f32>>)>,
    ) -> Self {
        Self {
            index,
            positions,
            totals: poolings.iter().map(|&pooling| (pooling, Vec::new())).collect(),
            results,
        }
    }

    pub(super) fn needs_all_tokens(&self) -> bool {
        self.totals.iter().any(|(pooling, _)| *pooling != PoolingType::Last)
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.results.is_disconnected()
    }

    pub(super) fn send(&self, result: Result<Vec<f32>>) {
        let _ = self.results.send((self.index, result));
    }

    pub(super) fn add(&mut self, position: usize, state: &[f32]) {
        if !self.positions.contains(&position) {
            return;
        }
        for (pooling, totals) in &mut self.totals {
            let weight = if *pooling == PoolingType::WeightedMean { (position + 1) as f32 } else { 1.0 };
            if totals.is_empty() || *pooling == PoolingType::Last {
                *totals = state.iter().map(|value| value * weight).collect();
                continue;
            }
            let pairs = totals.iter_mut().zip(state);
            match pooling {
                PoolingType::First | PoolingType::Last => {}
                PoolingType::Max => pairs.for_each(|(most, value)| *most = most.max(*value)),
                PoolingType::Mean | PoolingType::SumOverRoot | PoolingType::WeightedMean => {
                    pairs.for_each(|(sum, value)| *sum += value * weight)
                }
            }
        }
    }

    pub(super) fn pooled(&self) -> impl Iterator<Item = f32> {
        let Range { start, end } = self.positions;
        self.totals.iter().flat_map(move |(pooling, totals)| {
            let divisor = match pooling {
                PoolingType::First | PoolingType::Last | PoolingType::Max => 1.0,
                PoolingType::Mean => (end - start) as f32,
                PoolingType::SumOverRoot => ((end - start) as f32).sqrt(),
                PoolingType::WeightedMean => ((end - start) * (start + 1 + end) / 2) as f32,
            };
            totals.iter().map(move |total| total / divisor)
        })
    }
}
