//! The integer matmul: a panel of quantized weights times int8 activations.
//!
//! A weight is `scale × group_scale × (level − zero) − min_scale × group_min`, and an activation is
//! `input_scale × x` with an int8 `x`. So one block adds this to an output:
//!
//! ```text
//!   scale × input_scale × Σ over groups of group_scale × (Σ level × x − zero × Σ x)
//!   − min_scale × input_scale × Σ over groups of group_min × Σ x
//! ```
//!
//! Each `Σ` is an exact integer. The inner step is one `dot_bytes`: a vector with four levels (a *quad*) for
//! each of the panel's sixteen rows, times a word of four activations that is broadcast to every lane. The
//! `Σ x` terms depend only on the token, so [`Input`] has them ready. Only the two outer products are in
//! floats, and blocks are added in column order whichever tile a token falls in.
//!
//! Decode ([`few_tokens`]) unpacks each quad in registers as it streams past. Prefill ([`many_tokens`])
//! unpacks a *slab* of columns once, into a small buffer, and runs several tiles of tokens over it. Both end
//! in [`Tile::add`].

mod operands;
mod tile;

use operands::{Packed, UnpackedSlab};
pub(super) use tile::TILE_TOKENS;
use tile::{Tile, TileSums};

use super::activations::Input;
use super::layout::{Layout, Unit};
use super::matmul::Task;
use crate::microkernel::{tile_panels, with_count};
use crate::quant::{BlockFormat, Codebook};
use crate::simd::{Simd, enable};

/// A task's view of the quantized activations.
#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    /// All the activations, as [`Input::quantize`] gives them.
    pub words: &'a [u32],
    /// The task's first token.
    pub first: usize,
    /// The number of tokens in `words`.
    pub total: usize,
}

impl<'a> Tokens<'a> {
    /// The words of one slab, from the task's first token on.
    #[inline(always)]
    fn slab<S: Simd, Q: BlockFormat>(&self, slab: usize) -> &'a [u32] {
        &self.words[(slab * self.total + self.first) * Input::<S, Q>::SLAB_WORDS..]
    }
}

/// Consecutive panels of a matrix.
#[derive(Clone, Copy)]
pub(super) struct Strip<'a> {
    pub units: &'a [Unit],
    /// The length of one panel.
    pub panel_units: usize,
    pub codebook: &'a Codebook,
}

impl<'a> Strip<'a> {
    #[inline(always)]
    fn panels(&self) -> usize {
        self.units.len() / self.panel_units
    }

    #[inline(always)]
    fn panel(&self, index: usize) -> &'a [Unit] {
        &self.units[index * self.panel_units..][..self.panel_units]
    }
}

/// Multiplies `count` tokens by the strip.
pub(super) fn matmul<S: Simd, Q: BlockFormat>(s: S, strip: Strip, (x, count): (Tokens, usize), task: &Task) {
    if count <= TILE_TOKENS {
        with_count!(count, N <= TILE_TOKENS => enable!(s, few_tokens::<S, Q, N>(s, strip, x, task)));
    } else if const { tile_panels::<S>() == 2 } {
        enable!(s, many_tokens::<S, Q, 2>(s, strip, x, count, task));
    } else {
        enable!(s, many_tokens::<S, Q, 1>(s, strip, x, count, task));
    }
}

/// The kernel for a single tile. Each weight is used once, so it is unpacked in registers.
#[inline(always)]
fn few_tokens<S: Simd, Q: BlockFormat, const N: usize>(s: S, strip: Strip, x: Tokens, task: &Task) {
    for panel in 0..strip.panels() {
        let mut sums = [[s.splat(0.0); TILE_TOKENS]];
        for (index, slab) in strip.panel(panel).chunks(UnpackedSlab::<S, Q>::UNITS).enumerate() {
            let x = &x.slab::<S, Q>(index)[..N * Input::<S, Q>::SLAB_WORDS];
            for (block, units) in slab.chunks_exact(Layout::<Q>::UNITS).enumerate() {
                let weights = [Packed::<Q>::new(units, strip.codebook)];
                Tile::<S, Q, 1, N>::add(s, &weights, &x[block * Input::<S, Q>::WORDS..], &mut sums);
            }
        }
        task.write(s, panel, 0, &sums[0][..N]);
    }
}

/// The kernel for several tiles of `P` panels. Each slab is unpacked once, into a buffer that stays in the L1
/// cache.
#[inline(always)]
fn many_tokens<S: Simd, Q: BlockFormat, const P: usize>(
    s: S,
    strip: Strip,
    x: Tokens,
    count: usize,
    task: &Task,
) {
    let zeros = [[s.splat(0.0); TILE_TOKENS]; P];
    let mut tiles = vec![zeros; count.div_ceil(TILE_TOKENS)];
    let mut slabs = [UnpackedSlab::<S, Q>::new(s, tiles.len()); P];
    let slab_count = strip.panel_units.div_ceil(UnpackedSlab::<S, Q>::UNITS);
    for first_panel in (0..strip.panels()).step_by(P) {
        for index in 0..slab_count {
            for panel in 0..P {
                // A last panel that has no partner stands in for one, whose outputs are dropped.
                let units = strip.panel((first_panel + panel).min(strip.panels() - 1));
                slabs[panel].fill(s, units, index, strip.codebook);
            }
            let x = x.slab::<S, Q>(index);
            for (tile, sums) in tiles.iter_mut().enumerate() {
                let first = tile * TILE_TOKENS;
                let x = &x[first * Input::<S, Q>::SLAB_WORDS..];
                let tokens = TILE_TOKENS.min(count - first);
                with_count!(tokens, N <= TILE_TOKENS => add_slab::<S, Q, P, N>(s, &slabs, x, tile, sums));
                // Each tile is stored as it ends, so that the stores miss the cache while the next is computed.
                if index + 1 == slab_count {
                    for panel in 0..P {
                        task.write(s, first_panel + panel, first, &sums[panel][..tokens]);
                    }
                    *sums = zeros;
                }
            }
        }
    }
}

/// Adds a slab to the sums of tile number `tile`, which has `N` tokens.
#[inline(always)]
fn add_slab<S: Simd, Q: BlockFormat, const P: usize, const N: usize>(
    s: S,
    slabs: &[UnpackedSlab<S, Q>; P],
    x: &[u32],
    tile: usize,
    sums: &mut TileSums<S, P>,
) {
    let x = &x[..N * Input::<S, Q>::SLAB_WORDS];
    // A local copy can stay in registers from block to block, where there are enough of them.
    let is_copied = const { P > 1 && Input::<S, Q>::SLAB_BLOCKS > 1 };
    let mut copy = *sums;
    for block in 0..slabs[0].blocks() {
        let mut weights = [slabs[0].block(block, tile); P];
        for panel in 1..P {
            weights[panel] = slabs[panel].block(block, tile);
        }
        let x = &x[block * Input::<S, Q>::WORDS..];
        Tile::<S, Q, P, N>::add(s, &weights, x, if is_copied { &mut copy } else { sums });
    }
    if is_copied {
        *sums = copy;
    }
}
