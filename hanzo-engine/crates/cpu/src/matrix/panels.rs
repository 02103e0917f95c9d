//! Moves rows into panels and out of them.
//!
//! A float panel is `[column][16 rows]`, with BF16 in pairs of columns. A quantized panel is a sequence of
//! blocks, each arranged as [`Layout`] says.

use super::layout::{Layout, Unit};
use super::{MatrixSource, RowScratch};
use crate::DType;
use crate::microkernel::{Element, PANEL};
use crate::quant::{BlockFormat, QuantBlock, with_format};
use crate::simd::{Isa, dispatch};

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
}

/// Fills `panel` with panel number `index` of `source`, in `dtype`.
pub(super) fn pack(isa: Isa, source: MatrixSource, index: usize, dtype: DType, panel: &mut [u8]) {
    let mut scratch = RowScratch::default();
    for row in index * PANEL..source.rows().min((index + 1) * PANEL) {
        let bytes = source.row_as(isa, row, dtype, &mut scratch);
        with_format!(dtype, |Q| pack_blocks::<Q>(isa, dtype, bytes, row % PANEL, panel), |E| {
            pack_floats::<E>(bytes, row % PANEL, panel)
        });
    }
}

fn pack_floats<E: Element>(bytes: &[u8], row: usize, panel: &mut [u8]) {
    let columns = bytemuck::cast_slice_mut::<_, [E; PANEL]>(panel);
    for (column, bytes) in columns.iter_mut().zip(bytes.chunks_exact(size_of::<E>())) {
        column[row] = bytemuck::pod_read_unaligned(bytes);
    }
}

fn pack_blocks<Q: BlockFormat>(isa: Isa, dtype: DType, bytes: &[u8], row: usize, panel: &mut [u8]) {
    let mut block = QuantBlock::new();
    let block_bytes = if Q::SCHEME.has_codebook() { dtype.block_bytes() } else { Q::SCHEME.bytes };
    let packed = bytemuck::cast_slice_mut(panel).chunks_exact_mut(Layout::<Q>::UNITS);
    dispatch!(isa, |_s| for (packed, bytes) in packed.zip(bytes.chunks_exact(block_bytes)) {
        block.read_as::<Q>(dtype, bytes);
        Layout::<Q>::put(&block, row, packed);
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
