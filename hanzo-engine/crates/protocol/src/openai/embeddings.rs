//! `/v1/embeddings`: texts or token ids to vectors.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hanzo_engine_core::EmbeddingRequest;
use hanzo_engine_frontend::{InputUsage, Model};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::common::{ApiError, at_least_one, foreign, set_optional};

/// The body of `/v1/embeddings`. Unknown fields are ignored, unless they change the output in other servers.
#[derive(Deserialize, JsonSchema)]
pub struct EmbeddingsRequest {
    /// `default`, or a name from `/v1/models`. A lone model answers to any name.
    model: Option<String>,
    input: EmbeddingInput,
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
    other_fields: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "it must be a string, a list of strings, a list of token ids, or a list of such lists"
)]
enum EmbeddingInput {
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
    data: Vec<Embedding>,
    usage: PoolingUsage,
}

#[derive(Serialize, JsonSchema)]
struct Embedding {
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
pub(super) struct PoolingUsage {
    pub prompt_tokens: usize,
    total_tokens: usize,
    /// How many inputs were cut short.
    truncated_inputs: usize,
}

impl From<InputUsage> for PoolingUsage {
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
            EmbeddingInput::Text(_) | EmbeddingInput::Tokens(_) => 1,
            EmbeddingInput::Texts(texts) => texts.len(),
            EmbeddingInput::TokenLists(lists) => lists.len(),
        }
    }

    /// Runs it on `model`, which the response calls `name`.
    pub async fn send(self, model: &Model, name: &str) -> Result<EmbeddingsResponse, ApiError> {
        foreign::refuse(&self.other_fields, &[foreign::EMBEDDINGS, foreign::POOLING])?;
        // LangChain sends tiktoken's ids by default, which would give meaningless vectors.
        let has_token_ids = matches!(self.input, EmbeddingInput::Tokens(_) | EmbeddingInput::TokenLists(_));
        if has_token_ids && self.model_token_ids != Some(true) {
            let reason = "token ids from another tokenizer mean nothing to this model, so send text; in LangChain, \
                          set `check_embedding_ctx_length=False`. For this model's own ids, set `model_token_ids` to true";
            return Err(ApiError::invalid("input", reason));
        }
        let mut request =
            EmbeddingRequest::builder().with_truncate_sequence(self.truncate_sequence == Some(true));
        request = match self.input {
            EmbeddingInput::Text(text) => request.add_prompt(text),
            EmbeddingInput::Texts(texts) => request.add_prompts(texts),
            EmbeddingInput::Tokens(tokens) => request.add_tokens(tokens),
            EmbeddingInput::TokenLists(lists) => request.add_tokens_batch(lists),
        };
        let dimensions = at_least_one("dimensions", self.dimensions)?;
        request = set_optional(request, dimensions, EmbeddingRequest::with_dimensions);
        request = set_optional(request, self.prompt_name, EmbeddingRequest::with_prompt_name);
        request = set_optional(request, self.normalize, EmbeddingRequest::with_normalize);
        let response = model.send_embedding_request(request).await?;

        let encoding = self.encoding_format.unwrap_or(Encoding::Float);
        let mut data = Vec::new();
        for (index, values) in response.embeddings.into_iter().enumerate() {
            data.push(Embedding { object: "embedding", index, embedding: encoding.encode(values) });
        }
        Ok(EmbeddingsResponse { object: "list", model: name.into(), data, usage: response.usage.into() })
    }
}

impl EmbeddingsResponse {
    /// The tokens in all the inputs.
    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }
}

impl Encoding {
    fn encode(self, values: Vec<f32>) -> Vector {
        match self {
            Self::Float => Vector::Floats(values),
            Self::Base64 => {
                let bytes: Vec<u8> = values.into_iter().flat_map(f32::to_le_bytes).collect();
                Vector::Base64(BASE64_STANDARD.encode(bytes))
            }
        }
    }
}
