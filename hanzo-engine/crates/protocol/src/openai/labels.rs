//! `/v1/chat/labels`: how likely a chat's answer is to be each of some labels. OpenAI has no such route.

use futures_util::{StreamExt, stream};
use hanzo_engine_frontend::Model;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::ChatRequest;
use super::envelope::TokenCounts;
use crate::common::{ApiError, Event, MediaAccess, Reply, deserialize_at};

/// The body of `/v1/chat/labels`: a chat request, with `labels`. Its sampling options have no effect.
#[derive(JsonSchema)]
pub struct LabelsRequest {
    /// Up to 128 texts that the answer may start with.
    labels: Vec<String>,
    #[schemars(flatten)]
    chat: ChatRequest,
}

/// The response of `/v1/chat/labels`.
#[derive(Serialize, JsonSchema)]
pub struct LabelsResponse {
    object: &'static str,
    model: String,
    /// The likeliest label.
    label: String,
    /// All the labels, the likeliest first.
    labels: Vec<Label>,
    usage: TokenCounts,
}

#[derive(Serialize, JsonSchema)]
struct Label {
    label: String,
    /// Its share among the labels.
    probability: f64,
    /// The sum of its tokens' logprobs.
    logprob: f64,
}

impl LabelsRequest {
    /// Reads a body that [`parse`](super::parse) has read as a map. An error names the field, however deep it is.
    pub fn from_fields(mut fields: Map<String, Value>) -> Result<Self, ApiError> {
        let labels = fields.remove("labels").ok_or_else(|| ApiError::invalid("labels", "it is required"))?;
        if fields.get("stream").is_some_and(|stream| stream == true) {
            return Err(ApiError::unsupported("stream", "the labels are scored all at once"));
        }
        Ok(Self { labels: deserialize_at("labels", labels)?, chat: deserialize_at("", fields.into())? })
    }

    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.chat.model()
    }

    /// How many sequences it would run.
    pub fn answers(&self) -> usize {
        self.labels.len()
    }

    /// Uses this adapter, unless the request lists its own.
    #[must_use]
    pub fn with_default_adapter(self, name: impl ToString) -> Self {
        Self { chat: self.chat.with_default_adapter(name), ..self }
    }

    /// Says where its images and recordings may come from. By default no file is read, and no private address fetched.
    #[must_use]
    pub fn with_media_access(self, media_access: MediaAccess) -> Self {
        Self { chat: self.chat.with_media_access(media_access), ..self }
    }

    /// Runs it on `model`, which the response calls `name`.
    pub async fn send(self, model: &Model, name: &str) -> Result<Reply, ApiError> {
        let scored = model.score_labels(self.chat.to_chat()?, self.labels).await;
        let scored = scored.map_err(|error| ApiError::from(error).renaming("prompt", "messages"))?;
        let mut usage = TokenCounts::default();
        usage.add(&scored.usage);
        let label = scored.labels[0].label.clone();
        let mut labels = Vec::new();
        for each in scored.labels {
            labels.push(Label { label: each.label, probability: each.probability, logprob: each.logprob });
        }
        let response = LabelsResponse { object: "chat.labels", model: name.into(), label, labels, usage };
        let events = [Event::Finished(scored.usage), Event::Json(json!(response).to_string())];
        Ok(Reply::new(false, stream::iter(events).map(Ok).boxed()))
    }
}
