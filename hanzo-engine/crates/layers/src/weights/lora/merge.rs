//! Merges a LoRA into a checkpoint's weights. The sums are computed lazily, as each tensor is read.

use std::collections::{BTreeMap, BTreeSet};

use hanzo_engine_core::Result;
use hanzo_engine_cpu::{DType, Isa};
use hanzo_engine_formats::adapter::LoraWeights;
use hanzo_engine_formats::{StoredTensor, Tensors, par_fill_rows};

use super::delta::{Delta, LowRank, PairMatcher};
use super::{adapter_error, wrong_shape};
use crate::weights::names::{canonical_name, is_in_tower, unwrapped_name};

const HEAD: &str = "lm_head.weight";
const EMBEDDING: &str = "embed_tokens.weight";

/// Replaces each tensor that `lora` changes with its merged form.
///
/// A quantized weight becomes `Q8_0`, since at fewer bits the change would be rounded away. With `as_f32`, every
/// changed weight becomes F32 and nothing is rounded.
pub fn merge_lora(tensors: &mut Tensors, lora: LoraWeights, as_f32: bool) -> Result<()> {
    untie_head(tensors, &lora);
    // A model that is loaded without its towers takes no input that changes to them could affect.
    let has_towers = tensors.keys().any(|name| is_in_tower(name));
    let is_relevant = |name: &str| has_towers || !is_in_tower(name);
    let not_in_model =
        |name: &str| adapter_error(format!("it changes `{name}`, which this model does not have"));

    // Besides its pairs, a LoRA may have whole tensors that replace the model's.
    let model_names: BTreeMap<_, _> =
        tensors.keys().map(|name| (canonical_name(name), name.clone())).collect();
    for (name, replacement) in lora.replaced.iter().filter(|(name, _)| is_relevant(name)) {
        let model_name = model_names.get(&canonical_name(name)).ok_or_else(|| not_in_model(name))?;
        if replacement.shape != tensors[model_name].shape {
            return Err(wrong_shape(name, &replacement.shape, &tensors[model_name].shape));
        }
        tensors.insert(model_name.clone(), replacement.clone());
    }

    let mut matcher = PairMatcher::new(&lora);
    let deltas_by_name = match_deltas(tensors, &mut matcher)?;
    if let Some(name) = matcher.unmatched().find(|name| is_relevant(name)) {
        return Err(not_in_model(name));
    }

    // The experts of one layer must all have one type, so all of them are rewritten if any is.
    let changed: BTreeSet<_> = deltas_by_name
        .iter()
        .filter(|(_, deltas)| deltas.iter().any(|delta| delta.rank() > 0))
        .map(|(name, _)| without_expert_number(name))
        .collect();
    for (name, deltas) in deltas_by_name {
        if changed.contains(&without_expert_number(&name)) {
            let merged = merge_tensor(tensors[&name].clone(), deltas, as_f32)?;
            tensors.insert(name, merged);
        }
    }
    Ok(())
}

/// For each tensor that a LoRA could change, the delta of each matrix in it.
fn match_deltas(tensors: &Tensors, matcher: &mut PairMatcher) -> Result<BTreeMap<String, Vec<Delta>>> {
    let mut deltas_by_name = BTreeMap::new();
    for (name, tensor) in tensors.iter().filter(|(_, tensor)| tensor.element_count() > 0) {
        let deltas = match tensor.shape[..] {
            // GGUF stores a matrix of one row as a vector.
            [columns] => vec![matcher.delta(name, [1, columns])?],
            [rows, columns] => vec![matcher.delta(name, [rows, columns])?],
            [experts, rows, columns] if name.contains(".experts.") => {
                matcher.expert_deltas(name, experts, [rows, columns])?
            }
            _ => continue,
        };
        deltas_by_name.insert(name.clone(), deltas);
    }
    Ok(deltas_by_name)
}

/// A LoRA treats a tied LM head and its embeddings as two layers. If it changes either, the head gets its own copy.
fn untie_head(tensors: &mut Tensors, lora: &LoraWeights) {
    let find = |wanted: &str| tensors.iter().find(|(name, _)| unwrapped_name(name) == wanted);
    let changes_either = lora.target_names().any(|name| [HEAD, EMBEDDING].contains(&unwrapped_name(name)));
    if changes_either
        && find(HEAD).is_none()
        && let Some((_, embeddings)) = find(EMBEDDING)
    {
        tensors.insert(HEAD.into(), embeddings.clone());
    }
}

/// A key that is the same for one projection of all the experts of a layer.
fn without_expert_number(name: &str) -> String {
    match name.split_once(".experts.") {
        Some((module, rest)) => format!("{module}.{}", rest.trim_start_matches(|c: char| c.is_ascii_digit())),
        None => name.into(),
    }
}

/// Returns a lazy tensor of `base` plus `deltas`, which has one delta for each matrix that is stacked in `base`.
fn merge_tensor(base: StoredTensor, deltas: Vec<Delta>, as_f32: bool) -> Result<StoredTensor> {
    if base.input_transform.as_ref().is_some_and(|transform| transform.as_column_permutation().is_none()) {
        return Err(adapter_error(
            "it cannot be merged into Hadamard-rotated weights; keep it apart (`--lora`, `with_lora`)",
        ));
    }
    let dtype = match base.supported_dtype()? {
        _ if as_f32 => DType::F32,
        stored if stored.is_quantized() => DType::Q8_0,
        stored => stored,
    };
    let columns = base.columns();
    let rows = base.element_count() / columns / deltas.len();
    Ok(base.clone().derived(dtype, base.shape.clone(), move |output| {
        let data = base.data()?;
        let isa = Isa::best();
        let output_matrices = output.chunks_exact_mut(dtype.bytes_for(rows * columns));
        for (matrix, (delta, output_matrix)) in deltas.iter().zip(output_matrices).enumerate() {
            let rank = delta.rank();
            let LowRank { down, up } = delta.read(rank)?;
            par_fill_rows(output_matrix, dtype.bytes_for(columns), |row, output_row| {
                let mut values = base.read_row(&data, matrix * rows + row);
                for (up_value, down_row) in up[row * rank..].iter().zip(down.chunks_exact(columns)) {
                    for (value, down_value) in values.iter_mut().zip(down_row) {
                        *value += up_value * down_value;
                    }
                }
                dtype.encode(isa, &values, output_row);
            })?;
        }
        Ok(())
    }))
}
