//! The float microkernel that matrix products and attention share.

use bytemuck::Pod;
use half::{bf16, f16};

use crate::simd::{LANES, Simd, bf16_slot};

/// Outputs computed side by side, one in each lane.
pub(crate) const PANEL: usize = LANES;
pub(crate) const MAX_TILE_ROWS: usize = 8;

/// Input rows computed at once: as many as leave registers for the operands.
pub(crate) const fn tile_rows<S: Simd>() -> usize {
    if S::REGISTERS > 8 { MAX_TILE_ROWS } else { 6 }
}

/// A float type that is stored at its own width and widened in registers.
pub(crate) trait Element: Pod + Send + Sync {
    /// Where in a group of [`PANEL`] elements the one for `output` is kept.
    #[inline(always)]
    fn slot(output: usize) -> usize {
        output
    }

    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> S::Float;
    fn widen(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> S::Float {
        s.load(elements)
    }

    fn widen(self) -> f32 {
        self
    }
}

impl Element for f16 {
    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> S::Float {
        s.load_f16(elements)
    }

    fn widen(self) -> f32 {
        self.to_f32()
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn slot(output: usize) -> usize {
        bf16_slot(output)
    }

    #[inline(always)]
    fn load<S: Simd>(s: S, elements: &[Self; PANEL]) -> S::Float {
        s.load_bf16(elements)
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
    sums: &mut [S::Float; ROWS],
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
            sums[row] = s.mul_add(w, s.splat(rows[row][k]), sums[row]);
        }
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
