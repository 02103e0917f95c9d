//! Lists of the rows of a latent cache, usually one for each token, as one buffer of words that all layers read.
//!
//! | Part | Words |
//! |---|---|
//! | Lists | For each, the offset of its rows in the buffer, and their number |
//! | Rows | Those of all the lists, which may overlap |
//! | Padding | Zeros, up to a power of two of rows |
//!
//! The padding keeps the [`RowListLayout`] the same from one decode step to the next, so that a CUDA graph can be
//! replayed on new lists.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cubecl::server::Handle;
use hanzo_engine_types::{KV_BLOCK_SIZE, LatentReads};

use super::PagedLatentCache;
use crate::{Error, Gpu, bounds};

pub(super) const LIST_WORDS: usize = 2;
/// Fewer rows than this are padded to this many.
const MIN_PADDED_ROWS: usize = 256;

/// The words of some lists, on the host.
pub struct RowListTable {
    words: Vec<u32>,
    summary: Summary,
}

/// The sizes of some lists, which decide how kernels are launched on them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowListLayout {
    pub(super) lists: usize,
    /// No list has more rows than this.
    pub max_len: usize,
    words: usize,
}

/// What the host knows of lists, wherever their words are.
#[derive(Clone, Copy)]
struct Summary {
    layout: RowListLayout,
    highest_row: Option<u32>,
    has_empty_list: bool,
}

/// Lists whose words are on a GPU.
#[derive(Clone)]
pub struct DeviceRowLists {
    summary: Summary,
    buffer: Handle,
    /// The number of rows in the smallest cache that a kernel has used these lists on, or any that were made of them.
    fewest_rows: Arc<AtomicUsize>,
}

impl RowListTable {
    /// Panics if a list is not inside the rows.
    pub fn new(reads: &LatentReads) -> Self {
        bounds::row_lists(reads);
        let padded = |rows: usize| rows.max(MIN_PADDED_ROWS).next_power_of_two();
        let lists = reads.tokens.len();
        let rows_at = LIST_WORDS * lists;
        let longest = reads.tokens.iter().map(|range| range.len()).max().unwrap_or(0);
        let layout =
            RowListLayout { lists, max_len: padded(longest), words: rows_at + padded(reads.rows.len()) };

        let mut words = Vec::with_capacity(layout.words);
        for range in &reads.tokens {
            words.extend([rows_at + range.start, range.len()].map(|word| word as u32));
        }
        words.extend(&reads.rows);
        words.resize(layout.words, 0);
        let highest_row = reads.rows.iter().copied().max();
        let has_empty_list = reads.tokens.iter().any(|range| range.is_empty());
        Self { words, summary: Summary { layout, highest_row, has_empty_list } }
    }

    /// The contents of the buffer.
    pub fn words(&self) -> &[u32] {
        &self.words
    }

    /// The sizes that kernels are launched with.
    pub fn layout(&self) -> RowListLayout {
        self.summary.layout
    }
}

impl Gpu {
    /// Copies lists to the GPU.
    pub fn upload_row_lists(&self, reads: &LatentReads) -> DeviceRowLists {
        let RowListTable { words, summary } = RowListTable::new(reads);
        DeviceRowLists::new(summary, self.upload(words))
    }

    /// Waits for lists, and copies them back.
    pub fn download_row_lists(&self, lists: &DeviceRowLists) -> Result<LatentReads, Error> {
        let words = self.download::<u32>(lists.buffer.clone())?;
        let (ranges, rows) = words.split_at(LIST_WORDS * lists.layout().lists);
        let range_of = |&[offset, len]: &[u32; LIST_WORDS]| {
            let start = (offset as usize).saturating_sub(ranges.len());
            start..start + len as usize
        };
        Ok(LatentReads { rows: rows.to_vec(), tokens: ranges.as_chunks().0.iter().map(range_of).collect() })
    }
}

impl DeviceRowLists {
    fn new(summary: Summary, buffer: Handle) -> Self {
        Self { summary, buffer, fewest_rows: Arc::new(AtomicUsize::new(usize::MAX)) }
    }

    /// Wraps lists that are already on the GPU, among the inputs of a CUDA graph.
    ///
    /// # Safety
    ///
    /// Whenever a kernel reads the result, `buffer` must hold the words of `table`, or of another table that
    /// [`check_replacement`](Self::check_replacement) accepted after that kernel was captured.
    pub unsafe fn in_buffer(table: &RowListTable, buffer: Handle) -> Self {
        Self::new(table.summary, buffer)
    }

    /// Wraps lists that a kernel has chosen from these.
    ///
    /// # Safety
    ///
    /// `buffer` must hold as many lists as these are. Each must be inside it, and have at most `max_len` rows, all of
    /// which are among these lists' rows.
    pub(super) unsafe fn subset(&self, buffer: Handle, max_len: usize) -> Self {
        let layout = RowListLayout { max_len, words: crate::launch::words(&buffer), ..self.layout() };
        Self {
            summary: Summary { layout, ..self.summary },
            buffer,
            fewest_rows: Arc::clone(&self.fewest_rows),
        }
    }

    /// The sizes that kernels are launched with.
    pub fn layout(&self) -> RowListLayout {
        self.summary.layout
    }

    pub(super) fn has_empty_list(&self) -> bool {
        self.summary.has_empty_list
    }

    /// Panics unless every kernel that was launched on these lists could have been launched, unchanged, on `table`.
    pub fn check_replacement(&self, table: &RowListTable) {
        bounds::same_layout(self.layout(), table.layout());
        bounds::indices("cache row", table.summary.highest_row, self.fewest_rows.load(Relaxed));
    }

    /// The buffer, for a kernel that uses it on `cache`. Panics unless that has every row that is listed.
    pub(super) fn buffer_for(&self, cache: &PagedLatentCache) -> &Handle {
        let rows = cache.num_blocks() * KV_BLOCK_SIZE;
        bounds::indices("cache row", self.summary.highest_row, rows);
        self.fewest_rows.fetch_min(rows, Relaxed);
        &self.buffer
    }
}
