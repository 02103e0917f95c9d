//! The matmul for NVIDIA's tensor cores from Ampere on, built on `mma`.
//!
//! Weights never pass through shared memory. A warp prefetches a few chunks of codes into registers,
//! dequantizes one chunk to fragments, and multiplies those by every octet of its batch of tokens. The
//! `tiling` module says how activations arrive, and how a cube's warps share the work.

use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;
use hanzo_engine_cpu::DType;

use super::format::{Format, PAIRS};
use super::fragments::{fragment, store, unpack};
use super::rounding::OCTET_VECTORS;
use super::tiling::{InputPath, OCTET, Tiling};
use super::unpack::{MatmulShape, load};
use crate::floats::{Floats, Words};
use crate::ptx::{LANES, await_copies, commit_copies, mma};

/// The chunks of activations in shared memory at once: one is being read while the others are being copied.
const STAGES: usize = 3;

#[cube(launch_unchecked)]
pub(super) fn matmul(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[Words],
    scales: &[f32],
    out: &mut [f32],
    shape: MatmulShape,
    #[comptime] format: Format,
    #[comptime] tiling: Tiling,
) {
    let (is_staged, is_bf16) =
        (comptime![tiling.inputs == InputPath::Staged], comptime![format.dtype == DType::BF16]);
    let (splits, per_tile, stage_len) =
        (comptime![tiling.splits()], comptime![format.registers()], comptime![tiling.octets * OCTET_VECTORS]);
    let (warp, lane) = (UNIT_POS as usize / LANES, UNIT_POS as usize % LANES);
    // Cubes that run at the same time have the same weights, which are then read from memory only once.
    let batches = shape.tokens.div_ceil(comptime![tiling.octets * OCTET]);
    let (batch, first_chunk) = (CUBE_POS % batches, warp % splits);
    let first_tile = CUBE_POS / batches * comptime![tiling.cube_tiles()] + warp / splits * tiling.tiles;

    let mut sums = Array::<Floats>::new(comptime![tiling.tiles * tiling.octets]);
    #[unroll]
    for index in 0..tiling.tiles * tiling.octets {
        sums[index] = Floats::new(0.0);
    }
    let mut stages = Shared::<[Words]>::new_aligned_slice(
        comptime![if is_staged { STAGES * stage_len } else { 1 }],
        16usize,
    );
    let mut prefetched = Array::<u32>::new(comptime![tiling.depth * tiling.tiles * per_tile]);
    #[unroll]
    for slot in 0..tiling.depth {
        prefetch_weights(
            codes,
            extras,
            shape,
            first_tile,
            first_chunk + slot * splits,
            &mut prefetched,
            slot,
            format,
            tiling,
        );
    }
    if is_staged {
        #[unroll]
        for chunk in 0..STAGES - 1 {
            stage_inputs(x, &mut stages, shape, batch, chunk, tiling);
        }
    }

    let mut chunk = first_chunk;
    while chunk < shape.chunks {
        #[unroll]
        for slot in 0..tiling.depth {
            if chunk < shape.chunks {
                let mut pairs = Array::<u32>::new(comptime![tiling.tiles * PAIRS]);
                #[unroll]
                for tile in 0..tiling.tiles {
                    unpack(
                        &prefetched,
                        comptime![(slot * tiling.tiles + tile) * per_tile],
                        &mut pairs,
                        comptime![tile * PAIRS],
                        format,
                    );
                }
                prefetch_weights(
                    codes,
                    extras,
                    shape,
                    first_tile,
                    chunk + tiling.depth * splits,
                    &mut prefetched,
                    slot,
                    format,
                    tiling,
                );
                if is_staged {
                    await_copies(comptime![STAGES - 2]);
                    sync_cube();
                    stage_inputs(x, &mut stages, shape, batch, chunk + STAGES - 1, tiling);
                }
                #[unroll]
                for half in 0..2usize {
                    #[unroll]
                    for octet in 0..tiling.octets {
                        let vector = (2 * octet + half) * LANES + lane;
                        let inputs = if is_staged {
                            stages[chunk % STAGES * stage_len + vector]
                        } else {
                            x[(batch * shape.chunks + chunk) * stage_len + vector]
                        };
                        #[unroll]
                        for index in 0..2 * tiling.tiles {
                            let (step, tile) =
                                (comptime![index / tiling.tiles], comptime![index % tiling.tiles]);
                            let weights = fragment(&pairs, comptime![tile * PAIRS + 8 * half + 4 * step]);
                            let at = comptime![tile * tiling.octets + octet];
                            sums[at] = mma(
                                weights,
                                inputs.extract(2 * step),
                                inputs.extract(2 * step + 1),
                                sums[at],
                                is_bf16,
                            );
                        }
                    }
                }
            }
            chunk += splits;
        }
    }

    // Warps that had their own tiles store them. Warps that shared tiles first add up their sums.
    let count = comptime![tiling.tiles * tiling.octets];
    if is_staged {
        #[unroll]
        for tile in 0..tiling.tiles {
            let at = comptime![tile * tiling.octets];
            store(
                biases,
                scales,
                out,
                shape,
                first_tile + tile,
                batch * tiling.octets,
                &sums,
                at,
                tiling.octets,
            );
        }
    } else {
        let mut partial = Shared::<[Floats]>::new_slice(comptime![count * splits * LANES]);
        #[unroll]
        for index in 0..count {
            partial[(index * splits + warp) * LANES + lane] = sums[index];
        }
        sync_cube();
        let mut index = warp;
        while index < count {
            let mut sum = Array::<Floats>::new(1usize);
            sum[0] = Floats::new(0.0);
            #[unroll]
            for split in 0..splits {
                sum[0] += partial[(index * splits + split) * LANES + lane];
            }
            let (tile, octet) =
                (first_tile + index / tiling.octets, batch * tiling.octets + index % tiling.octets);
            store(biases, scales, out, shape, tile, octet, &sum, 0usize, 1usize);
            index += splits;
        }
    }
}

/// Loads the words of a later chunk, for each of the warp's tiles, into one slot of `prefetched`.
#[cube]
fn prefetch_weights(
    codes: &[Words],
    extras: &[u32],
    shape: MatmulShape,
    first_tile: usize,
    chunk: usize,
    prefetched: &mut Array<u32>,
    #[comptime] slot: usize,
    #[comptime] format: Format,
    #[comptime] tiling: Tiling,
) {
    if chunk < shape.chunks {
        #[unroll]
        for tile in 0..tiling.tiles {
            let at = comptime![(slot * tiling.tiles + tile) * format.registers()];
            load(
                codes,
                extras,
                shape.chunks,
                min(first_tile + tile, shape.tiles - 1),
                chunk,
                UNIT_POS as usize % LANES,
                prefetched,
                at,
                format,
            );
        }
    }
}

/// Starts to copy a chunk's activations to shared memory. A chunk past the last still commits a group of
/// copies, so that groups can be counted.
#[cube]
fn stage_inputs(
    x: &[Words],
    stages: &mut [Words],
    shape: MatmulShape,
    batch: usize,
    chunk: usize,
    #[comptime] tiling: Tiling,
) {
    let (len, units) = (comptime![tiling.octets * OCTET_VECTORS], comptime![tiling.warps * LANES]);
    if chunk < shape.chunks {
        #[unroll]
        for round in 0..len / units {
            let vector = round * units + UNIT_POS as usize;
            let (from, to) = ((batch * shape.chunks + chunk) * len + vector, chunk % STAGES * len + vector);
            copy_async(&x[from..from + 1], &mut stages[to..to + 1], 4u32);
        }
    }
    commit_copies();
}
