//! Finds what lets a model see: the tower in its own folder, or an `mmproj` file.

use serde_json::Value;

use super::Options;
use crate::format::gguf::Gguf;
use crate::format::{Checkpoint, Folder, Projectors, Tensors};
use crate::models::Architecture;
use crate::models::vision::projector::Projector;
use crate::models::vision::{self, AssembleTower, Configured, Cutter, Settings};
use crate::{Error, ModelKind, Result, Tokenizer, media};

/// How a vision model's prompts are made.
pub(crate) struct Sight {
    pub architecture: &'static vision::Architecture,
    pub cut: Cutter,
}

/// A tower that has been checked, and whose weights have not been read.
pub(super) struct Found {
    pub sight: Sight,
    pub assemble: AssembleTower,
    /// `None` if they are with the decoder's.
    pub tensors: Option<Tensors>,
}

pub(super) struct Search<'a> {
    pub options: &'a Options,
    pub decoder: &'a Architecture,
    pub config: &'a Value,
    pub tokenizer: &'a Tokenizer,
}

impl Search<'_> {
    pub fn run(&self, checkpoint: &Checkpoint, projectors: &Projectors) -> Result<Option<Found>> {
        match (checkpoint, &self.options.projector) {
            (Checkpoint::Folder(_), Some(_)) => Err(Error::argument("mmproj", "it is only for GGUF models")),
            (Checkpoint::Folder(folder), None) => self.in_folder(folder),
            (Checkpoint::Gguf(_), Some(name)) => self.in_file(projectors.open(name)?).map(Some),
            (Checkpoint::Gguf(_), None) if self.options.expected == Some(ModelKind::Text) => Ok(None),
            (Checkpoint::Gguf(_), None) => self.among(projectors),
        }
    }

    fn in_folder(&self, folder: &Folder) -> Result<Option<Found>> {
        let Some(architecture) = vision::Architecture::with_tower_in(&folder.config) else { return Ok(None) };
        if architecture.is_optional && self.options.expected == Some(ModelKind::Text) {
            return Ok(None);
        }
        let processor = match folder.json("processor_config.json")?["image_processor"].take() {
            Value::Null => folder.json("preprocessor_config.json")?,
            nested => nested,
        };
        let settings = Settings { config: folder.config.clone(), processor, max_edge: self.options.max_edge };
        self.configure(architecture, &settings, None).map(Some)
    }

    /// A file that does not fit is an error only if a vision model was asked for.
    fn among(&self, projectors: &Projectors) -> Result<Option<Found>> {
        let mut refusal = None;
        for name in projectors.likely() {
            match self.in_file(projectors.open(&name)?) {
                Ok(found) => {
                    self.options.monitor.info(format_args!("images are read with {name}"));
                    return Ok(Some(found));
                }
                Err(error) => _ = refusal.get_or_insert(error),
            }
        }
        match refusal {
            Some(error) if self.options.expected.is_some() || self.options.max_edge.is_some() => {
                return Err(error);
            }
            Some(error) => self.options.monitor.warn(format_args!("the model will read only text: {error}")),
            None => {}
        }
        Ok(None)
    }

    fn in_file(&self, file: Gguf) -> Result<Found> {
        let projector = Projector::new(file, self.decoder, &self.config["hidden_size"])?;
        self.configure(
            projector.architecture,
            &projector.settings(self.options.max_edge),
            Some(projector.tensors()?),
        )
    }

    fn configure(
        &self,
        architecture: &'static vision::Architecture,
        settings: &Settings,
        tensors: Option<Tensors>,
    ) -> Result<Found> {
        if !cfg!(feature = "vision") {
            return Err(media::unsupported());
        }
        if self.tokenizer.id(architecture.marker).is_none() {
            return Err(Error::InvalidModel(format!(
                "its tokenizer lacks `{}`, which stands for an image",
                architecture.marker
            )));
        }
        let Configured { cut, assemble } = (architecture.configure)(settings)?;
        Ok(Found { sight: Sight { architecture, cut }, assemble, tensors })
    }
}
