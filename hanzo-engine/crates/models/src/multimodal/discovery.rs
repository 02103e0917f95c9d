//! Finds what lets a model see and hear: the towers in its own folder, or an `mmproj` file.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{Checkpoint, ModelFolder, ProjectorFiles, Tensors};
use hanzo_engine_media as media;
use hanzo_engine_text::{PlaceholderFormat, Tokenizer};
use serde_json::Value;

use crate::config::thinker_config;
use crate::multimodal::{AudioArchitecture, AudioProcessor, ConfiguredModality, LoadTower, MultimodalConfig};
use crate::vision::ImageProcessor;
use crate::vision::projector::Mmproj;
use crate::{TextArchitecture, vision};

/// How a model's prompts are made of images and recordings.
#[derive(Default)]
pub struct MultimodalProcessor {
    pub image: Option<(&'static vision::VisionArchitecture, ImageProcessor)>,
    pub audio: Option<(&'static AudioArchitecture, AudioProcessor)>,
}

/// Towers that have been checked, and whose weights have not been read.
#[derive(Default)]
pub struct FoundEncoders {
    pub senses: MultimodalProcessor,
    /// For sight, and for hearing.
    pub towers: [Option<LoadTower>; 2],
    /// Those that are not with the decoder's.
    pub tensors: Tensors,
}

pub struct EncoderSearch<'a> {
    /// The kind of model that the user asked for, if any.
    pub expected: Option<ModelKind>,
    /// The `mmproj` file that the user named, if any.
    pub mmproj: Option<&'a str>,
    pub max_edge: Option<usize>,
    pub reporter: &'a Reporter,
    pub decoder: &'a TextArchitecture,
    pub config: &'a Value,
    pub tokenizer: &'a Tokenizer,
}

impl MultimodalProcessor {
    pub fn markups(&self) -> [Option<&'static PlaceholderFormat>; 2] {
        [
            self.image.as_ref().map(|(architecture, _)| &architecture.markup),
            self.audio.as_ref().map(|(architecture, _)| &architecture.markup),
        ]
    }
}

impl EncoderSearch<'_> {
    pub fn run(&self, checkpoint: &Checkpoint, projectors: &ProjectorFiles) -> Result<FoundEncoders> {
        match (checkpoint, self.mmproj) {
            (Checkpoint::Folder(_), Some(_)) => Err(Error::argument("mmproj", "it is only for GGUF models")),
            (Checkpoint::Folder(folder), None) => self.in_folder(folder),
            (Checkpoint::Gguf(_), Some(name)) => self.in_file(projectors.open(name)?),
            (Checkpoint::Gguf(_), None) if self.expected == Some(ModelKind::Text) => {
                Ok(FoundEncoders::default())
            }
            (Checkpoint::Gguf(_), None) => self.among(projectors),
        }
    }

    fn in_folder(&self, folder: &ModelFolder) -> Result<FoundEncoders> {
        let (config, mut found) = (thinker_config(&folder.config), FoundEncoders::default());
        let sight = vision::VisionArchitecture::for_config_with_tower(&config);
        let is_optional = vision::VisionArchitecture::for_config(&config).is_some_and(|own| own.is_optional);
        if is_optional && (sight.is_none() || self.expected == Some(ModelKind::Text)) {
            return Ok(found);
        }
        let settings = |names: &[&str]| -> Result<_> {
            let (max_edge, tokenizer) = (self.max_edge, self.tokenizer.clone());
            Ok(MultimodalConfig {
                config: config.clone(),
                processor: processor_in(folder, names)?,
                max_edge,
                tokenizer,
            })
        };
        if let Some(architecture) = sight {
            found = self.seeing(architecture, &settings(&["image_processor"])?)?;
        }
        if let Some(architecture) = AudioArchitecture::for_config(&config) {
            self.check_tokenizer(&architecture.markup)?;
            let ConfiguredModality { processor: cut, load_tower: assemble } =
                (architecture.configure)(&settings(&SOUND_PROCESSORS)?)?;
            (found.senses.audio, found.towers[1]) = (Some((architecture, cut)), Some(assemble));
        }
        Ok(found)
    }

    /// A file that does not fit is an error only if a vision model was asked for.
    fn among(&self, projectors: &ProjectorFiles) -> Result<FoundEncoders> {
        let mut refusal = None;
        for name in projectors.candidates() {
            match self.in_file(projectors.open(&name)?) {
                Ok(found) => {
                    self.reporter.info(format_args!("images are read with {name}"));
                    return Ok(found);
                }
                Err(error) => _ = refusal.get_or_insert(error),
            }
        }
        match refusal {
            Some(error) if self.expected.is_some() || self.max_edge.is_some() => {
                return Err(error);
            }
            Some(error) => self.reporter.warn(format_args!("the model will read only text: {error}")),
            None => {}
        }
        Ok(FoundEncoders::default())
    }

    fn in_file(&self, file: Gguf) -> Result<FoundEncoders> {
        let projector = Mmproj::new(file, self.decoder, &self.config["hidden_size"])?;
        let settings = projector.multimodal_config(self.max_edge, self.tokenizer.clone());
        Ok(FoundEncoders { tensors: projector.tensors()?, ..self.seeing(projector.architecture, &settings)? })
    }

    fn seeing(
        &self,
        architecture: &'static vision::VisionArchitecture,
        settings: &MultimodalConfig,
    ) -> Result<FoundEncoders> {
        if !cfg!(feature = "vision") {
            return Err(media::missing_feature_error("vision", "images"));
        }
        self.check_tokenizer(&architecture.markup)?;
        let ConfiguredModality { processor: cut, load_tower: assemble } = (architecture.configure)(settings)?;
        let senses = MultimodalProcessor { image: Some((architecture, cut)), audio: None };
        Ok(FoundEncoders { senses, towers: [Some(assemble), None], ..FoundEncoders::default() })
    }

    fn check_tokenizer(
        &self,
        PlaceholderFormat { marker, inline_suffix: inline, .. }: &PlaceholderFormat,
    ) -> Result<()> {
        match inline.is_some() || self.tokenizer.token_to_id(marker).is_some() {
            true => Ok(()),
            false => Err(Error::InvalidModel(format!(
                "its tokenizer lacks `{marker}`, which stands for an image or a sound"
            ))),
        }
    }
}

pub const SOUND_PROCESSORS: [&str; 2] = ["feature_extractor", "audio_processor"];

/// Newer checkpoints keep each of a processor's parts under one of these names, and older ones mix them in one file.
pub fn processor_in(folder: &ModelFolder, names: &[&str]) -> Result<Value> {
    let whole = folder.read_json("processor_config.json")?;
    names
        .iter()
        .find_map(|name| whole.get(name).filter(|own| own.is_object()))
        .map_or_else(|| folder.read_json("preprocessor_config.json"), |own| Ok(own.clone()))
}
