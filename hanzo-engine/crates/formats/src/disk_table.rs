//! An embedding table that is too large for memory, and so stays in its files.
//!
//! The table is mapped and never copied or converted. A lookup reads only the pages of its own rows, and the system may
//! drop those again whenever it needs the room.

use std::ops::Range;

use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, MappedBytes};

use crate::StoredTensor;

/// The name of the type whose bytes are FP8 numbers, with one scale for the whole table.
const FP8: &str = "F8_E4M3";

/// Whether the tensor `name` is a part of such a table: its rows, its scale, or the constants of the hash that indexes it.
/// These tensors are used as their file has them, whatever the model's quantization is.
pub fn is_in_disk_table(name: &str) -> bool {
    name.split('.').any(|part| part == "ple_embedding")
}

pub struct DiskTable {
    shards: Vec<TableShard>,
    columns: usize,
    scale: f32,
}

/// Consecutive rows of a table, which are one tensor.
struct TableShard {
    rows: Range<usize>,
    row_bytes: usize,
    encoding: Encoding,
    mapped: MappedBytes,
}

enum Encoding {
    Blocks(DType),
    /// The value of each byte.
    Bytes(Box<[f32; 256]>),
}

impl DiskTable {
    /// Maps a table whose rows are those of `tensors`, in order. Each must have `columns`. No row is read.
    pub fn map(tensors: &[&StoredTensor], columns: usize, scale: f32) -> Result<Self> {
        let mut table = Self { shards: Vec::new(), columns, scale };
        for tensor in tensors {
            table.shards.push(TableShard::map(tensor, table.rows(), columns)?);
        }
        Ok(table)
    }

    pub fn rows(&self) -> usize {
        self.shards.last().map_or(0, |shard| shard.rows.end)
    }

    /// The values of `rows`, one row after another. Each must be below [`Self::rows`].
    pub fn gather(&self, rows: &[usize]) -> Vec<f32> {
        // Asking for every row before reading any lets the disk fetch them together, and not one page fault at a time.
        #[cfg(unix)]
        for &row in rows {
            let shard = self.shard_of(row);
            shard.advise(memmap2::Advice::WillNeed, shard.bytes_of(row));
        }
        let mut values = vec![0.0; rows.len() * self.columns];
        for (&row, row_values) in rows.iter().zip(values.chunks_exact_mut(self.columns)) {
            self.shard_of(row).read_row(row, row_values);
        }
        for value in &mut values {
            *value *= self.scale;
        }
        values
    }

    fn shard_of(&self, row: usize) -> &TableShard {
        &self.shards[self.shards.partition_point(|shard| shard.rows.end <= row)]
    }
}

impl TableShard {
    fn map(tensor: &StoredTensor, first_row: usize, columns: usize) -> Result<Self> {
        if !tensor.is_plain_row_major() || tensor.input_transform.is_some() {
            return Err(tensor
                .invalid("must be read from its file, so it cannot be rearranged or have a LoRA merged"));
        }
        let (encoding, row_bytes) = match tensor.byte_value_table() {
            Some(values) if tensor.type_name() == FP8 => (Encoding::Bytes(Box::new(values)), columns),
            _ => {
                let dtype = tensor.supported_dtype()?;
                (Encoding::Blocks(dtype), dtype.bytes_for(columns))
            }
        };
        let row_count = tensor.element_count() / columns;
        let mapped = tensor.map_raw_in_place(row_count * row_bytes)?;
        let shard = Self { rows: first_row..first_row + row_count, row_bytes, encoding, mapped };
        // By default a page fault reads far around its page, and the rows that are wanted are scattered.
        #[cfg(unix)]
        shard.advise(memmap2::Advice::Random, shard.mapped.bytes.clone());
        Ok(shard)
    }

    /// Where a row of the whole table is in the file.
    fn bytes_of(&self, row: usize) -> Range<usize> {
        let start = self.mapped.bytes.start + (row - self.rows.start) * self.row_bytes;
        start..start + self.row_bytes
    }

    fn read_row(&self, row: usize, values: &mut [f32]) {
        let bytes = &self.mapped.map[self.bytes_of(row)];
        match &self.encoding {
            Encoding::Blocks(dtype) => dtype.decode(bytes, values),
            Encoding::Bytes(byte_values) => {
                for (value, &byte) in values.iter_mut().zip(bytes) {
                    *value = byte_values[usize::from(byte)];
                }
            }
        }
    }

    #[cfg(unix)]
    fn advise(&self, advice: memmap2::Advice, bytes: Range<usize>) {
        // Advice changes only the speed, so a system that refuses it can still run the model.
        let _ = self.mapped.map.advise_range(advice, bytes.start, bytes.len());
    }
}
