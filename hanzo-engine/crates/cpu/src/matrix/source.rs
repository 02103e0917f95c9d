//! A stored matrix, or some of its rows, to be read in any type.

use std::ops::Range;
use std::sync::Arc;

use super::{MappedBytes, panels};
use crate::DType;
use crate::float::PANEL;
use crate::simd::Isa;

/// A matrix as a file stores it.
#[derive(Clone, Copy)]
pub struct MatrixSource<'a> {
    /// How the rows are encoded.
    pub dtype: DType,
    /// The length of a row.
    pub columns: usize,
    data: Data<'a>,
    /// The stored rows that it takes from.
    first: usize,
    len: usize,
    /// The length of a stored row, and where in it the columns start.
    stored_columns: usize,
    first_column: usize,
    order: Option<&'a [usize]>,
    importance: Option<&'a [f32]>,
}

#[derive(Clone, Copy)]
enum Data<'a> {
    Rows(&'a [u8]),
    Panels(&'a MappedBytes),
}

/// Room in which to convert a row.
#[derive(Default)]
pub struct RowScratch {
    floats: Vec<f32>,
    bytes: Vec<u8>,
}

impl<'a> MatrixSource<'a> {
    /// One that is stored row after row.
    pub fn new(dtype: DType, columns: usize, bytes: &'a [u8]) -> Self {
        Self::whole(dtype, bytes.len() / dtype.bytes_for(columns), columns, Data::Rows(bytes))
    }

    fn whole(dtype: DType, len: usize, columns: usize, data: Data<'a>) -> Self {
        let (stored_columns, first_column) = (columns, 0);
        Self {
            dtype,
            columns,
            data,
            first: 0,
            len,
            stored_columns,
            first_column,
            order: None,
            importance: None,
        }
    }

    /// The same, of floats.
    pub fn from_floats(columns: usize, values: &'a [f32]) -> Self {
        Self::new(DType::F32, columns, bytemuck::cast_slice(values))
    }

    /// One that is stored as the kernels want it. Its type must not be transcoded.
    pub fn from_panels(dtype: DType, rows: usize, columns: usize, panels: &'a MappedBytes) -> Self {
        assert!(!dtype.is_transcoded() && panels.bytes.len() == dtype.packed_bytes(rows, columns));
        Self::whole(dtype, rows, columns, Data::Panels(panels))
    }

    /// Some consecutive columns, which are whole blocks.
    pub fn slice_columns(self, columns: Range<usize>) -> Self {
        let is_whole = |edge: usize| edge.is_multiple_of(self.dtype.block_len());
        assert!(is_whole(columns.start) && is_whole(columns.end) && columns.end <= self.columns);
        let importance = self.importance.map(|all| &all[columns.clone()]);
        Self { first_column: self.first_column + columns.start, columns: columns.len(), importance, ..self }
    }

    /// Some consecutive rows. With an `order`, it takes only the ones among them that this numbers.
    pub fn slice_rows(self, rows: Range<usize>, order: Option<&'a [usize]>) -> Self {
        assert!(self.order.is_none() && rows.end <= self.len);
        Self { first: self.first + rows.start, len: rows.len(), order, ..self }
    }

    /// Says how much the error in each column counts, if it is quantized.
    pub fn with_importance(self, importance: Option<&'a [f32]>) -> Self {
        Self { importance, ..self }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.order.map_or(self.len, <[usize]>::len)
    }

    fn stored_row<'s>(&'s self, row: usize, scratch: &'s mut Vec<u8>) -> &'s [u8] {
        let (row, len) = (
            self.first + self.order.map_or(row, |order| order[row]),
            self.dtype.bytes_for(self.stored_columns),
        );
        let whole = match self.data {
            Data::Rows(bytes) => &bytes[row * len..][..len],
            Data::Panels(MappedBytes { map, bytes }) => {
                let panel = self.dtype.packed_bytes(PANEL, self.stored_columns);
                scratch.resize(len, 0);
                panels::unpack_row(
                    self.dtype,
                    &map[bytes.start + row / PANEL * panel..][..panel],
                    row % PANEL,
                    scratch,
                );
                &scratch[..]
            }
        };
        &whole[self.dtype.bytes_for(self.first_column)..][..self.dtype.bytes_for(self.columns)]
    }

    /// Expands one row to floats.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        self.dtype.decode(self.stored_row(row, &mut Vec::new()), values);
    }

    /// All its values, row after row.
    pub fn to_floats(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.columns];
        values
            .chunks_exact_mut(self.columns)
            .enumerate()
            .for_each(|(row, values)| self.read_row(row, values));
        values
    }

    /// The bytes of one row in `dtype`.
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

    /// Its panels, if they can be used as they are.
    pub(super) fn panels_of(&self, dtype: DType) -> Option<MappedBytes> {
        let Data::Panels(MappedBytes { map, bytes }) = self.data else { return None };
        let start = bytes.start + dtype.packed_bytes(self.first, self.columns);
        let is_whole = self.order.is_none() && self.columns == self.stored_columns;
        (dtype == self.dtype && is_whole && self.first.is_multiple_of(PANEL)).then(|| MappedBytes {
            map: Arc::clone(map),
            bytes: start..start + dtype.packed_bytes(self.len, self.columns),
        })
    }
}
