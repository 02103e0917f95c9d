//! Works out, inside an attention kernel, which query rows and which positions a worker has.

use cubecl::prelude::*;
use hanzo_engine_types::KV_BLOCK_SIZE;

use super::metadata::TILE_WORDS;

/// The sizes and options of one launch.
#[derive(CubeLaunch, CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct AttentionSizes {
    pub tokens: usize,
    pub tiles: usize,
    /// The launch has the KV heads `first_kv_head..first_kv_head + kv_heads`, of `all_kv_heads`.
    pub kv_heads: usize,
    pub first_kv_head: usize,
    pub all_kv_heads: usize,
    /// The number of query heads for each KV head.
    pub group: usize,
    /// The number of workers that share the rows of a tile.
    pub bands: usize,
    /// The number of workers that share the context of a band.
    pub splits: usize,
    pub window: usize,
    pub scale: f32,
    /// The soft cap, or zero for none.
    pub soft_cap: f32,
}

/// One worker's share: a band of a tile's rows for one KV head, against one split of the context.
///
/// A tile has a row for each of its tokens and each query head of the group.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Work {
    pub kv_head: usize,
    pub split: usize,
    pub first_row: usize,
    /// The number of rows in the whole tile, or zero for a spare worker.
    pub rows: usize,
    first_token: usize,
    first_position: usize,
    /// One past the span's last position.
    end: usize,
    lookahead: usize,
    /// The offset of the span's block table in the metadata.
    pub block_table_at: usize,
    /// The worker reads positions `from..to`. `from` is the first position of a block.
    pub from: usize,
    pub to: usize,
}

#[cube]
impl Work {
    /// The share of worker number `worker`, where a band is `band_rows` rows.
    pub fn new(metadata: &[u32], sizes: AttentionSizes, worker: usize, #[comptime] band_rows: usize) -> Work {
        let (band, rest) = (worker % sizes.bands, worker / sizes.bands);
        let (kv_head, split, tile) = (
            rest % sizes.kv_heads,
            rest / sizes.kv_heads % sizes.splits,
            rest / sizes.kv_heads / sizes.splits,
        );
        let at = sizes.tokens + min(tile, sizes.tiles - 1) * TILE_WORDS;
        let (tokens, first_position, end, lookahead) = (
            metadata[at + 1] as usize,
            metadata[at + 2] as usize,
            metadata[at + 3] as usize,
            metadata[at + 4] as usize,
        );
        let (first_row, rows) = (band * band_rows, select(tile < sizes.tiles, tokens * sizes.group, 0usize));
        let first_block = (max(first_position + 1, sizes.window) - sizes.window) / KV_BLOCK_SIZE;
        let seen_end = min(first_position + tokens + lookahead, end);
        let split_len =
            (seen_end.div_ceil(KV_BLOCK_SIZE) - first_block).div_ceil(sizes.splits) * KV_BLOCK_SIZE;
        let from = first_block * KV_BLOCK_SIZE + split * split_len;
        let to = select(first_row < rows, min(from + split_len, seen_end), 0usize);
        Work {
            kv_head,
            split,
            first_row,
            rows,
            first_token: metadata[at] as usize,
            first_position,
            end,
            lookahead,
            block_table_at: metadata[at + 5] as usize,
            from,
            to,
        }
    }

    /// The index of a row's query in `[tokens, query heads]`. A row past the tile's last repeats its first.
    pub fn query(&self, sizes: AttentionSizes, row: usize) -> usize {
        let valid_row = select(row < self.rows, row, 0usize);
        let token = self.first_token + valid_row / sizes.group;
        (token * sizes.all_kv_heads + sizes.first_kv_head + self.kv_head) * sizes.group
            + valid_row % sizes.group
    }

    /// The start and the end of the positions that a row sees, with the end limited to this worker's.
    pub fn visible(&self, sizes: AttentionSizes, row: usize) -> (usize, usize) {
        let next = self.first_position + row / sizes.group + 1;
        (max(next, sizes.window) - sizes.window, min(min(next + self.lookahead, self.end), self.to))
    }
}
