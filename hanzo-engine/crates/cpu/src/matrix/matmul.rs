//! The entry points of matmul and grouped GEMM, which split the work into tasks.
//!
//! A call goes through three stages:
//!
//! 1. The activations are converted once for each weight type in the call: to int8 for quantized weights, or
//!    to BF16 for the BF16 dot product.
//! 2. The tokens are cut into *token groups*, and each matrix into *strips* of a few panels. Each pair
//!    of a token group and a strip is a [`Task`] for the thread pool.
//! 3. A task runs the kernel of its weight type, and writes its own rectangle of the output.
//!
//! A task sums over all the columns, so no output is ever shared between tasks.

use std::borrow::Cow;
use std::mem::MaybeUninit;
use std::ops::Range;

use bytemuck::cast_slice;

use super::activations::Input;
use super::integer::{self, Strip, Tokens};
use super::layout::Unit;
use super::{Matrix, floats, fp8};
use crate::buffer::SharedSlice;
use crate::microkernel::{Bf16Dot, PANEL, tile_panels};
use crate::quant::{BlockFormat, with_format};
use crate::simd::{Simd, select};
use crate::{Activation, Cpu, DType};

/// The most tokens in a task: enough to repay reading the weights, and few enough that their activations
/// stay in the cache.
pub(super) const TOKENS_PER_TASK: usize = 72;
/// The same where activations are quantized, and so take less of the cache.
const INTEGER_TOKENS_PER_TASK: usize = 144;
/// About the most quantized weights in a strip. They share the cost of starting a task.
const MAX_STRIP_WEIGHTS: usize = 128 << 10;
/// Strips are kept short enough for each thread to have this many tasks, so that the threads end together.
const MIN_TASKS_PER_THREAD: usize = 16;
/// The BF16 dot product is fast enough to wait for its weights, so its tasks take more tokens: up to this
/// many bytes of activations, and up to [`MAX_BF16_TOKENS_PER_TASK`].
const BF16_BYTES_PER_TASK: usize = 13 << 17;
const MAX_BF16_TOKENS_PER_TASK: usize = 264;
/// A multiple of the tile sizes of all the kernels (4, 6 and 8 tokens), so that token groups are whole tiles.
const TOKEN_GROUP_MULTIPLE: usize = 24;
/// How far ahead of the float kernels each panel's weights are prefetched.
pub(super) const PREFETCH_BYTES: usize = 4096;

/// The rows of activations, in the order in which they are multiplied.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    values: &'a [f32],
    pub columns: usize,
    /// In a grouped GEMM, the output row of each multiplication, sorted by expert. Output row `r` reads row
    /// `r / experts_per_token` of `values`.
    order: Option<&'a [u32]>,
    experts_per_token: u32,
    /// A function that is applied to `values` as they are quantized. Only the integer kernel may have one.
    pub gate: Option<Gate<'a>>,
}

/// The arguments of [`Cpu::activate`], other than the values.
#[derive(Clone, Copy)]
pub(super) struct Gate<'a> {
    pub activation: Activation,
    pub factors: Option<&'a [f32]>,
}

impl<'a> Rows<'a> {
    fn new(values: &'a [f32], columns: usize) -> Self {
        Self { values, columns, order: None, experts_per_token: 1, gate: None }
    }

    pub fn len(&self) -> usize {
        self.order.map_or(self.values.len() / self.columns, <[u32]>::len)
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        let row = if let Some(order) = self.order {
            (order[index] / self.experts_per_token) as usize
        } else {
            index
        };
        &self.values[row * self.columns..][..self.columns]
    }
}

/// Consecutive [`Rows`] that are multiplied by the same matrix of a stack.
struct TokenGroup {
    expert: usize,
    tokens: Range<usize>,
}

/// Cuts `tokens` into groups of about equal length that cover it exactly. The length is at most `max_len`,
/// rounded up to whole tiles.
fn token_groups(expert: usize, tokens: Range<usize>, max_len: usize) -> impl Iterator<Item = TokenGroup> {
    let count = tokens.len().div_ceil(max_len).max(1);
    let len = tokens.len().div_ceil(count).max(1).next_multiple_of(TOKEN_GROUP_MULTIPLE);
    let end = tokens.end;
    tokens.step_by(len).map(move |first| TokenGroup { expert, tokens: first..end.min(first + len) })
}

impl Cpu {
    /// Computes `x Wᵀ + bias` for each matrix `W`. `x` is `[tokens, columns]`, and each result is
    /// `[tokens, rows]`.
    ///
    /// All the matrices run as one job of the thread pool, and those of one type share the converted
    /// activations.
    pub fn matmul(&self, x: &[f32], matrices: &[Matrix]) -> Vec<Vec<f32>> {
        self.matmul_rows(Rows::new(x, matrices[0].columns), matrices)
    }

    /// [`activate`](Self::activate) followed by [`matmul`](Self::matmul), with the same bits. `x` may be
    /// overwritten.
    ///
    /// For quantized weights the activation is applied as `x` is quantized, which saves a pass over it.
    pub fn activate_and_matmul(
        &self,
        activation: Activation,
        x: &mut [f32],
        factors: Option<&[f32]>,
        matrices: &[Matrix],
    ) -> Vec<Vec<f32>> {
        if !matrices.iter().all(|matrix| matrix.dtype.rounds_activations()) {
            self.activate(activation, x, factors);
            return self.matmul(x, matrices);
        }
        assert!(factors.is_none_or(|factors| factors.len() == x.len()));
        let gate = Some(Gate { activation, factors });
        self.matmul_rows(Rows { gate, ..Rows::new(x, matrices[0].columns) }, matrices)
    }

    fn matmul_rows(&self, x: Rows, matrices: &[Matrix]) -> Vec<Vec<f32>> {
        let groups = Vec::from_iter(token_groups(0, 0..x.len(), self.tokens_per_task(matrices)));
        select!(self.isa, |s| self.run_matmuls(s, x, &groups, matrices))
    }

    /// The matmul of a mixture of experts, like ggml's `mul_mat_id`: multiplies each token by its chosen
    /// experts of each stack.
    ///
    /// `expert_ids` is `[tokens, experts per token]`, and each result has a row for each of its entries.
    /// Tokens are grouped by expert, so that a chosen expert's weights are read once and the others not at
    /// all.
    pub fn grouped_gemm(&self, x: &[f32], expert_ids: &[u32], stacks: &[Matrix]) -> Vec<Vec<f32>> {
        let columns = stacks[0].columns;
        assert!(expert_ids.len().is_multiple_of(x.len() / columns));
        let expert_of = |row: u32| expert_ids[row as usize] as usize;
        let mut order = Vec::from_iter(0..expert_ids.len() as u32);
        order.sort_by_key(|&row| expert_of(row));

        let mut groups = Vec::new();
        let mut start = 0;
        let max_tokens = self.tokens_per_task(stacks);
        for rows in order.chunk_by(|&a, &b| expert_of(a) == expert_of(b)) {
            groups.extend(token_groups(expert_of(rows[0]), start..start + rows.len(), max_tokens));
            start += rows.len();
        }
        let experts_per_token = (expert_ids.len() * columns / x.len()) as u32;
        let x = Rows { order: Some(&order), experts_per_token, ..Rows::new(x, columns) };
        select!(self.isa, |s| self.run_matmuls(s, x, &groups, stacks))
    }

    /// The most tokens in a task that multiplies by one of these matrices.
    fn tokens_per_task(&self, matrices: &[Matrix]) -> usize {
        let has_bf16_dot = select!(self.isa, |s| s.has_bf16_dot());
        if has_bf16_dot && matrices.iter().all(|matrix| matrix.dtype == DType::BF16) {
            (BF16_BYTES_PER_TASK / (2 * matrices[0].columns)).clamp(TOKENS_PER_TASK, MAX_BF16_TOKENS_PER_TASK)
        } else if matrices.iter().all(|matrix| matrix.dtype.rounds_activations()) {
            INTEGER_TOKENS_PER_TASK
        } else {
            TOKENS_PER_TASK
        }
    }

    /// The panels in a strip for the integer kernel: a whole number of tiles.
    fn integer_strip_panels<S: Simd>(&self, groups: &[TokenGroup], matrices: &[Matrix]) -> usize {
        let panels: usize = matrices.iter().map(|matrix| matrix.rows.div_ceil(PANEL)).sum();
        let even_share = groups.len() * panels / (MIN_TASKS_PER_THREAD * self.pool.threads());
        let most = MAX_STRIP_WEIGHTS.div_ceil(PANEL * matrices[0].columns);
        let is_decoding = groups.iter().all(|group| group.tokens.len() <= integer::TILE_TOKENS);
        let tile_panels = if is_decoding { 1 } else { tile_panels::<S>() };
        even_share.clamp(1, most).next_multiple_of(tile_panels)
    }

    /// `groups` must cover `0..x.len()` exactly once, and any `x.order` must be a permutation of that range.
    fn run_matmuls<S: Simd>(
        &self,
        s: S,
        x: Rows,
        groups: &[TokenGroup],
        matrices: &[Matrix],
    ) -> Vec<Vec<f32>> {
        assert!(x.values.len().is_multiple_of(x.columns));
        assert!(matrices.iter().all(|matrix| matrix.columns == x.columns));
        let tokens = x.len();
        // The float kernels read consecutive rows, so for them a grouped GEMM's rows are copied into order.
        let has_float_kernel = matrices.iter().any(|matrix| !matrix.dtype.rounds_activations());
        let floats = if x.order.is_some() && has_float_kernel {
            Cow::Owned(Vec::from_iter((0..tokens).map(|index| x.row(index))).concat())
        } else {
            Cow::Borrowed(x.values)
        };

        let mut inputs: Vec<(DType, Vec<u32>)> = Vec::new();
        let mut outputs: Vec<_> =
            matrices.iter().map(|matrix| Vec::with_capacity(tokens * matrix.rows)).collect();
        let mut plans = Vec::with_capacity(matrices.len());
        let mut strips = 0;
        for (matrix, output) in matrices.iter().zip(&mut outputs) {
            let input = inputs.iter().position(|(dtype, _)| *dtype == matrix.dtype).unwrap_or_else(|| {
                inputs.push((matrix.dtype, self.convert_input(s, x, &floats, matrix.dtype)));
                inputs.len() - 1
            });
            let strip_panels = match matrix.dtype {
                dtype if dtype.rounds_activations() => self.integer_strip_panels::<S>(groups, matrices),
                DType::F8E4M3 => 1,
                _ => tile_panels::<S>(),
            };
            let output = SharedSlice::new(output.spare_capacity_mut());
            plans.push(MatrixPlan { matrix, strip_panels, first_strip: strips, input, output });
            strips += matrix.rows.div_ceil(strip_panels * PANEL);
        }

        self.pool.run(groups.len() * strips, &|index| {
            let group = &groups[index / strips];
            let strip = index % strips;
            let plan = &plans[plans.partition_point(|plan| plan.first_strip <= strip) - 1];
            let (_, words) = &inputs[plan.input];
            let converted = Tokens { words, first: group.tokens.start, total: tokens };
            let panel = (strip - plan.first_strip) * plan.strip_panels;
            let task =
                Task { plan, expert: group.expert, panel, tokens: group.tokens.clone(), order: x.order };
            task.compute(s, &floats, converted);
        });
        for (output, matrix) in outputs.iter_mut().zip(matrices) {
            // SAFETY: the vector was allocated with this capacity, and all of it is initialized. The groups
            // cover every token, any `x.order` maps those onto all the output's rows, and a matrix's strips
            // cover all the outputs in a row. `run` returned rather than panicked, so the task of every group
            // and strip has finished, and each kernel calls `Task::write` for all of its task's tokens and
            // panels.
            unsafe { output.set_len(tokens * matrix.rows) };
        }
        outputs
    }

    /// Converts the activations for the kernel of `dtype`. The result is empty if that kernel reads `floats`.
    fn convert_input<S: Simd>(&self, s: S, x: Rows, floats: &[f32], dtype: DType) -> Vec<u32> {
        if dtype == DType::BF16 && s.has_bf16_dot() {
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

/// How one matrix of a call is split into tasks, and where those read and write.
struct MatrixPlan<'a> {
    matrix: &'a Matrix,
    /// The number of panels in a strip.
    strip_panels: usize,
    /// The index of this matrix's first strip among those of all the matrices.
    first_strip: usize,
    /// Which of the call's converted activations this matrix reads.
    input: usize,
    output: SharedSlice<'a, MaybeUninit<f32>>,
}

/// One token group times one strip. No other task writes the same outputs.
pub(super) struct Task<'a> {
    plan: &'a MatrixPlan<'a>,
    expert: usize,
    /// The first panel of the strip.
    panel: usize,
    tokens: Range<usize>,
    order: Option<&'a [u32]>,
}

impl Task<'_> {
    /// Runs the kernel for the matrix's type.
    fn compute<S: Simd>(&self, s: S, x: &[f32], converted: Tokens) {
        let matrix = self.plan.matrix;
        let first = self.tokens.start;
        let count = self.tokens.len();
        // A last panel that has no partner stands in for one, whose outputs are dropped.
        let last = (self.panel + self.plan.strip_panels - 1).min((matrix.rows - 1) / PANEL);
        let mut scratch = super::PanelScratch::default();
        let strip = matrix.panels(self.expert, self.panel..last + 1, &mut scratch);
        let panels = [&strip[..matrix.panel_bytes], &strip[strip.len() - matrix.panel_bytes..]];
        if matrix.dtype == DType::BF16 && s.has_bf16_dot() {
            let pairs = cast_slice(&converted.words[first * matrix.columns / 2..]);
            return floats::matmul::<S, Bf16Dot>(s, panels, (pairs, count), self);
        }
        with_format!(
            matrix.dtype,
            |Q| if const { Q::SCHEME.has_float_codes() } {
                fp8::matmul(s, cast_slice(panels[0]), (&x[first * matrix.columns..], count), self)
            } else {
                let strip = Strip {
                    units: cast_slice(strip),
                    panel_units: matrix.panel_bytes / size_of::<Unit>(),
                    codebook: &matrix.codebook,
                };
                integer::matmul::<S, Q>(s, strip, (converted, count), self)
            },
            |E| floats::matmul::<S, E>(s, panels, (&x[first * matrix.columns..], count), self)
        );
    }

    /// Adds the bias to the sums of consecutive tokens for one panel, and stores them. `panel` counts from
    /// the strip's first panel, and `first` from the task's first token.
    #[inline(always)]
    pub fn write<S: Simd>(&self, s: S, panel: usize, first: usize, sums: &[S::Float]) {
        assert!(panel < self.plan.strip_panels && first + sums.len() <= self.tokens.len());
        let (Matrix { rows, bias, .. }, panel) = (self.plan.matrix, self.panel + panel);
        if panel * PANEL >= *rows {
            return;
        }
        let (width, bias) = (
            PANEL.min(rows - panel * PANEL),
            s.load(bias.get(self.expert * rows.div_ceil(PANEL) + panel).unwrap_or(&[0.0; PANEL])),
        );
        for token in 0..sums.len() {
            let values = s.store(s.add(sums[token], bias));
            let index = self.tokens.start + first + token;
            let start = (if let Some(order) = self.order { order[index] as usize } else { index }) * rows
                + panel * PANEL;
            // SAFETY: this range is one panel's outputs for one token, and the assertion above keeps both
            // within this task. Tasks of one matrix differ in their tokens or their panels, and `order` sends
            // different tokens to different rows, so no other task takes an overlapping part. The part taken
            // for the previous token is no longer alive.
            let output = unsafe { self.plan.output.part(start, width) };
            match output.first_chunk_mut::<PANEL>() {
                Some(whole) => _ = whole.write_copy_of_slice(&values),
                None => _ = output.write_copy_of_slice(&values[..width]),
            }
        }
    }
}
