//! The one list of architectures, and the ways to find one in it.

use std::cmp::Reverse;

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Checkpoint;
use hanzo_engine_media::missing_feature_error;
use serde_json::Value;

use crate::config::architecture_name;
use crate::multimodal::AudioArchitecture;
use crate::pipeline::PipelineArchitecture;
use crate::vision::VisionArchitecture;
use crate::{TextArchitecture, vision};

/// The text models. They are declared here so that adding one touches only its own file and this one.
#[path = "text"]
pub(crate) mod text {
    pub(crate) mod bert;
    pub(crate) mod deepseek;
    pub(crate) mod deepseek_v4;
    pub(crate) mod distilbert;
    pub(crate) mod embedding_gemma2;
    pub(crate) mod gemma;
    pub(crate) mod gemma3n;
    pub(crate) mod gemma4;
    pub(crate) mod glm;
    pub(crate) mod gpt_oss;
    pub(crate) mod granite;
    pub(crate) mod gte;
    pub(crate) mod lfm;
    pub(crate) mod llama;
    pub(crate) mod llama4;
    pub(crate) mod mimo_v2;
    pub(crate) mod minimax_m2;
    pub(crate) mod mistral;
    pub(crate) mod mistral4;
    pub(crate) mod mllama;
    pub(crate) mod modernbert;
    pub(crate) mod mpnet;
    pub(crate) mod muse_glimmer;
    pub(crate) mod nemotron_h;
    pub(crate) mod nomic_bert;
    pub(crate) mod phi2;
    pub(crate) mod phi3;
    pub(crate) mod qwen2;
    pub(crate) mod qwen3;
    pub(crate) mod qwen3_next;
    pub(crate) mod qwen4;
    pub(crate) mod smollm3;
    pub(crate) mod starcoder2;
}

/// An entry of the registry. A multimodal model has one for each of its encoders, and they name its decoder's.
pub enum Architecture {
    /// A decoder or an encoder of text.
    Text(TextArchitecture),
    /// An image encoder that feeds a decoder.
    Vision(VisionArchitecture),
    /// An audio encoder that feeds a decoder.
    Audio(AudioArchitecture),
    /// A model that runs each request as one job, with no scheduler.
    Pipeline(PipelineArchitecture),
    /// Models that this build lacks, with the Cargo feature that has them.
    NeedsFeature { names: &'static [&'static str], feature: &'static str },
}

/// Every architecture. Where two share a GGUF name or a class, the earlier is taken.
pub static REGISTRY: &[Architecture] = &[
    Architecture::Text(text::llama::ARCHITECTURE),
    Architecture::Text(text::mistral::MISTRAL),
    Architecture::Text(text::mistral::MIXTRAL),
    Architecture::Text(text::qwen2::ARCHITECTURE),
    Architecture::Text(text::qwen3::QWEN3),
    Architecture::Text(text::qwen3::QWEN3_MOE),
    Architecture::Text(text::qwen3_next::QWEN3_NEXT),
    Architecture::Text(text::qwen3_next::QWEN3_5),
    Architecture::Text(text::qwen3_next::QWEN3_5_MOE),
    Architecture::Text(text::qwen4::QWEN4_EXP),
    Architecture::Text(text::qwen4::QWEN4),
    Architecture::Text(text::qwen4::QWEN4_MOE),
    Architecture::Text(text::gemma::GEMMA),
    Architecture::Text(text::gemma::GEMMA2),
    Architecture::Text(text::gemma::GEMMA3),
    Architecture::Text(text::gemma4::GEMMA4),
    Architecture::Text(text::gemma4::UNIFIED),
    Architecture::Text(text::gemma4::ASSISTANT),
    Architecture::Text(text::gemma4::UNIFIED_ASSISTANT),
    Architecture::Text(text::phi2::ARCHITECTURE),
    Architecture::Text(text::phi3::PHI3),
    Architecture::Text(text::phi3::PHI_MOE),
    Architecture::Text(text::starcoder2::ARCHITECTURE),
    Architecture::Text(text::deepseek::V2),
    Architecture::Text(text::deepseek::V3),
    Architecture::Text(text::deepseek::V3_2),
    Architecture::Text(text::deepseek::KIMI_K2),
    Architecture::Text(text::mistral4::ARCHITECTURE),
    Architecture::Text(text::deepseek_v4::ARCHITECTURE),
    Architecture::Text(text::glm::GLM),
    Architecture::Text(text::glm::GLM4),
    Architecture::Text(text::glm::GLM4_MOE),
    Architecture::Text(text::glm::GLM4_MOE_LITE),
    Architecture::Text(text::glm::GLM5),
    Architecture::Text(text::glm::GLM4V),
    Architecture::Text(text::glm::GLM4V_MOE),
    Architecture::Text(text::minimax_m2::ARCHITECTURE),
    Architecture::Text(text::mimo_v2::ARCHITECTURE),
    Architecture::Text(text::smollm3::ARCHITECTURE),
    Architecture::Text(text::granite::DENSE),
    Architecture::Text(text::granite::MOE),
    Architecture::Text(text::granite::MOE_SHARED),
    Architecture::Text(text::granite::HYBRID),
    Architecture::Text(text::nemotron_h::ARCHITECTURE),
    Architecture::Text(text::lfm::LFM2),
    Architecture::Text(text::lfm::LFM2_MOE),
    Architecture::Text(text::lfm::LFM3),
    Architecture::Text(text::gpt_oss::ARCHITECTURE),
    Architecture::Text(text::bert::BERT),
    Architecture::Text(text::bert::ROBERTA),
    Architecture::Text(text::bert::XLM_ROBERTA),
    Architecture::Text(text::distilbert::ARCHITECTURE),
    Architecture::Text(text::mpnet::ARCHITECTURE),
    Architecture::Text(text::nomic_bert::ARCHITECTURE),
    Architecture::Text(text::gte::GTE),
    Architecture::Text(text::gte::NEW),
    Architecture::Text(text::modernbert::ARCHITECTURE),
    Architecture::Text(text::embedding_gemma2::ARCHITECTURE),
    Architecture::Text(text::gemma3n::ARCHITECTURE),
    Architecture::Text(text::llama4::ARCHITECTURE),
    Architecture::Text(text::muse_glimmer::ARCHITECTURE),
    Architecture::Text(text::mllama::ARCHITECTURE),
    Architecture::Text(text::mistral::MINISTRAL3),
    Architecture::Text(text::qwen3::QWEN3_VL_MOE),
    Architecture::Vision(vision::idefics2::ARCHITECTURE),
    Architecture::Vision(vision::idefics3::IDEFICS3),
    Architecture::Vision(vision::idefics3::SMOLVLM),
    Architecture::Vision(vision::lfm2_vl::ARCHITECTURE),
    Architecture::Vision(vision::qwen::QWEN2_VL),
    Architecture::Vision(vision::qwen::QWEN2_5_VL),
    Architecture::Vision(vision::qwen::QWEN3_VL),
    Architecture::Vision(vision::qwen::QWEN3_VL_MOE),
    Architecture::Vision(vision::qwen::QWEN3_OMNI),
    Architecture::Vision(vision::qwen::QWEN3_5),
    Architecture::Vision(vision::qwen::QWEN3_5_MOE),
    Architecture::Vision(vision::qwen::QWEN4_EXP),
    Architecture::Vision(vision::qwen::QWEN4),
    Architecture::Vision(vision::qwen::QWEN4_MOE),
    Architecture::Vision(vision::gemma3::ARCHITECTURE),
    Architecture::Vision(vision::gemma3n::ARCHITECTURE),
    Architecture::Vision(vision::gemma4::GEMMA4),
    Architecture::Vision(vision::gemma4::UNIFIED),
    Architecture::Vision(vision::llama4::ARCHITECTURE),
    Architecture::Vision(vision::muse_glimmer::ARCHITECTURE),
    Architecture::Vision(vision::mllama::ARCHITECTURE),
    Architecture::Vision(vision::mistral3::ARCHITECTURE),
    Architecture::Vision(vision::kimi::ARCHITECTURE),
    Architecture::Vision(vision::llava::LLAVA),
    Architecture::Vision(vision::llava::LLAVA_NEXT),
    Architecture::Vision(vision::glm4v::GLM4V),
    Architecture::Vision(vision::glm4v::GLM4V_MOE),
    Architecture::Vision(vision::phi3::ARCHITECTURE),
    Architecture::Vision(vision::phi4::CONVERTED),
    Architecture::Vision(vision::phi4::ORIGINAL),
    Architecture::Vision(vision::minicpm::ARCHITECTURE),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::voxtral::ARCHITECTURE),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::gemma3n::ARCHITECTURE),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::gemma4::GEMMA4),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::gemma4::UNIFIED),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::phi4::CONVERTED),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::phi4::ORIGINAL),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::qwen3_omni::ARCHITECTURE),
    #[cfg(feature = "audio")]
    Architecture::Audio(crate::audio::qwen3_asr::ARCHITECTURE),
    #[cfg(feature = "audio")]
    Architecture::Pipeline(crate::audio::whisper::ARCHITECTURE),
    #[cfg(feature = "audio")]
    Architecture::Pipeline(crate::audio::parakeet::CTC),
    #[cfg(feature = "audio")]
    Architecture::Pipeline(crate::audio::parakeet::RNNT),
    #[cfg(feature = "audio")]
    Architecture::Pipeline(crate::audio::parakeet::TDT),
    #[cfg(feature = "audio")]
    Architecture::Pipeline(crate::audio::dia::ARCHITECTURE),
    #[cfg(not(feature = "audio"))]
    Architecture::NeedsFeature { names: &["voxtral", "whisper", "dia"], feature: "audio" },
    #[cfg(not(feature = "audio"))]
    Architecture::NeedsFeature {
        names: &["qwen3_asr", "parakeet_ctc", "parakeet_rnnt", "parakeet_tdt"],
        feature: "audio",
    },
    #[cfg(feature = "diffusion")]
    Architecture::Pipeline(crate::diffusion::flux::ARCHITECTURE),
    #[cfg(not(feature = "diffusion"))]
    Architecture::NeedsFeature { names: &["flux", "FluxPipeline"], feature: "diffusion" },
];

impl Architecture {
    /// The entry's `model_type`. It is `None` for a decoder that is published only inside another model, and for a
    /// model that this build lacks.
    pub fn published_name(&self) -> Option<&'static str> {
        match self {
            Self::Text(text) => text.capabilities.is_standalone.then_some(text.name),
            Self::Vision(vision) => Some(vision.name),
            Self::Audio(audio) => Some(audio.name),
            Self::Pipeline(pipeline) => Some(pipeline.name),
            Self::NeedsFeature { .. } => None,
        }
    }
}

/// The names of all the models that this build can load, each once.
pub fn supported_names() -> Vec<&'static str> {
    let mut names = Vec::new();
    for name in REGISTRY.iter().filter_map(Architecture::published_name) {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// The error for a model that no entry can load. It names the Cargo feature that has the model, if there is one.
fn unsupported(name: &str) -> Error {
    for entry in REGISTRY {
        if let Architecture::NeedsFeature { names, feature } = entry
            && names.contains(&name)
        {
            return missing_feature_error(feature, &format!("`{name}` models"));
        }
    }
    let supported = supported_names();
    let nearest = nearest_name(&name.to_lowercase(), &supported);
    Error::unsupported_architecture(name, nearest, supported.join(", "))
}

/// A name starts with its family, so the longest shared start counts first, and then the fewest edits.
fn nearest_name<'a>(name: &str, known_names: &[&'a str]) -> &'a str {
    const SHORTEST_FAMILY: usize = 3;
    let distance = |known: &&str| {
        let shared_len = name.bytes().zip(known.bytes()).take_while(|(a, b)| a == b).count();
        let family_len = if shared_len >= SHORTEST_FAMILY { shared_len } else { 0 };
        (Reverse(family_len), strsim::levenshtein(name, known))
    };
    known_names.iter().copied().min_by_key(distance).unwrap_or_default()
}

/// Fails unless some entry can load a GGUF file with this `general.architecture`.
pub fn check_gguf_architecture(name: &str) -> Result<()> {
    let is_pipeline = |entry: &Architecture| matches!(entry, Architecture::Pipeline(pipeline) if pipeline.is_named(name, true));
    if REGISTRY.iter().any(is_pipeline) {
        return Ok(());
    }
    TextArchitecture::for_gguf(name).map(drop)
}

impl TextArchitecture {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        REGISTRY.iter().filter_map(|entry| match entry {
            Architecture::Text(text) => Some(text),
            _ => None,
        })
    }

    /// The architecture of a language model, or of a multimodal model's decoder.
    pub fn for_config(config: &Value) -> Result<&'static Self> {
        let audio_decoder = AudioArchitecture::for_config(config).and_then(|audio| audio.decoder);
        let name = match (VisionArchitecture::for_config(config), audio_decoder) {
            (Some(vision), _) => vision.decoder_model_type(config),
            (None, Some(decoder)) => decoder,
            (None, None) => architecture_name(config)?,
        };
        // A fine-tune may have a `model_type` of its own, and keep its parent's class.
        let has_class =
            |text: &&Self| text.capabilities.is_standalone && config["architectures"][0] == text.class;
        Self::all()
            .find(|text| text.name == name || text.class == name)
            .or_else(|| Self::all().find(has_class))
            .ok_or_else(|| unsupported(name))
    }

    /// The architecture that a GGUF file's `general.architecture` names.
    pub fn for_gguf(name: &str) -> Result<&'static Self> {
        Self::all().find(|text| text.gguf.names.contains(&name)).ok_or_else(|| unsupported(name))
    }
}

impl VisionArchitecture {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        REGISTRY.iter().filter_map(|entry| match entry {
            Architecture::Vision(vision) => Some(vision),
            _ => None,
        })
    }

    pub fn for_config(config: &Value) -> Option<&'static Self> {
        let name = architecture_name(config).ok()?;
        Self::all().find(|vision| vision.name == name)
    }
}

impl AudioArchitecture {
    pub fn all() -> impl Iterator<Item = &'static Self> {
        REGISTRY.iter().filter_map(|entry| match entry {
            Architecture::Audio(audio) => Some(audio),
            _ => None,
        })
    }

    /// Returns `None` for a checkpoint that was saved without its optional tower, too.
    pub fn for_config(config: &Value) -> Option<&'static Self> {
        let is_optional = VisionArchitecture::for_config(config).is_some_and(|vision| vision.is_optional);
        if is_optional && !config["audio_config"].is_object() {
            return None;
        }
        REGISTRY.iter().find_map(|entry| match entry {
            Architecture::Audio(audio) if config["model_type"] == audio.name => Some(audio),
            _ => None,
        })
    }
}

impl PipelineArchitecture {
    /// Returns `None` for a text model, and for a model that is not known.
    pub fn for_checkpoint(checkpoint: &Checkpoint) -> Result<Option<&'static Self>> {
        let name = match checkpoint {
            Checkpoint::Folder(folder) => {
                folder.config["model_type"].as_str().or(folder.config["_class_name"].as_str())
            }
            Checkpoint::Gguf(file) => file.architecture().ok(),
        };
        let Some(name) = name else { return Ok(None) };
        let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
        for entry in REGISTRY {
            match entry {
                Architecture::Pipeline(pipeline) if pipeline.is_named(name, is_gguf) => {
                    return Ok(Some(pipeline));
                }
                Architecture::NeedsFeature { names, .. } if names.contains(&name) => {
                    return Err(unsupported(name));
                }
                _ => {}
            }
        }
        Ok(None)
    }
}
