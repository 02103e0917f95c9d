//! The decoder of Gemma 4.
//!
//! Its layers have Gemma 3's four norms around Gemma 3n's attention, and each ends by multiplying the residual stream by
//! a number of its own. Full-attention layers have larger heads than sliding ones. There are three kinds of model:
//!
//! - The dense ones, such as 31B and the 12B of `gemma4_unified`.
//! - The mixture, 26B-A4B, in which each layer has experts beside its MLP (`moe.rs`).
//! - The E-series, E2B and E4B, which have per-layer embeddings and share KV caches (`e_series.rs`).
//!
//! Each has an assistant, which drafts tokens for it (`assistant.rs`).

mod assistant;
mod config;
mod e_series;
mod gguf;
mod moe;

use config::{Family, Gemma4Config};
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{DecoderLayer, FeedForward, GatedMlp, Mixer, Sublayer};
use moe::MlpWithExperts;
use serde_json::Value;

use super::gemma;
use super::gemma3n::{Attention, AttentionConfig};
use crate::decoder::{self, DecoderConfig, DecoderModel};
use crate::names::replace_in_names;
use crate::{Assemble, Capabilities, TextArchitecture};

pub(crate) const GEMMA4: TextArchitecture = TextArchitecture {
    name: "gemma4_text",
    class: "Gemma4ForCausalLM",
    keys: &[&decoder::KEYS, &config::KEYS, &gemma::ROPE_KEYS],
    gguf: gguf::MAPPING,
    adapt_tensors,
    ..TextArchitecture::decoder(|config| configure(config, Family::Gemma4))
};

/// Its GGUF files are those of [`GEMMA4`].
pub(crate) const UNIFIED: TextArchitecture = TextArchitecture {
    name: "gemma4_unified_text",
    class: "Gemma4UnifiedForCausalLM",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    gguf: crate::gguf::Mapping { names: &[], ..gguf::MAPPING },
    configure: |config| configure(config, Family::Unified),
    ..GEMMA4
};

/// Its GGUF name is listed so that such a file is refused with the reason.
pub(crate) const ASSISTANT: TextArchitecture = TextArchitecture {
    name: "gemma4_assistant",
    class: "Gemma4AssistantForCausalLM",
    capabilities: Capabilities { is_standalone: false, ..Capabilities::DECODER },
    gguf: crate::gguf::Mapping::decoder(&["gemma4-assistant"]),
    adapt_tensors: assistant::adapt_tensors,
    configure_draft_head: Some(|config| assistant::configure(config, Family::Gemma4)),
    ..TextArchitecture::decoder(refuse_assistant)
};

pub(crate) const UNIFIED_ASSISTANT: TextArchitecture = TextArchitecture {
    name: "gemma4_unified_assistant",
    class: "Gemma4UnifiedAssistantForCausalLM",
    gguf: crate::gguf::Mapping::decoder(&[]),
    configure_draft_head: Some(|config| assistant::configure(config, Family::Unified)),
    ..ASSISTANT
};

fn refuse_assistant(_config: &Value) -> Result<Assemble> {
    Err(Error::Unsupported(
        "this is a Gemma 4 assistant, which only drafts tokens from another model's hidden states and KV cache. It \
         cannot run alone; load the Gemma 4 that it was made for, with the assistant's safetensors as the draft model"
            .into(),
    ))
}

/// The towers' tensors are renamed here too, so that an adapter's get the same names.
fn adapt_tensors(tensors: Tensors) -> Result<Tensors> {
    let replacements = [
        (".router.proj.", ".gate."),
        // Each projector moves into its tower, so that the two are loaded or left out together.
        ("embed_vision.multimodal_embedder.", "vision_tower."),
        ("embed_vision.", "vision_tower."),
        ("vision_embedder.", "vision_tower."),
        ("embed_audio.", "audio_tower."),
        // A clipped layer's weight moves beside its bounds.
        (".linear.weight", ".weight"),
    ];
    Ok(replace_in_names(tensors, &replacements))
}

fn configure(config: &Value, family: Family) -> Result<Assemble> {
    let config = Gemma4Config::new(config, family)?;
    Ok(Box::new(move |root, task| {
        if root.is_in_cluster() && (config.per_layer_input_size().is_some() || config.shares_kv()) {
            return Err(Error::Unsupported(
                "a Gemma 4 with per-layer embeddings or shared KV caches cannot run in a cluster".into(),
            ));
        }
        match config.per_layer_input_size() {
            Some(input_size) => e_series::load(&config, input_size, root, task),
            None => decoder::assemble(config)(root, task),
        }
    }))
}

impl DecoderModel for Gemma4Config {
    fn decoder(&self) -> &DecoderConfig {
        &self.decoder
    }

    fn layer(&self, weights: &Weights, index: usize) -> Result<DecoderLayer> {
        self.layer_with(weights, index, self.attention(index)?, weights.scalar("layer_scalar")?)
    }
}

impl Gemma4Config {
    /// A layer whose output is multiplied by `scale`.
    fn layer_with(
        &self,
        weights: &Weights,
        index: usize,
        attention: AttentionConfig,
        scale: f32,
    ) -> Result<DecoderLayer> {
        let decoder = &self.decoder;
        let norm = |name| decoder.norm(weights, name);
        let attention: Box<dyn Mixer> =
            Box::new(Attention::load(decoder, &weights.at("self_attn"), attention)?);
        let mixer = Sublayer::pre_norm(norm("input_layernorm")?, attention)
            .with_output_norm(norm("post_attention_layernorm")?);

        let mlp_norm = norm("pre_feedforward_layernorm")?;
        let mlp = GatedMlp::load(
            &weights.at("mlp"),
            decoder.hidden_size,
            self.mlp_size(index),
            decoder.activation,
        )?;
        let mut feed_forward: Sublayer<dyn FeedForward> = if self.raw.enable_moe_block {
            Sublayer::new(Box::new(MlpWithExperts::load(self, weights, mlp_norm, mlp)?))
        } else {
            Sublayer::pre_norm(mlp_norm, Box::new(mlp))
        };
        feed_forward = feed_forward.with_output_norm(norm("post_feedforward_layernorm")?.scaled_by(scale));
        if scale != 1.0 {
            feed_forward = feed_forward.with_residual_scale(scale);
        }
        Ok(DecoderLayer { mixer, feed_forward: Some(feed_forward) })
    }
}
