//! Moves rows into panels and out of them.
//!
//! A float panel is `[column][16 rows]`, with BF16 in pairs of columns. A quantized panel is a sequence of
//! blocks, each arranged as [`Layout`] says.

use std::array::from_fn;

use super::layout::{Layout, Unit};
use super::transpose::{self, Rows};
use super::{MatrixSource, RowScratch};
use crate::DType;
use crate::microkernel::{Element, PANEL};
use crate::quant::{BlockFormat, Iq4Xs, QuantBlock, with_format};
use crate::simd::{Isa, select};

impl DType {
    /// The type that the panels of a matrix of this type have. BF16 is packed in pairs of columns, so with an
    /// odd number of columns it becomes F32.
    pub fn packed_dtype(self, columns: usize) -> Self {
        assert!(columns.is_multiple_of(self.block_len()));
        if self == Self::BF16 && columns % 2 == 1 { Self::F32 } else { self }
    }

    /// The size of a matrix's panels.
    pub fn packed_bytes(self, rows: usize, columns: usize) -> usize {
        let block =
            with_format!(self, |Q| Layout::<Q>::UNITS * size_of::<Unit>(), |_E| self.bytes_for(PANEL));
        rows.div_ceil(PANEL).saturating_mul(columns / self.block_len()).saturating_mul(block)
    }

    /// Whether stored rows become panels about as fast as they are read. The others are first transcoded, a
    /// weight at a time.
    pub fn is_quick_to_pack(self) -> bool {
        !self.is_transcoded() || self == Self::IQ4_XS
    }
}

/// Fills `panel` with panel number `index` of `source`, in `dtype`.
pub(super) fn pack(isa: Isa, source: MatrixSource, index: usize, dtype: DType, panel: &mut [u8]) {
    if dtype == source.dtype
        && dtype.is_quick_to_pack()
        && let Some(rows) = source.rows_of_panel(index)
    {
        let next = source.rows_of_panel(index + 1).unwrap_or(rows);
        return transpose_rows(isa, dtype, &rows, &next, panel);
    }
    let converted = convert_rows(isa, source, index, dtype);
    let row_bytes = converted.len() / PANEL;
    let rows = from_fn(|row| &converted[row * row_bytes..][..row_bytes]);
    transpose_rows(isa, dtype, &rows, &rows, panel);
}

/// The rows of a panel as [`transpose_rows`] takes them, with zeros for any that the matrix lacks.
fn convert_rows(isa: Isa, source: MatrixSource, index: usize, dtype: DType) -> Vec<u8> {
    let row_bytes = if dtype.is_quick_to_pack() {
        dtype.bytes_for(source.columns)
    } else {
        source.columns / dtype.block_len() * with_format!(dtype, |Q| Q::SCHEME.bytes, |_E| unreachable!())
    };
    let mut converted = vec![0; PANEL * row_bytes];
    let mut scratch = RowScratch::default();
    for (row, output) in (index * PANEL..source.rows()).zip(converted.chunks_exact_mut(row_bytes)) {
        let bytes = source.row_as(isa, row, dtype, &mut scratch);
        if dtype.is_quick_to_pack() {
            output.copy_from_slice(bytes);
        } else {
            with_format!(dtype, |Q| transcode::<Q>(dtype, bytes, output), |_E| unreachable!());
        }
    }
    converted
}

/// Rewrites the stored blocks of a transcoded type as `Q`'s scheme says.
fn transcode<Q: BlockFormat>(dtype: DType, bytes: &[u8], output: &mut [u8]) {
    if const { Q::SCHEME.has_codebook() } {
        let mut block = QuantBlock::new();
        for (bytes, output) in
            bytes.chunks_exact(dtype.block_bytes()).zip(output.chunks_exact_mut(Q::SCHEME.bytes))
        {
            block.read_as::<Q>(dtype, bytes);
            block.write::<Q>(output);
        }
    }
}

/// The rows are as stored if the type [is quick to pack](DType::is_quick_to_pack), and otherwise transcoded.
fn transpose_rows(isa: Isa, dtype: DType, rows: &Rows, next: &Rows, panel: &mut [u8]) {
    select!(isa, |s| if dtype == DType::IQ4_XS {
        transpose::blocks::<_, Iq4Xs>(s, rows, next, panel)
    } else {
        with_format!(dtype, |Q| transpose::blocks::<_, Q>(s, rows, next, panel), |E| {
            transpose::floats(s, size_of::<E>(), rows, next, panel)
        })
    });
}

/// The blocks of one row of a panel.
fn blocks<Q: BlockFormat>(panel: &[u8], row: usize) -> impl Iterator<Item = QuantBlock> {
    bytemuck::cast_slice(panel)
        .chunks_exact(Layout::<Q>::UNITS)
        .map(move |packed| Layout::<Q>::get(packed, row))
}

/// Recovers the stored bytes that a row was packed from. The type must not be transcoded.
pub(super) fn unpack_row(dtype: DType, panel: &[u8], row: usize, bytes: &mut [u8]) {
    with_format!(dtype, |Q| unpack_blocks::<Q>(dtype, panel, row, bytes), |E| unpack_floats::<E>(
        panel, row, bytes
    ));
}

fn unpack_blocks<Q: BlockFormat>(dtype: DType, panel: &[u8], row: usize, bytes: &mut [u8]) {
    for (block, bytes) in blocks::<Q>(panel, row).zip(bytes.chunks_exact_mut(Q::SCHEME.bytes)) {
        dtype.write_block(&block, bytes);
    }
}

fn unpack_floats<E: Element>(panel: &[u8], row: usize, bytes: &mut [u8]) {
    let size = size_of::<E>();
    for (column, bytes) in panel.chunks_exact(PANEL * size).zip(bytes.chunks_exact_mut(size)) {
        bytes.copy_from_slice(&column[row * size..][..size]);
    }
}

/// Dequantizes one row of a panel.
pub(super) fn read_row(dtype: DType, panel: &[u8], row: usize, values: &mut [f32]) {
    let codebook = dtype.codebook();
    with_format!(
        dtype,
        |Q| for (block, values) in blocks::<Q>(panel, row).zip(values.chunks_exact_mut(Q::SCHEME.block)) {
            block.expand::<Q>(codebook, values);
        },
        |_E| {
            let mut bytes = vec![0; dtype.bytes_for(values.len())];
            unpack_row(dtype, panel, row, &mut bytes);
            dtype.decode(&bytes, values);
        }
    );
}
