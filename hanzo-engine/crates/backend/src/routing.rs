//! Top-k routing for a mixture of experts: from a token's router logits to its experts and their weights.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_types::{Router, RouterScoring};

use crate::{Backend, GroupIds};

/// The experts that a batch's tokens go through: `top_k` consecutive entries for each token.
pub struct Routes {
    pub experts: GroupIds,
    /// One column, with the weight of each entry.
    pub weights: Tensor<2>,
}

/// The router of one layer, ready to run on its device.
pub trait LoadedRouter: Send + Sync {
    /// `logits` has a row of `num_experts` values for each token.
    fn route(&self, logits: Tensor<2>, backend: &dyn Backend) -> Result<Routes>;

    /// Weights experts that have been chosen already. `experts` has a row of `top_k` ids for each token.
    fn route_to(&self, experts: Tensor<2>, logits: Tensor<2>, backend: &dyn Backend) -> Result<Routes>;
}

/// Routes on the host.
pub(crate) struct HostRouter(pub Router);

#[derive(Default)]
struct HostRoutes {
    experts: Vec<u32>,
    weights: Vec<f32>,
}

impl LoadedRouter for HostRouter {
    fn route(&self, logits: Tensor<2>, backend: &dyn Backend) -> Result<Routes> {
        let mut routes = HostRoutes::default();
        for row in backend.download(logits)?.chunks_exact_mut(self.0.num_experts) {
            match self.0.scoring {
                RouterScoring::SparseMixer { jitter } => self.route_sparse_mixer(row, jitter, &mut routes),
                _ => self.route_top_k(self.scores(row), &mut routes),
            }
        }
        Ok(routes.uploaded(backend))
    }

    fn route_to(&self, experts: Tensor<2>, logits: Tensor<2>, backend: &dyn Backend) -> Result<Routes> {
        let experts = Vec::from_iter(backend.download(experts)?.into_iter().map(|id| id as usize));
        let mut logits = backend.download(logits)?;
        let mut routes = HostRoutes::default();
        for (row, experts) in
            logits.chunks_exact_mut(self.0.num_experts).zip(experts.chunks_exact(self.0.top_k))
        {
            self.push_weighted(experts, self.scores(row), &mut routes);
        }
        Ok(routes.uploaded(backend))
    }
}

impl HostRoutes {
    fn push(&mut self, router: &Router, expert: usize, weight: f32) {
        self.experts.push(expert as u32);
        self.weights.push(weight * router.scale * router.expert_scales.get(expert).unwrap_or(&1.0));
    }

    fn uploaded(self, backend: &dyn Backend) -> Routes {
        Routes { experts: GroupIds::OnHost(self.experts), weights: backend.upload(self.weights, 1) }
    }
}

impl HostRouter {
    fn scores<'a>(&self, logits: &'a mut [f32]) -> &'a [f32] {
        match self.0.scoring {
            RouterScoring::Softmax | RouterScoring::SparseMixer { .. } => softmax(logits),
            RouterScoring::Sigmoid => sigmoid(logits),
            RouterScoring::SqrtSoftplus => sqrt_softplus(logits),
        }
    }

    fn route_top_k(&self, scores: &[f32], routes: &mut HostRoutes) {
        let mut selection_scores = scores.to_vec();
        for (score, bias) in selection_scores.iter_mut().zip(&self.0.selection_bias) {
            *score += bias;
        }
        if self.0.top_k_groups < self.0.num_groups {
            self.mask_other_groups(&mut selection_scores);
        }
        self.push_weighted(&top_k_indices(&selection_scores, self.0.top_k), scores, routes);
    }

    fn push_weighted(&self, experts: &[usize], scores: &[f32], routes: &mut HostRoutes) {
        let mut divisor = 1.0;
        if self.0.renormalize {
            divisor = experts.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20;
        }
        for &expert in experts {
            routes.push(&self.0, expert, scores[expert] / divisor);
        }
    }

    /// Rules out the experts of all but the best groups.
    fn mask_other_groups(&self, scores: &mut [f32]) {
        let group_size = self.0.num_experts / self.0.num_groups;
        let counted = if self.0.scoring == RouterScoring::Sigmoid { 2 } else { 1 };
        let group_score =
            |group: &[f32]| top_k_indices(group, counted).iter().map(|&index| group[index]).sum();
        let group_scores: Vec<f32> = scores.chunks(group_size).map(group_score).collect();
        let best_groups = top_k_indices(&group_scores, self.0.top_k_groups);
        for (index, group) in scores.chunks_mut(group_size).enumerate() {
            if !best_groups.contains(&index) {
                group.fill(f32::NEG_INFINITY);
            }
        }
    }

    fn route_sparse_mixer(&self, logits: &mut [f32], jitter: f32, routes: &mut HostRoutes) {
        for _ in 0..self.0.top_k {
            let expert = top_k_indices(logits, 1)[0];
            let best = std::mem::replace(&mut logits[expert], f32::NEG_INFINITY);
            let close_logits =
                logits.iter().filter(|&&logit| (best - logit) / logit.abs().max(best) <= 2.0 * jitter);
            let others: f32 = close_logits.map(|logit| (logit - best).exp()).sum();
            routes.push(&self.0, expert, 1.0 / (1.0 + others));
        }
    }
}

/// The indices of the `k` largest values, in ascending order of index. The earlier index wins a tie.
pub fn top_k_indices(values: &[f32], k: usize) -> Vec<usize> {
    let mut indices = Vec::from_iter(0..values.len());
    if k < values.len() {
        indices.select_nth_unstable_by(k, |&a, &b| values[b].total_cmp(&values[a]).then(a.cmp(&b)));
        indices.truncate(k);
        indices.sort_unstable();
    }
    indices
}

fn softmax(values: &mut [f32]) -> &[f32] {
    let max = values.iter().copied().fold(f32::MIN, f32::max);
    for value in values.iter_mut() {
        *value = (*value - max).exp();
    }
    let sum: f32 = values.iter().sum();
    for value in values.iter_mut() {
        *value /= sum;
    }
    values
}

fn sigmoid(values: &mut [f32]) -> &[f32] {
    for value in values.iter_mut() {
        *value = 1.0 / (1.0 + (-*value).exp());
    }
    values
}

fn sqrt_softplus(values: &mut [f32]) -> &[f32] {
    for value in values.iter_mut() {
        // This form of the softplus does not overflow.
        *value = (value.max(0.0) + (-value.abs()).exp().ln_1p()).sqrt();
    }
    values
}
