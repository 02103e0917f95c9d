//! Tokenizing and templating, without generating.

use axum::response::Response;
use hanzo_engine::openai::{ApiError, ChatRequest};
use hanzo_engine::{ModelKind, preprocess};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::body::{Body, json_response};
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
    Body(request, mut share): Body<TokenizeRequest>,
) -> Result<Response, HttpError> {
    request.refuse_foreign_fields()?;
    let (_, model) = app.model(request.model.as_deref())?;
    let _place = app.admission.admit_answers(1)?;
    app.admission.reserve_for_response(&mut share, request.content.len() * RESPONSE_BYTES_PER_BYTE)?;
    let tokens =
        preprocess(move || model.tokenize(&request.content, request.add_special == Some(true))).await?;
    let tokens = tokens.map_err(|error| ApiError::from(error).renaming("prompt", "content"))?;
    json_response(&Tokens { tokens }, share)
}

pub(super) async fn detokenize(
    app: State,
    Body(request, share): Body<DetokenizeRequest>,
) -> Result<Response, HttpError> {
    let (_, model) = app.model(request.model.as_deref())?;
    let _place = app.admission.admit_answers(1)?;
    let content = preprocess(move || model.detokenize(&request.tokens, false)).await??;
    json_response(&Text { content }, share)
}

pub(super) async fn apply_template(
    app: State,
    Body(request, share): Body<ChatRequest>,
) -> Result<Response, HttpError> {
    let (_, model) = app.suited_model(request.model(), ModelKind::generates)?;
    let _place = app.admission.admit_answers(1)?;
    let chat = request
        .with_media_access(app.options.media.clone())
        .with_toolbox(app.options.toolbox.clone())
        .to_chat()?;
    let prompt = preprocess(move || model.apply_chat_template(chat)).await??;
    json_response(&RenderedPrompt { prompt }, share)
}
