//! One layer's keys and values, in pages that are allocated as they come into use.

use std::io;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::Span;
use crate::Cpu;
use crate::buffer::{Buffer, SharedSlice};
use crate::float::{Element, PANEL};
use crate::rowwise::padded;
use crate::simd::{LANES, Simd, dispatch};

/// The number of positions in a page.
pub const PAGE_TOKENS: usize = PANEL;
const SLAB_BYTES: usize = 4 << 20;

/// What keys and values are kept as.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names are the types'")]
pub enum CacheType {
    F32 = 4,
    F16 = 2,
    F8E4M3 = 1,
}

/// Its bits, moved up to where F16 has them, stand for a 256th of it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(super) struct F8(u8);

/// One layer's cache.
///
/// Within a page, each head has its keys as `[dimension][position]`, then its values as
/// `[16 dimensions][position][dimension]`. Both are panels for the float microkernel.
pub struct KvPages {
    pub(super) kind: CacheType,
    pub(super) heads: usize,
    pub(super) head_dim: usize,
    pages_per_slab: usize,
    slabs: Vec<Buffer>,
}

/// A type that the cache can be kept in.
pub(super) trait CacheElement: Element {
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES];
}

impl CacheElement for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(_: S, values: &[f32; LANES]) -> [Self; LANES] {
        *values
    }
}

impl CacheElement for f16 {
    /// Saturates: an infinity would turn even a masked position into NaN.
    #[inline(always)]
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES] {
        let limit = f16::MAX.to_f32_const();
        s.store_f16(s.min(s.splat(limit), s.max(s.splat(-limit), s.load(values))))
    }
}

impl Element for F8 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        let mut halves = [0_u16; PANEL];
        for lane in 0..PANEL {
            halves[lane] = (i16::from(elements[lane].0 as i8) << 7) as u16 & 0xbf80;
        }
        s.mul(s.load_f16(&bytemuck::cast(halves)), s.splat(256.0))
    }
}

impl CacheElement for F8 {
    #[inline(always)]
    fn narrow<S: Simd>(s: S, values: &[f32; LANES]) -> [Self; LANES] {
        const LARGEST: u16 = 0x7e;
        let (halves, mut bytes) =
            (f16::narrow(s, &s.store(s.mul(s.load(values), s.splat(1.0 / 256.0)))), [Self(0); LANES]);
        for lane in 0..LANES {
            let bits = halves[lane].to_bits();
            let magnitude = ((bits & 0x7fff) + 0x3f + (bits >> 7 & 1)) >> 7;
            bytes[lane] = Self((magnitude.min(LARGEST) | (bits >> 8 & 0x80)) as u8);
        }
        bytes
    }
}

impl KvPages {
    /// An empty cache for `heads` key-value heads.
    pub fn new(kind: CacheType, heads: usize, head_dim: usize) -> Self {
        assert!(heads > 0 && head_dim > 0);
        let mut pages = Self { kind, heads, head_dim, pages_per_slab: 0, slabs: Vec::new() };
        pages.pages_per_slab = SLAB_BYTES.div_ceil(pages.page_bytes());
        pages
    }

    /// The memory that one page takes.
    pub fn page_bytes(&self) -> usize {
        self.kind as usize * self.heads * self.rows_per_head() * PANEL
    }

    /// Makes pages `0..pages` usable. Existing pages never move.
    pub fn grow(&mut self, pages: usize) -> io::Result<()> {
        while self.slabs.len() * self.pages_per_slab < pages {
            self.slabs.push(Buffer::new(self.pages_per_slab * self.page_bytes())?);
        }
        Ok(())
    }

    #[inline(always)]
    fn rows_per_head(&self) -> usize {
        self.head_dim + self.head_dim.next_multiple_of(PANEL)
    }

    /// One head's keys and then its values, in one page.
    #[inline(always)]
    pub(super) fn head<E: Element>(&self, page: u32, head: usize) -> &[[E; PANEL]] {
        let (slab, index) = locate(self.pages_per_slab, page, head);
        &self.slabs[slab].as_slice()[index * self.rows_per_head()..][..self.rows_per_head()]
    }
}

#[inline(always)]
fn vector_at(values: &[f32], first: usize) -> [f32; LANES] {
    match values[first..].first_chunk() {
        Some(whole) => *whole,
        None => padded(&values[first..], 0.0),
    }
}

impl Cpu {
    /// Stores the spans' new keys and values, which have a row for each token.
    pub fn write_cache(&self, cache: &mut KvPages, spans: &[Span], keys: &[f32], values: &[f32]) {
        match cache.kind {
            CacheType::F8E4M3 => self.write_as::<F8>(cache, spans, keys, values),
            CacheType::F16 => self.write_as::<f16>(cache, spans, keys, values),
            CacheType::F32 => self.write_as::<f32>(cache, spans, keys, values),
        }
    }

    fn write_as<E: CacheElement>(&self, cache: &mut KvPages, spans: &[Span], keys: &[f32], values: &[f32]) {
        let (heads, dim, rows) = (cache.heads, cache.head_dim, cache.rows_per_head());
        let (pages_per_slab, tokens) =
            (cache.pages_per_slab, spans.iter().map(|span| span.len).sum::<usize>());
        let slabs: Vec<_> =
            cache.slabs.iter_mut().map(|slab| SharedSlice::new(slab.as_mut_slice())).collect();
        let write_head = |head: usize| {
            let mut at = head * dim;
            dispatch!(self.isa, |s| for span in spans {
                for position in span.start..span.start + span.len {
                    let (slab, index) = locate(pages_per_slab, span.pages[position / PAGE_TOKENS], head);
                    // SAFETY: each head is one task, and has its own rows of each page.
                    let page = unsafe { slabs[slab].part(index * rows, rows) };
                    write_slot::<_, E>(
                        s,
                        page,
                        position % PAGE_TOKENS,
                        &keys[at..][..dim],
                        &values[at..][..dim],
                    );
                    at += heads * dim;
                }
            });
        };
        if tokens < PAGE_TOKENS {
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
    let (key_rows, value_rows) = page.split_at_mut(key.len());
    for first in (0..key.len()).step_by(LANES) {
        for (row, key) in key_rows[first..].iter_mut().zip(E::narrow(s, &vector_at(key, first))) {
            row[slot] = key;
        }
        value_rows[first + slot] = E::narrow(s, &vector_at(value, first));
    }
}
