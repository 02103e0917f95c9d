//! The types that weights are stored in, and conversions between them and floats.
//!
//! [`DType`] is the run-time name of a type, like `ggml_type`. The `quant` module describes each block
//! format.

use half::{bf16, f16};

use crate::microkernel::Element;
use crate::quant::affine::{self, Method};
use crate::quant::{self, BlockFormat, Codebook, Codes, QuantBlock, fp8, with_format};
use crate::simd::Isa;

/// The first type id that is hanzo-engine's own rather than ggml's.
const OWN_IDS: u32 = 1000;

/// A float type or a quantized block format.
///
/// The discriminants are ggml's type ids where ggml has the type. Files store them, so they never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, non_camel_case_types, reason = "the names are their makers'")]
pub enum DType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2K = 10,
    Q3K = 11,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
    IQ2_XXS = 16,
    IQ2_XS = 17,
    IQ3_XXS = 18,
    IQ1_S = 19,
    IQ4_NL = 20,
    IQ3_S = 21,
    IQ2_S = 22,
    IQ4_XS = 23,
    IQ1_M = 29,
    BF16 = 30,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    NVFP4 = 40,
    Q1_0 = 41,
    Q2_0 = 42,
    PQ2_0 = 142,
    PTQ1_0 = 143,
    /// The affine formats have a scale and an offset for each 64 weights.
    AFQ2 = 1002,
    AFQ3 = 1003,
    AFQ4 = 1004,
    AFQ6 = 1006,
    AFQ8 = 1008,
    /// bitsandbytes' levels, rounded to bytes.
    NF4 = 1010,
    FP4 = 1011,
    /// NVFP4 with its tensor's scale in each block.
    NVFP4S = 1012,
    /// FP8 codes, with a scale for each 32.
    F8E4M3 = 1013,
    /// Q8_0's blocks, whose scales are FP8 values.
    F8Q8 = 1014,
    /// The blocks of AFQ4 and AFQ8, whose offsets come from half-quadratic quantization.
    HQQ4 = 1024,
    HQQ8 = 1028,
}

/// What the fields of a [`QuantBlock`] mean, in the form that [`DType::read_blocks`] gives it.
#[derive(Clone, Copy, Debug)]
pub struct BlockCoding {
    /// The bits in a code. An 8-bit code is signed, or for `F8E4M3` a float.
    pub bits: usize,
    /// The code that stands for zero.
    pub zero: u8,
    /// The number of weights that share a group scale.
    pub group_len: usize,
    /// Whether blocks have minimums as well as scales.
    pub has_min: bool,
    /// The levels that the codes index, if the codes are not levels themselves.
    pub codebook: Option<Codebook>,
}

impl DType {
    /// Every type.
    pub const ALL: [Self; 42] = {
        use DType::*;
        [
            F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, MXFP4, Q1_0, Q2_0, PQ2_0,
            TQ2_0, PTQ1_0, TQ1_0, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS, IQ4_NL,
            NVFP4, AFQ2, AFQ3, AFQ4, AFQ6, AFQ8, NF4, FP4, NVFP4S, F8E4M3, F8Q8, HQQ4, HQQ8,
        ]
    };

    /// The type that has this id, ggml's or ours.
    pub fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&dtype| dtype as u32 == id)
    }

    /// The type that has this id in a GGUF file.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::from_id(id).filter(|dtype| dtype.is_ggml())
    }

    /// Whether a GGUF file can hold this type.
    pub fn is_ggml(self) -> bool {
        (self as u32) < OWN_IDS
    }

    /// Whether blocks are rewritten to another format as they are read, so that the stored bytes cannot be
    /// recovered from a packed matrix.
    pub fn is_transcoded(self) -> bool {
        self.transcoder().is_some()
    }

    /// Whether floats can be quantized to this type.
    pub fn is_encodable(self) -> bool {
        !self.is_transcoded() && self != Self::NVFP4S
    }

    /// Whether this is a block format.
    pub fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// Whether CPU matmuls with weights of this type quantize their activations to int8.
    pub fn rounds_activations(self) -> bool {
        self.is_quantized() && self != Self::F8E4M3
    }

    /// The number of weights in a block, which must divide the length of a row.
    pub fn block_len(self) -> usize {
        with_format!(self, |Q| Q::SCHEME.block, |_E| 1)
    }

    /// The number of bytes that a block takes in a file.
    pub fn block_bytes(self) -> usize {
        let scheme_bytes = with_format!(self, |Q| Q::SCHEME.bytes, |E| size_of::<E>() / E::INPUTS);
        self.transcoder().map_or(scheme_bytes, |(bytes, _)| bytes)
    }

    /// The number of bytes that `weights` weights take in a file.
    pub fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }

    /// Describes the blocks of a quantized type. It is `None` for a float type.
    pub fn coding(self) -> Option<BlockCoding> {
        with_format!(
            self,
            |Q| Some(BlockCoding {
                bits: Q::SCHEME.bits() + usize::from(matches!(Q::SCHEME.codes, Codes::Signs | Codes::Fp4)),
                zero: Q::SCHEME.zero,
                group_len: Q::SCHEME.group,
                has_min: Q::SCHEME.has_min(),
                codebook: Q::SCHEME.has_codebook().then(|| self.codebook())
            }),
            |_E| None
        )
    }

    /// Calls `visit` with the index and the fields of each stored block, in the form that
    /// [`coding`](Self::coding) describes. A float type has no blocks.
    pub fn read_blocks(self, bytes: &[u8], mut visit: impl FnMut(usize, &QuantBlock)) {
        let mut block = QuantBlock::new();
        for (index, bytes) in bytes.chunks_exact(self.block_bytes()).enumerate() {
            with_format!(
                self,
                |Q| {
                    block.read_as::<Q>(self, bytes);
                    block.simplify::<Q>()
                },
                |_E| return
            );
            visit(index, &block);
        }
    }

    /// Serializes a block. The type must be quantized, and not transcoded.
    pub fn write_block(self, block: &QuantBlock, bytes: &mut [u8]) {
        assert!(!self.is_transcoded());
        with_format!(self, |Q| block.write::<Q>(bytes), |_E| unreachable!())
    }

    /// Dequantizes stored bytes, which need not be aligned.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert!(values.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes_for(values.len()));
        match self {
            Self::F32 => map_into(bytes.as_chunks().0, values, f32::from_le_bytes),
            Self::F16 => map_into(bytes.as_chunks().0, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::BF16 => map_into(bytes.as_chunks().0, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            Self::NVFP4 => quant::decode_nvfp4(bytes, values),
            _ => with_format!(self, |Q| quant::decode::<Q>(self, bytes, values), |_E| unreachable!()),
        }
    }

    /// Rounds or quantizes floats to this type's stored bytes.
    pub fn encode(self, isa: Isa, values: &[f32], bytes: &mut [u8]) {
        self.encode_weighted(isa, values, None, bytes);
    }

    /// Like [`encode`](Self::encode), with each value's error weighted by its `importance`.
    pub(crate) fn encode_weighted(
        self,
        isa: Isa,
        values: &[f32],
        importance: Option<&[f32]>,
        bytes: &mut [u8],
    ) {
        assert!(self.is_encodable() && importance.is_none_or(|weights| weights.len() == values.len()));
        assert!(values.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes_for(values.len()));
        match self {
            Self::F32 => map_into(values, bytes.as_chunks_mut().0, f32::to_le_bytes),
            Self::F16 => {
                map_into(values, bytes.as_chunks_mut().0, |value| f16::from_f32(value).to_le_bytes())
            }
            Self::BF16 => {
                map_into(values, bytes.as_chunks_mut().0, |value| bf16::from_f32(value).to_le_bytes())
            }
            Self::AFQ8 => affine::encode::<quant::AFQ8>(isa, Method::Range, values, bytes),
            Self::HQQ4 => affine::encode::<quant::AFQ4>(isa, Method::HalfQuadratic, values, bytes),
            Self::HQQ8 => affine::encode::<quant::AFQ8>(isa, Method::HalfQuadratic, values, bytes),
            Self::F8E4M3 => fp8::encode_codes(values, bytes),
            Self::F8Q8 => fp8::encode_scales(values, bytes),
            _ => with_format!(
                self,
                |Q| quant::encode::<Q>(isa, self.codebook(), values, importance, bytes),
                |_E| unreachable!()
            ),
        }
    }

    /// Stored weights for checking kernels: `values` encoded, or for a type that has no encoder, arbitrary
    /// blocks made from their bits.
    pub fn test_weights(self, values: &[f32]) -> Vec<u8> {
        let mut bytes = vec![0; self.bytes_for(values.len())];
        if self.is_encodable() {
            self.encode(Isa::best(), values, &mut bytes);
            return bytes;
        }
        map_into(values, &mut bytes, |value| (value.to_bits() >> 8) as u8);
        // Arbitrary bits could make a scale huge or NaN, so its high bits are set to something moderate.
        for block in bytes.chunks_exact_mut(self.block_bytes()) {
            match self {
                Self::NVFP4 => {
                    for scale in &mut block[..4] {
                        *scale = 0x20 + *scale % 32;
                    }
                }
                Self::IQ1_M => block[55] = block[55] & 15 | 0x10,
                _ => block[1] = 0x10,
            }
        }
        bytes
    }
}

impl std::fmt::Display for DType {
    /// Writes the name as llama.cpp spells it, such as `Q4_K`.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").replace('K', "_K"))
    }
}

fn map_into<A: Copy, B>(from: &[A], to: &mut [B], convert: impl Fn(A) -> B) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = convert(from);
    }
}
