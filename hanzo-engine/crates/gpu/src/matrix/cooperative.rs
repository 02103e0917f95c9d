//! The matmul for many tokens on cooperative matrices.
//!
//! For each chunk, a cube dequantizes its weights to F16 in shared memory and copies its tokens' activations
//! beside them. Four planes then multiply those, each taking half of the tokens and half of the rows. The
//! tokens are the `A` operand, so a fragment of sums is laid out as the output is.

use cubecl::prelude::cmma::{Matrix, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::format::{CHUNK, Format, TILE_ROWS};
use super::task::Task;
use super::unpack::{MatmulShape, weights_of};
use crate::cooperative::{
    ALIGNMENT, CooperativeMatrices, Halves, PLANES, load_a, load_b, plane_index, store_sums, zero_sums,
};
use crate::floats::{Floats, Words};
use crate::ptx::LANES;

const CHUNK_VECTORS: usize = CHUNK / 4;
/// The vectors from one row to the next in shared memory. The padding puts neighbouring rows in different
/// banks, and keeps them aligned to 16 bytes.
const STRIDE: usize = CHUNK_VECTORS + 2;

/// The compile-time shape of the kernel. Every tiling adds up an output in the same order, so all give the
/// same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CooperativeTiling {
    pub instruction: CooperativeMatrices,
    /// The rows of weights that a cube computes.
    pub rows: usize,
    /// The tokens that a cube computes.
    pub tokens: usize,
}

impl CooperativeTiling {
    /// The tiling that wastes least on a small batch.
    pub fn smallest(instruction: CooperativeMatrices) -> Self {
        Self { instruction, rows: 64, tokens: 32 }
    }

    /// The tilings to try for a large batch.
    pub fn candidates(instruction: CooperativeMatrices) -> [Self; 4] {
        [(64, 64), (64, 32), (128, 64), (128, 128)].map(|(rows, tokens)| Self { instruction, rows, tokens })
    }

    pub fn shared_bytes(self) -> usize {
        (self.rows + self.tokens) * STRIDE * 8 + self.staged_sums() * 4
    }

    /// The sums that pass through shared memory at once: one row of each plane's fragments.
    fn staged_sums(self) -> usize {
        2 * self.instruction.m * self.rows
    }
}

#[cube(launch_unchecked)]
pub(super) fn cooperative_matmul(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[Halves],
    scales: &[f32],
    jobs: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    #[comptime] format: Format,
    #[comptime] tiling: CooperativeTiling,
) {
    let instruction = comptime![tiling.instruction];
    let task = Task::new(jobs, shape, comptime![tiling.rows / TILE_ROWS], tiling.tokens);
    let plane = plane_index();
    let plane_token = plane / 2 * (tiling.tokens / 2);
    let plane_row = plane % 2 * (tiling.rows / 2);
    // A plane's fragments of sums: `down` by `across`.
    let down = comptime![tiling.tokens / 2 / instruction.m];
    let across = comptime![tiling.rows / 2 / instruction.n];

    let mut weights = Shared::<[Halves]>::new_aligned_slice(comptime![tiling.rows * STRIDE], ALIGNMENT);
    let mut inputs = Shared::<[Halves]>::new_aligned_slice(comptime![tiling.tokens * STRIDE], ALIGNMENT);
    let mut sums = Sequence::<Matrix<f32>>::new();
    #[unroll]
    for _ in 0..down * across {
        sums.push(zero_sums(instruction));
    }

    for chunk in 0..task.chunks {
        stage_weights(codes, extras, &mut weights, shape, task, chunk, format, tiling);
        for index in range_stepped(UNIT_POS as usize, tiling.tokens * CHUNK_VECTORS, instruction.units) {
            let token = index / CHUNK_VECTORS;
            let first = (task.input_row(jobs, shape, token) * shape.chunks + chunk) * CHUNK_VECTORS;
            inputs[token * STRIDE + index % CHUNK_VECTORS] = x[first + index % CHUNK_VECTORS];
        }
        sync_cube();
        if plane < PLANES {
            for vector in range_stepped(0usize, CHUNK_VECTORS, comptime![instruction.k / 4]) {
                let mut weight_fragments = Sequence::<Matrix<f16>>::new();
                #[unroll]
                for column in 0..across {
                    let at = (plane_row + column * instruction.n) * STRIDE + vector;
                    weight_fragments.push(load_b(&weights, at, STRIDE, MatrixLayout::ColMajor, instruction));
                }
                #[unroll]
                for line in 0..down {
                    let at = (plane_token + line * instruction.m) * STRIDE + vector;
                    let input_fragment = load_a(&inputs, at, STRIDE, instruction);
                    #[unroll]
                    for column in 0..across {
                        let sum = sums.index(line * across + column);
                        cmma::execute(&input_fragment, weight_fragments.index(column), sum, sum);
                    }
                }
            }
        }
        sync_cube();
    }

    if task.chunks > 0 {
        let mut staged = Shared::<[f32]>::new_aligned_slice(comptime![tiling.staged_sums()], ALIGNMENT);
        #[unroll]
        for line in 0..down {
            if plane < PLANES {
                #[unroll]
                for column in 0..across {
                    let at = plane / 2 * instruction.m * tiling.rows + plane_row + column * instruction.n;
                    store_sums(&mut staged, at, tiling.rows, sums.index(line * across + column));
                }
            }
            sync_cube();
            for index in range_stepped(UNIT_POS as usize, comptime![tiling.staged_sums()], instruction.units)
            {
                let staged_token = index / tiling.rows;
                let token = staged_token / instruction.m * (tiling.tokens / 2)
                    + line * instruction.m
                    + staged_token % instruction.m;
                let sum = staged[index] / shape.weight_gain * scales[task.input_row(jobs, shape, token)];
                task.store(biases, jobs, out, shape, token, index % tiling.rows, sum);
            }
            sync_cube();
        }
    }
}

/// Dequantizes one chunk of the cube's tiles into `weights`.
#[cube]
fn stage_weights(
    codes: &[Words],
    extras: &[u32],
    weights: &mut [Halves],
    shape: MatmulShape,
    task: Task,
    chunk: usize,
    #[comptime] format: Format,
    #[comptime] tiling: CooperativeTiling,
) {
    let lanes = comptime![tiling.rows / TILE_ROWS * LANES];
    for index in range_stepped(UNIT_POS as usize, lanes, tiling.instruction.units) {
        let tile = index / LANES;
        let lane = index % LANES;
        let lane_weights =
            weights_of(codes, extras, shape.chunks, task.weights_tile(shape, tile), chunk, lane, format);
        #[unroll]
        for vector in 0..8usize {
            let row = tile * TILE_ROWS + vector % 2 * 8 + lane / 4;
            let mut values = lane_weights[vector];
            if comptime![format.needs_gain()] {
                values *= Floats::new(shape.weight_gain);
            }
            weights[row * STRIDE + lane % 4 * 4 + vector / 2] = Halves::cast_from(values);
        }
    }
}
