//! Manifold-constrained hyper-connections (mHC): a token has several residual streams in place of one.
//!
//! A block reads a weighted sum of the streams. Afterwards each stream becomes a weighted sum of all the streams and of
//! the block's output. The weights are a projection of the token's own streams. Those between streams are made nearly doubly
//! stochastic by Sinkhorn-Knopp iterations, so that the streams neither grow nor fade over many layers.
//!
//! A token has only a few dozen such weights, so they are finished on the host, in one place for every backend.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;

use crate::Norm;
use crate::weights::{Linear, Weights};

#[derive(Clone, Copy)]
pub struct HyperConnectionConfig {
    pub hidden_size: usize,
    pub streams: usize,
    pub sinkhorn_iterations: usize,
    /// Keeps weights and their sums above zero.
    pub epsilon: f32,
    pub norm_epsilon: f32,
}

/// Makes the logits of a token's weights from its streams.
struct Projection {
    norm: Norm,
    linear: Linear,
    /// For each logit, its factor and then its bias.
    scales: Vec<f32>,
    biases: Vec<f32>,
}

impl Projection {
    /// The logits form `sections`, each of which has a length and shares one of the stored scales.
    fn load(weights: &Weights, config: HyperConnectionConfig, sections: &[usize]) -> Result<Self> {
        let inputs = config.streams * config.hidden_size;
        let outputs = sections.iter().sum();
        // The matrix is small and steers all the rest, so it is F32 whatever type the others have.
        let linear = weights.linear_from_values(&weights.values("fn", &[outputs, inputs])?, inputs)?;
        let mut scales = Vec::new();
        for (scale, &len) in weights.values("scale", &[sections.len()])?.into_iter().zip(sections) {
            scales.extend(std::iter::repeat_n(scale, len));
        }
        Ok(Self {
            norm: Norm::rms_constant(weights, inputs, 1.0, config.norm_epsilon),
            linear,
            scales,
            biases: weights.values("base", &[outputs])?,
        })
    }

    /// Each token's logits, one token after another.
    fn logits(&self, streams: Tensor<2>, backend: &dyn Backend) -> Result<Vec<f32>> {
        let mut logits = backend.download(self.linear.forward(self.norm.forward(streams, backend)))?;
        for row in logits.chunks_exact_mut(self.biases.len()) {
            for ((logit, scale), bias) in row.iter_mut().zip(&self.scales).zip(&self.biases) {
                *logit = *logit * scale + bias;
            }
        }
        Ok(logits)
    }
}

/// Connects one block to the streams. A row of streams has a token's streams one after another.
pub struct HyperConnection {
    config: HyperConnectionConfig,
    projection: Projection,
    input_norm: Norm,
}

impl HyperConnection {
    /// The block reads the sum of the streams through `input_norm`.
    pub fn load(weights: &Weights, config: HyperConnectionConfig, input_norm: Norm) -> Result<Self> {
        let count = config.streams;
        let projection = Projection::load(weights, config, &[count, count, count * count])?;
        Ok(Self { config, projection, input_norm })
    }

    /// Runs `block`, and returns the streams after it.
    pub(crate) fn apply(
        &self,
        streams: Tensor<2>,
        backend: &dyn Backend,
        block: impl FnOnce(Tensor<2>) -> Result<Tensor<2>>,
    ) -> Result<Tensor<2>> {
        let count = self.config.streams;
        let mut read_logits = Vec::new();
        let mut mixing_weights = Vec::new();
        for logits in self.projection.logits(streams.clone(), backend)?.chunks_exact_mut((2 + count) * count)
        {
            let (read, rest) = logits.split_at_mut(count);
            let (write, between_streams) = rest.split_at_mut(count);
            read_logits.extend_from_slice(read);
            sinkhorn(between_streams, self.config);
            // The matrix has a row for each old stream, and a column for each new one.
            for (stream, &write_logit) in write.iter().enumerate() {
                mixing_weights.extend(between_streams[stream..].iter().step_by(count));
                mixing_weights.push(2.0 * sigmoid(write_logit));
            }
        }
        let input = sum_streams(streams.clone(), &read_logits, self.config, backend);
        let output = block(self.input_norm.forward(input, backend))?;
        Ok(backend.mix_streams(streams, output, mixing_weights))
    }
}

/// Makes one hidden state of a token's streams, after the last layer.
pub struct HyperHead {
    pub(crate) config: HyperConnectionConfig,
    projection: Projection,
}

impl HyperHead {
    pub fn load(weights: &Weights, config: HyperConnectionConfig) -> Result<Self> {
        Ok(Self { config, projection: Projection::load(weights, config, &[config.streams])? })
    }

    pub(crate) fn forward(&self, streams: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let logits = self.projection.logits(streams.clone(), backend)?;
        Ok(sum_streams(streams, &logits, self.config, backend))
    }
}

/// Sums each token's streams, each weighted by the sigmoid of its logit.
fn sum_streams(
    streams: Tensor<2>,
    logits: &[f32],
    config: HyperConnectionConfig,
    backend: &dyn Backend,
) -> Tensor<2> {
    let weights = logits.iter().map(|&logit| sigmoid(logit) + config.epsilon).collect();
    backend.weighted_sum(
        streams.reshape([logits.len(), config.hidden_size]),
        backend.upload(weights, 1),
        config.streams,
    )
}

/// Turns a square matrix of logits into weights whose rows and columns each sum to nearly one.
fn sinkhorn(matrix: &mut [f32], config: HyperConnectionConfig) {
    let HyperConnectionConfig { streams: size, sinkhorn_iterations, epsilon, .. } = config;
    // A softmax is the first normalization of the rows.
    for row in matrix.chunks_exact_mut(size) {
        let max = row.iter().copied().fold(f32::MIN, f32::max);
        let sum: f32 = row.iter().map(|logit| (logit - max).exp()).sum();
        for value in row {
            *value = (*value - max).exp() / sum + epsilon;
        }
    }
    for iteration in 0..sinkhorn_iterations {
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
