//! Presents the audio tower in a GGUF `mmproj` file as transformers would have saved it. The same file may also hold a
//! vision tower, which [`crate::vision::mmproj`] reads.

use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_text::Tokenizer;
use serde_json::{Value, json};

use super::{AudioArchitecture, MultimodalConfig};
use crate::gguf::Keys;
use crate::names::{NameTable, rename};
use crate::{TextArchitecture, settings};

/// How one architecture's audio tower is stored in an `mmproj` file.
pub struct AudioMmprojMapping {
    /// The value of `clip.audio.projector_type`.
    pub projector_type: &'static str,
    /// The `model_type` of the decoder that the tower feeds.
    pub decoder: &'static str,
    /// GGUF's tensor names, each with transformers'. The first match counts.
    pub(crate) tensors: &'static [&'static NameTable],
    /// The tables that the converter adds, and that the tower computes for itself.
    pub(crate) derived_tensors: &'static [&'static str],
    /// Makes the model's config, and then its feature extractor's, from the keys under `clip.audio.`.
    pub(crate) configs: fn(&Keys) -> [Value; 2],
}

/// The audio tower of an `mmproj` file that fits its decoder.
pub(super) struct AudioMmproj {
    pub architecture: &'static AudioArchitecture,
    pub config: MultimodalConfig,
    /// Under transformers' names.
    pub tensors: Tensors,
}

impl AudioMmproj {
    /// Checks that the file's audio tower can feed a decoder of this architecture and hidden size.
    pub fn new(
        file: &Gguf,
        decoder: &TextArchitecture,
        text_hidden_size: &Value,
        tokenizer: Tokenizer,
    ) -> Result<Self> {
        let keys = Keys::new(file, "clip.audio");
        let projector_type = keys
            .read("projector_type", |value| value.as_str())
            .or_else(|| file.metadata.get("clip.projector_type")?.as_str())
            .unwrap_or_default();
        let (architecture, mapping) = AudioArchitecture::all()
            .filter_map(|architecture| Some((architecture, architecture.mmproj.as_ref()?)))
            .find(|(_, mapping)| mapping.projector_type == projector_type)
            .ok_or_else(|| {
                Error::file(&file.path, format!("its projector `{projector_type}` is not supported"))
            })?;
        if mapping.decoder != decoder.name || json!(keys.count("projection_dim")) != *text_hidden_size {
            return Err(Error::file(
                &file.path,
                "it was made for another model; get this model's own mmproj file",
            ));
        }
        let [config, processor] = (mapping.configs)(&keys);
        settings::refuse(keys.unread())?;

        let mut tensors = Tensors::new();
        for (stored_name, tensor) in &file.tensors {
            if !is_audio_tensor(stored_name) || mapping.derived_tensors.contains(&stored_name.as_str()) {
                continue;
            }
            let Some(name) = rename(stored_name, mapping.tensors) else {
                let reason =
                    format!("it is a variant that is not supported: it has a tensor `{stored_name}`");
                return Err(Error::file(&file.path, reason));
            };
            tensors.insert(name, tensor.clone());
        }
        let config = MultimodalConfig { config, processor, max_edge: None, tokenizer };
        Ok(Self { architecture, config, tensors })
    }
}

/// Whether a tensor of an `mmproj` file belongs to the audio tower or to its projector.
pub(super) fn is_audio_tensor(name: &str) -> bool {
    name.starts_with("a.") || name.starts_with("mm.a.")
}
