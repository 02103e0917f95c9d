//! `/v1/responses`: creating a response, and getting or deleting a stored one.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use hanzo_engine::openai::{ApiError, ResponsesRequest};
use serde_json::{Value, json};

use super::body::Body;
use super::generate::respond;
use super::resolve::{GenerationModel, Models};
use super::{HttpError, State};

type IdPath = Result<Path<String>, PathRejection>;

pub(super) async fn create(
    app: State,
    models: Models,
    Body(mut request, mut memory): Body<ResponsesRequest>,
) -> Result<Response, HttpError> {
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slot = app.admission.admit_sequences(1)?;
    memory.grow(request.stored_memory_needed(&app.responses))?;
    let request =
        request.with_media_access(app.config.media.clone()).with_toolbox(app.config.toolbox.clone());
    let reply = request.send(&model, &name, &app.responses).await?;
    // The reply keeps the request's input and tools until it ends, to repeat and store them.
    respond(app, name, reply, (slot, memory), None).await
}

pub(super) async fn retrieve(app: State, id: IdPath) -> Result<impl IntoResponse, HttpError> {
    Ok(([(header::CONTENT_TYPE, "application/json")], app.responses.get(&extract_id(id)?)?))
}

pub(super) async fn delete(app: State, id: IdPath) -> Result<Json<Value>, HttpError> {
    let id = extract_id(id)?;
    app.responses.delete(&id)?;
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}

fn extract_id(id: IdPath) -> Result<String, ApiError> {
    id.map(|id| id.0).map_err(|error| ApiError::invalid("id", error.body_text()))
}
