//! The indexer of sparse attention, which chooses the positions that each token attends to.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_types::LatentReads;

use crate::routing::top_k_indices;
use crate::weights::{Linear, Linears, RowSlice, Weights, interleaved_rope_row};
use crate::{ForwardContext, Norm, Rope};

#[derive(Clone, Copy)]
pub struct IndexerShape {
    pub heads: usize,
    pub dim: usize,
    /// How many positions a token attends to.
    pub chosen: usize,
    pub rotates_pairs: bool,
}

pub struct Indexer {
    shape: IndexerShape,
    queries: Linear,
    /// One key for all the heads, and a weight for each.
    key_and_weights: Linears<2>,
    key_norm: Norm,
    rope: Arc<Rope>,
}

impl Indexer {
    pub fn load(
        weights: &Weights,
        [hidden, query_rank]: [usize; 2],
        shape: IndexerShape,
        rope: Arc<Rope>,
    ) -> Result<Self> {
        let (IndexerShape { heads, dim, .. }, paired) =
            (shape, if shape.rotates_pairs { rope.rotary_dim() } else { 0 });
        let rotated = |name, rows| RowSlice::whole(name, rows).with_interleaved_rope(dim, paired);
        Ok(Self {
            shape,
            queries: weights.linear_slices(query_rank, [rotated("wq_b", heads * dim)])?,
            key_and_weights: weights
                .linear_slices(hidden, [rotated("wk", dim), RowSlice::whole("weights_proj", heads)])?,
            key_norm: Norm::layer_permuted(&weights.at("k_norm"), dim, 1e-6, |row| {
                interleaved_rope_row(row, dim, paired)
            })?,
            rope,
        })
    }

    pub(super) fn key_dim(&self) -> usize {
        self.shape.dim
    }

    /// Its keys are the second part of the layer's cache.
    pub(super) fn choose(
        &self,
        x: Tensor<2>,
        compressed: Tensor<2>,
        layer: usize,
        pass: &mut ForwardContext,
    ) -> Result<LatentReads> {
        let (IndexerShape { heads, dim, chosen, .. }, [keys, weights]) =
            (self.shape, self.key_and_weights.forward_each(x));
        let unrotated = [self.queries.forward(compressed), self.key_norm.forward(keys, pass.backend)];
        let ([queries, keys], all) =
            (pass.rotate(&self.rope, unrotated, None, dim), pass.batch.latent_reads());
        let cache = pass.cache.latent_cache(layer, 1);
        cache.write(&pass.batch.slot_mapping(), keys);
        if all.tokens.iter().all(|own| own.len() <= chosen) {
            return Ok(all);
        }
        let ranks = pass.backend.download(cache.indexer_scores(
            &all,
            queries.reshape([all.tokens.len() * heads, dim]),
            weights,
        ))?;
        let (mut ranks, mut reads) = (&ranks[..], LatentReads::default());
        for own in all.tokens {
            let (first, best) =
                (reads.rows.len(), top_k_indices(ranks.split_off(..own.len()).unwrap_or_default(), chosen));
            reads.rows.extend(best.into_iter().map(|position| all.rows[own.start + position]));
            reads.tokens.push(first..reads.rows.len());
        }
        Ok(reads)
    }
}
