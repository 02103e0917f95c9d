//! `/v1/embeddings`.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::EmbeddingRequest;
use hanzo_engine_frontend::{InputUsage, Model};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::fields::at_least_one;
use super::foreign::OtherFields;
use super::{ApiError, foreign, set};

/// The body of `/v1/embeddings`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct EmbeddingsRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    input: Input,
    /// Says that the token ids in `input` are from this model's tokenizer. Without it, ids are refused.
    model_token_ids: Option<bool>,
    encoding_format: Option<Encoding>,
    /// Keep only this many values of each vector, and scale those to a length of one.
    dimensions: Option<usize>,
    /// Cut the end off an input that is too long, instead of refusing it.
    truncate_sequence: Option<bool>,
    /// `query`, `document`, or another of the model's prompts to put before each text.
    prompt_name: Option<String>,
    /// Scale vectors to a length of one. By default the model's files decide.
    normalize: Option<bool>,
    #[serde(flatten)]
    #[schemars(skip)]
    other_fields: OtherFields,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "it must be a string, a list of strings, a list of token ids, or a list of such lists"
)]
enum Input {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Float,
    /// Of the values as little-endian 32-bit floats.
    Base64,
}

/// The response of `/v1/embeddings`.
#[derive(Serialize, JsonSchema)]
pub struct EmbeddingsResponse {
    object: &'static str,
    model: String,
    data: Vec<Entry>,
    usage: ReadCounts,
}

#[derive(Serialize, JsonSchema)]
struct Entry {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ReadCounts {
    prompt_tokens: usize,
    total_tokens: usize,
    /// How many inputs were cut short.
    truncated_inputs: usize,
}

impl From<InputUsage> for ReadCounts {
    fn from(InputUsage { prompt_tokens, truncated_inputs, .. }: InputUsage) -> Self {
        Self { prompt_tokens, total_tokens: prompt_tokens, truncated_inputs }
    }
}

impl EmbeddingsRequest {
    /// The model that it names.
    pub fn model(&self) -> Option<&str> {
        self.model.as_deref()
    }

    /// How many inputs it has.
    pub fn inputs(&self) -> usize {
        match &self.input {
            Input::Text(_) | Input::Tokens(_) => 1,
            Input::Texts(texts) => texts.len(),
            Input::TokenLists(lists) => lists.len(),
        }
    }

    /// Runs it on `model`, which the response calls `name`.
    pub async fn send(self, model: &Model, name: &str) -> Result<EmbeddingsResponse, ApiError> {
        self.other_fields.refuse(&[foreign::EMBEDDINGS, foreign::POOLING])?;
        // LangChain sends tiktoken's ids by default, which would give meaningless vectors.
        if matches!(self.input, Input::Tokens(_) | Input::TokenLists(_)) && self.model_token_ids != Some(true)
        {
            let reason = "token ids from another tokenizer mean nothing to this model, so send text; in LangChain, \
                          set `check_embedding_ctx_length=False`. For this model's own ids, set `model_token_ids` to true";
            return Err(ApiError::invalid("input", reason));
        }
        let mut request =
            EmbeddingRequest::builder().with_truncate_sequence(self.truncate_sequence == Some(true));
        request = match self.input {
            Input::Text(text) => request.add_prompt(text),
            Input::Texts(texts) => request.add_prompts(texts),
            Input::Tokens(tokens) => request.add_tokens(tokens),
            Input::TokenLists(lists) => request.add_tokens_batch(lists),
        };
        request =
            set(request, at_least_one("dimensions", self.dimensions)?, EmbeddingRequest::with_dimensions);
        request = set(request, self.prompt_name, EmbeddingRequest::with_prompt_name);
        let response = model
            .send_embedding_request(set(request, self.normalize, EmbeddingRequest::with_normalize))
            .await?;
        let entry = |(index, values): (usize, Vec<f32>)| {
            let embedding = match self.encoding_format {
                Some(Encoding::Base64) => Vector::Base64(
                    BASE64_STANDARD.encode(Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes))),
                ),
                Some(Encoding::Float) | None => Vector::Floats(values),
            };
            Entry { object: "embedding", index, embedding }
        };
        let data = response.embeddings.into_iter().enumerate().map(entry).collect();
        Ok(EmbeddingsResponse { object: "list", model: name.into(), data, usage: response.usage.into() })
    }
}
