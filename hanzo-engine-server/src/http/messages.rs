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
use super::{HttpError, State};

pub(super) const ROUTE: &str = "/v1/messages";

#[derive(Serialize, JsonSchema)]
pub(super) struct TokenCount {
    input_tokens: usize,
}

pub(super) async fn create(
    app: State,
    Body(request, share): Body<MessagesRequest>,
) -> Result<Response, HttpError> {
    let (name, model, is_adapter) = app.generator(request.model())?;
    let request = if is_adapter { request.with_default_adapter(&name) } else { request };
    let place = app.admission.admit_answers(1)?;
    let reply = hosted(&app, request).send(&model, &name).await?;
    drop(share);
    respond(app, name, reply, place, None).await
}

pub(super) async fn count_tokens(
    app: State,
    Body(request, _share): Body<MessagesRequest>,
) -> Result<Json<TokenCount>, HttpError> {
    let ((_, model, _), _place) = (app.generator(request.model())?, app.admission.admit_answers(1)?);
    let request = hosted(&app, request);
    Ok(Json(TokenCount { input_tokens: preprocess(move || request.count_tokens(&model)).await?? }))
}

fn hosted(app: &State, request: MessagesRequest) -> MessagesRequest {
    request.with_media_access(app.options.media.clone()).with_toolbox(app.options.toolbox.clone())
}

/// Gives Anthropic's shape to the errors of these routes, whichever layer they come from.
pub(super) async fn reshape_errors(request: Request, next: Next) -> Response {
    let is_ours = request.uri().path().starts_with(ROUTE);
    let mut response = next.run(request).await;
    if let Some(error) = response.extensions_mut().remove::<ApiError>().filter(|_| is_ours) {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error_json(&error).to_string().into();
    }
    response
}
