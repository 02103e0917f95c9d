//! `/v1/responses`.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use hanzo_engine::openai::{ApiError, ResponsesRequest};
use serde_json::{Value, json};

use super::body::Body;
use super::generate::respond;
use super::{HttpError, State};

type Id = Result<Path<String>, PathRejection>;

pub(super) async fn create(
    app: State,
    Body(request, mut share): Body<ResponsesRequest>,
) -> Result<Response, HttpError> {
    let (name, model, is_adapter) = app.generator(request.model())?;
    let request = if is_adapter { request.with_default_adapter(&name) } else { request };
    let place = app.admission.admit_answers(1)?;
    app.admission.grow_share(&mut share, request.stored_memory_needed(&app.responses))?;
    let request =
        request.with_media_access(app.options.media.clone()).with_toolbox(app.options.toolbox.clone());
    let reply = request.send(&model, &name, &app.responses).await?;
    // The reply keeps the request's input and tools until it ends, to repeat and store them.
    respond(app, name, reply, (place, share), None).await
}

pub(super) async fn retrieve(app: State, id: Id) -> Result<impl IntoResponse, HttpError> {
    Ok(([(header::CONTENT_TYPE, "application/json")], app.responses.get(&text_of(id)?)?))
}

pub(super) async fn delete(app: State, id: Id) -> Result<Json<Value>, HttpError> {
    let id = text_of(id)?;
    app.responses.delete(&id)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn text_of(id: Id) -> Result<String, ApiError> {
    id.map(|id| id.0).map_err(|error| ApiError::invalid("id", error.body_text()))
}
