//! The settings of a mixture of experts, under each of the names that configs give them.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{Router, RouterScoring};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Dimension, parse};

pub(super) struct MoeConfig {
    pub router: Router,
    /// The width inside a routed expert.
    pub intermediate_size: usize,
}

/// The keys as the file has them.
#[derive(Deserialize)]
struct RawConfig {
    num_experts: Option<u32>,
    num_local_experts: Option<u32>,
    n_routed_experts: Option<u32>,
    num_experts_per_tok: Option<usize>,
    moe_intermediate_size: Option<Dimension>,
    intermediate_size: Option<Dimension>,
    scoring_func: Option<String>,
    router_jitter_noise: Option<f32>,
    topk_method: Option<String>,
    n_group: Option<usize>,
    topk_group: Option<usize>,
    norm_topk_prob: Option<bool>,
    routed_scaling_factor: Option<f32>,
}

impl MoeConfig {
    /// Returns `None` for a model without experts.
    pub fn new(config: &Value) -> Result<Option<Self>> {
        let raw: RawConfig = parse(config)?;
        let num_experts = raw.num_experts.or(raw.num_local_experts).or(raw.n_routed_experts).unwrap_or(0);
        if num_experts == 0 {
            return Ok(None);
        }
        let router = raw.router(num_experts as usize)?;
        let Some(Dimension(intermediate_size)) = raw.moe_intermediate_size.or(raw.intermediate_size) else {
            return Err(Error::InvalidModel("its config has no `moe_intermediate_size`".into()));
        };
        Ok(Some(Self { router, intermediate_size }))
    }
}

impl RawConfig {
    fn router(&self, num_experts: usize) -> Result<Router> {
        let scoring = match self.scoring_func.as_deref().unwrap_or("softmax") {
            "softmax" => RouterScoring::Softmax,
            "sigmoid" => RouterScoring::Sigmoid,
            "sqrtsoftplus" => RouterScoring::SqrtSoftplus,
            "sparsemixer" => RouterScoring::SparseMixer { jitter: self.router_jitter_noise.unwrap_or(0.01) },
            other => {
                return Err(Error::Unsupported(format!(
                    "experts that are scored by `{other}` are not supported"
                )));
            }
        };
        let ignores_groups = self.topk_method.as_deref() == Some("greedy");
        let num_groups = if ignores_groups { 1 } else { self.n_group.unwrap_or(1).max(1) };
        let top_k_groups = self.topk_group.unwrap_or(num_groups).clamp(1, num_groups);
        let top_k = self.num_experts_per_tok.unwrap_or(0);
        let candidates = num_experts / num_groups * top_k_groups;
        if !num_experts.is_multiple_of(num_groups) || !(1..=candidates).contains(&top_k) {
            return Err(Error::InvalidModel(format!(
                "a token cannot choose {top_k} of {num_experts} experts, from {top_k_groups} of {num_groups} groups"
            )));
        }
        Ok(Router {
            num_experts,
            top_k,
            scoring,
            selection_bias: Vec::new(),
            num_groups,
            top_k_groups,
            renormalize: self.norm_topk_prob == Some(true),
            scale: self.routed_scaling_factor.unwrap_or(1.0),
            expert_scales: Vec::new(),
        })
    }
}
