//! The routes of pooling models: `/v1/embeddings`, `/v1/rerank` and `/v1/classify`.

use axum::Json;
use axum::response::Response;
use hanzo_engine::openai::{
    ApiError, ClassifyRequest, ClassifyResponse, EmbeddingsRequest, EmbeddingsResponse, RerankRequest,
};
use hanzo_engine::{Model, ModelKind};
use tokio::sync::OwnedSemaphorePermit;

use super::admission::MemoryReservation;
use super::body::{Body, json_response};
use super::request_log::RequestLog;
use super::resolve::{Models, NamedModel};
use super::{AppState, HttpError, State};

const MAX_INPUTS: usize = 4096;
/// Each value of a vector is held as a float, and then as text.
const BYTES_PER_VALUE: usize = 16;

pub(super) async fn embeddings(
    app: State,
    models: Models,
    Body(request, mut memory): Body<EmbeddingsRequest>,
) -> Result<Response, HttpError> {
    let response = embed(&app, &models, request, &mut memory).await?;
    json_response(&response, memory)
}

/// Runs an embedding request, for this route or for MCP. `memory` grows by the size of the response.
pub(super) async fn embed(
    app: &AppState,
    models: &Models,
    request: EmbeddingsRequest,
    memory: &mut MemoryReservation,
) -> Result<EmbeddingsResponse, HttpError> {
    let NamedModel { name, model } =
        models.of_kind(request.model(), |kind| kind == ModelKind::Embedding).await?;
    let _slot = admit_embedding(app, &model, request.inputs(), memory)?;
    let log = RequestLog::start(name.clone());
    let response = request.send(&model, &name).await?;
    log.read(response.prompt_tokens());
    Ok(response)
}

/// Takes a slot in the queue, and grows `memory` by the size of the vectors.
pub(super) fn admit_embedding(
    app: &AppState,
    model: &Model,
    inputs: usize,
    memory: &mut MemoryReservation,
) -> Result<OwnedSemaphorePermit, HttpError> {
    let slot = admit(app, "input", inputs)?;
    memory.grow_for_response(inputs * model.embedding_dimensions().unwrap_or(0) * BYTES_PER_VALUE)?;
    Ok(slot)
}

pub(super) async fn rerank(
    app: State,
    models: Models,
    Body(request, memory): Body<RerankRequest>,
) -> Result<Response, HttpError> {
    let NamedModel { name, model } =
        models.of_kind(request.model(), |kind| kind == ModelKind::Classification).await?;
    let _slot = admit(&app, "documents", request.inputs())?;
    let log = RequestLog::start(name.clone());
    let response = request.send(&model, &name).await?;
    log.read(response.prompt_tokens());
    json_response(&response, memory)
}

pub(super) async fn classify(
    app: State,
    models: Models,
    Body(request, _memory): Body<ClassifyRequest>,
) -> Result<Json<ClassifyResponse>, HttpError> {
    let NamedModel { name, model } =
        models.of_kind(request.model(), |kind| kind == ModelKind::Classification).await?;
    let _slot = admit(&app, "input", request.inputs())?;
    let log = RequestLog::start(name.clone());
    let response = request.send(&model, &name).await?;
    log.read(response.prompt_tokens());
    Ok(Json(response))
}

/// A request takes one slot in the queue, however many inputs it has.
fn admit(app: &AppState, field: &str, inputs: usize) -> Result<OwnedSemaphorePermit, HttpError> {
    if !(1..=MAX_INPUTS).contains(&inputs) {
        return Err(ApiError::invalid(field, format!("it must have from 1 to {MAX_INPUTS} items")).into());
    }
    app.admission.admit_sequences(1)
}
