//! Applies the adapters of the pass that is running. Models never see them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, Matrices};

use super::sites::{Adapter, Change};
use crate::weights::layers::{Runs, multiply};

/// An adapter in a pass.
pub struct ActiveAdapter {
    pub adapter: Arc<Adapter>,
    /// For each token, `per_token` factors of what it adds. With none, every factor is one.
    pub scalings: Vec<f32>,
    pub scalings_per_token: usize,
}

#[derive(Default)]
struct Setting {
    uses: Vec<ActiveAdapter>,
    output_rows: Vec<usize>,
}

#[derive(Default)]
pub(super) struct Switch {
    setting: RwLock<Setting>,
    /// How many tokens the latest linear layer was given. Experts are given those of their router.
    latest_tokens: AtomicUsize,
}

impl Switch {
    pub fn set(&self, uses: Vec<ActiveAdapter>, output_rows: &[usize]) {
        *self.setting.write().unwrap_or_else(PoisonError::into_inner) =
            Setting { uses, output_rows: output_rows.to_vec() };
    }
}

/// A site's link to the switch.
#[derive(Clone)]
pub struct Hook {
    pub(super) switch: Arc<Switch>,
    pub(super) site: usize,
    pub(super) backend: Arc<dyn Backend>,
}

impl Hook {
    fn setting(&self) -> RwLockReadGuard<'_, Setting> {
        self.switch.setting.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_on(&self) -> bool {
        self.setting().uses.iter().any(|each| each.adapter.0[self.site].is_some())
    }

    /// A factor of one or zero changes no bits, so a token's outputs do not depend on the other tokens' adapters.
    pub fn forward(&self, base: &Runs<dyn Matrices>, x: &Tensor<2>) -> Vec<Tensor<2>> {
        let (setting, [rows, _]) = (self.setting(), x.dims());
        self.switch.latest_tokens.store(rows, Ordering::Relaxed);
        let factors = |each: &ActiveAdapter, which: usize| self.factors(&setting, each, which, rows, 1);
        let changes =
            || setting.uses.iter().filter_map(|each| Some((each, each.adapter.0[self.site].as_ref()?)));
        let mut outputs = None;
        for (each, change) in changes() {
            let Change::Whole(layers) = change else { continue };
            let theirs = multiply(layers, x);
            outputs = Some(match factors(each, 0) {
                Some(chosen) => {
                    let pairs = outputs.unwrap_or_else(|| multiply(base, x)).into_iter().zip(theirs);
                    pairs
                        .map(|(own, theirs)| own * (-chosen.clone() + 1.0) + theirs * chosen.clone())
                        .collect()
                }
                None => theirs,
            });
        }
        let mut outputs = outputs.unwrap_or_else(|| multiply(base, x));
        for (each, change) in changes() {
            let Change::LowRank { down, ups } = change else { continue };
            for (inner, up) in down.matmul(x.clone()).into_iter().zip(ups) {
                let inner = factors(each, up.strength).into_iter().fold(inner, Tensor::mul);
                outputs[up.output] = up.matrix.matmul(inner).remove(0) + outputs[up.output].clone();
            }
        }
        outputs
    }

    /// Adds the adapters' changes to the `outputs` of stacks of experts, which have a row for each of `choices`.
    pub fn add_to_experts(&self, outputs: &mut [Tensor<2>], x: &Tensor<2>, choices: &[u32]) {
        let setting = self.setting();
        for each in &setting.uses {
            let Some(Change::Stacked { down, ups }) = &each.adapter.0[self.site] else { continue };
            let tokens = self.switch.latest_tokens.load(Ordering::Relaxed);
            let factors = self.factors(&setting, each, 0, tokens, choices.len() / tokens);
            for (mut inner, (up, output)) in down.grouped_matmul(x.clone(), choices).into_iter().zip(ups) {
                if let Some(factors) = &factors {
                    inner = inner * factors.clone();
                }
                outputs[*output] = up.grouped_matmul(inner, choices).remove(0) + outputs[*output].clone();
            }
        }
    }

    /// A column with strength number `which` of each of `tokens`, `repeats` times each. `None` if all are one.
    fn factors(
        &self,
        setting: &Setting,
        each: &ActiveAdapter,
        which: usize,
        tokens: usize,
        repeats: usize,
    ) -> Option<Tensor<2>> {
        if each.scalings.is_empty() {
            return None;
        }
        let has_all_tokens = tokens * each.scalings_per_token == each.scalings.len();
        let factor = |row: usize| {
            let token = if has_all_tokens { row } else { setting.output_rows[row] };
            each.scalings[token * each.scalings_per_token + which]
        };
        let factors = Vec::from_iter((0..tokens * repeats).map(|row| factor(row / repeats)));
        factors.iter().any(|&factor| factor != 1.0).then(|| self.backend.upload(factors, 1))
    }
}
