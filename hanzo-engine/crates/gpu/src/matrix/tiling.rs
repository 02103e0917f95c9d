//! How a matmul is divided among the warps and tensor cores of an NVIDIA GPU.
//!
//! Weights are the `A` operand, 16 rows at a time, and tokens are the `B` operand, an *octet* of eight at a
//! time. So even a single token fills an eighth of an instruction rather than a sixteenth.
//!
//! With few tokens, a matmul is bound by reading its weights. The warps of a cube then take different chunks
//! of the same tiles (split-K), and add up their sums at the end. With many tokens it is bound by arithmetic,
//! so each warp takes its own tiles, and the cube's warps share activations through shared memory.

use super::format::Format;
use crate::device::TensorCores;

/// The number of tokens that one `mma` instruction takes.
pub(super) const OCTET: usize = 8;

/// How activations reach the warps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum InputPath {
    /// Each warp reads the rounded activations from global memory.
    Direct,
    /// Rounded activations are copied to shared memory for all of a cube's warps.
    Staged,
    /// Rounded activations are copied to shared memory, where `wgmma` reads them for four warps at once.
    Warpgroup,
}

/// The compile-time shape of a tensor core kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tiling {
    pub inputs: InputPath,
    /// The tiles of weights that one warp computes.
    pub tiles: usize,
    /// The octets of tokens that one warp computes.
    pub octets: usize,
    /// The warps in a cube.
    pub warps: usize,
    /// How many chunks ahead the weights are prefetched into registers.
    pub depth: usize,
}

impl Tiling {
    /// The tiling for a matmul of `tokens` tokens with `tiles` tiles of weights.
    pub fn choose(tensor_cores: TensorCores, format: Format, tokens: usize, tiles: usize) -> Self {
        let depth = if format.bits < 8 { 2 } else { 1 };
        let split_k = |tiles, octets| Self { inputs: InputPath::Direct, tiles, octets, warps: 8, depth };
        let wgmma = |octets| Self { inputs: InputPath::Warpgroup, tiles: 1, octets, warps: 8, depth: 2 };
        match (tokens, tensor_cores) {
            (..=8, _) => split_k(1, 1),
            (..=16, _) => split_k(1, 2),
            (..=32, _) => split_k(2, 4),
            (..=192, _) => split_k(2, 8),
            (_, TensorCores::Mma) => {
                Self { inputs: InputPath::Staged, tiles: 2, octets: 16, warps: 4, depth: 1 }
            }
            (_, TensorCores::Wgmma) => wgmma(if tokens * tiles < 200_000 { 16 } else { 32 }),
        }
    }

    /// The number of warps that share the chunks of a tile.
    pub fn splits(self) -> usize {
        if matches!(self.inputs, InputPath::Staged | InputPath::Warpgroup) { 1 } else { self.warps }
    }

    /// The number of tiles that a cube computes.
    pub fn cube_tiles(self) -> usize {
        self.tiles * self.warps / self.splits()
    }

    /// Rounded activations are padded with zeros to a multiple of this many chunks.
    pub fn chunks_at_once(self) -> usize {
        if self.inputs == InputPath::Warpgroup { self.depth } else { 1 }
    }
}
