//! `/v1/rerank`, in the shape that Cohere and Jina gave it, and `/v1/classify`.

use hanzo_engine_core::ClassificationRequest;
use hanzo_engine_frontend::{LabelScore, Model, Ranking};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::embeddings::ReadCounts;
use super::fields::at_least_one;
use super::foreign::OtherFields;
use super::{ApiError, foreign, set};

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
    other_fields: OtherFields,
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
    results: Vec<Ranked>,
    usage: ReadCounts,
}

#[derive(Serialize, JsonSchema)]
struct Ranked {
    index: usize,
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

/// The body of `/v1/classify`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct ClassifyRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    input: Input,
    /// Cut the end off an input that is too long, instead of refusing it.
    truncate_sequence: Option<bool>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string, a list of strings, or a list of pairs of strings")]
enum Input {
    Text(String),
    Texts(Vec<String>),
    Pairs(Vec<(String, String)>),
}

/// The response of `/v1/classify`.
#[derive(Serialize, JsonSchema)]
pub struct ClassifyResponse {
    object: &'static str,
    model: String,
    data: Vec<Classified>,
    usage: ReadCounts,
}

#[derive(Serialize, JsonSchema)]
struct Classified {
    index: usize,
    /// The likeliest.
    label: String,
    /// All the labels, the likeliest first.
    scores: Vec<Scored>,
}

#[derive(Serialize, JsonSchema)]
struct Scored {
    label: String,
    score: f32,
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
        self.other_fields.refuse(&[foreign::RERANK, foreign::POOLING])?;
        let texts: Vec<_> = self
            .documents
            .into_iter()
            .map(|(Document::Text(text) | Document::Object { text })| text)
            .collect();
        let request = hanzo_engine_core::RerankRequest::new(self.query, &texts);
        let request =
            set(request, self.truncate_sequence, hanzo_engine_core::RerankRequest::with_truncate_sequence);
        // vLLM's clients send 0 for no limit.
        let document_limit = self.max_tokens_per_doc.filter(|&tokens| tokens > 0);
        let request = set(request, document_limit, hanzo_engine_core::RerankRequest::with_max_tokens_per_doc);
        let request =
            set(request, at_least_one("top_n", self.top_n)?, hanzo_engine_core::RerankRequest::with_top_n);
        let response = model
            .send_rerank_request(request)
            .await
            .map_err(|error| ApiError::from(error).renaming("input", "documents"))?;
        let ranked = |Ranking { index, score, .. }| {
            let document = (self.return_documents == Some(true))
                .then(|| Document::Object { text: texts[index].clone() });
            Ranked { index, relevance_score: score, document }
        };
        let results = response.results.into_iter().map(ranked).collect();
        Ok(RerankResponse { object: "list", model: name.into(), results, usage: response.usage.into() })
    }
}

impl ClassifyRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// How many inputs it has.
    pub fn inputs(&self) -> usize {
        match &self.input {
            Input::Text(_) => 1,
            Input::Texts(texts) => texts.len(),
            Input::Pairs(pairs) => pairs.len(),
        }
    }

    /// Runs it on `model`, which the response calls `name`.
    pub async fn send(self, model: &Model, name: &str) -> Result<ClassifyResponse, ApiError> {
        self.other_fields.refuse(&[foreign::POOLING])?;
        let request =
            ClassificationRequest::new().with_truncate_sequence(self.truncate_sequence == Some(true));
        let request = match self.input {
            Input::Text(text) => request.add_text(text),
            Input::Texts(texts) => texts.into_iter().fold(request, ClassificationRequest::add_text),
            Input::Pairs(pairs) => {
                pairs.into_iter().fold(request, |request, (first, second)| request.add_pair(first, second))
            }
        };
        let response = model.send_classification_request(request).await?;
        let classified = |(index, scores): (usize, Vec<LabelScore>)| Classified {
            index,
            label: scores[0].label.clone(),
            scores: scores
                .into_iter()
                .map(|LabelScore { label, score, .. }| Scored { label, score })
                .collect(),
        };
        let data = response.results.into_iter().enumerate().map(classified).collect();
        Ok(ClassifyResponse { object: "list", model: name.into(), data, usage: response.usage.into() })
    }
}
