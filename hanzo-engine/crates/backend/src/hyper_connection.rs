//! The weights of a hyper-connection, which joins a block to a token's several residual streams.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;

use crate::Backend;

/// The most residual streams that every backend can mix.
pub const MAX_STREAMS: usize = 32;

/// How the weights between streams are made nearly doubly stochastic.
#[derive(Clone, Copy)]
pub struct Sinkhorn {
    pub streams: usize,
    pub iterations: usize,
    /// Keeps weights and their sums above zero.
    pub epsilon: f32,
}

pub struct StreamWeights {
    /// One column: for each stream of each token, its weight in the block's input.
    pub read: Tensor<2>,
    /// A row for each new stream of each token, as [`Backend::mix_streams`] takes them.
    pub mixing: Tensor<2>,
}

/// See [`Backend::stream_weights`]. A token has only a few dozen weights, so this is a plain loop on the host.
pub(crate) fn stream_weights(
    backend: &(impl Backend + ?Sized),
    logits: Tensor<2>,
    params: Sinkhorn,
) -> Result<StreamWeights> {
    let count = params.streams;
    let mut read = Vec::new();
    let mut mixing = Vec::new();
    for logits in backend.download(logits)?.chunks_exact_mut((2 + count) * count) {
        let (read_logits, rest) = logits.split_at_mut(count);
        let (write_logits, between_streams) = rest.split_at_mut(count);
        read.extend(read_logits.iter().map(|&logit| sigmoid(logit) + params.epsilon));
        sinkhorn(between_streams, params);
        // The matrix has a row for each old stream, and a column for each new one.
        for (stream, &write_logit) in write_logits.iter().enumerate() {
            mixing.extend(between_streams[stream..].iter().step_by(count));
            mixing.push(2.0 * sigmoid(write_logit));
        }
    }
    Ok(StreamWeights { read: backend.upload(read, 1), mixing: backend.upload(mixing, count + 1) })
}

/// Turns a square matrix of logits into weights whose rows and columns each sum to nearly one.
fn sinkhorn(matrix: &mut [f32], params: Sinkhorn) {
    let Sinkhorn { streams: size, iterations, epsilon } = params;
    // A softmax is the first normalization of the rows.
    for row in matrix.chunks_exact_mut(size) {
        let max = row.iter().copied().fold(f32::MIN, f32::max);
        let sum: f32 = row.iter().map(|logit| (logit - max).exp()).sum();
        for value in row {
            *value = (*value - max).exp() / sum + epsilon;
        }
    }
    for iteration in 0..iterations {
        if iteration > 0 {
            for row in matrix.chunks_exact_mut(size) {
                normalize(row, 1, epsilon);
            }
        }
        for column in 0..size {
            normalize(&mut matrix[column..], size, epsilon);
        }
    }
}

/// Divides every `stride`th value by their sum, to which `epsilon` is added.
fn normalize(values: &mut [f32], stride: usize, epsilon: f32) {
    let divisor = values.iter().step_by(stride).sum::<f32>() + epsilon;
    for value in values.iter_mut().step_by(stride) {
        *value /= divisor;
    }
}

fn sigmoid(logit: f32) -> f32 {
    1.0 / (1.0 + (-logit).exp())
}
