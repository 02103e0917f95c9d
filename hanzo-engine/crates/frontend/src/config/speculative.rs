//! Speculative decoding: where draft tokens come from, and how many a step may check.

use std::str::FromStr;

use hanzo_engine_core::{Error, Result, parse_choice};

use super::ValueKind::{Count, Parsed, PathOrName};
use super::{Commands, EngineConfig, LoadOption, UsedBy, refuse_if};
use crate::Builder;
use crate::builder::expects::sealed::Expects;

const MAX_DRAFT_TOKENS: usize = 64;

/// Where draft tokens come from. The output is the same with each; only the speed differs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speculation {
    /// Prompt lookup, and the draft model if there is one, or else the checkpoint's own MTP head.
    #[default]
    Auto,
    /// Only prompt lookup, which proposes that the text will repeat itself.
    Ngram,
    /// No speculative decoding.
    Off,
}

impl FromStr for Speculation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        parse_choice("speculative", text, &[("auto", Self::Auto), ("ngram", Self::Ngram), ("off", Self::Off)])
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SpeculationConfig {
    pub method: Speculation,
    pub draft_model: Option<String>,
    pub max_draft_tokens: Option<usize>,
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new(
        "speculative",
        "with_speculation",
        Parsed(|builder, text| Ok(builder.with_speculation(text.parse()?))),
        "Where draft tokens come from, which changes only the speed: auto, ngram or off",
    )
    .default("auto")
    .flag("--speculative", "MODE", Commands::Running)
    .python_type("Literal[\"auto\", \"ngram\", \"off\"]")
    .only_for(UsedBy::Generators, |config| config.speculation.method == Speculation::Ngram),
    LoadOption::new(
        "draft_model",
        "with_draft_model",
        PathOrName(Builder::with_draft_model),
        "A much smaller model with the same vocabulary, or a Gemma 4's assistant, to propose draft tokens",
    )
    .flag("--draft-model", "MODEL", Commands::Running)
    .only_for(UsedBy::Generators, |config| config.speculation.draft_model.is_some()),
    LoadOption::new(
        "gamma",
        "with_speculative_gamma",
        Count(Builder::with_speculative_gamma),
        "The most draft tokens in a step, up to 64",
    )
    .default("16, or 4 with recurrent layers")
    .flag("--gamma", "TOKENS", Commands::Running)
    .python("speculative_gamma")
    .only_for(UsedBy::Generators, |config| config.speculation.max_draft_tokens.is_some()),
];

impl<Kind: Expects> Builder<Kind> {
    /// Chooses where draft tokens come from, with which one step can yield several. The default is `Auto`.
    pub fn with_speculation(mut self, speculation: Speculation) -> Self {
        self.config.speculation.method = speculation;
        self
    }

    /// Names a much smaller model with the same vocabulary, or a Gemma 4's assistant, to propose draft tokens. It is
    /// loaded at eight bits.
    pub fn with_draft_model(mut self, model_id: impl ToString) -> Self {
        self.config.speculation.draft_model = Some(model_id.to_string());
        self
    }

    /// Sets the most draft tokens in a step, up to 64. The default is 16, and fewer are used when more would not pay.
    pub fn with_speculative_gamma(mut self, tokens: usize) -> Self {
        self.config.speculation.max_draft_tokens = Some(tokens);
        self
    }
}

impl SpeculationConfig {
    pub const OFF: Self = Self { method: Speculation::Off, draft_model: None, max_draft_tokens: None };
}

impl EngineConfig {
    pub(super) fn validate_speculation(&self) -> Result<()> {
        let SpeculationConfig { method, draft_model, max_draft_tokens } = &self.speculation;
        refuse_if(
            draft_model.is_some() && *method != Speculation::Auto,
            "draft_model",
            "it is used only when speculation is `auto`",
        )?;
        let is_usable = max_draft_tokens
            .is_none_or(|tokens| (1..=MAX_DRAFT_TOKENS).contains(&tokens) && *method != Speculation::Off);
        refuse_if(
            !is_usable,
            "gamma",
            format_args!("it must be between 1 and {MAX_DRAFT_TOKENS}, with speculation on"),
        )
    }
}
