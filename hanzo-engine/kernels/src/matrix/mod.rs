//! Weight matrices, repacked for the kernels, and their product with activations.
//!
//! Rows are interleaved in panels of sixteen, so that each vector lane is one output and nothing is
//! summed across lanes.

mod activations;
mod floats;
mod integer;
mod layout;
mod product;

use std::io;

use crate::buffer::Buffer;
use crate::float::{Element, PANEL};
use crate::quant::{Block, Quantized, with_format};
use crate::rowwise::padded;
use crate::simd::{Isa, dispatch};
use crate::{Cpu, DType};
use layout::{Layout, Unit};

/// A matrix as a file stores it: row after row.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    /// How the rows are encoded.
    pub dtype: DType,
    /// The length of a row.
    pub columns: usize,
    /// All the rows.
    pub bytes: &'a [u8],
    /// For each row of the matrix, its position in `bytes`. `None` keeps the stored order.
    pub row_order: Option<&'a [usize]>,
}

impl<'a> Source<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.bytes.len() / self.dtype.bytes_for(self.columns)
    }

    /// The bytes of one row.
    pub fn row(&self, row: usize) -> &'a [u8] {
        let len = self.dtype.bytes_for(self.columns);
        &self.bytes[self.row_order.map_or(row, |order| order[row]) * len..][..len]
    }
}

/// A weight matrix with one row for each output.
pub struct Matrix {
    dtype: DType,
    rows: usize,
    columns: usize,
    panels: Buffer,
    /// For each panel, or empty.
    bias: Vec<[f32; PANEL]>,
}

impl Cpu {
    /// Repacks a stored matrix, converting it to `dtype` if that is not its type already.
    pub fn pack(&self, source: Source, dtype: DType) -> io::Result<Matrix> {
        let (rows, columns) = (source.rows(), source.columns);
        assert!(rows > 0 && columns.is_multiple_of(dtype.block_len()));
        // BF16 is kept in pairs of columns.
        let dtype = if dtype == DType::BF16 && columns % 2 == 1 { DType::F32 } else { dtype };
        let panel_bytes = panel_bytes(dtype, columns);
        let mut panels = Buffer::with_huge_pages(rows.div_ceil(PANEL) * panel_bytes)?;
        self.pool.for_chunks(panels.as_mut_slice::<u8>(), panel_bytes, |index, panel| {
            let (mut floats, mut converted) = (Vec::new(), Vec::new());
            for row in index * PANEL..rows.min((index + 1) * PANEL) {
                let mut bytes = source.row(row);
                if dtype != source.dtype {
                    floats.resize(columns, 0.0);
                    converted.resize(dtype.bytes_for(columns), 0);
                    source.dtype.decode(bytes, &mut floats);
                    dtype.encode(self.isa, &floats, &mut converted);
                    bytes = &converted;
                }
                with_format!(dtype, |Q| pack_blocks::<Q>(self.isa, bytes, row % PANEL, panel), |E| {
                    pack_floats::<E>(bytes, row % PANEL, panel)
                });
            }
        });
        Ok(Matrix { dtype, rows, columns, panels, bias: Vec::new() })
    }
}

impl Matrix {
    /// Adds a value to each output of its products.
    pub fn with_bias(self, bias: &[f32]) -> Self {
        assert_eq!(bias.len(), self.rows);
        Self { bias: bias.chunks(PANEL).map(|panel| padded(panel, 0.0)).collect(), ..self }
    }

    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Expands one row to floats, as for an embedding.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.columns);
        let (panel, row) = (self.panel(row / PANEL), row % PANEL);
        with_format!(self.dtype, |Q| read_blocks::<Q>(panel, row, values), |E| {
            let stored: Vec<E> =
                bytemuck::cast_slice::<_, [E; PANEL]>(panel).iter().map(|column| column[row]).collect();
            self.dtype.decode(bytemuck::cast_slice(&stored), values);
        });
    }

    fn panel(&self, index: usize) -> &[u8] {
        let len = panel_bytes(self.dtype, self.columns);
        &self.panels.as_slice()[index * len..][..len]
    }
}

fn panel_bytes(dtype: DType, columns: usize) -> usize {
    with_format!(dtype, |Q| columns / Q::SCHEME.block * Layout::<Q>::UNITS * size_of::<Unit>(), |_E| dtype
        .bytes_for(columns * PANEL))
}

fn pack_floats<E: Element>(bytes: &[u8], row: usize, panel: &mut [u8]) {
    let columns = bytemuck::cast_slice_mut::<_, [E; PANEL]>(panel);
    for (column, bytes) in columns.iter_mut().zip(bytes.chunks_exact(size_of::<E>())) {
        column[row] = bytemuck::pod_read_unaligned(bytes);
    }
}

fn pack_blocks<Q: Quantized>(isa: Isa, bytes: &[u8], row: usize, panel: &mut [u8]) {
    let mut block = Block::new();
    let packed = bytemuck::cast_slice_mut(panel).chunks_exact_mut(Layout::<Q>::UNITS);
    dispatch!(isa, |_s| for (packed, bytes) in packed.zip(bytes.chunks_exact(Q::SCHEME.bytes)) {
        block.read::<Q>(bytes);
        Layout::<Q>::put(&block, row, packed);
    });
}

fn read_blocks<Q: Quantized>(panel: &[u8], row: usize, values: &mut [f32]) {
    let packed = bytemuck::cast_slice(panel).chunks_exact(Layout::<Q>::UNITS);
    for (packed, values) in packed.zip(values.chunks_exact_mut(Q::SCHEME.block)) {
        Layout::<Q>::get(packed, row).expand::<Q>(values);
    }
}
