//! Grouped-query attention with an output gate, in which each token reads only the positions that a [`BlockIndexer`] chose.
//!
//! It runs on the kernels of latent attention, which take a list of positions for each token. Each KV head has a latent
//! cache of its own, whose rows are a value and then a key. A query has zeros in the place of the value, so it is scored
//! against the key alone.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::HeadNorms;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;

use crate::kv_cache::CacheSpec;
use crate::row_tables::RowTable;
use crate::weights::{Linear, Linears, RowSlice, Shard, Weights};
use crate::{BlockIndexer, ForwardContext, Heads, Mixer, Norm, Rope};

pub struct BlockSparseAttention {
    /// The KV heads that this rank holds. Every rank has the whole indexer.
    shard: Shard,
    /// The heads of this rank only.
    heads: Heads,
    /// Gives the queries, keys, values and output gate.
    in_proj: Linears<4>,
    o_proj: Linear,
    qk_norms: HeadNorms,
    rope: Arc<Rope>,
    indexer: BlockIndexer,
}

impl BlockSparseAttention {
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        heads: Heads,
        query_and_key_norms: [Norm; 2],
        rope: Arc<Rope>,
        indexer: BlockIndexer,
    ) -> Result<Self> {
        let shard = weights.shard(heads.kv_heads, "o_proj", heads.query_size());
        // In `q_proj`, the rows of each query head are followed by those of its gate.
        let [q, gate] = RowSlice::split("q_proj", heads.query_heads, [heads.head_dim; 2]);
        let [_, k, v] = heads.qkv_slices(weights);
        let query_heads = shard.scaled_range(heads.query_heads).len();
        Ok(Self {
            heads: Heads { query_heads, kv_heads: shard.range.len(), ..heads },
            in_proj: weights
                .linear_slices(hidden_size, [q, k, v, gate].map(|slice| slice.sharded(&shard)))?,
            o_proj: weights.row_parallel_linear("o_proj", heads.query_size(), hidden_size, &shard)?,
            qk_norms: Norm::qk_pair(query_and_key_norms),
            shard,
            rope,
            indexer,
        })
    }
}

impl Mixer for BlockSparseAttention {
    fn cache_spec(&self) -> CacheSpec {
        let mut widths = Vec::from(self.indexer.cache_widths());
        widths.extend(std::iter::repeat_n(2 * self.heads.head_dim, self.heads.kv_heads));
        CacheSpec::Latent(widths)
    }

    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let Heads { query_heads, kv_heads, head_dim } = self.heads;
        let backend = context.backend;
        let [tokens, _] = x.dims();
        let reads = self.indexer.select(x.clone(), layer, context);
        let [queries, keys, values, gate] = self.in_proj.forward_each(x);
        let [queries, keys] =
            context.apply_rope(&self.rope, [queries, keys], Some(self.qk_norms.clone()), head_dim);

        let visible = context.row_lists(RowTable::Causal);
        let scale = (head_dim as f32).sqrt().recip();
        // The kernel takes a row for each token and each query head of one KV head.
        let rows = tokens * query_heads / kv_heads;
        let zeros = backend.full([rows, head_dim], 0.0);
        let mut outputs = Vec::new();
        for kv_head in 0..kv_heads {
            let part_of = |x: &Tensor<2>| {
                let width = x.dims()[1] / kv_heads;
                x.clone().narrow(1, kv_head * width, width)
            };
            let cache = context.cache.latent_cache(layer, BlockIndexer::CACHES + kv_head);
            cache.write(&visible, Tensor::cat(vec![part_of(&values), part_of(&keys)], 1));
            let padded_queries =
                Tensor::cat(vec![zeros.clone(), part_of(&queries).reshape([rows, head_dim])], 1);
            let attended = cache.attend(&reads, padded_queries, head_dim, scale);
            outputs.push(attended.reshape([tokens, self.heads.query_size() / kv_heads]));
        }

        let attended = Tensor::cat(outputs, 1);
        let output = self.o_proj.forward_activated(Activation::Sigmoid, gate, Some(attended), backend);
        self.shard.all_reduce(output, backend)
    }
}
