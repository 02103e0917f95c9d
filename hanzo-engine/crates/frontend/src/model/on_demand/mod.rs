//! Loads the models of the Hub cache when they are asked for, and unloads them when they are idle or in the way.

mod options;
mod residents;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::SystemTime;

use hanzo_engine_core::{Error, Result, machine, preprocess};
use hanzo_engine_formats::CachedWeights;
pub use options::{KeepAlive, OnDemandOptions};
pub(super) use residents::Lease;
use residents::Residents;

use crate::{Model, ModelBuilder, ModelInfo};

/// The memory that a model needs besides its weights, to start and to answer, as a fraction of them.
const OVERHEAD: f64 = 0.25;

/// The models in the Hub cache, each loaded on first use. Clones share one set.
///
/// A name is a Hub id, or `org/repo:Q4_K_M` for a GGUF file. It is never taken for a path, and only
/// [`download`](Self::download) uses the network, so names can come from other people.
#[derive(Clone)]
pub struct OnDemandModels(Arc<Shared>);

struct Shared {
    options: OnDemandOptions,
    residents: Arc<Residents>,
    /// Held through each load, since two at once would count on the same free memory.
    loading: futures_util::lock::Mutex<()>,
    /// What inspecting each model gave, by name, with the weights as they were then.
    descriptions: Mutex<HashMap<String, (CachedWeights, ModelInfo)>>,
}

/// A model in the cache that this engine can run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AvailableModel {
    /// The name to ask for it by.
    pub name: String,
    /// When its weights were downloaded.
    pub modified: SystemTime,
    /// The size of its weights' files.
    pub bytes: u64,
    /// A description of its files.
    pub info: ModelInfo,
}

/// A model that is in memory now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadedModel {
    /// Its name, as the cache spells it.
    pub name: String,
    /// The model.
    pub model: Model,
    /// When it will be unloaded if it is not used again. `None` if it is kept until its room is needed.
    pub expires_at: Option<SystemTime>,
}

impl OnDemandModels {
    /// A set in which no model is loaded yet.
    pub fn new(options: OnDemandOptions) -> Self {
        Self(Arc::new(Shared {
            options,
            residents: Arc::default(),
            loading: futures_util::lock::Mutex::new(()),
            descriptions: Mutex::default(),
        }))
    }

    /// The model of this name, which is loaded first if need be. The least recently used models make room for it.
    ///
    /// It is in use for as long as the returned handle, a clone of it or one of their streams exists. So take a handle
    /// for each request: one that is kept holds up any load that needs its room.
    ///
    /// `keep_alive` replaces the time for which the model then stays.
    pub async fn get(&self, name: &str, keep_alive: Option<KeepAlive>) -> Result<LoadedModel> {
        if let Some(loaded) = self.get_if_loaded(name, keep_alive).await? {
            return Ok(loaded);
        }
        let weights = self.find(name).await?;
        let info = self.inspect(&weights).await?;
        let builder = (self.0.options.configure)(self.cached_builder(&weights), &info)?;

        let _loading = self.0.loading.lock().await;
        if let Some(loaded) = self.0.residents.lease(&weights.name, keep_alive) {
            return Ok(loaded);
        }
        self.0.residents.unload(&weights.name).await;
        // No room is made for a model that is about to be refused.
        while info.supported && self.lacks_room_for(&weights) && self.0.residents.evict_one().await {}
        let model = loop {
            match builder.clone().build().await {
                Err(Error::OutOfMemory(_)) if self.0.residents.evict_one().await => {}
                outcome => break outcome?,
            }
        };
        self.0.residents.insert(weights.name, model, keep_alive.unwrap_or(self.0.options.keep_alive))
    }

    /// Like [`get`](Self::get), but a model that is not in memory gives `None`.
    pub async fn get_if_loaded(
        &self,
        name: &str,
        keep_alive: Option<KeepAlive>,
    ) -> Result<Option<LoadedModel>> {
        if let Some(loaded) = self.0.residents.lease(name, keep_alive) {
            return Ok(Some(loaded));
        }
        let weights = self.look_up(name).await?;
        Ok(weights.and_then(|weights| self.0.residents.lease(&weights.name, keep_alive)))
    }

    /// The models that are in memory. Listing them does not count as using them.
    pub fn loaded(&self) -> Vec<LoadedModel> {
        self.0.residents.list()
    }

    /// Unloads a model once its requests have ended. Returns its name if it was in memory.
    pub async fn unload(&self, name: &str) -> Result<Option<String>> {
        let name = self.look_up(name).await?.map_or(name.into(), |weights| weights.name);
        Ok(self.0.residents.unload(&name).await.then_some(name))
    }

    /// The models in the cache that this engine can run, whether or not they are loaded.
    pub async fn available(&self) -> Result<Vec<AvailableModel>> {
        let cache = self.0.options.cache.clone();
        let mut available = Vec::new();
        for weights in preprocess(move || CachedWeights::list(&cache)).await?? {
            // Other tools share the cache, so it may hold anything.
            if let Ok(info) = self.inspect(&weights).await
                && info.supported
            {
                available.push(AvailableModel::new(weights, info));
            }
        }
        Ok(available)
    }

    /// Describes a model in the cache without loading it.
    pub async fn describe(&self, name: &str) -> Result<AvailableModel> {
        let weights = self.find(name).await?;
        let info = self.inspect(&weights).await?;
        Ok(AvailableModel::new(weights, info))
    }

    /// Downloads a model into the cache. `report` is given each file's name, its bytes so far and its size.
    pub async fn download(
        &self,
        name: &str,
        report: impl Fn(&str, u64, u64) + Send + Sync + 'static,
    ) -> Result<ModelInfo> {
        let builder = self.hub_builder(hub_name(name)).with_offline(self.0.options.offline);
        builder.with_download_progress(report).download().await
    }

    async fn look_up(&self, name: &str) -> Result<Option<CachedWeights>> {
        let cache = self.0.options.cache.clone();
        let name = hub_name(name).to_owned();
        preprocess(move || CachedWeights::find(&cache, &name)).await?
    }

    async fn find(&self, name: &str) -> Result<CachedWeights> {
        let reason =
            "it is not among the downloaded models; pull it first, by a Hub id such as `org/repo:Q4_K_M`";
        self.look_up(name).await?.ok_or_else(|| Error::not_found(format!("{name:.200}"), reason))
    }

    async fn inspect(&self, weights: &CachedWeights) -> Result<ModelInfo> {
        let descriptions = || self.0.descriptions.lock().unwrap_or_else(PoisonError::into_inner);
        let known = descriptions().get(&weights.name).filter(|(seen, _)| seen == weights).cloned();
        if let Some((_, info)) = known {
            return Ok(info);
        }
        let info = self.cached_builder(weights).inspect().await?;
        descriptions().insert(weights.name.clone(), (weights.clone(), info.clone()));
        Ok(info)
    }

    fn hub_builder(&self, name: &str) -> ModelBuilder {
        let mut builder = ModelBuilder::new(name).from_hf_cache_path(self.0.options.cache.path().into());
        builder.config.source.locator.is_hub_id = true;
        builder
    }

    fn cached_builder(&self, weights: &CachedWeights) -> ModelBuilder {
        self.hub_builder(&weights.id).with_gguf_files(&weights.gguf_file).with_offline(true)
    }

    fn lacks_room_for(&self, weights: &CachedWeights) -> bool {
        let loaded = self.loaded();
        // The system counts a file that is only mapped as free memory.
        let promised: u64 = loaded.iter().map(|loaded| loaded.model.stats().bytes_to_repack).sum();
        let needed = promised as f64 + weights.bytes as f64 * (1.0 + OVERHEAD);
        loaded.len() >= self.0.options.max_loaded
            || machine::available_memory().is_some_and(|free| (free as f64) < needed)
    }
}

impl AvailableModel {
    fn new(weights: CachedWeights, info: ModelInfo) -> Self {
        Self { name: weights.name, modified: weights.modified, bytes: weights.bytes, info }
    }
}

/// A name without the host and the default tag that Ollama's users write around a Hub id.
fn hub_name(name: &str) -> &str {
    let name = name.strip_prefix("hf.co/").or(name.strip_prefix("huggingface.co/")).unwrap_or(name);
    name.strip_suffix(":latest").unwrap_or(name)
}

impl std::fmt::Debug for OnDemandModels {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("OnDemandModels").field("options", &self.0.options).finish_non_exhaustive()
    }
}
