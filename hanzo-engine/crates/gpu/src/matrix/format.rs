//! The layout of weights on the GPU, and packing into it.
//!
//! A *tile* is 16 rows, and a *chunk* is 64 of its columns. A chunk is shared among a warp's 32 lanes as the
//! tensor cores want their `A` operand. Lane `4g + t` has columns `16t..16t + 16` of rows `g` and `g + 8`, as
//! 16 *pairs* of neighbouring weights: pair `p` is of row `g + 8 (p % 2)`. Those 16 columns are within one
//! group of every block format, so a lane needs only one scale for each row.
//!
//! A code's bits are split into *planes*. Each plane keeps the two codes of a pair in the two halves of a
//! word, so one shift and mask extracts both. A tile is in two buffers:
//!
//! | Buffer | Holds |
//! |---|---|
//! | `codes` | The plane of whole nibbles, or float weights. A lane reads four words at a time |
//! | `extras` | For each chunk the planes of two bits and of one, and its scales; then the block scales of a K-quant |
//!
//! A block of one group has its scale repeated for each 32 columns, and a short block of several groups has a
//! scale for each 16.

use half::f16;
use hanzo_engine_cpu::{Codebook, DType, QuantBlock};

use crate::ptx::LANES;

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const CHUNK: usize = 64;
/// The pairs of weights that a lane has in a chunk.
pub(super) const PAIRS: usize = 16;
/// The chunks in a block of a K-quant.
pub(super) const CHUNKS_PER_K_BLOCK: usize = 4;
/// The zero point that makes signed bytes unsigned.
pub(super) const BYTE_ZERO: u32 = 128;

/// The GPU layout of one weight type. Kernels take it as a compile-time constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Format {
    pub dtype: DType,
    /// The bits in a weight's code. A lane has 32 weights in a chunk, so this is also its number of words of
    /// codes.
    pub bits: usize,
    /// How many of those bits are in `codes`. The rest are in `extras`.
    pub wide_bits: usize,
    /// The zero point of the unpacked levels.
    pub zero: u32,
    /// The words of scales that a lane reads: one with both rows' scales, and one more if they have minimums.
    /// A float type has none.
    pub scale_words: usize,
    /// The words of group scales in a chunk of a K-quant, and zero for other types. A word has two rows'
    /// group scales, interleaved with their minimums or else with the next lane's scales.
    pub group_words: usize,
    /// The number of lanes that share a scale, in a type that is not a K-quant.
    pub scale_lanes: usize,
    /// A codebook's levels as unsigned bytes, and the bits of the F16 unit that multiplies them.
    pub codebook: Option<([u32; 4], u16)>,
}

impl Format {
    pub fn new(dtype: DType) -> Self {
        let Some(coding) = dtype.coding() else {
            let bits = 8 * dtype.block_bytes();
            return Self {
                dtype,
                bits,
                wide_bits: bits,
                zero: 0,
                scale_words: 0,
                group_words: 0,
                scale_lanes: 2,
                codebook: None,
            };
        };
        let bits = coding.bits;
        let scale_words = 1 + usize::from(coding.has_min);
        let is_grouped =
            dtype.block_len() > coding.group_len && dtype.block_len() == CHUNKS_PER_K_BLOCK * CHUNK;
        let group_words = if is_grouped { 4 * scale_words * CHUNK / coding.group_len } else { 0 };
        let codebook = coding.codebook.map(|Codebook { levels, unit }| {
            (bytemuck::cast(levels.map(|level| level as u8 ^ BYTE_ZERO as u8)), f16::from_f32(unit).to_bits())
        });
        let zero = if bits == 8 || codebook.is_some() { BYTE_ZERO } else { coding.zero.into() };
        let scale_lanes = (coding.group_len / 16).min(2);
        Self { dtype, bits, wide_bits: bits & !3, zero, scale_words, group_words, scale_lanes, codebook }
    }

    /// Whether the weights may lie outside the range of F16. Other types' scales are F16 themselves.
    pub fn needs_gain(self) -> bool {
        self.dtype == DType::BF16
    }

    /// Four of the codebook's levels.
    pub fn codebook_word(self, index: usize) -> u32 {
        self.codebook.map_or(0, |(words, _)| words[index])
    }

    /// The codebook's unit, which multiplies every scale, or one if there is no codebook.
    pub fn unit(self) -> f16 {
        self.codebook.map_or(f16::ONE, |(_, unit)| f16::from_bits(unit))
    }

    /// The words that a lane holds for a chunk: its codes, its scales, and its group word.
    pub fn registers(self) -> usize {
        self.bits + self.scale_words + self.group_words.min(1)
    }

    /// The width in bits of plane number `index`, and the number of a code's bits that are below it.
    pub fn plane(self, index: usize) -> (usize, usize) {
        [(self.wide_bits, 0), (self.bits & 2, self.wide_bits), (self.bits & 1, self.bits & !1)][index]
    }

    /// The words of a chunk's narrow planes, which come before its scales in `extras`.
    pub fn narrow_words(self) -> usize {
        LANES * (self.bits - self.wide_bits)
    }

    /// The words that a chunk has in `extras`.
    pub fn chunk_extras(self) -> usize {
        let scales =
            if self.group_words > 0 { self.group_words } else { LANES / self.scale_lanes * self.scale_words };
        self.narrow_words() + scales
    }

    /// The words of block scales for one block of a K-quant. They follow all the chunks of their tile.
    pub fn block_extras(self) -> usize {
        if self.group_words > 0 { TILE_ROWS / 2 * self.scale_words } else { 0 }
    }

    /// The lengths of a tile's codes and extras.
    pub fn tile_words(self, chunks: usize) -> [usize; 2] {
        [
            chunks * LANES * self.wide_bits,
            chunks * self.chunk_extras() + chunks / CHUNKS_PER_K_BLOCK * self.block_extras(),
        ]
    }
}

/// A tile that is being packed. Its words start as zeros.
pub(super) struct Tile<'a> {
    pub format: Format,
    pub chunks: usize,
    pub codes: &'a mut [u32],
    pub extras: &'a mut [u32],
}

impl Tile<'_> {
    /// Packs one row, given as a file stores it.
    pub fn put_row(&mut self, row: usize, bytes: &[u8]) {
        let dtype = self.format.dtype;
        if dtype.is_quantized() {
            return dtype
                .read_blocks(bytes, |index, block| self.put_block(row, index * dtype.block_len(), block));
        }
        let words_per_pair = self.format.bits / 16;
        for (index, bytes) in bytes.chunks(4).enumerate() {
            let column = index / words_per_pair * 2;
            let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
            *self.word(
                column / CHUNK,
                lane_of(row, column),
                pair_of(row, column) * words_per_pair + index % words_per_pair,
            ) = word;
        }
    }

    /// Packs one quantization block of a row, which starts at column `first`.
    fn put_block(&mut self, row: usize, first: usize, block: &QuantBlock) {
        let format = self.format;
        let flip = if format.bits == 8 { BYTE_ZERO as u8 } else { 0 };
        for (run, codes) in block.codes[..format.dtype.block_len()].as_chunks::<16>().0.iter().enumerate() {
            let column = first + 16 * run;
            let mut words = [0; 8];
            for (width, below) in (0..3).map(|index| format.plane(index)).filter(|&(width, _)| width > 0) {
                for (index, pair) in codes.as_chunks::<2>().0.iter().enumerate() {
                    let [low, high] = pair.map(|code| u32::from(code ^ flip) >> below & ((1 << width) - 1));
                    let at = (2 * index + row / 8) * width;
                    words[below + at / 16] |= (low | high << 16) << (at % 16);
                }
            }
            for (index, word) in words.into_iter().enumerate().take(format.bits) {
                *self.word(column / CHUNK, lane_of(row, column), index) |= word;
            }
            self.put_scales(row, column, block, run);
        }
    }

    /// Packs the scales for run number `run` of 16 columns in a block, which starts at `column` of the row.
    fn put_scales(&mut self, row: usize, column: usize, block: &QuantBlock, run: usize) {
        let format = self.format;
        let chunk = column / CHUNK;
        let lane = lane_of(row, column);
        let shift = row / 8 * 16;
        let chunk_scales_at = chunk * format.chunk_extras() + format.narrow_words();
        let start = match format.group_words {
            0 => chunk_scales_at + lane / format.scale_lanes * format.scale_words,
            _ => {
                self.chunks * format.chunk_extras()
                    + chunk / CHUNKS_PER_K_BLOCK * format.block_extras()
                    + row % 8 * format.scale_words
            }
        };
        let has_scale_per_run = format.group_words == 0 && format.scale_lanes == 1;
        let scale =
            if has_scale_per_run { block.scale * f16::from(block.group_scales[run]) } else { block.scale };
        for (index, scale) in [scale, block.min_scale].into_iter().enumerate().take(format.scale_words) {
            self.extras[start + index] |= u32::from(scale.to_bits()) << shift;
        }
        if let Some(coding) = format.dtype.coding().filter(|_| format.group_words > 0) {
            let group = run * 16 / coding.group_len;
            let byte = |value: i8| u32::from(value as u8) ^ BYTE_ZERO;
            let bytes = if coding.has_min {
                byte(block.group_scales[group]) | byte(-block.group_mins[group]) << 8
            } else {
                byte(block.group_scales[group]) << (lane % 2 * 8)
            };
            self.extras[chunk_scales_at + lane * format.group_words / LANES] |= bytes << shift;
        }
    }

    /// Word number `index` of a lane's codes for a chunk, in whichever buffer holds it.
    fn word(&mut self, chunk: usize, lane: usize, index: usize) -> &mut u32 {
        let format = self.format;
        match index.checked_sub(format.wide_bits) {
            None => &mut self.codes[((chunk * format.wide_bits + index) / 4 * LANES + lane) * 4 + index % 4],
            Some(index) => &mut self.extras[chunk * format.chunk_extras() + index * LANES + lane],
        }
    }
}

/// The lane that holds a weight.
fn lane_of(row: usize, column: usize) -> usize {
    row % 8 * 4 + column % CHUNK / 16
}

/// The pair, among its lane's, that holds a weight.
fn pair_of(row: usize, column: usize) -> usize {
    column % 16 / 2 * 2 + row / 8
}
