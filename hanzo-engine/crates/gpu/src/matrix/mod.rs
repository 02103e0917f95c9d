//! Weights that stay quantized on the GPU, and their matmuls with activations.
//!
//! At load time the host repacks each matrix into *tiles* of 16 rows and *chunks* of 64 columns, arranged as
//! the tensor cores' fragments are. A kernel then loads its codes straight from global memory into registers
//! and dequantizes them there. The other kernels read the same layout.
//!
//! Up to three layers that take the same input, such as Q, K and V, are fused into one launch.
//!
//! | Module | Job |
//! |---|---|
//! | `format` | The weight layout, and packing into it |
//! | `choice`, `autotune`, `tiling` | Choose a kernel and its tiling from the number of tokens |
//! | `matmul` | Launches it |
//! | `grouped_gemm`, `task` | Sort a mixture's tokens by expert, and tell a cube its share of any matmul |
//! | `unpack`, `fragments` | Dequantize a lane's weights, to F32 or to tensor core fragments |
//! | `rounding` | Rounds activations to 16 bits for the tensor cores |
//! | `portable` | Matmuls in F32 for any GPU, and the embedding lookup |
//! | `integer_dot` | The matmul of few tokens, on bytes |
//! | `cooperative` | The matmul of many tokens, on any API's tensor cores |
//! | `tensor_core_mma`, `tensor_core_wgmma` | Matmuls in PTX on Ampere and later, and large ones on Hopper |

mod autotune;
mod choice;
mod cooperative;
mod format;
mod fragments;
mod grouped_gemm;
mod integer_dot;
mod matmul;
mod portable;
mod rounding;
mod task;
mod tensor_core_mma;
mod tensor_core_wgmma;
mod tiling;
mod unpack;

use std::ops::Range;

pub(crate) use autotune::Tuning;
pub(crate) use choice::MatmulKernel;
use format::{CHUNK, Format, TILE_ROWS, Tile};
pub use grouped_gemm::ExpertMatrices;
use hanzo_engine_cpu::{DType, Isa, MatrixSource, RowScratch};
pub use matmul::InputActivation;

use crate::failures::Persistent;
use crate::{Error, Gpu, bounds};

/// The most layers in one launch.
const MAX_FUSED: usize = 3;
/// Weights are packed and uploaded this much at a time, so that the host never holds much of them.
const MAX_PIECE_BYTES: usize = 1 << 29;

/// A linear layer to load.
pub struct LinearSource<'a> {
    /// The weights, with a row for each output.
    pub matrix: MatrixSource<'a>,
    /// The type to keep the weights in on the GPU.
    pub dtype: DType,
    /// A bias for each output.
    pub bias: Option<&'a [f32]>,
}

/// Linear layers that take the same input, on the GPU.
pub struct Matrices(Vec<FusedMatrices>);

/// Consecutive layers of one type, whose tiles follow each other and run as one launch.
struct FusedMatrices {
    format: Format,
    columns: usize,
    /// The number of rows in each layer.
    rows: Vec<usize>,
    /// A bias for each row of each tile, padding included.
    biases: Persistent,
    pieces: Vec<Piece>,
}

/// A range of tiles that fits in one buffer. A large matrix takes several, and a launch for each.
struct Piece {
    tiles: Range<usize>,
    codes: Persistent,
    extras: Persistent,
    /// The power of two that brings the weights into the range of F16.
    gain: f32,
}

/// The rows of a layer that make one tile.
struct TileSource<'a> {
    layer: &'a LinearSource<'a>,
    first_row: usize,
}

impl TileSource<'_> {
    /// The bias of each row, which is zero for padding and for a layer that has none.
    fn biases(&self) -> [f32; TILE_ROWS] {
        let bias = self.layer.bias.unwrap_or_default();
        std::array::from_fn(|row| bias.get(self.first_row + row).copied().unwrap_or(0.0))
    }
}

impl Gpu {
    /// Converts and packs the layers on `threads` threads, and uploads them.
    pub fn load_matrices(&self, layers: &[LinearSource], threads: usize) -> Result<Matrices, Error> {
        let runs = layers.chunk_by(|a, b| a.dtype == b.dtype).flat_map(|run| run.chunks(MAX_FUSED));
        runs.map(|layers| self.load_fused(layers, threads)).collect::<Result<_, _>>().map(Matrices)
    }

    fn load_fused(&self, layers: &[LinearSource], threads: usize) -> Result<FusedMatrices, Error> {
        let matrices = Vec::from_iter(layers.iter().map(|layer| layer.matrix));
        bounds::fused_matrices(&matrices, layers[0].dtype.block_len());
        let format = Format::new(layers[0].dtype);
        let columns = layers[0].matrix.columns;
        let mut tiles = Vec::new();
        for layer in layers {
            let first_rows = (0..layer.matrix.rows()).step_by(TILE_ROWS);
            tiles.extend(first_rows.map(|first_row| TileSource { layer, first_row }));
        }
        let upload = |words: Vec<u32>| self.allocate_persistent(|| self.upload(words));
        let biases = upload(tiles.iter().flat_map(TileSource::biases).map(f32::to_bits).collect())?;

        let [code_words, extra_words] = format.tile_words(columns.div_ceil(CHUNK));
        let piece_words = self.buffer_limit.min(MAX_PIECE_BYTES) / 4;
        let tiles_per_piece = (piece_words / code_words.max(extra_words)).max(1);
        let mut pieces = Vec::new();
        for (index, tiles) in tiles.chunks(tiles_per_piece).enumerate() {
            let [codes, extras] = pack(tiles, format, threads);
            let first = index * tiles_per_piece;
            pieces.push(Piece {
                tiles: first..first + tiles.len(),
                gain: if format.needs_gain() { bf16_gain(&codes) } else { 1.0 },
                codes: upload(codes)?,
                extras: upload(extras)?,
            });
        }
        let rows = layers.iter().map(|layer| layer.matrix.rows()).collect();
        Ok(FusedMatrices { format, columns, rows, biases, pieces })
    }
}

/// The power of two that brings the largest of these BF16 weights just under 2¹⁵.
fn bf16_gain(codes: &[u32]) -> f32 {
    let exponents = bytemuck::cast_slice::<u32, u16>(codes).iter().map(|&bits| (bits >> 7) as u8);
    // The clamp keeps the gain and the sums far from the limits of F32.
    let largest = exponents.max().unwrap_or(0).clamp(64, 192);
    2.0_f32.powi(rounding::LARGEST_EXPONENT as i32 + 127 - i32::from(largest))
}

/// Packs tiles on `threads` threads, and returns their codes and their extras. Neither is empty, since a
/// buffer cannot be.
fn pack(tiles: &[TileSource], format: Format, threads: usize) -> [Vec<u32>; 2] {
    let columns = tiles[0].layer.matrix.columns;
    let chunks = columns.div_ceil(CHUNK);
    let tiles_per_thread = tiles.len().div_ceil(threads);
    let [code_words, extra_words] = format.tile_words(chunks);
    let [mut codes, mut extras] =
        [code_words, extra_words].map(|words| vec![0; (words * tiles.len()).max(4)]);
    std::thread::scope(|scope| {
        let mut codes = &mut codes[..];
        let mut extras = &mut extras[..];
        for tiles in tiles.chunks(tiles_per_thread) {
            let take = |words: &mut _, len: usize| {
                <[u32]>::split_off_mut(words, ..len * tiles.len()).unwrap_or_default()
            };
            let codes = take(&mut codes, code_words);
            let extras = take(&mut extras, extra_words);
            scope.spawn(move || {
                let isa = Isa::best();
                let mut scratch = RowScratch::default();
                for (index, &TileSource { layer, first_row }) in tiles.iter().enumerate() {
                    let matrix = &layer.matrix;
                    let mut tile = Tile {
                        format,
                        chunks,
                        codes: &mut codes[index * code_words..],
                        extras: &mut extras[index * extra_words..],
                    };
                    for row in first_row..matrix.rows().min(first_row + TILE_ROWS) {
                        tile.put_row(row - first_row, matrix.row_as(isa, row, format.dtype, &mut scratch));
                    }
                }
            });
        }
    });
    [codes, extras]
}
