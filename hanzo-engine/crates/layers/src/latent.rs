//! Multi-head latent attention. Only the compressed latent is cached: queries are taken into its space, and the
//! results out of it, for prompts and single tokens alike.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;

use crate::kv_cache::CacheSpec;
use crate::weights::{GroupedLinear, Linear, Linears, RowSlice, Shard, Weights};
use crate::{ForwardContext, Indexer, Mixer, Norm, Rope};

/// These norms do not take the model's own.
const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub struct LatentShape {
    pub hidden: usize,
    pub heads: usize,
    /// The width that queries are compressed to, if they are.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The part of a query or key head that is not rotated.
    pub still_dim: usize,
    pub value_dim: usize,
    pub rotates_pairs: bool,
}

pub struct LatentAttention {
    /// Of the heads. `shape` counts only those that it has.
    share: Shard,
    shape: LatentShape,
    compression: Option<(Linear, Norm)>,
    /// The part that is not rotated and the part that is, in both.
    queries: Linears<2>,
    latents: Linears<2>,
    latent_norm: Norm,
    /// A layer for each head, in both.
    into_latent: GroupedLinear,
    out_of_latent: GroupedLinear,
    output: Linear,
    rope: Arc<Rope>,
    indexer: Option<Indexer>,
}

impl LatentAttention {
    /// Without an indexer it reads what the latest one chose, or all if there has been none.
    pub fn load(
        weights: &Weights,
        shape: LatentShape,
        rope: Arc<Rope>,
        indexer: Option<Indexer>,
    ) -> Result<Self> {
        let (LatentShape { hidden, heads, rank, still_dim, value_dim, .. }, turned) =
            (shape, rope.rotary_dim());
        let split = |name, groups, still| {
            let [still, rotated] = RowSlice::split(name, groups, [still, turned]);
            [still, if shape.rotates_pairs { rotated.with_interleaved_rope(turned, turned) } else { rotated }]
        };
        let share = weights.shard(heads, "o_proj", heads * value_dim);
        let queries = |name| split(name, heads, still_dim).map(|part| part.sharded(&share));
        let compression = shape.query_rank.map(|rank| {
            Result::Ok((
                weights.linear("q_a_proj", hidden, rank)?,
                Norm::rms(&weights.at("q_a_layernorm"), rank, EPSILON)?,
            ))
        });
        let [keys, values] = RowSlice::split("kv_b_proj", 1, [still_dim, value_dim]);
        let (into_latent, values) = match weights.has("k_b_proj.weight") {
            true => (
                weights.grouped_linears(&share, still_dim, [RowSlice::whole("k_b_proj", rank)])?,
                RowSlice::whole("v_b_proj", value_dim),
            ),
            false => (weights.transposed_grouped_linear(&share, rank, keys)?, values),
        };
        Ok(Self {
            shape: LatentShape { heads: share.range.len(), ..shape },
            compression: compression.transpose()?,
            queries: match shape.query_rank {
                Some(rank) => weights.linear_slices(rank, queries("q_b_proj"))?,
                None => weights.linear_slices(hidden, queries("q_proj"))?,
            },
            latents: weights.linear_slices(hidden, split("kv_a_proj_with_mqa", 1, rank))?,
            latent_norm: Norm::rms(&weights.at("kv_a_layernorm"), rank, EPSILON)?,
            into_latent,
            out_of_latent: weights.grouped_linears(&share, rank, [values])?,
            output: weights.row_parallel_linear("o_proj", heads * value_dim, hidden, &share)?,
            share,
            rope,
            indexer,
        })
    }
}

impl Mixer for LatentAttention {
    fn state_kind(&self) -> CacheSpec {
        CacheSpec::Latent(
            [self.shape.rank + self.rope.rotary_dim()]
                .into_iter()
                .chain(self.indexer.iter().map(Indexer::key_dim))
                .collect(),
        )
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        let (LatentShape { heads, rank, still_dim, value_dim, .. }, [tokens, _], turned) =
            (self.shape, x.dims(), self.rope.rotary_dim());
        let compressed = self
            .compression
            .iter()
            .fold(x.clone(), |x, (layer, norm)| norm.forward(layer.forward(x), pass.backend));
        if let Some(indexer) = &self.indexer {
            pass.latent_reads = Some(indexer.choose(x.clone(), compressed.clone(), layer, pass)?);
            pass.is_sparse = true;
        }
        let ([still, queries], [latents, keys]) =
            (self.queries.forward_each(compressed), self.latents.forward_each(x));
        let [queries, keys] = pass.rotate(&self.rope, [queries, keys], None, turned);
        let (own_heads, cache) = (
            Vec::from_iter((0..heads as u32).cycle().take(tokens * heads)),
            pass.cache.latent_cache(layer, 0),
        );
        cache.write(
            &pass.batch.slot_mapping(),
            Tensor::cat(vec![self.latent_norm.forward(latents, pass.backend), keys], 1),
        );

        let [still] = self.into_latent.forward(still.reshape([tokens * heads, still_dim]), &own_heads);
        let queries = Tensor::cat(vec![still, queries.reshape([tokens * heads, turned])], 1);
        let scale = self.rope.score_scale / ((still_dim + turned) as f32).sqrt();
        let means = cache.attend(
            pass.latent_reads.get_or_insert_with(|| pass.batch.latent_reads()),
            queries,
            rank,
            scale,
        );
        let [values] = self.out_of_latent.forward(means, &own_heads);
        self.share.all_reduce(self.output.forward(values.reshape([tokens, heads * value_dim])), pass.backend)
    }
}
