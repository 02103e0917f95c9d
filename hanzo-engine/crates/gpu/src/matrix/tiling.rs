//! How a product is shared among the matrix units of an NVIDIA GPU.

use super::format::{CHUNK, Format};
use crate::device::MatrixUnits;

/// The tokens that one of a warp's instructions takes.
pub(super) const OCTET: usize = 8;

/// How the inputs reach the warps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Inputs {
    /// Each warp rounds its own, which saves launching a kernel.
    Raw,
    /// Each warp reads them already rounded.
    Rounded,
    /// They are rounded, and copied to shared memory for all of a cube's warps.
    Staged,
    /// They are staged, and the matrix units read them there for four warps at once.
    Grouped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub inputs: Inputs,
    /// What one warp computes.
    pub tiles: usize,
    pub octets: usize,
    /// A cube's warps. If they share inputs each has its own tiles, and otherwise its own chunks of the same ones.
    pub warps: usize,
    /// How many chunks ahead the weights are read.
    pub depth: usize,
}

impl Tiling {
    pub fn choose(units: MatrixUnits, format: Format, tokens: usize, tiles: usize, columns: usize) -> Self {
        let depth = if format.bits < 8 { 2 } else { 1 };
        let streamed = |inputs, tiles, octets| Self { inputs, tiles, octets, warps: 8, depth };
        let grouped = |octets| Self { inputs: Inputs::Grouped, tiles: 1, octets, warps: 8, depth: 2 };
        match (tokens, units) {
            (..=8, _) if columns.is_multiple_of(CHUNK) => streamed(Inputs::Raw, 1, 1),
            (..=16, _) => streamed(Inputs::Rounded, 1, 2),
            (..=32, _) => streamed(Inputs::Rounded, 2, 4),
            (..=192, _) => streamed(Inputs::Rounded, 2, 8),
            (_, MatrixUnits::Warps) => {
                Self { inputs: Inputs::Staged, tiles: 2, octets: 16, warps: 4, depth: 1 }
            }
            (_, MatrixUnits::Warpgroups) => grouped(if tokens * tiles < 200_000 { 16 } else { 32 }),
        }
    }

    /// How many warps share the chunks of a tile.
    pub fn splits(self) -> usize {
        if matches!(self.inputs, Inputs::Staged | Inputs::Grouped) { 1 } else { self.warps }
    }

    pub fn cube_tiles(self) -> usize {
        self.tiles * self.warps / self.splits()
    }

    /// Inputs are padded with zeros to a multiple of this many chunks.
    pub fn chunks_at_once(self) -> usize {
        if self.inputs == Inputs::Grouped { self.depth } else { 1 }
    }
}
