//! `/v1/embeddings`, `/v1/rerank` and `/v1/classify`.

use axum::Json;
use axum::response::Response;
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{
    ApiError, ClassifyRequest, ClassifyResponse, EmbeddingsRequest, EmbeddingsResponse, RerankRequest,
};
use tokio::sync::OwnedSemaphorePermit;

use super::body::{Body, json_response};
use super::{AppState, HttpError, State};

const MAX_INPUTS: usize = 4096;
/// Each value of a vector is held as a float, and then as text.
const BYTES_PER_VALUE: usize = 16;

pub(super) async fn embeddings(
    app: State,
    Body(request, mut share): Body<EmbeddingsRequest>,
) -> Result<Response, HttpError> {
    let response = embed(&app, request, &mut share).await?;
    json_response(&response, share)
}

/// `share` grows by the size of the response.
pub(super) async fn embed(
    app: &AppState,
    request: EmbeddingsRequest,
    share: &mut OwnedSemaphorePermit,
) -> Result<EmbeddingsResponse, HttpError> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Embedding)?;
    let _place = admit(app, "input", request.inputs())?;
    let values = request.inputs() * model.embedding_dimensions().unwrap_or(0);
    app.admission.reserve_for_response(share, values * BYTES_PER_VALUE)?;
    Ok(request.send(&model, &name).await?)
}

pub(super) async fn rerank(
    app: State,
    Body(request, share): Body<RerankRequest>,
) -> Result<Response, HttpError> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Classification)?;
    let _place = admit(&app, "documents", request.inputs())?;
    json_response(&request.send(&model, &name).await?, share)
}

pub(super) async fn classify(
    app: State,
    Body(request, _share): Body<ClassifyRequest>,
) -> Result<Json<ClassifyResponse>, HttpError> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Classification)?;
    let _place = admit(&app, "input", request.inputs())?;
    Ok(Json(request.send(&model, &name).await?))
}

/// A request takes one place in the queue, however many inputs it has.
fn admit(app: &AppState, field: &str, inputs: usize) -> Result<OwnedSemaphorePermit, HttpError> {
    if !(1..=MAX_INPUTS).contains(&inputs) {
        return Err(ApiError::invalid(field, format!("it must have from 1 to {MAX_INPUTS} items")).into());
    }
    app.admission.admit_answers(1)
}
