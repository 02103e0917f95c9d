//! bitsandbytes' NF4 and FP4, whose scales may themselves be quantized.

use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;
use serde::Deserialize;

use super::Parts;
use super::layer::{Layer, Levels, Reader, common_run};

/// JSON, which is kept in a tensor of bytes.
#[derive(Deserialize)]
struct State {
    quant_type: String,
    blocksize: std::num::NonZeroUsize,
    shape: Vec<u32>,
    nested_blocksize: Option<std::num::NonZeroUsize>,
    #[serde(default)]
    nested_offset: f32,
}

pub(super) fn four_bits(parts: &mut Parts) -> Result<Layer> {
    let state =
        parts.take(&["weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4"])?;
    let state: State = serde_json::from_slice(&state.stored_bytes()?)
        .map_err(|error| state.invalid(format!("is damaged: {error}")))?;
    let (codes, scales, levels) =
        (parts.main.clone(), parts.take(&["weight.absmax"])?, parts.take(&["weight.quant_map"])?.numbers()?);
    let (shape, block) = (Vec::from_iter(state.shape.iter().map(|&len| len as usize)), state.blocksize.get());
    let (len, columns) = (
        shape.iter().fold(1, |len: usize, &side| len.saturating_mul(side)),
        shape.last().copied().unwrap_or(0),
    );
    parts.require(
        len > 0
            && columns > 0
            && levels.len() == 16
            && codes.stored_len()? == len.div_ceil(2)
            && scales.element_count() == len.div_ceil(block),
    )?;
    let mut nested = None;
    if let Some(run) = state.nested_blocksize {
        let (outer, table) =
            (parts.take(&["weight.nested_absmax"])?, parts.take(&["weight.nested_quant_map"])?.numbers()?);
        parts.require(
            table.len() == 256
                && scales.type_name() == "U8"
                && outer.element_count() == scales.element_count().div_ceil(run.get()),
        )?;
        nested = Some((outer, table, run));
    }
    let dtype = if state.quant_type == "nf4" { DType::NF4 } else { DType::FP4 };
    Ok(Layer::new(shape, Levels::Listed(levels, Some(dtype)), common_run(block, columns), move || {
        let (codes, mut scales) = (codes.stored_bytes()?, scales.numbers()?);
        if let Some((outer, table, run)) = &nested {
            for (scales, factor) in scales.chunks_mut(run.get()).zip(outer.numbers()?) {
                scales
                    .iter_mut()
                    .for_each(|scale| *scale = table[*scale as usize] * factor + state.nested_offset);
            }
        }
        Ok(Reader::new(
            move |row, column| {
                codes[(row * columns + column) / 2] >> (4 - (row * columns + column) % 2 * 4) & 15
            },
            move |row, column| [scales[(row * columns + column) / block], 0.0],
        ))
    }))
}
