//! The architectures that let a decoder see: how each cuts up an image, and the tower that encodes the tiles.

mod canvas;
mod clip;
pub(crate) mod gemma3;
pub(crate) mod gemma3n;
pub(crate) mod idefics2;
pub(crate) mod idefics3;
pub(crate) mod keys;
pub(crate) mod llama4;
pub(crate) mod llava;
pub(crate) mod minicpm;
pub(crate) mod mistral3;
pub(crate) mod mllama;
mod mobilenet;
pub(crate) mod phi3;
pub(crate) mod phi4;
mod pixels;
pub mod projector;
pub(crate) mod qwen;
mod siglip;

use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::RgbImage;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::LoraWeights;
use hanzo_engine_text::PlaceholderFormat;
use serde_json::Value;

use crate::multimodal::{MultimodalConfig, ProcessedInput};

pub struct VisionArchitecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// The `model_type` of its usual decoder.
    pub decoder: &'static str,
    pub markup: PlaceholderFormat,
    pub image_attention: ImageAttention,
    /// Whether it is as much a text model, and loads as one when that is asked for.
    pub is_optional: bool,
    /// `None` if it is not read from GGUF.
    pub mmproj: Option<projector::MmprojMapping>,
    /// Renames tensors, before the decoder's architecture does, and drops those of parts that are not run.
    pub adapt_tensors: fn(Tensors) -> Tensors,
    /// LoRAs that come with the weights, if the model needs them to read images and sound.
    pub builtin_adapters: Option<BuiltinAdapters>,
    pub configure: fn(&MultimodalConfig) -> Result<Configured>,
}

/// The LoRAs in a model's own checkpoint. A request that names no adapter gets the one for its modality.
#[derive(Clone, Copy)]
pub struct BuiltinAdapters {
    /// The adapter for a request that has an image.
    pub for_images: &'static str,
    /// The adapter for a request that has only recordings.
    pub for_audio: &'static str,
    pub find: FindLoras,
}

/// Picks LoRAs, with their names, out of a config and a checkpoint's tensors.
type FindLoras = fn(&Value, &Tensors) -> Vec<(&'static str, LoraWeights)>;

/// How a decoder's tokens see those of an image.
#[derive(Clone, Copy, PartialEq)]
pub enum ImageAttention {
    /// As they see text.
    Causal,
    /// The tokens of a tile all see each other.
    Bidirectional,
    /// Through cross-attention.
    CrossAttention,
}

/// Resizes an image as the model's processor does.
pub type ImageProcessor = Box<dyn Fn(RgbImage) -> Result<ProcessedInput> + Send + Sync>;
type Configured = crate::multimodal::ConfiguredModality<ImageProcessor>;

impl VisionArchitecture {
    const fn new(
        name: &'static str,
        decoder: &'static str,
        markup: PlaceholderFormat,
        configure: fn(&MultimodalConfig) -> Result<Configured>,
    ) -> Self {
        let adapt = std::convert::identity;
        Self {
            name,
            decoder,
            markup,
            image_attention: ImageAttention::Causal,
            is_optional: false,
            builtin_adapters: None,
            mmproj: None,
            adapt_tensors: adapt,
            configure,
        }
    }

    /// The same, unless the checkpoint was saved without its tower.
    pub fn for_config_with_tower(config: &Value) -> Option<&'static Self> {
        Self::for_config(config).filter(|each| !each.is_optional || config["vision_config"].is_object())
    }

    /// The `model_type` of the decoder. Some configs name it after the whole model, and some not at all.
    pub(crate) fn decoder_model_type<'a>(&self, config: &'a Value) -> &'a str {
        config["text_config"]["model_type"]
            .as_str()
            .filter(|name| !name.starts_with(self.name))
            .unwrap_or(self.decoder)
    }
}
