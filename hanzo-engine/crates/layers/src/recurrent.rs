//! Mixers whose state has a fixed size for each sequence: Gated DeltaNet and Mamba-2.
//!
//! Both project their input to queries, keys and values (Mamba's `C`, `B` and `x`), pass each through a short causal
//! convolution, and scan the tokens in order, updating a `key_dim × value_dim` matrix for each head. [`ConvScan`] is that
//! common part. They differ in their update rule, and in their norms and gates.

use std::ops::Range;

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, Recurrence, RecurrenceInputs};

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Mixer, Norm};

const MAX_HEAD_DIM: usize = 1024;
pub(crate) const MAX_CONV_KERNEL_SIZE: usize = 64;

/// The sizes of a recurrent mixer, known to work together.
#[derive(Clone, Copy)]
pub struct RecurrentConfig {
    recurrence: Recurrence,
    conv_kernel_size: usize,
}

impl RecurrentConfig {
    pub fn new(recurrence: Recurrence, conv_kernel_size: usize) -> Result<Self> {
        let Recurrence { heads, key_heads, key_dim, value_dim, .. } = recurrence;
        let is_valid = (1..=MAX_HEAD_DIM).contains(&key_dim)
            && (1..=MAX_HEAD_DIM).contains(&value_dim)
            && (2..=MAX_CONV_KERNEL_SIZE).contains(&conv_kernel_size)
            && heads.is_multiple_of(key_heads);
        if !is_valid {
            return Err(Error::InvalidModel(format!(
                "{heads} value heads of {value_dim}, {key_heads} key heads of {key_dim} and {conv_kernel_size} taps cannot work together"
            )));
        }
        Ok(Self { recurrence, conv_kernel_size })
    }

    /// The width of all of a token's keys, and of all its queries.
    fn key_size(self) -> usize {
        self.recurrence.key_heads * self.recurrence.key_dim
    }

    /// The width of all of a token's values.
    fn value_size(self) -> usize {
        self.recurrence.heads * self.recurrence.value_dim
    }

    /// This rank's key heads. A key head and the value heads that it serves must be on one rank, so a layer can be
    /// sharded only if those value heads are neighbours.
    fn shard(self, weights: &Weights) -> Shard {
        let Recurrence { heads, key_heads, is_tiled, .. } = self.recurrence;
        if is_tiled && heads > key_heads {
            weights.replicated(key_heads)
        } else {
            weights.shard(key_heads, "out_proj", self.value_size())
        }
    }
}

pub struct GatedDeltaNet {
    /// Gives the queries, keys, values, output gate (`z`), betas (`b`) and time steps (`a`).
    in_proj: Linears<6>,
    /// Gives each query head a length of `1 / sqrt(key_dim)`.
    query_norm: Norm,
    /// Gives each key head a length of one.
    key_norm: Norm,
    conv_scan: ConvScan,
    output_norm: Norm,
    gate_activation: Activation,
    out_proj: Linear,
    shard: Shard,
}

impl GatedDeltaNet {
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        config: RecurrentConfig,
        epsilon: f32,
    ) -> Result<Self> {
        let Recurrence { heads, key_heads, key_dim, value_dim, .. } = config.recurrence;
        let qkv_sizes = [config.key_size(), config.key_size(), config.value_size()];
        // In `in_proj_qkvz` and `in_proj_ba`, the rows are grouped by key head.
        let [q, k, v, z] = if weights.has("in_proj_qkvz.weight") {
            let group_value_size = config.value_size() / key_heads;
            RowSlice::split("in_proj_qkvz", key_heads, [key_dim, key_dim, group_value_size, group_value_size])
        } else {
            let [q, k, v] = RowSlice::split("in_proj_qkv", 1, qkv_sizes);
            [q, k, v, RowSlice::whole("in_proj_z", config.value_size())]
        };
        let [b, a] = if weights.has("in_proj_ba.weight") {
            RowSlice::split("in_proj_ba", key_heads, [heads / key_heads; 2])
        } else {
            ["in_proj_b", "in_proj_a"].map(|name| RowSlice::whole(name, heads))
        };

        // An L2 norm is an RMS norm whose gain is `1 / sqrt(key_dim)`, and whose epsilon is divided by `key_dim`.
        let inverse_dim = (key_dim as f32).recip();
        let l2_epsilon = 1e-6 * inverse_dim;
        let shard = config.shard(weights);
        Ok(Self {
            in_proj: weights
                .linear_slices(hidden_size, [q, k, v, z, b, a].map(|slice| slice.sharded(&shard)))?,
            query_norm: Norm::rms_constant(weights, key_dim, inverse_dim, l2_epsilon),
            key_norm: Norm::rms_constant(weights, key_dim, inverse_dim.sqrt(), l2_epsilon),
            output_norm: Norm::rms(&weights.at("norm"), value_dim, epsilon)?,
            gate_activation: Activation::Silu,
            conv_scan: ConvScan::load(weights, config, qkv_sizes, &shard)?,
            out_proj: weights.row_parallel_linear("out_proj", config.value_size(), hidden_size, &shard)?,
            shard,
        })
    }

    /// Replaces the activation of the output gate, which is SiLU by default.
    pub fn with_gate_activation(self, gate_activation: Activation) -> Self {
        Self { gate_activation, ..self }
    }
}

impl Mixer for GatedDeltaNet {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let backend = context.backend;
        let [queries, keys, values, gate, betas, time_steps] = self.in_proj.forward_each(x);
        let [queries, keys, values] = self.conv_scan.convolve([queries, keys, values], layer, context);
        let queries = self.query_norm.forward(queries, backend);
        let keys = self.key_norm.forward(keys, backend);
        let scanned = self.conv_scan.scan([queries, keys, values], time_steps, Some(betas), layer, context);
        let normalized = self.output_norm.forward(scanned, backend);
        let output = self.out_proj.forward_activated(self.gate_activation, gate, Some(normalized), backend);
        self.shard.all_reduce(output, backend)
    }

    fn cache_spec(&self) -> CacheSpec {
        self.conv_scan.cache_spec()
    }
}

pub struct Mamba2 {
    /// Gives the output gate (`z`), values (`x`), keys (`B`), queries (`C`) and time steps (`dt`).
    in_proj: Linears<5>,
    conv_scan: ConvScan,
    /// Normalizes each group of heads alone. The groups' weights differ, so they are applied afterwards.
    group_norm: Norm,
    group_norm_weights: Tensor<2>,
    out_proj: Linear,
    shard: Shard,
}

impl Mamba2 {
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        config: RecurrentConfig,
        epsilon: f32,
    ) -> Result<Self> {
        let Recurrence { heads, key_heads: groups, .. } = config.recurrence;
        let key_size = config.key_size();
        let value_size = config.value_size();
        let shard = config.shard(weights);
        let slices = RowSlice::split("in_proj", 1, [value_size, value_size, key_size, key_size, heads]);
        let in_proj = weights.linear_slices(hidden_size, slices.map(|slice| slice.sharded(&shard)))?;

        // GGUF has a row for each group, and transformers one vector.
        let norm_weights = weights
            .values("norm.weight", &[groups, value_size / groups])
            .or_else(|_| weights.values("norm.weight", &[value_size]))?;
        let local_norm_weights = &norm_weights[shard.scaled_range(value_size)];
        Ok(Self {
            in_proj,
            group_norm: Norm::rms_constant(weights, value_size / groups, 1.0, epsilon),
            group_norm_weights: weights.upload(local_norm_weights.to_vec(), local_norm_weights.len()),
            conv_scan: ConvScan::load(weights, config, [value_size, key_size, key_size], &shard)?,
            out_proj: weights.row_parallel_linear("out_proj", value_size, hidden_size, &shard)?,
            shard,
        })
    }
}

impl Mixer for Mamba2 {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let backend = context.backend;
        let [gate, values, keys, queries, time_steps] = self.in_proj.forward_each(x);
        let [values, keys, queries] = self.conv_scan.convolve([values, keys, queries], layer, context);
        let scanned = self.conv_scan.scan([queries, keys, values], time_steps, None, layer, context);
        let gated = backend.activate(Activation::Silu, gate, Some(scanned));
        let normalized = self.group_norm.forward(gated, backend) * self.group_norm_weights.clone();
        self.shard.all_reduce(self.out_proj.forward(normalized), backend)
    }

    fn cache_spec(&self) -> CacheSpec {
        self.conv_scan.cache_spec()
    }
}

/// The stateful part of a recurrent mixer. A sequence has four states: the last inputs of each of three convolutions, and
/// then the scan's matrices.
struct ConvScan {
    /// The heads of this rank only.
    recurrence: Recurrence,
    /// For each convolution, a row of weights for each tap, and then a row of biases.
    conv_filters: [Tensor<2>; 3],
    /// A row for each head, with its `A`, `dt_bias` and `D`.
    head_params: Tensor<2>,
}

impl ConvScan {
    /// The checkpoint has one depthwise convolution, whose channels are those of three inputs of `input_sizes`.
    fn load(
        weights: &Weights,
        config: RecurrentConfig,
        input_sizes: [usize; 3],
        shard: &Shard,
    ) -> Result<Self> {
        let channels = input_sizes.iter().sum();
        let kernel = weights.values("conv1d.weight", &[channels, config.conv_kernel_size])?;
        let bias = values_or_zeros(weights, "conv1d.bias", channels)?;
        let conv_filters = std::array::from_fn(|input| {
            let offset: usize = input_sizes[..input].iter().sum();
            let local = shard.scaled_range(input_sizes[input]);
            let local_channels = offset + local.start..offset + local.end;
            weights.upload(conv_filter(&kernel, &bias, config.conv_kernel_size, local_channels), local.len())
        });

        let heads = config.recurrence.heads;
        // GGUF has `A` itself, and transformers the logarithm of its negative.
        let a = if weights.has("A") {
            weights.values("A", &[heads])?
        } else {
            weights.values("A_log", &[heads])?.iter().map(|log| -log.exp()).collect()
        };
        let dt_bias = weights.values("dt_bias", &[heads])?;
        let d = values_or_zeros(weights, "D", heads)?;
        let local_heads = shard.scaled_range(heads);
        let head_params = local_heads.clone().flat_map(|head| [a[head], dt_bias[head], d[head]]);

        Ok(Self {
            recurrence: Recurrence {
                heads: local_heads.len(),
                key_heads: shard.range.len(),
                ..config.recurrence
            },
            conv_filters,
            head_params: weights.upload(head_params.collect(), 3),
        })
    }

    fn cache_spec(&self) -> CacheSpec {
        let mut state_lens = Vec::new();
        for filter in &self.conv_filters {
            let [rows, channels] = filter.dims();
            // One row is the biases, and one tap reads the current token.
            state_lens.push((rows - 2) * channels);
        }
        state_lens.push(self.recurrence.state_len());
        CacheSpec::Recurrent(state_lens)
    }

    /// Applies each input's causal convolution, and then SiLU.
    fn convolve(&self, inputs: [Tensor<2>; 3], layer: usize, context: &mut ForwardContext) -> [Tensor<2>; 3] {
        std::array::from_fn(|index| {
            let states = context.cache.state_slots(layer, index);
            let filter = self.conv_filters[index].clone();
            let convolved =
                states.causal_conv1d(&context.batch.state_segments, inputs[index].clone(), filter);
            context.backend.activate(Activation::Silu, convolved, None)
        })
    }

    /// Runs the delta rule if there are `betas`, and Mamba's update if not.
    fn scan(
        &self,
        qkv: [Tensor<2>; 3],
        time_steps: Tensor<2>,
        betas: Option<Tensor<2>>,
        layer: usize,
        context: &mut ForwardContext,
    ) -> Tensor<2> {
        let inputs = RecurrenceInputs { qkv, time_steps, betas, head_params: self.head_params.clone() };
        let states = context.cache.state_slots(layer, self.conv_filters.len());
        states.scan(&context.batch.state_segments, self.recurrence, inputs)
    }
}

/// Takes some channels of a `[channel, tap]` kernel, as a row for each tap and then a row of biases.
pub(crate) fn conv_filter(
    kernel: &[f32],
    bias: &[f32],
    kernel_size: usize,
    channels: Range<usize>,
) -> Vec<f32> {
    let mut filter = Vec::with_capacity((kernel_size + 1) * channels.len());
    for tap in 0..kernel_size {
        filter.extend(channels.clone().map(|channel| kernel[channel * kernel_size + tap]));
    }
    filter.extend_from_slice(&bias[channels]);
    filter
}

pub(crate) fn values_or_zeros(weights: &Weights, name: &str, len: usize) -> Result<Vec<f32>> {
    if weights.has(name) { weights.values(name, &[len]) } else { Ok(vec![0.0; len]) }
}
