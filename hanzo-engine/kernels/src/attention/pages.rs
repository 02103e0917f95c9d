//! One layer's keys and values, in pages that are allocated as they come into use.

use std::io;

use half::f16;

use super::Span;
use crate::buffer::Buffer;
use crate::float::{Element, PANEL};
use crate::rowwise::padded;
use crate::simd::{LANES, Simd, dispatch};
use crate::{Cpu, DType};

/// The number of positions in a page.
pub const PAGE_TOKENS: usize = PANEL;
const SLAB_BYTES: usize = 4 << 20;

/// One layer's cache.
///
/// Within a page, each head has its keys as `[dimension][position]`, then its values as
/// `[16 dimensions][position][dimension]`. Both are panels for the float microkernel.
pub struct KvPages {
    pub(super) dtype: DType,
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

impl KvPages {
    /// An empty cache of `F16` or `F32`, for `heads` key-value heads.
    pub fn new(dtype: DType, heads: usize, head_dim: usize) -> Self {
        assert!(matches!(dtype, DType::F16 | DType::F32) && heads > 0 && head_dim > 0);
        let mut pages = Self { dtype, heads, head_dim, pages_per_slab: 0, slabs: Vec::new() };
        pages.pages_per_slab = SLAB_BYTES.div_ceil(pages.page_bytes());
        pages
    }

    /// The memory that one page takes.
    pub fn page_bytes(&self) -> usize {
        self.dtype.bytes_for(self.heads * self.rows_per_head() * PANEL)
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

    #[inline(always)]
    fn locate(&self, page: u32, head: usize) -> (usize, std::ops::Range<usize>) {
        let (slab, page) = (page as usize / self.pages_per_slab, page as usize % self.pages_per_slab);
        let start = (head * self.pages_per_slab + page) * self.rows_per_head();
        (slab, start..start + self.rows_per_head())
    }

    /// One head's keys and then its values, in one page.
    #[inline(always)]
    pub(super) fn head<E: Element>(&self, page: u32, head: usize) -> &[[E; PANEL]] {
        let (slab, rows) = self.locate(page, head);
        &self.slabs[slab].as_slice()[rows]
    }

    #[inline(always)]
    fn write<S: Simd, E: CacheElement>(&mut self, s: S, spans: &[Span], keys: &[f32], values: &[f32]) {
        let (dim, width) = (self.head_dim, self.heads * self.head_dim);
        for head in 0..self.heads {
            let mut at = head * dim;
            for span in spans {
                for position in span.start..span.start + span.len {
                    let (slab, rows) = self.locate(span.pages[position / PAGE_TOKENS], head);
                    let rows = &mut self.slabs[slab].as_mut_slice::<[E; PANEL]>()[rows];
                    let (key_rows, value_rows) = rows.split_at_mut(dim);
                    let slot = position % PAGE_TOKENS;
                    for first in (0..dim).step_by(LANES) {
                        let key = E::narrow(s, &vector_at(&keys[at..at + dim], first));
                        for (row, key) in key_rows[first..].iter_mut().zip(key) {
                            row[slot] = key;
                        }
                        let value = E::narrow(s, &vector_at(&values[at..at + dim], first));
                        value_rows[first + slot] = value;
                    }
                    at += width;
                }
            }
        }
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
        match cache.dtype {
            DType::F16 => dispatch!(self.isa, |s| cache.write::<_, f16>(s, spans, keys, values)),
            _ => dispatch!(self.isa, |s| cache.write::<_, f32>(s, spans, keys, values)),
        }
    }
}
