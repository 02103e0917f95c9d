//! The two sides of attention's matmuls, `Q Kᵀ` and `P V`, as floats or as 16-bit integers.
//!
//! x86 multiplies pairs of 16-bit integers at twice the rate of floats. Each vector that enters a dot product
//! is scaled to a Euclidean norm of at most [`MAX_NORM`], and rounded. So every element fits in 16 bits and,
//! by the Cauchy-Schwarz inequality, every sum fits in 32. The error is about that of rounding to F16.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast, cast_slice, cast_slice_mut};

use crate::microkernel::{Element, MAX_TILE_PANELS, PANEL, accumulate, tile_panels};
use crate::simd::{LANES, Simd, enable};

const MAX_NORM: f32 = 32_700.0;
/// Added to a squared norm, so that a vector of zeros has a scale that can be inverted.
const MIN_SQUARED_NORM: f32 = 1e-30;

/// The type that operands are multiplied in.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Precision {
    F32,
    I16,
}

/// Sixteen 32-bit words on a cache line of their own.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct Vector(pub [f32; LANES]);

/// Two neighbouring 16-bit integers. With these, the microkernel's inputs are such pairs and its sums are
/// 32-bit integers, each in the bits of an `f32`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
struct I16Pair(u32);

impl Element for I16Pair {
    #[inline(always)]
    fn load<S: Simd>(_: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        cast(*elements)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Float, x: S::Float, sum: S::Float) -> S::Float {
        s.reinterpret(s.add_dot_halves(cast(sum), cast(weights), cast(x)))
    }
}

/// The right side of a matmul: keys with a lane for each position, or values with a lane for each dimension.
pub(super) struct Panels {
    precision: Precision,
    words: Vec<Vector>,
    /// For each panel, the factor that restores each lane's size.
    scales: Vec<Vector>,
}

impl Panels {
    pub fn new(precision: Precision, count: usize, depth: usize) -> Self {
        let words_per_panel = if precision == Precision::I16 { depth.div_ceil(2) } else { depth };
        let words = Vec::with_capacity(count * words_per_panel);
        Self { precision, words, scales: Vec::with_capacity(count) }
    }

    pub fn count(&self) -> usize {
        self.scales.len()
    }

    /// Appends a panel, which has a vector for each term of the dot products.
    #[inline(always)]
    pub fn push<S: Simd>(&mut self, s: S, panel: &[Vector]) {
        if self.precision == Precision::F32 {
            self.words.extend_from_slice(panel);
            self.scales.push(Vector([1.0; LANES]));
            return;
        }
        let mut squares = s.splat(MIN_SQUARED_NORM);
        for Vector(values) in panel {
            squares = s.mul_add(s.load(values), s.load(values), squares);
        }
        let mut scales = s.store(squares);
        for scale in &mut scales {
            *scale = scale.sqrt() / MAX_NORM;
        }
        self.scales.push(Vector(scales));

        let inverse = s.div(s.splat(1.0), s.load(&scales));
        for pair in panel.chunks(2) {
            let low = s.round(s.mul(s.load(&pair[0].0), inverse));
            let mut words = s.and(low, s.splat_int(0xffff));
            if let Some(Vector(high)) = pair.get(1) {
                words = s.xor(words, s.shift_left(s.round(s.mul(s.load(high), inverse)), 16));
            }
            self.words.push(cast(words));
        }
    }
}

/// The left side of a matmul: `N` queries, or their attention weights.
pub(super) struct Rows<const N: usize> {
    precision: Precision,
    words: Vec<Vector>,
    /// The factor of each row's products.
    scales: [f32; N],
}

impl<const N: usize> Rows<N> {
    /// Rows of zeros, with room for `vectors` in each.
    pub fn new(precision: Precision, vectors: usize) -> Self {
        Self { precision, words: vec![Vector::default(); N * vectors], scales: [0.0; N] }
    }

    /// All the rows, to be filled with floats. Each must then go through [`Self::finish`].
    #[inline(always)]
    pub fn floats(&mut self) -> &mut [Vector] {
        &mut self.words
    }

    /// The first `vectors` of one row of [`Self::floats`].
    #[inline(always)]
    pub fn row(&mut self, row: usize, vectors: usize) -> &mut [Vector] {
        let stride = self.words.len() / N;
        &mut self.words[row * stride..][..vectors]
    }

    /// Turns the first `vectors` of a row into an operand, in place. The squares of its floats must sum to no
    /// more than `squared_norm`. Its products will be multiplied by `scale`.
    #[inline(always)]
    pub fn finish<S: Simd>(&mut self, s: S, row: usize, vectors: usize, squared_norm: f32, scale: f32) {
        if self.precision == Precision::F32 {
            self.scales[row] = scale;
            return;
        }
        let step = (squared_norm + MIN_SQUARED_NORM).sqrt() / MAX_NORM;
        self.scales[row] = scale * step;
        let inverse = s.splat(1.0 / step);
        let words = self.row(row, vectors);
        for index in 0..vectors {
            let integers = s.store_int(s.round(s.mul(s.load(&words[index].0), inverse)));
            let mut narrowed = [0; LANES];
            for lane in 0..LANES {
                narrowed[lane] = integers[lane] as i16;
            }
            cast_slice_mut::<_, [i16; LANES]>(words)[index] = narrowed;
        }
    }

    /// Writes each row's products with the panels in `range` to the start of that row of `output`, which has
    /// `N` rows.
    #[inline(always)]
    pub fn multiply<S: Simd>(&self, s: S, panels: &Panels, range: Range<usize>, output: &mut [Vector]) {
        match self.precision {
            Precision::F32 => enable!(s, self.multiply_as::<S, f32, false>(s, panels, range, output)),
            Precision::I16 => enable!(s, self.multiply_as::<S, I16Pair, true>(s, panels, range, output)),
        }
    }

    #[inline(always)]
    fn multiply_as<S: Simd, E: Element, const IS_INTEGER: bool>(
        &self,
        s: S,
        panels: &Panels,
        range: Range<usize>,
        output: &mut [Vector],
    ) {
        let rows = (cast_slice(&self.words), self.words.len() / N * LANES);
        let words = cast_slice::<_, [E; PANEL]>(&panels.words);
        let depth = words.len() / panels.count();
        let output_stride = output.len() / N;
        for first in range.clone().step_by(tile_panels::<S>()) {
            // A last panel that has no partner is computed twice.
            let pair = [first, (first + 1).min(range.end - 1)];
            let operands = [&words[pair[0] * depth..][..depth], &words[pair[1] * depth..][..depth]];
            let mut sums = [[s.splat(0.0); N]; MAX_TILE_PANELS];
            accumulate(s, &mut sums, operands, rows, None);
            for panel in 0..tile_panels::<S>() {
                let scales = s.load(&panels.scales[pair[panel]].0);
                for row in 0..N {
                    let mut sum = sums[panel][row];
                    if IS_INTEGER {
                        sum = s.mul(s.convert(cast(sum)), scales);
                    }
                    let product = s.mul(sum, s.splat(self.scales[row]));
                    output[row * output_stride + pair[panel] - range.start] = Vector(s.store(product));
                }
            }
        }
    }
}
