//! `/v1/rerank`, in the shape that Cohere and Jina gave it.

use hanzo_engine_frontend::{Model, Ranking};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::embeddings::PoolingUsage;
use crate::common::{ApiError, at_least_one, foreign};

/// The body of `/v1/rerank`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct RerankRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    query: String,
    documents: Vec<Document>,
    /// Return only this many of the best.
    top_n: Option<usize>,
    /// Add each document's text to its result.
    return_documents: Option<bool>,
    /// Read only this many tokens of each document.
    max_tokens_per_doc: Option<usize>,
    /// By default the end is cut off a pair that is too long. With false, such a pair is refused.
    truncate_sequence: Option<bool>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: Map<String, Value>,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string, or an object with `text`")]
enum Document {
    Text(String),
    Object { text: String },
}

/// The response of `/v1/rerank`.
#[derive(Serialize, JsonSchema)]
pub struct RerankResponse {
    object: &'static str,
    model: String,
    /// The best first.
    results: Vec<RerankResult>,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct RerankResult {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

impl Document {
    fn into_text(self) -> String {
        let (Self::Text(text) | Self::Object { text }) = self;
        text
    }
}

impl RerankRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// How many documents it has.
    pub fn inputs(&self) -> usize {
        self.documents.len()
    }

    /// Runs it on `model`, which the response calls `name`.
    pub async fn send(self, model: &Model, name: &str) -> Result<RerankResponse, ApiError> {
        foreign::refuse(&self.other_fields, &[foreign::RERANK, foreign::POOLING])?;
        let texts: Vec<String> = self.documents.into_iter().map(Document::into_text).collect();
        let mut request = hanzo_engine_core::RerankRequest::new(self.query, &texts);
        if let Some(truncate) = self.truncate_sequence {
            request = request.with_truncate_sequence(truncate);
        }
        // vLLM's clients send 0 for no limit.
        if let Some(tokens @ 1..) = self.max_tokens_per_doc {
            request = request.with_max_tokens_per_doc(tokens);
        }
        if let Some(top_n) = at_least_one("top_n", self.top_n)? {
            request = request.with_top_n(top_n);
        }
        let response = model.send_rerank_request(request).await;
        let response = response.map_err(|error| ApiError::from(error).renaming("input", "documents"))?;

        let with_documents = self.return_documents == Some(true);
        let mut results = Vec::new();
        for Ranking { index, score, .. } in response.results {
            let document = with_documents.then(|| Document::Object { text: texts[index].clone() });
            results.push(RerankResult { index, relevance_score: score, document });
        }
        Ok(RerankResponse { object: "list", model: name.into(), results, usage: response.usage.into() })
    }
}

impl RerankResponse {
    /// The tokens in all the inputs.
    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }
}
