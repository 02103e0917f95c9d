//! Several models, by name.

use std::sync::{Arc, PoisonError, RwLock};

use hanzo_engine_core::{Error, ModelKind, Result};

use crate::Model;

const DEFAULT_NAME: &str = "default";

/// Models that can be added and unloaded while they are in use. Clones share one set.
#[derive(Clone, Debug, Default)]
pub struct ModelRegistry(Arc<RwLock<Vec<(String, Model)>>>);

impl ModelRegistry {
    /// A registry with no model yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a model.
    ///
    /// # Errors
    /// If the name is taken.
    pub fn insert(&self, name: impl ToString, model: Model) -> Result<()> {
        let name = name.to_string();
        let mut models = self.0.write().unwrap_or_else(PoisonError::into_inner);
        if models.iter().any(|(taken, _)| *taken == name) {
            return Err(Error::argument("name", format!("a model named `{name}` is loaded already")));
        }
        models.push((name, model));
        Ok(())
    }

    /// The names and their models, oldest first.
    pub fn list(&self) -> Vec<(String, Model)> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The model that answers to `name`, with the name that it was added under. `default` is the oldest, and a lone model answers to any name.
    pub fn get(&self, name: &str) -> Result<(String, Model)> {
        let models = self.0.read().unwrap_or_else(PoisonError::into_inner);
        let index = if models.len() == 1 { 0 } else { position(&models, name)? };
        Ok(models[index].clone())
    }

    /// Like [`get`](Self::get), but `default` is the oldest model that suits the caller, if any does.
    pub fn get_suited(&self, name: &str, suits: impl Fn(ModelKind) -> bool) -> Result<(String, Model)> {
        let models = self.list();
        let is_default = name == DEFAULT_NAME && models.iter().all(|(listed, _)| listed != name);
        models
            .into_iter()
            .find(|(_, model)| is_default && suits(model.kind()))
            .map_or_else(|| self.get(name), Ok)
    }

    /// Removes a model, and returns its name once its requests have ended and its memory is free.
    ///
    /// Only its own name or `default` will do. Any clone of the model that is kept elsewhere delays this.
    pub async fn unload(&self, name: &str) -> Result<String> {
        let (name, model) = {
            let mut models = self.0.write().unwrap_or_else(PoisonError::into_inner);
            let index = position(&models, name)?;
            models.remove(index)
        };
        model.release().await;
        Ok(name)
    }
}

fn position(models: &[(String, Model)], name: &str) -> Result<usize> {
    let oldest = (name == DEFAULT_NAME && !models.is_empty()).then_some(0);
    models.iter().position(|(listed, _)| listed == name).or(oldest).ok_or_else(|| {
        let names: Vec<_> = models.iter().map(|(name, _)| name.as_str()).collect();
        let reason = if names.is_empty() {
            "no model is loaded".into()
        } else {
            format!("use one of {}", names.join(", "))
        };
        Error::not_found(format!("{name:.200}"), reason)
    })
}
