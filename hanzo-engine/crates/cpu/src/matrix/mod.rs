//! Weight matrices, repacked for the kernels, and their matmuls with activations.
//!
//! A file stores a matrix row after row, so a kernel that reads it directly ends each dot product with a sum
//! across lanes. Here, as in llama.cpp's repacked types, rows are interleaved, into *panels* of
//! sixteen:
//!
//! ```text
//!   stored:  row 0: w[0][0] w[0][1] …    row 1: w[1][0] w[1][1] …    …
//!   panel:   w[0..16][0]    w[0..16][1]    w[0..16][2]    …
//! ```
//!
//! One load then gives sixteen outputs their weights for the same input, which is broadcast to them. Each
//! lane is one output, and a panel is read once from start to end. The last panel is padded with rows of
//! zeros.
//!
//! | Module | Job |
//! |---|---|
//! | `source` | Reads rows of a stored matrix, converting their type if needed |
//! | `panels`, `layout` | Move rows into and out of panels; `layout` is the panel of a quantized type |
//! | `transpose` | The vector code that makes a panel of sixteen rows |
//! | `mapped` | Matrices that are still in their files, and their gradual repacking |
//! | `matmul` | The entry points, which split a matmul into tasks |
//! | `activations`, `integer` | Quantize activations to int8, and multiply quantized panels by them |
//! | `floats`, `fp8` | Multiply float and FP8 panels by float activations |

mod activations;
mod floats;
mod fp8;
mod integer;
mod layout;
mod mapped;
mod matmul;
mod panels;
mod source;
mod transpose;

use std::io;
use std::ops::Range;
use std::sync::Arc;

pub(crate) use mapped::RepackQueue;
use mapped::{MappedStack, PanelScratch};
pub use mapped::{Residency, memory_reserved_for_repacking};
use memmap2::Mmap;
pub use source::{MatrixSource, RowScratch};

use crate::buffer::Buffer;
use crate::microkernel::PANEL;
use crate::quant::Codebook;
use crate::rowwise::padded;
use crate::simd::{Simd, dispatch};
use crate::{Cpu, DType};

/// A weight matrix with one row for each output, ready for matmuls. It may be a *stack* of matrices of one
/// shape, one for each expert.
pub struct Matrix {
    dtype: DType,
    codebook: Codebook,
    rows: usize,
    columns: usize,
    panel_bytes: usize,
    storage: Storage,
    /// A vector of biases for each panel of each matrix, or nothing.
    bias: Vec<[f32; PANEL]>,
}

enum Storage {
    /// The panels of all the stack's matrices, one after another, in our own memory.
    Packed(Buffer),
    /// The panels of each matrix, in a file that stores them as panels.
    InPlace(Vec<MappedBytes>),
    /// The rows of each matrix, in a file, and the panels that have been repacked from them so far.
    Mapped(Arc<MappedStack>),
}

/// A range of a memory-mapped file. The operating system decides how much of it is in memory.
#[derive(Clone)]
pub struct MappedBytes {
    /// The mapping.
    pub map: Arc<Mmap>,
    /// The range within the mapping.
    pub bytes: Range<usize>,
}

impl MappedBytes {
    #[inline]
    fn as_slice(&self) -> &[u8] {
        &self.map[self.bytes.clone()]
    }
}

impl Cpu {
    /// Like [`pack`](Self::pack), but leaves matrices that came [from a file](MatrixSource::from_file) in it, as
    /// their [`Residency`] says, unless they must be converted.
    pub fn load(&self, stack: &[MatrixSource], dtype: DType) -> io::Result<Matrix> {
        let rows = stack[0].rows();
        let columns = stack[0].columns;
        assert!(stack.iter().all(|source| (source.rows(), source.columns) == (rows, columns)));
        let mapped: Option<Vec<_>> =
            stack.iter().map(|source| source.mapped_rows(dtype.packed_dtype(columns))).collect();
        let Some(matrices) = mapped.filter(|_| rows > 0) else { return self.pack(stack, dtype) };
        let residency = matrices[0].residency;
        let mapped = Arc::new(MappedStack::new(self.isa, matrices, residency)?);
        if residency == Residency::RepackedLater {
            self.repack_queue.push(Arc::clone(&mapped));
        }
        Ok(Matrix::new(stack[0].dtype, rows, columns, Storage::Mapped(mapped)))
    }

    /// Repacks one or more stored matrices of one shape into panels, converting them to `dtype` if needed.
    ///
    /// If a file already holds them as panels of that type, they are used in place.
    pub fn pack(&self, stack: &[MatrixSource], dtype: DType) -> io::Result<Matrix> {
        let rows = stack[0].rows();
        let columns = stack[0].columns;
        assert!(stack.iter().all(|source| (source.rows(), source.columns) == (rows, columns)));
        let dtype = dtype.packed_dtype(columns);
        let panels_per_matrix = rows.div_ceil(PANEL);
        if let Some(mapped) = stack.iter().map(|source| source.panels_of(dtype)).collect() {
            return Ok(Matrix::new(dtype, rows, columns, Storage::InPlace(mapped)));
        }
        let mut packed = Buffer::with_huge_pages(stack.len() * dtype.packed_bytes(rows, columns))?;
        self.pool.for_chunks(
            packed.as_mut_slice::<u8>(),
            dtype.packed_bytes(PANEL, columns),
            |index, panel| {
                panels::pack(
                    self.isa,
                    stack[index / panels_per_matrix],
                    index % panels_per_matrix,
                    dtype,
                    panel,
                );
            },
        );
        Ok(Matrix::new(dtype, rows, columns, Storage::Packed(packed)))
    }

    /// Prefetches a range of bytes into the processor's cache, counting as if the matrices' panels were
    /// concatenated. None of the matrices may be a stack.
    pub fn prefetch_weights(&self, matrices: &[Matrix], Range { mut start, mut end }: Range<usize>) {
        const LINE: usize = 64;
        for panels in matrices.iter().map(Matrix::bytes) {
            let part = &panels[start.min(panels.len())..end.min(panels.len())];
            dispatch!(self.isa, |s| for line in part.chunks(LINE) {
                s.prefetch(line.as_ptr());
            });
            [start, end] = [start, end].map(|at| at.saturating_sub(panels.len()));
        }
    }

    /// Converts a stored matrix to `dtype`, row after row, as a file would store it.
    pub fn convert(&self, source: MatrixSource, dtype: DType) -> Vec<u8> {
        let row_bytes = dtype.bytes_for(source.columns);
        let mut bytes = vec![0; source.rows() * row_bytes];
        self.pool.for_chunks(&mut bytes, PANEL * row_bytes, |index, rows| {
            let mut scratch = RowScratch::default();
            for (row, bytes) in (index * PANEL..).zip(rows.chunks_exact_mut(row_bytes)) {
                bytes.copy_from_slice(source.row_as(self.isa, row, dtype, &mut scratch));
            }
        });
        bytes
    }
}

impl Matrix {
    fn new(dtype: DType, rows: usize, columns: usize, storage: Storage) -> Self {
        let codebook = dtype.codebook();
        let panel_bytes = dtype.packed_bytes(PANEL, columns);
        Self { dtype, codebook, rows, columns, panel_bytes, storage, bias: Vec::new() }
    }

    /// The panels of a single matrix, as [`MatrixSource::from_panels`] takes them. Of one that
    /// [`Cpu::load`] left in its file, they are only those that have been repacked.
    pub fn bytes(&self) -> &[u8] {
        match &self.storage {
            Storage::Packed(packed) => packed.as_slice(),
            Storage::InPlace(stack) => stack[0].as_slice(),
            Storage::Mapped(stack) => stack.repacked(),
        }
    }

    /// Sets the bias that matmuls add to each output. For a stack, the matrices' biases follow each other.
    pub fn with_bias(self, bias: &[f32]) -> Self {
        assert!(bias.len().is_multiple_of(self.rows));
        let panels = bias.chunks(self.rows).flat_map(|of_matrix| of_matrix.chunks(PANEL));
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

    /// If this is an offloaded stack, has the system start to read these of its matrices from the disk.
    pub fn read_ahead(&self, experts: &[u32]) {
        if let Storage::Mapped(stack) = &self.storage {
            stack.read_ahead(experts);
        }
    }

    /// Dequantizes one row, as for an embedding lookup.
    pub fn read_row(&self, row: usize, values: &mut [f32]) {
        assert!(row < self.rows && values.len() == self.columns);
        let mut scratch = PanelScratch::default();
        panels::read_row(
            self.dtype,
            self.panels(0, row / PANEL..row / PANEL + 1, &mut scratch),
            row % PANEL,
            values,
        );
    }

    /// A range of the panels of one matrix of the stack. If they have to be packed first, that is done in
    /// `scratch`.
    #[inline]
    fn panels<'a>(&'a self, expert: usize, panels: Range<usize>, scratch: &'a mut PanelScratch) -> &'a [u8] {
        let len = panels.len() * self.panel_bytes;
        let first_in_stack = expert * self.rows.div_ceil(PANEL) + panels.start;
        match &self.storage {
            Storage::Packed(packed) => &packed.as_slice()[first_in_stack * self.panel_bytes..][..len],
            Storage::InPlace(stack) => &stack[expert].as_slice()[panels.start * self.panel_bytes..][..len],
            Storage::Mapped(stack) => stack.panels(first_in_stack..first_in_stack + panels.len(), scratch),
        }
    }
}
