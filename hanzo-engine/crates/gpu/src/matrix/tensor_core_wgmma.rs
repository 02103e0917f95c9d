//! The matmul for many tokens on Hopper's tensor cores, built on `wgmma`.
//!
//! Activations arrive in a ring of stages in shared memory, by bulk copies that one unit starts. Weights are
//! dequantized in registers. `wgmma` is asynchronous, so while the tensor cores work on one chunk, the warps
//! dequantize the next.

use cubecl::prelude::*;
use hanzo_engine_cpu::DType;

use super::format::{Format, PAIRS};
use super::fragments::{fragment, store, unpack};
use super::rounding::OCTET_VECTORS;
use super::tiling::{OCTET, Tiling};
use super::unpack::{MatmulShape, load};
use crate::floats::Words;
use crate::ptx::LANES;
use crate::ptx::hopper::*;

const VECTOR_BYTES: usize = 16;
/// The stages in the ring. Two are being read while the others are being filled.
const STAGES: usize = 6;
/// Cubes that run at the same time share this many batches of tokens, so that both operands stay in the L2
/// cache.
const NEAR_BATCHES: usize = 8;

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
    declare_sums(tiling.octets);
    let lane = UNIT_POS as usize % LANES;
    let is_bf16 = comptime![format.dtype == DType::BF16];
    let (batches, cubes_per_batch) =
        (shape.tokens.div_ceil(tiling.octets * OCTET), shape.tiles.div_ceil(tiling.warps));
    let first_batch = min(CUBE_POS / (cubes_per_batch * NEAR_BATCHES) * NEAR_BATCHES, batches - 1);
    let (near, rest) = (min(batches - first_batch, NEAR_BATCHES), CUBE_POS - first_batch * cubes_per_batch);
    let (batch, tile) = (first_batch + rest % near, rest / near * tiling.warps + UNIT_POS as usize / LANES);
    let (read_tile, chunks) =
        (min(tile, shape.tiles - 1), shape.chunks.div_ceil(tiling.depth) * tiling.depth);

    let (stage_len, per_chunk) = (comptime![tiling.octets * OCTET_VECTORS], comptime![format.registers()]);
    let shared = Shared::<[Words]>::new_aligned_slice(comptime![STAGES * (stage_len + 1)], 128usize);
    let stages = Stages::new(shared_address(shared.as_ptr()), batch * chunks, chunks, stage_len);
    if UNIT_POS == 0 {
        #[unroll]
        for chunk in 0..STAGES {
            prepare_barrier(stages.barrier(chunk));
        }
        publish_barriers();
    }
    let mut prefetched = Array::<u32>::new(comptime![tiling.depth * per_chunk]);
    #[unroll]
    for chunk in 0..STAGES - 2 {
        stages.fill(x, chunk);
    }
    #[unroll]
    for slot in 0..tiling.depth {
        let (chunk, at) = (min(shape.chunks - 1, slot), comptime![slot * per_chunk]);
        load(codes, extras, shape.chunks, read_tile, chunk, lane, &mut prefetched, at, format);
    }

    // A zero that the compiler cannot foresee, for `copied`.
    let zero = (shape.tokens >> 31) as u32;
    for first in range_stepped(0usize, chunks, tiling.depth) {
        #[unroll]
        for slot in 0..tiling.depth {
            let (chunk, at) = (first + slot, comptime![slot * per_chunk]);
            let mut pairs = Array::<u32>::new(PAIRS);
            unpack(&prefetched, at, &mut pairs, 0usize, format);
            if comptime![format.scale_words == 0] {
                #[unroll]
                for pair in 0..PAIRS {
                    pairs[pair] = copied(pairs[pair], zero);
                }
            }
            // A chunk past the last repeats the last one's weights, and is multiplied only by zeros.
            let later = min(chunk + tiling.depth, shape.chunks - 1);
            load(codes, extras, shape.chunks, read_tile, later, lane, &mut prefetched, at, format);
            sync_cube();
            stages.fill(x, chunk + STAGES - 2);
            await_copy(stages.barrier(chunk), (chunk / STAGES) as u32);
            wgmma_fence();
            #[unroll]
            for step in 0..4usize {
                wgmma_start(
                    fragment(&pairs, comptime![4 * step]),
                    stages.address(chunk) + comptime![(step * OCTET_VECTORS / 4 * VECTOR_BYTES) as u32],
                    comptime![OCTET_VECTORS * VECTOR_BYTES],
                    tiling.octets,
                    is_bf16,
                );
            }
            wgmma_commit();
            wgmma_wait(1usize);
        }
    }
    wgmma_wait(0usize);
    let mut sums = Array::new(tiling.octets);
    #[unroll]
    for octet in 0..tiling.octets {
        sums[octet] = sums_of(octet);
    }
    store(biases, scales, out, shape, tile, batch * tiling.octets, &sums, 0usize, tiling.octets);
}

/// A ring of chunks of activations in shared memory, followed by a barrier for each.
#[derive(CubeType)]
struct Stages {
    start: u32,
    /// The index of the batch's first chunk among all the rounded activations.
    first: usize,
    chunks: usize,
    #[cube(comptime)]
    len: usize,
}

#[cube]
impl Stages {
    fn new(start: u32, first: usize, chunks: usize, #[comptime] len: usize) -> Stages {
        Stages { start, first, chunks, len }
    }

    fn address(&self, chunk: usize) -> u32 {
        self.start + (chunk % STAGES * self.len * VECTOR_BYTES) as u32
    }

    fn barrier(&self, chunk: usize) -> u32 {
        self.start + ((chunk % STAGES + STAGES * self.len) * VECTOR_BYTES) as u32
    }

    /// Starts the bulk copy of a chunk into its stage, unless it is past the last.
    fn fill(&self, x: &[Words], chunk: usize) {
        if UNIT_POS == 0 && chunk < self.chunks {
            let from = (self.first + chunk) * self.len;
            let bytes = comptime![self.len * VECTOR_BYTES];
            start_copy(x[from..from + 1].as_ptr(), self.address(chunk), self.barrier(chunk), bytes);
        }
    }
}
