//! Finds a language model's image and audio encoders: in its own folder, or in the `mmproj` file beside a GGUF file.

use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::gguf::Gguf;
use hanzo_engine_formats::{Checkpoint, ModelFolder, ProjectorFiles, Tensors};
use hanzo_engine_media::missing_feature_error;
use hanzo_engine_text::{PlaceholderFormat, Tokenizer};
use serde_json::Value;

use super::audio_mmproj::{AudioMmproj, is_audio_tensor};
use super::{AudioArchitecture, AudioProcessor, ImageProcessor, LoadTower, MultimodalConfig};
use crate::TextArchitecture;
use crate::config::thinker_config;
use crate::vision::VisionArchitecture;
use crate::vision::mmproj::Mmproj;

/// Indexes of the modalities in [`FoundEncoders::towers`].
const IMAGE: usize = 0;
const AUDIO: usize = 1;

/// A model's processor for each modality that it takes.
#[derive(Default)]
pub struct MultimodalProcessor {
    pub image: Option<Modality<VisionArchitecture, dyn ImageProcessor>>,
    pub audio: Option<Modality<AudioArchitecture, dyn AudioProcessor>>,
}

/// A processor, with the architecture that made it.
pub struct Modality<Architecture: 'static, Processor: ?Sized> {
    pub architecture: &'static Architecture,
    pub processor: Box<Processor>,
}

impl MultimodalProcessor {
    /// The placeholder formats of images and of audio, in that order.
    pub fn placeholder_formats(&self) -> [Option<&'static PlaceholderFormat>; 2] {
        [
            self.image.as_ref().map(|image| &image.architecture.placeholders),
            self.audio.as_ref().map(|audio| &audio.architecture.placeholders),
        ]
    }
}

/// Encoders whose configs have been checked, and whose weights have not been read.
#[derive(Default)]
pub struct FoundEncoders {
    pub processor: MultimodalProcessor,
    /// The image tower and the audio tower, in that order.
    pub towers: [Option<LoadTower>; 2],
    /// The tensors of an `mmproj` file. Empty if the towers' tensors are with the decoder's.
    pub tensors: Tensors,
}

/// What the search for a model's encoders needs to know.
pub struct EncoderSearch<'a> {
    /// The kind of model that the user asked for, if any.
    pub expected: Option<ModelKind>,
    /// The `mmproj` file that the user named, if any.
    pub mmproj: Option<&'a str>,
    pub max_edge: Option<usize>,
    pub reporter: &'a Reporter,
    pub decoder: &'a TextArchitecture,
    /// The decoder's config.
    pub config: &'a Value,
    pub tokenizer: &'a Tokenizer,
}

impl EncoderSearch<'_> {
    pub fn run(&self, checkpoint: &Checkpoint, projectors: &ProjectorFiles) -> Result<FoundEncoders> {
        match (checkpoint, self.mmproj) {
            (Checkpoint::Folder(_), Some(_)) => Err(Error::argument("mmproj", "it is only for GGUF models")),
            (Checkpoint::Folder(folder), None) => self.search_folder(folder),
            (Checkpoint::Gguf(_), Some(name)) => self.open_mmproj(projectors.open(name)?),
            (Checkpoint::Gguf(_), None) if self.wants_only_text() => Ok(FoundEncoders::default()),
            (Checkpoint::Gguf(_), None) => self.search_mmproj_files(projectors),
        }
    }

    fn wants_only_text(&self) -> bool {
        self.expected == Some(ModelKind::Text)
    }

    /// Whether the user asked for something that a model which reads only text would not give.
    fn needs_images(&self) -> bool {
        self.expected.is_some() || self.max_edge.is_some()
    }

    fn search_folder(&self, folder: &ModelFolder) -> Result<FoundEncoders> {
        let config = thinker_config(&folder.config);
        let mut found = FoundEncoders::default();
        let vision = VisionArchitecture::for_config_with_tower(&config);
        let towers_are_optional =
            VisionArchitecture::for_config(&config).is_some_and(|entry| entry.is_optional);
        if towers_are_optional && (vision.is_none() || self.wants_only_text()) {
            return Ok(found);
        }
        // A fine-tune for text may keep the tower, and have a tokenizer without the tokens for images.
        if let Some(architecture) = vision
            && towers_are_optional
            && !self.needs_images()
            && let Err(error) = self.check_marker(&architecture.placeholders)
        {
            self.reporter.warn(format_args!("the model will read only text: {error}"));
            return Ok(found);
        }

        let with_processor = |processor| MultimodalConfig {
            config: config.clone(),
            processor,
            max_edge: self.max_edge,
            tokenizer: self.tokenizer.clone(),
        };
        if let Some(architecture) = vision {
            let processor = read_processor_config(folder, &["image_processor"])?;
            architecture.processor_keys.check_image_processor(&processor)?;
            self.add_vision(&mut found, architecture, &with_processor(processor))?;
        }
        if let Some(architecture) = AudioArchitecture::for_config(&config) {
            let processor = read_feature_extractor_config(folder)?;
            architecture.processor_keys.check_feature_extractor(&processor)?;
            self.add_audio(&mut found, architecture, &with_processor(processor))?;
        }
        Ok(found)
    }

    /// Takes the first candidate that fits the decoder. If none does, that is an error only if the user asked for a
    /// vision model.
    fn search_mmproj_files(&self, projectors: &ProjectorFiles) -> Result<FoundEncoders> {
        let mut first_error = None;
        for name in projectors.candidates() {
            match self.open_mmproj(projectors.open(&name)?) {
                Ok(found) => {
                    self.reporter.info(format_args!("its encoders are read from {name}"));
                    return Ok(found);
                }
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
        if let Some(error) = first_error {
            if self.needs_images() {
                return Err(error);
            }
            self.reporter.warn(format_args!("the model will read only text: {error}"));
        }
        Ok(FoundEncoders::default())
    }

    /// A file may hold an audio tower, a vision tower, or both.
    fn open_mmproj(&self, mut file: Gguf) -> Result<FoundEncoders> {
        let is_on = |key: &str| file.metadata.get(key).and_then(|flag| flag.as_bool()) == Some(true);
        let has_audio = is_on("clip.has_audio_encoder");
        let has_only_audio = has_audio && !is_on("clip.has_vision_encoder");
        let text_hidden_size = &self.config["hidden_size"];
        let mut found = FoundEncoders::default();
        if has_audio && cfg!(feature = "audio") {
            let audio = AudioMmproj::new(&file, self.decoder, text_hidden_size, self.tokenizer.clone())?;
            self.add_audio(&mut found, audio.architecture, &audio.config)?;
            found.tensors = audio.tensors;
        } else if has_only_audio {
            return Err(missing_feature_error("audio", "recordings"));
        }
        if has_only_audio {
            return Ok(found);
        }

        file.tensors.retain(|name, _| !is_audio_tensor(name));
        let mmproj = Mmproj::new(file, self.decoder, text_hidden_size)?;
        let config = mmproj.multimodal_config(self.max_edge, self.tokenizer.clone());
        found.tensors.extend(mmproj.tensors()?);
        self.add_vision(&mut found, mmproj.architecture, &config)?;
        Ok(found)
    }

    fn add_vision(
        &self,
        found: &mut FoundEncoders,
        architecture: &'static VisionArchitecture,
        config: &MultimodalConfig,
    ) -> Result<()> {
        if !cfg!(feature = "vision") {
            return Err(missing_feature_error("vision", "images"));
        }
        self.check_marker(&architecture.placeholders)?;
        let configured = (architecture.configure)(config)?;
        found.processor.image = Some(Modality { architecture, processor: configured.processor });
        found.towers[IMAGE] = Some(configured.load_tower);
        Ok(())
    }

    fn add_audio(
        &self,
        found: &mut FoundEncoders,
        architecture: &'static AudioArchitecture,
        config: &MultimodalConfig,
    ) -> Result<()> {
        self.check_marker(&architecture.placeholders)?;
        let configured = (architecture.configure)(config)?;
        found.processor.audio = Some(Modality { architecture, processor: configured.processor });
        found.towers[AUDIO] = Some(configured.load_tower);
        Ok(())
    }

    /// A marker must be a token, unless it is written into messages as plain text.
    fn check_marker(&self, format: &PlaceholderFormat) -> Result<()> {
        let marker = format.marker;
        if format.inline_suffix.is_none() && self.tokenizer.token_to_id(marker).is_none() {
            return Err(Error::InvalidModel(format!(
                "its tokenizer lacks `{marker}`, which stands for an image or a sound"
            )));
        }
        Ok(())
    }
}

pub(crate) fn read_feature_extractor_config(folder: &ModelFolder) -> Result<Value> {
    read_processor_config(folder, &["feature_extractor", "audio_processor"])
}

/// Newer checkpoints keep each part of a processor in `processor_config.json`, under one of `section_names`. Older ones
/// mix all the parts in `preprocessor_config.json`.
fn read_processor_config(folder: &ModelFolder, section_names: &[&str]) -> Result<Value> {
    let processor = folder.read_json("processor_config.json")?;
    match section_names.iter().map(|&name| &processor[name]).find(|section| section.is_object()) {
        Some(section) => Ok(section.clone()),
        None => folder.read_json("preprocessor_config.json"),
    }
}
