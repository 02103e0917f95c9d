//! Mixers whose state has a fixed size: Gated DeltaNet and Mamba-2.

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::{Activation, Recurrence, RecurrenceInputs};

use crate::kv_cache::CacheSpec;
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Mixer, Norm};

const MAX_HEAD_DIM: usize = 1024;
const MAX_TAPS: usize = 64;

/// A recurrence, and the length of the convolution before it.
#[derive(Clone, Copy)]
pub struct RecurrentShape {
    pub shape: Recurrence,
    pub taps: usize,
}

/// What both kinds have. Its state is the past of three convolutions, and then the recurrence's.
struct Core {
    /// Of the key heads. `shape` counts only those that it has.
    share: Shard,
    shape: Recurrence,
    /// For each of the three inputs.
    taps: [Tensor<2>; 3],
    constants: Tensor<2>,
    output: Linear,
}

impl RecurrentShape {
    pub fn checked(self) -> Result<Self> {
        let Recurrence { heads, key_heads, key_dim, value_dim, .. } = self.shape;
        let fits = [key_dim, value_dim].iter().all(|dim| (1..=MAX_HEAD_DIM).contains(dim))
            && (2..=MAX_TAPS).contains(&self.taps);
        let fault = || {
            format!(
                "{heads} value heads of {value_dim}, {key_heads} key heads of {key_dim} and {} taps cannot work together",
                self.taps
            )
        };
        (fits && heads.is_multiple_of(key_heads)).then_some(self).ok_or_else(|| Error::InvalidModel(fault()))
    }

    /// Of all the keys of a token, and of all its values.
    fn widths(self) -> [usize; 2] {
        [self.shape.key_heads * self.shape.key_dim, self.shape.heads * self.shape.value_dim]
    }

    /// A key head goes with the heads that it serves, so those must be neighbours.
    fn share(self, weights: &Weights) -> Shard {
        let Recurrence { heads, key_heads, is_tiled, .. } = self.shape;
        match is_tiled && heads > key_heads {
            true => weights.replicated(key_heads),
            false => weights.shard(key_heads, "out_proj", self.widths()[1]),
        }
    }
}

impl Core {
    fn load(
        weights: &Weights,
        hidden: usize,
        sizes: RecurrentShape,
        widths: [usize; 3],
        share: Shard,
    ) -> Result<Self> {
        let (channels, heads, mut end) = (widths.iter().sum(), sizes.shape.heads, 0);
        let optional =
            |name, len| if weights.has(name) { weights.values(name, &[len]) } else { Ok(vec![0.0; len]) };
        let (kernel, bias) =
            (weights.values("conv1d.weight", &[channels, sizes.taps])?, optional("conv1d.bias", channels)?);
        let taps = widths.map(|width| {
            let (own, kernel) =
                (end + share.scaled_range(width).start..end + share.scaled_range(width).end, &kernel);
            end += width;
            let rows = (0..sizes.taps)
                .flat_map(|tap| own.clone().map(move |channel| kernel[channel * sizes.taps + tap]));
            weights.upload(rows.chain(bias[own.clone()].iter().copied()).collect(), own.len())
        });
        // GGUF has the rates themselves.
        let rates = match weights.has("A") {
            true => weights.values("A", &[heads])?,
            false => weights.values("A_log", &[heads])?.iter().map(|log| -log.exp()).collect(),
        };
        let (biases, skips) = (weights.values("dt_bias", &[heads])?, optional("D", heads)?);
        let constants = weights.upload(
            share.scaled_range(heads).flat_map(|head| [rates[head], biases[head], skips[head]]).collect(),
            3,
        );
        Ok(Self {
            shape: Recurrence {
                heads: share.scaled_range(heads).len(),
                key_heads: share.range.len(),
                ..sizes.shape
            },
            taps,
            constants,
            output: weights.row_parallel_linear("out_proj", sizes.widths()[1], hidden, &share)?,
            share,
        })
    }

    fn state(&self) -> CacheSpec {
        let pasts = self.taps.iter().map(Tensor::dims).map(|[rows, width]| (rows - 2) * width);
        CacheSpec::Recurrent(pasts.chain([self.shape.state_len()]).collect())
    }

    fn convolve(&self, inputs: [Tensor<2>; 3], layer: usize, pass: &mut ForwardContext) -> [Tensor<2>; 3] {
        std::array::from_fn(|part| {
            let sums = pass.cache.state_slots(layer, part).causal_conv1d(
                &pass.batch.state_segments,
                inputs[part].clone(),
                self.taps[part].clone(),
            );
            pass.backend.activate(Activation::Silu, sums, None)
        })
    }

    fn recur(
        &self,
        qkv: [Tensor<2>; 3],
        steps: Tensor<2>,
        strengths: Option<Tensor<2>>,
        layer: usize,
        pass: &mut ForwardContext,
    ) -> Tensor<2> {
        let update = RecurrenceInputs {
            qkv,
            time_steps: steps,
            betas: strengths,
            head_params: self.constants.clone(),
        };
        pass.cache.state_slots(layer, self.taps.len()).scan(&pass.batch.state_segments, self.shape, update)
    }
}

pub struct GatedDeltaNet {
    /// Queries, keys, values, the output's gate, strengths and steps.
    inputs: Linears<6>,
    /// These give each key a length of one, and each query one over the root of its size.
    qk_norms: [Norm; 2],
    norm: Norm,
    core: Core,
}

impl GatedDeltaNet {
    pub fn load(weights: &Weights, hidden: usize, sizes: RecurrentShape, epsilon: f32) -> Result<Self> {
        let (Recurrence { heads, key_heads, key_dim, value_dim, .. }, [keys, values]) =
            (sizes.shape, sizes.widths());
        // Where the layers are fused, their rows are grouped by key head.
        let [q, k, v, z] = if weights.has("in_proj_qkvz.weight") {
            RowSlice::split(
                "in_proj_qkvz",
                key_heads,
                [key_dim, key_dim, values / key_heads, values / key_heads],
            )
        } else {
            let [q, k, v] = RowSlice::split("in_proj_qkv", 1, [keys, keys, values]);
            [q, k, v, RowSlice::whole("in_proj_z", values)]
        };
        let [b, a] = match weights.has("in_proj_ba.weight") {
            true => RowSlice::split("in_proj_ba", key_heads, [heads / key_heads; 2]),
            false => ["in_proj_b", "in_proj_a"].map(|name| RowSlice::whole(name, heads)),
        };
        let (share, mean) = (sizes.share(weights), (key_dim as f32).recip());
        Ok(Self {
            inputs: weights.linear_slices(hidden, [q, k, v, z, b, a].map(|part| part.sharded(&share)))?,
            qk_norms: [mean, mean.sqrt()].map(|gain| Norm::rms_constant(weights, key_dim, gain, 1e-6 * mean)),
            norm: Norm::rms(&weights.at("norm"), value_dim, epsilon)?,
            core: Core::load(weights, hidden, sizes, [keys, keys, values], share)?,
        })
    }
}

impl Mixer for GatedDeltaNet {
    fn state_kind(&self) -> CacheSpec {
        self.core.state()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        let ([queries, keys, values, gate, strengths, steps], backend) =
            (self.inputs.forward_each(x), pass.backend);
        let [queries, keys, values] = self.core.convolve([queries, keys, values], layer, pass);
        let qkv =
            [self.qk_norms[0].forward(queries, backend), self.qk_norms[1].forward(keys, backend), values];
        let heads = self.norm.forward(self.core.recur(qkv, steps, Some(strengths), layer, pass), backend);
        self.core.share.all_reduce(
            self.core.output.forward_activated(Activation::Silu, gate, Some(heads), backend),
            backend,
        )
    }
}

pub struct Mamba2 {
    /// The output's gate, values, keys, queries and steps.
    inputs: Linears<5>,
    /// Each group of heads is normalized by itself, and has its own gains.
    norm: Norm,
    gains: Tensor<2>,
    core: Core,
}

impl Mamba2 {
    pub fn load(weights: &Weights, hidden: usize, sizes: RecurrentShape, epsilon: f32) -> Result<Self> {
        let (groups, [keys, values]) = (sizes.shape.key_heads, sizes.widths());
        let share = sizes.share(weights);
        let parts = RowSlice::split("in_proj", 1, [values, values, keys, keys, sizes.shape.heads]);
        let inputs = weights.linear_slices(hidden, parts.map(|part| part.sharded(&share)))?;
        let gains = weights
            .values("norm.weight", &[groups, values / groups])
            .or_else(|_| weights.values("norm.weight", &[values]))?;
        Ok(Self {
            inputs,
            norm: Norm::rms_constant(weights, values / groups, 1.0, epsilon),
            gains: weights
                .upload(gains[share.scaled_range(values)].to_vec(), share.scaled_range(values).len()),
            core: Core::load(weights, hidden, sizes, [values, keys, keys], share)?,
        })
    }
}

impl Mixer for Mamba2 {
    fn state_kind(&self) -> CacheSpec {
        self.core.state()
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        let [gate, values, keys, queries, steps] = self.inputs.forward_each(x);
        let [values, keys, queries] = self.core.convolve([values, keys, queries], layer, pass);
        let heads = self.core.recur([queries, keys, values], steps, None, layer, pass);
        let gated = pass.backend.activate(Activation::Silu, gate, Some(heads));
        let own = self.core.output.forward(self.norm.forward(gated, pass.backend) * self.gains.clone());
        self.core.share.all_reduce(own, pass.backend)
    }
}
