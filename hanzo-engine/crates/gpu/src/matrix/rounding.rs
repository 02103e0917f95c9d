//! Rounds a matmul's activations to 16 bits, and lays them out as the tensor cores' `B` fragments.

use cubecl::prelude::*;
use hanzo_engine_cpu::Activation;

use super::format::CHUNK;
use super::tiling::{InputPath, OCTET, Tiling};
use crate::activation::activated;
use crate::floats::{Floats, Words};
use crate::ptx::{LANES, pair_of};

/// The vectors of an octet's rounded inputs for one chunk.
pub(super) const OCTET_VECTORS: usize = 2 * LANES;

/// Applies any activation and gate, and rounds. A unit makes four pairs.
///
/// The output is `[batch of octets][chunk][octet][half of the chunk][lane][pair]`. For `wgmma` the last two
/// are swapped.
#[cube(launch_unchecked)]
pub(super) fn round_inputs(
    x: &[Floats],
    factors: &[Floats],
    out: &mut [u32],
    tokens: usize,
    columns: usize,
    count: usize,
    #[comptime] tiling: Tiling,
    #[comptime] activation: Option<Activation>,
    #[comptime] is_gated: bool,
    #[comptime] is_bf16: bool,
) {
    let (index, at_once) =
        (CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize, comptime![tiling.chunks_at_once()]);
    if index < count {
        let (lane, half, octet) = (index % LANES, index / LANES % 2, index / OCTET_VECTORS % tiling.octets);
        let (rest, chunks) =
            (index / (OCTET_VECTORS * tiling.octets), columns.div_ceil(CHUNK * at_once) * at_once);
        let token = (rest / chunks * tiling.octets + octet) * OCTET + lane / 4;
        let mut values = Array::<Floats>::new(2usize);
        #[unroll]
        for part in 0..2usize {
            let column = rest % chunks * CHUNK + lane % 4 * 16 + half * 8 + part * 4;
            let at = (min(token, tokens - 1) * columns + min(column, columns - 4)) / 4;
            let mut vector = x[at];
            if comptime![activation.is_some()] {
                #[unroll]
                for side in 0..4usize {
                    vector.insert(
                        side,
                        activated(vector.extract(side), comptime![activation.unwrap_or(Activation::Relu)]),
                    );
                }
            }
            if is_gated {
                vector *= factors[at];
            }
            values[part] = select(column < columns, vector, Floats::new(0.0));
        }
        let pairs = rounded(values[0], values[1], is_bf16);
        #[unroll]
        for pair in 0..4usize {
            if comptime![tiling.inputs == InputPath::Warpgroup] {
                out[4 * (index - lane) + pair * LANES + lane] = pairs.extract(pair);
            } else {
                out[4 * index + pair] = pairs.extract(pair);
            }
        }
    }
}

/// Rounds eight floats to four pairs of F16 or BF16.
#[cube]
pub(super) fn rounded(first: Floats, second: Floats, #[comptime] is_bf16: bool) -> Words {
    let mut pairs = Words::new(0u32);
    #[unroll]
    for pair in 0..2usize {
        pairs.insert(pair, pair_of(first.extract(2 * pair), first.extract(2 * pair + 1), is_bf16));
        pairs.insert(pair + 2, pair_of(second.extract(2 * pair), second.extract(2 * pair + 1), is_bf16));
    }
    pairs
}
