//! A model's named adapters, which come and go while it runs.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::model::Stepper;
use super::{Model, in_background};
use crate::engine::Job;
use crate::error::contain;
use crate::format::with_cache_fallback;
use crate::monitor::Monitor;
use crate::runner::{Base, Options};
use crate::step::AdapterRef;
use crate::{AnyMoeGate, Error, Result};

/// Stands for the model with no adapter.
pub(super) const BASE: &str = "base";
const MAX_ADAPTERS: usize = 256;
const MAX_NAME_BYTES: usize = 256;

pub(super) struct Adapters {
    base: Base,
    state: RwLock<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// In the order in which they were loaded.
    named: Vec<(String, AdapterRef)>,
    has_default: bool,
    pub gate: Option<Arc<AnyMoeGate>>,
}

impl Adapters {
    pub fn new(base: Base, loaded: Vec<(String, AdapterRef)>, options: &Options) -> Result<Self> {
        let mut state =
            State { has_default: options.lora.is_some() && !loaded.is_empty(), ..State::default() };
        for (name, adapter) in loaded {
            state.check_new(&name)?;
            state.named.push((name, adapter));
        }
        Ok(Self { base, state: state.into() })
    }

    pub fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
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

    /// The adapters with these names, or with `None` any default.
    pub fn find(&self, names: Option<&[String]>) -> Result<Vec<AdapterRef>> {
        let default = Vec::from_iter(self.has_default.then(|| Options::DEFAULT_ADAPTER.to_owned()));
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
        let (name, source, base) =
            (name.to_string(), source.to_string(), self.stepper()?.adapters.base.clone());
        if !self.kind().generates() {
            return Err(self.kind().cannot("load adapters"));
        }
        self.stepper()?.adapters.read().check_new(&name)?;
        let (files, (sender, loaded)) = (
            in_background(move || with_cache_fallback(&Monitor::default(), || base.open(&source, None)))
                .await?,
            flume::bounded(1),
        );
        self.stepper()?.engine.submit(vec![Job::Call(Box::new(move |runner| {
            let _ = sender.send(contain(Error::Internal, || runner.load_adapter(&files)));
        }))]);
        let adapter =
            loaded.into_recv_async().await.map_err(|_| Error::Internal("the engine stopped".into()))??;
        let mut state = self.stepper()?.adapters.write();
        state.check_new(&name).map(|()| state.named.push((name, adapter)))
    }

    /// Forgets an adapter. Its memory is freed once the requests that use it have ended.
    pub fn unload_adapter(&self, name: &str) -> Result<()> {
        let mut state = self.stepper()?.adapters.write();
        let index = state.position(name)?;
        if state.gate.iter().flat_map(|gate| gate.experts()).any(|expert| expert == name) {
            return Err(Error::argument("adapter", format!("`{name}` is one of the gate's experts")));
        }
        state.named.remove(index);
        state.has_default &= name != Options::DEFAULT_ADAPTER;
        Ok(())
    }

    /// The names of its adapters, in the order in which they were loaded.
    pub fn adapters(&self) -> Vec<String> {
        let names =
            |stepper: &Stepper| stepper.adapters.read().named.iter().map(|(name, _)| name.clone()).collect();
        self.stepper().map(names).unwrap_or_default()
    }
}
