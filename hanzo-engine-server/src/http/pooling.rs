//! The routes of pooling models: `/v1/embeddings`, `/v1/rerank` and `/v1/classify`.

use axum::Json;
use axum::response::Response;
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{
    ApiError, ClassifyRequest, ClassifyResponse, EmbeddingsRequest, EmbeddingsResponse, RerankRequest,
};
use tokio::sync::OwnedSemaphorePermit;

use super::admission::MemoryReservation;
use super::body::{Body, json_response};
use super::models::NamedModel;
use super::{AppState, HttpError, State};

const MAX_INPUTS: usize = 4096;
/// Each value of a vector is held as a float, and then as text.
const BYTES_PER_VALUE: usize = 16;

pub(super) async fn embeddings(
    app: State,
    Body(request, mut memory): Body<EmbeddingsRequest>,
) -> Result<Response, HttpError> {
    let response = embed(&app, request, &mut memory).await?;
    json_response(&response, memory)
}

/// Runs an embedding request, for this route or for MCP. `memory` grows by the size of the response.
pub(super) async fn embed(
    app: &AppState,
    request: EmbeddingsRequest,
    memory: &mut MemoryReservation,
) -> Result<EmbeddingsResponse, HttpError> {
    let NamedModel { name, model } =
        app.model_of_kind(request.model(), |kind| kind == ModelKind::Embedding)?;
    let _slot = admit(app, "input", request.inputs())?;
    let values = request.inputs() * model.embedding_dimensions().unwrap_or(0);
    memory.grow_for_response(values * BYTES_PER_VALUE)?;
    Ok(request.send(&model, &name).await?)
}

pub(super) async fn rerank(
    app: State,
    Body(request, memory): Body<RerankRequest>,
) -> Result<Response, HttpError> {
    let NamedModel { name, model } =
        app.model_of_kind(request.model(), |kind| kind == ModelKind::Classification)?;
    let _slot = admit(&app, "documents", request.inputs())?;
    json_response(&request.send(&model, &name).await?, memory)
}

pub(super) async fn classify(
    app: State,
    Body(request, _memory): Body<ClassifyRequest>,
) -> Result<Json<ClassifyResponse>, HttpError> {
    let NamedModel { name, model } =
        app.model_of_kind(request.model(), |kind| kind == ModelKind::Classification)?;
    let _slot = admit(&app, "input", request.inputs())?;
    Ok(Json(request.send(&model, &name).await?))
}

/// A request takes one slot in the queue, however many inputs it has.
fn admit(app: &AppState, field: &str, inputs: usize) -> Result<OwnedSemaphorePermit, HttpError> {
    if !(1..=MAX_INPUTS).contains(&inputs) {
        return Err(ApiError::invalid(field, format!("it must have from 1 to {MAX_INPUTS} items")).into());
    }
    app.admission.admit_sequences(1)
}
