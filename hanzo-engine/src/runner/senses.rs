//! Finds what lets a model see and hear: the towers in its own folder, or an `mmproj` file.

use serde_json::Value;

use super::Options;
use crate::format::gguf::Gguf;
use crate::format::{Checkpoint, Folder, Projectors, Tensors};
use crate::models::Architecture;
use crate::models::config::thinker;
use crate::models::senses::{AssembleTower, Configured, Hearing, Listener, Settings};
use crate::models::vision::projector::Projector;
use crate::models::vision::{self, Cutter};
use crate::text::Markup;
use crate::{Error, ModelKind, Result, Tokenizer, media};

/// How a model's prompts are made of images and recordings.
#[derive(Default)]
pub(crate) struct Senses {
    pub sight: Option<(&'static vision::Architecture, Cutter)>,
    pub hearing: Option<(&'static Markup, Listener)>,
}

/// Towers that have been checked, and whose weights have not been read.
#[derive(Default)]
pub(super) struct Found {
    pub senses: Senses,
    /// For sight, and for hearing.
    pub towers: [Option<AssembleTower>; 2],
    /// Those that are not with the decoder's.
    pub tensors: Tensors,
}

pub(super) struct Search<'a> {
    pub options: &'a Options,
    pub decoder: &'a Architecture,
    pub config: &'a Value,
    pub tokenizer: &'a Tokenizer,
}

impl Senses {
    pub fn markups(&self) -> [Option<&'static Markup>; 2] {
        [
            self.sight.as_ref().map(|(architecture, _)| &architecture.markup),
            self.hearing.as_ref().map(|(markup, _)| *markup),
        ]
    }
}

impl Search<'_> {
    pub fn run(&self, checkpoint: &Checkpoint, projectors: &Projectors) -> Result<Found> {
        match (checkpoint, &self.options.projector) {
            (Checkpoint::Folder(_), Some(_)) => Err(Error::argument("mmproj", "it is only for GGUF models")),
            (Checkpoint::Folder(folder), None) => self.in_folder(folder),
            (Checkpoint::Gguf(_), Some(name)) => self.in_file(projectors.open(name)?),
            (Checkpoint::Gguf(_), None) if self.options.expected == Some(ModelKind::Text) => {
                Ok(Found::default())
            }
            (Checkpoint::Gguf(_), None) => self.among(projectors),
        }
    }

    fn in_folder(&self, folder: &Folder) -> Result<Found> {
        let (config, mut found) = (thinker(&folder.config), Found::default());
        let sight = vision::Architecture::with_tower_in(&config);
        let is_optional = vision::Architecture::for_config(&config).is_some_and(|own| own.is_optional);
        if is_optional && (sight.is_none() || self.options.expected == Some(ModelKind::Text)) {
            return Ok(found);
        }
        let settings = |names: &[&str]| -> Result<_> {
            let (max_edge, tokenizer) = (self.options.max_edge, self.tokenizer.clone());
            Ok(Settings {
                config: config.clone(),
                processor: processor_in(folder, names)?,
                max_edge,
                tokenizer,
            })
        };
        if let Some(architecture) = sight {
            found = self.seeing(architecture, &settings(&["image_processor"])?)?;
        }
        if let Some(Hearing { markup, configure, .. }) = Hearing::for_config(&config) {
            self.check_tokenizer(markup)?;
            let Configured { cut, assemble } = configure(&settings(&SOUND_PROCESSORS)?)?;
            (found.senses.hearing, found.towers[1]) = (Some((markup, cut)), Some(assemble));
        } else if config["model_type"] == "voxtral" {
            return Err(media::lacks_feature("audio", "recordings"));
        }
        Ok(found)
    }

    /// A file that does not fit is an error only if a vision model was asked for.
    fn among(&self, projectors: &Projectors) -> Result<Found> {
        let mut refusal = None;
        for name in projectors.likely() {
            match self.in_file(projectors.open(&name)?) {
                Ok(found) => {
                    self.options.monitor.info(format_args!("images are read with {name}"));
                    return Ok(found);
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
        Ok(Found::default())
    }

    fn in_file(&self, file: Gguf) -> Result<Found> {
        let projector = Projector::new(file, self.decoder, &self.config["hidden_size"])?;
        let settings = projector.settings(self.options.max_edge, self.tokenizer.clone());
        Ok(Found { tensors: projector.tensors()?, ..self.seeing(projector.architecture, &settings)? })
    }

    fn seeing(&self, architecture: &'static vision::Architecture, settings: &Settings) -> Result<Found> {
        if !cfg!(feature = "vision") {
            return Err(media::lacks_feature("vision", "images"));
        }
        self.check_tokenizer(&architecture.markup)?;
        let Configured { cut, assemble } = (architecture.configure)(settings)?;
        let senses = Senses { sight: Some((architecture, cut)), hearing: None };
        Ok(Found { senses, towers: [Some(assemble), None], ..Found::default() })
    }

    fn check_tokenizer(&self, Markup { marker, inline, .. }: &Markup) -> Result<()> {
        match inline.is_some() || self.tokenizer.id(marker).is_some() {
            true => Ok(()),
            false => Err(Error::InvalidModel(format!(
                "its tokenizer lacks `{marker}`, which stands for an image or a sound"
            ))),
        }
    }
}

pub(super) const SOUND_PROCESSORS: [&str; 2] = ["feature_extractor", "audio_processor"];

/// Newer checkpoints keep each of a processor's parts under one of these names, and older ones mix them in one file.
pub(super) fn processor_in(folder: &Folder, names: &[&str]) -> Result<Value> {
    let whole = folder.json("processor_config.json")?;
    names
        .iter()
        .find_map(|name| whole.get(name).filter(|own| own.is_object()))
        .map_or_else(|| folder.json("preprocessor_config.json"), |own| Ok(own.clone()))
}
