//! Compressed attention: a token attends to a short sliding window, and to entries that each sum up several earlier tokens.
//!
//! All heads share one row for each position or entry, which is both the key and the value. The end of that row is
//! rotated by its position, so each head's output is rotated back by the token's own. One softmax covers the head's sink,
//! the window and the entries. The heads' outputs then go through a low-rank projection for each group of heads.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{PartialAttention, RowLists, Sparsity};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::TrailingRope;
use hanzo_engine_types::KV_BLOCK_SIZE;

use crate::compressor::{Compressor, CompressorConfig};
use crate::kv_cache::CacheSpec;
use crate::row_tables::{Grouping, RowTable};
use crate::weights::{GroupedLinear, Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Mixer, Norm, Rope, RowCacheSpec};

// The indices of a layer's caches. Each compressor has two.
const WINDOW_CACHE: usize = 0;
const COMPRESSOR_CACHES: usize = 1;
const INDEXER_CACHES: usize = 3;

#[derive(Clone, Copy)]
pub struct CompressedAttentionConfig {
    pub hidden_size: usize,
    pub heads: usize,
    pub head_dim: usize,
    /// The width that queries are compressed to.
    pub q_lora_rank: usize,
    /// The heads form this many groups, each of whose outputs is projected to `o_lora_rank` values.
    pub o_groups: usize,
    pub o_lora_rank: usize,
    pub window: usize,
    pub norm_epsilon: f32,
}

/// What a layer attends to besides its window.
#[derive(Clone, Copy)]
pub enum Compression {
    None,
    /// An entry for each `rate` tokens: heavily compressed attention (HCA).
    Dense {
        rate: usize,
    },
    /// The `top_k` entries that an indexer selects, of groups that overlap: compressed sparse attention (CSA).
    Sparse {
        rate: usize,
        index_heads: usize,
        index_head_dim: usize,
        top_k: usize,
    },
}

pub struct CompressedAttention {
    config: CompressedAttentionConfig,
    /// The groups of heads that this rank holds.
    shard: Shard,
    /// Gives the compressed queries, and the row that is the key and the value.
    q_a_kv_proj: Linears<2>,
    q_a_norm: Norm,
    q_b_proj: Linear,
    kv_norm: Norm,
    /// One column: for each of this rank's heads, a logit that joins the softmax and has no value.
    sinks: Tensor<2>,
    o_a_proj: GroupedLinear,
    o_b_proj: Linear,
    rope: Arc<Rope>,
    compressor: Option<Compressor>,
    indexer: Option<EntryIndexer>,
}

/// Scores a layer's entries for each token, by smaller entries of its own for the same groups.
struct EntryIndexer {
    heads: usize,
    head_dim: usize,
    top_k: usize,
    compressor: Compressor,
    q_b_proj: Linear,
    /// Gives the weight of each head's score.
    weights_proj: Linear,
}

impl CompressedAttention {
    pub fn load(
        weights: &Weights,
        config: CompressedAttentionConfig,
        compression: Compression,
        rope: Arc<Rope>,
    ) -> Result<Self> {
        let CompressedAttentionConfig {
            hidden_size,
            heads,
            head_dim,
            q_lora_rank,
            o_groups,
            o_lora_rank,
            ..
        } = config;
        let norm_epsilon = config.norm_epsilon;
        let load_compressor = |name: &str, head_dim, rate, first_cache| {
            let grouping =
                Grouping { size: rate, overlaps: matches!(compression, Compression::Sparse { .. }) };
            let config = CompressorConfig { hidden_size, head_dim, grouping, norm_epsilon, first_cache };
            Compressor::load(&weights.at(name), config, Arc::clone(&rope))
        };

        let mut compressor = None;
        if let Compression::Dense { rate } | Compression::Sparse { rate, .. } = compression {
            compressor = Some(load_compressor("compressor", head_dim, rate, COMPRESSOR_CACHES)?);
        }
        let mut indexer = None;
        if let Compression::Sparse { rate, index_heads, index_head_dim, top_k } = compression {
            let own = weights.at("compressor.indexer");
            indexer = Some(EntryIndexer {
                heads: index_heads,
                head_dim: index_head_dim,
                top_k,
                compressor: load_compressor("compressor.indexer", index_head_dim, rate, INDEXER_CACHES)?,
                q_b_proj: own.linear("q_b_proj", q_lora_rank, index_heads * index_head_dim)?,
                weights_proj: own.linear("scorer.weights_proj", hidden_size, index_heads)?,
            });
        }

        let shard = weights.shard(o_groups, "o_b_proj", o_groups * o_lora_rank);
        let queries = RowSlice::whole("q_b_proj", heads * head_dim).sharded(&shard);
        let group_size = heads / o_groups * head_dim;
        Ok(Self {
            config,
            q_a_kv_proj: weights.linears(hidden_size, [("q_a_proj", q_lora_rank), ("kv_proj", head_dim)])?,
            q_a_norm: Norm::rms(&weights.at("q_a_norm"), q_lora_rank, norm_epsilon)?,
            q_b_proj: weights.linear_slices(q_lora_rank, [queries])?,
            kv_norm: Norm::rms(&weights.at("kv_norm"), head_dim, norm_epsilon)?,
            sinks: weights.upload(weights.values("sinks", &[heads])?[shard.scaled_range(heads)].to_vec(), 1),
            o_a_proj: weights.grouped_linears(
                &shard,
                group_size,
                [RowSlice::whole("o_a_proj", o_lora_rank)],
            )?,
            o_b_proj: weights.row_parallel_linear("o_b_proj", o_groups * o_lora_rank, hidden_size, &shard)?,
            shard,
            rope,
            compressor,
            indexer,
        })
    }

    /// Caches the batch's rows, and attends to the sinks and the window. `queries` has a row for each head of each token.
    fn attend_to_window(
        &self,
        queries: Tensor<2>,
        keys: Tensor<2>,
        layer: usize,
        context: &mut ForwardContext,
    ) -> PartialAttention {
        let [tokens, _] = keys.dims();
        let sinks = PartialAttention {
            output: context.backend.full(queries.dims(), 0.0),
            log_sums: self.sinks.clone().repeat_dim(0, tokens),
        };
        let reads = context.row_lists(RowTable::Window(self.config.window));
        let cache = context.cache.row_cache(layer, WINDOW_CACHE);
        cache.write(&reads, keys);
        cache.extend_attention(&reads, queries, self.scale(), sinks)
    }

    fn scale(&self) -> f32 {
        (self.config.head_dim as f32).sqrt().recip()
    }
}

impl Mixer for CompressedAttention {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let CompressedAttentionConfig { head_dim, o_lora_rank, norm_epsilon, .. } = self.config;
        let backend = context.backend;
        let [tokens, _] = x.dims();
        let [heads, _] = self.sinks.dims();
        let cos_sin = context.rope_table(&self.rope);
        let rotation = TrailingRope { head_dim, norm_epsilon: None, is_inverse: false };

        let [query_input, keys] = self.q_a_kv_proj.forward_each(x.clone());
        let query_input = self.q_a_norm.forward(query_input, backend);
        let queries = self.q_b_proj.forward(query_input.clone());
        let with_norm = TrailingRope { norm_epsilon: Some(norm_epsilon), ..rotation };
        let queries =
            backend.trailing_rope(queries, cos_sin.clone(), with_norm).reshape([tokens * heads, head_dim]);
        let keys = backend.trailing_rope(self.kv_norm.forward(keys, backend), cos_sin.clone(), rotation);
        let mut attended = self.attend_to_window(queries.clone(), keys, layer, context);

        if let Some(compressor) = &self.compressor {
            compressor.compress(x.clone(), layer, context);
            let mut entries = compressor.visible_entries(context);
            if let Some(indexer) = &self.indexer {
                indexer.compressor.compress(x.clone(), layer, context);
                entries = indexer.select(entries, [x, query_input], cos_sin.clone(), layer, context);
            }
            let cache = context.cache.row_cache(layer, compressor.entry_cache());
            attended = cache.extend_attention(&entries, queries, self.scale(), attended);
        }

        let backwards = TrailingRope { is_inverse: true, ..rotation };
        let values =
            backend.trailing_rope(attended.output.reshape([tokens, heads * head_dim]), cos_sin, backwards);
        let groups = self.shard.range.len();
        let group_of_row = backend.cycle_groups(groups, tokens * groups);
        let by_group = values.reshape([tokens * groups, heads / groups * head_dim]);
        let [low_rank] = self.o_a_proj.forward(by_group, &group_of_row);
        let output = self.o_b_proj.forward(low_rank.reshape([tokens, groups * o_lora_rank]));
        self.shard.all_reduce(output, backend)
    }

    fn cache_spec(&self) -> CacheSpec {
        let mut specs = vec![RowCacheSpec {
            width: self.config.head_dim,
            rows_per_block: KV_BLOCK_SIZE,
            window: Some(self.config.window),
            is_f32: false,
        }];
        if let Some(compressor) = &self.compressor {
            specs.extend(compressor.cache_specs());
        }
        if let Some(indexer) = &self.indexer {
            specs.extend(indexer.compressor.cache_specs());
        }
        CacheSpec::Rows(specs)
    }
}

impl EntryIndexer {
    /// Cuts each token's `entries` down to its best `top_k`. The indexer's own entries are in the same rows of their cache.
    ///
    /// `query_input` is what the attention block projects its own queries from.
    fn select(
        &self,
        entries: RowLists,
        [x, query_input]: [Tensor<2>; 2],
        cos_sin: Tensor<2>,
        layer: usize,
        context: &mut ForwardContext,
    ) -> RowLists {
        let sparsity = Sparsity { top_k: self.top_k, group_size: 1 };
        if sparsity.keeps_all(&entries) {
            return entries;
        }
        let [tokens, _] = x.dims();
        let rotation = TrailingRope { head_dim: self.head_dim, norm_epsilon: None, is_inverse: false };
        let queries = context.backend.trailing_rope(self.q_b_proj.forward(query_input), cos_sin, rotation);
        let queries = queries.reshape([tokens * self.heads, self.head_dim]);
        let cache = context.cache.row_cache(layer, self.compressor.entry_cache());
        cache.select(&entries, queries, self.weights_proj.forward(x), sparsity)
    }
}
