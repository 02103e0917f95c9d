//! What the tensor core matmuls share: dequantizing weights into `A` fragments, and storing the sums.

use cubecl::prelude::*;
use hanzo_engine_cpu::DType;

use super::format::{BYTE_ZERO, Format, PAIRS, TILE_ROWS};
use super::tiling::OCTET;
use super::unpack::{MatmulShape, codes_of, fp8_levels, group_factors, output_position};
use crate::floats::{Floats, Words};
use crate::ptx::{LANES, halves, pair_fma, pair_of_integers};

/// Dequantizes a lane's words for a chunk, which are in `registers` from `at` on, into pairs of 16-bit
/// weights, which go in `pairs` from `to` on.
#[cube]
pub(super) fn unpack(
    registers: &Array<u32>,
    #[comptime] at: usize,
    pairs: &mut Array<u32>,
    #[comptime] to: usize,
    #[comptime] format: Format,
) {
    // Four pairs: the scale of row `g` twice over, the same for row `g + 8`, and then their minimums
    // likewise.
    let mut factors = Words::new(0u32);
    #[unroll]
    for part in 0..format.scale_words {
        let mut both = registers[at + format.bits + part];
        if comptime![format.group_words > 0] {
            let groups = group_factors(registers, UNIT_POS as usize, at, part, format);
            both = pair_fma(both, pair_of_integers(groups, BYTE_ZERO), 0u32);
        }
        if comptime![format.codebook.is_some()] {
            both = pair_fma(both, comptime![u32::from(format.unit().to_bits()) * 0x1_0001], 0u32);
        }
        factors.insert(2 * part, halves(both, both, 0usize));
        factors.insert(2 * part + 1, halves(both, both, 1usize));
    }
    #[unroll]
    for pair in 0..PAIRS {
        pairs[to + pair] = if comptime![format.scale_words == 0] {
            registers[at + pair]
        } else if comptime![format.dtype == DType::F8E4M3] {
            let levels = fp8_levels(codes_of(registers, at, pair, format));
            pair_fma(levels, factors.extract(comptime![pair % 2]), 0u32)
        } else {
            let codes = pair_of_integers(codes_of(registers, at, pair, format), format.zero);
            pair_fma(codes, factors.extract(comptime![pair % 2]), factors.extract(comptime![2 + pair % 2]))
        };
    }
}

/// The `A` fragment of one instruction: the four pairs from `first` on.
#[cube]
pub(super) fn fragment(pairs: &Array<u32>, #[comptime] first: usize) -> Words {
    let mut fragment = Words::new(0u32);
    #[unroll]
    for pair in 0..4usize {
        fragment.insert(pair, pairs[first + pair]);
    }
    fragment
}

/// Scales a tile's sums for `octets` octets, which are in `sums` from `at` on, adds the bias and stores them.
#[cube]
pub(super) fn store(
    biases: &[f32],
    scales: &[f32],
    out: &mut [f32],
    shape: MatmulShape,
    tile: usize,
    first_octet: usize,
    sums: &Array<Floats>,
    #[comptime] at: usize,
    #[comptime] octets: usize,
) {
    let lane = UNIT_POS as usize % LANES;
    if tile < shape.tiles {
        #[unroll]
        for half in 0..2usize {
            let row = (shape.first_tile + tile) * TILE_ROWS + lane / 4 + 8 * half;
            let (place, stride) = output_position(shape, row);
            let bias = biases[row];
            #[unroll]
            for index in 0..2 * octets {
                let token = (first_octet + index / 2) * OCTET + lane % 4 * 2 + index % 2;
                if stride > 0 && token < shape.tokens {
                    let sum = sums[at + index / 2].extract(comptime![2 * half + index % 2]);
                    out[place + token * stride] = sum * scales[token] + bias;
                }
            }
        }
    }
}
