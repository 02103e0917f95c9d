//! Products on NVIDIA's matrix units. Weights go from memory straight into a warp's registers, and are unpacked there.

use cubecl::prelude::barrier::copy_async;
use cubecl::prelude::*;
use hanzo_engine_cpu::DType;

use super::format::{CHUNK, Format, PAIRS};
use super::fragments::{fragment, store, unpack};
use super::rounding::{OCTET_VECTORS, rounded};
use super::tiling::{Inputs, OCTET, Tiling};
use super::unpack::{Shape, load};
use crate::floats::{Floats, Words};
use crate::ptx::{LANES, await_copies, commit_copies, multiply_add};

const STAGES: usize = 3;

#[cube(launch_unchecked)]
pub(super) fn product(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[Words],
    out: &mut [f32],
    shape: Shape,
    #[comptime] format: Format,
    #[comptime] tiling: Tiling,
) {
    let (is_staged, is_bf16) =
        (comptime![tiling.inputs == Inputs::Staged], comptime![format.dtype == DType::BF16]);
    let (splits, per_tile, stage_len) =
        (comptime![tiling.splits()], comptime![format.registers()], comptime![tiling.octets * OCTET_VECTORS]);
    let (warp, lane) = (UNIT_POS as usize / LANES, UNIT_POS as usize % LANES);
    // Cubes that run together have the same weights, which are then read from memory once.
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
    let mut ahead = Array::<u32>::new(comptime![tiling.depth * tiling.tiles * per_tile]);
    #[unroll]
    for slot in 0..tiling.depth {
        read_ahead(
            codes,
            extras,
            shape,
            first_tile,
            first_chunk + slot * splits,
            &mut ahead,
            slot,
            format,
            tiling,
        );
    }
    if is_staged {
        #[unroll]
        for chunk in 0..STAGES - 1 {
            stage(x, &mut stages, shape, batch, chunk, tiling);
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
                        &ahead,
                        comptime![(slot * tiling.tiles + tile) * per_tile],
                        &mut pairs,
                        comptime![tile * PAIRS],
                        format,
                    );
                }
                read_ahead(
                    codes,
                    extras,
                    shape,
                    first_tile,
                    chunk + tiling.depth * splits,
                    &mut ahead,
                    slot,
                    format,
                    tiling,
                );
                if is_staged {
                    await_copies(comptime![STAGES - 2]);
                    sync_cube();
                    stage(x, &mut stages, shape, batch, chunk + STAGES - 1, tiling);
                }
                #[unroll]
                for half in 0..2usize {
                    #[unroll]
                    for octet in 0..tiling.octets {
                        let own = (2 * octet + half) * LANES + lane;
                        let inputs = if is_staged {
                            stages[chunk % STAGES * stage_len + own]
                        } else if comptime![tiling.inputs == Inputs::Rounded] {
                            x[(batch * shape.chunks + chunk) * stage_len + own]
                        } else {
                            let token = min(batch * OCTET + lane / 4, shape.tokens - 1);
                            let at = (token * shape.chunks + chunk) * (CHUNK / 4) + lane % 4 * 4 + 2 * half;
                            rounded(Floats::reinterpret(x[at]), Floats::reinterpret(x[at + 1]), is_bf16)
                        };
                        #[unroll]
                        for index in 0..2 * tiling.tiles {
                            let (step, tile) =
                                (comptime![index / tiling.tiles], comptime![index % tiling.tiles]);
                            let weights = fragment(&pairs, comptime![tile * PAIRS + 8 * half + 4 * step]);
                            let at = comptime![tile * tiling.octets + octet];
                            sums[at] = multiply_add(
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

    let count = comptime![tiling.tiles * tiling.octets];
    if is_staged {
        #[unroll]
        for tile in 0..tiling.tiles {
            let at = comptime![tile * tiling.octets];
            store(biases, out, shape, first_tile + tile, batch * tiling.octets, &sums, at, tiling.octets);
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
            store(biases, out, shape, tile, octet, &sum, 0usize, 1usize);
            index += splits;
        }
    }
}

#[cube]
fn read_ahead(
    codes: &[Words],
    extras: &[u32],
    shape: Shape,
    first_tile: usize,
    chunk: usize,
    ahead: &mut Array<u32>,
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
                ahead,
                at,
                format,
            );
        }
    }
}

/// Starts to copy a chunk's inputs. A chunk past the last still makes a group, so that groups can be counted.
#[cube]
fn stage(
    x: &[Words],
    stages: &mut [Words],
    shape: Shape,
    batch: usize,
    chunk: usize,
    #[comptime] tiling: Tiling,
) {
    let (len, units) = (comptime![tiling.octets * OCTET_VECTORS], comptime![tiling.warps * LANES]);
    if chunk < shape.chunks {
        #[unroll]
        for round in 0..len / units {
            let own = round * units + UNIT_POS as usize;
            let (from, to) = ((batch * shape.chunks + chunk) * len + own, chunk % STAGES * len + own);
            copy_async(&x[from..from + 1], &mut stages[to..to + 1], 4u32);
        }
    }
    commit_copies();
}
