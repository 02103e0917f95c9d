//! Splits peft's LoRAs of fused experts (`target_parameters`) into a pair of matrices for each expert.
//!
//! peft wraps the `experts` module once for each parameter that it adapts. The tensors' names do not say which
//! parameter that is, but their shapes do. `lora_A` is `[experts × rank, a]` with each expert's rows in turn, and
//! `lora_B` is `[b, rank × experts]` with the experts' columns interleaved. `a` and `b` are the parameter's numbers
//! of inputs and outputs, in either order.

use std::collections::BTreeMap;

use hanzo_engine_core::Result;

use super::LoraPair;
use crate::{StoredTensor, Tensors};

/// The sizes of a base model's experts.
#[derive(Clone, Copy)]
pub struct ExpertShape {
    pub num_experts: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
}

impl ExpertShape {
    /// The name of the fused parameter with this many inputs and outputs.
    fn parameter_with(self, inputs: usize, outputs: usize) -> Option<&'static str> {
        if inputs == self.hidden_size && outputs == self.intermediate_size.saturating_mul(2) {
            Some("gate_up_proj")
        } else if inputs == self.intermediate_size && outputs == self.hidden_size {
            Some("down_proj")
        } else {
            None
        }
    }
}

/// The LoRA of one parameter, for all the experts of a layer.
struct FusedLora {
    /// Such as `model.layers.0.mlp.experts`.
    module: String,
    lora_a: StoredTensor,
    lora_b: StoredTensor,
}

/// Removes the fused experts' LoRAs from `tensors`, and returns each expert's pair by the name of its weight.
///
/// `scale` is given a parameter's name and its rank.
pub(super) fn take_pairs(
    tensors: &mut Tensors,
    shape: Option<ExpertShape>,
    scale: impl Fn(&str, usize) -> f32,
) -> Result<BTreeMap<String, LoraPair>> {
    let fused = take_fused(tensors);
    // Whether `lora_A` is on the side of the inputs depends on peft's version and on how the model stores its experts.
    // A square parameter does not show it, but then the other parameter is not square.
    let is_transposed =
        shape.is_some_and(|shape| fused.iter().any(|lora| lora.parameter(shape, false).is_none()));

    let mut pairs = BTreeMap::new();
    for lora in fused {
        let mismatch = || {
            lora.lora_a
                .invalid("does not fit this model's experts, so the adapter was made for another model")
        };
        let shape = shape.ok_or_else(mismatch)?;
        let rank = lora.rank(shape.num_experts).ok_or_else(mismatch)?;
        let parameter = lora.parameter(shape, is_transposed).ok_or_else(mismatch)?;
        let module = &lora.module;
        let scale = scale(&format!("{module}.{parameter}"), rank);
        for expert in 0..shape.num_experts {
            let (a, b) = lora.expert_matrices(expert, shape.num_experts, rank)?;
            let pair = if is_transposed {
                LoraPair { down: b.transposed(), up: a.transposed(), scale }
            } else {
                LoraPair { down: a, up: b, scale }
            };
            pairs.insert(format!("{module}.{expert}.{parameter}.weight"), pair);
        }
    }
    Ok(pairs)
}

fn take_fused(tensors: &mut Tensors) -> Vec<FusedLora> {
    let names: Vec<_> = tensors.keys().cloned().collect();
    let mut fused = Vec::new();
    for name in names {
        let Some(wrapper) = name.strip_suffix(".lora_A.weight") else { continue };
        let module = wrapper.trim_end_matches(".base_layer");
        if module.ends_with(".experts")
            && let Some(lora_b) = tensors.remove(&format!("{wrapper}.lora_B.weight"))
            && let Some(lora_a) = tensors.remove(&name)
        {
            fused.push(FusedLora { module: module.into(), lora_a, lora_b });
        }
    }
    fused
}

impl FusedLora {
    /// The parameter that it adapts, if its shapes fit one.
    fn parameter(&self, shape: ExpertShape, is_transposed: bool) -> Option<&'static str> {
        let a_side = self.lora_a.columns();
        let b_side = *self.lora_b.shape.first()?;
        if is_transposed {
            shape.parameter_with(b_side, a_side)
        } else {
            shape.parameter_with(a_side, b_side)
        }
    }

    /// The rank of each expert's LoRA, if both tensors are matrices that agree on it.
    fn rank(&self, num_experts: usize) -> Option<usize> {
        let [a_rows, _] = self.lora_a.shape[..] else { return None };
        let [_, b_columns] = self.lora_b.shape[..] else { return None };
        (a_rows == b_columns && a_rows > 0 && a_rows.is_multiple_of(num_experts))
            .then(|| a_rows / num_experts)
    }

    /// One expert's part of `lora_A`, `[rank, a]`, and of `lora_B`, `[b, rank]`.
    fn expert_matrices(
        &self,
        expert: usize,
        num_experts: usize,
        rank: usize,
    ) -> Result<(StoredTensor, StoredTensor)> {
        let a_side = self.lora_a.columns();
        let b_side = self.lora_b.shape[0];
        let a = self.lora_a.strided(vec![rank, a_side], expert * rank * a_side, vec![a_side, 1])?;
        let b = self.lora_b.strided(vec![b_side, rank], expert, vec![rank * num_experts, num_experts])?;
        Ok((a, b))
    }
}
