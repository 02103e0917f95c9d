//! Tensor parallelism: which part of each layer this rank loads.
//!
//! The scheme is Megatron's. An attention or feed-forward block asks for a [`Shard`] of its heads or intermediate
//! columns. Its first layers are column-parallel ([`RowSlice::sharded`](super::RowSlice::sharded)), its last layer is
//! row-parallel ([`Weights::row_parallel_linear`]), and it ends with [`Shard::all_reduce`]. Experts are dealt out
//! whole, and the embeddings and the LM head are sharded by token.
//!
//! Shards need not be equal, and are never cut inside a quantization block. A block that has too few pieces for all
//! the ranks is replicated. Without a cluster every shard is whole and the collectives do nothing, so a model has one
//! code path.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, Rank};
use hanzo_engine_core::Result;

use super::{Linear, Weights, names};

/// This rank's part of `total` units, which are heads, intermediate columns, experts or vocabulary entries.
#[derive(Clone, Default)]
pub struct Shard {
    pub range: Range<usize>,
    pub total: usize,
    /// `None` if this rank has all the units, and so needs no collective.
    rank: Option<Arc<Rank>>,
    /// The block whose weights are prefetched during this block's all-reduce.
    next_block: usize,
}

impl Shard {
    pub fn whole(total: usize) -> Self {
        Self { range: 0..total, total, ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.rank.is_none()
    }

    /// This shard's part of `len` rows or columns that are spread evenly over the units.
    pub fn scaled_range(&self, len: usize) -> Range<usize> {
        if self.is_whole() {
            return 0..len;
        }
        let per_unit = len / self.total;
        self.range.start * per_unit..self.range.end * per_unit
    }

    /// Sums the ranks' partial outputs of a row-parallel layer.
    pub fn all_reduce(&self, partial: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        match &self.rank {
            Some(rank) => rank.all_reduce(partial, self.next_block, backend),
            None => Ok(partial),
        }
    }

    /// Concatenates the ranks' outputs of a column-parallel layer.
    pub fn all_gather(&self, partial: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        match &self.rank {
            Some(rank) => rank.all_gather(partial, backend),
            None => Ok(partial),
        }
    }

    /// A vocabulary-parallel embedding lookup, where `table` holds this shard's rows.
    ///
    /// Each rank looks up the tokens that it has and gives zeros for the others, and the results are summed.
    pub fn embed(&self, table: &Linear, token_ids: &[u32], backend: &dyn Backend) -> Result<Tensor<2>> {
        if self.is_whole() {
            return Ok(table.embed(token_ids));
        }
        let is_local = |id: u32| self.range.contains(&(id as usize));
        let local_row = |&id: &u32| if is_local(id) { id - self.range.start as u32 } else { 0 };
        let embeddings = table.embed(&token_ids.iter().map(local_row).collect::<Vec<_>>());
        let mask = backend.upload(token_ids.iter().map(|&id| f32::from(is_local(id))).collect(), 1);
        self.all_reduce(embeddings * mask, backend)
    }
}

impl Weights<'_> {
    /// Shards a block's `total` heads or intermediate columns, which together are the `inputs` of `output_layer`.
    ///
    /// That layer is cut by columns, so shards must end on the boundaries of its quantization blocks.
    pub fn shard(&self, total: usize, output_layer: &str, inputs: usize) -> Shard {
        let path = self.at(output_layer).path("weight");
        // If the tensor is missing or has an unsupported type, loading the layer will say so.
        let Some(tensor) = self.tensors.get(&path) else { return Shard::whole(total) };
        let Ok(stored) = tensor.dtype else { return Shard::whole(total) };
        let hadamard_block = match &tensor.input_transform {
            // Permuted columns have no contiguous range for a shard.
            Some(transform) if transform.parts.is_some() => return self.replicated(total),
            Some(transform) => transform.block,
            None => 1,
        };
        let kept = self.precision.matrix_dtype(&path, stored, inputs);
        // The 2 is for floats, which are packed in pairs.
        let alignments = [stored.block_len(), kept.block_len(), hadamard_block, 2];
        let is_aligned = |&units: &usize| {
            let columns = units * (inputs / total);
            alignments.iter().all(|&alignment| columns.is_multiple_of(alignment))
        };
        let granularity = (1..total).find(is_aligned).unwrap_or(total);
        self.shard_block(total, granularity)
    }

    /// Shards the groups of a grouped layer. For experts this is expert parallelism.
    pub fn shard_groups(&self, total: usize) -> Shard {
        self.shard_block(total, 1)
    }

    /// The shard for a block that cannot be split, and that every rank computes in full.
    pub fn replicated(&self, total: usize) -> Shard {
        self.shard_block(total, total)
    }

    /// Shards the rows of the embeddings and of the LM head.
    pub fn shard_vocabulary(&self, vocab_size: usize) -> Shard {
        match &self.backends.rank {
            Some(rank) if rank.shards_vocabulary() && vocab_size >= rank.group.world_size => {
                let range = split_evenly(vocab_size, rank);
                Shard { range, total: vocab_size, rank: Some(Arc::clone(rank)), next_block: 0 }
            }
            _ => Shard::whole(vocab_size),
        }
    }

    /// Shards `total` units in pieces of `granularity`. Only the blocks of decoder layers are sharded.
    fn shard_block(&self, total: usize, granularity: usize) -> Shard {
        let rank = match &self.backends.rank {
            Some(rank) if rank.is_tensor_parallel() && names::decoder_layer(&self.prefix).is_some() => rank,
            _ => return Shard::whole(total),
        };
        let piece_count = total.div_ceil(granularity);
        if piece_count < rank.group.world_size {
            rank.replicated_blocks.fetch_add(1, Ordering::Relaxed);
            return Shard::whole(total);
        }
        let pieces = split_evenly(piece_count, rank);
        let range = total.min(pieces.start * granularity)..total.min(pieces.end * granularity);
        Shard { range, total, rank: Some(Arc::clone(rank)), next_block: rank.prefetcher.begin_block() }
    }

    /// Loads the input columns of a block's last layer that `shard` feeds. Only the first shard has the bias.
    pub fn row_parallel_linear(
        &self,
        name: &str,
        inputs: usize,
        outputs: usize,
        shard: &Shard,
    ) -> Result<Linear> {
        if shard.is_whole() {
            return self.linear(name, inputs, outputs);
        }
        self.linear_columns(name, [inputs, outputs], shard.scaled_range(inputs))
    }

    /// Whether this module is in a decoder layer that, under pipeline parallelism, another rank runs.
    pub(super) fn is_in_another_stage(&self) -> bool {
        names::decoder_layer(&self.prefix).is_some_and(|layer| !self.backends.has_layer(layer))
    }

    /// Whether the model is divided among the ranks of a cluster, in either way.
    pub fn is_in_cluster(&self) -> bool {
        self.backends.rank.is_some()
    }

    /// Whether this rank holds the LM head, or a shard of it.
    pub fn has_lm_head(&self) -> bool {
        self.backends.rank.as_ref().is_none_or(|rank| rank.is_leader() || rank.shards_vocabulary())
    }

    /// Whether this is a rank other than the leader. Only the leader loads the vision and audio encoders.
    pub fn is_follower(&self) -> bool {
        self.backends.is_follower()
    }
}

/// This rank's part of `0..count`. Rounding down gives the leader no more than the others, as it has other work too.
fn split_evenly(count: usize, rank: &Rank) -> Range<usize> {
    let start_of = |index: usize| count * index / rank.group.world_size;
    start_of(rank.group.rank)..start_of(rank.group.rank + 1)
}
