//! A cache that has any number of rows for each KV block: fewer than one for a position if it keeps a summary of several,
//! or more than one.
//!
//! The rows are packed into a [`LatentCache`], whose own blocks then differ from the scheduler's. Row `i` of the
//! scheduler's block `b` is row `b × rows_per_block + i` there.

use std::ops::Range;

use hanzo_engine_backend::{Backend, CacheStore, LatentCache};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::CacheType;
use hanzo_engine_types::KV_BLOCK_SIZE;

#[derive(Clone, Copy, Debug)]
pub struct RowCacheSpec {
    pub width: usize,
    pub rows_per_block: usize,
    /// With a window, only the rows of that many of the latest positions are read.
    pub window: Option<usize>,
    /// Whether the rows are F32, whichever type the model's other caches have.
    pub is_f32: bool,
}

pub(crate) struct RowCache {
    pub rows: Box<dyn LatentCache>,
    rows_per_block: usize,
    /// Whether its blocks are numbered by the pool of sliding-window blocks.
    pub uses_window_pool: bool,
}

/// The part of one of the scheduler's blocks that lies in one block of the packed rows.
struct Piece {
    packed_block: u32,
    bytes: Range<usize>,
}

impl RowCache {
    pub fn new(
        backend: &dyn Backend,
        spec: RowCacheSpec,
        cache_type: CacheType,
        use_window_pool: bool,
    ) -> Self {
        let cache_type = if spec.is_f32 { CacheType::F32 } else { cache_type };
        Self {
            rows: backend.new_latent_cache(cache_type, spec.width),
            rows_per_block: spec.rows_per_block,
            uses_window_pool: use_window_pool && spec.window.is_some(),
        }
    }

    fn row_bytes(&self) -> usize {
        self.rows.entry_bytes() / KV_BLOCK_SIZE
    }

    /// How many blocks of packed rows hold `count` of the scheduler's.
    fn packed_blocks(&self, count: usize) -> usize {
        count.saturating_mul(self.rows_per_block).div_ceil(KV_BLOCK_SIZE)
    }

    /// Where the rows of the scheduler's `block` are, in order.
    fn pieces(&self, block: u32) -> Vec<Piece> {
        let mut row = block as usize * self.rows_per_block;
        let end = row + self.rows_per_block;
        let mut pieces = Vec::new();
        while row < end {
            let offset = row % KV_BLOCK_SIZE;
            let len = (KV_BLOCK_SIZE - offset).min(end - row);
            let bytes = offset * self.row_bytes()..(offset + len) * self.row_bytes();
            pieces.push(Piece { packed_block: (row / KV_BLOCK_SIZE) as u32, bytes });
            row += len;
        }
        pieces
    }

    fn read_packed_block(&mut self, packed_block: u32) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.rows.entry_bytes()];
        self.rows.read_entry(packed_block, &mut bytes)?;
        Ok(bytes)
    }
}

impl CacheStore for RowCache {
    fn entry_bytes(&self) -> usize {
        self.rows_per_block * self.row_bytes()
    }

    fn max_entries(&self) -> usize {
        // Rows are numbered with 32 bits.
        let max_rows = self.rows.max_entries().saturating_mul(KV_BLOCK_SIZE).min(u32::MAX as usize);
        max_rows / self.rows_per_block
    }

    fn grow(&mut self, count: usize, limit: usize) -> Result<bool> {
        self.rows.grow(self.packed_blocks(count), self.packed_blocks(limit))
    }

    fn read_entry(&mut self, index: u32, bytes: &mut [u8]) -> Result<()> {
        let mut offset = 0;
        for piece in self.pieces(index) {
            let packed = self.read_packed_block(piece.packed_block)?;
            let source = &packed[piece.bytes];
            bytes[offset..][..source.len()].copy_from_slice(source);
            offset += source.len();
        }
        Ok(())
    }

    fn write_entry(&mut self, index: u32, bytes: &[u8]) -> Result<()> {
        let mut offset = 0;
        for piece in self.pieces(index) {
            let len = piece.bytes.len();
            let mut packed = self.read_packed_block(piece.packed_block)?;
            packed[piece.bytes].copy_from_slice(&bytes[offset..][..len]);
            self.rows.write_entry(piece.packed_block, &packed)?;
            offset += len;
        }
        Ok(())
    }
}
