//! The architectures. Adding one takes a file here and a line in [`REGISTRY`].

pub(crate) mod config;
pub(crate) mod gguf;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;

use serde_json::Value;

use crate::nn::Decoder;
use crate::weights::Weights;
use crate::{Error, Result};

pub(crate) const REGISTRY: &[Architecture] =
    &[llama::ARCHITECTURE, mistral::ARCHITECTURE, qwen2::ARCHITECTURE, qwen3::ARCHITECTURE];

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
pub(crate) type Assemble = Box<dyn FnOnce(&Weights) -> Result<Decoder>>;

impl Architecture {
    pub fn for_config(config: &Value) -> Result<&'static Self> {
        let name = config::architecture_name(config)?;
        Self::find(name, |each| each.name == name || each.class == name)
    }

    pub fn for_gguf(name: &str) -> Result<&'static Self> {
        Self::find(name, |each| each.gguf.name == name)
    }

    fn find(name: &str, matches: impl Fn(&&Self) -> bool) -> Result<&'static Self> {
        REGISTRY.iter().find(matches).ok_or_else(|| Error::UnsupportedArchitecture {
            name: name.into(),
            supported: REGISTRY.iter().map(|each| each.name).collect::<Vec<_>>().join(", "),
        })
    }
}
