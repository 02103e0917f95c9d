//! The architectures that let a decoder take images. See [`crate::multimodal`] for how they are run.
//!
//! Each architecture's file reads in one order: its registry entry and config keys, `configure`, its image processor,
//! and its tower. The other files are parts that several share.

mod clip;
pub(crate) mod gemma3;
pub(crate) mod gemma3n;
pub(crate) mod gemma4;
pub(crate) mod glm4v;
pub(crate) mod idefics2;
pub(crate) mod idefics3;
mod image_processing;
pub(crate) mod keys;
pub(crate) mod kimi;
pub(crate) mod lfm2_vl;
pub(crate) mod llama4;
pub(crate) mod llava;
pub(crate) mod minicpm;
pub(crate) mod mistral3;
pub(crate) mod mllama;
pub(crate) mod mmproj;
mod mobilenet;
pub(crate) mod muse_glimmer;
mod native_resolution;
pub(crate) mod phi3;
pub(crate) mod phi4;
pub(crate) mod qwen;
mod siglip;
mod siglip2;
mod tiling;
mod vit;

use hanzo_engine_core::Result;
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::adapter::LoraWeights;
use hanzo_engine_text::PlaceholderFormat;
use serde_json::Value;

use self::mmproj::MmprojMapping;
use crate::multimodal::keys::ProcessorKeys;
use crate::multimodal::{ConfiguredModality, ImageProcessor, MultimodalConfig};
use crate::settings::KeySet;

type Configured = ConfiguredModality<dyn ImageProcessor>;

/// The registry's entry for an image encoder that feeds a decoder.
pub struct VisionArchitecture {
    /// The `model_type` in transformers.
    pub name: &'static str,
    /// The `model_type` of the decoder, if the config does not name one.
    pub decoder: &'static str,
    pub(crate) placeholders: PlaceholderFormat,
    pub image_attention: ImageAttention,
    /// Whether the model is also used for text alone, and loads without its towers when that is asked for.
    pub is_optional: bool,
    /// The keys of `config.json` that concern the encoder.
    pub(crate) keys: &'static [&'static KeySet],
    pub(crate) processor_keys: ProcessorKeys,
    /// How to read the tower from a GGUF `mmproj` file. `None` if that is not supported.
    pub mmproj: Option<MmprojMapping>,
    /// Renames tensors, before the decoder's architecture does, and drops those of parts that are not run.
    pub adapt_tensors: fn(Tensors) -> Tensors,
    /// LoRAs that come with the weights, if the model needs them to read images and audio.
    pub builtin_adapters: Option<BuiltinAdapters>,
    pub(crate) configure: fn(&MultimodalConfig) -> Result<Configured>,
}

/// How the decoder attends to an image.
#[derive(Clone, Copy, PartialEq)]
pub enum ImageAttention {
    /// An image's tokens are masked as text is.
    Causal,
    /// The tokens of one item all attend to each other.
    Bidirectional,
    /// The image is one token of the prompt, and cross-attention layers read its encoding.
    CrossAttention,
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

impl VisionArchitecture {
    /// An entry with the usual value of every other field, for use with `..`.
    const fn new(
        name: &'static str,
        decoder: &'static str,
        placeholders: PlaceholderFormat,
        configure: fn(&MultimodalConfig) -> Result<Configured>,
    ) -> Self {
        Self {
            name,
            decoder,
            placeholders,
            image_attention: ImageAttention::Causal,
            is_optional: false,
            keys: &[],
            processor_keys: ProcessorKeys { class_prefixes: &[], keys: &KeySet::NONE },
            mmproj: None,
            adapt_tensors: std::convert::identity,
            builtin_adapters: None,
            configure,
        }
    }

    /// Like [`Self::for_config`], but `None` for a checkpoint that was saved without its optional tower.
    pub fn for_config_with_tower(config: &Value) -> Option<&'static Self> {
        Self::for_config(config).filter(|entry| !entry.is_optional || config["vision_config"].is_object())
    }

    /// The `model_type` of the decoder. Some configs name it after the whole model, and some not at all.
    pub(crate) fn decoder_model_type<'a>(&self, config: &'a Value) -> &'a str {
        config["text_config"]["model_type"]
            .as_str()
            .filter(|name| !name.starts_with(self.name))
            .unwrap_or(self.decoder)
    }
}
