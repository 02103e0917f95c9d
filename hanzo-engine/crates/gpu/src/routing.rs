//! Top-k routing for a mixture of experts, so that the host never waits for a router's logits.

use cubecl::prelude::*;
use cubecl::server::Handle;
use hanzo_engine_types::{Router, RouterScoring};

use crate::activation::{sigmoid, softplus};
use crate::floats::{LOWEST, sort_key};
use crate::launch::{arg, cubes, units, words};
use crate::{Gpu, bounds};

const UNITS: usize = 128;

/// A [`RouterScoring`] as a compile-time constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
    SparseMixer,
}

/// The parts of a [`Router`] that its kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct RouterShape {
    experts: usize,
    top_k: usize,
    scoring: Scoring,
    groups: usize,
    top_k_groups: usize,
    renormalize: bool,
}

impl RouterShape {
    fn of(router: &Router) -> Self {
        let scoring = match router.scoring {
            RouterScoring::Softmax => Scoring::Softmax,
            RouterScoring::Sigmoid => Scoring::Sigmoid,
            RouterScoring::SqrtSoftplus => Scoring::SqrtSoftplus,
            RouterScoring::SparseMixer { .. } => Scoring::SparseMixer,
        };
        Self {
            experts: router.num_experts,
            top_k: router.top_k,
            scoring,
            groups: router.num_groups,
            top_k_groups: if scoring == Scoring::SparseMixer {
                router.num_groups
            } else {
                router.top_k_groups
            },
            renormalize: router.renormalize,
        }
    }
}

/// What [`Gpu::route`] needs on the GPU: each expert's selection bias, and then the factor of each one's weight.
pub fn router_parameters(router: &Router) -> Vec<f32> {
    let is_sparse_mixer = matches!(router.scoring, RouterScoring::SparseMixer { .. });
    let mut parameters = if is_sparse_mixer { Vec::new() } else { router.selection_bias.clone() };
    parameters.resize(router.num_experts, 0.0);
    let expert_scale = |expert| router.expert_scales.get(expert).unwrap_or(&1.0);
    parameters.extend((0..router.num_experts).map(|expert| router.scale * expert_scale(expert)));
    parameters
}

impl Gpu {
    /// Returns the ids of each token's experts, in ascending order, and their weights. `logits` is
    /// `[tokens, experts]`, and `parameters` holds the router's [`router_parameters`].
    pub fn route(&self, logits: &Handle, router: &Router, parameters: &Handle) -> [Handle; 2] {
        let tokens = bounds::route(words(logits), words(parameters), router);
        let shape = RouterShape::of(router);
        let jitter = if let RouterScoring::SparseMixer { jitter } = router.scoring { jitter } else { 0.0 };
        let [ids, weights] = [(); 2].map(|()| self.empty(tokens * shape.top_k));
        // SAFETY: `bounds::route` showed that there is a logit for each expert of each token, that there are two
        // parameters for each expert, that the groups are whole, and that there are at least `top_k` experts.
        // Ranks come from comparing integers, so they are distinct whatever the logits, and a cube writes exactly
        // `top_k` places of its own token, which it clamps.
        unsafe {
            route::launch_unchecked(
                &self.client,
                cubes(tokens),
                units(UNITS),
                arg(logits),
                arg(parameters),
                arg(&ids),
                arg(&weights),
                tokens,
                jitter,
                shape,
            )
        };
        [ids, weights]
    }

    /// Like [`route`](Self::route), for experts that have been chosen already. `experts` is `[tokens, top_k]`, and has
    /// their ids as floats.
    pub fn route_to(
        &self,
        experts: &Handle,
        logits: &Handle,
        router: &Router,
        parameters: &Handle,
    ) -> [Handle; 2] {
        let tokens = bounds::route(words(logits), words(parameters), router);
        bounds::given_experts(words(experts), tokens, router.top_k);
        let mut shape = RouterShape::of(router);
        if shape.scoring == Scoring::SparseMixer {
            shape.scoring = Scoring::Softmax;
        }
        let [ids, weights] = [(); 2].map(|()| self.empty(tokens * shape.top_k));
        // SAFETY: the checks showed that each token has `top_k` given experts and a logit for every expert, and that
        // there are two parameters for each expert. A cube clamps its token and each given id, and writes the `top_k`
        // places of that token.
        unsafe {
            route_to::launch_unchecked(
                &self.client,
                cubes(tokens),
                units(UNITS),
                arg(experts),
                arg(logits),
                arg(parameters),
                arg(&ids),
                arg(&weights),
                tokens,
                shape,
            )
        };
        [ids, weights]
    }
}

/// How many of the first `len` keys come before key number `index`. The earlier one wins a tie.
#[cube]
fn rank_of(keys: &[u32], index: usize, #[comptime] len: usize) -> usize {
    let key = keys[index];
    let mut rank = 0usize;
    for other in 0..len {
        rank += select(keys[other] > key || (keys[other] == key && other < index), 1usize, 0usize);
    }
    rank
}

/// A cube routes one token. Each unit ranks its own experts against all the others, so nothing is sorted.
#[cube(launch_unchecked)]
fn route(
    logits: &[f32],
    parameters: &[f32],
    ids: &mut [u32],
    weights: &mut [f32],
    tokens: usize,
    jitter: f32,
    #[comptime] shape: RouterShape,
) {
    let unit = UNIT_POS as usize;
    let token = min(CUBE_POS, tokens - 1);
    let experts = comptime![shape.experts];
    let mut scores = Shared::<[f32]>::new_slice(experts);
    let mut keys = Shared::<[u32]>::new_slice(experts);
    let mut ranks = Shared::<[u32]>::new_slice(experts);

    score_experts(logits, token, &mut scores, shape);
    for expert in range_stepped(unit, experts, UNITS) {
        keys[expert] = sort_key(scores[expert] + parameters[expert]);
    }
    sync_cube();
    if comptime![shape.top_k_groups < shape.groups] {
        mask_other_groups(&scores, parameters, &mut keys, shape);
    }
    for expert in range_stepped(unit, experts, UNITS) {
        ranks[expert] = rank_of(&keys, expert, experts) as u32;
    }
    sync_cube();

    for expert in range_stepped(unit, experts, UNITS) {
        if (ranks[expert] as usize) < shape.top_k {
            let mut place = token * shape.top_k;
            let mut sum = 0.0f32;
            for other in 0..experts {
                let is_chosen = (ranks[other] as usize) < shape.top_k;
                place += select(is_chosen && other < expert, 1usize, 0usize);
                if comptime![shape.scoring == Scoring::SparseMixer] {
                    let gap = scores[expert] - scores[other];
                    let is_close = gap / max(scores[other].abs(), scores[expert]) <= 2.0 * jitter;
                    if ranks[other] > ranks[expert] && is_close {
                        sum += max(-gap, -100.0).exp();
                    }
                } else {
                    sum += select(is_chosen, scores[other], 0.0);
                }
            }
            let weight = if comptime![shape.scoring == Scoring::SparseMixer] {
                1.0 / (1.0 + sum)
            } else if comptime![shape.renormalize] {
                scores[expert] / (sum + 1e-20)
            } else {
                scores[expert]
            };
            ids[place] = expert as u32;
            weights[place] = weight * parameters[experts + expert];
        }
    }
}

/// A cube weights the given experts of one token.
#[cube(launch_unchecked)]
fn route_to(
    given: &[f32],
    logits: &[f32],
    parameters: &[f32],
    ids: &mut [u32],
    weights: &mut [f32],
    tokens: usize,
    #[comptime] shape: RouterShape,
) {
    let token = min(CUBE_POS, tokens - 1);
    let experts = comptime![shape.experts];
    let first = token * shape.top_k;
    let mut scores = Shared::<[f32]>::new_slice(experts);
    score_experts(logits, token, &mut scores, shape);
    sync_cube();

    for place in range_stepped(first + UNIT_POS as usize, first + shape.top_k, UNITS) {
        let expert = min(given[place] as usize, experts - 1);
        let mut weight = scores[expert];
        if comptime![shape.renormalize] {
            let mut sum = 0.0f32;
            for other in first..first + shape.top_k {
                sum += scores[min(given[other] as usize, experts - 1)];
            }
            weight /= sum + 1e-20;
        }
        ids[place] = expert as u32;
        weights[place] = weight * parameters[experts + expert];
    }
}

/// Turns a token's logits into scores. Until the next barrier, a unit may read only those that it wrote.
#[cube]
fn score_experts(logits: &[f32], token: usize, scores: &mut [f32], #[comptime] shape: RouterShape) {
    let experts = comptime![shape.experts];
    for expert in range_stepped(UNIT_POS as usize, experts, UNITS) {
        let logit = logits[token * experts + expert];
        scores[expert] = if comptime![shape.scoring == Scoring::Sigmoid] {
            sigmoid(logit)
        } else if comptime![shape.scoring == Scoring::SqrtSoftplus] {
            softplus(logit).sqrt()
        } else {
            logit
        };
    }
    sync_cube();
    if comptime![shape.scoring == Scoring::Softmax] {
        apply_softmax(scores, experts);
    }
}

/// Replaces the scores with their softmax. Until the next barrier, a unit may read only those that it wrote.
#[cube]
fn apply_softmax(scores: &mut [f32], #[comptime] experts: usize) {
    let unit = UNIT_POS as usize;
    let mut highest = LOWEST.runtime();
    for expert in 0..experts {
        highest = max(highest, scores[expert]);
    }
    sync_cube();
    for expert in range_stepped(unit, experts, UNITS) {
        scores[expert] = max(scores[expert] - highest, -100.0).exp();
    }
    sync_cube();
    let mut sum = 0.0f32;
    for expert in 0..experts {
        sum += scores[expert];
    }
    sync_cube();
    for expert in range_stepped(unit, experts, UNITS) {
        scores[expert] /= sum;
    }
}

/// Gives the lowest key to the experts of all but the best groups.
#[cube]
fn mask_other_groups(scores: &[f32], biases: &[f32], keys: &mut [u32], #[comptime] shape: RouterShape) {
    let unit = UNIT_POS as usize;
    let group_size = comptime![shape.experts / shape.groups];
    let mut group_keys = Shared::<[u32]>::new_slice(shape.groups);
    for group in range_stepped(unit, shape.groups, UNITS) {
        let mut best = LOWEST.runtime();
        let mut second = LOWEST.runtime();
        for expert in group * group_size..(group + 1) * group_size {
            let score = scores[expert] + biases[expert];
            second = max(second, min(best, score));
            best = max(best, score);
        }
        let counts_two = comptime![shape.scoring == Scoring::Sigmoid && group_size > 1];
        group_keys[group] = sort_key(if counts_two { best + second } else { best });
    }
    sync_cube();
    for expert in range_stepped(unit, shape.experts, UNITS) {
        if rank_of(&group_keys, expert / group_size, shape.groups) >= shape.top_k_groups {
            keys[expert] = 0;
        }
    }
    sync_cube();
}
