//! The architectures that let a decoder see: how each cuts up an image, and the tower that encodes the tiles.

mod gemma3;
mod idefics3;
mod pixels;
pub(crate) mod projector;
mod qwen;
mod siglip;

use serde_json::Value;

use super::config::architecture_name;
use crate::Result;
use crate::nn::Tower;
use crate::picture::{Picture, Tile};
use crate::weights::Weights;

pub(crate) const REGISTRY: &[Architecture] = &[
    idefics3::IDEFICS3,
    idefics3::SMOLVLM,
    qwen::QWEN2_VL,
    qwen::QWEN2_5_VL,
    qwen::QWEN3_VL,
    qwen::QWEN3_5,
    qwen::QWEN3_5_MOE,
    gemma3::ARCHITECTURE,
];

pub(crate) struct Architecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// The `model_type` of its usual decoder.
    pub decoder: &'static str,
    /// The token that a chat template writes for an image.
    pub marker: &'static str,
    /// The token whose place the tower's rows take.
    pub placeholder: &'static str,
    /// Whether the tokens of a tile all see each other in the decoder.
    pub sees_whole_tiles: bool,
    /// Whether it is as much a text model, and loads as one when that is asked for.
    pub is_optional: bool,
    pub projector: projector::Mapping,
    pub configure: fn(&Settings) -> Result<Configured>,
}

pub(crate) struct Settings {
    /// The whole model's, in transformers' form.
    pub config: Value,
    /// That of its image processor.
    pub processor: Value,
    /// The user's limit on an image's longer side.
    pub max_edge: Option<usize>,
}

pub(crate) struct Configured {
    pub cut: Cutter,
    pub assemble: AssembleTower,
}

/// Resizes an image as the model's processor does.
pub(crate) type Cutter = Box<dyn Fn(Picture) -> Result<Cut> + Send + Sync>;
/// Is given the weights and the width of the decoder.
pub(crate) type AssembleTower = Box<dyn FnOnce(&Weights, usize) -> Result<Box<dyn Tower>>>;

pub(crate) struct Cut {
    /// Takes the place of the marker. It has a run of placeholders for each tile.
    pub text: String,
    pub tiles: Vec<Tile>,
}

impl Architecture {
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
