//! The float microkernel that matrix products and attention share.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::{LANES, Simd};

/// Outputs computed side by side: two vectors, with one output in each lane.
pub(crate) const PANEL: usize = 2 * LANES;
/// Input rows computed at once. Their twelve sums and the operands fill sixteen registers.
pub(crate) const TILE_ROWS: usize = 6;

/// A float type that is stored at its own width and widened in registers.
pub(crate) trait Element: Pod + Send + Sync {
    /// Where in a group of [`PANEL`] elements the one for `output` is kept.
    #[inline(always)]
    fn slot(output: usize) -> usize {
        output
    }

    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> [S::Float; 2];
    fn widen(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> [S::Float; 2] {
        let halves = elements.as_chunks().0;
        [s.load(&halves[0]), s.load(&halves[1])]
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> [S::Float; 2] {
        let halves = elements.as_chunks().0;
        [s.load_f16(&halves[0]), s.load_f16(&halves[1])]
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

impl Element for bf16 {
    /// Outputs `i` and `i + 8` share a lane, so that a shift and a mask widen all sixteen.
    #[inline(always)]
    fn slot(output: usize) -> usize {
        output % LANES * 2 + output / LANES
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> [S::Float; 2] {
        let pairs = s.load_int(&bytemuck::cast(*elements));
        [s.reinterpret(s.shift_left(pairs, 16)), s.reinterpret(s.and(pairs, s.splat_int(0xffff_0000)))]
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

/// For each `k` in order, adds `x[row × stride + k] × weights[k]` to `sums[row]`.
///
/// `ahead` is a distance in bytes from the weights being read, at which to prefetch.
#[inline(always)]
pub(crate) fn accumulate<S: Simd, E: Element, const ROWS: usize>(
    s: S,
    sums: &mut [[S::Float; 2]; ROWS],
    weights: &[[E; PANEL]],
    (x, stride): (&[f32], usize),
    ahead: Option<isize>,
) {
    let mut rows = [x; ROWS];
    for row in 0..ROWS {
        rows[row] = &x[row * stride..][..weights.len()];
    }
    for k in 0..weights.len() {
        if let Some(ahead) = ahead {
            s.prefetch(weights[k].as_ptr().cast::<u8>().wrapping_offset(ahead));
        }
        let w = E::load(s, &weights[k]);
        for row in 0..ROWS {
            let x = s.splat(rows[row][k]);
            sums[row] = [s.mul_add(w[0], x, sums[row][0]), s.mul_add(w[1], x, sums[row][1])];
        }
    }
}

#[inline(always)]
pub(crate) fn store_panel<S: Simd>(s: S, sums: [S::Float; 2]) -> [f32; PANEL] {
    bytemuck::cast([s.store(sums[0]), s.store(sums[1])])
}

/// Evaluates the body with `$N` as a constant equal to `$count`, which must be one of those listed.
macro_rules! with_count {
    ($count:expr, $N:ident in [$($n:literal),*] => $body:expr) => {
        match $count {
            $($n => { const $N: usize = $n; $body })*
            _ => unreachable!(),
        }
    };
}
pub(crate) use with_count;
