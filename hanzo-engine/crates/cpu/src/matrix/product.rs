//! Splits matrix products into tasks of one or two panels and some tokens.

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::cast_slice;

use super::activations::Input;
use super::integer::{self, Tokens};
use super::{Matrix, floats, fp8};
use crate::buffer::SharedSlice;
use crate::float::{Bf16Dot, PANEL, tile_panels};
use crate::quant::{Quantized, with_format};
use crate::simd::{Simd, select};
use crate::{Cpu, DType};

/// Enough to repay unpacking the weights, and few enough that their inputs stay in the cache.
pub(super) const TOKENS_PER_TASK: usize = 72;
/// BF16 products are fast enough to wait for their weights, so they take more tokens, up to this many bytes of input.
const BF16_BYTES_PER_TASK: usize = 13 << 17;
const MAX_BF16_TOKENS_PER_TASK: usize = 264;
/// How far ahead of the kernels the weights are fetched.
pub(super) const PREFETCH_BYTES: usize = 4096;

/// The rows of an input, in the order in which they are multiplied.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    values: &'a [f32],
    pub columns: usize,
    /// For each product, its row of the output. Each row of the input has the same number of consecutive ones.
    order: Option<&'a [u32]>,
    fan_out: u32,
}

impl Rows<'_> {
    pub fn len(&self) -> usize {
        self.order.map_or(self.values.len() / self.columns, <[u32]>::len)
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        let row = if let Some(order) = self.order { (order[index] / self.fan_out) as usize } else { index };
        &self.values[row * self.columns..][..self.columns]
    }
}

/// Consecutive products, and which matrix of the stack they are with.
type Batch = (usize, Range<usize>);

/// Equal batches of whole tiles, for both kinds of kernel.
fn batches(layer: usize, products: Range<usize>, most: usize) -> impl Iterator<Item = Batch> {
    let count = products.len().div_ceil(most).max(1);
    let (len, end) = (products.len().div_ceil(count).max(1).next_multiple_of(24), products.end);
    products.step_by(len).map(move |first| (layer, first..end.min(first + len)))
}

impl Cpu {
    /// Multiplies the rows of `x` by each matrix, giving `[tokens, matrix.rows()]` for each.
    ///
    /// The products run as one job, and matrices of one type share the converted input.
    pub fn matmul(&self, x: &[f32], matrices: &[Matrix]) -> Vec<Vec<f32>> {
        let x = Rows { values: x, columns: matrices[0].columns, order: None, fan_out: 1 };
        let dots_bf16 = select!(self.isa, |s| s.dots_bf16());
        let most = match dots_bf16 && matrices.iter().all(|matrix| matrix.dtype == DType::BF16) {
            true => (BF16_BYTES_PER_TASK / (2 * x.columns)).clamp(TOKENS_PER_TASK, MAX_BF16_TOKENS_PER_TASK),
            false => TOKENS_PER_TASK,
        };
        let batches = Vec::from_iter(batches(0, 0..x.len(), most));
        select!(self.isa, |s| self.multiply_with(s, x, &batches, matrices))
    }

    /// The same with stacks, giving a row for each of `choices`. Each row of `x` has an equal share of them, in order.
    ///
    /// The rows are grouped by their choice, so that a matrix is read once, or not at all.
    pub fn grouped_gemm(&self, x: &[f32], choices: &[u32], stacks: &[Matrix]) -> Vec<Vec<f32>> {
        let (columns, mut order) = (stacks[0].columns, Vec::from_iter(0..choices.len() as u32));
        assert!(choices.len().is_multiple_of(x.len() / columns));
        order.sort_by_key(|&row| choices[row as usize]);
        let mut end = 0;
        let groups = order.chunk_by(|&a, &b| choices[a as usize] == choices[b as usize]).flat_map(|group| {
            end += group.len();
            batches(choices[group[0] as usize] as usize, end - group.len()..end, TOKENS_PER_TASK)
        });
        let (batches, fan_out) = (Vec::from_iter(groups), (choices.len() * columns / x.len()) as u32);
        select!(self.isa, |s| self.multiply_with(
            s,
            Rows { values: x, columns, order: Some(&order), fan_out },
            &batches,
            stacks
        ))
    }

    fn multiply_with<S: Simd>(&self, s: S, x: Rows, batches: &[Batch], matrices: &[Matrix]) -> Vec<Vec<f32>> {
        assert!(
            x.values.len().is_multiple_of(x.columns)
                && matrices.iter().all(|matrix| matrix.columns == x.columns)
        );
        let tokens = x.len();
        let floats =
            match x.order.is_some() && matrices.iter().any(|matrix| !matrix.dtype.rounds_activations()) {
                true => Cow::Owned(Vec::from_iter((0..tokens).map(|index| x.row(index))).concat()),
                false => Cow::Borrowed(x.values),
            };

        let mut inputs: Vec<(DType, Vec<u32>)> = Vec::new();
        let mut outputs: Vec<_> =
            matrices.iter().map(|matrix| Vec::with_capacity(tokens * matrix.rows)).collect();
        let (mut parts, mut strips) = (Vec::with_capacity(matrices.len()), 0);
        for (matrix, output) in matrices.iter().zip(&mut outputs) {
            let input = inputs.iter().position(|(dtype, _)| *dtype == matrix.dtype).unwrap_or_else(|| {
                inputs.push((matrix.dtype, self.convert_input(s, x, &floats, matrix.dtype)));
                inputs.len() - 1
            });
            let strip = if matrix.dtype.is_quantized() { 1 } else { tile_panels::<S>() };
            let output = SharedSlice::new(output.spare_capacity_mut());
            parts.push(Part { matrix, strip, first_strip: strips, input, output });
            strips += matrix.rows.div_ceil(strip * PANEL);
        }

        self.pool.run(batches.len() * strips, &|task| {
            let ((layer, own), strip) = (batches[task / strips].clone(), task % strips);
            let part = &parts[parts.partition_point(|part| part.first_strip <= strip) - 1];
            let converted = Tokens { words: &inputs[part.input].1, first: own.start, total: tokens };
            let panel = (strip - part.first_strip) * part.strip;
            Outputs { part, layer, panel, tokens: own, order: x.order }.compute(s, &floats, converted);
        });
        for (output, matrix) in outputs.iter_mut().zip(matrices) {
            // SAFETY: the batches cover the tokens, so the tasks have written every panel of every one.
            unsafe { output.set_len(tokens * matrix.rows) };
        }
        outputs
    }

    /// The input as the type's kernel wants it. It is empty if that is `floats`.
    fn convert_input<S: Simd>(&self, s: S, x: Rows, floats: &[f32], dtype: DType) -> Vec<u32> {
        if dtype == DType::BF16 && s.dots_bf16() {
            return floats::round_to_bf16(s, &self.pool, floats);
        }
        with_format!(
            dtype,
            |Q| if const { Q::SCHEME.has_float_codes() } {
                Vec::new()
            } else {
                Input::<S, Q>::quantize(s, &self.pool, x)
            },
            |_E| Vec::new()
        )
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
    layer: usize,
    /// The first of its strip.
    panel: usize,
    tokens: Range<usize>,
    order: Option<&'a [u32]>,
}

impl Outputs<'_> {
    fn compute<S: Simd>(&self, s: S, x: &[f32], converted: Tokens) {
        let (matrix, first, count) = (self.part.matrix, self.tokens.start, self.tokens.len());
        // A last panel that has no partner stands in for one, whose outputs are dropped.
        let (last, mut scratch) =
            ((self.panel + self.part.strip - 1).min((matrix.rows - 1) / PANEL), Vec::new());
        let strip = matrix.panels(self.layer, self.panel..last + 1, &mut scratch);
        let panels = [&strip[..matrix.panel_bytes], &strip[strip.len() - matrix.panel_bytes..]];
        if matrix.dtype == DType::BF16 && s.dots_bf16() {
            let pairs = cast_slice(&converted.words[first * matrix.columns / 2..]);
            return floats::multiply::<S, Bf16Dot>(s, panels, (pairs, count), self);
        }
        with_format!(
            matrix.dtype,
            |Q| if const { Q::SCHEME.has_float_codes() } {
                fp8::multiply(s, cast_slice(panels[0]), (&x[first * matrix.columns..], count), self)
            } else {
                integer::multiply::<S, Q>(s, (cast_slice(panels[0]), &matrix.table), (converted, count), self)
            },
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
        let (width, bias) = (
            PANEL.min(rows - panel * PANEL),
            s.load(bias.get(self.layer * rows.div_ceil(PANEL) + panel).unwrap_or(&[0.0; PANEL])),
        );
        for token in 0..sums.len() {
            let values = s.store(s.add(sums[token], bias));
            let index = self.tokens.start + first + token;
            let start = (if let Some(order) = self.order { order[index] as usize } else { index }) * rows
                + panel * PANEL;
            // SAFETY: no other task has this token and this panel of this matrix.
            let output = unsafe { self.part.output.part(start, width) };
            match output.first_chunk_mut::<PANEL>() {
                Some(whole) => _ = whole.write_copy_of_slice(&values),
                None => _ = output.write_copy_of_slice(&values[..width]),
            }
        }
    }
}
