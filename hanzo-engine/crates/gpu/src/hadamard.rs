//! The Walsh-Hadamard transform, which rotates activations to match weights that were rotated before
//! quantization.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 128;

impl Gpu {
    /// The orthonormal transform of each `block` consecutive values, where `block` is at most 4,096. A row is
    /// as long as `signs`, and is multiplied by them before the transform, or after it if this is the
    /// inverse.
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

/// A cube transforms one block, in shared memory.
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
