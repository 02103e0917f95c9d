//! A sparse mixture of experts: each token goes through `top_k` of many MLPs, and perhaps through a shared one.
//!
//! The backend's router picks each token's experts, which on a GPU takes no wait for the host.
//! The experts then run as grouped GEMMs, which read each chosen expert once and the others not at all. In a cluster
//! each rank holds some of the experts whole (expert parallelism).

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, GroupIds, LoadedRouter, Routes};
use hanzo_engine_core::Result;
use hanzo_engine_cpu::Activation;

use crate::mlp::gate_up_slices;
use crate::weights::{GroupedLinear, GroupedLinears, Linear, RowSlice, Shard, Weights};
use crate::{FeedForward, GatedMlp, Router};

/// How an expert combines the outputs of its gate and up projections.
#[derive(Clone, Copy)]
pub enum ExpertGating {
    /// `activation(gate) × up`.
    Plain(Activation),
    /// `quick_gelu(min(gate, limit)) × (clamp(up, -limit, limit) + 1)`.
    Clamped { limit: f32 },
    /// `activation(min(gate, limit)) × clamp(up, -limit, limit)`.
    Limited { activation: Activation, limit: f32 },
    /// As `Plain`, but the routing weight multiplies the expert's input and not its output.
    WeightedInput(Activation),
    /// `relu(up)²`. The experts have no gate projection.
    SquaredRelu,
}

/// The first layers of the experts.
enum GateUpProj {
    Gated(GroupedLinears<2>),
    Ungated(GroupedLinear),
}

impl GateUpProj {
    /// Returns the outputs of the gate and up projections. An expert with no gate is gated by its up projection.
    fn forward(&self, x: Tensor<2>, experts: &GroupIds) -> [Tensor<2>; 2] {
        match self {
            Self::Gated(gate_up_proj) => gate_up_proj.forward(x, experts),
            Self::Ungated(up_proj) => {
                let [up] = up_proj.forward(x, experts);
                [up.clone(), up]
            }
        }
    }
}

/// Takes the hidden states to a narrower space in which the routed experts work, and their weighted sum back.
struct LatentProjections {
    size: usize,
    down: Linear,
    up: Linear,
}

impl LatentProjections {
    /// Returns `None` if the checkpoint has none.
    fn load(weights: &Weights, hidden_size: usize) -> Result<Option<Self>> {
        if !weights.has("fc1_latent_proj.weight") {
            return Ok(None);
        }
        let size = weights.rows_of("fc1_latent_proj.weight")?;
        let down = weights.linear("fc1_latent_proj", hidden_size, size)?;
        let up = weights.linear("fc2_latent_proj", size, hidden_size)?;
        Ok(Some(Self { size, down, up }))
    }
}

pub struct SparseMoe {
    /// Gives the router's logits.
    router_proj: Linear,
    router: Router,
    loaded_router: Box<dyn LoadedRouter>,
    /// The experts that this rank holds.
    shard: Shard,
    latent: Option<LatentProjections>,
    gate_up_proj: GateUpProj,
    gating: ExpertGating,
    down_proj: GroupedLinear,
    shared_expert: Option<Box<dyn FeedForward>>,
    /// The sigmoid of its output multiplies the shared expert's.
    shared_expert_gate: Option<Linear>,
}

impl SparseMoe {
    /// The router's bias, the latent projections and the shared expert's gate are used if the checkpoint has them.
    pub fn load(
        weights: &Weights,
        hidden_size: usize,
        intermediate_size: usize,
        mut router: Router,
        gating: ExpertGating,
        shared_expert: Option<GatedMlp>,
    ) -> Result<Self> {
        const ROUTER_BIAS: &str = "gate.e_score_correction_bias";
        if weights.has(ROUTER_BIAS) {
            router.selection_bias = weights.values(ROUTER_BIAS, &[router.num_experts])?;
        }
        let shard = weights.shard_groups(router.num_experts);
        let router_proj = weights.linear("gate", hidden_size, router.num_experts)?;

        let latent = LatentProjections::load(weights, hidden_size)?;
        let expert_size = latent.as_ref().map_or(hidden_size, |latent| latent.size);

        let experts = weights.at("experts");
        let gate_up_proj = if matches!(gating, ExpertGating::SquaredRelu) {
            let up = RowSlice::whole("up_proj", intermediate_size);
            GateUpProj::Ungated(experts.grouped_linears(&shard, expert_size, [up])?)
        } else {
            let gate_up = gate_up_slices(&experts, intermediate_size);
            GateUpProj::Gated(experts.grouped_linears(&shard, expert_size, gate_up)?)
        };
        let down_proj = experts.grouped_linears(
            &shard,
            intermediate_size,
            [RowSlice::whole("down_proj", expert_size)],
        )?;

        let mut shared_expert_gate = None;
        if weights.has("shared_expert_gate.weight") {
            shared_expert_gate = Some(weights.linear("shared_expert_gate", hidden_size, 1)?);
        }
        Ok(Self {
            router_proj,
            loaded_router: weights.backend().load_router(&router),
            router,
            shard,
            latent,
            gate_up_proj,
            gating,
            down_proj,
            shared_expert: shared_expert.map(|expert| Box::new(expert) as _),
            shared_expert_gate,
        })
    }

    /// Sets a shared expert that is not a gated MLP.
    pub fn with_shared_expert(self, expert: Box<dyn FeedForward>) -> Self {
        Self { shared_expert: Some(expert), ..self }
    }

    /// Sets a factor for each expert's routing weights. `weights` is what the layer was loaded from.
    pub fn with_expert_scales(self, weights: &Weights, expert_scales: Vec<f32>) -> Self {
        let router = Router { expert_scales, ..self.router };
        Self { loaded_router: weights.backend().load_router(&router), router, ..self }
    }

    /// Returns a row for each route. Each row of `x` is the input of an equal number of consecutive routes.
    fn run_experts(&self, x: Tensor<2>, routes: &Routes, backend: &dyn Backend) -> Tensor<2> {
        let [gate, up] = self.gate_up_proj.forward(x, &routes.experts);
        let activated = match self.gating {
            ExpertGating::Plain(activation) => backend.activate(activation, gate, Some(up)),
            ExpertGating::SquaredRelu => backend.activate(Activation::Relu, gate, Some(up)),
            ExpertGating::WeightedInput(activation) => {
                // The projections are linear, so weighting their outputs is weighting their input.
                let weights = routes.weights.clone();
                backend.activate(activation, gate * weights.clone(), Some(up * weights))
            }
            ExpertGating::Limited { activation, limit } => {
                backend.activate(activation, gate.clamp_max(limit), Some(up.clamp(-limit, limit)))
            }
            ExpertGating::Clamped { limit } => {
                let gate = gate.clamp_max(limit);
                let up = up.clamp(-limit, limit) + 1.0;
                backend.activate(Activation::QuickGelu, gate, Some(up))
            }
        };
        let [outputs] = self.down_proj.forward(activated, &routes.experts);
        outputs
    }

    /// Returns a row for each route, which is zero if another rank holds the route's expert.
    fn run_local_experts(&self, x: &Tensor<2>, routes: &Routes, backend: &dyn Backend) -> Tensor<2> {
        let [_, hidden_size] = x.dims();
        let local_experts = &self.shard.range;
        let mut local_ids = Vec::new();
        let mut local_routes = Vec::new();
        // Each route's row among the outputs, where row 0 is the zeros and the local routes' outputs follow.
        let mut output_rows = vec![0; routes.experts.count()];
        for (route, &expert) in routes.experts.to_host().iter().enumerate() {
            if local_experts.contains(&(expert as usize)) {
                local_ids.push(expert - local_experts.start as u32);
                local_routes.push(route);
                output_rows[route] = local_routes.len();
            }
        }

        let mut outputs = vec![backend.upload(vec![0.0; hidden_size], hidden_size)];
        if !local_routes.is_empty() {
            let inputs = backend.gather(x, local_routes.iter().map(|route| route / self.router.top_k));
            let weights = backend.gather(&routes.weights, local_routes.into_iter());
            outputs.push(self.run_experts(
                inputs,
                &Routes { experts: GroupIds::OnHost(local_ids), weights },
                backend,
            ));
        }
        backend.gather(&Tensor::cat(outputs, 0), output_rows.into_iter())
    }

    /// The weighted sum of each token's routed experts, over all ranks.
    fn mix_experts(&self, mut x: Tensor<2>, mut routes: Routes, backend: &dyn Backend) -> Result<Tensor<2>> {
        if let Some(latent) = &self.latent {
            x = latent.down.forward(x);
        }
        let outputs = if self.shard.is_whole() {
            self.run_experts(x, &routes, backend)
        } else {
            self.run_local_experts(&x, &routes, backend)
        };
        if matches!(self.gating, ExpertGating::WeightedInput(_)) {
            routes.weights = routes.weights.ones_like();
        }
        let mixed = self
            .shard
            .all_reduce(backend.weighted_sum(outputs, routes.weights, self.router.top_k), backend)?;
        Ok(match &self.latent {
            Some(latent) => latent.up.forward(mixed),
            None => mixed,
        })
    }

    /// The routed experts' output, for a model whose router reads other values than its experts do.
    pub fn forward_routed_by(
        &self,
        router_input: Tensor<2>,
        x: Tensor<2>,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        let routes = self.loaded_router.route(self.router_proj.forward(router_input), backend)?;
        self.mix_experts(x, routes, backend)
    }

    pub fn router(&self) -> &Router {
        &self.router
    }

    /// With `experts`, which has a row of `top_k` ids for each token, the router does not choose, and only weights those.
    pub(crate) fn forward_with_experts(
        &self,
        x: Tensor<2>,
        experts: Option<Tensor<2>>,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        let router_logits = self.router_proj.forward(x.clone());
        let routes = match experts {
            Some(experts) => self.loaded_router.route_to(experts, router_logits, backend)?,
            None => self.loaded_router.route(router_logits, backend)?,
        };
        let routed = self.mix_experts(x.clone(), routes, backend)?;

        let Some(shared_expert) = &self.shared_expert else { return Ok(routed) };
        let mut shared = shared_expert.forward(x.clone(), backend)?;
        if let Some(gate) = &self.shared_expert_gate {
            shared = shared * backend.activate(Activation::Sigmoid, gate.forward(x), None);
        }
        Ok(routed + shared)
    }
}

impl FeedForward for SparseMoe {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        self.forward_with_experts(x, None, backend)
    }

    fn has_experts(&self) -> bool {
        true
    }
}
