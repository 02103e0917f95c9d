//! Loading and unloading adapters, under the names that vLLM gives these routes.

use axum::Json;
use hanzo_engine::{Model, ModelKind};
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Operator;
use super::body::Body;
use super::models::{ModelEntry, Unloaded};
use super::{AppState, HttpError, State};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct LoadAdapter {
    /// The name that requests use, as their `model` or in their `adapters`.
    lora_name: String,
    /// A PEFT folder, a GGUF file or a Hub id.
    lora_path: String,
    /// The model to load it in. By default it is the first that generates.
    model: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
pub(super) struct UnloadAdapter {
    lora_name: String,
    /// By default it is the first model that has the adapter.
    model: Option<String>,
}

impl AppState {
    /// The first model with an adapter of this name, unless that is a model's own name.
    pub(super) fn owner_of(&self, adapter: &str) -> Option<(String, Model)> {
        let models = self.options.models.list();
        let is_free = models.iter().all(|(name, _)| name != adapter);
        models.into_iter().find(|(_, model)| is_free && model.adapters().iter().any(|name| name == adapter))
    }

    /// The model for a request's `model`, which may name an adapter, and whether it does.
    pub(super) fn generator(&self, name: Option<&str>) -> Result<(String, Model, bool), HttpError> {
        match name.and_then(|name| Some((name, self.owner_of(name)?))) {
            Some((name, (_, model))) => Ok((name.into(), model, true)),
            None => self.suited_model(name, ModelKind::generates).map(|(name, model)| (name, model, false)),
        }
    }
}

pub(super) async fn load(
    app: State,
    _: Operator,
    Body(request, _): Body<LoadAdapter>,
) -> Result<Json<ModelEntry>, HttpError> {
    let parent = app.suited_model(request.model.as_deref(), ModelKind::generates)?;
    parent.1.load_adapter(&request.lora_name, request.lora_path).await.map_err(HttpError::from_loading)?;
    tracing::info!("loaded the adapter {} in {}", request.lora_name, parent.0);
    Ok(Json(ModelEntry::of_adapter(request.lora_name, parent)))
}

pub(super) async fn unload(
    app: State,
    _: Operator,
    Body(request, _): Body<UnloadAdapter>,
) -> Result<Json<Unloaded>, HttpError> {
    let owner = app.owner_of(&request.lora_name).filter(|_| request.model.is_none());
    let (_, model) =
        owner.map_or_else(|| app.suited_model(request.model.as_deref(), ModelKind::generates), Ok)?;
    model.unload_adapter(&request.lora_name)?;
    Ok(Json(Unloaded::new(request.lora_name)))
}
