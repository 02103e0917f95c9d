//! Hashed n-gram embeddings, which are added to the residual streams before a recurrent layer.
//!
//! A token's [embeddings](NgramLookup) give one value, and a key for each stream. A stream takes the value as far as it
//! agrees with its key, and a dilated convolution then mixes in what earlier tokens took.
//!
//! The convolution's inputs are one more state of the layer, so that the prefix cache, preemption and draft tokens deal
//! with them as they do with the recurrence's own.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::batch::MAX_PRECEDING_TOKENS;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;

use crate::batch_tables::ValueTable;
use crate::kv_cache::CacheSpec;
use crate::ngram_lookup::NgramLookup;
use crate::weights::{Linear, Linears, Weights};
use crate::{ForwardContext, Mixer, NgramHash, Norm, StreamsConfig};

const MAX_NGRAM_SIZE: usize = MAX_PRECEDING_TOKENS + 1;
/// The most tokens that the convolution may span.
const MAX_CONV_SPAN: usize = 64;
const MIN_AGREEMENT: f32 = 1e-6;

#[derive(Clone)]
pub struct NgramConfig {
    /// The length of the longest n-gram, which is also the convolution's dilation. The shortest has two tokens.
    pub ngram_size: usize,
    pub heads_per_ngram: usize,
    /// The width of all the heads' rows together.
    pub embedding_size: usize,
    pub conv_kernel_size: usize,
    /// No n-gram reaches back past this token, and it stands for the tokens before a sequence's start.
    pub eos_token: u32,
    /// `None` if the constants are among the tensors.
    pub hash: Option<NgramHash>,
}

impl NgramConfig {
    pub fn check(&self) -> Result<()> {
        let Self { ngram_size, heads_per_ngram, embedding_size, conv_kernel_size, .. } = *self;
        if ngram_size > MAX_NGRAM_SIZE {
            return Err(Error::Unsupported(format!(
                "n-grams of {ngram_size} tokens are not supported; the most is {MAX_NGRAM_SIZE}"
            )));
        }
        let is_valid = ngram_size >= 2
            && conv_kernel_size >= 2
            && self.conv_span() <= MAX_CONV_SPAN
            && embedding_size.is_multiple_of(self.heads());
        if !is_valid {
            return Err(Error::InvalidModel(format!(
                "n-grams of {ngram_size} tokens, {heads_per_ngram} heads for each length, embeddings of \
                 {embedding_size} and {conv_kernel_size} taps cannot work together"
            )));
        }
        Ok(())
    }

    pub(crate) fn heads(&self) -> usize {
        (self.ngram_size - 1) * self.heads_per_ngram
    }

    /// The number of tokens from the convolution's first tap to its last.
    fn conv_span(&self) -> usize {
        (self.conv_kernel_size - 1) * self.ngram_size + 1
    }
}

/// A recurrent block, whose input streams first have the n-gram embeddings added.
pub struct WithNgramEmbedding {
    streams: StreamsConfig,
    lookup: Arc<NgramLookup>,
    key_and_value_proj: Linears<2>,
    unit_norm: Norm,
    /// The product of the weights of the keys' norm and the streams' norm, over `sqrt(hidden_size)`.
    agreement_weights: Tensor<2>,
    /// Sums a stream. Unlike Burn's sum, a matmul adds in one order whatever the batch.
    sum: Linear,
    conv_norm_weights: Tensor<2>,
    conv_filter: Tensor<2>,
    block: Box<dyn Mixer>,
    /// The block's own states. The convolution's inputs come after them.
    block_state_lens: Vec<usize>,
}

impl WithNgramEmbedding {
    /// `table` is the module that has the table and the constants of its hash.
    pub fn load(
        weights: &Weights,
        table: &Weights,
        config: &NgramConfig,
        streams: StreamsConfig,
        block: Box<dyn Mixer>,
    ) -> Result<Self> {
        let CacheSpec::Recurrent(block_state_lens) = block.cache_spec() else {
            return Err(Error::InvalidModel(
                "only a layer with linear attention can have n-gram embeddings".into(),
            ));
        };
        let hidden_size = streams.hidden_size;
        let projections = [("key_proj", streams.width()), ("value_proj", hidden_size)];
        let key_weights = streams.norm_weights(weights, "norm_key", (hidden_size as f32).sqrt().recip())?;
        let kernel = weights.values("conv1d.weight", &[streams.width(), config.conv_kernel_size])?;
        Ok(Self {
            streams,
            lookup: Arc::new(NgramLookup::load(table, config)?),
            key_and_value_proj: weights.linears(config.embedding_size, projections)?,
            unit_norm: streams.unit_norm(weights),
            agreement_weights: key_weights * streams.norm_weights(weights, "norm_query", 1.0)?,
            sum: weights.linear_with_bias(&vec![1.0; hidden_size], hidden_size, None)?,
            conv_norm_weights: streams.norm_weights(weights, "norm_conv", 1.0)?,
            conv_filter: weights.upload(dilated_filter(&kernel, config), streams.width()),
            block,
            block_state_lens,
        })
    }

    /// How much of the value each stream takes: the sigmoid of the signed square root of its agreement with its key.
    fn gates(&self, streams: Tensor<2>, keys: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let rows = streams.dims()[0] * self.streams.count;
        let products = self.unit_norm.forward(streams, backend)
            * self.unit_norm.forward(keys, backend)
            * self.agreement_weights.clone();
        let agreements = self.sum.forward(products.reshape([rows, self.streams.hidden_size]));
        let roots = agreements.clone().abs().clamp_min(MIN_AGREEMENT).sqrt() * agreements.sign();
        backend.activate(Activation::Sigmoid, roots, None)
    }
}

impl Mixer for WithNgramEmbedding {
    fn cache_spec(&self) -> CacheSpec {
        let [filter_rows, channels] = self.conv_filter.dims();
        // One row is the biases, and one tap reads the current token.
        let conv_state_len = (filter_rows - 2) * channels;
        CacheSpec::Recurrent([&self.block_state_lens[..], &[conv_state_len]].concat())
    }

    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let backend = context.backend;
        let conv_state = self.block_state_lens.len();

        let embeddings = context.values(ValueTable::NgramEmbeddings((&self.lookup).into()));
        let [keys, value] = self.key_and_value_proj.forward_each(embeddings);
        let gated = self.streams.spread(value, self.gates(x.clone(), keys, backend));

        let normalized = self.unit_norm.forward(gated.clone(), backend) * self.conv_norm_weights.clone();
        let states = context.cache.state_slots(layer, conv_state);
        let convolved =
            states.causal_conv1d(&context.batch.state_segments, normalized, self.conv_filter.clone());
        let added = gated + backend.activate(Activation::Silu, convolved, None);
        Ok(self.block.forward(x + added.clone(), layer, context)? + added)
    }
}

/// Spreads a `[channel, tap]` kernel over the convolution's span, as a row for each token and then one of biases.
fn dilated_filter(kernel: &[f32], config: &NgramConfig) -> Vec<f32> {
    let channels = kernel.len() / config.conv_kernel_size;
    let mut filter = vec![0.0; (config.conv_span() + 1) * channels];
    for (channel, taps) in kernel.chunks_exact(config.conv_kernel_size).enumerate() {
        for (tap, &weight) in taps.iter().enumerate() {
            filter[tap * config.ngram_size * channels + channel] = weight;
        }
    }
    filter
}
