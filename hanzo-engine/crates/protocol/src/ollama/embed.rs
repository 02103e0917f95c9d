//! `/api/embed`, and the older `/api/embeddings`.

use std::time::{Duration, Instant};

use hanzo_engine_core::EmbeddingRequest;
use hanzo_engine_frontend::{KeepAlive, Model};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::parse_keep_alive;
use crate::common::{ApiError, set_optional};

/// The body of `/api/embed` and `/api/embeddings`.
#[derive(Deserialize, JsonSchema)]
pub struct EmbedRequest {
    /// A name from `/api/tags`.
    model: Option<String>,
    /// With none, the model is only loaded.
    input: Option<EmbedInput>,
    /// What `/api/embeddings` has in the place of `input`.
    prompt: Option<String>,
    /// Cuts the end off an input that is too long, which is otherwise refused. The alias is the name in that error.
    #[serde(alias = "truncate_sequence")]
    truncate: Option<bool>,
    /// Keep only this many values of each vector.
    dimensions: Option<usize>,
    /// How long a model that was loaded on demand stays afterwards: seconds, or a time such as `10m`. -1 is no limit.
    keep_alive: Option<Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum EmbedInput {
    Text(String),
    Texts(Vec<String>),
}

/// The response of `/api/embed`. Times are in nanoseconds.
#[derive(Serialize, JsonSchema)]
pub struct EmbedResponse {
    model: String,
    /// Each has a length of one.
    pub embeddings: Vec<Vec<f32>>,
    total_duration: u64,
    load_duration: u64,
    /// The tokens in all the inputs.
    pub prompt_eval_count: usize,
}

impl EmbedRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// How long it asks for the model to be kept.
    pub fn keep_alive(&self) -> Result<Option<KeepAlive>, ApiError> {
        parse_keep_alive(self.keep_alive.as_ref())
    }

    /// The texts to embed.
    pub fn texts(&self) -> &[String] {
        match &self.input {
            Some(EmbedInput::Texts(texts)) => texts,
            Some(EmbedInput::Text(text)) if !text.is_empty() => std::slice::from_ref(text),
            _ => self.prompt.as_ref().filter(|text| !text.is_empty()).map_or(&[], std::slice::from_ref),
        }
    }

    /// Runs it on `model`, which took `load_duration` to get. The response calls it as the request did, or else `name`.
    pub async fn send(
        self,
        model: &Model,
        name: &str,
        load_duration: Duration,
    ) -> Result<EmbedResponse, ApiError> {
        let started_at = Instant::now();
        let mut embeddings = Vec::new();
        let mut prompt_eval_count = 0;
        if !self.texts().is_empty() {
            let request = EmbeddingRequest::builder()
                .add_prompts(self.texts().to_vec())
                .with_truncate_sequence(self.truncate == Some(true))
                .with_normalize(true);
            let dimensions = self.dimensions.filter(|&dimensions| dimensions > 0);
            let request = set_optional(request, dimensions, EmbeddingRequest::with_dimensions);
            let response = model.send_embedding_request(request).await?;
            embeddings = response.embeddings;
            prompt_eval_count = response.usage.prompt_tokens;
        }
        Ok(EmbedResponse {
            model: self.model().unwrap_or(name).into(),
            embeddings,
            total_duration: (load_duration + started_at.elapsed()).as_nanos() as u64,
            load_duration: load_duration.as_nanos() as u64,
            prompt_eval_count,
        })
    }
}
