//! The architectures that let a decoder see: how each cuts up an image, and the tower that encodes the tiles.

mod canvas;
mod clip;
mod gemma3;
mod gemma3n;
mod idefics2;
mod idefics3;
pub(super) mod keys;
mod llama4;
mod llava;
mod minicpm;
mod mistral3;
mod mllama;
mod mobilenet;
mod phi3;
pub(crate) mod phi4;
mod pixels;
pub(crate) mod projector;
mod qwen;
mod siglip;

use serde_json::Value;

use super::config::architecture_name;
use super::senses::{Cut, Settings};
use crate::Result;
use crate::format::Tensors;
use crate::picture::Picture;
use crate::text::Markup;

pub(crate) const REGISTRY: &[Architecture] = &[
    idefics2::ARCHITECTURE,
    idefics3::IDEFICS3,
    idefics3::SMOLVLM,
    qwen::QWEN2_VL,
    qwen::QWEN2_5_VL,
    qwen::QWEN3_VL,
    qwen::QWEN3_VL_MOE,
    qwen::QWEN3_OMNI,
    qwen::QWEN3_5,
    qwen::QWEN3_5_MOE,
    gemma3::ARCHITECTURE,
    gemma3n::ARCHITECTURE,
    llama4::ARCHITECTURE,
    mllama::ARCHITECTURE,
    mistral3::ARCHITECTURE,
    llava::LLAVA,
    llava::LLAVA_NEXT,
    phi3::ARCHITECTURE,
    phi4::CONVERTED,
    phi4::ORIGINAL,
    minicpm::ARCHITECTURE,
];

pub(crate) struct Architecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// The `model_type` of its usual decoder.
    pub decoder: &'static str,
    pub markup: Markup,
    pub gaze: Gaze,
    /// Whether it is as much a text model, and loads as one when that is asked for.
    pub is_optional: bool,
    /// `None` if it is not read from GGUF.
    pub projector: Option<projector::Mapping>,
    /// Renames tensors, before the decoder's architecture does, and drops those of parts that are not run.
    pub adapt: fn(Tensors) -> Tensors,
    pub configure: fn(&Settings) -> Result<Configured>,
}

/// How a decoder's tokens see those of an image.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gaze {
    /// As they see text.
    Causal,
    /// The tokens of a tile all see each other.
    WholeTiles,
    /// Through cross-attention.
    Across,
}

/// Resizes an image as the model's processor does.
pub(crate) type Cutter = Box<dyn Fn(Picture) -> Result<Cut> + Send + Sync>;
type Configured = super::senses::Configured<Cutter>;

impl Architecture {
    const fn new(
        name: &'static str,
        decoder: &'static str,
        markup: Markup,
        configure: fn(&Settings) -> Result<Configured>,
    ) -> Self {
        let adapt = std::convert::identity;
        Self {
            name,
            decoder,
            markup,
            gaze: Gaze::Causal,
            is_optional: false,
            projector: None,
            adapt,
            configure,
        }
    }

    pub fn for_config(config: &Value) -> Option<&'static Self> {
        let name = architecture_name(config).ok()?;
        REGISTRY.iter().find(|each| each.name == name)
    }

    /// The same, unless the checkpoint was saved without its tower.
    pub fn with_tower_in(config: &Value) -> Option<&'static Self> {
        Self::for_config(config).filter(|each| !each.is_optional || config["vision_config"].is_object())
    }

    /// The `model_type` of the decoder. Some configs name it after the whole model, and some not at all.
    pub(super) fn decoder_in<'a>(&self, config: &'a Value) -> &'a str {
        config["text_config"]["model_type"]
            .as_str()
            .filter(|name| !name.starts_with(self.name))
            .unwrap_or(self.decoder)
    }
}
