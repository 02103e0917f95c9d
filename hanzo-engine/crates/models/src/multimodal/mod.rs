//! What lets a decoder take images and audio. Each modality of a model has two halves:
//!
//! - A processor (transformers' image processor or feature extractor) runs while a request is prepared. It turns one
//!   attachment into [`MultimodalItem`]s, and into the placeholder tokens that stand for them in the prompt.
//! - A [`Tower`] (an encoder and its projector) runs in the engine. It turns one item into the embeddings that replace
//!   those of the item's placeholder tokens.
//!
//! An architecture's `configure` checks its configs and returns both halves, with no weights read yet.
//! [`EncoderSearch`] finds the architectures of a checkpoint and calls it.

mod audio_mmproj;
mod discovery;
pub(crate) mod keys;

pub use audio_mmproj::AudioMmprojMapping;
#[cfg(feature = "audio")]
pub(crate) use discovery::read_feature_extractor_config;
pub use discovery::{EncoderSearch, FoundEncoders, Modality, MultimodalProcessor};
use hanzo_engine_core::multimodal::{MultimodalItem, RgbImage};
use hanzo_engine_core::{Result, TranscriptionRequest};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::Tower;
use hanzo_engine_layers::weights::Weights;
use hanzo_engine_text::{PlaceholderFormat, Tokenizer};
use serde_json::Value;

use self::keys::ProcessorKeys;
use crate::settings::KeySet;

/// Everything that an architecture needs to configure one modality.
#[derive(Clone)]
pub(crate) struct MultimodalConfig {
    /// The whole model's config, in transformers' form.
    pub config: Value,
    /// The config of the image processor, or of the feature extractor.
    pub processor: Value,
    /// The user's limit on an image's longer side, in pixels.
    pub max_edge: Option<usize>,
    pub tokenizer: Tokenizer,
}

/// Resizes and crops images as the model's image processor does in transformers.
pub trait ImageProcessor: Send + Sync {
    /// An image with no pixels gives items with none, which is how tokens are counted without decoding.
    fn process(&self, image: RgbImage) -> Result<ProcessedInput>;
}

/// Turns recordings into spectrograms as the model's feature extractor does in transformers.
pub trait AudioProcessor: Send + Sync {
    /// `samples` are mono, at 16 kHz. `has_images` says whether the same chat has any, since a model may project
    /// audio differently then.
    fn process(&self, samples: &[f32], has_images: bool) -> Result<ProcessedInput>;
}

/// What a processor makes of one image or recording.
pub struct ProcessedInput {
    /// The text that replaces the attachment's marker in the prompt. Each item starts at a placeholder token in it.
    pub replacement: String,
    pub items: Vec<MultimodalItem>,
}

impl ProcessedInput {
    /// Items whose replacement is one placeholder for each of their tokens, with nothing around or between them.
    pub(crate) fn placeholders_only(placeholder: &str, items: Vec<MultimodalItem>) -> Self {
        let num_tokens = items.iter().map(MultimodalItem::num_tokens).sum();
        Self { replacement: placeholder.repeat(num_tokens), items }
    }
}

/// Builds a tower from the checkpoint's weights and the decoder's hidden size.
pub type LoadTower = Box<dyn FnOnce(&Weights, usize) -> Result<Box<dyn Tower>>>;

/// The two halves of a modality whose configs have been checked.
pub(crate) struct ConfiguredModality<Processor: ?Sized> {
    pub processor: Box<Processor>,
    pub load_tower: LoadTower,
}

impl<Processor: ?Sized> ConfiguredModality<Processor> {
    pub fn new<T: Tower + 'static>(
        processor: Box<Processor>,
        load_tower: impl FnOnce(&Weights, usize) -> Result<T> + 'static,
    ) -> Self {
        let load_tower: LoadTower =
            Box::new(|root, text_hidden_size| Ok(Box::new(load_tower(root, text_hidden_size)?)));
        Self { processor, load_tower }
    }
}

/// The registry's entry for an audio encoder that feeds a decoder.
pub struct AudioArchitecture {
    /// The `model_type` in transformers.
    pub name: &'static str,
    /// The `model_type` of the decoder, unless the same model's vision architecture names it.
    pub decoder: Option<&'static str>,
    pub(crate) placeholders: PlaceholderFormat,
    /// `None` if the model was not trained on a prompt that asks for a transcription.
    pub transcription_prompt: Option<TranscriptionPrompt>,
    /// The keys of `config.json` that concern the encoder.
    pub(crate) keys: &'static [&'static KeySet],
    pub(crate) processor_keys: ProcessorKeys,
    /// How to read the tower from a GGUF `mmproj` file. `None` if that is not supported.
    pub mmproj: Option<AudioMmprojMapping>,
    /// Renames a safetensors checkpoint's tensors, before the decoder's architecture does.
    pub(crate) adapt_tensors: fn(Tensors) -> Tensors,
    pub(crate) configure: fn(&MultimodalConfig) -> Result<ConfiguredModality<dyn AudioProcessor>>,
}

/// How a chat model is asked for a transcription, and how it answers.
#[derive(Clone, Copy)]
pub struct TranscriptionPrompt {
    /// Makes the raw prompt, which has one audio marker. It fails if the model cannot honour the request's language or
    /// its `prompt`.
    pub render: fn(&TranscriptionRequest) -> Result<String>,
    pub parse_answer: fn(&str) -> TranscriptionAnswer,
}

/// What a chat model says of one recording.
pub struct TranscriptionAnswer {
    /// The words, with no space around them.
    pub text: String,
    /// The code of the language, if the model names it.
    pub language: Option<&'static str>,
}
