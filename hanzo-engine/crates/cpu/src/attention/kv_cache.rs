//! The paged KV cache of one layer, and the kernel that writes to it.
//!
//! Memory is mapped in *slabs* of several blocks as the cache grows, so existing blocks never move. A slab is
//! `[kv_heads][blocks]`: one head's parts of consecutive blocks are adjacent, and attention, which reads one
//! head at a time, streams through them.

use std::io;

use bytemuck::cast_slice_mut;
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::elements::{BlockElement, CacheElement, CacheType, with_block_element, with_element};
use super::q4;
use crate::Cpu;
use crate::buffer::{Buffer, EntryStorage, SharedSlice};
use crate::microkernel::PANEL;
use crate::rowwise::{byte_scale, padded};
use crate::simd::{LANES, Simd, dispatch};

// The keys of a block are read as one panel of the float microkernel.
const _: () = assert!(KV_BLOCK_SIZE == PANEL);
/// About how much memory a cache maps at a time.
pub(super) const SLAB_BYTES: usize = 4 << 20;
/// Writing fewer keys' values than this is not worth a job of the pool. It is low because a key is spread over
/// many cache lines, which in decoding all miss.
const MIN_VALUES_FOR_POOL: usize = 1024;

/// The keys and values of one layer, in blocks of `KV_BLOCK_SIZE` positions.
///
/// In each block, a KV head has its keys as `[head_dim][position]`, then its values as
/// `[head_dim / 16][position][16]`. Both are panels for the float microkernel: a vector of keys has a lane
/// for each position, and a vector of values has a lane for each dimension. A scaled type ends with the
/// scales of the keys and then of the values, each as `[position]`. Q4 packs the same panels as
/// [its module](q4) describes.
pub struct PagedKvCache {
    pub(super) kind: CacheType,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    blocks_per_slab: usize,
    slabs: Vec<Buffer>,
}

impl PagedKvCache {
    /// A cache with no blocks yet.
    pub fn new(kind: CacheType, kv_heads: usize, head_dim: usize) -> Self {
        assert!(kv_heads > 0 && head_dim > 0);
        let mut cache = Self { kind, kv_heads, head_dim, blocks_per_slab: 0, slabs: Vec::new() };
        cache.blocks_per_slab = SLAB_BYTES.div_ceil(cache.entry_bytes());
        cache
    }

    /// Whether heads are padded to whole vectors and rotated before they are stored.
    pub(super) fn is_rotated(&self) -> bool {
        self.kind == CacheType::Q4
    }

    /// The vectors of one KV head in one block: keys, values, then any scales.
    #[inline(always)]
    pub(super) fn head_rows<E: BlockElement>(&self, block: u32, kv_head: usize) -> &[[E; PANEL]] {
        let (slab, index) = locate(self.blocks_per_slab, block, kv_head);
        let rows = E::rows_per_head(self.head_dim);
        &self.slabs[slab].as_slice()[index * rows..][..rows]
    }
}

impl EntryStorage for PagedKvCache {
    fn entry_bytes(&self) -> usize {
        self.kv_heads
            * with_block_element!(self.kind, |E| E::rows_per_head(self.head_dim) * size_of::<[E; PANEL]>())
    }

    fn grow(&mut self, blocks: usize) -> io::Result<()> {
        while self.slabs.len() * self.blocks_per_slab < blocks {
            self.slabs.push(Buffer::new(self.blocks_per_slab * self.entry_bytes())?);
        }
        Ok(())
    }

    fn for_each_part(&mut self, block: u32, mut visit: impl FnMut(&mut [u8])) {
        let len = self.entry_bytes() / self.kv_heads;
        for kv_head in 0..self.kv_heads {
            let (slab, index) = locate(self.blocks_per_slab, block, kv_head);
            visit(&mut self.slabs[slab].as_mut_slice()[index * len..][..len]);
        }
    }
}

impl Cpu {
    /// Stores the spans' new keys and values, each `[tokens, kv_heads, head_dim]`, in the blocks that their
    /// block tables name.
    pub fn write_kv_cache(
        &self,
        cache: &mut PagedKvCache,
        spans: &[AttentionSpan],
        keys: &[f32],
        values: &[f32],
    ) {
        let PagedKvCache { kind, kv_heads, head_dim, blocks_per_slab, .. } = *cache;
        let head_bytes = cache.entry_bytes() / kv_heads;
        let tokens = spans.iter().map(|span| span.len).sum::<usize>();
        let slabs: Vec<_> =
            cache.slabs.iter_mut().map(|slab| SharedSlice::new(slab.as_mut_slice::<u8>())).collect();
        let write_head = |kv_head: usize| {
            let mut q4_writer = None;
            let mut offset = kv_head * head_dim;
            for span in spans {
                for position in span.start..span.start + span.len {
                    let (slab, index) =
                        locate(blocks_per_slab, span.block_table[position / KV_BLOCK_SIZE], kv_head);
                    // SAFETY: each KV head is written by exactly one task, and `locate` gives different heads
                    // disjoint ranges of a slab, whatever the block tables hold. Within this task, the part
                    // taken for the previous position is no longer alive.
                    let block = unsafe { slabs[slab].part(index * head_bytes, head_bytes) };
                    let slot = position % KV_BLOCK_SIZE;
                    let key = &keys[offset..][..head_dim];
                    let value = &values[offset..][..head_dim];
                    with_element!(
                        kind,
                        |E| dispatch!(self.isa, |s| write_slot::<_, E>(s, cast_slice_mut(block), slot, key, value)),
                        else {
                            let writer = q4_writer.get_or_insert_with(|| q4::Writer::new(head_dim));
                            dispatch!(self.isa, |s| writer.write_slot(s, cast_slice_mut(block), slot, key, value))
                        }
                    );
                    offset += kv_heads * head_dim;
                }
            }
        };
        if tokens * kv_heads * head_dim < MIN_VALUES_FOR_POOL {
            (0..kv_heads).for_each(write_head);
        } else {
            self.pool.run(kv_heads, &write_head);
        }
    }
}

/// The slab that holds one KV head's part of a block, and the index of that part in the slab.
#[inline(always)]
fn locate(blocks_per_slab: usize, block: u32, kv_head: usize) -> (usize, usize) {
    (block as usize / blocks_per_slab, kv_head * blocks_per_slab + block as usize % blocks_per_slab)
}

/// Writes one token's key and value for one head, at offset `slot` of a block.
#[inline(always)]
fn write_slot<S: Simd, E: CacheElement>(
    s: S,
    block: &mut [[E; PANEL]],
    slot: usize,
    key: &[f32],
    value: &[f32],
) {
    let (block, scales) = block.split_at_mut(block.len() - E::SCALE_ROWS);
    let mut inverses = [1.0; 2];
    if E::IS_SCALED {
        for (side, values) in [key, value].into_iter().enumerate() {
            let scale;
            (scale, inverses[side]) = byte_scale(values);
            cast_slice_mut::<_, f32>(scales)[side * KV_BLOCK_SIZE + slot] = scale;
        }
    }
    let (key_rows, value_rows) = block.split_at_mut(key.len());
    for first in (0..key.len()).step_by(LANES) {
        for (row, key) in key_rows[first..].iter_mut().zip(narrowed::<S, E>(s, &key[first..], inverses[0])) {
            row[slot] = key;
        }
        value_rows[first + slot] = narrowed(s, &value[first..], inverses[1]);
    }
}

/// The first [`LANES`] of `values`, padded with zeros, multiplied by `factor` and converted to the cache's
/// type.
#[inline(always)]
pub(super) fn narrowed<S: Simd, E: CacheElement>(s: S, values: &[f32], factor: f32) -> [E; LANES] {
    let vector = match values.first_chunk() {
        Some(whole) => *whole,
        None => padded(values, 0.0),
    };
    E::narrow(s, &s.store(s.mul(s.load(&vector), s.splat(factor))))
}
