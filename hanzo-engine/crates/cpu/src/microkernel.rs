//! The float microkernel that matmuls and attention share.
//!
//! A *panel* is the weights of [`PANEL`] outputs, interleaved so that one vector holds every output's weight
//! for one input. [`accumulate`] broadcasts an input, multiplies it by that vector and adds the result to a
//! vector of sums. Each lane is one output, so nothing is ever summed across lanes. A *tile* is the input
//! rows and the panels whose sums are held in registers together.
//!
//! Attention stores its keys and values as panels, so this one loop also computes `Q Kᵀ` and `P V`.

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use crate::simd::{LANES, Simd, unroll};

/// The number of outputs in a panel, one for each vector lane.
pub(crate) const PANEL: usize = LANES;
pub(crate) const MAX_TILE_ROWS: usize = 8;
pub(crate) const MAX_TILE_PANELS: usize = 2;

/// The input rows in a tile: as many as leave registers for the operands.
pub(crate) const fn tile_rows<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE_ROWS } else { 6 }
}

/// The panels in a tile, which share each input that is loaded.
pub(crate) const fn tile_panels<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE_PANELS } else { 1 }
}

/// The sums of a tile: for each of its panels, a vector for each row.
pub(crate) type Sums<S, const ROWS: usize> = [[<S as Simd>::Float; ROWS]; MAX_TILE_PANELS];

/// What a panel stores for one output: its weights for one or two inputs, at their stored width.
pub(crate) trait Element: Pod + Send + Sync {
    /// The number of inputs whose weights an element holds.
    const INPUTS: usize = 1;

    /// Widens each output's weight for input number `input` of the element.
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], input: usize) -> S::Float;

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Float, x: S::Float, sum: S::Float) -> S::Float {
        s.mul_add(weights, x, sum)
    }
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        s.load(elements)
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        s.load_f16(elements)
    }
}

/// Two neighbouring BF16 weights, which a shift and a mask widen.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16Pair(u32);

impl Element for Bf16Pair {
    const INPUTS: usize = 2;

    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL], input: usize) -> S::Float {
        s.reinterpret(if input == 0 {
            s.shift_left(cast(*elements), 16)
        } else {
            s.and(cast(*s.reload(elements)), s.splat_int(0xffff_0000))
        })
    }
}

/// Two neighbouring BF16 weights for the processor's BF16 dot product, whose input is a pair of BF16 in the
/// bits of one `f32`. It may be used only where [`Simd::has_bf16_dot`] is true.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16Dot(u32);

impl Element for Bf16Dot {
    #[inline(always)]
    fn load<S: Simd>(_: S, elements: &[Self; PANEL], _: usize) -> S::Float {
        cast(*elements)
    }

    #[inline(always)]
    fn mul_add<S: Simd>(s: S, weights: S::Float, x: S::Float, sum: S::Float) -> S::Float {
        // SAFETY: `add_dot_bf16` needs `s.has_bf16_dot()`. The only code that instantiates a kernel with
        // `Bf16Dot` is `Task::compute` in `matrix::matmul`, which has checked that on the same `s`.
        unsafe { s.add_dot_bf16(sum, weights, x) }
    }
}

/// For each `k` in order, adds `x[row × stride + k] × panels[panel][k]` to `sums[panel][row]`.
///
/// With a `prefetch_distance`, it prefetches that many bytes past the weights that it reads.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, E: Element, const ROWS: usize>(
    s: S,
    sums: &mut Sums<S, ROWS>,
    mut panels: [&[[E; PANEL]]; MAX_TILE_PANELS],
    (x, stride): (&[f32], usize),
    prefetch_distance: Option<usize>,
) {
    let (len, mut rows) = (panels[0].len(), [x; ROWS]);
    panels[1] = &panels[1][..len];
    for row in 0..ROWS {
        rows[row] = &x[row * stride..][..len * E::INPUTS];
    }
    for k in 0..len {
        if let Some(prefetch_distance) = prefetch_distance {
            for panel in 0..tile_panels::<S>() {
                s.prefetch(panels[panel][k].as_ptr().cast::<u8>().wrapping_add(prefetch_distance));
            }
        }
        unroll!(input < E::INPUTS => {
            let weights = [E::load(s, &panels[0][k], input), E::load(s, &panels[1][k], input)];
            for row in 0..ROWS {
                // SAFETY: `k < len` and `input < E::INPUTS`, so the index is below `len × E::INPUTS`, the
                // length that every row was sliced to above.
                let x = s.splat(unsafe { *rows[row].get_unchecked(k * E::INPUTS + input) });
                for panel in 0..tile_panels::<S>() {
                    sums[panel][row] = E::mul_add(s, weights[panel], x, sums[panel][row]);
                }
            }
        });
    }
}

/// Turns a run-time count into a constant: evaluates the body with `$N` equal to `$count`, which is from 1 to
/// `$most` and at most 8. Tiles need constant sizes to stay in registers.
macro_rules! with_count {
    ($count:expr, $N:ident <= $most:expr => $body:expr) => {
        $crate::microkernel::with_count!(@each $count, $N, $most, $body, 1 2 3 4 5 6 7 8)
    };
    (@each $count:expr, $N:ident, $most:expr, $body:expr, $($n:literal)*) => {
        match $count {
            $($n if const { $n <= $most } => { const $N: usize = $n; $body })*
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_count;
