//! Attention from one sequence to another.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType};

use crate::weights::{Linear, Linears, Weights};
use crate::{Heads, Norm};

pub struct CrossAttention {
    queries: Linear,
    keys_and_values: Linears<2>,
    output: Linear,
    /// Of each query head and each key head.
    pub qk_norms: Option<[Norm; 2]>,
    pub scoring: AttentionParams,
    head_dim: usize,
    cache_type: CacheType,
}

impl CrossAttention {
    /// Is given the widths of the sequence that looks, and of that which it looks at.
    pub fn load(weights: &Weights, [width, source]: [usize; 2], heads: Heads) -> Result<Self> {
        let (inner, keys) = (heads.query_heads * heads.head_dim, heads.kv_heads * heads.head_dim);
        let output = if weights.at("out_proj").exists() { "out_proj" } else { "o_proj" };
        Ok(Self {
            queries: weights.linear("q_proj", width, inner)?,
            keys_and_values: weights.linears(source, [("k_proj", keys), ("v_proj", keys)])?,
            output: weights.linear(output, inner, width)?,
            qk_norms: None,
            scoring: AttentionParams::for_head_dim(heads.head_dim),
            head_dim: heads.head_dim,
            cache_type: weights.cache_type(),
        })
    }

    pub fn compute_kv(&self, source: Tensor<2>, backend: &dyn Backend) -> Result<CrossAttentionKv> {
        let [keys, values] = self.keys_and_values.forward_each(source);
        let keys = self.qk_norms.iter().fold(keys, |keys, [_, norm]| norm.forward(keys, backend));
        CrossAttentionKv::new(backend, self.cache_type, self.head_dim, [keys, values])
    }

    /// The queries of `x` and the keys of `source`, heads side by side, for a caller that needs the attention weights.
    pub fn queries_and_keys(&self, x: Tensor<2>, source: Tensor<2>, backend: &dyn Backend) -> [Tensor<2>; 2] {
        let queries = self.queries.forward(x);
        let [keys, _] = self.keys_and_values.forward_each(source);
        match &self.qk_norms {
            Some([query_norm, key_norm]) => {
                [query_norm.forward(queries, backend), key_norm.forward(keys, backend)]
            }
            None => [queries, keys],
        }
    }

    /// The rows of `x` are shared equally among the memories, in order.
    pub fn forward(&self, x: Tensor<2>, memories: &[CrossAttentionKv], backend: &dyn Backend) -> Tensor<2> {
        let queries =
            self.qk_norms.iter().fold(self.queries.forward(x), |x, [norm, _]| norm.forward(x, backend));
        let heads = queries.chunk(memories.len(), 0).into_iter().zip(memories);
        self.output
            .forward(Tensor::cat(heads.map(|(own, memory)| memory.attend(own, self.scoring)).collect(), 0))
    }
}
