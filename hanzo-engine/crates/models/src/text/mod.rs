//! Language models: decoders, which continue text, and encoders, which only read it.

pub(crate) mod bert;
pub(crate) mod deepseek;
pub(crate) mod gemma;
pub(crate) mod gemma3n;
pub(crate) mod glm;
pub(crate) mod gpt_oss;
pub(crate) mod granite;
pub(crate) mod llama;
pub(crate) mod llama4;
pub(crate) mod mistral;
pub(crate) mod mixture;
pub(crate) mod mllama;
pub(crate) mod phi;
pub(crate) mod qwen2;
pub(crate) mod qwen3;
pub(crate) mod qwen3_next;
pub(crate) mod smollm3;
pub(crate) mod starcoder2;

use hanzo_engine_core::Result;
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::LanguageModel;
use hanzo_engine_layers::weights::Weights;
use serde_json::Value;

use crate::{gguf, settings};

/// How to check and build one family of language models.
pub struct TextArchitecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// Its name in the `architectures` of a config that has no `model_type`.
    pub class: &'static str,
    pub capabilities: Capabilities,
    /// What it does with each key of its config.
    pub keys: &'static [&'static settings::KeySet],
    pub gguf: gguf::Mapping,
    /// Checks a config in transformers' form. That comes first, so that no download is wasted.
    pub configure: fn(&Value) -> Result<Assemble>,
    /// Gives a safetensors checkpoint's tensors the names and forms that the shared blocks know.
    pub adapt: fn(Tensors) -> Result<Tensors>,
}

/// What the engine can do with a language model, besides running it.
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

/// Builds a configured model from its weights.
pub type Assemble = Box<dyn FnOnce(&Weights, Task) -> Result<LanguageModel>>;

/// Decides which head a model is given.
#[derive(Clone, Copy)]
pub enum Task {
    Generate,
    Embed,
    Classify { labels: usize },
}
