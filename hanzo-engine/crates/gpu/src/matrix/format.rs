//! How weights lie on the GPU, and packing them so.
//!
//! A tile is 16 rows, and a chunk is 64 of its columns, shared among 32 lanes as the matrix units want them. Lane
//! `4g + t` has columns `16t..16t + 16` of rows `g` and `g + 8`, as 16 pairs of neighbours: pair `p` is of row
//! `g + 8 (p % 2)`. Those columns are in one group of every block format, so a lane needs one scale for each row.
//!
//! A code's bits are split into planes, each of which keeps the two codes of a pair in the two halves of a word.
//! The plane of whole nibbles is in `codes`, and is read four words at a time. The planes of two bits and of one, and
//! the scales, are in `extras`. A block of one group has its scale repeated for each 32 columns, and a short
//! block of several has one for each 16.

use half::f16;
use hanzo_engine_cpu::{Codebook, DType, QuantBlock};

use crate::ptx::LANES;

pub(crate) const TILE_ROWS: usize = 16;
pub(crate) const CHUNK: usize = 64;
pub(super) const PAIRS: usize = 16;
/// The chunks in a block of a K-quant.
pub(super) const LONG_BLOCK: usize = 4;
/// Is added to signed bytes, so that all are unsigned.
pub(super) const BYTE_ZERO: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Format {
    pub dtype: DType,
    /// Of a weight's code, and so the words of codes that a lane has in a chunk.
    pub bits: usize,
    /// Those that are in `codes`.
    pub wide_bits: usize,
    pub zero: u32,
    /// A word has two rows' scales, and a second has their minimums. A float type has none.
    pub scale_words: usize,
    /// For a chunk of a K-quant: words of two rows' group scales, with their minimums or the next lane's scales between.
    pub group_words: usize,
    /// How many lanes share a scale, unless it is a K-quant.
    pub scale_lanes: usize,
    /// The levels that the codes stand for, as unsigned bytes, and the F16 that multiplies them.
    pub table: Option<([u32; 4], u16)>,
}

impl Format {
    pub fn of(dtype: DType) -> Self {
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
                table: None,
            };
        };
        let (bits, scale_words) = (coding.bits, 1 + usize::from(coding.has_min));
        let is_grouped = dtype.block_len() > coding.group_len && dtype.block_len() == LONG_BLOCK * CHUNK;
        let group_words = if is_grouped { 4 * scale_words * CHUNK / coding.group_len } else { 0 };
        let table = coding.codebook.map(|Codebook { levels, unit }| {
            (bytemuck::cast(levels.map(|level| level as u8 ^ BYTE_ZERO as u8)), f16::from_f32(unit).to_bits())
        });
        let zero = if bits == 8 || table.is_some() { BYTE_ZERO } else { coding.zero.into() };
        let scale_lanes = (coding.group_len / 16).min(2);
        Self { dtype, bits, wide_bits: bits & !3, zero, scale_words, group_words, scale_lanes, table }
    }

    pub fn table_word(self, index: usize) -> u32 {
        self.table.map_or(0, |(words, _)| words[index])
    }

    /// What multiplies every scale.
    pub fn unit(self) -> f16 {
        self.table.map_or(f16::ONE, |(_, unit)| f16::from_bits(unit))
    }

    /// The words that a lane holds for a chunk: its codes, its scales, and its group word.
    pub fn registers(self) -> usize {
        self.bits + self.scale_words + self.group_words.min(1)
    }

    /// The width of each plane, and the number of bits below it.
    pub fn plane(self, index: usize) -> (usize, usize) {
        [(self.wide_bits, 0), (self.bits & 2, self.wide_bits), (self.bits & 1, self.bits & !1)][index]
    }

    /// Where a chunk's scales start among its extras.
    pub fn narrow_words(self) -> usize {
        LANES * (self.bits - self.wide_bits)
    }

    pub fn chunk_extras(self) -> usize {
        self.narrow_words()
            + if self.group_words > 0 {
                self.group_words
            } else {
                LANES / self.scale_lanes * self.scale_words
            }
    }

    /// The scales of a K-quant's block. They follow all the chunks of their tile.
    pub fn block_extras(self) -> usize {
        if self.group_words > 0 { TILE_ROWS / 2 * self.scale_words } else { 0 }
    }

    /// The lengths of a tile's codes and extras.
    pub fn tile_words(self, chunks: usize) -> [usize; 2] {
        [
            chunks * LANES * self.wide_bits,
            chunks * self.chunk_extras() + chunks / LONG_BLOCK * self.block_extras(),
        ]
    }
}

/// One tile's words, which start as zeros.
pub(super) struct Tile<'a> {
    pub format: Format,
    pub chunks: usize,
    pub codes: &'a mut [u32],
    pub extras: &'a mut [u32],
}

impl Tile<'_> {
    /// `bytes` is the row as a file stores it.
    pub fn put_row(&mut self, row: usize, bytes: &[u8]) {
        let dtype = self.format.dtype;
        if dtype.is_quantized() {
            return dtype
                .read_blocks(bytes, |index, block| self.put_block(row, index * dtype.block_len(), block));
        }
        let words_per_pair = self.format.bits / 16;
        for (index, bytes) in bytes.chunks(4).enumerate() {
            let (column, word) = (
                index / words_per_pair * 2,
                bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte)),
            );
            *self.word(
                column / CHUNK,
                lane_of(row, column),
                pair_of(row, column) * words_per_pair + index % words_per_pair,
            ) = word;
        }
    }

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

    fn put_scales(&mut self, row: usize, column: usize, block: &QuantBlock, run: usize) {
        let (format, chunk, lane, shift) = (self.format, column / CHUNK, lane_of(row, column), row / 8 * 16);
        let own = chunk * format.chunk_extras() + format.narrow_words();
        let start = match format.group_words {
            0 => own + lane / format.scale_lanes * format.scale_words,
            _ => {
                self.chunks * format.chunk_extras()
                    + chunk / LONG_BLOCK * format.block_extras()
                    + row % 8 * format.scale_words
            }
        };
        let has_own = format.group_words == 0 && format.scale_lanes == 1;
        let scale = if has_own { block.scale * f16::from(block.group_scales[run]) } else { block.scale };
        for (index, scale) in [scale, block.min_scale].into_iter().enumerate().take(format.scale_words) {
            self.extras[start + index] |= u32::from(scale.to_bits()) << shift;
        }
        if let Some(coding) = format.dtype.coding().filter(|_| format.group_words > 0) {
            let (group, byte) = (run * 16 / coding.group_len, |value: i8| u32::from(value as u8) ^ BYTE_ZERO);
            let bytes = match coding.has_min {
                true => byte(block.group_scales[group]) | byte(-block.group_mins[group]) << 8,
                false => byte(block.group_scales[group]) << (lane % 2 * 8),
            };
            self.extras[own + lane * format.group_words / LANES] |= bytes << shift;
        }
    }

    fn word(&mut self, chunk: usize, lane: usize, index: usize) -> &mut u32 {
        let format = self.format;
        match index.checked_sub(format.wide_bits) {
            None => &mut self.codes[((chunk * format.wide_bits + index) / 4 * LANES + lane) * 4 + index % 4],
            Some(index) => &mut self.extras[chunk * format.chunk_extras() + index * LANES + lane],
        }
    }
}

fn lane_of(row: usize, column: usize) -> usize {
    row % 8 * 4 + column % CHUNK / 16
}

fn pair_of(row: usize, column: usize) -> usize {
    column % 16 / 2 * 2 + row / 8
}
