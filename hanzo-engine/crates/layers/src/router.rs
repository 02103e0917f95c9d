//! Top-k routing for a mixture of experts: from a token's router logits to its experts and their weights.

use hanzo_engine_core::{Error, Result};

use crate::weights::Weights;

/// How router logits become the scores of experts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RouterScoring {
    Softmax,
    Sigmoid,
    /// `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
    /// Experts are taken one at a time. Each is weighted by a softmax over the remaining logits that lie within a
    /// fraction of `2 × jitter` of its own.
    SparseMixer {
        jitter: f32,
    },
}

#[derive(Clone, Debug)]
pub struct Router {
    pub num_experts: usize,
    /// How many experts a token goes through.
    pub top_k: usize,
    pub scoring: RouterScoring,
    /// For each expert, what is added to its score to select it, but not to weight it. It may be empty.
    pub selection_bias: Vec<f32>,
    /// The experts form this many groups of equal size.
    pub num_groups: usize,
    /// A token selects experts only within this many of the best groups.
    pub top_k_groups: usize,
    /// Whether a token's weights are divided by their sum, before `scale` is applied.
    pub renormalize: bool,
    pub scale: f32,
}

/// The experts that a batch's tokens go through: `top_k` consecutive entries for each token.
#[derive(Default)]
pub(crate) struct Routes {
    pub experts: Vec<u32>,
    pub weights: Vec<f32>,
}

impl Routes {
    pub fn push(&mut self, expert: usize, weight: f32) {
        self.experts.push(expert as u32);
        self.weights.push(weight);
    }
}

impl Router {
    /// `logits` has a row of `num_experts` values for each token.
    pub(crate) fn route(&self, mut logits: Vec<f32>) -> Routes {
        let mut routes = Routes::default();
        for row in logits.chunks_exact_mut(self.num_experts) {
            match self.scoring {
                RouterScoring::Softmax => self.route_top_k(softmax(row), &mut routes),
                RouterScoring::Sigmoid => self.route_top_k(sigmoid(row), &mut routes),
                RouterScoring::SqrtSoftplus => self.route_top_k(sqrt_softplus(row), &mut routes),
                RouterScoring::SparseMixer { jitter } => self.route_sparse_mixer(row, jitter, &mut routes),
            }
        }
        routes
    }

    /// Weights `experts` that have been chosen already, `top_k` for each row of `logits`.
    pub(crate) fn route_to(&self, experts: &[usize], mut logits: Vec<f32>) -> Routes {
        let mut routes = Routes::default();
        for (row, experts) in logits.chunks_exact_mut(self.num_experts).zip(experts.chunks_exact(self.top_k))
        {
            let scores = match self.scoring {
                RouterScoring::Softmax | RouterScoring::SparseMixer { .. } => softmax(row),
                RouterScoring::Sigmoid => sigmoid(row),
                RouterScoring::SqrtSoftplus => sqrt_softplus(row),
            };
            self.push_weighted(experts, scores, &mut routes);
        }
        routes
    }

    fn route_top_k(&self, scores: &[f32], routes: &mut Routes) {
        let mut selection_scores = scores.to_vec();
        for (score, bias) in selection_scores.iter_mut().zip(&self.selection_bias) {
            *score += bias;
        }
        if self.top_k_groups < self.num_groups {
            self.mask_other_groups(&mut selection_scores);
        }
        self.push_weighted(&top_k_indices(&selection_scores, self.top_k), scores, routes);
    }

    fn push_weighted(&self, experts: &[usize], scores: &[f32], routes: &mut Routes) {
        let mut divisor = 1.0;
        if self.renormalize {
            divisor = experts.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20;
        }
        for &expert in experts {
            routes.push(expert, scores[expert] / divisor * self.scale);
        }
    }

    /// Rules out the experts of all but the best groups. With sigmoid scores a group counts as the sum of its two best
    /// experts, and with softmax scores as its best.
    fn mask_other_groups(&self, scores: &mut [f32]) {
        let group_size = self.num_experts / self.num_groups;
        let counted = if self.scoring == RouterScoring::Sigmoid { 2 } else { 1 };
        let group_score =
            |group: &[f32]| top_k_indices(group, counted).iter().map(|&index| group[index]).sum();
        let group_scores: Vec<f32> = scores.chunks(group_size).map(group_score).collect();
        let best_groups = top_k_indices(&group_scores, self.top_k_groups);
        for (index, group) in scores.chunks_mut(group_size).enumerate() {
            if !best_groups.contains(&index) {
                group.fill(f32::NEG_INFINITY);
            }
        }
    }

    fn route_sparse_mixer(&self, logits: &mut [f32], jitter: f32, routes: &mut Routes) {
        for _ in 0..self.top_k {
            let expert = top_k_indices(logits, 1)[0];
            let best = std::mem::replace(&mut logits[expert], f32::NEG_INFINITY);
            let close_logits =
                logits.iter().filter(|&&logit| (best - logit) / logit.abs().max(best) <= 2.0 * jitter);
            let others: f32 = close_logits.map(|logit| (logit - best).exp()).sum();
            routes.push(expert, 1.0 / (1.0 + others));
        }
    }
}

/// The experts of each token id, for a layer in which that alone chooses them (hash routing).
pub struct ExpertTable {
    /// `top_k` consecutive entries for each token id.
    experts: Vec<u32>,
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
        Ok(Self { experts: values.into_iter().map(|value| value as u32).collect(), top_k })
    }

    /// The experts of each token in turn.
    pub(crate) fn experts_of(&self, token_ids: &[u32]) -> Vec<usize> {
        let row_of = |&id: &u32| &self.experts[id as usize * self.top_k..][..self.top_k];
        token_ids.iter().flat_map(row_of).map(|&expert| expert as usize).collect()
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
