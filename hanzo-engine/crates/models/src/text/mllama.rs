//! The decoder of Llama 3.2 Vision: Llama, with further layers that look at images and are otherwise skipped.

use burn::tensor::Tensor;
use hanzo_engine_core::Result;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{
    CrossAttention, CrossAttentionInput, DecoderLayer, FeedForward, ForwardContext, Mixer, Norm,
};
use serde_json::json;

use super::llama;
use super::llama::{Llama, Variation};
use crate::config::with_defaults;
use crate::settings::KeySet;
use crate::{Capabilities, TextArchitecture, gguf};

/// How many sets of images keep their keys and values, besides those that a step uses.
const IDLE_MEMORIES: usize = 2;

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "mllama_text_model",
    class: "MllamaForCausalLM",
    capabilities: Capabilities { is_standalone: false, is_shardable: false, ..Capabilities::DECODER },
    keys: &[&llama::KEYS, &KEYS],
    gguf: gguf::Mapping::decoder(&[]),
    configure: |config| {
        let defaults = json!({"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131_072});
        let llama = Llama::new(&with_defaults(config, defaults))?
            .with(Variation { spare_embeddings: 8, ..Variation::default() });
        Ok(llama.assemble_from(|llama, weights, _| match weights.at("cross_attn").exists() {
            true => {
                let mixer = Box::new(Looking::load(llama, &weights.without_adapters())?);
                Ok(DecoderLayer { mixer_norm: None, mixer, feed_forward: None })
            }
            false => {
                llama.layer(weights, Box::new(llama.attention(weights, false)?), llama.feed_forward(weights)?)
            }
        }))
    },
    ..llama::ARCHITECTURE
};

const KEYS: KeySet = KeySet { harmless: "cross_attention_layers", ..KeySet::NONE };

struct Looking {
    norms: [Norm; 2],
    attention: CrossAttention,
    feed_forward: Box<dyn FeedForward>,
    gates: [f32; 2],
}

impl Looking {
    fn load(llama: &Llama, weights: &Weights) -> Result<Self> {
        let (width, dim) = (llama.width(), llama.heads.head_dim);
        let norm = |name, len| llama.norm(&weights.at(name), len);
        let mut attention = CrossAttention::load(&weights.at("cross_attn"), [width; 2], llama.heads)?;
        attention.qk_norms = Some([norm("cross_attn.q_norm", dim)?, norm("cross_attn.k_norm", dim)?]);
        Ok(Self {
            norms: [norm("input_layernorm", width)?, norm("post_attention_layernorm", width)?],
            attention,
            feed_forward: llama.feed_forward(weights)?,
            gates: [
                weights.scalar("cross_attn_attn_gate")?.tanh(),
                weights.scalar("cross_attn_mlp_gate")?.tanh(),
            ],
        })
    }
}

impl Mixer for Looking {
    fn state_kind(&self) -> CacheSpec {
        CacheSpec::CrossAttention
    }

    fn forward(&self, x: Tensor<2>, layer: usize, pass: &mut ForwardContext) -> Result<Tensor<2>> {
        let ([tokens, width], backend, memories) =
            (x.dims(), pass.backend, pass.cache.cross_attention_kv(layer));
        let mut changes = backend.upload(vec![0.0; tokens * width], width);
        for CrossAttentionInput { rows, digest, features, is_before_first_image: is_ahead } in
            &pass.cross_attention_inputs
        {
            let memory = match memories.iter().position(|(known, _)| known == digest) {
                Some(index) => memories.remove(index).1,
                None => self
                    .attention
                    .compute_kv(Tensor::cat(features.clone(), 0).to_device(&backend.device()), backend)?,
            };
            let own = x.clone().narrow(0, rows.start, rows.len());
            let looking = self.norms[0].forward(own.clone(), backend);
            let mut change =
                self.attention.forward(looking, std::slice::from_ref(&memory), backend) * self.gates[0];
            if !is_ahead {
                let fed = self
                    .feed_forward
                    .forward(self.norms[1].forward(own + change.clone(), backend), backend)?;
                change = change + fed * self.gates[1];
            }
            changes = changes.slice_assign([rows.clone(), 0..width], change);
            memories.push((*digest, memory));
        }
        memories.drain(..memories.len().saturating_sub(pass.cross_attention_inputs.len() + IDLE_MEMORIES));
        Ok(changes)
    }
}
