//! Weighted sums of rows, and the Walsh-Hadamard transform within them.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::device::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 128;

impl Gpu {
    /// Sums each `count` rows of `x`, each times its own weight.
    pub fn weighted_sum(&self, x: &Handle, weights: &Handle, count: usize) -> Handle {
        let width = bounds::mixture(words(x), words(weights), count);
        let len = words(x) / count;
        let out = self.empty(len);
        // SAFETY: `bounds::mixture` showed that `x` has a row of `width` for each weight, in whole groups of
        // `count`. `out` has `len` values, a row for each group. Only units below `len` run, and each reads
        // one column of its own group and that group's weights.
        unsafe {
            mix::launch_unchecked(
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

    /// The orthonormal transform of each `block` values, of which there are at most 4,096. Each row is first
    /// multiplied by `signs`, or afterwards if this is the inverse.
    pub fn hadamard(&self, x: &Handle, signs: &Handle, block: usize, is_inverse: bool) -> Handle {
        let blocks = bounds::hadamard(words(x), words(signs), block);
        let out = self.empty(words(x));
        // SAFETY: `x` and `out` are `blocks` whole blocks, and a cube clamps its block to those. The signs
        // are whole blocks too, so a block that starts among them ends among them. `block` is a power of two,
        // so both values of each butterfly are in the shared array of that length.
        unsafe {
            hadamard::launch_unchecked(
                &self.client,
                cubes(blocks),
                units(UNITS),
                arg(x),
                arg(signs),
                arg(&out),
                blocks,
                words(signs),
                block,
                is_inverse,
            )
        };
        out
    }
}

#[cube(launch_unchecked)]
fn mix(x: &[f32], weights: &[f32], out: &mut [f32], len: usize, width: usize, count: usize) {
    let index = CUBE_POS * UNITS + UNIT_POS as usize;
    if index < len {
        let (first, mut sum) = (index / width * count, 0.0f32);
        for row in first..first + count {
            sum += x[row * width + index % width] * weights[row];
        }
        out[index] = sum;
    }
}

#[cube(launch_unchecked)]
fn hadamard(
    x: &[f32],
    signs: &[f32],
    out: &mut [f32],
    blocks: usize,
    width: usize,
    #[comptime] block: usize,
    #[comptime] is_inverse: bool,
) {
    // Spare cubes repeat the last block, since all must reach the barriers.
    let (start, unit) = (min(CUBE_POS, blocks - 1) * block, UNIT_POS as usize);
    let mut values = Shared::<[f32]>::new_slice(block);
    for at in range_stepped(unit, block.runtime(), UNITS) {
        values[at] = if is_inverse { x[start + at] } else { x[start + at] * signs[start % width + at] };
    }
    #[unroll]
    for level in 0..comptime![block.ilog2() as usize] {
        let stride = comptime![1_usize << level];
        sync_cube();
        for pair in range_stepped(unit, block.runtime() / 2, UNITS) {
            let at = pair + pair / stride * stride;
            let (first, second) = (values[at], values[at + stride]);
            values[at] = first + second;
            values[at + stride] = first - second;
        }
    }
    sync_cube();
    for at in range_stepped(unit, block.runtime(), UNITS) {
        let value = values[at] * comptime![(block as f32).sqrt().recip()];
        out[start + at] = if is_inverse { value * signs[start % width + at] } else { value };
    }
}
