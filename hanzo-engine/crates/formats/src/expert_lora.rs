//! peft's LoRAs of fused experts (`target_parameters`), as a pair of matrices for each expert.
//!
//! peft wraps the `experts` module once for each parameter that it adapts, and the tensors' names do not say which
//! that is. Their shapes do. `lora_A` has each expert's rows in turn, and `lora_B` has the experts' columns interleaved.

use std::collections::BTreeMap;

use hanzo_engine_core::Result;

use crate::adapter::LoraPair;
use crate::{StoredTensor, Tensors};

/// The sizes of a base model's experts.
#[derive(Clone, Copy)]
pub struct ExpertShape {
    pub num_experts: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
}

impl ExpertShape {
    /// Each parameter, with its inputs and its outputs.
    fn parameters(self) -> [(&'static str, [usize; 2]); 2] {
        [
            ("gate_up_proj", [self.hidden_size, self.intermediate_size.saturating_mul(2)]),
            ("down_proj", [self.intermediate_size, self.hidden_size]),
        ]
    }

    fn parameter_with(self, sides: [usize; 2]) -> Option<&'static str> {
        self.parameters().into_iter().find(|(_, own)| *own == sides).map(|(name, _)| name)
    }
}

/// Removes the fused experts' tensors. `scale` is given a parameter's name and its rank.
pub(super) fn take_pairs(
    tensors: &mut Tensors,
    shape: Option<ExpertShape>,
    scale: impl Fn(&str, usize) -> f32,
) -> Result<BTreeMap<String, LoraPair>> {
    let mut fused = Vec::new();
    for name in Vec::from_iter(tensors.keys().cloned()) {
        let Some(wrapper) = name.strip_suffix(".lora_A.weight") else { continue };
        let module = wrapper.trim_end_matches(".base_layer");
        if module.ends_with(".experts")
            && let Some(b) = tensors.remove(&format!("{wrapper}.lora_B.weight"))
            && let Some(a) = tensors.remove(&name)
        {
            fused.push((module.to_owned(), a, b));
        }
    }
    // Whether `lora_A` is on the side of the inputs depends on peft's version and on how the model stores its experts.
    // A square parameter does not show it, but then the other parameter is not square.
    let sides = |a: &StoredTensor, b: &StoredTensor| [a.columns(), b.shape.first().copied().unwrap_or(0)];
    let are_transposed =
        fused.iter().any(|(_, a, b)| shape.is_some_and(|shape| shape.parameter_with(sides(a, b)).is_none()));

    let mut pairs = BTreeMap::new();
    for (module, a, b) in fused {
        let misfit =
            || a.invalid("does not fit this model's experts, so the adapter was made for another model");
        let (Some(shape), &[all_ranks, a_side], &[b_side, same]) = (shape, &a.shape[..], &b.shape[..]) else {
            return Err(misfit());
        };
        let parameter =
            shape.parameter_with(if are_transposed { [b_side, a_side] } else { [a_side, b_side] });
        let has_ranks = all_ranks == same && all_ranks > 0 && all_ranks.is_multiple_of(shape.num_experts);
        let parameter = parameter.filter(|_| has_ranks).ok_or_else(misfit)?;
        let rank = all_ranks / shape.num_experts;
        let scale = scale(&format!("{module}.{parameter}"), rank);
        for expert in 0..shape.num_experts {
            let a_start = expert * rank * a_side;
            let pair = if are_transposed {
                let down = b.strided(vec![rank, b_side], expert, vec![shape.num_experts, all_ranks])?;
                LoraPair { down, up: a.strided(vec![a_side, rank], a_start, vec![1, a_side])?, scale }
            } else {
                let down = a.strided(vec![rank, a_side], a_start, vec![a_side, 1])?;
                LoraPair {
                    down,
                    up: b.strided(vec![b_side, rank], expert, vec![all_ranks, shape.num_experts])?,
                    scale,
                }
            };
            pairs.insert(format!("{module}.{expert}.{parameter}.weight"), pair);
        }
    }
    Ok(pairs)
}
