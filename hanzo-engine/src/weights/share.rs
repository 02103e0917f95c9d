//! Dividing a block among ranks: its first layers by their rows, and its last by its columns.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use burn::tensor::Tensor;

use super::{Linear, Linears, Part, Weights, names};
use crate::backend::{Backend, Rank};
use crate::{Result, Split};

/// Which of a block's heads, inner columns or experts are here, or which of the tokens. Outside a cluster, all are.
#[derive(Clone, Default)]
pub(crate) struct Share {
    pub own: Range<usize>,
    pub count: usize,
    /// `None` if it is whole.
    rank: Option<Arc<Rank>>,
    /// Among the divided ones.
    next_block: usize,
}

impl Share {
    pub fn whole(count: usize) -> Self {
        Self { own: 0..count, count, ..Self::default() }
    }

    pub fn is_whole(&self) -> bool {
        self.rank.is_none()
    }

    /// The same share of `len` things, of which each head has equally many.
    pub fn of(&self, len: usize) -> Range<usize> {
        let each = len / self.count;
        if self.is_whole() { 0..len } else { self.own.start * each..self.own.end * each }
    }

    /// The block's output, given this share's.
    pub fn total(&self, own: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        match &self.rank {
            Some(rank) => rank.sum(own, self.next_block, backend),
            None => Ok(own),
        }
    }

    /// All of a layer's outputs, given this share's.
    pub fn joined(&self, own: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        match &self.rank {
            Some(rank) => rank.join(own, backend),
            None => Ok(own),
        }
    }

    /// These rows of a table, of which `own` is this share.
    pub fn rows(&self, own: &Linear, rows: &[u32], backend: &dyn Backend) -> Result<Tensor<2>> {
        if self.is_whole() {
            return Ok(own.rows(rows));
        }
        let place = |&row: &u32| self.own.contains(&(row as usize)).then(|| row - self.own.start as u32);
        let found = own.rows(&Vec::from_iter(rows.iter().map(|row| place(row).unwrap_or(0))));
        let kept = backend.upload(rows.iter().map(|row| f32::from(place(row).is_some())).collect(), 1);
        self.total(found * kept, backend)
    }
}

impl Weights<'_> {
    /// Of `count` heads or columns, which together make the `inputs` of the layer `last`. No block of that is cut.
    pub fn share(&self, count: usize, last: &str, inputs: usize) -> Share {
        let path = self.at(last).path("weight");
        // Loading the layer will say what is wrong with it.
        let Some((tensor, &stored)) =
            self.tensors.get(&path).and_then(|found| Some((found, found.dtype.as_ref().ok()?)))
        else {
            return Share::whole(count);
        };
        let rotated = match tensor.fold.as_deref() {
            Some(fold) if fold.parts.is_some() => return self.undivided(count),
            fold => fold.map_or(1, |fold| fold.block),
        };
        // Floats are packed in pairs.
        let blocks =
            [stored.block_len(), self.precision.matrix(&path, stored, inputs).block_len(), rotated, 2];
        let is_edge =
            |heads: &usize| blocks.iter().all(|&block| (heads * (inputs / count)).is_multiple_of(block));
        self.divide(count, (1..count).find(is_edge).unwrap_or(count))
    }

    /// Of the layers of a stack.
    pub fn share_of_layers(&self, count: usize) -> Share {
        self.divide(count, 1)
    }

    /// Of the rows of the embeddings and of the head.
    pub fn share_of_tokens(&self, count: usize) -> Share {
        let rank =
            self.backends.rank.as_ref().filter(|rank| rank.divides_vocabulary() && count >= rank.group.size);
        let Some(rank) = rank else { return Share::whole(count) };
        let edge = |place: usize| count * place / rank.group.size;
        let own = edge(rank.group.rank)..edge(rank.group.rank + 1);
        Share { own, count, rank: Some(Arc::clone(rank)), next_block: 0 }
    }

    /// For a block that every rank must compute.
    pub fn undivided(&self, count: usize) -> Share {
        self.divide(count, count)
    }

    /// The leader gets no more than the others, since it has other work too.
    fn divide(&self, count: usize, together: usize) -> Share {
        let is_divided =
            |rank: &&Arc<Rank>| rank.split == Split::Tensor && names::text_layer(&self.prefix).is_some();
        let Some(rank) = self.backends.rank.as_ref().filter(is_divided) else { return Share::whole(count) };
        let (runs, place, size) = (count.div_ceil(together), rank.group.rank, rank.group.size);
        if runs < size {
            rank.whole_blocks.fetch_add(1, Ordering::Relaxed);
            return Share::whole(count);
        }
        let edge = |place: usize| count.min(runs * place / size * together);
        let next_block = rank.openers.begin_block();
        Share { own: edge(place)..edge(place + 1), count, rank: Some(Arc::clone(rank)), next_block }
    }

    /// The columns of a block's last layer that a share feeds. The first share has its bias.
    pub fn last_layer(&self, name: &str, inputs: usize, outputs: usize, share: &Share) -> Result<Linear> {
        if share.is_whole() {
            return self.linear(name, inputs, outputs);
        }
        Ok(Linears {
            runs: self.narrowed(inputs, share.of(inputs), &[Part::whole(name, outputs)])?,
            hook: None,
        })
    }

    /// Whether this place is in a layer that another rank has.
    pub(super) fn is_elsewhere(&self) -> bool {
        names::text_layer(&self.prefix).is_some_and(|layer| !self.backends.has_layer(layer))
    }

    /// Whether it has any of the head.
    pub fn has_head(&self) -> bool {
        self.backends.rank.iter().all(|rank| rank.is_leader() || rank.divides_vocabulary())
    }

    /// Only a cluster's leader has encoders of images and sounds.
    pub fn is_follower(&self) -> bool {
        self.backends.is_follower()
    }
}
