//! Moves rows into panels and out of them.

use super::layout::{Layout, Unit};
use super::{MatrixSource, RowScratch};
use crate::DType;
use crate::float::{Element, PANEL};
use crate::quant::{QuantBlock, Quantized, with_format};
use crate::simd::{Isa, dispatch};

impl DType {
    /// The type that a matrix of this one is packed in. BF16 is kept in pairs of columns.
    pub fn packed_dtype(self, columns: usize) -> Self {
        assert!(columns.is_multiple_of(self.block_len()));
        if self == Self::BF16 && columns % 2 == 1 { Self::F32 } else { self }
    }

    /// The size of a matrix once it is packed.
    pub fn packed_bytes(self, rows: usize, columns: usize) -> usize {
        let block =
            with_format!(self, |Q| Layout::<Q>::UNITS * size_of::<Unit>(), |_E| self.bytes_for(PANEL));
        rows.div_ceil(PANEL).saturating_mul(columns / self.block_len()).saturating_mul(block)
    }
}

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

fn pack_blocks<Q: Quantized>(isa: Isa, dtype: DType, bytes: &[u8], row: usize, panel: &mut [u8]) {
    let (mut block, len) =
        (QuantBlock::new(), if Q::SCHEME.has_table() { dtype.block_bytes() } else { Q::SCHEME.bytes });
    let packed = bytemuck::cast_slice_mut(panel).chunks_exact_mut(Layout::<Q>::UNITS);
    dispatch!(isa, |_s| for (packed, bytes) in packed.zip(bytes.chunks_exact(len)) {
        block.read_as::<Q>(dtype, bytes);
        Layout::<Q>::put(&block, row, packed);
    });
}

fn blocks<Q: Quantized>(panel: &[u8], row: usize) -> impl Iterator<Item = QuantBlock> {
    bytemuck::cast_slice(panel)
        .chunks_exact(Layout::<Q>::UNITS)
        .map(move |packed| Layout::<Q>::get(packed, row))
}

/// Gives back the bytes that a row was packed from. Its type must not be transcoded.
pub(super) fn unpack_row(dtype: DType, panel: &[u8], row: usize, bytes: &mut [u8]) {
    with_format!(
        dtype,
        |Q| blocks::<Q>(panel, row)
            .zip(bytes.chunks_exact_mut(Q::SCHEME.bytes))
            .for_each(|(block, bytes)| dtype.write_block(&block, bytes)),
        |E| for (column, bytes) in
            panel.chunks_exact(PANEL * size_of::<E>()).zip(bytes.chunks_exact_mut(size_of::<E>()))
        {
            bytes.copy_from_slice(&column[row * size_of::<E>()..][..size_of::<E>()]);
        }
    );
}

pub(super) fn read_row(dtype: DType, panel: &[u8], row: usize, values: &mut [f32]) {
    let table = dtype.codebook();
    with_format!(
        dtype,
        |Q| blocks::<Q>(panel, row)
            .zip(values.chunks_exact_mut(Q::SCHEME.block))
            .for_each(|(block, values)| block.expand::<Q>(table, values)),
        |_E| {
            let mut bytes = vec![0; dtype.bytes_for(values.len())];
            unpack_row(dtype, panel, row, &mut bytes);
            dtype.decode(&bytes, values);
        }
    );
}
