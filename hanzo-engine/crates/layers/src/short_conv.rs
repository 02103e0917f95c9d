//! The gated short convolution: a mixer whose only state is the inputs of the last few tokens.

use burn::tensor::Tensor;
use hanzo_engine_core::{Error, Result};

use crate::kv_cache::CacheSpec;
use crate::recurrent::{MAX_CONV_KERNEL_SIZE, conv_filter, values_or_zeros};
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Mixer};

/// `out_proj(C × conv(B × x))`, where `conv` is depthwise and causal, and `B`, `C` and `x` are projections of the input.
pub struct ShortConv {
    /// Gives the input gate (`B`), the output gate (`C`) and the values (`x`).
    in_proj: Linears<3>,
    /// A row of weights for each tap, and then a row of biases.
    filter: Tensor<2>,
    kernel_size: usize,
    out_proj: Linear,
    /// The channels that this rank holds.
    shard: Shard,
}

impl ShortConv {
    pub fn check_kernel_size(kernel_size: usize) -> Result<()> {
        if !(2..=MAX_CONV_KERNEL_SIZE).contains(&kernel_size) {
            return Err(Error::InvalidModel(format!(
                "its convolutions must have from 2 to {MAX_CONV_KERNEL_SIZE} taps, not {kernel_size}"
            )));
        }
        Ok(())
    }

    /// `kernel_size` must have passed [`Self::check_kernel_size`]. Biases are used if the checkpoint has them.
    pub fn load(weights: &Weights, hidden_size: usize, kernel_size: usize) -> Result<Self> {
        let shard = weights.shard(hidden_size, "out_proj", hidden_size);
        let slices = RowSlice::split("in_proj", 1, [hidden_size; 3]);
        let in_proj = weights.linear_slices(hidden_size, slices.map(|slice| slice.sharded(&shard)))?;

        let kernel = weights.values("conv.weight", &[hidden_size, kernel_size])?;
        let bias = values_or_zeros(weights, "conv.bias", hidden_size)?;
        let filter = conv_filter(&kernel, &bias, kernel_size, shard.range.clone());
        Ok(Self {
            in_proj,
            filter: weights.upload(filter, shard.range.len()),
            kernel_size,
            out_proj: weights.row_parallel_linear("out_proj", hidden_size, hidden_size, &shard)?,
            shard,
        })
    }
}

impl Mixer for ShortConv {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let [input_gate, output_gate, values] = self.in_proj.forward_each(x);
        let states = context.cache.state_slots(layer, 0);
        let convolved =
            states.causal_conv1d(&context.batch.state_segments, input_gate * values, self.filter.clone());
        self.shard.all_reduce(self.out_proj.forward(convolved * output_gate), context.backend)
    }

    fn cache_spec(&self) -> CacheSpec {
        // One tap reads the current token.
        CacheSpec::Recurrent(vec![(self.kernel_size - 1) * self.shard.range.len()])
    }
}
