//! The vision transformer that all the image encoders are made of.

use burn::tensor::Tensor;
use hanzo_engine_kernels::{CacheType, PAGE_TOKENS, Span};

use super::{EncoderLayer, View};
use crate::Result;
use crate::backend::Backend;
use crate::picture::Tile;
use crate::weights::{Linear, Weights};

const ROPE_THETA: f32 = 10_000.0;

pub(crate) struct Vit {
    pub patches: Patches,
    /// The side of the block of patches that becomes one token.
    pub block: usize,
    /// Learnt embeddings for a square of patches, and its side. They are stretched over other shapes.
    pub positions: Option<(Vec<f32>, usize)>,
    /// Whether heads are rotated by their patch's row and column.
    pub rotates: bool,
    pub windows: Option<Windows>,
    pub cache_type: CacheType,
    pub heads: usize,
    pub head_dim: usize,
    pub layers: Vec<EncoderLayer>,
}

/// Keeps attention inside squares, in all but some layers.
pub(crate) struct Windows {
    /// In blocks.
    pub side: usize,
    pub full_layers: Vec<usize>,
}

/// From squares of pixels to a row for each.
pub(crate) struct Patches {
    side: usize,
    /// For each channel, what each byte stands for.
    levels: [[f32; 256]; 3],
    embedding: Linear,
}

/// Is called between layers, and fails once the result is no longer wanted.
pub(crate) type StillWanted<'a> = &'a dyn Fn() -> Result<()>;

impl Patches {
    /// A kernel made for video is summed over its frames, which for an image are all the same.
    pub fn load(
        weights: &Weights,
        width: usize,
        side: usize,
        frames: usize,
        levels: [[f32; 256]; 3],
    ) -> Result<Self> {
        let area = side * side;
        let kernel = match (frames, weights.has("weight.1")) {
            (1, _) => weights.values("weight", &[width, 3, side, side])?,
            // GGUF keeps two frames apart.
            (_, true) => {
                let frame = |name| weights.values(name, &[width, 3, side, side]);
                frame("weight")?
                    .iter()
                    .zip(frame("weight.1")?)
                    .map(|(first, second)| first + second)
                    .collect()
            }
            _ => {
                let all = weights.values("weight", &[width, 3, frames, side, side])?;
                let sum = |channel: &[f32], at: usize| channel[at..].iter().step_by(area).sum::<f32>();
                all.chunks(frames * area)
                    .flat_map(|channel| (0..area).map(move |at| sum(channel, at)))
                    .collect()
            }
        };
        Ok(Self { side, levels, embedding: weights.linear_of(&kernel, 3 * area)? })
    }

    fn embed(&self, tile: &Tile, places: &[[usize; 2]], backend: &dyn Backend) -> Tensor<2> {
        let width = 3 * self.side * self.side;
        let mut values = Vec::with_capacity(places.len() * width);
        for &[row, column] in places {
            for (channel, levels) in self.levels.iter().enumerate() {
                for line in tile.picture.square(self.side, row, column) {
                    values.extend(
                        line.as_chunks::<3>().0.iter().map(|pixel| levels[usize::from(pixel[channel])]),
                    );
                }
            }
        }
        self.embedding.forward(backend.upload(values, width))
    }
}

impl Vit {
    /// Returns the outputs of the layers at `taps` and of the last: a row for each patch, block after block.
    pub fn forward(
        &self,
        tile: &Tile,
        taps: &[usize],
        backend: &dyn Backend,
        still_wanted: StillWanted,
    ) -> Result<Vec<Tensor<2>>> {
        let (windows, area) = (self.blocks_by_window(tile), self.block * self.block);
        let blocks = windows.concat();
        let corners =
            blocks.iter().map(|block| [block / tile.columns, block % tile.columns].map(|at| at * self.block));
        let places: Vec<_> = corners
            .flat_map(|[row, column]| {
                (0..area).map(move |at| [row + at / self.block, column + at % self.block])
            })
            .collect();

        let mut x = self.patches.embed(tile, &places, backend);
        if let Some((table, side)) = &self.positions {
            let grid = [tile.rows, tile.columns].map(|len| len * self.block);
            x = x + backend.upload(stretch(table, *side, grid, &places), self.heads * self.head_dim);
        }
        let angles = self.rotates.then(|| backend.upload(self.angles(&places), self.head_dim));

        let lens: Vec<_> = windows.iter().map(|window| window.len() * area).collect();
        let pages: Vec<u32> = (0..lens.iter().map(|len| len.div_ceil(PAGE_TOKENS) as u32).sum()).collect();
        let mut cache = backend.kv_cache(self.cache_type, self.heads, self.head_dim);
        cache.grow(pages.len(), pages.len())?;
        let (whole, windowed) = (spans(&[places.len()], &pages), spans(&lens, &pages));

        let mut outputs = Vec::new();
        for (index, layer) in self.layers.iter().enumerate() {
            still_wanted()?;
            let is_full = self.windows.as_ref().is_none_or(|windows| windows.full_layers.contains(&index));
            let spans = if is_full { &whole } else { &windowed };
            let mut view =
                View { backend, cache: &mut *cache, spans, head_dim: self.head_dim, angles: angles.as_ref() };
            x = layer.forward(x, &mut view)?;
            outputs.extend(taps.contains(&index).then(|| x.clone()));
        }
        outputs.push(x);
        Ok(outputs.into_iter().map(|x| in_order(x, &blocks, area, backend)).collect())
    }

    /// The numbers of the blocks in each window.
    fn blocks_by_window(&self, tile: &Tile) -> Vec<Vec<usize>> {
        let side = self.windows.as_ref().map_or(tile.tokens(), |windows| windows.side);
        let across = tile.columns.div_ceil(side);
        let mut windows = vec![Vec::new(); tile.rows.div_ceil(side) * across];
        for block in 0..tile.tokens() {
            windows[block / tile.columns / side * across + block % tile.columns / side].push(block);
        }
        windows
    }

    /// Half of a head's pairs turn with the row, and half with the column.
    fn angles(&self, places: &[[usize; 2]]) -> Vec<f32> {
        let pairs = self.head_dim / 4;
        let frequencies: Vec<_> =
            (0..pairs).map(|pair| 1.0 / ROPE_THETA.powf(pair as f32 / pairs as f32)).collect();
        let mut table = Vec::with_capacity(places.len() * self.head_dim);
        for place in places {
            for function in [f32::cos, f32::sin] {
                for &at in place {
                    table.extend(frequencies.iter().map(|frequency| function(at as f32 * frequency)));
                }
            }
        }
        table
    }
}

fn spans<'a>(lens: &[usize], mut pages: &'a [u32]) -> Vec<Span<'a>> {
    let span = |&len: &usize| {
        let own;
        (own, pages) = pages.split_at(len.div_ceil(PAGE_TOKENS));
        Span { start: 0, len, ahead: usize::MAX, pages: own }
    };
    lens.iter().map(span).collect()
}

/// Interpolates a square table bilinearly, with its corners on those of the grid.
fn stretch(table: &[f32], side: usize, grid: [usize; 2], places: &[[usize; 2]]) -> Vec<f32> {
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
