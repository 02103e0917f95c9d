//! `/v1/messages`, which is Anthropic's API.

use axum::Json;
use axum::extract::Request;
use axum::http::header;
use axum::middleware::Next;
use axum::response::Response;
use hanzo_engine::anthropic::{MessagesRequest, error_json};
use hanzo_engine::openai::ApiError;
use hanzo_engine::preprocess;
use schemars::JsonSchema;
use serde::Serialize;

use super::body::Body;
use super::generate::respond;
use super::models::GenerationModel;
use super::{HttpError, State};

pub(super) const ROUTE: &str = "/v1/messages";

#[derive(Serialize, JsonSchema)]
pub(super) struct TokenCount {
    input_tokens: usize,
}

pub(super) async fn create(
    app: State,
    Body(mut request, memory): Body<MessagesRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = app.generation_model(request.model())?;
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
    Body(request, _memory): Body<MessagesRequest>,
) -> Result<Json<TokenCount>, HttpError> {
    let model = app.generation_model(request.model())?.model;
    let _slot = app.admission.admit_sequences(1)?;
    let request = with_host_options(&app, request);
    Ok(Json(TokenCount { input_tokens: preprocess(move || request.count_tokens(&model)).await?? }))
}

/// Gives a request the server's rules for media, and the tools that the server runs.
fn with_host_options(app: &State, request: MessagesRequest) -> MessagesRequest {
    request.with_media_access(app.config.media.clone()).with_toolbox(app.config.toolbox.clone())
}

/// Gives Anthropic's shape to the errors of these routes, whichever layer they come from.
pub(super) async fn convert_errors(request: Request, next: Next) -> Response {
    let is_anthropic_route = request.uri().path().starts_with(ROUTE);
    let mut response = next.run(request).await;
    let error = response.extensions_mut().remove::<ApiError>();
    if is_anthropic_route && let Some(error) = error {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error_json(&error).to_string().into();
    }
    response
}
