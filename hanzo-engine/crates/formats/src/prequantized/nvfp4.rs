//! NVFP4, as NVIDIA's Model Optimizer and compressed-tensors store it: two FP4 codes in a byte, the first in its low
//! half; an FP8 scale for each 16 weights; and one scale over the whole matrix.

use half::f16;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::DType;

use super::Parts;
use super::layer::{Layer, Levels, Reader, field};
use crate::{StoredTensor, par_fill_rows};

const GROUP: usize = 16;
/// Model Optimizer stores the matrix's scale, and compressed-tensors its reciprocal.
const SCALE: &str = "weight_scale_2";
const RECIPROCAL: &str = "weight_global_scale";

pub(super) fn is_stored_in(parts: &Parts) -> bool {
    parts.main.type_name() == "U8" && (parts.has(SCALE) || parts.has(RECIPROCAL))
}

pub(super) fn read(parts: &mut Parts, name: &str, as_floats: bool) -> Result<StoredTensor> {
    let is_reciprocal = !parts.has(SCALE);
    let mut overall = parts.take(&[SCALE, RECIPROCAL])?.numbers()?;
    if is_reciprocal {
        overall.iter_mut().for_each(|scale| *scale = scale.recip());
    }
    let (codes, scales) = (parts.main.clone(), parts.take(&["weight_scale"])?);
    let [rows, code_bytes] = parts.sides(&codes)?;
    let columns = 2 * code_bytes;
    let groups = columns / GROUP;
    parts.require(
        scales.type_name() == "F8_E4M3"
            && columns.is_multiple_of(GROUP)
            && parts.sides(&scales)? == [rows, groups]
            && rows.is_multiple_of(overall.len()),
    )?;
    // A stack of experts may have a scale for each.
    let overall_of = move |row: usize| overall[row / (rows / overall.len())];
    let shape = parts.shape_with(columns);

    if as_floats || !columns.is_multiple_of(DType::NVFP4.block_len()) {
        let levels = Levels::Listed((0..16).map(|code| DType::NVFP4.codebook().value(code)).collect(), None);
        let layer = Layer::new(shape, levels, GROUP, move || {
            let (codes, scales, overall_of) = (codes.stored_bytes()?, scales.numbers()?, overall_of.clone());
            Ok(Reader::new(
                move |row, column| field(4, column, |at| codes[row * code_bytes + at]),
                move |row, column| [scales[row * groups + column / GROUP] * overall_of(row), 0.0],
            ))
        });
        return layer.into_tensor(name, parts.main, as_floats);
    }
    let mut tensor = parts.main.derived(DType::NVFP4S, shape, move |bytes| {
        let (codes, scales) = (codes.stored_bytes()?, scales.stored_bytes()?);
        par_fill_rows(bytes, DType::NVFP4S.bytes_for(columns), |row, bytes| {
            let blocks =
                ggml_blocks(&codes[row * code_bytes..][..code_bytes], &scales[row * groups..][..groups]);
            scale_blocks(&blocks, |_| overall_of(row), bytes);
        })
    });
    tensor.name = name.into();
    Ok(tensor)
}

/// ggml's block has the scales of four groups, and then their codes. A byte has codes that are eight apart.
fn ggml_blocks(codes: &[u8], scales: &[u8]) -> Vec<u8> {
    let mut blocks = Vec::with_capacity(codes.len() + scales.len());
    for (scales, codes) in scales.chunks_exact(4).zip(codes.chunks_exact(4 * GROUP / 2)) {
        blocks.extend(scales);
        for group in codes.chunks_exact(GROUP / 2) {
            let code = |index| field(4, index, |at| group[at]);
            blocks.extend((0..GROUP / 2).map(|index| code(index) | code(GROUP / 2 + index) << 4));
        }
    }
    blocks
}

/// Writes ggml's NVFP4 blocks as `NVFP4S`, each times the scale that its number gives.
pub(super) fn scale_blocks(blocks: &[u8], scale_of: impl Fn(usize) -> f32, bytes: &mut [u8]) {
    DType::NVFP4.read_blocks(blocks, |index, block| {
        let mut scaled = block.clone();
        scaled.scale = f16::from_f32(block.scale.to_f32() * scale_of(index));
        DType::NVFP4S.write_block(&scaled, &mut bytes[index * DType::NVFP4S.block_bytes()..]);
    });
}
