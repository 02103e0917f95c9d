//! Dividing a block among ranks: its first layers by their rows, and its last by its columns.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::tensor::Tensor;
use hanzo_engine_backend::distributed::Split;
use hanzo_engine_backend::{Backend, Rank};
use hanzo_engine_core::Result;

use super::{Linear, Linears, RowSlice, Weights, names};

/// Which of a block's heads, inner columns or experts are here, or which of the tokens. Outside a cluster, all are.
#[derive(Clone, Default)]
pub struct Shard {
    pub range: Range<usize>,
    pub total: usize,
    /// `None` if it is whole.
    rank: Option<Arc<Rank>>,
    /// Among the divided ones.
    next_block: usize,
}

impl Shard {
    pub fn whole(count: usize) -> Self {
        Self { range: 0..count, total: count, ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.rank.is_none()
    }

    /// The same share of `len` things, of which each head has equally many.
    pub fn scaled_range(&self, len: usize) -> Range<usize> {
        let each = len / self.total;
        if self.is_whole() { 0..len } else { self.range.start * each..self.range.end * each }
    }

    /// The block's output, given this share's.
    pub fn all_reduce(&self, own: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        match &self.rank {
            Some(rank) => rank.all_reduce(own, self.next_block, backend),
            None => Ok(own),
        }
    }

    /// All of a layer's outputs, given this share's.
    pub fn all_gather(&self, own: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        match &self.rank {
            Some(rank) => rank.all_gather(own, backend),
            None => Ok(own),
        }
    }

    /// These rows of a table, of which `own` is this share.
    pub fn embed(&self, own: &Linear, rows: &[u32], backend: &dyn Backend) -> Result<Tensor<2>> {
        if self.is_whole() {
            return Ok(own.embed(rows));
        }
        let place = |&row: &u32| self.range.contains(&(row as usize)).then(|| row - self.range.start as u32);
        let found = own.embed(&Vec::from_iter(rows.iter().map(|row| place(row).unwrap_or(0))));
        let kept = backend.upload(rows.iter().map(|row| f32::from(place(row).is_some())).collect(), 1);
        self.all_reduce(found * kept, backend)
    }
}

impl Weights<'_> {
    /// Of `count` heads or columns, which together make the `inputs` of the layer `last`. No block of that is cut.
    pub fn shard(&self, count: usize, last: &str, inputs: usize) -> Shard {
        let path = self.at(last).path("weight");
        // Loading the layer will say what is wrong with it.
        let Some((tensor, &stored)) =
            self.tensors.get(&path).and_then(|found| Some((found, found.dtype.as_ref().ok()?)))
        else {
            return Shard::whole(count);
        };
        let rotated = match tensor.input_transform.as_deref() {
            Some(fold) if fold.parts.is_some() => return self.replicated(count),
            fold => fold.map_or(1, |fold| fold.block),
        };
        // Floats are packed in pairs.
        let blocks =
            [stored.block_len(), self.precision.matrix_dtype(&path, stored, inputs).block_len(), rotated, 2];
        let is_edge =
            |heads: &usize| blocks.iter().all(|&block| (heads * (inputs / count)).is_multiple_of(block));
        self.divide(count, (1..count).find(is_edge).unwrap_or(count))
    }

    /// Of the layers of a stack.
    pub fn shard_groups(&self, count: usize) -> Shard {
        self.divide(count, 1)
    }

    /// Of the rows of the embeddings and of the head.
    pub fn shard_vocabulary(&self, count: usize) -> Shard {
        let rank = self
            .backends
            .rank
            .as_ref()
            .filter(|rank| rank.shards_vocabulary() && count >= rank.group.world_size);
        let Some(rank) = rank else { return Shard::whole(count) };
        let edge = |place: usize| count * place / rank.group.world_size;
        let own = edge(rank.group.rank)..edge(rank.group.rank + 1);
        Shard { range: own, total: count, rank: Some(Arc::clone(rank)), next_block: 0 }
    }

    /// For a block that every rank must compute.
    pub fn replicated(&self, count: usize) -> Shard {
        self.divide(count, count)
    }

    /// The leader gets no more than the others, since it has other work too.
    fn divide(&self, count: usize, together: usize) -> Shard {
        let is_divided =
            |rank: &&Arc<Rank>| rank.split == Split::Tensor && names::text_layer(&self.prefix).is_some();
        let Some(rank) = self.backends.rank.as_ref().filter(is_divided) else { return Shard::whole(count) };
        let (runs, place, size) = (count.div_ceil(together), rank.group.rank, rank.group.world_size);
        if runs < size {
            rank.replicated_blocks.fetch_add(1, Ordering::Relaxed);
            return Shard::whole(count);
        }
        let edge = |place: usize| count.min(runs * place / size * together);
        let next_block = rank.prefetcher.begin_block();
        Shard { range: edge(place)..edge(place + 1), total: count, rank: Some(Arc::clone(rank)), next_block }
    }

    /// The columns of a block's last layer that a share feeds. The first share has its bias.
    pub fn row_parallel_linear(
        &self,
        name: &str,
        inputs: usize,
        outputs: usize,
        share: &Shard,
    ) -> Result<Linear> {
        if share.is_whole() {
            return self.linear(name, inputs, outputs);
        }
        Ok(Linears {
            runs: self.narrowed(inputs, share.scaled_range(inputs), &[RowSlice::whole(name, outputs)])?,
            hook: None,
        })
    }

    /// Whether this place is in a layer that another rank has.
    pub(super) fn is_elsewhere(&self) -> bool {
        names::text_layer(&self.prefix).is_some_and(|layer| !self.backends.has_layer(layer))
    }

    /// Whether it has any of the head.
    pub fn has_lm_head(&self) -> bool {
        self.backends.rank.iter().all(|rank| rank.is_leader() || rank.shards_vocabulary())
    }

    /// Only a cluster's leader has encoders of images and sounds.
    pub fn is_follower(&self) -> bool {
        self.backends.is_follower()
    }
}
