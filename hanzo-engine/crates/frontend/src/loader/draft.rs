//! Loads the drafter of speculative decoding: a draft model, or a draft head.

use hanzo_engine_backend::{Backends, with_device_stream};
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::{Checkpoint, Tensors};
use hanzo_engine_layers::kv_cache::ModelCache;
use hanzo_engine_layers::weights::{IsqBits, LoadMode, ModelDType, Precision, Weights};
use hanzo_engine_layers::{LanguageModel, LoadDraftHead};
use hanzo_engine_models::checkpoint::{architecture_of, config_of, tensors_of};
use hanzo_engine_runtime::ModelRunner;
use hanzo_engine_runtime::model_runner::DraftHeadRunner;
use hanzo_engine_text::Tokenizer;

use super::weights::WindowBlocks;
use super::{ConfiguredModel, ModelFiles};
use crate::Speculation;
use crate::config::{EngineConfig, SpeculationConfig};

/// What the user gave as the draft model. It has been checked, and its weights have not been read.
pub(super) enum Drafter {
    Model(Box<DraftModel>),
    Head(Box<UnloadedHead>),
}

pub(super) struct DraftModel {
    model: ConfiguredModel,
    config: EngineConfig,
}

/// Checks the draft model that `config` names, if any, against the `tokenizer` of the model that it is to serve.
pub(super) fn configure(config: &EngineConfig, tokenizer: &Tokenizer) -> Result<Option<Drafter>> {
    let Some(model_id) = &config.speculation.draft_model else { return Ok(None) };
    let mut draft_config = EngineConfig { reporter: config.reporter.clone(), ..EngineConfig::default() };
    draft_config.source.locator = config.source.locator.for_model(model_id);
    draft_config.source.expected_kind = Some(ModelKind::Text);
    // Its tokens are only proposals, so it may as well be fast.
    draft_config.quantization.isq = Some(IsqBits::Eight.into());
    draft_config.cache.cache_type = config.cache.cache_type;
    draft_config.speculation = SpeculationConfig::OFF;

    let files = ModelFiles::resolve(&draft_config)?;
    if let Some(head) = configure_head(&files.checkpoint, config)? {
        return Ok(Some(Drafter::Head(Box::new(head))));
    }
    let model = ConfiguredModel::new(&files, &draft_config)?;
    if let Some(difference) = vocabulary_difference(tokenizer, &model.setup.text.tokenizer) {
        return Err(Error::argument(
            "draft_model",
            format!("it must have the model's vocabulary, and {difference}"),
        ));
    }
    Ok(Some(Drafter::Model(Box::new(DraftModel { model, config: draft_config }))))
}

/// `None` unless the checkpoint is the safetensors of a draft head, such as Gemma 4's assistant.
fn configure_head(checkpoint: &Checkpoint, config: &EngineConfig) -> Result<Option<UnloadedHead>> {
    let configure =
        architecture_of(checkpoint).ok().and_then(|architecture| architecture.configure_draft_head);
    let (Some(configure), Checkpoint::Folder(_)) = (configure, checkpoint) else { return Ok(None) };
    if config.devices.cluster.is_some() {
        return Err(Error::argument("draft_model", "it reads the model's KV cache, which a cluster divides"));
    }
    let load = configure(&config_of(checkpoint)?)?;
    let tensors = tensors_of(checkpoint, false)?;
    let dtype = config.quantization.dtype;
    let isq = (dtype != ModelDType::F32).then(|| IsqBits::Eight.into());
    Ok(Some(UnloadedHead { load, precision: Precision::new(dtype, isq, &tensors), tensors }))
}

/// Says how two vocabularies differ, if that matters.
fn vocabulary_difference(target: &Tokenizer, draft: &Tokenizer) -> Option<String> {
    let target_size = target.vocab_size();
    let draft_size = draft.vocab_size();
    for token in 0..target_size.min(draft_size) as u32 {
        // Relatives often differ in a few control tokens, which a draft model merely fails to propose.
        let is_control = target.is_control(token) || draft.is_control(token);
        if !is_control && target.token_bytes(token) != draft.token_bytes(token) {
            return Some(format!("their token {token} differs"));
        }
    }
    (target_size.abs_diff(draft_size) > target_size / 100)
        .then(|| format!("they have {target_size} and {draft_size} tokens"))
}

impl Drafter {
    pub fn weight_bytes(&self) -> u64 {
        match self {
            Self::Model(draft) => draft.model.weight_bytes().total(),
            Self::Head(head) => head.precision.weight_bytes(&head.tensors).total(),
        }
    }
}

impl DraftModel {
    /// All of it goes where the target model's head is. It uses the target's block table, so it keeps the blocks that
    /// its sliding windows have left.
    pub fn load(self, target: &Backends) -> Result<ModelRunner> {
        let backends = Backends::single(&target.main, target.uses_gpu);
        let (runner, _) = with_device_stream(target.uses_gpu, || {
            self.model.into_runner(backends, &self.config, WindowBlocks::Kept, None)
        })?;
        Ok(runner)
    }
}

/// Whether a checkpoint's own MTP head is to draft tokens. Only then is it loaded.
pub(super) fn wants_mtp_head(config: &EngineConfig) -> bool {
    let SpeculationConfig { method, draft_model, .. } = &config.speculation;
    *method == Speculation::Auto && draft_model.is_none() && config.devices.cluster.is_none()
}

/// A head changes only the speed, so a model whose head cannot be loaded runs without it.
pub(super) fn warn_of_unusable_head(config: &EngineConfig, error: &Error) {
    config.reporter.warn(format_args!("going on without its MTP head: {error}"));
}

/// A draft head whose weights have not been read.
pub(super) struct UnloadedHead {
    pub load: LoadDraftHead,
    pub tensors: Tensors,
    pub precision: Precision,
}

impl UnloadedHead {
    /// All of it goes where the LM head of `model` is. On a GPU, it must be called inside a [`with_device_stream`].
    pub fn load(
        self,
        model: &LanguageModel,
        target: &Backends,
        config: &EngineConfig,
    ) -> Result<DraftHeadRunner> {
        let Self { load, tensors, precision } = self;
        let backends = Backends::single(&target.main, target.uses_gpu);
        let root = Weights::new(&tensors, &precision, &backends, &config.reporter, LoadMode::Inference);
        let head = load(&root, model)?;
        root.check_all_read()?;
        let cache_type = precision.cache_type(config.cache.cache_type);
        let cache = ModelCache::new(&backends, &head.cache_specs(), cache_type, false);
        Ok(DraftHeadRunner::new(head, cache))
    }
}
