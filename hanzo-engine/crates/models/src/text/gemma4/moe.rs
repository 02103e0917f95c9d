//! The feed-forward block of Gemma 4's mixture: a dense MLP and routed experts, each between norms of its own.

use burn::tensor::Tensor;
use hanzo_engine_backend::Backend;
use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{FeedForward, GatedMlp, Norm, SparseMoe};

use super::config::Gemma4Config;

/// It reads the residual stream as it is.
pub(super) struct MlpWithExperts {
    mlp_input_norm: Norm,
    mlp: GatedMlp,
    mlp_output_norm: Norm,
    /// The weights of the RMS norm that the router reads through.
    router_scale: Tensor<1>,
    epsilon: f32,
    experts_input_norm: Norm,
    experts: SparseMoe,
    experts_output_norm: Norm,
}

impl MlpWithExperts {
    pub fn load(config: &Gemma4Config, layer: &Weights, mlp_input_norm: Norm, mlp: GatedMlp) -> Result<Self> {
        const EXPERT_SCALES: &str = "router.per_expert_scale";
        let decoder = &config.decoder;
        let experts = decoder.routed_experts_only(layer)?;
        let num_experts = layer.rows_of("gate.weight")?;
        // In a GGUF file, NVFP4 experts have their scales multiplied into their weights.
        let expert_scales = if config.raw.has_folded_expert_scales && !layer.has(EXPERT_SCALES) {
            vec![1.0; num_experts]
        } else {
            layer.values(EXPERT_SCALES, &[num_experts])?
        };
        let hidden_size = decoder.hidden_size;
        Ok(Self {
            mlp_input_norm,
            mlp,
            mlp_output_norm: decoder.norm(layer, "post_feedforward_layernorm_1")?,
            router_scale: layer.vector("router.scale", hidden_size)? / (hidden_size as f32).sqrt(),
            epsilon: decoder.norm_eps(),
            experts_input_norm: decoder.norm(layer, "pre_feedforward_layernorm_2")?,
            experts: experts.with_expert_scales(layer, expert_scales),
            experts_output_norm: decoder.norm(layer, "post_feedforward_layernorm_2")?,
        })
    }
}

impl FeedForward for MlpWithExperts {
    fn forward(&self, x: Tensor<2>, backend: &dyn Backend) -> Result<Tensor<2>> {
        let dense = self.mlp.forward(self.mlp_input_norm.forward(x.clone(), backend), backend)?;

        let router_input = backend.rms_norm(x.clone(), self.router_scale.clone(), self.epsilon);
        let experts_input = self.experts_input_norm.forward(x, backend);
        let routed = self.experts.forward_routed_by(router_input, experts_input, backend)?;

        Ok(self.mlp_output_norm.forward(dense, backend) + self.experts_output_norm.forward(routed, backend))
    }

    fn has_experts(&self) -> bool {
        true
    }
}
