//! Tokenizing and templating, without generating.

use axum::Json;
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{ApiError, ChatRequest};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;

use super::body::Body;
use super::{Refusal, State};

#[derive(Deserialize, JsonSchema)]
pub(super) struct TokenizeRequest {
    model: Option<String>,
    /// Control tokens in it are parsed.
    content: String,
    /// Add the tokens that the model expects around a text, such as a start token.
    add_special: Option<bool>,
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

pub(super) async fn tokenize(
    app: State,
    Body(request, _share): Body<TokenizeRequest>,
) -> Result<Json<Tokens>, Refusal> {
    let (_, model) = app.model(request.model.as_deref())?;
    let tokens =
        spawn_blocking(move || model.tokenize(&request.content, request.add_special == Some(true))).await?;
    Ok(Json(Tokens { tokens: tokens.map_err(|error| ApiError::from(error).renaming("prompt", "content"))? }))
}

pub(super) async fn detokenize(
    app: State,
    Body(request, _share): Body<DetokenizeRequest>,
) -> Result<Json<Text>, Refusal> {
    let (_, model) = app.model(request.model.as_deref())?;
    Ok(Json(Text { content: spawn_blocking(move || model.detokenize(&request.tokens, false)).await?? }))
}

pub(super) async fn apply_template(
    app: State,
    Body(request, _share): Body<ChatRequest>,
) -> Result<Json<RenderedPrompt>, Refusal> {
    let (_, model) = app.suited_model(request.model(), ModelKind::generates)?;
    let chat = request
        .with_media_access(app.options.media.clone())
        .with_toolbox(app.options.toolbox.clone())
        .to_chat()?;
    Ok(Json(RenderedPrompt { prompt: spawn_blocking(move || model.apply_chat_template(chat)).await?? }))
}
