//! The types that a user can request for weights and for the KV cache, and their names in flags and files.

use std::fmt;
use std::str::FromStr;

use hanzo_engine_core::{Error, Result, parse_choice};
use hanzo_engine_cpu::DType;

/// The float type of weights that are not quantized while loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelDType {
    /// Keeps each weight as it is stored, with an F16 cache.
    #[default]
    Auto,
    /// Converts weights to BF16, with an F16 cache. A CPU with BF16 instructions then rounds activations too, and is faster.
    BF16,
    /// Converts weights to F16, with an F16 cache.
    F16,
    /// Full precision for both the weights and the cache.
    F32,
}

/// The element type of the KV cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PagedCacheType {
    /// F16, or F32 with [`ModelDType::F32`].
    #[default]
    Auto,
    /// Half the size of F16, and less accurate.
    F8E4M3,
    /// 8-bit integers with a scale: a little larger than `F8E4M3`, and more accurate. Only the CPU supports it.
    Q8,
    /// Hadamard-rotated 4-bit integers: under a third of the size of F16, and the least accurate. Only the CPU supports
    /// it, and not for latent, sparse or compressed attention.
    Q4,
}

/// A type for in-situ quantization (ISQ), which quantizes weights as they load.
///
/// The types that start with Q are llama.cpp's block formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsqType {
    /// 4.5 bits per weight.
    Q4_0,
    /// 5 bits per weight.
    Q4_1,
    /// 5.5 bits per weight.
    Q5_0,
    /// 6 bits per weight.
    Q5_1,
    /// 8.5 bits per weight, and nearly lossless.
    Q8_0,
    /// 2.6 bits per weight.
    Q2K,
    /// 3.4 bits per weight.
    Q3K,
    /// 4.5 bits per weight, and more accurate than `Q4_0`.
    Q4K,
    /// 5.5 bits per weight, and more accurate than `Q5_0`.
    Q5K,
    /// 6.6 bits per weight.
    Q6K,
    /// 2.5 bits per weight. MLX's affine formats have a scale and an offset for each 64 weights.
    AFQ2,
    /// 3.5 bits per weight.
    AFQ3,
    /// 4.5 bits per weight.
    AFQ4,
    /// 6.5 bits per weight.
    AFQ6,
    /// 8.5 bits per weight.
    AFQ8,
    /// 4.5 bits per weight: a scale and a zero point for each 64 weights, by half-quadratic quantization.
    HQQ4,
    /// 8.5 bits per weight: `HQQ4`'s method with 8-bit codes.
    HQQ8,
    /// 8.5 bits per weight: FP8 values, with a scale for each 32 weights. `Q8_0` is more accurate, and faster on a CPU.
    F8E4M3,
    /// Signed bytes with an FP8 scale for each 32 weights. In memory this takes 8.5 bits per weight.
    F8Q8,
    /// 4.25 bits per weight: FP4 values, with a power-of-two scale for each 32 weights.
    MXFP4,
    /// 4.5 bits per weight, with non-linear levels. More accurate than `Q4_0`.
    #[expect(non_camel_case_types, reason = "it is llama.cpp's name")]
    IQ4_NL,
}

/// Roughly how many bits to spend per weight. The engine picks a mix of types.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsqBits {
    /// Mostly `Q2K`.
    Two,
    /// Mostly `Q3K`.
    Three,
    /// Mostly `Q4K`.
    Four,
    /// Mostly `Q5K`.
    Five,
    /// `Q6K`.
    Six,
    /// `Q8_0`.
    Eight,
}

const DTYPES: [(&str, ModelDType); 4] = [
    ("auto", ModelDType::Auto),
    ("bf16", ModelDType::BF16),
    ("f16", ModelDType::F16),
    ("f32", ModelDType::F32),
];

const ISQ_TYPES: [(&str, IsqType); 22] = {
    use IsqType::*;
    [
        ("Q4_0", Q4_0),
        ("Q4_1", Q4_1),
        ("Q5_0", Q5_0),
        ("Q5_1", Q5_1),
        ("Q8_0", Q8_0),
        ("Q2K", Q2K),
        ("Q3K", Q3K),
        ("Q4K", Q4K),
        ("Q5K", Q5K),
        ("Q6K", Q6K),
        ("AFQ2", AFQ2),
        ("AFQ3", AFQ3),
        ("AFQ4", AFQ4),
        ("AFQ6", AFQ6),
        ("AFQ8", AFQ8),
        ("HQQ4", HQQ4),
        ("HQQ8", HQQ8),
        ("F8E4M3", F8E4M3),
        ("F8Q8", F8Q8),
        ("MXFP4", MXFP4),
        ("IQ4_NL", IQ4_NL),
        ("FP8", F8E4M3),
    ]
};

const ISQ_BITS: [(&str, IsqBits); 6] = {
    use IsqBits::*;
    [("2", Two), ("3", Three), ("4", Four), ("5", Five), ("6", Six), ("8", Eight)]
};

impl FromStr for ModelDType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice("dtype", text, &DTYPES)
    }
}

impl FromStr for PagedCacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice(
            "cache_type",
            text,
            &[("auto", Self::Auto), ("f8e4m3", Self::F8E4M3), ("q8", Self::Q8), ("q4", Self::Q4)],
        )
    }
}

impl FromStr for IsqType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice("isq", text, &ISQ_TYPES)
    }
}

impl FromStr for IsqBits {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice("isq", text, &ISQ_BITS)
    }
}

/// The first name that `choices` has for `value`.
fn name_of<T: PartialEq>(value: &T, choices: &[(&'static str, T)]) -> &'static str {
    choices.iter().find(|(_, choice)| choice == value).map_or("", |&(name, _)| name)
}

impl fmt::Display for IsqType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(name_of(self, &ISQ_TYPES))
    }
}

impl fmt::Display for IsqBits {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(name_of(self, &ISQ_BITS))
    }
}

/// An ISQ setting, resolved to the types that it uses.
#[derive(Clone, Copy, Debug)]
pub struct Isq {
    pub(super) ordinary: DType,
    /// For the matrices whose error costs the most accuracy.
    pub(super) sensitive: DType,
}

impl FromStr for Isq {
    type Err = Error;

    /// Parses either a number of bits or the name of a type.
    fn from_str(text: &str) -> Result<Self> {
        match text.trim().parse::<u32>() {
            Ok(_) => text.parse::<IsqBits>().map(Self::from),
            Err(_) => text.parse::<IsqType>().map(Self::from),
        }
    }
}

impl From<IsqType> for Isq {
    fn from(isq: IsqType) -> Self {
        let dtype = match isq {
            IsqType::Q4_0 => DType::Q4_0,
            IsqType::Q4_1 => DType::Q4_1,
            IsqType::Q5_0 => DType::Q5_0,
            IsqType::Q5_1 => DType::Q5_1,
            IsqType::Q8_0 => DType::Q8_0,
            IsqType::Q2K => DType::Q2K,
            IsqType::Q3K => DType::Q3K,
            IsqType::Q4K => DType::Q4K,
            IsqType::Q5K => DType::Q5K,
            IsqType::Q6K => DType::Q6K,
            IsqType::AFQ2 => DType::AFQ2,
            IsqType::AFQ3 => DType::AFQ3,
            IsqType::AFQ4 => DType::AFQ4,
            IsqType::AFQ6 => DType::AFQ6,
            IsqType::AFQ8 => DType::AFQ8,
            IsqType::HQQ4 => DType::HQQ4,
            IsqType::HQQ8 => DType::HQQ8,
            IsqType::F8E4M3 => DType::F8E4M3,
            IsqType::F8Q8 => DType::F8Q8,
            IsqType::MXFP4 => DType::MXFP4,
            IsqType::IQ4_NL => DType::IQ4_NL,
        };
        Self { ordinary: dtype, sensitive: dtype }
    }
}

impl From<IsqBits> for Isq {
    fn from(bits: IsqBits) -> Self {
        let (ordinary, sensitive) = match bits {
            IsqBits::Two => (DType::Q2K, DType::Q4K),
            IsqBits::Three => (DType::Q3K, DType::Q5K),
            IsqBits::Four => (DType::Q4K, DType::Q6K),
            IsqBits::Five => (DType::Q5K, DType::Q6K),
            IsqBits::Six => (DType::Q6K, DType::Q6K),
            IsqBits::Eight => (DType::Q8_0, DType::Q8_0),
        };
        Self { ordinary, sensitive }
    }
}
