//! A view of a stored matrix, from which rows are read in any type.
//!
//! Loading slices, shards and reorders a checkpoint's tensors by narrowing this view, so nothing is copied
//! until the rows are packed.

use std::ops::Range;
use std::sync::Arc;

use super::transpose::Rows;
use super::{MappedBytes, Residency, panels};
use crate::DType;
use crate::microkernel::PANEL;
use crate::simd::Isa;

/// A matrix as a file stores it, or some of its rows and columns.
#[derive(Clone, Copy)]
pub struct MatrixSource<'a> {
    /// How the rows are encoded.
    pub dtype: DType,
    /// The length of a row.
    pub columns: usize,
    data: Data<'a>,
    /// The view covers the stored rows `first..first + len`.
    first: usize,
    len: usize,
    /// The length of a stored row.
    stored_columns: usize,
    /// The stored column at which the view's rows start.
    first_column: usize,
    /// Which of the covered rows make up the view, and in what order. `None` is all of them.
    order: Option<&'a [usize]>,
    /// The importance of each column (llama.cpp's imatrix), which weighs its error in quantization.
    importance: Option<&'a [f32]>,
}

#[derive(Clone, Copy)]
enum Data<'a> {
    Rows(&'a [u8]),
    MappedRows(&'a MappedBytes, Residency),
    Panels(&'a MappedBytes),
}

/// Reusable buffers for converting a row.
#[derive(Default)]
pub struct RowScratch {
    floats: Vec<f32>,
    bytes: Vec<u8>,
}

impl<'a> MatrixSource<'a> {
    /// A matrix that is stored row after row.
    pub fn new(dtype: DType, columns: usize, bytes: &'a [u8]) -> Self {
        Self::whole(dtype, bytes.len() / dtype.bytes_for(columns), columns, Data::Rows(bytes))
    }

    /// A matrix that is stored row after row, in a mapping of a file that it may go on reading once it has
    /// been [loaded](crate::Cpu::load).
    pub fn from_file(dtype: DType, columns: usize, rows: &'a MappedBytes, residency: Residency) -> Self {
        let len = rows.bytes.len() / dtype.bytes_for(columns);
        Self::whole(dtype, len, columns, Data::MappedRows(rows, residency))
    }

    fn whole(dtype: DType, len: usize, columns: usize, data: Data<'a>) -> Self {
        Self {
            dtype,
            columns,
            data,
            first: 0,
            len,
            stored_columns: columns,
            first_column: 0,
            order: None,
            importance: None,
        }
    }

    /// A matrix of F32 values, row after row.
    pub fn from_floats(columns: usize, values: &'a [f32]) -> Self {
        Self::new(DType::F32, columns, bytemuck::cast_slice(values))
    }

    /// A matrix that is stored as panels. Its type must not be transcoded.
    pub fn from_panels(dtype: DType, rows: usize, columns: usize, panels: &'a MappedBytes) -> Self {
        assert!(!dtype.is_transcoded() && panels.bytes.len() == dtype.packed_bytes(rows, columns));
        Self::whole(dtype, rows, columns, Data::Panels(panels))
    }

    /// Narrows the view to a range of columns, which must start and end between quantization blocks.
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        let is_whole = |edge: usize| edge.is_multiple_of(self.dtype.block_len());
        assert!(is_whole(columns.start) && is_whole(columns.end) && columns.end <= self.columns);
        let importance = self.importance.map(|all| &all[columns.clone()]);
        Self { first_column: self.first_column + columns.start, columns: columns.len(), importance, ..self }
    }

    /// Narrows the view to a range of rows. With an `order`, row `i` of the result is row `order[i]` of that
    /// range.
    pub fn slice_rows(self, rows: Range<usize>, order: Option<&'a [usize]>) -> Self {
        assert!(self.order.is_none() && rows.end <= self.len);
        Self { first: self.first + rows.start, len: rows.len(), order, ..self }
    }

    /// Sets the importance of each column, which is used if the matrix is quantized to another type.
    pub fn with_importance(self, importance: Option<&'a [f32]>) -> Self {
        Self { importance, ..self }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.order.map_or(self.len, <[usize]>::len)
    }

    /// The stored row that a row of the view is.
    #[inline]
    fn stored_index(&self, row: usize) -> usize {
        self.first + self.order.map_or(row, |order| order[row])
    }

    /// The stored bytes of a panel's rows. `None` if it lacks some rows, or the matrix is not stored as rows.
    pub(super) fn rows_of_panel(&self, index: usize) -> Option<Rows<'a>> {
        let bytes = match self.data {
            Data::Rows(bytes) => bytes,
            Data::MappedRows(mapped, _) => mapped.as_slice(),
            Data::Panels(_) => return None,
        };
        if (index + 1) * PANEL > self.rows() {
            return None;
        }
        let stride = self.dtype.bytes_for(self.stored_columns);
        let start = self.dtype.bytes_for(self.first_column);
        let len = self.dtype.bytes_for(self.columns);
        Some(std::array::from_fn(|row| {
            &bytes[self.stored_index(index * PANEL + row) * stride + start..][..len]
        }))
    }

    /// The bytes of one row of the view, in its own type.
    fn stored_row<'s>(&'s self, row: usize, scratch: &'s mut Vec<u8>) -> &'s [u8] {
        let row = self.stored_index(row);
        let row_bytes = self.dtype.bytes_for(self.stored_columns);
        let whole = match self.data {
            Data::Rows(bytes) => &bytes[row * row_bytes..][..row_bytes],
            Data::MappedRows(mapped, _) => &mapped.as_slice()[row * row_bytes..][..row_bytes],
            Data::Panels(MappedBytes { map, bytes }) => {
                let panel_bytes = self.dtype.packed_bytes(PANEL, self.stored_columns);
                scratch.resize(row_bytes, 0);
                panels::unpack_row(
                    self.dtype,
                    &map[bytes.start + row / PANEL * panel_bytes..][..panel_bytes],
                    row % PANEL,
                    scratch,
                );
                &scratch[..]
            }
        };
        &whole[self.dtype.bytes_for(self.first_column)..][..self.dtype.bytes_for(self.columns)]
    }

    /// Dequantizes one row.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        self.dtype.decode(self.stored_row(row, &mut Vec::new()), values);
    }

    /// Dequantizes the whole view, row after row.
    pub fn to_floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns];
        for (row, values) in values.chunks_exact_mut(self.columns).enumerate() {
            self.read_row(row, values);
        }
        values
    }

    /// The bytes of one row in `dtype`, requantized if that is not the stored type.
    pub fn row_as<'s>(&'s self, isa: Isa, row: usize, dtype: DType, scratch: &'s mut RowScratch) -> &'s [u8] {
        if dtype == self.dtype {
            return self.stored_row(row, &mut scratch.bytes);
        }
        scratch.floats.resize(self.columns, 0.0);
        self.read_row(row, &mut scratch.floats);
        scratch.bytes.resize(dtype.bytes_for(self.columns), 0);
        dtype.encode_weighted(isa, &scratch.floats, self.importance, &mut scratch.bytes);
        &scratch.bytes
    }

    /// The view's stored panels, if it is made of whole panels of `dtype` that can be used in place.
    pub(super) fn panels_of(&self, dtype: DType) -> Option<MappedBytes> {
        let Data::Panels(MappedBytes { map, bytes }) = self.data else { return None };
        let start = bytes.start + dtype.packed_bytes(self.first, self.columns);
        let is_whole = self.order.is_none() && self.columns == self.stored_columns;
        (dtype == self.dtype && is_whole && self.first.is_multiple_of(PANEL)).then(|| MappedBytes {
            map: Arc::clone(map),
            bytes: start..start + dtype.packed_bytes(self.len, self.columns),
        })
    }

    /// A lasting copy of the view, if it came [from a file](Self::from_file) that has it in `dtype`.
    pub(super) fn mapped_rows(&self, dtype: DType) -> Option<MappedRows> {
        let Data::MappedRows(tensor, residency) = self.data else { return None };
        (dtype == self.dtype).then(|| MappedRows {
            residency,
            tensor: tensor.clone(),
            order: self.order.map(Vec::from),
            view: MatrixSource { data: Data::Rows(&[]), order: None, importance: None, ..*self },
        })
    }
}

/// A [`MatrixSource`] in a mapped file, which owns what that borrows.
pub(super) struct MappedRows {
    pub residency: Residency,
    tensor: MappedBytes,
    order: Option<Vec<usize>>,
    /// All but the data and the order.
    view: MatrixSource<'static>,
}

impl MappedRows {
    pub fn source(&self) -> MatrixSource<'_> {
        MatrixSource { data: Data::Rows(self.tensor.as_slice()), order: self.order.as_deref(), ..self.view }
    }

    /// The shortest range of the file that holds these rows of the view.
    pub fn span(&self, rows: Range<usize>) -> MappedBytes {
        let source = self.source();
        let stored = rows.map(|row| source.stored_index(row));
        let first = stored.clone().min().unwrap_or(0);
        let end = stored.max().map_or(0, |last| last + 1);
        let stride = source.dtype.bytes_for(source.stored_columns);
        let start = self.tensor.bytes.start;
        MappedBytes { map: Arc::clone(&self.tensor.map), bytes: start + first * stride..start + end * stride }
    }
}
