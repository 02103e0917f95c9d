//! Manifold-constrained hyper-connections (mHC): a token has several residual streams in place of one.
//!
//! A block reads a weighted sum of the streams. Afterwards each stream becomes a weighted sum of all the streams and of
//! the block's output. The weights are a projection of the token's own streams. Those between streams are made nearly doubly
//! stochastic by Sinkhorn-Knopp iterations, so that the streams neither grow nor fade over many layers.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, Sinkhorn, StreamWeights};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;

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
}

impl Projection {
    /// The logits form `sections`, each of which has a length and shares one of the stored scales.
    fn load(weights: &Weights, config: HyperConnectionConfig, sections: &[usize]) -> Result<Self> {
        let inputs = config.streams * config.hidden_size;
        let outputs = sections.iter().sum();
        let mut scales = Vec::new();
        for (scale, &len) in weights.values("scale", &[sections.len()])?.into_iter().zip(sections) {
            scales.extend(std::iter::repeat_n(scale, len));
        }
        let mut matrix = weights.values("fn", &[outputs, inputs])?;
        for (row, scale) in matrix.chunks_exact_mut(inputs).zip(scales) {
            for weight in row {
                *weight *= scale;
            }
        }
        let biases = weights.values("base", &[outputs])?;
        Ok(Self {
            norm: Norm::rms_constant(weights, inputs, 1.0, config.norm_epsilon),
            // The matrix is small and steers all the rest, so it is F32 whatever type the others have.
            linear: weights.linear_with_bias(&matrix, inputs, Some(&biases))?,
        })
    }

    fn logits(&self, streams: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        self.linear.forward(self.norm.forward(streams, backend))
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
        let HyperConnectionConfig { sinkhorn_iterations: iterations, epsilon, .. } = self.config;
        let sinkhorn = Sinkhorn { streams: self.config.streams, iterations, epsilon };
        let logits = self.projection.logits(streams.clone(), backend);
        let StreamWeights { read, mixing } = backend.stream_weights(logits, sinkhorn)?;
        let input = sum_streams(streams.clone(), read, self.config, backend);
        let output = block(self.input_norm.forward(input, backend))?;
        Ok(backend.mix_streams(streams, output, mixing))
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

    pub(crate) fn forward(&self, streams: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let logits = self.projection.logits(streams.clone(), backend);
        let weights = backend.activate(Activation::Sigmoid, logits, None) + self.config.epsilon;
        sum_streams(streams, weights, self.config, backend)
    }
}

/// Sums each token's streams. `weights` has a value for each stream of each token.
fn sum_streams(
    streams: Tensor<2>,
    weights: Tensor<2>,
    config: HyperConnectionConfig,
    backend: &dyn Backend,
) -> Tensor<2> {
    let rows = streams.dims()[0] * config.streams;
    backend.weighted_sum(
        streams.reshape([rows, config.hidden_size]),
        weights.reshape([rows, 1]),
        config.streams,
    )
}
