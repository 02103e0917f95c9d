//! The compressor of compressed attention, which makes one *entry* of each *group* of consecutive tokens.
//!
//! Each token is projected to values and gates, and each column of an entry is the group's values weighted by the softmax
//! of its gates. If groups overlap, a token has a second set of values and gates, for the entry of the next group.
//!
//! A group may start in an earlier step, so the latest tokens' projections are cached, as a sliding window is. An entry is
//! made by the step that has its group's last token, and is kept in that token's KV block. So a block depends on no later
//! token, which is what prefix caching needs, and a rejected draft token's entry is overwritten like its key.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::RowLists;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::TrailingRope;
use hanzo_engine_types::KV_BLOCK_SIZE;

use crate::batch_tables::ValueTable;
use crate::row_tables::{Grouping, RowTable};
use crate::weights::{Linears, Weights};
use crate::{ForwardContext, Norm, Rope, RowCacheSpec};

#[derive(Clone, Copy)]
pub(crate) struct CompressorConfig {
    pub hidden_size: usize,
    /// The width of an entry.
    pub head_dim: usize,
    pub grouping: Grouping,
    pub norm_epsilon: f32,
    /// The index among its layer's caches of that of the projections. The entries are in the next.
    pub first_cache: usize,
}

pub(crate) struct Compressor {
    config: CompressorConfig,
    kv_gate_proj: Linears<2>,
    /// What is added to the gates, for each position within a group.
    position_bias: Tensor<2>,
    norm: Norm,
    rope: Arc<Rope>,
}

impl Compressor {
    pub fn load(weights: &Weights, config: CompressorConfig, rope: Arc<Rope>) -> Result<Self> {
        let width = config.grouping.parts() * config.head_dim;
        Ok(Self {
            config,
            kv_gate_proj: weights.linears(config.hidden_size, [("kv_proj", width), ("gate_proj", width)])?,
            position_bias: weights.dense_matrix("position_bias", config.grouping.size, width)?,
            norm: Norm::rms(&weights.at("kv_norm"), config.head_dim, config.norm_epsilon)?,
            rope,
        })
    }

    pub fn cache_specs(&self) -> [RowCacheSpec; 2] {
        let CompressorConfig { head_dim, grouping, .. } = self.config;
        let parts = grouping.parts();
        // An error in a gate is magnified by the softmax, so the projections are not rounded.
        let projections = RowCacheSpec {
            width: 2 * head_dim,
            rows_per_block: parts * KV_BLOCK_SIZE,
            window: Some(parts * grouping.size),
            is_f32: true,
        };
        let rows_per_block = grouping.entries_per_block();
        [projections, RowCacheSpec { width: head_dim, rows_per_block, window: None, is_f32: false }]
    }

    /// The index among its layer's caches of that of the entries.
    pub fn entry_cache(&self) -> usize {
        self.config.first_cache + 1
    }

    /// Caches the entry of each group that the batch ends.
    pub fn compress(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) {
        let CompressorConfig { head_dim, grouping, first_cache, .. } = self.config;
        self.cache_projections(x, layer, context);

        let destinations = context.row_lists(RowTable::NewEntries(grouping));
        if destinations.max_len() == 0 {
            return;
        }
        let backend = context.backend;
        let members = context.row_lists(RowTable::GroupProjections(grouping));
        let pooled = context.cache.row_cache(layer, first_cache).pool(&members);
        let cos_sin = context.values(ValueTable::GroupRope((&self.rope).into(), grouping));
        let rotation = TrailingRope { head_dim, norm_epsilon: None, is_inverse: false };
        let entries = backend.trailing_rope(self.norm.forward(pooled, backend), cos_sin, rotation);
        context.cache.row_cache(layer, self.entry_cache()).write(&destinations, entries);
    }

    /// For each token, the entries of all the groups that end with it or before it.
    pub fn visible_entries(&self, context: &mut ForwardContext) -> RowLists {
        context.row_lists(RowTable::VisibleEntries(self.config.grouping))
    }

    fn cache_projections(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) {
        let CompressorConfig { head_dim, grouping, first_cache, .. } = self.config;
        let [tokens, _] = x.dims();
        let [values, gates] = self.kv_gate_proj.forward_each(x);
        let indices = context.values(ValueTable::IndexInGroup(grouping)).reshape([tokens]).int();
        let gates = gates + self.position_bias.clone().select(0, indices);

        let halves = [values, gates].map(|half| half.reshape([tokens * grouping.parts(), head_dim]));
        let destinations = context.row_lists(RowTable::NewProjections(grouping));
        context.cache.row_cache(layer, first_cache).write(&destinations, Tensor::cat(halves.into(), 1));
    }
}
