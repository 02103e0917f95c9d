//! A model's named adapters, which come and go while it runs.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hanzo_engine_core::background::in_background;
use hanzo_engine_core::batch::AdapterRef;
use hanzo_engine_core::error::catch_panic;
use hanzo_engine_core::reporter::Reporter;
use hanzo_engine_core::{Error, Result};
use hanzo_engine_formats::with_cache_fallback;
use hanzo_engine_layers::weights::lora::AnyMoeGate;
use hanzo_engine_models::adapters::AdapterReader;
use hanzo_engine_models::vision::BuiltinAdapters;
use hanzo_engine_runtime::engine::Job;

use super::engine_stopped;
use crate::Model;
use crate::config::{DEFAULT_ADAPTER, EngineConfig};
use crate::input_processor::ProcessedRequest;
use crate::model::LlmEngine;

/// The name by which a request asks for the model with no adapter.
pub(super) const BASE: &str = "base";
const MAX_ADAPTERS: usize = 256;
const MAX_NAME_BYTES: usize = 256;

pub(super) struct Adapters {
    reader: AdapterReader,
    builtin: Option<BuiltinAdapters>,
    table: RwLock<AdapterTable>,
}

/// The adapters that requests can name, and what chooses among them.
#[derive(Default)]
pub(super) struct AdapterTable {
    /// In the order in which they were loaded.
    named: Vec<(String, AdapterRef)>,
    /// Whether a request that names no adapter gets [`DEFAULT_ADAPTER`].
    has_default: bool,
    pub gate: Option<Arc<AnyMoeGate>>,
}

impl Adapters {
    pub fn new(
        reader: AdapterReader,
        builtin: Option<BuiltinAdapters>,
        loaded: Vec<(String, AdapterRef)>,
        config: &EngineConfig,
    ) -> Result<Self> {
        let mut table = AdapterTable {
            has_default: config.adapters.lora.is_some() && !loaded.is_empty(),
            ..AdapterTable::default()
        };
        for (name, adapter) in loaded {
            table.check_new(&name)?;
            table.named.push((name, adapter));
        }
        Ok(Self { reader, builtin, table: table.into() })
    }

    pub fn read(&self) -> RwLockReadGuard<'_, AdapterTable> {
        self.table.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, AdapterTable> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl AdapterTable {
    /// Fails if no adapter can be added under this name.
    fn check_new(&self, name: &str) -> Result<()> {
        let fault = if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            format!("its name must be 1 to {MAX_NAME_BYTES} bytes of text")
        } else if name == BASE || self.named.iter().any(|(known, _)| known == name) {
            format!("the name `{name}` is taken")
        } else if self.named.len() >= MAX_ADAPTERS {
            format!("a model can have at most {MAX_ADAPTERS}; unload one")
        } else {
            return Ok(());
        };
        Err(Error::argument("adapter", fault))
    }

    /// The adapters with these names, in the order of their ids. With `None` it is the default adapter, if there is one.
    pub fn find(&self, names: Option<&[String]>) -> Result<Vec<AdapterRef>> {
        let default = Vec::from_iter(self.has_default.then(|| DEFAULT_ADAPTER.to_owned()));
        let find = |name: &String| self.position(name).map(|index| self.named[index].1.clone());
        let mut found = names
            .unwrap_or(&default)
            .iter()
            .filter(|name| *name != BASE)
            .map(find)
            .collect::<Result<Vec<_>>>()?;
        found.sort_by_key(|adapter| adapter.id);
        found.dedup_by_key(|adapter| adapter.id);
        Ok(found)
    }

    pub fn has(&self, name: &str) -> bool {
        self.position(name).is_ok()
    }

    fn position(&self, name: &str) -> Result<usize> {
        self.named.iter().position(|(known, _)| known == name).ok_or_else(|| {
            let known: String = self.named.iter().map(|(known, _)| format!(", {known}")).collect();
            Error::argument(
                "adapters",
                format!(
                    "`{}` is not loaded; there are: {BASE}{known}",
                    &name[..name.floor_char_boundary(MAX_NAME_BYTES)]
                ),
            )
        })
    }
}

impl Model {
    /// Loads an adapter for the requests that name it, while others run.
    ///
    /// `source` is a LoRA, as a PEFT folder, a GGUF file or a Hub id. It can also be a whole fine-tune of this
    /// model, of which the feed-forward blocks are taken.
    pub async fn load_adapter(&self, name: impl ToString, source: impl ToString) -> Result<()> {
        let LlmEngine { engine, adapters, .. } = self.llm_engine()?;
        if !self.kind().generates() {
            return Err(self.kind().cannot("load adapters"));
        }
        let name = name.to_string();
        adapters.read().check_new(&name)?;

        let source = source.to_string();
        let reader = adapters.reader.clone();
        let files =
            in_background(move || with_cache_fallback(&Reporter::default(), || reader.open(&source, None)))
                .await?;
        let (sender, loaded) = flume::bounded(1);
        engine.submit(vec![Job::Call(Box::new(move |runner| {
            let _ = sender.send(catch_panic(Error::Internal, || runner.load_adapter(&files)));
        }))]);
        let adapter = loaded.into_recv_async().await.map_err(|_| engine_stopped())??;

        // Another call may have taken the name meanwhile.
        let mut table = adapters.write();
        table.check_new(&name)?;
        table.named.push((name, adapter));
        Ok(())
    }

    /// The adapters of a request: those that it names, or else the gate's choice, the model's own for the request's
    /// modality, or the default. This blocks while a gate reads the prompt.
    pub(super) fn adapters_for(&self, request: &ProcessedRequest) -> Result<Vec<AdapterRef>> {
        let adapters = &self.llm_engine()?.adapters;
        let mut names = request.sampling.adapters.clone();
        if names.is_none() {
            names = self.expert_for(request)?.map(|expert| vec![expert]);
        }
        let table = adapters.read();
        let items = &request.metadata.multimodal_items;
        if names.is_none()
            && !items.is_empty()
            && let Some(builtin) = adapters.builtin
        {
            let is_all_audio = items.iter().all(|(_, item)| item.is_audio());
            let name = if is_all_audio { builtin.for_audio } else { builtin.for_images };
            names = table.has(name).then(|| vec![name.into()]);
        }
        table.find(names.as_deref())
    }

    /// Forgets an adapter. Its memory is freed once the requests that use it have ended.
    pub fn unload_adapter(&self, name: &str) -> Result<()> {
        let mut table = self.llm_engine()?.adapters.write();
        let index = table.position(name)?;
        if table.gate.iter().flat_map(|gate| gate.experts()).any(|expert| expert == name) {
            return Err(Error::argument("adapter", format!("`{name}` is one of the gate's experts")));
        }
        table.named.remove(index);
        table.has_default &= name != DEFAULT_ADAPTER;
        Ok(())
    }

    /// The names of its adapters, in the order in which they were loaded.
    pub fn adapters(&self) -> Vec<String> {
        let names =
            |llm: &LlmEngine| llm.adapters.read().named.iter().map(|(name, _)| name.clone()).collect();
        self.llm_engine().map(names).unwrap_or_default()
    }
}
