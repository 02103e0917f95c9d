//! Opens adapters for a model, loads them, and chooses those of each step.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use serde_json::Value;

use super::open::{architecture_of, tensors_of};
use super::{Options, Runner};
use crate::backend::session;
use crate::format::adapter::{self, Lora, XLora};
use crate::format::{Checkpoint, ExpertShape, Identity, MappedFiles, StoredTensor, Tensors};
use crate::models::Architecture;
use crate::models::gguf::Heads;
use crate::monitor::Monitor;
use crate::nn::Pass;
use crate::step::{AdapterRef, Step};
use crate::weights::Precision;
use crate::weights::adapt::{Adapter, Mixer, Sites, TiledHeads, Use};
use crate::{Error, ModelDType, Result};

/// What is needed to read an adapter for a model.
#[derive(Clone)]
pub(crate) struct Base {
    architecture: &'static Architecture,
    heads: Heads,
    tiled_heads: Option<TiledHeads>,
    experts: Option<ExpertShape>,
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
    /// The files that the model's own weights are read from in place.
    files: Arc<MappedFiles>,
    /// The same for each fine-tune, for as long as it is in use.
    fine_tunes: Vec<(Weak<Adapter>, MappedFiles)>,
}

impl Adapting {
    /// `tensors` are those of the model, which has been loaded.
    pub fn new(sites: Sites, precision: Precision, mixer: Option<Mixer>, tensors: &Tensors) -> Self {
        Self {
            sites,
            precision,
            mixer,
            loaded: 0,
            files: MappedFiles::watch(tensors.values()).into(),
            fine_tunes: Vec::new(),
        }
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
            tiled_heads: TiledHeads::in_config(config),
            experts: experts_in(config),
            is_gguf,
            options,
        })
    }

    /// Fetches and checks an adapter's files.
    pub fn open(&self, source: &str, monitor: Option<&Monitor>) -> Result<AdapterFiles> {
        let monitor = monitor.unwrap_or(&self.options.monitor);
        match self.options.locator_of(source).open_adapter(self.experts, monitor)? {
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
        let mut lora = Lora::default();
        let other_format = |name: &str| {
            Error::argument(
                "adapter",
                format!("it changes `{name}`, so it and the model must both be GGUF, or neither"),
            )
        };
        for (name, mut pair) in pairs {
            let (own, row_order) = self.place_of(&name, &pair.up, is_gguf)?;
            pair.up.row_order = row_order;
            if is_gguf && !self.is_gguf && own.contains(".linear_attn.") {
                return Err(other_format(&name));
            }
            if let Some(heads) = self.tiled_heads.filter(|_| !is_gguf) {
                heads.reorder(&own, &mut pair);
            }
            lora.pairs.insert(own, pair);
        }
        for (name, tensor) in replaced {
            let (own, _) = self.place_of(&name, &tensor, is_gguf)?;
            // llama.cpp's converter reorders the heads of these layers, and adds to some norms.
            if is_gguf != self.is_gguf && (own.contains(".linear_attn.") || own.contains("norm.")) {
                return Err(other_format(&name));
            }
            lora.replaced.insert(own, tensor);
        }
        Ok(lora)
    }

    /// The model's name for a layer that an adapter changes, and the order in which the model wants its rows.
    fn place_of(
        &self,
        name: &str,
        rows: &StoredTensor,
        is_gguf: bool,
    ) -> Result<(String, Option<Vec<usize>>)> {
        let lacks =
            || Error::argument("adapter", format!("it changes `{name}`, which this model does not have"));
        if is_gguf {
            let mapping = &self.architecture.gguf;
            return Ok((mapping.rename(name).ok_or_else(lacks)?, mapping.row_order(name, rows, self.heads)));
        }
        let adapted = (self.architecture.adapt)([(name.to_owned(), rows.clone())].into())?;
        let (own, tensor) = adapted.into_iter().next().ok_or_else(lacks)?;
        Ok((own, tensor.row_order.filter(|order| Some(&order.len()) == rows.shape.first())))
    }
}

fn experts_in(config: &Value) -> Option<ExpertShape> {
    let size = |keys: &[&str]| keys.iter().find_map(|&key| config[key].as_u64().filter(|&size| size > 0));
    Some(ExpertShape {
        count: size(&["num_experts", "num_local_experts", "n_routed_experts"])? as usize,
        hidden: size(&["hidden_size"])? as usize,
        inner: size(&["moe_intermediate_size", "intermediate_size"])? as usize,
    })
}

impl Runner {
    /// Fails, for good, once a file that weights are read from in place has changed or has been found damaged.
    pub fn check_files(&self) -> Result<()> {
        let in_use = self.adapting.fine_tunes.iter().filter(|(adapter, _)| adapter.strong_count() > 0);
        in_use.map(|(_, files)| files).chain([&*self.adapting.files]).try_for_each(MappedFiles::check)
    }

    /// The model's own files, for checks from other threads.
    pub fn files(&self) -> Arc<MappedFiles> {
        Arc::clone(&self.adapting.files)
    }

    /// Chooses the adapters of the encoders of images and sounds, until this is called again.
    pub(super) fn choose_encoder_adapters(&self, adapters: &[AdapterRef]) {
        let loaded =
            adapters.iter().filter_map(|adapter| Arc::clone(&adapter.weights).downcast::<Adapter>().ok());
        self.adapting.sites.switch_towers(loaded);
    }

    pub fn load_adapter(&mut self, files: &AdapterFiles) -> Result<AdapterRef> {
        if self.backends.rank.is_some() {
            return Err(Error::argument("adapter", Options::NO_ADAPTERS));
        }
        let Adapting { sites, precision, mixer, loaded, fine_tunes, .. } = &mut self.adapting;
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
        let adapter = Arc::new(adapter);
        fine_tunes.retain(|(adapter, _)| adapter.strong_count() > 0);
        if let AdapterFiles::FineTune(tensors) = files {
            fine_tunes.push((Arc::downgrade(&adapter), MappedFiles::watch(tensors.values())));
        }
        let mut identity = Identity::default();
        match files {
            AdapterFiles::Lora(lora) => identity.add_lora(lora),
            AdapterFiles::FineTune(tensors) => identity.add_tensors(tensors.values()),
        }
        let digest = self.saving.as_mut().map(|saving| identity.digest(&mut saving.archive)).transpose()?;
        *loaded += 1;
        Ok(AdapterRef { id: *loaded, digest: digest.unwrap_or_default(), weights: adapter })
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
