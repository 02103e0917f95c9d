//! What the architectures that let a decoder see or hear have in common.

use serde_json::Value;

use crate::nn::Tower;
use crate::picture::Tile;
use crate::text::Markup;
use crate::weights::Weights;
use crate::{Result, Tokenizer};

#[derive(Clone)]
pub(crate) struct Settings {
    /// The whole model's, in transformers' form.
    pub config: Value,
    /// That of its image processor, or of its feature extractor.
    pub processor: Value,
    /// The user's limit on an image's longer side.
    pub max_edge: Option<usize>,
    pub tokenizer: Tokenizer,
}

pub(crate) struct Configured<Cutter> {
    pub cut: Cutter,
    pub assemble: AssembleTower,
}

/// Is given the weights and the width of the decoder.
pub(crate) type AssembleTower = Box<dyn FnOnce(&Weights, usize) -> Result<Box<dyn Tower>>>;

/// Cuts up a sound, as the model's processor does. It is also told whether the chat has images.
pub(crate) type Listener = Box<dyn Fn(&[f32], bool) -> Result<Cut> + Send + Sync>;

pub(crate) struct Cut {
    /// Takes the place of the marker. Each tile starts at a placeholder.
    pub text: String,
    pub tiles: Vec<Tile>,
}

/// An architecture that lets a decoder hear.
pub(crate) struct Hearing {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    pub markup: Markup,
    pub configure: fn(&Settings) -> Result<Configured<Listener>>,
}

impl Cut {
    /// Tiles with nothing around or between them.
    pub(super) fn plain(markup: &Markup, tiles: Vec<Tile>) -> Self {
        Self { text: markup.placeholder.repeat(tiles.iter().map(Tile::tokens).sum()), tiles }
    }
}

impl Hearing {
    pub fn for_config(config: &Value) -> Option<&'static Self> {
        #[cfg(feature = "audio")]
        use super::audio::REGISTRY;
        #[cfg(not(feature = "audio"))]
        const REGISTRY: &[Hearing] = &[];
        REGISTRY.iter().find(|each| config["model_type"] == each.name)
    }
}
