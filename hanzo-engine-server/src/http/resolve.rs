//! Finds the model that a request's `model` names: one that is loaded, one of its adapters, or one to load on demand.

use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use hanzo_engine::openai::ApiError;
use hanzo_engine::{AvailableModel, KeepAlive, LoadedModel, Model, ModelKind, OnDemandModels};

use super::access::Caller;
use super::{AppState, HttpError};

const DEFAULT_NAME: &str = "default";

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

pub(super) enum Described {
    Loaded(NamedModel),
    Available(Box<AvailableModel>),
}

impl From<LoadedModel> for NamedModel {
    fn from(LoadedModel { name, model, .. }: LoadedModel) -> Self {
        Self { name, model }
    }
}

/// The server's models, as one caller may use them.
#[derive(Clone)]
pub(super) struct Models {
    app: Arc<AppState>,
    pub caller: Caller,
    keep_alive: Option<KeepAlive>,
}

impl FromRequestParts<Arc<AppState>> for Models {
    type Rejection = std::convert::Infallible;

    async fn from_request_parts(request: &mut Parts, app: &Arc<AppState>) -> Result<Self, Self::Rejection> {
        Ok(Self { app: Arc::clone(app), caller: Caller::of(request, app), keep_alive: None })
    }
}

impl Models {
    /// Sets how long a model that was loaded on demand stays after this request. Only an operator has a say in that.
    pub fn keeping_alive(self, keep_alive: Option<KeepAlive>) -> Self {
        Self { keep_alive: keep_alive.filter(|_| self.caller.is_operator), ..self }
    }

    /// The models that this caller may have loaded.
    pub fn loadable(&self) -> Option<&OnDemandModels> {
        self.app.config.on_demand.as_ref().filter(|_| self.caller.is_operator)
    }

    /// The model that a request names, of any kind.
    pub async fn any(&self, name: Option<&str>) -> Result<NamedModel, HttpError> {
        self.of_kind(name, |_| true).await
    }

    /// The model that a request names, where `default` or no name is the first whose kind suits the route.
    pub async fn of_kind(
        &self,
        name: Option<&str>,
        suits: fn(ModelKind) -> bool,
    ) -> Result<NamedModel, HttpError> {
        let name = name.filter(|name| !name.is_empty()).unwrap_or(DEFAULT_NAME);
        let Some(on_demand) = self.app.on_demand_for(name) else {
            return self.app.resident_model(name, suits);
        };
        if name == DEFAULT_NAME {
            return Err(
                ApiError::invalid("model", "this server has no default; name one from /v1/models").into()
            );
        }
        if let Some(loaded) = on_demand.get_if_loaded(name, self.keep_alive).await? {
            return Ok(loaded.into());
        }
        self.caller.require_operator()?;
        Ok(on_demand.get(name, self.keep_alive).await.map_err(HttpError::from_loading)?.into())
    }

    /// The model of this name, which is not loaded for the purpose.
    pub async fn describe(&self, name: &str) -> Result<Described, HttpError> {
        if let Some(loaded) = self.app.loaded_models().into_iter().find(|loaded| loaded.name == name) {
            return Ok(Described::Loaded(loaded));
        }
        match self.app.on_demand_for(name) {
            Some(on_demand) if self.caller.is_operator => Ok(Described::Available(Box::new(
                on_demand.describe(name).await.map_err(HttpError::from_loading)?,
            ))),
            _ => self.any(Some(name)).await.map(Described::Loaded),
        }
    }

    /// The model for a request that generates text, whose `model` may also name an adapter.
    pub async fn for_generation(&self, name: Option<&str>) -> Result<GenerationModel, HttpError> {
        if let Some(adapter) = name
            && let Some(parent) = self.app.adapter_parent(adapter)
        {
            let model = self.any(Some(&parent.name)).await?.model;
            return Ok(GenerationModel { name: adapter.into(), model, is_adapter: true });
        }
        let NamedModel { name, model } = self.of_kind(name, ModelKind::generates).await?;
        Ok(GenerationModel { name, model, is_adapter: false })
    }
}

impl AppState {
    /// The models that stay until they are unloaded by name.
    pub(super) fn resident_models(&self) -> Vec<NamedModel> {
        self.config.models.list().into_iter().map(|(name, model)| NamedModel { name, model }).collect()
    }

    /// Those, and then the ones that have been loaded on demand.
    pub(super) fn loaded_models(&self) -> Vec<NamedModel> {
        let mut models = self.resident_models();
        models.extend(self.config.on_demand.iter().flat_map(OnDemandModels::loaded).map(NamedModel::from));
        models
    }

    /// The models that are loaded on demand, if the server has them and `name` is not a resident model's.
    pub(super) fn on_demand_for(&self, name: &str) -> Option<&OnDemandModels> {
        let is_resident =
            self.resident_models().iter().any(|resident| resident.name == name || name == DEFAULT_NAME);
        self.config.on_demand.as_ref().filter(|_| !is_resident)
    }

    pub(super) fn resident_model(
        &self,
        name: &str,
        suits: fn(ModelKind) -> bool,
    ) -> Result<NamedModel, HttpError> {
        if self.config.models.list().is_empty() {
            return Err(HttpError::new(StatusCode::SERVICE_UNAVAILABLE, "no model is loaded yet"));
        }
        let (name, model) = self.config.models.get_suited(name, suits)?;
        Ok(NamedModel { name, model })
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
