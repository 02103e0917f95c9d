//! Each operation in Burn's own terms, written to be plainly right. It is what the kernels are held to.

mod state;

use burn::tensor::activation::{gelu, gelu_approximate, relu, sigmoid, silu};
use burn::tensor::{Device, Tensor};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, CacheType, Isa, RowScratch};
use hanzo_engine_types::KV_BLOCK_SIZE;
use state::Rows;

use crate::{
    Backend, GroupedMatrices, GroupedSource, HeadNorms, KvCache, LatentCache, LinearSource, Matrices,
    StateSlots,
};

#[derive(Clone)]
pub(super) struct PlainBackend(pub Device);

impl PlainBackend {
    fn dense(&self, layers: &[LinearSource]) -> Dense {
        let dense = |&LinearSource { matrix: source, dtype, bias }: &LinearSource| {
            let mut values = vec![0.0; source.rows() * source.columns];
            let (isa, mut scratch) = (Isa::best(), RowScratch::default());
            for (row, values) in values.chunks_exact_mut(source.columns).enumerate() {
                dtype.decode(source.row_as(isa, row, dtype, &mut scratch), values);
            }
            let bias = bias.map_or_else(|| vec![0.0; source.rows()], <[f32]>::to_vec);
            (self.upload(values, source.columns), self.upload(bias, source.rows()))
        };
        Dense(layers.iter().map(dense).collect())
    }
}

impl Backend for PlainBackend {
    fn device(&self) -> Device {
        self.0.clone()
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        Ok(Box::new(self.dense(layers)))
    }

    fn load_grouped(&self, stacks: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        Ok(Box::new(DenseStacks(
            self.clone(),
            stacks.iter().map(|stack| self.dense(&stack.layers())).collect(),
        )))
    }

    /// The cache is always f32 here.
    fn new_kv_cache(&self, _: CacheType, heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(Rows::new(self, KV_BLOCK_SIZE, [2 * heads, head_dim]))
    }

    fn new_latent_cache(&self, _: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(Rows::new(self, KV_BLOCK_SIZE, [1, width]))
    }

    fn new_state_slots(&self, len: usize) -> Box<dyn StateSlots> {
        Box::new(Rows::new(self, 1, [1, len]))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let ([tokens, width], [len]) = (x.dims(), weight.dims());
        let x = x.reshape([tokens * width / len, len]);
        let root = (x.clone() * x.clone()).mean_dim(1).add_scalar(epsilon).sqrt();
        (x / root * weight.unsqueeze()).reshape([tokens, width])
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        self.rms_norm(x.clone() - x.mean_dim(1), weight, epsilon) + bias.unsqueeze()
    }

    fn apply_rope(
        &self,
        heads: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        angles: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let [tokens, turned] = angles.dims();
        let halves =
            |tensor: Tensor<3>| [0, turned / 2].map(|start| tensor.clone().narrow(2, start, turned / 2));
        let [cos, sin] = halves(angles.reshape([tokens, 1, turned]));
        <dyn Backend>::normalize_heads(self, heads, norms).map(|x| {
            let [_, width] = x.dims();
            let x = x.reshape([tokens, width / head_dim, head_dim]);
            let [a, b] = halves(x.clone());
            let mut parts =
                vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos.clone() + a * sin.clone()];
            parts.extend((turned < head_dim).then(|| x.narrow(2, turned, head_dim - turned)));
            Tensor::cat(parts, 2).reshape([tokens, width])
        })
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, factors: Option<Tensor<2>>) -> Tensor<2> {
        let activated = match activation {
            Activation::Silu => silu(x),
            Activation::Gelu => gelu(x),
            Activation::GeluTanh => gelu_approximate(x),
            Activation::QuickGelu => sigmoid(x.clone().mul_scalar(1.702)) * x,
            Activation::Relu => relu(x),
            Activation::Sigmoid => sigmoid(x),
            Activation::Tanh => x.tanh(),
        };
        factors.into_iter().fold(activated, Tensor::mul)
    }

    fn weighted_sum(&self, x: Tensor<2>, weights: Vec<f32>, count: usize) -> Tensor<2> {
        let [rows, width] = x.dims();
        (x * self.upload(weights, 1))
            .reshape([rows / count, count, width])
            .sum_dim(1)
            .reshape([rows / count, width])
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let entry = |at: usize| {
            (-1.0_f32).powi(((at / block) & (at % block)).count_ones() as i32) / (block as f32).sqrt()
        };
        let (matrix, [tokens, width]) =
            (self.upload((0..block * block).map(entry).collect(), block), x.dims());
        let transform =
            |x: Tensor<2>| x.reshape([tokens * width / block, block]).matmul(matrix).reshape([tokens, width]);
        if is_inverse { transform(x) * signs.unsqueeze() } else { transform(x * signs.unsqueeze()) }
    }
}

/// Each matrix with its bias.
struct Dense(Vec<(Tensor<2>, Tensor<2>)>);

impl Matrices for Dense {
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        self.0
            .iter()
            .map(|(matrix, bias)| x.clone().matmul(matrix.clone().transpose()) + bias.clone())
            .collect()
    }

    fn gather_rows(&self, rows: &[u32]) -> Tensor<2> {
        Tensor::cat(rows.iter().map(|&row| self.0[0].0.clone().narrow(0, row as usize, 1)).collect(), 0)
    }
}

struct DenseStacks(PlainBackend, Vec<Dense>);

impl GroupedMatrices for DenseStacks {
    /// Every layer takes every row, and most of the products are dropped.
    fn grouped_matmul(&self, x: Tensor<2>, choices: &[u32]) -> Vec<Tensor<2>> {
        let [tokens, _] = x.dims();
        let wanted = choices
            .iter()
            .enumerate()
            .map(|(row, &layer)| layer as usize * tokens + row * tokens / choices.len());
        self.1
            .iter()
            .map(|stack| {
                <dyn Backend>::gather(&self.0, &Tensor::cat(stack.matmul(x.clone()), 0), wanted.clone())
            })
            .collect()
    }
}
