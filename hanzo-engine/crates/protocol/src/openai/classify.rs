//! `/v1/classify`: texts, or pairs of texts, to the scores of a classifier's labels.

use hanzo_engine_core::ClassificationRequest;
use hanzo_engine_frontend::Model;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::embeddings::PoolingUsage;
use crate::common::{ApiError, foreign};

/// The body of `/v1/classify`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct ClassifyRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    input: ClassifyInput,
    /// Cut the end off an input that is too long, instead of refusing it.
    truncate_sequence: Option<bool>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "it must be a string, a list of strings, or a list of pairs of strings")]
enum ClassifyInput {
    Text(String),
    Texts(Vec<String>),
    Pairs(Vec<(String, String)>),
}

/// The response of `/v1/classify`.
#[derive(Serialize, JsonSchema)]
pub struct ClassifyResponse {
    object: &'static str,
    model: String,
    data: Vec<Classification>,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct Classification {
    index: usize,
    /// The likeliest label.
    label: String,
    /// All the labels, the likeliest first.
    scores: Vec<LabelScore>,
}

#[derive(Serialize, JsonSchema)]
struct LabelScore {
    label: String,
    score: f32,
}

impl ClassifyRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// How many inputs it has.
    pub fn inputs(&self) -> usize {
        match &self.input {
            ClassifyInput::Text(_) => 1,
            ClassifyInput::Texts(texts) => texts.len(),
            ClassifyInput::Pairs(pairs) => pairs.len(),
        }
    }

    /// Runs it on `model`, which the response calls `name`.
    pub async fn send(self, model: &Model, name: &str) -> Result<ClassifyResponse, ApiError> {
        foreign::refuse(&self.other_fields, &[foreign::CLASSIFY, foreign::POOLING])?;
        let mut request =
            ClassificationRequest::new().with_truncate_sequence(self.truncate_sequence == Some(true));
        match self.input {
            ClassifyInput::Text(text) => request = request.add_text(text),
            ClassifyInput::Texts(texts) => {
                for text in texts {
                    request = request.add_text(text);
                }
            }
            ClassifyInput::Pairs(pairs) => {
                for (first, second) in pairs {
                    request = request.add_pair(first, second);
                }
            }
        }
        let response = model.send_classification_request(request).await?;

        let mut data = Vec::new();
        for (index, scores) in response.results.into_iter().enumerate() {
            let label = scores[0].label.clone();
            let scores =
                scores.into_iter().map(|entry| LabelScore { label: entry.label, score: entry.score });
            data.push(Classification { index, label, scores: scores.collect() });
        }
        Ok(ClassifyResponse { object: "list", model: name.into(), data, usage: response.usage.into() })
    }
}

impl ClassifyResponse {
    /// The tokens in all the inputs.
    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }
}
