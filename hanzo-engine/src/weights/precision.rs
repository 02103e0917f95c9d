//! Which type each matrix is kept in.

use std::fmt;
use std::str::FromStr;

use hanzo_engine_kernels::{CacheType, DType};

use crate::format::{StoredTensor, Tensors};
use crate::{Error, Result};

/// The float type of weights that are not quantized while loading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ModelDType {
    /// Keeps each weight as it is stored, with an F16 cache.
    #[default]
    Auto,
    /// Converts weights to BF16, with an F16 cache. A processor with BF16 products rounds their inputs too, and is faster.
    BF16,
    /// Converts weights to F16, with an F16 cache.
    F16,
    /// Full precision for both the weights and the cache.
    F32,
}

/// What the cache of keys and values is kept as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PagedCacheType {
    /// F16, or F32 with [`ModelDType::F32`].
    #[default]
    Auto,
    /// Half the size of F16, and less accurate.
    F8E4M3,
    /// Bytes with a scale: a little larger than `F8E4M3`, and more accurate. Only the CPU has it.
    Q8,
}

/// A type to quantize weights to while they load. These are llama.cpp's block formats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum IsqType {
    /// 4.5 bits a weight.
    Q4_0,
    /// 5 bits a weight.
    Q4_1,
    /// 5.5 bits a weight.
    Q5_0,
    /// 6 bits a weight.
    Q5_1,
    /// 8.5 bits a weight, and nearly lossless.
    Q8_0,
    /// 2.6 bits a weight.
    Q2K,
    /// 3.4 bits a weight.
    Q3K,
    /// 4.5 bits a weight, and more accurate than `Q4_0`.
    Q4K,
    /// 5.5 bits a weight, and more accurate than `Q5_0`.
    Q5K,
    /// 6.6 bits a weight.
    Q6K,
}

/// About how many bits a weight should take. The engine picks a mix of types.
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

const ISQ_TYPES: [(&str, IsqType); 10] = {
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
    ]
};

const ISQ_BITS: [(&str, IsqBits); 6] = {
    use IsqBits::*;
    [("2", Two), ("3", Three), ("4", Four), ("5", Five), ("6", Six), ("8", Eight)]
};

/// Case and underscores do not matter, so `q4_k` is `Q4K`.
pub(crate) fn parse<T: Copy>(option: &'static str, text: &str, choices: &[(&str, T)]) -> Result<T> {
    let plain = |text: &str| text.trim().replace('_', "").to_ascii_lowercase();
    choices.iter().find(|(name, _)| plain(name) == plain(text)).map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        Error::argument(option, format!("`{text}` is not one of {}", names.join(", ")))
    })
}

impl FromStr for ModelDType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse("dtype", text, &DTYPES)
    }
}

impl FromStr for PagedCacheType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse("cache_type", text, &[("auto", Self::Auto), ("f8e4m3", Self::F8E4M3), ("q8", Self::Q8)])
    }
}

impl FromStr for IsqType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse("isq", text, &ISQ_TYPES)
    }
}

impl FromStr for IsqBits {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse("isq", text, &ISQ_BITS)
    }
}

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

/// The types for a model's ordinary matrices, and for those whose error costs it most.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isq {
    ordinary: DType,
    sensitive: DType,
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

/// About how much memory a model's weights will take once loaded.
pub(crate) struct WeightBytes {
    pub outer: u64,
    pub layers: Vec<u64>,
    /// How much of each layer can be left in its file.
    pub mappable: Vec<u64>,
}

impl WeightBytes {
    pub fn total(&self) -> u64 {
        self.layers.iter().copied().fold(self.outer, u64::saturating_add)
    }
}

pub(crate) struct Precision {
    dtype: ModelDType,
    isq: Option<Isq>,
    layers: usize,
}

impl Precision {
    pub fn new(dtype: ModelDType, isq: Option<Isq>, tensors: &Tensors) -> Self {
        let last_layer = tensors.keys().filter_map(|name| text_layer(name)).max();
        Self { dtype, isq, layers: last_layer.map_or(0, |last| last + 1) }
    }

    pub fn cache(&self, asked: PagedCacheType) -> CacheType {
        match (asked, self.dtype) {
            (PagedCacheType::F8E4M3, _) => CacheType::F8E4M3,
            (PagedCacheType::Q8, _) => CacheType::Q8,
            (_, ModelDType::F32) => CacheType::F32,
            _ => CacheType::F16,
        }
    }

    /// The type to keep a matrix in.
    pub fn matrix(&self, name: &str, stored: DType, columns: usize) -> DType {
        let quantized = self
            .isq
            .filter(|_| !stays_unquantized(name))
            .and_then(|isq| fitting(self.wanted(isq, name), columns));
        match (quantized, self.dtype) {
            // More bits cannot bring back what an earlier quantization lost.
            (Some(dtype), _) if dtype.bytes_for(columns) < stored.bytes_for(columns) => dtype,
            (Some(_), _) | (None, ModelDType::Auto) => stored,
            (None, ModelDType::BF16) => DType::BF16,
            (None, ModelDType::F16) => DType::F16,
            (None, ModelDType::F32) => DType::F32,
        }
    }

    pub fn bytes(&self, tensors: &Tensors) -> WeightBytes {
        let layers = vec![0; self.layers.clamp(1, tensors.len().max(1))];
        let mut all = WeightBytes { outer: 0, mappable: layers.clone(), layers };
        for (name, tensor) in tensors {
            let kept = match (&tensor.dtype, tensor.shape.as_slice()) {
                (&Ok(stored), &[_, columns] | &[_, _, columns]) => self.matrix(name, stored, columns),
                _ => DType::F32,
            };
            let bytes = kept.bytes_for(tensor.elements());
            if let Some(mappable) = text_layer(name)
                .and_then(|layer| all.mappable.get_mut(layer))
                .filter(|_| can_stay_mapped(name, tensor, kept))
            {
                *mappable = mappable.saturating_add(bytes as u64);
            }
            let total =
                text_layer(name).and_then(|layer| all.layers.get_mut(layer)).unwrap_or(&mut all.outer);
            *total = total.saturating_add(bytes as u64);
        }
        all
    }

    fn wanted(&self, isq: Isq, name: &str) -> DType {
        // An image encoder is small beside its decoder, and loses much below eight bits.
        if is_for_images(name) {
            return DType::Q8_0;
        }
        // Outside the layers are the embeddings and the head, whose error goes straight to the logits.
        let Some(layer) = layer_of(name) else {
            return if isq.ordinary == DType::Q8_0 { DType::Q8_0 } else { DType::Q6K };
        };
        let outer = layer < self.layers.div_ceil(8) || layer >= self.layers - self.layers / 8;
        let sensitive =
            name.contains(".v_proj.") || name.contains(".value.") || (name.contains(".down_proj.") && outer);
        if sensitive { isq.sensitive } else { isq.ordinary }
    }
}

fn is_for_images(name: &str) -> bool {
    name.split('.').any(|part| ["vision_model", "vision_tower", "visual", "connector"].contains(&part))
}

/// These run once for a whole text, or are small and steer the rest, so quantizing them would only lose accuracy.
fn stays_unquantized(name: &str) -> bool {
    const HEADS: [&str; 3] = ["classifier", "pooler", "score"];
    const GATES: [&str; 6] =
        ["gate", "shared_expert_gate", "in_proj_a", "in_proj_b", "in_proj_ba", "indexer"];
    name.split('.').any(|part| HEADS.contains(&part) || GATES.contains(&part) || part.ends_with("_Dense"))
}

/// Only experts are worth it, since a token reads few of them.
pub(super) fn can_stay_mapped(name: &str, tensor: &StoredTensor, kept: DType) -> bool {
    let is_whole_pairs = tensor.shape.last().is_some_and(|columns| columns.is_multiple_of(2));
    name.contains(".experts.")
        && name.ends_with(".weight")
        && tensor.dtype == Ok(kept)
        && tensor.is_direct()
        && is_whole_pairs
}

/// Checkpoints may have further layers that predict later tokens, or an image encoder that is not wanted.
pub(crate) fn is_used(name: &str, layers: usize, sees: bool) -> bool {
    !name.starts_with("mtp.")
        && text_layer(name).is_none_or(|layer| layer < layers)
        && (sees || !is_for_images(name))
}

/// The number of the layer that a tensor is in, unless it is in an image encoder.
pub(super) fn text_layer(name: &str) -> Option<usize> {
    layer_of(name).filter(|_| !is_for_images(name))
}

fn layer_of(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse::<u32>().ok()).map(|layer| layer as usize)
}

/// `dtype`, or if its blocks do not divide the rows, a type with short blocks that is about as accurate.
fn fitting(dtype: DType, columns: usize) -> Option<DType> {
    let short = match dtype {
        DType::Q2K | DType::Q3K => DType::Q4_0,
        DType::Q4K => DType::Q5_0,
        DType::Q5K => DType::Q5_1,
        _ => DType::Q8_0,
    };
    [dtype, short].into_iter().find(|dtype| columns.is_multiple_of(dtype.block_len()))
}
