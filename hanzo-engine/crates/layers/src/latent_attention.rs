//! Multi-head latent attention (MLA), in its absorbed form.
//!
//! For each token the cache holds only the compressed latent and the one rotated key that all heads share. Keys and
//! values are never expanded from it. Instead each query head is multiplied by its key up-projection, which takes it into
//! the latent space, and its weighted sum of latents by its value up-projection. Prefill and decode both work this way.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;

use crate::batch_tables::ValueTable;
use crate::kv_cache::CacheSpec;
use crate::row_tables::RowTable;
use crate::weights::{GroupedLinear, Linear, Linears, RowSlice, Shard, Weights};
use crate::{AttentionTemperature, ForwardContext, Indexer, Mixer, Norm, Rope};

/// The epsilon of the norms of the compressed queries and of the latent. transformers does not give them the config's.
const NORM_EPSILON: f32 = 1e-6;

/// Which of a layer's latent caches holds the latents. The indexer's keys are in the next.
const LATENT_CACHE: usize = 0;

#[derive(Clone, Copy)]
pub struct LatentAttentionConfig {
    pub hidden_size: usize,
    pub heads: usize,
    /// The width that queries are compressed to, if they are.
    pub q_lora_rank: Option<usize>,
    /// The width of the latent.
    pub kv_lora_rank: usize,
    /// The part of a query or key head that is not rotated. The rest is the rope's `rotary_dim`.
    pub qk_nope_head_dim: usize,
    pub v_head_dim: usize,
    /// Whether the checkpoint's rope rotates neighbouring elements together, rather than a head's two halves.
    pub interleaved_rope: bool,
    pub temperature: Option<AttentionTemperature>,
}

pub struct LatentAttention {
    /// The heads that this rank holds.
    shard: Shard,
    /// Its `heads` counts only this rank's.
    config: LatentAttentionConfig,
    query_compression: Option<QueryCompression>,
    /// Gives the queries' unrotated and rotated parts.
    q_proj: Linears<2>,
    /// Gives the latent and the shared key.
    kv_a_proj: Linears<2>,
    kv_a_norm: Norm,
    /// For each head, the transpose of its key up-projection.
    k_b_proj: GroupedLinear,
    /// For each head, its value up-projection.
    v_b_proj: GroupedLinear,
    o_proj: Linear,
    rope: Arc<Rope>,
    indexer: Option<Indexer>,
}

struct QueryCompression {
    q_a_proj: Linear,
    norm: Norm,
}

impl LatentAttention {
    /// A layer with no indexer attends to what the latest indexer chose, or to all positions if there has been none.
    pub fn load(
        weights: &Weights,
        config: LatentAttentionConfig,
        rope: Arc<Rope>,
        indexer: Option<Indexer>,
    ) -> Result<Self> {
        let LatentAttentionConfig { hidden_size, heads, kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } =
            config;
        let rotary_dim = rope.rotary_dim();
        let shard = weights.shard(heads, "o_proj", heads * v_head_dim);
        // Each of a tensor's `groups` has its unrotated rows, and then its rotated ones.
        let split_off_rotated = |name, groups, unrotated_dim| {
            let [unrotated, mut rotated] = RowSlice::split(name, groups, [unrotated_dim, rotary_dim]);
            if config.interleaved_rope {
                rotated = rotated.with_interleaved_rope(rotary_dim, rotary_dim);
            }
            [unrotated, rotated]
        };

        let mut query_compression = None;
        if let Some(rank) = config.q_lora_rank {
            query_compression = Some(QueryCompression {
                q_a_proj: weights.linear("q_a_proj", hidden_size, rank)?,
                norm: Norm::rms(&weights.at("q_a_layernorm"), rank, NORM_EPSILON)?,
            });
        }
        let query_name = if query_compression.is_some() { "q_b_proj" } else { "q_proj" };
        let query_slices =
            split_off_rotated(query_name, heads, qk_nope_head_dim).map(|slice| slice.sharded(&shard));

        // GGUF has the two up-projections apart, with the keys' already transposed. transformers fuses them.
        let (k_b_proj, value_slice) = if weights.has("k_b_proj.weight") {
            let keys = RowSlice::whole("k_b_proj", kv_lora_rank);
            (
                weights.grouped_linears(&shard, qk_nope_head_dim, [keys])?,
                RowSlice::whole("v_b_proj", v_head_dim),
            )
        } else {
            let [keys, values] = RowSlice::split("kv_b_proj", 1, [qk_nope_head_dim, v_head_dim]);
            (weights.transposed_grouped_linear(&shard, kv_lora_rank, keys)?, values)
        };

        Ok(Self {
            config: LatentAttentionConfig { heads: shard.range.len(), ..config },
            query_compression,
            q_proj: weights.linear_slices(config.q_lora_rank.unwrap_or(hidden_size), query_slices)?,
            kv_a_proj: weights
                .linear_slices(hidden_size, split_off_rotated("kv_a_proj_with_mqa", 1, kv_lora_rank))?,
            kv_a_norm: Norm::rms(&weights.at("kv_a_layernorm"), kv_lora_rank, NORM_EPSILON)?,
            k_b_proj,
            v_b_proj: weights.grouped_linears(&shard, kv_lora_rank, [value_slice])?,
            o_proj: weights.row_parallel_linear("o_proj", heads * v_head_dim, hidden_size, &shard)?,
            shard,
            rope,
            indexer,
        })
    }
}

impl Mixer for LatentAttention {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let LatentAttentionConfig { heads, kv_lora_rank, qk_nope_head_dim, v_head_dim, .. } = self.config;
        let backend = context.backend;
        let rotary_dim = self.rope.rotary_dim();
        let [tokens, _] = x.dims();

        let query_input = match &self.query_compression {
            Some(QueryCompression { q_a_proj, norm }) => norm.forward(q_a_proj.forward(x.clone()), backend),
            None => x.clone(),
        };
        if let Some(indexer) = &self.indexer {
            context.sparse_reads = Some(indexer.select(x.clone(), query_input.clone(), layer, context));
        }
        let mut query_parts = self.q_proj.forward_each(query_input);
        if let Some(temperature) = self.config.temperature {
            let factors = context.values(ValueTable::Temperature(temperature));
            query_parts = query_parts.map(|part| part * factors.clone());
        }
        let [q_nope, q_rope] = query_parts;
        let [latents, k_rope] = self.kv_a_proj.forward_each(x);
        let [q_rope, k_rope] = context.apply_rope(&self.rope, [q_rope, k_rope], None, rotary_dim);

        let latents = Tensor::cat(vec![self.kv_a_norm.forward(latents, backend), k_rope], 1);

        // From here on there is a row for each head of each token.
        let rows = tokens * heads;
        let head_of_row = backend.cycle_groups(heads, rows);
        let [q_latent] = self.k_b_proj.forward(q_nope.reshape([rows, qk_nope_head_dim]), &head_of_row);
        let queries = Tensor::cat(vec![q_latent, q_rope.reshape([rows, rotary_dim])], 1);

        let scale = self.rope.score_scale / ((qk_nope_head_dim + rotary_dim) as f32).sqrt();
        let attended = match context.sparse_reads.clone() {
            Some(reads) => {
                let visible = context.row_lists(RowTable::Causal);
                let cache = context.cache.latent_cache(layer, LATENT_CACHE);
                cache.write(&visible, latents);
                cache.attend(&reads, queries, kv_lora_rank, scale)
            }
            None => {
                let spans = context.batch.attention_spans(false);
                let cache = context.cache.latent_cache(layer, LATENT_CACHE);
                cache.write_and_attend(&spans, [queries, latents], kv_lora_rank, scale)
            }
        };

        let [values] = self.v_b_proj.forward(attended, &head_of_row);
        let output = self.o_proj.forward(values.reshape([tokens, heads * v_head_dim]));
        self.shard.all_reduce(output, backend)
    }

    fn cache_spec(&self) -> CacheSpec {
        let mut widths = vec![self.config.kv_lora_rank + self.rope.rotary_dim()];
        if let Some(indexer) = &self.indexer {
            widths.push(indexer.key_dim());
        }
        CacheSpec::Latent(widths)
    }
}
