//! Splits matrix products into tasks of one panel and some tokens.

use std::mem::MaybeUninit;

use super::Matrix;
use super::activations::Input;
use super::integer::{self, Tokens};
use crate::buffer::SharedSlice;
use crate::float::{Element, PANEL, accumulate, tile_rows, with_count};
use crate::quant::with_format;
use crate::simd::{Simd, enable, select};
use crate::{Cpu, DType};

/// Enough to repay unpacking the weights, and few enough that their inputs stay in the cache.
pub(super) const TOKENS_PER_TASK: usize = 72;
/// How far ahead of the kernels the weights are fetched.
pub(super) const PREFETCH_BYTES: usize = 4096;

impl Cpu {
    /// Multiplies the rows of `x` by each matrix, giving `[tokens, matrix.rows()]` for each.
    ///
    /// The products run as one job, and matrices of one type share the quantized input.
    pub fn multiply(&self, x: &[f32], matrices: &[Matrix]) -> Vec<Vec<f32>> {
        select!(self.isa, |s| self.multiply_with(s, x, matrices))
    }

    fn multiply_with<S: Simd>(&self, s: S, x: &[f32], matrices: &[Matrix]) -> Vec<Vec<f32>> {
        let columns = matrices[0].columns;
        assert!(x.len().is_multiple_of(columns) && matrices.iter().all(|matrix| matrix.columns == columns));
        let tokens = x.len() / columns;

        let mut inputs: Vec<(DType, Vec<u32>)> = Vec::new();
        let mut outputs: Vec<_> =
            matrices.iter().map(|matrix| Vec::with_capacity(tokens * matrix.rows)).collect();
        let (mut parts, mut panels) = (Vec::with_capacity(matrices.len()), 0);
        for (matrix, output) in matrices.iter().zip(&mut outputs) {
            let input = inputs.iter().position(|(dtype, _)| *dtype == matrix.dtype).unwrap_or_else(|| {
                let words = with_format!(
                    matrix.dtype,
                    |Q| Input::<S, Q>::quantize(s, &self.pool, x, columns),
                    |_E| Vec::new()
                );
                inputs.push((matrix.dtype, words));
                inputs.len() - 1
            });
            parts.push(Part {
                matrix,
                first_panel: panels,
                input,
                output: SharedSlice::new(output.spare_capacity_mut()),
            });
            panels += matrix.rows.div_ceil(PANEL);
        }

        let batches = tokens.div_ceil(TOKENS_PER_TASK);
        // Equal batches of whole tiles, for both kinds of kernel.
        let batch = tokens.div_ceil(batches.max(1)).next_multiple_of(24);
        self.pool.run(tokens.div_ceil(batch.max(1)) * panels, &|task| {
            let (first, panel) = (task / panels * batch, task % panels);
            let part = &parts[parts.partition_point(|part| part.first_panel <= panel) - 1];
            let (matrix, panel) = (part.matrix, panel - part.first_panel);
            let (weights, count) = (matrix.panel(panel), batch.min(tokens - first));
            let (mut one, mut many);
            let out: &mut [[f32; PANEL]] = if count == 1 {
                one = [[0.0; PANEL]];
                &mut one
            } else {
                many = [[0.0; PANEL]; TOKENS_PER_TASK];
                &mut many[..count]
            };
            with_format!(
                matrix.dtype,
                |Q| {
                    let x = Tokens { words: &inputs[part.input].1, first, total: tokens };
                    integer::multiply::<S, Q>(s, bytemuck::cast_slice(weights), x, out)
                },
                |E| enable!(
                    s,
                    multiply_floats::<S, E>(s, bytemuck::cast_slice(weights), &x[first * columns..], out)
                )
            );
            let width = PANEL.min(matrix.rows - panel * PANEL);
            for (token, out) in (first..).zip(out) {
                // SAFETY: no other task has this token and this panel of this matrix.
                let output = unsafe { part.output.part(token * matrix.rows + panel * PANEL, width) };
                match output.first_chunk_mut() {
                    Some(whole) => *whole = out.map(MaybeUninit::new),
                    None => _ = output.write_copy_of_slice(&out[..width]),
                }
            }
        });
        for (output, matrix) in outputs.iter_mut().zip(matrices) {
            // SAFETY: the tasks have written every panel of every token.
            unsafe { output.set_len(tokens * matrix.rows) };
        }
        outputs
    }
}

struct Part<'a> {
    matrix: &'a Matrix,
    /// Where this matrix's panels start among those of all the matrices.
    first_panel: usize,
    input: usize,
    output: SharedSlice<'a, MaybeUninit<f32>>,
}

#[inline(always)]
fn multiply_floats<S: Simd, E: Element>(s: S, panel: &[[E; PANEL]], x: &[f32], out: &mut [[f32; PANEL]]) {
    let columns = panel.len();
    for (tile, out) in out.chunks_mut(tile_rows::<S>()).enumerate() {
        let x = (&x[tile * tile_rows::<S>() * columns..], columns);
        with_count!(out.len(), N <= tile_rows::<S>() => {
            let mut sums = [s.splat(0.0); N];
            accumulate(s, &mut sums, panel, x, Some(PREFETCH_BYTES as isize));
            for row in 0..N {
                out[row] = s.store(sums[row]);
            }
        });
    }
}
