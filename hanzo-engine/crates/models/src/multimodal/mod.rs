//! What the architectures that let a decoder see or hear have in common.

mod discovery;

pub use discovery::{EncoderSearch, FoundEncoders, MultimodalProcessor};
#[cfg(feature = "audio")]
pub(crate) use discovery::{SOUND_PROCESSORS, processor_in};
use hanzo_engine_core::Result;
use hanzo_engine_core::multimodal::MultimodalItem;
use hanzo_engine_layers::Tower;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_text::{PlaceholderFormat, Tokenizer};
use serde_json::Value;

#[derive(Clone)]
pub struct MultimodalConfig {
    /// The whole model's, in transformers' form.
    pub config: Value,
    /// That of its image processor, or of its feature extractor.
    pub processor: Value,
    /// The user's limit on an image's longer side.
    pub max_edge: Option<usize>,
    pub tokenizer: Tokenizer,
}

pub struct ConfiguredModality<Cutter> {
    pub processor: Cutter,
    pub load_tower: LoadTower,
}

/// Is given the weights and the width of the decoder.
pub type LoadTower = Box<dyn FnOnce(&Weights, usize) -> Result<Box<dyn Tower>>>;

/// Cuts up a sound, as the model's processor does. It is also told whether the chat has images.
pub type AudioProcessor = Box<dyn Fn(&[f32], bool) -> Result<ProcessedInput> + Send + Sync>;

pub struct ProcessedInput {
    /// Takes the place of the marker. Each tile starts at a placeholder.
    pub replacement: String,
    pub items: Vec<MultimodalItem>,
}

/// An architecture that lets a decoder hear.
pub struct AudioArchitecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// The `model_type` of its decoder, unless an image encoder of the same model names that.
    pub decoder: Option<&'static str>,
    pub markup: PlaceholderFormat,
    /// The raw prompt that has a recording written down, in any given language, if the model was trained on one.
    pub transcription_prompt: Option<fn(Option<&str>) -> String>,
    pub configure: fn(&MultimodalConfig) -> Result<ConfiguredModality<AudioProcessor>>,
}

impl ProcessedInput {
    /// Tiles with nothing around or between them.
    pub(super) fn placeholders_only(markup: &PlaceholderFormat, tiles: Vec<MultimodalItem>) -> Self {
        Self {
            replacement: markup.placeholder.repeat(tiles.iter().map(MultimodalItem::num_tokens).sum()),
            items: tiles,
        }
    }
}
