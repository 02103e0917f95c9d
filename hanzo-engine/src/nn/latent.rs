//! Multi-head latent attention. Only the compressed latent is cached: queries are taken into its space, and the
//! results out of it, for prompts and single tokens alike.

use std::sync::Arc;

use burn::tensor::Tensor;

use super::{Indexer, Mixer, Norm, Pass, Rope};
use crate::Result;
use crate::cache::StateKind;
use crate::weights::{Linear, Linears, Part, Share, Stack, Weights};

/// These norms do not take the model's own.
const EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
pub(crate) struct LatentShape {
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

pub(crate) struct LatentAttention {
    /// Of the heads. `shape` counts only those that it has.
    share: Share,
    shape: LatentShape,
    compression: Option<(Linear, Norm)>,
    /// The part that is not rotated and the part that is, in both.
    queries: Linears<2>,
    latents: Linears<2>,
    latent_norm: Norm,
    /// A layer for each head, in both.
    into_latent: Stack,
    out_of_latent: Stack,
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
        let (LatentShape { hidden, heads, rank, still_dim, value_dim, .. }, turned) = (shape, rope.turned());
        let split = |name, groups, still| {
            let [still, rotated] = Part::split(name, groups, [still, turned]);
            [still, if shape.rotates_pairs { rotated.rotating_pairs(turned, turned) } else { rotated }]
        };
        let share = weights.share(heads, "o_proj", heads * value_dim);
        let queries = |name| split(name, heads, still_dim).map(|part| part.within(&share));
        let compression = shape.query_rank.map(|rank| {
            Result::Ok((
                weights.linear("q_a_proj", hidden, rank)?,
                Norm::rms(&weights.at("q_a_layernorm"), rank, EPSILON)?,
            ))
        });
        let [keys, values] = Part::split("kv_b_proj", 1, [still_dim, value_dim]);
        let (into_latent, values) = match weights.has("k_b_proj.weight") {
            true => (
                weights.stacks(&share, still_dim, [Part::whole("k_b_proj", rank)])?,
                Part::whole("v_b_proj", value_dim),
            ),
            false => (weights.transposed_stack(&share, rank, keys)?, values),
        };
        Ok(Self {
            shape: LatentShape { heads: share.own.len(), ..shape },
            compression: compression.transpose()?,
            queries: match shape.query_rank {
                Some(rank) => weights.parts(rank, queries("q_b_proj"))?,
                None => weights.parts(hidden, queries("q_proj"))?,
            },
            latents: weights.parts(hidden, split("kv_a_proj_with_mqa", 1, rank))?,
            latent_norm: Norm::rms(&weights.at("kv_a_layernorm"), rank, EPSILON)?,
            into_latent,
            out_of_latent: weights.stacks(&share, rank, [values])?,
            output: weights.last_layer("o_proj", heads * value_dim, hidden, &share)?,
            share,
            rope,
            indexer,
        })
    }
}

impl Mixer for LatentAttention {
    fn state(&self) -> StateKind {
        StateKind::Latent(
            [self.shape.rank + self.rope.turned()]
                .into_iter()
                .chain(self.indexer.iter().map(Indexer::key_dim))
                .collect(),
        )
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut Pass) -> Result<Tensor<2>> {
        let (LatentShape { heads, rank, still_dim, value_dim, .. }, [tokens, _], turned) =
            (self.shape, x.dims(), self.rope.turned());
        let compressed = self
            .compression
            .iter()
            .fold(x.clone(), |x, (layer, norm)| norm.forward(layer.forward(x), pass.backend));
        if let Some(indexer) = &self.indexer {
            pass.reads = Some(indexer.choose(x.clone(), compressed.clone(), layer, pass)?);
            pass.is_sparse = true;
        }
        let ([still, queries], [latents, keys]) =
            (self.queries.forward_each(compressed), self.latents.forward_each(x));
        let [queries, keys] = pass.rotate(&self.rope, [queries, keys], None, turned);
        let (own_heads, cache) =
            (Vec::from_iter((0..heads as u32).cycle().take(tokens * heads)), pass.cache.latents(layer, 0));
        cache.write(
            &pass.step.new_rows(),
            Tensor::cat(vec![self.latent_norm.forward(latents, pass.backend), keys], 1),
        );

        let [still] = self.into_latent.forward(still.reshape([tokens * heads, still_dim]), &own_heads);
        let queries = Tensor::cat(vec![still, queries.reshape([tokens * heads, turned])], 1);
        let scale = self.rope.score_gain / ((still_dim + turned) as f32).sqrt();
        let means = cache.attend(pass.reads.get_or_insert_with(|| pass.step.reads()), queries, rank, scale);
        let [values] = self.out_of_latent.forward(means, &own_heads);
        self.share.total(self.output.forward(values.reshape([tokens, heads * value_dim])), pass.backend)
    }
}
