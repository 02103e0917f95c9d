//! How long sequences may be, and how many are batched.

use hanzo_engine_core::Result;

use super::ValueKind::Count;
use super::{Commands, EngineConfig, LoadOption, UsedBy, require_at_least};
use crate::Builder;
use crate::builder::expects::sealed::Expects;

#[derive(Clone, Debug)]
pub(crate) struct SchedulingConfig {
    pub context_length: Option<usize>,
    pub max_num_seqs: usize,
    pub prefill_chunk: Option<usize>,
}

impl Default for SchedulingConfig {
    fn default() -> Self {
        Self { context_length: None, max_num_seqs: 32, prefill_chunk: None }
    }
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new(
        "context_length",
        "with_context_length",
        Count(Builder::with_context_length),
        "The most tokens in a prompt and its answer",
    )
    .default("the model's own")
    .flag("--context-length", "TOKENS", Commands::Running)
    .only_for(UsedBy::LanguageModels, |config| config.scheduling.context_length.is_some()),
    LoadOption::new(
        "max_num_seqs",
        "with_max_num_seqs",
        Count(Builder::with_max_num_seqs),
        "How many answers are computed at once. Others wait",
    )
    .default("32")
    .flag("--max-seqs", "COUNT", Commands::Serving)
    .toml("max_seqs")
    .python("max_seqs"),
    LoadOption::new(
        "prefill_chunk",
        "with_prefill_chunk",
        Count(Builder::with_prefill_chunk),
        "The most prompt tokens computed in one step",
    )
    .default("on a CPU 144, 432 with experts, fewer while answers stream, or 288 to embed or score")
    .flag("--prefill-chunk", "TOKENS", Commands::Running)
    .only_for(UsedBy::LanguageModels, |config| config.scheduling.prefill_chunk.is_some()),
];

impl<Kind: Expects> Builder<Kind> {
    /// Limits a prompt and its answer to this many tokens, instead of the model's own context.
    ///
    /// For an embedder it limits each input, and can be above the length in its sentence-transformers files.
    pub fn with_context_length(mut self, tokens: usize) -> Self {
        self.config.scheduling.context_length = Some(tokens);
        self
    }

    /// Sets how many requests run at once; others wait. The default is 32.
    pub fn with_max_num_seqs(mut self, sequences: usize) -> Self {
        self.config.scheduling.max_num_seqs = sequences;
        self
    }

    /// Sets the most prompt tokens computed in one step. Smaller steps keep running streams smoother
    /// while a long prompt arrives, so by default a CPU takes fewer while there are any. The output does
    /// not depend on it.
    pub fn with_prefill_chunk(mut self, tokens: usize) -> Self {
        self.config.scheduling.prefill_chunk = Some(tokens);
        self
    }
}

impl EngineConfig {
    pub(super) fn validate_scheduling(&self) -> Result<()> {
        require_at_least(1, "max_num_seqs", Some(self.scheduling.max_num_seqs))?;
        require_at_least(1, "prefill_chunk", self.scheduling.prefill_chunk)?;
        require_at_least(2, "context_length", self.scheduling.context_length)
    }
}
