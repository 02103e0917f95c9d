//! A mixture of experts: each token goes through a few of many feed-forward blocks, and perhaps a shared one.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;

use crate::mlp::gate_and_up;
use crate::weights::{GroupedLinear, GroupedLinears, Linear, RowSlice, Shard, Weights};
use crate::{FeedForward, GatedMlp, Router};

/// How the outputs of an expert's first two layers are joined.
#[derive(Clone, Copy)]
pub enum ExpertGating {
    /// `activation(gate) × up`.
    Plain(Activation),
    /// `QuickGelu(gate) × (up + 1)`, after each is limited to this.
    Clamped(f32),
    /// The plain form, where the router's weight multiplies an expert's input and not its output.
    Weighted(Activation),
}

pub struct SparseMoe {
    logits: Linear,
    router: Router,
    share: Shard,
    gate_and_up: GroupedLinears<2>,
    gating: ExpertGating,
    down: GroupedLinear,
    shared: Option<GatedMlp>,
    /// Its sigmoid multiplies the shared block's output.
    shared_gate: Option<Linear>,
}

impl SparseMoe {
    pub fn load(
        weights: &Weights,
        [hidden, inner]: [usize; 2],
        mut router: Router,
        gating: ExpertGating,
        shared: Option<GatedMlp>,
    ) -> Result<Self> {
        const BIAS: &str = "gate.e_score_correction_bias";
        let (experts, count) = (weights.at("experts"), router.experts);
        if weights.has(BIAS) {
            router.bias = weights.values(BIAS, &[count])?;
        }
        let share = weights.shard_groups(count);
        Ok(Self {
            logits: weights.linear("gate", hidden, count)?,
            router,
            gate_and_up: experts.grouped_linears(&share, hidden, gate_and_up(&experts, inner))?,
            gating,
            down: experts.grouped_linears(&share, inner, [RowSlice::whole("down_proj", hidden)])?,
            share,
            shared,
            shared_gate: weights
                .has("shared_expert_gate.weight")
                .then(|| weights.linear("shared_expert_gate", hidden, 1))
                .transpose()?,
        })
    }

    /// A row for each of `choices`. The rows of `x` have equal shares of them.
    fn run(&self, x: Tensor<2>, choices: &[u32], weights: &[f32], backend: &dyn Backend) -> Tensor<2> {
        let [gate, up] = self.gate_and_up.forward(x, choices);
        let inner = match self.gating {
            ExpertGating::Plain(activation) => backend.activate(activation, gate, Some(up)),
            ExpertGating::Weighted(activation) => {
                let weights = backend.upload(weights.to_vec(), 1);
                backend.activate(activation, gate * weights.clone(), Some(up * weights))
            }
            ExpertGating::Clamped(limit) => backend.activate(
                Activation::QuickGelu,
                gate.clamp_max(limit),
                Some(up.clamp(-limit, limit) + 1.0),
            ),
        };
        let [outputs] = self.down.forward(inner, choices);
        outputs
    }

    /// The same, with zeros for the experts that other ranks have.
    fn run_own(&self, x: &Tensor<2>, choices: &[u32], weights: &[f32], backend: &dyn Backend) -> Tensor<2> {
        let (own, [_, width]) = (&self.share.range, x.dims());
        let places =
            Vec::from_iter((0..choices.len()).filter(|&place| own.contains(&(choices[place] as usize))));
        let mut table = vec![backend.upload(vec![0.0; width], width)];
        if !places.is_empty() {
            let inputs = backend.gather(x, places.iter().map(|place| place / self.router.top_k));
            let experts = Vec::from_iter(places.iter().map(|&place| choices[place] - own.start as u32));
            let weights = Vec::from_iter(places.iter().map(|&place| weights[place]));
            table.push(self.run(inputs, &experts, &weights, backend));
        }
        let rows = (0..choices.len()).map(|place| places.binary_search(&place).map_or(0, |row| row + 1));
        backend.gather(&Tensor::cat(table, 0), rows)
    }
}

impl FeedForward for SparseMoe {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let (choices, mut weights) = self.router.route(backend.download(self.logits.forward(x.clone()))?);
        let outputs = match self.share.is_whole() {
            true => self.run(x.clone(), &choices, &weights, backend),
            false => self.run_own(&x, &choices, &weights, backend),
        };
        if matches!(self.gating, ExpertGating::Weighted(_)) {
            weights.fill(1.0);
        }
        let routed =
            self.share.all_reduce(backend.weighted_sum(outputs, weights, self.router.top_k), backend)?;
        let Some(shared) = &self.shared else { return Ok(routed) };
        let gates = self
            .shared_gate
            .iter()
            .map(|gate| backend.activate(Activation::Sigmoid, gate.forward(x.clone()), None));
        Ok(routed + gates.fold(shared.forward(x.clone(), backend)?, Tensor::mul))
    }

    fn has_experts(&self) -> bool {
        true
    }
}
