//! What all the matmul kernels share: loading and dequantizing a lane's weights, and locating an output.

use cubecl::prelude::*;
use hanzo_engine_cpu::DType;

use super::format::{BYTE_ZERO, CHUNKS_PER_K_BLOCK, Format, TILE_ROWS};
use crate::floats::{F16, Floats, Words, widen};
use crate::ptx::LANES;

/// The sizes of one launch, on one piece of up to three fused matrices whose tiles follow each other.
#[derive(CubeLaunch, CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct MatmulShape {
    pub tokens: usize,
    pub columns: usize,
    pub chunks: usize,
    /// The piece is the tiles `first_tile..first_tile + tiles` of the fused matrices.
    pub first_tile: usize,
    pub tiles: usize,
    /// The number of rows in each matrix, which is zero for one that is absent.
    pub rows_0: usize,
    pub rows_1: usize,
    pub rows_2: usize,
    /// The offsets of the second and third matrices' outputs.
    pub start_1: usize,
    pub start_2: usize,
    /// The number of jobs of a grouped GEMM, or zero for a plain matmul.
    pub jobs: usize,
    pub experts: usize,
    /// The number of consecutive routes that read one row of the input. It is one in a plain matmul.
    pub routes_per_token: usize,
    /// The power of two that brings the piece's weights into the range of F16.
    pub weight_gain: f32,
}

/// Loads a lane's words for a chunk into `registers`, from `at` on: codes, then scales, then any group
/// scales.
#[cube]
pub(super) fn load(
    codes: &[Words],
    extras: &[u32],
    chunks: usize,
    tile: usize,
    chunk: usize,
    lane: usize,
    registers: &mut Array<u32>,
    #[comptime] at: usize,
    #[comptime] format: Format,
) {
    let vectors = comptime![format.wide_bits / 4];
    #[unroll]
    for vector in 0..vectors {
        let words = codes[((tile * chunks + chunk) * vectors + vector) * LANES + lane];
        #[unroll]
        for word in 0..4usize {
            registers[at + 4 * vector + word] = words.extract(word);
        }
    }
    if comptime![format.scale_words > 0] {
        let (per_chunk, per_block) = (comptime![format.chunk_extras()], comptime![format.block_extras()]);
        let start = tile * (chunks * per_chunk + chunks / CHUNKS_PER_K_BLOCK * per_block);
        #[unroll]
        for word in 0..comptime![format.bits - format.wide_bits] {
            registers[at + format.wide_bits + word] = extras[start + chunk * per_chunk + word * LANES + lane];
        }
        let chunk_scales_at = start + chunk * per_chunk + comptime![format.narrow_words()];
        let mut scales = chunk_scales_at + lane / format.scale_lanes * format.scale_words;
        if comptime![format.group_words > 0] {
            registers[at + format.bits + format.scale_words] =
                extras[chunk_scales_at + lane * format.group_words / LANES];
            scales = start
                + chunks * per_chunk
                + chunk / CHUNKS_PER_K_BLOCK * per_block
                + lane / 4 * format.scale_words;
        }
        #[unroll]
        for word in 0..format.scale_words {
            registers[at + format.bits + word] = extras[scales + word];
        }
    }
}

/// Joins the planes of a pair's two codes, and looks them up in any codebook. They are in the halves of the
/// result.
#[cube]
pub(super) fn codes_of(
    registers: &Array<u32>,
    #[comptime] at: usize,
    #[comptime] pair: usize,
    #[comptime] format: Format,
) -> u32 {
    let mut codes = 0u32;
    #[unroll]
    for plane in 0..3usize {
        let (width, below) = (comptime![format.plane(plane).0], comptime![format.plane(plane).1]);
        if comptime![width > 0] {
            let word =
                registers[comptime![at + below + pair * width / 16]] >> comptime![(pair * width % 16) as u32];
            codes |= (word & comptime![((1_u32 << width) - 1) * 0x1_0001]) << comptime![below as u32];
        }
    }
    if comptime![format.codebook.is_some()] {
        codes = look_up(codes, format) | (look_up(codes >> 16, format) << 16);
    }
    codes
}

/// The levels of a pair of FP8 codes, as F16 values. Packing has flipped their signs, as it does for any code
/// of 8 bits.
#[cube]
pub(super) fn fp8_levels(codes: u32) -> u32 {
    (((codes ^ 0x0080_0080_u32) & 0x0080_0080_u32) << 8) | ((codes & 0x007f_007f_u32) << 7)
}

/// The codebook's level for the code in the lowest four bits.
#[cube]
fn look_up(code: u32, #[comptime] format: Format) -> u32 {
    let is_even = (code & 4) == 0;
    let low = select(is_even, comptime![format.codebook_word(0)], comptime![format.codebook_word(1)]);
    let high = select(is_even, comptime![format.codebook_word(2)], comptime![format.codebook_word(3)]);
    (select((code & 8) == 0, low, high) >> ((code & 3) * 8)) & 255
}

/// The two rows' group scales if `part` is 0, or their group minimums if it is 1, in the halves of a word.
#[cube]
pub(super) fn group_factors(
    registers: &Array<u32>,
    lane: usize,
    #[comptime] at: usize,
    #[comptime] part: usize,
    #[comptime] format: Format,
) -> u32 {
    let byte = if comptime![format.scale_words == 2] { part.runtime() } else { lane % 2 };
    (registers[at + format.bits + format.scale_words] >> (8 * byte as u32)) & 0x00ff_00ff_u32
}

/// The scale and the minimum of a lane's weights in row `g + 8 × half`.
#[cube]
pub(super) fn factors_of(
    registers: &Array<u32>,
    lane: usize,
    #[comptime] half: usize,
    #[comptime] format: Format,
) -> (f32, f32) {
    let shift = comptime![16 * half as u32];
    let mut factors = Floats::new(0.0);
    #[unroll]
    for part in 0..format.scale_words {
        let mut factor = widen(registers[format.bits + part] >> shift, F16);
        if comptime![format.group_words > 0] {
            let byte = (group_factors(registers, lane, 0usize, part, format) >> shift) & 255;
            factor *= f32::cast_from(byte) - comptime![BYTE_ZERO as f32];
        }
        if comptime![format.codebook.is_some()] {
            factor *= comptime![format.unit().to_f32()];
        }
        factors.insert(part, factor);
    }
    (factors.extract(0usize), factors.extract(1usize))
}

/// Dequantizes a lane's weights for a chunk, as eight vectors: the first four columns of row `g`, the same of
/// row `g + 8`, the next four of row `g`, and so on.
#[cube]
pub(super) fn weights_of(
    codes: &[Words],
    extras: &[u32],
    chunks: usize,
    tile: usize,
    chunk: usize,
    lane: usize,
    #[comptime] format: Format,
) -> Array<Floats> {
    let mut registers = Array::<u32>::new(comptime![format.registers()]);
    load(codes, extras, chunks, tile, chunk, lane, &mut registers, 0usize, format);
    let mut weights = Array::<Floats>::new(8usize);
    #[unroll]
    for half in 0..2usize {
        let (scale, minimum) = factors_of(&registers, lane, half, format);
        #[unroll]
        for step in 0..4usize {
            let mut vector = Floats::new(0.0);
            #[unroll]
            for index in 0..4usize {
                let (pair, side) = (comptime![4 * step + index / 2 * 2 + half], comptime![index % 2]);
                let weight = if comptime![format.dtype == DType::F32] {
                    f32::reinterpret(registers[2 * pair + side])
                } else if comptime![format.dtype == DType::BF16] {
                    f32::reinterpret((registers[pair] >> comptime![16 * side as u32]) << 16)
                } else if comptime![format.dtype == DType::F16] {
                    widen(registers[pair] >> comptime![16 * side as u32], F16)
                } else if comptime![format.dtype == DType::F8E4M3] {
                    let levels = fp8_levels(codes_of(&registers, 0usize, pair, format));
                    widen(levels >> comptime![16 * side as u32], F16) * scale
                } else {
                    let code =
                        (codes_of(&registers, 0usize, pair, format) >> comptime![16 * side as u32]) & 255;
                    (f32::cast_from(code) - comptime![format.zero as f32]) * scale + minimum
                };
                vector.insert(index, weight);
            }
            weights[2 * step + half] = vector;
        }
    }
    weights
}

/// Four of a token's activations. A column beyond the last repeats the last, and its weights are zeros.
#[cube]
pub(super) fn inputs_at(x: &[f32], shape: MatmulShape, token: usize, column: usize) -> Floats {
    let mut inputs = Floats::new(0.0);
    #[unroll]
    for index in 0..4usize {
        inputs.insert(index, x[token * shape.columns + min(column + index, shape.columns - 1)]);
    }
    inputs
}

/// Where the outputs of one row go: the index for the first token, and the stride between tokens. Rows are
/// numbered over all the tiles of the fused matrices, and the stride is zero for one that is only padding.
#[cube]
pub(super) fn output_position(shape: MatmulShape, padded_row: usize) -> (usize, usize) {
    let first = shape.rows_0.div_ceil(TILE_ROWS) * TILE_ROWS;
    let second = shape.rows_1.div_ceil(TILE_ROWS) * TILE_ROWS;
    let (mut row, mut rows, mut start) = (padded_row, shape.rows_0, 0usize);
    if row >= first + second {
        row -= first + second;
        rows = shape.rows_2;
        start = shape.start_2;
    } else if row >= first {
        row -= first;
        rows = shape.rows_1;
        start = shape.start_1;
    }
    (start + row, select(row < rows, rows, 0usize))
}
