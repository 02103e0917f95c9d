//! bitsandbytes' NF4 and FP4: two codes in a byte, and a scale for each block of the flattened matrix.

use std::num::NonZeroUsize;

use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;
use serde::Deserialize;

use super::LayerParts;
use super::layer::{Affine, LayerReader, Levels, QuantizedLayer, gcd};
use crate::StoredTensor;
use crate::tensor::saturating_product;

/// A layer's settings, which are JSON in a tensor of bytes.
#[derive(Deserialize)]
struct QuantState {
    quant_type: String,
    blocksize: NonZeroUsize,
    shape: Vec<u32>,
    nested_blocksize: Option<NonZeroUsize>,
    #[serde(default)]
    nested_offset: f32,
}

pub(super) fn read_4bit(parts: &mut LayerParts) -> Result<QuantizedLayer> {
    let json =
        parts.take_either("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")?;
    let state: QuantState = serde_json::from_slice(&json.stored_bytes()?)
        .map_err(|error| json.invalid(format!("is damaged: {error}")))?;
    let codes = parts.codes.clone();
    let scales = parts.take("weight.absmax")?;
    let codebook = parts.take("weight.quant_map")?.read_numbers()?;
    let shape: Vec<_> = state.shape.iter().map(|&len| len as usize).collect();
    let block_size = state.blocksize.get();
    let elements = saturating_product(&shape);
    let columns = shape.last().copied().unwrap_or(0);
    parts.check_shapes(
        elements > 0
            && columns > 0
            && codebook.len() == 16
            && codes.stored_len()? == elements.div_ceil(2)
            && scales.element_count() == elements.div_ceil(block_size),
    )?;
    let nested = NestedScales::take(parts, &state, &scales)?;

    let dtype = if state.quant_type == "nf4" { DType::NF4 } else { DType::FP4 };
    let levels = Levels::Codebook { values: codebook, dtype: Some(dtype) };
    Ok(QuantizedLayer::new(shape, levels, gcd(block_size, columns), move || {
        let codes = codes.stored_bytes()?;
        let mut scales = scales.read_numbers()?;
        if let Some(nested) = &nested {
            nested.dequantize(&mut scales)?;
        }
        Ok(LayerReader::new(
            move |row, column| {
                // The first of a byte's two codes is in its high half.
                let element = row * columns + column;
                let shift = 4 - element % 2 * 4;
                (codes[element / 2] >> shift) & 0xf
            },
            move |row, column| Affine::scale_only(scales[(row * columns + column) / block_size]),
        ))
    }))
}

/// With double quantization, a layer's scales are themselves 8-bit codes, in blocks that have scales of their own.
struct NestedScales {
    block_scales: StoredTensor,
    codebook: Vec<f32>,
    block_size: usize,
    offset: f32,
}

impl NestedScales {
    /// `None` if the layer's `scales` are plain floats.
    fn take(parts: &mut LayerParts, state: &QuantState, scales: &StoredTensor) -> Result<Option<Self>> {
        let Some(block_size) = state.nested_blocksize.map(NonZeroUsize::get) else { return Ok(None) };
        let block_scales = parts.take("weight.nested_absmax")?;
        let codebook = parts.take("weight.nested_quant_map")?.read_numbers()?;
        parts.check_shapes(
            codebook.len() == 256
                && scales.type_name() == "U8"
                && block_scales.element_count() == scales.element_count().div_ceil(block_size),
        )?;
        Ok(Some(Self { block_scales, codebook, block_size, offset: state.nested_offset }))
    }

    /// Replaces each code in `scales` with the scale that it stands for.
    fn dequantize(&self, scales: &mut [f32]) -> Result<()> {
        for (block, block_scale) in scales.chunks_mut(self.block_size).zip(self.block_scales.read_numbers()?)
        {
            for scale in block {
                *scale = self.codebook[*scale as usize] * block_scale + self.offset;
            }
        }
        Ok(())
    }
}
