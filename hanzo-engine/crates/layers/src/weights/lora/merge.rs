//! Adds a LoRA to the weights themselves, as they are read.

use std::collections::{BTreeMap, BTreeSet};

use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, Isa};
use hanzo_engine_formats::adapter::LoraWeights;
use hanzo_engine_formats::{StoredTensor, Tensors, par_fill_rows};

use super::delta::{Delta, Deltas, LowRank};
use super::{unfit, wrong_shape};
use crate::weights::names::{bare, canonical, is_in_tower};

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "embed_tokens.weight";

/// Quantized weights become `Q8_0`, since at fewer bits the change would be rounded away. `as_floats` rounds nothing.
pub fn merge_lora(tensors: &mut Tensors, lora: LoraWeights, as_floats: bool) -> Result<()> {
    untie_head(tensors, &lora);
    // A model that was loaded without its towers takes no input that their changes could affect.
    let has_towers = tensors.keys().any(|name| is_in_tower(name));
    let matters = |name: &str| has_towers || !is_in_tower(name);
    let lacks = |name: &str| unfit(format!("it changes `{name}`, which this model does not have"));

    let own_names = BTreeMap::from_iter(tensors.keys().map(|name| (canonical(name), name.clone())));
    for (name, tensor) in lora.replaced.iter().filter(|(name, _)| matters(name)) {
        let own = own_names.get(&canonical(name)).ok_or_else(|| lacks(name))?;
        if tensor.shape != tensors[own].shape {
            return Err(wrong_shape(name, &tensor.shape, &tensors[own].shape));
        }
        tensors.insert(own.clone(), tensor.clone());
    }

    let mut deltas = Deltas::new(&lora);
    let mut changes = Vec::new();
    for (name, tensor) in tensors.iter().filter(|(_, tensor)| tensor.element_count() > 0) {
        let own = match tensor.shape[..] {
            // GGUF stores a matrix of one row as a vector.
            [columns] => vec![deltas.of_matrix(name, [1, columns])?],
            [rows, columns] => vec![deltas.of_matrix(name, [rows, columns])?],
            [count, rows, columns] if name.contains(".experts.") => {
                deltas.of_experts(name, count, [rows, columns])?
            }
            _ => continue,
        };
        changes.push((name.clone(), own));
    }
    if let Some(name) = deltas.unplaced().find(|name| matters(name)) {
        return Err(lacks(name));
    }
    // The experts of one stack must keep one type, so all are rewritten if any is.
    let changed = changes.iter().filter(|(_, own)| own.iter().any(|delta| delta.rank() > 0));
    let changed: BTreeSet<_> = changed.map(|(name, _)| without_expert_number(name)).collect();
    for (name, own) in changes.into_iter().filter(|(name, _)| changed.contains(&without_expert_number(name)))
    {
        let sum = merged(tensors[&name].clone(), own, as_floats)?;
        tensors.insert(name, sum);
    }
    Ok(())
}

/// An adapter treats a tied head and its embedding as two layers.
fn untie_head(tensors: &mut Tensors, lora: &LoraWeights) {
    let find = |wanted: &str| {
        tensors.iter().find(|(name, _)| bare(name) == wanted).map(|(_, tensor)| tensor.clone())
    };
    let unties = lora.target_names().any(|name| [HEAD, EMBEDDING].contains(&bare(name)));
    if let (true, None, Some(embedding)) = (unties, find(HEAD), find(EMBEDDING)) {
        tensors.insert(HEAD.into(), embedding);
    }
}

fn without_expert_number(name: &str) -> String {
    match name.split_once(".experts.") {
        Some((block, rest)) => {
            format!("{block}.{}", rest.trim_start_matches(|digit: char| digit.is_ascii_digit()))
        }
        None => name.into(),
    }
}

/// There is a delta for each matrix of `base`, which is one matrix or a stack.
fn merged(base: StoredTensor, deltas: Vec<Delta>, as_floats: bool) -> Result<StoredTensor> {
    if base.input_transform.as_ref().is_some_and(|fold| fold.as_column_permutation().is_none()) {
        return Err(unfit("it cannot be merged into folded weights; keep it apart (`--lora`, `with_lora`)"));
    }
    let dtype = match base.supported_dtype()? {
        _ if as_floats => DType::F32,
        stored if stored.is_quantized() => DType::Q8_0,
        stored => stored,
    };
    let columns = base.columns();
    let rows = base.element_count() / columns / deltas.len();
    Ok(base.clone().derived(dtype, base.shape.clone(), move |bytes| {
        let (contents, isa) = (base.data()?, Isa::best());
        let matrices = bytes.chunks_exact_mut(dtype.bytes_for(rows * columns));
        for (matrix, (delta, bytes)) in deltas.iter().zip(matrices).enumerate() {
            let rank = delta.rank();
            let LowRank { down, up } = delta.read(rank)?;
            par_fill_rows(bytes, dtype.bytes_for(columns), |row, bytes| {
                let mut values = base.read_row(&contents, matrix * rows + row);
                for (factor, direction) in up[row * rank..].iter().zip(down.chunks_exact(columns)) {
                    values.iter_mut().zip(direction).for_each(|(value, step)| *value += factor * step);
                }
                dtype.encode(isa, &values, bytes);
            })?;
        }
        Ok(())
    }))
}
