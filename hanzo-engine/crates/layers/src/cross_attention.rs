//! Cross-attention: the queries come from one sequence, and the keys and values from an encoder's states.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{AttentionParams, CacheType};

use crate::weights::{Linear, Linears, Weights};
use crate::{Heads, Norm};

pub struct CrossAttention {
    q_proj: Linear,
    kv_proj: Linears<2>,
    o_proj: Linear,
    /// The norm of each query head, and that of each key head.
    pub qk_norms: Option<[Norm; 2]>,
    pub params: AttentionParams,
    head_dim: usize,
    cache_type: CacheType,
}

impl CrossAttention {
    pub fn load(weights: &Weights, [hidden_size, encoder_size]: [usize; 2], heads: Heads) -> Result<Self> {
        let output_name = if weights.at("out_proj").exists() { "out_proj" } else { "o_proj" };
        Ok(Self {
            q_proj: weights.linear("q_proj", hidden_size, heads.query_size())?,
            kv_proj: weights
                .linears(encoder_size, [("k_proj", heads.kv_size()), ("v_proj", heads.kv_size())])?,
            o_proj: weights.linear(output_name, heads.query_size(), hidden_size)?,
            qk_norms: None,
            params: AttentionParams::for_head_dim(heads.head_dim),
            head_dim: heads.head_dim,
            cache_type: weights.cache_type(),
        })
    }

    /// Projects an encoder's states to keys and values, which the caller keeps for as long as it attends to them.
    pub fn compute_kv(&self, encoder_states: Tensor<2>, backend: &dyn Backend) -> Result<CrossAttentionKv> {
        CrossAttentionKv::new(
            backend,
            self.cache_type,
            self.head_dim,
            self.keys_and_values(encoder_states, backend),
        )
    }

    /// The queries and the keys, with their heads side by side, for a caller that needs the attention weights.
    pub fn queries_and_keys(
        &self,
        x: Tensor<2>,
        encoder_states: Tensor<2>,
        backend: &dyn Backend,
    ) -> [Tensor<2>; 2] {
        let queries = self.queries(x, backend);
        let [keys, _] = self.keys_and_values(encoder_states, backend);
        [queries, keys]
    }

    /// `x` holds one sequence for each entry of `kvs`, all of the same length.
    pub fn forward(&self, x: Tensor<2>, kvs: &[CrossAttentionKv], backend: &dyn Backend) -> Tensor<2> {
        let queries_by_sequence = self.queries(x, backend).chunk(kvs.len(), 0);
        let attended =
            queries_by_sequence.into_iter().zip(kvs).map(|(queries, kv)| kv.attend(queries, self.params));
        self.o_proj.forward(Tensor::cat(attended.collect(), 0))
    }

    fn queries(&self, x: Tensor<2>, backend: &dyn Backend) -> Tensor<2> {
        let queries = self.q_proj.forward(x);
        match &self.qk_norms {
            Some([query_norm, _]) => query_norm.forward(queries, backend),
            None => queries,
        }
    }

    fn keys_and_values(&self, encoder_states: Tensor<2>, backend: &dyn Backend) -> [Tensor<2>; 2] {
        let [mut keys, values] = self.kv_proj.forward_each(encoder_states);
        if let Some([_, key_norm]) = &self.qk_norms {
            keys = key_norm.forward(keys, backend);
        }
        [keys, values]
    }
}
