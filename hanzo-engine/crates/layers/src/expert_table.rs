//! Hash routing: a mixture of experts in which a token's id alone chooses its experts.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_types::Router;

use crate::weights::Weights;

/// The experts of each token id, for a layer in which that alone chooses them (hash routing).
pub struct ExpertTable {
    /// `top_k` consecutive entries for each token id.
    experts: Vec<f32>,
    top_k: usize,
}

impl ExpertTable {
    /// Loads the tensor `name`, which has a row for each token id, for a layer that has this `router`.
    pub fn load(weights: &Weights, name: &str, vocab_size: usize, router: &Router) -> Result<Self> {
        let Router { num_experts, top_k, .. } = *router;
        let values = weights.values(name, &[vocab_size, top_k])?;
        let is_expert = |value: f32| (0.0..num_experts as f32).contains(&value) && value.fract() == 0.0;
        if let Some(value) = values.iter().find(|&&value| !is_expert(value)) {
            return Err(Error::InvalidModel(format!(
                "its table `{name}` names the expert {value}, and there are {num_experts}"
            )));
        }
        Ok(Self { experts: values, top_k })
    }

    /// The experts of each token in turn.
    pub(crate) fn experts_of(&self, token_ids: &[u32]) -> Vec<f32> {
        let row_of = |&id: &u32| &self.experts[id as usize * self.top_k..][..self.top_k];
        token_ids.iter().flat_map(row_of).copied().collect()
    }
}
