//! Applies the active adapters inside a linear layer's forward pass.
//!
//! Every active adapter runs on the whole batch, and its contribution is multiplied by a scaling for each token,
//! which is zero for the tokens of requests that do not use it. Scalings of one and zero are exact, so a token's
//! output does not depend on which adapters the other tokens in its batch use.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, GroupIds, Matrices};

use super::targets::{Adapter, Change, LoraMatrices};
use crate::weights::matmul::{self, Matmul};

/// An adapter that takes part in a forward pass.
pub struct ActiveAdapter {
    pub adapter: Arc<Adapter>,
    /// `scalings_per_token` factors for each token of the batch. If it is empty, every factor is one.
    pub scalings: Vec<f32>,
    pub scalings_per_token: usize,
}

/// The adapters of the current forward pass. The runner sets it, and each layer's hook reads it.
#[derive(Default)]
pub(super) struct ActiveSet {
    pass: RwLock<PassAdapters>,
    /// The number of rows that the latest dense layer was given. Experts use this to learn their router's token count.
    latest_token_count: AtomicUsize,
}

#[derive(Default)]
struct PassAdapters {
    adapters: Vec<ActiveAdapter>,
    /// The tokens that are still computed after the last attention or recurrent block.
    output_rows: Vec<usize>,
}

impl ActiveSet {
    pub fn set(&self, adapters: Vec<ActiveAdapter>, output_rows: &[usize]) {
        let mut pass = self.pass.write().unwrap_or_else(PoisonError::into_inner);
        *pass = PassAdapters { adapters, output_rows: output_rows.to_vec() };
    }

    fn current(&self) -> RwLockReadGuard<'_, PassAdapters> {
        self.pass.read().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PassAdapters {
    /// The active adapters that change `target`, each with its change.
    fn changes(&self, target: usize) -> impl Iterator<Item = (&ActiveAdapter, &Change)> {
        self.adapters
            .iter()
            .filter_map(move |active| Some((active, active.adapter.changes[target].as_ref()?)))
    }

    /// Scaling number `index` of `active`, for each of the `token_count` tokens that a layer is given.
    ///
    /// `None` if all of them are one.
    fn scalings(&self, active: &ActiveAdapter, index: usize, token_count: usize) -> Option<Vec<f32>> {
        if active.scalings.is_empty() {
            return None;
        }
        let is_whole_batch = token_count * active.scalings_per_token == active.scalings.len();
        let scaling = |row: usize| {
            let token = if is_whole_batch { row } else { self.output_rows[row] };
            active.scalings[token * active.scalings_per_token + index]
        };
        let scalings: Vec<_> = (0..token_count).map(scaling).collect();
        scalings.iter().any(|&scaling| scaling != 1.0).then_some(scalings)
    }
}

/// Connects one `Linears` or `GroupedLinears` to the active adapters.
#[derive(Clone)]
pub(in crate::weights) struct AdapterHook {
    pub(super) active: Arc<ActiveSet>,
    /// The index of these layers in each adapter's changes.
    pub(super) target: usize,
    pub(super) backend: Arc<dyn Backend>,
}

impl AdapterHook {
    /// Whether any active adapter changes these layers.
    pub fn has_active_adapter(&self) -> bool {
        self.active.current().changes(self.target).next().is_some()
    }

    /// Runs the `base` layers on `x`, with the active adapters applied.
    pub fn forward(&self, base: &[Matmul<dyn Matrices>], x: &Tensor<2>) -> Vec<Tensor<2>> {
        let pass = self.active.current();
        let [token_count, _] = x.dims();
        self.active.latest_token_count.store(token_count, Ordering::Relaxed);
        let mut outputs = self.forward_replacements(&pass, base, x);
        for (active, change) in pass.changes(self.target) {
            let Change::Lora(LoraMatrices { down, ups }) = change else { continue };
            for (mut low_rank, up) in down.matmul(x.clone()).into_iter().zip(ups) {
                if let Some(scalings) = pass.scalings(active, up.scaling_index, token_count) {
                    low_rank = low_rank * self.backend.upload(scalings, 1);
                }
                outputs[up.layer] = up.matrix.matmul(low_rank).remove(0) + outputs[up.layer].clone();
            }
        }
        outputs
    }

    /// Gives each token the output of its fine-tune's layers, or else of `base`, which is skipped if no token needs it.
    fn forward_replacements(
        &self,
        pass: &PassAdapters,
        base: &[Matmul<dyn Matrices>],
        x: &Tensor<2>,
    ) -> Vec<Tensor<2>> {
        let [token_count, _] = x.dims();
        let mut outputs = None;
        for (active, change) in pass.changes(self.target) {
            let Change::Replacement(layers) = change else { continue };
            let replaced = matmul::forward(layers, x);
            let Some(scalings) = pass.scalings(active, 0, token_count) else {
                outputs = Some(replaced);
                continue;
            };
            let mask = self.backend.upload(scalings, 1);
            let previous = outputs.unwrap_or_else(|| matmul::forward(base, x));
            let blend = |(previous, replaced): (Tensor<2>, Tensor<2>)| {
                previous * (-mask.clone() + 1.0) + replaced * mask.clone()
            };
            outputs = Some(previous.into_iter().zip(replaced).map(blend).collect());
        }
        outputs.unwrap_or_else(|| matmul::forward(base, x))
    }

    /// Adds the active LoRAs to the `outputs` of expert layers, which have a row for each of `expert_ids`.
    pub fn add_to_experts(&self, outputs: &mut [Tensor<2>], x: &Tensor<2>, expert_ids: &GroupIds) {
        let pass = self.active.current();
        for (active, change) in pass.changes(self.target) {
            let Change::ExpertLora(LoraMatrices { down, ups }) = change else { continue };
            let token_count = self.active.latest_token_count.load(Ordering::Relaxed);
            let experts_per_token = expert_ids.count() / token_count;
            let scalings = pass.scalings(active, 0, token_count).map(|scalings| {
                let per_row =
                    scalings.into_iter().flat_map(|scaling| std::iter::repeat_n(scaling, experts_per_token));
                self.backend.upload(per_row.collect(), 1)
            });
            for (mut low_rank, up) in down.grouped_matmul(x.clone(), expert_ids).into_iter().zip(ups) {
                if let Some(scalings) = &scalings {
                    low_rank = low_rank * scalings.clone();
                }
                outputs[up.layer] =
                    up.matrix.grouped_matmul(low_rank, expert_ids).remove(0) + outputs[up.layer].clone();
            }
        }
    }
}
