//! Gated residuals, a kind of hyper-connection: a decoder with several residual streams, side by side in each row.
//!
//! A block reads a gated mean of the streams, and its output is added to each stream with a weight of that stream's own:
//!
//! ```text
//! normalized = norm(streams), each stream alone
//! input      = mean over the streams of sigmoid(up(silu(down(normalized) / n))) × normalized
//! streams   += 2 × sigmoid(inject(normalized) / n) ⊗ block(input)
//! ```
//!
//! A [`GatedResidual`] is itself a block, which reads all the streams and returns what is added to them. So the layers
//! run on the shared [`Decoder`], and the blocks inside them know nothing of streams.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::batch::Batch;
use hanzo_engine_cpu::Activation;

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Linears, Weights};
use crate::{Backbone, Decoder, FeedForward, ForwardContext, Mixer, Norm};

#[derive(Clone, Copy)]
pub struct StreamsConfig {
    pub count: usize,
    /// The width of one stream.
    pub hidden_size: usize,
    /// The width between `down` and `up`.
    pub rank: usize,
    pub norm_eps: f32,
    /// What is added to the stored weights of each norm.
    pub norm_offset: f32,
}

impl StreamsConfig {
    /// The width of all the streams.
    pub(crate) fn width(self) -> usize {
        self.count * self.hidden_size
    }

    /// An RMS norm of each stream alone, with no weights.
    pub fn unit_norm(self, weights: &Weights) -> Norm {
        Norm::rms_constant(weights, self.hidden_size, 1.0, self.norm_eps)
    }

    /// The weights of the norm `name`, which differ from stream to stream, as one row to multiply by.
    pub(crate) fn norm_weights(self, weights: &Weights, name: &str, scale: f32) -> Result<Tensor<2>> {
        let stored = weights.at(name).values("weight", &[self.width()])?;
        let scaled = stored.into_iter().map(|weight| (weight + self.norm_offset) * scale);
        Ok(weights.upload(scaled.collect(), self.width()))
    }

    /// Copies each row of `x` to every stream. `weights` has a factor for each token and stream.
    pub(crate) fn spread(self, x: Tensor<2>, weights: Tensor<2>) -> Tensor<2> {
        let [tokens, _] = x.dims();
        let product = x.reshape([tokens, 1, self.hidden_size]) * weights.reshape([tokens, self.count, 1]);
        product.reshape([tokens, self.width()])
    }
}

/// Mixes the streams into one.
struct StreamMixer {
    config: StreamsConfig,
    /// These include the `1 / n` of the mean, of `down` and of `inject`.
    norm_weights: Tensor<2>,
    up: Linear,
}

const DOWN: &str = "input_mix_weight_down";

impl StreamMixer {
    fn load(weights: &Weights, config: StreamsConfig) -> Result<Self> {
        Ok(Self {
            config,
            norm_weights: config.norm_weights(weights, "hc_norm", (config.count as f32).recip())?,
            up: weights.linear("input_mix_weight_up", config.rank, config.width())?,
        })
    }

    /// `low_rank` is the output of `down`.
    fn mix(&self, normalized: Tensor<2>, low_rank: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let StreamsConfig { count, hidden_size, .. } = self.config;
        let rows = normalized.dims()[0] * count;
        let gates = self.up.forward_activated(Activation::Silu, low_rank, None, backend);
        let gated = backend.activate(Activation::Sigmoid, gates, Some(normalized));
        backend.sum_rows(gated.reshape([rows, hidden_size]), 1.0, count)
    }
}

/// A block, with the way from the streams to it and back.
pub struct GatedResidual<Block: ?Sized> {
    unit_norm: Norm,
    down_and_inject: Linears<2>,
    mixer: StreamMixer,
    block: Box<Block>,
}

impl<Block: ?Sized> GatedResidual<Block> {
    pub fn load(weights: &Weights, config: StreamsConfig, block: Box<Block>) -> Result<Self> {
        let projections = [(DOWN, config.rank), ("block_inject_weight", config.count)];
        Ok(Self {
            unit_norm: config.unit_norm(weights),
            down_and_inject: weights.linears(config.width(), projections)?,
            mixer: StreamMixer::load(weights, config)?,
            block,
        })
    }

    /// Returns what is to be added to the streams. `forward` calls the block.
    fn apply(
        &self,
        streams: Tensor<2>,
        backend: &dyn Backend,
        forward: impl FnOnce(&Block, Tensor<2>) -> Result<Tensor<2>>,
    ) -> Result<Tensor<2>> {
        let normalized = self.unit_norm.forward(streams, backend) * self.mixer.norm_weights.clone();
        let [low_rank, inject] = self.down_and_inject.forward_each(normalized.clone());
        let output = forward(&self.block, self.mixer.mix(normalized, low_rank, backend))?;
        let stream_weights = backend.activate(Activation::Sigmoid, inject, None) * 2.0;
        Ok(self.mixer.config.spread(output, stream_weights))
    }
}

impl Mixer for GatedResidual<dyn Mixer> {
    fn cache_spec(&self) -> CacheSpec {
        self.block.cache_spec()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        self.apply(x, context.backend, |mixer, input| mixer.forward(input, layer, context))
    }
}

impl FeedForward for GatedResidual<dyn FeedForward> {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        self.apply(x, backend, |block, input| block.forward(input, backend))
    }

    fn has_experts(&self) -> bool {
        self.block.has_experts()
    }
}

/// The last mix of the streams into one, which the head reads.
pub struct FinalMix {
    down: Linear,
    mixer: StreamMixer,
}

impl FinalMix {
    pub fn load(weights: &Weights, config: StreamsConfig) -> Result<Self> {
        Ok(Self {
            down: weights.linear(DOWN, config.width(), config.rank)?,
            mixer: StreamMixer::load(weights, config)?,
        })
    }

    /// `streams` must have been through the [unit norm](StreamsConfig::unit_norm).
    pub(crate) fn forward(&self, streams: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let normalized = streams * self.mixer.norm_weights.clone();
        let low_rank = self.down.forward(normalized.clone());
        self.mixer.mix(normalized, low_rank, backend)
    }
}

/// A decoder whose blocks are [`GatedResidual`]s, and whose output is one last mix of the streams.
pub struct GatedResidualDecoder {
    decoder: Decoder,
    final_mix: FinalMix,
}

impl GatedResidualDecoder {
    /// `weights` are those of the last mix. The decoder's final norm must be the [unit norm](StreamsConfig::unit_norm).
    pub fn load(weights: &Weights, config: StreamsConfig, decoder: Decoder) -> Result<Self> {
        Ok(Self { decoder, final_mix: FinalMix::load(weights, config)? })
    }
}

impl Backbone for GatedResidualDecoder {
    fn cache_specs(&self) -> Vec<CacheSpec> {
        self.decoder.cache_specs()
    }

    fn forward(&self, output_rows: &[usize], context: &mut ForwardContext) -> Result<Option<Tensor<2>>> {
        let count = self.final_mix.mixer.config.count;
        let streams = self.decoder.forward_streams(count, output_rows, context)?;
        context.final_streams.clone_from(&streams);
        Ok(streams.map(|streams| self.final_mix.forward(streams, context.backend)))
    }

    fn embed_tokens(&self, context: &ForwardContext) -> Result<Tensor<2>> {
        self.decoder.embed(context)
    }

    fn has_experts(&self) -> bool {
        self.decoder.has_experts()
    }

    fn supports_cuda_graph(&self, _batch: &Batch) -> bool {
        true
    }
}
