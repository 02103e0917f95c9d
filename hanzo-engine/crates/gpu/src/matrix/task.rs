//! Works out, inside a matmul kernel, which weights and which tokens a cube has, and where its results go.
//!
//! This is all that differs between a plain matmul and a grouped GEMM, so the same kernels do both.

use cubecl::prelude::*;

use super::format::TILE_ROWS;
use super::grouped_gemm::JOB_HEADER;
use super::unpack::{MatmulShape, output_position};

/// One cube's share: a few consecutive tiles, for a few tokens. Tiles are numbered over all the pieces.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Task {
    first_tile: usize,
    /// The tiles from `from_tile` up to `to_tile` are in this piece, and in a grouped GEMM the expert's.
    from_tile: usize,
    to_tile: usize,
    /// The first tile of the expert.
    expert_tile: usize,
    /// The first token, or the offset of the job's routes if they are listed.
    first: usize,
    /// The number of tokens.
    len: usize,
    /// The number of chunks to multiply, which is zero for a cube that has nothing to do.
    pub chunks: usize,
    #[cube(comptime)]
    cube_tokens: usize,
}

#[cube]
impl Task {
    /// The share of this cube, where each has `cube_tiles` tiles and up to `cube_tokens` tokens. Cubes that
    /// run at the same time have the same weights, which are then read from memory only once.
    pub fn new(
        jobs: &[u32],
        shape: MatmulShape,
        #[comptime] cube_tiles: usize,
        #[comptime] cube_tokens: usize,
    ) -> Task {
        let batches = shape.tokens.div_ceil(cube_tokens);
        let mut first_tile = shape.first_tile + CUBE_POS / batches * cube_tiles;
        let mut from_tile = shape.first_tile;
        let mut to_tile = shape.first_tile + shape.tiles;
        let mut expert_tile = 0usize;
        let mut first = CUBE_POS % batches * cube_tokens;
        let mut len = min(shape.tokens - first, cube_tokens);
        if shape.jobs > 0 {
            let job = CUBE_POS % shape.jobs;
            let at = job * comptime![if cube_tokens == 1 { 1 } else { JOB_HEADER + cube_tokens }];
            let tiles_per_expert = shape.rows_0.div_ceil(TILE_ROWS);
            expert_tile = min(jobs[at] as usize, shape.experts - 1) * tiles_per_expert;
            first_tile = expert_tile + CUBE_POS / shape.jobs * cube_tiles;
            from_tile = max(from_tile, expert_tile);
            to_tile = min(to_tile, expert_tile + tiles_per_expert);
            if comptime![cube_tokens == 1] {
                first = job;
            } else {
                first = at + JOB_HEADER;
                len = jobs[at + 1] as usize;
            }
        }
        let has_work = len > 0 && max(first_tile, from_tile) < min(first_tile + cube_tiles, to_tile);
        let chunks = select(has_work, shape.chunks, 0usize);
        Task { first_tile, from_tile, to_tile, expert_tile, first, len, chunks, cube_tokens }
    }

    /// The index in the piece of the cube's tile number `tile`. One that is outside the piece gives another.
    pub fn weights_tile(&self, shape: MatmulShape, tile: usize) -> usize {
        min(max(self.first_tile + tile, shape.first_tile) - shape.first_tile, shape.tiles - 1)
    }

    /// The row of the input that is the cube's token number `token`. One past the last repeats the last. The
    /// cube must have work.
    pub fn input_row(&self, jobs: &[u32], shape: MatmulShape, token: usize) -> usize {
        self.output_row(jobs, shape, min(token, self.len - 1)) / shape.routes_per_token
    }

    fn output_row(&self, jobs: &[u32], shape: MatmulShape, token: usize) -> usize {
        let mut row = self.first + token;
        if self.cube_tokens > 1 && shape.jobs > 0 {
            row = jobs[row] as usize;
        }
        row
    }

    /// Adds the bias to the sum of one of the cube's tokens and one of its rows of weights, and stores it.
    /// Does nothing if either is only padding.
    pub fn store(
        &self,
        biases: &[f32],
        jobs: &[u32],
        out: &mut [f32],
        shape: MatmulShape,
        token: usize,
        row: usize,
        sum: f32,
    ) {
        let tile = self.first_tile + row / TILE_ROWS;
        if token < self.len && tile >= self.from_tile && tile < self.to_tile {
            let padded_row = self.first_tile * TILE_ROWS + row;
            let (place, stride) = output_position(shape, padded_row - self.expert_tile * TILE_ROWS);
            if stride > 0 {
                out[place + self.output_row(jobs, shape, token) * stride] = sum + biases[padded_row];
            }
        }
    }
}
