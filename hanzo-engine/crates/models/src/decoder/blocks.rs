//! Loads the standard blocks of a decoder layer, under transformers' usual names. Each `layer` here is the tensors under
//! `model.layers.{index}`.

use std::sync::Arc;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    Attention, DecoderLayer, FeedForward, GatedMlp, Mixer, Mlp, Norm, Rope, SparseMoe, Sublayer,
};

use super::{DecoderConfig, MlpKind, NormKind};

impl DecoderConfig {
    /// A layer with `input_layernorm` before its mixer, and `post_attention_layernorm` before its feed-forward block.
    pub fn pre_norm_layer(
        &self,
        layer: &Weights,
        mixer: Box<dyn Mixer>,
        feed_forward: Box<dyn FeedForward>,
    ) -> Result<DecoderLayer> {
        Ok(DecoderLayer {
            mixer: Sublayer::pre_norm(self.norm(layer, "input_layernorm")?, mixer),
            feed_forward: Some(Sublayer::pre_norm(
                self.norm(layer, "post_attention_layernorm")?,
                feed_forward,
            )),
        })
    }

    /// A norm of the hidden states.
    pub fn norm(&self, weights: &Weights, name: &str) -> Result<Norm> {
        self.norm_of_size(weights, name, self.hidden_size)
    }

    pub fn norm_of_size(&self, weights: &Weights, name: &str, size: usize) -> Result<Norm> {
        let norm = match self.norm_kind {
            NormKind::Rms => Norm::rms(&weights.at(name), size, self.norm_eps())?,
            NormKind::Layer => Norm::layer(&weights.at(name), size, self.norm_eps())?,
        };
        Ok(norm.offset_by(self.norm_offset))
    }

    /// The norm of each query head and that of each key head.
    pub fn qk_norms(&self, layer: &Weights) -> Result<[Norm; 2]> {
        Ok([
            self.norm_of_size(layer, "self_attn.q_norm", self.heads.head_dim)?,
            self.norm_of_size(layer, "self_attn.k_norm", self.heads.head_dim)?,
        ])
    }

    /// Full attention with the model's rope. Its projections have biases if the checkpoint has them.
    pub fn attention(&self, layer: &Weights) -> Result<Attention> {
        self.attention_with_rope(layer, &self.rope)
    }

    pub fn attention_with_rope(&self, layer: &Weights, rope: &Arc<Rope>) -> Result<Attention> {
        let weights = layer.at("self_attn");
        let [mut q, mut k, v] = self.heads.qkv_slices(&weights);
        if self.interleaved_rope {
            q = q.with_interleaved_rope(self.heads.head_dim, rope.rotary_dim());
            k = k.with_interleaved_rope(self.heads.head_dim, rope.rotary_dim());
        }
        let attention = Attention::load(&weights, self.hidden_size, self.heads, [q, k, v], Arc::clone(rope))?;
        Ok(attention.bidirectional(self.is_bidirectional))
    }

    /// A mixture of experts if the layer has a router, and otherwise a dense MLP.
    pub fn feed_forward(&self, layer: &Weights) -> Result<Box<dyn FeedForward>> {
        let weights = layer.at("mlp");
        let shared_expert = self.shared_expert(&weights)?;
        if weights.has("gate.weight") {
            let moe = self.moe.as_ref().ok_or_else(|| missing_key("num_experts"))?;
            return Ok(Box::new(SparseMoe::load(
                &weights,
                self.hidden_size,
                moe.intermediate_size,
                moe.router.clone(),
                self.expert_gating,
                shared_expert,
            )?));
        }

        let intermediate_size = self.intermediate_size.ok_or_else(|| missing_key("intermediate_size"))?;
        // The dense members of some families store their MLP as a shared expert, with no others.
        if let Some(only_expert) = shared_expert
            && self.moe.is_none()
        {
            return Ok(Box::new(only_expert));
        }
        Ok(match self.mlp_kind {
            MlpKind::Gated => {
                Box::new(GatedMlp::load(&weights, self.hidden_size, intermediate_size, self.activation)?)
            }
            MlpKind::Ungated => {
                let sizes = [self.hidden_size, intermediate_size, self.hidden_size];
                Box::new(Mlp::load(&weights, ["up_proj", "down_proj"], sizes, self.activation)?)
            }
        })
    }

    /// The router and the routed experts under `mlp`, for a model that loads its shared expert itself.
    pub fn routed_experts_only(&self, mlp: &Weights) -> Result<SparseMoe> {
        let moe = self.moe.as_ref().ok_or_else(|| missing_key("num_experts"))?;
        SparseMoe::load(
            mlp,
            self.hidden_size,
            moe.intermediate_size,
            moe.router.clone(),
            self.expert_gating,
            None,
        )
    }

    /// A layer's shared experts are stored as one MLP, whose width is taken from its tensors.
    fn shared_expert(&self, mlp: &Weights) -> Result<Option<GatedMlp>> {
        let weights = mlp.at("shared_experts");
        if !weights.has("down_proj.weight") {
            return Ok(None);
        }
        let intermediate_size = weights.columns_of("down_proj.weight")?;
        GatedMlp::load(&weights, self.hidden_size, intermediate_size, self.activation).map(Some)
    }
}

fn missing_key(key: &str) -> Error {
    Error::InvalidModel(format!("its config has no `{key}`"))
}
