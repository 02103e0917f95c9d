//! The decoder of Llama 3.2 Vision: Llama, with extra layers that cross-attend to images. Text that comes with no image
//! passes those layers unchanged.

use burn::tensor::Tensor;
use hanzo_engine_backend::{Backend, CrossAttentionKv};
use hanzo_engine_core::Result;
use hanzo_engine_layers::kv_cache::CacheSpec;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{CrossAttention, DecoderLayer, FeedForward, ForwardContext, Mixer, Norm, Sublayer};
use serde_json::{Value, json};

use crate::config::with_defaults;
use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::settings::KeySet;
use crate::{Assemble, Capabilities, TextArchitecture};

pub(crate) const ARCHITECTURE: TextArchitecture = TextArchitecture {
    name: "mllama_text_model",
    class: "MllamaForCausalLM",
    capabilities: Capabilities { is_standalone: false, is_shardable: false, ..Capabilities::DECODER },
    keys: &[&decoder::KEYS, &KEYS],
    ..TextArchitecture::decoder(configure)
};

/// The tensors show which layers have cross-attention.
const KEYS: KeySet = KeySet { harmless: "cross_attention_layers", ..KeySet::NONE };

/// How many sets of images keep their keys and values in a layer's cache, besides those that the batch uses.
const MAX_IDLE_IMAGE_SETS: usize = 2;

struct Mllama {
    decoder: DecoderConfig,
}

fn configure(config: &Value) -> Result<Assemble> {
    let defaults = json!({"rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 131_072});
    let mut decoder = DecoderConfig::new(&with_defaults(config, defaults))?;
    // The image token is among these.
    decoder.extra_embeddings = 8;
    Ok(decoder::assemble(Mllama { decoder }))
}

impl DecoderModel for Mllama {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, _index: usize) -> Result<DecoderLayer> {
        if weights.at("cross_attn").exists() {
            let layer = CrossAttentionLayer::load(&self.decoder, &weights.without_adapters())?;
            return Ok(DecoderLayer { mixer: Sublayer::new(Box::new(layer)), feed_forward: None });
        }
        let attention = self.decoder.attention(weights)?;
        let mlp = self.decoder.feed_forward(weights)?;
        self.decoder.pre_norm_layer(weights, Box::new(attention), mlp)
    }
}

/// A whole layer, with its own norms and MLP, that acts as one mixer, because it applies to only some of a batch's rows.
struct CrossAttentionLayer {
    attention_norm: Norm,
    attention: CrossAttention,
    attention_gate: f32,
    mlp_norm: Norm,
    mlp: Box<dyn FeedForward>,
    mlp_gate: f32,
}

impl CrossAttentionLayer {
    fn load(decoder: &DecoderConfig, weights: &Weights) -> Result<Self> {
        let mut attention =
            CrossAttention::load(&weights.at("cross_attn"), [decoder.hidden_size; 2], decoder.heads)?;
        let head_norm = |name| decoder.norm_of_size(weights, name, decoder.heads.head_dim);
        attention.qk_norms = Some([head_norm("cross_attn.q_norm")?, head_norm("cross_attn.k_norm")?]);
        Ok(Self {
            attention_norm: decoder.norm(weights, "input_layernorm")?,
            attention,
            attention_gate: weights.scalar("cross_attn_attn_gate")?.tanh(),
            mlp_norm: decoder.norm(weights, "post_attention_layernorm")?,
            mlp: decoder.feed_forward(weights)?,
            mlp_gate: weights.scalar("cross_attn_mlp_gate")?.tanh(),
        })
    }

    /// What the layer adds to the hidden states of tokens that attend to the same images.
    fn update(
        &self,
        x: Tensor<2>,
        kv: &CrossAttentionKv,
        is_before_first_image: bool,
        backend: &dyn Backend,
    ) -> Result<Tensor<2>> {
        let normalized = self.attention_norm.forward(x.clone(), backend);
        let attended =
            self.attention.forward(normalized, std::slice::from_ref(kv), backend) * self.attention_gate;
        // For the tokens before the first image, transformers masks the MLP's output and not the attention's.
        if is_before_first_image {
            return Ok(attended);
        }
        let normalized = self.mlp_norm.forward(x + attended.clone(), backend);
        Ok(attended + self.mlp.forward(normalized, backend)? * self.mlp_gate)
    }
}

impl Mixer for CrossAttentionLayer {
    fn forward(&self, x: Tensor<2>, layer: usize, context: &mut ForwardContext) -> Result<Tensor<2>> {
        let backend = context.backend;
        let [_, hidden_size] = x.dims();
        let mut updates = backend.full(x.dims(), 0.0);

        // The cache is ordered from the least to the most recently used.
        let cache = context.cache.cross_attention_kv(layer);
        for input in &context.cross_attention_inputs {
            let kv = match cache.iter().position(|(digest, _)| *digest == input.digest) {
                Some(index) => cache.remove(index).1,
                None => {
                    let features = Tensor::cat(input.features.clone(), 0).to_device(&backend.device());
                    self.attention.compute_kv(features, backend)?
                }
            };
            let rows = x.clone().narrow(0, input.rows.start, input.rows.len());
            let update = self.update(rows, &kv, input.is_before_first_image, backend)?;
            updates = updates.slice_assign([input.rows.clone(), 0..hidden_size], update);
            cache.push((input.digest, kv));
        }
        let evicted = cache.len().saturating_sub(context.cross_attention_inputs.len() + MAX_IDLE_IMAGE_SETS);
        cache.drain(..evicted);
        Ok(updates)
    }

    fn cache_spec(&self) -> CacheSpec {
        CacheSpec::CrossAttention
    }
}
