//! The ways that weights are stored.

use half::{bf16, f16};

use crate::float::Element;
use crate::quant::{self, Block, Codes, Quantized, with_format};
use crate::simd::Isa;

/// A float width or one of ggml's block formats. The discriminants are ggml's type ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names are ggml's")]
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
    BF16 = 30,
    TQ1_0 = 34,
    TQ2_0 = 35,
    MXFP4 = 39,
    Q1_0 = 41,
    Q2_0 = 42,
    PQ2_0 = 142,
    PTQ1_0 = 143,
}

/// What the fields of a [`Block`] mean, as [`DType::read_blocks`] shows it.
#[derive(Clone, Copy, Debug)]
pub struct Coding {
    /// Of a code. One of 8 bits is signed.
    pub bits: usize,
    /// The code that stands for zero.
    pub zero: u8,
    /// Weights in a group.
    pub group: usize,
    /// Whether it has minimums.
    pub has_min: bool,
}

impl DType {
    /// Every type.
    pub const ALL: [Self; 20] = {
        use DType::*;
        [
            F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, MXFP4, Q1_0, Q2_0, PQ2_0,
            TQ2_0, PTQ1_0, TQ1_0,
        ]
    };

    /// The type that has this id in a GGUF file.
    pub fn from_ggml_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|&dtype| dtype as u32 == id)
    }

    /// Whether this is a block format.
    pub fn is_quantized(self) -> bool {
        self.block_len() > 1
    }

    /// The number of weights in a block, which must divide the length of a row.
    pub fn block_len(self) -> usize {
        with_format!(self, |Q| Q::SCHEME.block, |_E| 1)
    }

    /// The number of bytes that a block takes in a file.
    pub fn block_bytes(self) -> usize {
        with_format!(self, |Q| Q::SCHEME.bytes, |E| size_of::<E>() / E::INPUTS)
    }

    /// The number of bytes that `weights` weights take in a file.
    pub fn bytes_for(self, weights: usize) -> usize {
        weights / self.block_len() * self.block_bytes()
    }

    /// `None` for a float type.
    pub fn coding(self) -> Option<Coding> {
        with_format!(
            self,
            |Q| Some(Coding {
                bits: Q::SCHEME.bits() + usize::from(matches!(Q::SCHEME.codes, Codes::Signs | Codes::Fp4)),
                zero: Q::SCHEME.zero,
                group: Q::SCHEME.group,
                has_min: Q::SCHEME.has_min()
            }),
            |_E| None
        )
    }

    /// Shows `visit` each stored block in turn, with levels for codes. A float type has none.
    pub fn read_blocks(self, bytes: &[u8], mut visit: impl FnMut(usize, &Block)) {
        let mut block = Block::new();
        for (index, bytes) in bytes.chunks_exact(self.block_bytes()).enumerate() {
            with_format!(
                self,
                |Q| {
                    block.read::<Q>(bytes);
                    block.simplify::<Q>()
                },
                |_E| return
            );
            visit(index, &block);
        }
    }

    /// Expands stored bytes, which need not be aligned, to floats.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert!(values.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes_for(values.len()));
        match self {
            Self::F32 => map_into(bytes.as_chunks().0, values, f32::from_le_bytes),
            Self::F16 => map_into(bytes.as_chunks().0, values, |bytes| f16::from_le_bytes(bytes).to_f32()),
            Self::BF16 => map_into(bytes.as_chunks().0, values, |bytes| bf16::from_le_bytes(bytes).to_f32()),
            _ => with_format!(self, |Q| quant::decode::<Q>(bytes, values), |_E| unreachable!()),
        }
    }

    /// Rounds or quantizes floats to this type's stored bytes.
    pub fn encode(self, isa: Isa, values: &[f32], bytes: &mut [u8]) {
        assert!(values.len().is_multiple_of(self.block_len()) && bytes.len() == self.bytes_for(values.len()));
        match self {
            Self::F32 => map_into(values, bytes.as_chunks_mut().0, f32::to_le_bytes),
            Self::F16 => {
                map_into(values, bytes.as_chunks_mut().0, |value| f16::from_f32(value).to_le_bytes())
            }
            Self::BF16 => {
                map_into(values, bytes.as_chunks_mut().0, |value| bf16::from_f32(value).to_le_bytes())
            }
            _ => with_format!(self, |Q| quant::encode::<Q>(isa, values, bytes), |_E| unreachable!()),
        }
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
