//! The architectures. Adding one takes a file here and a line in [`REGISTRY`], or in that of [`vision`].

mod bert;
pub(crate) mod config;
mod gemma3;
pub(crate) mod gguf;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
pub(crate) mod vision;

use serde_json::Value;

use crate::nn::Network;
use crate::weights::Weights;
use crate::{Error, Result};

pub(crate) const REGISTRY: &[Architecture] = &[
    llama::ARCHITECTURE,
    mistral::ARCHITECTURE,
    qwen2::ARCHITECTURE,
    qwen3::ARCHITECTURE,
    gemma3::ARCHITECTURE,
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
];

pub(crate) struct Architecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// Its name in the `architectures` of a config that has no `model_type`.
    pub class: &'static str,
    pub gguf: gguf::Mapping,
    /// Checks a config in transformers' form. That comes first, so that no download is wasted.
    pub configure: fn(&Value) -> Result<Assemble>,
}

/// Builds a configured model from its weights.
pub(crate) type Assemble = Box<dyn FnOnce(&Weights, Task) -> Result<Network>>;

/// Decides which head a model is given.
#[derive(Clone, Copy)]
pub(crate) enum Task {
    Generate,
    Embed,
    Classify { labels: usize },
}

impl Architecture {
    /// That of the model, or of a vision model's decoder.
    pub fn for_config(config: &Value) -> Result<&'static Self> {
        let name = match vision::Architecture::for_config(config) {
            Some(vision) => vision.decoder_in(config),
            None => config::architecture_name(config)?,
        };
        Self::find(name, |each| each.name == name || each.class == name)
    }

    pub fn for_gguf(name: &str) -> Result<&'static Self> {
        Self::find(name, |each| each.gguf.names.contains(&name))
    }

    /// Whether it can only read a text, and not continue it.
    pub fn is_encoder(&self) -> bool {
        self.gguf.names == bert::BERT.gguf.names
    }

    fn find(name: &str, matches: impl Fn(&&Self) -> bool) -> Result<&'static Self> {
        REGISTRY.iter().find(matches).ok_or_else(|| {
            let names =
                REGISTRY.iter().map(|each| each.name).chain(vision::REGISTRY.iter().map(|each| each.name));
            Error::UnsupportedArchitecture {
                name: name.into(),
                supported: names.collect::<Vec<_>>().join(", "),
            }
        })
    }
}
