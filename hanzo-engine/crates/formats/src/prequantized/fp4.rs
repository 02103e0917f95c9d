//! Floats of four bits whose scales are kept in tensors of their own.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_cpu::DType;

use super::nvfp4::scale_blocks;
use crate::{StoredTensor, Tensors, par_fill_rows};

const CODE_BYTES: usize = 16;

/// Joins MXFP4 codes, which are in order, and their scales. Both are tensors of bytes.
pub fn join_mxfp4(codes: StoredTensor, scales: StoredTensor) -> Result<StoredTensor> {
    let are_bytes = codes.type_name() == "U8" && scales.byte_values().is_some();
    let Some((blocks, outer)) = scales
        .shape
        .split_last()
        .filter(|_| are_bytes && codes.element_count() == scales.element_count().saturating_mul(CODE_BYTES))
    else {
        return Err(Error::InvalidModel(format!(
            "`{}` and `{}` are not MXFP4 blocks and their scales",
            codes.name, scales.name
        )));
    };
    let (dtype, shape) = (DType::MXFP4, [outer, &[blocks * 2 * CODE_BYTES]].concat());
    Ok(codes.clone().derived(dtype, shape, move |bytes| {
        let (codes, scales) = (codes.stored_bytes()?, scales.stored_bytes()?);
        par_fill_rows(bytes, dtype.block_bytes(), |at, block| {
            let code = |index: usize| codes[at * CODE_BYTES + index / 2] >> (index % 2 * 4) & 15;
            block[0] = scales[at];
            (0..CODE_BYTES).for_each(|index| block[1 + index] = code(index) | code(CODE_BYTES + index) << 4);
        })
    }))
}

/// Folds into each NVFP4 matrix of a GGUF file the `.scale` that multiplies it, or each of its experts.
pub fn apply_nvfp4_tensor_scales(mut tensors: Tensors) -> Result<Tensors> {
    // These are for rounding activations to four bits, which is not done here.
    tensors.retain(|name, _| !name.ends_with(".input_scale"));
    for layer in
        Vec::from_iter(tensors.keys().filter_map(|name| Some(name.strip_suffix(".scale")?.to_owned())))
    {
        let (name, scale_name) = (format!("{layer}.weight"), format!("{layer}.scale"));
        let Some(stored) = tensors.get(&name).filter(|tensor| tensor.dtype == Ok(DType::NVFP4)).cloned()
        else {
            continue;
        };
        let scales = tensors[&scale_name].to_f32()?;
        if stored.shape.len() < 2
            || stored.element_count() == 0
            || !(scales.len() == 1 || stored.shape.len() == 3 && scales.len() == stored.shape[0])
        {
            return Err(stored.invalid("has a `.scale` of the wrong shape"));
        }
        let (dtype, blocks) =
            (DType::NVFP4S, stored.element_count() / DType::NVFP4.block_len() / scales.len());
        let scaled = stored.clone().derived(dtype, stored.shape.clone(), move |bytes| {
            scale_blocks(&stored.bytes()?, |index| scales[index / blocks], bytes);
            Ok(())
        });
        tensors.remove(&scale_name);
        tensors.insert(name, scaled);
    }
    Ok(tensors)
}
