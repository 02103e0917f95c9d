//! Loads the drafter of speculative decoding: a draft model, or a draft head.

use hanzo_engine_backend::{Backends, with_device_stream};
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_formats::Tensors;
use hanzo_engine_layers::kv_cache::ModelCache;
use hanzo_engine_layers::weights::{IsqBits, LoadMode, Precision, Weights};
use hanzo_engine_layers::{LanguageModel, LoadDraftHead};
use hanzo_engine_runtime::ModelRunner;
use hanzo_engine_runtime::model_runner::DraftHeadRunner;
use hanzo_engine_text::Tokenizer;

use super::weights::WindowBlocks;
use super::{ConfiguredModel, ModelFiles};
use crate::Speculation;
use crate::config::{EngineConfig, SpeculationConfig};

/// A draft model that has been checked, and whose weights have not been read.
pub(super) struct DraftModel {
    model: ConfiguredModel,
    config: EngineConfig,
}

/// Checks the draft model that `config` names, if any, against the `tokenizer` of the model that it is to serve.
pub(super) fn configure(config: &EngineConfig, tokenizer: &Tokenizer) -> Result<Option<DraftModel>> {
    let Some(model_id) = &config.speculation.draft_model else { return Ok(None) };
    let mut draft_config = EngineConfig { reporter: config.reporter.clone(), ..EngineConfig::default() };
    draft_config.source.locator = config.source.locator.for_model(model_id);
    draft_config.source.expected_kind = Some(ModelKind::Text);
    // Its tokens are only proposals, so it may as well be fast.
    draft_config.quantization.isq = Some(IsqBits::Eight.into());
    draft_config.cache.cache_type = config.cache.cache_type;
    draft_config.speculation = SpeculationConfig::OFF;

    let model = ConfiguredModel::new(&ModelFiles::resolve(&draft_config)?, &draft_config)?;
    if let Some(difference) = vocabulary_difference(tokenizer, &model.setup.text.tokenizer) {
        return Err(Error::argument(
            "draft_model",
            format!("it must have the model's vocabulary, and {difference}"),
        ));
    }
    Ok(Some(DraftModel { model, config: draft_config }))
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

impl DraftModel {
    pub fn weight_bytes(&self) -> u64 {
        self.model.weight_bytes().total()
    }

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
