//! Weighted sums of rows, which combine the outputs of a token's experts.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 128;

impl Gpu {
    /// Multiplies each row of `x` by its weight, and sums each `count` consecutive rows.
    pub fn weighted_sum(&self, x: &Handle, weights: &Handle, count: usize) -> Handle {
        let width = bounds::weighted_sum(words(x), words(weights), count);
        let len = words(x) / count;
        let out = self.empty(len);
        // SAFETY: `bounds::weighted_sum` showed that `x` has a row of `width` for each weight, in whole
        // groups of `count`. `out` has `len` values, a row for each group. Only units below `len` run, and
        // each reads one column of its own group and that group's weights.
        unsafe {
            weighted_sum::launch_unchecked(
                &self.client,
                cubes(len.div_ceil(UNITS)),
                units(UNITS),
                arg(x),
                arg(weights),
                arg(&out),
                len,
                width,
                count,
            )
        };
        out
    }
}

#[cube(launch_unchecked)]
fn weighted_sum(x: &[f32], weights: &[f32], out: &mut [f32], len: usize, width: usize, count: usize) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < len {
        let (first, mut sum) = (index / width * count, 0.0f32);
        for row in first..first + count {
            sum += x[row * width + index % width] * weights[row];
        }
        out[index] = sum;
    }
}
