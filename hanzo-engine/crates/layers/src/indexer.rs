//! The indexer of sparse latent attention. It scores each cached position for each token with a few small heads, and the
//! token then attends only to the best `top_k` positions.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{RowLists, Sparsity};
use hanzo_engine_core::Result;

use crate::row_tables::RowTable;
use crate::weights::{Linear, Linears, RowSlice, Weights, interleaved_rope_row};
use crate::{ForwardContext, LatentAttentionConfig, Norm, Rope};

const KEY_NORM_EPSILON: f32 = 1e-6;

/// Which of a layer's latent caches holds the indexer's keys.
const KEY_CACHE: usize = 1;

#[derive(Clone, Copy)]
pub struct IndexerConfig {
    pub heads: usize,
    pub head_dim: usize,
    /// How many positions a token attends to.
    pub top_k: usize,
    /// Whether the checkpoint's rope rotates neighbouring elements together, rather than a head's two halves.
    pub interleaved_rope: bool,
}

pub struct Indexer {
    config: IndexerConfig,
    q_proj: Linear,
    /// Gives one key for all the heads, and the weight of each head's score.
    key_and_weights_proj: Linears<2>,
    key_norm: Norm,
    rope: Arc<Rope>,
}

impl Indexer {
    pub fn load(
        weights: &Weights,
        config: IndexerConfig,
        attention: LatentAttentionConfig,
        rope: Arc<Rope>,
    ) -> Result<Self> {
        let IndexerConfig { heads, head_dim, .. } = config;
        let query_input_size = attention.q_lora_rank.unwrap_or(attention.hidden_size);
        let interleaved_dim = if config.interleaved_rope { rope.rotary_dim() } else { 0 };
        let queries =
            RowSlice::whole("wq_b", heads * head_dim).with_interleaved_rope(head_dim, interleaved_dim);
        let key = RowSlice::whole("wk", head_dim).with_interleaved_rope(head_dim, interleaved_dim);
        let head_weights = RowSlice::whole("weights_proj", heads);
        // The key's rows are reordered for the rope, so its norm's weights must follow them.
        let stored_index = |index| interleaved_rope_row(index, head_dim, interleaved_dim);
        Ok(Self {
            config,
            q_proj: weights.linear_slices(query_input_size, [queries])?,
            key_and_weights_proj: weights.linear_slices(attention.hidden_size, [key, head_weights])?,
            key_norm: Norm::layer_permuted(&weights.at("k_norm"), head_dim, KEY_NORM_EPSILON, stored_index)?,
            rope,
        })
    }

    pub(crate) fn key_dim(&self) -> usize {
        self.config.head_dim
    }

    /// Caches the batch's keys, and returns the cache slots that each token is to attend to.
    /// `query_input` is what the attention block projects its own queries from.
    pub(crate) fn select(
        &self,
        x: Tensor<2>,
        query_input: Tensor<2>,
        layer: usize,
        context: &mut ForwardContext,
    ) -> RowLists {
        let IndexerConfig { heads, head_dim, top_k, .. } = self.config;
        let [keys, head_weights] = self.key_and_weights_proj.forward_each(x);
        let queries = self.q_proj.forward(query_input);
        let keys = self.key_norm.forward(keys, context.backend);
        let [queries, keys] = context.apply_rope(&self.rope, [queries, keys], None, head_dim);

        let visible = context.row_lists(RowTable::Causal);
        let cache = context.cache.latent_cache(layer, KEY_CACHE);
        cache.write(&visible, keys);

        let sparsity = Sparsity { top_k, group_size: 1 };
        if sparsity.keeps_all(&visible) {
            return visible;
        }
        let queries = queries.reshape([context.batch.tokens.len() * heads, head_dim]);
        cache.select(&visible, queries, head_weights, sparsity)
    }
}
