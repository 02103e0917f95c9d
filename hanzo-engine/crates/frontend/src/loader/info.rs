//! What can be said of a model without loading it.

use std::collections::BTreeMap;

use hanzo_engine_core::{ModelKind, Result};
use hanzo_engine_formats::{Checkpoint, Tensors};
use hanzo_engine_models::checkpoint::{architecture_of, config_of};
use hanzo_engine_models::config::architecture_name;
use hanzo_engine_models::multimodal::AudioArchitecture;
use hanzo_engine_models::pipeline::PipelineArchitecture;
use hanzo_engine_models::pooling::PoolerConfig;
use hanzo_engine_models::settings;
use hanzo_engine_models::vision::VisionArchitecture;
use hanzo_engine_text::checkpoint::{template_source, template_syntax};
use serde::Serialize;
use serde_json::{Value, json};

use super::configure::kind_of;
use crate::config::EngineConfig;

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
    /// How the model's own template spells a tool call: where that format comes from and an example of it, or else
    /// why it cannot be derived.
    pub tool_call_format: Option<String>,
    /// An example of how that template spells reasoning, if it does.
    pub reasoning_format: Option<String>,
    /// The name that a GGUF file gives its mix of types, such as `Q4_K_M`, or else the commonest type.
    pub quantization_type: Option<String>,
    /// How many parameters are stored in each type. Empty if the weights are not on this machine.
    pub parameters: BTreeMap<String, u64>,
    /// The size of those parameters, as they are stored.
    pub weight_bytes: u64,
}

impl ModelInfo {
    pub(crate) fn inspect(config: &EngineConfig) -> Result<Self> {
        let any_architecture = |_: &str| Ok(());
        let (checkpoint, projectors) =
            config.source.locator.open_with_projectors(&config.reporter, any_architecture)?;
        if let Some(pipeline) = PipelineArchitecture::for_checkpoint(&checkpoint)? {
            return Self::for_pipeline(pipeline, &checkpoint, None);
        }
        let model_config = config_of(&checkpoint)?;
        let pooler = architecture_of(&checkpoint).and_then(|architecture| {
            if checkpoint.uqff_tensors().is_none() {
                settings::check(&checkpoint, &model_config, architecture)?;
            }
            PoolerConfig::detect(&checkpoint, &model_config, architecture)
        });
        let takes_images = match &checkpoint {
            Checkpoint::Folder(_) => VisionArchitecture::for_config_with_tower(&model_config).is_some(),
            Checkpoint::Gguf(_) => !projectors.candidates().is_empty(),
        };
        let takes_audio = AudioArchitecture::for_config(&model_config).is_some();
        // A model that cannot be loaded is still described, with no kind.
        let kind = pooler.ok().map(|pooler| kind_of(pooler.as_ref(), takes_images, takes_audio));

        let local_tensors;
        let tensors = match &checkpoint {
            Checkpoint::Folder(folder) => {
                local_tensors = folder.local_tensors()?;
                local_tensors.as_ref()
            }
            Checkpoint::Gguf(file) => Some(&file.tensors),
        };
        Self::new(&checkpoint, &model_config, checkpoint.uqff_tensors().or(tensors), kind)
    }

    pub(super) fn for_pipeline(
        architecture: &PipelineArchitecture,
        checkpoint: &Checkpoint,
        tensors: Option<&Tensors>,
    ) -> Result<Self> {
        let config = match checkpoint {
            Checkpoint::Folder(folder) if folder.config["model_type"].is_string() => folder.config.clone(),
            _ => json!({"model_type": architecture.name}),
        };
        Self::new(checkpoint, &config, tensors, Some(architecture.kind))
    }

    pub(super) fn new(
        checkpoint: &Checkpoint,
        config: &Value,
        tensors: Option<&Tensors>,
        kind: Option<ModelKind>,
    ) -> Result<Self> {
        let mut parameters = BTreeMap::<String, u64>::new();
        let mut weight_bytes = 0u64;
        for tensor in tensors.into_iter().flat_map(Tensors::values) {
            if let Ok(dtype) = &tensor.dtype {
                let blocks = (tensor.element_count() / dtype.block_len()) as u64;
                weight_bytes = weight_bytes.saturating_add(blocks.saturating_mul(dtype.block_bytes() as u64));
            }
            let count = parameters
                .entry(tensor.dtype.clone().map_or_else(|name| name, |dtype| dtype.to_string()))
                .or_default();
            *count = count.saturating_add(tensor.element_count() as u64);
        }
        let commonest = parameters.iter().max_by_key(|(_, count)| **count).map(|(dtype, _)| dtype.clone());
        let syntax = template_syntax(checkpoint)?;
        let size = |key: &str| config[key].as_u64().map(|size| size as usize);
        Ok(Self {
            format: checkpoint.format_name().into(),
            architecture: architecture_name(config)?.into(),
            supported: kind.is_some(),
            kind,
            context_length: size("max_position_embeddings"),
            num_layers: size("num_hidden_layers"),
            hidden_size: size("hidden_size"),
            vocab_size: size("vocab_size"),
            has_chat_template: template_source(checkpoint)?.is_some(),
            tool_call_format: syntax.as_ref().map(|syntax| syntax.describe_tool_calls()),
            reasoning_format: syntax.and_then(|syntax| syntax.describe_reasoning()),
            quantization_type: file_type(checkpoint).map(String::from).or(commonest),
            parameters,
            weight_bytes,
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
