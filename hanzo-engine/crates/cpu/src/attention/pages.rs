//! One layer's keys and values, in pages that are allocated as they come into use.

use std::io;

use bytemuck::cast_slice_mut;
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::elements::{CacheElement, CacheType, with_element};
use crate::Cpu;
use crate::buffer::{Buffer, EntryStorage, SharedSlice};
use crate::float::{Element, PANEL};
use crate::rowwise::{byte_scale, padded};
use crate::simd::{LANES, Simd, dispatch};

// The keys of a block are read as one panel of the float microkernel.
const _: () = assert!(KV_BLOCK_SIZE == PANEL);
pub(super) const SLAB_BYTES: usize = 4 << 20;

/// One layer's cache.
///
/// Within a page, each head has its keys as `[dimension][position]`, then its values as
/// `[16 dimensions][position][dimension]`. Both are panels for the float microkernel. A scaled type
/// ends with the scales of the keys and of the values, as `[position]`.
pub struct PagedKvCache {
    pub(super) kind: CacheType,
    pub(super) kv_heads: usize,
    pub(super) head_dim: usize,
    pages_per_slab: usize,
    slabs: Vec<Buffer>,
}

impl PagedKvCache {
    /// An empty cache for `heads` key-value heads.
    pub fn new(kind: CacheType, heads: usize, head_dim: usize) -> Self {
        assert!(heads > 0 && head_dim > 0);
        let mut pages = Self { kind, kv_heads: heads, head_dim, pages_per_slab: 0, slabs: Vec::new() };
        pages.pages_per_slab = SLAB_BYTES.div_ceil(pages.entry_bytes());
        pages
    }

    #[inline(always)]
    fn rows_per_head(&self) -> usize {
        self.head_dim + self.head_dim.next_multiple_of(PANEL) + with_element!(self.kind, |E| E::SCALE_ROWS)
    }

    /// One head's keys and then its values, in one page.
    #[inline(always)]
    pub(super) fn head<E: Element>(&self, page: u32, head: usize) -> &[[E; PANEL]] {
        let (slab, index) = locate(self.pages_per_slab, page, head);
        &self.slabs[slab].as_slice()[index * self.rows_per_head()..][..self.rows_per_head()]
    }
}

impl EntryStorage for PagedKvCache {
    fn entry_bytes(&self) -> usize {
        self.kind.bytes() * self.kv_heads * self.rows_per_head() * PANEL
    }

    fn grow(&mut self, pages: usize) -> io::Result<()> {
        while self.slabs.len() * self.pages_per_slab < pages {
            self.slabs.push(Buffer::new(self.pages_per_slab * self.entry_bytes())?);
        }
        Ok(())
    }

    fn for_each_part(&mut self, page: u32, mut visit: impl FnMut(&mut [u8])) {
        let len = self.entry_bytes() / self.kv_heads;
        for head in 0..self.kv_heads {
            let (slab, index) = locate(self.pages_per_slab, page, head);
            visit(&mut self.slabs[slab].as_mut_slice()[index * len..][..len]);
        }
    }
}

impl Cpu {
    /// Stores the spans' new keys and values, which have a row for each token.
    pub fn write_kv_cache(
        &self,
        cache: &mut PagedKvCache,
        spans: &[AttentionSpan],
        keys: &[f32],
        values: &[f32],
    ) {
        with_element!(cache.kind, |E| self.write_as::<E>(cache, spans, keys, values));
    }

    fn write_as<E: CacheElement>(
        &self,
        cache: &mut PagedKvCache,
        spans: &[AttentionSpan],
        keys: &[f32],
        values: &[f32],
    ) {
        let (heads, dim, rows) = (cache.kv_heads, cache.head_dim, cache.rows_per_head());
        let (pages_per_slab, tokens) =
            (cache.pages_per_slab, spans.iter().map(|span| span.len).sum::<usize>());
        let slabs: Vec<_> =
            cache.slabs.iter_mut().map(|slab| SharedSlice::new(slab.as_mut_slice())).collect();
        let write_head = |head: usize| {
            let mut at = head * dim;
            dispatch!(self.isa, |s| for span in spans {
                for position in span.start..span.start + span.len {
                    let (slab, index) =
                        locate(pages_per_slab, span.block_table[position / KV_BLOCK_SIZE], head);
                    // SAFETY: each head is one task, and has its own rows of each page.
                    let page = unsafe { slabs[slab].part(index * rows, rows) };
                    write_slot::<_, E>(
                        s,
                        page,
                        position % KV_BLOCK_SIZE,
                        &keys[at..][..dim],
                        &values[at..][..dim],
                    );
                    at += heads * dim;
                }
            });
        };
        if tokens < KV_BLOCK_SIZE {
            (0..heads).for_each(write_head);
        } else {
            self.pool.run(heads, &write_head);
        }
    }
}

/// The slab that has one head's part of a page, and that part's place in it.
#[inline(always)]
fn locate(pages_per_slab: usize, page: u32, head: usize) -> (usize, usize) {
    (page as usize / pages_per_slab, head * pages_per_slab + page as usize % pages_per_slab)
}

#[inline(always)]
fn write_slot<S: Simd, E: CacheElement>(
    s: S,
    page: &mut [[E; PANEL]],
    slot: usize,
    key: &[f32],
    value: &[f32],
) {
    let (page, scales) = page.split_at_mut(page.len() - E::SCALE_ROWS);
    let mut inverses = [1.0; 2];
    if E::IS_SCALED {
        for (side, values) in [key, value].into_iter().enumerate() {
            let scale;
            (scale, inverses[side]) = byte_scale(values);
            cast_slice_mut::<_, f32>(scales)[side * KV_BLOCK_SIZE + slot] = scale;
        }
    }
    let (key_rows, value_rows) = page.split_at_mut(key.len());
    for first in (0..key.len()).step_by(LANES) {
        for (row, key) in key_rows[first..].iter_mut().zip(narrowed::<S, E>(s, &key[first..], inverses[0])) {
            row[slot] = key;
        }
        value_rows[first + slot] = narrowed(s, &value[first..], inverses[1]);
    }
}

/// The first vector of `values`, times `factor`.
#[inline(always)]
pub(super) fn narrowed<S: Simd, E: CacheElement>(s: S, values: &[f32], factor: f32) -> [E; LANES] {
    let vector = match values.first_chunk() {
        Some(whole) => *whole,
        None => padded(values, 0.0),
    };
    E::narrow(s, &s.store(s.mul(s.load(&vector), s.splat(factor))))
}
