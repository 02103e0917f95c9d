//! The architectures. Adding one takes a file here and a line in [`REGISTRY`], or in that of [`vision`].

#[cfg(feature = "audio")]
pub(crate) mod audio;
mod bert;
pub(crate) mod config;
mod deepseek;
#[cfg(feature = "diffusion")]
pub(crate) mod flux;
mod gemma;
mod gemma3n;
pub(crate) mod gguf;
mod glm;
mod gpt_oss;
mod granite;
mod llama;
mod llama4;
mod mistral;
mod mixture;
mod mllama;
mod names;
mod phi;
mod qwen2;
mod qwen3;
mod qwen3_next;
pub(crate) mod senses;
pub(crate) mod settings;
mod smollm3;
mod starcoder2;
pub(crate) mod vision;

use serde_json::Value;

use crate::format::Tensors;
use crate::nn::Network;
use crate::weights::Weights;
use crate::{Error, Result};

pub(crate) const REGISTRY: &[Architecture] = &[
    llama::ARCHITECTURE,
    mistral::MISTRAL,
    mistral::MIXTRAL,
    qwen2::ARCHITECTURE,
    qwen3::QWEN3,
    qwen3::QWEN3_MOE,
    qwen3_next::QWEN3_NEXT,
    qwen3_next::QWEN3_5,
    qwen3_next::QWEN3_5_MOE,
    gemma::GEMMA,
    gemma::GEMMA2,
    gemma::GEMMA3,
    phi::PHI2,
    phi::PHI3,
    phi::PHI_MOE,
    starcoder2::ARCHITECTURE,
    deepseek::V2,
    deepseek::V3,
    deepseek::V3_2,
    deepseek::KIMI_K2,
    glm::GLM,
    glm::GLM4,
    glm::GLM4_MOE,
    glm::GLM4_MOE_LITE,
    glm::GLM5,
    smollm3::ARCHITECTURE,
    granite::DENSE,
    granite::MOE,
    granite::MOE_SHARED,
    granite::HYBRID,
    gpt_oss::ARCHITECTURE,
    bert::BERT,
    bert::ROBERTA,
    bert::XLM_ROBERTA,
];

/// The decoders that come inside models which see, and are tested through those.
const INNER: &[Architecture] = &[
    gemma3n::ARCHITECTURE,
    llama4::ARCHITECTURE,
    mllama::ARCHITECTURE,
    mistral::MINISTRAL3,
    qwen3::QWEN3_VL_MOE,
];

pub(crate) struct Architecture {
    /// Its `model_type` in transformers.
    pub name: &'static str,
    /// Its name in the `architectures` of a config that has no `model_type`.
    pub class: &'static str,
    /// What it does with each key of its config.
    pub keys: &'static [&'static settings::KeySet],
    pub gguf: gguf::Mapping,
    /// Checks a config in transformers' form. That comes first, so that no download is wasted.
    pub configure: fn(&Value) -> Result<Assemble>,
    /// Gives a safetensors checkpoint's tensors the names and forms that the shared blocks know.
    pub adapt: fn(Tensors) -> Result<Tensors>,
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
            None if config["model_type"] == "voxtral" => "llama",
            None => config::architecture_name(config)?,
        };
        // A fine-tune may have a `model_type` of its own, and keep its parent's class.
        let by_class =
            |error| REGISTRY.iter().find(|each| config["architectures"][0] == each.class).ok_or(error);
        Self::find(name, |each| each.name == name || each.class == name).or_else(by_class)
    }

    pub fn for_gguf(name: &str) -> Result<&'static Self> {
        Self::find(name, |each| each.gguf.names.contains(&name))
    }

    /// Whether its layers use each other's state or an image's, which a cluster's ranks would have to exchange.
    pub fn is_indivisible(&self) -> bool {
        [gemma3n::ARCHITECTURE.name, mllama::ARCHITECTURE.name].contains(&self.name)
    }

    /// Whether it can only read a text, and not continue it.
    pub fn is_encoder(&self) -> bool {
        self.gguf.names == bert::BERT.gguf.names
    }

    fn find(name: &str, matches: impl Fn(&&Self) -> bool) -> Result<&'static Self> {
        REGISTRY.iter().chain(INNER).find(matches).ok_or_else(|| {
            let names =
                REGISTRY.iter().map(|each| each.name).chain(vision::REGISTRY.iter().map(|each| each.name));
            let names = names.chain(["voxtral", "whisper", "dia", "flux"]);
            Error::UnsupportedArchitecture {
                name: name.into(),
                supported: names.collect::<Vec<_>>().join(", "),
            }
        })
    }
}
