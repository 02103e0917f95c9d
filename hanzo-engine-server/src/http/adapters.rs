//! Loading and unloading adapters, under the names that vLLM gives these routes.

use axum::Json;
use hanzo_engine::ModelKind;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Operator;
use super::body::Body;
use super::models::{ModelEntry, Unloaded};
use super::resolve::Models;
use super::{HttpError, State};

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

pub(super) async fn load(
    models: Models,
    _: Operator,
    Body(request, _): Body<LoadAdapter>,
) -> Result<Json<ModelEntry>, HttpError> {
    let parent = models.of_kind(request.model.as_deref(), ModelKind::generates).await?;
    parent
        .model
        .load_adapter(&request.lora_name, request.lora_path)
        .await
        .map_err(HttpError::from_loading)?;
    tracing::info!("loaded the adapter {} in {}", request.lora_name, parent.name);
    Ok(Json(ModelEntry::for_adapter(&request.lora_name, &parent)))
}

pub(super) async fn unload(
    app: State,
    models: Models,
    _: Operator,
    Body(request, _): Body<UnloadAdapter>,
) -> Result<Json<Unloaded>, HttpError> {
    let parent = match app.adapter_parent(&request.lora_name) {
        Some(parent) if request.model.is_none() => parent,
        _ => models.of_kind(request.model.as_deref(), ModelKind::generates).await?,
    };
    parent.model.unload_adapter(&request.lora_name)?;
    Ok(Json(Unloaded::new(request.lora_name)))
}
