//! Grouped GEMM, the matmul of a mixture of experts: each token is multiplied by the experts that it chose.
//!
//! The host sorts the (token, expert) pairs by expert and cuts them into *jobs*, each of which is one expert
//! and a few rows of the output. A cube streams one tile of the expert past a job's tokens. The kernel has
//! only a portable form.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::format::{CHUNK, Format, TILE_ROWS};
use super::portable::{TEAMS, sum_over_cube};
use super::unpack::{MatmulShape, bias_of, inputs_at, weights_of};
use super::{FusedMatrices, LinearSource};
use crate::floats::{Floats, Words};
use crate::launch::{arg, cubes, units, words};
use crate::ptx::LANES;
use crate::{Error, Gpu, bounds};

/// The most tokens that share one read of an expert.
const BATCH: usize = 4;

/// A matrix for each expert, all of one shape and type, on the GPU.
pub struct ExpertMatrices(FusedMatrices);

impl Gpu {
    /// Converts and packs the experts on `threads` threads, and uploads them.
    pub fn load_experts(&self, layers: &[LinearSource], threads: usize) -> Result<ExpertMatrices, Error> {
        bounds::experts(&Vec::from_iter(layers.iter().map(|layer| layer.matrix)));
        self.load_fused(layers, threads).map(ExpertMatrices)
    }

    /// Multiplies each token by its chosen experts. `expert_ids` is `[tokens, experts per token]`. Returns a
    /// row for each of its entries, and the length of a row.
    pub fn grouped_gemm(
        &self,
        x: &Handle,
        expert_ids: &[u32],
        ExpertMatrices(fused): &ExpertMatrices,
    ) -> (Handle, usize) {
        let tokens = bounds::grouped_gemm(words(x), fused.columns, expert_ids, fused.rows.len());
        let rows = fused.rows[0];
        let (jobs, batch) = plan_jobs(expert_ids);
        let jobs = self.upload(jobs);
        let out = self.empty(expert_ids.len() * rows);
        let count = words(&jobs) / (1 + batch);
        for piece in &fused.pieces {
            let [codes, extras, biases, x, jobs, out] =
                [&piece.codes, &piece.extras, &fused.biases, x, &jobs, &out].map(arg);
            let cubes = cubes(count * rows.div_ceil(TILE_ROWS));
            let shape = fused.shape(piece, tokens, &[]);
            // SAFETY: `bounds::grouped_gemm` showed that `x` is `tokens` rows of the experts' columns, that
            // each token has the same number of expert ids, and that each id is that of an expert. All
            // experts have `rows` rows, by `bounds::experts`. `jobs` holds `count` jobs, to which a cube
            // clamps its own, and each names rows of `out`, which has one for each id. A cube reads weights
            // and writes only if its tile is in this piece, whose buffers `load_fused` sized for its tiles;
            // the biases cover every tile.
            unsafe {
                grouped_gemm::launch_unchecked(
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
                    expert_ids.len() / tokens,
                    fused.format,
                    batch,
                )
            };
        }
        (out, rows)
    }
}

/// Returns the jobs, and the number of output rows in each.
///
/// A job is an expert's id and then its rows of the output. A job that has too few rows repeats its last.
fn plan_jobs(expert_ids: &[u32]) -> (Vec<u32>, usize) {
    let expert_of = |row: u32| expert_ids[row as usize];
    let mut order = Vec::from_iter(0..expert_ids.len() as u32);
    order.sort_by_key(|&row| expert_of(row));
    let groups = Vec::from_iter(order.chunk_by(|&a, &b| expert_of(a) == expert_of(b)));
    let batch = if groups.len() == order.len() { 1 } else { BATCH };
    let mut jobs = Vec::new();
    for rows in groups.iter().flat_map(|group| group.chunks(batch)) {
        jobs.push(expert_of(rows[0]));
        jobs.extend((0..batch).map(|at| rows[at.min(rows.len() - 1)]));
    }
    (jobs, batch)
}

/// A cube streams one tile of an expert past the tokens of one job.
#[cube(launch_unchecked)]
fn grouped_gemm(
    codes: &[Words],
    extras: &[u32],
    biases: &[f32],
    x: &[f32],
    jobs: &[u32],
    out: &mut [f32],
    shape: MatmulShape,
    count: usize,
    experts_per_token: usize,
    #[comptime] format: Format,
    #[comptime] batch: usize,
) {
    let (unit, tiles_per_expert) = (UNIT_POS as usize, shape.rows_0.div_ceil(TILE_ROWS));
    let (job, expert_tile) =
        (min(CUBE_POS / tiles_per_expert, count - 1) * (1 + batch), CUBE_POS % tiles_per_expert);
    let global_tile = jobs[job] as usize * tiles_per_expert + expert_tile;
    let is_in_piece = global_tile >= shape.first_tile && global_tile < shape.first_tile + shape.tiles;
    let tile = max(global_tile, shape.first_tile) - shape.first_tile;
    let (lane, mut chunk) = (unit % LANES, select(is_in_piece, unit / LANES, shape.chunks));
    let mut sums = Array::<Floats>::new(2 * batch);
    #[unroll]
    for index in 0..2 * batch {
        sums[index] = Floats::new(0.0);
    }
    while chunk < shape.chunks {
        let weights = weights_of(codes, extras, shape.chunks, tile, chunk, lane, format);
        #[unroll]
        for job_row in 0..batch {
            let token = jobs[job + 1 + job_row] as usize / experts_per_token;
            #[unroll]
            for step in 0..4usize {
                let inputs = inputs_at(x, shape, token, chunk * CHUNK + lane % 4 * 16 + 4 * step);
                sums[2 * job_row] += weights[2 * step] * inputs;
                sums[2 * job_row + 1] += weights[2 * step + 1] * inputs;
            }
        }
        chunk += TEAMS;
    }
    let (job_row, row) = (unit / TILE_ROWS, expert_tile * TILE_ROWS + unit % TILE_ROWS);
    let sum = sum_over_cube(&sums, batch);
    if is_in_piece && job_row < batch && row < shape.rows_0 {
        out[jobs[job + 1 + job_row] as usize * shape.rows_0 + row] =
            sum + bias_of(biases, shape, tile, unit % TILE_ROWS);
    }
}
