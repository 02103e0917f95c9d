//! The reference backend: each operation written with Burn's own tensor operations, on dequantized F32 weights.
//!
//! It shares no code with the SIMD and GPU matmul or attention kernels, and is the oracle that they are tested
//! against. It is written to be obviously right, and is slow.

mod cache;

use burn::tensor::activation::{gelu, gelu_approximate, relu, sigmoid, silu};
use burn::tensor::{Device, Tensor};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{Activation, CacheType, Isa, RowScratch};
use hanzo_engine_types::KV_BLOCK_SIZE;

use self::cache::ReferenceCache;
use crate::ops::apply_qk_norm;
use crate::{
    Backend, GroupIds, GroupedMatrices, GroupedSource, HeadNorms, KvCache, LatentCache, LinearSource,
    Matrices, StateSlots,
};

#[derive(Clone)]
pub(crate) struct ReferenceBackend(pub Device);

impl ReferenceBackend {
    /// Quantizes a layer to its `dtype` and back, so that it has the same rounding as on the other backends.
    fn dequantize(&self, layer: &LinearSource) -> DenseLayer {
        let LinearSource { matrix, dtype, bias } = *layer;
        let isa = Isa::best();
        let mut scratch = RowScratch::default();
        let mut values = vec![0.0; matrix.rows() * matrix.columns];
        for (row, destination) in values.chunks_exact_mut(matrix.columns).enumerate() {
            dtype.decode(matrix.row_as(isa, row, dtype, &mut scratch), destination);
        }
        let bias = bias.map_or_else(|| vec![0.0; matrix.rows()], <[f32]>::to_vec);
        DenseLayer { weight: self.upload(values, matrix.columns), bias: self.upload(bias, matrix.rows()) }
    }

    fn dequantize_all(&self, layers: &[LinearSource]) -> DenseMatrices {
        DenseMatrices { layers: layers.iter().map(|layer| self.dequantize(layer)).collect() }
    }
}

impl Backend for ReferenceBackend {
    fn device(&self) -> Device {
        self.0.clone()
    }

    fn load_matrices(&self, layers: &[LinearSource]) -> Result<Box<dyn Matrices>> {
        Ok(Box::new(self.dequantize_all(layers)))
    }

    fn load_grouped(&self, layers: &[GroupedSource]) -> Result<Box<dyn GroupedMatrices>> {
        let layers = layers.iter().map(|layer| self.dequantize_all(&layer.groups())).collect();
        Ok(Box::new(DenseGroupedMatrices { backend: self.clone(), layers }))
    }

    /// The reference cache is F32, whichever type is asked for.
    fn new_kv_cache(&self, _: CacheType, kv_heads: usize, head_dim: usize) -> Box<dyn KvCache> {
        Box::new(ReferenceCache::new(self, KV_BLOCK_SIZE, [2 * kv_heads, head_dim]))
    }

    fn new_latent_cache(&self, _: CacheType, width: usize) -> Box<dyn LatentCache> {
        Box::new(ReferenceCache::new(self, KV_BLOCK_SIZE, [1, width]))
    }

    fn new_state_slots(&self, len: usize) -> Box<dyn StateSlots> {
        Box::new(ReferenceCache::new(self, 1, [1, len]))
    }

    fn rms_norm(&self, x: Tensor<2>, weight: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let [tokens, width] = x.dims();
        let [norm_len] = weight.dims();
        let x = x.reshape([tokens * width / norm_len, norm_len]);
        let rms = (x.clone() * x.clone()).mean_dim(1).add_scalar(epsilon).sqrt();
        (x / rms * weight.unsqueeze()).reshape([tokens, width])
    }

    fn layer_norm(&self, x: Tensor<2>, weight: Tensor<1>, bias: Tensor<1>, epsilon: f32) -> Tensor<2> {
        let centered = x.clone() - x.mean_dim(1);
        self.rms_norm(centered, weight, epsilon) + bias.unsqueeze()
    }

    fn apply_rope(
        &self,
        queries_and_keys: [Tensor<2>; 2],
        norms: Option<HeadNorms>,
        cos_sin: Tensor<2>,
        head_dim: usize,
    ) -> [Tensor<2>; 2] {
        let [tokens, rotary_dim] = cos_sin.dims();
        let half = rotary_dim / 2;
        let halves = |x: Tensor<3>| [x.clone().narrow(2, 0, half), x.narrow(2, half, half)];
        let [cos, sin] = halves(cos_sin.reshape([tokens, 1, rotary_dim]));
        apply_qk_norm(self, queries_and_keys, norms).map(|x| {
            let [_, width] = x.dims();
            let x = x.reshape([tokens, width / head_dim, head_dim]);
            let [x1, x2] = halves(x.clone());
            let mut parts = vec![
                x1.clone() * cos.clone() - x2.clone() * sin.clone(),
                x2 * cos.clone() + x1 * sin.clone(),
            ];
            if rotary_dim < head_dim {
                parts.push(x.narrow(2, rotary_dim, head_dim - rotary_dim));
            }
            Tensor::cat(parts, 2).reshape([tokens, width])
        })
    }

    fn activate(&self, activation: Activation, x: Tensor<2>, multiplier: Option<Tensor<2>>) -> Tensor<2> {
        let activated = match activation {
            Activation::Silu => silu(x),
            Activation::Gelu => gelu(x),
            Activation::GeluTanh => gelu_approximate(x),
            Activation::QuickGelu => sigmoid(x.clone().mul_scalar(1.702)) * x,
            Activation::Relu => relu(x),
            Activation::Sigmoid => sigmoid(x),
            Activation::Tanh => x.tanh(),
        };
        match multiplier {
            Some(multiplier) => activated * multiplier,
            None => activated,
        }
    }

    fn weighted_sum(&self, x: Tensor<2>, weights: Tensor<2>, count: usize) -> Tensor<2> {
        let [rows, width] = x.dims();
        let weighted = x * weights;
        weighted.reshape([rows / count, count, width]).sum_dim(1).reshape([rows / count, width])
    }

    fn hadamard(&self, x: Tensor<2>, signs: Tensor<1>, block: usize, is_inverse: bool) -> Tensor<2> {
        let [tokens, width] = x.dims();
        let matrix = self.upload(hadamard_matrix(block), block);
        let transform =
            |x: Tensor<2>| x.reshape([tokens * width / block, block]).matmul(matrix).reshape([tokens, width]);
        if is_inverse { transform(x) * signs.unsqueeze() } else { transform(x * signs.unsqueeze()) }
    }
}

/// The orthonormal Hadamard matrix, whose element `(i, j)` is `(-1)^popcount(i & j) / √size`.
fn hadamard_matrix(size: usize) -> Vec<f32> {
    let element = |i: usize, j: usize| (-1.0_f32).powi((i & j).count_ones() as i32) / (size as f32).sqrt();
    (0..size).flat_map(|i| (0..size).map(move |j| element(i, j))).collect()
}

struct DenseLayer {
    weight: Tensor<2>,
    /// A single row, which is zeros if the layer has no bias.
    bias: Tensor<2>,
}

struct DenseMatrices {
    layers: Vec<DenseLayer>,
}

impl Matrices for DenseMatrices {
    fn matmul(&self, x: Tensor<2>) -> Vec<Tensor<2>> {
        let forward =
            |layer: &DenseLayer| x.clone().matmul(layer.weight.clone().transpose()) + layer.bias.clone();
        self.layers.iter().map(forward).collect()
    }

    fn gather_rows(&self, rows: &[u32]) -> Tensor<2> {
        let table = &self.layers[0].weight;
        Tensor::cat(rows.iter().map(|&row| table.clone().narrow(0, row as usize, 1)).collect(), 0)
    }
}

struct DenseGroupedMatrices {
    backend: ReferenceBackend,
    /// The groups of each layer.
    layers: Vec<DenseMatrices>,
}

impl GroupedMatrices for DenseGroupedMatrices {
    /// Multiplies every token by every group, and then picks out the results that were asked for.
    fn grouped_matmul(&self, x: Tensor<2>, group_ids: &GroupIds) -> Vec<Tensor<2>> {
        let group_ids = &*group_ids.to_host();
        let [tokens, _] = x.dims();
        let wanted_rows = group_ids.iter().enumerate().map(|(index, &group)| {
            let token = index * tokens / group_ids.len();
            group as usize * tokens + token
        });
        let forward = |groups: &DenseMatrices| {
            let all_outputs = Tensor::cat(groups.matmul(x.clone()), 0);
            <dyn Backend>::gather(&self.backend, &all_outputs, wanted_rows.clone())
        };
        self.layers.iter().map(forward).collect()
    }
}
