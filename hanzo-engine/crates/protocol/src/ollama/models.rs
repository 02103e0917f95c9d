//! A model as `/api/tags`, `/api/show` and `/api/ps` describe it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, SystemTime};

use hanzo_engine_core::{Device, ModelKind};
use hanzo_engine_frontend::{AvailableModel, Model, ModelInfo};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::rfc3339;
use crate::common::{ApiError, merged};

/// Ollama has no word for a model that never expires, and gives a date that is centuries away.
const NEVER: Duration = Duration::from_secs(200 * 365 * 86_400);

/// The body of `/api/show` and `/api/pull`.
#[derive(Deserialize, JsonSchema)]
pub struct ModelRequest {
    /// A name from `/api/tags`, or to pull, a Hub id such as `org/repo` or `hf.co/org/repo:Q4_K_M`.
    model: Option<String>,
    /// The older name of `model`.
    #[schemars(skip)]
    name: Option<String>,
    /// Whether a pull reports its progress. The default is true.
    stream: Option<bool>,
}

impl ModelRequest {
    /// The model that it names.
    pub fn model(&self) -> Result<&str, ApiError> {
        let name = [&self.model, &self.name].into_iter().flatten().find(|name| !name.is_empty());
        name.map(String::as_str).ok_or_else(|| ApiError::invalid("model", "it is required"))
    }

    /// Whether it asks for progress.
    pub fn is_streamed(&self) -> bool {
        self.stream != Some(false)
    }
}

/// What these routes say of a model.
#[derive(Clone, Debug)]
pub struct ModelDescription {
    name: String,
    info: ModelInfo,
    bytes: u64,
    modified: SystemTime,
    context_length: Option<usize>,
}

impl From<AvailableModel> for ModelDescription {
    fn from(AvailableModel { name, modified, bytes, info, .. }: AvailableModel) -> Self {
        Self { name, context_length: info.context_length, info, bytes, modified }
    }
}

impl ModelDescription {
    /// Describes a model that is in memory. `modified` stands for the date of its files.
    pub fn of_loaded(name: &str, model: &Model, modified: SystemTime) -> Self {
        let info = model.info().clone();
        Self {
            name: name.into(),
            bytes: info.weight_bytes,
            info,
            modified,
            context_length: Some(model.context_length()),
        }
    }

    /// Its entry in `/api/tags`.
    pub fn tags_entry(&self) -> Value {
        merged(
            self.entry(),
            json!({"modified_at": rfc3339(self.modified), "capabilities": self.capabilities()}),
        )
    }

    /// Its entry in `/api/ps`, where `model` is the one described.
    pub fn ps_entry(&self, model: &Model, expires_at: Option<SystemTime>) -> Value {
        let devices = model.layer_devices();
        let layers_on_gpus = devices.iter().filter(|device| **device != Device::Cpu).count();
        let running = json!({
            "expires_at": rfc3339(expires_at.unwrap_or_else(|| SystemTime::now() + NEVER)),
            "size_vram": self.bytes * layers_on_gpus as u64 / devices.len().max(1) as u64,
            "context_length": self.context_length,
        });
        merged(self.entry(), running)
    }

    /// The response of `/api/show`. A Modelfile and a Go template are Ollama's own, so those are empty.
    pub fn show(&self) -> Value {
        let ModelInfo { architecture, num_layers, hidden_size, vocab_size, .. } = &self.info;
        let mut model_info =
            json!({"general.architecture": architecture, "general.parameter_count": self.parameters()});
        for (key, size) in [
            ("context_length", self.context_length),
            ("block_count", *num_layers),
            ("embedding_length", *hidden_size),
            ("vocab_size", *vocab_size),
        ] {
            if let Some(size) = size {
                model_info[format!("{architecture}.{key}")] = size.into();
            }
        }
        json!({
            "modelfile": "",
            "parameters": "",
            "template": "",
            "details": self.details(),
            "model_info": model_info,
            "capabilities": self.capabilities(),
            "modified_at": rfc3339(self.modified),
        })
    }

    fn entry(&self) -> Value {
        // Clients use the digest only to tell models apart, and hashing the weights would take seconds.
        let mut hasher = DefaultHasher::new();
        (&self.name, &self.info.parameters).hash(&mut hasher);
        json!({
            "name": self.name,
            "model": self.name,
            "size": self.bytes,
            "digest": format!("{:016x}", hasher.finish()).repeat(4),
            "details": self.details(),
        })
    }

    fn details(&self) -> Value {
        let parameter_size = match self.parameters() as f64 {
            count if count >= 1e9 => format!("{:.1}B", count / 1e9),
            count => format!("{:.2}M", count / 1e6),
        };
        json!({
            "parent_model": "",
            "format": self.info.format,
            "family": self.info.architecture,
            "families": [self.info.architecture],
            "parameter_size": parameter_size,
            "quantization_level": self.info.quantization_type.as_deref().unwrap_or("unknown"),
        })
    }

    fn parameters(&self) -> u64 {
        self.info.parameters.values().sum()
    }

    fn capabilities(&self) -> Vec<&'static str> {
        let kind = self.info.kind;
        let generates = kind.is_some_and(ModelKind::generates);
        let capabilities = [
            ("completion", generates),
            ("tools", generates && self.info.has_chat_template),
            ("thinking", generates && self.info.reasoning_format.is_some()),
            ("vision", kind == Some(ModelKind::Vision)),
            ("embedding", kind == Some(ModelKind::Embedding)),
        ];
        capabilities.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }
}
