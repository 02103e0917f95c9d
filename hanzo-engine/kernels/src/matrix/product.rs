//! Splits matrix products into tasks of one or two panels and some tokens.

use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::cast_slice;

use super::activations::Input;
use super::integer::{self, Tokens};
use super::{Matrix, floats};
use crate::buffer::SharedSlice;
use crate::float::{Bf16Dot, PANEL, tile_panels};
use crate::quant::with_format;
use crate::simd::{Simd, select};
use crate::{Cpu, DType};

/// Enough to repay unpacking the weights, and few enough that their inputs stay in the cache.
pub(super) const TOKENS_PER_TASK: usize = 72;
/// How far ahead of the kernels the weights are fetched.
pub(super) const PREFETCH_BYTES: usize = 4096;

impl Cpu {
    /// Multiplies the rows of `x` by each matrix, giving `[tokens, matrix.rows()]` for each.
    ///
    /// The products run as one job, and matrices of one type share the converted input.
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
        let (mut parts, mut strips) = (Vec::with_capacity(matrices.len()), 0);
        for (matrix, output) in matrices.iter().zip(&mut outputs) {
            let input = inputs.iter().position(|(dtype, _)| *dtype == matrix.dtype).unwrap_or_else(|| {
                inputs.push((matrix.dtype, self.convert_input(s, x, matrix)));
                inputs.len() - 1
            });
            let strip = if matrix.dtype.is_quantized() { 1 } else { tile_panels::<S>() };
            let output = SharedSlice::new(output.spare_capacity_mut());
            parts.push(Part { matrix, strip, first_strip: strips, input, output });
            strips += matrix.rows.div_ceil(strip * PANEL);
        }

        let batches = tokens.div_ceil(TOKENS_PER_TASK);
        // Equal batches of whole tiles, for both kinds of kernel.
        let batch = tokens.div_ceil(batches.max(1)).next_multiple_of(24);
        self.pool.run(tokens.div_ceil(batch.max(1)) * strips, &|task| {
            let (first, strip) = (task / strips * batch, task % strips);
            let part = &parts[parts.partition_point(|part| part.first_strip <= strip) - 1];
            let outputs = Outputs {
                part,
                panel: (strip - part.first_strip) * part.strip,
                tokens: first..tokens.min(first + batch),
            };
            outputs.compute(s, x, Tokens { words: &inputs[part.input].1, first, total: tokens });
        });
        for (output, matrix) in outputs.iter_mut().zip(matrices) {
            // SAFETY: the tasks have written every panel of every token.
            unsafe { output.set_len(tokens * matrix.rows) };
        }
        outputs
    }

    /// The input as the matrix's kernel wants it. It is empty if that is as it is.
    fn convert_input<S: Simd>(&self, s: S, x: &[f32], matrix: &Matrix) -> Vec<u32> {
        if matrix.dtype == DType::BF16 && s.dots_bf16() {
            return floats::round_to_bf16(s, &self.pool, x);
        }
        with_format!(matrix.dtype, |Q| Input::<S, Q>::quantize(s, &self.pool, x, matrix.columns), |_E| {
            Vec::new()
        })
    }
}

struct Part<'a> {
    matrix: &'a Matrix,
    /// How many panels a task takes.
    strip: usize,
    /// Where this matrix's strips start among those of all the matrices.
    first_strip: usize,
    input: usize,
    output: SharedSlice<'a, MaybeUninit<f32>>,
}

/// The outputs that belong to one task, and to no other.
pub(super) struct Outputs<'a> {
    part: &'a Part<'a>,
    /// The first of its strip.
    panel: usize,
    tokens: Range<usize>,
}

impl Outputs<'_> {
    fn compute<S: Simd>(&self, s: S, x: &[f32], converted: Tokens) {
        let (matrix, first, count) = (self.part.matrix, self.tokens.start, self.tokens.len());
        // A last panel that has no partner stands in for one, whose outputs are dropped.
        let panels = [self.panel, (self.panel + 1).min((matrix.rows - 1) / PANEL)].map(|at| matrix.panel(at));
        if matrix.dtype == DType::BF16 && s.dots_bf16() {
            let pairs = cast_slice(&converted.words[first * matrix.columns / 2..]);
            return floats::multiply::<S, Bf16Dot>(s, panels, (pairs, count), self);
        }
        with_format!(
            matrix.dtype,
            |Q| integer::multiply::<S, Q>(s, cast_slice(panels[0]), (converted, count), self),
            |E| floats::multiply::<S, E>(s, panels, (&x[first * matrix.columns..], count), self)
        );
    }

    /// Adds the bias to consecutive tokens' sums, and stores them. `panel` and `first` count from the task's own.
    #[inline(always)]
    pub fn write<S: Simd>(&self, s: S, panel: usize, first: usize, sums: &[S::Float]) {
        assert!(panel < self.part.strip && first + sums.len() <= self.tokens.len());
        let (Matrix { rows, bias, .. }, panel) = (self.part.matrix, self.panel + panel);
        if panel * PANEL >= *rows {
            return;
        }
        let (width, bias) =
            (PANEL.min(rows - panel * PANEL), s.load(bias.get(panel).unwrap_or(&[0.0; PANEL])));
        for token in 0..sums.len() {
            let values = s.store(s.add(sums[token], bias));
            let start = (self.tokens.start + first + token) * rows + panel * PANEL;
            // SAFETY: no other task has this token and this panel of this matrix.
            let output = unsafe { self.part.output.part(start, width) };
            match output.first_chunk_mut::<PANEL>() {
                Some(whole) => _ = whole.write_copy_of_slice(&values),
                None => _ = output.write_copy_of_slice(&values[..width]),
            }
        }
    }
}
