//! Qwen's vision transformer, which takes a picture of any shape.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_layers::{
    CancelCheck, Encoder, EncoderMask, PatchEmbedding, PatchPosition, axial_rope_table, block_order,
    inverse_frequencies,
};

const ROPE_THETA: f32 = 10_000.0;

pub(super) struct Vit {
    pub patches: PatchEmbedding,
    /// The side of the block of patches that becomes one token.
    pub block: usize,
    /// Learnt embeddings for a square of patches, and its side. They are stretched over other shapes.
    pub positions: Option<(Vec<f32>, usize)>,
    pub windows: Option<Windows>,
    pub encoder: Encoder,
}

/// Keeps attention inside squares, in all but some layers.
pub(super) struct Windows {
    /// In blocks.
    pub side: usize,
    pub full_layers: Vec<usize>,
}

impl Vit {
    /// Returns the outputs of the layers at `taps` and of the last: a row for each patch, block after block.
    pub fn forward(
        &self,
        tile: &MultimodalItem,
        taps: &[usize],
        backend: &dyn Backend,
        still_wanted: CancelCheck,
    ) -> Result<Vec<Tensor<2>>> {
        let (windows, area) = (self.blocks_by_window(tile), self.block * self.block);
        let blocks = windows.concat();
        let all = block_order([tile.rows, tile.columns], self.block);
        let places = Vec::from_iter(blocks.iter().flat_map(|block| &all[block * area..][..area]).copied());

        let mut x = self.patches.embed(&self.patches.normalize(&tile.image), &places, backend);
        if let Some((table, side)) = &self.positions {
            let grid = [tile.rows, tile.columns].map(|len| len * self.block);
            x = x + backend.upload(stretch(table, *side, grid, &places), table.len() / (side * side));
        }
        let angles = axial_rope_table(
            places,
            [&inverse_frequencies(ROPE_THETA, self.encoder.heads.head_dim / 4); 2],
            backend,
        );
        let lens = Vec::from_iter(windows.iter().map(|window| window.len() * area));
        let reach = self
            .windows
            .as_ref()
            .map_or(EncoderMask::Full, |own| EncoderMask::Windows(&lens, &own.full_layers));
        let outputs = self.encoder.forward_with_hidden_states(
            x,
            (reach, Some(&angles)),
            taps,
            backend,
            still_wanted,
        )?;
        Ok(outputs.into_iter().map(|x| in_order(x, &blocks, area, backend)).collect())
    }

    /// The numbers of the blocks in each window.
    fn blocks_by_window(&self, tile: &MultimodalItem) -> Vec<Vec<usize>> {
        let side = self.windows.as_ref().map_or(tile.num_tokens(), |windows| windows.side);
        let across = tile.columns.div_ceil(side);
        let mut windows = vec![Vec::new(); tile.rows.div_ceil(side) * across];
        for block in 0..tile.num_tokens() {
            windows[block / tile.columns / side * across + block % tile.columns / side].push(block);
        }
        windows
    }
}

/// Interpolates a square table bilinearly, with its corners on those of the grid.
fn stretch(table: &[f32], side: usize, grid: [usize; 2], places: &[PatchPosition]) -> Vec<f32> {
    let width = table.len() / (side * side);
    let neighbours = |at: usize, len: usize| {
        let (scaled, steps) = (at * (side - 1), (len - 1).max(1));
        let share = (scaled % steps) as f32 / steps as f32;
        [(scaled / steps, 1.0 - share), (scaled / steps + 1, share)]
            .into_iter()
            .filter(|(_, share)| *share > 0.0)
    };
    let mut rows = vec![0.0; places.len() * width];
    for (sums, &[row, column]) in rows.chunks_exact_mut(width).zip(places) {
        for (row, down) in neighbours(row, grid[0]) {
            for (column, across) in neighbours(column, grid[1]) {
                let entry = &table[(row * side + column) * width..][..width];
                sums.iter_mut().zip(entry).for_each(|(sum, value)| *sum += value * (down * across));
            }
        }
    }
    rows
}

/// Puts the blocks, of `area` rows each, back in the order of their numbers.
fn in_order(x: Tensor<2>, blocks: &[usize], area: usize, backend: &dyn Backend) -> Tensor<2> {
    if blocks.is_sorted() {
        return x;
    }
    let mut order: Vec<_> = (0..blocks.len()).collect();
    order.sort_unstable_by_key(|&at| blocks[at]);
    backend.gather(&x, order.into_iter().flat_map(|at| at * area..(at + 1) * area))
}
