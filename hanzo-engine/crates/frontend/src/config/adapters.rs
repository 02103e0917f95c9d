//! The adapters that are loaded with a model.

use hanzo_engine_core::Result;
use hanzo_engine_layers::weights::lora::AnyMoeGate;

use super::ValueKind::{File, NamedPaths, PathOrName, Paths};
use super::{Commands, EngineConfig, LoadOption, UsedBy, refuse_if};
use crate::Builder;
use crate::builder::expects::sealed::Expects;

/// The name of the adapter that the `lora` option gives.
pub(crate) const DEFAULT_ADAPTER: &str = "lora";

#[derive(Clone, Debug, Default)]
pub(crate) struct AdapterConfig {
    pub lora: Option<String>,
    pub merged_loras: Vec<String>,
    /// Each adapter's name, and where it is.
    pub named: Vec<(String, String)>,
    pub xlora: Option<String>,
    pub gate: Option<AnyMoeGate>,
}

pub(super) const OPTIONS: &[LoadOption] = &[
    LoadOption::new(
        "lora",
        "with_lora",
        PathOrName(Builder::with_lora),
        "A LoRA for the requests that name no other: a PEFT folder, a GGUF file or a Hub id",
    )
    .flag("--lora", "ADAPTER", Commands::Running)
    .only_for(UsedBy::LanguageModels, |config| config.adapters.lora.is_some()),
    LoadOption::new(
        "merge_lora",
        "with_merged_lora",
        Paths(|builder, sources| sources.into_iter().fold(builder, Builder::with_merged_lora)),
        "LoRAs to add to the weights, so that they cost no time",
    )
    .flag("--merge-lora", "ADAPTER", Commands::ReadingWeights)
    .only_for(UsedBy::LanguageModels, |config| !config.adapters.merged_loras.is_empty()),
    LoadOption::new(
        "adapter",
        "with_adapter",
        NamedPaths(|builder, adapters| {
            adapters.into_iter().fold(builder, |builder, (name, source)| builder.with_adapter(name, source))
        }),
        "LoRAs or fine-tunes by name, for a gate or for the requests that name them",
    )
    .flag("--adapter", "NAME=ADAPTER", Commands::Running)
    .toml("adapters")
    .python("adapters")
    .only_for(UsedBy::Generators, |config| !config.adapters.named.is_empty()),
    LoadOption::new("xlora", "with_xlora", PathOrName(Builder::with_xlora), "An X-LoRA that peft saved")
        .flag("--xlora", "ADAPTER", Commands::Running)
        .only_for(UsedBy::Generators, |config| config.adapters.xlora.is_some()),
    LoadOption::new(
        "gate",
        "with_gate",
        File(|builder, path| Ok(builder.with_gate(AnyMoeGate::from_path(path)?))),
        "The file of a trained AnyMoE gate, which chooses among the named adapters",
    )
    .flag("--gate", "FILE", Commands::Running)
    .only_for(UsedBy::Generators, |config| config.adapters.gate.is_some()),
];

impl<Kind: Expects> Builder<Kind> {
    /// Loads a LoRA for the requests that name no other adapter. Its own name is `lora`.
    ///
    /// `source` is a PEFT folder, a GGUF file or a Hub id. In an embedder or a classifier it is merged.
    pub fn with_lora(mut self, source: impl ToString) -> Self {
        self.config.adapters.lora = Some(source.to_string());
        self
    }

    /// Adds a LoRA to the weights before they are quantized, so that it costs no time. This can be called again.
    pub fn with_merged_lora(mut self, source: impl ToString) -> Self {
        self.config.adapters.merged_loras.push(source.to_string());
        self
    }

    /// Loads an adapter for the requests that name it. See [`Model::load_adapter`](crate::Model::load_adapter).
    pub fn with_adapter(mut self, name: impl ToString, source: impl ToString) -> Self {
        self.config.adapters.named.push((name.to_string(), source.to_string()));
        self
    }

    /// Loads an X-LoRA that peft saved, which mixes its adapters anew for each token. That takes two passes.
    pub fn with_xlora(mut self, source: impl ToString) -> Self {
        self.config.adapters.xlora = Some(source.to_string());
        self
    }

    /// Lets an AnyMoE gate choose among the named adapters, for the requests that name none.
    pub fn with_gate(mut self, gate: AnyMoeGate) -> Self {
        self.config.adapters.gate = Some(gate);
        self
    }
}

impl AdapterConfig {
    /// The same config, without the adapters that are kept apart from the weights.
    pub fn merged_only(&self) -> Self {
        Self { merged_loras: self.merged_loras.clone(), ..Self::default() }
    }
}

impl EngineConfig {
    pub(super) fn validate_adapters(&self) -> Result<()> {
        let has_both = self.adapters.gate.is_some() && self.adapters.lora.is_some();
        refuse_if(has_both, "gate", "it chooses among named adapters, so `lora` would never apply")
    }
}
