//! Rounds a matmul's activations to 16 bits for the tensor cores.
//!
//! F16 ends at 65,504, which the activations of models such as Gemma pass. So each token's row is first scaled
//! by the power of two that brings its largest value just under 2¹⁵, and the matmul scales its sums back.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_cpu::Activation;

use super::format::CHUNK;
use super::matmul::InputActivation;
use super::tiling::{InputPath, OCTET, Tiling};
use crate::Gpu;
use crate::activation::activated;
use crate::floats::{F16, narrow};
use crate::launch::{arg, cubes, units, words};
use crate::ptx::LANES;

/// The vectors of an octet's rounded inputs for one chunk.
pub(super) const OCTET_VECTORS: usize = 2 * LANES;
/// The exponent that a row's largest value is given.
pub(super) const LARGEST_EXPONENT: u32 = 14;
/// The columns that a unit rounds at a time, which fill a vector of four words.
const GROUP: usize = 8;
const UNITS: usize = 256;

/// Activations as a fast kernel reads them.
pub(super) struct RoundedInputs {
    pub values: Handle,
    pub scales: Handle,
}

impl Gpu {
    /// Applies any activation, and rounds the result. Each token has one of the `scales`.
    ///
    /// Rows are padded with zeros to whole chunks. With a `tiling` they are laid out as the `B` fragments of
    /// its PTX kernel, and padded to its batches.
    pub(super) fn round_inputs(
        &self,
        x: &Handle,
        input_activation: InputActivation,
        columns: usize,
        tiling: Option<Tiling>,
        is_bf16: bool,
    ) -> RoundedInputs {
        let tokens = words(x) / columns;
        let chunks = columns.div_ceil(CHUNK).next_multiple_of(tiling.map_or(1, Tiling::chunks_at_once));
        let padded_tokens = tokens.next_multiple_of(tiling.map_or(1, |tiling| tiling.octets * OCTET));
        let values = self.empty(padded_tokens * chunks * CHUNK / 2);
        let scales = self.empty(padded_tokens);
        let (activation, factors) = input_activation.unzip();
        // SAFETY: `launch_matmul`, the only caller, showed that `x` and any factors are `tokens` rows of
        // `columns`, and the kernel reads nothing beyond those. `values` has `chunks` chunks and `scales` one
        // value for each of the padded tokens, to which a cube clamps its own. The layout of a tiling only
        // permutes the words of whole batches.
        unsafe {
            round_inputs::launch_unchecked(
                &self.client,
                cubes(padded_tokens),
                units(UNITS),
                arg(x),
                arg(factors.flatten().unwrap_or(x)),
                arg(&values),
                arg(&scales),
                tokens,
                padded_tokens,
                columns,
                chunks,
                tiling.map(|tiling| FragmentOrder {
                    octets: tiling.octets,
                    is_for_wgmma: tiling.inputs == InputPath::Warpgroup,
                }),
                activation,
                factors.flatten().is_some(),
                is_bf16,
            )
        };
        RoundedInputs { values, scales }
    }
}

/// The layout of a PTX kernel's inputs: `[batch of octets][chunk][octet][half of the chunk][lane][pair]`. For
/// `wgmma` the last two are swapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct FragmentOrder {
    octets: usize,
    is_for_wgmma: bool,
}

/// A value of the matmul's input, after any activation and gate. It is zero beyond the last column.
#[cube]
pub(super) fn input_value(
    x: &[f32],
    factors: &[f32],
    token: usize,
    column: usize,
    columns: usize,
    #[comptime] activation: Option<Activation>,
    #[comptime] is_gated: bool,
) -> f32 {
    let at = token * columns + min(column, columns - 1);
    let mut value = x[at];
    if comptime![activation.is_some()] {
        value = activated(value, comptime![activation.unwrap_or(Activation::Relu)]);
    }
    if is_gated {
        value *= factors[at];
    }
    select(column < columns, value, 0.0)
}

/// A cube has one token. It finds the row's largest magnitude, and then scales and rounds the row.
#[cube(launch_unchecked)]
fn round_inputs(
    x: &[f32],
    factors: &[f32],
    out: &mut [u32],
    scales: &mut [f32],
    tokens: usize,
    padded_tokens: usize,
    columns: usize,
    chunks: usize,
    #[comptime] order: Option<FragmentOrder>,
    #[comptime] activation: Option<Activation>,
    #[comptime] is_gated: bool,
    #[comptime] is_bf16: bool,
) {
    let unit = UNIT_POS as usize;
    let token = min(CUBE_POS, padded_tokens - 1);
    let source = min(token, tokens - 1);

    // Magnitudes are compared by their bits, so that a NaN wins.
    let largest = Shared::<[Atomic<u32>]>::new_slice(1usize);
    if unit == 0 {
        largest[0].store(0u32);
    }
    sync_cube();
    let mut unit_largest = 0u32;
    for column in range_stepped(unit, columns, UNITS) {
        let value = input_value(x, factors, source, column, columns, activation, is_gated);
        unit_largest = max(unit_largest, u32::reinterpret(value) & 0x7fff_ffff_u32);
    }
    largest[0].fetch_max(unit_largest);
    sync_cube();
    let bits = largest[0].load();
    let scale_exponent = clamp(bits >> 23, LARGEST_EXPONENT + 1, 254u32) - LARGEST_EXPONENT;
    let factor = f32::reinterpret((254u32 - scale_exponent) << 23);
    if unit == 0 {
        // A value that is not finite becomes the scale, and so reaches every output of its token.
        scales[token] = f32::reinterpret(select(bits >> 23 == 255, bits, scale_exponent << 23));
    }

    for group in range_stepped(unit, chunks * (CHUNK / GROUP), UNITS) {
        #[unroll]
        for pair in 0..GROUP / 2 {
            let mut word = 0u32;
            #[unroll]
            for side in 0..2usize {
                let column = group * GROUP + 2 * pair + side;
                let value = factor * input_value(x, factors, source, column, columns, activation, is_gated);
                word |= rounded(value, is_bf16) << comptime![16 * side as u32];
            }
            out[position_of(token, group, pair, chunks, order)] = word;
        }
    }
}

/// The bits of the nearest F16 or BF16.
#[cube]
fn rounded(value: f32, #[comptime] is_bf16: bool) -> u32 {
    if is_bf16 {
        let bits = u32::reinterpret(value);
        (bits + 0x7fff_u32 + ((bits >> 16) & 1)) >> 16
    } else {
        narrow(value, F16)
    }
}

/// The index of the word that has a token's pair number `pair` of a group of columns.
#[cube]
fn position_of(
    token: usize,
    group: usize,
    pair: usize,
    chunks: usize,
    #[comptime] order: Option<FragmentOrder>,
) -> usize {
    let groups_per_chunk = CHUNK / GROUP;
    if comptime![order.is_none()] {
        4 * (token * chunks * groups_per_chunk + group) + pair
    } else {
        let order = comptime![order.unwrap_or_default()];
        let octet = token / OCTET;
        let batch_chunk = octet / order.octets * chunks + group / groups_per_chunk;
        let first_vector =
            (batch_chunk * order.octets + octet % order.octets) * OCTET_VECTORS + group % 2 * LANES;
        // Lane `4g + t` has the columns `16t..16t + 16` of the octet's token `g`.
        let lane = token % OCTET * 4 + group % groups_per_chunk / 2;
        if comptime![order.is_for_wgmma] {
            4 * first_vector + pair * LANES + lane
        } else {
            4 * (first_vector + lane) + pair
        }
    }
}
