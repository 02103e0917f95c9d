//! Matmuls in F32 for any GPU, and the embedding lookup.
//!
//! These kernels use no warp operations. A *team* is 32 consecutive units, which read a chunk as a warp's
//! lanes would.

use cubecl::prelude::*;

use super::format::{CHUNK, Format, TILE_ROWS};
use super::task::Task;
use super::unpack::{MatmulShape, inputs_at, weights_of};
use crate::floats::{Floats, Words, total};
use crate::ptx::LANES;

/// The teams in a cube. They share a tile's chunks in `few_tokens`, and have a tile each in `many_tokens`.
pub(super) const TEAMS: usize = 4;
/// The tokens that a cube of `many_tokens` computes.
pub(super) const MANY_TOKENS: usize = 32;
/// The vectors in a chunk's row in shared memory, plus one so that neighbouring rows are in different banks.
const STRIDE: usize = CHUNK / 4 + 1;

/// The kernel for decoding. A cube streams one tile past `batch` tokens, and its teams take the chunks in
/// turn.
#[cube(launch_unchecked)]
pub(super) fn few_tokens(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[f32],
    jobs: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    #[comptime] format: Format,
    #[comptime] batch: usize,
) {
    let task = Task::new(jobs, shape, 1usize, batch);
    let tile = task.weights_tile(shape, 0usize);
    let lane = UNIT_POS as usize % LANES;
    let mut sums = Array::<Floats>::new(2 * batch);
    let mut input_rows = Array::<usize>::new(batch);
    #[unroll]
    for token in 0..batch {
        sums[2 * token] = Floats::new(0.0);
        sums[2 * token + 1] = Floats::new(0.0);
        input_rows[token] = 0;
        if task.chunks > 0 {
            input_rows[token] = task.input_row(jobs, shape, token);
        }
    }
    for chunk in range_stepped(UNIT_POS as usize / LANES, task.chunks, TEAMS) {
        let weights = weights_of(codes, extras, shape.chunks, tile, chunk, lane, format);
        #[unroll]
        for token in 0..batch {
            #[unroll]
            for step in 0..4usize {
                let inputs = inputs_at(x, shape, input_rows[token], chunk * CHUNK + lane % 4 * 16 + 4 * step);
                sums[2 * token] += weights[2 * step] * inputs;
                sums[2 * token + 1] += weights[2 * step + 1] * inputs;
            }
        }
    }
    let mut totals = Array::<f32>::new(2 * batch);
    #[unroll]
    for index in 0..2 * batch {
        totals[index] = total(sums[index]);
    }
    store_sums(biases, jobs, out, shape, task, &totals, batch);
}

/// Adds up the sums that each lane has for its two rows and `batch` tokens, and stores them.
#[cube]
pub(super) fn store_sums(
    biases: &[f32],
    jobs: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    task: Task,
    sums: &Array<f32>,
    #[comptime] batch: usize,
) {
    let unit = UNIT_POS as usize;
    let mut partial = Shared::<[f32]>::new_slice(comptime![2 * batch * TEAMS * LANES]);
    #[unroll]
    for index in 0..2 * batch {
        partial[index * TEAMS * LANES + unit] = sums[index];
    }
    sync_cube();
    let token = unit / TILE_ROWS;
    let row = unit % TILE_ROWS;
    if token < batch {
        let mut sum = 0.0f32;
        #[unroll]
        for part in 0..4 * TEAMS {
            sum += partial[((2 * token + row / 8) * TEAMS + part / 4) * LANES + row % 8 * 4 + part % 4];
        }
        task.store(biases, jobs, out, shape, token, row, sum);
    }
}

/// The kernel for prefill. A cube dequantizes each chunk of four tiles into shared memory once, for 32
/// tokens. A unit computes one row of each tile, for four tokens.
#[cube(launch_unchecked)]
pub(super) fn many_tokens(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[f32],
    jobs: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    #[comptime] format: Format,
) {
    let task = Task::new(jobs, shape, TEAMS, MANY_TOKENS);
    let unit = UNIT_POS as usize;
    let (team, lane, row, unit_first_token) =
        (unit / LANES, unit % LANES, unit % TILE_ROWS, unit / TILE_ROWS * 4);
    let mut weights = Shared::<[Floats]>::new_slice(comptime![TEAMS * TILE_ROWS * STRIDE]);
    let mut inputs = Shared::<[Floats]>::new_slice(comptime![MANY_TOKENS * STRIDE]);
    let mut sums = Array::<f32>::new(comptime![4 * TEAMS]);
    #[unroll]
    for index in 0..4 * TEAMS {
        sums[index] = 0.0;
    }
    for chunk in 0..task.chunks {
        let lane_weights =
            weights_of(codes, extras, shape.chunks, task.weights_tile(shape, team), chunk, lane, format);
        let input_row = task.input_row(jobs, shape, unit / 4);
        #[unroll]
        for step in 0..4usize {
            let vector = lane % 4 * 4 + step;
            weights[(team * TILE_ROWS + lane / 4) * STRIDE + vector] = lane_weights[2 * step];
            weights[(team * TILE_ROWS + lane / 4 + 8) * STRIDE + vector] = lane_weights[2 * step + 1];
            inputs[unit / 4 * STRIDE + vector] = inputs_at(x, shape, input_row, chunk * CHUNK + 4 * vector);
        }
        sync_cube();
        for vector in 0..CHUNK / 4 {
            #[unroll]
            for tile in 0..TEAMS {
                let weight = weights[(tile * TILE_ROWS + row) * STRIDE + vector];
                #[unroll]
                for token in 0..4usize {
                    sums[4 * tile + token] +=
                        total(weight * inputs[(unit_first_token + token) * STRIDE + vector]);
                }
            }
        }
        sync_cube();
    }
    #[unroll]
    for index in 0..4 * TEAMS {
        let token = unit_first_token + index % 4;
        task.store(biases, jobs, out, shape, token, index / 4 * TILE_ROWS + row, sums[index]);
    }
}

/// Dequantizes those of `rows` that are in this launch's tiles. A unit has 16 columns of one row.
#[cube(launch_unchecked)]
pub(super) fn gather_rows(
    codes: &[Words],
    extras: &[u32],
    rows: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    #[comptime] format: Format,
) {
    let thread = CUBE_POS * CUBE_DIM as usize + UNIT_POS as usize;
    let (token, run) = (thread / (4 * shape.chunks), thread % (4 * shape.chunks));
    if token < shape.tokens {
        let row = rows[token] as usize;
        let tile = row / TILE_ROWS;
        if tile >= shape.first_tile && tile < shape.first_tile + shape.tiles {
            let weights = weights_of(
                codes,
                extras,
                shape.chunks,
                tile - shape.first_tile,
                run / 4,
                row % 8 * 4 + run % 4,
                format,
            );
            #[unroll]
            for index in 0..16usize {
                let (low, high) = (
                    weights[index / 4 * 2].extract(comptime![index % 4]),
                    weights[index / 4 * 2 + 1].extract(comptime![index % 4]),
                );
                if 16 * run + index < shape.columns {
                    out[token * shape.columns + 16 * run + index] = select(row % TILE_ROWS < 8, low, high);
                }
            }
        }
    }
}
