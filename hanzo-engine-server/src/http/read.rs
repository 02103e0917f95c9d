//! `/v1/embeddings`, `/v1/rerank` and `/v1/classify`.

use axum::Json;
use hanzo_engine::ModelKind;
use hanzo_engine::openai::{
    ApiError, ClassifyRequest, ClassifyResponse, EmbeddingsRequest, EmbeddingsResponse, RerankRequest,
    RerankResponse,
};
use tokio::sync::OwnedSemaphorePermit;

use super::body::Body;
use super::{App, Refusal, State};

const MAX_INPUTS: usize = 4096;

pub(super) async fn embeddings(
    app: State,
    Body(request, _share): Body<EmbeddingsRequest>,
) -> Result<Json<EmbeddingsResponse>, Refusal> {
    embed(&app, request).await.map(Json)
}

pub(super) async fn embed(app: &App, request: EmbeddingsRequest) -> Result<EmbeddingsResponse, Refusal> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Embedding)?;
    let _place = admit(app, "input", request.inputs())?;
    Ok(request.send(&model, &name).await?)
}

pub(super) async fn rerank(
    app: State,
    Body(request, _share): Body<RerankRequest>,
) -> Result<Json<RerankResponse>, Refusal> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Classification)?;
    let _place = admit(&app, "documents", request.inputs())?;
    Ok(Json(request.send(&model, &name).await?))
}

pub(super) async fn classify(
    app: State,
    Body(request, _share): Body<ClassifyRequest>,
) -> Result<Json<ClassifyResponse>, Refusal> {
    let (name, model) = app.suited_model(request.model(), |kind| kind == ModelKind::Classification)?;
    let _place = admit(&app, "input", request.inputs())?;
    Ok(Json(request.send(&model, &name).await?))
}

/// A request takes one place in the queue, however many inputs it has.
fn admit(app: &App, field: &str, inputs: usize) -> Result<OwnedSemaphorePermit, Refusal> {
    if !(1..=MAX_INPUTS).contains(&inputs) {
        return Err(ApiError::invalid(field, format!("it must have from 1 to {MAX_INPUTS} items")).into());
    }
    app.admission.admit_answers(1)
}
