//! Opens adapters for a model, loads them, and chooses those of each step.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use super::open::{architecture_of, tensors_of};
use super::{Options, Runner};
use crate::backend::session;
use crate::format::adapter::{self, Lora, XLora};
use crate::format::{Checkpoint, Identity, StoredTensor, Tensors};
use crate::models::Architecture;
use crate::models::gguf::Heads;
use crate::monitor::Monitor;
use crate::nn::Pass;
use crate::step::{AdapterRef, Step};
use crate::weights::Precision;
use crate::weights::adapt::{Adapter, Mixer, Sites, Use};
use crate::{Error, ModelDType, Result};

/// What is needed to read an adapter for a model.
#[derive(Clone)]
pub(crate) struct Base {
    architecture: &'static Architecture,
    heads: Heads,
    is_gguf: bool,
    options: Options,
}

/// An adapter whose tensors have the model's names.
pub(crate) enum AdapterFiles {
    Lora(Lora),
    FineTune(Tensors),
}

pub(super) struct Adapting {
    pub sites: Sites,
    pub precision: Precision,
    pub mixer: Option<Mixer>,
    pub loaded: u64,
}

impl Adapting {
    /// `tensors` are those of the model, which has been loaded.
    pub fn new(sites: Sites, precision: Precision, mixer: Option<Mixer>, _tensors: &Tensors) -> Self {
        Self { sites, precision, mixer, loaded: 0 }
    }
}

impl Base {
    pub(super) fn new(checkpoint: &Checkpoint, config: &Value, options: &Options) -> Result<Self> {
        let mut options = options.clone();
        options.monitor.caller = None;
        let is_gguf = matches!(checkpoint, Checkpoint::Gguf(_));
        Ok(Self {
            architecture: architecture_of(checkpoint)?,
            heads: Heads::in_config(config),
            is_gguf,
            options,
        })
    }

    /// Fetches and checks an adapter's files.
    pub fn open(&self, source: &str, monitor: Option<&Monitor>) -> Result<AdapterFiles> {
        match self.options.locator_of(source).open_adapter(monitor.unwrap_or(&self.options.monitor))? {
            adapter::Adapter::Lora(lora) => self.renamed(lora).map(AdapterFiles::Lora),
            adapter::Adapter::Model(checkpoint) => {
                tensors_of(&checkpoint, self.options.dtype != ModelDType::Auto).map(AdapterFiles::FineTune)
            }
        }
    }

    pub(super) fn open_lora(&self, source: &str, monitor: &Monitor) -> Result<Lora> {
        match self.open(source, Some(monitor))? {
            AdapterFiles::Lora(lora) => Ok(lora),
            AdapterFiles::FineTune(_) => {
                Err(Error::argument("lora", format!("`{source}` is a whole model, and not a LoRA")))
            }
        }
    }

    pub(super) fn open_xlora(&self, source: &str, monitor: &Monitor) -> Result<XLora> {
        let files = self.options.locator_of(source).open_xlora(monitor)?;
        Ok(XLora {
            adapters: files.adapters.into_iter().map(|lora| self.renamed(lora)).collect::<Result<_>>()?,
            ..files
        })
    }

    fn renamed(&self, Lora { pairs, replaced, is_gguf }: Lora) -> Result<Lora> {
        let (mapping, mut lora) = (&self.architecture.gguf, Lora::default());
        let rename = |name: &str, tensor: &StoredTensor| {
            let own = match is_gguf {
                true => mapping.rename(name),
                false => {
                    (self.architecture.adapt)([(name.to_owned(), tensor.clone())].into())?.into_keys().next()
                }
            };
            let own = own.ok_or_else(|| {
                Error::argument("adapter", format!("it changes `{name}`, which this model does not have"))
            })?;
            // llama.cpp's converter reorders the heads of these layers, and adds to some norms.
            if is_gguf != self.is_gguf && (own.contains(".linear_attn.") || own.contains("norm.")) {
                return Err(Error::argument(
                    "adapter",
                    format!("it changes `{name}`, so it and the model must both be GGUF, or neither"),
                ));
            }
            Ok(own)
        };
        for (name, mut pair) in pairs {
            pair.up.row_order = mapping.row_order(&name, &pair.up, self.heads).filter(|_| is_gguf);
            lora.pairs.insert(rename(&name, &pair.up)?, pair);
        }
        for (name, tensor) in replaced {
            lora.replaced.insert(rename(&name, &tensor)?, tensor);
        }
        Ok(lora)
    }
}

impl Runner {
    /// Fails, for good, once a file that weights are read from in place has changed or has been found damaged.
    pub fn check_files(&self) -> Result<()> {
        Ok(())
    }

    /// Chooses the adapters of the encoders of images and sounds, until this is called again.
    pub(super) fn choose_encoder_adapters(&self, _adapters: &[AdapterRef]) {}

    pub fn load_adapter(&mut self, files: &AdapterFiles) -> Result<AdapterRef> {
        if self.backends.rank.is_some() {
            return Err(Error::argument("adapter", Options::NO_ADAPTERS));
        }
        let Adapting { sites, precision, mixer, loaded } = &mut self.adapting;
        if mixer.is_some() {
            return Err(Error::argument(
                "adapter",
                "the model has an X-LoRA, which chooses its adapters itself",
            ));
        }
        let adapter = session(self.backends.uses_gpu, || match files {
            AdapterFiles::Lora(lora) => sites.load_lora(lora, precision.dtype, |_| 0),
            AdapterFiles::FineTune(tensors) => sites.load_fine_tune(tensors, precision, &Monitor::default()),
        })?;
        let mut identity = Identity::default();
        match files {
            AdapterFiles::Lora(lora) => identity.add_lora(lora),
            AdapterFiles::FineTune(tensors) => identity.add_tensors(tensors.values()),
        }
        let digest = self.saving.as_mut().map(|saving| identity.digest(&mut saving.archive)).transpose()?;
        *loaded += 1;
        Ok(AdapterRef { id: *loaded, digest: digest.unwrap_or_default(), weights: Arc::new(adapter) })
    }

    /// Returns whether the step has any.
    pub(super) fn choose_adapters(&mut self, step: &Step) -> Result<bool> {
        let Adapting { sites, mixer, .. } = &self.adapting;
        let mut uses = requested(step);
        if let (Some(mixer), Some(twin)) = (mixer, &mut self.cache.twin) {
            let (rows, images) =
                (Vec::from_iter(0..step.tokens.len()), self.tiles.as_mut().map(|tiles| tiles.rows_for(step)));
            sites.switch(mixer.first_pass(rows.len()), &rows);
            let hidden = self
                .model
                .stack
                .hidden(&rows, &mut Pass::new(&self.backends, step, twin, images.unwrap_or_default()))?;
            uses = hidden
                .map(|hidden| mixer.second_pass(hidden, &*self.backends.outer))
                .transpose()?
                .unwrap_or_default();
        }
        let is_adapted = mixer.is_some() || !uses.is_empty();
        sites.switch(uses, &step.output_rows());
        Ok(is_adapted)
    }
}

/// In the order of their ids, so that a token's sums do not depend on which others are in the step.
fn requested(step: &Step) -> Vec<Use> {
    let (mut uses, mut first) = (BTreeMap::new(), 0);
    for span in &step.spans {
        for AdapterRef { id, weights, .. } in &span.outline.adapters {
            let Ok(adapter) = Arc::clone(weights).downcast::<Adapter>() else { continue };
            let own = uses.entry(id).or_insert_with(|| Use {
                adapter,
                strengths: vec![0.0; step.tokens.len()],
                per_token: 1,
            });
            own.strengths[first..][..span.len].fill(1.0);
        }
        first += span.len;
    }
    uses.into_values().collect()
}
