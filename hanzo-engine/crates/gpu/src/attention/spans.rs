//! A step's spans as one table of words, which all its layers read.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_types::{AttentionSpan, KV_BLOCK_SIZE};

use super::PagedKvCache;
use crate::{Gpu, bounds};

/// The most tokens in a tile.
const TILE_TOKENS: usize = 16;
const TILE_WORDS: usize = 6;

/// Each token's slot in the cache, then the tiles, then each span's pages.
#[derive(Clone, PartialEq)]
pub struct AttentionMetadata {
    words: Vec<u32>,
    layout: AttentionLayout,
    highest_page: Option<u32>,
}

/// The sizes of a table, which decide how kernels are launched on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AttentionLayout {
    pub(super) tokens: usize,
    pub(super) tiles: usize,
    pub(super) longest_tile: usize,
    /// A power of two that no span has more pages than.
    pub(super) page_bound: usize,
    words: usize,
}

/// Spans whose words are on a GPU.
#[derive(Clone)]
pub struct DeviceAttentionMetadata {
    spans: AttentionMetadata,
    buffer: Handle,
    /// The size of the smallest cache that a kernel has used this table, or a clone of it, on.
    fewest_pages: Arc<AtomicUsize>,
}

impl Gpu {
    /// Copies the spans' table to the GPU.
    pub fn upload_attention_metadata(&self, spans: AttentionMetadata) -> DeviceAttentionMetadata {
        let buffer = self.upload(spans.words.clone());
        // SAFETY: the buffer was just made from these words, and the table has its only handle.
        unsafe { DeviceAttentionMetadata::in_buffer(spans, buffer) }
    }
}

impl DeviceAttentionMetadata {
    /// A table that is already on the GPU, as part of a recorded step's inputs.
    ///
    /// # Safety
    ///
    /// Whenever a kernel reads this table, `buffer` must hold the words of `spans`, or of spans that
    /// [`check_replacement`](Self::check_replacement) accepted after that kernel was recorded.
    pub unsafe fn in_buffer(spans: AttentionMetadata, buffer: Handle) -> Self {
        Self { spans, buffer, fewest_pages: Arc::new(AtomicUsize::new(usize::MAX)) }
    }

    /// The spans that it was made from.
    pub fn host_metadata(&self) -> &AttentionMetadata {
        &self.spans
    }

    /// Panics unless every kernel that was launched on this table could have been launched, unchanged, on `spans`.
    pub fn check_replacement(&self, spans: &AttentionMetadata) {
        bounds::same_layout(self.spans.layout, spans.layout);
        bounds::indices("page", spans.highest_page, self.fewest_pages.load(Relaxed));
    }

    /// The buffer, for a kernel that uses it on `cache`. Panics unless the cache has every page that it names.
    pub(super) fn buffer_for(&self, cache: &PagedKvCache) -> &Handle {
        bounds::indices("page", self.spans.highest_page, cache.num_blocks());
        self.fewest_pages.fetch_min(cache.num_blocks(), Relaxed);
        &self.buffer
    }
}

impl AttentionMetadata {
    /// Cuts the spans into tiles. Panics if one has positions beyond its pages.
    pub fn new(spans: &[AttentionSpan]) -> Self {
        let highest_page = bounds::spans(spans);
        // A slot that does not fit 32 bits is in a page that no cache has, so no kernel is given it.
        let slot = |span: &AttentionSpan, position: usize| {
            (span.block_table[position / KV_BLOCK_SIZE] as usize * KV_BLOCK_SIZE + position % KV_BLOCK_SIZE)
                as u32
        };
        let mut words: Vec<_> = spans
            .iter()
            .flat_map(|span| (span.start..span.start + span.len).map(move |position| slot(span, position)))
            .collect();
        let (tokens, tiles) =
            (words.len(), spans.iter().map(|span| span.len.div_ceil(TILE_TOKENS)).sum::<usize>());
        let pages_of = |span: &AttentionSpan| (span.start + span.len).div_ceil(KV_BLOCK_SIZE);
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
                    span.lookahead.min(span.len),
                    first_page,
                ];
                words.extend(tile.map(|value| value as u32));
            }
            (first_token, first_page) = (first_token + span.len, first_page + pages_of(span));
        }
        spans.iter().for_each(|span| words.extend(&span.block_table[..pages_of(span)]));
        words.resize(len, 0);
        let longest_tile = spans.iter().map(|span| span.len.min(TILE_TOKENS)).max().unwrap_or(0);
        let layout = AttentionLayout { tokens, tiles, longest_tile, page_bound, words: len };
        Self { words, layout, highest_page }
    }

    /// The table, padded so that its length seldom changes from one step to the next.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The sizes of the table.
    pub fn layout(&self) -> AttentionLayout {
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
        let first_page = (max(first_position + 1, sizes.window) - sizes.window) / KV_BLOCK_SIZE;
        let seen_end = min(first_position + tokens + ahead, end);
        let share = (seen_end.div_ceil(KV_BLOCK_SIZE) - first_page).div_ceil(sizes.splits) * KV_BLOCK_SIZE;
        let from = first_page * KV_BLOCK_SIZE + split * share;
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
