//! The settings of a mixture of experts, under the names that any architecture gives them.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::{Router, RouterScoring};
use serde::Deserialize;
use serde_json::Value;

use crate::config::{Dimension, parse};

#[derive(Deserialize)]
struct Config {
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

pub(super) struct Mixture {
    pub router: Router,
    /// The width inside an expert.
    pub inner: usize,
}

impl Mixture {
    /// `None` for a model without experts.
    pub fn new(config: &Value) -> Result<Option<Self>> {
        let config: Config = parse(config)?;
        let count = config.num_experts.or(config.num_local_experts).or(config.n_routed_experts);
        let Some(experts) = count.filter(|&count| count > 0).map(|count| count as usize) else {
            return Ok(None);
        };
        let scores = match config.scoring_func.as_deref().unwrap_or("softmax") {
            "softmax" => RouterScoring::Softmax,
            "sigmoid" => RouterScoring::Sigmoid,
            "sparsemixer" => RouterScoring::SparseMixer(config.router_jitter_noise.unwrap_or(0.01)),
            other => {
                return Err(Error::Unsupported(format!(
                    "experts that are scored by `{other}` are not supported"
                )));
            }
        };
        let groups =
            config.n_group.filter(|_| config.topk_method.as_deref() != Some("greedy")).unwrap_or(1).max(1);
        let (kept_groups, chosen) =
            (config.topk_group.unwrap_or(groups).clamp(1, groups), config.num_experts_per_tok.unwrap_or(0));
        if !experts.is_multiple_of(groups) || !(1..=experts / groups * kept_groups).contains(&chosen) {
            return Err(Error::InvalidModel(format!(
                "a token cannot choose {chosen} of {experts} experts, from {kept_groups} of {groups} groups"
            )));
        }
        let inner = config.moe_intermediate_size.or(config.intermediate_size);
        let (normalizes, scale) =
            (config.norm_topk_prob == Some(true), config.routed_scaling_factor.unwrap_or(1.0));
        Ok(Some(Self {
            router: Router {
                experts,
                top_k: chosen,
                scoring: scores,
                bias: Vec::new(),
                groups,
                kept_groups,
                normalizes,
                scale,
            },
            inner: inner
                .ok_or_else(|| Error::InvalidModel("its config has no `moe_intermediate_size`".into()))?
                .0,
        }))
    }
}
