//! Which rows of a stored layer a model wants, and in what order.
//!
//! A [`RowSlice`] does three jobs at load time, so that the forward pass has none of them to do: it takes one
//! projection out of a fused layer, reorders interleaved RoPE dimensions, and keeps only this rank's shard.

use std::ops::Range;

use hanzo_engine_cpu::MatrixSource;
use hanzo_engine_formats::StoredTensor;

use super::Shard;

/// Some of the rows of the stored layer `name`.
#[derive(Clone, Copy)]
pub struct RowSlice<'a> {
    pub(super) name: &'a str,
    /// The number of rows in the whole stored layer.
    pub(super) stored_rows: usize,
    /// The slice is `chunk_count` chunks of `chunk_len` rows. The first starts at `first_row`, and each of the
    /// others `chunk_stride` rows after the one before.
    first_row: usize,
    chunk_count: usize,
    chunk_len: usize,
    chunk_stride: usize,
    interleaved_rope: Option<InterleavedRope>,
    /// This rank's shard of the slice's rows is `shard_start..shard_end`.
    shard_start: usize,
    shard_end: usize,
}

#[derive(Clone, Copy)]
struct InterleavedRope {
    head_dim: usize,
    rotary_dim: usize,
}

impl<'a> RowSlice<'a> {
    /// All `rows` of a layer.
    pub fn whole(name: &'a str, rows: usize) -> Self {
        let [slice] = Self::split(name, 1, [rows]);
        slice
    }

    /// Splits a fused layer into its projections.
    ///
    /// The stored rows are `groups` repeats of: `lens[0]` rows of the first projection, `lens[1]` of the second, and
    /// so on. With one group, the projections are simply concatenated.
    pub fn split<const N: usize>(name: &'a str, groups: usize, lens: [usize; N]) -> [Self; N] {
        let chunk_stride = lens.iter().sum::<usize>();
        let mut next_row = 0;
        lens.map(|chunk_len| {
            let first_row = next_row;
            next_row += chunk_len;
            Self {
                name,
                stored_rows: groups.saturating_mul(chunk_stride),
                first_row,
                chunk_count: groups,
                chunk_len,
                chunk_stride,
                interleaved_rope: None,
                shard_start: 0,
                shard_end: groups.saturating_mul(chunk_len),
            }
        })
    }

    /// Marks heads whose first `rotary_dim` rows are stored for interleaved (GPT-J style) RoPE. They are reordered
    /// for the rotate-half style that the kernels use.
    pub fn with_interleaved_rope(self, head_dim: usize, rotary_dim: usize) -> Self {
        Self { interleaved_rope: Some(InterleavedRope { head_dim, rotary_dim }), ..self }
    }

    /// Keeps only the rows of this rank's `shard`, which makes the layer column-parallel.
    pub fn sharded(self, shard: &Shard) -> Self {
        let Range { start, end } = shard.scaled_range(self.chunk_count.saturating_mul(self.chunk_len));
        Self { shard_start: start, shard_end: end, ..self }
    }

    /// The same rows of another layer.
    pub(super) fn with_name(self, name: &str) -> RowSlice<'_> {
        RowSlice {
            name,
            stored_rows: self.stored_rows,
            first_row: self.first_row,
            chunk_count: self.chunk_count,
            chunk_len: self.chunk_len,
            chunk_stride: self.chunk_stride,
            interleaved_rope: self.interleaved_rope,
            shard_start: self.shard_start,
            shard_end: self.shard_end,
        }
    }

    /// For each row of the slice, its index in the whole layer.
    pub(super) fn rows(self) -> impl Iterator<Item = usize> {
        (self.shard_start..self.shard_end).map(move |mut row| {
            if let Some(InterleavedRope { head_dim, rotary_dim }) = self.interleaved_rope {
                row = interleaved_rope_row(row, head_dim, rotary_dim);
            }
            self.first_row + row / self.chunk_len * self.chunk_stride + row % self.chunk_len
        })
    }

    /// Finds the slice's rows in `tensor`, which may store them in an order of its own. If `tensor` stacks several
    /// groups, the result applies to each.
    pub(super) fn locate(self, tensor: &StoredTensor) -> StoredRows {
        let is_contiguous =
            self.chunk_count == 1 && self.interleaved_rope.is_none() && tensor.row_order.is_none();
        if is_contiguous {
            let range = self.first_row + self.shard_start..self.first_row + self.shard_end;
            return StoredRows { range, order: None };
        }
        let stored_row = |row: usize| tensor.row_order.as_ref().map_or(row, |order| order[row]);
        StoredRows { range: 0..self.stored_rows, order: Some(self.rows().map(stored_row).collect()) }
    }
}

/// Where a slice's rows are in a stored matrix.
pub(super) struct StoredRows {
    range: Range<usize>,
    /// Which rows of `range` to take, in order. `None` takes them all as they are.
    order: Option<Vec<usize>>,
}

impl StoredRows {
    /// Takes the rows from the matrix that starts at `first_row` of `tensor`.
    pub fn select<'a>(&'a self, tensor: MatrixSource<'a>, first_row: usize) -> MatrixSource<'a> {
        tensor.slice_rows(first_row + self.range.start..first_row + self.range.end, self.order.as_deref())
    }
}

/// Maps a row in rotate-half order to the row that stores it in interleaved order.
///
/// Within the first `rotary_dim` rows of each head, the first half comes from the even rows and the second half from
/// the odd ones. The other rows stay where they are.
pub fn interleaved_rope_row(row: usize, head_dim: usize, rotary_dim: usize) -> usize {
    let offset = row % head_dim;
    if offset >= rotary_dim {
        return row;
    }
    let head_start = row - offset;
    let half = rotary_dim / 2;
    head_start + offset % half * 2 + offset / half
}
