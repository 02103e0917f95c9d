//! The arguments that every kernel launch needs: buffers, and the numbers of cubes and units.

use cubecl::prelude::*;
use cubecl::server::Handle;

use crate::bounds;

/// The most cubes in one dimension of a launch, which is within every API's limit.
const MAX_CUBES_ACROSS: usize = 32_768;

/// The length of a buffer, in 32-bit words.
pub(crate) fn words(buffer: &Handle) -> usize {
    buffer.size_in_used() as usize / 4
}

/// A buffer as a kernel's argument, whether the kernel reads single words or vectors of four.
pub(crate) fn arg(buffer: &Handle) -> BufferArg {
    bounds::addressable(words(buffer));
    // SAFETY: the length is the number of whole words between the handle's offsets, so it claims no memory
    // beyond the buffer. A kernel that reads vectors of four is launched unchecked and never asks for the
    // length.
    unsafe { BufferArg::from_raw_parts(buffer.clone(), words(buffer)) }
}

/// A grid of at least `count` cubes, numbered by `CUBE_POS`. A large count takes two dimensions, and may then
/// have spare cubes.
pub(crate) fn cubes(count: usize) -> CubeCount {
    let rows = count.div_ceil(MAX_CUBES_ACROSS).max(1);
    CubeCount::Static(count.div_ceil(rows) as u32, rows as u32, 1)
}

/// A cube of `count` units in one dimension.
pub(crate) fn units(count: usize) -> CubeDim {
    CubeDim::new_1d(count as u32)
}
