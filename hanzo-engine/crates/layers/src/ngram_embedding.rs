//! Hashed n-gram embeddings, which are added to the residual streams before a recurrent layer.
//!
//! Each head hashes a token and the few before it to a row of a table that [stays on disk](DiskTable). A token's rows give
//! one value, and a key for each stream. A stream takes the value as far as it agrees with its key, and a dilated
//! convolution then mixes in what earlier tokens took.
//!
//! The earlier tokens and the convolution's inputs are two more states of the layer, so that the prefix cache,
//! preemption and draft tokens deal with them as they do with the recurrence's own.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::Activation;
use hanzo_engine_formats::DiskTable;

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Linears, Weights};
use crate::{ForwardContext, Mixer, Norm, StreamsConfig};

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

    fn heads(&self) -> usize {
        (self.ngram_size - 1) * self.heads_per_ngram
    }

    /// The number of tokens from the convolution's first tap to its last.
    fn conv_span(&self) -> usize {
        (self.conv_kernel_size - 1) * self.ngram_size + 1
    }
}

/// The constants of the hash. A head's row is `offset + (XOR of token × multiplier over the n-gram) mod size`.
#[derive(Clone)]
pub struct NgramHash {
    /// For each token of the longest n-gram, from the latest back.
    pub multipliers: Vec<i64>,
    /// For each head, those of the shortest n-grams first.
    pub head_offsets: Vec<i64>,
    pub head_sizes: Vec<i64>,
}

impl NgramHash {
    fn load(weights: &Weights, config: &NgramConfig) -> Result<Self> {
        Ok(Self {
            multipliers: weights.integers("layer_multipliers", config.ngram_size)?,
            head_offsets: weights.integers("ngram_heads_offsets", config.heads())?,
            head_sizes: weights.integers("ngram_heads_vocab_sizes", config.heads())?,
        })
    }

    /// Fails unless every n-gram has a row in a table of `table_rows`.
    fn check(&self, config: &NgramConfig, table_rows: usize) -> Result<()> {
        let is_in_table = |(&offset, &size): (&i64, &i64)| {
            offset >= 0 && size > 0 && offset.unsigned_abs() + size.unsigned_abs() <= table_rows as u64
        };
        let is_valid = self.multipliers.len() == config.ngram_size
            && self.head_offsets.len() == config.heads()
            && self.head_sizes.len() == config.heads()
            && self.head_offsets.iter().zip(&self.head_sizes).all(is_in_table);
        if !is_valid {
            return Err(Error::InvalidModel(format!(
                "the hash of its n-grams does not fit {} heads and a table of {table_rows} rows",
                config.heads()
            )));
        }
        Ok(())
    }
}

/// Finds each token's n-grams, and looks them up.
struct NgramLookup {
    table: DiskTable,
    hash: NgramHash,
    eos_token: i64,
    /// The taps of a convolution whose channel `i` is its input of `i` tokens before.
    delay_filter: Tensor<2>,
}

impl NgramLookup {
    /// `layer` is any module of the layer, and says which device that runs on.
    fn load(weights: &Weights, layer: &Weights, config: &NgramConfig) -> Result<Self> {
        let table = weights.at("ngram_embedding").disk_table(config.embedding_size / config.heads())?;
        let hash = match &config.hash {
            Some(hash) => hash.clone(),
            None => NgramHash::load(weights, config)?,
        };
        hash.check(config, table.rows())?;
        let delay_filter = layer.upload(delay_filter(config.ngram_size), config.ngram_size);
        Ok(Self { table, hash, eos_token: config.eos_token.into(), delay_filter })
    }

    fn state_len(&self) -> usize {
        let ngram_size = self.hash.multipliers.len();
        (ngram_size - 1) * ngram_size
    }

    /// For each token of the batch, its longest n-gram, from the token itself back.
    fn ngrams(&self, layer: usize, state: usize, context: &mut ForwardContext) -> Result<Vec<i64>> {
        let ngram_size = self.hash.multipliers.len();
        // A state starts as zeros, so it holds each token's distance from the EOS token. Floats hold that exactly.
        let distances = context.batch.tokens.iter().map(|&token| (i64::from(token) - self.eos_token) as f32);
        let channels = distances.flat_map(|distance| std::iter::repeat_n(distance, ngram_size));
        let input = context.backend.upload(channels.collect(), ngram_size);
        let states = context.cache.state_slots(layer, state);
        let delayed = states.causal_conv1d(&context.batch.state_segments, input, self.delay_filter.clone());

        let mut distances = context.backend.download(delayed)?;
        for ngram in distances.chunks_exact_mut(ngram_size) {
            let earlier = &mut ngram[1..];
            if let Some(eos) = earlier.iter().position(|&distance| distance == 0.0) {
                earlier[eos..].fill(0.0);
            }
        }
        Ok(distances.into_iter().map(|distance| distance as i64 + self.eos_token).collect())
    }

    /// The rows of each n-gram's heads, one after another.
    fn embed(&self, ngrams: &[i64]) -> Vec<f32> {
        let NgramHash { multipliers, head_offsets, head_sizes } = &self.hash;
        let heads_per_ngram = head_sizes.len() / (multipliers.len() - 1);
        let mut rows = Vec::new();
        for ngram in ngrams.chunks_exact(multipliers.len()) {
            let mut hash = ngram[0].wrapping_mul(multipliers[0]);
            for back in 1..ngram.len() {
                hash ^= ngram[back].wrapping_mul(multipliers[back]);
                for head in (back - 1) * heads_per_ngram..back * heads_per_ngram {
                    rows.push((head_offsets[head] + hash.rem_euclid(head_sizes[head])) as usize);
                }
            }
        }
        self.table.gather(&rows)
    }
}

/// A recurrent block, whose input streams first have the n-gram embeddings added.
pub struct WithNgramEmbedding {
    streams: StreamsConfig,
    embedding_size: usize,
    lookup: NgramLookup,
    key_and_value_proj: Linears<2>,
    unit_norm: Norm,
    /// The product of the weights of the keys' norm and the streams' norm, over `sqrt(hidden_size)`.
    agreement_weights: Tensor<2>,
    /// Sums a stream. Unlike Burn's sum, a matmul adds in one order whatever the batch.
    sum: Linear,
    conv_norm_weights: Tensor<2>,
    conv_filter: Tensor<2>,
    block: Box<dyn Mixer>,
    /// The block's own states. The earlier tokens and the convolution's inputs come after them.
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
            embedding_size: config.embedding_size,
            lookup: NgramLookup::load(table, weights, config)?,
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
        let own_lens = [self.lookup.state_len(), (filter_rows - 2) * channels];
        CacheSpec::Recurrent([&self.block_state_lens[..], &own_lens].concat())
    }

    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let backend = context.backend;
        let token_state = self.block_state_lens.len();
        let conv_state = token_state + 1;

        let ngrams = self.lookup.ngrams(layer, token_state, context)?;
        let embeddings = backend.upload(self.lookup.embed(&ngrams), self.embedding_size);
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

/// See [`NgramLookup::delay_filter`]. There is a row for each tap, from the oldest token on, and then one of biases.
fn delay_filter(ngram_size: usize) -> Vec<f32> {
    let mut filter = vec![0.0; (ngram_size + 1) * ngram_size];
    for channel in 0..ngram_size {
        let tap = ngram_size - 1 - channel;
        filter[tap * ngram_size + channel] = 1.0;
    }
    filter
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
