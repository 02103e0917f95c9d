//! The indexer of block-sparse attention, which chooses the positions that each token attends to.
//!
//! A sequence is cut into *groups* of a few positions. A group's key is the mean of its tokens' keys, normalized, and
//! rotated as its first token is. A token attends to the whole groups that its queries score highest, and to the
//! unfinished group that it is in.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::{HeadNorms, RowLists, Sparsity};
use hanzo_engine_core::Result;

use crate::batch_tables::ValueTable;
use crate::row_tables::{Grouping, RowTable};
use crate::weights::{Linears, RowSlice, Weights};
use crate::{ForwardContext, Norm, Rope};

/// Which of a layer's latent caches holds each token's key, as it was projected.
const TOKEN_KEYS: usize = 0;
/// Which of them holds each group's key, in the slot of the group's last token.
const GROUP_KEYS: usize = 1;

#[derive(Clone, Copy)]
pub struct BlockIndexerConfig {
    pub heads: usize,
    pub head_dim: usize,
    /// The number of positions in a group.
    pub group_size: usize,
    /// How many whole groups a token attends to.
    pub top_k: usize,
}

pub struct BlockIndexer {
    config: BlockIndexerConfig,
    /// Gives the queries, and one key for all the heads.
    qk_proj: Linears<2>,
    qk_norms: HeadNorms,
    rope: Arc<Rope>,
}

impl BlockIndexer {
    /// The indexer has this many of its layer's latent caches, which are the first ones.
    pub(crate) const CACHES: usize = 2;

    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        config: BlockIndexerConfig,
        query_and_key_norms: [Norm; 2],
        rope: Arc<Rope>,
    ) -> Result<Self> {
        let query_size = config.heads * config.head_dim;
        // transformers fuses the two projections, and GGUF has them apart.
        let slices = if weights.has("q_proj.weight") {
            [RowSlice::whole("q_proj", query_size), RowSlice::whole("k_proj", config.head_dim)]
        } else {
            RowSlice::split("index_qk_proj", 1, [query_size, config.head_dim])
        };
        let qk_proj = weights.linear_slices(hidden_size, slices)?;
        Ok(Self { config, qk_proj, qk_norms: Norm::qk_pair(query_and_key_norms), rope })
    }

    pub(crate) fn cache_widths(&self) -> [usize; Self::CACHES] {
        [self.config.head_dim; Self::CACHES]
    }

    /// Caches the batch's keys, and returns the cache slots that each token is to attend to.
    pub(crate) fn select(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> RowLists {
        let BlockIndexerConfig { heads, head_dim, group_size, top_k } = self.config;
        let [tokens, _] = x.dims();
        let [queries, keys] = self.qk_proj.forward_each(x);
        let visible = context.row_lists(RowTable::Causal);
        context.cache.latent_cache(layer, TOKEN_KEYS).write(&visible, keys.clone());
        self.write_group_keys(layer, context);

        let sparsity = Sparsity { top_k, group_size };
        if sparsity.keeps_all(&visible) {
            return visible;
        }
        let norms = Some(self.qk_norms.clone());
        let [queries, _] = context.apply_rope(&self.rope, [queries, keys], norms, head_dim);
        let queries = queries.reshape([tokens * heads, head_dim]);
        let head_weights = context.backend.full([tokens, heads], 1.0);
        context.cache.latent_cache(layer, GROUP_KEYS).select(&visible, queries, head_weights, sparsity)
    }

    /// Caches the key of each group that ends in this batch.
    fn write_group_keys(&self, layer: usize, context: &mut ForwardContext) {
        let BlockIndexerConfig { head_dim, group_size, .. } = self.config;
        let backend = context.backend;
        let grouping = Grouping { size: group_size, overlaps: false };
        let destinations = context.row_lists(RowTable::LastSlotOfGroup(grouping));
        if destinations.max_len() == 0 {
            return;
        }
        let members = context.row_lists(RowTable::GroupSlots(grouping));
        let cos_sin = context.values(ValueTable::GroupRope((&self.rope).into(), grouping));
        let [groups, _] = cos_sin.dims();

        // A query of zeros weighs all positions alike, so its attention is their mean.
        let zeros = backend.full([groups, head_dim], 0.0);
        let means =
            context.cache.latent_cache(layer, TOKEN_KEYS).attend(&members, zeros.clone(), head_dim, 1.0);
        let [_, keys] = backend.apply_rope([zeros, means], Some(self.qk_norms.clone()), cos_sin, head_dim);
        context.cache.latent_cache(layer, GROUP_KEYS).write(&destinations, keys);
    }
}
