//! `/tokenize`, `/detokenize` and `/apply-template`, in the shapes that llama.cpp's server has.

use axum::response::Response;
use hanzo_engine::openai::{ApiError, ChatRequest};
use hanzo_engine::{ModelKind, preprocess};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::{Body, json_response};
use super::resolve::Models;
use super::{HttpError, State};

/// At worst each byte of a text is a token, which is held as an id and then as JSON.
const RESPONSE_BYTES_PER_BYTE: usize = 8;

#[derive(Deserialize, JsonSchema)]
pub(super) struct TokenizeRequest {
    model: Option<String>,
    /// Control tokens in it are parsed.
    content: String,
    /// Add the tokens that the model expects around a text, such as a start token.
    add_special: Option<bool>,
    // The rest are llama.cpp's and vLLM's, and are read only to refuse the values that would change the response.
    #[schemars(skip)]
    add_special_tokens: Option<bool>,
    #[schemars(skip)]
    parse_special: Option<bool>,
    #[schemars(skip)]
    with_pieces: Option<bool>,
    #[schemars(skip)]
    return_token_strs: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct DetokenizeRequest {
    model: Option<String>,
    tokens: Vec<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Tokens {
    tokens: Vec<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Text {
    content: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct RenderedPrompt {
    prompt: String,
}

impl TokenizeRequest {
    /// Refuses the fields of llama.cpp and vLLM that would change the response.
    fn refuse_foreign_fields(&self) -> Result<(), ApiError> {
        let (field, advice) =
            if self.add_special_tokens.is_some_and(|add| add != (self.add_special == Some(true))) {
                ("add_special_tokens", "use `add_special`")
            } else if self.parse_special == Some(false) {
                ("parse_special", "control tokens in `content` are always parsed")
            } else if self.with_pieces == Some(true) {
                ("with_pieces", "use /detokenize")
            } else if self.return_token_strs == Some(true) {
                ("return_token_strs", "use /detokenize")
            } else {
                return Ok(());
            };
        Err(ApiError::invalid(field, advice).with_code("unsupported_parameter"))
    }
}

pub(super) async fn tokenize(
    app: State,
    models: Models,
    Body(request, mut memory): Body<TokenizeRequest>,
) -> Result<Response, HttpError> {
    request.refuse_foreign_fields()?;
    let model = models.any(request.model.as_deref()).await?.model;
    let _slot = app.admission.admit_sequences(1)?;
    memory.grow_for_response(request.content.len() * RESPONSE_BYTES_PER_BYTE)?;
    let tokens =
        preprocess(move || model.tokenize(&request.content, request.add_special == Some(true))).await?;
    let tokens = tokens.map_err(|error| ApiError::from(error).renaming("prompt", "content"))?;
    json_response(&Tokens { tokens }, memory)
}

pub(super) async fn detokenize(
    app: State,
    models: Models,
    Body(request, memory): Body<DetokenizeRequest>,
) -> Result<Response, HttpError> {
    let model = models.any(request.model.as_deref()).await?.model;
    let _slot = app.admission.admit_sequences(1)?;
    let content = preprocess(move || model.detokenize(&request.tokens, false)).await??;
    json_response(&Text { content }, memory)
}

pub(super) async fn apply_template(
    app: State,
    models: Models,
    Body(request, memory): Body<ChatRequest>,
) -> Result<Response, HttpError> {
    let model = models.of_kind(request.model(), ModelKind::generates).await?.model;
    let _slot = app.admission.admit_sequences(1)?;
    let chat = app.with_host_options(request).to_chat()?;
    let prompt = preprocess(move || model.apply_chat_template(chat)).await??;
    json_response(&RenderedPrompt { prompt }, memory)
}
