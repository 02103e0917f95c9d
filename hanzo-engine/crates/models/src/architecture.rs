//! The registry's entry for a text model: a decoder, which continues text, or an encoder, which only reads it.

use hanzo_engine_core::Result;
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_layers::{LanguageModel, LoadDraftHead};
use serde_json::Value;

use crate::settings::KeySet;
use crate::{decoder, gguf};

/// How to recognize, check and build one family of text models.
pub struct TextArchitecture {
    /// The `model_type` in its configs.
    pub name: &'static str,
    /// The class in its configs' `architectures`, for those whose `model_type` is missing or unknown.
    pub class: &'static str,
    pub capabilities: Capabilities,
    /// The config keys that it reads, ignores or refuses.
    pub(crate) keys: &'static [&'static KeySet],
    pub gguf: gguf::Mapping,
    /// Checks a config in transformers' form. It runs before the weights are fetched, so that no download is wasted.
    pub configure: fn(&Value) -> Result<Assemble>,
    /// Gives a safetensors checkpoint's tensors the names and layouts that the shared layers expect.
    pub(crate) adapt_tensors: fn(Tensors) -> Result<Tensors>,
    /// The values that a multimodal model's `text_config` may leave out, because they are the defaults of this class.
    pub(crate) text_config_defaults: Option<fn() -> Value>,
    /// Where its checkpoints have an MTP head, if the engine can draft tokens with it.
    pub(crate) mtp_head: Option<decoder::MtpLocation>,
    /// For a checkpoint that is only another model's draft head, this takes the place of `configure`.
    pub configure_draft_head: Option<fn(&Value) -> Result<LoadDraftHead>>,
}

impl TextArchitecture {
    /// The base of a decoder's entry, which must add at least its `name` and `class`.
    pub(crate) const fn decoder(configure: fn(&Value) -> Result<Assemble>) -> Self {
        Self {
            name: "",
            class: "",
            capabilities: Capabilities::DECODER,
            keys: &[&decoder::KEYS],
            gguf: gguf::Mapping::decoder(&[]),
            configure,
            adapt_tensors: decoder::adapt_tensors,
            text_config_defaults: None,
            mtp_head: None,
            configure_draft_head: None,
        }
    }
}

/// What the engine can do with a text model, besides running it.
#[derive(Clone, Copy)]
pub struct Capabilities {
    /// Whether it can only read a text, and not continue it.
    pub is_encoder: bool,
    /// Whether it is published by itself, and not only as the decoder of a multimodal model.
    pub is_standalone: bool,
    /// Whether it runs in a cluster and under an X-LoRA. It does not if its layers use each other's cache or an image's.
    pub is_shardable: bool,
    /// Whether its safetensors can be written as a GGUF file.
    pub exports_gguf: bool,
}

impl Capabilities {
    pub(crate) const DECODER: Self =
        Self { is_encoder: false, is_standalone: true, is_shardable: true, exports_gguf: false };
    pub(crate) const ENCODER: Self = Self { is_encoder: true, ..Self::DECODER };
}

/// Builds a model, whose config has been checked, from its weights.
pub type Assemble = Box<dyn FnOnce(&Weights, Task) -> Result<LanguageModel>>;

/// Decides which head a model is given.
#[derive(Clone, Copy)]
pub enum Task {
    Generate,
    Embed,
    Classify { labels: usize },
}
