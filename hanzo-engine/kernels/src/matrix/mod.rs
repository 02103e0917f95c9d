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
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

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
    /// For each row of the matrix, its position in `bytes`, which may have others too. `None` takes all, in order.
    pub row_order: Option<&'a [usize]>,
}

impl<'a> Source<'a> {
    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.row_order.map_or(self.bytes.len() / self.dtype.bytes_for(self.columns), <[usize]>::len)
    }

    /// The bytes of one row.
    pub fn row(&self, row: usize) -> &'a [u8] {
        let len = self.dtype.bytes_for(self.columns);
        &self.bytes[self.row_order.map_or(row, |order| order[row]) * len..][..len]
    }
}

/// A weight matrix with one row for each output, or a stack of them, of one shape.
pub struct Matrix {
    dtype: DType,
    rows: usize,
    columns: usize,
    panel_bytes: usize,
    storage: Storage,
    /// For each panel, or empty.
    bias: Vec<[f32; PANEL]>,
}

enum Storage {
    Packed(Buffer),
    /// Each panel is packed whenever it is needed, which gives the same bits.
    Mapped(Isa, Vec<Mapped>),
}

/// A matrix that stays where it is stored, so that the system decides how much of it is in memory.
#[derive(Clone)]
pub struct Mapped {
    /// Part of a file.
    pub map: Arc<Mmap>,
    /// Where the rows are in it.
    pub bytes: Range<usize>,
}

impl Cpu {
    /// Repacks a stack of stored matrices, converting them to `dtype` if that is not their type already.
    pub fn pack(&self, stack: &[Source], dtype: DType) -> io::Result<Matrix> {
        let (rows, columns) = (stack[0].rows(), stack[0].columns);
        assert!(stack.iter().all(|source| (source.rows(), source.columns) == (rows, columns)));
        let (dtype, panels) = (packed_type(dtype, columns), rows.div_ceil(PANEL));
        let panel_bytes = panel_bytes(dtype, columns);
        let mut packed = Buffer::with_huge_pages(stack.len() * panels * panel_bytes)?;
        self.pool.for_chunks(packed.as_mut_slice::<u8>(), panel_bytes, |index, panel| {
            pack_panel(self.isa, stack[index / panels], index % panels, dtype, panel);
        });
        Ok(Matrix { dtype, rows, columns, panel_bytes, storage: Storage::Packed(packed), bias: Vec::new() })
    }

    /// A stack that takes no memory of its own, and is several times slower.
    pub fn leave_mapped(&self, stack: Vec<Mapped>, dtype: DType, columns: usize) -> Matrix {
        let (rows, panel_bytes) =
            (stack[0].bytes.len() / dtype.bytes_for(columns), panel_bytes(dtype, columns));
        assert_eq!(packed_type(dtype, columns), dtype);
        Matrix {
            dtype,
            rows,
            columns,
            panel_bytes,
            storage: Storage::Mapped(self.isa, stack),
            bias: Vec::new(),
        }
    }
}

impl Matrix {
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
        let (panel, row) = (self.panels(0, row / PANEL..row / PANEL + 1, &mut scratch), row % PANEL);
        with_format!(self.dtype, |Q| read_blocks::<Q>(panel, row, values), |E| {
            let stored: Vec<E> =
                bytemuck::cast_slice::<_, [E; PANEL]>(panel).iter().map(|column| column[row]).collect();
            self.dtype.decode(bytemuck::cast_slice(&stored), values);
        });
    }

    /// Some panels of one matrix of the stack.
    #[inline]
    fn panels<'a>(&'a self, layer: usize, panels: Range<usize>, scratch: &'a mut Vec<u32>) -> &'a [u8] {
        let (dtype, columns, len) = (self.dtype, self.columns, panels.len() * self.panel_bytes);
        match &self.storage {
            Storage::Packed(packed) => &packed.as_slice()
                [(layer * self.rows.div_ceil(PANEL) + panels.start) * self.panel_bytes..][..len],
            Storage::Mapped(isa, stack) => {
                let source = Source {
                    dtype,
                    columns,
                    bytes: &stack[layer].map[stack[layer].bytes.clone()],
                    row_order: None,
                };
                scratch.resize(len / size_of::<u32>(), 0);
                let packed = bytemuck::cast_slice_mut::<_, u8>(scratch);
                for (index, panel) in panels.zip(packed.chunks_exact_mut(self.panel_bytes)) {
                    pack_panel(*isa, source, index, dtype, panel);
                }
                packed
            }
        }
    }
}

/// BF16 is kept in pairs of columns.
fn packed_type(dtype: DType, columns: usize) -> DType {
    assert!(columns.is_multiple_of(dtype.block_len()));
    if dtype == DType::BF16 && columns % 2 == 1 { DType::F32 } else { dtype }
}

fn pack_panel(isa: Isa, source: Source, index: usize, dtype: DType, panel: &mut [u8]) {
    let (mut floats, mut converted) = (Vec::new(), Vec::new());
    for row in index * PANEL..source.rows().min((index + 1) * PANEL) {
        let mut bytes = source.row(row);
        if dtype != source.dtype {
            floats.resize(source.columns, 0.0);
            converted.resize(dtype.bytes_for(source.columns), 0);
            source.dtype.decode(bytes, &mut floats);
            dtype.encode(isa, &floats, &mut converted);
            bytes = &converted;
        }
        with_format!(dtype, |Q| pack_blocks::<Q>(isa, bytes, row % PANEL, panel), |E| {
            pack_floats::<E>(bytes, row % PANEL, panel)
        });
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
