//! Which rows of a stored layer a model wants, and in what order.

use std::ops::Range;

use hanzo_engine_cpu::{DType, MatrixSource};
use hanzo_engine_formats::StoredTensor;

use super::Shard;

#[derive(Clone, Copy)]
pub struct RowSlice<'a> {
    pub(super) name: &'a str,
    /// How many rows the stored layer has.
    pub(super) stored: usize,
    first: usize,
    /// It takes `runs` runs of `len` rows, which start `stride` apart.
    runs: usize,
    len: usize,
    stride: usize,
    /// The size of a head, and how many of its first rows rotate in neighbouring pairs.
    pairs: Option<[usize; 2]>,
    /// Where this rank's share of all those rows starts and ends.
    own: [usize; 2],
}

impl<'a> RowSlice<'a> {
    pub fn whole(name: &'a str, rows: usize) -> Self {
        Self { name, stored: rows, first: 0, runs: 1, len: rows, stride: rows, pairs: None, own: [0, rows] }
    }

    /// Cuts a layer into parts of these lengths. A layer of several `groups` has that many rows of each part in each.
    pub fn split<const N: usize>(name: &'a str, groups: usize, lens: [usize; N]) -> [Self; N] {
        let (stride, mut end) = (lens.iter().sum::<usize>(), 0);
        lens.map(|len| {
            end += len;
            Self {
                name,
                stored: groups.saturating_mul(stride),
                first: end - len,
                runs: groups,
                len,
                stride,
                pairs: None,
                own: [0, groups.saturating_mul(len)],
            }
        })
    }

    /// For heads whose first `turned` rows rotate in neighbouring pairs. Ours rotate in halves.
    pub fn with_interleaved_rope(self, head_dim: usize, turned: usize) -> Self {
        Self { pairs: Some([head_dim, turned]), ..self }
    }

    pub fn sharded(self, share: &Shard) -> Self {
        let Range { start, end } = share.scaled_range(self.own[1]);
        Self { own: [start, end], ..self }
    }

    /// The same rows of another layer.
    pub(super) fn named(self, name: &str) -> RowSlice<'_> {
        let Self { stored, first, runs, len, stride, pairs, own, .. } = self;
        RowSlice { name, stored, first, runs, len, stride, pairs, own }
    }

    /// Its rows, among the layer's.
    pub(super) fn rows(self) -> impl Iterator<Item = usize> {
        let unpaired = move |row: usize| {
            self.pairs.map_or(row, |[head_dim, turned]| interleaved_rope_row(row, head_dim, turned))
        };
        (self.own[0]..self.own[1])
            .map(unpaired)
            .map(move |row| self.first + row / self.len * self.stride + row % self.len)
    }

    /// Where they are in a tensor that has the shape of the layer, or of a stack of them.
    pub(super) fn locate(self, tensor: &StoredTensor) -> Located {
        if self.runs == 1 && self.pairs.is_none() && tensor.row_order.is_none() {
            return Located { rows: self.first + self.own[0]..self.first + self.own[1], order: None };
        }
        let stored = |row: usize| tensor.row_order.as_ref().map_or(row, |order| order[row]);
        Located { rows: 0..self.stored, order: Some(self.rows().map(stored).collect()) }
    }
}

/// Some consecutive stored rows, and which of those to take unless it is all of them.
pub(super) struct Located {
    pub rows: Range<usize>,
    pub order: Option<Vec<usize>>,
}

impl Located {
    pub fn bytes(&self, dtype: DType, columns: usize) -> Range<usize> {
        dtype.bytes_for(self.rows.start * columns)..dtype.bytes_for(self.rows.end * columns)
    }

    /// Those of the layer that starts at row `first` of a tensor.
    pub fn source<'a>(&'a self, tensor: MatrixSource<'a>, first: usize) -> MatrixSource<'a> {
        tensor.slice_rows(first + self.rows.start..first + self.rows.end, self.order.as_deref())
    }
}

/// Where a row is stored, if the first `turned` of each head are wanted as the even ones and then the odd ones.
pub fn interleaved_rope_row(row: usize, head_dim: usize, turned: usize) -> usize {
    match row % head_dim {
        own if own < turned => row - own + own % (turned / 2) * 2 + own / (turned / 2),
        _ => row,
    }
}
