//! Quantized block formats, each described as data so that one reader, one writer and one kernel serve them
//! all.
//!
//! Where ggml has a struct and several functions for each format, here a format is one row of the `formats!`
//! table, which makes a [`Scheme`]. Code that is generic over [`BlockFormat`] is compiled for each scheme as
//! a constant.
//!
//! A *block* is consecutive weights of one row, split into equal *groups*. Each weight is stored as a *code*,
//! which stands for a *level*, usually the code itself. In every format a weight is
//!
//! ```text
//!   scale × group_scale × (level − zero) − min_scale × group_min
//! ```
//!
//! `scale` and `min_scale` are ggml's `d` and `dmin`, and the integer `group_scale` and `group_min` are the
//! sub-block scales of a K-quant.
//!
//! | Module | Job |
//! |---|---|
//! | `block` | Unpacks and serializes one block, following its scheme |
//! | `codebook`, `transcode` | Formats with uneven levels, and ggml's IQ formats rewritten as such |
//! | `fit`, `nearest`, `affine`, `fp8` | The quantizers, each for its own family of formats |

pub(crate) mod affine;
mod block;
mod codebook;
mod fit;
pub(crate) mod fp8;
mod nearest;
mod transcode;

pub use block::QuantBlock;
pub(crate) use block::{digit_of, extract_bits};
pub use codebook::{Codebook, widen_e4m3};
pub(crate) use transcode::decode_nvfp4;

use crate::DType;
use crate::simd::{Isa, dispatch};

pub(crate) const MAX_BLOCK: usize = 256;
pub(crate) const MAX_GROUPS: usize = 16;

/// The description of a block format.
#[derive(Clone, Copy)]
pub(crate) struct Scheme {
    /// Weights in a block.
    pub block: usize,
    /// Weights in a group.
    pub group: usize,
    /// The level that stands for zero.
    pub zero: u8,
    /// The size of a stored block. The positions in the fields below are byte offsets into it.
    pub bytes: usize,
    pub scale_at: usize,
    pub min_scale_at: Option<usize>,
    pub group_scales: GroupScales,
    /// Where the bits of the codes are, low bits first.
    pub planes: &'static [Plane],
    pub codes: Codes,
}

/// How a code maps to its level.
#[derive(Clone, Copy)]
pub(crate) enum Codes {
    /// A code is its own level.
    Plain,
    /// A code is one bit, which stands for level 0 or 2.
    Signs,
    /// Codes are base-3 digits, and replace the plane. Each entry is a number of bytes, and how many digits
    /// each of those bytes holds.
    Digits(&'static [(usize, usize)]),
    /// Codes are FP4 (E2M1) numbers, whose levels are [`FP4_LEVELS`]. The scale is a byte that holds an
    /// exponent.
    Fp4,
    /// Codes are FP8 (E4M3) numbers, which multiply float activations.
    Fp8,
    /// Codes index the type's [`Codebook`], which is given at run time so that several types share a kernel.
    Codebook,
}

/// The level of each FP4 code: twice its value plus 12, which makes it an unsigned integer.
pub(crate) const FP4_LEVELS: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];

/// Where a stored block keeps `bits` bits of every code.
///
/// From offset `at` on, each `span` bytes hold the next `span` codes in their lowest `bits` bits, the `span`
/// codes after those in the bits above, and so on.
#[derive(Clone, Copy)]
pub(crate) struct Plane {
    pub at: usize,
    pub bits: usize,
    pub span: usize,
}

/// How a stored block packs its group scales and minimums.
#[derive(Clone, Copy)]
pub(crate) enum GroupScales {
    /// The block is one group, with a scale of 1 and a minimum of -1.
    None,
    /// A byte for each group: the scale in its low nibble, the minimum in its high one.
    Nibbles { at: usize },
    /// Sixteen 6-bit scales, offset by 32.
    SixBit { at: usize },
    /// Eight 6-bit scales and eight 6-bit minimums.
    SixBitWithMins { at: usize },
    /// Eight 6-bit scales, offset by 32, each of which serves two groups.
    SixBitPairs { at: usize },
    /// A signed byte for each group.
    Bytes { at: usize },
}

impl Scheme {
    pub const fn groups(&self) -> usize {
        self.block / self.group
    }

    pub const fn bits(&self) -> usize {
        self.planes[0].bits + if self.planes.len() > 1 { self.planes[1].bits } else { 0 }
    }

    pub const fn has_min(&self) -> bool {
        self.min_scale_at.is_some()
    }

    pub const fn has_codebook(&self) -> bool {
        matches!(self.codes, Codes::Codebook)
    }

    pub const fn has_float_codes(&self) -> bool {
        matches!(self.codes, Codes::Fp8)
    }

    /// Whether the levels are whole signed bytes. All narrower ones are unsigned.
    pub const fn is_signed(&self) -> bool {
        self.bits() == 8 || self.has_codebook()
    }

    /// Whether the weights are ternary or binary, with one scale for a long block.
    pub const fn is_ternary(&self) -> bool {
        self.zero == 1
    }

    #[inline(always)]
    pub const fn level(&self, code: u8) -> u8 {
        match self.codes {
            Codes::Plain | Codes::Digits(_) | Codes::Fp8 | Codes::Codebook => code,
            Codes::Signs => 2 * code,
            Codes::Fp4 => FP4_LEVELS[code as usize % 16],
        }
    }
}

/// A block format as a type, so that code is compiled for each with the scheme as a constant.
pub(crate) trait BlockFormat {
    const SCHEME: Scheme;
}

macro_rules! formats {
    ($($name:ident: $block:literal / $group:literal, zero $zero:literal, $bytes:literal bytes,
        scale $scale:literal, min $min:expr, $groups:expr, $(($at:literal, $bits:literal, $span:literal)),+ $(as $codes:expr)?;)*) => {$(
        pub(crate) struct $name;

        impl BlockFormat for $name {
            const SCHEME: Scheme = Scheme {
                block: $block,
                group: $group,
                zero: $zero,
                bytes: $bytes,
                scale_at: $scale,
                min_scale_at: $min,
                group_scales: $groups,
                planes: &[$(Plane { at: $at, bits: $bits, span: $span }),+],
                codes: [$($codes,)? Codes::Plain][0],
            };
        }
    )*};
}

// A row gives: weights in a block / in a group, the zero point, the stored size, the offsets of the scale and
// of the minimum's scale, the group scales, and each plane as (at, bits, span).
formats! {
    Q4_0: 32 / 32, zero 8, 18 bytes, scale 0, min None, GroupScales::None, (2, 4, 16);
    Q4_1: 32 / 32, zero 0, 20 bytes, scale 0, min Some(2), GroupScales::None, (4, 4, 16);
    Q5_0: 32 / 32, zero 16, 22 bytes, scale 0, min None, GroupScales::None, (6, 4, 16), (2, 1, 1);
    Q5_1: 32 / 32, zero 0, 24 bytes, scale 0, min Some(2), GroupScales::None, (8, 4, 16), (4, 1, 1);
    Q8_0: 32 / 32, zero 0, 34 bytes, scale 0, min None, GroupScales::None, (2, 8, 32);
    Q2K: 256 / 16, zero 0, 84 bytes, scale 80, min Some(82), GroupScales::Nibbles { at: 0 }, (16, 2, 32);
    Q3K: 256 / 16, zero 4, 110 bytes, scale 108, min None, GroupScales::SixBit { at: 96 }, (32, 2, 32), (0, 1, 32);
    Q4K: 256 / 32, zero 0, 144 bytes, scale 0, min Some(2), GroupScales::SixBitWithMins { at: 4 }, (16, 4, 32);
    Q5K: 256 / 32, zero 0, 176 bytes, scale 0, min Some(2), GroupScales::SixBitWithMins { at: 4 }, (48, 4, 32), (16, 1, 32);
    Q6K: 256 / 16, zero 32, 210 bytes, scale 208, min None, GroupScales::Bytes { at: 192 }, (0, 4, 64), (128, 2, 32);
    MXFP4: 32 / 32, zero 12, 17 bytes, scale 0, min None, GroupScales::None, (1, 4, 16) as Codes::Fp4;
    Q1_0: 128 / 128, zero 1, 18 bytes, scale 0, min None, GroupScales::None, (2, 1, 1) as Codes::Signs;
    Q2_0: 64 / 64, zero 1, 18 bytes, scale 0, min None, GroupScales::None, (2, 2, 1);
    PQ2_0: 128 / 128, zero 1, 34 bytes, scale 0, min None, GroupScales::None, (2, 2, 1);
    TQ2_0: 256 / 256, zero 1, 66 bytes, scale 64, min None, GroupScales::None, (0, 2, 32);
    PTQ1_0: 128 / 128, zero 1, 28 bytes, scale 26, min None, GroupScales::None, (0, 2, 1) as Codes::Digits(&[(16, 5), (8, 5), (2, 4)]);
    TQ1_0: 256 / 256, zero 1, 54 bytes, scale 52, min None, GroupScales::None, (0, 2, 1) as Codes::Digits(&[(32, 5), (16, 5), (4, 4)]);
    AFQ2: 64 / 64, zero 0, 20 bytes, scale 0, min Some(2), GroupScales::None, (4, 2, 16);
    AFQ3: 64 / 64, zero 0, 28 bytes, scale 0, min Some(2), GroupScales::None, (4, 2, 16), (20, 1, 8);
    AFQ4: 64 / 64, zero 0, 36 bytes, scale 0, min Some(2), GroupScales::None, (4, 4, 32);
    AFQ6: 64 / 64, zero 0, 52 bytes, scale 0, min Some(2), GroupScales::None, (4, 4, 32), (36, 2, 16);
    AFQ8: 64 / 64, zero 0, 68 bytes, scale 0, min Some(2), GroupScales::None, (4, 8, 32);
    F8E4M3: 32 / 32, zero 0, 34 bytes, scale 0, min None, GroupScales::None, (2, 8, 32) as Codes::Fp8;
    Codebook32: 32 / 32, zero 0, 18 bytes, scale 0, min None, GroupScales::None, (2, 4, 16) as Codes::Codebook;
    Codebook64: 64 / 16, zero 0, 38 bytes, scale 0, min None, GroupScales::Bytes { at: 2 }, (6, 4, 8) as Codes::Codebook;
    Codebook256: 256 / 16, zero 0, 146 bytes, scale 0, min None, GroupScales::Bytes { at: 2 }, (18, 4, 32) as Codes::Codebook;
    NarrowCodebook256: 256 / 16, zero 0, 114 bytes, scale 0, min None, GroupScales::Bytes { at: 2 }, (18, 2, 32), (82, 1, 32) as Codes::Codebook;
    // IQ4_XS as its files have it. Its panels are those of `Codebook256`.
    Iq4Xs: 256 / 16, zero 0, 136 bytes, scale 0, min None, GroupScales::SixBitPairs { at: 2 }, (8, 4, 16) as Codes::Codebook;
}

/// Evaluates the first body with `$Q` naming a `DType`'s block format, or the second with `$E` naming
/// its float type.
macro_rules! with_format {
    ($dtype:expr, |$Q:ident| $quantized:expr, |$E:ident| $float:expr) => {
        $crate::quant::with_format!(@arms $dtype, $Q, $quantized, $E, $float,
            [Q4_0 Q4_1 Q5_0 Q5_1 Q2K Q3K Q4K Q5K Q6K MXFP4 Q1_0 Q2_0 PQ2_0 TQ2_0 PTQ1_0 TQ1_0 AFQ2 AFQ3 AFQ6 F8E4M3],
            [Q8_0: Q8_0 F8Q8, AFQ4: AFQ4 HQQ4, AFQ8: AFQ8 HQQ8,
                Codebook32: IQ4_NL NF4 FP4, Codebook64: NVFP4 NVFP4S, Codebook256: IQ3_XXS IQ3_S IQ4_XS,
                NarrowCodebook256: IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S],
            [F32 f32, F16 half::f16, BF16 $crate::microkernel::Bf16Pair])
    };
    (@arms $dtype:expr, $Q:ident, $quantized:expr, $E:ident, $float:expr,
        [$($format:ident)*], [$($shared:ident: $($user:ident)*),*], [$($width:ident $element:ty),*]) => {
        match $dtype {
            $($crate::DType::$format => { type $Q = $crate::quant::$format; $quantized })*
            $($($crate::DType::$user)|* => { type $Q = $crate::quant::$shared; $quantized })*
            $($crate::DType::$width => { type $E = $element; $float })*
        }
    };
}
pub(crate) use with_format;

/// Dequantizes whole blocks of `dtype`, whose format is `Q`.
pub(crate) fn decode<Q: BlockFormat>(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    let mut block = QuantBlock::new();
    let codebook = dtype.codebook();
    for (bytes, values) in
        bytes.chunks_exact(dtype.block_bytes()).zip(values.chunks_exact_mut(Q::SCHEME.block))
    {
        block.read_as::<Q>(dtype, bytes);
        block.expand::<Q>(codebook, values);
    }
}

/// Quantizes whole blocks, with the quantizer that suits the format.
pub(crate) fn encode<Q: BlockFormat>(
    isa: Isa,
    codebook: Codebook,
    values: &[f32],
    importance: Option<&[f32]>,
    bytes: &mut [u8],
) {
    let mut block = QuantBlock::new();
    let block_len = Q::SCHEME.block;
    let blocks = values.chunks_exact(block_len).zip(bytes.chunks_exact_mut(Q::SCHEME.bytes)).enumerate();
    let search = Q::SCHEME.has_codebook().then(|| codebook::CodebookQuantizer::new(codebook));
    dispatch!(isa, |s| for (index, (values, bytes)) in blocks {
        let importance = importance.map(|all| &all[index * block_len..][..block_len]);
        if const { matches!(Q::SCHEME.codes, Codes::Plain) && !Q::SCHEME.is_ternary() } {
            fit::fit::<_, Q>(s, values, importance, &mut block);
        } else if let Some(search) = &search {
            search.fit(values, importance, &mut block);
        } else {
            nearest::round::<Q>(values, &mut block);
        }
        block.write::<Q>(bytes);
    });
}
