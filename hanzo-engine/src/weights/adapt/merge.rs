//! Adds a LoRA to the weights themselves, as they are read.

use hanzo_engine_kernels::{DType, Isa};

use super::{unfit, wrong_shape};
use crate::Result;
use crate::format::adapter::{Lora, Pair};
use crate::format::{StoredTensor, Tensors, fill_rows};
use crate::weights::names::bare;

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "embed_tokens.weight";

/// Quantized weights become `Q8_0`, since at fewer bits the change would be rounded away. `as_floats` rounds nothing.
pub(crate) fn merge(tensors: &mut Tensors, lora: Lora, as_floats: bool) -> Result<()> {
    let own_name =
        |tensors: &Tensors, name: &str| tensors.keys().find(|own| bare(own) == bare(name)).cloned();
    // An adapter treats a tied head and its embedding as two layers.
    let unties =
        lora.pairs.keys().chain(lora.replaced.keys()).any(|name| [HEAD, EMBEDDING].contains(&bare(name)));
    if let (true, None, Some(embedding)) = (unties, own_name(tensors, HEAD), own_name(tensors, EMBEDDING)) {
        tensors.insert(HEAD.into(), tensors[&embedding].clone());
    }
    let find = |tensors: &Tensors, name: &str| {
        own_name(tensors, name)
            .ok_or_else(|| unfit(format!("it changes `{name}`, which this model does not have")))
    };
    for (name, tensor) in lora.replaced {
        let own = find(tensors, &name)?;
        if tensor.shape != tensors[&own].shape {
            return Err(wrong_shape(&name, &tensor.shape, &tensors[&own].shape));
        }
        tensors.insert(own, tensor);
    }
    for (name, pair) in lora.pairs {
        let own = find(tensors, &name)?;
        let sum = merged(&name, tensors[&own].clone(), pair, as_floats)?;
        tensors.insert(own, sum);
    }
    Ok(())
}

fn merged(
    name: &str,
    base: StoredTensor,
    Pair { down, up, scale }: Pair,
    as_floats: bool,
) -> Result<StoredTensor> {
    let ([rank, columns], rows) = ([down.shape[0], down.shape[1]], up.shape[0]);
    if base.shape != [rows, columns] {
        return Err(wrong_shape(name, &[rows, columns], &base.shape));
    }
    if base.fold.as_ref().is_some_and(|fold| fold.columns().is_none()) {
        return Err(unfit("it cannot be merged into folded weights; keep it apart (`--lora`, `with_lora`)"));
    }
    let dtype = match base.supported_dtype()? {
        _ if as_floats => DType::F32,
        stored => {
            if stored.is_quantized() {
                DType::Q8_0
            } else {
                stored
            }
        }
    };
    Ok(base.clone().made(dtype, base.shape.clone(), move |bytes| {
        let (weights, down, up, isa) = (base.floats()?, down.floats()?, up.floats()?, Isa::best());
        fill_rows(bytes, dtype.bytes_for(columns), |row, bytes| {
            let mut values = weights[row * columns..][..columns].to_vec();
            for (factor, direction) in up[row * rank..].iter().zip(down.chunks_exact(columns)) {
                values.iter_mut().zip(direction).for_each(|(value, step)| *value += scale * factor * step);
            }
            dtype.encode(isa, &values, bytes);
        })
    }))
}
