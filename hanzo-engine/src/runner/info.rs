//! What can be said of a model without loading it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::open::{architecture_of, config_of, kind_of};
use super::text::template_source;
use super::{Options, Reading, whole};
use crate::format::{Checkpoint, Tensors};
use crate::models::config::architecture_name;
use crate::models::{settings, vision};
use crate::{ModelKind, Result};

/// A description of a model's files. A size is `None` if they do not state it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// `safetensors`, `gguf` or `uqff`.
    pub format: String,
    /// The architecture, as the files name it.
    pub architecture: String,
    /// Whether this engine has that architecture, and knows all of the model's settings.
    pub supported: bool,
    /// What it is for, if it is supported.
    pub kind: Option<ModelKind>,
    /// The number of positions that the model was trained for.
    pub context_length: Option<usize>,
    /// The number of layers.
    pub num_layers: Option<usize>,
    /// The width of a token's hidden state.
    pub hidden_size: Option<usize>,
    /// The number of token ids.
    pub vocab_size: Option<usize>,
    /// Whether the model comes with a chat template.
    pub has_chat_template: bool,
    /// The name that a GGUF file gives its mix of types, such as `Q4_K_M`, or else the commonest type.
    pub quantization_type: Option<String>,
    /// How many parameters are stored in each type. Empty if the weights are not on this machine.
    pub parameters: BTreeMap<String, u64>,
}

impl ModelInfo {
    pub(crate) fn inspect(options: &Options) -> Result<Self> {
        let (checkpoint, projectors) = options.locator.open_with_projectors(&options.monitor)?;
        if let Some(kind) = whole::kind_of(&checkpoint) {
            return whole::describe(&checkpoint, kind, None);
        }
        let config = config_of(&checkpoint)?;
        let reading = architecture_of(&checkpoint).and_then(|architecture| {
            if checkpoint.baked().is_none() {
                settings::check(&checkpoint, &config, architecture)?;
            }
            Reading::detect(&checkpoint, &config, architecture)
        });
        let kind = |sees| {
            reading.ok().map(|reading| kind_of(reading.as_ref(), sees, config["model_type"] == "voxtral"))
        };
        match &checkpoint {
            Checkpoint::Folder(folder) => Self::new(
                &checkpoint,
                &config,
                checkpoint.baked().or(folder.local_tensors()?.as_ref()),
                kind(vision::Architecture::with_tower_in(&config).is_some()),
            ),
            Checkpoint::Gguf(file) => Self::new(
                &checkpoint,
                &config,
                checkpoint.baked().or(Some(&file.tensors)),
                kind(!projectors.likely().is_empty()),
            ),
        }
    }

    pub(super) fn new(
        checkpoint: &Checkpoint,
        config: &Value,
        tensors: Option<&Tensors>,
        kind: Option<ModelKind>,
    ) -> Result<Self> {
        let mut parameters = BTreeMap::<String, u64>::new();
        for tensor in tensors.into_iter().flat_map(Tensors::values) {
            let count = parameters
                .entry(tensor.dtype.clone().map_or_else(|name| name, |dtype| dtype.to_string()))
                .or_default();
            *count = count.saturating_add(tensor.elements() as u64);
        }
        let commonest = parameters.iter().max_by_key(|(_, count)| **count).map(|(dtype, _)| dtype.clone());
        let size = |key: &str| config[key].as_u64().map(|size| size as usize);
        Ok(Self {
            format: checkpoint.format().into(),
            architecture: architecture_name(config)?.into(),
            supported: kind.is_some(),
            kind,
            context_length: size("max_position_embeddings"),
            num_layers: size("num_hidden_layers"),
            hidden_size: size("hidden_size"),
            vocab_size: size("vocab_size"),
            has_chat_template: template_source(checkpoint)?.is_some(),
            quantization_type: file_type(checkpoint).map(String::from).or(commonest),
            parameters,
        })
    }
}

/// Only the mixes of K-quants need a name: other files are called after their commonest type.
fn file_type(checkpoint: &Checkpoint) -> Option<&'static str> {
    const FIRST: usize = 10;
    const NAMES: [&str; 9] =
        ["Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"];
    let Checkpoint::Gguf(file) = checkpoint else { return None };
    NAMES.get(file.metadata.get("general.file_type")?.as_usize()?.checked_sub(FIRST)?).copied()
}
