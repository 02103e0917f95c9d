//! Ollama's API, under `/api`. Its streams are lines of JSON, and not server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{FutureExt, Stream, StreamExt, stream};
use hanzo_engine::ollama::{
    API_VERSION, EmbedRequest, EmbedResponse, GenerationRequest, ModelDescription, ModelRequest, Route,
    error_json,
};
use hanzo_engine::{KeepAlive, ModelKind, OnDemandModels, OnDemandOptions};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::access::Operator;
use super::admission::MemoryReservation;
use super::body::{Body, json_response};
use super::generate::ReplyReader;
use super::request_log::RequestLog;
use super::resolve::{Described, GenerationModel, Models, NamedModel};
use super::{AppState, HttpError, State, pooling};

/// The least time between two reports of a pull's progress.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

pub(super) fn routes() -> Router<Arc<AppState>> {
    let version =
        json!({"version": API_VERSION, "engine": concat!("hanzo-engine ", env!("CARGO_PKG_VERSION"))});
    Router::new()
        .route("/api/chat", post(|app, models, body| answer(Route::Chat, app, models, body)))
        .route("/api/generate", post(|app, models, body| answer(Route::Generate, app, models, body)))
        .route("/api/embed", post(embed))
        .route("/api/embeddings", post(embed_one))
        .route("/api/tags", get(tags))
        .route("/api/show", post(show))
        .route("/api/ps", get(running))
        .route("/api/pull", post(pull))
        .route("/api/version", get(Json(version)))
}

async fn answer(
    route: Route,
    app: State,
    models: Models,
    Body(mut request, memory): Body<GenerationRequest>,
) -> Result<Response, HttpError> {
    let started_at = Instant::now();
    let keep_alive = request.keep_alive()?;
    let models = models.keeping_alive(keep_alive);
    if request.is_empty(route) && keep_alive == Some(KeepAlive::For(Duration::ZERO)) {
        unload(&app, &models, request.model().unwrap_or_default()).await?;
        return Ok(Json(request.empty_response(route, "unload")).into_response());
    }
    let GenerationModel { name, model, is_adapter } = models.for_generation(request.model()).await?;
    if request.is_empty(route) {
        return Ok(Json(request.empty_response(route, "load")).into_response());
    }
    if is_adapter {
        request = request.with_default_adapter(&name);
    }
    let slot = app.admission.admit_sequences(1)?;
    let request = request.with_toolbox(app.config.toolbox.clone());
    let reply = request.send(route, &model, &name, started_at.elapsed()).await?;
    drop(memory);

    let reader = ReplyReader::new(app, name, reply, slot);
    if !reader.is_streamed() {
        return reader.into_whole().await;
    }
    Ok(json_lines(stream::unfold(reader, |mut reader| async move {
        let line = match reader.next_document().await? {
            Ok(document) => document.json,
            Err(error) => error_json(&error).to_string(),
        };
        Some((line, reader))
    })))
}

/// Unloads a model that was loaded on demand. One that the operator named stays.
async fn unload(app: &AppState, models: &Models, name: &str) -> Result<(), HttpError> {
    models.describe(name).await?;
    if let Some(on_demand) = app.on_demand_for(name) {
        models.caller.require_operator()?;
        on_demand.unload(name).await?;
    }
    Ok(())
}

async fn embed(
    app: State,
    models: Models,
    Body(request, mut memory): Body<EmbedRequest>,
) -> Result<Response, HttpError> {
    let response = run_embedding(&app, models, request, &mut memory).await?;
    json_response(&response, memory)
}

async fn embed_one(
    app: State,
    models: Models,
    Body(request, mut memory): Body<EmbedRequest>,
) -> Result<Json<Value>, HttpError> {
    let response = run_embedding(&app, models, request, &mut memory).await?;
    Ok(Json(json!({"embedding": response.embeddings.into_iter().next().unwrap_or_default()})))
}

async fn run_embedding(
    app: &AppState,
    models: Models,
    request: EmbedRequest,
    memory: &mut MemoryReservation,
) -> Result<EmbedResponse, HttpError> {
    let started_at = Instant::now();
    let models = models.keeping_alive(request.keep_alive()?);
    let NamedModel { name, model } =
        models.of_kind(request.model(), |kind| kind == ModelKind::Embedding).await?;
    let _slot = pooling::admit_embedding(app, &model, request.texts().len().max(1), memory)?;
    let log = RequestLog::start(name.clone());
    let response = request.send(&model, &name, started_at.elapsed()).await?;
    log.read(response.prompt_eval_count);
    Ok(response)
}

/// Lists the models that this API has a use for: those that generate or embed.
async fn tags(app: State, models: Models) -> Result<Json<Value>, HttpError> {
    let is_listed = |kind: ModelKind| kind.generates() || kind == ModelKind::Embedding;
    let loaded = if models.loadable().is_some() { app.resident_models() } else { app.loaded_models() };
    let mut entries = Vec::new();
    for each in loaded.iter().filter(|each| is_listed(each.model.kind())) {
        entries.push(app.describe(each).tags_entry());
    }
    if let Some(on_demand) = models.loadable() {
        for available in on_demand.available().await? {
            if available.info.kind.is_some_and(is_listed)
                && loaded.iter().all(|each| each.name != available.name)
            {
                entries.push(ModelDescription::from(available).tags_entry());
            }
        }
    }
    Ok(Json(json!({"models": entries})))
}

async fn show(
    app: State,
    models: Models,
    Body(request, _): Body<ModelRequest>,
) -> Result<Json<Value>, HttpError> {
    let description = match models.describe(request.model()?).await? {
        Described::Loaded(loaded) => app.describe(&loaded),
        Described::Available(available) => (*available).into(),
    };
    Ok(Json(description.show()))
}

async fn running(app: State) -> Json<Value> {
    let mut entries = Vec::new();
    for resident in app.resident_models() {
        entries.push(app.describe(&resident).ps_entry(&resident.model, None));
    }
    for loaded in app.config.on_demand.iter().flat_map(OnDemandModels::loaded) {
        let expires_at = loaded.expires_at;
        let loaded = NamedModel::from(loaded);
        entries.push(app.describe(&loaded).ps_entry(&loaded.model, expires_at));
    }
    Json(json!({"models": entries}))
}

/// Downloads a model from the Hub. If the client hangs up, the download stops, and a later one resumes it.
async fn pull(app: State, _: Operator, Body(request, _): Body<ModelRequest>) -> Result<Response, HttpError> {
    let name = request.model()?.to_owned();
    let (progress, updates) = watch::channel(json!({"status": "pulling manifest"}));
    let pulling = async move {
        // Apps pull their model before they use it, and the operator may have given this name to a file.
        if app.resident_models().iter().all(|resident| resident.name != name) {
            let models = app
                .config
                .on_demand
                .clone()
                .unwrap_or_else(|| OnDemandModels::new(OnDemandOptions::default()));
            let report = move |file: &str, completed: u64, total: u64| {
                let status = format!("pulling {file}");
                progress.send_replace(
                    json!({"status": status, "digest": file, "total": total, "completed": completed}),
                );
            };
            models.download(&name, report).await.map_err(HttpError::from_loading)?;
        }
        Ok::<_, HttpError>(json!({"status": "success"}))
    };
    if !request.is_streamed() {
        return Ok(Json(pulling.await?).into_response());
    }

    let outcome =
        pulling.map(|outcome| outcome.unwrap_or_else(|HttpError(error)| error_json(&error))).shared();
    let first = updates.borrow().clone();
    let later = stream::unfold(updates, |mut updates| async move {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        updates.changed().await.ok()?;
        let update = updates.borrow_and_update().clone();
        Some((update, updates))
    });
    let lines = stream::iter([first]).chain(later.take_until(outcome.clone())).chain(stream::once(outcome));
    Ok(json_lines(lines.map(|line| line.to_string())))
}

fn json_lines(lines: impl Stream<Item = String> + Send + 'static) -> Response {
    let body = axum::body::Body::from_stream(lines.map(|line| Ok::<_, Infallible>(line + "\n")));
    // Proxies such as nginx would otherwise hold the lines back.
    ([("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")], body).into_response()
}

impl AppState {
    fn describe(&self, loaded: &NamedModel) -> ModelDescription {
        ModelDescription::of_loaded(&loaded.name, &loaded.model, self.started_at)
    }
}
