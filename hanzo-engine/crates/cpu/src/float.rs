//! The float microkernel that matrix products and attention share.

use bytemuck::{Pod, Zeroable, cast};
use half::f16;

use crate::simd::{LANES, Simd, unroll};

/// Outputs computed side by side, one in each lane.
pub(crate) const PANEL: usize = LANES;
pub(crate) const MAX_TILE_ROWS: usize = 8;
pub(crate) const MAX_TILE_PANELS: usize = 2;

/// Input rows computed at once: as many as leave registers for the operands.
pub(crate) const fn tile_rows<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE_ROWS } else { 6 }
}

/// Panels computed at once, which share each input that is loaded.
pub(crate) const fn tile_panels<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE_PANELS } else { 1 }
}

/// The sums of a tile: for each of its panels, a vector for each row.
pub(crate) type Sums<S, const ROWS: usize> = [[<S as Simd>::Float; ROWS]; MAX_TILE_PANELS];

/// One output's weights for one or two inputs. They are stored at their own width and widened in registers.
pub(crate) trait Element: Pod + Send + Sync {
    const INPUTS: usize = 1;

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
            s.and(cast(*s.again(elements)), s.splat_int(0xffff_0000))
        })
    }
}

/// The same pair, for processors that multiply it as it is by an input that holds a pair too.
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
        // SAFETY: products use this element only where `dots_bf16` is true.
        unsafe { s.add_dot_bf16(sum, weights, x) }
    }
}

/// For each `k` in order, adds `x[row × stride + k] × panels[panel][k]` to `sums[panel][row]`.
///
/// `ahead` is a distance in bytes from the weights being read, at which to prefetch.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, E: Element, const ROWS: usize>(
    s: S,
    sums: &mut Sums<S, ROWS>,
    mut panels: [&[[E; PANEL]]; MAX_TILE_PANELS],
    (x, stride): (&[f32], usize),
    ahead: Option<usize>,
) {
    let (len, mut rows) = (panels[0].len(), [x; ROWS]);
    panels[1] = &panels[1][..len];
    for row in 0..ROWS {
        rows[row] = &x[row * stride..][..len * E::INPUTS];
    }
    for k in 0..len {
        if let Some(ahead) = ahead {
            for panel in 0..tile_panels::<S>() {
                s.prefetch(panels[panel][k].as_ptr().cast::<u8>().wrapping_add(ahead));
            }
        }
        unroll!(input < E::INPUTS => {
            let weights = [E::load(s, &panels[0][k], input), E::load(s, &panels[1][k], input)];
            for row in 0..ROWS {
                // SAFETY: each row was cut to `len × E::INPUTS` above.
                let x = s.splat(unsafe { *rows[row].get_unchecked(k * E::INPUTS + input) });
                for panel in 0..tile_panels::<S>() {
                    sums[panel][row] = E::mul_add(s, weights[panel], x, sums[panel][row]);
                }
            }
        });
    }
}

/// Evaluates the body with `$N` as a constant equal to `$count`, which is from 1 to `$most`, at most 8.
macro_rules! with_count {
    ($count:expr, $N:ident <= $most:expr => $body:expr) => {
        $crate::float::with_count!(@each $count, $N, $most, $body, 1 2 3 4 5 6 7 8)
    };
    (@each $count:expr, $N:ident, $most:expr, $body:expr, $($n:literal)*) => {
        match $count {
            $($n if const { $n <= $most } => { const $N: usize = $n; $body })*
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_count;
