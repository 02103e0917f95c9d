//! Weights that stay quantized on the GPU, and their products with activations.

mod format;
mod fragments;
mod launch;
mod portable;
mod rounding;
mod stack;
mod tiling;
mod unpack;
mod warpgroups;
mod warps;

use std::ops::Range;

use cubecl::server::Handle;
use format::{CHUNK, Format, TILE_ROWS, Tile};
use hanzo_engine_cpu::{DType, Isa, MatrixSource, RowScratch};
pub use launch::InputActivation;
pub use stack::ExpertMatrices;

use crate::{Error, Gpu, bounds};

const MAX_MERGED: usize = 3;
/// Weights are packed and sent this much at a time, so that the host never holds much of them.
const MAX_PIECE_BYTES: usize = 1 << 29;

/// A linear layer to load.
pub struct LinearSource<'a> {
    /// Its weights.
    pub matrix: MatrixSource<'a>,
    /// The type to keep them in.
    pub dtype: DType,
    /// A value for each output.
    pub bias: Option<&'a [f32]>,
}

/// Layers that take the same input.
pub struct Matrices(Vec<Merged>);

/// Neighbouring layers of one type, which run as one kernel.
struct Merged {
    format: Format,
    columns: usize,
    rows: Vec<usize>,
    biases: Handle,
    pieces: Vec<Piece>,
}

/// As many tiles as one buffer can hold.
struct Piece {
    tiles: Range<usize>,
    codes: Handle,
    extras: Handle,
}

impl Gpu {
    /// Converts and packs the layers on `threads` threads, and sends them to the GPU.
    pub fn load_matrices(&self, layers: &[LinearSource], threads: usize) -> Result<Matrices, Error> {
        let runs = layers.chunk_by(|a, b| a.dtype == b.dtype).flat_map(|run| run.chunks(MAX_MERGED));
        runs.map(|layers| self.load_merged(layers, threads)).collect::<Result<_, _>>().map(Matrices)
    }

    fn load_merged(&self, layers: &[LinearSource], threads: usize) -> Result<Merged, Error> {
        let matrices = Vec::from_iter(layers.iter().map(|layer| layer.matrix));
        bounds::merged(&matrices, layers[0].dtype.block_len());
        let (format, columns) = (Format::of(layers[0].dtype), layers[0].matrix.columns);
        let tiles: Vec<_> = layers
            .iter()
            .flat_map(|layer| (0..layer.matrix.rows()).step_by(TILE_ROWS).map(move |first| (layer, first)))
            .collect();
        let bias = |&(layer, first): &(&LinearSource, usize)| {
            std::array::from_fn(|row| {
                layer.bias.and_then(|bias| bias.get(first + row)).copied().unwrap_or(0.0)
            })
        };
        let biases: Vec<[f32; TILE_ROWS]> = tiles.iter().map(bias).collect();
        let [codes, extras] = format.tile_words(columns.div_ceil(CHUNK));
        let per_piece = (self.buffer_limit.min(MAX_PIECE_BYTES) / 4 / codes.max(extras)).max(1);
        let keep = |words: Vec<u32>| self.keep(|| self.upload(words));
        let piece = |(index, tiles): (usize, &[(&LinearSource, usize)])| {
            let [codes, extras] = pack(tiles, format, threads);
            Ok(Piece {
                tiles: index * per_piece..index * per_piece + tiles.len(),
                codes: keep(codes)?,
                extras: keep(extras)?,
            })
        };
        Ok(Merged {
            format,
            columns,
            rows: layers.iter().map(|layer| layer.matrix.rows()).collect(),
            biases: keep(bytemuck::cast_slice(&biases).to_vec())?,
            pieces: tiles.chunks(per_piece).enumerate().map(piece).collect::<Result<_, Error>>()?,
        })
    }
}

/// Each tile is a layer and its first row. Neither result is empty, since a buffer cannot be.
fn pack(tiles: &[(&LinearSource, usize)], format: Format, threads: usize) -> [Vec<u32>; 2] {
    let columns = tiles[0].0.matrix.columns;
    let (chunks, share) = (columns.div_ceil(CHUNK), tiles.len().div_ceil(threads));
    let [code_words, extra_words] = format.tile_words(chunks);
    let [mut codes, mut extras] =
        [code_words, extra_words].map(|words| vec![0; (words * tiles.len()).max(4)]);
    std::thread::scope(|scope| {
        let (mut codes, mut extras) = (&mut codes[..], &mut extras[..]);
        for tiles in tiles.chunks(share) {
            let take = |words: &mut _, len: usize| {
                <[u32]>::split_off_mut(words, ..len * tiles.len()).unwrap_or_default()
            };
            let (codes, extras) = (take(&mut codes, code_words), take(&mut extras, extra_words));
            scope.spawn(move || {
                let (isa, mut scratch) = (Isa::best(), RowScratch::default());
                for (index, &(LinearSource { matrix, .. }, first)) in tiles.iter().enumerate() {
                    let mut tile = Tile {
                        format,
                        chunks,
                        codes: &mut codes[index * code_words..],
                        extras: &mut extras[index * extra_words..],
                    };
                    for row in first..matrix.rows().min(first + TILE_ROWS) {
                        tile.put_row(row - first, matrix.row_as(isa, row, format.dtype, &mut scratch));
                    }
                }
            });
        }
    });
    [codes, extras]
}
