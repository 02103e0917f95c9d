//! QK norms that span all of a token's heads, rather than each head alone.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;

use crate::weights::{Shard, Weights};

/// The RMS norm of the query projection's output, and that of the key projection's.
pub(crate) struct ProjectionNorms {
    /// The weights of this rank's heads.
    weights: [Tensor<1>; 2],
    /// The widths of the whole projections, over all ranks.
    sizes: [usize; 2],
    epsilon: f32,
}

impl ProjectionNorms {
    pub fn load(attention: &Weights, sizes: [usize; 2], epsilon: f32, shard: &Shard) -> Result<Self> {
        let local_weights = |name: &str, size: usize| -> Result<Tensor<1>> {
            let all = attention.values(name, &[size])?;
            Ok(attention.upload(all[shard.scaled_range(size)].to_vec(), 1).flatten(0, 1))
        };
        let weights = [local_weights("q_norm.weight", sizes[0])?, local_weights("k_norm.weight", sizes[1])?];
        Ok(Self { weights, sizes, epsilon })
    }

    /// `shard` is the one that the norms were loaded with.
    pub fn forward(
        &self,
        [queries, keys]: [Tensor<2>; 2],
        shard: &Shard,
        backend: &dyn Backend,
    ) -> Result<[Tensor<2>; 2]> {
        if shard.is_whole() {
            let [query_weight, key_weight] = self.weights.clone();
            return Ok([
                backend.rms_norm(queries, query_weight, self.epsilon),
                backend.rms_norm(keys, key_weight, self.epsilon),
            ]);
        }

        // Each rank has only some of the heads, so the ranks add up their sums of squares, in one all-reduce for both.
        let sum_of_squares = |x: &Tensor<2>| (x.clone() * x.clone()).sum_dim(1);
        let local_sums = Tensor::cat(vec![sum_of_squares(&queries), sum_of_squares(&keys)], 1);
        let sums = shard.all_reduce(local_sums, backend)?;
        let normalize = |x: Tensor<2>, index: usize| {
            let mean_square = sums.clone().narrow(1, index, 1) / self.sizes[index] as f32;
            x / (mean_square + self.epsilon).sqrt() * self.weights[index].clone().unsqueeze::<2>()
        };
        Ok([normalize(queries, 0), normalize(keys, 1)])
    }
}
