//! The indexer of block-sparse attention, which chooses the positions that each token attends to.
//!
//! A sequence is cut into *groups* of a few positions. A group's key is the mean of its tokens' keys, normalized, and
//! rotated as its first token is. A token attends to the whole groups that its queries score highest, and to the
//! unfinished group that it is in.

use std::sync::Arc;

use burn::tensor::Tensor;
use hanzo_engine_backend::HeadNorms;
use hanzo_engine_core::Result;
use hanzo_engine_types::LatentReads;

use crate::weights::{Linears, RowSlice, Weights};
use crate::{ForwardContext, Norm, Rope, top_k_indices};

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
    pub(crate) fn select(
        &self,
        x: Tensor<2>,
        layer: usize,
        context: &mut ForwardContext,
    ) -> Result<LatentReads> {
        let BlockIndexerConfig { heads, head_dim, group_size, top_k } = self.config;
        let backend = context.backend;
        let [queries, keys] = self.qk_proj.forward_each(x);
        let mut reads = context.batch.latent_reads();
        context.cache.latent_cache(layer, TOKEN_KEYS).write(&context.batch.slot_mapping(), keys.clone());
        self.write_group_keys(&reads, layer, context);

        let (choosers, candidates) = self.candidates(&reads);
        if choosers.is_empty() {
            return Ok(reads);
        }
        let norms = Some(self.qk_norms.clone());
        let [queries, _] = context.apply_rope(&self.rope, [queries, keys], norms, head_dim);
        let queries =
            backend.gather(&queries, choosers.iter().copied()).reshape([choosers.len() * heads, head_dim]);
        let head_weights = backend.upload(vec![1.0; choosers.len() * heads], heads);
        let group_keys = context.cache.latent_cache(layer, GROUP_KEYS);
        let scores = backend.download(group_keys.indexer_scores(&candidates, queries, head_weights))?;

        let mut scores = &scores[..];
        for (&token, groups) in choosers.iter().zip(&candidates.tokens) {
            let token_scores = scores.split_off(..groups.len()).unwrap_or_default();
            let visible = reads.tokens[token].clone();
            let start = reads.rows.len();
            for group in top_k_indices(token_scores, top_k) {
                let first = visible.start + group * group_size;
                reads.rows.extend_from_within(first..first + group_size);
            }
            reads.rows.extend_from_within(visible.start + groups.len() * group_size..visible.end);
            reads.tokens[token] = start..reads.rows.len();
        }
        Ok(reads)
    }

    /// Caches the key of each group that ends in this batch. `visible` has all the positions up to each token.
    fn write_group_keys(&self, visible: &LatentReads, layer: usize, context: &mut ForwardContext) {
        let BlockIndexerConfig { head_dim, group_size, .. } = self.config;
        let backend = context.backend;
        let mut members = LatentReads::default();
        let mut slots = Vec::new();
        let mut first_positions = Vec::new();
        for (first_row, sequence) in context.batch.sequences_with_first_rows() {
            for range in &visible.tokens[first_row..first_row + sequence.len] {
                if range.len().is_multiple_of(group_size) {
                    let start = members.rows.len();
                    members.rows.extend_from_slice(&visible.rows[range.end - group_size..range.end]);
                    members.tokens.push(start..start + group_size);
                    slots.push(visible.rows[range.end - 1]);
                    first_positions.push((sequence, range.len() - group_size));
                }
            }
        }
        if slots.is_empty() {
            return;
        }

        // A query of zeros weighs all positions alike, so its attention is their mean.
        let zeros = backend.upload(vec![0.0; slots.len() * head_dim], head_dim);
        let means =
            context.cache.latent_cache(layer, TOKEN_KEYS).attend(&members, zeros.clone(), head_dim, 1.0);
        let cos_sin = backend.upload(self.rope.table_at(first_positions), self.rope.rotary_dim());
        let [_, keys] = backend.apply_rope([zeros, means], Some(self.qk_norms.clone()), cos_sin, head_dim);
        context.cache.latent_cache(layer, GROUP_KEYS).write(&slots, keys);
    }

    /// The tokens that see more whole groups than they may attend to, and for each of them the slots of those groups' keys.
    fn candidates(&self, visible: &LatentReads) -> (Vec<usize>, LatentReads) {
        let BlockIndexerConfig { group_size, top_k, .. } = self.config;
        let mut choosers = Vec::new();
        let mut candidates = LatentReads::default();
        let mut first_token = 0;
        // The ranges of one sequence's tokens have one start, and the last is the longest.
        for ranges in visible.tokens.chunk_by(|a, b| a.start == b.start) {
            let start = candidates.rows.len();
            let groups = visible.rows[ranges[ranges.len() - 1].clone()].chunks_exact(group_size);
            candidates.rows.extend(groups.map(|group| group[group_size - 1]));
            for (token, range) in (first_token..).zip(ranges) {
                let whole_groups = range.len() / group_size;
                if whole_groups > top_k {
                    choosers.push(token);
                    candidates.tokens.push(start..start + whole_groups);
                }
            }
            first_token += ranges.len();
        }
        (choosers, candidates)
    }
}
