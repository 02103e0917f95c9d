//! `/v1/models` and `/health`.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use hanzo_engine::openai::ApiError;
use hanzo_engine::{AvailableModel, Model, ModelKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::access::Operator;
use super::body::Body;
use super::resolve::{Described, Models, NamedModel};
use super::{HttpError, State};
use crate::model_settings::{ModelSettings, OPERATOR_ONLY};

#[derive(Serialize, JsonSchema)]
pub(super) struct ModelList {
    object: &'static str,
    data: Vec<ModelEntry>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct ModelEntry {
    id: String,
    object: &'static str,
    /// Always 0.
    created: u64,
    owned_by: &'static str,
    /// `text`, `vision`, `audio`, `embedding`, `classification`, `transcription`, `speech` or `diffusion`.
    kind: String,
    /// The most tokens in a prompt and its answer.
    context_length: Option<usize>,
    /// Whether its chats can have recordings.
    hears: bool,
    /// False for a model that is yet to be loaded on demand.
    loaded: bool,
    /// For an adapter, the model that it is loaded in.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct UnloadRequest {
    /// The name that the model was loaded under.
    #[serde(alias = "model_id")]
    model: String,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Unloaded {
    id: String,
    object: &'static str,
    deleted: bool,
}

impl Unloaded {
    pub(super) fn new(id: String) -> Self {
        Self { id, object: "model", deleted: true }
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Health {
    status: &'static str,
}

impl ModelEntry {
    fn new(id: &str, model: &Model) -> Self {
        Self {
            id: id.into(),
            object: "model",
            created: 0,
            owned_by: "local",
            kind: model.kind().to_string(),
            context_length: Some(model.context_length()),
            hears: model.hears(),
            loaded: true,
            parent: None,
        }
    }

    fn for_available(AvailableModel { name, info, .. }: &AvailableModel) -> Self {
        Self {
            id: name.clone(),
            object: "model",
            created: 0,
            owned_by: "local",
            kind: info.kind.map_or("unsupported".into(), |kind| kind.to_string()),
            context_length: info.context_length,
            hears: info.kind == Some(ModelKind::Audio),
            loaded: false,
            parent: None,
        }
    }

    pub(super) fn for_adapter(id: &str, parent: &NamedModel) -> Self {
        Self { parent: Some(parent.name.clone()), ..Self::new(id, &parent.model) }
    }
}

pub(super) async fn health(app: State) -> Result<Json<Health>, HttpError> {
    // A model that was loaded on demand is loaded again if it fails, so only the others count.
    for resident in app.resident_models() {
        resident.model.check_health()?;
    }
    if app.config.on_demand.is_none() {
        // A server with no model is not ready either.
        app.resident_model("default", |_| true)?;
    }
    Ok(Json(Health { status: "ok" }))
}

/// Lists the loaded models, those that the caller could have loaded, and then the adapters.
pub(super) async fn list(app: State, models: Models) -> Result<Json<ModelList>, HttpError> {
    let loaded = app.loaded_models();
    let mut data: Vec<_> = loaded.iter().map(|loaded| ModelEntry::new(&loaded.name, &loaded.model)).collect();
    if let Some(on_demand) = models.loadable() {
        let mut available = on_demand.available().await?;
        available.retain(|available| loaded.iter().all(|loaded| loaded.name != available.name));
        data.extend(available.iter().map(ModelEntry::for_available));
    }
    for parent in &loaded {
        for adapter in parent.model.adapters() {
            data.push(ModelEntry::for_adapter(&adapter, parent));
        }
    }
    Ok(Json(ModelList { object: "list", data }))
}

pub(super) async fn describe(
    app: State,
    models: Models,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelEntry>, HttpError> {
    let Path(name) = name.map_err(|error| ApiError::invalid("model", error.body_text()))?;
    if let Some(parent) = app.adapter_parent(&name) {
        return Ok(Json(ModelEntry::for_adapter(&name, &parent)));
    }
    Ok(Json(match models.describe(&name).await? {
        Described::Loaded(NamedModel { name, model }) => ModelEntry::new(&name, &model),
        Described::Available(available) => ModelEntry::for_available(&available),
    }))
}

pub(super) async fn load(
    app: State,
    _: Operator,
    Body(settings, _): Body<ModelSettings>,
) -> Result<Json<ModelEntry>, HttpError> {
    /// Two loads at once would each count on the same free memory.
    static LOADING: Mutex<()> = Mutex::const_new(());
    if let Some(option) = OPERATOR_ONLY.into_iter().find(|option| settings.has(option)) {
        return Err(ApiError::invalid(option, "only the operator can name a folder to write in").into());
    }
    // The load is a task of its own, so that it goes on if the client times out.
    let loading = tokio::spawn(async move {
        let _loading = LOADING.lock().await;
        let name = settings.name();
        if app.config.models.list().iter().any(|(taken, _)| taken == name) {
            let message =
                format!("a model named `{name}` is loaded already; unload it, or give this one a `name`");
            return Err(HttpError(ApiError::new(StatusCode::CONFLICT, message).with_param("name")));
        }
        let builder = settings.builder().map_err(HttpError::from_loading)?;
        let model = builder.build().await.map_err(HttpError::from_loading)?;
        app.config.models.insert(name, model.clone())?;
        Ok(Json(ModelEntry::new(name, &model)))
    });
    loading.await?
}

pub(super) async fn unload(
    app: State,
    _: Operator,
    Body(request, _): Body<UnloadRequest>,
) -> Result<Json<Unloaded>, HttpError> {
    if let Some(on_demand) = app.on_demand_for(&request.model)
        && let Some(id) = on_demand.unload(&request.model).await?
    {
        return Ok(Json(Unloaded::new(id)));
    }
    let id = app.config.models.unload(&request.model).await?;
    tracing::info!("unloaded {id}");
    Ok(Json(Unloaded::new(id)))
}
