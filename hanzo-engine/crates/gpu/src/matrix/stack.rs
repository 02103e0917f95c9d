//! Stacks of matrices, of which each product takes the one that it has chosen.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::format::{CHUNK, Format, TILE_ROWS};
use super::portable::{TEAMS, sum_over_cube};
use super::unpack::{Shape, bias_of, inputs_at, weights_of};
use super::{LinearSource, Merged};
use crate::device::{arg, cubes, units, words};
use crate::floats::{Floats, Words};
use crate::ptx::LANES;
use crate::{Error, Gpu, bounds};

/// The most products that share one read of a matrix.
const BATCH: usize = 4;

/// Matrices of one shape and type.
pub struct ExpertMatrices(Merged);

impl Gpu {
    /// Converts and packs the layers on `threads` threads, and sends them to the GPU.
    pub fn load_experts(&self, layers: &[LinearSource], threads: usize) -> Result<ExpertMatrices, Error> {
        bounds::stack(&Vec::from_iter(layers.iter().map(|layer| layer.matrix)));
        self.load_merged(layers, threads).map(ExpertMatrices)
    }

    /// A row of products for each of `choices`, and its length. Each row of `x` has an equal share of them, in order.
    pub fn grouped_gemm(
        &self,
        x: &Handle,
        choices: &[u32],
        ExpertMatrices(merged): &ExpertMatrices,
    ) -> (Handle, usize) {
        let tokens = bounds::choices(words(x), merged.columns, choices, merged.rows.len());
        let rows = merged.rows[0];
        let mut order = Vec::from_iter(0..choices.len() as u32);
        order.sort_by_key(|&row| choices[row as usize]);
        let groups = || order.chunk_by(|&a, &b| choices[a as usize] == choices[b as usize]);
        let batch = if groups().count() == order.len() { 1 } else { BATCH };
        // A job is a matrix and then its rows of the output, of which a short batch repeats the last.
        let jobs = groups().flat_map(|group| group.chunks(batch)).flat_map(|own| {
            std::iter::once(choices[own[0] as usize])
                .chain((0..batch).map(move |at| own[at.min(own.len() - 1)]))
        });
        let (jobs, out) = (self.upload(Vec::from_iter(jobs)), self.empty(choices.len() * rows));
        let count = words(&jobs) / (1 + batch);
        for piece in &merged.pieces {
            let [codes, extras, biases, x, jobs, out] =
                [&piece.codes, &piece.extras, &merged.biases, x, &jobs, &out].map(arg);
            let (cubes, shape) = (cubes(count * rows.div_ceil(TILE_ROWS)), merged.shape(piece, tokens, &[]));
            // SAFETY: `bounds::choices` showed that `x` is `tokens` rows of the stack's columns, which have
            // equal shares of the choices, and that each choice is one of its matrices. All of those have
            // `rows` rows, by `bounds::stack`. `jobs` holds `count` jobs, to which a cube clamps its own, and
            // each names rows of `out`, which has one for each choice. A cube reads weights and writes only
            // if its tile is in this piece, whose buffers `load_merged` sized for its tiles; the biases cover
            // every tile.
            unsafe {
                chosen::launch_unchecked(
                    &self.client,
                    cubes,
                    units(TEAMS * LANES),
                    codes,
                    extras,
                    biases,
                    x,
                    jobs,
                    out,
                    shape,
                    count,
                    choices.len() / tokens,
                    merged.format,
                    batch,
                )
            };
        }
        (out, rows)
    }
}

/// A cube streams one tile past one job's inputs.
#[cube(launch_unchecked)]
fn chosen(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[f32],
    jobs: &[u32],
    out: &mut [f32],
    shape: Shape,
    count: usize,
    fan_out: usize,
    #[comptime] format: Format,
    #[comptime] batch: usize,
) {
    let (unit, across) = (UNIT_POS as usize, shape.rows_0.div_ceil(TILE_ROWS));
    let (job, own_tile) = (min(CUBE_POS / across, count - 1) * (1 + batch), CUBE_POS % across);
    let in_stack = jobs[job] as usize * across + own_tile;
    let is_here = in_stack >= shape.first_tile && in_stack < shape.first_tile + shape.tiles;
    let tile = max(in_stack, shape.first_tile) - shape.first_tile;
    let (lane, mut chunk) = (unit % LANES, select(is_here, unit / LANES, shape.chunks));
    let mut sums = Array::<Floats>::new(2 * batch);
    #[unroll]
    for index in 0..2 * batch {
        sums[index] = Floats::new(0.0);
    }
    while chunk < shape.chunks {
        let weights = weights_of(codes, extras, shape.chunks, tile, chunk, lane, format);
        #[unroll]
        for product in 0..batch {
            let token = jobs[job + 1 + product] as usize / fan_out;
            #[unroll]
            for step in 0..4usize {
                let inputs = inputs_at(x, shape, token, chunk * CHUNK + lane % 4 * 16 + 4 * step);
                sums[2 * product] += weights[2 * step] * inputs;
                sums[2 * product + 1] += weights[2 * step + 1] * inputs;
            }
        }
        chunk += TEAMS;
    }
    let (product, row) = (unit / TILE_ROWS, own_tile * TILE_ROWS + unit % TILE_ROWS);
    let sum = sum_over_cube(&sums, batch);
    if is_here && product < batch && row < shape.rows_0 {
        out[jobs[job + 1 + product] as usize * shape.rows_0 + row] =
            sum + bias_of(biases, shape, tile, unit % TILE_ROWS);
    }
}
