//! `/v1/messages`, which is Anthropic's API.

use axum::Json;
use axum::response::Response;
use hanzo_engine::anthropic::MessagesRequest;
use hanzo_engine::preprocess;
use schemars::JsonSchema;
use serde::Serialize;

use super::body::Body;
use super::generate::respond;
use super::resolve::{GenerationModel, Models};
use super::{HttpError, State};

pub(super) const ROUTE: &str = "/v1/messages";

#[derive(Serialize, JsonSchema)]
pub(super) struct TokenCount {
    input_tokens: usize,
}

pub(super) async fn create(
    app: State,
    models: Models,
    Body(mut request, memory): Body<MessagesRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slot = app.admission.admit_sequences(1)?;
    let reply = with_host_options(&app, request).send(&model, &name).await?;
    drop(memory);
    respond(app, name, reply, slot, None).await
}

pub(super) async fn count_tokens(
    app: State,
    models: Models,
    Body(request, _memory): Body<MessagesRequest>,
) -> Result<Json<TokenCount>, HttpError> {
    let model = models.for_generation(request.model()).await?.model;
    let _slot = app.admission.admit_sequences(1)?;
    let request = with_host_options(&app, request);
    Ok(Json(TokenCount { input_tokens: preprocess(move || request.count_tokens(&model)).await?? }))
}

/// Gives a request the server's rules for media, and the tools that the server runs.
fn with_host_options(app: &State, request: MessagesRequest) -> MessagesRequest {
    request.with_media_access(app.config.media.clone()).with_toolbox(app.config.toolbox.clone())
}
