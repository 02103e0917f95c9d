//! What can be said of a model without loading it.

use std::collections::BTreeMap;

use serde::Serialize;
use serde_json::Value;

use super::Options;
use super::load::{architecture_of, config_of};
use super::text::template_source;
use crate::Result;
use crate::format::{Checkpoint, Tensors};
use crate::models::config::architecture_name;

/// A description of a model's files. A size is `None` if they do not state it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ModelInfo {
    /// `safetensors` or `gguf`.
    pub format: String,
    /// The architecture, as the files name it.
    pub architecture: String,
    /// Whether this engine has that architecture.
    pub supported: bool,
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
    /// How many parameters are stored in each type. Empty if the weights are not on this machine.
    pub parameters: BTreeMap<String, u64>,
}

impl ModelInfo {
    pub(crate) fn inspect(options: &Options) -> Result<Self> {
        let checkpoint = options.locator.open(options.log)?;
        let config = config_of(&checkpoint)?;
        match &checkpoint {
            Checkpoint::Folder(folder) => Self::new(&checkpoint, &config, folder.local_tensors()?.as_ref()),
            Checkpoint::Gguf(file) => Self::new(&checkpoint, &config, Some(&file.tensors)),
        }
    }

    pub(super) fn new(checkpoint: &Checkpoint, config: &Value, tensors: Option<&Tensors>) -> Result<Self> {
        let mut parameters = BTreeMap::<String, u64>::new();
        for tensor in tensors.into_iter().flat_map(Tensors::values) {
            let count = parameters
                .entry(tensor.dtype.clone().map_or_else(|name| name, |dtype| dtype.to_string()))
                .or_default();
            *count = count.saturating_add(tensor.elements() as u64);
        }
        let size = |key: &str| config[key].as_u64().map(|size| size as usize);
        Ok(Self {
            format: if matches!(checkpoint, Checkpoint::Gguf(_)) { "gguf" } else { "safetensors" }.into(),
            architecture: architecture_name(config)?.into(),
            supported: architecture_of(checkpoint).is_ok(),
            context_length: size("max_position_embeddings"),
            num_layers: size("num_hidden_layers"),
            hidden_size: size("hidden_size"),
            vocab_size: size("vocab_size"),
            has_chat_template: template_source(checkpoint)?.is_some(),
            parameters,
        })
    }
}
