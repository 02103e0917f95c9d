//! Weight matrices, repacked for the kernels, and their product with activations.
//!
//! Rows are interleaved in panels of sixteen, so that each vector lane is one output and nothing is
//! summed across lanes.

mod activations;
mod floats;
mod fp8;
mod integer;
mod layout;
mod panels;
mod product;
mod source;

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;
pub use source::{MatrixSource, RowScratch};

use crate::buffer::Buffer;
use crate::float::PANEL;
use crate::quant::Codebook;
use crate::rowwise::padded;
use crate::simd::{Isa, Simd, dispatch};
use crate::{Cpu, DType};

/// A weight matrix with one row for each output, or a stack of them, of one shape.
pub struct Matrix {
    dtype: DType,
    table: Codebook,
    rows: usize,
    columns: usize,
    panel_bytes: usize,
    storage: Storage,
    /// For each panel, or empty.
    bias: Vec<[f32; PANEL]>,
}

enum Storage {
    Packed(Buffer),
    /// The panels of each matrix, where a file has them.
    InPlace(Vec<MappedBytes>),
    /// Each panel is packed whenever it is needed, which gives the same bits.
    Mapped(Isa, Vec<MappedBytes>),
}

/// A matrix that stays where it is stored, so that the system decides how much of it is in memory.
#[derive(Clone)]
pub struct MappedBytes {
    /// Part of a file.
    pub map: Arc<Mmap>,
    /// Where it is in that.
    pub bytes: Range<usize>,
}

impl Cpu {
    /// Repacks a stack of stored matrices, converting them to `dtype` if that is not their type already.
    ///
    /// If they are stored as such panels, they are used where they are.
    pub fn pack(&self, stack: &[MatrixSource], dtype: DType) -> io::Result<Matrix> {
        let (rows, columns) = (stack[0].rows(), stack[0].columns);
        assert!(stack.iter().all(|source| (source.rows(), source.columns) == (rows, columns)));
        let (dtype, count) = (dtype.packed_dtype(columns), rows.div_ceil(PANEL));
        if let Some(mapped) = stack.iter().map(|source| source.panels_of(dtype)).collect() {
            return Ok(Matrix::new(dtype, rows, columns, Storage::InPlace(mapped)));
        }
        let mut packed = Buffer::with_huge_pages(stack.len() * dtype.packed_bytes(rows, columns))?;
        self.pool.for_chunks(
            packed.as_mut_slice::<u8>(),
            dtype.packed_bytes(PANEL, columns),
            |index, panel| {
                panels::pack(self.isa, stack[index / count], index % count, dtype, panel);
            },
        );
        Ok(Matrix::new(dtype, rows, columns, Storage::Packed(packed)))
    }

    /// A stack that takes no memory of its own, and is several times slower.
    pub fn mapped_matrix(&self, stack: Vec<MappedBytes>, dtype: DType, columns: usize) -> Matrix {
        assert_eq!(dtype.packed_dtype(columns), dtype);
        Matrix::new(
            dtype,
            stack[0].bytes.len() / dtype.bytes_for(columns),
            columns,
            Storage::Mapped(self.isa, stack),
        )
    }

    /// Brings part of some single matrices into the cache. Their bytes count as if they followed each other.
    pub fn prefetch_weights(&self, matrices: &[Matrix], Range { mut start, mut end }: Range<usize>) {
        const LINE: usize = 64;
        for all in matrices.iter().map(Matrix::bytes) {
            let part = &all[start.min(all.len())..end.min(all.len())];
            dispatch!(self.isa, |s| for line in part.chunks(LINE) {
                s.prefetch(line.as_ptr());
            });
            [start, end] = [start, end].map(|at| at.saturating_sub(all.len()));
        }
    }

    /// A matrix in `dtype`, row after row.
    pub fn convert(&self, source: MatrixSource, dtype: DType) -> Vec<u8> {
        let len = dtype.bytes_for(source.columns);
        let mut bytes = vec![0; source.rows() * len];
        self.pool.for_chunks(&mut bytes, PANEL * len, |index, rows| {
            let mut scratch = RowScratch::default();
            for (row, bytes) in (index * PANEL..).zip(rows.chunks_exact_mut(len)) {
                bytes.copy_from_slice(source.row_as(self.isa, row, dtype, &mut scratch));
            }
        });
        bytes
    }
}

impl Matrix {
    fn new(dtype: DType, rows: usize, columns: usize, storage: Storage) -> Self {
        let (table, panel_bytes) = (dtype.codebook(), dtype.packed_bytes(PANEL, columns));
        Self { dtype, table, rows, columns, panel_bytes, storage, bias: Vec::new() }
    }

    /// The panels of a single matrix, as [`MatrixSource::in_panels`] takes them. It must have come from [`Cpu::pack`].
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Packed(packed) => packed.as_slice(),
            Storage::InPlace(stack) => &stack[0].map[stack[0].bytes.clone()],
            Storage::Mapped(..) => unreachable!("it has no panels"),
        }
    }

    /// Adds a value to each output of its products. A stack's values follow each other.
    pub fn with_bias(self, bias: &[f32]) -> Self {
        assert!(bias.len().is_multiple_of(self.rows));
        let panels = bias.chunks(self.rows).flat_map(|layer| layer.chunks(PANEL));
        Self { bias: panels.map(|panel| padded(panel, 0.0)).collect(), ..self }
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
        let mut scratch = Vec::new();
        panels::read_row(
            self.dtype,
            self.panels(0, row / PANEL..row / PANEL + 1, &mut scratch),
            row % PANEL,
            values,
        );
    }

    /// Some panels of one matrix of the stack.
    #[inline]
    fn panels<'a>(&'a self, layer: usize, panels: Range<usize>, scratch: &'a mut Vec<u32>) -> &'a [u8] {
        let (dtype, columns, len) = (self.dtype, self.columns, panels.len() * self.panel_bytes);
        match &self.storage {
            Storage::Packed(packed) => &packed.as_slice()
                [(layer * self.rows.div_ceil(PANEL) + panels.start) * self.panel_bytes..][..len],
            Storage::InPlace(stack) => {
                &stack[layer].map[stack[layer].bytes.start + panels.start * self.panel_bytes..][..len]
            }
            Storage::Mapped(isa, stack) => {
                let source = MatrixSource::new(dtype, columns, &stack[layer].map[stack[layer].bytes.clone()]);
                scratch.resize(len / size_of::<u32>(), 0);
                let packed = bytemuck::cast_slice_mut::<_, u8>(scratch);
                for (index, panel) in panels.zip(packed.chunks_exact_mut(self.panel_bytes)) {
                    panels::pack(*isa, source, index, dtype, panel);
                }
                packed
            }
        }
    }
}
