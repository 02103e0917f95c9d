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
    /// The tiling for a matmul that is bound by reading its weights, or `None` if it has too many tokens for that.
    pub fn for_few_tokens(format: Format, tokens: usize) -> Option<Self> {
        let (tiles, octets) = match tokens {
            ..=8 => (1, 1),
            9..=16 => (1, 2),
            17..=32 => (2, 4),
            33..=192 => (2, 8),
            _ => return None,
        };
        let depth = if format.bits < 8 { 2 } else { 1 };
        Some(Self { inputs: InputPath::Direct, tiles, octets, warps: 8, depth })
    }

    /// The tilings to try for many tokens, with the likeliest to be fastest first.
    pub fn candidates(tensor_cores: TensorCores, is_large: bool) -> Vec<Self> {
        let staged = |tiles, octets| Self { inputs: InputPath::Staged, tiles, octets, warps: 4, depth: 1 };
        let wgmma = |octets| Self { inputs: InputPath::Warpgroup, tiles: 1, octets, warps: 8, depth: 2 };
        let mut tilings = match tensor_cores {
            TensorCores::Mma => Vec::new(),
            TensorCores::Wgmma if is_large => vec![wgmma(32), wgmma(16)],
            TensorCores::Wgmma => vec![wgmma(16), wgmma(32)],
        };
        tilings.extend([staged(2, 16), staged(2, 8), staged(1, 16)]);
        tilings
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
