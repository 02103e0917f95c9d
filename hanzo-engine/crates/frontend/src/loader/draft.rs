//! Loads the draft model of speculative decoding.

use hanzo_engine_backend::{Backends, with_device_stream};
use hanzo_engine_core::{Error, ModelKind, Result};
use hanzo_engine_layers::weights::IsqBits;
use hanzo_engine_runtime::ModelRunner;
use hanzo_engine_text::Tokenizer;

use super::weights::WindowBlocks;
use super::{ConfiguredModel, ModelFiles};
use crate::config::EngineConfig;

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
