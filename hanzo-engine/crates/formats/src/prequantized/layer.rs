//! The one form that every tool's quantized layer is described in, and its conversion to the kernels' block formats.
//!
//! If a block format can hold the layer's codes as they are, they are repacked, and only the scales are rounded.
//! Otherwise the layer is dequantized and stored as Q8_0, or as F16 if its rows are not whole Q8_0 blocks.

use std::sync::Arc;

use half::f16;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, Isa, QuantBlock};

use crate::{InputTransform, StoredTensor, par_fill_rows};

/// A layer in which each weight is `scale × level + offset`, where the weight's code gives the level.
pub(super) struct QuantizedLayer {
    shape: Vec<usize>,
    levels: Levels,
    /// Runs of this many columns share a scale and an offset.
    group_size: usize,
    /// If the groups are scattered over the columns, the order of the columns that makes them runs.
    column_order: Option<Vec<usize>>,
    /// Maps the layer's tensors. It is called each time that the weight's bytes are needed.
    open: Box<dyn Fn() -> Result<LayerReader> + Send + Sync>,
}

/// What a layer's codes stand for.
pub(super) enum Levels {
    /// Codes of this many bits are their own levels.
    Asymmetric { bits: usize },
    /// The same, where the offset always makes the middle code zero.
    Symmetric { bits: usize },
    /// `values` has each code's level. `dtype` is a block format with the same levels up to a factor, if there is one.
    Codebook { values: Vec<f32>, dtype: Option<DType> },
}

/// The scale and the offset of a group.
#[derive(Clone, Copy)]
pub(super) struct Affine {
    pub scale: f32,
    pub offset: f32,
}

impl Affine {
    pub fn scale_only(scale: f32) -> Self {
        Self { scale, offset: 0.0 }
    }

    /// For weights that are `scale × (code - zero_point)`.
    pub fn with_zero_point(scale: f32, zero_point: f32) -> Self {
        Self { scale, offset: -scale * zero_point }
    }
}

/// A layer whose tensors are mapped.
pub(super) struct LayerReader {
    read_codes: Box<ReadCodes>,
    affine_at: Box<dyn Fn(usize, usize) -> Affine + Sync>,
}

/// Fills in the codes of one row.
type ReadCodes = dyn Fn(usize, &mut [u8]) + Sync;

impl LayerReader {
    /// Both functions take a row and a column.
    pub fn new(
        code_at: impl Fn(usize, usize) -> u8 + Sync + 'static,
        affine_at: impl Fn(usize, usize) -> Affine + Sync + 'static,
    ) -> Self {
        // The loop is inside the box, so that there is one dynamic call for a row and not for each code.
        let read_codes = move |row, codes: &mut [u8]| {
            for (column, code) in codes.iter_mut().enumerate() {
                *code = code_at(row, column);
            }
        };
        Self { read_codes: Box::new(read_codes), affine_at: Box::new(affine_at) }
    }
}

impl QuantizedLayer {
    pub fn new(
        shape: Vec<usize>,
        levels: Levels,
        group_size: usize,
        open: impl Fn() -> Result<LayerReader> + Send + Sync + 'static,
    ) -> Self {
        Self { shape, levels, group_size, column_order: None, open: Box::new(open) }
    }

    pub fn with_column_order(self, column_order: Option<Vec<usize>>) -> Self {
        Self { column_order, ..self }
    }

    /// The layer as one tensor, in the file of its `codes`. With `as_floats` it is F32.
    pub fn into_tensor(mut self, name: &str, codes: &StoredTensor, as_floats: bool) -> StoredTensor {
        // Experts share their input, and MLA's `kv_b_proj` is used transposed, so neither can have a column order.
        let must_keep_order = as_floats || name.contains(".experts.") || name.contains(".kv_b_proj.");
        if must_keep_order && self.column_order.is_some() {
            self.column_order = None;
            self.group_size = 1;
        }
        let lossless = if as_floats { None } else { self.lossless_dtype() };
        let dtype = match lossless {
            Some(dtype) => dtype,
            None if as_floats => DType::F32,
            None if self.columns().is_multiple_of(DType::Q8_0.block_len()) => DType::Q8_0,
            None => DType::F16,
        };
        let input_transform = self.column_order.clone().map(InputTransform::column_permutation);
        let mut tensor = codes
            .derived(dtype, self.shape.clone(), move |output| self.write(dtype, lossless.is_some(), output));
        tensor.name = name.into();
        tensor.input_transform = input_transform.map(Arc::new);
        tensor
    }

    fn columns(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// A block format that holds the layer's codes as they are, and whose blocks lie within its groups.
    fn lossless_dtype(&self) -> Option<DType> {
        let candidates: &[DType] = match &self.levels {
            Levels::Symmetric { bits: 4 } => &[DType::Q4_0],
            Levels::Symmetric { bits: 8 } => &[DType::Q8_0],
            Levels::Asymmetric { bits } | Levels::Symmetric { bits } => match bits {
                1 | 2 => &[DType::AFQ2, DType::Q4_1],
                3 => &[DType::AFQ3, DType::Q4_1],
                4 => &[DType::AFQ4, DType::Q4_1],
                5 => &[DType::Q5_1],
                6 => &[DType::AFQ6],
                8 => &[DType::AFQ8],
                _ => &[],
            },
            Levels::Codebook { dtype, .. } => dtype.as_slice(),
        };
        candidates.iter().copied().find(|dtype| {
            self.group_size.is_multiple_of(dtype.block_len())
                && self.columns().is_multiple_of(dtype.block_len())
        })
    }

    /// Writes all the rows as `dtype`.
    fn write(&self, dtype: DType, is_lossless: bool, output: &mut [u8]) -> Result<()> {
        let reader = (self.open)()?;
        let isa = Isa::best();
        let columns = self.columns();
        let order = self.column_order.as_deref();
        par_fill_rows(output, dtype.bytes_for(columns), |row, output_row| {
            let mut codes = vec![0; columns];
            (reader.read_codes)(row, &mut codes);
            if let Some(order) = order {
                codes = order.iter().map(|&column| codes[column]).collect();
            }
            let affine_at =
                |position: usize| (reader.affine_at)(row, order.map_or(position, |order| order[position]));
            if is_lossless {
                self.repack_row(dtype, &codes, affine_at, output_row);
            } else {
                dtype.encode(isa, &self.dequantize_row(&codes, affine_at), output_row);
            }
        })
    }

    fn repack_row(&self, dtype: DType, codes: &[u8], affine_at: impl Fn(usize) -> Affine, output: &mut [u8]) {
        // A 4-bit codebook equals the block format's own up to this factor.
        let scale_factor = match &self.levels {
            Levels::Codebook { values, .. } if dtype != DType::Q8_0 => {
                values[15] / dtype.codebook().value(15)
            }
            _ => 1.0,
        };
        // The block formats' 8-bit codes are signed. Flipping the top bit subtracts 128, and the offset makes up for it.
        let sign_flip: u8 = match self.levels {
            Levels::Symmetric { bits: 8 } | Levels::Asymmetric { bits: 8 } => 0x80,
            _ => 0,
        };
        let block_len = dtype.block_len();
        let mut block = QuantBlock::default();
        let blocks = codes.chunks_exact(block_len).zip(output.chunks_exact_mut(dtype.block_bytes()));
        for (index, (block_codes, block_bytes)) in blocks.enumerate() {
            let Affine { scale, offset } = affine_at(index * block_len);
            block.scale = f16::from_f32(scale * scale_factor);
            block.min_scale = f16::from_f32(offset + f32::from(sign_flip) * scale);
            for (stored, code) in block.codes.iter_mut().zip(block_codes) {
                *stored = code ^ sign_flip;
            }
            dtype.write_block(&block, block_bytes);
        }
    }

    fn dequantize_row(&self, codes: &[u8], affine_at: impl Fn(usize) -> Affine) -> Vec<f32> {
        let mut weights = Vec::with_capacity(codes.len());
        for group in codes.chunks(self.group_size) {
            let Affine { scale, offset } = affine_at(weights.len());
            weights.extend(group.iter().map(|&code| match &self.levels {
                Levels::Codebook { values, .. } => scale * values[usize::from(code)] + offset,
                _ => scale * f32::from(code) + offset,
            }));
        }
        weights
    }
}

/// Code number `index` of a little-endian stream of codes of up to eight `bits`. `byte_at` gives the stream's bytes.
#[inline(always)]
pub(super) fn unpack_code(bits: usize, index: usize, byte_at: impl Fn(usize) -> u8) -> u8 {
    let byte = index * bits / 8;
    let shift = index * bits % 8;
    let high_bits = if shift + bits > 8 { byte_at(byte + 1) << (8 - shift) } else { 0 };
    ((byte_at(byte) >> shift) | high_bits) & code_mask(bits)
}

/// A byte with its lowest `bits` set.
#[inline(always)]
pub(super) fn code_mask(bits: usize) -> u8 {
    u8::MAX >> (8 - bits)
}

/// The greatest common divisor.
///
/// When groups are cut from a flattened matrix, that of the group size and the row length is the longest run of columns
/// that shares a scale in every row.
pub(super) fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
