//! The update of a token's several residual streams, in a model with hyper-connections.

use crate::Cpu;
use crate::simd::dispatch;

impl Cpu {
    /// Makes each of a token's streams a weighted sum of all its streams and of its row of `added`.
    ///
    /// `streams` and the result are `[tokens, count, width]`, and `added` is `[tokens, width]`. `weights` is
    /// `[tokens, count, count + 1]`: for each new stream, the weights of the old ones and then that of `added`.
    pub fn mix_streams(&self, streams: &[f32], added: &[f32], weights: &[f32]) -> Vec<f32> {
        let count = streams.len() / added.len();
        let width = streams.len() / (weights.len() / (count + 1));
        let mut out = vec![0.0; streams.len()];
        self.for_rows(&mut out, width, |row, out| {
            let token = row / count;
            let weights = &weights[row * (count + 1)..][..count + 1];
            let old_streams = streams[token * count * width..][..count * width].chunks_exact(width);
            let inputs = old_streams.chain([&added[token * width..][..width]]);
            dispatch!(self.isa, |_s| for (input, weight) in inputs.zip(weights) {
                for (out, x) in out.iter_mut().zip(input) {
                    *out += x * weight;
                }
            });
        });
        out
    }
}
