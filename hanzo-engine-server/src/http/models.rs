//! Listing, loading and unloading models.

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
    /// Its name.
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
    fn new((id, model): (String, Model)) -> Self {
        Self {
            id,
            object: "model",
            created: 0,
            owned_by: "local",
            kind: model.kind().to_string(),
            context_length: model.context_length(),
            parent: None,
        }
    }

    pub(super) fn of_adapter(id: String, (parent, model): (String, Model)) -> Self {
        Self { parent: Some(parent), ..Self::new((id, model)) }
    }
}

impl AppState {
    /// The model that a request names, with its own name.
    pub(super) fn model(&self, name: Option<&str>) -> Result<(String, Model), HttpError> {
        self.suited_model(name, |_| true)
    }

    /// The same, where `default` is the first model of a kind that suits the route.
    pub(super) fn suited_model(
        &self,
        name: Option<&str>,
        suits: fn(ModelKind) -> bool,
    ) -> Result<(String, Model), HttpError> {
        if self.options.models.list().is_empty() {
            return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "no model is loaded yet"));
        }
        Ok(self
            .options
            .models
            .get_suited(name.filter(|name| !name.is_empty()).unwrap_or("default"), suits)?)
    }
}

pub(super) async fn health(app: State) -> Result<Json<Health>, HttpError> {
    app.options.models.list().iter().try_for_each(|(_, model)| model.check_health())?;
    app.model(None).map(|_| Json(Health { status: "ok" }))
}

pub(super) async fn list(app: State) -> Json<ModelList> {
    let models = app.options.models.list();
    let adapters = models.iter().flat_map(|parent| {
        parent.1.adapters().into_iter().map(|name| ModelEntry::of_adapter(name, parent.clone()))
    });
    Json(ModelList {
        object: "list",
        data: models.iter().cloned().map(ModelEntry::new).chain(adapters).collect(),
    })
}

pub(super) async fn describe(
    app: State,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<ModelEntry>, HttpError> {
    let name = name.map_err(|error| ApiError::invalid("model", error.body_text()))?;
    Ok(Json(match app.owner_of(&name) {
        Some(parent) => ModelEntry::of_adapter(name.0, parent),
        None => ModelEntry::new(app.model(Some(&name))?),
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
    // A task of its own, so that a client that tires of waiting does not throw the work away.
    let loading = tokio::spawn(async move {
        let (_turn, name) = (LOADING.lock().await, settings.name());
        if app.options.models.list().iter().any(|(taken, _)| taken == name) {
            let message =
                format!("a model named `{name}` is loaded already; unload it, or give this one a `name`");
            return Err(HttpError(ApiError::new(StatusCode::CONFLICT, message).with_param("name")));
        }
        let model = async { settings.builder()?.build().await }.await.map_err(HttpError::from_loading)?;
        app.options.models.insert(name, model.clone())?;
        Ok(Json(ModelEntry::new((name.into(), model))))
    });
    loading.await?
}

pub(super) async fn unload(
    app: State,
    _: Operator,
    Body(request, _): Body<UnloadRequest>,
) -> Result<Json<Unloaded>, HttpError> {
    let id = app.options.models.unload(&request.model).await?;
    tracing::info!("unloaded {id}");
    Ok(Json(Unloaded::new(id)))
}
