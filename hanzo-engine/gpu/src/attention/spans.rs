//! A step's spans as one table of words, which all its layers read.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_kernels::{PAGE_TOKENS, Span};

use super::KvPages;
use crate::{Gpu, bounds};

/// The most tokens in a tile.
const TILE_TOKENS: usize = 16;
const TILE_WORDS: usize = 6;

/// Each token's slot in the cache, then the tiles, then each span's pages.
#[derive(Clone, PartialEq)]
pub struct Spans {
    words: Vec<u32>,
    layout: SpanLayout,
    highest_page: Option<u32>,
}

/// The sizes of a table, which decide how kernels are launched on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SpanLayout {
    pub(super) tokens: usize,
    pub(super) tiles: usize,
    pub(super) longest_tile: usize,
    /// A power of two that no span has more pages than.
    pub(super) page_bound: usize,
    words: usize,
}

/// Spans whose words are on a GPU.
#[derive(Clone)]
pub struct SpanTable {
    spans: Spans,
    buffer: Handle,
    /// The size of the smallest cache that a kernel has used this table, or a clone of it, on.
    fewest_pages: Arc<AtomicUsize>,
}

impl Gpu {
    /// Copies the spans' table to the GPU.
    pub fn upload_spans(&self, spans: Spans) -> SpanTable {
        let buffer = self.upload(spans.words.clone());
        // SAFETY: the buffer was just made from these words, and the table has its only handle.
        unsafe { SpanTable::in_buffer(spans, buffer) }
    }
}

impl SpanTable {
    /// A table that is already on the GPU, as part of a recorded step's inputs.
    ///
    /// # Safety
    ///
    /// Whenever a kernel reads this table, `buffer` must hold the words of `spans`, or of spans that
    /// [`check_replacement`](Self::check_replacement) accepted after that kernel was recorded.
    pub unsafe fn in_buffer(spans: Spans, buffer: Handle) -> Self {
        Self { spans, buffer, fewest_pages: Arc::new(AtomicUsize::new(usize::MAX)) }
    }

    /// The spans that it was made from.
    pub fn spans(&self) -> &Spans {
        &self.spans
    }

    /// Panics unless every kernel that was launched on this table could have been launched, unchanged, on `spans`.
    pub fn check_replacement(&self, spans: &Spans) {
        bounds::same_layout(self.spans.layout, spans.layout);
        bounds::indices("page", spans.highest_page, self.fewest_pages.load(Relaxed));
    }

    /// The buffer, for a kernel that uses it on `cache`. Panics unless the cache has every page that it names.
    pub(super) fn buffer_for(&self, cache: &KvPages) -> &Handle {
        bounds::indices("page", self.spans.highest_page, cache.pages());
        self.fewest_pages.fetch_min(cache.pages(), Relaxed);
        &self.buffer
    }
}

impl Spans {
    /// Cuts the spans into tiles. Panics if one has positions beyond its pages.
    pub fn new(spans: &[Span]) -> Self {
        let highest_page = bounds::spans(spans);
        // A slot that does not fit 32 bits is in a page that no cache has, so no kernel is given it.
        let slot = |span: &Span, position: usize| {
            (span.pages[position / PAGE_TOKENS] as usize * PAGE_TOKENS + position % PAGE_TOKENS) as u32
        };
        let mut words: Vec<_> = spans
            .iter()
            .flat_map(|span| (span.start..span.start + span.len).map(move |position| slot(span, position)))
            .collect();
        let (tokens, tiles) =
            (words.len(), spans.iter().map(|span| span.len.div_ceil(TILE_TOKENS)).sum::<usize>());
        let pages_of = |span: &Span| (span.start + span.len).div_ceil(PAGE_TOKENS);
        let (mut first_token, mut first_page) = (0, tokens + tiles * TILE_WORDS);
        let page_bound = spans.iter().map(pages_of).max().unwrap_or(0).max(16).next_power_of_two();
        let len = first_page + spans.len() * page_bound;
        for span in spans {
            // Later tiles see more, so they start first.
            for offset in (0..span.len).step_by(TILE_TOKENS).rev() {
                let tile = [
                    first_token + offset,
                    TILE_TOKENS.min(span.len - offset),
                    span.start + offset,
                    span.start + span.len,
                    span.ahead.min(span.len),
                    first_page,
                ];
                words.extend(tile.map(|value| value as u32));
            }
            (first_token, first_page) = (first_token + span.len, first_page + pages_of(span));
        }
        spans.iter().for_each(|span| words.extend(&span.pages[..pages_of(span)]));
        words.resize(len, 0);
        let longest_tile = spans.iter().map(|span| span.len.min(TILE_TOKENS)).max().unwrap_or(0);
        let layout = SpanLayout { tokens, tiles, longest_tile, page_bound, words: len };
        Self { words, layout, highest_page }
    }

    /// The table, padded so that its length seldom changes from one step to the next.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The sizes of the table.
    pub fn layout(&self) -> SpanLayout {
        self.layout
    }
}

/// The sizes of one launch.
#[derive(CubeLaunch, CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Sizes {
    pub tokens: usize,
    pub tiles: usize,
    pub heads: usize,
    /// Query heads for each key-value head.
    pub group: usize,
    /// How many workers share the rows of a tile, and how many share its context.
    pub bands: usize,
    pub splits: usize,
    pub window: usize,
    pub scale: f32,
    /// Zero for none.
    pub soft_cap: f32,
}

/// What one worker does: some rows of a tile for one key-value head, against some pages. A tile has a row for
/// each of its tokens' query heads.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Work {
    pub head: usize,
    pub split: usize,
    pub first_row: usize,
    /// Of the whole tile. It is zero for a spare worker.
    pub rows: usize,
    first_token: usize,
    first_position: usize,
    end: usize,
    ahead: usize,
    /// Where the span's pages are in the table.
    pub pages: usize,
    /// The positions that it reads, which start on a page.
    pub from: usize,
    pub to: usize,
}

#[cube]
impl Work {
    pub fn new(table: &[u32], sizes: Sizes, worker: usize, #[comptime] band_rows: usize) -> Work {
        let (band, rest) = (worker % sizes.bands, worker / sizes.bands);
        let (head, split, tile) =
            (rest % sizes.heads, rest / sizes.heads % sizes.splits, rest / sizes.heads / sizes.splits);
        let at = sizes.tokens + min(tile, sizes.tiles - 1) * TILE_WORDS;
        let (tokens, first_position, end, ahead) =
            (table[at + 1] as usize, table[at + 2] as usize, table[at + 3] as usize, table[at + 4] as usize);
        let (first_row, rows) = (band * band_rows, select(tile < sizes.tiles, tokens * sizes.group, 0usize));
        let first_page = (max(first_position + 1, sizes.window) - sizes.window) / PAGE_TOKENS;
        let seen_end = min(first_position + tokens + ahead, end);
        let share = (seen_end.div_ceil(PAGE_TOKENS) - first_page).div_ceil(sizes.splits) * PAGE_TOKENS;
        let from = first_page * PAGE_TOKENS + split * share;
        let to = select(first_row < rows, min(from + share, seen_end), 0usize);
        Work {
            head,
            split,
            first_row,
            rows,
            first_token: table[at] as usize,
            first_position,
            end,
            ahead,
            pages: table[at + 5] as usize,
            from,
            to,
        }
    }

    /// The number of a row's query among all the tokens' heads. A spare row repeats the tile's first.
    pub fn query(&self, sizes: Sizes, row: usize) -> usize {
        let own = select(row < self.rows, row, 0usize);
        ((self.first_token + own / sizes.group) * sizes.heads + self.head) * sizes.group + own % sizes.group
    }

    /// The positions that a row sees.
    pub fn visible(&self, sizes: Sizes, row: usize) -> (usize, usize) {
        let next = self.first_position + row / sizes.group + 1;
        (max(next, sizes.window) - sizes.window, min(min(next + self.ahead, self.end), self.to))
    }
}
