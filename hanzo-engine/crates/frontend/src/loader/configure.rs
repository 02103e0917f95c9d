//! The second stage of loading: reads and checks all of a language model but its weights' values.

use std::path::Path;

use hanzo_engine_core::batch::AdapterRef;
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_cpu::DType;
use hanzo_engine_formats::adapter::XLoraWeights;
use hanzo_engine_formats::{Checkpoint, ModelFingerprint, Tensors, imatrix};
use hanzo_engine_layers::weights::lora::{AdapterFiles, merge_lora};
use hanzo_engine_layers::weights::{self, Importance, ModelDType, Precision, WeightBytes};
use hanzo_engine_models::adapters::AdapterReader;
use hanzo_engine_models::checkpoint::{architecture_of, config_of, mtp_tensors_of, tensors_of};
use hanzo_engine_models::multimodal::{EncoderSearch, FoundEncoders, MultimodalProcessor};
use hanzo_engine_models::pipeline::PipelineArchitecture;
use hanzo_engine_models::pooling::PoolerConfig;
use hanzo_engine_models::vision::{BuiltinAdapters, VisionArchitecture};
use hanzo_engine_models::{TextArchitecture, settings};
use hanzo_engine_text::checkpoint::TextConfig;
use serde_json::Value;

use super::weights::Recipe;
use super::{ModelFiles, ModelInfo, disk_cache, draft};
use crate::config::{DEFAULT_ADAPTER, EngineConfig};

/// A language model whose files are here and have been checked, and whose weights have not been read.
pub(super) struct ConfiguredModel {
    pub architecture: &'static TextArchitecture,
    /// The model's `config.json`, or what a GGUF file's metadata comes to.
    pub model_config: Value,
    pub recipe: Recipe,
    pub tensors: Tensors,
    /// Those of its MTP head. There are none unless it has one that is to draft tokens.
    pub mtp_tensors: Tensors,
    pub precision: Precision,
    /// The adapters that are kept apart from the weights, by name.
    pub adapters: Vec<(String, AdapterFiles)>,
    pub xlora: Option<XLoraWeights>,
    /// Stands for its weights, and with a disk prefix cache for all else that the cache depends on.
    pub fingerprint: ModelFingerprint,
    /// Whether the inputs of BF16 weights may be rounded to BF16.
    pub may_round_to_bf16: bool,
    pub setup: ModelSetup,
}

/// What the caller's side needs of a language model, to turn requests into work for its engine.
pub(crate) struct ModelSetup {
    pub text: TextConfig,
    pub multimodal: MultimodalProcessor,
    /// `None` if the model generates.
    pub pooler: Option<PoolerConfig>,
    pub info: ModelInfo,
    pub adapter_reader: AdapterReader,
    pub builtin_adapters: Option<BuiltinAdapters>,
    /// The adapters that were loaded with it, by name. It is empty until the weights are loaded.
    pub adapters: Vec<(String, AdapterRef)>,
}

impl ConfiguredModel {
    pub fn new(ModelFiles { checkpoint, projectors }: &ModelFiles, config: &EngineConfig) -> Result<Self> {
        let EngineConfig { source, quantization, reporter, .. } = config;
        let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
        check_is_language_model(checkpoint)?;

        // The configs and the tokenizer come first, so that a model that cannot run wastes no download.
        let model_config = config_of(checkpoint)?;
        let architecture = architecture_of(checkpoint)?;
        if !architecture.capabilities.is_shardable
            && (config.devices.cluster.is_some() || config.adapters.xlora.is_some())
        {
            return Err(Error::Unsupported(format!(
                "`{}` cannot run in a cluster or with an X-LoRA",
                architecture.name
            )));
        }
        let assemble = (architecture.configure)(&model_config)?;
        match settings::check(checkpoint, &model_config, architecture) {
            // A UQFF file's settings are checked when it is written, and one from before that check must still open.
            Err(error) if checkpoint.uqff_tensors().is_some() => reporter.warn(format_args!("{error}")),
            checked => checked?,
        }
        // A language model that reranks can also generate, for a caller that asks for that.
        let must_generate = source.expected_kind.is_some_and(ModelKind::generates);
        let pooler = PoolerConfig::detect(checkpoint, &model_config, architecture)?
            .filter(|pooler| !must_generate || pooler.answer_tokens.is_none());
        if pooler.as_ref().is_some_and(|pooler| pooler.lacks_pooler) {
            reporter.warn(format_args!(
                "this file has no pooler, which llama.cpp's converter drops, so its scores are llama.cpp's and not the \
                 original model's; use the model's safetensors for those"
            ));
        }
        let tokenizer_model = open_tokenizer_model(config)?;
        let text_checkpoint = tokenizer_model.as_ref().unwrap_or(checkpoint);
        let mut text = TextConfig::load(text_checkpoint, &model_config, source.text_overrides(), reporter)?;
        let search = EncoderSearch {
            expected: source.expected_kind,
            mmproj: source.mmproj.as_deref(),
            max_edge: source.max_edge,
            reporter,
            decoder: architecture,
            config: &model_config,
            tokenizer: &text.tokenizer,
        };
        let FoundEncoders {
            processor: multimodal,
            towers: [image_encoder, audio_encoder],
            tensors: encoder_tensors,
        } = if pooler.is_none() { search.run(checkpoint, projectors)? } else { FoundEncoders::default() };
        text.chat.probe_modalities(multimodal.placeholder_formats());
        let kind = kind_of(pooler.as_ref(), multimodal.image.is_some(), multimodal.audio.is_some());
        config.validate_for(kind, is_gguf)?;

        let mut tensors = tensors_of(checkpoint, quantization.dequantizes())?;
        if let (Checkpoint::Folder(folder), Some(pooler), None) =
            (checkpoint, &pooler, checkpoint.uqff_tensors())
        {
            tensors.extend(pooler.dense_tensors(folder)?);
        }
        tensors.extend(encoder_tensors);
        let num_layers =
            model_config["num_hidden_layers"].as_u64().map_or(usize::MAX, |layers| layers as usize);
        let has_encoders = image_encoder.is_some() || audio_encoder.is_some();
        let mut mtp_tensors = Tensors::new();
        if pooler.is_none() && draft::wants_mtp_head(config) {
            match mtp_tensors_of(checkpoint, &tensors, num_layers) {
                Ok(found) => mtp_tensors = found,
                Err(error) => draft::warn_of_unusable_head(config, &error),
            }
        }
        tensors.retain(|name, _| weights::is_used(name, num_layers, has_encoders));
        let info = ModelInfo::new(checkpoint, &model_config, Some(&tensors), Some(kind))?;
        let adapter_reader = AdapterReader::new(
            checkpoint,
            &model_config,
            &source.locator,
            quantization.dequantizes(),
            reporter,
        )?;

        let mut model = Self {
            architecture,
            recipe: Recipe { assemble, image_encoder, audio_encoder },
            precision: Precision::new(quantization.dtype, quantization.isq, &tensors),
            tensors,
            mtp_tensors,
            adapters: Vec::new(),
            xlora: None,
            fingerprint: ModelFingerprint::default(),
            may_round_to_bf16: false,
            setup: ModelSetup {
                text,
                multimodal,
                pooler,
                info,
                adapter_reader,
                builtin_adapters: VisionArchitecture::for_config(&model_config)
                    .and_then(|vision| vision.builtin_adapters),
                adapters: Vec::new(),
            },
            model_config,
        };
        model.fingerprint.add_tensors(model.tensors.values());
        model.merge_loras(config, kind)?;
        if let Some(answer_tokens) =
            model.setup.pooler.as_ref().and_then(|pooler| pooler.answer_tokens.as_ref())
        {
            answer_tokens.replace_lm_head(&mut model.tensors, &model.setup.text.tokenizer)?;
        }
        model.open_adapters(config, kind)?;
        model.choose_precision(config, is_gguf)?;
        if config.cache.disk_folder.is_some() {
            if let Some(xlora) = &model.xlora {
                model.fingerprint.add_xlora(xlora);
            }
            disk_cache::add_settings(
                &mut model.fingerprint,
                &model.model_config,
                &model.tensors,
                &model.precision,
                config,
            )?;
        }
        Ok(model)
    }

    fn merge_loras(&mut self, config: &EngineConfig, kind: ModelKind) -> Result<()> {
        // A model that does not generate has no requests that could choose an adapter, so its `lora` is merged too.
        let only_lora = config.adapters.lora.iter().filter(|_| !kind.generates());
        for source in config.adapters.merged_loras.iter().chain(only_lora) {
            let lora = self.setup.adapter_reader.open_lora(source, &config.reporter)?;
            self.fingerprint.add_lora(&lora);
            merge_lora(&mut self.tensors, lora, config.quantization.dequantizes())?;
        }
        Ok(())
    }

    fn open_adapters(&mut self, config: &EngineConfig, kind: ModelKind) -> Result<()> {
        if let Some(builtin) = self.setup.builtin_adapters {
            for (name, lora) in (builtin.find)(&self.model_config, &self.tensors) {
                self.adapters.push((name.into(), AdapterFiles::Lora(lora)));
            }
        }
        if !self.adapters.is_empty() && config.devices.cluster.is_some() {
            return Err(Error::Unsupported("a model with LoRAs of its own cannot run in a cluster".into()));
        }
        let reader = &self.setup.adapter_reader;
        if let Some(source) = config.adapters.lora.as_ref().filter(|_| kind.generates()) {
            self.adapters.push((DEFAULT_ADAPTER.into(), reader.open(source, Some(&config.reporter))?));
        }
        for (name, source) in &config.adapters.named {
            self.adapters.push((name.clone(), reader.open(source, Some(&config.reporter))?));
        }
        if let Some(source) = &config.adapters.xlora {
            self.xlora = Some(reader.open_xlora(source, &config.reporter)?);
        }
        Ok(())
    }

    /// This comes after the merges, which can change the types of tensors.
    fn choose_precision(&mut self, config: &EngineConfig, is_gguf: bool) -> Result<()> {
        let quantization = &config.quantization;
        quantization.topology.check(&self.tensors)?;
        self.precision = Precision::new(quantization.dtype, quantization.isq, &self.tensors);
        self.precision.topology = quantization.topology.clone();
        self.precision.importance = match &quantization.imatrix {
            Some(path) => read_importance(path, self.architecture, is_gguf)?,
            None => quantization.importance.clone(),
        };
        // GGUF files are made for llama.cpp, which rounds too.
        let has_bf16 = self.tensors.values().any(|tensor| matches!(tensor.dtype, Ok(DType::BF16)));
        self.may_round_to_bf16 = quantization.dtype == ModelDType::BF16 || is_gguf && has_bf16;
        Ok(())
    }

    pub fn weight_bytes(&self) -> WeightBytes {
        self.precision.weight_bytes(&self.tensors)
    }
}

fn check_is_language_model(checkpoint: &Checkpoint) -> Result<()> {
    if let Checkpoint::Gguf(file) = checkpoint {
        if file.metadata.contains_key("adapter.type") {
            return Err(Error::file(
                &file.path,
                "it is an adapter; give its base model, and this with `--lora`",
            ));
        }
        if file.tensors.is_empty() {
            return Err(Error::file(&file.path, "it holds only a vocabulary, and no weights to run"));
        }
    }
    match PipelineArchitecture::for_checkpoint(checkpoint)? {
        Some(pipeline) => Err(pipeline.kind.cannot("be shared, written to a file or run by steps")),
        None => Ok(()),
    }
}

/// Reads llama.cpp's importance matrix, under the model's own names.
fn read_importance(path: &Path, architecture: &TextArchitecture, is_gguf: bool) -> Result<Importance> {
    // GGUF has the columns of these in another order, and latent expansions in another shape.
    let differs_in_gguf = |name: &str| name.contains(".linear_attn.out_proj.") || name.contains("_b_proj.");
    let matrices = imatrix::read(path)?
        .into_iter()
        .filter_map(|(name, squares)| Some((architecture.gguf.transformers_name(&name)?, squares)))
        .filter(|(name, _)| is_gguf || !differs_in_gguf(name));
    let importance = Importance::new(matrices);
    if importance.is_empty() {
        return Err(Error::file(path, "it names none of this model's matrices"));
    }
    Ok(importance)
}

pub(super) fn kind_of(pooler: Option<&PoolerConfig>, takes_images: bool, takes_audio: bool) -> ModelKind {
    match pooler {
        Some(pooler) => pooler.kind(),
        None if takes_images => ModelKind::Vision,
        None if takes_audio => ModelKind::Audio,
        None => ModelKind::Text,
    }
}

/// The other model that the tokenizer and the chat template are to come from, if the user named one.
pub(super) fn open_tokenizer_model(config: &EngineConfig) -> Result<Option<Checkpoint>> {
    let Some(model_id) = &config.source.tok_model_id else { return Ok(None) };
    config.source.locator.for_model(model_id).open(&config.reporter).map(Some)
}
