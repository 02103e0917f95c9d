//! `/v1/models` and `/health`, and how a request's `model` is resolved to a loaded model or one of its adapters.

use axum::Json;
use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::StatusCode;
use hanzo_engine::openai::ApiError;
use hanzo_engine::{Model, ModelKind};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::access::Operator;
use super::body::Body;
use super::{AppState, HttpError, State};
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
    context_length: usize,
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

/// A loaded model, and the name that responses call it.
#[derive(Clone)]
pub(super) struct NamedModel {
    pub name: String,
    pub model: Model,
}

/// The model for a request that generates text.
pub(super) struct GenerationModel {
    pub name: String,
    pub model: Model,
    /// Whether `name` is that of one of the model's adapters, which the request then uses by default.
    pub is_adapter: bool,
}

impl ModelEntry {
    fn new(id: &str, model: &Model) -> Self {
        Self {
            id: id.into(),
            object: "model",
            created: 0,
            owned_by: "local",
            kind: model.kind().to_string(),
            context_length: model.context_length(),
            parent: None,
        }
    }

    pub(super) fn for_adapter(id: &str, parent: &NamedModel) -> Self {
        Self { parent: Some(parent.name.clone()), ..Self::new(id, &parent.model) }
    }
}

impl AppState {
    pub(super) fn loaded_models(&self) -> Vec<NamedModel> {
        self.config.models.list().into_iter().map(|(name, model)| NamedModel { name, model }).collect()
    }

    /// The model that a request names, of any kind.
    pub(super) fn model(&self, name: Option<&str>) -> Result<NamedModel, HttpError> {
        self.model_of_kind(name, |_| true)
    }

    /// The model that a request names, where `default` or no name is the first whose kind suits the route.
    pub(super) fn model_of_kind(
        &self,
        name: Option<&str>,
        suits: fn(ModelKind) -> bool,
    ) -> Result<NamedModel, HttpError> {
        if self.config.models.list().is_empty() {
            return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "no model is loaded yet"));
        }
        let name = name.filter(|name| !name.is_empty()).unwrap_or("default");
        let (name, model) = self.config.models.get_suited(name, suits)?;
        Ok(NamedModel { name, model })
    }

    /// The model for a request that generates text, whose `model` may also name an adapter.
    pub(super) fn generation_model(&self, name: Option<&str>) -> Result<GenerationModel, HttpError> {
        if let Some(adapter) = name
            && let Some(parent) = self.adapter_parent(adapter)
        {
            return Ok(GenerationModel { name: adapter.into(), model: parent.model, is_adapter: true });
        }
        let NamedModel { name, model } = self.model_of_kind(name, ModelKind::generates)?;
        Ok(GenerationModel { name, model, is_adapter: false })
    }

    /// The first model that has an adapter of this name. A model's own name is never taken for an adapter's.
    pub(super) fn adapter_parent(&self, adapter: &str) -> Option<NamedModel> {
        let models = self.loaded_models();
        if models.iter().any(|loaded| loaded.name == adapter) {
            return None;
        }
        models.into_iter().find(|loaded| loaded.model.adapters().iter().any(|name| name == adapter))
    }
}

pub(super) async fn health(app: State) -> Result<Json<Health>, HttpError> {
    for loaded in app.loaded_models() {
        loaded.model.check_health()?;
    }
    // A server with no model is not ready either.
    app.model(None)?;
    Ok(Json(Health { status: "ok" }))
}

/// Lists the models, and then their adapters.
pub(super) async fn list(app: State) -> Json<ModelList> {
    let models = app.loaded_models();
    let mut data: Vec<_> = models.iter().map(|loaded| ModelEntry::new(&loaded.name, &loaded.model)).collect();
    for parent in &models {
        for adapter in parent.model.adapters() {
            data.push(ModelEntry::for_adapter(&adapter, parent));
        }
    }
    Json(ModelList { object: "list", data })
}

pub(super) async fn describe(
    app: State,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelEntry>, HttpError> {
    let name = name.map_err(|error| ApiError::invalid("model", error.body_text()))?;
    if let Some(parent) = app.adapter_parent(&name) {
        return Ok(Json(ModelEntry::for_adapter(&name, &parent)));
    }
    let NamedModel { name, model } = app.model(Some(&name))?;
    Ok(Json(ModelEntry::new(&name, &model)))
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
    let id = app.config.models.unload(&request.model).await?;
    tracing::info!("unloaded {id}");
    Ok(Json(Unloaded::new(id)))
}
